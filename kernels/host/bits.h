/* Moving codes between bytes and bit streams, in portable C. */
#ifndef KERNELS_HOST_BITS_H
#define KERNELS_HOST_BITS_H

#include "formats/layout.h"
#include "kernels/host/primitives.h"

enum {
    /* At any width, so many codes fill whole bytes. Unpacked, they fill a 64-bit word. */
    OCTET_CODES = 8
};

/* In a packing that splits no code between two 32-bit words. */
static inline int codes_per_word(int bits) {
    return WORD_BITS / bits;
}

/* If so, such words have no spare bits, and make a plain bit stream. */
static inline bool codes_fill_words(int bits) {
    return WORD_BITS % bits == 0;
}

static inline bool same_run(bit_run a, bit_run b) {
    return a.width == b.width && (a.width == 0 || (a.tensor == b.tensor && a.bit == b.bit));
}

static inline bool same_place(bit_place a, bit_place b) {
    return same_run(a.low, b.low) && same_run(a.high, b.high);
}

/* From eight codes in a byte each to the low 8 * bits bits, halving the pieces at each step. */
static inline uint64_t squeeze_codes(uint64_t codes, int bits) {
    codes = (codes & 0x00ff00ff00ff00ff) | (codes & 0xff00ff00ff00ff00) >> (8 - bits);
    codes = (codes & 0x0000ffff0000ffff) | (codes & 0xffff0000ffff0000) >> (16 - 2 * bits);
    return (codes & 0xffffffff) | (codes >> 32) << 4 * bits;
}

/* The reverse, in place, on a uint64_t or a vector of them. It ignores the bits above the eighth
 * code. */
#define SPREAD_CODES(word, bits)                                                                   \
    do {                                                                                           \
        uint64_t four_ = (UINT64_C(1) << 4 * (bits)) - 1;                                          \
        uint64_t two_ = ((UINT64_C(1) << 2 * (bits)) - 1) * 0x0000000100000001;                    \
        uint64_t one_ = ((UINT64_C(1) << (bits)) - 1) * 0x0001000100010001;                        \
        (word) = ((word)&four_) | ((word) >> 4 * (bits)&four_) << 32;                              \
        (word) = ((word)&two_) | ((word) >> 2 * (bits)&two_) << 16;                                \
        (word) = ((word)&one_) | ((word) >> (bits)&one_) << 8;                                     \
    } while (0)

static inline uint8_t stream_code(const uint8_t *stream, int bits, int64_t index) {
    const uint8_t *byte = stream + index * bits / BYTE_BITS;
    int shift = (int)(index * bits % BYTE_BITS);
    unsigned window = shift + bits > BYTE_BITS ? byte[0] | (unsigned)byte[1] << BYTE_BITS : byte[0];
    return (uint8_t)(window >> shift & ((1u << bits) - 1));
}

void portable_pack(int bits, const uint8_t *codes, uint8_t *stream, int64_t count);
void portable_unpack(int bits, const uint8_t *stream, uint8_t *codes, int64_t count);
void portable_transpose_bytes(const transposition *job);
void portable_transpose_words(const transposition *job);

/* Unpacks codes `first` onward, which may start inside a byte. */
void unpack_from(const host_primitives *use, int bits, const uint8_t *stream, int64_t first,
                 uint8_t *codes, int64_t count);

/* The same for nibbles, where the first code of each byte is its high one. */
void unpack_high_first(const uint8_t *stream, int64_t first, uint8_t *codes, int64_t count);

/* Between codes and words that hold codes_per_word each. Packing takes at least one code, starts at
 * the first code of `words`, and clears spare bits. Unpacking starts at code `first`, and
 * needs aligned words only if they have spare bits. */
void pack_words(const host_primitives *use, int bits, const uint8_t *codes, uint32_t *words,
                int64_t count);
void unpack_words(const host_primitives *use, int bits, const void *words, int64_t first,
                  uint8_t *codes, int64_t count);

/* Between codes [count][k] and the columns of a matrix of words, from column `first` on. Each
 * column is a bit stream of k codes. `scratch` has count * k bytes. */
void pack_columns(const host_primitives *use, int bits, const qc_tensor *matrix, int64_t first,
                  int64_t count, const uint8_t *codes, void *scratch);
void unpack_columns(const host_primitives *use, int bits, const qc_tensor *matrix, int64_t first,
                    int64_t count, uint8_t *codes, void *scratch);

/* Adds `addend` to each code, modulo 2^bits. */
void offset_codes(int bits, int32_t addend, uint8_t *codes, int64_t count);

/* Refuses a code among all[first, first + count) that is too wide. */
qc_status check_codes(const uint8_t *all, int bits, int64_t first, int64_t count, qc_error *error);

#endif
