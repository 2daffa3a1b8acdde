/* Comparing outputs with a problem's answer. */
#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "verify/suite.h"

#include <stdlib.h>

enum {
    BLOCK = 512
};

static bool mark_wrong(judgement *j, int64_t index) {
    if (!j->mask) {
        j->mask = calloc((size_t)j->total, 1);
        j->first = index;
    }
    if (j->mask) {
        j->mask[index] = 1;
        j->wrong++;
    }
    return j->mask != NULL;
}

static bool same_value(double a, double b) {
    return a == b || (isnan(a) && isnan(b));
}

static qc_status judge_equal(const qc_tensor *expected, const qc_tensor *actual, bool by_value,
                             judgement *j, qc_error *error) {
    size_t width = qc_dtype_bytes(actual->dtype);
    for (int64_t start = 0; start < j->total; start += BLOCK) {
        int64_t end = min_i64(start + BLOCK, j->total);
        size_t offset = (size_t)start * width;
        if (expected->dtype == actual->dtype &&
            memcmp((const char *)expected->data + offset, (const char *)actual->data + offset,
                   (size_t)(end - start) * width) == 0) {
            continue;
        }
        for (int64_t i = start; i < end; i++) {
            bool right = by_value ? same_value(tensor_value(expected, i), tensor_value(actual, i))
                                  : tensor_elements_match(expected, actual, i);
            if (!right && !mark_wrong(j, i)) {
                return OUT_OF_MEMORY(error);
            }
        }
    }
    return QC_OK;
}

/* Reads a block of a tensor of any type, or zeros if it is absent. */
static void read_block(const qc_tensor *tensor, int64_t start, int64_t count, double *values) {
    if (!tensor_present(tensor)) {
        memset(values, 0, (size_t)count * sizeof *values);
    } else if (tensor->dtype == QC_F64) {
        memcpy(values, (const double *)tensor->data + start, (size_t)count * sizeof *values);
    } else if (is_float_dtype(tensor->dtype)) {
        for (int64_t i = 0; i < count; i++) {
            values[i] = (double)tensor_float(tensor, start + i);
        }
    } else {
        for (int64_t i = 0; i < count; i++) {
            values[i] = tensor_value(tensor, start + i);
        }
    }
}

typedef struct bounded_block {
    double expected[BLOCK], actual[BLOCK], bound[BLOCK];
    double unit[BLOCK], deviation[BLOCK], rounding[BLOCK];
} bounded_block;

/* Sums of squares. */
typedef struct error_sums {
    double error, expected, in_units, in_deviations;
} error_sums;

static double in_multiples(double error, double size) {
    return size > 0 ? error / size : 0;
}

/* Over the elements whose error is finite: the others are either wrong or rightly not finite. */
static void measure_block(const bounded_block *b, int64_t count, error_sums *sums, accuracy *a) {
    for (int64_t i = 0; i < count; i++) {
        double error = fabs(b->actual[i] - b->expected[i]);
        if (!isfinite(error)) {
            continue;
        }
        double units = in_multiples(error, b->unit[i]);
        double share = in_multiples(error, b->bound[i]);
        double excess = error > b->rounding[i] ? error - b->rounding[i] : 0;
        double deviations = in_multiples(excess, b->deviation[i]);
        a->count++;
        a->max = units > a->max ? units : a->max;
        a->share_of_bound = share > a->share_of_bound ? share : a->share_of_bound;
        sums->error += error * error;
        sums->expected += b->expected[i] * b->expected[i];
        sums->in_units += units * units;
        sums->in_deviations += deviations * deviations;
    }
}

static void finish_measuring(const problem *p, const error_sums *sums, judgement *j) {
    accuracy *a = &j->accuracy;
    if (a->count == 0) {
        return;
    }
    a->relative_rms = sums->expected > 0 ? sqrt(sums->error / sums->expected) : 0;
    a->rms = sqrt(sums->in_units / (double)a->count);
    if (tensor_present(&p->deviation)) {
        j->share_of_rms_limit = sqrt(sums->in_deviations / (double)a->count) / p->rms_limit;
        a->share_of_rms_limit = j->share_of_rms_limit;
    }
}

static qc_status judge_bounded(const problem *p, const qc_tensor *actual, bool measures,
                               judgement *j, qc_error *error) {
    bounded_block b;
    error_sums sums = {0};
    for (int64_t start = 0; start < j->total; start += BLOCK) {
        int64_t count = min_i64(BLOCK, j->total - start);
        read_block(&p->expected[j->output], start, count, b.expected);
        read_block(&p->bound[j->output], start, count, b.bound);
        read_block(actual, start, count, b.actual);
        for (int64_t i = 0; i < count; i++) {
            bool right = fabs(b.actual[i] - b.expected[i]) <= b.bound[i] ||
                         same_value(b.actual[i], b.expected[i]);
            if (!right && !mark_wrong(j, start + i)) {
                return OUT_OF_MEMORY(error);
            }
        }
        if (measures) {
            read_block(&p->unit, start, count, b.unit);
            read_block(&p->deviation, start, count, b.deviation);
            read_block(&p->rounding, start, count, b.rounding);
            measure_block(&b, count, &sums, &j->accuracy);
        }
    }
    if (measures) {
        finish_measuring(p, &sums, j);
    }
    return QC_OK;
}

qc_status judge_outputs(const problem *p, const qc_tensor *outputs, judgement *j, qc_error *error) {
    *j = (judgement){0};
    bool measured = false;
    for (int i = 0; i < QC_MAX_OUTPUTS && !judgement_failed(j); i++) {
        if (!tensor_present(&p->expected[i])) {
            continue;
        }
        j->output = i;
        j->total = qc_tensor_count(&outputs[i]);
        if (!tensor_present(&p->bound[i])) {
            TRY(judge_equal(&p->expected[i], &outputs[i], p->by_value, j, error));
            continue;
        }
        TRY(judge_bounded(p, &outputs[i], !measured, j, error));
        measured = true;
    }
    return QC_OK;
}
