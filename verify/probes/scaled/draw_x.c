/* An x whose values are whole multiples of one unit in each row.
 *
 * For a kernel that quantizes x, each block also gets a pin: one value of Q times a power of two,
 * where Q is the divisor. The block's maximum over Q is then that power, and so is the maximum
 * times the rounded reciprocal of Q. Every other value is a code times the power, so no rounding
 * mode matters. An asymmetric quantizer gets two pins, -z and Q - z, for a whole z. */
#include "verify/probes/scaled/recipe.h"
#include "verify/quantizer_epsilon.h"

enum {
    DEAD_PER_BLOCK = 2,
    /* Beside a pin of E4M3, values are whole numbers of a step that is this many binades below it.
     * 448 is then 7 steps. */
    PIN_STEP_BINADES = 2,
    /* The scale of a block of FP4 may be a step higher in one kernel than in another. The halves of
     * the values up to this one are codes too. */
    SAFE_E2M1_TOP = 4,
    E2M1_DIGITS = 2,
    E4M3_DIGITS = E4M3_FRACTION_BITS + 1,
    HIGHEST_WINDOW = 3,
    /* Where the kernel is given the scales, they start at this power of two. */
    GIVEN_SCALE_EXPONENT = -2,
    /* Under a tensor's scale, a block's starts here. A loud block's then stays below 448. */
    INNER_SCALE = 16,
    ROW_BINADES = 2,
    LOUD_FACTOR = 4,
    /* One block in so many is all zeros, and as many are loud. One extreme row in so many is
     * negative. */
    RARITY = 4,
    /* This is more than TF32 keeps. A full f32 significand would leave no room for the weight. */
    WIDE_DIGITS = 13,
    GAUSSIAN_DEVIATIONS = 4,
    STREAM_ROW = 2,
    STREAM_START
};

float largest_x_level(const scaled_facts *facts) {
    return fminf(activation_largest_level(&facts->x.scheme), floorf(facts->x.scheme.divisor));
}

bool pins_may_be_live(const scaled_facts *facts, qc_dtype accumulate) {
    return pin_is_code(facts) && accumulate == QC_F32;
}

/* A level that is longer than x's type needs an x that is a power of two. */
bool pins_may_be_alone(const scaled_facts *facts, const weight_traits *traits,
                       qc_dtype accumulate) {
    return pins_may_be_live(facts, accumulate) && !traits->has_long_levels;
}

static bool has_dead_channels(const probe_operands *o, const recipe *r) {
    return x_is_pinned(&o->facts) && (r->pins == PINS_DEAD || r->pins == PINS_HALF_DEAD);
}

void choose_channels(probe_operands *o, const recipe *r) {
    channel_roles *channels = &o->channels;
    channels->is_spread = false;
    for (int64_t k = 0; k < o->k; k++) {
        channels->is_dead[k] = false;
        channels->factors[k] = 1;
    }
    int64_t block = activation_block_length(&o->facts.x.scheme, o->k);
    for (int64_t start = 0; has_dead_channels(o, r) && start < o->k; start += block) {
        int64_t length = min_i64(block, o->k - start);
        int64_t count =
            r->pins == PINS_HALF_DEAD ? max_i64(length / 2, DEAD_PER_BLOCK) : DEAD_PER_BLOCK;
        for (int64_t left = min_i64(count, max_i64(length - 1, 1)); left > 0;) {
            bool *is_dead = &channels->is_dead[start + rng_below(&o->random, length)];
            left -= !*is_dead;
            *is_dead = true;
        }
    }
    channels->live_count = 0;
    for (int64_t i = 0, last = o->k - 1; i < o->k; i++) {
        int32_t k = o->order[i];
        channels->live[channels->is_dead[k] ? last-- : channels->live_count++] = k;
    }
}

