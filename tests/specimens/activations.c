/* The specimens that quantize x or take it quantized, as a plug-in of their own. */
#include "base/sizes.h"
#include "tests/specimens/x_kernels.h"

/* Sums of integers */

static float x_scale(const column *c, int64_t m, int64_t k) {
    return quantized.scale[m * c->k + k];
}

static int32_t x_level(const column *c, int64_t m, int64_t k) {
    float level = quantized.level[m * c->k + k];
    return isnan(level) ? 0 : (int32_t)level;
}

static int32_t x_zero(const column *c, int64_t m, int64_t k) {
    return (int32_t)quantized.zero[m * c->k + k];
}

typedef enum integer_habit {
    SUMS_IN_32_BITS,
    SATURATES_PAIRS,
    SATURATES_SHIFTED_PAIRS,
    WRAPS_AT_16_BITS,
    CORRECTS_WITH_STORED_CODES
} integer_habit;

/* The weights are whole: their `zero` is a zero point, or 0. */
static float sum_integers(const column *c, int64_t m, integer_habit habit) {
    int32_t shift = habit == SATURATES_SHIFTED_PAIRS ? 128 : 0;
    bool saturates = habit == SATURATES_PAIRS || habit == SATURATES_SHIFTED_PAIRS;
    float total = 0;
    for (int64_t start = 0, k = 0; start < c->k; start = k) {
        int32_t sum = 0, pair = 0, correction = 0;
        for (; k < c->k && c->group[k] == c->group[start] &&
               (k == start || (x_scale(c, m, k) == x_scale(c, m, start) &&
                               x_zero(c, m, k) == x_zero(c, m, start) && k % 32 != 0));
             k++) {
            int32_t weight = (int32_t)(c->code[k] - c->zero[k]);
            pair += (x_level(c, m, k) + shift) * weight;
            correction += habit == CORRECTS_WITH_STORED_CODES ? (int32_t)c->code[k] : weight;
            if (k % 2) {
                sum += saturates ? (int32_t)max_i64(min_i64(pair, INT16_MAX), INT16_MIN) : pair;
                pair = 0;
            }
        }
        sum = habit == WRAPS_AT_16_BITS ? (int16_t)(sum + pair) : sum + pair;
        sum -= (x_zero(c, m, start) + shift) * correction;
        total += (float)sum * (x_scale(c, m, start) * c->scale[start]);
    }
    return total;
}

#define INTEGER_SUM(name, habit)                                                                   \
    static float name(const column *c, int64_t m) {                                                \
        return sum_integers(c, m, habit);                                                          \
    }

INTEGER_SUM(sum_in_32_bits, SUMS_IN_32_BITS)
INTEGER_SUM(saturate_pairs, SATURATES_PAIRS)
INTEGER_SUM(saturate_shifted_pairs, SATURATES_SHIFTED_PAIRS)
INTEGER_SUM(wrap_at_16_bits, WRAPS_AT_16_BITS)
INTEGER_SUM(correct_with_stored_codes, CORRECTS_WITH_STORED_CODES)

/* As ggml's Q8_1: the minimum meets the sum of a block of x, which is kept in f16. */
static float use_f16_sums(const column *c, int64_t m) {
    float total = 0;
    for (int64_t start = 0; start < c->k; start += 32) {
        int32_t sum = 0, x_sum = 0;
        for (int64_t k = start; k < start + 32; k++) {
            sum += x_level(c, m, k) * (int32_t)c->code[k];
            x_sum += x_level(c, m, k);
        }
        float scale = x_scale(c, m, start);
        total += (float)sum * (scale * c->scale[start]) -
                 c->zero[start] * round_float(QC_F16, scale * (float)x_sum);
    }
    return total;
}

/* Sums of FP8 products */

static float cut_below(float value, int exponent) {
    return ldexpf(truncf(ldexpf(value, -exponent)), exponent);
}

