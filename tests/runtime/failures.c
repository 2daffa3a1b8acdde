/* A refused call changes nothing: each call is run with its first allocation failing, then its
 * second, and so on until it succeeds; and then likewise with each transfer to the device. */
#include "tests/runtime/support.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    M = 8,
    N = 8,
    K = 128
};

/* The linker's --wrap sends the library's calls here. The probe's memory comes through them too. */
static long allocations_until_failure;
static long live_blocks;

void *__real_malloc(size_t bytes);
void *__real_calloc(size_t count, size_t bytes);
int __real_posix_memalign(void **memory, size_t alignment, size_t bytes);
void __real_free(void *memory);
void *__wrap_malloc(size_t bytes);
void *__wrap_calloc(size_t count, size_t bytes);
int __wrap_posix_memalign(void **memory, size_t alignment, size_t bytes);
void __wrap_free(void *memory);

static bool may_allocate(void) {
    bool allowed = --allocations_until_failure != 0;
    live_blocks += allowed;
    return allowed;
}

void *__wrap_malloc(size_t bytes) {
    return may_allocate() ? __real_malloc(bytes) : NULL;
}

void *__wrap_calloc(size_t count, size_t bytes) {
    return may_allocate() ? __real_calloc(count, bytes) : NULL;
}

int __wrap_posix_memalign(void **memory, size_t alignment, size_t bytes) {
    return may_allocate() ? __real_posix_memalign(memory, alignment, bytes) : ENOMEM;
}

void __wrap_free(void *memory) {
    live_blocks -= memory != NULL;
    __real_free(memory);
}

static world w;
static qc_engine *engine;
static qc_call orbit;
static qc_module *target;
static qc_array *x, *y;

static void add_every_kind(void) {
    orbit = orbit_description(N, K, 4);
    qc_call gptq = gptq_description(N, K, 32, true);
    qc_call dashq = dashq_description(N, K, 32);
    qc_call dense = dense_description(N, K);
    const char *names[][4] = {{"orbit.0", "gptq.0", "dashq.0", "dense.0"},
                              {"orbit.1", "gptq.1", "dashq.1", "dense.1"}};
    for (int i = 0; i < 2; i++) {
        add_layer(&w, names[i][0], orbit);
        add_layer(&w, names[i][1], gptq);
        add_layer(&w, names[i][2], dashq);
        add_layer(&w, names[i][3], dense);
    }
    ASSERT_OK(
        qc_engine_create(w.model, &(qc_engine_options){.cache_capacity = 1}, &engine, &error));
    add_engine_layer(engine, "w4a4", &orbit);
    x = array_of(NULL, random_matrix(QC_F16, M, K));
    y = array_of(NULL, matrix_view(NULL, QC_F16, M, N));
}

typedef struct snapshot {
    char text[8192];
} snapshot;

static snapshot take_snapshot(void) {
    snapshot state;
    qc_engine_counts counts = qc_engine_count(engine);
    int used = snprintf(state.text, sizeof state.text, "%ld blocks, %zu bytes, %d/%d/%d/%d, %p\n",
                        live_blocks, (size_t)w.probe->bytes, (int)counts.linear_calls,
                        (int)counts.hits, (int)counts.misses, (int)counts.entries,
                        (const void *)qc_exllama_buffer(w.model, "gpu", "temp_dq"));
    qc_module *root = qc_model_find(w.model, "");
    for (qc_module *module = root; module; module = qc_module_next(module, root)) {
        qc_module_info info = qc_module_describe(module);
        const qc_param *exllama = qc_module_parameter(module, "use_exllama");
        used += snprintf(state.text + used, sizeof state.text - used, "%s %s %zu %d %d%d%d%d\n",
                         info.name, info.format ? info.format : "", info.host_bytes,
                         (int)info.calls, info.offloaded, info.int8_cache_enabled,
                         info.dequantized_cache_filled, exllama && exllama->integer);
    }
    return state;
}

/* Returns how many of the call's steps could be made to fail. */
static long fail_each_step(qc_status (*call)(void), bool transfers) {
    for (long step = 1;; step++) {
        snapshot before = take_snapshot();
        error.message[0] = '\0';
        allocations_until_failure = transfers ? 0 : step;
        w.probe->transfers_until_fault = transfers ? step : 0;
        qc_status status = call();
        bool reached =
            (transfers ? w.probe->transfers_until_fault : allocations_until_failure) <= 0;
        allocations_until_failure = 0;
        w.probe->transfers_until_fault = 0;
        if (!reached) {
            ASSERT_OK(status);
            return step - 1;
        }
        snapshot after = take_snapshot();
        ASSERT_STATUS(status, transfers ? QC_ERROR_DEVICE : QC_ERROR_MEMORY);
        ck_assert_str_ne(error.message, "");
        ck_assert_msg(strcmp(before.text, after.text) == 0, "step %ld changed\n%.900s\nto\n%.900s",
                      step, before.text, after.text);
    }
}

