// Streams of codes of 1 to 8 bits, the first code lowest. In registers a code takes a byte.
#ifndef KERNELS_CUDA_CODEC_STREAM_CUH
#define KERNELS_CUDA_CODEC_STREAM_CUH

#include "kernels/cuda/codec/divide.cuh"
#include "kernels/cuda/gpu.cuh"

// A thread reads codes 8 at a time, and writes them 16 at a time.
constexpr int READ_RUN = 8, WRITE_RUN = 16;

// The low bytes of four words, in one.
__device__ inline uint32_t low_bytes(uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
    return __byte_perm(__byte_perm(a, b, 0x40), __byte_perm(c, d, 0x40), 0x5410);
}

__device__ inline uint32_t code_at(uint2 codes, int i) {
    return __byte_perm(i < 4 ? codes.x : codes.y, 0, 0x4440 + i % 4);
}

// code_at as a float, without the slow conversion unit.
__device__ inline float float_code_at(uint2 codes, int i) {
    return __uint_as_float(__byte_perm(i < 4 ? codes.x : codes.y, 0x4b000000, 0x7440 + i % 4)) -
           0x1p23f;
}

// From the lowest four fields of a word to four bytes, and back.
__device__ inline uint32_t spread(uint32_t fields, int bits) {
    const uint32_t pairs = __byte_perm(fields, fields >> 2 * bits, 0x5410);
    return __byte_perm(pairs, pairs >> bits, 0x6240) & ((1u << bits) - 1) * 0x01010101u;
}

__device__ inline uint32_t squeeze(uint32_t bytes, int bits) {
    const uint32_t pairs = (bytes & 0x00ff00ff) + __byte_perm(bytes, 0, 0x4341) * (1u << bits);
    return (pairs & 0xffff) + (pairs >> 16) * (1u << 2 * bits);
}

// A run of 16 codes is `bits` half-words.
__device__ inline void store_halves(uint16_t *to, uint4 codes, int bits) {
    const uint64_t low = squeeze(codes.x, bits) | uint64_t{squeeze(codes.y, bits)} << 4 * bits;
    const uint64_t high = squeeze(codes.z, bits) | uint64_t{squeeze(codes.w, bits)} << 4 * bits;
    unsigned __int128 run = low | static_cast<unsigned __int128>(high) << 8 * bits;
#pragma unroll
    for (int i = 0; i < 8 && i < bits; i++, run >>= 16) {
        to[i] = static_cast<uint16_t>(run);
    }
}

__device__ inline bool has_wide_store(int bits) {
    return bits == 2 || bits == 4 || bits == 8;
}

// Stores run number `run` of a stream that has no spare bits.
__device__ inline void store_run(void *stream, int64_t run, uint4 codes, int bits) {
    if (bits == 8) {
        static_cast<uint4 *>(stream)[run] = codes;
    } else if (bits == 4) {
        static_cast<uint2 *>(stream)[run] = {
            __byte_perm(codes.x | codes.x >> 4, codes.y | codes.y >> 4, 0x6420),
            __byte_perm(codes.z | codes.z >> 4, codes.w | codes.w >> 4, 0x6420)};
    } else if (bits == 2) {
        static_cast<uint32_t *>(stream)[run] = low_bytes(squeeze(codes.x, 2), squeeze(codes.y, 2),
                                                         squeeze(codes.z, 2), squeeze(codes.w, 2));
    } else {
        store_halves(static_cast<uint16_t *>(stream) + run * bits, codes, bits);
    }
}

// The bytes from `first` on; those at `count` or beyond are zeros.
__device__ inline uint4 load_bytes(const uint8_t *data, int64_t first, int64_t count) {
    const uint8_t *from = data + first;
    if (first + 16 <= count && reinterpret_cast<uintptr_t>(from) % 16 == 0) {
        return *reinterpret_cast<const uint4 *>(from);
    }
    uint32_t words[4] = {};
#pragma unroll
    for (int i = 0; i < 16; i++) {
        words[i / 4] |= first + i < count ? uint32_t{from[i]} << i % 4 * 8 : 0;
    }
    return {words[0], words[1], words[2], words[3]};
}

__device__ inline bool codes_fit(uint4 codes, int bits) {
    return ((codes.x | codes.y | codes.z | codes.w) & (0xffu << bits & 0xff) * 0x01010101u) == 0;
}

// The words that hold a run of codes. Loading them is a step of its own, so that a thread can
// have several runs in flight.
struct RunWords {
    uint32_t first, second, third;
    int offset;

