/* Mistakes with zero points, scales, groups, the bias and W4A4's factors. */
#include "base/sizes.h"
#include "base/tensor.h"
#include "verify/diagnosis/product.h"

static void move_zero(const call_model *s, const candidate *tried, term *t) {
    (void)s;
    t->zero += step_in(tried->first);
}

static void move_zero_and_wrap(const call_model *s, const candidate *tried, term *t) {
    t->zero = ((int32_t)t->zero + step_in(tried->first)) & s->top;
}

typedef enum zero_wrap {
    LEAST_TO_PAST_TOP,
    LEAST_TO_TOP,
    LEAST_TO_ONE,
    LEAST_TO_MINUS_ONE,
    PAST_TOP_TO_LEAST,
    PAST_TOP_TO_TOP
} zero_wrap;

static const char *const wraps[] = {
    [LEAST_TO_PAST_TOP] = "0 becomes 2^bits", [LEAST_TO_TOP] = "0 becomes the top code",
    [LEAST_TO_ONE] = "0 becomes 1",           [LEAST_TO_MINUS_ONE] = "0 becomes -1",
    [PAST_TOP_TO_LEAST] = "2^bits becomes 0", [PAST_TOP_TO_TOP] = "2^bits becomes the top code"};

static void wrap_zero(const call_model *s, const candidate *tried, term *t) {
    zero_wrap wrap = tried->first;
    const struct {
        int32_t from, to;
    } changes[] = {[LEAST_TO_PAST_TOP] = {0, s->top + 1},
                   [LEAST_TO_TOP] = {0, s->top},
                   [LEAST_TO_ONE] = {0, 1},
                   [LEAST_TO_MINUS_ONE] = {0, -1},
                   [PAST_TOP_TO_LEAST] = {s->top + 1, 0},
                   [PAST_TOP_TO_TOP] = {s->top + 1, s->top}};
    t->zero = t->zero == changes[wrap].from ? changes[wrap].to : t->zero;
}

/* A packer that ORs in z - 1 without a mask. */
static void spill_zero(const call_model *s, const candidate *tried, term *t) {
    (void)tried;
    for (int64_t n = t->n - t->n % (WORD_BITS / s->bits); n < t->n; n++) {
        t->zero = model_given_zero(s, n, t->group) == 0 ? s->top : t->zero;
    }
}

static void clamp_stored_zero(const call_model *s, const candidate *tried, term *t) {
    (void)tried;
    t->zero = model_given_zero(s, t->n, t->group) == 0 ? 0 : t->zero;
}

static void use_other_variant(const call_model *s, const candidate *tried, term *t) {
    t->zero = model_zero_in_variant(s, tried->first, t->n, t->group);
}

typedef enum assumed_zero {
    ASSUMES_0,
    ASSUMES_MIDDLE,
    ASSUMES_BELOW_MIDDLE,
    ASSUMES_HALF_TOP
} assumed_zero;

static const char *const constants[] = {[ASSUMES_0] = "0",
                                        [ASSUMES_MIDDLE] = "2^(bits-1)",
                                        [ASSUMES_BELOW_MIDDLE] = "2^(bits-1) - 1",
                                        [ASSUMES_HALF_TOP] = "half the top code"};

static void ignore_zero(const call_model *s, const candidate *tried, term *t) {
    assumed_zero assumed = tried->first;
    const double values[] = {[ASSUMES_0] = 0,
                             [ASSUMES_MIDDLE] = model_middle(s),
                             [ASSUMES_BELOW_MIDDLE] = model_middle(s) - 1,
                             [ASSUMES_HALF_TOP] = s->top / 2.0};
    t->zero = values[assumed];
}

static void explain_offset(const call_model *s, const candidate *tried, message *text) {
    (void)tried;
    if (model_has(s, HAS_OFFSET_CODES)) {
        append_message(text, " That is its stored field, which is the signed value plus %d.",
                       s->plain_offset);
    }
}

typedef enum zero_rounding {
    ZERO_TIES_TO_EVEN,
    ZERO_TIES_AWAY,
    ZERO_TRUNCATED,
    ZERO_ROUNDED_UP
} zero_rounding;

