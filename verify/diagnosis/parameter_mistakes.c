/* Mistakes with zero points, scales, groups, the bias and W4A4's factors. */
#include "base/sizes.h"
#include "base/tensor.h"
#include "verify/diagnosis/product.h"

static const char *const moves[] = {"less", "more", "less, wrapping round", "more, wrapping round"};

static void move_zero(const call_model *s, const candidate *tried, term *t) {
    t->zero += tried->first % 2 ? 1 : -1;
    if (tried->first >= 2 && model_has(s, HAS_ZERO_FIELDS)) {
        t->zero = (int32_t)t->zero & s->top;
    }
}

static const char *const wraps[] = {"0 becomes 2^bits", "0 becomes the top code",
                                    "0 becomes 1",      "0 becomes -1",
                                    "2^bits becomes 0", "2^bits becomes the top code"};

static void wrap_zero(const call_model *s, const candidate *tried, term *t) {
    const int32_t values[] = {s->top + 1, s->top, 1, -1, 0, s->top};
    t->zero = t->zero == (tried->first < 4 ? 0 : s->top + 1) ? values[tried->first] : t->zero;
}

/* A v1 packer that ORs in z - 1 without a mask. */
static void spill_zero(const call_model *s, const candidate *tried, term *t) {
    (void)tried;
    for (int64_t n = t->n - t->n % (32 / s->bits); n < t->n; n++) {
        t->zero = view_value(&s->zeros, t->group, n) == 0 ? s->top : t->zero;
    }
}

static void clamp_stored_zero(const call_model *s, const candidate *tried, term *t) {
    (void)tried;
    t->zero = view_value(&s->zeros, t->group, t->n) == 0 ? 0 : t->zero;
}

static void use_other_rule(const call_model *s, const candidate *tried, term *t) {
    t->zero = model_zero_by_rule(s, tried->first, t->n, t->group);
}

static const char *const constants[] = {"0", "2^(bits-1)", "2^(bits-1) - 1", "half the top code"};

static void ignore_zero(const call_model *s, const candidate *tried, term *t) {
    int32_t half = (s->top + 1) / 2;
    const double values[] = {0, half, half - 1, s->top / 2.0};
    t->zero = values[tried->first];
}

static const char *const roundings[] = {"rounded", "rounded", "truncated", "rounded up"};

static void round_zero(const call_model *s, const candidate *tried, term *t) {
    (void)s;
    const double values[] = {rint(t->zero), round(t->zero), trunc(t->zero), ceil(t->zero)};
    t->zero = values[tried->first];
}

static void mask_zero(const call_model *s, const candidate *tried, term *t) {
    (void)s;
    t->zero = (int32_t)t->zero & ((1 << tried->first) - 1);
}

static const char *const zero_uses[] = {"added, not subtracted", "subtracted after scaling",
                                        "added after scaling"};

static void misapply_zero(const call_model *s, const candidate *tried, term *t) {
    t->weight = term_level(s, t) * t->scale + (tried->first == 1 ? -t->zero : t->zero);
    t->has_weight = tried->first != 0;
    t->zero = -t->zero;
}

static const char *const parts[] = {"scale", "zero point", "scale and zero point"};

static void take_parameters(const call_model *s, int part, int64_t n, int64_t group, term *t) {
    group = max_i64(0, min_i64(group, s->groups - 1));
    t->scale = part == 1 ? t->scale : model_scale(s, n, group);
    t->zero = part == 0 ? t->zero : model_zero(s, n, group);
}

/* With flat groups, the index of the row's first. */
static int64_t first_group(const call_model *s, int64_t n) {
    return model_has(s, HAS_FLAT_GROUPS) ? n * s->k / s->group_size : 0;
}

static void slip_group(const call_model *s, const candidate *tried, term *t) {
    int64_t first = first_group(s, t->n);
    int64_t count = model_has(s, HAS_FLAT_GROUPS) ? ceil_div(s->k, s->group_size) : s->groups;
    take_parameters(s, tried->first, t->n, first + slipped(tried->second, t->group - first, count),
                    t);
}

