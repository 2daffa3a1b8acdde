/* The audit's rule on exponents. Each number that a correct kernel may compute moves with x, with
 * W, with both or with neither, and has to stay within the types that may hold it. */
#include "verify/probes/scaled/range.h"
#include "verify/quantizer_epsilon.h"

enum {
    MAX_QUANTITIES = 32,
    /* A quantizer also holds the reciprocal of its scale, and the range of a block. */
    X_SCALE_EXPONENT_LIMIT = 80
};

typedef enum movement {
    FIXED = 0,
    WITH_X = 1,
    WITH_W = 2,
    WITH_BOTH = WITH_X | WITH_W
} movement;

typedef struct quantity_list {
    struct {
        exponent_range moves; /* that leave it in range */
        movement moves_with;
    } of[MAX_QUANTITIES];
    int count;
} quantity_list;

/* Only f16 has to keep its subnormals. */
static bit_extent extent_of_type(qc_dtype dtype) {
    switch (dtype) {
    case QC_E4M3:
        return (bit_extent){e4m3_to_f32(1), E4M3_LARGEST};
    case QC_E8M0:
        return (bit_extent){ldexp(1, min_exponent(QC_F32)), e8m0_to_f32(E8M0_NAN - 1)};
    case QC_F16:
        return (bit_extent){f16_to_f32(1), largest_float(dtype)};
    default:
        return (bit_extent){ldexp(1, min_exponent(dtype)), largest_float(dtype)};
    }
}

static bit_extent times(bit_extent a, bit_extent b) {
    return (bit_extent){a.finest * b.finest, a.greatest * b.greatest};
}

static bit_extent extent_of(magnitude_range range) {
    return (bit_extent){range.finest, range.greatest};
}

static bit_extent magnitudes_of(magnitude_range range) {
    return (bit_extent){range.least, range.greatest};
}

static bit_extent output_extent(const probe_operands *o) {
    return both(extent_of_type(o->model.dtype), extent_of_type(o->model.accumulate));
}

bit_extent operand_extent(const probe_operands *o) {
    return both(output_extent(o), extent_of_type(o->facts.third_dtype));
}

float least_pin(const probe_operands *o) {
    bool shows_epsilon = o->model.accumulate == QC_F32 && o->facts.x.scheme.scale_dtype == QC_F32;
    return shows_epsilon && !probe_tests_range(o->probe) ? LEAST_EXACT_MAXIMUM : 1;
}

/* By default a weight stays normal in x's type. A format that keeps its scales in f16 has
 * subnormal ones, and so have its weights. */
static double least_weight(const probe_operands *o) {
    bool has_f16_scales = o->layer->layout.fields[o->traits.block_scale].dtype == QC_F16;
    return o->facts.has_scale_range || has_f16_scales ? 0 : ldexp(1, min_exponent(o->model.dtype));
}

static bit_extent declared_scales(const probe_operands *o) {
    if (!o->facts.has_scale_range) {
        return (bit_extent){0, INFINITY};
    }
    exponent_range range = o->facts.scale_range;
    return (bit_extent){ldexp(1, range.low), nextafter(ldexp(1, range.high + 1), 0)};
}

/* The least powers of two are subnormal in f32, so only a kernel that names them gets them. */
static bit_extent scale_extent_of(const probe_operands *o) {
    bit_extent held = operand_extent(o);
    const layout_field *field = &o->layer->layout.fields[ROLE_SCALE];
    if (field->kind != FIELD_POWER_OF_TWO) {
        return held;
    }
    if (o->facts.has_scale_range && held.finest == extent_of_type(QC_F32).finest) {
        held.finest = 0;
    }
    /* The last byte is NaN in most readers. */
    return both(held,
                (bit_extent){ldexp(1, field->addend), ldexp(1, field->addend + E8M0_NAN - 1)});
}

static void require(quantity_list *list, bit_extent seen, bit_extent allowed, movement moves_with) {
    if (!(seen.greatest > 0) || isinf(seen.finest)) {
        return;
    }
    double down = fmax(ceil(log2(allowed.finest / seen.finest)), -2 * FARTHEST_MOVE);
    double up = floor(log2(allowed.greatest / seen.greatest));
    /* A logarithm just below a whole number may round up to it. */
    up = fmin(fmax(up, -2 * FARTHEST_MOVE), 2 * FARTHEST_MOVE);
    up -= ldexp(seen.greatest, (int)up) > allowed.greatest;
    assert(list->count < MAX_QUANTITIES);
    list->of[list->count].moves = (exponent_range){(int)down, (int)up};
    list->of[list->count++].moves_with = moves_with;
}

/* A value with more bits than a type holds needs no finer bit than the last that the type keeps. */
static bit_extent extent_once_rounded(const probe_operands *o, magnitude_range range) {
    if (isinf(range.least)) {
        return extent_of(range);
    }
    double last_kept = ldexp(1, ilogbf(range.least) + 1 - operand_digits(o));
    return (bit_extent){fmax(range.finest, last_kept), range.greatest};
}

static magnitude_range range_of_plane(const probe_operands *o, plane_role role) {
    return range_of(o->layer->values[role], plane_length(&o->layer->layout, role));
}

