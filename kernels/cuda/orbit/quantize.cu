// The operations norm, quantize_weight and quantize_activation.
#include "kernels/cuda/codec/stream.cuh"
#include "kernels/cuda/module.cuh"
#include "kernels/cuda/orbit/norm.cuh"
#include "kernels/cuda/orbit/quantize.cuh"

namespace {

constexpr int NORM_THREADS = 128;

__global__ void __launch_bounds__(NORM_THREADS)
    row_norms(FloatRows x, int64_t rows, float *norms, int32_t *refused) {
    for (int64_t row = blockIdx.x; row < rows; row += gridDim.x) {
        const float norm = norm_of_row(x, row);
        if (threadIdx.x == 0) {
            norms[row] = norm;
        }
        if (!isfinite(norm)) {
            refuse(refused);
        }
        __syncthreads();
    }
}

qc_status norm(const qc_call *call, qc_error *error) {
    const qc_tensor *x = qc_input(call, "x");
    const unsigned blocks = x->shape[0] < INT32_MAX ? x->shape[0] : INT32_MAX;
    return launch(row_norms, {blocks, NORM_THREADS}, call->stream, error, FloatRows(*x),
                  x->shape[0], output_data<float>(call, "norms"), call->refused);
}

struct State {
    DeviceArrays arrays;
    Quantizer quantizer;

    qc_status fill(const qc_call *call, qc_error *error) {
        TRY(arrays.allocate(
            call, [&] { quantizer.place(call, arrays); }, error));
        return quantizer.fill(call, error);
    }
};

bool is_weight(const qc_call *call) {
    return qc_input(call, "weight")->dtype != QC_NONE;
}

const qc_tensor &matrix_of(const qc_call *call) {
    return *qc_input(call, is_weight(call) ? "weight" : "x");
}

RowPlan plan_of(const qc_call *call) {
    return quantizer_plan(matrix_of(call).shape[0], call->k, matrix_of(call).dtype);
}

// Rows whose packed codes do not start on a run are written as bytes, and packed afterwards.
bool packs_afterwards(const qc_call *call) {
    return is_weight(call) && call->k % WRITE_RUN != 0;
}

size_t workspace_bytes(const qc_call *call) {
    return plan_of(call).workspace_bytes + (packs_afterwards(call) ? call->n * call->k : 0);
}

QuantizerJob job_of(const qc_call *call) {
    return {static_cast<const State *>(call->state)->quantizer, call, matrix_of(call)};
}

qc_status quantize_weight(const qc_call *call, qc_error *error) {
    QuantizerJob job = job_of(call);
    job.norms = output_data(call, "row_norms");
    job.norm_type = QC_BF16;
    if (!packs_afterwards(call)) {
        job.codes = output_data<uint8_t>(call, "packed");
        job.code_bits = call->bits;
        return quantize_rows(job, call->workspace, call->stream, error);
    }
    job.codes = static_cast<uint8_t *>(call->workspace) + plan_of(call).workspace_bytes;
    TRY(quantize_rows(job, call->workspace, call->stream, error));
    return pack_codes(call, job.codes, call->n * call->k, {*qc_output(call, "packed"), call->bits},
                      error);
}

qc_status quantize_activation(const qc_call *call, qc_error *error) {
    QuantizerJob job = job_of(call);
    job.norms = output_data(call, "norms");
    job.codes = output_data<uint8_t>(call, "codes");
    job.dequantized = output_data(call, "dequantized");
    job.centroids = input_data<float>(call, "centroids");
    return quantize_rows(job, call->workspace, call->stream, error);
}

template <decltype(qc_kernel::run) RUN> void add_quantizer(KernelTable &table, const char *op) {
    qc_kernel &row = add_prepared<State, RUN>(
        table, "orbit", op, [](const qc_call *call) { return plan_of(call).path(); });
    row.workspace_bytes = workspace_bytes;
}

} // namespace

void add_orbit_quantizers(KernelTable &table) {
    table.add("orbit", "norm", norm, ONLY_PATH("rows"));
    add_quantizer<quantize_weight>(table, "quantize_weight");
    add_quantizer<quantize_activation>(table, "quantize_activation");
}
