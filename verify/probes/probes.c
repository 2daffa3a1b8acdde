#include "base/status.h"
#include "verify/probes/drawing.h"

#include <stdlib.h>

const char *const product_probe_names[PROBE_COUNT + 1] = {
    [PROBE_SPARSE_X] = "sparse-x",
    [PROBE_SPARSE_W] = "sparse-w",
    [PROBE_DENSE] = "dense",
    [PROBE_DENSE_WIDE] = "dense-wide",
    [PROBE_DENSE_TOP] = "dense-top",
    [PROBE_BITS_X] = "bits-x",
    [PROBE_BITS_SCALE] = "bits-scale",
    [PROBE_BITS_BIAS] = "bits-bias",
    [PROBE_BITS_ZERO] = "bits-zero",
    [PROBE_BITS_TABLE] = "bits-table",
    [PROBE_HIGH_X] = "range-high-x",
    [PROBE_HIGH_SCALE] = "range-high-scale",
    [PROBE_LOW_X] = "range-low-x",
    [PROBE_LOW_SCALE] = "range-low-scale",
    [PROBE_ISOLATION] = "isolation",
    [PROBE_REALISTIC] = "realistic",
    [PROBE_REALISTIC_FEW] = "realistic-few",
    [PROBE_OUTLIERS] = "outliers",
    [PROBE_SPREAD] = "spread",
    [PROBE_GAUSSIAN] = "gaussian",
    [PROBE_GAUSSIAN_X] = "gaussian-x",
    [PROBE_DENSE_SCALE] = "dense-scale",
    [PROBE_REALISTIC_X] = "realistic-x",
    [PROBE_CODES] = "codes",
    [PROBE_BITS_WIDE] = "bits-wide",
    [PROBE_PINS] = "pins",
    [PROBE_NEIGHBOURS] = "neighbours",
    [PROBE_ROUNDING] = "rounding",
    [PROBE_CLAMP] = "clamp",
    [PROBE_SCALE] = "scale",
    [PROBE_ACCUMULATOR] = "accumulator",
};

product_probe product_probe_find(const char *name) {
    int probe = 0;
    while (probe < PROBE_COUNT && strcmp(product_probe_names[probe], name) != 0) {
        probe++;
    }
    return (product_probe)probe;
}

void operands_draw(probe_operands *o, product_probe probe) {
    static void (*const draw[PLAIN_PROBE_COUNT])(probe_operands *) = {
        [PROBE_SPARSE_X] = probe_sparse_x,
        [PROBE_SPARSE_W] = probe_sparse_w,
        [PROBE_DENSE] = probe_dense,
        [PROBE_DENSE_WIDE] = probe_dense_wide,
        [PROBE_DENSE_TOP] = probe_dense_top,
        [PROBE_BITS_X] = probe_bits_x,
        [PROBE_BITS_SCALE] = probe_bits_scale,
        [PROBE_BITS_BIAS] = probe_bits_bias,
        [PROBE_BITS_ZERO] = probe_bits_zero,
        [PROBE_BITS_TABLE] = probe_bits_table,
        [PROBE_HIGH_X] = probe_high_x,
        [PROBE_HIGH_SCALE] = probe_high_scale,
        [PROBE_LOW_X] = probe_low_x,
        [PROBE_LOW_SCALE] = probe_low_scale,
        [PROBE_ISOLATION] = probe_isolation,
        [PROBE_REALISTIC] = probe_realistic,
        [PROBE_REALISTIC_FEW] = probe_realistic,
        [PROBE_OUTLIERS] = probe_outliers,
        [PROBE_SPREAD] = probe_spread,
        [PROBE_GAUSSIAN] = probe_gaussian,
        [PROBE_GAUSSIAN_X] = probe_gaussian_x,
        [PROBE_DENSE_SCALE] = probe_dense_scale,
        [PROBE_REALISTIC_X] = probe_realistic_x,
    };
    o->probe = probe;
    draw[probe](o);
}

/* Tails are where kernels go wrong, so even the shortest list of places has both ends. */
static void draw_order(probe_operands *o) {
    const int64_t ends = min_i64(o->k, 2);
    for (int64_t i = 0; i < o->k; i++) {
        o->order[i] = (int32_t)(i == 0 ? o->k - 1 : i - 1);
    }
    shuffle(&o->random, o->order + ends, o->k - ends);
}

qc_status operands_create(const operand_model *model, const planes *layer, int64_t m, uint64_t seed,
                          probe_operands *o, qc_error *error) {
    const layer_dims *dims = &layer->layout.dims;
    const layout_field *scales = &layer->layout.fields[ROLE_SCALE];
    bool has_bias = model->bias_dtype != QC_NONE;
    *o = (probe_operands){
        .model = *model,
        .m = m,
        .n = dims->n,
        .k = dims->k,
        .layer = layer,
        .x = calloc((size_t)(m * dims->k), sizeof *o->x),
        .row_factors = malloc((size_t)m * sizeof *o->row_factors),
        .bias = has_bias ? calloc((size_t)dims->n, sizeof *o->bias) : NULL,
        .random = {seed},
        .column_seed = ~seed,
        .codes = layer->codes,
        .zeros = layer->values[ROLE_ZERO],
        .scales = layer->values[ROLE_SCALE],
        .group_size = dims->group_size,
        .group_count = scales->rows * scales->columns,
        .row_groups = layer->layout.groups_cross_rows ? 0 : scales->columns,
        .sum_digits = min_int(significand_bits(model->dtype), significand_bits(model->accumulate)),
        .order = malloc((size_t)dims->k * sizeof *o->order),
        .scratch = calloc(2 * (size_t)dims->k, sizeof *o->scratch),
        .block_rows = scales->block_rows,
    };
    if (!o->x || !o->row_factors || (has_bias && !o->bias) || !o->order || !o->scratch) {
        return OUT_OF_MEMORY(error);
    }
    for (int64_t row = 0; row < m; row++) {
        o->row_factors[row] = 1;
    }
    draw_order(o);
    return QC_OK;
}

void operands_free(probe_operands *o) {
    free(o->x);
    free(o->row_factors);
    free(o->bias);
    free(o->order);
    free(o->scratch);
    free(o->coded.levels);
    free(o->coded.scales);
    free(o->coded.zeros);
    free(o->merged.scales);
    free(o->merged.mins);
    free(o->merged.zero_levels);
    free(o->channels.is_dead);
    free(o->channels.live);
    free(o->channels.factors);
    free(o->audit_room);
}
