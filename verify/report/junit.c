/* The report for CI: a test suite for each kernel, and a test for each case. */
#include "base/text.h"
#include "verify/report/report.h"

#include <inttypes.h>
#include <stdlib.h>

static void print_attribute(FILE *out, const char *name, const char *value) {
    fprintf(out, " %s=\"", name);
    print_xml_escaped(out, value);
    fputc('"', out);
}

static void print_counts(FILE *out, qc_tally tally) {
    fprintf(out,
            " tests=\"%" PRId64 "\" failures=\"%" PRId64 "\" errors=\"0\" skipped=\"%" PRId64
            "\">\n",
            tally.passed + tally.failed + tally.skipped, tally.failed, tally.skipped);
}

/* The case that a finding came from carries the whole diagnosis. */
static void print_diagnosis(FILE *out, const qc_report *report, const char *group,
                            const char *name) {
    const cJSON *finding = NULL;
    cJSON_ArrayForEach(finding, json_member(report->root, "findings")) {
        const char *backend = json_text_or_empty(finding, "backend");
        if (strncmp(group, backend, strlen(backend)) != 0 ||
            strcmp(json_text_or_empty(json_member(finding, "found_in"), "case"), name) != 0) {
            continue;
        }
        char *text = NULL;
        size_t size = 0;
        FILE *memory = open_memstream(&text, &size);
        if (memory) {
            render_finding(memory, finding, false);
            print_xml_escaped(out, fclose(memory) == 0 ? text : "");
        }
        free(text);
    }
}

static void print_case(FILE *out, const qc_report *report, const char *group, const cJSON *entry) {
    const char *name = json_text_or_empty(entry, "name");
    const char *failure_type = json_text(entry, "failure");
    const char *skip_type = json_text(entry, "skipped");
    const char *message = json_text_or_empty(entry, "message");
    fputs("    <testcase", out);
    print_attribute(out, "classname", group);
    print_attribute(out, "name", name);
    /* Whole numbers, since the caller's locale may write a decimal comma. */
    int64_t milliseconds = (int64_t)(1000 * json_number(entry, "seconds"));
    fprintf(out, " time=\"%" PRId64 ".%03" PRId64 "\"", milliseconds / 1000, milliseconds % 1000);
    if (failure_type) {
        fputs("><failure", out);
        print_attribute(out, "type", failure_type);
        print_attribute(out, "message", message);
        fputc('>', out);
        print_diagnosis(out, report, group, name);
        fputs("</failure></testcase>\n", out);
    } else if (skip_type) {
        fputs("><skipped", out);
        print_attribute(out, "message", *message ? message : skip_type);
        fputs("/></testcase>\n", out);
    } else {
        fputs("/>\n", out);
    }
}

static void print_group(FILE *out, const qc_report *report, const cJSON *group) {
    const char *name = json_text_or_empty(group, "name");
    const cJSON *cases = json_member(group, "cases");
    const cJSON *entry = NULL;
    qc_tally tally = {0};
    cJSON_ArrayForEach(entry, cases) {
        if (json_text(entry, "failure")) {
            tally.failed++;
        } else if (json_text(entry, "skipped")) {
            tally.skipped++;
        } else {
            tally.passed++;
        }
    }
    fputs("  <testsuite", out);
    print_attribute(out, "name", name);
    print_counts(out, tally);
    cJSON_ArrayForEach(entry, cases) {
        print_case(out, report, name, entry);
    }
    fputs("  </testsuite>\n", out);
}

void render_junit(FILE *out, const qc_report *report) {
    qc_tally tally = report->tally;
    bool tested_nothing = tally.passed + tally.failed == 0;
    tally.failed += tested_nothing;
    fputs(JUNIT_OPENING, out);
    print_counts(out, tally);
    const cJSON *group = NULL;
    cJSON_ArrayForEach(group, json_member(report->groups, "groups")) {
        print_group(out, report, group);
    }
    if (tested_nothing) {
        fputs("  <testsuite name=\"run\"", out);
        print_counts(out, (qc_tally){.failed = 1});
        fputs("    <testcase classname=\"run\" name=\"something was tested\">"
              "<failure message=\"nothing was tested\"/></testcase>\n  </testsuite>\n",
              out);
    }
    fputs("</testsuites>\n", out);
}
