/* The report for people. The JSON's strings are safe to show already. */
#include "base/text.h"
#include "base/status.h"
#include "verify/report/report.h"

enum {
    LINE_WIDTH = 100,
    KERNEL_LABEL_WIDTH = 11,
    FINDING_LABEL_WIDTH = 9, /* as in a diagnosis */
    DETAILED_KERNELS = 6,    /* with more than this, each gets a line or two */
    MOST_LISTED = 40
};

typedef struct page {
    FILE *out;
    bool colour;
    int label_width;
    int column, indent; /* of the field being written */
} page;

static const char RED[] = "1;31";
static const char GREEN[] = "32";
static const char YELLOW[] = "33";
static const char BOLD[] = "1";

static void print_styled(const page *p, const char *style, const char *text) {
    if (p->colour) {
        fprintf(p->out, "\033[%sm%s\033[0m", style, text);
    } else {
        fputs(text, p->out);
    }
}

/* A field is a label and pieces, which wrap under each other. */
static void begin_field(page *p, int indent, const char *label) {
    p->indent = p->column = indent + p->label_width;
    fprintf(p->out, "%*s%-*s", indent, "", p->label_width, label);
}

__attribute__((format(printf, 3, 4))) static void add_piece(page *p, const char *separator,
                                                            const char *format, ...) {
    char text[sizeof(qc_error)];
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    if (p->column > p->indent) {
        bool wraps = p->column + 3 + length > LINE_WIDTH;
        fprintf(p->out, "%s%s%*s", separator, wraps ? "\n" : " ", wraps ? p->indent : 0, "");
        p->column = wraps ? p->indent : p->column + (int)strlen(separator) + 1;
    }
    fputs(text, p->out);
    p->column += length;
}

static void add_list(page *p, const char *separator, const char *title, const cJSON *values) {
    int listed = 0;
    const cJSON *value = NULL;
    cJSON_ArrayForEach(value, values) {
        if (listed == MOST_LISTED) {
            add_piece(p, ",", "and %d more", cJSON_GetArraySize(values) - listed);
            break;
        }
        add_piece(p, listed ? "," : separator, "%s%s", listed ? "" : title, value->valuestring);
        listed++;
    }
}

/* Text of several lines, as a traceback is, keeps them. */
static void print_field(page *p, int indent, const char *label, const char *text) {
    if (!text || !*text) {
        return;
    }
    begin_field(p, indent, label);
    print_indented(p->out, p->indent, text);
}

static const struct {
    const char *key, *label, *title;
} facets[] = {
    {"probes", "probes", "probes "}, {"bits", "bits", "bits "},
    {"dtypes", "types", "types "},   {"m", "M", "M = "},
    {"layers", "N x K", "N x K = "}, {"options", "options", "options "},
    {"state", "state", "state "},    {"paths", "code", "code "},
};

/* `value` may be NULL. */
static void add_fact(page *p, const cJSON *value) {
    if (!value) {
        return;
    }
    char *json = cJSON_PrintUnformatted(value);
    if (cJSON_IsTrue(value)) {
        add_piece(p, ",", "%s", value->string);
    } else if (json) {
        add_piece(p, ",", "%s %s", value->string,
                  cJSON_IsString(value) ? value->valuestring : json);
    }
    cJSON_free(json);
}

static void print_covered(page *p, const cJSON *kernel) {
    const cJSON *contract = json_member(kernel, "contract");
    begin_field(p, 4, "contract");
    add_piece(p, ",", "sums in %s", json_text_or_empty(contract, "accumulate"));
    add_piece(p, ",", "alignment %.0f", json_number(contract, "alignment"));
    add_piece(p, ",", "%s",
              cJSON_IsTrue(json_member(contract, "deterministic")) ? "deterministic"
                                                                   : "not deterministic");
    if (json_text(contract, "zero_rule")) {
        add_piece(p, ",", "zero rule %s", json_text(contract, "zero_rule"));
    }
    for (const contract_fact *fact = fact_named("zero_rule") + 1;
         fact < contract_facts + CONTRACT_FACT_COUNT; fact++) {
        add_fact(p, json_member(contract, fact->name));
    }
    fputc('\n', p->out);
    for (size_t i = 0; i < LENGTH(facets); i++) {
        const cJSON *values = json_member(json_member(kernel, "covered"), facets[i].key);
        if (cJSON_GetArraySize(values) > 0) {
            begin_field(p, 4, facets[i].label);
            add_list(p, "", "", values);
            fputc('\n', p->out);
        }
    }
}

