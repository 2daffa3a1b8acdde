/* Comparing outputs with a problem's answer. */
#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "verify/suite.h"

#include <stdlib.h>

enum {
    BLOCK = 1024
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

static qc_status judge_bounded(const qc_tensor *expected, const qc_tensor *bound,
                               const qc_tensor *actual, judgement *j, qc_error *error) {
    for (int64_t i = 0; i < j->total; i++) {
        double want = tensor_value(expected, i);
        double got = tensor_value(actual, i);
        bool right = fabs(got - want) <= tensor_value(bound, i) || same_value(got, want);
        if (!right && !mark_wrong(j, i)) {
            return OUT_OF_MEMORY(error);
        }
    }
    return QC_OK;
}

/* An error as a multiple of an element of `scale`; 0 if there is none. */
static double scaled(double difference, const qc_tensor *scale, int64_t index) {
    double size = tensor_present(scale) ? tensor_value(scale, index) : 0;
    return size > 0 ? difference / size : 0;
}

/* Over the elements whose error is finite: the others are either wrong or rightly not finite. */
static void measure(const problem *p, int output, const qc_tensor *actual, judgement *j) {
    accuracy *a = &j->accuracy;
    double error_square = 0;
    double expected_square = 0;
    double unit_square = 0;
    double spread_square = 0;
    for (int64_t i = 0, total = qc_tensor_count(actual); i < total; i++) {
        double want = tensor_value(&p->expected[output], i);
        double difference = fabs(tensor_value(actual, i) - want);
        if (!isfinite(difference)) {
            continue;
        }
        double units = scaled(difference, &p->unit, i);
        double spreads = scaled(difference, &p->spread, i);
        a->count++;
        a->max = fmax(a->max, units);
        a->share_of_bound = fmax(a->share_of_bound, scaled(difference, &p->bound[output], i));
        error_square += difference * difference;
        expected_square += want * want;
        unit_square += units * units;
        spread_square += spreads * spreads;
    }
    if (a->count == 0) {
        return;
    }
    a->relative_rms = expected_square > 0 ? sqrt(error_square / expected_square) : 0;
    a->rms = sqrt(unit_square / (double)a->count);
    if (tensor_present(&p->spread)) {
        j->share_of_rms_limit = sqrt(spread_square / (double)a->count) / p->rms_limit;
    }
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
        TRY(judge_bounded(&p->expected[i], &p->bound[i], &outputs[i], j, error));
        if (!measured) {
            measure(p, i, &outputs[i], j);
            measured = true;
        }
    }
    return QC_OK;
}
