/* Every way to compute a groupwise product that the contract calls correct. */
#include "base/random.h"
#include "tests/specimens/product.h"

#include <float.h>

static void dequantize_to_x_type(const column *c) {
    EACH(k) {
        c->weight[k] =
            narrow(c, narrow(c, c->code[k] - narrow(c, c->zero[k])) * narrow(c, c->scale[k]));
    }
}

static void fold_zero_into_rounded_product(const column *c) {
    EACH(k) {
        float folded = narrow(c, c->zero[k] * c->scale[k]);
        c->weight[k] = round_double(c->call->dtype, (double)c->code[k] * c->scale[k] - folded);
    }
}

static void add_and_remove_1024(const column *c) {
    EACH(k) {
        float steps = narrow(c, narrow(c, c->code[k] + 1024) - narrow(c, c->zero[k] + 1024));
        c->weight[k] = narrow(c, steps * c->scale[k]);
    }
}

static int64_t end_of_group(const column *c, int64_t start) {
    int64_t end = start + 1;
    while (end < c->k && c->group[end] == c->group[start]) {
        end++;
    }
    return end;
}

static float scale_after_each_group(const column *c, int64_t m) {
    float total = 0;
    for (int64_t k = 0; k < c->k;) {
        float sum = 0;
        for (int64_t end = end_of_group(c, k); k < end; k++) {
            sum += x_row(c, m)[k] * (c->code[k] - c->zero[k]);
        }
        total += sum * c->scale[k - 1];
    }
    return total;
}

static float sum_offset_codes(const column *c, int64_t m, float offset) {
    float total = 0;
    for (int64_t k = 0; k < c->k;) {
        float sum = 0;
        float x_sum = 0;
        for (int64_t end = end_of_group(c, k); k < end; k++) {
            sum += x_row(c, m)[k] * (c->code[k] + offset);
            x_sum += x_row(c, m)[k];
        }
        total += (sum - (c->zero[k - 1] + offset) * x_sum) * c->scale[k - 1];
    }
    return total;
}

static float subtract_zero_times_sum_of_x(const column *c, int64_t m) {
    return sum_offset_codes(c, m, 0);
}

static float offset_codes_by_128(const column *c, int64_t m) {
    return sum_offset_codes(c, m, 128);
}

/* Each group of x becomes 31-bit integers under one power of two. */
static float sum_in_integers(const column *c, int64_t m) {
    const float *x = x_row(c, m);
    float total = 0;
    for (int64_t start = 0, end = 0; start < c->k; start = end) {
        end = end_of_group(c, start);
        float largest = 0;
        for (int64_t k = start; k < end; k++) {
            if (!isfinite(x[k])) {
                return plain_sum(c, m);
            }
            largest = fabsf(x[k]) > largest ? fabsf(x[k]) : largest;
        }
        double unit = largest > 0 ? ldexp(1, ilogbf(largest) - 30) : 1;
        int64_t sum = 0;
        int64_t x_sum = 0;
        for (int64_t k = start; k < end; k++) {
            int64_t whole = llrint(x[k] / unit);
            sum += whole * ((int)c->code[k] + 128);
            x_sum += whole;
        }
        total +=
            (float)((double)(sum - ((int)c->zero[start] + 128) * x_sum) * unit) * c->scale[start];
    }
    return total;
}

static float sum_backwards(const column *c, int64_t m) {
    float sum = 0;
    for (int64_t k = c->k - 1; k >= 0; k--) {
        sum += x_row(c, m)[k] * c->weight[k];
    }
    return sum;
}

static float sum_of_slice(const column *c, int64_t m, int slice, int slices) {
    int64_t start = c->k * slice / slices;
    return dot(x_row(c, m) + start, c->weight + start, c->k * (slice + 1) / slices - start);
}

static float split_k_in_seven(const column *c, int64_t m) {
    float sum = 0;
    for (int slice = 0; slice < 7; slice++) {
        sum += sum_of_slice(c, m, slice, 7);
    }
    return sum;
}

static float join_slices_in_any_order(const column *c, int64_t m) {
    static rng scheduler = {1};
    int first = (int)rng_below(&scheduler, 8);
    float sum = 0;
    for (int i = 0; i < 8; i++) {
        sum += sum_of_slice(c, m, (first + i) % 8, 8);
    }
    return sum;
}

static float truncate_to_f32(double value) {
    float nearest = (float)value;
    return isfinite(nearest) && fabsf(nearest) > fabs(value) ? f32_from_bits(f32_bits(nearest) - 1)
                                                             : nearest;
}