static void require_stored_scales(const probe_operands *o, quantity_list *list) {
    const weight_traits *traits = &o->traits;
    const plane_role roles[] = {ROLE_SCALE, ROLE_SUPER_SCALE, traits->outer_min};
    for (size_t i = 0; i < sizeof roles / sizeof *roles; i++) {
        const layout_field *field = &o->layer->layout.fields[roles[i]];
        if (field->kind == FIELD_CONSTANT || field->kind == FIELD_INTEGER) {
            continue;
        }
        magnitude_range values = range_of_plane(o, roles[i]);
        bool moves = roles[i] == traits->outer_scale || roles[i] == traits->outer_min;
        movement moves_with = moves ? WITH_W : FIXED;
        require(list, extent_once_rounded(o, values), scale_extent_of(o), moves_with);
        if (field->kind == FIELD_FLOAT) {
            require(list, extent_of(values), extent_of_type(field->dtype), moves_with);
        }
        /* Kernels fold a power of two into a tensor's scale too, which so has the same limits. */
        if (roles[i] == traits->block_scale || roles[i] == traits->outer_scale) {
            require(list, magnitudes_of(values), declared_scales(o), moves_with);
        }
    }
}

static bit_extent merged_x_scales(const probe_operands *o, magnitude_range block_scales) {
    float tensor_scale = o->coded.tensor_scale;
    return times(extent_of(block_scales), (bit_extent){lowest_bit(tensor_scale), tensor_scale});
}

static void require_x_scales(const probe_operands *o, const case_survey *s, quantity_list *list) {
    const activation_scheme *scheme = &o->facts.x.scheme;
    bit_extent merged = merged_x_scales(o, s->x_scales);
    bit_extent stored = extent_of_type(scheme->scale_dtype);
    if (o->facts.x_form == X_QUANTIZED_INSIDE) {
        double limit = ldexp(1, X_SCALE_EXPONENT_LIMIT);
        require(list, merged, (bit_extent){1 / limit, limit}, WITH_X);
    }
    if (x_is_pinned(&o->facts)) {
        double least = (double)s->x_scales.least * o->coded.tensor_scale * scheme->divisor;
        /* A pin that is no code may round up. */
        require(list, (bit_extent){s->x.finest, 2 * (double)s->x.greatest}, output_extent(o),
                WITH_X);
        require(list, (bit_extent){least, merged.greatest}, (bit_extent){least_pin(o), INFINITY},
                WITH_X);
        if (scheme->scale_dtype == QC_E4M3) {
            stored.finest = ldexp(1, E4M3_MIN_EXPONENT); /* some quantizers stop there */
        }
    }
    require(list, extent_of(s->x_scales), stored, scheme->has_tensor_scale ? FIXED : WITH_X);
    require(list, merged, output_extent(o), WITH_X);
    if (scheme->has_tensor_scale) {
        require(list, extent_of(range_of(&o->coded.tensor_scale, 1)), output_extent(o), WITH_X);
    }
    require(list, times(merged, extent_once_rounded(o, s->scales)), output_extent(o), WITH_BOTH);
    require(list, extent_of(s->x_block_sums), extent_of_type(QC_F16), WITH_X);
}

/* What multiplies x before W's outermost scale is applied. */
static bit_extent unscaled_weights(const probe_operands *o, const case_survey *s) {
    bit_extent levels = extent_once_rounded(o, s->levels);
    if (o->traits.outer_scale == ROLE_SCALE) {
        return levels;
    }
    magnitude_range inner = range_of_plane(o, ROLE_SCALE);
    return times(levels, (bit_extent){fminf(inner.finest, 1), fmaxf(inner.greatest, 1)});
}

static void require_sums(const probe_operands *o, const case_survey *s, quantity_list *list) {
    bit_extent weights = extent_once_rounded(o, s->weights);
    bit_extent in_f32 = extent_of_type(QC_F32);
    double live_total = fmin(s->live_row_total, (double)s->term_count * s->live_x.greatest);
    bit_extent live = {s->live_x.finest, live_total};
    bit_extent sums = times(live, weights);
    sums.greatest = fmin(sums.greatest, s->terms * s->greatest_unit) + s->bias.greatest;
    require(list, sums, output_extent(o), WITH_BOTH);
    bit_extent unscaled = unscaled_weights(o, s);
    require(list, times(live, unscaled), extent_of_type(o->model.accumulate), WITH_X);

    double carried = scaled_carried_constant(o);
    bit_extent parts = {weights.finest, s->greatest_part + carried * s->scales.greatest};
    double count = (double)s->term_count;
    if (o->traits.has_offsets || s->has_x_zeros) {
        /* A zero point of x is at most 255 of its scale, and meets every weight. */
        double total = s->has_x_zeros ? (double)o->k * UINT8_MAX * s->row_total : s->row_total;
        bit_extent all = {s->x.finest, total};
        require(list, times(all, parts), in_f32, WITH_BOTH);
        require(list, times(all, (bit_extent){1, unscaled.greatest * (1 + carried)}), in_f32,
                WITH_X);
        count = s->has_x_zeros ? (double)o->k * UINT8_MAX : (double)s->part_count;
    }
    if (x_is_quantized(&o->facts)) {
        bit_extent codes = {s->x_levels.finest, count * s->x_levels.greatest};
        require(list, times(codes, parts), in_f32, WITH_W);
    }
}

