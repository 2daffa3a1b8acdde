#include "verify/operations/table_probes.h"

#include "base/sizes.h"
#include "base/tensor.h"
#include "verify/operations/orbit.h"

typedef enum filling {
    FILL_ANY,       /* every code */
    FILL_TOP,       /* half of the rows are nearly all one end of the table */
    FILL_POWERS,    /* the codes of 0, 1 and -2 */
    FILL_SCATTERED, /* the code of 0, but for `count` of 1 or -1 at random places */
    FILL_COVERING   /* the same, at places that successive rows take in turn */
} filling;

/* One operand. */
typedef struct side {
    filling filling;
    int64_t count;
    int32_t limit; /* of the table's values, if they are spread */
    int low, high; /* each row's factor is a power of two between these */
    int precision; /* if not 0, it also has a significand of this many bits */

    int32_t levels;
    int32_t values[256];
    float unit;
    code_matrix codes;        /* no data if the operand is dense */
    const qc_tensor *factors; /* for each row; or the dense operand */
} side;

static bool is_integer_product(const target *t) {
    return strcmp(t->suite->op, "gemm_int8") == 0;
}

static int32_t weight_bits(const check_case *c) {
    return c->bits ? c->bits : 4;
}

/* Of the narrowest type that a sum or the bias passes through. */
static int precision(const target *t, const check_case *c) {
    int64_t bits = min_i64(significand_bits(c->dtype), significand_bits(t->contract.accumulate));
    return (int)(case_has(c, WITH_BIAS) ? min_i64(bits, significand_bits(c->scale_dtype)) : bits);
}

bool table_probe_is_exact(const target *t, const check_case *c) {
    switch (c->probe) {
    case DATA_DENSE:
    case DATA_DENSE_TOP:
        return t->contract.accumulate == QC_F32 && c->k <= (1 << 21) >> (weight_bits(c) - 1) &&
               c->k <= 133144;
    case DATA_HIGH_X:
    case DATA_HIGH_SCALE:
        return t->contract.accumulate != QC_F16;
    case DATA_BITS_BIAS:
        return case_has(c, WITH_BIAS);
    default:
        return true;
    }
}

/* A row's sum stays within 2^(p-2) units. Its factor may double that, and the bias adds as much. */
static void plan_sparse(int p, side *sparse, side *full, filling how) {
    sparse->filling = how;
    full->limit = full->levels / 2;
    sparse->count = max_i64(1, min_i64(((int64_t)1 << (p - 2)) / full->limit, 64));
}

/* The sum of magnitudes stays within 2^24, unless the sum is an integer's. */
static void plan_dense(const target *t, const check_case *c, side *x, side *w) {
    bool top = c->probe == DATA_DENSE_TOP;
    int64_t room = top && is_integer_product(t) ? INT32_MAX : (1 << 24) / c->k;
    w->limit = (int32_t)max_i64(min_i64(127, room / 8), w->levels / 2);
    x->limit = (int32_t)min_i64(127, room / w->limit);
    x->filling = w->filling = top ? FILL_TOP : FILL_ANY;
    x->low = w->low = top ? -10 : -8;
    x->high = w->high = top ? -8 : -5;
}

static void plan_bits(const check_case *c, int p, side *x, side *w) {
    x->filling = FILL_SCATTERED;
    x->count = c->probe != DATA_BITS_BIAS;
    w->filling = FILL_POWERS;
    x->precision = c->probe == DATA_BITS_X ? p : 0;
    if (c->probe == DATA_BITS_SCALE) {
        w->precision = (int)min_i64(p, significand_bits(w->factors->dtype));
    }
}

static void move_range(const target *t, const check_case *c, side *x, side *w) {
    bool f16 = c->dtype == QC_F16 || t->contract.accumulate == QC_F16;
    side *moved = c->probe == DATA_LOW_X || c->probe == DATA_HIGH_X ? x : w;
    side *other = moved == x ? w : x;
    if (c->probe == DATA_LOW_X || c->probe == DATA_LOW_SCALE) {
        moved->low = f16 ? -24 : -100;
        other->low = 0;
    } else {
        moved->low = !f16 ? 90 : moved == x ? 14 : 15 - weight_bits(c);
        other->low = -12;
    }
    moved->high = moved->low + 1;
    other->high = other->low + 1;
}

