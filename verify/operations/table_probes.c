#include "verify/operations/table_probes.h"

#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "verify/operations/orbit.h"
#include "verify/probes/probes.h"

enum {
    LARGEST_DIVISOR_EXPONENT = 3,
    F32_SUM_LIMIT = 1 << 24,
    /* A kernel may multiply the norms, the tables' units and the sum in any order, so the range
     * probes stop near 2^100 and 2^-100. */
    RANGE_MARGIN = 26
};

static int32_t weight_bits(const check_case *c) {
    return c->bits ? c->bits : W4A4_BITS;
}

static product_probe probe_of(const target *t, const check_case *c) {
    return product_probe_find(t->suite->probes[c->probe]);
}

bool table_probe_is_exact(const target *t, const check_case *c) {
    /* A table of distinct whole numbers reaches at least half its count. */
    int64_t least_term = W4A4_LEVELS / 2 << (weight_bits(c) - 1);
    switch (probe_of(t, c)) {
    case PROBE_DENSE:
    case PROBE_DENSE_TOP:
        return t->contract.accumulate == QC_F32 && c->k <= F32_SUM_LIMIT / least_term &&
               c->k <= INT32_MAX / (INT8_MAX * INT8_MAX);
    case PROBE_HIGH_X:
    case PROBE_HIGH_SCALE:
        return t->contract.accumulate != QC_F16;
    case PROBE_BITS_BIAS:
        return case_has(c, WITH_BIAS);
    default:
        return true;
    }
}

/* These have no 0, so a kernel that takes the levels to be evenly spaced gets them wrong. */
static level_table draw_uneven_levels(rng *r, int64_t largest, int32_t count) {
    int32_t levels[MAX_LEVELS];
    fill_spread_table(r, (int32_t)largest, levels, count);
    return levels_from(levels, count);
}

/* Both tables reach as near to 127 as leaves a sum of K terms exact in f32. An integer product has
 * a 32-bit accumulator, which dense-top fills further. */
static void draw_dense_levels(rng *r, const check_case *c, bool sums_in_int32, int32_t count,
                              operand_model *model) {
    int64_t largest_term = (sums_in_int32 ? INT32_MAX : F32_SUM_LIMIT) / c->k;
    int64_t largest_w = max_i64(min_i64(INT8_MAX, largest_term / (W4A4_LEVELS / 2)), count / 2);
    model->weight_levels = draw_uneven_levels(r, largest_w, count);
    model->x_levels =
        draw_uneven_levels(r, min_i64(INT8_MAX, largest_term / largest_w), W4A4_LEVELS);
}

/* An operand that the probe makes sparse needs levels of 0, 1 and -1. */
static operand_model draw_model(rng *r, const target *t, const check_case *c, const qc_call *call) {
    int32_t count = 1 << weight_bits(c);
    operand_model model = {
        .dtype = c->dtype,
        .accumulate = t->contract.accumulate,
        .bias_dtype = qc_input(call, "bias")->dtype,
        .weight_levels = consecutive_levels(-count / 2, count),
        .x_levels = consecutive_levels(-W4A4_LEVELS / 2, W4A4_LEVELS),
        .x_is_coded = activation_codes(call).data,
        .scales_are_norms = true,
        .range_margin = RANGE_MARGIN,
    };
    switch (probe_of(t, c)) {
    case PROBE_DENSE:
        draw_dense_levels(r, c, false, count, &model);
        break;
    case PROBE_DENSE_TOP:
        draw_dense_levels(r, c, tensor_present(qc_input(call, "a_table")), count, &model);
        break;
    case PROBE_SPARSE_W:
    case PROBE_OUTLIERS:
        model.x_levels = draw_uneven_levels(r, W4A4_LEVELS / 2, W4A4_LEVELS);
        break;
    case PROBE_BITS_X:
    case PROBE_BITS_SCALE:
    case PROBE_BITS_TABLE:
    case PROBE_GAUSSIAN_X:
        break;
    default:
        model.weight_levels = draw_uneven_levels(r, count / 2, count);
    }
    return model;
}

/* A table is stored smaller by this power of two, and the rows' norms larger, so that a kernel has
 * to use its unit. The least x times a fraction would vanish from an unscaled sum in f16. */
static float draw_table_divisor(rng *r, const probe_operands *o) {
    bool would_vanish = o->probe == PROBE_LOW_X && o->model.accumulate == QC_F16;
    return would_vanish ? 1 : power_of_two_between(r, 1, LARGEST_DIVISOR_EXPONENT);
}

