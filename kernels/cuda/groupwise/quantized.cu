// `gemm_quantized`. Unless both operands suit the 8-bit tensor cores, x is decoded to the type of
// y, and the ordinary product does the rest.
//
// Scales can take x far outside the range of f16. So each f16 row is moved by a power of two to the
// top of that range, and its sums are moved back before they are rounded.
#include "formats/activations.h"
#include "kernels/cuda/async.cuh"
#include "kernels/cuda/codec/divide.cuh"
#include "kernels/cuda/groupwise/fp8_product.cuh"
#include "kernels/cuda/groupwise/product.cuh"

namespace {

constexpr int DECODE_THREADS = 1024;

struct QuantizedRows {
    activation_scheme scheme;
    Rows codes; // its width counts values, and its pitch bytes
    const void *scales;
    const uint8_t *zeros;      // may be NULL
    const float *tensor_scale; // likewise

    __device__ float value(int64_t row, int64_t column) const {
        const int64_t index = activation_scale_index(&scheme, codes.width, row, column);
        const uint8_t *bytes = static_cast<const uint8_t *>(codes.data) + row * codes.pitch;
        const float level = activation_level(&scheme, activation_code_at(&scheme, bytes, column));
        const float scale =
            load_scale(scales, scheme.scale_dtype, index) * (tensor_scale ? *tensor_scale : 1.0f);
        return (level - (zeros ? zeros[index] : 0)) * scale;
    }
};

// The greatest power of two by which the row's finite values can be multiplied and stay in f16.
// The whole block calls it.
__device__ int shift_of_row(const QuantizedRows &x, int64_t row) {
    __shared__ uint32_t largest_of_warp[DECODE_THREADS / WARP];
    uint32_t largest = 0;
    for (int64_t column = threadIdx.x; column < x.codes.width; column += DECODE_THREADS) {
        const float value = x.value(row, column);
        largest = max(largest, isfinite(value) ? __float_as_uint(fabsf(value)) : 0);
    }
    largest = __reduce_max_sync(ALL_LANES, largest);
    __syncthreads();
    if (threadIdx.x % WARP == 0) {
        largest_of_warp[threadIdx.x / WARP] = largest;
    }
    __syncthreads();
    largest = __reduce_max_sync(ALL_LANES, largest_of_warp[threadIdx.x % WARP]);
    if (largest == 0) {
        return 0;
    }
    const int shift = ilogbf(LARGEST_F16) - ilogbf(__uint_as_float(largest));
    return ldexpf(__uint_as_float(largest), shift) > LARGEST_F16 ? shift - 1 : shift;
}

// Without `shifts`, no row is moved.
__global__ void __launch_bounds__(DECODE_THREADS)
    decode_rows(const __grid_constant__ QuantizedRows x, void *to, qc_dtype dtype,
                int32_t *shifts) {
    follow_previous_kernel();
    const int64_t width = x.codes.width;
    for (int64_t row = blockIdx.x; row < x.codes.count; row += gridDim.x) {
        const int shift = shifts ? shift_of_row(x, row) : 0;
        if (shifts && threadIdx.x == 0) {
            shifts[row] = shift;
        }
        for (int64_t column = threadIdx.x; column < width; column += DECODE_THREADS) {
            store_float(to, dtype, row * width + column, ldexpf(x.value(row, column), shift));
        }
    }
}

__global__ void finish_rows(const float *sums, const int32_t *shifts, const float *bias, int64_t m,
                            IndexDivisor by_n, f16 *y) {
    follow_previous_kernel();
    const int64_t n = by_n.value;
    FOR_EACH(index, m * n) {
        const int64_t row = by_n.quotient(index);
        y[index] = narrow<f16>(ldexpf(sums[index], -shifts[row]) + bias[index - row * n]);
    }
}

struct QuantizedState : PreparedLayer {
    Fp8Layer fp8;

