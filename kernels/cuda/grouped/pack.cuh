// Rewrites a layer as records. A block writes one record, and each of its warps one quarter.
#ifndef KERNELS_CUDA_GROUPED_PACK_CUH
#define KERNELS_CUDA_GROUPED_PACK_CUH

#include "kernels/cuda/grouped/layer.cuh"

// -1 in a gap and past the end.
__device__ inline int64_t input_at(const Layer &layer, int64_t position) {
    return position >= layer.length ? -1 : layer.input_at ? layer.input_at[position] : position;
}

// Where there is no weight, x is 0 and the code only has to keep the weight finite. A segment
// starts with a real input if it has any, so that one's code serves.
__device__ inline uint32_t code_at(const Layer &layer, const Source &source, int64_t column,
                                   int64_t quarter_start, int offset) {
    const int64_t segment_start = quarter_start & -(QUARTER << layer.tiles.segment_shift);
    int64_t input = input_at(layer, quarter_start + offset);
    if (input < 0) {
        input = input_at(layer, segment_start);
    }
    return column < source.n && input >= 0 ? source.code(column, input) : 0;
}

__device__ inline void pack_codes(const Layer &layer, const Source &source, int64_t first_column,
                                  int64_t start, int quarter, int lane, uint8_t *record) {
    const int bits = source.bits;
    uint32_t words[8] = {};
#pragma unroll 1
    for (int index = 0; index < 2 * PAIRS; index++) {
        const int pair = index / 2, half = index % 2;
        const int64_t column = first_column + lane / 4 * LANE_COLUMNS + pair_column(pair);
        const uint32_t code =
            code_at(layer, source, column, start, pair_position(pair) + lane % 4 * 2 + half);
        const int run = pair < whole_pairs(bits) ? bits : 1;
        for (int bit = 0; bit < bits; bit += run) {
            const Place place = place_of(bits, pair, bit);
            words[place.word] |= (code >> bit & ((1u << run) - 1)) << (place.bit + 16 * half);
        }
    }
    for (int word = 0; word < bits; word++) {
        *reinterpret_cast<uint32_t *>(record + word_offset(bits, quarter, lane, word)) =
            words[word];
    }
}

__device__ inline void pack_segment(const Layer &layer, const Source &source, int64_t column,
                                    int64_t start, uint8_t *segment) {
    const Tiles &tiles = layer.tiles;
    const int64_t input = input_at(layer, start);
    const int64_t group = column < source.n && input >= 0 ? source.group(column, input) : -1;
    const qc_dtype scale_dtype = tiles.scale_bytes == sizeof(float) ? QC_F32 : source.dtype;
    store_float(segment, scale_dtype, column % STRIP, group < 0 ? 0.0f : source.scale(group));
    uint8_t *zeros = segment + STRIP * tiles.scale_bytes;
    const float zero = group < 0 ? tiles.zero : source.zero(group);
    if (tiles.zero_bits == NIBBLE) {
        const uint32_t own = static_cast<uint32_t>(zero - tiles.zero);
        const uint32_t next = __shfl_down_sync(ALL_LANES, own, 1);
        if (column % 2 == 0) {
            zeros[column % STRIP / 2] = own | next << NIBBLE;
        }
    } else if (tiles.zero_bits) {
        store_float(zeros, source.dtype, column % STRIP, zero);
    }
}

static __global__ void pack_records(Layer layer, Source source) {
    const Tiles &tiles = layer.tiles;
    const int64_t strip = blockIdx.x / tiles.blocks;
    const int block = blockIdx.x % tiles.blocks;
    const int quarter = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    const int64_t start = int64_t{block} * BLOCK + quarter * QUARTER;
    uint8_t *record = tiles.record(strip, block);
    // Kernels copy a record's padding too.
    const int padding = code_bytes(tiles.bits) + tiles.segment_offset(QUARTERS) + threadIdx.x;
    if (padding < tiles.record_bytes) {
        record[padding] = 0;
    }
    pack_codes(layer, source, strip * STRIP, start, quarter, lane, record);
    if (quarter % (1 << tiles.segment_shift) == 0) {
        pack_segment(layer, source, strip * STRIP + lane, start,
                     record + code_bytes(tiles.bits) + tiles.segment_offset(quarter));
    }
}

inline qc_status pack_tiles(const Layer &layer, const Source &source, void *stream,
                            qc_error *error) {
    const int64_t records = layer.tiles.panels * STRIPS_PER_PANEL * layer.tiles.blocks;
    return launch(pack_records, {static_cast<unsigned>(records), QUARTERS * WARP}, stream, error,
                  layer, source);
}

#endif
