/* Operands for int8_template.h without VNNI. The byte multiply-add would saturate on values near
 * 127, so both sides are widened to i16. */
#ifndef KERNELS_X86_INT16_OPERANDS_H
#define KERNELS_X86_INT16_OPERANDS_H

enum {
    OCTET_WORDS = 4
};

static const uint8_t operand_order[16] = {0, 4, 2, 6, 1, 5, 3, 7, 8, 12, 10, 14, 9, 13, 11, 15};

INLINE vec_i32 write_operands(vec_i32 bytes, int32_t *words, vec_i32 excess) {
    vec_store_int(words, vec_load_signed_bytes(&bytes));
    vec_store_int(words + LANES, vec_load_signed_bytes((const char *)&bytes + VECTOR_BYTES / 2));
    return excess;
}

INLINE void split_operands(vec_i32 bytes, vec_i32 *out) {
    out[0] = (vec_i32)((vec_i16)((vec_u32)bytes << 8) >> 8);
    out[2] = (vec_i32)((vec_i16)bytes >> 8);
}

INLINE vec_i32 accumulate(vec_i32 sums, vec_i32 weights, vec_i32 activations) {
    return sums + vec_dot_halves(weights, activations);
}

#endif
