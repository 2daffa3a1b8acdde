/* What the decoders and the quantizers of ggml's block formats share. */
#ifndef REFERENCE_GGUF_H
#define REFERENCE_GGUF_H

#include "reference/op.h"

enum {
    SMALL_BLOCK = 32,
    LARGE_BLOCK = 256,
    GGML_FP4_LEVELS = 16,
    GGML_FP4_BIAS = 128 /* of the exponent that scales that table */
};

typedef struct ggml_type {
    const char *name;
    int weights, bytes; /* of a block */
    int bits;           /* of a code */
    int group_size;     /* the weights that share a scale */
    void (*decode)(const uint8_t *block, float *weights);
} ggml_type;

/* That of the call's format. */
const ggml_type *ggml_type_of(const qc_call *call);

extern const int8_t GGML_FP4[GGML_FP4_LEVELS];

/* A list of numbers of `width` bits is cut into runs of `run` bytes. Number j of a run lies in its
 * byte j mod run, from bit width * (j div run) up. */

static inline int ggml_list_byte(int width, int run, int index) {
    return index / (run * 8 / width) * run + index % run;
}

static inline int ggml_list_shift(int width, int run, int index) {
    return index % (run * 8 / width) / run * width;
}

extern const operation gguf_quantize_operation;

#endif
