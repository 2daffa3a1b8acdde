#include "runtime/tensors.h"

qc_status check_layout(const char *name, const qc_tensor *tensor, qc_error *error) {
    qc_tensor extent = *tensor;
    if (tensor->row_stride != 0) {
        if (tensor->rank != 2 || tensor->shape[1] < 0 || tensor->row_stride < tensor->shape[1]) {
            return QC_FAIL(
                error, QC_ERROR_SHAPE,
                "%s has a row stride, so it must be a matrix with rows no longer than that", name);
        }
        extent.shape[1] = tensor->row_stride;
    }
    qc_status status = tensor_check_size(&extent, error);
    if (status != QC_OK) {
        error_prefix(error, "%s", name);
    }
    return status;
}

qc_status check_values(const char *name, const qc_tensor *tensor, qc_error *error) {
    TRY(check_layout(name, tensor, error));
    if (!tensor->data && qc_tensor_count(tensor) > 0) {
        return QC_FAIL(error, QC_ERROR_VALUE, "%s has no data", name);
    }
    return QC_OK;
}

qc_status check_input_dtype(qc_dtype dtype, qc_error *error) {
    if (!is_float_dtype(dtype)) {
        return QC_FAIL(error, QC_ERROR_DTYPE, "x is %s; it must be f32, f16 or bf16",
                       qc_dtype_name(dtype));
    }
    return QC_OK;
}

/* A tensor's memory as equal runs of contiguous bytes. */
typedef struct runs {
    size_t count, bytes, stride_bytes;
} runs;

static runs runs_of(const qc_tensor *tensor) {
    size_t bytes = qc_tensor_bytes(tensor);
    if (bytes == 0 || is_contiguous(tensor)) {
        return (runs){bytes > 0, bytes, 0};
    }
    size_t rows = (size_t)tensor->shape[0];
    return (runs){rows, bytes / rows, (size_t)tensor->row_stride * qc_dtype_bytes(tensor->dtype)};
}

qc_status gather_rows(const qc_device *device, void *stream, void *to, const qc_tensor *from,
                      qc_error *error) {
    runs run = runs_of(from);
    for (size_t i = 0; i < run.count; i++) {
        TRY(device->copy(device, (char *)to + i * run.bytes,
                         (const char *)from->data + i * run.stride_bytes, run.bytes, stream,
                         error));
    }
    return QC_OK;
}

qc_status scatter_rows(const qc_device *device, void *stream, const qc_tensor *to, const void *from,
                       qc_error *error) {
    runs run = runs_of(to);
    for (size_t i = 0; i < run.count; i++) {
        TRY(device->copy(device, (char *)to->data + i * run.stride_bytes,
                         (const char *)from + i * run.bytes, run.bytes, stream, error));
    }
    return QC_OK;
}
