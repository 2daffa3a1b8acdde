/* The exact sum and the exact norm, against MPFR. */
#include "reference/exact_sum.h"
#include "reference/orbit.h"
#include "tests/support/tensors.h"

#include <float.h>
#include <mpfr.h>

enum {
    AMPLE_BITS = 2000,
    MOST_TERMS = 40
};

static const qc_dtype outputs[] = {QC_F32, QC_F16, QC_BF16};

/* Rounds as IEEE 754 does: to a multiple of the spacing at that magnitude, ties to even. */
static double mpfr_rounded(const mpfr_t value, qc_dtype dtype) {
    if (mpfr_zero_p(value)) {
        return 0;
    }
    long exponent = max_i64(mpfr_get_exp(value) - 1, min_exponent(dtype));
    long spacing = exponent - significand_bits(dtype) + 1;
    mpfr_t steps;
    mpfr_init2(steps, AMPLE_BITS);
    mpfr_mul_2si(steps, value, -spacing, MPFR_RNDN);
    mpfr_roundeven(steps, steps);
    double rounded = ldexp(mpfr_get_d(steps, MPFR_RNDN), (int)spacing);
    mpfr_clear(steps);
    return fabs(rounded) > largest_float(dtype) ? copysign(INFINITY, rounded) : rounded;
}

static void assert_rounds_alike(const exact_sum *sum, const mpfr_t expected) {
    for (size_t i = 0; i < LENGTH(outputs); i++) {
        float ours = round_double(outputs[i], exact_sum_value(sum));
        float theirs = (float)mpfr_rounded(expected, outputs[i]);
        if (f32_bits(ours) != f32_bits(theirs)) {
            ck_abort_msg("%s: %a, not %a", qc_dtype_name(outputs[i]), ours, theirs);
        }
    }
}

/* Few significant bits make ties and cancellation common. */
static float draw(rng *generator, int centre, int spread) {
    int bits = (int)rng_between(generator, 1, 24);
    int exponent = (int)min_i64(centre + rng_between(generator, -spread, spread), 127);
    float magnitude = ldexpf((float)rng_below(generator, 1 << bits), exponent - bits + 1);
    return rng_bool(generator) ? magnitude : -magnitude;
}

static int draw_sum(rng *generator, exact_sum *sum, mpfr_t expected) {
    static const int spreads[] = {0, 3, 30, 150};
    int centre = (int)rng_between(generator, -75, 64);
    int spread = spreads[rng_below(generator, 4)];
    int count = (int)rng_between(generator, 1, MOST_TERMS);
    float a[MOST_TERMS];
    float b[MOST_TERMS];
    mpfr_set_zero(expected, 1);
    for (int i = 0; i < count; i++) {
        bool cancels = i > 0 && rng_below(generator, 3) == 0;
        a[i] = cancels ? -a[i - 1] : draw(generator, centre, spread);
        b[i] = cancels ? b[i - 1] : draw(generator, centre, spread);
        mpfr_add_d(expected, expected, (double)a[i] * b[i], MPFR_RNDN);
    }
    exact_sum_add_products(sum, a, b, count);
    return centre;
}

START_TEST(sums_round_as_mpfr_does) {
    rng generator = rng_seeded(test_seed(), 0);
    mpfr_t expected;
    mpfr_init2(expected, AMPLE_BITS);
    for (int trial = 0; trial < 30000; trial++) {
        exact_sum sum = {0};
        draw_sum(&generator, &sum, expected);
        assert_rounds_alike(&sum, expected);
    }
    mpfr_clear(expected);
}
END_TEST

START_TEST(scaled_sums_with_a_bias_round_as_mpfr_does) {
    rng generator = rng_seeded(test_seed(), 1);
    mpfr_t expected;
    mpfr_init2(expected, AMPLE_BITS);
    for (int trial = 0; trial < 10000; trial++) {
        exact_sum sum = {0};
        int centre = draw_sum(&generator, &sum, expected);
        for (int i = 0; i < 2; i++) {
            float factor = draw(&generator, -centre, trial % 2 ? 3 : 150);
            exact_sum_multiply(&sum, factor);
            mpfr_mul_d(expected, expected, factor, MPFR_RNDN);
        }
        /* What is left after a cancelling bias shows the low bits. */
        float bias = -mpfr_get_flt(expected, MPFR_RNDZ);
        exact_sum_add(&sum, bias);
        mpfr_add_d(expected, expected, bias, MPFR_RNDN);
        assert_rounds_alike(&sum, expected);
    }
    mpfr_clear(expected);
}
END_TEST

START_TEST(a_tie_is_broken_by_a_term_at_any_distance) {
    for (int exponent = -25; exponent >= -690; exponent--) {
        for (int sign = -1; sign <= 1; sign += 2) {
            exact_sum sum = {0};
            exact_sum_add(&sum, 1 + 0x1p-24);
            exact_sum_add(&sum, ldexp(sign, exponent));
            ck_assert((float)exact_sum_value(&sum) == (sign > 0 ? 1 + 0x1p-23f : 1));
        }
    }
}
END_TEST

