/* The W4A4 product with VNNI, which multiplies unsigned bytes by signed ones. Weights are stored
 * plus 128, so each total has an excess of 128 times the sum of its row's activations. */
#include "kernels/x86/avx512.h"

enum {
    OCTET_WORDS = 2,
    COLUMNS_HAVE_EXCESS = 0
};

static const uint8_t operand_order[16] = {0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15};

INLINE vec_i32 add_products(vec_i32 sums, vec_i32 weights, vec_i32 activations) {
    return (vec_i32)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights, (__m512i)activations);
}

INLINE vec_i32 plus_128(vec_i32 bytes) {
    return (vec_i32)((vec_u32)bytes ^ 0x80808080);
}

INLINE vec_i32 write_operands(vec_i32 bytes, int32_t *words, vec_i32 excess) {
    vec_store_int(words, bytes);
    return add_products(excess, plus_128((vec_i32){0}), bytes);
}

INLINE void split_operands(vec_i32 bytes, vec_i32 *out) {
    out[0] = plus_128(bytes);
}

INLINE vec_i32 accumulate(vec_i32 sums, const vec_i32 *weights, vec_i32 first, vec_i32 second) {
    return add_products(add_products(sums, weights[0], first), weights[2], second);
}

#include "kernels/x86/int8_template.h"

const int8_kernels avx512_vnni_int8 = INT8_KERNELS;
