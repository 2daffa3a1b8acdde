/* The specimens of the float, table and GGUF formats, as a plug-in of their own. */
#include "base/sizes.h"
#include "tests/specimens/block_quantizers.h"

/* With 32 rows or more, tiles of 32 inputs run on into the next row of x. */
static float overrun_last_tile(const column *c, int64_t m) {
    float sum = plain_sum(c, m);
    bool overruns = c->call->m >= 32 && c->k % 32 == 16 && m + 1 < c->call->m;
    return overruns ? sum + dot(x_row(c, m + 1), c->weight, 16) : sum;
}

/* clang-format off */
#define WITH(format_name, declared, ...) \
    SLOW_PRODUCT(format_name, "gemm", AND(declared), DECODED(NO_FLAW), __VA_ARGS__)
/* clang-format on */

static const specimen faulty_fp8[] = {
    {"fp8-read-as-fnuz", "code-type exponent-bias", "", GEMM("fp8", IN(BF16), READ_AS_FNUZ)},
    {"fp8-read-as-e5m2", "code-type", "", GEMM("fp8", IN(BF16), READ_AS_E5M2)},
    {"fp8-subnormals-flushed", "flush-to-zero", "", GEMM("fp8", IN(F16), SUBNORMAL_CODES_FLUSHED)},
    {"fp8-clipped-to-240", "code-value clipping", "", GEMM("fp8", IN(BF16), CLIPPED_TO_240)},
    {"fp8-grid-transposed", "scales-transposed", "", GEMM("fp8", IN(BF16), GRID_TRANSPOSED)},
    {"fp8-grid-width-floored", "scale-stride", "k-not-multiple",
     GEMM("fp8", IN(BF16), GRID_WIDTH_FLOORED)},
    {"fp8-block-size-inferred", "block-shape", "n-not-multiple",
     GEMM("fp8", IN(BF16), BLOCK_SIZE_INFERRED)},
    {"fp8-slices-share-scales", "group-index", "k-above",
     GEMM("fp8", IN(BF16), SLICES_SHARE_SCALES)},
    {"fp8-scale-divides", "scale-misapplied", "", GEMM("fp8", IN(BF16), SCALE_DIVIDES)},
    {"fp8-f32-scales-narrowed", "detour", "",
     GEMM("fp8", AND(IN(BF16), .f32_scales = true), SCALE_IN_BF16)},
    {"fp8-dequantize-has-infinity", "code-type", "",
     DEQUANTIZE("fp8", IN(F32), TOP_EXPONENT_INFINITE)},
    {"fp8-quantize-over-240", "scale-steps", "", QUANTIZE("fp8", DIVISOR_OF_240)},
    {"fp8-quantize-zeros-give-nan", "scale-floor", "", QUANTIZE("fp8", ZEROS_GIVE_NAN)},
    {"fp8-quantize-reciprocal", "reciprocal", "", QUANTIZE("fp8", TIMES_RECIPROCAL)},
    {NULL}};

static const specimen faulty_mx[] = {
    {"mx-bias-of-128", "exponent-bias", "", GEMM("mxfp4", IN(BF16), BIAS_OF_128)},
    {"mx-high-nibble-first", "code-order", "", GEMM("mxfp4", IN(BF16), NIBBLES_IN_OTHER_ORDER)},
    {"mx-half-flushed", "code-value flush-to-zero", "",
     GEMM("mxfp4", IN(F16), SUBNORMAL_CODES_FLUSHED)},
    {"mx-exponent-signed", "scale-sign", "", GEMM("mxfp8", IN(BF16), EXPONENT_SIGNED)},
    {"mx-scale-in-f16", "detour", "", GEMM("mxfp4", IN(BF16), EXPONENT_IN_F16)},
    {"mx-scale-rows-padded", "scale-stride", "k-not-multiple",
     GEMM("mxfp4", IN(BF16), SCALE_ROWS_PADDED)},
    {"mx-scale-tail-unmasked", "padding-times-zero",
     "reads-padding out-of-bounds nan k-not-multiple",
     GEMM("mxfp4", IN(BF16), SCALE_TAIL_UNMASKED)},
    {"mx-dequantize-byte-0", "flush-to-zero", "",
     DEQUANTIZE("mxfp4", AND(IN(F32), .complete = true), EXPONENT_SHIFTED_IN)},
    {"mx-dequantize-byte-255", "scale-value", "nan-lost",
     DEQUANTIZE("mxfp8", AND(IN(F32), .complete = true), BYTE_255_INFINITE)},
    {"mx-quantize-rule-up", "scale-rule", "", QUANTIZE("mxfp4", EXPONENT_ROUNDED_UP)},
    {"mx-quantize-ties-away", "tie-rule", "", QUANTIZE("mxfp4", OTHER_TIES)},
    {"mx-quantize-no-saturation", "clamp-range", "", QUANTIZE("mxfp8", NO_SATURATION)},
    {NULL}};

