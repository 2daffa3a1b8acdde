#include "kernels/host/bits.h"

#include "base/sizes.h"

#include <inttypes.h>

/* Eight codes move as one 64-bit word while the stream has room for all eight of its bytes. */
static int64_t codes_moved_whole(int bits, int64_t count) {
    return max_i64(count - 64 / bits, 0) / 8 * 8;
}

void portable_pack(int bits, const uint8_t *codes, uint8_t *stream, int64_t count) {
    int64_t whole = codes_moved_whole(bits, count);
    int64_t i = 0;
    for (; i < whole; i += 8, stream += bits) {
        uint64_t word;
        memcpy(&word, codes + i, 8);
        word = squeeze_codes(word, bits);
        memcpy(stream, &word, 8);
    }
    for (; i < count; i += 8, stream += bits) {
        int64_t left = min_i64(count - i, 8);
        uint64_t word = 0;
        memcpy(&word, codes + i, (size_t)left);
        word = squeeze_codes(word, bits);
        memcpy(stream, &word, (size_t)ceil_div(left * bits, 8));
    }
}

void portable_unpack(int bits, const uint8_t *stream, uint8_t *codes, int64_t count) {
    int64_t whole = codes_moved_whole(bits, count);
    int64_t i = 0;
    for (; i < whole; i += 8) {
        uint64_t word;
        memcpy(&word, stream + i / 8 * bits, 8);
        SPREAD_CODES(word, bits);
        memcpy(codes + i, &word, 8);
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
    transpose(job, 4);
}

void unpack_from(const host_primitives *use, int bits, const uint8_t *stream, int64_t first,
                 uint8_t *codes, int64_t count) {
    int64_t head = min_i64(round_up(first, 8) - first, count);
    for (int64_t i = 0; i < head; i++) {
        codes[i] = stream_code(stream, bits, first + i);
    }
    use->unpack(bits, stream + (first + head) / 8 * bits, codes + head, count - head);
}

qc_status check_codes(const uint8_t *all, int bits, int64_t first, int64_t count, qc_error *error) {
    const uint8_t *codes = all + first;
    uint64_t seen = 0;
    int64_t i = 0;
    for (; i + 8 <= count; i += 8) {
        uint64_t word;
        memcpy(&word, codes + i, 8);
        seen |= word;
    }
    int top = (1 << bits) - 1;
    bool suspect = seen & ~((uint64_t)top * 0x0101010101010101);
    for (i = suspect ? 0 : i; i < count; i++) {
        if (codes[i] > top) {
            return QC_FAIL(error, QC_ERROR_VALUE,
                           "code %" PRId64 " is %d, but %d bits hold only 0 to %d", first + i,
                           codes[i], bits, top);
        }
    }
    return QC_OK;
}