/* As tensor cores do: 16 exact products at a time, then a step toward zero. */
static float truncate_each_step(const column *c, int64_t m) {
    float sum = 0;
    for (int64_t k = 0; k < c->k;) {
        double step = sum;
        for (int i = 0; i < 16 && k < c->k; i++, k++) {
            step += (double)x_row(c, m)[k] * c->weight[k];
        }
        sum = truncate_to_f32(step);
    }
    return sum;
}

static float flushed(float value) {
    return fabsf(value) < FLT_MIN ? 0 : value;
}

static float flush_each_step(const column *c, int64_t m) {
    float sum = 0;
    EACH(k) {
        sum = flushed(sum + flushed(flushed(x_row(c, m)[k]) * flushed(c->weight[k])));
    }
    return sum;
}

static float sum_in_x_type(const column *c, int64_t m) {
    float sum = 0;
    EACH(k) {
        sum = narrow(c, sum + narrow(c, x_row(c, m)[k] * c->weight[k]));
    }
    return sum;
}

static float join_slices_in_x_type(const column *c, int64_t m) {
    float sum = 0;
    for (int slice = 0; slice < 4; slice++) {
        sum = narrow(c, sum + narrow(c, sum_of_slice(c, m, slice, 4)));
    }
    return sum;
}

static float add_bias_after_rounding(const column *c, int64_t m, float sum) {
    (void)m;
    return narrow(c, sum) + narrow(c, c->bias);
}

static float give_negative_zeros(const column *c, int64_t m, float sum) {
    (void)m;
    return sum + c->bias == 0 ? -0.0f : sum + c->bias;
}

const specimen sound_products[] = {
    {"plain-f32-weights",
     .kernel = PRODUCT("gptq", "gemm", AND(F16, .strided = true, .alignment = 1), NULL)},
    {"dequantize-to-x-type", .kernel = SLOW_PRODUCT("dashq", "gemm", AND(TAKES(3, QC_BF16)),
                                                    .dequantize = dequantize_to_x_type)},
    {"f32-scales-to-x-type",
     .kernel = SLOW_PRODUCT("sym4", "linear", F16, .dequantize = dequantize_to_x_type)},
    {"folded-zero",
     .kernel = SLOW_PRODUCT("gptq_v2", "gemm", BF16, .dequantize = fold_zero_into_rounded_product)},
    {"folded-fractional-zero",
     .kernel = SLOW_PRODUCT("dashq", "gemm", F16, .dequantize = fold_zero_into_rounded_product)},
    {"magic-1024", .kernel = SLOW_PRODUCT("gptq", "gemm", AND(TAKES(8, QC_F16)),
                                          .dequantize = add_and_remove_1024)},
    {"scale-after-group", .kernel = SLOW_PRODUCT("gptq_v2", "gemm", AND(TAKES(2, QC_F16)),
                                                 .sum = scale_after_each_group)},
    {"zero-times-sum-of-x", .kernel = SLOW_PRODUCT("dashq", "gemm", AND(TAKES(8, QC_F32)),
                                                   .sum = subtract_zero_times_sum_of_x)},
    {"offset-128", .kernel = SLOW_PRODUCT("gptq_v2", "gemm", BF16, .sum = offset_codes_by_128)},
    {"integer-sums", .kernel = SLOW_PRODUCT("sym4", "gemm", F32, .sum = sum_in_integers)},
    {"backwards",
     .kernel = SLOW_PRODUCT("gptq_v2", "gemm", AND(TAKES(3, QC_F32)), .sum = sum_backwards)},
    {"split-k", .kernel = PRODUCT("dashq", "gemm", AND(TAKES(1, QC_F16)), .sum = split_k_in_seven)},
    {"atomic-order", .kernel = PRODUCT("sym4", "gemm", AND(F32, .nondeterministic = true),
                                       .sum = join_slices_in_any_order)},
    {"truncating-accumulator",
     .kernel = SLOW_PRODUCT("sym4", "gemm", F32, .sum = truncate_each_step)},
    {"flush-to-zero", .kernel = SLOW_PRODUCT("gptq_v2", "gemm", BF16, .sum = flush_each_step)},
    {"declared-f16-accumulator",
     .kernel = SLOW_PRODUCT("gptq", "gemm", AND(F16, .accumulate = QC_F16),
                            .dequantize = dequantize_to_x_type, .sum = sum_in_x_type)},
    {"declared-bf16-slices", .kernel = PRODUCT("sym4", "linear", AND(BF16, .accumulate = QC_BF16),
                                               .sum = join_slices_in_x_type)},
    {"bias-after-rounding",
     .kernel = PRODUCT("sym4", "linear", BF16, .finish = add_bias_after_rounding)},
    {"negative-zeros",
     .kernel = PRODUCT("dashq", "gemm", AND(TAKES(7, QC_F16)), .finish = give_negative_zeros)},
    {NULL}};
