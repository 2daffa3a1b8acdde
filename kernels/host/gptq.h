/* GPTQ's layout: each column of `qweight` is the bit stream of one output's codes. */
#ifndef KERNELS_HOST_GPTQ_H
#define KERNELS_HOST_GPTQ_H

#include "kernels/host/loop.h"

/* Between the codes [count][k] of outputs `first` onward and their columns of `qweight`. `words`
 * is scratch of count * k bytes. */
void gptq_read_columns(const qc_call *call, int64_t first, int64_t count, uint8_t *codes,
                       void *words);
void gptq_write_columns(const qc_call *call, int64_t first, int64_t count, const uint8_t *codes,
                        void *words);

enum {
    GPTQ_COLUMNS = 32 /* so many fields fill whole words at every width */
};

/* How a zero point is stored. */
typedef struct zero_coding {
    int bits;
    uint32_t word_bias; /* added to each word on reading */
    int32_t field_bias; /* then added to each field */
    bool wraps;         /* and the sum is cut to `bits` */
} zero_coding;

zero_coding zero_coding_of(const qc_call *call);

/* The zero points of one group, for outputs [first, first + count) within one run of
 * GPTQ_COLUMNS. */
void gptq_read_zeros(const qc_call *call, const zero_coding *coding, const uint32_t *qzeros,
                     int64_t group, int64_t first, int64_t count, int32_t *zeros);

/* to[m][i] = x[m][x_map[i]], in f16. */
qc_status gptq_gather_x(const qc_call *call, const int32_t *x_map, uint16_t *to, qc_error *error);

#endif
