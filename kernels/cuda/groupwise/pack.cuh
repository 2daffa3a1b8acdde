// Rewrites a layer as records. A block writes one record, and each of its warps one quarter.
#ifndef KERNELS_CUDA_GROUPWISE_PACK_CUH
#define KERNELS_CUDA_GROUPWISE_PACK_CUH

#include "kernels/cuda/groupwise/layer.cuh"
#include "kernels/cuda/groupwise/reader.cuh"

// The part of the layer that a thread's warp writes.
struct RecordPlace {
    uint8_t *record;
    int64_t first_column, start; // the latter is the quarter's first position
    int quarter, lane;

    __device__ explicit RecordPlace(const Tiles &tiles)
        : quarter(threadIdx.x / WARP), lane(threadIdx.x % WARP) {
        const int64_t strip = blockIdx.x / tiles.blocks;
        const int block = blockIdx.x % tiles.blocks;
        record = tiles.record(strip, block);
        first_column = strip * STRIP;
        start = int64_t{block} * BLOCK + quarter * QUARTER;
    }

    __device__ uint8_t *segment(const Tiles &tiles) const {
        return record + code_bytes(tiles.bits) + tiles.segment_offset(quarter);
    }
};

inline Launch each_record(const Tiles &tiles) {
    return {static_cast<unsigned>(tiles.panels * STRIPS_PER_PANEL * tiles.blocks), QUARTERS * WARP};
}

// The products copy a record's padding too, so it must not be left unwritten.
__device__ inline void clear_padding(const Tiles &tiles, uint8_t *record) {
    const int padding = tiles.super_offset + super_bytes(tiles.coding) + threadIdx.x;
    if (padding < tiles.record_bytes) {
        record[padding] = 0;
    }
}

// Where there is no weight, x is 0 and the code only has to keep the weight finite. A segment
// starts with a real input if it has any, so that one's code serves.
template <typename Reader>
__device__ uint32_t code_at(const Layer &layer, const Reader &reader, int64_t column,
                            int64_t position) {
    int64_t input = layer.input_of(position);
    if (input < 0) {
        const int segment_length = QUARTER << layer.tiles.segment_shift;
        input = layer.input_of(position & -segment_length);
    }
    return column < layer.n && input >= 0 ? reader.code(column, input) : 0;
}

// A pair has its first code in its low half, and its second in the high one.
template <typename Reader>
__device__ uint32_t pair_at(const Layer &layer, const Reader &reader, int64_t column,
                            int64_t position) {
    return code_at(layer, reader, column, position) | code_at(layer, reader, column, position + 1)
                                                          << HALF_WORD_BITS;
}

__device__ inline void place_pair(int bits, int pair, uint32_t codes, uint32_t *words) {
    // A pair that lies in the leftover bits is placed one bit at a time.
    const int width = pair < whole_pairs(bits) ? bits : 1;
    const uint32_t mask = (1u << width) - 1;
    for (int bit = 0; bit < bits; bit += width) {
        const Place place = place_of(bits, pair, bit);
        words[place.word] |= (codes >> bit & (mask | mask << HALF_WORD_BITS)) << place.bit;
    }
}

constexpr uint32_t E2M1_SIGNS = (1 | 1 << HALF_WORD_BITS) << E2M1_MAGNITUDE_BITS;

__device__ inline uint32_t place_e2m1_pair(int in_word, uint32_t codes) {
    const uint32_t tiny = (codes & E2M1_SIGNS) << (HALF_WORD_BITS - NIBBLE) |
                          (codes & ~E2M1_SIGNS) << E2M1_LOWEST_BIT;
    if (in_word < E2M1_ROTATED_PAIRS) {
        return __funnelshift_r(tiny, tiny, e2m1_rotation(in_word));
    }
    return (tiny & ~TINY_LOWEST_BITS) | (tiny & TINY_LOWEST_BITS) << BYTE_BITS;
}

// The instructions that decode a table or E4M3 take a pair's codes side by side.
__device__ inline void place_coded_pair(Levels levels, int bits, int pair, uint32_t codes,
                                        uint32_t *words) {
    if (levels == Levels::WHOLE) {
        place_pair(bits, pair, codes, words);
    } else if (levels == Levels::E2M1) {
        words[pair / 4] |= place_e2m1_pair(pair % 4, codes);
    } else {
        const uint32_t both = (codes & UINT16_MAX) | codes >> HALF_WORD_BITS << bits;
        const int bit = 2 * pair * bits;
        words[bit / WORD_BITS] |= both << bit % WORD_BITS;
    }
}

// Writes one lane's words of a quarter. codes_at(column, position) gives a pair.
template <typename CodesAt>
__device__ void pack_codes(const Layer &layer, Levels levels, const RecordPlace &to,
                           CodesAt codes_at) {
    const int bits = layer.tiles.bits;
    uint32_t words[MOST_CODE_BITS] = {};
#pragma unroll 1
    for (int pair = 0; pair < PAIRS; pair++) {
        const int64_t column = to.first_column + to.lane / 4 * LANE_COLUMNS + pair_column(pair);
        const int64_t position = to.start + pair_position(pair) + to.lane % 4 * 2;
        place_coded_pair(levels, bits, pair, codes_at(column, position), words);
    }
    for (int word = 0; word < bits; word++) {
        *reinterpret_cast<uint32_t *>(to.record + word_offset(bits, to.quarter, to.lane, word)) =
            words[word];
    }
}

// Writes one column's scale and zero. A whole warp calls it, one lane for each column of the strip.
template <typename Reader>
__device__ void pack_segment(const Layer &layer, const Reader &reader, int64_t column,
                             int64_t start, uint8_t *segment) {
    const Tiles &tiles = layer.tiles;
    const int64_t input = layer.input_of(start);
    const Group padding = {tiles.zero, 0.0f, 0.0f};
    const Group group = column < layer.n && input >= 0 ? reader.group_of(column, input) : padding;
    const qc_dtype scale_dtype = tiles.scale_bytes == sizeof(float) ? QC_F32 : layer.dtype;
    store_float(segment, scale_dtype, column % STRIP, group.scale);
    uint8_t *zeros = segment + STRIP * tiles.scale_bytes;
    if (tiles.zero_bits == NIBBLE) {
        const uint32_t own = static_cast<uint32_t>(group.zero - tiles.zero);
        const uint32_t next = __shfl_down_sync(ALL_LANES, own, 1);
        if (column % 2 == 0) {
            zeros[column % STRIP / 2] = own | next << NIBBLE;
        }
    } else if (tiles.zero_bits) {
        store_float(zeros, layer.dtype, column % STRIP, group.zero);
    }
}

template <typename Reader>
__global__ void pack_records(Layer layer, const __grid_constant__ Reader reader) {
    const Tiles &tiles = layer.tiles;
    const RecordPlace place(tiles);
    clear_padding(tiles, place.record);
    pack_codes(layer, Levels::WHOLE, place, [&](int64_t column, int64_t position) {
        return pair_at(layer, reader, column, position);
    });
    if (tiles.starts_segment(place.quarter)) {
        pack_segment(layer, reader, place.first_column + place.lane, place.start,
                     place.segment(tiles));
    }
}

inline qc_status pack_tiles(const Layer &layer, const Source &source, void *stream,
                            qc_error *error) {
    return with_reader(source, [&](auto reader) {
        return launch(pack_records<decltype(reader)>, each_record(layer.tiles), stream, error,
                      layer, reader);
    });
}

#endif
