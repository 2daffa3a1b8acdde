/* Choosing which failures to explain, and what the report keeps of each. */
#include "base/clock.h"
#include "base/sizes.h"
#include "base/status.h"
#include "verify/diagnosis/diagnosis.h"
#include "verify/report/report.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

enum {
    MOST_FINDINGS = 3, /* for a kernel, each with another verdict */
    PROBES_TO_TRY = 3, /* in search of a cause */
    TELLING_ROWS = 33, /* a map gains little from more */
    TEXT_INDENT = 2
};

static const double DIAGNOSIS_SECONDS = 60; /* for a kernel */
static const double CHEAP_TERMS = 0x1p23;

/* Lower is better to start from: cheap, plain, an early probe, and enough rows for a map. */
static int64_t awkwardness(const check_case *c) {
    double terms = fmax((double)c->m, 1) * (double)c->n * (double)c->k;
    int64_t rank = terms > CHEAP_TERMS ? (int64_t)log2(terms) : 0;
    rank = 2 * rank + (c->scenario != SCENARIO_PLAIN || c->strided || c->view != VIEW_NONE);
    rank = 64 * rank + c->probe;
    return 64 * rank + TELLING_ROWS - min_i64(c->m, TELLING_ROWS);
}

static const case_result *choose(const kernel_run *run, verdict wanted, uint64_t probes_tried) {
    const case_result *best = NULL;
    for (size_t at = 0; at < run->result_count; at++) {
        const case_result *r = &run->results[at];
        if (r->verdict == wanted && !(probes_tried >> r->c.probe & 1) &&
            (!best || awkwardness(&r->c) < awkwardness(&best->c))) {
            best = r;
        }
    }
    return best;
}

static qc_status explain(kernel_run *run, const case_result *seen, double deadline, diagnosis *d,
                         qc_error *error) {
    const target *t = &run->target;
    *d = (diagnosis){.smallest = seen->c, .verdict = seen->verdict};
    TRY(kernel_run_use_layer(run, seen->c.layer, error));
    if (!subject_is_usable(t->subject)) {
        return QC_OK;
    }
    double budget = t->options->only_case ? 0 : fmax(deadline - monotonic_seconds(), 1);
    failure f = {t, seen->c, seen->verdict, run->results, run->result_count, budget};
    return diagnose(&f, d, error);
}

static bool has_cause(const diagnosis *d) {
    return d->cause.id && strcmp(d->cause.id, "none") != 0 && strcmp(d->cause.id, "several") != 0;
}

/* A wrong answer that one probe cannot explain, another may. */
static qc_status explain_best(kernel_run *run, const case_result **seen, double deadline,
                              diagnosis *d, qc_error *error) {
    TRY(explain(run, *seen, deadline, d, error));
    uint64_t tried = (uint64_t)1 << (*seen)->c.probe;
    bool was_searched = d->verdict == VERDICT_WRONG && d->cause.id;
    for (int i = 1; i < PROBES_TO_TRY && was_searched && !has_cause(d) && !d->declaration.id; i++) {
        const case_result *other = choose(run, VERDICT_WRONG, tried);
        if (!other || monotonic_seconds() > deadline) {
            break;
        }
        tried |= (uint64_t)1 << other->c.probe;
        diagnosis second;
        TRY(explain(run, other, deadline, &second, error));
        if (has_cause(&second)) {
            *d = second;
            *seen = other;
        }
    }
    return kernel_run_use_layer(run, (*seen)->c.layer, error);
}

