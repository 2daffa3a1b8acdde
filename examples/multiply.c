/* Quantizes a matrix to sym4, and multiplies by it on OpenBLAS. */
#include <quantcheck/ops.h>

enum {
    N = 2,
    K = 128
};

static qc_status multiply(float *weight, float *x, float *y, qc_error *error) {
    const qc_backend *blas = NULL;
    qc_call quantize = {.format = "sym4", .op = "quantize"};
    qc_set_input(&quantize, "weight", (qc_tensor){weight, QC_F32, 2, {N, K}, 0});
    qc_status status = qc_backend_open("blas", &blas, error);
    if (status == QC_OK) {
        status = qc_run(blas, &quantize, NULL, error);
    }
    if (status != QC_OK) {
        return status;
    }
    qc_call gemm = {.format = "sym4", .op = "gemm"};
    qc_set_input(&gemm, "x", (qc_tensor){x, QC_F32, 2, {1, K}, 0});
    qc_set_input(&gemm, "q_weight", *qc_output(&quantize, "q_weight"));
    qc_set_input(&gemm, "scales", *qc_output(&quantize, "scales"));
    status = qc_run(blas, &gemm, NULL, error);
    if (status == QC_OK) {
        memcpy(y, qc_output(&gemm, "y")->data, N * sizeof *y);
    }
    qc_free_outputs(&gemm);
    qc_free_outputs(&quantize);
    return status;
}

int main(void) {
    float weight[N][K] = {{7, 1.2f}, {-14, 4.4f}};
    float x[K] = {1, 1};
    float y[N];
    qc_error error;
    if (multiply(weight[0], x, y, &error) != QC_OK) {
        fprintf(stderr, "%s\n", error.message);
        return 1;
    }
    /* The rows' steps are 1 and 2, so the weights become (7, 1) and (-14, 4). */
    printf("y = %g %g\n", y[0], y[1]);
    return y[0] == 8 && y[1] == -10 ? 0 : 1;
}
