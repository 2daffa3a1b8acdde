// Rewrites a layer as coded records, in the same blocks and warps as pack.cuh.
#ifndef KERNELS_CUDA_GROUPWISE_PACK_CODED_CUH
#define KERNELS_CUDA_GROUPWISE_PACK_CODED_CUH

#include "kernels/cuda/groupwise/pack.cuh"

// Where there is no weight, x is 0 and these only have to be finite.
__device__ inline Factors factors_at(const Layer &layer, const AnyReader &reader, int64_t column,
                                     int64_t position) {
    const int64_t input = layer.input_of(position);
    if (column >= layer.n || input < 0) {
        return {};
    }
    return reader.fetch_factors(reader.group_position(column, input));
}

// `stored` is a scale or a minimum as the format has it, and `whole` its product with the other
// level.
__device__ inline void store_scale(const Tiles &tiles, uint8_t *plane, int index, float stored,
                                   float whole) {
    switch (tiles.coding.scales) {
    case ScaleStorage::F32:
        return store_float(plane, QC_F32, index, whole);
    case ScaleStorage::F16:
        return store_float(plane, QC_F16, index, whole);
    case ScaleStorage::E8M0:
        // The table is a multiple of E2M1, whose code 2 is 1.
        plane[index] = __float_as_uint(whole == 0 ? tiles.padding_scale : whole * tiles.table[2]) >>
                       F32_FRACTION;
        return;
    case ScaleStorage::E5M3:
        plane[index] = (max(__float_as_uint(fabsf(stored)), LEAST_E5M3) - LEAST_E5M3) >> E5M3_SHIFT;
        return;
    case ScaleStorage::INTEGER:
        plane[index] = static_cast<int>(stored - tiles.least_integer);
        return;
    }
}

__device__ inline void pack_group(const Tiles &tiles, const Factors &factors, int lane,
                                  uint8_t *to) {
    const Group group = factors.group();
    store_scale(tiles, to, lane, factors.of[ROLE_SCALE], group.scale);
    if (tiles.coding.has_minima) {
        store_scale(tiles, to, STRIP + lane, factors.of[ROLE_MIN], group.minimum);
    }
}

__device__ inline void pack_supers(const Coding &coding, const Factors &factors, int lane,
                                   uint8_t *to) {
    if (coding.scales == ScaleStorage::E5M3 && lane == 0) {
        store_float(to, QC_F32, 0, factors.of[ROLE_SUPER_SCALE]);
    } else if (coding.scales == ScaleStorage::INTEGER) {
        store_float(to, QC_F16, lane, factors.of[ROLE_SUPER_SCALE]);
        if (coding.has_minima) {
            store_float(to, QC_F16, STRIP + lane, factors.of[ROLE_SUPER_MIN]);
        }
    }
}

static __global__ void pack_coded_records(const __grid_constant__ Layer layer,
                                          const __grid_constant__ AnyReader reader) {
    const Tiles &tiles = layer.tiles;
    const Coding &coding = tiles.coding;
    const RecordPlace place(tiles);
    const int lane = place.lane;
    clear_padding(tiles, place.record);
    pack_codes(layer, coding.levels, place, [&](int64_t column, int64_t position) {
        const uint32_t codes = pair_at(layer, reader, column, position);
        if (coding.scales != ScaleStorage::E5M3) {
            return codes;
        }
        const float scale = factors_at(layer, reader, column, position).of[ROLE_SCALE];
        const uint32_t with_sign = scale < 0 ? codes ^ E2M1_SIGNS : codes;
        return scale == 0 ? 0 : with_sign;
    });
    if (!tiles.starts_segment(place.quarter)) {
        return;
    }
    const int groups = coding.has_halves ? 2 : 1;
    for (int i = 0; i < groups; i++) {
        const Factors factors =
            factors_at(layer, reader, place.first_column + lane, place.start + i * HALF_QUARTER);
        pack_group(tiles, factors, lane, place.segment(tiles) + i * tiles.segment_bytes / groups);
        if (place.quarter == 0 && i == 0) {
            pack_supers(coding, factors, lane, place.record + tiles.super_offset);
        }
    }
}

inline qc_status pack_coded_tiles(const Layer &layer, const Source &source, void *stream,
                                  qc_error *error) {
    return launch(pack_coded_records, each_record(layer.tiles), stream, error, layer,
                  AnyReader(source));
}

#endif
