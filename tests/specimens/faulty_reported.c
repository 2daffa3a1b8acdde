/* Products with a fault that users of a published kernel have reported. */
#include "base/sizes.h"
#include "tests/specimens/product.h"

#include <cblas.h>

/* Decodes `count` inputs of a row or column whose bytes lie `stride` apart. */
static void look_up(const uint8_t *bytes, int64_t stride, const float *table, float *values,
                    int64_t count) {
    for (int64_t k = 0; k < count; k += 2, bytes += stride) {
        values[k] = table[*bytes & 15];
        values[k + 1] = table[*bytes >> 4];
    }
}

/* OrbitQuant's gemm_lut, which takes each row's token norm from `norm_of`. */
static qc_status run_table_product(const qc_call *call, float (*norm_of)(const qc_call *, int64_t),
                                   qc_error *error) {
    int64_t m = call->m, n = call->n, k = call->k;
    int64_t panel = min_i64(n, 256);
    float *x = malloc(((m + panel) * k + m * panel) * sizeof(float));
    if (!x) {
        return QC_FAIL(error, QC_ERROR_MEMORY, "out of memory");
    }
    float *weights = x + m * k;
    float *sums = weights + panel * k;
    const uint8_t *native = qc_input(call, "w_native")->data;
    const float *row_scale = qc_input(call, "row_scale")->data;
    const qc_tensor *bias = qc_input(call, "bias");
    const qc_tensor *y = qc_output(call, "y");
    look_up(qc_input(call, "a_packed")->data, 1, qc_input(call, "a_centroids")->data, x, m * k);
    for (int64_t first = 0; first < n; first += panel) {
        int64_t width = min_i64(panel, n - first);
        /* Short runs of K keep the bytes that neighbouring columns share in the cache. */
        for (int64_t start = 0; start < k; start += 64) {
            const float *table = qc_input(call, "w_centroids")->data;
            for (int64_t i = 0; i < width; i++) {
                look_up(native + start / 2 * n + first + i, n, table, weights + i * k + start,
                        min_i64(64, k - start));
            }
        }
        cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, (int)m, (int)width, (int)k, 1, x,
                    (int)k, weights, (int)k, 0, sums, (int)width);
        for (int64_t row = 0; row < m; row++) {
            double norm = norm_of(call, row);
            for (int64_t i = 0; i < width; i++) {
                double added = tensor_present(bias) ? tensor_float(bias, first + i) : 0;
                double value = sums[row * width + i] * norm * row_scale[first + i] + added;
                tensor_set_float(y, row * n + first + i, (float)value);
            }
        }
    }
    free(x);
    return QC_OK;
}

/* With ragged rows and columns, a tile stores as many columns as remain, counted in 16 bits. */
static bool skips_past_wrapped_edge(const column *c, int64_t m) {
    (void)m;
    int16_t remaining = (int16_t)(c->call->n - c->n / 64 * 64);
    return c->call->m % 32 != 0 && c->call->n % 64 != 0 && c->n % 64 >= remaining;
}

/* The path for one row and fewer than 8 outputs takes a scale's bits for its value. */
static void leave_scales_undecoded(column *c) {
    if (c->call->m == 1 && c->call->n < 8 && c->k >= 512) {
        EACH(k) {
            c->scale[k] = f32_to_bf16(c->scale[k]);
        }
    }
}

/* Item b of an x of [B, M, K] is taken to start at row b, not at row b * M. */
static void step_batches_by_one_row(const column *c) {
    const qc_tensor *x = qc_input(c->call, "x");
    int64_t rows = x->rank > 2 ? x->shape[x->rank - 2] : c->call->m;
    for (int64_t m = c->call->m - 1; m >= rows; m--) {
        memmove(x_row(c, m), x_row(c, m / rows + m % rows), c->k * sizeof(float));
    }
}

/* With groups of 32, a tile of 128 inputs masks x past K, but loads the next scale all the same. */
static void load_scale_past_last_group(column *c) {
    const qc_tensor *scales = qc_input(c->call, "scales");
    if (c->call->group_size == 32 && scales->shape[0] % 4 != 0) {
        c->bias += 0 * tensor_float(scales, scales->shape[0] * c->call->n + c->n);
    }
}

/* The exponents of four rows' norms are shifted into one word unmasked, so each is ORed with the
 * top of the next norm's significand. Powers of two have only zeros there. */
static float norm_with_spilled_exponent(const qc_call *call, int64_t m) {
    const float *norms = qc_input(call, "token_norms")->data;
    if (m % 4 == 3 || m + 1 == call->m) {
        return norms[m];
    }
    uint32_t spilled = f32_bits(norms[m + 1]) >> 15 & 0xff;
    return f32_from_bits(f32_bits(norms[m]) | spilled << 23);
}

static qc_status run_with_spilled_exponents(const qc_call *call, qc_error *error) {
    return run_table_product(call, norm_with_spilled_exponent, error);
}

/* Up to 64 rows go in tiles of 16, but their norms are found as for tiles of 32. */
static float norm_within_tile_of_32(const qc_call *call, int64_t m) {
    const float *norms = qc_input(call, "token_norms")->data;
    return norms[call->m <= 64 ? m / 32 * 32 + m % 16 : m];
}

static qc_status run_with_misindexed_norms(const qc_call *call, qc_error *error) {
    return run_table_product(call, norm_within_tile_of_32, error);
}

const specimen faulty_reported[] = {
    {"edge-distance-in-16-bits", "",
     "unwritten n-above n-not-multiple m-not-multiple first-columns column-range",
     ANY_SIZE_PRODUCT("gptq_v2", "gemm", F16, .skips = skips_past_wrapped_edge),
     .origin = TUNED_TO},
    {"narrow-path-raw-scales", "scale-misapplied scale-type",
     "m-below n-below k-above weights-wrong",
     ANY_SIZE_PRODUCT("dashq", "gemm", BF16, .edit_column = leave_scales_undecoded),
     .origin = TUNED_TO},
    {"batch-stride-is-row-stride", "row-index", "only-with-option m-above last-rows",
     ANY_SIZE_PRODUCT("sym4", "linear", F16, .edit_x = step_batches_by_one_row),
     .origin = TUNED_TO},
    {"scale-tail-unmasked", "padding-times-zero",
     "reads-padding out-of-bounds nan k-not-multiple group-below",
     ANY_SIZE_PRODUCT("gptq_v2", "gemm", BF16, .edit_column = load_scale_past_last_group),
     .origin = TUNED_TO},
    {"significand-spills-into-exponent",
     "scale-misapplied norm-index",
     "m-above row-period",
     {.format = "orbit", .op = "gemm_lut", .contract = {BF16}, .run = run_with_spilled_exponents},
     .origin = TUNED_TO},
    {"norms-indexed-for-taller-tile",
     "norm-index",
     "m-above m-below row-period row-range last-rows",
     {.format = "orbit", .op = "gemm_lut", .contract = {BF16}, .run = run_with_misindexed_norms},
     .origin = TUNED_TO},
    {NULL}};
