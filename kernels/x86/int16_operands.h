/* Operands for int8_template.h without VNNI. The byte multiply-add would saturate on values near
 * 127, so both sides are widened to i16. Winograd's identity then trades half of the
 * multiplications for additions, which more of the processor's units can do:
 *
 *     (w0 + a1) * (w1 + a0) = w0 * a0 + w1 * a1 + w0 * w1 + a0 * a1
 *
 * The last two terms are the column's excess and the row's. */
#ifndef KERNELS_X86_INT16_OPERANDS_H
#define KERNELS_X86_INT16_OPERANDS_H

enum {
    OCTET_WORDS = 4,
    COLUMNS_HAVE_EXCESS = 1
};

static const uint8_t operand_order[16] = {0, 4, 2, 6, 1, 5, 3, 7, 8, 12, 10, 14, 9, 13, 11, 15};

INLINE vec_i32 write_operands(vec_i32 bytes, int32_t *words, vec_i32 excess) {
    UNROLLED for (int half = 0; half < 2; half++) {
        vec_i32 values = vec_load_signed_bytes((const char *)&bytes + half * VECTOR_BYTES / 2);
        vec_store_int(words + half * LANES, values);
        excess += vec_dot_halves(values, (vec_i32)((vec_u64)values >> 32));
    }
    return excess;
}

INLINE void split_operands(vec_i32 bytes, vec_i32 *out) {
    out[0] = (vec_i32)((vec_i16)((vec_u32)bytes << 8) >> 8);
    out[2] = (vec_i32)((vec_i16)bytes >> 8);
}

INLINE vec_i32 accumulate(vec_i32 sums, const vec_i32 *weights, vec_i32 first, vec_i32 second) {
    return sums + vec_dot_halves((vec_i32)((vec_i16)weights[0] + (vec_i16)second),
                                 (vec_i32)((vec_i16)weights[2] + (vec_i16)first));
}

#endif
