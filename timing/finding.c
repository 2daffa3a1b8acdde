#include "timing/finding.h"

#include "base/status.h"
#include "verify/report/report.h"

static bool count_failure(cJSON *tally) {
    int64_t failed = (int64_t)json_number(tally, "failed");
    cJSON_DeleteItemFromObject(tally, "failed");
    return json_add_integer(tally, "failed", failed + 1);
}

static bool count_kernel_failure(const qc_report *report, size_t row) {
    const cJSON *backend = cJSON_GetArrayItem(json_member(report->root, "backends"), 0);
    cJSON *kernel = NULL;
    cJSON_ArrayForEach(kernel, json_member(backend, "kernels")) {
        if (json_number(kernel, "row") == (double)row) {
            return count_failure(kernel);
        }
    }
    return true;
}

/* A finding names the verdict twice, since the checker may find another on a smaller case. */
static bool add_verdict(cJSON *object, const char *case_text, const outcome *seen) {
    return cJSON_AddStringToObject(object, "verdict", verdict_name(seen->verdict)) &&
           cJSON_AddStringToObject(object, "case", case_text) &&
           json_add_message(object, "message", seen->message.message);
}

static bool add_fields(cJSON *finding, const timed_case *timed) {
    const target *t = &timed->target;
    const check_case *c = &timed->c;
    return json_add_name(finding, "backend", subject_backend(t->subject)->name) &&
           cJSON_AddStringToObject(finding, "format", t->format->name) &&
           cJSON_AddStringToObject(finding, "op", t->suite->op) &&
           cJSON_AddStringToObject(finding, "probe", t->suite->probes[c->probe]) &&
           json_add_integer(finding, "m", c->m) && json_add_integer(finding, "n", c->n) &&
           json_add_integer(finding, "k", c->k) && json_add_integer(finding, "bits", c->bits) &&
           json_add_integer(finding, "group_size", c->group_size) &&
           cJSON_AddStringToObject(finding, "dtype", qc_dtype_name(c->dtype)) &&
           cJSON_AddStringToObject(finding, "state", "timing");
}

static bool add_junit_case(const qc_report *report, const char *case_text, const outcome *seen) {
    cJSON *group = json_append_object(report->groups, "groups");
    if (!cJSON_AddStringToObject(group, "name", "timing") ||
        !cJSON_AddArrayToObject(group, "cases")) {
        return false;
    }
    cJSON *entry = json_append_object(group, "cases");
    return cJSON_AddStringToObject(entry, "name", case_text) &&
           cJSON_AddStringToObject(entry, "failure", verdict_name(seen->verdict)) &&
           json_add_message(entry, "message", seen->message.message);
}

qc_status finding_add(qc_report *report, const timed_case *timed, const outcome *seen,
                      qc_error *error) {
    char name[CASE_NAME_SIZE];
    case_name(&timed->target, &timed->c, name);
    report->tally.failed++;
    cJSON_DeleteItemFromObject(report->root, "ok");
    cJSON *finding = json_append_object(report->root, "findings");
    bool added = add_fields(finding, timed) && add_verdict(finding, name, seen) &&
                 add_verdict(cJSON_AddObjectToObject(finding, "found_in"), name, seen) &&
                 cJSON_AddFalseToObject(report->root, "ok") && count_failure(report->root) &&
                 count_kernel_failure(report, timed->target.row) &&
                 add_junit_case(report, name, seen);
    return added ? QC_OK : OUT_OF_MEMORY(error);
}

const char *reason_for_declining(const qc_report *report) {
    const cJSON *group = NULL;
    cJSON_ArrayForEach(group, json_member(report->groups, "groups")) {
        const cJSON *entry = NULL;
        cJSON_ArrayForEach(entry, json_member(group, "cases")) {
            if (strcmp(json_text_or_empty(entry, "skipped"), verdict_name(VERDICT_DECLINED)) == 0) {
                return json_text_or_empty(entry, "message");
            }
        }
    }
    return NULL;
}