/* Stores the table as f32 centroids, or as bytes and their scale. */
static void store_levels(const level_table *table, float divisor, const qc_tensor *centroids,
                         const qc_tensor *bytes, const qc_tensor *scale) {
    float unit = table->unit / divisor;
    store_table(table->levels, unit, tensor_present(bytes) ? bytes : centroids);
    if (tensor_present(bytes)) {
        *(double *)scale->data = unit;
    }
}

static void store_x(rng *r, const probe_operands *o, const qc_call *call) {
    const qc_tensor *dense = qc_input(call, "x");
    if (tensor_present(dense)) {
        for (int64_t i = 0; i < o->m * o->k; i++) {
            tensor_set_float(dense, i, o->x[i] * o->row_factors[i / o->k]);
        }
        return;
    }
    const level_table *table = &o->model.x_levels;
    float divisor = draw_table_divisor(r, o);
    store_levels(table, divisor, qc_input(call, "a_centroids"), qc_input(call, "a_table"),
                 qc_input(call, "a_scale"));
    code_matrix codes = activation_codes(call);
    float *norms = qc_input(call, "token_norms")->data;
    for (int64_t m = 0; m < o->m; m++) {
        norms[m] = o->row_factors[m] * divisor;
        for (int64_t k = 0; k < o->k; k++) {
            /* No code stands for NaN, but the row's norm can. */
            float value = o->x[m * o->k + k];
            norms[m] = isnan(value) ? value : norms[m];
            code_set(&codes, m, k, code_of_level(table, isnan(value) ? 0 : (int32_t)value));
        }
    }
}

static const qc_tensor *either_input(const qc_call *call, const char *name, const char *other) {
    return qc_input(call, tensor_present(qc_input(call, name)) ? name : other);
}

static void store_weights(rng *r, const probe_operands *o, const qc_call *call) {
    const level_table *table = &o->model.weight_levels;
    const qc_tensor *dense = qc_input(call, "weight");
    if (tensor_present(dense)) {
        for (int64_t i = 0; i < o->n * o->k; i++) {
            tensor_set_float(dense, i, (float)table->levels[o->codes[i]] * o->scales[i / o->k]);
        }
        return;
    }
    float divisor = draw_table_divisor(r, o);
    store_levels(table, divisor, either_input(call, "centroids", "w_centroids"),
                 qc_input(call, "w_table"), qc_input(call, "w_scale"));
    const qc_tensor *norms = either_input(call, "row_norms", "row_scale");
    code_matrix codes = weight_codes(call);
    for (int64_t n = 0; n < o->n; n++) {
        tensor_set_float(norms, n, o->scales[n] * divisor);
        for (int64_t k = 0; k < o->k; k++) {
            code_set(&codes, n, k, o->codes[n * o->k + k]);
        }
    }
}

static qc_status draw_and_store(const target *t, const check_case *c, const planes *layer,
                                const qc_call *call, qc_error *error) {
    rng r = case_rng(t, c);
    operand_model model = draw_model(&r, t, c, call);
    probe_operands o;
    qc_status status = operands_create(&model, layer, c->m, rng_next(&r), &o, error);
    if (status == QC_OK) {
        operands_draw(&o, probe_of(t, c));
        store_x(&r, &o, call);
        store_weights(&r, &o, call);
        for (int64_t n = 0; o.bias && n < o.n; n++) {
            tensor_set_float(qc_input(call, "bias"), n, o.bias[n]);
        }
    }
    operands_free(&o);
    return status;
}

static void lay_out_norms(layer_layout *layout, qc_tensor *tensors) {
    (void)tensors;
    layout->fields[ROLE_ZERO].constant = 0;
    layout->fields[ROLE_SCALE] = float_field(layout->dims.scale_dtype, layout->dims.group_size);
}

/* To the probes, W is a groupwise layer with one group in each row, and no zero points. */
qc_status table_probe_fill(const target *t, const check_case *c, const qc_call *call,
                           qc_error *error) {
    static const weight_format rows_with_norms = {
        .name = "a table", .widths = UINT32_MAX, .lay_out = lay_out_norms};
    const qc_tensor *norms = either_input(call, "row_norms", "row_scale");
    layer_dims dims = {.n = c->n,
                       .k = c->k,
                       .group_size = c->k,
                       .bits = weight_bits(c),
                       .dtype = c->dtype,
                       .scale_dtype = tensor_present(norms) ? norms->dtype : c->dtype};
    packed_layer shape;
    TRY(format_lay_out(&rows_with_norms, &dims, &shape, error));
    planes layer;
    qc_status status = planes_create(&shape, &layer, error);
    if (status == QC_OK) {
        status = draw_and_store(t, c, &layer, call, error);
    }
    planes_free(&layer);
    return status;
}
