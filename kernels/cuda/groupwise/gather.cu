// Brings x into the order of positions, with zeros in the gaps and rows at a chosen pitch.
// Gathering inside the GEMV would be no faster, since every block would repeat it.
#include "kernels/cuda/async.cuh"
#include "kernels/cuda/groupwise/layer.cuh"

namespace {

constexpr int THREADS = 256;
constexpr int PIECE_BYTES = 16;
constexpr int MOST_STAGED_BYTES = 96 << 10;

// The inputs that fill 16 bytes of a gathered row; -1 for a zero.
template <typename Element> struct alignas(PIECE_BYTES) Sources {
    static constexpr int COUNT = PIECE_BYTES / sizeof(Element);
    int32_t inputs[COUNT];

    __device__ uint4 gather(const Element *row) const {
        uint4 piece;
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            reinterpret_cast<Element *>(&piece)[i] = inputs[i] < 0 ? Element{0} : row[inputs[i]];
        }
        return piece;
    }
};

// A block takes a slice of a row. If it is STAGED, the whole row first goes to shared memory, where
// scattered reads cost less.
template <typename Element, bool STAGED>
__global__ void __launch_bounds__(THREADS)
    gather_rows(Rows x, const int32_t *input_at, int pieces, uint4 *to) {
    extern __shared__ uint4 staging[];
    const auto *sources = reinterpret_cast<const Sources<Element> *>(input_at);
    const int first = blockIdx.y * THREADS + threadIdx.x, step = gridDim.y * THREADS;
    let_next_kernel_start();
    const Sources<Element> early = sources[min(first, pieces - 1)];
    wait_for_previous_kernel();
    for (int64_t row = blockIdx.x; row < x.count; row += gridDim.x) {
        const Element *from = static_cast<const Element *>(x.data) + row * x.pitch;
        if constexpr (STAGED) {
            __syncthreads();
            for (int i = threadIdx.x; i < int(x.width) / early.COUNT; i += THREADS) {
                copy_async(shared_address(staging + i), from + i * early.COUNT);
            }
            commit_copies();
            wait_for_copies<0>();
            __syncthreads();
            from = reinterpret_cast<const Element *>(staging);
        }
        if (first < pieces) {
            to[row * pieces + first] = early.gather(from);
        }
#pragma unroll 2
        for (int piece = first + step; piece < pieces; piece += step) {
            const Sources<Element> own = sources[piece];
            to[row * pieces + piece] = own.gather(from);
        }
    }
}

// For x that is in order, but whose rows are not aligned.
template <typename Element> __global__ void align_rows(Rows x, Element *to, int64_t pitch) {
    follow_previous_kernel();
    FOR_EACH(index, x.count * pitch) {
        const int64_t row = index / pitch, input = index % pitch;
        to[index] = input < x.width ? static_cast<const Element *>(x.data)[row * x.pitch + input]
                                    : Element{0};
    }
}

template <typename Element>
qc_status gather_as(const Layer &layer, const Rows &x, void *to, int64_t pitch, void *stream,
                    qc_error *error) {
    if (!layer.input_at) {
        return launch(align_rows<Element>, each_of(x.count * pitch).overlapping(), stream, error, x,
                      static_cast<Element *>(to), pitch);
    }
    constexpr int per_piece = Sources<Element>::COUNT;
    const size_t row_bytes = x.width * sizeof(Element);
    const bool staged = row_bytes <= MOST_STAGED_BYTES && (x.width | x.pitch) % per_piece == 0;
    const int pieces = static_cast<int>(pitch / per_piece);
    // Each slice reads the whole row. Few blocks also leave room for the product to start.
    const int multiprocessors = current_gpu().multiprocessors;
    const int blocks = (x.count > multiprocessors ? 4 : 1) * multiprocessors;
    const int64_t slices = min(int64_t{ceil_div(pieces, THREADS)}, ceil_div(blocks, x.count));
    const Launch shape = {dim3(min(x.count, int64_t{INT32_MAX}), slices), THREADS,
                          staged ? row_bytes : 0, 1, true};
    return launch(staged ? gather_rows<Element, true> : gather_rows<Element, false>, shape, stream,
                  error, x, layer.input_at, pieces, static_cast<uint4 *>(to));
}

} // namespace

qc_status gather_inputs(const Layer &layer, const Rows &x, void *to, int64_t pitch, void *stream,
                        qc_error *error) {
    return (layer.dtype == QC_F32 ? gather_as<uint32_t> : gather_as<uint16_t>)(layer, x, to, pitch,
                                                                               stream, error);
}
