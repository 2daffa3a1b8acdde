// Brings x into the order of positions, with zeros in the gaps and rows at a chosen pitch.
#include "kernels/cuda/async.cuh"
#include "kernels/cuda/grouped/layer.cuh"

#include <type_traits>

namespace {

constexpr int THREADS = 512;
constexpr int CHUNK = 16;
constexpr int MOST_STAGED_BYTES = 96 << 10;
constexpr int MOST_SLICES = 1024;

// With `staged`, a row is read whole into shared memory, where scattered reads cost less.
template <typename Element>
__global__ void __launch_bounds__(THREADS)
    gather_rows(Rows x, const int32_t *__restrict__ input_at, int64_t length, bool staged,
                Element *__restrict__ to, int64_t pitch) {
    extern __shared__ uint4 staging[];
    let_next_kernel_start();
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
        for (int64_t position = blockIdx.y * THREADS + threadIdx.x; position < pitch;
             position += gridDim.y * THREADS) {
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
    const bool many_rows = 2 * x.count >= current_gpu().multiprocessors;
    const bool staged = layer.input_at && many_rows && row_bytes <= MOST_STAGED_BYTES &&
                        row_bytes % CHUNK == 0 && x.pitch * size % CHUNK == 0;
    const int64_t slices =
        many_rows ? 1 : min(ceil_div(layer.length, THREADS), int64_t{MOST_SLICES});
    const Launch shape = {dim3(min(x.count, int64_t{INT32_MAX}), slices), THREADS,
                          staged ? static_cast<size_t>(row_bytes) : 0, 1, true};
    const auto gather = [&](auto *elements) {
        return launch(gather_rows<std::remove_pointer_t<decltype(elements)>>, shape, stream, error,
                      x, layer.input_at, layer.length, staged, elements, pitch);
    };
    return size == sizeof(uint32_t) ? gather(static_cast<uint32_t *>(to))
                                    : gather(static_cast<uint16_t *>(to));
}
