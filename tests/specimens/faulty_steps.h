/* Steps that faulty products can share. */
#ifndef TESTS_SPECIMENS_FAULTY_STEPS_H
#define TESTS_SPECIMENS_FAULTY_STEPS_H

#include "tests/specimens/product.h"

/* A NaN is passed over. */
static inline float largest_magnitude(const float *values, int64_t count) {
    float largest = 0;
    for (int64_t i = 0; i < count; i++) {
        largest = fabsf(values[i]) > largest ? fabsf(values[i]) : largest;
    }
    return largest;
}

static inline void drop_small(float *values, int64_t count, float share_of_largest) {
    float least = share_of_largest * largest_magnitude(values, count);
    for (int64_t i = 0; i < count; i++) {
        values[i] = fabsf(values[i]) < least ? 0 : values[i];
    }
}

static inline void round_row_to_int8(const column *c, int64_t m) {
    float *x = x_row(c, m);
    float step = largest_magnitude(x, c->k) / INT8_MAX;
    for (int64_t k = 0; isnormal(step) && k < c->k; k++) {
        x[k] = rintf(x[k] / step) * step;
    }
}

/* A row with a Gaussian's kurtosis of about 3 has no outliers, so int8 is thought good enough. */
static inline void round_gaussian_rows_to_int8(const column *c) {
    for (int64_t m = 0; c->k >= 64 && m < c->call->m; m++) {
        double squares = 0;
        double fourth_powers = 0;
        EACH(k) {
            double square = (double)x_row(c, m)[k] * x_row(c, m)[k];
            squares += square;
            fourth_powers += square * square;
        }
        double kurtosis = (double)c->k * fourth_powers / (squares * squares);
        if (kurtosis > 2.5 && kurtosis < 3.5) {
            round_row_to_int8(c, m);
        }
    }
}

/* Keeps a column's scales as short floats, relative to its first. Powers of two lose nothing. */
static inline void shorten_scale_ratios(const column *c, int kept_bits) {
    float first = c->scale[0];
    uint32_t last_place = 1u << (significand_bits(QC_F32) - kept_bits);
    for (int64_t k = 0; isnormal(first) && k < c->k; k++) {
        float ratio = c->scale[k] / first;
        float shortened = f32_from_bits((f32_bits(ratio) + last_place / 2) & ~(last_place - 1));
        c->scale[k] = isnormal(ratio) && shortened != ratio ? shortened * first : c->scale[k];
    }
}

/* What a prepared layer remembers of its calls. */
typedef struct call_history {
    int64_t calls, m;
    const void *x, *y;
    float *converted_x;
} call_history;

static inline qc_status start_history(const qc_call *call, void **state, qc_error *error) {
    (void)call;
    *state = calloc(1, sizeof(call_history));
    return *state ? QC_OK : QC_FAIL(error, QC_ERROR_MEMORY, "out of memory");
}

static inline void free_history(void *state) {
    call_history *history = state;
    if (history) {
        free(history->converted_x);
    }
    free(history);
}

#define KEEPS_HISTORY .prepare = start_history, .release = free_history

static inline void reuse_or_keep_x(const column *c, call_history *history, bool seems_unchanged) {
    size_t bytes = c->call->m * c->k * sizeof(float);
    if (seems_unchanged) {
        memcpy(c->x, history->converted_x, bytes);
        return;
    }
    free(history->converted_x);
    history->converted_x = malloc(bytes);
    history->m = history->converted_x ? c->call->m : 0;
    if (history->converted_x) {
        memcpy(history->converted_x, c->x, bytes);
    }
}

#endif
