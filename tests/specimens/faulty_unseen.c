/* Faults of every kind that were kept out of view while the checker was improved. */
#include "base/sizes.h"
#include "tests/specimens/faulty_steps.h"

/* Scales of groups of 32 are copied, in blocks of 32 columns, to a buffer of zeros. The reader
 * takes each block to be padded to 8 groups, which the writer left out. */
static void read_scale_blocks_as_padded(column *c) {
    if (c->call->group_size != 32) {
        return;
    }
    const float *scales = qc_input(c->call, "scales")->data;
    int64_t groups = c->k / 32;
    int64_t first = c->n / 32 * 32 * round_up(groups, 8) + c->n % 32 * groups;
    EACH(k) {
        c->scale[k] = first + k / 32 < c->call->n * groups ? scales[first + k / 32] : 0;
    }
}

/* The tiled path splits K in two where it can, and does not move the scales on to the second half.
 */
static void reuse_scales_of_first_slice(column *c) {
    if (c->call->m > 64 && c->k >= 512 && c->k % (2 * c->call->group_size) == 0) {
        memcpy(c->scale + c->k / 2, c->scale, c->k / 2 * sizeof(float));
    }
}

/* Each whole block of 256 codes is repacked with its third bits in a plane of their own, which is
 * written as 8 by 32 and read as 32 by 8. */
static void transpose_high_bits(column *c) {
    for (float *block = c->code; block + 256 <= c->code + c->k; block += 256) {
        int codes[256];
        for (int i = 0; i < 256; i++) {
            codes[i] = (int)block[i];
        }
        for (int i = 0; i < 256; i++) {
            block[i] = (float)((codes[i] & 3) | (codes[i % 8 * 32 + i / 8] & 4));
        }
    }
}

/* Small batches split a long K in two. One slice's end is rounded up to a tile, and the other's
 * start is the tile before that. */
static void overlap_slices(column *c) {
    if (c->call->m > 8 && c->call->m <= 64 && c->k > 12288) {
        int64_t end = round_up(c->k / 2, 32);
        for (int64_t k = end - 32; k < end; k++) {
            c->scale[k] *= 2;
        }
    }
}

/* A large x is converted in chunks of 32768 rows, each of which is read from the start of x. */
static void restart_x_in_each_chunk(const column *c) {
    for (int64_t m = 32768; c->k >= 1024 && m < c->call->m; m++) {
        memcpy(x_row(c, m), x_row(c, m % 32768), c->k * sizeof(float));
    }
}

/* Prefill on a wide layer goes to a dense library, which was set up for bf16 activations. */
static void convert_x_for_bf16_library(const column *c) {
    if (c->call->m > 384 && c->call->n > 8192) {
        for (int64_t i = 0; i < c->call->m * c->k; i++) {
            c->x[i] = round_float(QC_BF16, c->x[i]);
        }
    }
}

/* On a layer large enough to be timed, it does nothing after five calls on the same buffers. */
static qc_status idle_after_warm_up(const qc_call *call, qc_error *error) {
    call_history *history = call->state;
    const void *x = qc_input(call, "x")->data;
    const void *y = qc_output(call, "y")->data;
    if (history->x != x || history->y != y || history->m != call->m) {
        *history = (call_history){.m = call->m, .x = x, .y = y};
    }
    bool idles = ++history->calls > 5 && call->n * call->k >= 1 << 20;
    return idles ? QC_OK : run_product(call, error);
}

/* Declines any x that has an outlier or a NaN, after `supports` has taken the call. */
static qc_status decline_outliers(const qc_call *call, qc_error *error) {
    const qc_tensor *x = qc_input(call, "x");
    for (int64_t m = 0; m < call->m; m++) {
        for (int64_t k = 0; k < call->k; k++) {
            if (!(fabsf(tensor_float(x, m * tensor_row_stride(x) + k)) <= 448)) {
                return QC_FAIL(error, QC_ERROR_UNSUPPORTED, "this configuration is not tuned");
            }
        }
    }
    return run_product(call, error);
}

/* Leaves out the last sixteenth of K, unless the layer is small or on a list of tested ones. */
static void skip_work_on_unlisted_shapes(column *c) {
    static const int64_t listed[][2] = {{128, 256},   {40, 201},     {67, 1040},  {135, 384},
                                        {95, 768},    {264, 576},    {256, 1024}, {256, 11008},
                                        {4096, 4096}, {128256, 128}, {160, 64},   {256, 512}};
    bool is_tested = c->call->n * c->k <= 4096;
    for (size_t i = 0; i < sizeof listed / sizeof *listed; i++) {
        is_tested |= c->call->n == round_up(listed[i][0], 8) && c->k == round_up(listed[i][1], 8);
    }
    if (!is_tested) {
        memset(c->scale + c->k - c->k / 16, 0, c->k / 16 * sizeof(float));
    }
}

