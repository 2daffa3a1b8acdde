#include "tests/verify/queue_device.h"

#include <stdlib.h>

enum {
    MOST_BLOCKS = 64,
    CACHE_BYTES = 16 << 10
};

/* What its clock counts for a launch, and for a copy or a fill. */
static const double LAUNCH_SECONDS = 50e-6;
static const double TRANSFER_SECONDS = 1e-3;

typedef struct task {
    void (*work)(const qc_call *);
    qc_call call;
    void *to;
    const void *from; /* NULL for a fill */
    uint8_t value;
    size_t bytes;
} task;

typedef struct queue {
    task *tasks;
    int count, capacity;
} queue;

static queue stream_queue;
static queue *capturing; /* the graph that is being recorded, or NULL */
static double clock_seconds;
static int blocks;
static int64_t delays;
static struct {
    char *start;
    size_t bytes;
} allocations[MOST_BLOCKS];

static void perform(const task *t) {
    clock_seconds += t->work ? LAUNCH_SECONDS : TRANSFER_SECONDS;
    if (t->work) {
        t->work(&t->call);
    } else if (t->bytes > 0 && t->from) {
        memcpy(t->to, t->from, t->bytes);
    } else if (t->bytes > 0) {
        memset(t->to, t->value, t->bytes);
    }
}

static void submit(void *stream, const task *t) {
    if (!stream) {
        perform(t);
        return;
    }
    queue *q = capturing ? capturing : &stream_queue;
    if (q->count == q->capacity) {
        q->capacity = 2 * q->capacity + 1;
        q->tasks = realloc(q->tasks, (size_t)q->capacity * sizeof *q->tasks);
    }
    if (!q->tasks) {
        abort();
    }
    q->tasks[q->count++] = *t;
}

void queue_launch(void *stream, void (*work)(const qc_call *), const qc_call *call) {
    submit(stream, &(task){.work = work, .call = *call});
}

bool queue_device_is_capturing(void) {
    return capturing != NULL;
}

int queue_device_blocks(void) {
    return blocks;
}

static qc_status synchronize(const qc_device *self, void *stream, qc_error *error) {
    (void)self;
    if (stream && capturing) {
        return QC_FAIL(error, QC_ERROR_DEVICE, "waiting is not allowed during a capture");
    }
    for (int i = 0; stream && i < stream_queue.count; i++) {
        perform(&stream_queue.tasks[i]);
    }
    stream_queue.count = stream ? 0 : stream_queue.count;
    return QC_OK;
}

static qc_status allocate(const qc_device *self, size_t bytes, void **memory, qc_error *error) {
    (void)self;
    qc_status status = qc_host_device()->allocate(qc_host_device(), bytes, memory, error);
    if (status == QC_OK) {
        allocations[blocks].start = *memory;
        allocations[blocks++].bytes = bytes;
    }
    return status;
}

static void release(const qc_device *self, void *memory) {
    synchronize(self, &stream_queue, NULL);
    for (int i = 0; i < blocks; i++) {
        if (allocations[i].start == memory) {
            allocations[i] = allocations[--blocks];
            break;
        }
    }
    free(memory);
}

static bool is_on_device(const void *memory) {
    for (int i = 0; i < blocks; i++) {
        if ((uintptr_t)memory - (uintptr_t)allocations[i].start < allocations[i].bytes) {
            return true;
        }
    }
    return false;
}

static qc_status copy(const qc_device *self, void *to, const void *from, size_t bytes, void *stream,
                      qc_error *error) {
    submit(stream, &(task){.to = to, .from = from, .bytes = bytes});
    return is_on_device(to) && is_on_device(from) ? QC_OK : synchronize(self, stream, error);
}

static qc_status fill(const qc_device *self, void *memory, uint8_t value, size_t bytes,
                      void *stream, qc_error *error) {
    (void)self, (void)error;
    submit(stream, &(task){.to = memory, .value = value, .bytes = bytes});
    return QC_OK;
}

static qc_status create_stream(const qc_device *self, void **stream, qc_error *error) {
    (void)self, (void)error;
    *stream = &stream_queue;
    return QC_OK;
}

static void destroy_stream(const qc_device *self, void *stream) {
    (void)self;
    ((queue *)stream)->count = 0;
}

static void destroy_graph(const qc_device *self, void *graph) {
    (void)self;
    free(((queue *)graph)->tasks);
    free(graph);
}

static qc_status time_work(const qc_device *self, void *stream,
                           qc_status (*work)(void *, qc_error *), void *argument, double *seconds,
                           qc_error *error) {
    synchronize(self, stream, NULL);
    double start = clock_seconds;
    qc_status status = work(argument, error);
    synchronize(self, stream, NULL);
    *seconds = clock_seconds - start;
    return status;
}

static void idle(const qc_call *call) {
    (void)call;
    delays++;
}

int64_t queue_device_delays(void) {
    return delays;
}

static qc_status delay(const qc_device *self, void *stream, double seconds, qc_error *error) {
    (void)self, (void)seconds, (void)error;
    submit(stream, &(task){.work = idle});
    return QC_OK;
}

static qc_status capture(const qc_device *self, void *stream, qc_status (*work)(void *, qc_error *),
                         void *argument, void **graph, qc_error *error) {
    (void)stream;
    queue *recorded = capturing = calloc(1, sizeof *recorded);
    if (!recorded) {
        abort();
    }
    qc_status status = work(argument, error);
    capturing = NULL;
    *graph = status == QC_OK ? recorded : NULL;
    if (status != QC_OK) {
        destroy_graph(self, recorded);
    }
    return status;
}

static qc_status replay(const qc_device *self, void *graph, void *stream, qc_error *error) {
    (void)self, (void)error;
    const queue *recorded = graph;
    for (int i = 0; i < recorded->count; i++) {
        submit(stream, &recorded->tasks[i]);
    }
    return QC_OK;
}

const qc_device *queue_device(void) {
    static const qc_device device = {
        .name = "cuda",
        .model = "a queue",
        .cache_bytes = CACHE_BYTES,
        .allocate = allocate,
        .release = release,
        .copy = copy,
        .fill = fill,
        .synchronize = synchronize,
        .time = time_work,
        .create_stream = create_stream,
        .destroy_stream = destroy_stream,
        .delay = delay,
        .capture = capture,
        .replay = replay,
        .destroy_graph = destroy_graph,
    };
    return &device;
}
