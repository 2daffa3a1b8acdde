/* Codes of at most 8 bits laid end to end, lowest bit first. */
#ifndef REFERENCE_BIT_STREAM_H
#define REFERENCE_BIT_STREAM_H

#include <stdint.h>

/* A stream in 32-bit words that lie `stride` words apart. */
static inline uint32_t word_stream_get(const uint32_t *words, int64_t stride, int bits,
                                       int64_t index) {
    int64_t word = index * bits / 32;
    int shift = (int)(index * bits % 32);
    uint32_t value = words[word * stride] >> shift;
    if (shift + bits > 32) {
        value |= words[(word + 1) * stride] << (32 - shift);
    }
    return value & ((1u << bits) - 1);
}

/* The code's place must hold zeros. */
static inline void word_stream_put(uint32_t *words, int64_t stride, int bits, int64_t index,
                                   uint32_t code) {
    int64_t word = index * bits / 32;
    int shift = (int)(index * bits % 32);
    words[word * stride] |= code << shift;
    if (shift + bits > 32) {
        words[(word + 1) * stride] |= code >> (32 - shift);
    }
}

static inline uint32_t byte_stream_get(const uint8_t *bytes, int bits, int64_t index) {
    int64_t byte = index * bits / 8;
    int shift = (int)(index * bits % 8);
    uint32_t value = bytes[byte] >> shift;
    if (shift + bits > 8) {
        value |= (uint32_t)bytes[byte + 1] << (8 - shift);
    }
    return value & ((1u << bits) - 1);
}

/* The code's place must hold zeros. */
static inline void byte_stream_put(uint8_t *bytes, int bits, int64_t index, uint32_t code) {
    int64_t byte = index * bits / 8;
    int shift = (int)(index * bits % 8);
    bytes[byte] |= (uint8_t)(code << shift);
    if (shift + bits > 8) {
        bytes[byte + 1] |= (uint8_t)(code >> (8 - shift));
    }
}

#endif
