/* The probes on which every correct kernel gives the same bits. */
#include "base/half.h"
#include "base/sizes.h"
#include "verify/grouped/probe.h"

enum {
    /* Column exponents of the scales. Even 2^24 units of the dense ones stay finite in f16. */
    SPARSE_LOW = -9,
    SPARSE_HIGH = -2,
    DENSE_LOW = -13,
    DENSE_HIGH = -9,
    BITS_LOW = -6,
    SPREAD_LOW = -4,
    SPREAD_BINADES = 20,
    SMALL_X = 7,
    BYTE_X = 127,
    WIDE_DIGITS = 13, /* more than TF32 keeps, where a full f32 significand has no room */
};

static int min_int(int a, int b) {
    return a < b ? a : b;
}

static int bit_length(int64_t value) {
    return 64 - __builtin_clzll((uint64_t)value);
}

/* Every finite value of both types is below 2 to this power. */
static int exponent_limit(qc_dtype a, qc_dtype b) {
    return a == QC_F16 || b == QC_F16 ? 16 : 128;
}

/* In [1, 2), with the last of `digits` bits set. */
static float full_significand(rng *random, int digits) {
    int64_t least = (int64_t)1 << (digits - 1);
    return ldexpf((float)(rng_between(random, least, 2 * least - 1) | 1), 1 - digits);
}

/* The layer */

/* A column's scales are +-s or +-2s. Groups that run across columns force one s on them all. */
static float column_unit(const recipe *r, int64_t n, int low, int high) {
    rng random = rng_seeded(~r->c->seed, r->layer->row_groups ? (uint64_t)n : 0);
    return ldexpf(1, (int)rng_between(&random, low, high));
}

static void draw_scales(recipe *r, int low, int high) {
    const grouped_layer *layer = r->layer;
    int64_t per_column = layer->row_groups ? layer->row_groups : layer->group_count;
    for (int64_t first = 0; first < layer->group_count; first += per_column) {
        float unit = column_unit(r, first / per_column, low, high);
        for (int64_t i = first; i < first + per_column; i++) {
            float sign = random_sign(&r->random);
            layer->scales[i] = unit * sign * (rng_bool(&r->random) ? 2 : 1);
        }
    }
}

/* The two ends, where zero rules differ, come up often at every width. */
static void draw_zeros(recipe *r, int lowest, int highest) {
    for (int64_t i = 0; i < r->layer->group_count; i++) {
        int64_t kind = rng_below(&r->random, 16);
        int64_t any = rng_between(&r->random, lowest, highest);
        int64_t end = kind == 0 ? lowest : highest;
        r->layer->zeros[i] = (float)(kind <= 1 ? end : any);
    }
    if (lowest < r->middle) {
        probe_show_asymmetry(r);
    }
}

static void draw_codes(recipe *r) {
    const grouped_layer *layer = r->layer;
    uint64_t seed = rng_next(&r->random);
    uint64_t mask = 0x0101010101010101 * (uint64_t)r->top;
#pragma omp parallel for if (layer->n * layer->k > THREADED_WEIGHTS)
    for (int64_t n = 0; n < layer->n; n++) {
        rng random = rng_seeded(seed, (uint64_t)n);
        uint8_t *codes = layer->codes + n * layer->k;
        int64_t k = 0;
        for (; k + 8 <= layer->k; k += 8) {
            uint64_t eight = rng_next(&random) & mask;
            memcpy(codes + k, &eight, sizeof eight);
        }
        for (; k < layer->k; k++) {
            codes[k] = (uint8_t)(rng_next(&random) & mask);
        }
    }
}

static void draw_layer(recipe *r, int low, int high) {
    draw_scales(r, low, high);
    draw_zeros(r, r->lowest_zero, r->highest_zero);
    draw_codes(r);
}

/* Sparse probes */

/* c: so many terms of up to 2^(b+1) units leave as many units again for the bias. */
static int64_t sparse_count(const recipe *r) {
    int spare_digits = r->sum_digits - r->layer->bits - 1;
    return min_i64(spare_digits > 0 ? ((int64_t)1 << spare_digits) - 1 : 1, r->layer->k);
}

