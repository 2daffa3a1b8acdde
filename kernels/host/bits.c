#include "kernels/host/bits.h"

#include "base/sizes.h"

#include <inttypes.h>

/* Eight codes move as one 64-bit word while the stream has room for all eight of its bytes. */
static int64_t codes_moved_whole(int bits, int64_t count) {
    return max_i64(count - OCTET_CODES * BYTE_BITS / bits, 0) / OCTET_CODES * OCTET_CODES;
}

void portable_pack(int bits, const uint8_t *codes, uint8_t *stream, int64_t count) {
    int64_t whole = codes_moved_whole(bits, count);
    int64_t i = 0;
    for (; i < whole; i += OCTET_CODES, stream += bits) {
        uint64_t word;
        memcpy(&word, codes + i, sizeof word);
        word = squeeze_codes(word, bits);
        memcpy(stream, &word, sizeof word);
    }
    for (; i < count; i += OCTET_CODES, stream += bits) {
        int64_t left = min_i64(count - i, OCTET_CODES);
        uint64_t word = 0;
        memcpy(&word, codes + i, (size_t)left);
        word = squeeze_codes(word, bits);
        memcpy(stream, &word, (size_t)ceil_div(left * bits, BYTE_BITS));
    }
}

void portable_unpack(int bits, const uint8_t *stream, uint8_t *codes, int64_t count) {
    int64_t whole = codes_moved_whole(bits, count);
    int64_t i = 0;
    for (; i < whole; i += OCTET_CODES) {
        uint64_t word;
        memcpy(&word, stream + i / OCTET_CODES * bits, sizeof word);
        SPREAD_CODES(word, bits);
        memcpy(codes + i, &word, sizeof word);
    }
    for (; i < count; i++) {
        codes[i] = stream_code(stream, bits, i);
    }
}

/* A few rows at a time, so that their cache lines last until they are used up. */
static inline void transpose(const transposition *job, int64_t size) {
    enum {
        BLOCK = 8
    };
    const transposition t = *job;
    for (int64_t top = 0; top < t.rows; top += BLOCK) {
        int64_t bottom = min_i64(top + BLOCK, t.rows);
        for (int64_t column = 0; column < t.columns; column++) {
            for (int64_t row = top; row < bottom; row++) {
                memcpy((char *)t.to + (column * t.to_stride + row) * size,
                       (const char *)t.from + (row * t.from_stride + column) * size, (size_t)size);
            }
        }
    }
}

void portable_transpose_bytes(const transposition *job) {
    transpose(job, 1);
}

void portable_transpose_words(const transposition *job) {
    transpose(job, sizeof(uint32_t));
}

void unpack_from(const host_primitives *use, int bits, const uint8_t *stream, int64_t first,
                 uint8_t *codes, int64_t count) {
    int64_t head = min_i64(round_up(first, OCTET_CODES) - first, count);
    for (int64_t i = 0; i < head; i++) {
        codes[i] = stream_code(stream, bits, first + i);
    }
    use->unpack(bits, stream + (first + head) / OCTET_CODES * bits, codes + head, count - head);
}

void unpack_high_first(const uint8_t *stream, int64_t first, uint8_t *codes, int64_t count) {
    const uint8_t *bytes = stream + first / 2;
    if (first % 2 && count) {
        *codes++ = *bytes++ % NIBBLE_VALUES;
        count--;
    }
#pragma omp simd
    for (int64_t i = 0; i < count / 2; i++) {
        codes[2 * i] = bytes[i] >> NIBBLE_BITS;
        codes[2 * i + 1] = bytes[i] % NIBBLE_VALUES;
    }
    if (count % 2) {
        codes[count - 1] = bytes[count / 2] >> NIBBLE_BITS;
    }
}

/* A word with spare bits holds at most ten codes, which it does at 3 bits. So the two loops below
 * move an octet and two codes of 3 bits, of which the wider codes use only the first few. */
enum {
    NARROWEST_PADDED_BITS = 3,
    MOST_PER_PADDED_WORD = WORD_BITS / NARROWEST_PADDED_BITS
};