static void plan(const target *t, const check_case *c, side *x, side *w) {
    int p = precision(t, c);
    x->low = -1;
    w->low = -6;
    w->high = -2;
    if (c->probe == DATA_DENSE || c->probe == DATA_DENSE_TOP) {
        plan_dense(t, c, x, w);
    } else if (c->probe >= DATA_BITS_X && c->probe <= DATA_BITS_BIAS) {
        plan_bits(c, p, x, w);
    } else if (c->probe == DATA_GAUSSIAN_X) {
        w->filling = FILL_COVERING;
        w->count = 1;
    } else if (c->probe == DATA_SPARSE_W || c->probe == DATA_OUTLIERS) {
        plan_sparse(p, w, x, FILL_COVERING);
    } else {
        plan_sparse(p, x, w, FILL_SCATTERED);
        /* 8-bit codes in bf16 leave no room for a factor of 2. */
        x->high = w->limit * 4 > 1 << p ? x->low : x->high;
    }
    if (c->probe >= DATA_LOW_X && c->probe <= DATA_HIGH_SCALE) {
        move_range(t, c, x, w);
    }
}

static void make_table(rng *r, side *s) {
    if (s->limit) {
        fill_spread_table(r, s->limit, s->values, s->levels);
        return;
    }
    for (int32_t code = 0; code < s->levels; code++) {
        s->values[code] = code - s->levels / 2;
    }
}

static void put_code(const side *s, int64_t row, int64_t k, int32_t code, float factor) {
    if (s->codes.data) {
        code_set(&s->codes, row, k, code);
    } else {
        tensor_set_float(s->factors, row * s->codes.columns + k,
                         (float)s->values[code] * s->unit * factor);
    }
}

static int32_t draw_code(rng *r, const side *s, int32_t end) {
    static const int32_t powers[] = {0, 1, -2};
    switch (s->filling) {
    case FILL_ANY:
        return (int32_t)rng_below(r, s->levels);
    case FILL_TOP:
        return end >= 0 && rng_below(r, 16) ? end : (int32_t)rng_below(r, s->levels);
    case FILL_POWERS:
        return s->levels / 2 + powers[rng_below(r, 3)];
    default:
        return s->levels / 2;
    }
}

/* `cursor` is the next place of FILL_COVERING. Returns the row's factor, times the unit. */
static float fill_row(rng *r, const side *s, int64_t row, int64_t *cursor) {
    int64_t k = s->codes.columns;
    float size = power_of_two_between(r, s->low, s->high);
    float factor = size * (s->precision ? full_significand(r, s->precision) : 1);
    factor = ldexpf(factor, -ilogbf(s->unit));
    if (s->codes.data) {
        tensor_set_float(s->factors, row, factor);
    }
    int32_t end = rng_bool(r) ? -1 : rng_bool(r) ? 0 : s->levels - 1;
    for (int64_t i = 0; i < k; i++) {
        put_code(s, row, i, draw_code(r, s, end), factor);
    }
    for (int64_t i = 0; i < min_i64(s->count, k); i++) {
        int64_t place = s->filling == FILL_COVERING ? (*cursor)++ % k : telling_index(r, k);
        put_code(s, row, place, s->levels / 2 + (rng_bool(r) ? 1 : -1), factor);
    }
    return size;
}

/* `step` is the least step of the column's sums. */
static float draw_bias(rng *r, const check_case *c, int p, float step) {
    if (c->probe == DATA_BITS_BIAS) {
        float sign = random_sign(r);
        return sign * full_significand(r, p) * step;
    }
    if (c->probe != DATA_SPARSE_X && c->probe != DATA_SPARSE_W && c->probe != DATA_ISOLATION) {
        return 0;
    }
    int64_t room = (int64_t)1 << (min_i64(p, 11) - 1);
    float sign = random_sign(r);
    return sign * (float)rng_between(r, 1, room) * step;
}

