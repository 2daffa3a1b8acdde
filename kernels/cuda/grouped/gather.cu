// Brings x into the order of positions, with zeros in the gaps and rows at a chosen pitch.
#include "kernels/cuda/async.cuh"
#include "kernels/cuda/grouped/layer.cuh"

#include <type_traits>

namespace {

constexpr int THREADS = 512;
constexpr int CHUNK = 16;
constexpr int MOST_STAGED_BYTES = 96 << 10;
constexpr int LEAST_STAGED_ROWS = 8;

// With `staged`, a row is read whole into shared memory, where scattered reads cost less.
template <typename Element>
__global__ void __launch_bounds__(THREADS)
    gather_rows(Rows x, const int32_t *__restrict__ input_at, int64_t length, bool staged,
                Element *__restrict__ to, int64_t pitch) {
    extern __shared__ uint4 staging[];
    const int first = blockIdx.y * THREADS + threadIdx.x, step = gridDim.y * THREADS;
    let_next_kernel_start();
    for (int64_t position = first; input_at && position < length; position += step) {
        asm volatile("prefetch.global.L1 [%0];" ::"l"(input_at + position));
    }
    wait_for_previous_kernel();
    for (int64_t row = blockIdx.x; row < x.count; row += gridDim.x) {
        const Element *from = static_cast<const Element *>(x.data) + row * x.pitch;
        if (staged) {
            __syncthreads();
            for (int chunk = threadIdx.x; chunk < x.width * sizeof(Element) / CHUNK;
                 chunk += THREADS) {
                staging[chunk] = reinterpret_cast<const uint4 *>(from)[chunk];
            }
            __syncthreads();
            from = reinterpret_cast<const Element *>(staging);
        }
#pragma unroll 4
        for (int64_t position = first; position < pitch; position += step) {
            const int64_t input = position >= length ? -1
                                  : input_at         ? input_at[position]
                                                     : position;
            to[row * pitch + position] = input < 0 ? Element{0} : from[input];
        }
    }
}

} // namespace

qc_status gather_inputs(const Layer &layer, const Rows &x, void *to, int64_t pitch, void *stream,
                        qc_error *error) {
    const int64_t size = element_bytes(layer.dtype), row_bytes = x.width * size;
    const bool staged = layer.input_at && x.count >= LEAST_STAGED_ROWS &&
                        row_bytes <= MOST_STAGED_BYTES && row_bytes % CHUNK == 0 &&
                        x.pitch * size % CHUNK == 0;
    const int64_t slices =
        min(ceil_div(pitch, THREADS), max(current_gpu().multiprocessors / x.count, int64_t{1}));
    const Launch shape = {dim3(min(x.count, int64_t{INT32_MAX}), slices), THREADS,
                          staged ? static_cast<size_t>(row_bytes) : 0, 1, true};
    const auto gather = [&](auto *elements) {
        return launch(gather_rows<std::remove_pointer_t<decltype(elements)>>, shape, stream, error,
                      x, layer.input_at, layer.length, staged, elements, pitch);
    };
    return size == sizeof(uint32_t) ? gather(static_cast<uint32_t *>(to))
                                    : gather(static_cast<uint16_t *>(to));
}
