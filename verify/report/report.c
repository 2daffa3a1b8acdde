#include "verify/report/report.h"

#include "base/float_mode.h"
#include "base/status.h"
#include "verify/plan/plan.h"

#include <inttypes.h>
#include <stdlib.h>

enum {
    REPORT_VERSION = 1,
    LISTED_FAILURES = 100
};

qc_status report_create(const qc_verify_options *options, const qc_checkpoint *checkpoint,
                        qc_report **report, qc_error *error) {
    *report = calloc(1, sizeof **report);
    if (!*report) {
        return OUT_OF_MEMORY(error);
    }
    cJSON *root = (*report)->root = cJSON_CreateObject();
    (*report)->groups = cJSON_CreateObject();
    char seed[24];
    snprintf(seed, sizeof seed, "%" PRIu64, options->seed);
    cJSON_AddNumberToObject(root, "version", REPORT_VERSION);
    cJSON_AddRawToObject(root, "seed", seed);
    cJSON_AddBoolToObject(root, "thorough", options->thorough);
    cJSON_AddBoolToObject(root, "quick", options->quick);
    bool built_in = !options->checkpoint && options->shape_count == 0 && !options->only_case;
    cJSON_AddBoolToObject(root, "self_test", built_in && plan_depth_of(options) == DEPTH_SELF_TEST);
    if (options->part_count > 0) {
        json_add_integer(root, "part", options->part);
        json_add_integer(root, "parts", options->part_count);
    }
    gaps_add_run(cJSON_AddArrayToObject(root, "not_covered"), options);
    if (checkpoint) {
        json_add_integer(root, "layers", (int64_t)qc_checkpoint_summarize(checkpoint).layers);
        json_add_name(root, "checkpoint", options->checkpoint);
    }
    bool made = cJSON_AddArrayToObject(root, "findings") &&
                cJSON_AddArrayToObject(root, "backends") &&
                cJSON_AddArrayToObject((*report)->groups, "groups");
    return made ? QC_OK : OUT_OF_MEMORY(error);
}

static cJSON *add_group(qc_report *report, const cJSON *backend, const char *format,
                        const char *op) {
    qc_error name;
    qc_describe(&name, "%s%s%s%s%s", json_text_or_empty(backend, "name"), *format ? "." : "",
                format, *op ? "." : "", op);
    cJSON *group = json_append_object(report->groups, "groups");
    cJSON_AddStringToObject(group, "name", name.message);
    cJSON_AddArrayToObject(group, "cases");
    return group;
}

static void add_case(qc_report *report, cJSON *group, const char *name, const case_result *result) {
    bool failed = verdict_is_failure(result->verdict);
    bool passed = result->verdict == VERDICT_PASSED;
    report->tally.passed += passed;
    report->tally.failed += failed;
    report->tally.skipped += !passed && !failed;
    report->not_tried += result->verdict == VERDICT_NOT_TRIED;
    cJSON *entry = json_append_object(group, "cases");
    cJSON_AddStringToObject(entry, "name", name);
    cJSON_AddNumberToObject(entry, "seconds", result->seconds);
    if (!passed) {
        cJSON_AddStringToObject(entry, failed ? "failure" : "skipped",
                                verdict_name(result->verdict));
        json_add_message(entry, "message", result->message);
    }
}

static void add_skipped_group(qc_report *report, const cJSON *backend, const char *format,
                              const char *op, const char *reason) {
    add_case(report, add_group(report, backend, format, op), "all",
             &(case_result){.verdict = VERDICT_NOT_TRIED, .message = (char *)reason});
}

cJSON *report_add_backend(qc_report *report, const char *name, const subject *s,
                          const char *reason) {
    cJSON *backend = json_append_object(report->root, "backends");
    json_add_name(backend, "name", name);
    if (s) {
        json_add_name(backend, "device", subject_backend(s)->device);
        json_add_name(backend, "model", subject_device_model(s));
        cJSON_AddBoolToObject(backend, "isolated", subject_is_isolated(s));
    } else {
        json_add_message(backend, "unavailable", reason);
        add_skipped_group(report, backend, "", "", reason);
    }
    cJSON_AddArrayToObject(backend, "kernels");
    cJSON_AddArrayToObject(backend, "skipped_operations");
    return backend;
}

void report_skip(qc_report *report, cJSON *backend, const char *format, const char *op,
                 const char *reason) {
    cJSON *entry = json_append_object(backend, "skipped_operations");
    cJSON_AddStringToObject(entry, "format", format);
    cJSON_AddStringToObject(entry, "op", op);
    cJSON_AddStringToObject(entry, "reason", reason);
    add_skipped_group(report, backend, format, op, reason);
}

