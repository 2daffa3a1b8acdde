/* Quantized activations: docs/activations.md. */
#ifndef REFERENCE_ACTIVATIONS_H
#define REFERENCE_ACTIVATIONS_H

#include "reference/op.h"

typedef enum x_code_type {
    X_INT8,
    X_UINT8,
    X_E4M3,
    X_E2M1
} x_code_type;

/* Whose quantizer finds the scales. */
typedef enum x_family {
    X_PLAIN,
    X_MX,
    X_NVFP4,
    X_GGML_BLOCK,
    X_GGML_SUPER_BLOCK
} x_family;

enum {
    X_WHOLE_ROW = -1,
    X_WHOLE_TENSOR = -2
};

typedef struct x_format {
    x_code_type codes;
    x_family family;
    int64_t block; /* a length, or one of the two above */
    qc_dtype scale_dtype;
} x_format;

#define X_PLAIN_SCALE_TYPES (FLOAT_TYPES | QC_BIT(QC_E8M0))

/* Reads the parameter `activations`. */
qc_status x_format_of(const qc_call *call, x_format *format, qc_error *error);
/* Given `k`: refuses rows that the format cannot have. */
qc_status x_check_row_length(const qc_call *call, const x_format *format, qc_error *error);

qc_dtype x_code_dtype(const x_format *format);
/* Of the tensors of codes and of scales, given `m` and `k`. */
int64_t x_code_columns(const qc_call *call, const x_format *format);
int64_t x_scale_rows(const qc_call *call, const x_format *format);
int64_t x_scale_columns(const qc_call *call, const x_format *format);

extern const derived_operation gemm_quantized_operation;
extern const operation quantize_activations_operation;

#endif