static const char *const roundings[] = {[ZERO_TIES_TO_EVEN] = "rounded",
                                        [ZERO_TIES_AWAY] = "rounded",
                                        [ZERO_TRUNCATED] = "truncated",
                                        [ZERO_ROUNDED_UP] = "rounded up"};

static void round_zero(const call_model *s, const candidate *tried, term *t) {
    (void)s;
    zero_rounding rounding = tried->first;
    const double values[] = {[ZERO_TIES_TO_EVEN] = rint(t->zero),
                             [ZERO_TIES_AWAY] = round(t->zero),
                             [ZERO_TRUNCATED] = trunc(t->zero),
                             [ZERO_ROUNDED_UP] = ceil(t->zero)};
    t->zero = values[rounding];
}

static void mask_zero(const call_model *s, const candidate *tried, term *t) {
    (void)s;
    int32_t kept_bits = tried->first;
    t->zero = (int32_t)t->zero & ((1 << kept_bits) - 1);
}

typedef enum zero_use {
    ZERO_ADDED,
    ZERO_SUBTRACTED_LATE,
    ZERO_ADDED_LATE
} zero_use;

static const char *const zero_uses[] = {[ZERO_ADDED] = "added, not subtracted",
                                        [ZERO_SUBTRACTED_LATE] = "subtracted after scaling",
                                        [ZERO_ADDED_LATE] = "added after scaling"};

/* A kernel takes any offset off its codes and zero points before it uses them. */
static void misapply_zero(const call_model *s, const candidate *tried, term *t) {
    zero_use use = tried->first;
    double zero = t->zero - s->plain_offset;
    double scaled = (term_level(s, t) - s->plain_offset) * t->scale;
    t->weight = scaled + (use == ZERO_SUBTRACTED_LATE ? -zero : zero);
    t->has_weight = use != ZERO_ADDED;
    t->zero = s->plain_offset - zero;
}

typedef enum group_part {
    PART_SCALE,
    PART_ZERO,
    PART_BOTH
} group_part;

static const char *const parts[] = {
    [PART_SCALE] = "scale", [PART_ZERO] = "$O", [PART_BOTH] = "scale and $O"};

static void take_parameters(const call_model *s, group_part part, int64_t n, int64_t group,
                            term *t) {
    group = max_i64(0, min_i64(group, s->groups - 1));
    t->scale = part == PART_ZERO ? t->scale : model_scale(s, n, group);
    t->zero = part == PART_SCALE ? t->zero : model_zero(s, n, group);
    if (part != PART_SCALE && model_stores(s, ROLE_MIN)) {
        t->min = model_values(s, n, group)[ROLE_MIN];
    }
}

/* With flat groups, the index of the row's first. */
static int64_t first_group(const call_model *s, int64_t n) {
    return model_has(s, HAS_FLAT_GROUPS) ? n * s->k / s->group_size : 0;
}

static void slip_group(const call_model *s, const candidate *tried, term *t) {
    group_part part = tried->first;
    int32_t slip = tried->second;
    int64_t first = first_group(s, t->n);
    int64_t count = model_has(s, HAS_FLAT_GROUPS) ? ceil_div(s->k, s->group_size) : s->groups;
    take_parameters(s, part, t->n, first + slipped(slip, t->group - first, count), t);
}

static void slip_layer_group(const call_model *s, const candidate *tried, term *t) {
    group_part part = tried->first;
    int32_t slip = tried->second;
    take_parameters(s, part, t->n, slipped(slip, t->group, s->groups), t);
}

static void move_group_edge(const call_model *s, const candidate *tried, term *t) {
    group_part part = tried->first;
    bool is_late = tried->second;
    int64_t k = max_i64(0, min_i64(t->k + (is_late ? -1 : 1), s->k - 1));
    take_parameters(s, part, t->n, model_group(s, t->n, k), t);
}

static const char *const edges[] = {[false] = "early", [true] = "late"};

static void group_by_tile(const call_model *s, const candidate *tried, term *t) {
    group_part part = tried->first;
    int64_t tile = tried->second;
    take_parameters(s, part, t->n, model_group(s, t->n, t->k - t->k % tile), t);
}

