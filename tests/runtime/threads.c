/* The threading rules of runtime.h. Wrong results show here in any build, and races under
 * `make check-threads`. */
#include "tests/runtime/support.h"

#include <pthread.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    M = 8,
    N = 8,
    K = 64,
    THREADS = 4,
    ROUNDS = 12,
    INPUTS = 6, /* more than the engine's cache holds */
    LAYERS = 9
};

static qc_model *model;
static qc_engine *engine;
static qc_module *layers[LAYERS];
static qc_array *inputs[INPUTS];
static qc_tensor expected[LAYERS][INPUTS];
static atomic_int faults;
static pthread_barrier_t start;

static bool run_one(int layer, int input) {
    qc_tensor y;
    return try_forward(layers[layer], inputs[input], &y, NULL) == QC_OK &&
           same_bits(y, expected[layer][input]) && qc_module_describe(layers[layer]).calls > 0;
}

static void *work(void *argument) {
    int thread = *(int *)argument;
    pthread_barrier_wait(&start);
    for (int round = 0; round < ROUNDS; round++) {
        int input = (round + thread / 2) % INPUTS;
        for (int i = 0; i < LAYERS; i++) {
            faults += !run_one((i + thread % 2) % LAYERS, input);
        }
        faults += qc_engine_quantize(engine, inputs[input], K, NULL, &error) != QC_OK;
        faults += qc_module_prepare(layers[round % LAYERS], QC_F16, &error) != QC_OK;
        faults += qc_engine_count(engine).entries > 4;
        qc_compute_report report;
        faults += qc_validate_native_w4_compute_dtype(model, &report, &error) != QC_OK;
        if (round % THREADS == thread) {
            qc_engine_clear(engine);
        }
    }
    return NULL;
}

static void add_layers(const world *w) {
    qc_call orbit = orbit_description(N, K, 4);
    ASSERT_OK(qc_engine_create(model, NULL, &engine, &error));
    layers[0] = add_engine_layer(engine, "q", &orbit);
    layers[1] = add_engine_layer(engine, "k", &orbit);
    layers[2] = add_layer(w, "exllama.0", gptq_description(N, K, 32, true));
    layers[3] = add_layer(w, "exllama.1", gptq_description(N, K, 32, true));
    layers[4] = add_layer(w, "native", orbit);
    layers[5] = add_layer(w, "cached", orbit);
    layers[6] = add_layer(w, "offloaded", orbit);
    layers[7] = add_layer(w, "dashq", dashq_description(N, K, 32));
    layers[8] = add_layer(w, "dense", dense_description(N, K));
    ASSERT_OK(qc_model_set_dtype(model, QC_F16, &error));
    ASSERT_OK(qc_module_set_runtime_mode(layers[5], "dequant_bf16", &error));
    ASSERT_OK(qc_module_set_hook(layers[6], &(qc_hook){.offload = true}, &error));
    ASSERT_OK(qc_enable_w4a4_int8_weight_cache(model, NULL, &error));
    ASSERT_OK(qc_use_exllama(model, NULL, &error));
    ASSERT_OK(qc_quant_post_init(model, M, &error));
}

START_TEST(concurrent_calls_give_the_results_and_counts_of_serial_ones) {
    world w = world_create(NULL);
    qc_meter *meter = NULL;
    ASSERT_OK(qc_meter_create(&w.probe->device, 0, &meter, &error));
    qc_placement metered = w.placement;
    metered.device = qc_meter_device(meter);
    qc_model_free(w.model);
    ASSERT_OK(qc_model_create(&metered, &w.model, &error));
    model = w.model;
    add_layers(&w);
    for (int input = 0; input < INPUTS; input++) {
        inputs[input] = array_of(NULL, random_matrix(QC_F16, M, K));
        for (int layer = 0; layer < LAYERS; layer++) {
            ASSERT_OK(try_forward(layers[layer], inputs[input], &expected[layer][input], NULL));
        }
    }
    qc_module_release(qc_model_find(model, "")); /* so that threads race to fill the caches */

    pthread_t threads[THREADS];
    int numbers[THREADS];
    pthread_barrier_init(&start, NULL, THREADS);
    for (int i = 0; i < THREADS; i++) {
        numbers[i] = i;
        ck_assert_int_eq(pthread_create(&threads[i], NULL, work, &numbers[i]), 0);
    }
    for (int i = 0; i < THREADS; i++) {
        pthread_join(threads[i], NULL);
    }
    ck_assert_int_eq(faults, 0);
    int64_t calls = INPUTS + THREADS * ROUNDS;
    for (int layer = 0; layer < LAYERS; layer++) {
        ck_assert_int_eq(qc_module_describe(layers[layer]).calls, calls);
    }
    qc_engine_counts counts = qc_engine_count(engine);
    ck_assert_int_eq(counts.linear_calls, 2 * calls);
    ck_assert_int_eq(counts.hits + counts.misses, 2 * calls + THREADS * ROUNDS);
    ck_assert_uint_eq(qc_meter_read(meter).bytes, w.probe->bytes);
    world_free(&w);
    qc_meter_free(meter);
}
END_TEST

static atomic_bool finished;

static void *keep_working(void *unused) {
    uint16_t values[M * N];
    qc_tensor result = matrix_view(values, QC_F16, M, N);
    qc_array *y = NULL;
    faults += qc_array_wrap(NULL, &result, &y, &error) != QC_OK;
    for (int i = 0; !finished; i = (i + 1) % LAYERS) {
        faults += qc_forward(layers[i], inputs[0], y, NULL, NULL, &error) != QC_OK;
    }
    qc_array_free(y);
    return unused;
}

START_TEST(a_child_that_is_forked_during_calls_can_use_every_layer) {
    enum {
        HANG_SECONDS = 60
    };
    world w = world_create(NULL);
    model = w.model;
    add_layers(&w);
    inputs[0] = array_of(NULL, random_matrix(QC_F16, M, K));
    for (int layer = 0; layer < LAYERS; layer++) {
        ASSERT_OK(try_forward(layers[layer], inputs[0], &expected[layer][0], NULL));
    }
    pthread_t other;
    ck_assert_int_eq(pthread_create(&other, NULL, keep_working, NULL), 0);
    for (int round = 0; round < ROUNDS; round++) {
        pid_t child = fork();
        if (child == 0) {
            signal(SIGALRM, SIG_DFL);
            alarm(HANG_SECONDS);
            for (int layer = 0; layer < LAYERS; layer++) {
                faults += !run_one(layer, 0);
            }
            _exit(faults != 0);
        }
        int status = -1;
        waitpid(child, &status, 0);
        ck_assert_int_eq(status, 0);
    }
    finished = true;
    pthread_join(other, NULL);
    ck_assert_int_eq(faults, 0);
    world_free(&w);
}
END_TEST

int main(void) {
    return RUN_TESTS(concurrent_calls_give_the_results_and_counts_of_serial_ones,
                     a_child_that_is_forked_during_calls_can_use_every_layer);
}