static void print_accuracy(page *p, const cJSON *kernel, bool detailed) {
    const cJSON *entries = json_member(kernel, "accuracy");
    const cJSON *entry = NULL;
    cJSON_ArrayForEach(entry, entries) {
        if (detailed || entry == entries->child) {
            begin_field(p, 4, entry == entries->child ? "accuracy" : "");
        }
        const char *dtype = json_text_or_empty(entry, "dtype");
        if (detailed) {
            add_piece(p, "",
                      "%s: relative error %.1e; rms %.2f u, max %.1f u; %.2g%% of the rms limit",
                      dtype, json_number(entry, "relative_rms"), json_number(entry, "rms"),
                      json_number(entry, "max"), 100 * json_number(entry, "share_of_rms_limit"));
        } else {
            add_piece(p, ",", "%s %.1e (%.2f u)", dtype, json_number(entry, "relative_rms"),
                      json_number(entry, "rms"));
        }
        fputs(detailed || !entry->next ? "\n" : "", p->out);
    }
}

static void print_batch(page *p, const cJSON *kernel) {
    const cJSON *seen = json_member(kernel, "batch");
    if (!seen) {
        return;
    }
    begin_field(p, 4, "batch");
    if (cJSON_IsTrue(json_member(seen, "invariant"))) {
        fprintf(p->out, "invariant: rows kept their bits in %.0f smaller batches\n",
                json_number(seen, "compared"));
    } else {
        fprintf(p->out, "not invariant: a row had other bits at M = %.0f than at M = %.0f\n",
                json_number(seen, "differing_m"), json_number(seen, "m"));
    }
}

static void print_measured(page *p, const cJSON *kernel) {
    const cJSON *seen = json_member(kernel, "measured");
    if (json_member(seen, "ties")) {
        begin_field(p, 4, "ties");
        fprintf(p->out, "its quantizer's rule is %s\n", json_text_or_empty(seen, "ties"));
    }
    bool is_least = json_member(seen, "sum_bits_at_least") != NULL;
    if (!is_least && !json_member(seen, "sum_bits")) {
        return;
    }
    begin_field(p, 4, "sums");
    fprintf(p->out, "its running sum keeps %s%.0f bits", is_least ? "at least " : "",
            json_number(seen, is_least ? "sum_bits_at_least" : "sum_bits"));
    if (json_member(seen, "sum_span")) {
        fprintf(p->out, ", and goes to f32 every %.0f terms", json_number(seen, "sum_span"));
    } else if (json_member(seen, "sum_span_above")) {
        fprintf(p->out, ", over more than %.0f terms: no promotion to f32 was seen",
                json_number(seen, "sum_span_above"));
    }
    fputc('\n', p->out);
}

static void print_declined(page *p, const cJSON *kernel) {
    const cJSON *declined = json_member(kernel, "declined");
    if (json_number(declined, "cases") == 0) {
        return;
    }
    begin_field(p, 4, "declined");
    add_piece(p, "", "%.0f case%s", json_number(declined, "cases"),
              json_number(declined, "cases") == 1 ? "" : "s");
    for (size_t i = 0; i < LENGTH(facets); i++) {
        add_list(p, ";", facets[i].title, json_member(declined, facets[i].key));
    }
    fputc('\n', p->out);
    const cJSON *reason = NULL;
    cJSON_ArrayForEach(reason, json_member(declined, "reasons")) {
        print_field(p, 4, "", reason->valuestring);
    }
}

static void print_failed_probes(page *p, const cJSON *kernel) {
    const cJSON *probes = json_member(kernel, "failed_by_probe");
    if (cJSON_GetArraySize(probes) > 0) {
        begin_field(p, 4, "failed");
        const cJSON *probe = NULL;
        cJSON_ArrayForEach(probe, probes) {
            add_piece(p, ",", "%s %.0f of %.0f", probe->string, json_number(probe, "failed"),
                      json_number(probe, "of"));
        }
        fputc('\n', p->out);
    }
}

static const cJSON *reasons_not_tried(const cJSON *kernel) {
    return json_member(json_member(kernel, "not_tried"), "reasons");
}

static bool given_earlier(const cJSON *first, const cJSON *kernel, const char *text) {
    for (; first != kernel; first = first->next) {
        const cJSON *reason = NULL;
        cJSON_ArrayForEach(reason, reasons_not_tried(first)) {
            if (strcmp(reason->valuestring, text) == 0) {
                return true;
            }
        }
    }
    return false;
}