static void restart_in_each_slice(const call_model *s, const candidate *tried, term *t) {
    int32_t slices = tried->first;
    bool rounds_up = tried->second;
    int64_t first = first_group(s, t->n);
    int64_t groups = ceil_div(s->k, s->group_size);
    int64_t length = rounds_up ? ceil_div(groups, slices) : max_i64(groups / slices, 1);
    int64_t start = min_i64((t->group - first) / length, slices - 1) * length;
    take_parameters(s, PART_BOTH, t->n, t->group - start, t);
}

static void fix_group_size(const call_model *s, const candidate *tried, term *t) {
    int64_t assumed_size = tried->first;
    int64_t row = model_has(s, HAS_FLAT_GROUPS) ? t->n * s->k : 0;
    take_parameters(s, PART_BOTH, t->n, (row + t->k) / assumed_size, t);
}

static void drop_short_group(const call_model *s, const candidate *tried, term *t) {
    group_part part = tried->first;
    if (!model_has(s, HAS_FLAT_GROUPS)) {
        take_parameters(s, part, t->n, min_i64(t->group, s->k / s->group_size - 1), t);
    }
}

static void even_out_groups(const call_model *s, const candidate *tried, term *t) {
    bool rounds_up = tried->first;
    if (!model_has(s, HAS_FLAT_GROUPS)) {
        int64_t size = rounds_up ? ceil_div(s->k, s->groups) : max_i64(s->k / s->groups, 1);
        take_parameters(s, PART_BOTH, t->n, t->k / size, t);
    }
}

/* How a kernel finds the first group of a row. */
typedef enum row_start {
    GROUPS_PER_ROW_ROUNDED_DOWN,
    GROUPS_PER_ROW_ROUNDED_UP,
    GROUP_OF_FIRST_WEIGHT
} row_start;

static void restart_groups(const call_model *s, const candidate *tried, term *t) {
    row_start start = tried->first;
    const int64_t firsts[] = {[GROUPS_PER_ROW_ROUNDED_DOWN] = t->n * (s->k / s->group_size),
                              [GROUPS_PER_ROW_ROUNDED_UP] = t->n * ceil_div(s->k, s->group_size),
                              [GROUP_OF_FIRST_WEIGHT] = first_group(s, t->n)};
    take_parameters(s, PART_BOTH, t->n, firsts[start] + t->k / s->group_size, t);
}

static void slip_column(const call_model *s, const candidate *tried, term *t) {
    group_part part = tried->first;
    int32_t slip = tried->second;
    int64_t n = slipped(slip, t->n, s->n);
    take_parameters(s, part, n, t->group - first_group(s, t->n) + first_group(s, n), t);
}

static void transpose_scales(const call_model *s, const candidate *tried, term *t) {
    group_part part = tried->first;
    bool by_group = s->scales_by_group;
    int64_t groups = model_has(s, HAS_FLAT_GROUPS) ? s->groups / s->n : s->groups;
    int64_t group = t->group - first_group(s, t->n);
    int64_t index = by_group ? t->n * groups + group : group * s->n + t->n;
    if (by_group) {
        take_parameters(s, part, index % s->n, index / s->n, t);
    } else if (model_has(s, HAS_FLAT_GROUPS)) {
        take_parameters(s, part, 0, index, t);
    } else {
        take_parameters(s, part, index / groups, index % groups, t);
    }
}

static void ignore_g_idx(const call_model *s, const candidate *tried, term *t) {
    group_part part = tried->first;
    take_parameters(s, part, t->n, t->k / s->group_size, t);
}

static void assume_even_groups(const call_model *s, const candidate *tried, term *t) {
    bool divides_k_by_groups = tried->first;
    int64_t size = divides_k_by_groups ? max_i64(s->k / s->groups, 1) : s->group_size;
    take_parameters(s, PART_BOTH, t->n, s->rank[t->k] / size, t);
}

typedef enum wrong_gather {
    X_NOT_GATHERED,
    X_GATHERED_BY_INVERSE,
    CODES_NOT_SORTED
} wrong_gather;

static const char *const gathers[] = {
    [X_NOT_GATHERED] = "The weights are sorted by group, but x is not gathered to match",
    [X_GATHERED_BY_INVERSE] = "x is gathered through the inverse of x_map",
    [CODES_NOT_SORTED] = "x is gathered by group, but the codes are not sorted to match"};

