/* From a case to the inputs and the answer of a grouped product. */
#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "verify/bound.h"
#include "verify/grouped/probe.h"

#include <stdlib.h>

enum {
    STREAM_PROBE
};

static void shuffle(int32_t *values, int64_t count, rng *random) {
    for (int64_t i = count - 1; i > 0; i--) {
        int64_t j = rng_below(random, i + 1);
        int32_t value = values[i];
        values[i] = values[j];
        values[j] = value;
    }
}

/* Tails are where kernels go wrong, so even the shortest list of places has both ends. */
static void draw_order(int32_t *order, int64_t k, rng *random) {
    for (int64_t i = 0; i < k; i++) {
        order[i] = (int32_t)(i == 0 ? k - 1 : i - 1);
    }
    shuffle(order + min_i64(k, 2), k - 2, random);
}

static void draw_act_order(recipe *r) {
    const grouped_layer *layer = r->layer;
    int64_t inputs = has_option(r->c, OPTION_SHARD) ? 2 * layer->k : layer->k;
    for (int64_t k = 0; k < inputs; k++) {
        r->marks[k] = (int32_t)(k / layer->group_size);
    }
    shuffle(r->marks, inputs, &r->random);
    memcpy(layer->group_of, r->marks, (size_t)layer->k * sizeof *r->marks);
    memset(r->marks, 0, (size_t)inputs * sizeof *r->marks);
}

static recipe recipe_for(const target *t, const check_case *c, const grouped_layer *layer,
                         const qc_call *call) {
    recipe r = {
        .c = c,
        .layer = layer,
        .random = {case_seed(c, STREAM_PROBE)},
        .accumulate = t->contract.accumulate,
        .bias_dtype = layer->bias ? qc_input(call, "bias")->dtype : c->dtype,
        .top = (1 << c->bits) - 1,
        .middle = 1 << (c->bits - 1),
        .sum_digits =
            (int32_t)min_i64(significand_bits(c->dtype), significand_bits(t->contract.accumulate)),
    };
    r.lowest_zero = r.highest_zero = r.middle;
    if (has_option(c, OPTION_ASYMMETRIC)) {
        r.lowest_zero = strcmp(qc_parameter(call, "zero_rule")->text, "v1_add") == 0;
        r.highest_zero = r.top + r.lowest_zero;
    }
    return r;
}

/* The exact probes' weights need no rounding. */
static void exact_row(const void *context, int64_t n, float *weights, float *parts) {
    (void)parts;
    const grouped_layer *layer = context;
    const uint8_t *codes = layer->codes + n * layer->k;
    for (int64_t start = 0, end = 0; start < layer->k; start = end) {
        float zero = layer->zeros[grouped_index(layer, n, start)];
        float scale = layer->scales[grouped_index(layer, n, start)];
        end = grouped_run_end(layer, n, start);
#pragma omp simd
        for (int64_t k = start; k < end; k++) {
            weights[k] = ((float)codes[k] - zero) * scale;
        }
    }
}

static qc_status answer_exactly(const recipe *r, problem *p, qc_error *error) {
    product terms = grouped_product(r->layer, r->x, r->c->m);
    terms.row = exact_row;
    p->by_value = true;
    return oracle_exact(&terms, r->c->dtype, &p->expected[0], error);
}

static qc_status answer_with_bound(const recipe *r, problem *p, qc_error *error) {
    const grouped_layer *layer = r->layer;
    int converted = layer->scale_dtype != layer->dtype;
    arithmetic allowed = {
        .output = layer->dtype,
        .accumulate = r->accumulate,
        .scale = layer->scale_dtype,
        /* The format's and the kernel's; a change of type adds the scale's and the weight's. */
        .weight_roundings = (layer->format->fractional_zeros ? 4 : 2) + 2 * converted,
        .part_roundings = 1 + converted,
        .has_offset_codes = layer->dtype != QC_F32,
        .bits = layer->bits,
        .group_size = layer->group_size,
        .has_independent_scales = !r->c->layer && layer->row_groups > 0,
    };
    if (r->c->probe == PROBE_REALISTIC_X) {
        allowed.weight_roundings = allowed.part_roundings = 0;
        allowed.has_uniform_rows = true;
    }
    product terms = grouped_product(layer, r->x, r->c->m);
    TRY(bound_product(&terms, &allowed, p, error));
    if (r->c->probe != PROBE_REALISTIC) {
        /* The other probes say nothing of a kernel's accuracy in use. */
        qc_tensor_free(&p->unit);
        p->unit = (qc_tensor){0};
    }
    return QC_OK;
}

