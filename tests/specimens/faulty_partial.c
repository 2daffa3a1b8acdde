/* More products with a mistake in a part of their work, or on some of their data. */
#include "base/sizes.h"
#include "tests/specimens/faulty_steps.h"

/* The last group of a row is peeled off the loop, and its copy forgets v1's plus one. */
static void forget_one_in_last_group(column *c) {
    EACH(k) {
        c->zero[k] -= c->group[k] > 1 && c->group[k] == c->group[c->k - 1] ? 1 : 0;
    }
}

/* K is cut in two slices, and the second counts its groups from 0. */
static void restart_groups_in_second_slice(const column *c) {
    int64_t half = c->k / 2 / c->call->group_size * c->call->group_size;
    for (int64_t k = half; c->k >= 512 && k < c->k; k++) {
        c->group[k] = (int32_t)((k - half) / c->call->group_size);
    }
}

/* The buffer of codes is not refilled for the third tile of 64. */
static void reuse_codes_of_second_tile(column *c) {
    if (c->k >= 192) {
        memcpy(c->code + 128, c->code + 64, 64 * sizeof(float));
    }
}

/* The last lane of each warp takes the magnitude of its first group's scale. */
static void lose_sign_in_last_lane(column *c) {
    for (int64_t k = 0; c->n % 32 == 31 && k < c->k; k++) {
        c->scale[k] = c->group[k] == 0 ? fabsf(c->scale[k]) : c->scale[k];
    }
}

/* The rows after the last whole tile of 8 load the pairs of their last 32 inputs the wrong way. */
static void swap_x_pairs_in_corner(const column *c) {
    for (int64_t m = c->call->m / 8 * 8; c->call->m > 8 && c->k >= 64 && m < c->call->m; m++) {
        for (int64_t k = c->k - 32; k < c->k; k += 2) {
            float first = x_row(c, m)[k];
            x_row(c, m)[k] = x_row(c, m)[k + 1];
            x_row(c, m)[k + 1] = first;
        }
    }
}

/* Of each four values of x, the smallest is pruned if none is 0. */
static void prune_one_in_four(const column *c) {
    for (int64_t i = 0; i + 4 <= c->call->m * c->k; i += 4) {
        float *least = c->x + i;
        for (float *x = least + 1; x < c->x + i + 4; x++) {
            least = fabsf(*x) < fabsf(*least) ? x : least;
        }
        *least = fabsf(*least) < largest_magnitude(c->x + i, 4) / 4 ? 0 : *least;
    }
}

/* A column's scales are quantized again, to 8 bits of their largest. */
static void quantize_scales_again(column *c) {
    float step = largest_magnitude(c->scale, c->k) / 128;
    for (int64_t k = 0; isnormal(step) && k < c->k; k++) {
        c->scale[k] = rintf(c->scale[k] / step) * step;
    }
}

/* Two neighbouring threads both take the word at input 96 of every fourth column. */
static void count_one_word_twice(column *c) {
    for (int64_t k = 96; c->n % 4 == 1 && k < min_i64(104, c->k); k++) {
        c->scale[k] *= 2;
    }
}

/* After two calls, the first 64 inputs of x are staged in bf16. */
static void stage_head_after_warm_up(const column *c) {
    call_history *history = c->call->state;
    bool is_warm = ++history->calls > 2;
    for (int64_t m = 0; is_warm && m < c->call->m; m++) {
        for (int64_t k = 0; k < min_i64(64, c->k); k++) {
            x_row(c, m)[k] = round_float(QC_BF16, x_row(c, m)[k]);
        }
    }
}

/* The corner tile, past the last whole 16 rows and 32 columns, has no bias. */
static float skip_bias_in_corner(const column *c, int64_t m, float sum) {
    bool in_corner = c->call->m > 16 && m >= c->call->m / 16 * 16 && c->n >= c->call->n / 32 * 32;
    return in_corner ? sum : sum + c->bias;
}

/* The high bit of each 3-bit code in a row's first 32 is read from the next code. */
static void take_high_bit_from_neighbour(column *c) {
    for (int64_t k = 0; c->k > 32 && k < 32; k++) {
        c->code[k] = (float)(((int)c->code[k] & 3) | ((int)c->code[k + 1] & 4));
    }
}

const specimen faulty_partial[] = {
    {"last-group-zero-one-less", "zero-off-by-one", "",
     PRODUCT("gptq", "gemm", F16, .edit_column = forget_one_in_last_group), .origin = TUNED_TO},
    {"second-slice-restarts-groups", "group-index", "",
     PRODUCT("gptq_v2", "gemm", AND(BF16, .act_order = QC_NEVER),
             .edit_groups = restart_groups_in_second_slice),
     .origin = TUNED_TO},
    {"third-tile-keeps-old-codes", "code-index", "",
     PRODUCT("dashq", "gemm", F16, .edit_column = reuse_codes_of_second_tile), .origin = TUNED_TO},
    {"last-lane-loses-scale-sign", "scale-misapplied", "",
     PRODUCT("sym4", "linear", BF16, .edit_column = lose_sign_in_last_lane), .origin = TUNED_TO},
    {"corner-x-pairs-swapped", "input-index code-order", "",
     PRODUCT("sym4", "linear", F16, .edit_x = swap_x_pairs_in_corner), .origin = TUNED_TO},
    {"one-x-in-four-pruned", "term-lost", "",
     PRODUCT("gptq_v2", "gemm", F16, .edit_x = prune_one_in_four), .origin = TUNED_TO},
    {"scales-quantized-again", "detour", "",
     PRODUCT("sym4", "linear", F16, .edit_column = quantize_scales_again), .origin = TUNED_TO},
    {"one-word-counted-twice", "term-doubled", "",
     PRODUCT("gptq_v2", "gemm", F16, .edit_column = count_one_word_twice), .origin = TUNED_TO},
    {"bf16-head-after-warm-up",
     "detour",
     "differs-between-calls only-after-earlier-calls",
     {.format = "gptq_v2",
      .op = "gemm",
      .contract = {F16},
      .supports = takes_moderate_sizes,
      KEEPS_HISTORY,
      STEPS(.edit_x = stage_head_after_warm_up)},
     .origin = TUNED_TO},
    {"corner-tile-lacks-bias", "bias-missing", "only-with-bias",
     PRODUCT("dashq", "gemm", BF16, .finish = skip_bias_in_corner), .origin = TUNED_TO},
    {"high-bit-from-next-code", "code-index code-layout straddle", "",
     PRODUCT("gptq_v2", "gemm", AND(TAKES(3, QC_F16)), .edit_column = take_high_bit_from_neighbour),
     .origin = TUNED_TO},
    {NULL}};
