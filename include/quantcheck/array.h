/* The memory that a model works on: arrays for inputs and outputs, and a meter for devices. */
#ifndef QUANTCHECK_ARRAY_H
#define QUANTCHECK_ARRAY_H

#include <quantcheck/base.h>
#include <quantcheck/device.h>

QC_BEGIN_DECLS

/* A tensor on a device, with an identity and a version, so that a cache can tell that it has seen
 * these very values. Any number of threads may read an array while none writes or frees it. */
typedef struct qc_array qc_array;

/* Allocates a contiguous array with the dtype and shape of `like`, and copies `like->data` from
 * host memory unless that is NULL. `device`, which must outlive the array, may be NULL for the
 * host. */
QC_API qc_status qc_array_create(const qc_device *device, const qc_tensor *like, qc_array **array,
                                 qc_error *error);
/* Borrows the caller's memory on `device`, at any alignment; a matrix may have a row stride. The
 * library cannot see that memory change, so such an array is never cached. */
QC_API qc_status qc_array_wrap(const qc_device *device, const qc_tensor *tensor, qc_array **array,
                               qc_error *error);
/* A second array over the same elements of a contiguous one, which shares their version. The
 * memory lives until the last array over it is freed. */
QC_API qc_status qc_array_reshape(qc_array *base, int32_t rank, const int64_t *shape,
                                  qc_array **array, qc_error *error);
/* `array` may be NULL. */
QC_API void qc_array_free(qc_array *array);

/* Its dtype, shape and address on the device, for reading only. */
QC_API const qc_tensor *qc_array_tensor(const qc_array *array);
/* The address, for writing. This advances the version: call it for every change. */
QC_API void *qc_array_modify(qc_array *array);
/* Copy all elements from and to contiguous host memory. */
QC_API qc_status qc_array_write(qc_array *array, const void *values, qc_error *error);
QC_API qc_status qc_array_read(const qc_array *array, void *values, qc_error *error);

/* A device that stands for another, counts the memory taken through it, and can cap it. It has none
 * of the optional features: make streams on the device itself. Any thread may use it. */
typedef struct qc_meter qc_meter;

typedef struct qc_meter_reading {
    size_t bytes; /* held now */
    size_t peak_bytes;
} qc_meter_reading;

/* An allocation that would pass `limit_bytes` is QC_ERROR_MEMORY; 0 means no limit. */
QC_API qc_status qc_meter_create(const qc_device *device, size_t limit_bytes, qc_meter **meter,
                                 qc_error *error);
QC_API const qc_device *qc_meter_device(const qc_meter *meter);
QC_API qc_meter_reading qc_meter_read(const qc_meter *meter);
/* Free whatever uses its device first. `meter` may be NULL. */
QC_API void qc_meter_free(qc_meter *meter);

QC_END_DECLS
#endif
