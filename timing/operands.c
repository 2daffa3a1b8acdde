#include "timing/operands.h"

#include "base/sizes.h"
#include "base/status.h"

typedef enum extent {
    ABSENT,
    ONE,
    M,
    N,
    K,
    HALF_K,
    WEIGHTS,      /* n * k */
    GROUPS,       /* in a row */
    ALL_GROUPS,   /* of the flattened matrix */
    K_WORDS,      /* of a stream of k codes */
    N_WORDS,      /* of a stream of n codes */
    STREAM_BYTES, /* of a stream of all the codes */
    PADDED_WORDS, /* of all the codes, when none may span two words */
    LEVELS,       /* 2^bits */
    BOUNDARIES,   /* between the levels */
    EXTENT_COUNT
} extent;

/* Beside the fixed types: that of x, and that which the contract gives the scales. */
enum {
    LIKE_X = -1,
    LIKE_SCALES = -2
};

typedef struct operand {
    const char *family; /* NULL for any; a family's own row comes first */
    const char *name;
    int dtype;
    extent rows, columns;
    operand_values values;
} operand;

static const operand OPERANDS[] = {
    {"sym4", "q_weight", QC_I32, N, K_WORDS, VALUES_BITS},
    {"sym4", "scales", QC_F32, N, GROUPS, VALUES_SCALES},
    {"sym4", "bias", QC_F32, N, ABSENT, VALUES_GAUSSIAN},
    {"sym4", "q", QC_I8, N, K, VALUES_SIGNED_CODES},

    {"gptq", "qweight", QC_I32, K_WORDS, N, VALUES_BITS},
    {"gptq", "qzeros", QC_I32, GROUPS, N_WORDS, VALUES_PACKED_ZEROS},
    {"gptq", "scales", LIKE_SCALES, GROUPS, N, VALUES_SCALES},
    {"gptq", "g_idx", QC_I32, K, ABSENT, VALUES_GROUPS},
    {"gptq", "zeros", QC_I32, GROUPS, N, VALUES_ZEROS},
    {"gptq", "temp_dq", QC_F16, K, N, VALUES_GAUSSIAN},
    {"gptq", "temp_state", QC_F16, M, K, VALUES_GAUSSIAN},

    {"dashq", "W_q_packed", QC_I32, PADDED_WORDS, ABSENT, VALUES_BITS},
    {"dashq", "scale", LIKE_SCALES, ALL_GROUPS, ONE, VALUES_SCALES},
    {"dashq", "zero", LIKE_SCALES, ALL_GROUPS, ONE, VALUES_ZEROS},
    {"dashq", "zeros", LIKE_SCALES, GROUPS, N, VALUES_ZEROS},

    {"orbit", "perm", QC_I32, K, ABSENT, VALUES_PERMUTATION},
    {"orbit", "signs", QC_I8, K, ABSENT, VALUES_SIGNS},
    {"orbit", "centroids", QC_F32, LEVELS, ABSENT, VALUES_LEVELS},
    {"orbit", "a_centroids", QC_F32, LEVELS, ABSENT, VALUES_LEVELS},
    {"orbit", "w_centroids", QC_F32, LEVELS, ABSENT, VALUES_LEVELS},
    {"orbit", "boundaries", QC_F32, BOUNDARIES, ABSENT, VALUES_LEVELS},
    {"orbit", "a_table", QC_I8, LEVELS, ABSENT, VALUES_LEVELS},
    {"orbit", "w_table", QC_I8, LEVELS, ABSENT, VALUES_LEVELS},
    {"orbit", "a_scale", QC_F64, ONE, ABSENT, VALUES_SCALES},
    {"orbit", "w_scale", QC_F64, ONE, ABSENT, VALUES_SCALES},
    {"orbit", "packed", QC_U8, STREAM_BYTES, ABSENT, VALUES_BITS},
    {"orbit", "w_native", QC_U8, HALF_K, N, VALUES_BITS},
    {"orbit", "a_packed", QC_U8, M, HALF_K, VALUES_BITS},
    {"orbit", "row_norms", QC_BF16, N, ABSENT, VALUES_SCALES},
    {"orbit", "row_scale", QC_F32, N, ABSENT, VALUES_SCALES},
    {"orbit", "token_norms", QC_F32, M, ABSENT, VALUES_SCALES},
    {"orbit", "scales", QC_BF16, N, GROUPS, VALUES_SCALES},

    {NULL, "x", LIKE_X, M, K, VALUES_GAUSSIAN},
    {NULL, "weight", LIKE_X, N, K, VALUES_GAUSSIAN},
    {NULL, "bias", LIKE_SCALES, N, ABSENT, VALUES_GAUSSIAN},
    {NULL, "q", QC_U8, N, K, VALUES_CODES},
    {NULL, "codes", QC_U8, WEIGHTS, ABSENT, VALUES_CODES},
};

static const operand *find_operand(const char *family, const char *name) {
    for (size_t i = 0; i < LENGTH(OPERANDS); i++) {
        const operand *row = &OPERANDS[i];
        if ((!row->family || strcmp(row->family, family) == 0) && strcmp(row->name, name) == 0) {
            return row;
        }
    }
    return NULL;
}

static qc_dtype resolve_dtype(int dtype, const workload *w) {
    if (dtype == LIKE_SCALES && w->contract.scale_dtype != QC_NONE) {
        return w->contract.scale_dtype;
    }
    return dtype < 0 ? w->dtype : (qc_dtype)dtype;
}

bool operand_describe(const char *family, const char *name, const workload *w, qc_shape shape,
                      qc_tensor *tensor) {
    const operand *row = find_operand(family, name);
    if (!row) {
        return false;
    }
    int64_t weights = shape.n * shape.k;
    const int64_t extents[EXTENT_COUNT] = {
        [ONE] = 1,
        [M] = shape.m,
        [N] = shape.n,
        [K] = shape.k,
        [HALF_K] = shape.k / 2,
        [WEIGHTS] = weights,
        [GROUPS] = ceil_div(shape.k, w->group_size),
        [ALL_GROUPS] = weights / w->group_size,
        [K_WORDS] = shape.k * w->bits / 32,
        [N_WORDS] = shape.n * w->bits / 32,
        [STREAM_BYTES] = ceil_div(weights * w->bits, 8),
        [PADDED_WORDS] = ceil_div(weights, 32 / w->bits),
        [LEVELS] = INT64_C(1) << w->bits,
        [BOUNDARIES] = (INT64_C(1) << w->bits) - 1,
    };
    *tensor = (qc_tensor){.dtype = resolve_dtype(row->dtype, w),
                          .rank = row->columns == ABSENT ? 1 : 2,
                          .shape = {extents[row->rows], extents[row->columns]}};
    return true;
}

operand_values operand_values_of(const char *family, const char *name) {
    const operand *row = find_operand(family, name);
    return row ? row->values : VALUES_BITS;
}
