/* Names, tensors in host memory, and progress. kernel.h has the rules for all headers. */
#ifndef QUANTCHECK_BASE_H
#define QUANTCHECK_BASE_H

#include <quantcheck/kernel.h>

QC_BEGIN_DECLS

QC_API const char *qc_version(void);

/* "ok", "shape", "dtype", "value", "state", ... */
QC_API const char *qc_status_name(qc_status status);

/* "f32", "bf16", "u8", ...; "none" for anything else. */
QC_API const char *qc_dtype_name(qc_dtype dtype);
/* QC_NONE for an unknown name. */
QC_API qc_dtype qc_dtype_from_name(const char *name);
QC_API size_t qc_dtype_bytes(qc_dtype dtype);

/* Elements, and their bytes if contiguous, of a tensor whose size is known not to overflow. */
QC_API int64_t qc_tensor_count(const qc_tensor *tensor);
QC_API size_t qc_tensor_bytes(const qc_tensor *tensor);

/* Sets `data` to uninitialised host memory for the tensor's dtype and shape. */
QC_API qc_status qc_tensor_allocate(qc_tensor *tensor, qc_error *error);
/* Frees memory that the library allocated for the tensor, and sets `data` to NULL. */
QC_API void qc_tensor_free(qc_tensor *tensor);
/* Allocates `to` as a contiguous copy of `from` in `dtype`. Between f64, f32, f16 and bf16 it
 * rounds once, to nearest and ties to even, and it converts e4m3 and e8m0 to those. Other types
 * can only be copied. */
QC_API qc_status qc_tensor_convert(const qc_tensor *from, qc_dtype dtype, qc_tensor *to,
                                   qc_error *error);

/* Makes text from a file safe to show: control characters, bidirectional overrides and invalid
 * UTF-8 become \xNN or \uNNNN. The result is cut to fit `size`, and `buffer` is returned. */
QC_API const char *qc_escape(const char *text, char *buffer, size_t size);

/* Frees text that the library returned. */
QC_API void qc_free(void *text);

/* Called on the caller's thread during long work. `report` may be NULL; if it returns false, the
 * work stops with QC_ERROR_CANCELLED. */
typedef struct qc_progress {
    bool (*report)(void *context, int64_t done, int64_t total, const char *what);
    void *context;
} qc_progress;

typedef struct qc_tally {
    int64_t passed, failed, skipped;
} qc_tally;

QC_END_DECLS
#endif