    __device__ uint2 codes(int bits) const {
        const uint32_t low = __funnelshift_r(first, second, offset);
        const uint32_t high = __funnelshift_r(second, third, offset);
        return {spread(low, bits), spread(__funnelshift_rc(low, high, 4 * bits), bits)};
    }
};

// The threads of a block that writes a stream. Their 7680 codes fill whole words at every width.
constexpr int WRITER_THREADS = 480, WRITER_CODES = WRITER_THREADS * WRITE_RUN;

struct CodeStream {
    uint32_t *words;
    int64_t bytes;
    int bits;
    int word_bits; // in use; less than 32 if codes may not span words
    int chunk_words;
    IndexDivisor by_word_bits;

    CodeStream(const qc_tensor &tensor, int code_bits, bool codes_span_words = true)
        : words(static_cast<uint32_t *>(tensor.data)), bytes(tensor.dtype == QC_I32 ? 4 : 1),
          bits(code_bits), word_bits(codes_span_words ? 32 : 32 / bits * bits),
          chunk_words(WRITER_CODES * bits / word_bits), by_word_bits(word_bits) {
        for (int i = 0; i < tensor.rank; i++) {
            bytes *= tensor.shape[i];
        }
    }

    // Past the end of the stream, codes read as zeros.
    __device__ RunWords fetch(int64_t first, int count = READ_RUN) const {
        const int64_t position = first * bits;
        const int64_t index = word_bits == 32 ? position >> 5 : by_word_bits.quotient(position);
        const int offset = static_cast<int>(position - index * word_bits);
        if (4 * (index + 3) > bytes) {
            return {last_word(index), last_word(index + 1), last_word(index + 2), offset};
        }
        const int end = offset + count * bits;
        return {words[index], end > word_bits ? words[index + 1] : 0,
                end > 2 * word_bits ? words[index + 2] : 0, offset};
    }

    __device__ uint2 decode(RunWords run) const {
        if (word_bits < 32) {
            const int spare = 32 - word_bits;
            run = {__funnelshift_r(run.first << spare, run.second, spare),
                   __funnelshift_r(run.second << spare, run.third, 2 * spare),
                   run.third >> 2 * spare, run.offset};
        }
        return run.codes(bits);
    }

    // The whole block writes one chunk of WRITER_CODES codes; past the last code it gives zeros.
    // The block must synchronize between two calls.
    __device__ void write(int64_t chunk, uint4 codes) const {
        const int64_t first_word = chunk * chunk_words;
        if (has_wide_store(bits) && 4 * (first_word + chunk_words) <= bytes) {
            store_run(words + first_word, threadIdx.x, codes, bits);
            return;
        }
        __shared__ uint32_t dense[WRITER_CODES / 4 + 1];
        uint16_t *halves = reinterpret_cast<uint16_t *>(dense) + threadIdx.x * bits;
        if (bits == 3) { // the common width here; as a constant it takes half the instructions
            store_halves(halves, codes, 3);
        } else {
            store_halves(halves, codes, bits);
        }
        __syncthreads();
#pragma unroll 1
        for (unsigned i = threadIdx.x; i < unsigned(chunk_words); i += WRITER_THREADS) {
            const unsigned position = i * word_bits;
            const uint32_t word =
                __funnelshift_r(dense[position / 32], dense[position / 32 + 1], position);
            store_word(first_word + i, word & ~0u >> (32 - word_bits));
        }
    }

  private:
    __device__ uint32_t last_word(int64_t index) const {
        uint32_t word = 0;
#pragma unroll 1
        for (int i = 0; i < 4 && 4 * index + i < bytes; i++) {
            word |= uint32_t{reinterpret_cast<const uint8_t *>(words + index)[i]} << 8 * i;
        }
        return word;
    }

    __device__ void store_word(int64_t index, uint32_t word) const {
        if (4 * (index + 1) <= bytes) {
            words[index] = word;
            return;
        }
#pragma unroll 1
        for (int i = 0; 4 * index + i < bytes; i++) {
            reinterpret_cast<uint8_t *>(words + index)[i] = static_cast<uint8_t>(word >> 8 * i);
        }
    }
};

// A code that does not fit the stream's width is refused.
qc_status pack_codes(const qc_call *call, const uint8_t *codes, int64_t count, const CodeStream &to,
                     qc_error *error);

// The whole of an operation `unpack` with the output "codes".
qc_status unpack_codes(const qc_call *call, const CodeStream &from, qc_error *error);

#endif
