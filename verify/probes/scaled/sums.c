/* The recipes of sums. Every term is a whole multiple of its output's unit, so the audit's rule is
 * their whole argument; what each says here is what it is for. */
#include "verify/probes/scaled/recipe.h"

enum {
    SMALL_X = 7,
    PIN_PROBE_X = 3,
    GAUSSIAN_SCALE_TOP = 7,
    /* Even 2^24 of the dense probes' units are finite in f16. */
    DENSE_LOWEST_UNIT = -13,
    DENSE_BINADES = 4,
    /* A sum in f32 could take all of K, but stays as sparse as one in f16. */
    SPARSE_DIGITS = 11,
    /* The bias takes a quarter of a sparse sum. */
    BIAS_SHARE = 4,
    RANGE_TERMS = 8,
    LEAST_RUN = 32,
    MOST_WIDE_VALUES = 8,
    SPREAD_BINADES = 20,
    SHORT_SPREAD_BINADES = 6,
    /* x keeps this many bits where the scales take the rest. */
    LEAST_X_DIGITS = 3,
    STREAM_SPREAD = 4
};

static bool has_whole_codes(const probe_operands *o) {
    return x_is_quantized(&o->facts) && !activation_is_float(&o->facts.x.scheme);
}

static int64_t scale_product(const recipe *r) {
    return r->size[SIZE_SCALE_TOP] * r->size[SIZE_SUPER_TOP] * r->size[SIZE_X_SCALE_TOP];
}

recipe dense_recipe(const probe_operands *o) {
    const activation_scheme *scheme = &o->facts.x.scheme;
    bool has_super_blocks = o->traits.block_scale == ROLE_SUPER_SCALE;
    return (recipe){
        .size =
            {[SIZE_X_COUNT] = o->k,
             [SIZE_X_TOP] = has_whole_codes(o) ? (int64_t)largest_x_level(&o->facts) : SMALL_X,
             [SIZE_X_SCALE_TOP] = activation_row_blocks(scheme, o->k) > 1 ? 2 : 1,
             [SIZE_X_ZERO_TOP] = activation_has_zeros(scheme) ? UINT8_MAX : 0,
             [SIZE_IDLE_PINS] = x_is_pinned(&o->facts),
             /* The nearest level to 0 may be 1, and all others have to be within reach of it. */
             [SIZE_W_TOP] = weight_reach_in_steps(o) + !o->traits.has_zero_weight,
             [SIZE_SCALE_TOP] = 2,
             [SIZE_SUPER_TOP] = has_super_blocks ? 2 : 1,
             [SIZE_UNITS] = DENSE_BINADES},
        .lowest_unit = DENSE_LOWEST_UNIT,
        .pins = pins_may_be_live(&o->facts, o->model.accumulate) ? PINS_LIVE : PINS_DEAD,
    };
}

/* The largest x at which an average row is within f32. It spares the audit a first draw that it
 * would refuse. */
static int64_t affordable_x_top(const probe_operands *o, const recipe *r, int64_t wanted) {
    int64_t reach = o->traits.has_offsets ? top_code(o) : r->size[SIZE_W_TOP];
    int64_t mean_share = r->shape == VALUES_GAUSSIAN ? 4 : 2;
    int64_t top = mean_share * F32_INTEGERS / (o->k * reach * scale_product(r));
    while (wanted > SMALL_X && wanted > top) {
        wanted /= 2;
    }
    return wanted;
}

/* Each column has one weight, in which the level, the zero point and their difference are 0 or
 * powers of two. An output is then one value of a full x times one scale. */
