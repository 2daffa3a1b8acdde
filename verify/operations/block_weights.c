#include "verify/operations/block_weights.h"

#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "verify/operations/values.h"

#include <stdlib.h>

/* Below this, reciprocals of scales overflow, and the originals' results are undefined. */
#define LEAST_BLOCK_MAXIMUM 0x1p-100f
/* Under a scale for the whole tensor, one huge block would turn all the others into zeros. */
#define MOST_UNDER_TENSOR_SCALE 1024.0f

enum {
    MOST_LEVELS = 1 << BYTE_BITS
};

typedef struct block_filler {
    rng *random;
    data_kind kind;
    const layer_layout *layout;
    quantizer_grid grid;
    float levels[MOST_LEVELS]; /* ascending, without the NaNs */
    int32_t level_count;
    float tensor_scale;    /* 0 if the format has none */
    int64_t blocks_filled; /* so far */
    int64_t top_block;     /* the one that sets the tensor's scale */
} block_filler;

static bool has_tensor_scale(const layer_layout *layout) {
    return layout->fields[ROLE_SUPER_SCALE].kind != FIELD_CONSTANT;
}

quantizer_grid block_grid(const layer_layout *layout) {
    quantizer_grid grid = {
        .symmetric = true, .scale_dtype = QC_F32, .least = LEAST_BLOCK_MAXIMUM, .most = INFINITY};
    if (layout->levels != LEVELS_WHOLE) {
        return grid;
    }
    int32_t codes = 1 << layout->dims.bits;
    if (layout->fields[ROLE_MIN].kind != FIELD_CONSTANT) {
        grid.symmetric = false;
        grid.steps = codes - 1;
    } else {
        /* Two's complement leaves out its lowest code. Offset codes give it to the peak. */
        grid.steps = layout->fields[ROLE_CODE].wraps ? codes - 2 : codes;
    }
    grid.most = HALF_RANGE_OF_F16; /* scales and minima are f16 */
    return grid;
}

static int compare_floats(const void *a, const void *b) {
    return (*(const float *)a > *(const float *)b) - (*(const float *)a < *(const float *)b);
}

static void list_levels(block_filler *f) {
    for (uint32_t code = 0; code < 1u << f->layout->dims.bits; code++) {
        float level = level_of_code(f->layout, code);
        if (!isnan(level)) {
            f->levels[f->level_count++] = level;
        }
    }
    qsort(f->levels, (size_t)f->level_count, sizeof *f->levels, compare_floats);
}

/* `value`, or the next value of the type on either side of it. */
static float nudge(rng *r, qc_dtype dtype, float value) {
    int direction = (int)rng_between(r, -1, 1);
    double step = ldexp(direction, ilogbf(value ? value : 1) + 1 - significand_bits(dtype));
    return value == 0 ? 0 : round_double(dtype, value + step);
}

/* A block's scale, and the largest magnitude that makes the quantizer choose it. */
typedef struct block_scale {
    float scale, maximum;
} block_scale;

/* Rules for a power of two differ in the significand of the maximum at which they step up. */
static block_scale draw_power_of_two(const block_filler *f, qc_dtype dtype, float top) {
    static const float SIGNIFICANDS[] = {1, 1.5f, 1.75f, 2};
    float scale = power_of_two_between(f->random, -6, 0);
    if (f->kind == DATA_TIES) {
        return (block_scale){scale, scale * top};
    }
    float significand = SIGNIFICANDS[rng_below(f->random, LENGTH(SIGNIFICANDS))];
    return (block_scale){scale, nudge(f->random, dtype, scale * ldexpf(significand, ilogbf(top)))};
}

/* The scale is itself rounded, so near its own ties the maximum lies halfway to the next one. */
static block_scale draw_e4m3_scale(const block_filler *f, qc_dtype dtype, float top) {
    uint8_t largest = E4M3_NAN - 1;
    if (f->blocks_filled == f->top_block) {
        float scale = e4m3_to_f32(largest) * f->tensor_scale;
        return (block_scale){scale, scale * top};
    }
    uint8_t code = (uint8_t)rng_between(f->random, 1, largest - 1);
    float scale = e4m3_to_f32(code) * f->tensor_scale;
    if (f->kind == DATA_TIES || rng_bool(f->random)) {
        return (block_scale){scale, scale * top};
    }
    float halfway = (scale + e4m3_to_f32(code + 1) * f->tensor_scale) / 2;
    return (block_scale){scale, nudge(f->random, dtype, halfway * top)};
}

