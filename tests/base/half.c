#include "base/half.h"
#include "tests/support/suite.h"

#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

static const qc_dtype halves[] = {QC_F16, QC_BF16};

static int infinity_bits(qc_dtype dtype) {
    return dtype == QC_F16 ? 0x7c00 : 0x7f80;
}

/* IEEE 754's definition. The bits of infinity give the power of two that would come next. */
static double defined_magnitude(qc_dtype dtype, int bits) {
    int fraction_bits = dtype == QC_F16 ? 10 : 7;
    int bias = dtype == QC_F16 ? 15 : 127;
    int exponent = bits >> fraction_bits;
    int fraction = bits % (1 << fraction_bits);
    return exponent ? ldexp((1 << fraction_bits) + fraction, exponent - bias - fraction_bits)
                    : ldexp(fraction, 1 - bias - fraction_bits);
}

static float widened(qc_dtype dtype, int bits) {
    uint16_t stored[2] = {(uint16_t)bits};
    return load_float(stored, dtype, 0);
}

static int narrowed(qc_dtype dtype, float value) {
    uint16_t stored[2];
    store_float(stored, dtype, 0, value);
    return stored[0];
}

START_TEST(every_value_widens_to_its_definition_and_back) {
    for (int t = 0; t < 2; t++) {
        qc_dtype dtype = halves[t];
        for (int bits = 0; bits < 0x10000; bits++) {
            int magnitude = bits & 0x7fff;
            float wide = widened(dtype, bits);
            if (magnitude > infinity_bits(dtype)) {
                ck_assert(isnan(wide) && isnan(round_float(dtype, wide)));
                continue;
            }
            double expected =
                magnitude == infinity_bits(dtype) ? INFINITY : defined_magnitude(dtype, magnitude);
            if (fabsf(wide) != expected || !signbit(wide) != !(bits >> 15) ||
                narrowed(dtype, wide) != bits) {
                ck_abort_msg("%s 0x%04x gave %a", qc_dtype_name(dtype), bits, wide);
            }
        }
        ck_assert(largest_float(dtype) == defined_magnitude(dtype, infinity_bits(dtype) - 1));
        ck_assert(ldexp(1, min_exponent(dtype) - significand_bits(dtype) + 1) ==
                  defined_magnitude(dtype, 1));
    }
}
END_TEST

START_TEST(every_tie_rounds_to_even_and_its_neighbours_to_nearest) {
    for (int t = 0; t < 2; t++) {
        qc_dtype dtype = halves[t];
        for (int low = 0; low < infinity_bits(dtype); low++) {
            float tie = (defined_magnitude(dtype, low) + defined_magnitude(dtype, low + 1)) / 2;
            if (narrowed(dtype, tie) != low + (low & 1) ||
                narrowed(dtype, -tie) != (0x8000 | (low + (low & 1))) ||
                narrowed(dtype, nextafterf(tie, 0)) != low ||
                narrowed(dtype, nextafterf(tie, INFINITY)) != low + 1) {
                ck_abort_msg("%s: wrong near %a", qc_dtype_name(dtype), tie);
            }
        }
    }
}
END_TEST

START_TEST(a_double_beside_a_tie_is_rounded_once) {
    for (int t = 0; t < 2; t++) {
        qc_dtype dtype = halves[t];
        for (int low = 0; low < infinity_bits(dtype); low++) {
            double tie = (defined_magnitude(dtype, low) + defined_magnitude(dtype, low + 1)) / 2;
            if (round_double(dtype, nextafter(tie, 0)) != widened(dtype, low) ||
                round_double(dtype, -nextafter(tie, INFINITY)) != -widened(dtype, low + 1)) {
                ck_abort_msg("%s: wrong near %a", qc_dtype_name(dtype), tie);
            }
        }
        ck_assert(round_double(dtype, 1e300) == INFINITY);
        ck_assert(round_double(dtype, 1e-300) == 0);
    }
}
END_TEST

START_TEST(a_nan_with_only_low_payload_bits_stays_a_nan) {
    ck_assert(isnan(round_float(QC_BF16, f32_from_bits(0x7f800001))));
    ck_assert(isnan(round_float(QC_F16, f32_from_bits(0xff800001))));
}
END_TEST

START_TEST(another_dtype_is_never_decoded_as_a_number) {
    const uint16_t ones[4] = {0x3f80, 0x3f80, 0x3f80, 0x3f80}; /* in bf16 */
    for (qc_dtype dtype = QC_NONE; dtype <= QC_I64; dtype++) {
        bool refused = dtype != QC_F32 && dtype != QC_F16 && dtype != QC_BF16;
        ck_assert((isnan(load_float(ones, dtype, 0)) != 0) == refused);
        ck_assert((isnan(round_float(dtype, 1)) != 0) == refused);
        ck_assert((isnan(round_double(dtype, 1)) != 0) == refused);
        ck_assert((isnan(largest_float(dtype)) != 0) == refused);
    }
}
END_TEST

static int store_one(qc_dtype dtype) {
    return narrowed(dtype, 1);
}

static bool aborts(int (*function)(qc_dtype), qc_dtype dtype) {
    pid_t child = fork();
    if (child == 0) {
        setrlimit(RLIMIT_CORE, &(struct rlimit){0});
        close(STDERR_FILENO);
        _exit(function(dtype) == 0);
    }
    int status = 0;
    ck_assert(child > 0 && waitpid(child, &status, 0) == child);
    return WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT;
}

START_TEST(another_dtype_fails_an_assertion_where_no_nan_can_show_it) {
#ifdef NDEBUG
    SKIP_TEST("this build has no assertions");
#endif
    int (*const functions[])(qc_dtype) = {store_one, significand_bits, min_exponent};
    for (size_t i = 0; i < sizeof functions / sizeof *functions; i++) {
        ck_assert(aborts(functions[i], QC_NONE) && aborts(functions[i], QC_I32));
        ck_assert(!aborts(functions[i], QC_BF16));
    }
}
END_TEST

int main(void) {
    return RUN_TESTS(every_value_widens_to_its_definition_and_back,
                     every_tie_rounds_to_even_and_its_neighbours_to_nearest,
                     a_double_beside_a_tie_is_rounded_once,
                     a_nan_with_only_low_payload_bits_stays_a_nan,
                     another_dtype_is_never_decoded_as_a_number,
                     another_dtype_fails_an_assertion_where_no_nan_can_show_it);
}
