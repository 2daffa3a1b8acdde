// Our kernel takes few rows and any shape, and cuBLAS takes many rows where it can.
#include "kernels/cuda/groupwise/fp8_product.cuh"

#include "formats/activations.h"
#include "kernels/cuda/codec/divide.cuh"
#include "kernels/cuda/groupwise/dense.cuh"
#include "kernels/cuda/groupwise/order.cuh"
#include "kernels/cuda/groupwise/prepare.cuh"

namespace {

constexpr int64_t TMA_ALIGNMENT = 16;
// Below these, our kernel is faster than cuBLAS; or than cuBLAS and then ours for the last rows.
constexpr int64_t LEAST_CUBLAS_ROWS = 36, LEAST_UNEVEN_CUBLAS_ROWS = 192;
constexpr float NO_DECODING = 0.8f; // waiting for each block's sums costs nearly as much

// How many blocks of 128 inputs share a scale; 0 if some block has more than one.
int blocks_with_one_scale(int64_t group_size, int64_t k) {
    if (group_size >= k) {
        return static_cast<int>(ceil_div(k, BLOCK));
    }
    return group_size % BLOCK == 0 ? static_cast<int>(group_size / BLOCK) : 0;
}

// Writes a matrix of scales as f32, with any steps.
__global__ void write_wide_scales(const void *from, qc_dtype dtype, int64_t rows,
                                  IndexDivisor by_columns, float *to, int64_t row_step,
                                  int64_t column_step) {
    // The next kernel may not start early: it may be one of cuBLAS's, which need not wait for
    // scales.
    wait_for_previous_kernel();
    const int64_t columns = by_columns.value;
    FOR_EACH(index, rows * columns) {
        const int64_t row = by_columns.quotient(index), column = index - row * columns;
        to[row * row_step + column * column_step] = load_scale(from, dtype, index);
    }
}

// `to` gives the place and the steps.
qc_status widen_scales(const qc_tensor &from, int64_t rows, const BlockScales &to, void *stream,
                       qc_error *error) {
    const int64_t columns = from.shape[1];
    return launch(write_wide_scales, each_of(rows * columns).overlapping(), stream, error,
                  from.data, from.dtype, rows, IndexDivisor(columns),
                  const_cast<float *>(to.values), to.row_step, to.block_step);
}

qc_status copy_bytes(const Rows &from, const Rows &to, void *stream, qc_error *error) {
    CUDA_TRY(cudaMemcpy2DAsync(const_cast<void *>(to.data), to.pitch, from.data, from.pitch,
                               from.width, from.count, cudaMemcpyDeviceToDevice,
                               static_cast<cudaStream_t>(stream)));
    return QC_OK;
}

// A box is a panel, whose rows land in shared memory in the order that gives each lane four
// neighbouring columns of y: as [pair of its columns][strip][column of the pair][lane / 4].
TiledTensor panels_of(const Rows &codes) {
    const cuuint64_t pitch = codes.pitch, strips = round_up(codes.count, PANEL) / STRIP;
    constexpr int lane_groups = STRIP / LANE_COLUMNS;
    return {codes.data,
            1,
            MOST_MAP_AXES,
            {cuuint64_t(codes.width), lane_groups, 2, strips, 2},
            {1, LANE_COLUMNS * pitch, pitch, STRIP * pitch, 2 * pitch},
            {BLOCK, lane_groups, 2, STRIPS_PER_PANEL, 2},
            true};
}

// Where x and its scales are once they have a form that the kernels take.
struct Fp8Plan {
    quantized_x given;
    Rows x;
    BlockScales scales;
    bool copies_x, widens_scales;
    Fp8Product for_cublas; // the first rows, or none
    size_t workspace_bytes;
};

Fp8Scaling scaling_of(const Fp8Layer &weights, const Fp8Plan &plan) {
    const BlockScales &of_weights = weights.scales, &of_x = plan.scales;
    const int64_t n = weights.codes.count;
    const int blocks = weights.layer.tiles.blocks;
    const bool x_has_one = of_x.row_step == 0;
    if (of_weights.blocks == blocks && of_x.blocks == blocks) {
        if (x_has_one) {
            return of_weights.rows == n ? Fp8Scaling::TENSORS : Fp8Scaling::NONE;
        }
        return of_weights.rows == 1 ? Fp8Scaling::ROWS : Fp8Scaling::NONE;
    }
    const bool has_blocks =
        of_weights.rows == BLOCK && n % BLOCK == 0 && of_weights.blocks == 1 && of_x.blocks == 1;
    return has_blocks && !x_has_one ? Fp8Scaling::BLOCKS : Fp8Scaling::NONE;
}

// K is in whole blocks, since some of cuBLAS's kernels drop the terms after their last one. cuBLAS
// also needs aligned rows of y, but accepts a y of one column and then scales it wrongly.
bool shape_suits_cublas(const qc_call *call) {
    return call->k % BLOCK == 0 && call->n * element_bytes(call->dtype) % TMA_ALIGNMENT == 0;
}

// The rows that cuBLAS should take, which may be none.
Fp8Product part_for_cublas(const Fp8Layer &weights, const Fp8Plan &plan, const qc_call *call,
                           Workspace *workspace) {
    const Fp8Scaling scaling = scaling_of(weights, plan);
    const bool has_blocks = scaling == Fp8Scaling::BLOCKS;
    Rows x = plan.x;
    x.count -= has_blocks ? x.count % CUBLAS_SCALE_MULTIPLE : 0;
    const int64_t least = x.count == call->m ? LEAST_CUBLAS_ROWS : LEAST_UNEVEN_CUBLAS_ROWS;
    if (scaling == Fp8Scaling::NONE || !shape_suits_cublas(call) || x.count < least ||
        (weights.layer.has_bias && !weights.layer.narrow_bias)) {
        return {};
    }
    const Fp8Product product = {scaling,
                                call->dtype,
                                x,
                                weights.codes,
                                has_blocks ? workspace->take<float>(x.count * x.width / BLOCK)
                                           : plan.scales.values,
                                weights.scales.values,
                                weights.layer.narrow_bias,
                                output_data(call, "y"),
                                workspace->take<uint8_t>(dense_workspace_bytes(x.count, call->n))};
    return cublas_takes(product) ? product : Fp8Product{};
}

Fp8Plan plan_fp8(const Fp8Layer &weights, const qc_call *call) {
    Fp8Plan plan = {};
    (void)quantized_x_of(call, &plan.given, nullptr); // the call has been planned
    const quantized_x &x = plan.given;
    Workspace workspace(call->workspace);
    plan.x = {x.codes.data, x.m, x.k, qc_stride(&x.codes, 0)};
    plan.copies_x = plan.x.pitch % TMA_ALIGNMENT != 0;
    if (plan.copies_x) {
        plan.x.pitch = round_up(x.k, TMA_ALIGNMENT);
        plan.x.data = workspace.take<uint8_t>(x.m * plan.x.pitch);
    }
    const int64_t row_blocks = activation_row_blocks(&x.scheme, x.k);
    plan.scales = {static_cast<const float *>(x.scales.data),
                   x.scheme.extent == EXTENT_TENSOR ? 0 : row_blocks, 1, 1,
                   blocks_with_one_scale(activation_block_length(&x.scheme, x.k), x.k)};
    plan.widens_scales = x.scales.dtype != QC_F32;
    if (plan.widens_scales) {
        plan.scales.values = workspace.take<float>(element_count(&x.scales));
    }
    plan.for_cublas = part_for_cublas(weights, plan, call, &workspace);
    plan.workspace_bytes = workspace.used;
    return plan;
}

qc_status multiply_rows(const Fp8Layer &weights, const Fp8Plan &plan, int64_t first,
                        const qc_call *call, qc_error *error) {
    const Rows &x = plan.x;
    const int64_t y_row_bytes = call->n * element_bytes(call->dtype);
    for (; first < x.count; first += MOST_WGMMA_ROWS) {
        const Batch batch = {{static_cast<const uint8_t *>(x.data) + first * x.pitch,
                              min(x.count - first, MOST_WGMMA_ROWS), x.width, x.pitch},
                             output_data<uint8_t>(call, "y") + first * y_row_bytes};
        WgmmaJob job = {};
        job.x_scales = plan.scales;
        job.x_scales.values += first * plan.scales.row_step;
        job.weight_scales = weights.scales;
        job.weights = weights.map;
        TRY(launch_wgmma({weights.layer, batch, fp8_wgmma_kernel, 1, 1, NO_DECODING}, job,
                         call->stream, error));
    }
    return QC_OK;
}

} // namespace

