#include "verify/vectors/report.h"

#include "base/float_mode.h"
#include "base/status.h"
#include "base/text.h"
#include "verify/report/members.h"

#include <stdlib.h>

/* The report is kept as the object that --json prints. */
struct qc_vectors_report {
    cJSON *root;
};

enum {
    REPORT_VERSION = 1,
    FAILURES_SHOWN_FOR_A_FILE = 10,
    SKIP_REASONS_SHOWN = 16,
    MESSAGE_INDENT = 7
};

static const char *const count_names[] = {
    [VECTOR_PASSED] = "passed", [VECTOR_FAILED] = "failed", [VECTOR_SKIPPED] = "skipped"};

static bool add_counts(cJSON *object) {
    bool added = true;
    for (size_t i = 0; i < LENGTH(count_names); i++) {
        added &= cJSON_AddNumberToObject(object, count_names[i], 0) != NULL;
    }
    return added;
}

static cJSON *member(const cJSON *object, const char *name) {
    return cJSON_GetObjectItemCaseSensitive(object, name);
}

static void increment(cJSON *object, const char *name) {
    cJSON *count = member(object, name);
    cJSON_SetNumberHelper(count, cJSON_GetNumberValue(count) + 1);
}

qc_status vectors_report_create(const char *backend, qc_vectors_report **report, qc_error *error) {
    qc_vectors_report *made = calloc(1, sizeof *made);
    if (!made || !(made->root = cJSON_CreateObject()) ||
        !cJSON_AddNumberToObject(made->root, "version", REPORT_VERSION) ||
        !json_add_name(made->root, "backend", backend) || !add_counts(made->root) ||
        !cJSON_AddArrayToObject(made->root, "files")) {
        qc_vectors_free(made);
        return OUT_OF_MEMORY(error);
    }
    *report = made;
    return QC_OK;
}

qc_status vectors_report_file(qc_vectors_report *report, const char *path, const char *format,
                              const char *op, cJSON **entry, qc_error *error) {
    cJSON *file = *entry = json_append_object(report->root, "files");
    bool added = file && json_add_name(file, "path", path) &&
                 json_add_name(file, "format", format) && json_add_name(file, "op", op) &&
                 add_counts(file) && cJSON_AddArrayToObject(file, "ran") &&
                 cJSON_AddArrayToObject(file, "failures") && cJSON_AddArrayToObject(file, "skips");
    return added ? QC_OK : OUT_OF_MEMORY(error);
}

qc_status vectors_report_case(qc_vectors_report *report, cJSON *entry, const char *id,
                              const vector_result *result, qc_error *error) {
    increment(report->root, count_names[result->verdict]);
    increment(entry, count_names[result->verdict]);
    bool added =
        !*result->path || json_append_once(member(entry, "ran"), escaped(result->path).text);
    if (result->verdict != VECTOR_PASSED) {
        cJSON *item =
            json_append_object(entry, result->verdict == VECTOR_FAILED ? "failures" : "skips");
        added &= item && json_add_name(item, "id", id) &&
                 json_add_message(item, "reason", result->why.message);
    }
    return added ? QC_OK : OUT_OF_MEMORY(error);
}

static qc_tally tally_of(const cJSON *object) {
    return (qc_tally){(int64_t)member(object, "passed")->valuedouble,
                      (int64_t)member(object, "failed")->valuedouble,
                      (int64_t)member(object, "skipped")->valuedouble};
}

qc_tally qc_vectors_tally(const qc_vectors_report *report) {
    return tally_of(report->root);
}

bool qc_vectors_passed(const qc_vectors_report *report) {
    qc_tally tally = qc_vectors_tally(report);
    return tally.failed == 0 && tally.passed > 0;
}

static void print_failures(FILE *out, const cJSON *file) {
    int shown = 0;
    for (const cJSON *item = member(file, "failures")->child; item; item = item->next) {
        if (shown++ == FAILURES_SHOWN_FOR_A_FILE) {
            fputs("  --json lists the rest\n", out);
            return;
        }
        const char *id = json_text(item, "id");
        fprintf(out, "  FAIL %s%s%s: ", json_text(file, "path"), id ? ", case " : "", id ? id : "");
        print_indented(out, MESSAGE_INDENT, json_text(item, "reason"));
    }
}

/* Each reason is shown once. */
typedef struct skip_counts {
    const char *reasons[SKIP_REASONS_SHOWN];
    int counts[SKIP_REASONS_SHOWN + 1]; /* the last is of all other reasons */
    size_t known;
} skip_counts;

static void count_skips(skip_counts *skips, const cJSON *file) {
    for (const cJSON *item = member(file, "skips")->child; item; item = item->next) {
        const char *reason = json_text(item, "reason");
        size_t i = 0;
        while (i < skips->known && strcmp(skips->reasons[i], reason) != 0) {
            i++;
        }
        if (i == skips->known && i < SKIP_REASONS_SHOWN) {
            skips->reasons[skips->known++] = reason;
        }
        skips->counts[i]++;
    }
}

static void print_skips(FILE *out, const skip_counts *skips) {
    for (size_t i = 0; i <= SKIP_REASONS_SHOWN && skips->counts[i] > 0; i++) {
        fprintf(out, "skipped %d: ", skips->counts[i]);
        print_indented(out, MESSAGE_INDENT,
                       i < skips->known ? skips->reasons[i] : "other reasons, which --json lists");
    }
}

static void print_file(FILE *out, const cJSON *file) {
    qc_tally tally = tally_of(file);
    if (json_text(file, "format") && tally.passed + tally.failed > 0) {
        int width = fprintf(out, "%s/%s", json_text(file, "format"), json_text(file, "op"));
        fprintf(out, "%*s %3d of %3d", width < 42 ? 42 - width : 0, "", (int)tally.passed,
                (int)(tally.passed + tally.failed + tally.skipped));
        const cJSON *paths = member(file, "ran");
        for (const cJSON *path = paths->child; path; path = path->next) {
            fprintf(out, "%s%s", path == paths->child ? "  " : ", ", path->valuestring);
        }
        fputc('\n', out);
    }
    print_failures(out, file);
}

char *qc_vectors_render(const qc_vectors_report *report, bool json) {
    USE_DEFAULT_FLOAT_MODE();
    if (json) {
        return cJSON_Print(report->root);
    }
    char *text = NULL;
    size_t size = 0;
    FILE *out = open_memstream(&text, &size);
    if (!out) {
        return NULL;
    }
    fprintf(out, "Golden vectors on %s\n\n", json_text(report->root, "backend"));
    skip_counts skips = {0};
    for (const cJSON *file = member(report->root, "files")->child; file; file = file->next) {
        print_file(out, file);
        count_skips(&skips, file);
    }
    print_skips(out, &skips);
    qc_tally tally = qc_vectors_tally(report);
    fputs(tally.passed + tally.failed == 0
              ? "\nNo case ran, so the run fails. Choose vectors that the kernels take.\n"
              : "\n",
          out);
    print_tally(out, tally);
    if (fclose(out) != 0) {
        free(text);
        return NULL;
    }
    return text;
}

void qc_vectors_free(qc_vectors_report *report) {
    if (report) {
        cJSON_Delete(report->root);
        free(report);
    }
}