static void use_single_weights(const probe_operands *o, recipe *r) {
    r->size[SIZE_W_COUNT] = 1;
    r->size[SIZE_SCALE_TOP] = r->size[SIZE_SUPER_TOP] = 1;
    r->has_power_levels = r->request.has_exact_output = true;
    r->is_symmetric = true;
    r->shape = VALUES_GAUSSIAN;
    r->lowest_unit = SPARSE_UNITS.low;
    if (o->probe == PROBE_GAUSSIAN_X) {
        r->size[SIZE_X_TOP] = ((int64_t)1 << o->sum_digits) - 1;
        return;
    }
    r->long_factor = LONG_SCALE;
    r->size[SIZE_SIGNIFICAND] = (int64_t)1 << (operand_digits(o) - LEAST_X_DIGITS);
}

/* Rows of one sign meet columns of one sign, so that nothing cancels. A row of full bytes fills the
 * lanes of an integer kernel, and would rather be shorter than smaller. */
static void use_extreme_values(const probe_operands *o, recipe *r) {
    r->shape = VALUES_EXTREME;
    r->size[SIZE_X_ZERO_TOP] = 0;
    if (has_whole_codes(o) || (!x_is_quantized(&o->facts) && o->m % 2 == 1)) {
        r->size[SIZE_X_TOP] = has_whole_codes(o) ? r->size[SIZE_X_TOP] : INT8_MAX;
        r->first_step = (ladder_step){SIZE_X_COUNT, LEAST_RUN, FOR_F32};
    }
}

/* Every term counts. The sum is exact in f32 and there is no bias, so it is rounded once. */
recipe dense_kind_recipe(const probe_operands *o) {
    recipe r = dense_recipe(o);
    switch (o->probe) {
    case PROBE_DENSE_WIDE:
        r.size[SIZE_WIDE_COUNT] = min_i64(ceil_div(o->k, o->group_size), MOST_WIDE_VALUES);
        break;
    case PROBE_DENSE_TOP:
        use_extreme_values(o, &r);
        break;
    case PROBE_GAUSSIAN:
        r.shape = VALUES_GAUSSIAN;
        /* A weight has the bits of its level and of its scale. */
        if (bit_length(r.size[SIZE_W_TOP] * GAUSSIAN_SCALE_TOP) <= operand_digits(o)) {
            r.size[SIZE_SCALE_TOP] = GAUSSIAN_SCALE_TOP;
        }
        if (!x_is_quantized(&o->facts)) {
            r.size[SIZE_X_TOP] = ((int64_t)1 << min_int(o->sum_digits, SPARSE_DIGITS)) - 1;
        }
        r.size[SIZE_X_TOP] = affordable_x_top(o, &r, r.size[SIZE_X_TOP]);
        break;
    case PROBE_GAUSSIAN_X:
    case PROBE_DENSE_SCALE:
        use_single_weights(o, &r);
        break;
    case PROBE_PINS:
        /* The values are small, so a kernel that misses a pin clamps it, or scales the rest. */
        r.size[SIZE_X_TOP] = PIN_PROBE_X;
        r.has_lone_peak = true;
        r.pins = r.pins == PINS_LIVE ? PINS_LIVE : PINS_HALF_DEAD;
        r.size[SIZE_W_COUNT] = o->model.accumulate == QC_F32 ? 0 : SMALL_X;
        break;
    default:
        r.size[SIZE_X_TOP] = affordable_x_top(o, &r, r.size[SIZE_X_TOP]);
    }
    return r;
}

/* The power of two by which `spread` moves x up, and the scales down, in one region of K. */
static float region_factor(const probe_operands *o, const recipe *r, int64_t region) {
    rng random = rng_seeded(o->column_seed + STREAM_SPREAD, (uint64_t)region);
    int shift = (int)r->size[SIZE_SHIFT];
    return power_of_two_between(&random, -shift, shift);
}

static void spread_plane(const probe_operands *o, const recipe *r, plane_role role,
                         int64_t length) {
    const layout_field *field = &o->layer->layout.fields[role];
    for (int64_t column = 0; column < field->columns; column++) {
        float factor = region_factor(o, r, column * field->block_columns / length);
        for (int64_t row = 0; row < field->rows; row++) {
            o->layer->values[role][row * field->columns + column] /= factor;
        }
    }
}

