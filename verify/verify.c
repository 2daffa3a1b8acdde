/* A whole run: over backends, and over their kernels. */
#include "base/float_mode.h"
#include "base/half.h"
#include "base/status.h"
#include "base/text.h"
#include "dispatch/formats.h"
#include "formats/activations.h"
#include "formats/format.h"
#include "verify/experts/experts.h"
#include "verify/family.h"
#include "verify/obligations.h"
#include "verify/output_file.h"
#include "verify/plan/plan.h"
#include "verify/report/report.h"

#include <inttypes.h>
#include <stdlib.h>

enum {
    FORMAT_NAME_SIZE = 32,
    LARGEST_SIDE = 1 << 30
};

typedef struct check {
    qc_verify_options options;
    char case_format[FORMAT_NAME_SIZE];
    qc_checkpoint *checkpoint;
    qc_report *report;
    size_t kernels_matched;
    requirement_list requirements;
} check;

static qc_status validate_op(const qc_verify_options *options, qc_error *error) {
    const qc_op_info *op = NULL;
    if (options->format) {
        return qc_op_find(options->format, options->op, &op, error);
    }
    for (size_t i = 0; qc_format_at(i); i++) {
        if (qc_op_find(qc_format_at(i)->name, options->op, &op, NULL) == QC_OK) {
            return QC_OK;
        }
    }
    return QC_FAIL(error, QC_ERROR_VALUE,
                   "no format has an operation '%s'; give a format too, to see those that it has",
                   escaped(options->op).text);
}

static qc_status validate_shape(qc_shape shape, qc_error *error) {
    if (shape.m < 1 || shape.n < 1 || shape.k < 1 || shape.m > LARGEST_SIDE ||
        shape.n > LARGEST_SIDE || shape.k > LARGEST_SIDE ||
        (double)shape.m * (double)shape.n * (double)shape.k > 0x1p50) {
        return QC_FAIL(
            error, QC_ERROR_SHAPE,
            "cannot check the shape %" PRId64 ",%" PRId64 ",%" PRId64
            "; each of M, N and K must be from 1 to 2^30, and their product at most 2^50",
            shape.m, shape.n, shape.k);
    }
    return QC_OK;
}

static qc_status validate_plan(const qc_verify_options *options, qc_error *error) {
    if (options->quick && options->thorough) {
        return QC_FAIL(error, QC_ERROR_VALUE, "a run is either quick or thorough, not both");
    }
    if (options->quick && (options->shape_count > 0 || options->checkpoint)) {
        return QC_FAIL(error, QC_ERROR_VALUE,
                       "a quick run has shapes of its own; leave out either that option, or the "
                       "shapes or checkpoint");
    }
    if (options->part > options->part_count || (options->part_count > 0 && options->part == 0)) {
        return QC_FAIL(error, QC_ERROR_VALUE, "there is no part %u of %u; parts are counted from 1",
                       options->part, options->part_count);
    }
    return QC_OK;
}

/* A format may call its group size a block, or fix it. */
static bool has_group_size(const qc_verify_options *options) {
    const weight_format *format = format_find(options->format);
    const char *name = format_param_name(format, DIM_GROUP_SIZE);
    return format->least_group_size ||
           format_has_parameter(options->format, options->op, name ? name : "group_size");
}

static qc_status validate(const qc_verify_options *options, qc_error *error) {
    const qc_format_info *format = NULL;
    if (options->format) {
        TRY(qc_format_find(options->format, &format, error));
    }
    if (options->op) {
        TRY(validate_op(options, error));
    }
    if (options->bits < 0 || options->bits > 8 || options->group_size < -1 ||
        options->group_size > LARGEST_SIDE || options->threads < 0 ||
        (options->dtype && !is_float_dtype(options->dtype))) {
        return QC_FAIL(error, QC_ERROR_VALUE,
                       "bits must be from 1 to 8, the group size -1 or from 1 to 2^30, threads "
                       "positive, and the dtype f32, f16 or bf16");
    }
    if (options->activations) {
        TRY(activation_scheme_parse(options->activations, &(activation_scheme){0}, error));
    }
    if (options->group_size && options->format && !has_group_size(options)) {
        return QC_FAIL(error, QC_ERROR_VALUE, "%s%s%s has no group size; leave that option out",
                       options->format, options->op ? " " : "", options->op ? options->op : "");
    }
    if (options->shape_count > 0 && options->checkpoint) {
        return QC_FAIL(error, QC_ERROR_VALUE,
                       "a checkpoint brings its own shapes; give either it or shapes");
    }
    TRY(validate_plan(options, error));
    TRY(validate_expert_options(options->op, options->expert_count, options->top_k, error));
    if (options->checkpoint_format && !options->checkpoint) {
        return QC_FAIL(error, QC_ERROR_VALUE, "a checkpoint format needs a checkpoint");
    }
    for (size_t i = 0; i < options->shape_count; i++) {
        TRY(validate_shape(options->shapes[i], error));
    }
    if (options->save_case) {
        char *file = NULL;
        TRY(saved_case_destination(options, options->save_case, &file, error));
        free(file);
    }
    return QC_OK;
}