/* Rows share a unit where they share a bias or a scale. */
static int row_binades(const probe_operands *o, const recipe *r) {
    const activation_scheme *scheme = &o->facts.x.scheme;
    bool has_bias = o->bias && r->size[SIZE_BIAS_TOP] > 0;
    if (!x_is_quantized(&o->facts) || has_bias || scheme->extent == EXTENT_TENSOR) {
        return 0;
    }
    return (int)min_i64(r->size[SIZE_UNITS], scheme->has_tensor_scale ? 1 : ROW_BINADES);
}

/* The least scale, times the tensor's. */
static float lowest_x_scale(const probe_operands *o) {
    if (x_is_pinned(&o->facts)) {
        return exp2f(ceilf(log2f(LEAST_EXACT_MAXIMUM / o->facts.x.scheme.divisor)));
    }
    return x_is_quantized(&o->facts) ? ldexpf(1, GIVEN_SCALE_EXPONENT) : 1;
}

/* The whole numbers that a row draws on, and the level that 1 stands for. */
typedef struct x_grid {
    float step;
    int64_t top;
    int digits;
} x_grid;

static x_grid grid_of_row(const probe_operands *o, const recipe *r, int64_t m) {
    const activation_scheme *scheme = &o->facts.x.scheme;
    x_grid grid = {1, r->size[SIZE_X_TOP], F32_DIGITS};
    if (!x_is_quantized(&o->facts)) {
        return grid;
    }
    bool is_pinned = x_is_pinned(&o->facts);
    float largest = largest_x_level(&o->facts);
    if (scheme->element == ELEMENT_E2M1) {
        grid = (x_grid){is_pinned ? 1 : 0.5f, grid.top, E2M1_DIGITS};
        largest = is_pinned ? SAFE_E2M1_TOP : largest;
    } else if (scheme->element == ELEMENT_E4M3 && is_pinned) {
        grid.step = ldexpf(1, ilogbf(largest) - PIN_STEP_BINADES);
    } else if (scheme->element == ELEMENT_E4M3) {
        rng random = rng_seeded(o->column_seed + STREAM_ROW, (uint64_t)m);
        bool varies = row_binades(o, r) > 0 && !has_short_range(o);
        grid.step = varies ? power_of_two_between(&random, E4M3_MIN_EXPONENT, HIGHEST_WINDOW) : 1;
        largest = grid.step * ((1 << E4M3_DIGITS) - 1);
    }
    grid.top = min_i64(grid.top, (int64_t)(largest / grid.step));
    return grid;
}

float x_step(const probe_operands *o, const recipe *r) {
    return grid_of_row(o, r, 0).step;
}

float x_unit(const probe_operands *o, const recipe *r) {
    return lowest_x_scale(o) * x_step(o, r);
}

void draw_x_scales(probe_operands *o, const recipe *r) {
    const activation_scheme *scheme = &o->facts.x.scheme;
    coded_x *coded = &o->coded;
    memset(coded->levels, 0, (size_t)(o->m * o->k) * sizeof *coded->levels);
    float lowest = scheme->has_tensor_scale ? INNER_SCALE : lowest_x_scale(o);
    coded->tensor_scale = lowest_x_scale(o) / lowest;
    int64_t blocks = activation_row_blocks(scheme, o->k);
    int64_t block = activation_block_length(scheme, o->k);
    int64_t top = blocks > 1 ? r->size[SIZE_X_SCALE_TOP] : 1;
    int64_t zero_top = 0;
    if (activation_has_zeros(scheme)) {
        zero_top = min_i64(r->size[SIZE_X_ZERO_TOP], (int64_t)scheme->divisor);
    }
    for (int64_t first = 0; first < coded->scale_count; first += blocks) {
        float unit = lowest * power_of_two_between(&o->random, 0, row_binades(o, r));
        for (int64_t i = 0; i < blocks; i++) {
            int64_t multiple = r->shape == VALUES_EXTREME ? top : rng_between(&o->random, 1, top);
            coded->scales[first + i] = unit * (float)multiple;
            bool holds_two_pins = min_i64(block, o->k - i * block) > DEAD_PER_BLOCK;
            coded->zeros[first + i] =
                holds_two_pins && zero_top ? (float)rng_between(&o->random, 0, zero_top) : 0;
        }
    }
}

