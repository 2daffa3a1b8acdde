/* The CUDA device: capture, timing, allocation, and opening it with no GPU. */
#include "base/status.h"
#include "tests/cuda/gpu.h"

#include <stdlib.h>

enum {
    BYTES = 1000
};

typedef struct fixture {
    const qc_device *gpu;
    void *stream, *memory, *spare;
} fixture;

static fixture open_fixture(void) {
    qc_error error;
    fixture made = {.gpu = require_gpu()};
    ASSERT_OK(made.gpu->create_stream(made.gpu, &made.stream, &error));
    ASSERT_OK(made.gpu->allocate(made.gpu, BYTES, &made.memory, &error));
    ASSERT_OK(made.gpu->fill(made.gpu, made.memory, 1, BYTES, made.stream, &error));
    return made;
}

static void close_fixture(const fixture *open) {
    open->gpu->release(open->gpu, open->memory);
    open->gpu->destroy_stream(open->gpu, open->stream);
}

static int last_byte(const fixture *open) {
    qc_error error;
    uint8_t bytes[BYTES] = {0};
    ASSERT_OK(open->gpu->copy(open->gpu, bytes, open->memory, BYTES, open->stream, &error));
    return bytes[BYTES - 1];
}

static qc_status fill_with_twos(void *argument, qc_error *error) {
    const fixture *open = argument;
    return open->gpu->fill(open->gpu, open->memory, 2, BYTES, open->stream, error);
}

static qc_status release_and_fill(void *argument, qc_error *error) {
    const fixture *open = argument;
    open->gpu->release(open->gpu, open->spare);
    return fill_with_twos(argument, error);
}

static qc_status wait_for_stream(void *argument, qc_error *error) {
    const fixture *open = argument;
    return open->gpu->synchronize(open->gpu, open->stream, error);
}

static qc_status idle_for_10_ms(void *argument, qc_error *error) {
    const fixture *open = argument;
    return open->gpu->delay(open->gpu, open->stream, 0.01, error);
}

/* Destroys the graph afterwards. */
static void assert_replay_writes_twos(const fixture *open, void *graph) {
    qc_error error;
    ASSERT_OK(open->gpu->replay(open->gpu, graph, open->stream, &error));
    ck_assert_int_eq(last_byte(open), 2);
    open->gpu->destroy_graph(open->gpu, graph);
}

START_TEST(captured_work_runs_only_when_replayed) {
    qc_error error;
    fixture open = open_fixture();
    void *graph = NULL;
    ASSERT_OK(open.gpu->capture(open.gpu, open.stream, fill_with_twos, &open, &graph, &error));
    ck_assert_int_eq(last_byte(&open), 1);
    assert_replay_writes_twos(&open, graph);
    close_fixture(&open);
}
END_TEST

START_TEST(memory_may_be_released_during_a_capture) {
    const size_t spare_bytes = (size_t)1 << 30;
    qc_error error;
    fixture open = open_fixture();
    size_t before = 0, after = 0;
    void *graph = NULL;
    ASSERT_OK(open.gpu->allocate(open.gpu, spare_bytes, &open.spare, &error));
    ASSERT_OK(open.gpu->used_bytes(open.gpu, &before, &error));
    ASSERT_OK(open.gpu->capture(open.gpu, open.stream, release_and_fill, &open, &graph, &error));
    ASSERT_OK(open.gpu->used_bytes(open.gpu, &after, &error));
    ck_assert_uint_le(after, before - spare_bytes / 2);
    assert_replay_writes_twos(&open, graph);
    close_fixture(&open);
}
END_TEST

/* The fill would fault if the memory were gone by the time it ran. */
START_TEST(release_waits_for_queued_work) {
    const size_t spare_bytes = (size_t)1 << 26;
    qc_error error;
    fixture open = open_fixture();
    ASSERT_OK(open.gpu->allocate(open.gpu, spare_bytes, &open.spare, &error));
    ASSERT_OK(open.gpu->delay(open.gpu, open.stream, 0.1, &error));
    ASSERT_OK(open.gpu->fill(open.gpu, open.spare, 3, spare_bytes, open.stream, &error));
    open.gpu->release(open.gpu, open.spare);
    ASSERT_OK(open.gpu->synchronize(open.gpu, open.stream, &error));
    close_fixture(&open);
}
END_TEST

START_TEST(failed_capture_leaves_the_stream_usable) {
    qc_error error;
    fixture open = open_fixture();
    void *graph = &open;
    ASSERT_STATUS(open.gpu->capture(open.gpu, open.stream, wait_for_stream, &open, &graph, &error),
                  QC_ERROR_STATE);
    ck_assert_ptr_null(graph);
    ASSERT_OK(fill_with_twos(&open, &error));
    ck_assert_int_eq(last_byte(&open), 2);
    close_fixture(&open);
}
END_TEST

START_TEST(delay_lasts_at_least_its_time) {
    qc_error error;
    fixture open = open_fixture();
    double seconds = 0;
    ASSERT_OK(open.gpu->time(open.gpu, open.stream, idle_for_10_ms, &open, &seconds, &error));
    ck_assert_double_ge(seconds, 0.0099);
    close_fixture(&open);
}
END_TEST

START_TEST(impossible_allocation_is_a_memory_error) {
    qc_error error;
    fixture open = open_fixture();
    void *memory = NULL;
    ASSERT_STATUS(open.gpu->allocate(open.gpu, (size_t)1 << 50, &memory, &error), QC_ERROR_MEMORY);
    ASSERT_CONTAINS(error.message, "are free");
    ck_assert_int_eq(last_byte(&open), 1);
    close_fixture(&open);
}
END_TEST

START_TEST(hidden_gpu_is_unavailable) {
    qc_error error = {""};
    const qc_device *gpu = NULL;
    setenv("CUDA_VISIBLE_DEVICES", "", 1);
    ASSERT_STATUS(qc_device_open("cuda", &gpu, &error), QC_ERROR_UNAVAILABLE);
    ck_assert_str_ne(error.message, "");
}
END_TEST

int main(void) {
    return RUN_TESTS(captured_work_runs_only_when_replayed, memory_may_be_released_during_a_capture,
                     release_waits_for_queued_work, failed_capture_leaves_the_stream_usable,
                     delay_lasts_at_least_its_time, impossible_allocation_is_a_memory_error,
                     hidden_gpu_is_unavailable);
}
