#include "checkpoint/formats/refit.h"

#include "base/sizes.h"
#include "base/tensor.h"

enum {
    PARALLEL_ELEMENTS = 1 << 16
};

weight_group measure_group(const qc_tensor *weight, int64_t first, int64_t count) {
    weight_group measured = {.first = first, .end = first + count};
    for (int64_t i = first; i < measured.end; i++) {
        float value = tensor_float(weight, i);
        measured.low = value < measured.low ? value : measured.low;
        measured.high = value > measured.high ? value : measured.high;
    }
    return measured;
}

float round_away_from_zero(qc_dtype dtype, float value) {
    float step =
        ldexpf(1, (int)max_i64(ilogbf(value), min_exponent(dtype)) - (significand_bits(dtype) - 1));
    return ceilf(value / step) * step;
}

uint8_t nearest_code(float scaled, int top) {
    return (uint8_t)fminf(fmaxf(rintf(scaled), 0), (float)top);
}

/* Rounding to the nearest code costs half a step, so a whole step means that a weight was clipped
 * or that the scale is not the one that its code was made for. */
static bool is_a_step_off(const qc_tensor *weight, const uint8_t *codes, weight_group values,
                          float scale, int32_t zero) {
    bool off = false;
    for (int64_t i = values.first; i < values.end; i++) {
        off |= fabsf(scale * (float)(codes[i] - zero) - tensor_float(weight, i)) > scale;
    }
    return off;
}

static bool has_both_signs(const qc_tensor *weight, int64_t first, int64_t count) {
    bool has_negative = false;
    bool has_positive = false;
    for (int64_t i = first; i < first + count && !(has_negative && has_positive); i++) {
        has_negative |= tensor_float(weight, i) < 0;
        has_positive |= tensor_float(weight, i) > 0;
    }
    return has_negative && has_positive;
}

/* The zero point stays, so a symmetric layer stays symmetric. Returns the new scale. */
static float refit_group(const qc_tensor *weight, uint8_t *codes, weight_group values, int32_t zero,
                         int top, qc_dtype scale_dtype) {
    float up = zero < top ? values.high / (float)(top - zero) : 0;
    float down = zero > 0 ? -values.low / (float)zero : 0;
    float scale = round_away_from_zero(scale_dtype, fmaxf(up, down));
    for (int64_t i = values.first; i < values.end; i++) {
        codes[i] = nearest_code(rintf(tensor_float(weight, i) / scale) + (float)zero, top);
    }
    return scale;
}

void refit_clipped_groups(const qc_tensor *weight, const qc_loaded_layer *layer) {
    const qc_stored_layer *info = &layer->info;
    const qc_tensor *scales = qc_loaded_tensor(layer, "scales");
    const int32_t *zeros = qc_loaded_tensor(layer, "zeros")->data;
    uint8_t *codes = qc_loaded_tensor(layer, "q")->data;
    float least_normal = ldexpf(1, min_exponent(scales->dtype));
    int top = (1 << info->bits) - 1;
#pragma omp parallel for if (qc_tensor_count(weight) >= PARALLEL_ELEMENTS)
    for (int64_t n = 0; n < info->out_features; n++) {
        for (int64_t j = 0; j < scales->shape[0]; j++) {
            int64_t at = j * info->out_features + n;
            int64_t first = n * info->in_features + j * info->group_size;
            int64_t count = min_i64(info->group_size, info->in_features - j * info->group_size);
            float scale = tensor_float(scales, at);
            if (scale >= least_normal && has_both_signs(weight, first, count)) {
                continue;
            }
            weight_group values = measure_group(weight, first, count);
            if (is_a_step_off(weight, codes, values, scale, zeros[at])) {
                tensor_set_float(scales, at,
                                 refit_group(weight, codes, values, zeros[at], top, scales->dtype));
            }
        }
    }
}
