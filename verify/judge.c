/* Comparing outputs with a problem's answer. */
#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "verify/leeway.h"

#include <stdlib.h>

enum {
    BLOCK = 512,
    STRIPES = 64,
    THREADED_ELEMENTS = 1 << 18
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

static qc_status judge_with_leeway(const problem *p, const qc_tensor *actual, judgement *j,
                                   qc_error *error) {
    j->seen = observe_choices(p, actual);
    for (int64_t i = 0; i < j->total; i++) {
        if (!is_within_leeway(p, actual, i) && !mark_wrong(j, i)) {
            return OUT_OF_MEMORY(error);
        }
    }
    return QC_OK;
}

/* A block of a tensor of any type, or zeros if it is absent. `room` is used where need be. */
static const double *read_block(const qc_tensor *tensor, int64_t start, int64_t count,
                                double *room) {
    static const double zeros[BLOCK];
    if (!tensor_present(tensor)) {
        return zeros;
    }
    if (tensor->dtype == QC_F64) {
        return (const double *)tensor->data + start;
    }
    bool is_float = is_float_dtype(tensor->dtype);
    for (int64_t i = 0; i < count; i++) {
        room[i] =
            is_float ? (double)tensor_float(tensor, start + i) : tensor_value(tensor, start + i);
    }
    return room;
}

typedef struct bounded_block {
    int64_t start, count;
    const double *expected, *actual, *bound;
    double room[3][BLOCK];
} bounded_block;

static void read_bounded_block(const problem *p, const qc_tensor *actual, const judgement *j,
                               int64_t start, bounded_block *b) {
    b->start = start;
    b->count = min_i64(BLOCK, j->total - start);
    b->expected = read_block(&p->expected[j->output], start, b->count, b->room[0]);
    b->bound = read_block(&p->bound[j->output], start, b->count, b->room[1]);
    b->actual = read_block(actual, start, b->count, b->room[2]);
}

static bool is_within_bound(const bounded_block *b, int64_t i) {
    return fabs(b->actual[i] - b->expected[i]) <= b->bound[i] ||
           same_value(b->actual[i], b->expected[i]);
}

/* Over the elements whose error is finite: the others are either wrong or rightly not finite. */
typedef struct measures {
    bool any_wrong;
    int64_t count;
    double most_units, share_of_bound;
    double error, expected, in_units, in_deviations; /* sums of squares */
} measures;

static void add_measures(measures *total, const measures *part) {
    total->any_wrong |= part->any_wrong;
    total->count += part->count;
    total->most_units = fmax(total->most_units, part->most_units);
    total->share_of_bound = fmax(total->share_of_bound, part->share_of_bound);
    total->error += part->error;
    total->expected += part->expected;
    total->in_units += part->in_units;
    total->in_deviations += part->in_deviations;
}

static double in_multiples(double error, double size) {
    return size > 0 ? error / size : 0;
}

static measures measure_block(const bounded_block *b) {
    measures m = {0};
    for (int64_t i = 0; i < b->count; i++) {
        double error = fabs(b->actual[i] - b->expected[i]);
        m.any_wrong |= !is_within_bound(b, i);
        if (!isfinite(error)) {
            continue;
        }
        if (error > m.share_of_bound * b->bound[i] && b->bound[i] > 0) {
            m.share_of_bound = error / b->bound[i];
        }
        m.count++;
        m.error += error * error;
        m.expected += b->expected[i] * b->expected[i];
    }
    return m;
}

static void measure_in_units(const problem *p, const bounded_block *b, measures *m) {
    double room[3][BLOCK];
    const double *unit = read_block(&p->unit, b->start, b->count, room[0]);
    const double *deviation = read_block(&p->deviation, b->start, b->count, room[1]);
    const double *rounding = read_block(&p->rounding, b->start, b->count, room[2]);
    for (int64_t i = 0; i < b->count; i++) {
        double error = fabs(b->actual[i] - b->expected[i]);
        if (!isfinite(error)) {
            continue;
        }
        double units = in_multiples(error, unit[i]);
        double excess = error > rounding[i] ? error - rounding[i] : 0;
        double deviations = in_multiples(excess, deviation[i]);
        m->most_units = units > m->most_units ? units : m->most_units;
        m->in_units += units * units;
        m->in_deviations += deviations * deviations;
    }
}

/* The stripes do not depend on the number of threads, so neither do the figures. */
static measures measure_output(const problem *p, const qc_tensor *actual, bool is_first,
                               const judgement *j) {
    bool has_units = is_first && (tensor_present(&p->unit) || tensor_present(&p->deviation));
    int64_t length = round_up(ceil_div(j->total, STRIPES), BLOCK);
    measures stripes[STRIPES] = {0};
#pragma omp parallel for if (j->total > THREADED_ELEMENTS)
    for (int64_t stripe = 0; stripe < STRIPES; stripe++) {
        int64_t end = min_i64((stripe + 1) * length, j->total);
        for (int64_t start = stripe * length; start < end; start += BLOCK) {
            bounded_block b;
            read_bounded_block(p, actual, j, start, &b);
            measures part = measure_block(&b);
            if (has_units) {
                measure_in_units(p, &b, &part);
            }
            add_measures(&stripes[stripe], &part);
        }
    }
    measures total = {0};
    for (int stripe = 0; stripe < STRIPES; stripe++) {
        add_measures(&total, &stripes[stripe]);
    }
    return total;
}

static void record_accuracy(const problem *p, const measures *m, judgement *j) {
    accuracy *a = &j->accuracy;
    a->count = m->count;
    a->max = m->most_units;
    a->share_of_bound = m->share_of_bound;
    a->relative_rms = m->expected > 0 ? sqrt(m->error / m->expected) : 0;
    a->rms = sqrt(m->in_units / (double)m->count);
    if (tensor_present(&p->deviation)) {
        j->share_of_rms_limit = sqrt(m->in_deviations / (double)m->count) / p->rms_limit;
        a->share_of_rms_limit = j->share_of_rms_limit;
    }
}

/* Only the first output that has a bound gets figures for its accuracy. */
static qc_status judge_bounded(const problem *p, const qc_tensor *actual, bool is_first,
                               judgement *j, qc_error *error) {
    measures m = measure_output(p, actual, is_first, j);
    if (is_first && m.count > 0) {
        record_accuracy(p, &m, j);
    }
    for (int64_t start = 0; m.any_wrong && start < j->total; start += BLOCK) {
        bounded_block b;
        read_bounded_block(p, actual, j, start, &b);
        for (int64_t i = 0; i < b.count; i++) {
            if (!is_within_bound(&b, i) && !mark_wrong(j, start + i)) {
                return OUT_OF_MEMORY(error);
            }
        }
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
        if (i == 0 && problem_has_leeway(p)) {
            TRY(judge_with_leeway(p, &outputs[i], j, error));
            continue;
        }
        if (!tensor_present(&p->bound[i])) {
            TRY(judge_equal(&p->expected[i], &outputs[i], p->by_value, j, error));
            continue;
        }
        TRY(judge_bounded(p, &outputs[i], !measured, j, error));
        measured = true;
    }
    return QC_OK;
}
