#include "kernels/host/loop.h"

#include "base/float_mode.h"
#include "base/sizes.h"
#include "base/threads.h"

#include <omp.h>
#include <pthread.h>
#include <quantcheck/base.h>
#include <stdatomic.h>

enum {
    MOST_THREADS = 64, /* OpenBLAS is commonly built with buffers for this many callers */
    TASK_ELEMENTS = 1 << 15
};

static pthread_once_t limit_once = PTHREAD_ONCE_INIT;
static int thread_limit;

static void find_thread_limit(void) {
    thread_limit = (int)min_i64(max_i64(omp_get_num_procs(), thread_count(0)), MOST_THREADS);
}

int host_thread_limit(void) {
    pthread_once(&limit_once, find_thread_limit);
    return thread_limit;
}

int host_threads(const qc_call *call) {
    return (int)min_i64(thread_count(call->threads), host_thread_limit());
}

int64_t host_grain(int64_t items, int64_t item_size, int64_t multiple) {
    int64_t grain = round_up(ceil_div(TASK_ELEMENTS, max_i64(item_size, 1)), multiple);
    return max_i64(min_i64(grain, items), 1);
}

host_loop host_code_loop(qc_status (*run)(const host_task *), const qc_tensor *codes,
                         int64_t multiple) {
    int64_t count = qc_tensor_count(codes);
    return (host_loop){run, count, .grain = host_grain(count, 1, multiple)};
}

void *host_take(host_arena *arena, int64_t count, size_t size) {
    void *array = arena->base ? arena->base + arena->used : NULL;
    arena->used += (size_t)round_up(count * (int64_t)size, CACHE_LINE);
    return array;
}

void *host_copy(host_arena *arena, const void *from, int64_t count, size_t size) {
    void *array = host_take(arena, count, size);
    return array ? memcpy(array, from, (size_t)count * size) : NULL;
}

static int64_t worker_limit(const host_loop *loop) {
    return min_i64(ceil_div(loop->items, loop->grain), host_thread_limit());
}

static size_t lay_out_scratch(const host_loop *loop, void *base, host_task *task) {
    host_arena arena = {base, 0};
    task->values = host_take(&arena, loop->values, sizeof(float));
    task->bytes = host_take(&arena, loop->bytes, 1);
    return arena.used;
}

size_t host_loop_bytes(host_loop loop) {
    host_task unused;
    return (size_t)worker_limit(&loop) * lay_out_scratch(&loop, NULL, &unused);
}

typedef struct loop_progress {
    _Atomic int64_t next_item;
    pthread_mutex_t lock; /* of the rest */
    int64_t failed_item;
    qc_status status;
    qc_error *error;
} loop_progress;

/* Tasks are taken in order, so every task before a failed one has been taken and will finish. */
static void take_tasks(const host_loop *loop, host_task task, loop_progress *progress) {
    USE_DEFAULT_FLOAT_MODE();
    qc_error error;
    task.error = &error;
    while ((task.first = atomic_fetch_add(&progress->next_item, loop->grain)) < loop->items) {
        task.count = min_i64(loop->grain, loop->items - task.first);
        qc_status status = loop->run(&task);
        if (status == QC_OK) {
            continue;
        }
        atomic_store(&progress->next_item, loop->items);
        pthread_mutex_lock(&progress->lock);
        if (task.first < progress->failed_item) {
            progress->failed_item = task.first;
            progress->status = QC_FAIL(progress->error, status, "%s", error.message);
        }
        pthread_mutex_unlock(&progress->lock);
    }
}

qc_status host_loop_run(host_loop loop, const qc_call *call, const void *job, void *scratch,
                        qc_error *error) {
    loop_progress progress = {
        .lock = PTHREAD_MUTEX_INITIALIZER, .failed_item = loop.items, .error = error};
    host_task task = {.call = call, .use = host_primitives_of(call), .job = job};
    size_t scratch_bytes = lay_out_scratch(&loop, scratch, &task);
    int64_t workers = worker_limit(&loop);
    int threads = host_threads(call);
    if (workers <= 1 || threads == 1) {
        /* OpenBLAS's OpenMP build would bring in threads whose floating-point mode is unknown. */
        int usual_threads = omp_get_max_threads();
        omp_set_num_threads(1);
        take_tasks(&loop, task, &progress);
        omp_set_num_threads(usual_threads);
        return progress.status;
    }
    /* Spare threads idle: a smaller team would make the runtime end them and start them again. */
#pragma omp parallel num_threads(threads) firstprivate(task)
    if (omp_get_thread_num() < workers) {
        if (scratch_bytes) {
            lay_out_scratch(
                &loop, (uint8_t *)scratch + (size_t)omp_get_thread_num() * scratch_bytes, &task);
        }
        take_tasks(&loop, task, &progress);
    }
    return progress.status;
}
