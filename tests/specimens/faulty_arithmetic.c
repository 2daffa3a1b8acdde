/* Products that lose precision, range, a term or the bias. */
#include "tests/specimens/product.h"

static void lose_one_term_in_4096(column *c) {
    for (int64_t k = 2731; k < c->k; k += 4096) {
        c->scale[k] = 0;
    }
}

/* Two halves of K overlap by one. */
static float double_the_middle_term(const column *c, int64_t m) {
    return plain_sum(c, m) + (c->k >= 1024 ? x_row(c, m)[c->k / 2] * c->weight[c->k / 2] : 0);
}

static float sum_in_f16(const column *c, int64_t m) {
    float sum = 0;
    for (int64_t k = 0; k < c->k; k++) {
        sum = round_float(QC_F16, sum + x_row(c, m)[k] * c->weight[k]);
    }
    return sum;
}

static float join_halves_in_x_type(const column *c, int64_t m) {
    int64_t half = c->k / 2;
    return narrow(c, dot(x_row(c, m), c->weight, half)) +
           dot(x_row(c, m) + half, c->weight + half, c->k - half);
}

/* Exact, but for a group's unscaled sum passing through f16's range. */
static float overflow_before_scaling(const column *c, int64_t m) {
    float total = 0;
    float sum = 0;
    for (int64_t k = 0; k < c->k; k++) {
        sum += x_row(c, m)[k] * (c->code[k] - c->zero[k]);
        if (k + 1 == c->k || c->group[k + 1] != c->group[k]) {
            total += (fabsf(sum) >= 65520 ? copysignf(INFINITY, sum) : sum) * c->scale[k];
            sum = 0;
        }
    }
    return total;
}

#define EACH_X(i) for (int64_t i = 0; (i) < c->call->m * c->k; (i)++)

static void round_x_to_bf16(const column *c) {
    EACH_X(i) {
        c->x[i] = round_float(QC_BF16, c->x[i]);
    }
}

static void round_x_to_f16(const column *c) {
    EACH_X(i) {
        c->x[i] = round_float(QC_F16, c->x[i]);
    }
}

static void cut_x_to_tf32(const column *c) {
    EACH_X(i) {
        c->x[i] = f32_from_bits(f32_bits(c->x[i]) & 0xffffe000);
    }
}

static void clip_x(const column *c) {
    EACH_X(i) {
        c->x[i] = fabsf(c->x[i]) > 448 ? copysignf(448, c->x[i]) : c->x[i];
    }
}

static void swallow_nan(const column *c) {
    EACH_X(i) {
        c->x[i] = isnan(c->x[i]) ? 0 : c->x[i];
    }
}

static void round_scales_to_bf16(column *c) {
    for (int64_t k = 0; k < c->k; k++) {
        c->scale[k] = round_float(QC_BF16, c->scale[k]);
    }
}

static void double_bias(column *c) {
    c->bias *= 2;
}

static void drop_bias(column *c) {
    c->bias = 0;
}

static void round_bias_to_bf16(column *c) {
    c->bias = round_float(QC_BF16, c->bias);
}

static void index_bias_within_tile(column *c) {
    const qc_tensor *bias = qc_input(c->call, "bias");
    c->bias = tensor_present(bias) ? tensor_float(bias, c->n % 128) : 0;
}

static float truncate_output(const column *c, int64_t m, float sum) {
    (void)m;
    return f32_from_bits(f32_bits(sum + c->bias) & 0xffff0000);
}

static float round_ties_away(const column *c, int64_t m, float sum) {
    (void)m;
    float y = sum + c->bias;
    return isfinite(y) ? f32_from_bits((f32_bits(y) + 0x8000) & 0xffff0000) : y;
}

const specimen faulty_arithmetic[] = {
    {"one-term-in-4096-lost", "term-lost", "k-above",
     PRODUCT("gptq_v2", "gemm", F16, .edit_column = lose_one_term_in_4096)},
    {"middle-term-doubled", "term-doubled", "k-above",
     PRODUCT("sym4", "linear", BF16, .sum = double_the_middle_term)},
    {"f16-accumulator", "narrow-accumulator", "",
     SLOW_PRODUCT("gptq_v2", "gemm", F16, .sum = sum_in_f16)},
    {"split-k-in-bf16", "narrow-accumulator", "",
     PRODUCT("dashq", "gemm", BF16, .sum = join_halves_in_x_type)},
    {"overflow-before-scaling", "early-overflow", "",
     SLOW_PRODUCT("gptq_v2", "gemm", F16, .sum = overflow_before_scaling)},
    {"x-through-bf16", "detour", "", PRODUCT("gptq_v2", "gemm", F16, .edit_x = round_x_to_bf16)},
    {"x-through-f16", "detour", "", PRODUCT("gptq_v2", "gemm", BF16, .edit_x = round_x_to_f16)},
    {"x-through-tf32", "detour", "", PRODUCT("sym4", "gemm", F32, .edit_x = cut_x_to_tf32)},
    {"x-clipped", "clipping", "", PRODUCT("dashq", "gemm", F16, .edit_x = clip_x)},
    {"nan-swallowed", "nan-dropped", "nan-lost",
     PRODUCT("sym4", "linear", F16, .edit_x = swallow_nan)},
    {"scales-through-bf16", "detour", "",
     PRODUCT("dashq", "gemm", F16, .edit_column = round_scales_to_bf16)},
    {"bias-twice", "bias-repeated", "only-with-bias",
     PRODUCT("gptq", "gemm", F16, .edit_column = double_bias)},
    {"bias-dropped", "bias-missing", "only-with-bias",
     PRODUCT("dashq", "gemm", AND(TAKES(2, QC_BF16)), .edit_column = drop_bias)},
    {"bias-through-bf16", "detour", "only-with-bias",
     PRODUCT("gptq_v2", "gemm", F16, .edit_column = round_bias_to_bf16)},
    {"bias-of-first-tile", "bias-index", "only-with-bias n-above last-columns",
     PRODUCT("sym4", "linear", F16, .edit_column = index_bias_within_tile)},
    {"output-truncated", "output-truncated", "one-step-short",
     PRODUCT("gptq_v2", "gemm", BF16, .finish = truncate_output)},
    {"output-ties-away", "output-tie-rule", "one-step-off",
     PRODUCT("sym4", "linear", BF16, .finish = round_ties_away)},
    {NULL}};