static void draw_sparse_bias(recipe *r, int low, int high) {
    const grouped_layer *layer = r->layer;
    /* Where one term fills the type, term plus bias rounds, but only once: the same way for all,
     * unless the accumulator is narrower than the output. */
    bool rounds = r->sum_digits < layer->bits + 2;
    if (!layer->bias || (rounds && r->sum_digits < significand_bits(layer->dtype))) {
        return;
    }
    int digits = min_int(layer->bits + 1, r->sum_digits - 1);
    int64_t room = (int64_t)1 << min_int(digits, significand_bits(r->bias_dtype));
    for (int64_t n = 0; n < layer->n; n++) {
        float sign = random_sign(&r->random);
        layer->bias[n] =
            sign * (float)rng_between(&r->random, 1, room) * column_unit(r, n, low, high);
    }
}

/* Successive rows take successive places, so that together they touch as many as they can. */
static void draw_sparse_row(recipe *r, int64_t m, int64_t count, float size) {
    int64_t k = r->layer->k;
    for (int64_t j = 0, place = m * count % k; j < count; j++) {
        r->x[m * k + r->order[place]] = size * random_sign(&r->random);
        place = place + 1 < k ? place + 1 : 0;
    }
}

static void sparse_x(recipe *r) {
    draw_layer(r, SPARSE_LOW, SPARSE_HIGH);
    draw_sparse_bias(r, SPARSE_LOW, SPARSE_HIGH);
    for (int64_t m = 0; m < r->c->m; m++) {
        draw_sparse_row(r, m, sparse_count(r), 1);
    }
}

/* A NaN at a row's start or end shows a neighbour that reads too far, even at a zero weight. */
static void isolation(recipe *r) {
    sparse_x(r);
    int64_t k = r->layer->k;
    int64_t first = r->c->m > 3 ? rng_between(&r->random, 1, 2) : r->c->m / 2;
    int64_t turn = rng_below(&r->random, 2);
    for (int64_t m = first; m < r->c->m; m += 3, turn++) {
        r->x[m * k + r->order[turn % 3 < 2 ? turn % 3 % k : rng_below(&r->random, k)]] = NAN;
    }
}

/* What `count` values of 1 in a row of x, `together` of them in one group, may add to a partial
 * sum in f32. A row may spend F32_INTEGERS. */
static int64_t cost(const recipe *r, int64_t count, int64_t together) {
    int64_t offset = r->layer->dtype == QC_F32 ? 0 : CODE_OFFSET;
    return 2 * ((count << r->layer->bits) + min_i64(together, count) * offset);
}

/* Fills a row with integers up to `largest`, or smaller, or fewer, to stay within `budget`.
 * Returns what it spent. */
static int64_t draw_dense_row(recipe *r, int64_t m, int64_t largest, int64_t budget) {
    int64_t k = r->layer->k;
    int64_t each = cost(r, k, r->layer->group_size);
    if (each > budget) {
        draw_sparse_row(r, m, budget / cost(r, 1, 1), 1);
        return budget;
    }
    largest = min_i64(largest, budget / each);
    for (int64_t i = 0; i < k; i++) {
        int64_t value = rng_between(&r->random, -largest, largest - 1);
        r->x[m * k + i] = (float)(value < 0 ? value : value + 1);
    }
    return largest * each;
}

static void draw_sparse_column(const recipe *r, int64_t n, uint64_t seed, int64_t places,
                               int64_t reach) {
    const grouped_layer *layer = r->layer;
    uint8_t *codes = layer->codes + n * layer->k;
    for (int64_t k = 0, end = 0; k < layer->k; k = end) {
        end = grouped_run_end(layer, n, k);
        memset(codes + k, (int)layer->zeros[grouped_index(layer, n, k)], (size_t)(end - k));
    }
    rng random = rng_seeded(seed, (uint64_t)n);
    for (int64_t j = 0, place = n * places % layer->k; j < places; j++) {
        uint8_t *code = &codes[r->order[place]];
        int64_t other =
            rng_between(&random, max_i64(*code - reach, 0), min_i64(*code + reach, r->top) - 1);
        *code = (uint8_t)(other < *code ? other : other + 1);
        place = place + 1 < layer->k ? place + 1 : 0;
    }
}

