/* A device that counts the memory taken through it. */
#include "base/fork.h"
#include "runtime/tensors.h"

#include <quantcheck/array.h>

#include <pthread.h>
#include <stdlib.h>

enum {
    BUCKETS = 1021 /* a prime, since addresses are aligned */
};

typedef struct block {
    void *memory;
    size_t bytes;
    struct block *next;
} block;

typedef struct ledger {
    pthread_mutex_t lock;
    qc_meter_reading reading;
    size_t limit_bytes;
    block *blocks[BUCKETS];
} ledger;

struct qc_meter {
    qc_device device; /* first, so that the table leads back to the meter */
    const qc_device *inner;
    ledger *ledger;
};

typedef qc_status (*queued_work)(void *, qc_error *);

static const qc_device *inner(const qc_device *self) {
    return ((const qc_meter *)self)->inner;
}

static qc_status allocate_locked(const qc_meter *meter, block *entry, qc_error *error) {
    ledger *book = meter->ledger;
    if (book->limit_bytes && entry->bytes > book->limit_bytes - book->reading.bytes) {
        return QC_FAIL(error, QC_ERROR_MEMORY,
                       "%zu more bytes on %s would pass the limit of %zu, with %zu in use",
                       entry->bytes, meter->device.name, book->limit_bytes, book->reading.bytes);
    }
    TRY(meter->inner->allocate(meter->inner, entry->bytes, &entry->memory, error));
    block **bucket = &book->blocks[(uintptr_t)entry->memory % BUCKETS];
    entry->next = *bucket;
    *bucket = entry;
    book->reading.bytes += entry->bytes;
    if (book->reading.bytes > book->reading.peak_bytes) {
        book->reading.peak_bytes = book->reading.bytes;
    }
    return QC_OK;
}

static qc_status allocate(const qc_device *self, size_t bytes, void **memory, qc_error *error) {
    const qc_meter *meter = (const qc_meter *)self;
    block *entry = malloc(sizeof *entry);
    if (!entry) {
        return OUT_OF_MEMORY(error);
    }
    entry->bytes = bytes;
    lock_acquire(&meter->ledger->lock);
    qc_status status = allocate_locked(meter, entry, error);
    lock_release(&meter->ledger->lock);
    if (status != QC_OK) {
        free(entry);
        return status;
    }
    *memory = entry->memory;
    return QC_OK;
}

static void release(const qc_device *self, void *memory) {
    ledger *book = ((const qc_meter *)self)->ledger;
    lock_acquire(&book->lock);
    block **link = &book->blocks[(uintptr_t)memory % BUCKETS];
    while (*link && (*link)->memory != memory) {
        link = &(*link)->next;
    }
    block *entry = *link;
    if (entry) {
        *link = entry->next;
        book->reading.bytes -= entry->bytes;
    }
    lock_release(&book->lock);
    free(entry);
    inner(self)->release(inner(self), memory);
}

/* The inner device may itself be a wrapper, so each call must reach it through its own table. */

static qc_status copy(const qc_device *self, void *to, const void *from, size_t bytes, void *stream,
                      qc_error *error) {
    return inner(self)->copy(inner(self), to, from, bytes, stream, error);
}

static qc_status fill(const qc_device *self, void *memory, uint8_t value, size_t bytes,
                      void *stream, qc_error *error) {
    return inner(self)->fill(inner(self), memory, value, bytes, stream, error);
}

static qc_status synchronize(const qc_device *self, void *stream, qc_error *error) {
    return inner(self)->synchronize(inner(self), stream, error);
}

static qc_status time_work(const qc_device *self, void *stream, queued_work work, void *argument,
                           double *seconds, qc_error *error) {
    return inner(self)->time(inner(self), stream, work, argument, seconds, error);
}

qc_status qc_meter_create(const qc_device *device, size_t limit_bytes, qc_meter **meter,
                          qc_error *error) {
    qc_meter *made = malloc(sizeof *made);
    ledger *book = calloc(1, sizeof *book);
    if (!made || !book) {
        free(made);
        free(book);
        return OUT_OF_MEMORY(error);
    }
    pthread_mutex_init(&book->lock, NULL);
    book->limit_bytes = limit_bytes;
    *made = (qc_meter){.inner = device, .ledger = book};
    made->device = (qc_device){.name = device->name,
                               .model = device->model,
                               .is_host = device->is_host,
                               .cache_bytes = device->cache_bytes,
                               .context = device->context,
                               .allocate = allocate,
                               .release = release,
                               .copy = copy,
                               .fill = fill,
                               .synchronize = synchronize,
                               .time = time_work};
    *meter = made;
    return QC_OK;
}

const qc_device *qc_meter_device(const qc_meter *meter) {
    return &meter->device;
}

qc_meter_reading qc_meter_read(const qc_meter *meter) {
    lock_acquire(&meter->ledger->lock);
    qc_meter_reading reading = meter->ledger->reading;
    lock_release(&meter->ledger->lock);
    return reading;
}

void qc_meter_free(qc_meter *meter) {
    if (meter) {
        pthread_mutex_destroy(&meter->ledger->lock);
        free(meter->ledger);
        free(meter);
    }
}