/* Of the kernels from `first` up to `end`, each reason once. */
static void print_not_tried(page *p, int indent, const cJSON *first, const cJSON *end) {
    const char *label = "not tried";
    for (const cJSON *kernel = first; kernel != end; kernel = kernel->next) {
        const cJSON *reason = NULL;
        cJSON_ArrayForEach(reason, reasons_not_tried(kernel)) {
            if (!given_earlier(first, kernel, reason->valuestring)) {
                print_field(p, indent, label, reason->valuestring);
                label = "";
            }
        }
    }
}

static void print_kernel(page *p, const cJSON *kernel, bool detailed) {
    double passed = json_number(kernel, "passed");
    double failed = json_number(kernel, "failed");
    double skipped = json_number(kernel, "skipped");
    fputs("  ", p->out);
    if (failed) {
        print_styled(p, RED, "FAIL");
    } else if (passed) {
        print_styled(p, GREEN, "ok  ");
    } else {
        print_styled(p, YELLOW, "skip");
    }
    qc_error name;
    qc_describe(&name, "%s.%s", json_text_or_empty(kernel, "format"),
                json_text_or_empty(kernel, "op"));
    p->column = 6 + fprintf(p->out, " %-*s", detailed ? 0 : 26, name.message);
    p->column += fprintf(p->out, detailed ? ": %.0f passed" : "%5.0f passed", passed);
    p->column += failed ? fprintf(p->out, ", %.0f failed", failed) : 0;
    p->column += skipped ? fprintf(p->out, ", %.0f skipped", skipped) : 0;
    p->indent = 4 + p->label_width;
    if (!detailed) {
        add_list(p, ";", "ran ", json_member(json_member(kernel, "covered"), "paths"));
    }
    fputc('\n', p->out);
    print_failed_probes(p, kernel);
    print_field(p, 4, "hint", json_text(kernel, "hint"));
    if (detailed) {
        print_measured(p, kernel);
    }
    if (failed) {
        return; /* what matters follows below */
    }
    if (detailed) {
        print_covered(p, kernel);
    }
    print_accuracy(p, kernel, detailed);
    if (detailed) {
        print_batch(p, kernel);
    }
    print_declined(p, kernel);
    if (detailed) {
        print_not_tried(p, 4, kernel, kernel->next);
    }
}

/* Operations that were skipped for one reason share a field. */
static void print_skipped_operations(page *p, const cJSON *backend) {
    const cJSON *entry = NULL;
    bool begun = false;
    cJSON_ArrayForEach(entry, json_member(backend, "skipped_operations")) {
        const char *reason = json_text_or_empty(entry, "reason");
        if (!begun) {
            begin_field(p, 2, "skipped");
        }
        add_piece(p, ",", "%s.%s", json_text_or_empty(entry, "format"),
                  json_text_or_empty(entry, "op"));
        begun = entry->next && strcmp(json_text_or_empty(entry->next, "reason"), reason) == 0;
        if (!begun) {
            add_piece(p, ":", "%s\n", reason);
        }
    }
}

static void print_backend(page *p, const cJSON *backend, bool detailed) {
    print_styled(p, BOLD, json_text_or_empty(backend, "name"));
    if (json_text(backend, "unavailable")) {
        fputs(": skipped: ", p->out);
        print_indented(p->out, 2, json_text(backend, "unavailable"));
        fputc('\n', p->out);
        return;
    }
    const char *model = json_text_or_empty(backend, "model");
    fprintf(p->out, " on %s%s%s%s\n", json_text_or_empty(backend, "device"), *model ? " (" : "",
            model, *model ? ")" : "");
    const cJSON *kernels = json_member(backend, "kernels");
    const cJSON *kernel = NULL;
    cJSON_ArrayForEach(kernel, kernels) {
        print_kernel(p, kernel, detailed);
    }
    print_skipped_operations(p, backend);
    if (!detailed && kernels) {
        print_not_tried(p, 2, kernels->child, NULL);
    }
    fputc('\n', p->out);
}

static const char *headline(const char *verdict_text) {
    static const char *const headlines[VERDICT_COUNT] = {
        [VERDICT_WRONG] = "gives a wrong result",
        [VERDICT_UNREPEATABLE] = "gives different results for the same call",
        [VERDICT_INPUT_CHANGED] = "changes an input",
        [VERDICT_MARGIN_WRITTEN] = "writes out of bounds",
        [VERDICT_FLOAT_MODE_CHANGED] = "leaves the floating-point mode changed",
        [VERDICT_ERROR] = "reports an error on a valid call",
        [VERDICT_NOT_REFUSED] = "accepts invalid data",
        [VERDICT_STALE] = "gives the result of an earlier call",
        [VERDICT_BATCH_VARIANT] = "is not batch-invariant",
        [VERDICT_DECLINED_DATA] = "declines a call because of its data",
        [VERDICT_UNTESTED] = "declines what it has to take",
        [VERDICT_UNMET] = "does not meet a requirement",
        [VERDICT_DEVICE_FAULT] = "causes a device fault",
        [VERDICT_CRASH] = "crashes",
        [VERDICT_HANG] = "hangs",
    };
    for (int value = VERDICT_WRONG; value < VERDICT_COUNT; value++) {
        if (strcmp(verdict_name((verdict)value), verdict_text) == 0) {
            return headlines[value];
        }
    }
    return "fails";
}