void pack_words(const host_primitives *use, int bits, const uint8_t *codes, uint32_t *words,
                int64_t count) {
    int per_word = codes_per_word(bits);
    if (codes_fill_words(bits)) {
        words[(count - 1) / per_word] = 0;
        use->pack(bits, codes, (uint8_t *)words, count);
        return;
    }
    uint32_t used_bits = (1u << per_word * bits) - 1;
    int64_t i = 0;
    for (; i + MOST_PER_PADDED_WORD <= count; i += per_word) {
        uint64_t octet;
        memcpy(&octet, codes + i, sizeof octet);
        uint64_t last_two = (uint64_t)(codes[i + OCTET_CODES] | codes[i + OCTET_CODES + 1] << bits);
        *words++ =
            (uint32_t)(squeeze_codes(octet, bits) | last_two << OCTET_CODES * bits) & used_bits;
    }
    for (; i < count; i += per_word) {
        uint32_t word = 0;
        for (int place = 0; place < per_word && i + place < count; place++) {
            word |= (uint32_t)codes[i + place] << place * bits;
        }
        *words++ = word;
    }
}

static inline uint8_t code_in_word(uint32_t word, int bits, int64_t place) {
    return (uint8_t)(word >> place * bits & ((1u << bits) - 1));
}

static uint8_t code_in_words(const uint32_t *words, int bits, int64_t index) {
    return code_in_word(words[index / codes_per_word(bits)], bits, index % codes_per_word(bits));
}

void unpack_words(const host_primitives *use, int bits, const void *words, int64_t first,
                  uint8_t *codes, int64_t count) {
    if (codes_fill_words(bits)) {
        unpack_from(use, bits, words, first, codes, count);
        return;
    }
    int per_word = codes_per_word(bits);
    int64_t i = 0;
    for (; i < count && (first + i) % per_word; i++) {
        codes[i] = code_in_words(words, bits, first + i);
    }
    /* Each word writes ten codes, and the next one overwrites those that were not real. */
    const uint32_t *next = (const uint32_t *)words + (first + i) / per_word;
    for (; i + MOST_PER_PADDED_WORD <= count; i += per_word) {
        uint32_t word = *next++;
        uint64_t octet = word;
        SPREAD_CODES(octet, bits);
        memcpy(codes + i, &octet, sizeof octet);
        codes[i + OCTET_CODES] = code_in_word(word, NARROWEST_PADDED_BITS, OCTET_CODES);
        codes[i + OCTET_CODES + 1] = code_in_word(word, NARROWEST_PADDED_BITS, OCTET_CODES + 1);
    }
    for (; i < count; i++) {
        codes[i] = code_in_words(words, bits, first + i);
    }
}

void pack_columns(const host_primitives *use, int bits, const qc_tensor *matrix, int64_t first,
                  int64_t count, const uint8_t *codes, void *scratch) {
    int64_t depth = matrix->shape[0];
    use->pack(bits, codes, scratch, count * depth * WORD_BITS / bits);
    use->transpose_words(&(transposition){.from = scratch,
                                          .to = (uint32_t *)matrix->data + first,
                                          .rows = count,
                                          .columns = depth,
                                          .from_stride = depth,
                                          .to_stride = matrix->shape[1]});
}

void unpack_columns(const host_primitives *use, int bits, const qc_tensor *matrix, int64_t first,
                    int64_t count, uint8_t *codes, void *scratch) {
    int64_t depth = matrix->shape[0];
    use->transpose_words(&(transposition){.from = (const uint32_t *)matrix->data + first,
                                          .to = scratch,
                                          .rows = depth,
                                          .columns = count,
                                          .from_stride = matrix->shape[1],
                                          .to_stride = depth});
    use->unpack(bits, scratch, codes, count * depth * WORD_BITS / bits);
}

void offset_codes(int bits, int32_t addend, uint8_t *codes, int64_t count) {
    uint8_t mask = (uint8_t)((1 << bits) - 1);
#pragma omp simd
    for (int64_t i = 0; i < count; i++) {
        codes[i] = (uint8_t)(codes[i] + addend) & mask;
    }
}

qc_status check_codes(const uint8_t *all, int bits, int64_t first, int64_t count, qc_error *error) {
    const uint8_t *codes = all + first;
    uint64_t seen = 0;
    int64_t i = 0;
    for (; i + OCTET_CODES <= count; i += OCTET_CODES) {
        uint64_t word;
        memcpy(&word, codes + i, sizeof word);
        seen |= word;
    }
    /* Only the tail is left to look at, unless some octet had a bit set above the width. */
    const uint64_t one_in_each_byte = UINT64_MAX / UINT8_MAX;
    int top = (1 << bits) - 1;
    bool suspect = seen & ~((uint64_t)top * one_in_each_byte);
    for (i = suspect ? 0 : i; i < count; i++) {
        if (codes[i] > top) {
            return QC_FAIL(error, QC_ERROR_VALUE,
                           "code %" PRId64 " is %d, but %d bits hold only 0 to %d", first + i,
                           codes[i], bits, top);
        }
    }
    return QC_OK;
}
