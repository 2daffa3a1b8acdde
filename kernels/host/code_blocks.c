#include "kernels/host/code_blocks.h"

#include "base/sizes.h"
#include "base/tensor.h"

enum {
    /* Each octet of the pattern makes a pass over so many codes, which stay in the cache. */
    PASS_CODES = 8192
};

static bool guess_run(bit_run first, bit_run second, octet_run *run) {
    *run = (octet_run){(int32_t)first.bit, first.width, second.bit - first.bit == 1};
    if (run->shares_a_byte) {
        return run->width == 1 && run->bit % BYTE_BITS == 0;
    }
    return run->width == 0 || run->bit % BYTE_BITS + run->width <= BYTE_BITS;
}

bool code_blocks_guess(const packed_layer *layer, code_blocks *blocks) {
    const layer_dims *dims = &layer->layout.dims;
    blocks->tensor = packed_layer_tensor_of(layer, ROLE_CODE);
    blocks->codes = layer->layout.k_multiple;
    blocks->bytes = (int64_t)qc_tensor_bytes(&layer->tensors[blocks->tensor]) /
                    (dims->n * dims->k / blocks->codes);
    bool fits =
        blocks->codes % OCTET_CODES == 0 && blocks->codes / OCTET_CODES <= MOST_BLOCK_OCTETS;
    for (int64_t i = 0; fits && i < blocks->codes / OCTET_CODES; i++) {
        bit_place first = layer->format->locate(dims, ROLE_CODE, 0, i * OCTET_CODES);
        bit_place second = layer->format->locate(dims, ROLE_CODE, 0, i * OCTET_CODES + 1);
        fits = guess_run(first.low, second.low, &blocks->low[i]) &&
               guess_run(first.high, second.high, &blocks->high[i]);
    }
    return fits;
}

static bit_run place_of_run(const code_blocks *blocks, octet_run run, int64_t index) {
    int64_t start = index / blocks->codes * blocks->bytes * BYTE_BITS + run.bit;
    int64_t step = run.shares_a_byte ? 1 : BYTE_BITS;
    return (bit_run){blocks->tensor, run.width, start + index % OCTET_CODES * step};
}

bit_place code_blocks_place(const code_blocks *blocks, int64_t index) {
    int64_t octet = index % blocks->codes / OCTET_CODES;
    return (bit_place){place_of_run(blocks, blocks->low[octet], index),
                       place_of_run(blocks, blocks->high[octet], index)};
}

/* Gives each of the eight codes a byte. */
static inline uint64_t read_run(const uint8_t *block, octet_run run) {
    const uint8_t *first = block + (uint32_t)run.bit / BYTE_BITS;
    uint64_t word = *first;
    if (run.shares_a_byte) {
        SPREAD_CODES(word, 1);
        return word;
    }
    const uint64_t one_in_each_byte = UINT64_MAX / UINT8_MAX;
    memcpy(&word, first, sizeof word);
    return word >> (uint32_t)run.bit % BYTE_BITS & ((1u << run.width) - 1) * one_in_each_byte;
}

static void read_octets(const code_blocks *blocks, int64_t octet, const uint8_t *block,
                        uint8_t *codes, int64_t count) {
    const octet_run low = blocks->low[octet];
    const octet_run high = blocks->high[octet];
    const int64_t block_codes = blocks->codes;
    const int64_t block_bytes = blocks->bytes;
    for (int64_t i = octet * OCTET_CODES; i < count; i += block_codes, block += block_bytes) {
        uint64_t word = read_run(block, low);
        if (high.width) {
            word |= read_run(block, high) << low.width;
        }
        memcpy(codes + i, &word, sizeof word);
    }
}

void code_blocks_read(const code_blocks *blocks, const uint8_t *bytes, int64_t first,
                      uint8_t *codes, int64_t count) {
    int64_t pass = round_up(PASS_CODES, blocks->codes);
    for (int64_t done = 0; done < count; done += pass) {
        const uint8_t *block = bytes + (first + done) / blocks->codes * blocks->bytes;
        for (int64_t octet = 0; octet < blocks->codes / OCTET_CODES; octet++) {
            read_octets(blocks, octet, block, codes + done, min_i64(pass, count - done));
        }
    }
}
