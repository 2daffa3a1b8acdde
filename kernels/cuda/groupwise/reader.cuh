// Reads an affine Source on the GPU, one value at a time, from where its format's `locate` says it
// lies. It has the interface of AnyReader, and is faster.
#ifndef KERNELS_CUDA_GROUPWISE_READER_CUH
#define KERNELS_CUDA_GROUPWISE_READER_CUH

#include "kernels/cuda/groupwise/any_reader.cuh"

#include <type_traits>

// Kernels are templates on their Reader, so that LOCATE is inlined into their loops.
template <locate_function LOCATE> struct Reader : Source {
    IndexDivisor by_group_size;

    explicit Reader(const Source &source) : Source(source), by_group_size(source.group_size()) {}

    // It is unsigned in every format.
    __device__ uint32_t code(int64_t column, int64_t input) const {
        // These facts make the divisions in LOCATE unsigned, and drop a branch from the read.
        __builtin_assume(column >= 0);
        __builtin_assume(input >= 0);
        __builtin_assume(layout.dims.bits > 0);
        layout_field field = layout.fields[ROLE_CODE];
        field.word_addend = 0;
        return read_integer_field(&field, tensors, LOCATE(&layout.dims, ROLE_CODE, column, input));
    }

    // `at` indexes the planes of zeros and scales, which have one shape.
    __device__ Group group(plane_position at) const {
        return {zero(at), read_float(ROLE_SCALE, at), 0.0f};
    }

    // This is position_in_plane for blocks of one row, without its divisions.
    __device__ plane_position group_position(int64_t column, int64_t input) const {
        plane_position at = {column, 0};
        if (group_index) {
            at.column = group_index[input];
        } else if (layout.groups_cross_rows) {
            at.row = by_group_size.quotient(column * layout.dims.k + input);
        } else {
            at.column = by_group_size.quotient(input);
        }
        return at;
    }

    __device__ Group group_of(int64_t column, int64_t input) const {
        return group(group_position(column, input));
    }

    // Both give the reference's dequantized weight, bit for bit.
    __device__ float weight(uint32_t code, Group group) const {
        const float steps = round_to(layout.step_dtype, code - group.zero);
        return round_to(layout.weight_dtype, __fmul_rn(steps, group.scale));
    }

    __device__ float weight(int64_t column, int64_t input) const {
        return weight(code(column, input), group_of(column, input));
    }

  private:
    __device__ float read_float(plane_role role, plane_position at) const {
        const bit_run run = LOCATE(&layout.dims, role, at.row, at.column).low;
        const uint8_t *bytes = static_cast<const uint8_t *>(tensors[run.tensor]) +
                               static_cast<uint64_t>(run.bit) / BYTE_BITS;
        return round_to(layout.step_dtype, load_float(bytes, layout.fields[role].dtype, 0));
    }

    __device__ float zero(plane_position at) const {
        const layout_field &field = layout.fields[ROLE_ZERO];
        if (field.kind == FIELD_INTEGER) {
            return read_integer_field(&field, tensors,
                                      LOCATE(&layout.dims, ROLE_ZERO, at.row, at.column));
        }
        return field.kind == FIELD_FLOAT ? read_float(ROLE_ZERO, at) : field.constant;
    }
};

template <typename R> constexpr bool IS_ANY_READER = std::is_same_v<R, AnyReader>;

#define DECLARE_FORMAT(name) extern "C" const weight_format name##_format;
FOR_EACH_AFFINE_FORMAT(DECLARE_FORMAT)
#undef DECLARE_FORMAT

// Calls `body` with the source's reader: with_reader(source, [&](auto reader) { ... }). Each reader
// costs a kernel for each such call, so only the affine formats have their own.
template <typename Body> auto with_reader(const Source &source, Body body) {
#define CALL_IF_FORMAT_IS(name)                                                                    \
    if (source.format == &name##_format) {                                                         \
        return body(Reader<name##_locate>(source));                                                \
    }
    FOR_EACH_AFFINE_FORMAT(CALL_IF_FORMAT_IS)
#undef CALL_IF_FORMAT_IS
    return body(AnyReader(source));
}

#endif
