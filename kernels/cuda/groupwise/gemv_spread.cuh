// The GEMV's arithmetic for one or two rows of x and a coded layer with one group in each quarter.
//
// An instruction has room for eight rows. Each quarter of a record gets two of them, and sees zeros
// in the others. So the quarters' sums stay apart in one set of registers, and a lane applies the
// scales of one quarter rather than those of all four.
#ifndef KERNELS_CUDA_GROUPWISE_GEMV_SPREAD_CUH
#define KERNELS_CUDA_GROUPWISE_GEMV_SPREAD_CUH

#include "kernels/cuda/groupwise/coded.cuh"
#include "kernels/cuda/groupwise/gemv_mma.cuh"

constexpr int SPREAD_ROWS = OCTET / QUARTERS;

// The pair of levels for each byte of two codes, in shared memory. Every lane has a copy in a bank
// of its own.
template <typename T> class PairTable {
  public:
    static constexpr int ENTRY_BYTES = WARP * sizeof(uint32_t);
    static constexpr int BYTES = TABLE_ENTRIES * TABLE_ENTRIES * ENTRY_BYTES;

    // The whole block calls it.
    __device__ void fill(const Tiles &tiles, uint32_t address, int lane) {
        const uint32_t own = narrow_pair<T>(tiles.table[lane % TABLE_ENTRIES], 0);
        constexpr int entry_threads = ENTRY_BYTES / sizeof(uint4);
#pragma unroll 4
        for (int i = threadIdx.x; i < BYTES / sizeof(uint4); i += blockDim.x) {
            const int codes = i / entry_threads;
            const uint32_t pair = __shfl_sync(ALL_LANES, own, codes) |
                                  __shfl_sync(ALL_LANES, own, codes >> NIBBLE) << HALF_WORD_BITS;
            shared_pointer<uint4>(address)[i] = {pair, pair, pair, pair};
        }
        first = address + lane * sizeof(uint32_t);
        __syncthreads();
    }

    // A dot product picks the byte and scales it in one instruction.
    __device__ uint32_t look_up(uint32_t word, int byte) const {
        return *shared_pointer<uint32_t>(
            __dp4a(word, uint32_t{ENTRY_BYTES} << byte * CHAR_BIT, first));
    }

  private:
    uint32_t first;
};

template <typename T, typename Known> struct SpreadSums : NoTable {
    using Element = T;
    static constexpr Coding CODING = Known::coding();
    static constexpr bool HAS_TABLE = CODING.levels == Levels::TABLE, LEAN = true;
    static constexpr int ROWS = SPREAD_ROWS, WIDTH = CODING.bits, TAIL_SWEEPS = 1;
    static constexpr int TABLE_BYTES = HAS_TABLE ? PairTable<T>::BYTES : 0;
    static_assert(!CODING.has_halves);

    LevelDecoder<T> decoder;
    PairTable<T> table;
    ScaleReader groups;
    int rows, lane, x_offset;
    float totals[2][4] = {}; // [tile][2 * column + row], of the quarter lane % 4

    __device__ SpreadSums(const Tiles &tiles, int rows, int lane)
        : decoder(tiles, Known::coding(), lane), groups(lane), rows(rows), lane(lane) {
        const int row = min(lane % ROWS, rows - 1), quarter = lane % OCTET / ROWS;
        x_offset = kept(tiles.record_bytes + row * staged_row_bytes(sizeof(T)) +
                        quarter * QUARTER * sizeof(T) + lane / OCTET * COPY_BYTES);
    }

    __device__ void fill_table(const Tiles &tiles, uint32_t address) {
        if constexpr (HAS_TABLE) {
            table.fill(tiles, address, lane);
        }
    }

    __device__ void add_record(const Tiles &tiles, const uint8_t *record) {
        uint32_t inputs[4];
        load_matrices(inputs, shared_address(record) + x_offset);
        groups.enter(tiles, Known::coding(), record);
        groups.load(tiles, Known::coding(), record, lane % QUARTERS, 0);
        float sums[2][4] = {}, minus_inputs[4] = {};
#pragma unroll
        for (int quarter = 0; quarter < QUARTERS; quarter++) {
            uint32_t levels[PAIRS], own_inputs[4];
            decode(record, quarter, levels);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                own_inputs[i] = lane / 4 / ROWS == quarter ? inputs[i] : 0;
            }
#pragma unroll
            for (int i = 0; i < 4; i++) {
                mma(T{}, sums[i % 2], levels + 4 * i, own_inputs + i / 2 * 2);
            }
        }
        if constexpr (CODING.has_minima) {
            subtract_inputs<T>(minus_inputs, inputs);
            subtract_inputs<T>(minus_inputs, inputs + 2);
        }
#pragma unroll
        for (int i = 0; i < 8; i++) {
            float &total = totals[i / 4][i % 4];
            total = fmaf(sums[i / 4][i % 4], groups.scales[i / 2], total);
            if constexpr (CODING.has_minima) {
                total = fmaf(minus_inputs[i % 2], groups.minima[i / 2], total);
            }
        }
    }

    __device__ void decode(const uint8_t *record, int quarter, uint32_t (&levels)[PAIRS]) const {
        if constexpr (HAS_TABLE) {
            const Codes<NIBBLE> codes(record, quarter, lane);
#pragma unroll
            for (int pair = 0; pair < PAIRS; pair++) {
                levels[pair] = table.look_up(codes.words[pair / 4], pair % 4);
            }
        } else {
            decoder.compute(Known::coding(), record, quarter, lane, levels);
        }
    }

    // As [row][column].
    __device__ void store(float *to) const {
#pragma unroll
        for (int i = 0; i < 8; i++) {
            float sum = totals[i / 4][i % 4];
            sum += __shfl_xor_sync(ALL_LANES, sum, 1);
            sum += __shfl_xor_sync(ALL_LANES, sum, 2);
            if (lane % QUARTERS == i / 2 && i % 2 < rows) {
                to[i % 2 * STRIP + lane] = sum;
            }
        }
    }
};

#endif
