// Round-to-nearest by groups, for every format that has it. A format supplies a Rule:
//
//     Fit fit(float lo, float hi) const            from the range of a group, which includes 0
//     bool keep(Fit, int64_t group) const          stores the group's scale; false refuses it
//
// Groups that fit a warp are fitted and coded in one pass, and so are long ones, which take a
// block. Other shapes take two.
#ifndef KERNELS_CUDA_CODEC_QUANTIZE_CUH
#define KERNELS_CUDA_CODEC_QUANTIZE_CUH

#include "kernels/cuda/codec/floats.cuh"
#include "kernels/cuda/codec/stream.cuh"

// code = clamp(rint(w / scale + before) + after, 0, top) ^ flip
struct Fit {
    float scale, before;
    int after, top;
    uint32_t flip;
};

// A matrix whose rows are cut into groups. A row has `coded_columns` codes: beyond `columns`,
// those of zeros.
struct Groups {
    const void *weights;
    qc_dtype dtype;
    int64_t rows, columns, coded_columns, size, per_row;
    bool codes_fill_words = true; // the stream has no spare bits

    Groups(const qc_tensor &weight, int64_t row_count, int64_t column_count, int64_t group_size,
           bool padded = false)
        : weights(weight.data), dtype(weight.dtype), rows(row_count), columns(column_count),
          coded_columns(padded ? round_up(columns, group_size) : columns), size(group_size),
          per_row(columns > 0 ? (columns - 1) / size + 1 : 0) {}

    bool fit_a_warp() const {
        return size >= WRITE_RUN && WARP * WRITE_RUN % size == 0 && columns % size == 0;
    }

    bool fill_a_block() const {
        return size > WARP * WRITE_RUN && size % WRITE_RUN == 0 && columns % size == 0 &&
               rows * per_row <= INT32_MAX && codes_fill_words;
    }

    bool take_one_pass() const {
        return fit_a_warp() || fill_a_block();
    }

    size_t workspace_bytes() const {
        return take_one_pass() ? 0 : rows * per_row * sizeof(Fit);
    }

    const char *path() const {
        return take_one_pass() ? "one-pass" : "two-pass";
    }
};

// Unlike fminf and fmaxf, it keeps a NaN, so that the range shows every weight that is not finite.
struct Range {
    float lo = 0, hi = 0;

    __device__ void include(float low, float high) {
        asm("min.NaN.f32 %0, %0, %1;" : "+f"(lo) : "f"(low));
        asm("max.NaN.f32 %0, %0, %1;" : "+f"(hi) : "f"(high));
    }

    __device__ void share_among(int lanes) {
        for (int step = 1; step < lanes; step *= 2) {
            include(__shfl_xor_sync(ALL_LANES, lo, step), __shfl_xor_sync(ALL_LANES, hi, step));
        }
    }
};

template <typename Rule>
__device__ void keep_or_refuse(const Rule &rule, Range range, Fit fit, int64_t group,
                               int32_t *refused) {
    if (!rule.keep(fit, group) || !isfinite(range.lo) || !isfinite(range.hi)) {
        refuse(refused);
    }
}

// Adding 1.5 * 2^23 rounds to an integer, ties to even, and leaves it in the low bits.
__device__ inline uint32_t code_of(float quotient, const Fit &fit) {
    constexpr float rounder = 0x1.8p23f;
    const int rounded = __float_as_int(__fadd_rn(__fadd_rn(quotient, fit.before), rounder));
    return __viaddmin_s32_relu(rounded, fit.after - __float_as_int(rounder), fit.top);
}

// A quotient that divide_all leaves inexact is too small to move a code.
__device__ inline uint4 codes_of(float (&weights)[WRITE_RUN], const Fit &fit) {
    divide_all(weights, fit.scale, is_moderate(fit.scale));
    const auto four_from = [&](int i) {
        return low_bytes(code_of(weights[i], fit), code_of(weights[i + 1], fit),
                         code_of(weights[i + 2], fit), code_of(weights[i + 3], fit)) ^
               fit.flip * 0x01010101u;
    };
    return {four_from(0), four_from(4), four_from(8), four_from(12)};
}

template <typename Rule>
__global__ void __launch_bounds__(WRITER_THREADS, 3)
    fit_and_code(Groups groups, Rule rule, CodeStream to, int32_t *refused) {
    const int64_t run = int64_t{blockIdx.x} * WRITER_THREADS + threadIdx.x;
    const bool inside = run * WRITE_RUN < groups.rows * groups.columns;
    const int lanes = static_cast<int>(groups.size) / WRITE_RUN;
    float weights[WRITE_RUN] = {};
    if (inside) {
        load_floats(groups.weights, groups.dtype, run * WRITE_RUN, weights);
    }
    Range range;
#pragma unroll
    for (float weight : weights) {
        range.include(weight, weight);
    }
    range.share_among(lanes);
    const Fit fit = rule.fit(range.lo, range.hi);
    if (inside && (threadIdx.x & (lanes - 1)) == 0) {
        keep_or_refuse(rule, range, fit, run >> (__ffs(lanes) - 1), refused);
    }
    const uint4 codes = codes_of(weights, fit);
    to.write(blockIdx.x, inside ? codes : uint4{});
}

