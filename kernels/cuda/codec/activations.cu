// `quantize_activations`. A team of threads finds the range of one block, and then codes it.
#include "kernels/cuda/codec/activation_scales.cuh"
#include "kernels/cuda/codec/floats.cuh"
#include "kernels/cuda/gpu.cuh"
#include "kernels/cuda/module.cuh"

namespace {

constexpr int THREADS = 256, PIECE = 8;
// Longer blocks get all of a thread block, and shorter ones part of a warp.
constexpr int64_t LONGEST_IN_A_WARP = 4 * WARP * PIECE;
// Where the whole tensor has one scale, its rows are cut into blocks of this length.
constexpr int64_t TENSOR_BLOCK = WARP * PIECE;
// Every warp that finds the tensor's range ends with atomics on the same two words.
constexpr int64_t MOST_RANGE_THREADS = 1 << 17;

// The bits of the largest magnitudes on each side of 0.
struct TensorRange {
    uint32_t below, above;
};

struct Job {
    Quantizer quantizer;
    const void *x;
    qc_dtype dtype;
    int64_t m, k, block, row_blocks;
    int team; // a power of two up to WARP, or THREADS
    TensorRange *tensor_range;
    const float *given_scale; // of a static quantizer; otherwise NULL
    const uint8_t *given_zero;
    uint8_t *codes, *zeros;
    void *scales;
    float *tensor_scale;
    int32_t *refused;

    // Up to PIECE values from `first`, but none from `end` on. The rest are zeros.
    __device__ void load(int64_t first, int64_t end, float (&values)[PIECE]) const {
        if (first % PIECE == 0 && first + PIECE <= end) {
            load_floats(x, dtype, first, values);
            return;
        }
#pragma unroll 1
        for (int64_t index = first; index < first + PIECE; index++) {
            values[0] = index < end ? load_float(x, dtype, index) : 0.0f;
            cycle<1>(values);
        }
    }

    // `piece` has a code in each byte. FP4 comes only in whole pieces.
    __device__ void store(int64_t first, int64_t end, uint64_t piece) const {
        if (quantizer.scheme.element == ELEMENT_E2M1) {
            constexpr uint32_t even_bytes = 0x6420;
            const uint64_t pairs = piece | piece >> NIBBLE_BITS;
            reinterpret_cast<uint32_t *>(codes)[first / PIECE] =
                pick_bytes(pairs, pairs >> WORD_BITS, even_bytes);
        } else if (first % PIECE == 0 && first + PIECE <= end) {
            reinterpret_cast<uint64_t *>(codes)[first / PIECE] = piece;
        } else {
            for (int64_t index = first; index < min(first + PIECE, end); index++) {
                codes[index] = piece >> (index - first) * BYTE_BITS;
            }
        }
    }