static void slip_layer_group(const call_model *s, const candidate *tried, term *t) {
    take_parameters(s, tried->first, t->n, slipped(tried->second, t->group, s->groups), t);
}

static void move_group_edge(const call_model *s, const candidate *tried, term *t) {
    int64_t k = max_i64(0, min_i64(t->k + (tried->second ? -1 : 1), s->k - 1));
    take_parameters(s, tried->first, t->n, model_group(s, t->n, k), t);
}

static const char *const edges[] = {"early", "late"};

static void group_by_tile(const call_model *s, const candidate *tried, term *t) {
    take_parameters(s, tried->first, t->n, model_group(s, t->n, t->k - t->k % tried->second), t);
}

static void fix_group_size(const call_model *s, const candidate *tried, term *t) {
    int64_t row = model_has(s, HAS_FLAT_GROUPS) ? t->n * s->k : 0;
    take_parameters(s, 2, t->n, (row + t->k) / tried->first, t);
}

static void drop_short_group(const call_model *s, const candidate *tried, term *t) {
    if (!model_has(s, HAS_FLAT_GROUPS)) {
        take_parameters(s, tried->first, t->n, min_i64(t->group, s->k / s->group_size - 1), t);
    }
}

static void even_out_groups(const call_model *s, const candidate *tried, term *t) {
    if (!model_has(s, HAS_FLAT_GROUPS)) {
        int64_t size = tried->first ? ceil_div(s->k, s->groups) : max_i64(s->k / s->groups, 1);
        take_parameters(s, 2, t->n, t->k / size, t);
    }
}

static void restart_groups(const call_model *s, const candidate *tried, term *t) {
    const int64_t firsts[] = {t->n * (s->k / s->group_size), t->n * ceil_div(s->k, s->group_size),
                              first_group(s, t->n)};
    take_parameters(s, 2, t->n, firsts[tried->first] + t->k / s->group_size, t);
}

static void slip_column(const call_model *s, const candidate *tried, term *t) {
    int64_t n = slipped(tried->second, t->n, s->n);
    take_parameters(s, tried->first, n, t->group - first_group(s, t->n) + first_group(s, n), t);
}

static void transpose_scales(const call_model *s, const candidate *tried, term *t) {
    bool by_group = model_has(s, HAS_ZERO_FIELDS);
    int64_t groups = model_has(s, HAS_FLAT_GROUPS) ? s->groups / s->n : s->groups;
    int64_t group = t->group - first_group(s, t->n);
    int64_t index = by_group ? t->n * groups + group : group * s->n + t->n;
    if (by_group) {
        take_parameters(s, tried->first, index % s->n, index / s->n, t);
    } else if (model_has(s, HAS_FLAT_GROUPS)) {
        take_parameters(s, tried->first, 0, index, t);
    } else {
        take_parameters(s, tried->first, index / groups, index % groups, t);
    }
}

static void ignore_g_idx(const call_model *s, const candidate *tried, term *t) {
    take_parameters(s, tried->first, t->n, t->k / s->group_size, t);
}

static void assume_even_groups(const call_model *s, const candidate *tried, term *t) {
    int64_t size = tried->first ? max_i64(s->k / s->groups, 1) : s->group_size;
    take_parameters(s, 2, t->n, s->rank[t->k] / size, t);
}

static const char *const gathers[] = {
    "The weights are sorted by group, but x is not gathered to match",
    "x is gathered through the inverse of x_map",
    "x is gathered by group, but the codes are not sorted to match"};

static void gather_wrongly(const call_model *s, const candidate *tried, term *t) {
    const int64_t places[] = {s->rank[t->k], s->rank[s->rank[t->k]], s->order[t->k]};
    t->x = term_at(s, t->m, t->n, places[tried->first]).x;
    take_parameters(s, 2, t->n, tried->first == 2 ? s->g_idx[s->order[t->k]] : t->group, t);
}

