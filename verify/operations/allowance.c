/* Let e be a whole unit in the last place of the accumulator.
 *
 * A norm of K values may be off by d = (K / 2 + 4) * e of itself, or by 4 * e if its sum is exact.
 * Dividing by it scales a whole row, and each of the log2(B) stages of the rotation rounds partial
 * sums of a block's B values v. So a rotated value u may be off by
 *
 *     (d + 4 * e) * |u| + (2 * log2(B) + 8) * e * sum |v| / sqrt(B),
 *
 * and may get any code whose cell lies within that distance. A row of zeros has no error, so it has
 * to get the lower code. int8.c carries these errors on to a product's output. */
#include "verify/operations/allowance.h"

#include "base/status.h"
#include "base/tensor.h"

#include <stdlib.h>

enum {
    /* Each of these counts units in the last place of the accumulator. */
    ROOT_ERROR = 4,     /* of an approximate square root */
    DIVISION_ERROR = 4, /* of dividing a row by its norm, perhaps through a reciprocal */
    SCALING_ERROR =
        8, /* of the roundings around the butterflies, such as that of 1 / sqrt(block) */
    /* Up to this K, the squares of the probes with small whole numbers add up exactly in f32. */
    LONGEST_EXACT_ROW = 1 << 20,
    THREADED_VALUES = 1 << 16
};

double half_ulp(qc_dtype dtype, double magnitude) {
    if (!(magnitude <= largest_float(dtype))) {
        return INFINITY;
    }
    int exponent = ilogb(fmax(magnitude, ldexp(1, min_exponent(dtype))));
    return ldexp(1, exponent - significand_bits(dtype));
}

/* A whole unit in the last place, since the accumulator may truncate. */
static double epsilon(const target *t) {
    return ldexp(1, 1 - significand_bits(t->contract.accumulate));
}

/* A sum of K squares is off by K units in any order, and the root halves that. */
double norm_error(const target *t, const check_case *c) {
    bool exact_sum = t->contract.accumulate == QC_F32 && c->k <= LONGEST_EXACT_ROW &&
                     (c->probe == DATA_INTEGERS || c->probe == DATA_SPARSE_X);
    return (ROOT_ERROR + (exact_sum ? 0 : (double)c->k / 2)) * epsilon(t);
}

static qc_status run_reference(qc_call *call, qc_tensor *output, qc_error *error) {
    TRY(qc_run(qc_reference(), call, NULL, error));
    *output = call->outputs[0].tensor;
    return QC_OK;
}

static qc_status rotate(const qc_call *call, const qc_tensor *rows, qc_tensor *rotated,
                        qc_error *error) {
    qc_call rotation = {.format = "orbit", .op = "rotate"};
    qc_set_int(&rotation, "block", qc_parameter(call, "block")->integer);
    qc_set_input(&rotation, "x", *rows);
    qc_set_input(&rotation, "perm", *qc_input(call, "perm"));
    qc_set_input(&rotation, "signs", *qc_input(call, "signs"));
    return run_reference(&rotation, rotated, error);
}

static void divide_rows(const qc_tensor *rows, const float *norms, float eps, bool is_weight) {
    float *values = rows->data;
    for (int64_t row = 0; row < rows->shape[0]; row++) {
        float divisor = is_weight ? fmaxf(norms[row], eps) : norms[row] + eps;
        for (int64_t k = 0; k < rows->shape[1]; k++) {
            values[row * rows->shape[1] + k] /= divisor;
        }
    }
}

