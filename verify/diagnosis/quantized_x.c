#include "verify/diagnosis/quantized_x.h"

#include "base/sizes.h"
#include "base/tensor.h"
#include "verify/diagnosis/product.h"
#include "verify/quantizer_epsilon.h"

#include <stdlib.h>

enum {
    REMEMBERED_WEIGHTS = 1 << 20
};

struct x_memo {
    float *values; /* [m, k] */
    bool *has_row; /* [m] */
    /* Thousands of mistakes of x are tried on the same weights, so some outputs' are kept. */
    int64_t slots;
    float *weights;         /* [slots, k] */
    int64_t *weights_owner; /* [slots]: 1 + the output, or 0 */
};

static bool read_given_x(call_model *s) {
    if (quantized_x_of(s->call, &s->given_x, NULL) != QC_OK) {
        return false;
    }
    s->x_facts.scheme = s->given_x.scheme;
    return true;
}

bool open_quantized_x(const qc_contract *contract, call_model *s) {
    if (!model_has(s, SUMS | HAS_DENSE_X)) {
        return true;
    }
    if (!is_float_dtype(s->x.tensor.dtype)) {
        s->traits = read_given_x(s) ? s->traits | HAS_X_SCALES : 0;
    } else if (contract && contract->activations &&
               activation_facts_of(contract, &s->x_facts, NULL) == QC_OK) {
        s->traits |= HAS_X_SCALES | QUANTIZES_X;
    }
    if (!model_has(s, HAS_X_SCALES)) {
        return true;
    }
    s->recipe = recipe_of_x(&s->x_facts, s->call);
    s->x_memo = calloc(1, sizeof *s->x_memo);
    if (!s->x_memo) {
        return false;
    }
    s->x_memo->values = calloc((size_t)(s->m * s->k), sizeof *s->x_memo->values);
    s->x_memo->has_row = calloc((size_t)s->m, sizeof *s->x_memo->has_row);
    s->x_memo->slots = min_i64(s->n, ceil_div(REMEMBERED_WEIGHTS, s->k));
    s->x_memo->weights = calloc((size_t)(s->x_memo->slots * s->k), sizeof *s->x_memo->weights);
    s->x_memo->weights_owner = calloc((size_t)s->x_memo->slots, sizeof *s->x_memo->weights_owner);
    return s->x_memo->values && s->x_memo->has_row && s->x_memo->weights &&
           s->x_memo->weights_owner;
}

void free_quantized_x(call_model *s) {
    if (s->x_memo) {
        free(s->x_memo->values);
        free(s->x_memo->has_row);
        free(s->x_memo->weights);
        free(s->x_memo->weights_owner);
        free(s->x_memo);
    }
}

void forget_quantized_x(const call_model *s) {
    if (s->x_memo) {
        memset(s->x_memo->has_row, 0, (size_t)s->m * sizeof *s->x_memo->has_row);
        memset(s->blocks, 0, sizeof *s->blocks);
    }
}

const float *model_weight_row(const call_model *s, int64_t n) {
    int64_t slot = n % s->x_memo->slots;
    float *row = s->x_memo->weights + slot * s->k;
    for (int64_t k = 0; s->x_memo->weights_owner[slot] != n + 1 && k < s->k; k++) {
        term t = term_at(s, 0, n, k);
        row[k] = (float)term_weight(s, &sound_candidate, &t);
    }
    s->x_memo->weights_owner[slot] = n + 1;
    return row;
}

static double value_or(const qc_tensor *tensor, int64_t index, double absent) {
    return tensor_present(tensor) ? tensor_value(tensor, index) : absent;
}

x_parts x_parts_of_block(const call_model *s, int64_t index) {
    index = min_i64(index, block_index(&s->recipe, s->m - 1, s->k - 1));
    if (model_has(s, QUANTIZES_X)) {
        block_fit fit = fit_block(&s->recipe, s->blocks, &no_block_mistake, index);
        return (x_parts){0, fit.zero, fit.scale, fit.tensor_scale};
    }
    const quantized_x *x = &s->given_x;
    return (x_parts){0, value_or(&x->zeros, index, 0), tensor_value(&x->scales, index),
                     value_or(&x->tensor_scale, 0, 1)};
}

x_parts x_parts_at(const call_model *s, int64_t m, int64_t k) {
    int64_t index = block_index(&s->recipe, m, k);
    x_parts parts = x_parts_of_block(s, index);
    if (model_has(s, QUANTIZES_X)) {
        block_fit fit = fit_block(&s->recipe, s->blocks, &no_block_mistake, index);
        parts.level = block_level(&s->recipe, &no_block_mistake, &fit, m, k) + fit.zero;
        return parts;
    }
    const quantized_x *x = &s->given_x;
    const uint8_t *row = (const uint8_t *)x->codes.data + m * tensor_row_stride(&x->codes);
    parts.level = activation_level(&x->scheme, activation_code_at(&x->scheme, row, k));
    return parts;
}

double model_x(const call_model *s, int64_t m, int64_t k) {
    if (!s->x_memo) {
        return tensor_float(&s->x.tensor, m * s->k + k);
    }
    float *row = s->x_memo->values + m * s->k;
    for (int64_t i = 0; !s->x_memo->has_row[m] && i < s->k; i++) {
        row[i] = (float)x_value(x_parts_at(s, m, i));
    }
    s->x_memo->has_row[m] = true;
    return row[k];
}

/* Alone in its block, it gives a quantizer a scale that is a power of two, and is itself a code. */
static float lone_value(const call_model *s) {
    const block_recipe *r = &s->recipe;
    if (!model_has(s, QUANTIZES_X)) {
        return 1;
    }
    if (r->given_scale != 0) {
        return r->given_scale * (r->has_tensor_scale ? r->divisor : 1);
    }
    float pin = r->divisor * (r->has_tensor_scale ? E4M3_LARGEST : 1);
    int exponent = s->x.tensor.dtype == QC_F32 ? ilogbf(LEAST_EXACT_MAXIMUM) : 0;
    return ldexpf(pin, exponent - ilogbf(pin));
}

static bool arrives_quantized(const call_model *s) {
    return model_has(s, HAS_X_SCALES) && !model_has(s, QUANTIZES_X);
}

void put_lone_x(const call_model *s, int64_t m, int64_t k) {
    const quantized_x *x = &s->given_x;
    if (arrives_quantized(s)) {
        quantized_x_set_code(x, m, k, activation_nearest_code(&x->scheme, 1, TIES_EVEN));
    } else {
        view_set(&s->x, m, k, lone_value(s));
    }
}

static void make_scales_neutral(const quantized_x *x) {
    for (int64_t i = 0; i < qc_tensor_count(&x->scales); i++) {
        quantized_x_set_scale(x, i, 1);
    }
    if (tensor_present(&x->zeros)) {
        memset(x->zeros.data, 0, qc_tensor_bytes(&x->zeros));
    }
    if (tensor_present(&x->tensor_scale)) {
        tensor_set_float(&x->tensor_scale, 0, 1);
    }
}

double clear_x(const call_model *s) {
    const qc_tensor *x = &s->x.tensor;
    double taken = 1;
    memset(x->data, 0, qc_tensor_bytes(x));
    if (arrives_quantized(s)) {
        make_scales_neutral(&s->given_x);
    } else if (model_has(s, QUANTIZES_X)) {
        put_lone_x(s, 0, 0);
        forget_quantized_x(s);
        taken = tensor_float(x, 0) == lone_value(s) ? model_x(s, 0, 0) : 0;
        tensor_set_float(x, 0, 0);
    }
    forget_quantized_x(s);
    return taken;
}