static const char *const scale_uses[] = {"is not applied", "is applied twice", "is divided by",
                                         "loses its sign"};

static double misused(int use, double scale) {
    const double values[] = {1, scale * scale, 1 / scale, fabs(scale)};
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

/* The parameters say whether the integer is signed, and whether the scale first gets the type of x.
 */
static void leave_scale_undecoded(const call_model *s, const candidate *tried, term *t) {
    qc_dtype dtype = tried->second ? s->call->dtype : s->scales.tensor.dtype;
    if (dtype == QC_F16 || dtype == QC_BF16) {
        uint16_t bits = (dtype == QC_F16 ? f32_to_f16 : f32_to_bf16)((float)t->scale);
        t->scale = tried->first ? (int16_t)bits : bits;
    }
}

static const char *const factors[] = {"The token's norm", "row_scale",
                                      "The product of a_scale and w_scale", "a_scale", "w_scale"};

static void misuse_factor(const call_model *s, const candidate *tried, epilogue *e) {
    double *const targets[] = {&e->token_norm, &e->row_scale, &e->table_scale};
    if (tried->first < 3) {
        *targets[tried->first] = misused(tried->second, *targets[tried->first]);
    } else {
        e->table_scale = tried->first == 3 ? misused(tried->second, s->a_scale) * s->w_scale
                                           : s->a_scale * misused(tried->second, s->w_scale);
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
    (void)s;
    e->bias = tried->first ? -e->bias : 0;
}

static void repeat_bias(const call_model *s, const candidate *tried, epilogue *e) {
    (void)s;
    e->late = tried->second ? e->bias * (tried->first - 1) : 0;
    e->bias *= tried->second ? 1 : tried->first;
}

static void add_bias_by_tile(const call_model *s, const candidate *tried, epilogue *e) {
    e->bias *= (double)ceil_div(s->k, tried->first ? tried->first : s->group_size);
}

static void slip_bias(const call_model *s, const candidate *tried, epilogue *e) {
    e->bias = tensor_float(&s->bias.tensor, slipped(tried->first, e->n, s->n));
}

static void index_bias_by_row(const call_model *s, const candidate *tried, epilogue *e) {
    e->bias = tensor_float(&s->bias.tensor, tried->first ? e->m % s->n : min_i64(e->m, s->n - 1));
}

static void scale_bias(const call_model *s, const candidate *tried, epilogue *e) {
    const double by[] = {e->token_norm * e->row_scale * e->table_scale,
                         e->table_scale,
                         e->row_scale * e->table_scale,
                         e->row_scale,
                         e->token_norm,
                         model_scale(s, e->n, 0)};
    e->bias *= by[tried->first];
}

enum {
    SCALED = HAS_GROUPS | DECODES
};

static const hypothesis table[] = {
    {"zero-off-by-one", "Every zero point is one $1.", HAS_ZEROS, NAMED(moves), .term = move_zero},
    {"zero-wraps", "A zero point of $1.", HAS_ZERO_FIELDS, NAMED(wraps), .term = wrap_zero},
    {"zero-wraps",
     "A zero point of 0 is stored as an unmasked -1, which overwrites the rest of its word.",
     HAS_ZERO_FIELDS | PACKS, .term = spill_zero},
    {"zero-wraps", "A zero point of 0 is stored as 0, and so reads back as 1.",
     HAS_ZERO_FIELDS | PACKS, .term = clamp_stored_zero},
    {"zero-rule", "Zero points follow the rule $1.", HAS_ZERO_FIELDS, NAMED(zero_rule_names),
     .general = true, .term = use_other_rule},
    {"zero-ignored", "Every zero point is taken to be $1.", HAS_ZEROS, NAMED(constants),
     .general = true, .term = ignore_zero},
    {"zero-rounded", "Zero points are $1 to integers.", HAS_FLAT_GROUPS, NAMED(roundings),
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
     HAS_G_IDX | SCALED,
     {EACH, 0, 1},
     .term = assume_even_groups},
    {"gather", "$1.", HAS_G_IDX | SUMS, NAMED(gathers), .moves_x = true, .term = gather_wrongly},
    {"group-index", "For each group, the $1 is taken from $2.", HAS_GROUPS, NAMED(parts),
     NAMED(slip_names), .general = true, .term = slip_group},
    {"group-index", "For each group of the layer, the $1 is taken from $2.", HAS_FLAT_GROUPS,
     NAMED(parts), NAMED(slip_names), .general = true, .term = slip_layer_group},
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
    {"group-index", "A short last group gets the $1 of the one before.", HAS_GROUPS, NAMED(parts),
     .general = true, .term = drop_short_group},
    {"group-index",
     "The group size is taken to be K / G, though the last group is short.",
     HAS_GROUPS,
     {EACH, 0, 1},
     .general = true,
     .term = even_out_groups},
    {"group-index",
     "Each row is taken to start a group, where groups run on across rows.",
     HAS_FLAT_GROUPS,
     {EACH, 0, 2},
     .general = true,
     .term = restart_groups},
    {"column-index", "For each output, the $1 is taken from $2.", MOVES_CODES, NAMED(parts),
     NAMED(slip_names), .general = true, .term = slip_column},
    {"column-index", "For each output, row_scale is taken from $1.", HAS_TWO_TABLES,
     NAMED(slip_names), .epilogue = slip_row_scale},
    {"scales-transposed", "The $1 is indexed with outputs and groups changing places.", HAS_GROUPS,
     NAMED(parts), .general = true, .term = transpose_scales},
    {"scale-misapplied", "The scale $1.", DECODES | MOVES_CODES, NAMED(scale_uses),
     .term = misuse_scale},
    {"scale-misapplied", "$1 $2.", HAS_TWO_TABLES, NAMED(factors), NAMED(scale_uses),
     .epilogue = misuse_factor},
    {"scale-type", "The scales' bits are read as the other 16-bit type.", DECODES | MOVES_CODES,
     .term = misread_scale},
    {"scale-type",
     "A scale's bits are taken for an integer, which is used as its value.",
     DECODES | MOVES_CODES,
     {EACH, 0, 1},
     {EACH, 0, 1},
     .term = leave_scale_undecoded},
    {"norm-index", "For each row, the token's norm is taken from $1.", HAS_TWO_TABLES,
     NAMED(slip_names), .epilogue = slip_token_norm},
    {"bias-missing", "The bias is not added.", HAS_BIAS, .epilogue = drop_bias},
    {"bias-repeated",
     "The bias is added $1 times.",
     HAS_BIAS,
     {EACH, 2, 16},
     {EACH, 0, 1},
     .epilogue = repeat_bias},
    {"bias-repeated", "The bias is added once for each group.", HAS_BIAS | HAS_GROUPS,
     .epilogue = add_bias_by_tile},
    {"bias-repeated",
     "The bias is added once for each $1 inputs.",
     HAS_BIAS,
     {DOUBLING, 8, 4096},
     .epilogue = add_bias_by_tile},
    {"bias-index", "For each output, the bias is taken from $1.", HAS_BIAS, NAMED(slip_names),
     .epilogue = slip_bias},
    {"bias-index",
     "The bias is indexed by the row, not the column.",
     HAS_BIAS,
     {EACH, 0, 1},
     .epilogue = index_bias_by_row},
    {"bias-misapplied", "The bias is subtracted.", HAS_BIAS, {EACH, 1, 1}, .epilogue = drop_bias},
    {"bias-misapplied",
     "The bias is added before a scale is applied.",
     HAS_BIAS,
     {EACH, 0, 5},
     .epilogue = scale_bias},
    {0},
};

const hypothesis_table parameter_hypotheses = {MOVES_CODES | SUMS, table, predict_from_codes};