static void gather_wrongly(const call_model *s, const candidate *tried, term *t) {
    wrong_gather how = tried->first;
    const int64_t places[] = {[X_NOT_GATHERED] = s->rank[t->k],
                              [X_GATHERED_BY_INVERSE] = s->rank[s->rank[t->k]],
                              [CODES_NOT_SORTED] = s->order[t->k]};
    t->x = term_at(s, t->m, t->n, places[how]).x;
    int64_t group = how == CODES_NOT_SORTED ? s->g_idx[s->order[t->k]] : t->group;
    take_parameters(s, PART_BOTH, t->n, group, t);
}

const char *const scale_uses[SCALE_USE_COUNT] = {[SCALE_LEFT_OUT] = "is not applied",
                                                 [SCALE_SQUARED] = "is applied twice",
                                                 [SCALE_INVERTED] = "is divided by",
                                                 [SCALE_UNSIGNED] = "loses its sign"};

double misused(scale_use use, double scale) {
    const double values[] = {[SCALE_LEFT_OUT] = 1,
                             [SCALE_SQUARED] = scale * scale,
                             [SCALE_INVERTED] = 1 / scale,
                             [SCALE_UNSIGNED] = fabs(scale)};
    return values[use];
}

static void misuse_scale(const call_model *s, const candidate *tried, term *t) {
    (void)s;
    t->scale = misused(tried->first, t->scale);
}

static void misread_scale(const call_model *s, const candidate *tried, term *t) {
    (void)tried;
    t->scale = misread_as_other_type(s->scales.tensor.dtype, t->scale);
}

static void leave_scale_undecoded(const call_model *s, const candidate *tried, term *t) {
    bool is_signed = tried->first;
    bool has_type_of_x = tried->second;
    qc_dtype dtype = has_type_of_x ? s->call->dtype : s->scales.tensor.dtype;
    if (dtype == QC_F16 || dtype == QC_BF16) {
        uint16_t bits = (dtype == QC_F16 ? f32_to_f16 : f32_to_bf16)((float)t->scale);
        t->scale = is_signed ? (int16_t)bits : bits;
    }
}

typedef enum epilogue_factor {
    FACTOR_NORM,
    FACTOR_ROW_SCALE,
    FACTOR_BOTH_TABLES,
    FACTOR_A_SCALE,
    FACTOR_W_SCALE
} epilogue_factor;

static const char *const factors[] = {[FACTOR_NORM] = "The token's norm",
                                      [FACTOR_ROW_SCALE] = "row_scale",
                                      [FACTOR_BOTH_TABLES] = "The product of a_scale and w_scale",
                                      [FACTOR_A_SCALE] = "a_scale",
                                      [FACTOR_W_SCALE] = "w_scale"};

static void misuse_factor(const call_model *s, const candidate *tried, epilogue *e) {
    epilogue_factor factor = tried->first;
    scale_use use = tried->second;
    switch (factor) {
    case FACTOR_NORM:
        e->token_norm = misused(use, e->token_norm);
        break;
    case FACTOR_ROW_SCALE:
        e->row_scale = misused(use, e->row_scale);
        break;
    case FACTOR_BOTH_TABLES:
        e->table_scale = misused(use, e->table_scale);
        break;
    case FACTOR_A_SCALE:
        e->table_scale = misused(use, s->a_scale) * s->w_scale;
        break;
    case FACTOR_W_SCALE:
        e->table_scale = s->a_scale * misused(use, s->w_scale);
    }
}

static void slip_token_norm(const call_model *s, const candidate *tried, epilogue *e) {
    if (tensor_present(&s->token_norms.tensor)) {
        e->token_norm = tensor_float(&s->token_norms.tensor, slipped(tried->first, e->m, s->m));
    }
}

static void slip_row_scale(const call_model *s, const candidate *tried, epilogue *e) {
    e->row_scale = tensor_float(&s->row_scale.tensor, slipped(tried->first, e->n, s->n));
}

static void drop_bias(const call_model *s, const candidate *tried, epilogue *e) {
    bool subtracts = tried->first;
    (void)s;
    e->bias = subtracts ? -e->bias : 0;
}