    __device__ void store_scale(int64_t index, const BlockScale &scale) const {
        const qc_dtype type = quantizer.scheme.scale_dtype;
        if (!isfinite(scale.stored)) {
            refuse(refused);
        } else if (is_float8_dtype(type)) {
            static_cast<uint8_t *>(scales)[index] =
                type == QC_E4M3 ? f32_to_e4m3(scale.stored) : ilogbf(scale.stored) + E8M0_BIAS;
        } else {
            store_float(scales, type, index, scale.stored);
        }
        if (zeros) {
            zeros[index] = static_cast<int>(scale.zero);
        }
    }
};

// A thread's share of the values from `start` to `end`: every `step`-th piece from its own.
__device__ Range range_of_share(const Job &job, int64_t start, int64_t end, int64_t own,
                                int64_t step) {
    Range range = {};
    for (int64_t first = start + own * PIECE; first < end; first += step * PIECE) {
        float values[PIECE];
        job.load(first, end, values);
#pragma unroll
        for (int i = 0; i < PIECE; i++) {
            range.add(values[i], first - start + i);
        }
    }
    return range;
}

__device__ Range join_lanes(Range range, int lanes) {
    for (int distance = lanes / 2; distance > 0; distance /= 2) {
        range.add({__shfl_xor_sync(ALL_LANES, range.below, distance),
                   __shfl_xor_sync(ALL_LANES, range.above, distance),
                   __shfl_xor_sync(ALL_LANES, range.peak_key, distance)});
    }
    return range;
}

__device__ Range join_team(Range range, int team) {
    __shared__ Range of_warp[THREADS / WARP];
    range = join_lanes(range, min(team, WARP));
    if (team <= WARP) {
        return range;
    }
    __syncthreads();
    if (threadIdx.x % WARP == 0) {
        of_warp[threadIdx.x / WARP] = range;
    }
    __syncthreads();
    return join_lanes(of_warp[threadIdx.x % (THREADS / WARP)], THREADS / WARP);
}

__global__ void find_tensor_range(const __grid_constant__ Job job) {
    const Range own = range_of_share(job, 0, job.m * job.k, blockIdx.x * blockDim.x + threadIdx.x,
                                     gridDim.x * blockDim.x);
    const Range range = join_lanes(own, WARP);
    if (threadIdx.x % WARP == 0) {
        atomicMax(&job.tensor_range->below, __float_as_uint(range.below));
        atomicMax(&job.tensor_range->above, __float_as_uint(range.above));
    }
}

// The scale that all of x shares, if there is one. Its `step` is NVFP4's tensor scale.
__device__ BlockScale scale_of_tensor(const Job &job) {
    const bool writes = blockIdx.x == 0 && threadIdx.x == 0;
    if (job.given_scale) {
        const float scale = *job.given_scale;
        if (writes && !(scale > 0 && isfinite(scale))) {
            refuse(job.refused);
        }
        return {scale, 1, scale, job.given_zero ? static_cast<float>(*job.given_zero) : 0};
    }
    if (!job.tensor_range) {
        return {};
    }
    const Range range = {__uint_as_float(job.tensor_range->below),
                         __uint_as_float(job.tensor_range->above)};
    const BlockScale scale = job.quantizer.tensor_scale(range);
    if (writes && job.tensor_scale) {
        *job.tensor_scale = scale.stored;
    } else if (writes) {
        job.store_scale(0, scale);
    }
    return scale;
}

__device__ void code_share(const Job &job, int64_t start, int64_t end, const BlockScale &scale) {
    for (int64_t first = start + threadIdx.x % job.team * PIECE; first < end;
         first += job.team * PIECE) {
        float values[PIECE];
        job.load(first, end, values);
        uint64_t piece = 0;
#pragma unroll
        for (int i = 0; i < PIECE; i++) {
            if (!isfinite(values[i])) {
                refuse(job.refused);
            }
            piece |= uint64_t{job.quantizer.code(values[i], scale)} << i * BYTE_BITS;
        }
        job.store(first, end, piece);
    }
}

__global__ void __launch_bounds__(THREADS)
    quantize_blocks(const __grid_constant__ Job job, IndexDivisor by_row_blocks) {
    const BlockScale whole = scale_of_tensor(job);
    const int teams = THREADS / job.team;
    const int64_t blocks = job.m * job.row_blocks;
    // Teams past the last block go on with an empty one, since a warp's lanes shuffle together.
    for (int64_t first = int64_t{blockIdx.x} * teams; first < blocks;
         first += int64_t{gridDim.x} * teams) {
        const int64_t index = first + threadIdx.x / job.team, row = by_row_blocks.quotient(index);
        const int64_t start = row * job.k + (index - row * job.row_blocks) * job.block;
        const int64_t end = index < blocks ? min(start + job.block, (row + 1) * job.k) : start;
        BlockScale scale = whole;
        if (job.quantizer.scheme.extent != EXTENT_TENSOR) {
            const Range own = range_of_share(job, start, end, threadIdx.x % job.team, job.team);
            scale = job.quantizer.block_scale(join_team(own, job.team), whole.step);
            if (index < blocks && threadIdx.x % job.team == 0) {
                job.store_scale(index, scale);
            }
        }
        code_share(job, start, end, scale);
    }
}

bool has_text(const qc_call *call, const char *name, const char *text) {
    return strcmp(qc_parameter(call, name)->text, text) == 0;
}

qc_status read_quantizer(const qc_call *call, Quantizer *quantizer, qc_error *error) {
    activation_scheme &scheme = quantizer->scheme;
    TRY(activation_scheme_parse(qc_parameter(call, "activations")->text, &scheme, error));
    scheme.divisor = static_cast<float>(qc_parameter(call, "divisor")->real);
    scheme.ties = has_text(call, "ties", "away") ? TIES_AWAY : TIES_EVEN;
    scheme.scale_dtype = qc_output(call, "x_scales")->dtype;
    quantizer->rounds_exponent_up = has_text(call, "scale_rule", "up");
    quantizer->rounds_peak_first = has_text(call, "scale_rule", "even");
    return QC_OK;
}

int team_for(int64_t block) {
    int team = 1;
    while (team < WARP && team * PIECE < block) {
        team *= 2;
    }
    return block > LONGEST_IN_A_WARP ? THREADS : team;
}

qc_status quantize(const qc_call *call, qc_error *error) {
    Job job = {{}, input_data(call, "x"), call->dtype, call->m, call->k};
    TRY(read_quantizer(call, &job.quantizer, error));
    const activation_scheme &scheme = job.quantizer.scheme;
    const bool has_one_scale = scheme.extent == EXTENT_TENSOR;
    job.block = min(has_one_scale ? TENSOR_BLOCK : activation_block_length(&scheme, job.k), job.k);
    job.row_blocks = ceil_div(job.k, job.block);
    job.team = team_for(job.block);
    job.given_scale = input_data<float>(call, has_one_scale ? "x_scales" : "x_tensor_scale");
    job.given_zero = input_data<uint8_t>(call, "x_zeros");
    job.codes = output_data<uint8_t>(call, "x_codes");
    job.zeros = output_data<uint8_t>(call, "x_zeros");
    job.scales = output_data(call, "x_scales");
    job.tensor_scale = output_data<float>(call, "x_tensor_scale");
    job.refused = call->refused;
    if ((has_one_scale || scheme.has_tensor_scale) && !job.given_scale) {
        job.tensor_range = static_cast<TensorRange *>(call->workspace);
        TRY(call->device->fill(call->device, job.tensor_range, 0, sizeof(TensorRange), call->stream,
                               error));
        const int64_t threads = min(ceil_div(job.m * job.k, PIECE), MOST_RANGE_THREADS);
        TRY(launch(find_tensor_range, each_of(threads), call->stream, error, job));
    }
    // Even a tensor with no rows has its scale.
    const int64_t threads = max(job.m * job.row_blocks * job.team, int64_t{1});
    return launch(quantize_blocks, {each_of(threads).grid, THREADS}, call->stream, error, job,
                  IndexDivisor(job.row_blocks));
}

} // namespace

void add_activation_quantizer(KernelTable &table) {
    table.add("dense", "quantize_activations", quantize, ONLY_PATH("blocks")).workspace_bytes =
        [](const qc_call *) { return sizeof(TensorRange); };
}