/* A run starts and ends with a block, so that a row that gives up values gives up pins too. Half of
 * the cases start with a run across both ends of the row. */
static int64_t run_start(const probe_operands *o, int64_t count, int64_t m) {
    int64_t block = activation_block_length(&o->facts.x.scheme, o->k);
    rng random = rng_seeded(o->column_seed + STREAM_START, 0);
    int64_t first = rng_bool(&random) ? o->k - count / 2 : rng_below(&random, o->k);
    int64_t start = (first + m * count) % o->k;
    return block < o->k ? start / block * block : start;
}

static int64_t values_in_row(const probe_operands *o, const recipe *r) {
    int64_t count = min_i64(r->size[SIZE_X_COUNT], r->scatters_x ? o->channels.live_count : o->k);
    int64_t block = activation_block_length(&o->facts.x.scheme, o->k);
    return !r->scatters_x && count < o->k && count > block ? count / block * block : count;
}

void list_x_places(const probe_operands *o, const recipe *r, int64_t m, x_places *places) {
    int64_t count = values_in_row(o, r);
    places->count = 0;
    places->at = o->scratch;
    if (r->scatters_x) {
        /* Where y reads x back, the columns read only the first channels. */
        int64_t choices = o->channels.live_count;
        choices = r->reads_back && o->traits.has_zero_weight ? min_i64(choices, o->n) : choices;
        for (int64_t i = m * count % choices; places->count < min_i64(count, choices);
             i = i + 1 < choices ? i + 1 : 0) {
            places->at[places->count++] = o->channels.live[i];
        }
        return;
    }
    for (int64_t i = 0, k = run_start(o, count, m); i < count; i++, k = k + 1 < o->k ? k + 1 : 0) {
        places->at[places->count] = (int32_t)k;
        places->count += !o->channels.is_dead[k];
    }
}

static int64_t draw_steps(rng *random, const recipe *r, x_grid grid) {
    int64_t steps = 0;
    if (r->shape == VALUES_GAUSSIAN) {
        float deviation = fmaxf((float)grid.top / GAUSSIAN_DEVIATIONS, 1);
        steps = (int64_t)rintf(deviation * rng_gaussian(random));
        steps = max_i64(min_i64(steps, grid.top), -grid.top);
    } else {
        steps = rng_between(random, -grid.top, grid.top - 1);
        steps += steps >= 0;
    }
    return steps;
}

/* An extreme row of whole codes is the classic way to saturate a lane: -128, or 255. */
static float extreme_level(probe_operands *o, x_grid grid) {
    const activation_scheme *scheme = &o->facts.x.scheme;
    float level = with_digits((float)grid.top, grid.digits) * grid.step;
    if (rng_below(&o->random, RARITY) != 0) {
        return level;
    }
    bool takes_least = scheme->element == ELEMENT_INT8 && !scheme->is_fixed &&
                       o->facts.x_form == X_AS_CODES && level == INT8_MAX;
    return takes_least ? INT8_MIN : -level;
}

/* A value that the block's zero point leaves no code for changes its sign, or else comes down. */
static void keep_within_codes(const probe_operands *o, int64_t m) {
    float codes = largest_x_level(&o->facts);
    FOR_EACH_X_BLOCK(block, o, m) {
        for (int64_t i = 0; i < block.length; i++) {
            float level = block.levels[i];
            bool fits = level >= -block.zero && level <= codes - block.zero;
            block.levels[i] =
                fits ? level : smaller(larger(-level, -block.zero), codes - block.zero);
        }
    }
}

