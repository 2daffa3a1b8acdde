#include "kernels/x86/forms.h"

#include "base/half.h"
#include "formats/packing.h"

enum {
    HALF_BITS = WORD_BITS / 2,
    /* A byte shuffle works within each run of 16 bytes, and so within so many lanes. */
    SHUFFLE_LANES = 4,
    LARGEST_WHOLE_F16 = 2048,
    LEAST_BF16_EXPONENT = -133,
    EVERY_SEGMENT = 62 /* as a segment_shift */
};

static bool has_short_levels(const layer_layout *layout) {
    bool is_short = true;
    for (int code = 0; code < TABLE_LEVELS; code++) {
        is_short = is_short && round_float(QC_BF16, layout->table[code]) == layout->table[code];
    }
    return is_short;
}

static code_form choose_form(const groupwise_kernels *kernels, const layer_layout *layout) {
    if (layout->levels == LEVELS_E4M3) {
        return FORM_E4M3;
    }
    if (layout->levels == LEVELS_TABLE && !kernels->permutes_levels) {
        return has_short_levels(layout) ? FORM_SHUFFLED_SHORT : FORM_SHUFFLED;
    }
    if (layout->dims.bits <= NIBBLE_BITS) {
        return FORM_NIBBLES;
    }
    return layout->dims.bits <= SIX_BITS ? FORM_SIX_BITS : FORM_BYTES;
}

static bool is_within(const layout_field *field, int32_t least, int32_t greatest) {
    return field_least(field) >= least && field_greatest(field) <= greatest;
}

static qc_dtype narrowest_dtype(const layer_layout *layout, const layout_field *field) {
    if (field->kind == FIELD_CONSTANT) {
        return QC_NONE;
    }
    if (field->kind == FIELD_INTEGER && is_within(field, INT8_MIN, INT8_MAX)) {
        return QC_I8;
    }
    if (layout->step_dtype != QC_F32) {
        return layout->step_dtype;
    }
    if (field->kind == FIELD_INTEGER) {
        return is_within(field, -LARGEST_WHOLE_F16, LARGEST_WHOLE_F16) ? QC_F16 : QC_F32;
    }
    if (field->kind == FIELD_POWER_OF_TWO) {
        return field_least(field) >= LEAST_BF16_EXPONENT ? QC_BF16 : QC_F32;
    }
    return field->dtype == QC_E4M3 ? QC_BF16 : field->dtype;
}

/* Only a second level is shared. If groups divide a slice, each of them is one segment. */
static int segment_shift(const layer_layout *layout, plane_role role) {
    const layout_field *field = &layout->fields[role];
    int64_t groups = field->block_columns / layout->dims.group_size;
    if (role != ROLE_SUPER_SCALE && role != ROLE_SUPER_MIN) {
        return 0;
    }
    if (field->columns == 1 && !layout->groups_cross_rows) {
        return EVERY_SEGMENT;
    }
    bool is_even = SLICE % layout->dims.group_size == 0 && (groups & (groups - 1)) == 0;
    return is_even ? __builtin_ctzll((uint64_t)groups) : 0;
}

static void set_levels(const groupwise_kernels *kernels, const layer_layout *layout,
                       repacked_weights *weights) {
    /* Where codes index the levels anyway, a constant zero point costs nothing there. */
    term_plane *zero = &weights->terms[ROLE_ZERO];
    float folded_zero = 0;
    if (kernels->permutes_levels && weights->form == FORM_NIBBLES && zero->dtype == QC_NONE) {
        folded_zero = zero->constant;
        zero->constant = 0;
    }
    for (uint32_t code = 0; code < TABLE_LEVELS; code++) {
        weights->levels[code] = level_of_code(layout, code) - folded_zero;
        for (size_t byte = 0; byte < sizeof(float); byte++) {
            weights->level_bytes[byte][code] =
                (uint8_t)(f32_bits(weights->levels[code]) >> byte * BYTE_BITS);
        }
    }
}

/* As far as the types show, and barring underflow. */
static bool scales_zeros_exactly(const repacked_weights *weights) {
    const term_plane *zero = &weights->terms[ROLE_ZERO];
    const term_plane *scale = &weights->terms[ROLE_SCALE];
    if (weights->has_mins) {
        return false;
    }
    if (zero->dtype == QC_NONE) {
        return fabsf(frexpf(zero->constant, &(int){0})) == 0.5f; /* a power of two */
    }
    return zero->dtype != QC_F32 && scale->dtype != QC_F32 && scale->dtype != QC_NONE &&
           term_is_constant(&weights->terms[ROLE_SUPER_SCALE], 1);
}

repacked_weights choose_storage(const groupwise_kernels *kernels, const layer_layout *layout,
                                int64_t segments) {
    repacked_weights weights = {
        .k = layout->dims.k, .segments = segments, .form = choose_form(kernels, layout)};
    for (int role = ROLE_ZERO; role < ROLE_COUNT; role++) {
        const layout_field *field = &layout->fields[role];
        term_plane *plane = &weights.terms[role];
        *plane = (term_plane){narrowest_dtype(layout, field), field->constant};
        if (plane->dtype != QC_NONE) {
            plane->segment_shift = segment_shift(layout, (plane_role)role);
            plane->count = ((segments - 1) >> plane->segment_shift) + 1;
        }
    }
    set_levels(kernels, layout, &weights);
    weights.has_zeros = !term_is_constant(&weights.terms[ROLE_ZERO], 0);
    weights.has_mins = !term_is_constant(&weights.terms[ROLE_MIN], 0);
    weights.folds_terms = !weights.has_zeros || scales_zeros_exactly(&weights);
    return weights;
}

/* The low nibbles make the first four vectors. Each run of 16 bytes gives each vector four lanes.
 */
static bit_place shuffled_place(int vector, int64_t lane) {
    const int per_nibble = TILE_VECTORS / 2;
    int64_t byte = (lane / SHUFFLE_LANES * per_nibble + vector % per_nibble) * SHUFFLE_LANES +
                   lane % SHUFFLE_LANES;
    return place_of_element(0, 2 * byte + vector / per_nibble, NIBBLE_BITS);
}

static bit_place six_bit_place(int vector, int64_t lane, int64_t lanes) {
    int64_t word = lane * WORD_BITS;
    int64_t half = lanes * WORD_BITS + lane * HALF_BITS;
    if (vector == TILE_VECTORS - 1) {
        return (bit_place){{0, SPLIT_LOW_BITS, word}, {0, SIX_BITS - SPLIT_LOW_BITS, half}};
    }
    return place_at(0, (vector < SIXES_IN_WORD ? word : half) + six_bit_shift(vector), SIX_BITS);
}

bit_place place_in_tile(code_form form, int64_t tile_columns, int64_t column) {
    int64_t lanes = tile_columns / TILE_VECTORS;
    int vector = (int)(column / lanes);
    switch (form) {
    case FORM_NIBBLES:
        return place_of_element(0, column % lanes * TILE_VECTORS + vector, NIBBLE_BITS);
    case FORM_SHUFFLED:
    case FORM_SHUFFLED_SHORT:
        return shuffled_place(vector, column % lanes);
    case FORM_SIX_BITS:
        return six_bit_place(vector, column % lanes, lanes);
    default:
        return place_of_element(0, column, BYTE_BITS);
    }
}