static void draw_sparse_layer(recipe *r, int low, int high) {
    const grouped_layer *layer = r->layer;
    draw_scales(r, low, high);
    draw_zeros(r, r->lowest_zero, min_int(r->highest_zero, r->top));
    draw_sparse_bias(r, low, high);
    int64_t places = sparse_count(r);
    int64_t reach = r->top;
    if (places * layer->n < layer->k) {
        /* Too few columns to touch every k: each takes more places, with smaller weights. */
        int64_t capacity = (int64_t)1 << (r->sum_digits - 2);
        places = min_i64(ceil_div(layer->k, layer->n), capacity);
        reach = capacity / places;
    }
    uint64_t seed = rng_next(&r->random);
#pragma omp parallel for if (layer->n * layer->k > THREADED_WEIGHTS)
    for (int64_t n = 0; n < layer->n; n++) {
        draw_sparse_column(r, n, seed, places, reach);
    }
}

/* What a row of x may spend beside the largest bias. */
static int64_t budget_beside_bias(const recipe *r) {
    return F32_INTEGERS - (2 << r->layer->bits);
}

static void sparse_w(recipe *r) {
    draw_sparse_layer(r, SPARSE_LOW, SPARSE_HIGH);
    for (int64_t m = 0; m < r->c->m; m++) {
        draw_dense_row(r, m, 1, budget_beside_bias(r));
    }
}

/* sparse-w with one channel of x as large as the row's budget allows. Its weight is 0 in every
 * column, so it adds nothing to a narrow sum, and the budget covers a kernel that sums x * q and
 * x * z apart. Every output rests on values that are small beside their row's and group's largest.
 */
static void outliers(recipe *r) {
    const grouped_layer *layer = r->layer;
    draw_sparse_layer(r, SPARSE_LOW, SPARSE_HIGH);
    int64_t channel = rng_below(&r->random, layer->k);
    for (int64_t n = 0; n < layer->n; n++) {
        layer->codes[n * layer->k + channel] =
            (uint8_t)layer->zeros[grouped_index(layer, n, channel)];
    }
    int most = exponent_limit(layer->dtype, r->accumulate) - 1;
    for (int64_t m = 0; m < r->c->m; m++) {
        int64_t left = budget_beside_bias(r) - draw_dense_row(r, m, 1, F32_INTEGERS / 2);
        int exponent = min_int(bit_length(left / cost(r, 1, 1)) - 1, most);
        r->x[m * layer->k + channel] = ldexpf(random_sign(&r->random), exponent);
    }
}

/* sparse-w with each group's x moved up or down by a power of two, and its scales the other way.
 * That changes no term, and no sum within a group but by that power. The limits keep x, the scales
 * and the weights normal in f16, and a group's unscaled sum finite in an f16 accumulator. */