static void repeat_bias(const call_model *s, const candidate *tried, epilogue *e) {
    int32_t times = tried->first;
    bool after_rounding = tried->second;
    (void)s;
    e->late = after_rounding ? e->bias * (times - 1) : 0;
    e->bias *= after_rounding ? 1 : times;
}

static void add_bias_by_tile(const call_model *s, const candidate *tried, epilogue *e) {
    e->bias *= (double)ceil_div(s->k, tile_or_group(s, tried->first));
}

static void slip_bias(const call_model *s, const candidate *tried, epilogue *e) {
    e->bias = tensor_float(&s->bias.tensor, slipped(tried->first, e->n, s->n));
}

static void index_bias_by_row(const call_model *s, const candidate *tried, epilogue *e) {
    bool wraps_round = tried->first;
    e->bias = tensor_float(&s->bias.tensor, wraps_round ? e->m % s->n : min_i64(e->m, s->n - 1));
}

/* The parameter picks any of the factors that a kernel may apply after it adds the bias. */
static void scale_bias(const call_model *s, const candidate *tried, epilogue *e) {
    const double by[] = {e->token_norm * e->row_scale * e->table_scale,
                         e->table_scale,
                         e->row_scale * e->table_scale,
                         e->row_scale,
                         e->token_norm,
                         model_scale(s, e->n, 0),
                         term_at(s, e->m, e->n, 0).super_scale};
    e->bias *= by[tried->first];
}

enum {
    SCALED = HAS_GROUPS | DECODES
};