bool suits_fp8_product(const qc_call *call) {
    packed_layer stored;
    activation_scheme scheme;
    if (!current_gpu().hopper || call->dtype == QC_F32 ||
        find_layer(call, &stored, nullptr) != QC_OK ||
        activation_scheme_parse(qc_parameter(call, "activations")->text, &scheme, nullptr) !=
            QC_OK) {
        return false;
    }
    const layer_layout &layout = stored.layout;
    const int64_t k = layout.dims.k;
    return strcmp(stored.format->name, "fp8") == 0 && scheme.element == ELEMENT_E4M3 &&
           size_suits_tiles(layout.dims, 1) && layout.dims.n < INT32_MAX / 2 &&
           blocks_with_one_scale(layout.fields[ROLE_SCALE].block_columns, k) &&
           blocks_with_one_scale(activation_block_length(&scheme, k), k);
}

qc_status Fp8Layer::build(const qc_call *call, DeviceArrays *arrays, qc_error *error) {
    TRY(prepare_dense(error));
    packed_layer stored;
    TRY(find_layer(call, &stored, error));
    const layout_field &field = stored.layout.fields[ROLE_SCALE];
    const int64_t n = stored.layout.dims.n, k = stored.layout.dims.k;
    const Bias bias = bias_of(call, stored.layout);
    layer = {call->dtype, n, k};
    layer.has_bias = bias.data != nullptr;
    layer.tiles.panels = ceil_div(n, PANEL);
    layer.tiles.blocks = static_cast<int>(ceil_div(k, BLOCK));
    layer.tiles.record_bytes = code_bytes(BYTE_BITS);
    codes = {nullptr, n, k, round_up(k, TMA_ALIGNMENT)};
    scales = {nullptr, field.columns == 1 ? 1 : round_up(field.columns, CUBLAS_SCALE_MULTIPLE), 1,
              static_cast<int>(min(field.block_rows, n)),
              blocks_with_one_scale(field.block_columns, k)};
    uint8_t *start = nullptr, *end = nullptr;
    const auto place = [&] {
        codes.data = start = arrays->take<uint8_t>(layer.padded_columns() * codes.pitch);
        scales.values = arrays->take<float>(field.rows * scales.row_step);
        end = arrays->take<uint8_t>(0);
        layer.bias = arrays->take<float>(layer.padded_columns());
        if (bias.data && bias.dtype == layer.dtype) {
            layer.narrow_bias =
                arrays->take<uint8_t>(layer.padded_columns() * element_bytes(layer.dtype));
        }
    };
    TRY(arrays->allocate(call, place, error));
    TRY(call->device->fill(call->device, start, 0, end - start, call->stream, error));
    TRY(copy_bytes({stored.tensors[FP8_CODES].data, n, k, k}, codes, call->stream, error));
    TRY(widen_scales(stored.tensors[FP8_SCALES], field.rows, scales, call->stream, error));
    TRY(copy_bias(layer, bias, call->stream, error));
    return make_tensor_map_of_axes(panels_of(codes), &map, error);
}