static void store_side(const qc_call *call, const side *s, const char *centroids, const char *table,
                       const char *scale) {
    if (tensor_present(qc_input(call, centroids))) {
        store_table(s->values, s->unit, qc_input(call, centroids));
    }
    if (tensor_present(qc_input(call, table))) {
        store_table(s->values, s->unit, qc_input(call, table));
        *(double *)qc_input(call, scale)->data = s->unit;
    }
}

static const qc_tensor *first_present(const qc_call *call, const char *name, const char *other) {
    return qc_input(call, tensor_present(qc_input(call, name)) ? name : other);
}

/* One channel of x is far larger than the rest. Its weight is 0 in every column, so every output
 * rests on values that are small beside their row's largest. */
static void add_outliers(rng *r, const target *t, const check_case *c, const side *x,
                         const side *w) {
    bool f16 = c->dtype == QC_F16 || t->contract.accumulate == QC_F16;
    int64_t channel = rng_below(r, c->k);
    for (int64_t n = 0; n < c->n; n++) {
        put_code(w, n, channel, w->levels / 2, 1);
    }
    for (int64_t m = 0; m < c->m; m++) {
        float sign = random_sign(r);
        tensor_set_float(x->factors, m * c->k + channel, sign * (f16 ? 0x1p15f : 0x1p30f));
    }
}

/* Each column has one weight, a power of two, so y reads x back. No value is so small that it would
 * be subnormal in f16 after that. */
static void fill_gaussian_x(rng *r, int p, const side *x) {
    const float least = 0x1p-7f;
    for (int64_t i = 0, count = qc_tensor_count(x->factors); i < count; i++) {
        float value = rng_gaussian(r);
        value = fabsf(value) < least ? copysignf(least, value) : value;
        int shift = p - 1 - ilogbf(value);
        tensor_set_float(x->factors, i, ldexpf(rintf(ldexpf(value, shift)), -shift));
    }
}

void table_probe_fill(const target *t, const check_case *c, const qc_call *call) {
    rng r = case_rng(c);
    int p = precision(t, c);
    side x = {.levels = 16,
              .unit = power_of_two_between(&r, -3, -1),
              .codes = {qc_input(call, "a_packed")->data, c->m, c->k, 4, 8, PACKED_FLAT},
              .factors = first_present(call, "token_norms", "x")};
    side w = {.levels = 1 << weight_bits(c),
              .unit = power_of_two_between(&r, -3, -1),
              .codes = weight_codes(call),
              .factors = c->bits ? qc_input(call, "row_norms")
                                 : first_present(call, "row_scale", "weight")};
    plan(t, c, &x, &w);
    if (c->probe == DATA_BITS_TABLE) {
        (x.codes.data && c->m % 2 ? &x : &w)->unit *= full_significand(&r, p);
    }
    make_table(&r, &x);
    make_table(&r, &w);
    store_side(call, &x, "a_centroids", "a_table", "a_scale");
    store_side(call, &w, c->bits ? "centroids" : "w_centroids", "w_table", "w_scale");

    const qc_tensor *bias = qc_input(call, "bias");
    int64_t cursor = rng_below(&r, c->k);
    for (int64_t m = 0; m < c->m; m++) {
        fill_row(&r, &x, m, &cursor);
    }
    for (int64_t n = 0; n < c->n; n++) {
        float step = ldexpf(fill_row(&r, &w, n, &cursor), x.low);
        if (bias->data) {
            tensor_set_float(bias, n, draw_bias(&r, c, p, step));
        }
    }
    if (c->probe == DATA_OUTLIERS) {
        add_outliers(&r, t, c, &x, &w);
    }
    if (c->probe == DATA_GAUSSIAN_X) {
        fill_gaussian_x(&r, p, &x);
    }
    if (c->probe == DATA_ISOLATION) {
        tensor_set_float(x.factors, telling_index(&r, qc_tensor_count(x.factors)), NAN);
    }
}
