#include "base/tensor.h"

#include "base/float8.h"
#include "base/float_mode.h"
#include "base/pages.h"
#include "base/sizes.h"
#include "base/status.h"

#include <inttypes.h>
#include <stdlib.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "tensors are little-endian");

static const struct {
    const char *name;
    size_t bytes;
} dtypes[] = {
    [QC_NONE] = {"none", 0}, [QC_F64] = {"f64", 8},   [QC_F32] = {"f32", 4},
    [QC_F16] = {"f16", 2},   [QC_BF16] = {"bf16", 2}, [QC_I8] = {"i8", 1},
    [QC_U8] = {"u8", 1},     [QC_I32] = {"i32", 4},   [QC_I64] = {"i64", 8},
    [QC_E4M3] = {"e4m3", 1}, [QC_E8M0] = {"e8m0", 1},
};

const char *qc_dtype_name(qc_dtype dtype) {
    return dtypes[(size_t)dtype < LENGTH(dtypes) ? dtype : QC_NONE].name;
}

size_t qc_dtype_bytes(qc_dtype dtype) {
    return dtypes[(size_t)dtype < LENGTH(dtypes) ? dtype : QC_NONE].bytes;
}

qc_dtype qc_dtype_from_name(const char *name) {
    for (size_t i = 0; i < LENGTH(dtypes); i++) {
        if (strcmp(dtypes[i].name, name) == 0) {
            return (qc_dtype)i;
        }
    }
    return QC_NONE;
}

int64_t qc_tensor_count(const qc_tensor *tensor) {
    int64_t count = tensor_present(tensor);
    for (int i = 0; i < tensor->rank; i++) {
        count *= tensor->shape[i];
    }
    return count;
}

size_t qc_tensor_bytes(const qc_tensor *tensor) {
    return (size_t)qc_tensor_count(tensor) * qc_dtype_bytes(tensor->dtype);
}

qc_status tensor_check_size(const qc_tensor *tensor, qc_error *error) {
    if (qc_dtype_bytes(tensor->dtype) == 0) {
        return QC_FAIL(error, QC_ERROR_DTYPE, "%d is not a dtype", (int)tensor->dtype);
    }
    if (tensor->rank < 0 || tensor->rank > QC_MAX_RANK) {
        return QC_FAIL(error, QC_ERROR_SHAPE, "rank %d is outside 0 to %d", tensor->rank,
                       QC_MAX_RANK);
    }
    /* An empty dimension counts as 1, so that every partial product is bounded too. */
    int64_t count = 1;
    for (int i = 0; i < tensor->rank; i++) {
        if (tensor->shape[i] < 0 || !size_multiply(count, max_i64(tensor->shape[i], 1), &count) ||
            count > TENSOR_MAX_COUNT) {
            return QC_FAIL(error, QC_ERROR_SHAPE, "the shape %s is negative or too large",
                           tensor_shape_text(tensor).text);
        }
    }
    return QC_OK;
}

qc_status qc_tensor_allocate(qc_tensor *tensor, qc_error *error) {
    TRY(tensor_check_size(tensor, error));
    size_t bytes = qc_tensor_bytes(tensor);
    if (posix_memalign(&tensor->data, 256, bytes ? bytes : 1) != 0) {
        tensor->data = NULL;
        return QC_FAIL(error, QC_ERROR_MEMORY, "out of memory for a tensor of %zu bytes", bytes);
    }
    advise_huge_pages(tensor->data, bytes);
    tensor->row_stride = 0;
    memset(tensor->strides, 0, sizeof tensor->strides);
    return QC_OK;
}

void qc_tensor_free(qc_tensor *tensor) {
    free(tensor->data);
    tensor->data = NULL;
}

static bool is_real_dtype(qc_dtype dtype) {
    return dtype == QC_F64 || is_float_dtype(dtype);
}