qc_status unit_rows_compute(const qc_call *call, unit_rows *units, qc_error *error) {
    bool is_weight = tensor_present(qc_input(call, "weight"));
    const qc_tensor *rows = qc_input(call, is_weight ? "weight" : "x");
    float eps = (float)qc_parameter(call, "eps")->real;
    *units = (unit_rows){0};
    qc_call norm = {.format = "orbit", .op = "norm"};
    qc_set_input(&norm, "x", *rows);
    TRY(run_reference(&norm, &units->norms, error));
    TRY(qc_tensor_convert(rows, QC_F32, &units->divided, error));
    if (is_weight) {
        TRY(rotate(call, &units->divided, &units->rotated, error));
        divide_rows(&units->rotated, units->norms.data, eps, true);
    }
    divide_rows(&units->divided, units->norms.data, eps, is_weight);
    return is_weight ? QC_OK : rotate(call, &units->divided, &units->rotated, error);
}

void unit_rows_free(unit_rows *units) {
    qc_tensor_free(&units->norms);
    qc_tensor_free(&units->divided);
    qc_tensor_free(&units->rotated);
}

/* How many boundaries lie below the value. There are 2^bits - 1 of them. */
static int32_t count_below(const qc_tensor *boundaries, double value) {
    const float *table = boundaries->data;
    int32_t count = 0;
    for (int32_t step = (int32_t)(boundaries->shape[0] + 1) / 2; step > 0; step /= 2) {
        count += (table[count + step - 1] < value) * step;
    }
    return count;
}

/* The reach seldom crosses a boundary, so the ends are found by stepping from the value's code. */
static code_range codes_within(const qc_tensor *boundaries, double value, double reach) {
    const float *table = boundaries->data;
    uint8_t code = (uint8_t)count_below(boundaries, value);
    code_range range = {code, code, code};
    while (reach > 0 && range.low > 0 && !(table[range.low - 1] < value - reach)) {
        range.low--;
    }
    while (reach > 0 && range.high < boundaries->shape[0] && table[range.high] < value + reach) {
        range.high++;
    }
    return range;
}

/* What the butterflies of one block may add to each of its values. Each stage, the kernel's and the
 * reference's, rounds partial sums of the block. */
static double rotation_error(const target *t, const float *row, const int32_t *perm,
                             int64_t block) {
    double sum = 0;
    for (int64_t i = 0; i < block; i++) {
        sum += fabsf(row[perm[i]]);
    }
    double underflow = sum > 0 ? 2 * half_ulp(t->contract.accumulate, 0) * (double)block : 0;
    return (2 * log2((double)block) + SCALING_ERROR) * epsilon(t) * sum / sqrt((double)block) +
           underflow;
}

qc_status code_ranges(const target *t, const check_case *c, const qc_call *call,
                      const unit_rows *units, code_range **ranges, qc_error *error) {
    const qc_tensor *boundaries = qc_input(call, "boundaries");
    const int32_t *perm = qc_input(call, "perm")->data;
    const float *divided = units->divided.data;
    const float *rotated = units->rotated.data;
    int64_t block = qc_parameter(call, "block")->integer;
    int64_t count = qc_tensor_count(&units->rotated);
    bool exact = t->contract.complete;
    double relative = exact ? 0 : norm_error(t, c) + DIVISION_ERROR * epsilon(t);
    *ranges = malloc((size_t)count * sizeof **ranges);
    if (!*ranges) {
        return OUT_OF_MEMORY(error);
    }
#pragma omp parallel for if (count > THREADED_VALUES)
    for (int64_t start = 0; start < count; start += block) {
        int64_t k = start % c->k;
        double absolute = exact ? 0 : rotation_error(t, divided + start - k, perm + k, block);
        for (int64_t i = start; i < start + block; i++) {
            (*ranges)[i] =
                codes_within(boundaries, rotated[i], absolute + relative * fabsf(rotated[i]));
        }
    }
    return QC_OK;
}

qc_status allocate_bound(problem *p, int output, qc_error *error) {
    p->bound[output] = p->call.outputs[output].tensor;
    p->bound[output].dtype = QC_F64;
    TRY(qc_tensor_allocate(&p->bound[output], error));
    memset(p->bound[output].data, 0, qc_tensor_bytes(&p->bound[output]));
    return QC_OK;
}