static block_scale draw_block_scale(const block_filler *f, qc_dtype dtype) {
    float top = f->levels[f->level_count - 1];
    if (f->layout->fields[ROLE_SCALE].kind == FIELD_POWER_OF_TWO) {
        return draw_power_of_two(f, dtype, top);
    }
    if (f->tensor_scale != 0) {
        return draw_e4m3_scale(f, dtype, top);
    }
    float scale = power_of_two_between(f->random, -6, 0);
    if (f->kind == DATA_NEAR_TIES) {
        scale *= (float)(1 + rng_uniform(f->random));
    }
    float maximum = round_float(dtype, scale * top);
    return (block_scale){maximum / top, maximum};
}

/* Values on the levels and halfway between them, or within one step of their type from there. */
static void fill_around_levels(const block_filler *f, const qc_tensor *block) {
    rng *r = f->random;
    block_scale drawn = draw_block_scale(f, block->dtype);
    int64_t count = qc_tensor_count(block);
    for (int64_t i = 0; i < count; i++) {
        int64_t lower = rng_below(r, f->level_count - 1);
        bool is_halfway = rng_below(r, 4) != 0;
        float value = (f->levels[lower] + f->levels[lower + is_halfway]) / 2 * drawn.scale;
        if (f->kind == DATA_NEAR_TIES) {
            value = nudge(r, block->dtype, round_float(block->dtype, value));
        }
        tensor_set_float(block, i, fmaxf(fminf(value, drawn.maximum), -drawn.maximum));
    }
    float sign = random_sign(r);
    tensor_set_float(block, telling_index(r, count), sign * drawn.maximum);
}

/* `buffer` has room for a block, whose rows then go to their places in the weight. */
static void fill_block(block_filler *f, const qc_tensor *weight, int64_t start, int64_t rows,
                       int64_t columns, void *buffer) {
    qc_tensor block = vector_view(buffer, weight->dtype, rows * columns);
    if (f->layout->levels != LEVELS_WHOLE && (f->kind == DATA_TIES || f->kind == DATA_NEAR_TIES)) {
        fill_around_levels(f, &block);
    } else {
        fill_one_group(f->random, f->kind, &f->grid, &block);
    }
    size_t bytes = qc_dtype_bytes(weight->dtype);
    for (int64_t row = 0; row < rows; row++) {
        memcpy((char *)weight->data + (start + row * weight->shape[1]) * bytes,
               (char *)buffer + row * columns * bytes, columns * bytes);
    }
    f->blocks_filled++;
}

static void choose_tensor_scale(block_filler *f, const qc_tensor *given) {
    const layout_field *scales = &f->layout->fields[ROLE_SCALE];
    f->grid.most = MOST_UNDER_TENSOR_SCALE;
    f->top_block = telling_index(f->random, scales->rows * scales->columns);
    f->tensor_scale = power_of_two_between(f->random, -8, -2);
    if (f->kind != DATA_TIES) {
        f->tensor_scale *= (float)(1 + rng_uniform(f->random));
    }
    if (tensor_present(given)) {
        /* Half the time it is too small, so that block scales and codes saturate. */
        tensor_set_float(given, 0, rng_bool(f->random) ? f->tensor_scale : f->tensor_scale / 4);
    }
}

qc_status fill_block_weights(rng *r, data_kind kind, const layer_layout *layout,
                             const qc_call *call, qc_error *error) {
    const qc_tensor *weight = qc_input(call, "weight");
    int64_t n = layout->groups_cross_rows ? 1 : call->n;
    int64_t k = layout->groups_cross_rows ? call->n * call->k : call->k;
    int64_t block_rows = min_i64(layout->fields[ROLE_SCALE].block_rows, n);
    int64_t block_columns = min_i64(layout->fields[ROLE_SCALE].block_columns, k);
    void *buffer = calloc((size_t)(block_rows * block_columns), qc_dtype_bytes(weight->dtype));
    if (!buffer) {
        return OUT_OF_MEMORY(error);
    }
    block_filler f = {.random = r, .kind = kind, .layout = layout, .grid = block_grid(layout)};
    list_levels(&f);
    if (has_tensor_scale(layout)) {
        choose_tensor_scale(&f, qc_input(call, "given_scale"));
    }
    for (int64_t row = 0; row < n; row += block_rows) {
        for (int64_t column = 0; column < k; column += block_columns) {
            fill_block(&f, weight, row * k + column, min_i64(block_rows, n - row),
                       min_i64(block_columns, k - column), buffer);
        }
    }
    free(buffer);
    add_refused_value(r, kind, call->k, weight);
    return QC_OK;
}