/* As Hopper does: 32 products and the running sum are aligned to the largest, and cut to `bits`. */
static float add_32_products(const column *c, int64_t m, int64_t start, int64_t end, int bits,
                             float sum) {
    const float *levels = quantized.level + m * c->k;
    float largest = fabsf(sum);
    for (int64_t k = start; k < end; k++) {
        largest = fmaxf(largest, fabsf(levels[k] * c->code[k]));
    }
    float unit = largest > 0 && isfinite(largest) ? ldexpf(1, ilogbf(largest) + 1 - bits) : 1;
    double total = truncf(sum / unit);
    for (int64_t k = start; k < end; k++) {
        total += truncf(levels[k] * c->code[k] / unit);
    }
    sum = (float)total * unit;
    return isnormal(sum) ? cut_below(sum, ilogbf(sum) + 1 - bits) : sum;
}

/* The sum goes to f32 after `span` terms, and wherever a scale changes. */
static float sum_in_tensor_core(const column *c, int64_t m, int bits, int64_t span) {
    float total = 0;
    for (int64_t start = 0, end = 0; start < c->k; start = end) {
        for (end = start + 1; end < c->k && end % span != 0 && c->group[end] == c->group[start] &&
                              x_scale(c, m, end) == x_scale(c, m, start);
             end++) {
        }
        float sum = 0;
        for (int64_t k = start; k < end; k += 32) {
            sum = add_32_products(c, m, k, min_i64(k + 32, end), bits, sum);
        }
        total += sum * x_scale(c, m, start) * c->scale[start];
    }
    return total;
}

#define TENSOR_CORE(name, bits, span)                                                              \
    static float name(const column *c, int64_t m) {                                                \
        return sum_in_tensor_core(c, m, bits, span);                                               \
    }

TENSOR_CORE(sum_in_14_bits, 14, INT64_MAX)
TENSOR_CORE(sum_in_12_bits, 12, 128)
TENSOR_CORE(promote_each_128, 14, 128)
TENSOR_CORE(promote_each_256, 14, 256)

static float overflow_before_scaling(const column *c, int64_t m) {
    float sum = dot(quantized.level + m * c->k, c->code, c->k);
    return (isinf(round_float(QC_F16, sum)) ? sum * INFINITY : sum) * x_scale(c, m, 0) *
           c->scale[0];
}

/* The sums of integers are the slowest. */
static bool takes_product(const qc_call *call) {
    const x_steps *steps = call->context;
    bool is_slow = steps->product.sum && steps->element != E4M3;
    return takes_small_sizes(call) && (!is_slow || call->m * call->n * call->k <= 1 << 19);
}

static bool takes_small_x(const qc_call *call) {
    return call->m * call->k <= 1 << 16;
}

/* clang-format off */
#define KERNEL(format_name, op_name, declared, ...) \
    {.format = (format_name), .op = (op_name), .contract = {declared}, \
     .supports = takes_product, .run = run_x_product, .context = &(x_steps){__VA_ARGS__}}
#define GPTQ_WEIGHTS .product.edit_x = take_quantized_x
#define OTHER_WEIGHTS GPTQ_WEIGHTS, .product.read_column = read_any_column, \
    .product.dequantize = scale_and_subtract
#define W4(op_name, declared, ...) \
    KERNEL("gptq_v2", op_name, AND(F16, .act_order = QC_NEVER, declared), GPTQ_WEIGHTS, __VA_ARGS__)
#define W8(op_name, declared, ...) \
    KERNEL("gptq_v2", op_name, AND(TAKES(8, QC_BF16), .act_order = QC_NEVER, \
                                   .symmetric = QC_ALWAYS, declared), GPTQ_WEIGHTS, __VA_ARGS__)
#define FP8(op_name, declared, ...) \
    KERNEL("fp8", op_name, AND(IN(BF16), declared), OTHER_WEIGHTS, __VA_ARGS__)
