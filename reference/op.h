/* How a format describes its operations, and what their planning functions share. */
#ifndef REFERENCE_OP_H
#define REFERENCE_OP_H

#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"

#include <inttypes.h>
#include <quantcheck/ops.h>

/* Writes row n of W: k values, each already rounded as the format says. */
typedef void weight_row(const qc_call *call, int64_t n, float *row);

typedef struct operation {
    qc_op_info info;
    bool is_product; /* multiplies activations by a weight */
    /* Validates the call, whose required names are all there, and declares its outputs. */
    qc_status (*plan)(qc_call *call, qc_error *error);
    /* Validates index and boundary tables; NULL if there are none. */
    qc_status (*check_tables)(const qc_call *call, qc_error *error);
    /* Likewise for the tables of a product that are not weights, but come with each call. It
     * passes those that have no data. */
    qc_status (*check_call_tables)(const qc_call *call, qc_error *error);
    /* Where the format leaves the type of scales or bias open: whether the call has those that a
     * kernel gets by declaring `scale_dtype`. NULL if nothing is open. */
    bool (*has_usual_dtypes)(const qc_call *call, qc_dtype scale_dtype);
    qc_status (*run)(const qc_call *call, qc_error *error);
    weight_row *weight_row; /* in a groupwise product; otherwise NULL */
} operation;

/* An operation that every groupwise format has, defined in terms of its fullest product, `gemm`.
 * It shares that product's `check_tables` unless it has its own, and its `has_usual_dtypes` and
 * `weight_row`. */
typedef struct derived_operation {
    const char *name;
    /* Adds to a copy of the product's parameters and inputs. */
    void (*describe)(qc_op_info *info);
    qc_status (*plan)(const operation *gemm, qc_call *call, qc_error *error);
    qc_status (*check_tables)(const operation *gemm, const qc_call *call, qc_error *error);
    qc_status (*check_call_tables)(const qc_call *call, qc_error *error);
    qc_status (*run)(const operation *gemm, const qc_call *call, qc_error *error);
} derived_operation;

void op_add_param(qc_op_info *info, qc_param_info param);
void op_add_input(qc_op_info *info, qc_argument_info input);

/* The length of each format's NAME_operations, whose entries end with NULL. The compiler refuses a
 * longer list, so tables that are sized by this cannot overflow. */
enum {
    MAX_FORMAT_OPERATIONS = 24
};

/* clang-format off */
#define INT_PARAM(key, usual) {{.name = (key), .kind = QC_PARAM_INT, .integer = (usual)}}
#define BOOL_PARAM(key, usual) {{.name = (key), .kind = QC_PARAM_BOOL, .integer = (usual)}}
#define REAL_PARAM(key, usual) {{.name = (key), .kind = QC_PARAM_REAL, .real = (usual)}}
#define TEXT_PARAM(key, usual) {{.name = (key), .kind = QC_PARAM_TEXT, .text = (usual)}}
#define REQUIRED_INT(key) {{.name = (key), .kind = QC_PARAM_INT}, .required = true}
#define REQUIRED_TEXT(key) {{.name = (key), .kind = QC_PARAM_TEXT}, .required = true}

#define WEIGHT(key) {(key), QC_ARG_WEIGHT}
#define OPTIONAL(key) {(key), QC_ARG_OPTIONAL}
#define OPTIONAL_WEIGHT(key) {(key), QC_ARG_OPTIONAL | QC_ARG_WEIGHT}
#define SCRATCH(key) {(key), QC_ARG_OPTIONAL | QC_ARG_SCRATCH}
/* clang-format on */

#define FLOAT_TYPES (QC_BIT(QC_F32) | QC_BIT(QC_F16) | QC_BIT(QC_BF16))

/* In an expected shape: any length, or any length but 0. */
enum {
    ANY = -1,
    SOME = -2
};

#define DIMENSIONS(...)                                                                            \
    (int)(sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t)), (const int64_t[]) {                 \
        __VA_ARGS__                                                                                \
    }