static const specimen faulty_nvfp4[] = {
    {"nvfp4-tensor-scale-left-out", "scale-misapplied", "",
     GEMM("nvfp4", IN(BF16), TENSOR_SCALE_LEFT_OUT)},
    {"nvfp4-tensor-scale-divides", "scale-misapplied", "",
     GEMM("nvfp4", IN(BF16), TENSOR_SCALE_DIVIDES)},
    {"nvfp4-tensor-scale-twice", "scale-misapplied", "",
     GEMM("nvfp4", IN(F16), TENSOR_SCALE_TWICE)},
    {"nvfp4-scales-swizzled", "scales-swizzled", "", GEMM("nvfp4", IN(BF16), SCALES_SWIZZLED)},
    {"nvfp4-groups-of-32", "group-index", "", GEMM("nvfp4", IN(BF16), GROUPS_TWICE_AS_LONG)},
    {"nvfp4-subnormal-scales-flushed", "flush-to-zero", "",
     GEMM("nvfp4", IN(BF16), SUBNORMAL_SCALES_FLUSHED)},
    {"nvfp4-scale-loses-last-bit", "scale-value", "", GEMM("nvfp4", IN(F16), SCALE_LOSES_LAST_BIT)},
    {"nvfp4-narrow-path-raw-scales", "scale-type", "m-below n-below k-above",
     GEMM("nvfp4", IN(BF16), NARROW_PATH_RAW_SCALES)},
    {"nvfp4-last-tile-overruns", "k-tail-overrun row-leak", "m-above k-not-multiple",
     WITH("nvfp4", IN(BF16), .dequantize = scale_and_subtract, .sum = overrun_last_tile)},
    {"nvfp4-quantize-least-scale", "scale-floor", "", QUANTIZE("nvfp4", LEAST_SCALE_IS_NORMAL)},
    {"nvfp4-quantize-inverse", "scale-misapplied", "",
     QUANTIZE("nvfp4", STORES_INVERSE_TENSOR_SCALE)},
    {NULL}};

static const specimen faulty_nf4[] = {
    {"nf4-low-nibble-first", "code-order", "", GEMM("nf4", IN(BF16), NIBBLES_IN_OTHER_ORDER)},
    {"nf4-other-table", "code-table", "", GEMM("nf4", IN(F16), OTHER_TABLE)},
    {"nf4-one-wrong-level", "code-value", "one-code", GEMM("nf4", IN(BF16), ONE_WRONG_LEVEL)},
    {"nf4-table-to-four-places", "code-table detour", "",
     GEMM("nf4", IN(F32), TABLE_TO_FOUR_PLACES)},
    {"nf4-blocks-restart", "group-index", "k-not-multiple",
     GEMM("nf4", IN(BF16), BLOCKS_RESTART_IN_EACH_ROW)},
    {"nf4-dequantize-blocks-of-64", "group-index", "", DEQUANTIZE("nf4", IN(F16), BLOCKS_OF_64)},
    {"nf4-quantize-ties-up", "tie-rule", "only-dtype", QUANTIZE("nf4", OTHER_TIES)},
    {"nf4-quantize-lacks-abs", "group-range", "", QUANTIZE("nf4", MAXIMUM_LACKS_ABS)},
    {NULL}};