/* A case's name says all, so that a replay needs none of the options of the run that found it. */
static void follow_case_name(check *c) {
    qc_verify_options *options = &c->options;
    snprintf(c->case_format, sizeof c->case_format, "%.*s", (int)strcspn(options->only_case, "."),
             options->only_case);
    options->format = c->case_format;
    options->op = NULL;
    options->bits = 0;
    options->dtype = QC_NONE;
    options->group_size = 0;
    options->expert_count = options->top_k = 0;
    options->act_order = QC_EITHER;
    options->part = options->part_count = 0;
}

/* `*matched` is false if the one case that was asked for is another kernel's. */
static qc_status run_kernel(check *c, kernel_run *run, bool *matched, qc_error *error) {
    const char *only_case = c->options.only_case;
    qc_status status =
        only_case ? kernel_run_named(run, only_case, error) : kernel_run_all(run, error);
    *matched = !(only_case && status == QC_ERROR_UNSUPPORTED);
    if (run->result_count == 0 && c->checkpoint) {
        case_list_note(&run->notes, NOTE_ON_ALL "no layer of the checkpoint uses this operation");
    }
    return *matched ? status : QC_OK;
}

static qc_status report_kernel(check *c, cJSON *backend, kernel_run *run, qc_error *error) {
    /* Of our own many operations, those that have nothing to do with the request go unlisted. */
    if (run->result_count + run->breach_count == 0 && checks_our_own(&c->options) &&
        !c->options.op) {
        return QC_OK;
    }
    report_add_kernel(c->report, backend, run);
    return report_add_findings(c->report, run, error);
}

/* Runs and reports the kernels that `runs` has the targets of. */
static qc_status check_siblings(check *c, cJSON *backend, kernel_run *runs, size_t count,
                                qc_error *error) {
    sibling_runs matched = {runs, count};
    for (size_t i = 0; i < count; i++) {
        bool has_case = false;
        TRY(run_kernel(c, &runs[i], &has_case, error));
        c->kernels_matched += has_case;
        if (c->options.only_case) {
            matched = (sibling_runs){&runs[i], has_case};
        }
        if (c->options.only_case && has_case) {
            break;
        }
    }
    TRY(matched.count > 0 ? check_obligations(matched, &c->requirements, error) : QC_OK);
    for (size_t i = 0; i < matched.count; i++) {
        TRY(report_kernel(c, backend, &matched.runs[i], error));
    }
    return QC_OK;
}

static bool checkpoint_has_family(const qc_checkpoint *checkpoint, const char *family) {
    for (size_t i = 0; qc_checkpoint_layer_at(checkpoint, i); i++) {
        if (same_family(qc_checkpoint_layer_at(checkpoint, i)->format, family)) {
            return true;
        }
    }
    return false;
}

/* What one of our backends leaves to the reference has not been checked on it. */
static void skip_inherited(check *c, cJSON *entry, subject *s) {
    const qc_backend *reference = qc_reference();
    for (const qc_kernel *kernel = reference->kernels;
         kernel < reference->kernels + reference->kernel_count; kernel++) {
        if ((!c->options.format || same_family(c->options.format, kernel->format)) &&
            (!c->options.op || strcmp(c->options.op, kernel->op) == 0) &&
            (!c->checkpoint || checkpoint_has_family(c->checkpoint, kernel->format)) &&
            (!c->options.activations ||
             format_has_parameter(kernel->format, kernel->op, "activations")) &&
            check_suite_find(kernel->format, kernel->op) &&
            !backend_has_operation(subject_backend(s), kernel->format, kernel->op)) {
            report_skip(c->report, entry, kernel->format, kernel->op, "left to another backend");
            c->kernels_matched++;
        }
    }
}

/* Lists the kernels to check, with those of one operation side by side. Returns their number. */
static size_t list_runs(check *c, subject *s, cJSON *entry, kernel_run *runs) {
    const qc_backend *backend = subject_backend(s);
    size_t count = 0;
    for (size_t row = 0; row < backend->kernel_count; row++) {
        target t;
        if (!target_for(s, row, &c->options, &t)) {
            continue;
        }
        if (t.suite) {
            size_t place = count;
            for (size_t i = 0; i < count; i++) {
                place = runs[i].target.suite == t.suite ? i + 1 : place;
            }
            memmove(&runs[place + 1], &runs[place], (count++ - place) * sizeof *runs);
            runs[place] = (kernel_run){.target = t, .checkpoint = c->checkpoint};
        } else if (!c->options.only_case && (!checks_our_own(&c->options) || c->options.op)) {
            report_skip(c->report, entry, backend->kernels[row].format, backend->kernels[row].op,
                        "only the golden vectors check a set-up operation");
            c->kernels_matched++;
        }
    }
    for (size_t i = 0; i < count; i++) {
        runs[i].position = i;
        runs[i].kernel_count = count;
    }
    return count;
}

