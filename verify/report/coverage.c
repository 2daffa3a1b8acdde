/* What a kernel's cases covered, what it declined, what was not tried, and how accurate it was. */
#include "base/status.h"
#include "base/text.h"
#include "verify/report/report.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

enum {
    VALUE_SIZE = 72,
    MOST_VALUES = 1024,
    MOST_REASONS = 4
};

/* One way of telling cases apart. `value` writes the case's value number `index`, or else nothing;
 * it returns false when the case has no more. */
typedef struct facet {
    const char *name;
    bool (*value)(const target *t, const case_result *r, int index, char *text);
    bool sorted; /* by number; otherwise in order of appearance */
} facet;

static bool copy_value(char *text, const char *value) {
    qc_escape(value, text, VALUE_SIZE);
    return false;
}

static bool number_value(char *text, int64_t value) {
    if (value) {
        snprintf(text, VALUE_SIZE, "%" PRId64, value);
    }
    return false;
}

static bool probe_of(const target *t, const case_result *r, int index, char *text) {
    (void)index;
    return copy_value(text, t->suite->probes[r->c.probe]);
}

static bool bits_of(const target *t, const case_result *r, int index, char *text) {
    (void)t, (void)index;
    return number_value(text, r->c.bits);
}

static bool dtype_of(const target *t, const case_result *r, int index, char *text) {
    (void)t, (void)index;
    return copy_value(text, r->c.dtype ? qc_dtype_name(r->c.dtype) : "");
}

static bool rows_of(const target *t, const case_result *r, int index, char *text) {
    (void)t, (void)index;
    return number_value(text, r->c.m);
}

static bool layer_of(const target *t, const case_result *r, int index, char *text) {
    (void)t, (void)index;
    int length = snprintf(text, VALUE_SIZE, "%" PRId64 "x%" PRId64, r->c.n, r->c.k);
    if (r->c.group_size) {
        length +=
            snprintf(text + length, VALUE_SIZE - (size_t)length, "/g%" PRId64, r->c.group_size);
    }
    if (r->c.experts) {
        snprintf(text + length, VALUE_SIZE - (size_t)length, "/e%d", r->c.experts);
    }
    return false;
}

static bool option_of(const target *t, const case_result *r, int index, char *text) {
    if (!t->suite->options || !t->suite->options[index]) {
        const char *rows = r->c.strided ? "strided" : "";
        return copy_value(text, r->c.view != VIEW_NONE ? view_names[r->c.view] : rows);
    }
    copy_value(text, r->c.options & QC_BIT(index) ? t->suite->options[index] : "");
    return true;
}

static bool scenario_of(const target *t, const case_result *r, int index, char *text) {
    (void)t, (void)index;
    return copy_value(text, r->c.scenario ? scenario_names[r->c.scenario] : "");
}

static bool path_of(const target *t, const case_result *r, int index, char *text) {
    (void)t, (void)index;
    return copy_value(text, r->path);
}

static const facet facets[] = {
    {"probes", probe_of, false},   {"bits", bits_of, true},    {"dtypes", dtype_of, false},
    {"m", rows_of, true},          {"layers", layer_of, true}, {"options", option_of, false},
    {"state", scenario_of, false}, {"paths", path_of, false},
};

typedef struct value_count {
    char text[VALUE_SIZE];
    int64_t ran, failed, declined;
} value_count;

static size_t count_value(value_count *counts, size_t known, const char *text, verdict seen) {
    size_t i = 0;
    while (i < known && strcmp(counts[i].text, text) != 0) {
        i++;
    }
    if (i == MOST_VALUES) {
        return known;
    }
    if (i == known) {
        counts[known++] = (value_count){0};
        memcpy(counts[i].text, text, VALUE_SIZE);
    }
    counts[i].ran += seen == VERDICT_PASSED || verdict_is_failure(seen);
    counts[i].failed += verdict_is_failure(seen);
    counts[i].declined += seen == VERDICT_DECLINED;
    return known;
}

static int by_number(const void *a, const void *b) {
    return strverscmp(((const value_count *)a)->text, ((const value_count *)b)->text);
}

static size_t count_facet(const facet *f, const kernel_run *run, value_count *counts) {
    size_t known = 0;
    for (size_t at = 0; at < run->result_count; at++) {
        const case_result *r = &run->results[at];
        bool more = true;
        for (int index = 0; more; index++) {
            char text[VALUE_SIZE] = "";
            more = f->value(&run->target, r, index, text);
            known = *text ? count_value(counts, known, text, r->verdict) : known;
        }
    }
    if (f->sorted) {
        qsort(counts, known, sizeof *counts, by_number);
    }
    return known;
}