void render_finding(FILE *out, const cJSON *finding, bool colour) {
    page p = {.out = out, .colour = colour, .label_width = FINDING_LABEL_WIDTH};
    print_styled(&p, RED, "FAIL");
    fprintf(out, " %s: %s.%s %s\n", json_text_or_empty(finding, "backend"),
            json_text_or_empty(finding, "format"), json_text_or_empty(finding, "op"),
            headline(json_text_or_empty(finding, "verdict")));
    const cJSON *first = json_member(finding, "found_in");
    const char *name = json_text_or_empty(finding, "case");
    bool shrunk = first && strcmp(json_text_or_empty(first, "case"), name) != 0;
    if (shrunk) {
        print_field(&p, 2, "found:", json_text(first, "case"));
    }
    print_field(&p, 2, shrunk ? "shrunk:" : "case:", name);
    print_field(&p, 2, "layer:", json_text(finding, "layer"));
    print_field(&p, 2, "code:", json_text(first, "path"));
    print_field(&p, 2, "what:", json_text(finding, "message"));
    fputs(json_text_or_empty(finding, "explanation"), out);
    print_field(&p, 2, "saved:", json_text(finding, "saved"));
    print_field(&p, 2, "unsaved:", json_text(finding, "not_saved"));
    print_field(&p, 2, "replay:", json_text(finding, "replay"));
}

static void print_gaps(page *p, const qc_report *report) {
    fprintf(p->out, "%s not cover:\n",
            report->tally.failed == 0 ? "This pass does"
                                      : "Even without the failures, this run did");
    const cJSON *gap = NULL;
    cJSON_ArrayForEach(gap, json_member(report->root, "not_covered")) {
        fputs("  - ", p->out);
        p->indent = p->column = 4;
        for (const char *word = gap->valuestring; *word; word += strspn(word, " ")) {
            int length = (int)strcspn(word, " ");
            add_piece(p, "", "%.*s", length, word);
            word += length;
        }
        fputc('\n', p->out);
    }
}

void render_text(FILE *out, const qc_report *report, bool colour) {
    page p = {.out = out, .colour = colour, .label_width = KERNEL_LABEL_WIDTH};
    const cJSON *backends = json_member(report->root, "backends");
    const cJSON *item = NULL;
    int kernel_count = 0;
    bool has_accuracy = false;
    cJSON_ArrayForEach(item, backends) {
        const cJSON *kernel = NULL;
        cJSON_ArrayForEach(kernel, json_member(item, "kernels")) {
            kernel_count++;
            has_accuracy |= cJSON_GetArraySize(json_member(kernel, "accuracy")) > 0;
        }
    }
    if (json_text(report->root, "checkpoint")) {
        fprintf(out, "The weights are those of %s, which has %.0f linear layers.\n\n",
                json_text(report->root, "checkpoint"), json_number(report->root, "layers"));
    }
    cJSON_ArrayForEach(item, backends) {
        print_backend(&p, item, kernel_count <= DETAILED_KERNELS);
    }
    if (has_accuracy && report->tally.failed == 0) {
        fputs("Accuracy is against the exact product; u is the output's unit roundoff times the "
              "terms' 2-norm.\n",
              out);
    }
    if (kernel_count > DETAILED_KERNELS) {
        fputs(
            "The JSON report, or a run on one format and operation, lists all that was covered.\n",
            out);
    }
    cJSON_ArrayForEach(item, json_member(report->root, "findings")) {
        render_finding(out, item, colour);
        fputc('\n', out);
    }
    if (report->tally.passed > 0) {
        print_gaps(&p, report);
    }
    if (report->tested == 0) {
        print_styled(&p, RED, "FAIL");
        fputs(" nothing was tested: every case was declined, or none fits these options.\n"
              "     See why above, and widen the contract, `supports` or the options.\n",
              out);
        if (json_member(report->root, "parts")) {
            fputs("     There may also be more parts than layers.\n", out);
        }
    }
    print_tally(out, report->tally);
}
