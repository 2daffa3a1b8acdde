/* A plug-in with one kernel: GPTQ, 4 bits, f32, on the CPU.
 *
 *     cc -O2 -shared -fPIC $(pkg-config --cflags quantcheck) plugin_cpu.c -o kernel.so
 *     quantcheck verify ./kernel.so */
#include <quantcheck/kernel.h>

static int nibble(uint32_t word, int64_t index) {
    return (int)(word >> index % 8 * 4 & 15);
}

static qc_status gemm(const qc_call *call, qc_error *error) {
    (void)error;
    const float *x = qc_input(call, "x")->data;                /* [M, K] */
    const uint32_t *qweight = qc_input(call, "qweight")->data; /* [K / 8, N] */
    const uint32_t *qzeros = qc_input(call, "qzeros")->data;   /* [G, N / 8], each less 1 */
    const float *scales = qc_input(call, "scales")->data;      /* [G, N] */
    const int32_t *g_idx = qc_input(call, "g_idx")->data;      /* [K], or NULL */
    const float *bias = qc_input(call, "bias")->data;          /* [N], or NULL */
    int64_t n_count = call->n;

    for (int64_t m = 0; m < call->m; m++) {
        float *y = (float *)qc_output(call, "y")->data + m * n_count;
        for (int64_t n = 0; n < n_count; n++) {
            y[n] = bias ? bias[n] : 0;
        }
        for (int64_t k = 0; k < call->k; k++) {
            int64_t group = g_idx ? g_idx[k] : k / call->group_size;
            for (int64_t n = 0; n < n_count; n++) {
                int code = nibble(qweight[k / 8 * n_count + n], k);
                int zero = (nibble(qzeros[(group * n_count + n) / 8], n) + 1) % 16;
                y[n] += x[m * call->k + k] * ((float)(code - zero) * scales[group * n_count + n]);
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
        .run = gemm,
    }};
    static const qc_backend backend = {QC_ABI_VERSION, "example", "cpu", kernels, 1};
    return &backend;
}
