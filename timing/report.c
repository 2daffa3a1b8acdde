#include "timing/report.h"

#include "base/float_mode.h"
#include "base/json.h"

#include <inttypes.h>
#include <stdlib.h>

static double speedup(const qc_bench_result *result) {
    return result->baseline.microseconds / result->kernel.microseconds;
}

static double share_of_limit(const qc_bench_result *result) {
    return result->floor_microseconds / result->kernel.microseconds;
}

static const char *limit_name(const qc_bench_result *result) {
    return result->memory_bound ? "memory" : "arithmetic";
}

static const char *const SPACINGS[] = {
    [QC_APART] = "apart", [QC_CHAINED] = "chained", [QC_EAGER] = "eager"};

static void print_heading(FILE *out, const qc_bench_report *report) {
    fprintf(out, "%s: %s %s", report->backend, report->format, report->op);
    if (report->bits) {
        fprintf(out, ", %d bits", report->bits);
    }
    if (report->group_size > 0) {
        fprintf(out, ", groups of %" PRId64, report->group_size);
    } else if (report->group_size < 0) {
        fputs(", one group", out);
    }
    if (report->expert_count) {
        fprintf(out, ", %d expert%s", report->expert_count, report->expert_count == 1 ? "" : "s");
    }
    if (report->top_k) {
        fprintf(out, ", top-%d", report->top_k);
    }
    if (report->dtype != QC_NONE) {
        fprintf(out, ", %s", qc_dtype_name(report->dtype));
    }
    if (*report->activations) {
        fprintf(out, ", activations %s", report->activations);
    }
    fprintf(out, "%s\ndevice:   %s", report->act_order ? ", act-order" : "", report->processor);
    if (report->threads) {
        fprintf(out, ", %d thread%s", report->threads, report->threads == 1 ? "" : "s");
    } else {
        fprintf(out, ", calls %s", SPACINGS[report->spacing]);
    }
    int64_t passed = qc_report_tally(report->verification).passed;
    int64_t timed = 0;
    int64_t checked = 0;
    for (size_t i = 0; i < report->cell_count; i++) {
        timed += report->cells[i].result.timed_calls;
        checked += report->cells[i].result.checked_calls;
    }
    fprintf(out,
            "\nverified: %" PRId64 " case%s passed, and so did rows of %" PRId64 " of the %" PRId64
            " timed calls\nbaseline: %s\nlimits:   %.1f GB/s",
            passed, passed == 1 ? "" : "s", checked, timed, report->baseline,
            report->bytes_per_second / 1e9);
    if (report->operations_per_second > 0) {
        fprintf(out, ", %.0f GFLOP/s", report->operations_per_second / 1e9);
    }
    fprintf(out, ", as measured in this run\n\n%6s %6s %6s %10s %6s %10s %6s %7s  %-15s  %s\n", "M",
            "N", "K", "median us", "spread", "baseline", "spread", "speedup", "share of limit",
            "path");
}

static void print_result(FILE *out, const qc_bench_result *result, bool wants_graph) {
    fprintf(out, "%6" PRId64 " %6" PRId64 " %6" PRId64, result->shape.m, result->shape.n,
            result->shape.k);
    if (result->declined) {
        fputs("   declined; verify on this shape says why\n", out);
        return;
    }
    fprintf(out, " %10.2f %5.1f%% %10.2f %5.1f%% %6.2fx  %3.0f%% %-10s  %s%s%s\n",
            result->kernel.microseconds, 100 * result->kernel.spread, result->baseline.microseconds,
            100 * result->baseline.spread, speedup(result), 100 * share_of_limit(result),
            limit_name(result), result->kernel.path, result->cached ? " (fits the cache)" : "",
            wants_graph && !result->graph ? " (refuses graph capture)" : "");
}

static char *render_text(const qc_bench_report *report) {
    char *text = NULL;
    size_t size = 0;
    FILE *out = open_memstream(&text, &size);
    if (!out) {
        return NULL;
    }
    if (qc_report_passed(report->verification)) {
        print_heading(out, report);
    } else {
        char *findings = qc_report_render(report->verification, QC_REPORT_TEXT);
        bool failed = qc_report_tally(report->verification).failed > 0;
        fprintf(out, "%s\nNot timed: %s.\n", findings ? findings : "",
                failed ? "the kernel did not pass the checker" : "no case could be checked");
        qc_free(findings);
    }
    for (size_t i = 0; i < report->cell_count; i++) {
        print_result(out, &report->cells[i].result,
                     !report->threads && report->spacing != QC_EAGER);
    }
    if (report->cell_count > 0 && report->better_blas_core) {
        fprintf(out,
                "\nOpenBLAS does not know this processor, so the baseline is too slow. Run again "
                "with OPENBLAS_CORETYPE=%s.\n",
                report->better_blas_core);
    }
    fclose(out);
    return text;
}