/* Runs `call` after `set_up`, which may be NULL, and then the layer of that name. The result must
 * be the same however many failures came first. */
static void check(qc_status (*set_up)(void), qc_status (*call)(void), const char *layer) {
    uint16_t expected[M * N];
    for (int round = 0; round < 3; round++) {
        w = world_create(NULL);
        add_every_kind();
        target = qc_model_find(w.model, layer);
        ASSERT_OK(set_up ? set_up() : QC_OK);
        if (round == 0) {
            ASSERT_OK(call());
        } else {
            ck_assert(fail_each_step(call, round == 2) > 0 || round == 2);
        }
        qc_tensor result = forward(qc_model_find(w.model, layer), *qc_array_tensor(x), NULL);
        if (round == 0) {
            memcpy(expected, result.data, sizeof expected);
        }
        ck_assert_mem_eq(result.data, expected, sizeof expected);
        world_free(&w);
    }
}

static qc_status run_target(void) {
    return qc_forward(target, x, y, NULL, NULL, &error);
}

static const char *mode;

static qc_status run_in_f32_then_set_mode(void) {
    TRY(qc_module_prepare(target, QC_F32, &error));
    return qc_set_quantized_runtime_mode(w.model, mode, NULL, &error);
}

static qc_status enable_int8(void) {
    return qc_enable_w4a4_int8_weight_cache(w.model, NULL, &error);
}

static qc_status offload(void) {
    return qc_disable_dequantized_weight_cache(w.model, "gpu", NULL, &error);
}

static qc_status hook_target(void) {
    return qc_module_set_hook(target, &(qc_hook){.offload = true}, &error);
}

START_TEST(orbit_calls_change_nothing_when_they_fail) {
    for (size_t i = 0; (mode = qc_runtime_mode_at(i)); i++) {
        check(run_in_f32_then_set_mode, run_target, "orbit.1");
    }
    check(run_target, enable_int8, "orbit.1");
    check(run_target, offload, "orbit.1");
    check(offload, run_target, "orbit.1");
    check(run_target, hook_target, "orbit.1");
}
END_TEST

static qc_status cache_another_input(void) {
    return qc_engine_quantize(engine, array_of(NULL, random_matrix(QC_F32, 1, K)), K, NULL, &error);
}

static qc_status adopt_into_engine(void) {
    return qc_engine_adopt_layers(engine, NULL, &error);
}

static qc_status add_wider_layer(void) {
    add_layer(&w, "wider", orbit_description(N, 2 * K, 4));
    return QC_OK;
}

static qc_status create_engine(void) {
    qc_engine *second = NULL;
    return qc_engine_create(w.model, NULL, &second, &error);
}

static qc_status set_packed(void) {
    return qc_module_set_packed(target, qc_module_tensor(target, "w_native"),
                                qc_input(&orbit, "bias"), &error);
}

START_TEST(engine_calls_change_nothing_when_they_fail) {
    check(cache_another_input, run_target, "w4a4");
    check(add_wider_layer, adopt_into_engine, "orbit.1");
    check(NULL, create_engine, "w4a4");
    check(run_target, set_packed, "w4a4");
}
END_TEST

static qc_status use_exllama(void) {
    return qc_use_exllama(w.model, NULL, &error);
}

static qc_status post_init(void) {
    return qc_quant_post_init(w.model, M, &error);
}

static qc_status start_exllama(void) {
    TRY(use_exllama());
    return post_init();
}

static qc_status add_layer_after_post_init(void) {
    TRY(start_exllama());
    add_layer(&w, "later", gptq_description(N, K, 32, true));
    return QC_OK;
}

static qc_status add_shard(void) {
    return qc_model_add_shard(w.model, "a.b.c", target, QC_SPLIT_ROW, 2, 1, NULL, &error);
}