    qc_status fill(const qc_call *call, qc_error *error) {
        if (!suits_fp8_product(call)) {
            return build(call, Gaps::ALLOWED, error);
        }
        layer.dtype = call->dtype;
        return fp8.build(call, &arrays, error);
    }
};

// NULL if the layer was not prepared for the 8-bit tensor cores.
const Fp8Layer *fp8_layer_of(const qc_call *call) {
    const Fp8Layer &fp8 = static_cast<const QuantizedState &>(prepared_of(call)).fp8;
    return fp8.codes.data ? &fp8 : nullptr;
}

struct QuantizedPlan {
    Product product;
    void *x;
    int32_t *shifts; // only for f16
    size_t workspace_bytes;
};

QuantizedPlan plan_quantized(const qc_call *call) {
    const PreparedLayer &prepared = prepared_of(call);
    const bool shifts_rows = prepared.layer.dtype == QC_F16;
    Workspace workspace(call->workspace);
    void *x = workspace.take<uint8_t>(call->m * call->k * element_bytes(prepared.layer.dtype));
    int32_t *shifts = shifts_rows ? workspace.take<int32_t>(call->m) : nullptr;
    void *y = shifts_rows ? workspace.take<float>(call->m * call->n) : output_data(call, "y");
    const Batch batch = {{x, call->m, call->k, call->k}, y, shifts_rows};
    const Product product = {prepared, batch, fastest_route(prepared.layer, batch),
                             workspace.take<uint8_t>(0)};
    return {product, x, shifts, workspace.used + workspace_bytes(product)};
}

qc_status run_quantized(const qc_call *call, qc_error *error) {
    TRY(check_prepared_dtype(call, error));
    if (const Fp8Layer *fp8 = fp8_layer_of(call)) {
        return fp8->run(call, error);
    }
    quantized_x x;
    TRY(quantized_x_of(call, &x, error));
    const QuantizedRows rows = {x.scheme,
                                {x.codes.data, x.m, x.k, qc_stride(&x.codes, 0)},
                                x.scales.data,
                                static_cast<const uint8_t *>(x.zeros.data),
                                static_cast<const float *>(x.tensor_scale.data)};
    const QuantizedPlan plan = plan_quantized(call);
    const unsigned blocks = min(call->m, int64_t{INT32_MAX});
    TRY(launch(decode_rows, Launch{blocks, DECODE_THREADS}.overlapping(), call->stream, error, rows,
               plan.x, call->dtype, plan.shifts));
    TRY(multiply(plan.product, {}, call->stream, error));
    if (!plan.product.batch.wants_sums) {
        return QC_OK;
    }
    return launch(finish_rows, each_of(call->m * call->n).overlapping(), call->stream, error,
                  static_cast<const float *>(plan.product.batch.y), plan.shifts,
                  prepared_of(call).layer.bias, call->m, IndexDivisor(call->n),
                  output_data<f16>(call, "y"));
}

const char *quantized_path(const qc_call *call) {
    const Fp8Layer *fp8 = fp8_layer_of(call);
    return fp8 ? fp8->path(call)
               : path_name(prepared_of(call).layer, plan_quantized(call).product.route.path);
}

size_t quantized_workspace_bytes(const qc_call *call) {
    const Fp8Layer *fp8 = fp8_layer_of(call);
    return fp8 ? fp8->workspace_bytes(call) : plan_quantized(call).workspace_bytes;
}

} // namespace

void add_quantized_products(KernelTable &table) {
    const size_t first = table.rows.size();
    add_derived_product<QuantizedState, run_quantized>(table, "gemm_quantized", quantized_path,
                                                       quantized_workspace_bytes);
    // Only the 8-bit tensor cores keep fewer bits of a sum than f32 has.
    for (size_t i = first; i < table.rows.size(); i++) {
        qc_kernel &row = table.rows[i];
        if (strcmp(row.format, "fp8") == 0) {
            row.contract.sum_span = BLOCK;
        } else {
            row.contract.sum_bits = F32_FRACTION + 1;
        }
    }
}