static const specimen faulty_simple_gguf[] = {
    {"q4_0-nibbles-in-pairs", "code-order", "", GEMM("q4_0", IN(F32), NIBBLES_IN_OTHER_ORDER)},
    {"q4_0-offset-left-on", "code-offset", "", GEMM("q4_0", IN(F32), OFFSET_LEFT_ON)},
    {"q4_0-subnormal-scales-flushed", "flush-to-zero", "",
     GEMM("q4_0", IN(F32), SUBNORMAL_SCALES_FLUSHED)},
    {"q4_1-min-subtracted", "min-misapplied", "", GEMM("q4_1", IN(F32), MIN_SIGN)},
    {"q5_0-fifth-bits-off-by-four", "high-bits", "", GEMM("q5_0", IN(F32), HIGH_BITS_OFF_BY_FOUR)},
    {"q5_1-dequantize-as-bf16", "scale-type", "", DEQUANTIZE("q5_1", IN(F32), SCALE_AS_BF16)},
    {"q8_0-bytes-unsigned", "code-sign", "", GEMM("q8_0", IN(F32), BYTES_UNSIGNED)},
    {"gguf_mxfp4-not-halved", "exponent-bias", "",
     GEMM("gguf_mxfp4", IN(F32), EXPONENT_NOT_HALVED)},
    {"q4_0-quantize-peak-loses-sign", "group-range", "", QUANTIZE("q4_0", PEAK_LOSES_SIGN)},
    {"q4_0-quantize-fused", "rounding-steps", "", QUANTIZE("q4_0", FUSES_MULTIPLY_ADD)},
    {"q8_0-quantize-ties-to-even", "tie-rule", "", QUANTIZE("q8_0", OTHER_TIES)},
    {"q8_0-quantize-rounded-scale", "stored-scale", "", QUANTIZE("q8_0", CODES_FROM_ROUNDED_SCALE)},
    {"q8_0-quantize-skips-last", "group-range", "", QUANTIZE("q8_0", MAXIMUM_SKIPS_LAST)},
    {NULL}};

static const specimen faulty_k_quants[] = {
    {"q2_k-scale-and-min-swapped", "scale-min-swapped", "",
     GEMM("q2_k", IN(F32), SCALE_AND_MIN_SWAPPED)},
    {"q3_k-high-plane-transposed", "high-bits", "", GEMM("q3_k", IN(F32), HIGH_PLANE_TRANSPOSED)},
    {"q3_k-high-bits-inverted", "high-bits", "", GEMM("q3_k", IN(F16), HIGH_BITS_INVERTED)},
    {"q3_k-scale-offset-left-on", "scale-sign scale-offset", "",
     GEMM("q3_k", IN(F32), SCALE_OFFSET_LEFT_ON)},
    {"q4_k-scale-high-bits-of-min", "scale-bits", "",
     GEMM("q4_k", IN(F32), SCALE_HIGH_BITS_OF_MIN)},
    {"q4_k-six-bits-unmasked", "scale-bits", "", GEMM("q4_k", IN(F32), SIX_BITS_UNMASKED)},
    {"q4_k-scales-as-one-stream", "group-scale scale-bits", "",
     GEMM("q4_k", IN(F32), SCALES_AS_ONE_STREAM)},
    {"q4_k-min-added", "min-misapplied", "", GEMM("q4_k", IN(BF16), MIN_SIGN)},
    {"q4_k-dequantize-in-f16", "detour", "", DEQUANTIZE("q4_k", IN(F32), SCALES_MULTIPLIED_IN_F16)},
    {"q5_k-high-bits-not-advanced", "high-bits", "", GEMM("q5_k", IN(F32), HIGH_BITS_NOT_ADVANCED)},
    {"q5_k-super-scale-for-min", "scale-min-swapped", "",
     GEMM("q5_k", IN(F32), SUPER_SCALE_FOR_MIN)},
    {"q6_k-scales-unsigned", "scale-sign", "", GEMM("q6_k", IN(F32), BYTES_UNSIGNED)},
    {NULL}};

static const specimen faulty_iq[] = {
    {"iq4_nl-one-wrong-level", "code-value", "one-code", GEMM("iq4_nl", IN(F32), ONE_WRONG_LEVEL)},
    {"iq4_nl-table-unsigned", "table-sign", "", GEMM("iq4_nl", IN(F32), BYTES_UNSIGNED)},
    {"iq4_nl-table-left-out", "code-table", "", GEMM("iq4_nl", IN(F16), TABLE_LEFT_OUT)},
    {"iq4_xs-scale-high-bits-lost", "scale-bits", "",
     GEMM("iq4_xs", IN(F32), SCALE_HIGH_BITS_LOST)},
    {"iq4_xs-first-super-scale", "group-index", "k-above",
     GEMM("iq4_xs", IN(F32), FIRST_SUPER_SCALE)},
    {NULL}};

/* The liberties that the contract allows */

static void round_table(const column *c) {
    EACH(k) {
        c->weight[k] = narrow(c, narrow(c, c->code[k]) * narrow(c, c->scale[k]));
    }
}

static void round_through_f16(const column *c) {
    EACH(k) {
        c->weight[k] = narrow(c, round_float(QC_F16, c->code[k]) * c->scale[k]);
    }
}