/* A region holds whole blocks of both operands, so no term changes, and a sum within a block
 * changes only by a power of two. */
static void draw_spread(probe_operands *o, const recipe *r) {
    draw_recipe(o, r);
    bool is_shuffled = o->layer->layout.dims.has_group_index;
    bool is_quantized = x_is_quantized(&o->facts);
    if (!o->row_groups || (is_shuffled && is_quantized)) {
        return;
    }
    int64_t length = o->layer->layout.fields[o->traits.block_scale].block_columns;
    length = is_quantized ? lcm_i64(length, o->facts.x.scheme.block) : length;
    spread_plane(o, r, o->traits.block_scale, length);
    if (o->traits.has_minima) {
        spread_plane(o, r, o->traits.outer_min, length);
    }
    float *factors = o->channels.factors;
    o->channels.is_spread = true;
    for (int64_t k = 0; k < o->k; k++) {
        factors[k] = region_factor(o, r, is_shuffled ? o->layer->group_of[k] : k / length);
    }
    for (int64_t m = 0; m < o->m; m++) {
        FOR_EACH_X_BLOCK(block, o, m) {
            for (int64_t k = 0; !is_quantized && k < o->k; k++) {
                block.levels[k] *= factors[k];
            }
            float *scale = &o->coded.scales[block.index];
            bool is_tensor_pin = o->facts.x.scheme.has_tensor_scale && *scale == E4M3_LARGEST;
            *scale *= is_quantized && !is_tensor_pin ? factors[block.start] : 1;
        }
    }
}

/* One channel of x is as large as the audit allows, and its weight is 0 in every column. */
static void draw_outliers(probe_operands *o, const recipe *r) {
    choose_channels(o, r);
    channel_roles *channels = &o->channels;
    int32_t channel = channels->live[o->k - 1];
    channels->live_count -= o->k > 1;
    channels->is_dead[channel] = o->k > 1;
    draw_weights(o, r);
    draw_x(o, r);
    for (int64_t m = 0; o->k > 1 && m < o->m; m++) {
        float sign = random_sign(&o->random);
        o->coded.levels[m * o->k + channel] = sign * (float)r->size[SIZE_SIGNIFICAND];
    }
    draw_bias(o, r);
}

/* Where x comes as codes, its NaN is a scale. */
static void add_nans(probe_operands *o, const recipe *r) {
    (void)r;
    if (o->facts.x_form != X_AS_CODES) {
        plant_nans(o, o->coded.levels);
        return;
    }
    plant_nans(o, o->x);
    for (int64_t i = 0; i < o->m * o->k; i++) {
        if (isnan(o->x[i])) {
            o->coded.scales[activation_scale_index(&o->facts.x.scheme, o->k, i / o->k, i % o->k)] =
                NAN;
        }
    }
}

static int64_t sparse_budget(const probe_operands *o) {
    int digits = min_int(min_int(o->sum_digits, o->facts.running_sum.bits), SPARSE_DIGITS);
    int shared = o->facts.slots > 1 ? 1 + bit_length(o->facts.slots - 1) : 0;
    return (int64_t)1 << max_i64(digits - shared, 0);
}

static void use_sparse_x(const probe_operands *o, recipe *r, int64_t terms) {
    r->scatters_x = true;
    r->size[SIZE_X_COUNT] = min_i64(terms, o->k);
    r->first_step = (ladder_step){SIZE_X_COUNT, 1, FOR_TERMS};
}

/* If there are too few columns to touch every k, each takes more weights, and smaller ones. */
static void use_sparse_w(const probe_operands *o, recipe *r, int64_t terms) {
    int64_t covering = min_i64(ceil_div(o->k, o->n), max_i64(sparse_budget(o) / BIAS_SHARE, 1));
    r->size[SIZE_W_COUNT] = min_i64(max_i64(terms, covering), o->k);
    r->first_step = (ladder_step){SIZE_W_COUNT, covering, FOR_TERMS};
}