/* Returns how many cases have the verdict, and lists the first few of their reasons. */
static int64_t add_reasons(cJSON *reasons, const kernel_run *run, verdict wanted) {
    int64_t count = 0;
    for (size_t at = 0; at < run->result_count; at++) {
        const case_result *r = &run->results[at];
        count += r->verdict == wanted;
        if (r->verdict == wanted && *r->message && cJSON_GetArraySize(reasons) < MOST_REASONS) {
            qc_error first_line;
            qc_describe(&first_line, "%.*s", (int)strcspn(r->message, "\r\n"), r->message);
            json_append_once(reasons, escaped(first_line.message).text);
        }
    }
    return count;
}

static void add_not_tried(cJSON *kernel, const kernel_run *run) {
    cJSON *not_tried = cJSON_AddObjectToObject(kernel, "not_tried");
    cJSON *reasons = cJSON_AddArrayToObject(not_tried, "reasons");
    json_add_integer(not_tried, "cases", add_reasons(reasons, run, VERDICT_NOT_TRIED));
    for (int i = 0; i < MAX_NOTES && run->notes.notes[i]; i++) {
        json_append_once(reasons, run->notes.notes[i]);
    }
}

void coverage_add(cJSON *kernel, const kernel_run *run) {
    cJSON *covered = cJSON_AddObjectToObject(kernel, "covered");
    cJSON *declined = cJSON_AddObjectToObject(kernel, "declined");
    cJSON *failed = cJSON_AddObjectToObject(kernel, "failed_by_probe");
    json_add_integer(
        declined, "cases",
        add_reasons(cJSON_AddArrayToObject(declined, "reasons"), run, VERDICT_DECLINED));
    value_count *counts = calloc(MOST_VALUES, sizeof *counts);
    for (const facet *f = facets; counts && f < facets + LENGTH(facets); f++) {
        size_t known = count_facet(f, run, counts);
        cJSON *ran = cJSON_AddArrayToObject(covered, f->name);
        cJSON *never_ran = cJSON_AddArrayToObject(declined, f->name);
        for (const value_count *value = counts; value < counts + known; value++) {
            if (value->ran || value->declined) {
                json_append_once(value->ran ? ran : never_ran, value->text);
            }
            if (f->value == probe_of && value->failed) {
                cJSON *probe = cJSON_AddObjectToObject(failed, value->text);
                json_add_integer(probe, "failed", value->failed);
                json_add_integer(probe, "of", value->ran);
            }
        }
    }
    free(counts);
    add_not_tried(kernel, run);
}

void accuracy_add(cJSON *kernel, const kernel_run *run) {
    static const qc_dtype dtypes[] = {QC_F16, QC_BF16, QC_F32};
    cJSON_AddArrayToObject(kernel, "accuracy");
    for (size_t i = 0; i < LENGTH(dtypes); i++) {
        accuracy all = {0};
        for (size_t at = 0; at < run->result_count; at++) {
            const case_result *r = &run->results[at];
            const accuracy *one = &r->accuracy;
            if (r->c.dtype == dtypes[i]) {
                all.count += one->count;
                all.relative_rms += (double)one->count * one->relative_rms * one->relative_rms;
                all.rms += (double)one->count * one->rms * one->rms;
                all.max = fmax(all.max, one->max);
                all.share_of_bound = fmax(all.share_of_bound, one->share_of_bound);
                all.share_of_rms_limit = fmax(all.share_of_rms_limit, one->share_of_rms_limit);
            }
        }
        if (all.count > 0) {
            cJSON *entry = json_append_object(kernel, "accuracy");
            cJSON_AddStringToObject(entry, "dtype", qc_dtype_name(dtypes[i]));
            json_add_integer(entry, "outputs", all.count);
            cJSON_AddNumberToObject(entry, "relative_rms",
                                    sqrt(all.relative_rms / (double)all.count));
            cJSON_AddNumberToObject(entry, "rms", sqrt(all.rms / (double)all.count));
            cJSON_AddNumberToObject(entry, "max", all.max);
            cJSON_AddNumberToObject(entry, "share_of_bound", all.share_of_bound);
            cJSON_AddNumberToObject(entry, "share_of_rms_limit", all.share_of_rms_limit);
        }
    }
}

void batches_add(cJSON *kernel, const kernel_run *run) {
    int64_t compared = 0;
    const case_result *differing = NULL;
    for (const case_result *r = run->results; r < run->results + run->result_count; r++) {
        compared += r->batches;
        differing = !differing && r->differing_batch ? r : differing;
    }
    if (compared == 0) {
        return;
    }
    cJSON *seen = cJSON_AddObjectToObject(kernel, "batch");
    cJSON_AddBoolToObject(seen, "invariant", !differing);
    json_add_integer(seen, "compared", compared);
    if (differing) {
        char name[CASE_NAME_SIZE];
        cJSON_AddStringToObject(seen, "case", case_name(&run->target, &differing->c, name));
        json_add_integer(seen, "m", differing->c.m);
        json_add_integer(seen, "differing_m", differing->differing_batch);
    }
}