/* Refuses an input of another dtype or shape. An absent optional input passes. */
#define EXPECT(call, error, name, dtypes, ...)                                                     \
    expect_input(call, name, dtypes, DIMENSIONS(__VA_ARGS__), error)
qc_status expect_input(const qc_call *call, const char *name, uint32_t dtypes, int rank,
                       const int64_t *shape, qc_error *error);
qc_status expect_dtype(const qc_call *call, const char *name, uint32_t dtypes, qc_error *error);

#define DECLARE(call, name, dtype, ...) declare_output(call, name, dtype, DIMENSIONS(__VA_ARGS__))
void declare_output(qc_call *call, const char *name, qc_dtype dtype, int rank,
                    const int64_t *shape);

/* Sets the call's `bits` from a parameter that must be one of the `allowed` widths. */
qc_status plan_bits(qc_call *call, const char *name, uint32_t allowed, qc_error *error);
/* Sets the call's `group_size` from a parameter that must be positive. */
qc_status plan_group_size(qc_call *call, qc_error *error);
/* The same, given `k`, where -1 stands for one group. */
qc_status plan_group_size_or_row(qc_call *call, qc_error *error);
/* The same again, for a format whose groups must divide K. */
qc_status plan_even_groups(qc_call *call, qc_error *error);
/* Sets the call's `dtype` from the parameter of that name. */
qc_status plan_dtype(qc_call *call, qc_error *error);
/* Sets `n` and `k` from the two parameters that state them. */
qc_status plan_stated_shape(qc_call *call, const char *n_name, const char *k_name, qc_error *error);
/* Sets `n`, `k` and `dtype` from the dense input "weight". */
qc_status plan_dense_weight(qc_call *call, qc_error *error);
/* Given `k`: sets the call's `bits` and `group_size` in a format that fixes both. */
qc_status plan_fixed_groups(qc_call *call, int32_t bits, int64_t group_size, qc_error *error);
/* Given `n` and `k`: declares "weight" in the type that the parameter `dtype` names. */
qc_status plan_weight_output(qc_call *call, qc_error *error);
/* Given `n` and `k`: checks "x" and "bias", sets `m` and `dtype`, and declares "y". */
qc_status plan_product(qc_call *call, uint32_t x_dtypes, qc_error *error);

static inline bool absent_or_of_dtype(const qc_call *call, const char *name, qc_dtype dtype) {
    return !tensor_present(qc_input(call, name)) || qc_input(call, name)->dtype == dtype;
}
bool bias_has_usual_dtype(const qc_call *call, qc_dtype scale_dtype);
bool bias_is_like_x(const qc_call *call, qc_dtype scale_dtype);
bool scales_and_bias_have_usual_dtype(const qc_call *call, qc_dtype scale_dtype);

/* The index of a text parameter among `choices`, which end with NULL. */
qc_status param_choice(const qc_call *call, const char *name, const char *const *choices,
                       int *index, qc_error *error);

/* Refuses a NaN or an infinity in a contiguous input, and names its place. */
qc_status require_finite(const qc_call *call, const char *name, qc_error *error);
/* Refuses a u8 input with an element that does not fit the call's `bits`. */
qc_status require_codes_fit(const qc_call *call, const char *name, qc_error *error);

static inline int64_t int_param(const qc_call *call, const char *name) {
    return qc_parameter(call, name)->integer;
}

static inline int64_t input_length(const qc_call *call, const char *name, int axis) {
    return qc_input(call, name)->shape[axis];
}

static inline void *input_data(const qc_call *call, const char *name) {
    return qc_input(call, name)->data;
}

static inline void *output_data(const qc_call *call, const char *name) {
    return qc_output(call, name)->data;
}

static inline void clear_output(const qc_call *call, const char *name) {
    memset(output_data(call, name), 0, qc_tensor_bytes(qc_output(call, name)));
}

/* The largest magnitude among `count` elements of a contiguous tensor. */
float largest_magnitude(const qc_tensor *tensor, int64_t start, int64_t count);

static inline float clamp(float value, float low, float high) {
    if (value < low) {
        return low;
    }
    return value > high ? high : value;
}

#endif