static void draw_row(probe_operands *o, const recipe *r, int64_t m) {
    float *levels = o->coded.levels + m * o->k;
    x_grid grid = grid_of_row(o, r, m);
    x_places places;
    list_x_places(o, r, m, &places);
    float extreme = r->shape == VALUES_EXTREME ? extreme_level(o, grid) : 0;
    rng random = {rng_next(&o->random)};
    for (int64_t i = 0; i < places.count; i++) {
        levels[places.at[i]] =
            extreme != 0
                ? extreme
                : with_digits((float)draw_steps(&random, r, grid), grid.digits) * grid.step;
    }
    int digits = min_int(significand_bits(o->model.dtype), WIDE_DIGITS);
    for (int64_t i = 0; i < r->size[SIZE_WIDE_COUNT]; i++) {
        float *level = &levels[rng_below(&random, o->k)];
        *level = copysignf(ldexpf(full_significand(&random, digits), digits - 1), *level);
    }
    if (activation_has_zeros(&o->facts.x.scheme)) {
        keep_within_codes(o, m);
    }
}

static bool has_live_values(const probe_operands *o, const coded_block *block) {
    for (int64_t i = 0; i < block->length; i++) {
        if (block->levels[i] != 0 && !o->channels.is_dead[block->start + i]) {
            return true;
        }
    }
    return false;
}

/* The first place in the block, from `place` on, that may hold a pin. */
static int64_t pin_place(const probe_operands *o, const recipe *r, const coded_block *block,
                         int64_t place) {
    place %= block->length;
    while (has_dead_channels(o, r) && !o->channels.is_dead[block->start + place]) {
        place = place + 1 < block->length ? place + 1 : 0;
    }
    return place;
}

/* Where a pin that is no code meets a weight, it is positive: every kernel then clamps it. */
static float pin_sign(probe_operands *o, const recipe *r, float present) {
    if (activation_has_zeros(&o->facts.x.scheme) ||
        (!pin_is_code(&o->facts) && !o->traits.has_zero_weight)) {
        return 1;
    }
    return r->shape == VALUES_EXTREME ? copysignf(1, present) : random_sign(&o->random);
}

static void plant_pin(probe_operands *o, const recipe *r, const coded_block *block,
                      int64_t wanted) {
    int64_t place = pin_place(o, r, block, wanted);
    float sign = pin_sign(o, r, block->levels[place]);
    block->levels[place] = sign * (o->facts.x.scheme.divisor - block->zero);
    if (block->zero != 0) {
        block->levels[pin_place(o, r, block, place + 1)] = -block->zero;
    }
}

/* A loud block has a pin that is larger than its neighbours', and nothing else. A float's code does
 * not change when its scale doubles, so there the pin is not Q times a power of two. Offset codes
 * would sum that pin apart, and round. */
static void make_loud(probe_operands *o, const recipe *r, const coded_block *block) {
    const float untidy_factor = 5;
    const activation_scheme *scheme = &o->facts.x.scheme;
    int64_t place = rng_below(&o->random, block->length);
    plant_pin(o, r, block, place);
    if (activation_is_float(scheme) && !scheme->has_tensor_scale && !o->traits.has_offsets &&
        o->traits.has_zero_weight) {
        float *pin = &block->levels[pin_place(o, r, block, place)];
        *pin = copysignf(ldexpf(untidy_factor * LOUD_FACTOR, ilogbf(scheme->divisor)), *pin);
    } else {
        o->coded.scales[block->index] *= LOUD_FACTOR;
    }
}

static void clear_block(const coded_block *block) {
    memset(block->levels, 0, (size_t)block->length * sizeof *block->levels);
}

/* The pin takes each place of a block in turn. In a whole row it starts with the two ends. */
static void plant_pins_in_row(probe_operands *o, const recipe *r, int64_t m, int64_t first_place) {
    bool has_room = o->traits.has_zero_weight || o->sum_digits == F32_DIGITS;
    bool may_be_loud = o->facts.x.scheme.extent != EXTENT_TENSOR && has_room;
    int64_t turn = first_place + m;
    FOR_EACH_X_BLOCK(block, o, m) {
        int64_t fate = r->has_idle_neighbours ? rng_below(&o->random, RARITY) : -1;
        if (fate == 0) {
            clear_block(&block);
        } else if (fate == 1 && may_be_loud) {
            clear_block(&block);
            make_loud(o, r, &block);
            may_be_loud = false;
        } else if (r->size[SIZE_IDLE_PINS] || has_live_values(o, &block)) {
            plant_pin(o, r, &block, block.length == o->k ? o->order[m % o->k] : turn);
        }
        turn++;
    }
}

