/* Unpacking the codes of any groupwise format with the vector primitives. Most formats pack their
 * codes in one of a few ways, and the format's `locate` shows which. */
#ifndef KERNELS_HOST_CODE_READER_H
#define KERNELS_HOST_CODE_READER_H

#include "formats/format.h"
#include "kernels/host/code_blocks.h"
#include "kernels/host/primitives.h"

typedef enum code_packing {
    /* Row follows row, and each is packed along K. No code is split between two words. */
    PACKED_IN_ROWS,
    /* The tensor is [K * bits / 32, N], and each column of words is one output's bit stream. */
    PACKED_IN_COLUMNS,
    /* The tensor has a row for each input, and a word holds neighbouring outputs in any order. */
    PACKED_ALONG_N,
    /* Row follows row in nibbles, and the first code of a byte is its high one. */
    PACKED_HIGH_FIRST,
    PACKED_IN_BLOCKS, /* see code_blocks.h */
    /* Anything else goes to read_code_rows, which is several times slower. */
    PACKED_OTHERWISE
} code_packing;

typedef struct code_reader {
    code_packing packing;
    int32_t tensor;
    int64_t codes_per_row;   /* under PACKED_IN_ROWS, with the padding */
    int64_t words_per_input; /* under PACKED_ALONG_N */
    code_blocks blocks;      /* under PACKED_IN_BLOCKS */
} code_reader;

/* It reads no data, but takes time in proportion to N + K, so call it once for a layer. */
code_reader code_reader_for(const packed_layer *layer);

int64_t code_reader_scratch_bytes(const packed_layer *layer, int64_t rows);

/* Gives what read_code_rows does: unsigned codes [count][K], for the rows from `first` on. */
void code_reader_read(const code_reader *reader, const packed_layer *layer,
                      const host_primitives *use, int64_t first, int64_t count, uint8_t *codes,
                      void *scratch);

#endif