START_TEST(gptq_calls_change_nothing_when_they_fail) {
    check(NULL, run_target, "gptq.1");
    check(add_layer_after_post_init, use_exllama, "gptq.1");
    check(use_exllama, post_init, "gptq.1");
    check(start_exllama, post_init, "gptq.1");
    check(start_exllama, run_target, "gptq.1");
    check(start_exllama, add_shard, "gptq.1");
}
END_TEST

static qc_status replace_dense(void) {
    return qc_replace_linear_layers(w.model, NULL, 0, NULL, &error);
}

static qc_status swap_dense(void) {
    qc_dashq_module modules[] = {{"dense.0", K, N, 0, 4, 32, QC_NONE},
                                 {"dense.1", K, N, 0, 2, 32, QC_NONE}};
    return qc_swap_dashq_modules(w.model, modules, 2, NULL, &error);
}

static qc_status build_kernels(void) {
    return qc_build_dashq_kernels(w.model, NULL, NULL, &error);
}

START_TEST(replacements_change_nothing_when_they_fail) {
    check(run_target, replace_dense, "dense.1");
    check(replace_dense, run_target, "dense.1");
    check(run_target, swap_dense, "dense.1");
    check(NULL, run_target, "dashq.1");
    check(NULL, build_kernels, "dashq.1");
}
END_TEST

static qc_status add_nested_layer(void) {
    return qc_model_add_layer(w.model, "a.b.c", &orbit, NULL, &error);
}

static qc_status create_and_free_objects(void) {
    qc_model *model = NULL;
    qc_meter *meter = NULL;
    qc_array *array = NULL;
    qc_status status = qc_model_create(NULL, &model, &error);
    if (status == QC_OK) {
        status = qc_meter_create(&w.probe->device, 0, &meter, &error);
    }
    if (status == QC_OK) {
        status = qc_array_create(qc_meter_device(meter), qc_array_tensor(x), &array, &error);
    }
    qc_array_free(array);
    qc_meter_free(meter);
    qc_model_free(model);
    return status;
}

START_TEST(building_a_model_changes_nothing_when_it_fails) {
    check(NULL, add_nested_layer, "a.b.c");
    check(NULL, create_and_free_objects, "dense.1");
}
END_TEST

/* Loading and saving also free memory that libc allocated, so blocks cannot be counted here: the
 * leak sanitizer judges them. */
START_TEST(loading_reports_every_failed_allocation) {
    const char *path = fixture_path("sym4");
    bool reached = true;
    for (long step = 1; reached; step++) {
        qc_model *model = NULL;
        allocations_until_failure = step;
        qc_status status = qc_model_load(path, NULL, &model, &error);
        reached = allocations_until_failure <= 0;
        allocations_until_failure = 0;
        ASSERT_STATUS(status, reached ? QC_ERROR_MEMORY : QC_OK);
        ck_assert_int_eq(model == NULL, reached);
        qc_model_free(model);
    }
}
END_TEST

static void fail_each_step_of_saving(void) {
    char folder[] = "saving-XXXXXX";
    char path[32];
    ck_assert_ptr_nonnull(mkdtemp(folder));
    snprintf(path, sizeof path, "%s/model", folder);
    long step = 1;
    for (;; step++) {
        allocations_until_failure = step;
        qc_status status = qc_model_save(w.model, path, &error);
        bool reached = allocations_until_failure <= 0;
        allocations_until_failure = 0;
        ASSERT_STATUS(status, reached ? QC_ERROR_MEMORY : QC_OK);
        if (!reached) {
            break;
        }
        /* rmdir takes only an empty folder. */
        ck_assert_msg(rmdir(folder) == 0 && mkdir(folder, 0700) == 0, "step %ld left files", step);
    }
    ck_assert_int_gt(step, 1);
    remove_folder(folder);
    world_free(&w);
}

START_TEST(saving_reports_every_failed_allocation_and_leaves_no_file) {
    const char *const checkpoints[] = {"gptq-8bit-sharded", "dashq-mixed", "orbit-w4a4"};
    for (size_t i = 0; i < LENGTH(checkpoints); i++) {
        w = world_load(checkpoints[i]);
        fail_each_step_of_saving();
    }
}
END_TEST

int main(void) {
    return RUN_TESTS(
        orbit_calls_change_nothing_when_they_fail, engine_calls_change_nothing_when_they_fail,
        gptq_calls_change_nothing_when_they_fail, replacements_change_nothing_when_they_fail,
        building_a_model_changes_nothing_when_it_fails, loading_reports_every_failed_allocation,
        saving_reports_every_failed_allocation_and_leaves_no_file);
}