/* A scale of the whole tensor that the kernel finds itself needs a pin of its own: a block with the
 * largest scale, which holds nothing else. It takes an idle block if there is one. */
static void plant_tensor_pin(probe_operands *o, const recipe *r, int64_t m) {
    int64_t length = activation_block_length(&o->facts.x.scheme, o->k);
    int64_t blocks = o->k / length;
    int64_t first = rng_below(&o->random, blocks);
    coded_block block = x_block_at(o, m, first * length);
    for (int64_t i = 1; i < blocks && has_live_values(o, &block); i++) {
        block = x_block_at(o, m, (first + i) % blocks * length);
    }
    clear_block(&block);
    o->coded.scales[block.index] = E4M3_LARGEST;
    plant_pin(o, r, &block, rng_below(&o->random, length));
}

static bool finds_tensor_scale(const probe_operands *o) {
    return o->facts.x.scheme.has_tensor_scale && !o->facts.x.is_static;
}

static void turn_values_into_pins(probe_operands *o) {
    for (int64_t m = 0; m < o->m; m++) {
        FOR_EACH_X_BLOCK(block, o, m) {
            for (int64_t i = 0; i < block.length; i++) {
                if (block.levels[i] == 0) {
                    continue;
                }
                block.levels[i] = copysignf(o->facts.x.scheme.divisor, block.levels[i]);
                if (finds_tensor_scale(o)) {
                    o->coded.scales[block.index] = E4M3_LARGEST;
                }
            }
        }
    }
}

/* Every row has the pin of a scale that rows share, so that any of them quantize alike. Only a
 * lone one shows a kernel that looks at too few; that is often in the last row, as tails are. */
void plant_pins(probe_operands *o, const recipe *r) {
    if (!x_is_pinned(&o->facts) || r->size[SIZE_X_COUNT] == 0) {
        return;
    }
    if (r->pins == PINS_ALONE) {
        turn_values_into_pins(o);
        return;
    }
    int64_t first_place = rng_below(&o->random, o->k);
    int64_t lone_row = rng_bool(&o->random) ? o->m - 1 : rng_below(&o->random, o->m);
    for (int64_t m = 0; m < o->m; m++) {
        bool has_shared_pin = !r->has_lone_peak || m == lone_row;
        if (o->facts.x.scheme.extent != EXTENT_TENSOR || has_shared_pin) {
            plant_pins_in_row(o, r, m, first_place);
        }
        if (finds_tensor_scale(o) && has_shared_pin) {
            plant_tensor_pin(o, r, m);
        }
    }
}

static void lengthen_x(probe_operands *o, const recipe *r) {
    coded_x *coded = &o->coded;
    const activation_scheme *scheme = &o->facts.x.scheme;
    int digits = significand_digits(r);
    if (scheme->has_tensor_scale) {
        coded->tensor_scale *= full_significand(&o->random, digits);
        return;
    }
    if (x_is_quantized(&o->facts)) {
        digits = min_int(digits, significand_bits(scheme->scale_dtype));
    }
    for (int64_t i = 0; i < coded->scale_count; i++) {
        coded->scales[i] *= full_significand(&o->random, digits);
    }
}

void draw_x(probe_operands *o, const recipe *r) {
    draw_x_scales(o, r);
    for (int64_t m = 0; m < o->m; m++) {
        draw_row(o, r, m);
    }
    plant_pins(o, r);
    if (r->long_factor == LONG_X) {
        lengthen_x(o, r);
    }
}
