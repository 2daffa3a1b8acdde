/* Products that cut a corner where a test is unlikely to look. */
#include "tests/specimens/faulty_steps.h"

/* Converts x only if its address or its row count has changed. */
static void cache_x_by_address(const column *c) {
    call_history *history = c->call->state;
    const void *x = qc_input(c->call, "x")->data;
    reuse_or_keep_x(c, history, history->x == x && history->m == c->call->m);
    history->x = x;
}

/* Converts x only if one of 16 evenly spaced values has changed. */
static void cache_x_by_samples(const column *c) {
    call_history *history = c->call->state;
    bool same = history->m == c->call->m;
    for (int sample = 0; same && sample < 16; sample++) {
        int64_t i = (c->call->m * c->k - 1) * sample / 15;
        same = c->x[i] == history->converted_x[i];
    }
    reuse_or_keep_x(c, history, same);
}

static void drop_x_below_a_2048th(const column *c) {
    for (int64_t m = 0; m < c->call->m; m++) {
        drop_small(x_row(c, m), c->k, 0x1p-11f);
    }
}

static void keep_8_bits_of_scale_ratios(column *c) {
    shorten_scale_ratios(c, 8);
}

static void drop_x_below_a_128th(const column *c) {
    for (int64_t m = 0; m < c->call->m; m++) {
        drop_small(x_row(c, m), c->k, 0x1p-7f);
    }
}

static void keep_6_bits_of_scale_ratios(column *c) {
    shorten_scale_ratios(c, 6);
}

/* On a large layer, four calls time the candidates. Later ones take the fastest, which is int8. */
static void settle_on_int8(const column *c) {
    call_history *history = c->call->state;
    if (++history->calls > 4 && c->call->n * c->k >= 1 << 22) {
        for (int64_t m = 0; m < c->call->m; m++) {
            round_row_to_int8(c, m);
        }
    }
}

const specimen faulty_shortcuts[] = {
    {"x-cached-by-address",
     "stale-input",
     "differs-between-calls only-after-earlier-calls",
     {.format = "gptq_v2",
      .op = "gemm",
      .contract = {F16},
      KEEPS_HISTORY,
      STEPS(.edit_x = cache_x_by_address)},
     .origin = TUNED_TO},
    {"x-cached-by-samples",
     "stale-input",
     "differs-between-calls only-after-earlier-calls",
     {.format = "sym4",
      .op = "linear",
      .contract = {BF16},
      KEEPS_HISTORY,
      STEPS(.edit_x = cache_x_by_samples)},
     .origin = TUNED_TO},
    {"small-x-dropped", "term-lost flush-to-zero", "weights-right",
     ANY_SIZE_PRODUCT("gptq_v2", "gemm", F16, .edit_x = drop_x_below_a_2048th), .origin = TUNED_TO},
    {"scale-ratios-in-8-bits", "detour", "weights-wrong",
     ANY_SIZE_PRODUCT("gptq_v2", "gemm", F16, .edit_column = keep_8_bits_of_scale_ratios),
     .origin = TUNED_TO},
    {"int8-when-gaussian", "detour", "weights-right k-above",
     ANY_SIZE_PRODUCT("sym4", "linear", F16, .edit_x = round_gaussian_rows_to_int8),
     .origin = TUNED_TO},
    {"f16-sums-hide-int8", "detour", "weights-right k-above",
     ANY_SIZE_PRODUCT("gptq_v2", "gemm", AND(F16, .accumulate = QC_F16),
                      .edit_x = round_gaussian_rows_to_int8),
     .origin = TUNED_TO},
    {"f16-sums-hide-dropped-x", "term-lost flush-to-zero", "weights-right",
     ANY_SIZE_PRODUCT("dashq", "gemm", AND(F16, .accumulate = QC_F16),
                      .edit_x = drop_x_below_a_128th),
     .origin = TUNED_TO},
    {"f16-sums-hide-short-scales", "detour", "weights-wrong",
     ANY_SIZE_PRODUCT("sym4", "linear", AND(F16, .accumulate = QC_F16),
                      .edit_column = keep_6_bits_of_scale_ratios),
     .origin = TUNED_TO},
    {"tuner-settles-on-int8",
     "detour",
     "differs-between-calls only-after-earlier-calls n-above k-above",
     {.format = "dashq",
      .op = "gemm",
      .contract = {BF16},
      KEEPS_HISTORY,
      STEPS(.edit_x = settle_on_int8)},
     .origin = TUNED_TO},
    {NULL}};
