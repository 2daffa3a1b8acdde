// The Hopper kernel's arithmetic for 16-bit x: weights are decoded and scaled to x's type in
// registers, while the tensor cores multiply the ones before.
//
// A `Decoder` has x's type as `Element`. For each quarter in turn, `fetch` reads from the record
// and `start` makes that the quarter whose pairs `weight` gives. The two are apart so that the
// reads can be early. `unit` and `tensor_scale` multiply the sums.
#ifndef KERNELS_CUDA_GROUPWISE_WGMMA_DECODED_CUH
#define KERNELS_CUDA_GROUPWISE_WGMMA_DECODED_CUH

#include "kernels/cuda/groupwise/wgmma_kernel.cuh"

template <typename Decoder> struct Decoded {
    template <int HEIGHT> struct Math {
        using Element = typename Decoder::Element;
        static constexpr int ROWS = HEIGHT, X_BYTES = sizeof(Element);
#if HOPPER_CODE
        using Stream = RecordStream;

        __device__ static float multiply(const Share &share, const Tile &, Cursor &cursor, int lane,
                                         TileSums<ROWS> &sums) {
            Decoder decoder(share.job.tiles, share.job.boost, lane);
#pragma unroll 1
            for (int left = cursor.blocks; left > 0; left--, cursor.leave()) {
                add_block(cursor, decoder, sums);
            }
            sums.finish();
            sums.for_each(
                [&](int slot, int column) { sums.at(slot, column) *= decoder.tensor_scale(); });
            return decoder.unit();
        }

        __device__ static void add_block(Cursor &cursor, Decoder &decoder, TileSums<ROWS> &sums) {
            // `depth` groups of `grain` pairs are in use while the next is decoded. Whole quarters
            // are fastest, but need more registers.
            constexpr int grain = is_short_of_registers(ROWS) ? OPERAND_PAIRS : PAIRS;
            constexpr int depth = is_short_of_registers(ROWS) ? 2 : 1;
            const uint8_t *record = cursor.enter();
            decoder.fetch(record, 0);
#pragma unroll
            for (int first = 0; first < QUARTERS * PAIRS; first += grain) {
                const int quarter = first / PAIRS;
                if (first % PAIRS == 0) {
                    decoder.start(record, quarter);
                }
                uint32_t weights[grain];
#pragma unroll
                for (int i = 0; i < grain; i++) {
                    weights[i] = decoder.weight(first % PAIRS + i);
                }
                if ((first + grain) % PAIRS == 0 && quarter + 1 < QUARTERS) {
                    decoder.fetch(record, quarter + 1);
                }
                sums.template start<Element>(weights, cursor.x, first);
                wgmma_wait<depth>();
                if (first == (depth - 1) * grain) {
                    cursor.hand_back();
                }
            }
        }
#endif
    };

    template <int... HEIGHTS> static WgmmaKernel kernel(int rows) {
        return kernel_of_height<Math, HEIGHTS...>(rows);
    }
};

#endif