START_TEST(the_extreme_products_of_four_values_fit) {
    const float extremes[] = {FLT_TRUE_MIN, FLT_MAX};
    for (size_t i = 0; i < LENGTH(extremes); i++) {
        exact_sum sum = {0};
        exact_sum_add_products(&sum, &extremes[i], &extremes[i], 1);
        exact_sum_multiply(&sum, extremes[i]);
        exact_sum_multiply(&sum, -extremes[i]);
        ck_assert_double_eq_tol(exact_sum_value(&sum) / pow(extremes[i], 4), -1, 1e-15);
    }
}
END_TEST

static double sum_of(double a, double b, float factor) {
    exact_sum sum = {0};
    exact_sum_add(&sum, a);
    exact_sum_add(&sum, b);
    exact_sum_multiply(&sum, factor);
    return exact_sum_value(&sum);
}

START_TEST(non_finite_terms_follow_ieee_754) {
    ck_assert(sum_of(INFINITY, -1e100, 1) == INFINITY);
    ck_assert(sum_of(-INFINITY, -INFINITY, 1) == -INFINITY);
    ck_assert(isnan(sum_of(INFINITY, -INFINITY, 1)));
    ck_assert(isnan(sum_of(NAN, 1, 1)));
    ck_assert(sum_of(1, -2, INFINITY) == -INFINITY);
    ck_assert(isnan(sum_of(1, -1, INFINITY)));
    ck_assert(isnan(sum_of(INFINITY, 1, 0)));
}
END_TEST

START_TEST(an_exact_zero_is_positive) {
    ck_assert(!signbit(sum_of(-0.0, -0.0, 1)));
    ck_assert(!signbit(sum_of(3, -3, -1)));
    ck_assert(!signbit(sum_of(-3, 1, 0)));
}
END_TEST

START_TEST(pending_carries_are_settled_before_a_digit_overflows) {
    exact_sum sum = {.terms_since_carry = (1 << 30) - 2};
    exact_sum_add(&sum, 0xffffffff);
    exact_sum_add(&sum, 0xffffffff);
    ck_assert_int_eq(sum.terms_since_carry, 0);
    ck_assert(exact_sum_value(&sum) == 2.0 * 0xffffffff);
}
END_TEST

static void assert_norm_as_mpfr(const float *x, int count) {
    mpfr_t root;
    mpfr_init2(root, AMPLE_BITS);
    mpfr_set_zero(root, 1);
    for (int i = 0; i < count; i++) {
        mpfr_add_d(root, root, (double)x[i] * x[i], MPFR_RNDN);
    }
    mpfr_sqrt(root, root, MPFR_RNDN);
    if (orbit_norm(x, count) != mpfr_rounded(root, QC_F32)) {
        ck_abort_msg("%a, not %a", orbit_norm(x, count), mpfr_rounded(root, QC_F32));
    }
    mpfr_clear(root);
}

START_TEST(norms_round_as_mpfr_does) {
    rng generator = rng_seeded(test_seed(), 2);
    for (int trial = 0; trial < 5000; trial++) {
        float x[8];
        int centre = (int)rng_between(&generator, -149, 127);
        for (size_t i = 0; i < LENGTH(x); i++) {
            x[i] = draw(&generator, centre, trial % 30);
        }
        assert_norm_as_mpfr(x, LENGTH(x));
    }
}
END_TEST

/* Squares are added greedily until their sum is just below, then just above, a tie's square. */
START_TEST(norms_beside_a_tie_round_as_mpfr_does) {
    rng generator = rng_seeded(test_seed(), 3);
    for (int trial = 0; trial < 2000; trial++) {
        double tie = (double)rng_between(&generator, 1 << 23, (1 << 24) - 1) + 0.5;
        double rest = tie * tie;
        float x[5];
        for (int i = 0; i < 4; i++) {
            x[i] = nextafterf((float)sqrt(rest), 0);
            rest -= (double)x[i] * x[i];
            assert_norm_as_mpfr(x, i + 1);
        }
        x[4] = (float)sqrt(rest) * 1.001f;
        assert_norm_as_mpfr(x, 5);
    }
}
END_TEST

START_TEST(the_last_bit_of_a_term_counts) {
    exact_sum sum = {0};
    exact_sum_add(&sum, 1 + 0x1p-52);
    exact_sum_add(&sum, -1);
    ck_assert_double_eq(exact_sum_value(&sum), 0x1p-52);
}
END_TEST

int main(void) {
    return RUN_TESTS(sums_round_as_mpfr_does, scaled_sums_with_a_bias_round_as_mpfr_does,
                     a_tie_is_broken_by_a_term_at_any_distance,
                     the_extreme_products_of_four_values_fit, non_finite_terms_follow_ieee_754,
                     an_exact_zero_is_positive, the_last_bit_of_a_term_counts,
                     pending_carries_are_settled_before_a_digit_overflows, norms_round_as_mpfr_does,
                     norms_beside_a_tie_round_as_mpfr_does);
}
