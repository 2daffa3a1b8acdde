/* The routing of a call of `gemm_experts`, in one form for all three kinds. */
#ifndef VERIFY_EXPERTS_ROUTING_H
#define VERIFY_EXPERTS_ROUTING_H

#include "formats/experts.h"

/* It owns its arrays. Without top-k there is one slot, whose weight is 1, and a padding row has
 * NO_EXPERT. */
typedef struct routing {
    routing_kind kind;
    int64_t rows;
    int32_t experts, slots;
    int32_t *ids;    /* [rows, slots] */
    float *weights;  /* [rows, slots] */
    int64_t *counts; /* [experts]: the rows that each gets */
} routing;

/* The call's tables are valid, and in host memory. `r` is fit for routing_free even on failure. */
qc_status routing_read(const qc_call *call, routing *r, qc_error *error);
void routing_free(routing *r);

static inline bool is_padding_row(const routing *r, int64_t row) {
    return r->kind != ROUTING_TOP_K && r->ids[row] == NO_EXPERT;
}

/* Makes the padding rows of a contiguous y NaN, whatever the kernel left there. `counts` are in
 * host memory, and need not be valid. */
void blank_padding_rows(const qc_call *call, const int32_t *counts, const qc_tensor *y);

/* Writes how many of `rows` rows, from `first` on, each expert of a call with counts has. */
void count_rows_within(const qc_call *call, int64_t first, int64_t rows, int32_t *counts);

/* Appends which experts a row of y belongs to, and how the call is routed. */
void append_place_in_routing(qc_error *text, const qc_call *call, int64_t row);

#endif
