/* A format and its named variants are one family, and share their operations. */
#ifndef VERIFY_FAMILY_H
#define VERIFY_FAMILY_H

#include <quantcheck/ops.h>

/* A name that is no format's, such as "policy", is its own family. */
static inline const char *family_of(const char *format) {
    const qc_format_info *info = NULL;
    return qc_format_find(format, &info, NULL) == QC_OK ? info->family : format;
}

static inline bool same_family(const char *a, const char *b) {
    return strcmp(family_of(a), family_of(b)) == 0;
}

static inline bool backend_has_operation(const qc_backend *backend, const char *format,
                                         const char *op) {
    for (size_t row = 0; row < backend->kernel_count; row++) {
        const qc_kernel *kernel = &backend->kernels[row];
        if (strcmp(kernel->op, op) == 0 && same_family(kernel->format, format)) {
            return true;
        }
    }
    return false;
}

#endif
