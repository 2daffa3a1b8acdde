#include "verify/strides.h"

#include "base/sizes.h"

/* Odd, so that a padded row is no better aligned than the contract asks. */
enum {
    PADDING_STEPS = 3
};

static int64_t padded(const qc_tensor *tensor, int64_t elements, size_t alignment) {
    int64_t step = (int64_t)(alignment / qc_dtype_bytes(tensor->dtype));
    return round_up(elements, step) + PADDING_STEPS * step;
}

void strides_spread_rows(qc_tensor *tensor, size_t alignment) {
    tensor->row_stride = padded(tensor, tensor->shape[1], alignment);
}

void strides_make_view(qc_tensor *tensor, view_kind view, size_t alignment) {
    int64_t stride = view == VIEW_STEPPED ? 2 : 1;
    for (int32_t i = 0; i < tensor->rank; i++) {
        int32_t axis = view == VIEW_TRANSPOSED ? i : tensor->rank - 1 - i;
        tensor->strides[axis] = stride;
        stride *= tensor->shape[axis];
        stride = view == VIEW_PADDED ? padded(tensor, stride, alignment) : stride;
    }
}

size_t strides_span_bytes(const qc_tensor *tensor) {
    int64_t last = 0;
    for (int32_t axis = 0; axis < tensor->rank; axis++) {
        last += (tensor->shape[axis] - 1) * qc_stride(tensor, axis);
    }
    return qc_tensor_count(tensor) == 0 ? 0 : (size_t)(last + 1) * qc_dtype_bytes(tensor->dtype);
}

static int64_t start_of_row(const qc_tensor *layout, int64_t row) {
    int64_t start = 0;
    for (int32_t axis = layout->rank - 2; axis >= 0; axis--) {
        start += row % layout->shape[axis] * qc_stride(layout, axis);
        row /= layout->shape[axis];
    }
    return start;
}

static void copy_elements(const qc_tensor *layout, const char *from, char *to, bool to_span) {
    int64_t length = layout->shape[layout->rank - 1];
    int64_t step = qc_stride(layout, layout->rank - 1);
    int64_t run = step == 1 ? length : 1;
    int64_t element = (int64_t)qc_dtype_bytes(layout->dtype);
    for (int64_t row = 0, count = qc_tensor_count(layout); row * length < count; row++) {
        int64_t start = start_of_row(layout, row);
        for (int64_t i = 0; i < length; i += run) {
            int64_t in_span = (start + i * step) * element;
            int64_t in_order = (row * length + i) * element;
            memcpy(to + (to_span ? in_span : in_order), from + (to_span ? in_order : in_span),
                   (size_t)(run * element));
        }
    }
}

void strides_scatter(const qc_tensor *layout, const void *contiguous, void *span) {
    copy_elements(layout, contiguous, span, true);
}

void strides_gather(const qc_tensor *layout, const void *span, void *contiguous) {
    copy_elements(layout, span, contiguous, false);
}