const char *Fp8Layer::path(const qc_call *call) const {
    return plan_fp8(*this, call).for_cublas.x.count ? "fp8-cublas" : "fp8-wgmma";
}

size_t Fp8Layer::workspace_bytes(const qc_call *call) const {
    return plan_fp8(*this, call).workspace_bytes;
}

qc_status Fp8Layer::run(const qc_call *call, qc_error *error) const {
    if (call->m == 0) {
        return QC_OK;
    }
    const Fp8Plan plan = plan_fp8(*this, call);
    const quantized_x &x = plan.given;
    if (plan.copies_x) {
        TRY(copy_bytes({x.codes.data, x.m, x.k, qc_stride(&x.codes, 0)}, plan.x, call->stream,
                       error));
    }
    if (plan.widens_scales) {
        TRY(widen_scales(x.scales, x.scales.shape[0], plan.scales, call->stream, error));
    }
    const int64_t rows = plan.for_cublas.x.count;
    if (plan.for_cublas.scaling == Fp8Scaling::BLOCKS) {
        TRY(widen_scales(x.scales, rows, {plan.for_cublas.x_scales, 1, rows}, call->stream, error));
    }
    if (rows > 0) {
        TRY(multiply_fp8(plan.for_cublas, call->stream, error));
    }
    return multiply_rows(*this, plan, rows, call, error);
}
