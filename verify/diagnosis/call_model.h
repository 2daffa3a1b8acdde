/* A call's inputs, by the part that each plays. The weights are as in formats/layout.h, with
 * whatever the format lacks left neutral. A code is its stored field, read as two's complement if
 * the model has HAS_SIGNED_CODES, and a zero point is counted as the codes are. */
#ifndef VERIFY_DIAGNOSIS_CALL_MODEL_H
#define VERIFY_DIAGNOSIS_CALL_MODEL_H

#include "formats/format.h"
#include "verify/diagnosis/block_quantizer.h"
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

/* The scales and minima of the last group that a term was made for. */
typedef struct value_memo {
    bool filled;
    int64_t n, group;
    double of[ROLE_COUNT];
} value_memo;

/* The last sum that had no mistake in its terms. */
typedef struct sum_memo {
    bool filled;
    int64_t m, n;
    double sum;
} sum_memo;

typedef struct x_memo x_memo;

struct call_model {
    const qc_call *call;
    const weight_format *format;
    uint32_t traits;
    int64_t m, n, k;
    int32_t bits, top;

    view x;       /* dense, or codes */
    view weights; /* dense, or codes */
    view scales, zeros, row_scale, token_norms, bias;
    double a_levels[16], w_levels[256];
    double a_scale, w_scale;
    qc_dtype weight_dtype; /* QC_F64 if the format does not round its weights */

    /* Each is an input or, if there is no such input, an output. It has no bits if it is neither.
     */
    packed_matrix packed_codes, packed_zeros;
    packed_matrix written_codes; /* the first output, if it is packed */
    /* How each of the format's variants stores whole zero points, and the call's own variant. */
    layout_field zero_fields[MAX_FORMAT_VARIANTS];
    int32_t variant;
    int32_t constant_zero; /* of a layer that stores none */
    int32_t plain_offset;  /* a code or zero point, less its value in an unpacked tensor */
    bool scales_by_group;  /* they are [G, N], not [N, G] */
    bool zeros_by_output;  /* unpacked zero points are [N, G], not [G, N] */
    quantizer_grid grid;   /* with FITS_GROUPS */
    block_recipe recipe;   /* with FITS_BLOCKS or HAS_X_SCALES */

    activation_facts x_facts; /* with HAS_X_SCALES */
    quantized_x given_x;      /* likewise, unless it QUANTIZES_X */

    packed_layer layer;    /* with HAS_PLANES */
    bool has_tensor_scale; /* one super-scale serves the whole layer */
    int32_t low_bits;      /* of a code: all but its sign, or those that are stored apart */

    int64_t group_size, groups; /* the second counts a row's, or with flat groups the layer's */
    const int32_t *g_idx;       /* may be NULL */
    int32_t *order, *rank;      /* with g_idx: the inputs sorted by group, and each one's place */

    const call_model *earlier; /* the call before it, if that had the same shapes */
    uint8_t output_fill, margin_fill, workspace_fill;

    /* The output in question is no NaN, so the terms whose x is 0 need not be worked out. */
    bool weights_are_finite;
    /* The last prediction was a range that holds the right answer too, so it explains no error. */
    bool is_vague;

    row_memo row;
    group_memo group;
    value_memo *values; /* with HAS_PLANES */
    block_memo *blocks; /* with a recipe */
    x_memo *x_memo;     /* with HAS_X_SCALES */
    sum_memo sum[2];    /* with rounded weights, and without */
};

/* `s` is fit for model_free even if memory ran out, which is false. */
bool model_open(const qc_call *call, call_model *s);
/* The same for a kernel with this contract, which may say that it quantizes x. */
bool model_open_under(const qc_contract *contract, const qc_call *call, call_model *s);
void model_free(call_model *s);

static inline bool model_has(const call_model *s, uint32_t traits) {
    return (s->traits & traits) == traits;
}

static inline bool hypothesis_applies(const hypothesis *row, const call_model *s) {
    return model_has(s, row->needs) && !(row->unless && model_has(s, row->unless));
}

static inline bool model_stores(const call_model *s, plane_role role) {
    return model_has(s, HAS_PLANES) && s->layer.layout.fields[role].kind != FIELD_CONSTANT;
}

static inline int32_t model_middle(const call_model *s) {
    return (s->top + 1) / 2;
}

/* The low bits of `field`, read as two's complement. */
static inline int32_t sign_extended(const call_model *s, int32_t field) {
    return ((field & s->top) ^ model_middle(s)) - model_middle(s);
}

static inline int32_t code_of_field(const call_model *s, int32_t field) {
    return model_has(s, HAS_SIGNED_CODES) ? sign_extended(s, field) : field;
}

/* Past the end of a row it gives what lies there, and 0 outside the tensor. */
int32_t model_code(const call_model *s, int64_t n, int64_t k);
int64_t model_group(const call_model *s, int64_t n, int64_t k);
double model_scale(const call_model *s, int64_t n, int64_t group);
/* These two are for a model with HAS_PLANES. The second gives a value for each role from the scale
 * on, and is valid until its next call. */
plane_position model_position(const call_model *s, plane_role role, int64_t n, int64_t group);
const double *model_values(const call_model *s, int64_t n, int64_t group);
/* What unpacking gives or, when the operation packs, the field that it stores. */
double model_zero(const call_model *s, int64_t n, int64_t group);
/* The same for whole zero points, under any of the format's variants. */
int32_t model_zero_in_variant(const call_model *s, int32_t variant, int64_t n, int64_t group);
/* The zero point that an operation which packs is given. */
int32_t model_given_zero(const call_model *s, int64_t n, int64_t group);

/* The value of an element whose bytes are all `fill`. */
double filled_value(qc_dtype dtype, uint8_t fill);

/* Toward zero. */
double truncate_to(qc_dtype dtype, double value);

#endif
