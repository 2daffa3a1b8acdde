// Reads a Source of any format and layout on the GPU. It chooses the format's `locate` as it runs,
// so one kernel serves them all.
#ifndef KERNELS_CUDA_GROUPWISE_ANY_READER_CUH
#define KERNELS_CUDA_GROUPWISE_ANY_READER_CUH

#include "formats/list.h"
#include "kernels/cuda/codec/divide.cuh"
#include "kernels/cuda/groupwise/source.cuh"

// What the weights of a group share.
struct Group {
    float zero, scale, minimum;
};

// The same as it is stored, by role.
struct Factors {
    float of[ROLE_COUNT];

    __device__ Group group() const {
        return {of[ROLE_ZERO], __fmul_rn(of[ROLE_SCALE], of[ROLE_SUPER_SCALE]),
                __fmul_rn(of[ROLE_MIN], of[ROLE_SUPER_MIN])};
    }
};

template <locate_function LOCATE> struct Locator {
    __device__ static bit_place locate(const layer_dims &dims, plane_role role, int64_t row,
                                       int64_t column) {
        // These facts make the divisions in LOCATE unsigned.
        __builtin_assume(row >= 0);
        __builtin_assume(column >= 0);
        __builtin_assume(dims.k > 0);
        __builtin_assume(dims.bits > 0);
        return LOCATE(&dims, role, row, column);
    }
};

class AnyReader : public Source {
  public:
    static constexpr int RUN = 8;

    explicit AnyReader(const Source &source)
        : Source(source), by_group_size(source.group_size()),
          by_block_rows(source.layout.fields[ROLE_SCALE].block_rows),
          super_scales(source.layout, ROLE_SUPER_SCALE),
          super_minima(source.layout, ROLE_SUPER_MIN) {
        while (format_at(number) != format) {
            number++;
        }
    }

    __device__ __noinline__ uint32_t code(int64_t column, int64_t input) const {
        return read_code(locate<ROLE_CODE>({column, input}));
    }

    // RUN divides both `first` and K, which spares most of the work of locating each code.
    __device__ void read_run(int64_t column, int64_t first, uint32_t (&codes)[RUN]) const {
        layer_dims dims = layout.dims;
        dims.k &= -RUN;
        with_locator([&](auto locator) {
#pragma unroll
            for (int i = 0; i < RUN; i++) {
                codes[i] = stored_bits(locator.locate(dims, ROLE_CODE, column, (first & -RUN) | i));
            }
        });
#pragma unroll
        for (uint32_t &code : codes) {
            code = with_addend(code);
        }
    }

    // In the plane of scales.
    __device__ plane_position group_position(int64_t column, int64_t input) const {
        if (layout.groups_cross_rows) {
            return {by_group_size.quotient(column * layout.dims.k + input), 0};
        }
        return {by_block_rows.quotient(column),
                group_index ? group_index[input] : by_group_size.quotient(input)};
    }

    __device__ Factors factors(plane_position at) const {
        return {{0, value<ROLE_ZERO>(at), value<ROLE_SCALE>(at),
                 value<ROLE_SUPER_SCALE>(super_scales.position(at)), value<ROLE_MIN>(at),
                 value<ROLE_SUPER_MIN>(super_minima.position(at))}};
    }

    // `factors` is long, so kernels that are not waiting for it share this one copy.
    __device__ __noinline__ Factors fetch_factors(plane_position at) const {
        return factors(at);
    }

    __device__ Group group(plane_position at) const {
        return fetch_factors(at).group();
    }

    __device__ Group group_of(int64_t column, int64_t input) const {
        return group(group_position(column, input));
    }

    // These give the reference's dequantized weight, bit for bit.
    __device__ float weight_of_level(float level, Group group) const {
        const float steps = round_to(layout.step_dtype, level - group.zero);
        return round_to(layout.weight_dtype,
                        __fsub_rn(__fmul_rn(steps, group.scale), group.minimum));
    }

    __device__ float weight(uint32_t code, Group group) const {
        return weight_of_level(level_of_code(&layout, code), group);
    }

    __device__ float weight(int64_t column, int64_t input) const {
        return weight(code(column, input), group_of(column, input));
    }

  private:
    // From the plane of scales to one whose blocks are made of its blocks.
    struct CoarserPlane {
        IndexDivisor rows, columns;

        CoarserPlane(const layer_layout &layout, plane_role role)
            : rows(layout.fields[role].block_rows / layout.fields[ROLE_SCALE].block_rows),
              columns(layout.fields[role].block_columns / layout.fields[ROLE_SCALE].block_columns) {
        }

        __device__ plane_position position(plane_position at) const {
            return {rows.quotient(at.row), columns.quotient(at.column)};
        }
    };

    int number = 0; // of the format
    IndexDivisor by_group_size, by_block_rows;
    CoarserPlane super_scales, super_minima;

    template <typename Body> __device__ void with_locator(Body body) const {
#define CALL_WITH_FORMAT(name)                                                                     \
    case FORMAT_NUMBER_##name:                                                                     \
        return body(Locator<name##_locate>{});
        switch (number) {
            FOR_EACH_GROUPWISE_FORMAT(CALL_WITH_FORMAT)
        default:
            __trap();
        }
#undef CALL_WITH_FORMAT
    }

    template <plane_role ROLE> __device__ bit_place locate(plane_position at) const {
        bit_place place;
        with_locator(
            [&](auto locator) { place = locator.locate(layout.dims, ROLE, at.row, at.column); });
        return place;
    }

    __device__ uint32_t stored_bits(bit_place place) const {
        const uint32_t high = place.high.width ? read_bit_run(tensors, place.high) : 0;
        return read_bit_run(tensors, place.low) | high << place.low.width;
    }

    __device__ uint32_t with_addend(uint32_t stored) const {
        return (stored + layout.fields[ROLE_CODE].addend) & ((1u << layout.dims.bits) - 1);
    }

    __device__ uint32_t read_code(bit_place place) const {
        return with_addend(stored_bits(place));
    }

    template <plane_role ROLE> __device__ float value(plane_position at) const {
        const layout_field &field = layout.fields[ROLE];
        if (field.kind == FIELD_CONSTANT) {
            return field.constant;
        }
        const bit_place place = locate<ROLE>(at);
        if (field.kind == FIELD_INTEGER) {
            return read_integer_field(&field, tensors, place);
        }
        if (field.kind == FIELD_POWER_OF_TWO) {
            return read_power_of_two(&field, tensors, place);
        }
        const uint8_t *bytes = static_cast<const uint8_t *>(tensors[place.low.tensor]) +
                               static_cast<uint64_t>(place.low.bit) / BYTE_BITS;
        return field.dtype == QC_E4M3
                   ? e4m3_to_f32(*bytes)
                   : round_to(layout.step_dtype, load_float(bytes, field.dtype, 0));
    }
};

#endif
