/* Decoders of the float, table and GGUF formats, written from the formats' pages. Each has one
 * flaw, or none. They fill a column with each weight's level as its `code`, its whole scale as its
 * `scale`, and the minimum to subtract as its `zero`. */
#ifndef TESTS_SPECIMENS_DECODERS_H
#define TESTS_SPECIMENS_DECODERS_H

#include "tests/specimens/product.h"

typedef enum decoder_flaw {
    NO_FLAW,
    /* Of any format that has the part. */
    NIBBLES_IN_OTHER_ORDER,
    ONE_WRONG_LEVEL,
    SUBNORMAL_CODES_FLUSHED,
    SUBNORMAL_SCALES_FLUSHED,
    SCALES_SWIZZLED,
    GROUPS_TWICE_AS_LONG,
    /* E4M3 */
    READ_AS_FNUZ,
    READ_AS_E5M2,
    TOP_EXPONENT_INFINITE,
    CLIPPED_TO_240,
    /* FP8's grid of scales */
    GRID_TRANSPOSED,
    GRID_WIDTH_FLOORED,
    BLOCK_SIZE_INFERRED,
    SLICES_SHARE_SCALES,
    SCALE_DIVIDES,
    SCALE_IN_BF16,
    /* MX */
    BIAS_OF_128,
    EXPONENT_SHIFTED_IN,
    BYTE_255_INFINITE,
    EXPONENT_SIGNED,
    EXPONENT_IN_F16,
    SCALE_ROWS_PADDED,
    SCALE_TAIL_UNMASKED,
    /* NVFP4 */
    TENSOR_SCALE_LEFT_OUT,
    TENSOR_SCALE_DIVIDES,
    TENSOR_SCALE_TWICE,
    NARROW_PATH_RAW_SCALES,
    SCALE_LOSES_LAST_BIT,
    /* NF4 */
    OTHER_TABLE,
    TABLE_TO_FOUR_PLACES,
    BLOCKS_RESTART_IN_EACH_ROW,
    BLOCKS_OF_64,
    /* GGUF */
    OFFSET_LEFT_ON,
    MIN_SIGN,
    SCALE_AS_BF16,
    BYTES_UNSIGNED,
    EXPONENT_NOT_HALVED,
    HIGH_PLANE_TRANSPOSED,
    HIGH_BITS_INVERTED,
    HIGH_BITS_NOT_ADVANCED,
    HIGH_BITS_OFF_BY_FOUR,
    SCALE_OFFSET_LEFT_ON,
    SCALE_HIGH_BITS_LOST,
    SCALE_HIGH_BITS_OF_MIN,
    SIX_BITS_UNMASKED,
    SCALE_AND_MIN_SWAPPED,
    SCALES_AS_ONE_STREAM,
    SUPER_SCALE_FOR_MIN,
    FIRST_SUPER_SCALE,
    SCALES_MULTIPLIED_IN_F16,
    TABLE_LEFT_OUT
} decoder_flaw;

void read_float_format(const column *c, int flaw);
void read_gguf(const column *c, int flaw);
/* Either of them, by the call's format. */
void read_any_column(const column *c, int flaw);
void scale_and_subtract(const column *c);

/* `dequantize`, whose context is a product_steps. */
qc_status run_decoder(const qc_call *call, qc_error *error);

extern const float E2M1[16], NF4[16];
float from_e4m3(uint8_t byte, decoder_flaw its);

/* clang-format off */
#define IN(type) .dtypes = QC_BIT(QC_##type)
#define DECODED(its) .read_column = read_any_column, .flaw = (its)
#define GEMM(format_name, declared, its) \
    SLOW_PRODUCT(format_name, "gemm", AND(declared), DECODED(its), .dequantize = scale_and_subtract)
#define DEQUANTIZE(format_name, declared, its) \
    {.format = (format_name), .op = "dequantize", .contract = {declared}, \
     .supports = takes_small_sizes, .run = run_decoder, \
     .context = &(product_steps){DECODED(its)}}
/* clang-format on */

#endif