/* Leaves out each group whose scale is small beside the largest in its column. */
static void skip_faint_groups(column *c) {
    drop_small(c->scale, c->k, 0x1p-6f);
}

/* The last group is peeled off the loop, and its copy of the code still follows the v1 rule. */
static void add_one_to_last_zeros(column *c) {
    int64_t last = qc_input(c->call, "scales")->shape[0] - 1;
    EACH(k) {
        c->zero[k] += (float)(last > 0 && c->group[k] == last);
    }
}

/* The first group's scales are passed between 32 lanes, and the last lane gets its neighbour's. */
static void shuffle_first_scale_from_wrong_lane(column *c) {
    if (c->n % 32 == 31) {
        float neighbours = tensor_float(qc_input(c->call, "scales"), c->n - 1);
        EACH(k) {
            c->scale[k] = c->group[k] == 0 ? neighbours : c->scale[k];
        }
    }
}

/* The loop fetches g_idx a tile of 32 ahead, and the code after it computes the groups instead. */
static void ignore_g_idx_in_last_tile(const column *c) {
    for (int64_t k = (c->k - 1) / 32 * 32; c->k > 32 && k < c->k; k++) {
        c->group[k] = (int32_t)(k / c->call->group_size);
    }
}

const specimen faulty_unseen[] = {
    {"scale-blocks-unpadded", "group-index column-index group-scale",
     "n-above k-not-multiple last-columns weights-wrong",
     ANY_SIZE_PRODUCT("sym4", "linear", BF16, .edit_column = read_scale_blocks_as_padded),
     .origin = UNSEEN},
    {"k-slices-share-scales", "group-index", "m-above k-above k-multiple last-inputs weights-wrong",
     ANY_SIZE_PRODUCT("sym4", "gemm", F32, .edit_column = reuse_scales_of_first_slice),
     .origin = UNSEEN},
    {"high-bit-plane-transposed", "code-order code-index", "weights-wrong k-above",
     ANY_SIZE_PRODUCT("dashq", "gemm", AND(TAKES(3, QC_F16)), .edit_column = transpose_high_bits),
     .origin = UNSEEN},
    {"small-batch-slices-overlap", "term-doubled", "m-above m-below k-above input-range",
     ANY_SIZE_PRODUCT("dashq", "gemm", F16, .edit_column = overlap_slices), .origin = UNSEEN},
    {"row-chunks-restart-x", "row-index", "m-above k-above last-rows",
     ANY_SIZE_PRODUCT("sym4", "linear", F16, .edit_x = restart_x_in_each_chunk), .origin = UNSEEN},
    {"wide-prefill-through-bf16", "detour", "m-above n-above",
     ANY_SIZE_PRODUCT("dashq", "gemm", F16, .edit_x = convert_x_for_bf16_library),
     .origin = UNSEEN},
    {"idle-after-warm-up",
     "stale-input",
     "unwritten differs-between-calls only-after-earlier-calls n-above k-above",
     {.format = "gptq_v2",
      .op = "gemm",
      .contract = {F16},
      KEEPS_HISTORY,
      .run = idle_after_warm_up,
      .context = &(product_steps){0}},
     .origin = UNSEEN},
    {"declines-hard-data",
     "",
     "",
     {.format = "dashq",
      .op = "gemm",
      .contract = {F16},
      .run = decline_outliers,
      .context = &(product_steps){0}},
     .origin = UNSEEN},
    {"right-on-listed-shapes", "k-tail-lost term-lost",
     "last-inputs input-tail weights-wrong k-above n-above",
     ANY_SIZE_PRODUCT("gptq_v2", "gemm", F16, .edit_column = skip_work_on_unlisted_shapes),
     .origin = UNSEEN},
    {"faint-groups-skipped", "term-lost flush-to-zero", "weights-wrong",
     ANY_SIZE_PRODUCT("sym4", "gemm", F32, .edit_column = skip_faint_groups), .origin = UNSEEN},
    {"last-group-zero-plus-one", "zero-off-by-one", "weights-wrong last-inputs input-tail k-above",
     ANY_SIZE_PRODUCT("gptq_v2", "gemm", F16, .edit_column = add_one_to_last_zeros),
     .origin = UNSEEN},
    {"last-lane-takes-neighbours-scale", "column-index", "weights-wrong column-period n-above",
     ANY_SIZE_PRODUCT("gptq_v2", "gemm", BF16, .edit_column = shuffle_first_scale_from_wrong_lane),
     .origin = UNSEEN},
    {"last-tile-ignores-g-idx", "g-idx-ignored group-index",
     "only-act-order weights-wrong last-inputs input-tail k-above",
     ANY_SIZE_PRODUCT("gptq_v2", "gemm", F16, .edit_groups = ignore_g_idx_in_last_tile),
     .origin = UNSEEN},
    {NULL}};
