/* The scaled operands' arrays, and the values that they stand for. */
#include "base/status.h"
#include "verify/bound.h"
#include "verify/probes/scaled/recipe.h"

#include <stdlib.h>

weight_traits weight_traits_of(const layer_layout *layout) {
    weight_traits traits = {
        .has_offsets = layout->levels == LEVELS_WHOLE,
        .has_minima = layout_stores(layout, ROLE_MIN),
        .has_zero_weight = layout->levels != LEVELS_TABLE,
        .outer_scale = layout_stores(layout, ROLE_SUPER_SCALE) ? ROLE_SUPER_SCALE : ROLE_SCALE,
        .outer_min = layout_stores(layout, ROLE_SUPER_MIN) ? ROLE_SUPER_MIN : ROLE_MIN,
        .block_scale =
            layout->fields[ROLE_SCALE].kind == FIELD_INTEGER ? ROLE_SUPER_SCALE : ROLE_SCALE,
    };
    for (int code = 0; layout->levels == LEVELS_TABLE && code < TABLE_LEVELS; code++) {
        traits.has_zero_weight |= layout->table[code] == 0;
        traits.has_long_levels |= digits_of(layout->table[code]) > significand_bits(QC_BF16);
    }
    return traits;
}

static float *allocate_floats(int64_t count) {
    return calloc((size_t)count, sizeof(float));
}

qc_status scaled_operands_create(const scaled_facts *facts, probe_operands *o, qc_error *error) {
    const layer_layout *layout = &o->layer->layout;
    const activation_scheme *scheme = &facts->x.scheme;
    o->facts = *facts;
    o->traits = weight_traits_of(layout);
    for (int32_t code = 0; code <= top_code(o); code++) {
        o->level_of[code] = level_of_code(layout, (uint32_t)code);
    }
    int64_t scale_count = activation_scale_index(scheme, o->k, o->m - 1, o->k - 1) + 1;
    o->coded = (coded_x){.levels = allocate_floats(o->m * o->k),
                         .scales = allocate_floats(scale_count),
                         .zeros = allocate_floats(scale_count),
                         .scale_count = scale_count,
                         .tensor_scale = 1};
    o->merged = (merged_groups){.scales = allocate_floats(o->group_count),
                                .mins = allocate_floats(o->group_count),
                                .zero_levels = allocate_floats(o->group_count)};
    o->channels = (channel_roles){.is_dead = calloc((size_t)o->k, sizeof(bool)),
                                  .live = calloc((size_t)o->k, sizeof(int32_t)),
                                  .factors = allocate_floats(o->k)};
    o->audit_room = allocate_floats(AUDIT_ROWS * o->k + o->m);
    if (!o->coded.levels || !o->coded.scales || !o->coded.zeros || !o->merged.scales ||
        !o->merged.mins || !o->merged.zero_levels || !o->channels.is_dead || !o->channels.live ||
        !o->channels.factors || !o->audit_room) {
        return OUT_OF_MEMORY(error);
    }
    if (o->traits.has_minima) {
        /* The probes draw a minimum as they would a zero point, and multiply it out afterwards. */
        o->zeros = o->merged.zero_levels;
        o->model.highest_zero = top_code(o);
    }
    return QC_OK;
}

float scaled_carried_constant(const probe_operands *o) {
    bool sums_given_x = !x_is_quantized(&o->facts) || o->facts.x.may_skip;
    return o->traits.has_offsets && sums_given_x && o->model.dtype != QC_F32 ? CODE_OFFSET : 0;
}

void merge_weight_scales(const probe_operands *o) {
    merge_levels(o->layer, ROLE_SCALE, o->merged.scales);
    if (o->traits.has_minima) {
        merge_levels(o->layer, ROLE_MIN, o->merged.mins);
    }
}

uint32_t scaled_weight_row(const probe_operands *o, int64_t n, float *weights, float *parts) {
    const uint8_t *codes = o->codes + n * o->k;
    for (int64_t k = 0, width = o->k; k < width; k++) {
        weights[k] = o->level_of[codes[k]];
    }
    uint32_t bits = 0;
    for (int64_t start = 0, end = 0; start < o->k; start = end) {
        int64_t group = group_at(o, n, start);
        float scale = o->merged.scales[group];
        float zero = o->layer->values[ROLE_ZERO][group];
        float min = o->merged.mins[group];
        end = run_end(o, n, start);
        if (!parts) {
#pragma omp simd
            for (int64_t k = start; k < end; k++) {
                weights[k] = (weights[k] - zero) * scale - min;
            }
            continue;
        }
        /* A kernel may take the middle code off both the codes and the zero points. */
        float offset = larger(larger(zero, (float)o->model.middle_zero) * fabsf(scale), fabsf(min));
        bits |= f32_bits(zero * scale) | f32_bits(min);
#pragma omp simd reduction(| : bits)
        for (int64_t k = start; k < end; k++) {
            float scaled = weights[k] * scale;
            weights[k] = (weights[k] - zero) * scale - min;
            parts[k] = larger(larger(fabsf(scaled), offset), fabsf(weights[k]));
            bits |= f32_bits(scaled);
        }
    }
    return bits;
}

coded_block x_block_at(const probe_operands *o, int64_t m, int64_t start) {
    const activation_scheme *scheme = &o->facts.x.scheme;
    int64_t index = activation_scale_index(scheme, o->k, m, start);
    return (coded_block){.index = index,
                         .start = start,
                         .length = min_i64(activation_block_length(scheme, o->k), o->k - start),
                         .levels = o->coded.levels + m * o->k + start,
                         .scale = o->coded.scales[index] * o->coded.tensor_scale,
                         .zero = o->coded.zeros[index]};
}

/* A pin that is no code comes out as the last code, unless the kernel may leave x as it is. */
void write_product_x(const probe_operands *o) {
    const scaled_facts *facts = &o->facts;
    bool clamps_pins = x_is_pinned(facts) && !pin_is_code(facts) && !facts->x.may_skip;
    float limit = clamps_pins ? activation_largest_level(&facts->x.scheme) : INFINITY;
    for (int64_t m = 0; m < o->m; m++) {
        FOR_EACH_X_BLOCK(block, o, m) {
            float *values = o->x + m * o->k + block.start;
#pragma omp simd
            for (int64_t i = 0; i < block.length; i++) {
                values[i] = block.levels[i] * block.scale;
            }
            for (int64_t i = 0; clamps_pins && i < block.length; i++) {
                float level = block.levels[i];
                values[i] =
                    fabsf(level) > limit ? copysignf(limit, level) * block.scale : values[i];
            }
        }
    }
}