/* Takes a checkpoint layer's codes and groups, and gives the rest the types of this case. */
static qc_status adopt_weights(const target *t, const recipe *r, const grouped_layer *real,
                               qc_error *error) {
    const grouped_layer *layer = r->layer;
    if (real->group_count != layer->group_count) {
        return QC_FAIL(error, QC_ERROR_UNSUPPORTED, "the layer is a shard of a larger one");
    }
    memcpy(layer->codes, real->codes, (size_t)(layer->n * layer->k));
    memcpy(layer->group_of, real->group_of, (size_t)layer->k * sizeof *layer->group_of);
    for (int64_t i = 0; i < layer->group_count; i++) {
        layer->zeros[i] = round_float(layer->scale_dtype, real->zeros[i]);
        layer->scales[i] = round_float(layer->scale_dtype, real->scales[i]);
        if (t->contract.symmetric == QC_ALWAYS && real->zeros[i] != (float)r->middle) {
            return QC_FAIL(error, QC_ERROR_UNSUPPORTED, "the layer is not symmetric");
        }
    }
    for (int64_t n = 0; layer->bias && real->bias && n < layer->n; n++) {
        layer->bias[n] = round_float(r->bias_dtype, real->bias[n]);
    }
    return QC_OK;
}

static qc_status load_weights(const target *t, const recipe *r, qc_error *error) {
    qc_call call;
    TRY(qc_loaded_layer_call(t->layer, t->layer->info.product, &call, error));
    qc_set_input(&call, "x", matrix_view(NULL, QC_F32, 1, r->layer->k));
    TRY(qc_plan(&call, error));
    grouped_layer real;
    qc_status status = grouped_layer_read(&call, &real, error);
    if (status == QC_OK) {
        status = adopt_weights(t, r, &real, error);
    }
    grouped_layer_free(&real);
    return status;
}

static qc_status follow_recipe(const target *t, recipe *r, problem *p, qc_error *error) {
    const check_case *c = r->c;
    bool realistic = probe_is_realistic(c->probe);
    if (has_option(c, OPTION_ACT_ORDER)) {
        draw_act_order(r);
    }
    if (c->layer) {
        TRY(load_weights(t, r, error));
    } else if (realistic) {
        probe_realistic_layer(r, c->probe == PROBE_REALISTIC_X
                                     ? probe_exact_scale_digits(r)
                                     : significand_bits(r->layer->scale_dtype));
    }
    (realistic ? probe_realistic_x : probe_exact)(r);
    const qc_tensor *x = qc_input(&p->call, "x");
    for (int64_t i = 0; i < r->c->m * c->k; i++) {
        tensor_set_float(x, i, r->x[i]);
    }
    qc_status status = grouped_layer_write(r->layer, &p->call, error);
    /* A real layer may hold a zero point that the kernel's zero rule cannot. */
    TRY(c->layer && status == QC_ERROR_VALUE ? QC_ERROR_UNSUPPORTED : status);
    return realistic ? answer_with_bound(r, p, error) : answer_exactly(r, p, error);
}

qc_status grouped_fill(const target *t, const check_case *c, problem *p, qc_error *error) {
    grouped_layer layer;
    qc_status status = grouped_layer_create(&p->call, &layer, error);
    if (status == QC_OK) {
        layer.sequential = !has_option(c, OPTION_ACT_ORDER);
        recipe r = recipe_for(t, c, &layer, &p->call);
        int32_t *order = malloc((size_t)c->k * sizeof *order);
        r.order = order;
        r.marks = calloc(2 * (size_t)c->k, sizeof *r.marks);
        r.x = calloc((size_t)(c->m * c->k), sizeof *r.x);
        if (order && r.marks && r.x) {
            draw_order(order, c->k, &r.random);
            status = follow_recipe(t, &r, p, error);
        } else {
            status = OUT_OF_MEMORY(error);
        }
        free(order);
        free(r.marks);
        free(r.x);
    }
    grouped_layer_free(&layer);
    return status;
}
