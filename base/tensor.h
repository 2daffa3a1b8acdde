#ifndef BASE_TENSOR_H
#define BASE_TENSOR_H

#include "base/half.h"

#include <quantcheck/base.h>

static inline qc_tensor vector_view(void *data, qc_dtype dtype, int64_t count) {
    return (qc_tensor){.data = data, .dtype = dtype, .rank = 1, .shape = {count}};
}

static inline qc_tensor matrix_view(void *data, qc_dtype dtype, int64_t rows, int64_t columns) {
    return (qc_tensor){.data = data, .dtype = dtype, .rank = 2, .shape = {rows, columns}};
}

static inline bool tensor_present(const qc_tensor *tensor) {
    return tensor->dtype != QC_NONE;
}

/* Elements from one row to the next, for a tensor of rank 1 or more. */
static inline int64_t tensor_row_stride(const qc_tensor *tensor) {
    return tensor->row_stride ? tensor->row_stride : tensor->shape[tensor->rank - 1];
}

/* For a tensor of f32, f16 or bf16. */
static inline float tensor_float(const qc_tensor *tensor, int64_t index) {
    return load_float(tensor->data, tensor->dtype, index);
}

static inline void tensor_set_float(const qc_tensor *tensor, int64_t index, float value) {
    store_float(tensor->data, tensor->dtype, index, value);
}

/* An element of any dtype. */
double tensor_value(const qc_tensor *tensor, int64_t index);

/* An element's bits, zero-extended. */
uint64_t tensor_element_bits(const qc_tensor *tensor, int64_t index);

/* Whether two elements of one dtype have the same bits, or are both NaN. */
bool tensor_elements_match(const qc_tensor *a, const qc_tensor *b, int64_t index);

bool tensor_same_shape(const qc_tensor *a, const qc_tensor *b);

/* Refuses an unknown dtype, a bad rank, a negative dimension, or a size past TENSOR_MAX_COUNT. */
qc_status tensor_check_size(const qc_tensor *tensor, qc_error *error);

/* Above any memory, and low enough that a count times a width in bits cannot overflow. */
#define TENSOR_MAX_COUNT ((int64_t)1 << 56)

typedef struct shape_text {
    char text[QC_MAX_RANK * 22 + 8];
} shape_text;

/* "[2, 3]", for messages: printf("%s", tensor_shape_text(x).text). */
shape_text tensor_shape_text(const qc_tensor *tensor);

#endif