static quantity_list list_quantities(const probe_operands *o, const case_survey *s) {
    quantity_list list = {0};
    bit_extent weights = extent_once_rounded(o, s->weights);
    weights.greatest = s->greatest_part;
    require(&list, extent_of(s->x), output_extent(o), WITH_X);
    require(&list, (bit_extent){s->x.finest, s->row_total}, extent_of_type(QC_F32), WITH_X);
    require(&list, weights, operand_extent(o), WITH_W);
    require(&list, magnitudes_of(s->weights), (bit_extent){least_weight(o), INFINITY}, WITH_W);
    require(&list, extent_once_rounded(o, s->scales), scale_extent_of(o), WITH_W);
    if (o->bias) {
        bit_extent held = both(output_extent(o), extent_of_type(o->model.bias_dtype));
        require(&list, extent_of(s->bias), held, WITH_BOTH);
    }
    require_stored_scales(o, &list);
    if (x_is_quantized(&o->facts)) {
        require_x_scales(o, s, &list);
    }
    require_sums(o, s, &list);
    return list;
}

static bool keeps_to_spread(const probe_operands *o) {
    const layout_field *field = &o->layer->layout.fields[o->traits.block_scale];
    const float *scales = o->layer->values[o->traits.block_scale];
    /* Where groups run across rows of W, the plane does not show the rows, so it counts as one. */
    int64_t length = o->row_groups ? field->columns : field->rows;
    for (int64_t i = 0; o->facts.scale_spread && i < field->rows * field->columns; i += length) {
        magnitude_range row = range_of(scales + i, length);
        if (row.greatest > 0 && ilogbf(row.greatest) - ilogbf(row.least) > o->facts.scale_spread) {
            return false;
        }
    }
    return true;
}

static exponent_range moves_allowed(const quantity_list *list, movement moves_with) {
    exponent_range moves = {-2 * FARTHEST_MOVE, 2 * FARTHEST_MOVE};
    for (int i = 0; i < list->count; i++) {
        if (list->of[i].moves_with == moves_with) {
            moves.low = (int)max_i64(moves.low, list->of[i].moves.low);
            moves.high = min_int(moves.high, list->of[i].moves.high);
        }
    }
    return moves;
}

/* The moves of one operand for which the other has one that gives their sum an allowed value. */
static exponent_range moves_beside(exponent_range own, exponent_range other, exponent_range sum) {
    return (exponent_range){(int)max_i64(own.low, sum.low - other.high),
                            min_int(own.high, sum.high - other.low)};
}

static int nearest_in(exponent_range range, int wanted) {
    return min_int((int)max_i64(wanted, range.low), range.high);
}

bool find_move_into_range(const probe_operands *o, const case_survey *s,
                          const audit_request *request, operand_move *move) {
    quantity_list list = list_quantities(o, s);
    exponent_range fixed = moves_allowed(&list, FIXED);
    exponent_range x = moves_allowed(&list, WITH_X);
    exponent_range w = moves_allowed(&list, WITH_W);
    exponent_range sum = moves_allowed(&list, WITH_BOTH);
    exponent_range possible = moves_beside(x, w, sum);
    if (fixed.low > 0 || fixed.high < 0 || w.low > w.high || sum.low > sum.high ||
        possible.low > possible.high || !keeps_to_spread(o)) {
        return false;
    }
    operand_move wanted = request->wanted;
    if (wanted.w != 0 && wanted.x == 0) {
        move->w = nearest_in(moves_beside(w, x, sum), wanted.w);
        w = (exponent_range){move->w, move->w};
    }
    move->x = nearest_in(moves_beside(x, w, sum), wanted.x);
    move->w = nearest_in(moves_beside(w, (exponent_range){move->x, move->x}, sum), wanted.w);
    return true;
}

/* What is left of `held` for a factor of each of `others`, and for that factor alone. */
static bit_extent beside(bit_extent held, bit_extent others) {
    if (!(others.greatest > 0)) {
        return held;
    }
    return both(held, (bit_extent){held.finest / others.finest, held.greatest / others.greatest});
}

weight_room room_for_weights(const probe_operands *o) {
    bit_extent x = extent_of(range_of(o->x, o->m * o->k));
    weight_room room = {.weights = both(operand_extent(o), beside(output_extent(o), x)),
                        .scales = scale_extent_of(o),
                        .block_scales = declared_scales(o),
                        .least_weight = least_weight(o)};
    if (x_is_quantized(&o->facts)) {
        bit_extent levels = extent_of(range_of(o->coded.levels, o->m * o->k));
        bit_extent scales = merged_x_scales(o, range_of(o->coded.scales, o->coded.scale_count));
        room.weights = both(room.weights, beside(extent_of_type(QC_F32), levels));
        room.scales = both(room.scales, beside(output_extent(o), scales));
    }
    return room;
}