static void spread(recipe *r) {
    const grouped_layer *layer = r->layer;
    bool has_f16 =
        layer->dtype == QC_F16 || layer->scale_dtype == QC_F16 || r->accumulate == QC_F16;
    int down = has_f16 ? 15 - layer->bits : SPREAD_BINADES;
    int up = has_f16 ? SPREAD_LOW - min_exponent(QC_F16) : SPREAD_BINADES;
    up = r->accumulate == QC_F16 ? 16 - significand_bits(QC_F16) : up;
    draw_sparse_layer(r, SPREAD_LOW, SPARSE_HIGH);
    int32_t *shifts = r->marks;
    for (int64_t group = 0; group < layer->row_groups; group++) {
        shifts[group] = (int32_t)rng_between(&r->random, -down, up);
    }
    if (layer->row_groups > 1) {
        int64_t loudest = layer->group_of[rng_below(&r->random, layer->k)];
        int64_t apart = rng_between(&r->random, 1, layer->row_groups - 1);
        shifts[loudest] = up;
        shifts[(loudest + apart) % layer->row_groups] = -down;
    }
    /* Where groups run across rows, a k has no one group, and nothing moves. */
    for (int64_t i = 0; layer->row_groups && i < layer->group_count; i++) {
        layer->scales[i] = ldexpf(layer->scales[i], -shifts[i % layer->row_groups]);
    }
    for (int64_t m = 0; m < r->c->m; m++) {
        draw_dense_row(r, m, 1, budget_beside_bias(r));
        for (int64_t k = 0; k < layer->k; k++) {
            r->x[m * layer->k + k] *= ldexpf(1, shifts[layer->group_of[k]]);
        }
    }
}

/* Dense probes */

static void dense(recipe *r) {
    draw_layer(r, DENSE_LOW, DENSE_HIGH);
    for (int64_t m = 0; m < r->c->m; m++) {
        draw_dense_row(r, m, SMALL_X, F32_INTEGERS);
    }
}

static void dense_wide(recipe *r) {
    const grouped_layer *layer = r->layer;
    draw_layer(r, DENSE_LOW, DENSE_HIGH);
    int digits = min_int(significand_bits(layer->dtype), WIDE_DIGITS);
    int64_t wide = (int64_t)1 << digits;
    int64_t tries = 4 * ceil_div(layer->k, layer->group_size);
    for (int64_t m = 0; m < r->c->m; m++) {
        int64_t left = F32_INTEGERS - draw_dense_row(r, m, SMALL_X, F32_INTEGERS / 4);
        int64_t count = 0;
        /* A group that runs across rows may meet two of them. */
        for (int64_t i = 0; i < tries && wide * cost(r, count + 1, 2) <= left; i++) {
            int64_t k = rng_below(&r->random, layer->k);
            if (r->marks[layer->group_of[k]] != m + 1) {
                r->marks[layer->group_of[k]] = (int32_t)(m + 1);
                float sign = random_sign(&r->random);
                r->x[m * layer->k + k] =
                    sign * ldexpf(full_significand(&r->random, digits), digits - 1);
                count++;
            }
        }
    }
}

/* Gives every weight of a column the same sign, and the largest size. */
static void push_column(const recipe *r, int64_t n, bool up) {
    const grouped_layer *layer = r->layer;
    float scale = 2 * column_unit(r, n, DENSE_LOW, DENSE_HIGH);
    memset(layer->codes + n * layer->k, up ? r->top : 0, (size_t)layer->k);
    for (int64_t k = 0; k < layer->k; k = grouped_run_end(layer, n, k)) {
        layer->zeros[grouped_index(layer, n, k)] = (float)(up ? r->lowest_zero : r->highest_zero);
        layer->scales[grouped_index(layer, n, k)] = scale;
    }
}

/* Rows of one sign: all 7, or 1 around a run of 127, which fills the bytes of an int8 kernel. */
static void dense_top(recipe *r) {
    int64_t k = r->layer->k;
    draw_layer(r, DENSE_LOW, DENSE_HIGH);
    for (int64_t n = 0, shift = rng_below(&r->random, 2); n < r->layer->n; n++) {
        if (n % 2 == shift || r->layer->n == 1) {
            push_column(r, n, rng_below(&r->random, 4) != 0);
        }
    }
    for (int64_t m = 0, shift = rng_below(&r->random, 2); m < r->c->m; m++) {
        float *x = r->x + m * k;
        bool bytes = m % 2 == shift;
        int64_t spent =
            draw_dense_row(r, m, bytes ? 1 : SMALL_X, bytes ? F32_INTEGERS / 2 : F32_INTEGERS);
        float size = (float)max_i64(spent / cost(r, k, r->layer->group_size), 1);
        float sign = rng_below(&r->random, 4) ? 1.0f : -1.0f;
        int64_t run = bytes ? min_i64((F32_INTEGERS - spent) / (BYTE_X * cost(r, 1, 1)), k) : 0;
        int64_t start = rng_between(&r->random, 0, k - run);
        for (int64_t i = 0; i < k; i++) {
            x[i] = sign * (i >= start && i < start + run ? BYTE_X : x[i] != 0 ? size : 0);
        }
    }
}

