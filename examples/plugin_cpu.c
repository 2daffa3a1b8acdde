/* A plug-in with one kernel: GPTQ, 4 bits, f32, on the CPU.
 *
 *     cc -O3 -shared -fPIC $(pkg-config --cflags quantcheck) plugin_cpu.c -o kernel.so
 *     quantcheck verify ./kernel.so */
#include <quantcheck/kernel.h>

enum {
    TILE = 32 /* columns at a time */
};

static int nibble(uint32_t word, int64_t index) {
    return (int)(word >> (index & 7) * 4 & 15);
}

/* Writes a tile of W as [K, TILE], from column `first` on. Columns past N are zeros. */
static void dequantize_tile(const qc_call *call, int64_t first, float *tile) {
    const uint32_t *qweight = qc_input(call, "qweight")->data; /* [K / 8, N] */
    const uint32_t *qzeros = qc_input(call, "qzeros")->data;   /* [G, N / 8], each less 1 */
    const float *scales = qc_input(call, "scales")->data;      /* [G, N] */
    const int32_t *g_idx = qc_input(call, "g_idx")->data;      /* [K], or NULL */
    memset(tile, 0, (size_t)call->k * TILE * sizeof *tile);
    for (int64_t k = 0; k < call->k; k++) {
        int64_t group = g_idx ? g_idx[k] : k / call->group_size;
        for (int64_t n = first; n < first + TILE && n < call->n; n++) {
            int code = nibble(qweight[k / 8 * call->n + n], k);
            int zero = (nibble(qzeros[(group * call->n + n) >> 3], n) + 1) % 16;
            tile[k * TILE + n - first] = (float)(code - zero) * scales[group * call->n + n];
        }
    }
}

static size_t workspace_bytes(const qc_call *call) {
    return (size_t)call->k * TILE * sizeof(float);
}

static qc_status gemm(const qc_call *call, qc_error *error) {
    (void)error;
    const float *x = qc_input(call, "x")->data;       /* [M, K] */
    const float *bias = qc_input(call, "bias")->data; /* [N], or NULL */
    float *y = qc_output(call, "y")->data;            /* [M, N] */
    float *tile = call->workspace;

    for (int64_t first = 0; first < call->n; first += TILE) {
        dequantize_tile(call, first, tile);
        for (int64_t m = 0; m < call->m; m++) {
            float sums[TILE] = {0};
            for (int64_t k = 0; k < call->k; k++) {
                for (int i = 0; i < TILE; i++) {
                    sums[i] += x[m * call->k + k] * tile[k * TILE + i];
                }
            }
            for (int64_t n = first; n < first + TILE && n < call->n; n++) {
                y[m * call->n + n] = sums[n - first] + (bias ? bias[n] : 0);
            }
        }
    }
    return QC_OK;
}

const qc_backend *qc_plugin(void) {
    static const qc_kernel kernels[] = {{
        .format = "gptq",
        .op = "gemm",
        .contract = {.bits = QC_BIT(4), .dtypes = QC_BIT(QC_F32)},
        .workspace_bytes = workspace_bytes,
        .run = gemm,
    }};
    static const qc_backend backend = {QC_ABI_VERSION, "example", "cpu", kernels, 1};
    return &backend;
}
