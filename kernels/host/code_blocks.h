/* Reads codes, eight at a time, from blocks of bytes that all have one pattern, as GGUF's do. */
#ifndef KERNELS_HOST_CODE_BLOCKS_H
#define KERNELS_HOST_CODE_BLOCKS_H

#include "formats/format.h"
#include "kernels/host/bits.h"

enum {
    MOST_BLOCK_OCTETS = 32
};

/* The low or the high bits of eight codes in a row. */
typedef struct octet_run {
    int32_t bit; /* of the first code, within the block */
    int32_t width;
    /* They are the eight bits of one byte. Otherwise they lie alike in eight bytes in a row. */
    bool shares_a_byte;
} octet_run;

typedef struct code_blocks {
    int32_t tensor;
    int64_t codes, bytes; /* of a block */
    octet_run low[MOST_BLOCK_OCTETS], high[MOST_BLOCK_OCTETS];
} code_blocks;

/* Takes the pattern from the first code of each octet of the first block. False if it cannot be one
 * of these; if true, the caller still has to compare code_blocks_place with `locate`. */
bool code_blocks_guess(const packed_layer *layer, code_blocks *blocks);

/* Where code_blocks_read looks for code `index` of the flat matrix. */
bit_place code_blocks_place(const code_blocks *blocks, int64_t index);

/* Unpacks `count` codes from `first` on. Both are multiples of a block. */
void code_blocks_read(const code_blocks *blocks, const uint8_t *bytes, int64_t first,
                      uint8_t *codes, int64_t count);

#endif
