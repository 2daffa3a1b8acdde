/* What sets one grouped format apart from the others. A new one is a file and a row. */
#ifndef VERIFY_GROUPED_FORMAT_H
#define VERIFY_GROUPED_FORMAT_H

#include "verify/grouped/grouped.h"
#include "verify/grouped/layer.h"

struct grouped_format {
    const char *family;
    uint32_t options;          /* the grouped_options that any kernel may be given */
    uint32_t complete_options; /* and those for complete ones */
    qc_dtype scale_dtype;      /* QC_NONE if the contract chooses it */
    bool fixed_scale_dtype;    /* even a complete kernel takes no other */
    /* Zero points need not be whole, and W = T(T(q - T(zero)) * T(scale)) with T the type of x.
     * Otherwise W is rounded once, to the type of the scales. */
    bool fractional_zeros;

    /* Rounds n and k up until the format can hold them. */
    void (*fit)(check_case *c);
    /* Sets the parameters and the weights, the bias included. */
    qc_status (*describe)(const target *t, const check_case *c, qc_call *call, qc_error *error);
    /* Sets the layer's `scale_dtype`, `row_groups` and `group_count`. */
    void (*measure)(const qc_call *call, grouped_layer *layer);
    /* Neither touches the bias. */
    qc_status (*read)(const qc_call *call, const grouped_layer *layer, qc_error *error);
    qc_status (*write)(const grouped_layer *layer, const qc_call *call, qc_error *error);
};

extern const grouped_format grouped_sym4, grouped_gptq, grouped_dashq;

/* A suite's context. */
typedef struct grouped_operation {
    const grouped_format *format;
    uint32_t bits, dtypes; /* 0 for all */
    uint32_t options;      /* besides the format's */
    bool has_bias;
    bool even_groups; /* all of one size, a multiple of 8 */
} grouped_operation;

static inline const grouped_operation *operation_of(const target *t) {
    return t->suite->context;
}

/* Sets of grouped_options: those that the operation has, and what a contract says of them. */
uint32_t options_for(const grouped_operation *operation, bool complete);
uint32_t options_excluded(const qc_contract *contract);
uint32_t options_required(const target *t);

/* Below this many weights, threads cost more than they save. */
enum {
    THREADED_WEIGHTS = 1 << 19
};

/* A row of codes as a bit stream, lowest bit first, in words that lie `stride` apart. */
void pack_row(const grouped_layer *layer, int64_t n, uint32_t *words, int64_t stride);
void unpack_row(const grouped_layer *layer, int64_t n, const uint32_t *words, int64_t stride);

#endif