static void convert_run(const qc_tensor *from, int64_t source, const qc_tensor *to, int64_t target,
                        int64_t count) {
    if (from->dtype == to->dtype) {
        size_t bytes = qc_dtype_bytes(to->dtype);
        memcpy((char *)to->data + target * bytes, (const char *)from->data + source * bytes,
               count * bytes);
    } else if (to->dtype == QC_F64) {
        for (int64_t i = 0; i < count; i++) {
            ((double *)to->data)[target + i] = tensor_value(from, source + i);
        }
    } else if (is_float8_dtype(from->dtype)) {
        for (int64_t i = 0; i < count; i++) {
            tensor_set_float(to, target + i, (float)tensor_value(from, source + i));
        }
    } else if (from->dtype == QC_F64) {
        const double *values = (const double *)from->data + source;
        for (int64_t i = 0; i < count; i++) {
            tensor_set_float(to, target + i, round_double(to->dtype, values[i]));
        }
    } else {
        for (int64_t i = 0; i < count; i++) {
            tensor_set_float(to, target + i, tensor_float(from, source + i));
        }
    }
}

qc_status qc_tensor_convert(const qc_tensor *from, qc_dtype dtype, qc_tensor *to, qc_error *error) {
    USE_DEFAULT_FLOAT_MODE();
    bool is_real = is_real_dtype(from->dtype) || is_float8_dtype(from->dtype);
    if (from->dtype != dtype && !(is_real && is_real_dtype(dtype))) {
        return QC_FAIL(error, QC_ERROR_DTYPE, "cannot convert %s to %s", qc_dtype_name(from->dtype),
                       qc_dtype_name(dtype));
    }
    qc_tensor result = *from;
    result.dtype = dtype;
    TRY(qc_tensor_allocate(&result, error));
    int64_t count = qc_tensor_count(from);
    int64_t run = from->row_stride ? from->shape[from->rank - 1] : count;
    for (int64_t row = 0; row * run < count; row++) {
        convert_run(from, row * from->row_stride, &result, row * run, run);
    }
    *to = result;
    return QC_OK;
}

double tensor_value(const qc_tensor *tensor, int64_t index) {
    switch (tensor->dtype) {
    case QC_F64:
        return ((const double *)tensor->data)[index];
    case QC_I8:
        return ((const int8_t *)tensor->data)[index];
    case QC_U8:
        return ((const uint8_t *)tensor->data)[index];
    case QC_I32:
        return ((const int32_t *)tensor->data)[index];
    case QC_I64:
        return (double)((const int64_t *)tensor->data)[index];
    case QC_E4M3:
        return e4m3_to_f32(((const uint8_t *)tensor->data)[index]);
    case QC_E8M0:
        return e8m0_to_f32(((const uint8_t *)tensor->data)[index]);
    default:
        return tensor_float(tensor, index);
    }
}

uint64_t tensor_element_bits(const qc_tensor *tensor, int64_t index) {
    size_t bytes = qc_dtype_bytes(tensor->dtype);
    uint64_t bits = 0;
    memcpy(&bits, (const char *)tensor->data + index * bytes, bytes);
    return bits;
}

bool tensor_elements_match(const qc_tensor *a, const qc_tensor *b, int64_t index) {
    return tensor_element_bits(a, index) == tensor_element_bits(b, index) ||
           (isnan(tensor_value(a, index)) && isnan(tensor_value(b, index)));
}

bool tensor_same_shape(const qc_tensor *a, const qc_tensor *b) {
    return a->rank == b->rank && memcmp(a->shape, b->shape, a->rank * sizeof a->shape[0]) == 0;
}

shape_text tensor_shape_text(const qc_tensor *tensor) {
    shape_text result = {"["};
    size_t used = 1;
    for (int i = 0; i < tensor->rank; i++) {
        used += snprintf(result.text + used, sizeof result.text - used, "%s%" PRId64, i ? ", " : "",
                         tensor->shape[i]);
    }
    result.text[used] = ']';
    return result;
}