static void use_range_limit(const probe_operands *o, recipe *r) {
    bool is_high = o->probe == PROBE_HIGH_X || o->probe == PROBE_HIGH_SCALE;
    bool moves_x = o->probe == PROBE_HIGH_X || o->probe == PROBE_LOW_X;
    *(moves_x ? &r->request.wanted.x : &r->request.wanted.w) =
        is_high ? FARTHEST_MOVE : -FARTHEST_MOVE;
    r->size[SIZE_BIAS_TOP] = 0;
    r->size[SIZE_UNITS] = 1;
    r->size[SIZE_X_COUNT] = min_i64(r->size[SIZE_X_COUNT], RANGE_TERMS);
}

static int64_t spread_binades(const probe_operands *o) {
    bool has_byte_scales = o->layer->layout.fields[ROLE_SCALE].dtype == QC_E4M3 ||
                           o->facts.x.scheme.scale_dtype == QC_E4M3;
    int64_t binades = has_short_range(o) || has_byte_scales ? SHORT_SPREAD_BINADES : SPREAD_BINADES;
    return o->facts.scale_spread ? min_i64(binades, (o->facts.scale_spread - 1) / 2) : binades;
}

/* One operand is nearly all zeros, so that the whole sum and a bias fit even a 16-bit type. A pin
 * would fill that by itself, so it meets a weight of 0. */
recipe sparse_recipe(const probe_operands *o) {
    recipe r = dense_recipe(o);
    r.request.has_exact_output = true;
    r.pins = PINS_DEAD;
    r.lowest_unit = SPARSE_UNITS.low;
    r.size[SIZE_UNITS] = o->facts.slots > 1 ? 0 : SPARSE_UNITS.high - SPARSE_UNITS.low;
    r.size[SIZE_X_TOP] = 1;
    int64_t budget = sparse_budget(o);
    if (o->bias) {
        int64_t held = (int64_t)1 << significand_bits(o->model.bias_dtype);
        r.size[SIZE_BIAS_TOP] = min_i64(budget / BIAS_SHARE, held);
    }
    int64_t term = r.size[SIZE_W_TOP] * scale_product(&r);
    int64_t terms = max_i64((budget - r.size[SIZE_BIAS_TOP]) / term, 1);
    bool has_sparse_w = o->probe == PROBE_SPARSE_W || o->probe == PROBE_NEIGHBOURS ||
                        o->probe == PROBE_OUTLIERS || o->probe == PROBE_SPREAD;
    /* A table with no 0 has no sparse columns. In f32 it needs none. */
    bool may_be_sparse = o->traits.has_zero_weight || o->sum_digits == F32_DIGITS;
    (has_sparse_w && may_be_sparse ? use_sparse_w : use_sparse_x)(o, &r, terms);
    switch (o->probe) {
    case PROBE_NEIGHBOURS:
        r.has_idle_neighbours = true;
        break;
    case PROBE_OUTLIERS:
        r.draw = draw_outliers;
        r.size[SIZE_SIGNIFICAND] = (int64_t)1
                                   << (has_short_range(o) ? F16_EXPONENT_LIMIT - 1 : F32_DIGITS);
        break;
    case PROBE_SPREAD:
        r.draw = draw_spread;
        r.size[SIZE_SHIFT] = spread_binades(o);
        r.size[SIZE_UNITS] = 1;
        break;
    case PROBE_ISOLATION:
        r.finish = add_nans;
        break;
    case PROBE_HIGH_X:
    case PROBE_HIGH_SCALE:
    case PROBE_LOW_X:
    case PROBE_LOW_SCALE:
        use_range_limit(o, &r);
        break;
    default:
        break;
    }
    return r;
}
