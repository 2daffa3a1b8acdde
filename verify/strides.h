/* Tensors that are not contiguous: their strides, and copies to and from their memory. */
#ifndef VERIFY_STRIDES_H
#define VERIFY_STRIDES_H

#include "verify/case.h"

/* Each takes a contiguous tensor. Rows stay aligned to `alignment` bytes. */
void strides_spread_rows(qc_tensor *tensor, size_t alignment);
void strides_make_view(qc_tensor *tensor, view_kind view, size_t alignment);

static inline bool tensor_has_strides(const qc_tensor *tensor) {
    return tensor->row_stride != 0 || tensor->strides[0] != 0;
}

/* From its first element to the end of its last. */
size_t strides_span_bytes(const qc_tensor *tensor);

/* Each copies the elements of a tensor with the strides of `layout`, and leaves the gaps alone. */
void strides_scatter(const qc_tensor *layout, const void *contiguous, void *span);
void strides_gather(const qc_tensor *layout, const void *span, void *contiguous);

#endif
