/* The device interface. The host fills it, and so does the CUDA module. A caller may wrap one, to
 * count or to refuse allocations: every function receives the table that it was called through. */
#ifndef QUANTCHECK_DEVICE_H
#define QUANTCHECK_DEVICE_H

#include <quantcheck/kernel.h>

QC_BEGIN_DECLS

/* A NULL stream is the device's default one. The host has no other, and works synchronously. */
struct qc_device {
    const char *name;   /* "cpu" or "cuda" */
    const char *model;  /* the processor's own name */
    bool is_host;       /* its memory can be read and written directly */
    size_t cache_bytes; /* of the last level, over all its slices */
    void *context;

    /* Aligned to 256 bytes and not initialised. Never NULL on success, even for 0 bytes. */
    qc_status (*allocate)(const qc_device *self, size_t bytes, void **memory, qc_error *error);
    /* Waits for any work that uses the memory, which may be NULL. */
    void (*release)(const qc_device *self, void *memory);
    /* Either side may be host memory; if one is, the host's buffer is done with on return. */
    qc_status (*copy)(const qc_device *self, void *to, const void *from, size_t bytes, void *stream,
                      qc_error *error);
    qc_status (*fill)(const qc_device *self, void *memory, uint8_t value, size_t bytes,
                      void *stream, qc_error *error);
    /* Waits for the stream, and reports any fault of the work on it. */
    qc_status (*synchronize)(const qc_device *self, void *stream, qc_error *error);
    /* Calls `work`, and gives the time that the device took over what it queued on the stream. */
    qc_status (*time)(const qc_device *self, void *stream, qc_status (*work)(void *, qc_error *),
                      void *argument, double *seconds, qc_error *error);

    /* The rest are NULL on a device that lacks the feature. */

    /* The stream does not synchronize with the default one. */
    qc_status (*create_stream)(const qc_device *self, void **stream, qc_error *error);
    void (*destroy_stream)(const qc_device *self, void *stream);
    /* Queues work that keeps the stream busy for that long. */
    qc_status (*delay)(const qc_device *self, void *stream, double seconds, qc_error *error);
    /* Calls `work`, and records what it queues on the stream without running it. */
    qc_status (*capture)(const qc_device *self, void *stream, qc_status (*work)(void *, qc_error *),
                         void *argument, void **graph, qc_error *error);
    qc_status (*replay)(const qc_device *self, void *graph, void *stream, qc_error *error);
    void (*destroy_graph)(const qc_device *self, void *graph);
    /* Bytes in use on the whole device, as its driver reports them. */
    qc_status (*used_bytes)(const qc_device *self, size_t *bytes, qc_error *error);
};

QC_API const qc_device *qc_host_device(void);

/* Finds a device by name, loading its module. QC_ERROR_UNAVAILABLE says why it cannot run here. */
QC_API qc_status qc_device_open(const char *name, const qc_device **device, qc_error *error);

/* A device module defines this beside qc_plugin. */
QC_API qc_status qc_module_device(const qc_device **device, qc_error *error);

QC_END_DECLS
#endif