static void round_each_product(const column *c) {
    EACH(k) {
        float scaled = narrow(c, c->code[k] * narrow(c, c->scale[k]));
        c->weight[k] = narrow(c, scaled - narrow(c, c->zero[k]));
    }
}

static float scale_each_sum(const column *c, int64_t m) {
    const float *x = x_row(c, m);
    float total = 0;
    for (int64_t start = 0; start < c->k; start += c->call->group_size) {
        int64_t count = min_i64(c->call->group_size, c->k - start);
        float x_sum = 0;
        for (int64_t k = start; c->zero[start] != 0 && k < start + count; k++) {
            x_sum += x[k];
        }
        total += dot(x + start, c->code + start, count) * c->scale[start] - c->zero[start] * x_sum;
    }
    return total;
}

static float apply_tensor_scale(const column *c, int64_t m, float sum) {
    (void)m;
    return sum * tensor_float(qc_input(c->call, "tensor_scale"), 0) + c->bias;
}

static const specimen sound_formats[] = {
    {"fp8-gemm", .kernel = GEMM("fp8", AND(IN(BF16), .f32_scales = true), NO_FLAW)},
    {"fp8-scaled-sums", .kernel = WITH("fp8", IN(F16), .sum = scale_each_sum)},
    {"fp8-weights-in-x-type", .kernel = WITH("fp8", IN(BF16), .dequantize = round_table)},
    {"mxfp4-weights-in-x-type", .kernel = WITH("mxfp4", IN(F16), .dequantize = round_table)},
    {"mxfp8-scaled-sums", .kernel = WITH("mxfp8", IN(BF16), .sum = scale_each_sum)},
    {"nvfp4-scales-in-x-type", .kernel = WITH("nvfp4", IN(BF16), .dequantize = round_table)},
    {"nvfp4-tensor-scale-last",
     .kernel = SLOW_PRODUCT("nvfp4", "gemm", IN(F16), DECODED(TENSOR_SCALE_LEFT_OUT),
                            .finish = apply_tensor_scale)},
    {"nf4-table-in-x-type", .kernel = WITH("nf4", IN(F16), .dequantize = round_table)},
    {"nf4-table-through-f16", .kernel = WITH("nf4", IN(BF16), .dequantize = round_through_f16)},
    {"nf4-fp4-table", .kernel = GEMM("nf4", AND(IN(F32), .quant_type = "fp4"), NO_FLAW)},
    {"q4_0-gemm", .kernel = GEMM("q4_0", IN(F32), NO_FLAW)},
    {"q5_1-min-times-sum-of-x", .kernel = WITH("q5_1", IN(F32), .sum = scale_each_sum)},
    {"q2_k-min-times-sum-of-x", .kernel = WITH("q2_k", IN(F32), .sum = scale_each_sum)},
    {"q4_k-products-in-x-type", .kernel = WITH("q4_k", IN(F16), .dequantize = round_each_product)},
    {"q6_k-products-in-x-type", .kernel = WITH("q6_k", IN(BF16), .dequantize = round_each_product)},
    {"iq4_xs-scaled-sums", .kernel = WITH("iq4_xs", IN(F32), .sum = scale_each_sum)},
    {"mxfp8-dequantize", .kernel = DEQUANTIZE("mxfp8", AND(IN(F32), .complete = true), NO_FLAW)},
    {"q3_k-dequantize", .kernel = DEQUANTIZE("q3_k", IN(F32), NO_FLAW)},
    {"fp8-quantize", .kernel = QUANTIZE("fp8", QUANTIZES_RIGHTLY)},
    {"mxfp4-quantize", .kernel = QUANTIZE("mxfp4", QUANTIZES_RIGHTLY)},
    {"nvfp4-quantize", .kernel = QUANTIZE("nvfp4", QUANTIZES_RIGHTLY)},
    {"nf4-quantize", .kernel = QUANTIZE("nf4", QUANTIZES_RIGHTLY)},
    {"q4_0-quantize", .kernel = QUANTIZE("q4_0", QUANTIZES_RIGHTLY)},
    {"q8_0-quantize", .kernel = QUANTIZE("q8_0", QUANTIZES_RIGHTLY)},
    {NULL}};

const char specimen_device[] = "cpu";
const specimen *const faulty_specimens[] = {
    faulty_fp8,         faulty_mx,       faulty_nvfp4, faulty_nf4,
    faulty_simple_gguf, faulty_k_quants, faulty_iq,    NULL};
const specimen *const sound_specimens[] = {sound_formats, NULL};

const qc_backend *qc_plugin(void) {
    return chosen_specimen();
}