static void add_contract(cJSON *kernel, const target *t) {
    const qc_contract *contract = &t->contract;
    cJSON *object = cJSON_AddObjectToObject(kernel, "contract");
    cJSON_AddStringToObject(object, "accumulate", qc_dtype_name(contract->accumulate));
    cJSON_AddNumberToObject(object, "alignment", contract->alignment);
    cJSON_AddBoolToObject(object, "deterministic", !contract->nondeterministic);
    cJSON_AddBoolToObject(object, "strided", contract->strided);
    cJSON_AddBoolToObject(object, "views", contract->views);
    cJSON_AddBoolToObject(object, "batch_invariant", contract->batch_invariant);
    FOR_EACH_FACT(fact) {
        bool takes_any = contract->complete && fact_choice(fact, t->format->name, 0);
        /* The zero rule is told even of an operation that has none. */
        bool applies =
            fact == fact_named("zero_rule") || fact_applies(fact, t->format->name, t->suite->op);
        if (applies && !takes_any && fact_is_declared(fact, contract) &&
            !json_member(object, fact->name)) {
            json_add_fact(object, fact, contract);
        }
    }
}

/* As sets of widths, 4 and 8 are valid too, so only the failures can give the slip away. */
static void add_hint(cJSON *kernel, const target *t, qc_tally tally) {
    uint32_t bits = target_own_contract(t)->bits;
    if (t->options->plugin && tally.failed > tally.passed && (bits == 4 || bits == 8)) {
        qc_error hint;
        qc_describe(&hint, "contract.bits is QC_BIT(%d); if %u bits were meant, write QC_BIT(%u)",
                    __builtin_ctz(bits), bits, bits);
        cJSON_AddStringToObject(kernel, "hint", hint.message);
    }
}

void report_add_kernel(qc_report *report, cJSON *backend, const kernel_run *run) {
    const target *t = &run->target;
    cJSON *kernel = json_append_object(backend, "kernels");
    cJSON_AddStringToObject(kernel, "format", t->format->name);
    cJSON_AddStringToObject(kernel, "op", t->suite->op);
    json_add_integer(kernel, "row", (int64_t)t->row);
    add_contract(kernel, t);
    cJSON *group = add_group(report, backend, t->format->name, t->suite->op);
    cJSON *failed_cases = cJSON_AddArrayToObject(kernel, "failed_cases");
    qc_tally before = report->tally;
    for (size_t i = 0; i < run->result_count; i++) {
        char name[CASE_NAME_SIZE];
        add_case(report, group, case_name(t, &run->results[i].c, name), &run->results[i]);
        if (verdict_is_failure(run->results[i].verdict) && failed_cases &&
            report->tally.failed - before.failed <= LISTED_FAILURES) {
            cJSON_AddItemToArray(failed_cases, cJSON_CreateString(name));
        }
    }
    report->tested += report->tally.passed + report->tally.failed - before.passed - before.failed;
    for (size_t i = 0; i < run->breach_count; i++) {
        qc_error name;
        qc_describe(&name, "%s/%zu", verdict_name(run->breaches[i].verdict), i);
        add_case(report, group, name.message, &run->breaches[i]);
    }
    qc_tally tally = {report->tally.passed - before.passed, report->tally.failed - before.failed,
                      report->tally.skipped - before.skipped};
    json_add_tally(kernel, tally);
    add_hint(kernel, t, tally);
    coverage_add(kernel, run);
    accuracy_add(kernel, run);
    batches_add(kernel, run);
    measured_add(kernel, run);
    gaps_add_kernel(cJSON_GetObjectItem(report->root, "not_covered"), run);
}

qc_status report_finish(qc_report *report, qc_error *error) {
    gaps_add_skips(cJSON_GetObjectItem(report->root, "not_covered"), report);
    bool added = cJSON_AddBoolToObject(report->root, "ok", qc_report_passed(report)) &&
                 json_add_tally(report->root, report->tally);
    return added ? QC_OK : OUT_OF_MEMORY(error);
}

bool qc_report_passed(const qc_report *report) {
    return report->tally.failed == 0 && report->tally.passed > 0;
}

qc_tally qc_report_tally(const qc_report *report) {
    return report->tally;
}

char *qc_report_render(const qc_report *report, qc_report_style style) {
    USE_DEFAULT_FLOAT_MODE();
    if (style == QC_REPORT_JSON) {
        return cJSON_PrintUnformatted(report->root);
    }
    char *text = NULL;
    size_t size = 0;
    FILE *out = open_memstream(&text, &size);
    if (!out) {
        return NULL;
    }
    if (style == QC_REPORT_JUNIT) {
        render_junit(out, report);
    } else {
        render_text(out, report, style == QC_REPORT_COLOUR);
    }
    if (fclose(out) != 0) {
        free(text);
        return NULL;
    }
    return text;
}

void qc_report_free(qc_report *report) {
    if (report) {
        cJSON_Delete(report->root);
        cJSON_Delete(report->groups);
        free(report);
    }
}
