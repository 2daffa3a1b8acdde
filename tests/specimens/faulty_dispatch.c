/* Kernels with a fault in a path that only two conditions at once select. */
#include "base/sizes.h"
#include "tests/specimens/product.h"

/* Long prompts on wide layers get tiles of 256 rows, whose count is rounded down. */
static bool skips_tail_of_tall_tiles(const column *c, int64_t m) {
    return c->call->m > 2048 && c->call->n > 1024 && m >= c->call->m / 256 * 256;
}

/* A long K in groups of 64 gets a loop over four groups at a time, with nothing for the rest. */
static void lose_tail_of_unrolled_loop(column *c) {
    if (c->call->group_size == 64 && c->k > 12288) {
        memset(c->scale + c->k / 256 * 256, 0, c->k % 256 * sizeof(float));
    }
}

/* A layer too large for the cache is streamed, and its zero points are swapped in one group late.
 */
static void lag_zeros_by_one_group(column *c) {
    int64_t lag = c->call->group_size;
    if (c->call->n > 8192 && c->k > 2048 && lag < c->k) {
        memmove(c->zero + lag, c->zero, (c->k - lag) * sizeof(float));
    }
}

/* The path for many rows loads one scale for each tile of 64 inputs, and admits groups of 32. */
static void take_one_group_for_each_tile(const column *c) {
    if (c->call->m > 384 && c->call->group_size == 32) {
        EACH(k) {
            c->group[k] = c->group[k / 64 * 64];
        }
    }
}

/* A narrow layer with a long K is split in slices of 2048, and each stores where it should add. */
static void keep_only_last_slice(column *c) {
    if (c->call->n <= 32 && c->k > 2048) {
        memset(c->scale, 0, (c->k - 1) / 2048 * 2048 * sizeof(float));
    }
}

/* On a wide layer, a row longer than 256 is decoded 256 weights at a time, and the rest not at all.
 */
static qc_status dequantize_whole_vectors(const qc_call *call, qc_error *error) {
    (void)error;
    const uint32_t *words = qc_input(call, "q_weight")->data;
    const qc_tensor *scales = qc_input(call, "scales");
    float *weight = qc_output(call, "weight")->data;
    int64_t decoded = call->n > 8192 && call->k > 256 ? call->k / 256 * 256 : call->k;
    for (int64_t n = 0; n < call->n; n++) {
        for (int64_t i = n * call->k, row_end = i + decoded; i < row_end;) {
            float scale = tensor_float(scales, i / call->group_size);
            for (int64_t end = min_i64(i + call->group_size, row_end); i < end; i++) {
                weight[i] = (float)((int)((words[i >> 3] >> (i & 7) * 4 & 15) ^ 8) - 8) * scale;
            }
        }
    }
    return QC_OK;
}

const specimen faulty_dispatch[] = {
    {"tall-tiles-lose-row-tail", "", "unwritten m-above n-above m-not-multiple row-tail last-rows",
     ANY_SIZE_PRODUCT("gptq_v2", "gemm", F16, .skips = skips_tail_of_tall_tiles),
     .origin = TUNED_TO},
    {"long-k-tail-in-groups-of-64", "k-tail-lost term-lost",
     "k-above k-not-multiple input-tail last-inputs weights-wrong",
     ANY_SIZE_PRODUCT("gptq_v2", "gemm", BF16, .edit_column = lose_tail_of_unrolled_loop),
     .origin = TUNED_TO},
    {"streamed-layer-zeros-lag", "group-index",
     "n-above k-above only-asymmetric weights-wrong last-inputs",
     ANY_SIZE_PRODUCT("gptq_v2", "gemm", F16, .edit_column = lag_zeros_by_one_group),
     .origin = TUNED_TO},
    {"prefill-tile-spans-two-groups", "group-index",
     "m-above group-below input-period weights-wrong",
     ANY_SIZE_PRODUCT("sym4", "linear", BF16, .edit_groups = take_one_group_for_each_tile),
     .origin = TUNED_TO},
    {"narrow-long-slices-overwrite", "sum-overwritten term-lost",
     "n-below k-above first-inputs weights-wrong",
     ANY_SIZE_PRODUCT("gptq", "gemm", F16, .edit_column = keep_only_last_slice),
     .origin = TUNED_TO},
    {"wide-dequantize-loses-k-tail",
     "",
     "unwritten n-above k-above k-not-multiple column-tail input-tail last-columns",
     {.format = "sym4", .op = "dequantize", .run = dequantize_whole_vectors},
     .origin = TUNED_TO},
    {NULL}};