constexpr int MOST_GROUP_THREADS = 256;

// A block reads its group twice, the second time from the cache.
template <typename Rule>
__global__ void __launch_bounds__(MOST_GROUP_THREADS)
    fit_and_code_long(Groups groups, Rule rule, CodeStream to, int32_t *refused) {
    __shared__ float2 warp_ranges[MOST_GROUP_THREADS / WARP];
    const int64_t runs = groups.size / WRITE_RUN, end = (blockIdx.x + int64_t{1}) * runs;
    float weights[WRITE_RUN];
    Range range;
#pragma unroll 2
    for (int64_t run = end - runs + threadIdx.x; run < end; run += blockDim.x) {
        load_floats(groups.weights, groups.dtype, run * WRITE_RUN, weights);
#pragma unroll
        for (float weight : weights) {
            range.include(weight, weight);
        }
    }
    range.share_among(WARP);
    if (threadIdx.x % WARP == 0) {
        warp_ranges[threadIdx.x / WARP] = {range.lo, range.hi};
    }
    __syncthreads();
    for (int warp = 0; warp < blockDim.x / WARP; warp++) {
        range.include(warp_ranges[warp].x, warp_ranges[warp].y);
    }
    const Fit fit = rule.fit(range.lo, range.hi);
    if (threadIdx.x == 0) {
        keep_or_refuse(rule, range, fit, blockIdx.x, refused);
    }
#pragma unroll 1
    for (int64_t run = end - runs + threadIdx.x; run < end; run += blockDim.x) {
        load_floats(groups.weights, groups.dtype, run * WRITE_RUN, weights);
        store_run(to.words, run, codes_of(weights, fit), to.bits);
    }
}

template <typename Rule>
__global__ void fit_groups(Groups groups, Rule rule, Fit *fits, int32_t *refused) {
    FOR_EACH(thread, groups.rows * groups.per_row * WARP) {
        const int64_t group = thread / WARP, row = group / groups.per_row;
        const int64_t start = group % groups.per_row * groups.size;
        const int64_t count = min(groups.size, groups.columns - start);
        const int64_t first = row * groups.columns + start;
        const bool in_pieces = first % 8 == 0 && count % 8 == 0;
        Range range;
        for (int64_t i = thread % WARP * 8; in_pieces && i < count; i += WARP * 8) {
            float weights[8];
            load_floats(groups.weights, groups.dtype, first + i, weights);
            for (float weight : weights) {
                range.include(weight, weight);
            }
        }
        for (int64_t i = thread % WARP; !in_pieces && i < count; i += WARP) {
            const float weight = load_float(groups.weights, groups.dtype, first + i);
            range.include(weight, weight);
        }
        range.share_among(WARP);
        if (thread % WARP == 0) {
            fits[group] = rule.fit(range.lo, range.hi);
            keep_or_refuse(rule, range, fits[group], group, refused);
        }
    }
}

qc_status code_groups(const qc_call *call, const Groups &groups, const Fit *fits,
                      const CodeStream &to, qc_error *error);

template <typename Rule>
qc_status quantize_groups(const qc_call *call, const Groups &groups, const Rule &rule,
                          const CodeStream &to, qc_error *error) {
    if (groups.fit_a_warp()) {
        const unsigned chunks = ceil_div(groups.rows * groups.columns, WRITER_CODES);
        return launch(fit_and_code<Rule>, {chunks, WRITER_THREADS}, call->stream, error, groups,
                      rule, to, call->refused);
    }
    if (groups.fill_a_block()) {
        const int64_t warps = ceil_div(groups.size, 2 * WARP * WRITE_RUN);
        const Launch shape = {unsigned(groups.rows * groups.per_row),
                              unsigned(min(warps * WARP, int64_t{MOST_GROUP_THREADS}))};
        return launch(fit_and_code_long<Rule>, shape, call->stream, error, groups, rule, to,
                      call->refused);
    }
    Fit *fits = static_cast<Fit *>(call->workspace);
    TRY(launch(fit_groups<Rule>, each_of(groups.rows * groups.per_row * WARP), call->stream, error,
               groups, rule, fits, call->refused));
    return code_groups(call, groups, fits, to, error);
}

// Adds the row of a quantizer whose groups GROUPS_OF describes.
template <Groups (*GROUPS_OF)(const qc_call *), typename Table>
void add_group_quantizer(Table &table, const char *format, const char *op,
                         decltype(qc_kernel::run) run) {
    qc_kernel &row =
        table.add(format, op, run, [](const qc_call *call) { return GROUPS_OF(call).path(); });
    row.workspace_bytes = [](const qc_call *call) { return GROUPS_OF(call).workspace_bytes(); };
}

#endif