/* A pass would be taken to cover a width or a type that was never tried. */
static qc_status refuse_idle_filters(const qc_verify_options *options, const kernel_run *runs,
                                     size_t count, qc_error *error) {
    bool has_widths = false;
    bool has_dtypes = false;
    for (size_t i = 0; i < count; i++) {
        case_space space = target_whole_space(&runs[i].target);
        has_widths |= space.widths != QC_BIT(0);
        has_dtypes |= space.dtypes != QC_BIT(QC_NONE);
    }
    bool idle_bits = options->bits && !has_widths;
    if (count == 0 || options->brief || (!idle_bits && (!options->dtype || has_dtypes))) {
        return QC_OK;
    }
    return QC_FAIL(error, QC_ERROR_VALUE, "%s.%s has no %s to choose; leave that option out",
                   runs->target.format->name, runs->target.suite->op, idle_bits ? "width" : "type");
}

static qc_status check_subject(check *c, subject *s, qc_error *error) {
    const qc_backend *backend = subject_backend(s);
    cJSON *entry = report_add_backend(c->report, backend->name, s, NULL);
    kernel_run *runs = calloc(backend->kernel_count, sizeof *runs);
    if (!runs) {
        return OUT_OF_MEMORY(error);
    }
    size_t count = list_runs(c, s, entry, runs);
    qc_status status = refuse_idle_filters(&c->options, runs, count, error);
    for (size_t first = 0, end = 0; first < count && status == QC_OK; first = end) {
        while (end < count && runs[end].target.suite == runs[first].target.suite) {
            end++;
        }
        status = check_siblings(c, entry, runs + first, end - first, error);
        for (size_t i = first; i < end; i++) {
            kernel_run_free(&runs[i]);
        }
    }
    free(runs);
    if (status == QC_OK && checks_our_own(&c->options) && !c->options.only_case) {
        skip_inherited(c, entry, s);
    }
    return status;
}

static qc_status refuse_no_match(const check *c, const qc_backend *backend, qc_error *error) {
    if (c->options.only_case) {
        return QC_FAIL(error, QC_ERROR_VALUE,
                       "no kernel here has the case '%s'; copy the whole replay line from a report",
                       escaped(c->options.only_case).text);
    }
    qc_describe(error, "no kernel has the format, operation, width%s that were asked for",
                c->options.activations ? ", type and activations" : " and type");
    for (size_t i = 0; backend && i < backend->kernel_count; i++) {
        error_append(error, "%s %s.%s", i ? "," : "; there is", backend->kernels[i].format,
                     backend->kernels[i].op);
    }
    return QC_ERROR_VALUE;
}

static qc_status check_one(check *c, qc_error *error) {
    subject *s = NULL;
    TRY(subject_open(&c->options, &s, error));
    qc_status status = check_subject(c, s, error);
    if (status == QC_OK && c->kernels_matched == 0) {
        status = refuse_no_match(c, checks_our_own(&c->options) ? NULL : subject_backend(s), error);
    }
    subject_close(s);
    return status;
}

static qc_status check_all_of_ours(check *c, qc_error *error) {
    for (size_t i = 0; qc_backend_name_at(i); i++) {
        subject *s = NULL;
        qc_error reason = {""};
        c->options.backend_name = qc_backend_name_at(i);
        qc_status status = subject_open(&c->options, &s, &reason);
        if (status == QC_ERROR_UNAVAILABLE) {
            report_add_backend(c->report, c->options.backend_name, NULL, reason.message);
            continue;
        }
        status = status == QC_OK ? check_subject(c, s, error)
                                 : QC_FAIL(error, status, "%s", reason.message);
        subject_close(s);
        TRY(status);
    }
    return c->kernels_matched > 0 ? QC_OK : refuse_no_match(c, NULL, error);
}

static qc_status run_check(check *c, qc_error *error) {
    TRY(validate(&c->options, error));
    TRY(requirements_parse(c->options.requirements, &c->requirements, error));
    if (c->options.only_case) {
        follow_case_name(c);
    }
    if (c->options.checkpoint) {
        TRY(qc_checkpoint_open_as(c->options.checkpoint, c->options.checkpoint_format,
                                  &c->checkpoint, error));
    }
    TRY(report_create(&c->options, c->checkpoint, &c->report, error));
    bool all = checks_our_own(&c->options) && !c->options.backend_name;
    TRY(all ? check_all_of_ours(c, error) : check_one(c, error));
    if (c->checkpoint) {
        TRY(qc_checkpoint_check_unchanged(c->checkpoint, error));
    }
    for (int32_t i = 0; i < c->requirements.count; i++) {
        if (!c->requirements.items[i].applied) {
            return QC_FAIL(error, QC_ERROR_VALUE,
                           "%s is required, but no operation that was checked has that fact",
                           c->requirements.items[i].text);
        }
    }
    return report_finish(c->report, error);
}

qc_status qc_verify(const qc_verify_options *options, qc_report **report, qc_error *error) {
    USE_DEFAULT_FLOAT_MODE_IN_TEAM();
    check c = {.options = *options};
    qc_status status = run_check(&c, error);
    qc_checkpoint_close(c.checkpoint);
    if (status != QC_OK) {
        qc_report_free(c.report);
        c.report = NULL;
    }
    *report = c.report;
    return status;
}