/* Bits: one term for each output, in which one factor has a full significand. */

static void draw_single_terms(recipe *r, int x_digits) {
    const grouped_layer *layer = r->layer;
    draw_scales(r, BITS_LOW, SPARSE_HIGH);
    draw_zeros(r, r->middle, r->middle);
    draw_codes(r);
    /* Each of q, z and q - z is 0 or a power of two. */
    uint8_t choices[] = {0, (uint8_t)(r->middle / 2), (uint8_t)r->middle, (uint8_t)(r->middle / 2)};
    for (int64_t i = 0; i < layer->n * layer->k; i++) {
        layer->codes[i] = choices[layer->bits == 1 ? 2 * layer->codes[i] : layer->codes[i] % 4];
    }
    for (int64_t m = 0; m < r->c->m; m++) {
        float size = full_significand(&r->random, x_digits);
        draw_sparse_row(r, m, 1, ldexpf(size, (int)rng_between(&r->random, -2, 2)));
    }
}

static void bits_x(recipe *r) {
    draw_single_terms(r, r->sum_digits);
}

static void bits_scale(recipe *r) {
    draw_single_terms(r, 1);
    int digits = min_int(r->sum_digits, significand_bits(r->layer->scale_dtype));
    for (int64_t i = 0; i < r->layer->group_count; i++) {
        r->layer->scales[i] *= full_significand(&r->random, digits);
    }
}

static void bits_zero(recipe *r) {
    const grouped_layer *layer = r->layer;
    draw_single_terms(r, 1);
    memset(layer->codes, 0, (size_t)(layer->n * layer->k));
    int digits = min_int(r->sum_digits, significand_bits(layer->scale_dtype));
    for (int64_t i = 0; i < layer->group_count; i++) {
        layer->zeros[i] *= full_significand(&r->random, digits) / 2;
    }
}

static void bits_bias(recipe *r) {
    draw_layer(r, SPARSE_LOW, SPARSE_HIGH);
    int digits = min_int(r->sum_digits, significand_bits(r->bias_dtype));
    for (int64_t n = 0; n < r->layer->n; n++) {
        float size = full_significand(&r->random, digits);
        float sign = random_sign(&r->random);
        r->layer->bias[n] = sign * ldexpf(size, (int)rng_between(&r->random, -4, 4));
    }
}

/* Range: sparse x, moved by powers of two. */

/* The smallest power of two that both have to keep: only f16 goes subnormal. */
static int least_exponent(qc_dtype a, qc_dtype b) {
    return a == QC_F16 || b == QC_F16 ? -24 : -126;
}

/* How far a row of `count` terms can move up before a sum in the accumulator overflows. */
static int headroom(const recipe *r, int64_t count) {
    if (r->accumulate == QC_F16) {
        return 16 - bit_length(count * 2 * r->top);
    }
    return 128 - bit_length(count * 2 * (r->top + CODE_OFFSET));
}

/* The largest exponent of x in such a row, when no column's s is above 2^scale_exponent. */
static int highest_x(const recipe *r, int64_t count, int scale_exponent) {
    int limit = exponent_limit(r->layer->dtype, r->accumulate);
    int scaled = min_int(limit - bit_length(count * 2 * r->top), headroom(r, count));
    return min_int(min_int(limit - 1, headroom(r, count)), scaled - scale_exponent);
}

static void draw_range_layer(recipe *r, int low, int high) {
    draw_scales(r, low, high);
    draw_zeros(r, r->lowest_zero, min_int(r->highest_zero, r->top));
    draw_codes(r);
}

