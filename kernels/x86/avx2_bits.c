/* Packing, unpacking and transposing with AVX2. Edges go to the portable versions. */
#include "base/sizes.h"
#include "kernels/host/bits.h"
#include "kernels/x86/avx2.h"
#include "kernels/x86/level.h"

enum {
    HALF_BYTES = VECTOR_BYTES / 2 /* shuffles stay within each half of a vector */
};

/* A vector of codes moves at a time, while the stream has room for the whole of each half. */
static int64_t codes_moved_whole(int bits, int64_t count) {
    return max_i64(count - HALF_BYTES * BYTE_BITS / bits, 0) / VECTOR_BYTES * VECTOR_BYTES;
}

static vec_i32 byte_numbers(void) {
    return (vec_i32){0x03020100, 0x07060504, 0x0b0a0908, 0x0f0e0d0c,
                     0x03020100, 0x07060504, 0x0b0a0908, 0x0f0e0d0c};
}

/* A shuffle whose bytes from `first` onward come from `distance` places further on. */
static vec_i32 shuffle_with_jump(int first, int distance) {
    __m256i numbers = (__m256i)byte_numbers();
    __m256i after = _mm256_cmpgt_epi8(numbers, _mm256_set1_epi8((char)(first - 1)));
    return (vec_i32)_mm256_add_epi8(numbers, after & _mm256_set1_epi8((char)distance));
}

void avx2_pack(int bits, const uint8_t *codes, uint8_t *stream, int64_t count) {
    if (bits == BYTE_BITS) {
        memcpy(stream, codes, (size_t)count);
        return;
    }
    const __m256i join_bytes = _mm256_set1_epi16((short)(1 | 1 << (8 + bits)));
    const vec_i32 join_halves = vec_splat_int(1 | 1 << (16 + 2 * bits));
    const vec_i32 close_gap = shuffle_with_jump(bits, 8 - bits);
    int64_t whole = codes_moved_whole(bits, count);
    for (int64_t i = 0; i < whole; i += VECTOR_BYTES, stream += 4 * bits) {
        vec_i32 twos = (vec_i32)_mm256_maddubs_epi16(join_bytes, (__m256i)vec_load_int(codes + i));
        vec_u64 fours = (vec_u64)vec_dot_halves(twos, join_halves);
        vec_u64 eights = (fours & 0xffffffff) | (fours >> 32) << 4 * bits;
        __m256i sixteens = (__m256i)vec_shuffle_bytes((vec_i32)eights, close_gap);
        _mm_storeu_si128((void *)stream, _mm256_castsi256_si128(sixteens));
        _mm_storeu_si128((void *)(stream + 2 * bits), _mm256_extracti128_si256(sixteens, 1));
    }
    portable_pack(bits, codes + whole, stream, count - whole);
}

void avx2_unpack(int bits, const uint8_t *stream, uint8_t *codes, int64_t count) {
    const vec_i32 open_gap = shuffle_with_jump(8, bits - 8);
    int64_t whole = codes_moved_whole(bits, count);
    for (int64_t i = 0; i < whole; i += VECTOR_BYTES, stream += 4 * bits) {
        __m256i sixteens =
            _mm256_loadu2_m128i((const void *)(stream + 2 * bits), (const void *)stream);
        vec_u64 eights = (vec_u64)vec_shuffle_bytes((vec_i32)sixteens, open_gap);
        SPREAD_CODES(eights, bits);
        vec_store_int(codes + i, (vec_i32)eights);
    }
    portable_unpack(bits, stream, codes + whole, count - whole);
}

/* A square of 16 bytes by `side` rows. Each round interleaves the rows of its two halves. */
INLINE void transpose_square(const transposition *job, int64_t row, int64_t column, int size) {
    const int side = HALF_BYTES / size;
    __m128i rows[HALF_BYTES];
    UNROLLED for (int i = 0; i < side; i++) {
        int64_t index = (row + i) * job->from_stride + column;
        rows[i] = _mm_loadu_si128((const void *)((const char *)job->from + index * size));
    }
    UNROLLED for (int round = 1; round < side; round *= 2) {
        __m128i mixed[HALF_BYTES];
        UNROLLED for (int i = 0; i < side / 2; i++) {
            __m128i a = rows[i];
            __m128i b = rows[i + side / 2];
            mixed[2 * i] = size == 1 ? _mm_unpacklo_epi8(a, b) : _mm_unpacklo_epi32(a, b);
            mixed[2 * i + 1] = size == 1 ? _mm_unpackhi_epi8(a, b) : _mm_unpackhi_epi32(a, b);
        }
        UNROLLED for (int i = 0; i < side; i++) {
            rows[i] = mixed[i];
        }
    }
    UNROLLED for (int i = 0; i < side; i++) {
        int64_t index = (column + i) * job->to_stride + row;
        _mm_storeu_si128((void *)((char *)job->to + index * size), rows[i]);
    }
}

/* The last square of each side overlaps the one before it. The shorter side is the inner loop, so
 * that far-apart cache lines are used up at one visit. */
INLINE void transpose(transposition job, int size) {
    const int side = HALF_BYTES / size;
    bool tall = job.rows > job.columns;
    int64_t longer = tall ? job.rows : job.columns;
    int64_t shorter = tall ? job.columns : job.rows;
    for (int64_t i = 0; i < longer; i += side) {
        int64_t outer = min_i64(i, longer - side);
        for (int64_t j = 0; j < shorter; j += side) {
            int64_t inner = min_i64(j, shorter - side);
            int64_t row = tall ? outer : inner;
            int64_t column = tall ? inner : outer;
            transpose_square(&job, row, column, size);
        }
    }
}

void avx2_transpose_bytes(const transposition *job) {
    if (min_i64(job->rows, job->columns) < HALF_BYTES) {
        portable_transpose_bytes(job);
    } else {
        transpose(*job, 1);
    }
}

void avx2_transpose_words(const transposition *job) {
    if (min_i64(job->rows, job->columns) < HALF_BYTES / (int)sizeof(uint32_t)) {
        portable_transpose_words(job);
    } else {
        transpose(*job, sizeof(uint32_t));
    }
}
