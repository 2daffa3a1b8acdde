/* Quantizers of the float, table and GGUF formats, written from the formats' pages. Each has one
 * flaw, or none. */
#ifndef TESTS_SPECIMENS_BLOCK_QUANTIZERS_H
#define TESTS_SPECIMENS_BLOCK_QUANTIZERS_H

#include "tests/specimens/decoders.h"

typedef enum quantizer_flaw {
    QUANTIZES_RIGHTLY,
    MAXIMUM_LACKS_ABS,
    MAXIMUM_SKIPS_LAST,
    OTHER_TIES,
    CODES_TRUNCATED,
    NO_SATURATION,
    DIVISOR_OF_240,
    ZEROS_GIVE_NAN,
    TIMES_RECIPROCAL,
    EXPONENT_ROUNDED_UP,
    LEAST_SCALE_IS_NORMAL,
    STORES_INVERSE_TENSOR_SCALE,
    PEAK_LOSES_SIGN,
    FUSES_MULTIPLY_ADD,
    CODES_FROM_ROUNDED_SCALE
} quantizer_flaw;

/* The nearest code, with ties to even, unless the flaw says otherwise. */
uint8_t to_e4m3(float value, quantizer_flaw its);
uint8_t to_e2m1(float value, quantizer_flaw its);

/* Its context is its flaw. */
qc_status run_block_quantizer(const qc_call *call, qc_error *error);

/* clang-format off */
#define QUANTIZE(format_name, its) \
    {.format = (format_name), .op = "quantize", .supports = takes_small_sizes, \
     .run = run_block_quantizer, .context = &(quantizer_flaw){its}}
/* clang-format on */

#endif