static bool add_timings(cJSON *item, const qc_bench_result *result) {
    const qc_timing *baseline = &result->baseline;
    return cJSON_AddNumberToObject(item, "microseconds", result->kernel.microseconds) &&
           cJSON_AddNumberToObject(item, "fastest_microseconds",
                                   result->kernel.fastest_microseconds) &&
           cJSON_AddNumberToObject(item, "spread", result->kernel.spread) &&
           cJSON_AddStringToObject(item, "path", result->kernel.path) &&
           cJSON_AddNumberToObject(item, "baseline_microseconds", baseline->microseconds) &&
           cJSON_AddNumberToObject(item, "baseline_fastest_microseconds",
                                   baseline->fastest_microseconds) &&
           cJSON_AddNumberToObject(item, "baseline_spread", baseline->spread) &&
           cJSON_AddStringToObject(item, "baseline_path", baseline->path) &&
           cJSON_AddNumberToObject(item, "speedup", speedup(result)) &&
           cJSON_AddNumberToObject(item, "bytes", result->bytes) &&
           cJSON_AddNumberToObject(item, "operations", result->operations) &&
           cJSON_AddNumberToObject(item, "floor_microseconds", result->floor_microseconds) &&
           cJSON_AddStringToObject(item, "limit", limit_name(result)) &&
           cJSON_AddNumberToObject(item, "share_of_limit", share_of_limit(result)) &&
           cJSON_AddBoolToObject(item, "cached", result->cached) &&
           cJSON_AddBoolToObject(item, "graph", result->graph) &&
           json_add_integer(item, "timed_calls", result->timed_calls) &&
           json_add_integer(item, "checked_calls", result->checked_calls) &&
           json_add_integer(item, "rounds", result->rounds);
}

static bool add_results(cJSON *root, const qc_bench_report *report) {
    cJSON *results = cJSON_AddArrayToObject(root, "results");
    cJSON *declined = cJSON_AddArrayToObject(root, "declined");
    bool added = results && declined;
    for (size_t i = 0; added && i < report->cell_count; i++) {
        const qc_bench_result *result = &report->cells[i].result;
        cJSON *item = cJSON_CreateObject();
        added = cJSON_AddItemToArray(result->declined ? declined : results, item) &&
                json_add_integer(item, "m", result->shape.m) &&
                json_add_integer(item, "n", result->shape.n) &&
                json_add_integer(item, "k", result->shape.k) &&
                (result->declined || add_timings(item, result));
    }
    return added;
}

static bool add_settings(cJSON *root, const qc_bench_report *report) {
    return cJSON_AddBoolToObject(root, "passed", qc_report_passed(report->verification)) &&
           cJSON_AddStringToObject(root, "backend", report->backend) &&
           cJSON_AddStringToObject(root, "format", report->format) &&
           cJSON_AddStringToObject(root, "op", report->op) &&
           json_add_integer(root, "bits", report->bits) &&
           json_add_integer(root, "group_size", report->group_size) &&
           cJSON_AddStringToObject(root, "dtype", qc_dtype_name(report->dtype)) &&
           cJSON_AddBoolToObject(root, "act_order", report->act_order) &&
           cJSON_AddStringToObject(root, "activations", report->activations) &&
           json_add_integer(root, "expert_count", report->expert_count) &&
           json_add_integer(root, "top_k", report->top_k) &&
           cJSON_AddStringToObject(root, "device", report->device) &&
           cJSON_AddStringToObject(root, "processor", report->processor) &&
           json_add_integer(root, "threads", report->threads) &&
           (report->threads ||
            cJSON_AddStringToObject(root, "spacing", SPACINGS[report->spacing])) &&
           cJSON_AddStringToObject(root, "baseline", report->baseline) &&
           cJSON_AddBoolToObject(root, "baseline_is_untuned", report->better_blas_core != NULL) &&
           cJSON_AddNumberToObject(root, "bytes_per_second", report->bytes_per_second) &&
           cJSON_AddNumberToObject(root, "operations_per_second", report->operations_per_second);
}

static char *render_json(const qc_bench_report *report) {
    cJSON *root = cJSON_CreateObject();
    char *verification = qc_report_render(report->verification, QC_REPORT_JSON);
    bool complete = root && verification && add_settings(root, report) &&
                    add_results(root, report) &&
                    cJSON_AddRawToObject(root, "verification", verification);
    char *text = complete ? cJSON_PrintUnformatted(root) : NULL;
    qc_free(verification);
    cJSON_Delete(root);
    return text;
}

char *qc_bench_render(const qc_bench_report *report, bool json) {
    USE_DEFAULT_FLOAT_MODE();
    return json ? render_json(report) : render_text(report);
}

const qc_report *qc_bench_verification(const qc_bench_report *report) {
    return report->verification;
}

const qc_bench_result *qc_bench_result_at(const qc_bench_report *report, size_t index) {
    return index < report->cell_count ? &report->cells[index].result : NULL;
}

void qc_bench_free(qc_bench_report *report) {
    if (report) {
        qc_report_free(report->verification);
        free(report->cells);
        free(report);
    }
}