static const hypothesis table[] = {
    {"zero-off-by-one", "Every zero point is one $1.", HAS_ZEROS, NAMED(directions),
     .term = move_zero},
    {"zero-off-by-one", "Every zero point is one $1, wrapping round.", HAS_ZERO_FIELDS,
     NAMED(directions), .term = move_zero_and_wrap},
    {"zero-wraps", "A zero point of $1.", HAS_ZERO_FIELDS, NAMED(wraps), .term = wrap_zero},
    {"zero-wraps",
     "A zero point of 0 is stored as an unmasked -1, which overwrites the rest of its word.",
     HAS_ZERO_FIELDS | PACKS, .term = spill_zero},
    {"zero-wraps", "A zero point of 0 is stored as 0, and so reads back as 1.",
     HAS_ZERO_FIELDS | PACKS, .term = clamp_stored_zero},
    {"zero-rule",
     "Zero points follow the rule $1.",
     HAS_ZERO_FIELDS,
     {EACH_VARIANT},
     .general = true,
     .term = use_other_variant},
    {"zero-ignored", "Every zero point is taken to be $1.", HAS_ZEROS, NAMED(constants),
     .general = true, .term = ignore_zero, .explain = explain_offset},
    {"zero-rounded", "Zero points are $1 to integers.", HAS_FLOAT_ZEROS, NAMED(roundings),
     .term = round_zero},
    {"zero-mask",
     "Only the low $1 bits of each zero point are kept.",
     HAS_ZERO_FIELDS,
     {EACH, 1, 7},
     .general = true,
     .term = mask_zero},
    {"zero-misapplied", "The zero point is $1.", HAS_ZEROS | DECODES, NAMED(zero_uses),
     .term = misapply_zero},
    {"g-idx-ignored", "g_idx is ignored: the $1 of input k is that of group k / group_size.",
     HAS_G_IDX | SCALED, NAMED(parts), .term = ignore_g_idx},
    {"groups-assumed-even",
     "The inputs are sorted by g_idx, and then every group is taken to have the same size.",
     HAS_G_IDX | SCALED, EITHER, .term = assume_even_groups},
    {"gather", "$1.", HAS_G_IDX | SUMS, NAMED(gathers), .moves_x = true, .term = gather_wrongly},
    {"group-index",
     "For each group, the $1 is taken from $2.",
     HAS_GROUPS,
     NAMED(parts),
     {EACH_SLIP},
     .general = true,
     .term = slip_group},
    {"group-index",
     "For each group of the layer, the $1 is taken from $2.",
     HAS_FLAT_GROUPS,
     NAMED(parts),
     {EACH_SLIP},
     .general = true,
     .term = slip_layer_group},
    {"group-index", "The $1 changes one input too $2.", HAS_GROUPS, NAMED(parts), NAMED(edges),
     .general = true, .term = move_group_edge},
    {"group-index",
     "The $1 is loaded once for each $2 inputs, though a group ends among them.",
     HAS_GROUPS,
     NAMED(parts),
     {DOUBLING, 2, 512},
     .general = true,
     .term = group_by_tile},
    {"group-index",
     "The group size is taken to be $1.",
     HAS_GROUPS,
     {DOUBLING, 8, 256},
     .general = true,
     .term = fix_group_size},
    {"group-index",
     "K is split $1 ways, and each slice takes the scales of the first.",
     HAS_GROUPS,
     {EACH, 2, 8},
     EITHER,
     .general = true,
     .term = restart_in_each_slice},
    {"group-index", "A short last group gets the $1 of the one before.", HAS_GROUPS, NAMED(parts),
     .general = true, .term = drop_short_group},
    {"group-index", "The group size is taken to be K / G, though the last group is short.",
     HAS_GROUPS, EITHER, .general = true, .term = even_out_groups},
    {"group-index",
     "Each row is taken to start a group, where groups run on across rows.",
     HAS_FLAT_GROUPS,
     {EACH, GROUPS_PER_ROW_ROUNDED_DOWN, GROUP_OF_FIRST_WEIGHT},
     .general = true,
     .term = restart_groups},
    {"column-index",
     "For each output, the $1 is taken from $2.",
     MOVES_CODES,
     NAMED(parts),
     {EACH_SLIP},
     .general = true,
     .term = slip_column},
    {"column-index",
     "For each output, row_scale is taken from $1.",
     HAS_TWO_TABLES,
     {EACH_SLIP},
     .epilogue = slip_row_scale},
    {"scales-transposed", "The $1 is indexed with outputs and groups changing places.", HAS_GROUPS,
     NAMED(parts), .unless = HAS_PLANES, .general = true, .term = transpose_scales},
    {"scale-misapplied", "The scale $1.", DECODES | MOVES_CODES, NAMED(scale_uses),
     .term = misuse_scale},
    {"scale-misapplied", "$1 $2.", HAS_TWO_TABLES, NAMED(factors), NAMED(scale_uses),
     .epilogue = misuse_factor},
    {"scale-type", "The scales' bits are read as the other 16-bit type.", DECODES | MOVES_CODES,
     .term = misread_scale},
    {"scale-type", "A scale's bits are taken for an integer, which is used as its value.",
     DECODES | MOVES_CODES, EITHER, EITHER, .term = leave_scale_undecoded},
    {"norm-index",
     "For each row, the token's norm is taken from $1.",
     HAS_TWO_TABLES,
     {EACH_SLIP},
     .epilogue = slip_token_norm},
    {"bias-missing", "The bias is not added.", HAS_BIAS, .epilogue = drop_bias},
    {"bias-repeated",
     "The bias is added $1 times.",
     HAS_BIAS,
     {EACH, 2, 16},
     EITHER,
     .epilogue = repeat_bias},
    {"bias-repeated", "The bias is added once for each group.", HAS_BIAS | HAS_GROUPS,
     .epilogue = add_bias_by_tile},
    {"bias-repeated",
     "The bias is added once for each $1 inputs.",
     HAS_BIAS,
     {DOUBLING, 8, 4096},
     .epilogue = add_bias_by_tile},
    {"bias-index",
     "For each output, the bias is taken from $1.",
     HAS_BIAS,
     {EACH_SLIP},
     .epilogue = slip_bias},
    {"bias-index", "The bias is indexed by the row, not the column.", HAS_BIAS, EITHER,
     .epilogue = index_bias_by_row},
    {"bias-misapplied",
     "The bias is subtracted.",
     HAS_BIAS,
     {EACH, true, true},
     .epilogue = drop_bias},
    {"bias-misapplied",
     "The bias is added before a scale is applied.",
     HAS_BIAS,
     {EACH, 0, 6},
     .epilogue = scale_bias},
    {0},
};

const hypothesis_table parameter_hypotheses = {MOVES_CODES | SUMS, table, predict_from_codes};