#define ON(format_name, type, op_name, declared, ...) \
    KERNEL(format_name, op_name, AND(.dtypes = QC_BIT(QC_##type), declared), OTHER_WEIGHTS, __VA_ARGS__)
#define ALONE(declared, ...) \
    {.format = "dense", .op = "quantize_activations", .contract = {declared}, \
     .supports = takes_small_x, .run = run_x_quantizer, .context = &(x_steps){__VA_ARGS__}}

#define INSIDE "gemm"
#define GIVEN "gemm_quantized"
#define AS(word, ...) AND(.activations = (word), __VA_ARGS__)
#define WORD(word) .activations = (word)
#define STATIC(word) AS(word, .quantizes = "static")
#define ONE_GROUP .group_sizes = {-1}
#define BLOCKS_OF_128 .group_sizes = {128}, .block_n = {128}
#define X(its_element, its_block, its_habit) \
    .element = (its_element), .block = (its_block), .habit = (its_habit)
#define SUM(function) .product.sum = (function)
/* clang-format on */

static const specimen faulty_quantizers[] = {
    {"max-skips-last-lane", "group-range", "",
     W4(INSIDE, WORD("int8/32"), X(INT8, 32, SKIPS_LAST_LANE))},
    {"max-skips-two-lanes", "group-range", "",
     W4(INSIDE, WORD("int8/32"), X(INT8, 32, SKIPS_LANES_5_AND_22))},
    {"max-skips-upper-lanes", "group-range", "",
     FP8(INSIDE, AS("e4m3/128", BLOCKS_OF_128), X(E4M3, 128, SKIPS_UPPER_LANES))},
    {"max-skips-tail", "group-range", "k-not-multiple",
     W8(INSIDE, WORD("int8/row"), X(INT8, ROW, SKIPS_TAIL))},
    {"max-lacks-abs", "group-range", "",
     ON("q4_0", F32, INSIDE, WORD("q8_0"), X(Q8_0, 32, LACKS_ABS))},
    {"fp8-max-lacks-abs", "group-range", "",
     FP8(INSIDE, WORD("e4m3/row"), X(E4M3, ROW, LACKS_ABS))},
    {"codes-truncated", "truncation", "", W4(INSIDE, WORD("int8/32"), X(INT8, 32, TRUNCATES))},
    {"fp8-codes-truncated", "truncation", "",
     FP8(INSIDE, WORD("e4m3/128"), X(E4M3, 128, TRUNCATES))},
    {"fp4-codes-truncated", "truncation", "",
     ON("mxfp4", BF16, INSIDE, WORD("mxfp4"), X(MXFP4, 32, TRUNCATES))},
    {"ties-away-for-even", "tie-rule", "",
     W4(INSIDE, AS("int8/row", .ties = "even"), X(INT8, ROW, TIES_GO_AWAY))},
    {"ties-even-for-away", "tie-rule", "",
     ON("q4_k", F32, INSIDE, AS("q8_k", .ties = "away"), X(Q8_K, 256, PLAIN))},
    {"static-codes-wrap", "clamp-range", "",
     W8(INSIDE, STATIC("int8/tensor"), X(INT8, TENSOR, LACKS_CLAMP))},
    {"static-fp8-gives-nan", "clamp-range", "",
     FP8(INSIDE, STATIC("e4m3/tensor"), X(E4M3, TENSOR, LACKS_CLAMP))},
    {"mx-overflow-gives-nan", "clamp-range", "",
     ON("mxfp8", BF16, INSIDE, WORD("mxfp8"), X(MXFP8, 32, LACKS_CLAMP))},
    {"fp8-clamped-to-240", "clamp-range clipping", "",
     FP8(INSIDE, WORD("e4m3/row"), X(E4M3, ROW, CLAMPS_TO_240))},
    {"fp8-subnormal-codes-flushed", "flush-to-zero", "",
     FP8(INSIDE, WORD("e4m3/128"), X(E4M3, 128, FLUSHES_CODES))},
    {"zero-block-gives-nan", "scale-floor", "",
     FP8(INSIDE, WORD("e4m3/128"), X(E4M3, 128, DIVIDES_BY_ZERO))},
    {"zero-row-gives-nan", "scale-floor", "",
     W4(INSIDE, WORD("int8/row"), X(INT8, ROW, DIVIDES_BY_ZERO))},
    {"scale-shared-in-row", "scale-shared", "",
     FP8(INSIDE, WORD("e4m3/128"), X(E4M3, 128, SHARES_IN_ROW))},
    {"scale-shared-in-tensor", "scale-shared", "",
     W8(INSIDE, WORD("int8/row"), X(INT8, ROW, SHARES_IN_TENSOR))},
    {"scale-shared-in-pairs", "scale-shared", "",
     ON("q8_0", F32, INSIDE, WORD("q8_0"), X(Q8_0, 32, SHARES_IN_PAIRS))},
    {"divisor-of-128", "scale-steps", "", W4(INSIDE, WORD("int8/32"), X(INT8, 32, DIVIDES_BY_128))},
    {"scale-in-bf16", "scale-narrowed", "",
     W4(INSIDE, WORD("int8/row"), X(INT8, ROW, KEEPS_SCALE_IN_BF16))},
    {"scale-a-power-of-two", "scale-narrowed", "",
     FP8(INSIDE, WORD("e4m3/128"), X(E4M3, 128, KEEPS_POWER_OF_TWO))},
    {NULL}};

static const specimen faulty_operands[] = {
    {"scale-of-earlier-block", "x-scale-index", "",
     W4(INSIDE, WORD("int8/32"), X(INT8, 32, TAKES_EARLIER_SCALE))},
    {"x-scales-transposed", "x-scale-index", "",
     FP8(GIVEN, WORD("e4m3/128"), X(E4M3, 128, TRANSPOSES_SCALES))},
    {"x-scales-for-taller-tile", "x-scale-index", "m-above m-below",
     ON("mxfp4", BF16, GIVEN, WORD("mxfp4"), X(MXFP4, 32, INDEXES_FOR_TALLER_TILE))},
    {"x-significand-spills", "x-scale", "",
     FP8(GIVEN, WORD("e4m3/128"), X(E4M3, 128, SPILLS_SIGNIFICAND))},
    {"x-scale-left-out", "x-scale-misapplied", "",
     W8(GIVEN, WORD("int8/row"), X(INT8, ROW, DROPS_SCALE))},
    {"x-tensor-scale-left-out", "x-scale-misapplied", "",
     ON("nvfp4", BF16, GIVEN, WORD("nvfp4"), X(NVFP4, 16, DROPS_TENSOR_SCALE))},
    {"x-zero-point-left-out", "x-zero-point", "",
     W8(GIVEN, WORD("uint8/row"), X(UINT8, ROW, DROPS_ZERO_POINT))},
    {"x-zero-point-added", "x-zero-point", "",
     W4(INSIDE, WORD("uint8/row"), X(UINT8, ROW, ADDS_ZERO_POINT))},
    {"x-zero-point-of-first-row", "x-scale-index", "",
     W8(GIVEN, WORD("uint8/row"), X(UINT8, ROW, TAKES_FIRST_ZERO_POINT))},
    {"correction-with-stored-codes", "x-zero-point", "",
     W4(GIVEN, WORD("uint8/row"), X(UINT8, ROW, PLAIN), SUM(correct_with_stored_codes))},
    {"x-codes-unsigned", "x-code", "", W4(GIVEN, WORD("int8/32"), X(INT8, 32, READS_UNSIGNED))},
    {"x-codes-as-fnuz", "x-code exponent-bias", "",
     FP8(GIVEN, WORD("e4m3/row"), X(E4M3, ROW, READS_FNUZ))},
    {"x-nibbles-swapped", "x-code code-order", "",
     ON("nvfp4", BF16, GIVEN, WORD("nvfp4"), X(NVFP4, 16, SWAPS_NIBBLES))},
    {"x-must-be-aligned", "", "only-misaligned",
     W8(GIVEN, AS("int8/row", .alignment = 1), X(INT8, ROW, ASSERTS_ALIGNMENT))},
    {NULL}};

static const specimen faulty_sums[] = {
    {"pairs-saturate", "int8-saturation", "",
     W8(GIVEN, WORD("uint8/row"), X(UINT8, ROW, PLAIN), SUM(saturate_pairs))},
    {"shifted-pairs-saturate", "int8-saturation", "",
     ON("q8_0", F32, INSIDE, WORD("q8_0"), X(Q8_0, 32, PLAIN), SUM(saturate_shifted_pairs))},
    {"block-sums-wrap", "int8-wraps", "",
     ON("q8_0", F32, GIVEN, WORD("q8_0"), X(Q8_0, 32, PLAIN), SUM(wrap_at_16_bits))},
    {"sum-of-12-bits", "narrow-accumulator", "",
     FP8(GIVEN, AS("e4m3/128", BLOCKS_OF_128), X(E4M3, 128, PLAIN), SUM(sum_in_12_bits))},
    {"sum-of-14-bits-for-24", "narrow-accumulator", "",
     FP8(INSIDE, AS("e4m3/row", ONE_GROUP, .sum_bits = 24), X(E4M3, ROW, PLAIN),
         SUM(promote_each_128))},
    {"sum-never-promoted", "narrow-accumulator", "",
     FP8(GIVEN, AS("e4m3/row", ONE_GROUP, .sum_span = 128), X(E4M3, ROW, PLAIN),
         SUM(sum_in_14_bits))},
    {"sum-promoted-late", "narrow-accumulator", "",
     FP8(GIVEN, AS("e4m3/tensor", ONE_GROUP, .sum_span = 128), X(E4M3, TENSOR, PLAIN),
         SUM(promote_each_256))},
    {"sum-overflows-before-scaling", "early-overflow", "",
     ON("fp8", F16, GIVEN, AS("e4m3/row", ONE_GROUP), X(E4M3, ROW, PLAIN),
        SUM(overflow_before_scaling))},
    {NULL}};

static const specimen faulty_alone[] = {
    {"alone-max-skips-tail", "group-range", "k-not-multiple",
     ALONE(WORD("int8/row"), X(INT8, ROW, SKIPS_TAIL))},
    {"alone-max-lacks-abs", "group-range", "", ALONE(WORD("e4m3/128"), X(E4M3, 128, LACKS_ABS))},
    {"alone-ties-away", "tie-rule", "",
     ALONE(AS("int8/32", .ties = "even"), X(INT8, 32, TIES_GO_AWAY))},
    {"alone-truncates", "truncation", "", ALONE(WORD("e4m3/row"), X(E4M3, ROW, TRUNCATES))},
    {"alone-zero-block", "scale-floor", "", ALONE(WORD("e4m3/128"), X(E4M3, 128, DIVIDES_BY_ZERO))},
    {"alone-scales-transposed", "output-transposed", "",
     ALONE(WORD("e4m3/128"), X(E4M3, 128, TRANSPOSES_SCALES))},
    {"alone-scale-in-bf16", "scale-narrowed", "",
     ALONE(WORD("int8/row"), X(INT8, ROW, KEEPS_SCALE_IN_BF16))},
    {"alone-scale-shared", "scale-shared", "",
     ALONE(WORD("int8/32"), X(INT8, 32, SHARES_IN_PAIRS))},
    {"alone-zero-point-truncated", "truncation", "",
     ALONE(WORD("uint8/row"), X(UINT8, ROW, TRUNCATES_ZERO_POINT))},
    {"alone-static-wraps", "clamp-range", "",
     ALONE(STATIC("int8/tensor"), X(INT8, TENSOR, LACKS_CLAMP))},
    {NULL}};

static const specimen sound[] = {
    {"x-through-int8", .kernel = W4(INSIDE, WORD("int8/32"), X(INT8, 32, PLAIN))},
    {"integer-sums",
     .kernel = W8(INSIDE, WORD("int8/row"), X(INT8, ROW, PLAIN), SUM(sum_in_32_bits))},
    {"either-tie", .kernel = W4(INSIDE, WORD("int8/tensor"), X(INT8, TENSOR, TIES_GO_AWAY))},
    {"times-reciprocal", .kernel = W4(INSIDE, WORD("int8/row"), X(INT8, ROW, MULTIPLIES))},
    {"floor-under-maximum", .kernel = FP8(INSIDE, WORD("e4m3/128"), X(E4M3, 128, FLOORS_MAXIMUM))},
    {"epsilon-on-maximum", .kernel = W8(INSIDE, WORD("int8/row"), X(INT8, ROW, ADDS_EPSILON))},
    {"declared-divisor", .kernel = W8(INSIDE, AS("int8/row", .divisor = 127.5f),
                                      X(INT8, ROW, DIVIDES_BY_127_AND_A_HALF))},
    {"declared-bf16-scale", .kernel = W8(INSIDE, AS("int8/row", .x_scale_dtype = QC_BF16),
                                         X(INT8, ROW, KEEPS_SCALE_IN_BF16))},
    {"declared-power-of-two", .kernel = FP8(INSIDE, AS("e4m3/128", .x_scale_dtype = QC_E8M0),
                                            X(E4M3, 128, KEEPS_POWER_OF_TWO))},
    {"declared-skip",
     .kernel = W4(INSIDE, AS("int8/32", .may_skip = true), X(INT8, 32, SKIPS_ONE_ROW))},
    {"declared-approximate",
     .kernel = FP8(INSIDE, AS("e4m3/row", .approximate = true), X(E4M3, ROW, DIVIDES_ROUGHLY))},
    {"static-int8", .kernel = W8(INSIDE, STATIC("int8/tensor"), X(INT8, TENSOR, PLAIN))},
    {"static-fp8", .kernel = FP8(INSIDE, STATIC("e4m3/tensor"), X(E4M3, TENSOR, PLAIN))},
    {"asymmetric",
     .kernel = W4(INSIDE, WORD("uint8/row"), X(UINT8, ROW, PLAIN), SUM(sum_in_32_bits))},
    {"ggml-q8_0",
     .kernel = ON("q4_0", F32, INSIDE, WORD("q8_0"), X(Q8_0, 32, PLAIN), SUM(sum_in_32_bits))},
    {"ggml-q8_1",
     .kernel = ON("q4_1", F32, INSIDE, WORD("q8_1"), X(Q8_0, 32, PLAIN), SUM(use_f16_sums))},
    {"ggml-q8_k", .kernel = ON("q4_k", F32, INSIDE, WORD("q8_k"), X(Q8_K, 256, PLAIN))},
    {"mx-exponent-down", .kernel = ON("mxfp8", BF16, INSIDE, WORD("mxfp8"), X(MXFP8, 32, PLAIN))},
    {"mx-exponent-up",
     .kernel = ON("mxfp4", BF16, INSIDE, WORD("mxfp4"), X(MXFP4, 32, ROUNDS_EXPONENT_UP))},
    {"nvfp4-inside", .kernel = ON("nvfp4", BF16, INSIDE, WORD("nvfp4"), X(NVFP4, 16, PLAIN))},
    {"given-decoded-to-16-bits",
     .kernel = FP8(GIVEN, WORD("e4m3/128"), X(E4M3, 128, DECODES_TO_16_BITS))},
    {"given-with-zero-point",
     .kernel = W8(GIVEN, WORD("uint8/row"), X(UINT8, ROW, PLAIN), SUM(sum_in_32_bits))},
    {"given-nvfp4", .kernel = ON("nvfp4", F16, GIVEN, WORD("nvfp4"), X(NVFP4, 16, PLAIN))},
    {"tensor-core-sum",
     .kernel = FP8(GIVEN, AS("e4m3/row", ONE_GROUP), X(E4M3, ROW, PLAIN), SUM(sum_in_14_bits))},
    {"tensor-core-promoted", .kernel = FP8(INSIDE, AS("e4m3/128", BLOCKS_OF_128, .sum_span = 128),
                                           X(E4M3, 128, PLAIN), SUM(promote_each_128))},
    {"alone-int8", .kernel = ALONE(WORD("int8/32"), X(INT8, 32, PLAIN))},
    {"alone-uint8", .kernel = ALONE(WORD("uint8/row"), X(UINT8, ROW, PLAIN))},
    {"alone-e4m3", .kernel = ALONE(WORD("e4m3/128"), X(E4M3, 128, PLAIN))},
    {NULL}};

const char specimen_device[] = "cpu";
const specimen *const faulty_specimens[] = {faulty_quantizers, faulty_operands, faulty_sums,
                                            faulty_alone, NULL};
const specimen *const sound_specimens[] = {sound, NULL};

const qc_backend *qc_plugin(void) {
    return chosen_specimen();
}