static void print_shell_word(FILE *out, const char *before, const char *word) {
    static const char plain[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+.,/:@=";
    const char *quote = word[strspn(word, plain)] ? "'" : "";
    fprintf(out, " %s%s%s", before, quote, *word == '-' ? "./" : "");
    for (; *word; word++) {
        fputs(*word == '\'' ? "'\\''" : (char[]){*word, '\0'}, out);
    }
    fputs(quote, out);
}

static void print_replay(FILE *out, const target *t, const char *name, verdict seen) {
    const qc_verify_options *options = t->options;
    if (options->replay_prefix) {
        fprintf(out, "%s%s%s", options->replay_prefix, name,
                options->replay_suffix ? options->replay_suffix : "");
        return;
    }
    fputs("quantcheck verify", out);
    if (options->plugin) {
        print_shell_word(out, "", options->plugin);
    } else {
        print_shell_word(out, "--backend ", subject_backend(t->subject)->name);
    }
    if (t->layer) {
        print_shell_word(out, "--checkpoint ", options->checkpoint);
    }
    if (t->layer && options->checkpoint_format) {
        print_shell_word(out, "--checkpoint-format ", options->checkpoint_format);
    }
    if (t->contract.activations && !target_own_contract(t)->activations) {
        print_shell_word(out, "--activations ", t->contract.activations);
    }
    if (options->threads) {
        fprintf(out, " --threads %d", options->threads);
    }
    if (seen == VERDICT_HANG && options->timeout_seconds > 0) {
        fprintf(out, " --timeout %g", options->timeout_seconds);
    }
    fprintf(out, " --case %s", name);
}

static void add_case_fields(cJSON *finding, const target *t, const check_case *c) {
    char name[CASE_NAME_SIZE];
    cJSON_AddStringToObject(finding, "case", case_name(t, c, name));
    cJSON_AddStringToObject(finding, "probe", t->suite->probes[c->probe]);
    json_add_integer(finding, "m", c->m);
    json_add_integer(finding, "n", c->n);
    json_add_integer(finding, "k", c->k);
    json_add_integer(finding, "bits", c->bits);
    json_add_integer(finding, "group_size", c->group_size);
    cJSON_AddStringToObject(finding, "dtype", qc_dtype_name(c->dtype));
    cJSON_AddStringToObject(finding, "state", scenario_names[c->scenario]);
    if (c->experts) {
        json_add_integer(finding, "expert_count", c->experts);
        json_add_integer(finding, "top_k", c->slots);
    }
    if (t->layer) {
        json_add_name(finding, "layer", t->layer->info.name);
    }
}

/* Both texts are made in one stream, with a NUL between them. */
static qc_status add_texts(cJSON *finding, const target *t, const diagnosis *d, qc_error *error) {
    char *texts = NULL;
    size_t size = 0;
    FILE *out = open_memstream(&texts, &size);
    if (!out) {
        return OUT_OF_MEMORY(error);
    }
    char name[CASE_NAME_SIZE];
    print_replay(out, t, case_name(t, &d->smallest, name), d->verdict);
    fputc('\0', out);
    diagnosis_text(out, d, TEXT_INDENT);
    bool written = fclose(out) == 0;
    if (written) {
        json_add_message(finding, "replay", texts);
        cJSON_AddStringToObject(finding, "explanation", texts + strlen(texts) + 1);
    }
    free(texts);
    return written ? QC_OK : OUT_OF_MEMORY(error);
}

/* A file that cannot be written must not cost the report. */
static qc_status save(qc_report *report, cJSON *finding, const target *t, const diagnosis *d,
                      qc_error *error) {
    const char *path = t->options->save_case;
    if (!path || report->case_saved) {
        return QC_OK;
    }
    qc_error reason = {""};
    qc_status status = diagnosis_save(t, &d->smallest, d->verdict, path, &reason);
    report->case_saved = status == QC_OK;
    if (report->case_saved) {
        json_add_name(finding, "saved", path);
    } else {
        json_add_message(finding, "not_saved", reason.message);
    }
    return status == QC_ERROR_CANCELLED ? QC_FAIL(error, status, "cancelled") : QC_OK;
}

static cJSON *start_finding(qc_report *report, const target *t, verdict seen) {
    cJSON *finding = json_append_object(report->root, "findings");
    json_add_name(finding, "backend", subject_backend(t->subject)->name);
    cJSON_AddStringToObject(finding, "format", t->format->name);
    cJSON_AddStringToObject(finding, "op", t->suite->op);
    cJSON_AddStringToObject(finding, "verdict", verdict_name(seen));
    return finding;
}

/* No call went wrong, so there is nothing to shrink or explain. */
static qc_status add_breach(qc_report *report, kernel_run *run, const case_result *breach,
                            qc_error *error) {
    const target *t = &run->target;
    cJSON *finding = start_finding(report, t, breach->verdict);
    if (!json_add_message(finding, "message", breach->message)) {
        return OUT_OF_MEMORY(error);
    }
    if (breach->c.k == 0) {
        return QC_OK;
    }
    TRY(kernel_run_use_layer(run, breach->c.layer, error));
    add_case_fields(finding, t, &breach->c);
    return add_texts(finding, t, &(diagnosis){.smallest = breach->c, .verdict = breach->verdict},
                     error);
}

static qc_status add_finding(qc_report *report, kernel_run *run, const case_result *seen,
                             double deadline, qc_error *error) {
    const target *t = &run->target;
    diagnosis d;
    TRY(explain_best(run, &seen, deadline, &d, error));
    cJSON *finding = start_finding(report, t, d.verdict);
    add_case_fields(finding, t, &d.smallest);
    json_add_message(finding, "message", d.recurred ? d.message.message : seen->message);
    cJSON_AddBoolToObject(finding, "recurred", d.recurred);
    char name[CASE_NAME_SIZE];
    cJSON *first = cJSON_AddObjectToObject(finding, "found_in");
    cJSON_AddStringToObject(first, "case", case_name(t, &seen->c, name));
    cJSON_AddStringToObject(first, "verdict", verdict_name(seen->verdict));
    json_add_message(first, "message", seen->message);
    json_add_name(first, "path", seen->path);
    if (!finding || !diagnosis_json(&d, finding)) {
        return OUT_OF_MEMORY(error);
    }
    TRY(add_texts(finding, t, &d, error));
    return save(report, finding, t, &d, error);
}

qc_status report_add_findings(qc_report *report, kernel_run *run, qc_error *error) {
    /* What stops a kernel comes before what it gets wrong. */
    static const verdict order[] = {VERDICT_DEVICE_FAULT, VERDICT_CRASH,
                                    VERDICT_WRONG,        VERDICT_MARGIN_WRITTEN,
                                    VERDICT_UNREPEATABLE, VERDICT_ERROR,
                                    VERDICT_HANG,         VERDICT_INPUT_CHANGED,
                                    VERDICT_NOT_REFUSED,  VERDICT_FLOAT_MODE_CHANGED,
                                    VERDICT_STALE,        VERDICT_BATCH_VARIANT,
                                    VERDICT_DECLINED_DATA};
    for (size_t i = 0; i < run->breach_count; i++) {
        TRY(add_breach(report, run, &run->breaches[i], error));
    }
    const case_result *chosen[MOST_FINDINGS];
    int count = 0;
    for (size_t i = 0; i < LENGTH(order) && count < MOST_FINDINGS; i++) {
        chosen[count] = choose(run, order[i], 0);
        count += chosen[count] != NULL;
    }
    double end = monotonic_seconds() + DIAGNOSIS_SECONDS;
    for (int i = 0; i < count; i++) {
        double now = monotonic_seconds();
        TRY(add_finding(report, run, chosen[i], now + (end - now) / (count - i), error));
    }
    return QC_OK;
}
