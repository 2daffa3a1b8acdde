#include "timing/timed_case.h"

#include "base/status.h"
#include "formats/format.h"
#include "verify/kernel_run.h"
#include "verify/plan/plan.h"

#include <inttypes.h>

/* Real data draw more power than tidy ones, and give a kernel no zeros to skip. An operation that
 * only moves codes has random codes in their place, and a quantizer of x has any values. */
static const char *const LIFELIKE_PROBES[] = {"realistic", "codes", "scale", "rounding"};

static int32_t index_of(const char *const *names, const char *name) {
    for (int32_t i = 0; names && names[i]; i++) {
        if (strcmp(names[i], name) == 0) {
            return i;
        }
    }
    return -1;
}

static uint32_t option_named(const target *t, const char *name) {
    int32_t index = index_of(t->suite->options, name);
    return index < 0 ? 0 : QC_BIT(index);
}

/* Replaces the case, if the suite has the new one. */
static bool try_case(timed_case *timed, check_case c) {
    qc_call call;
    if (case_plan(&timed->target, &c, &call, NULL) != QC_OK) {
        return false;
    }
    timed->c = c;
    timed->call = call;
    return true;
}

/* Keeps only the options that the contract requires. Zero points are free where they are an input,
 * as in most checkpoints. */
static void simplify_options(timed_case *timed) {
    for (int option = 31; option >= 0; option--) {
        check_case plainer = timed->c;
        plainer.options &= ~QC_BIT(option);
        if (plainer.options != timed->c.options) {
            try_case(timed, plainer);
        }
    }
    check_case asymmetric = timed->c;
    asymmetric.options |= option_named(&timed->target, "asymmetric");
    if (!qc_parameter(&timed->call, "sym")->name) {
        try_case(timed, asymmetric);
    }
}

static qc_status adopt_lifelike_probe(timed_case *timed, qc_error *error) {
    for (size_t i = 0; i < LENGTH(LIFELIKE_PROBES); i++) {
        check_case c = timed->c;
        c.probe = index_of(timed->target.suite->probes, LIFELIKE_PROBES[i]);
        if (c.probe >= 0 && try_case(timed, c)) {
            return QC_OK;
        }
    }
    return QC_FAIL(error, QC_ERROR_VALUE, "the checker has no realistic data for %s",
                   timed->call.op);
}

/* Of the checker's cases, the first whose scales have the type of x, or else the first. */
static const check_case *most_usual(const case_list *list) {
    for (size_t i = 0; i < list->count; i++) {
        if (list->cases[i].scale_dtype == list->cases[i].dtype) {
            return &list->cases[i];
        }
    }
    return list->cases;
}

/* Only the checker's plan knows which sizes and types an operation has, so its cases for the shape
 * are the starting point. */
static qc_status start_from_plan(timed_case *timed, qc_error *error) {
    const target *t = &timed->target;
    case_list list = {0};
    qc_status status = plan_cases(t, &list, error);
    if (status == QC_OK && list.count == 0) {
        status =
            QC_FAIL(error, QC_ERROR_SHAPE,
                    "%s %s has no call of the shape %" PRId64 ",%" PRId64 ",%" PRId64
                    " with this width, group size and type",
                    t->format->name, t->suite->op, timed->shape.m, timed->shape.n, timed->shape.k);
    }
    if (status == QC_OK) {
        timed->c = *most_usual(&list);
        timed->c.scenario = SCENARIO_PLAIN;
        timed->c.placement = PLACEMENT_MARGINS;
        status = case_plan(t, &timed->c, &timed->call, error);
    }
    case_list_free(&list);
    return status;
}

qc_status timed_case_find(subject *s, size_t row, const bench_settings *settings, qc_shape shape,
                          timed_case *found, qc_error *error) {
    const qc_format_info *format = NULL;
    TRY(qc_format_find(settings->format, &format, error));
    if (format->bits && !(format->bits & QC_BIT(settings->bits))) {
        return QC_FAIL(error, QC_ERROR_VALUE, "%s has no %d-bit codes", format->name,
                       settings->bits);
    }
    int64_t group_size = settings->group_size;
    const weight_format *described = format_find(format->family);
    if (described->least_group_size && format_fit_group_size(described, group_size) != group_size) {
        return QC_FAIL(error, QC_ERROR_VALUE,
                       "%s has no groups of %" PRId64 "; its usual size is %" PRId64, format->name,
                       group_size, format_usual_group_size(described));
    }
    *found = (timed_case){.shape = shape};
    found->options = (qc_verify_options){
        .format = settings->format,
        .op = settings->op,
        .bits = format->bits ? settings->bits : 0,
        .dtype = settings->dtype,
        .group_size = settings->group_size,
        .act_order = settings->act_order ? QC_ALWAYS : QC_NEVER,
        .expert_count = settings->expert_count,
        .top_k = settings->top_k,
        .shapes = &found->shape,
        .shape_count = 1,
        .brief = true,
        .activations = settings->activations,
    };
    if (!target_for(s, row, &found->options, &found->target) || !found->target.suite ||
        found->target.format != format) {
        return QC_FAIL(error, QC_ERROR_UNSUPPORTED, "the kernel is for other settings");
    }
    TRY(start_from_plan(found, error));
    TRY(adopt_lifelike_probe(found, error));
    simplify_options(found);
    return QC_OK;
}

bool timed_case_has_act_order(const timed_case *timed) {
    return timed->c.options & option_named(&timed->target, "act-order");
}
