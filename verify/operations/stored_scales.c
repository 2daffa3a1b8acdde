#include "verify/operations/stored_scales.h"

#include "base/sizes.h"
#include "base/tensor.h"
#include "formats/packing.h"
#include "verify/operations/values.h"

enum {
    BYTE_VALUES = 1 << BYTE_BITS,
    /* Times any level, a scale in this range is finite and normal even in f16. */
    LEAST_ORDINARY_EXPONENT = -4,
    GREATEST_ORDINARY_EXPONENT = 4
};

static float value_of_byte(const layout_field *field, int byte) {
    if (field->dtype == QC_E4M3) {
        return e4m3_to_f32((uint8_t)byte);
    }
    return field->dtype == QC_E8M0 ? e8m0_to_f32((uint8_t)byte) : ldexpf(1, byte + field->addend);
}

static bool has_scale_range(const qc_contract *contract) {
    return !contract->complete && (contract->scale_range[0] || contract->scale_range[1]);
}

static bool exponent_is_within(float scale, int least, int greatest) {
    return scale > 0 && ilogbf(scale) >= least && ilogbf(scale) <= greatest;
}

/* Hardware takes an E4M3 scale as unsigned, so only a complete kernel gets negative ones. */
static bool is_allowed(const qc_contract *contract, float scale) {
    if (contract->complete) {
        return true;
    }
    if (has_scale_range(contract)) {
        return exponent_is_within(scale, contract->scale_range[0], contract->scale_range[1]);
    }
    return !isnan(scale) && !signbit(scale);
}

static int list_byte_scales(const qc_contract *contract, const layout_field *field,
                            bool only_ordinary, float *scales) {
    int count = 0;
    for (int byte = 0; byte < BYTE_VALUES; byte++) {
        float scale = value_of_byte(field, byte);
        if (is_allowed(contract, scale) &&
            (!only_ordinary ||
             exponent_is_within(scale, LEAST_ORDINARY_EXPONENT, GREATEST_ORDINARY_EXPONENT))) {
            scales[count++] = scale;
        }
    }
    return count;
}

static void fill_byte_scales(rng *r, data_kind kind, const qc_contract *contract,
                             const packed_layer *layer, plane_role role) {
    const layout_field *field = &layer->layout.fields[role];
    float scales[BYTE_VALUES];
    int count = list_byte_scales(contract, field, kind != DATA_EDGES, scales);
    if (count == 0) {
        count = list_byte_scales(contract, field, false, scales);
    }
    /* Each round of `count` values is a shuffle of them all. */
    for (int64_t i = 0; count > 0 && i < field->rows * field->columns; i++) {
        int next = (int)(i % count);
        int drawn = (int)rng_between(r, next, count - 1);
        float scale = scales[drawn];
        scales[drawn] = scales[next];
        scales[next] = scale;
        write_plane_value(layer, role, i / field->columns, i % field->columns, scale);
    }
}

/* Moves a float scale to the nearest binade that the kernel takes. */
static float move_into_range(const qc_contract *contract, float scale) {
    int exponent = scale == 0 ? 0 : ilogbf(scale);
    int64_t wanted = min_i64(max_i64(exponent, contract->scale_range[0]), contract->scale_range[1]);
    return scale == 0 ? ldexpf(1, (int)wanted) : ldexpf(scale, (int)wanted - exponent);
}

static void fill_role(rng *r, data_kind kind, const qc_contract *contract,
                      const packed_layer *layer, plane_role role) {
    const layout_field *field = &layer->layout.fields[role];
    const qc_tensor *tensor = &layer->tensors[packed_layer_tensor_of(layer, role)];
    if (!tensor->data) {
        return;
    }
    if (field->bits == BYTE_BITS) {
        fill_byte_scales(r, kind, contract, layer, role);
    } else if (is_float_dtype(tensor->dtype) && !has_scale_range(contract)) {
        fill_scales(r, kind, true, tensor);
    } else {
        for (int64_t i = 0; i < field->rows * field->columns; i++) {
            float scale = draw_scale(r, kind, true, field->dtype);
            write_plane_value(layer, role, i / field->columns, i % field->columns,
                              has_scale_range(contract) ? move_into_range(contract, scale) : scale);
        }
    }
}

void fill_stored_scales(rng *r, data_kind kind, const qc_contract *contract,
                        const packed_layer *layer) {
    for (plane_role role = ROLE_SCALE; role < ROLE_COUNT; role++) {
        field_kind stored_as = layer->layout.fields[role].kind;
        if (stored_as == FIELD_FLOAT || stored_as == FIELD_POWER_OF_TWO) {
            fill_role(r, kind, contract, layer, role);
        }
    }
}

void replace_nan_codes(const packed_layer *layer) {
    const qc_tensor *tensor = &layer->tensors[packed_layer_tensor_of(layer, ROLE_CODE)];
    uint8_t *codes = tensor->dtype == QC_E4M3 ? tensor->data : NULL;
    for (int64_t i = 0, count = codes ? qc_tensor_count(tensor) : 0; i < count; i++) {
        if ((codes[i] & E4M3_NAN) == E4M3_NAN) {
            codes[i]--;
        }
    }
}