/* Every other row has a single term, which comes closer to the top than a sum can. */
static void draw_high(recipe *r, int scale_exponent) {
    draw_range_layer(r, scale_exponent - 1, scale_exponent);
    for (int64_t m = 0, shift = rng_below(&r->random, 2); m < r->c->m; m++) {
        int64_t count = m % 2 == shift ? 1 : sparse_count(r);
        draw_sparse_row(r, m, count, ldexpf(1, highest_x(r, count, scale_exponent)));
    }
}

static void high_x(recipe *r) {
    int exponent = SPARSE_HIGH;
    while (highest_x(r, sparse_count(r), exponent - 1) > highest_x(r, sparse_count(r), exponent)) {
        exponent--;
    }
    draw_high(r, exponent);
}

static void high_scale(recipe *r) {
    int limit = min_int(exponent_limit(r->layer->dtype, r->layer->scale_dtype),
                        exponent_limit(r->layer->dtype, r->accumulate));
    draw_high(r, min_int(limit - bit_length((int64_t)2 * r->top), headroom(r, 1)));
}

/* Exponents from `least` up, which in f16 are all subnormal. */
enum {
    LOW_SPAN = 8
};

static void low_x(recipe *r) {
    int least = least_exponent(r->layer->dtype, r->accumulate);
    draw_range_layer(r, 0, 1);
    for (int64_t m = 0; m < r->c->m; m++) {
        int exponent = least + (m == 0 ? 0 : (int)rng_below(&r->random, LOW_SPAN));
        draw_sparse_row(r, m, sparse_count(r), ldexpf(1, exponent));
    }
}

static void low_scale(recipe *r) {
    const grouped_layer *layer = r->layer;
    int least = least_exponent(layer->dtype == QC_F16 ? QC_F16 : layer->scale_dtype, r->accumulate);
    draw_range_layer(r, least, least + LOW_SPAN);
    for (int64_t m = 0; m < r->c->m; m++) {
        draw_sparse_row(r, m, sparse_count(r), ldexpf(1, (int)rng_below(&r->random, 4)));
    }
}

void probe_exact(recipe *r) {
    static void (*const probes[PROBE_COUNT])(recipe *) = {
        [PROBE_SPARSE_X] = sparse_x,
        [PROBE_SPARSE_W] = sparse_w,
        [PROBE_DENSE] = dense,
        [PROBE_DENSE_WIDE] = dense_wide,
        [PROBE_DENSE_TOP] = dense_top,
        [PROBE_BITS_X] = bits_x,
        [PROBE_BITS_SCALE] = bits_scale,
        [PROBE_BITS_BIAS] = bits_bias,
        [PROBE_BITS_ZERO] = bits_zero,
        [PROBE_HIGH_X] = high_x,
        [PROBE_HIGH_SCALE] = high_scale,
        [PROBE_LOW_X] = low_x,
        [PROBE_LOW_SCALE] = low_scale,
        [PROBE_ISOLATION] = isolation,
        [PROBE_OUTLIERS] = outliers,
        [PROBE_SPREAD] = spread,
        [PROBE_GAUSSIAN] = probe_gaussian,
        [PROBE_GAUSSIAN_X] = probe_gaussian_x,
        [PROBE_DENSE_SCALE] = probe_dense_scale,
    };
    probes[r->c->probe](r);
}

bool probe_applies(const target *t, const check_case *c) {
    if (c->layer) {
        return c->probe == PROBE_REALISTIC || c->probe == PROBE_REALISTIC_FEW;
    }
    switch (c->probe) {
    case PROBE_DENSE:
    case PROBE_DENSE_WIDE:
    case PROBE_DENSE_TOP:
    case PROBE_GAUSSIAN:
        return t->contract.accumulate == QC_F32;
    case PROBE_BITS_BIAS:
        return has_option(c, OPTION_BIAS);
    case PROBE_BITS_ZERO:
        return operation_of(t)->format->fractional_zeros && has_option(c, OPTION_ASYMMETRIC);
    default:
        return true;
    }
}
