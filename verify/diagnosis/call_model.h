/* A call's inputs, by the part that each plays. Every format's weights are
 * (level[code] - zero) * scale, with whatever it lacks left neutral. */
#ifndef VERIFY_DIAGNOSIS_CALL_MODEL_H
#define VERIFY_DIAGNOSIS_CALL_MODEL_H

#include "verify/diagnosis/hypothesis.h"

/* The last row that the model of rotations worked out. */
typedef struct row_memo {
    uint64_t serial;
    int64_t row;
    float *values, *scratch; /* [k] each */
    uint8_t *codes;
    float norm;
} row_memo;

/* The last group that the model of quantizers fitted. */
typedef struct group_memo {
    uint64_t serial;
    int64_t start;
    float divisor, zero; /* from which the codes come */
} group_memo;

/* The last sum that had no mistake in its terms. */
typedef struct sum_memo {
    bool filled;
    int64_t m, n;
    double sum;
} sum_memo;

struct call_model {
    const qc_call *call;
    uint32_t traits;
    int64_t m, n, k;
    int32_t bits, top;

    view x;             /* dense, or codes */
    view weights;       /* dense, or codes */
    code_matrix layout; /* of the packed codes, be they input or output */
    view scales, zeros, row_scale, token_norms, bias;
    double a_levels[16], w_levels[256];
    double a_scale, w_scale;
    int zero_rule;
    qc_dtype weight_dtype; /* QC_F64 if the format does not round its weights */

    int64_t group_size, groups; /* the second counts a row's, or with flat groups the layer's */
    const int32_t *g_idx;       /* may be NULL */
    int32_t *order, *rank;      /* with g_idx: the inputs sorted by group, and each one's place */

    const call_model *earlier; /* the call before it, if that had the same shapes */
    uint8_t output_fill, margin_fill, workspace_fill;

    /* The output in question is no NaN, so the terms whose x is 0 need not be worked out. */
    bool weights_are_finite;

    row_memo row;
    group_memo group;
    sum_memo sum[2]; /* with rounded weights, and without */
};

/* `s` is fit for model_free even if memory ran out, which is false. */
bool model_open(const qc_call *call, call_model *s);
void model_free(call_model *s);

static inline bool model_has(const call_model *s, uint32_t traits) {
    return (s->traits & traits) == traits;
}

/* Signed if the format's codes are. Places outside the tensor hold 0. */
int32_t model_code(const call_model *s, int64_t n, int64_t k);
int64_t model_group(const call_model *s, int64_t n, int64_t k);
double model_scale(const call_model *s, int64_t n, int64_t group);
/* What unpacking gives or, when the operation packs, the field that it stores. */
double model_zero(const call_model *s, int64_t n, int64_t group);
/* The same under one of zero_rule_names. */
double model_zero_by_rule(const call_model *s, int rule, int64_t n, int64_t group);
extern const char *const zero_rule_names[4];

/* The value of an element whose bytes are all `fill`. */
double filled_value(qc_dtype dtype, uint8_t fill);

/* Toward zero. */
double truncate_to(qc_dtype dtype, double value);

/* The orders that packers put codes in by mistake. `run` codes are reordered at a time. */
enum {
    ORDER_REVERSED,
    ORDER_PAIRS_REVERSED,
    ORDER_HALVES_SWAPPED,
    ORDER_EVEN_FIRST,
    ORDER_INTERLEAVED,
    ORDER_ROTATED,
    ORDER_COUNT
};
extern const char *const code_order_names[ORDER_COUNT];
int64_t reordered(int order, int64_t run, int64_t index);
/* Moves a place in a matrix of codes to the one that such an order puts there. */
void reorder_place(const code_matrix *layout, int order, int64_t run, int64_t *row,
                   int64_t *column);

#endif
