/* The W4A4 engine and its cache of packed inputs. */
#include "tests/runtime/support.h"

enum {
    M = 3,
    N = 8,
    K = 64
};

static world w;
static qc_engine *engine;
static qc_call orbit;
static qc_module *layer;

static void set_up(qc_engine_options options) {
    w = world_create(NULL);
    ASSERT_OK(qc_engine_create(w.model, &options, &engine, &error));
    orbit = orbit_description(N, K, 4);
    layer = add_engine_layer(engine, "q", &orbit);
}

static void assert_product(qc_module *module, const qc_call *weights, const qc_array *x) {
    qc_tensor y;
    ASSERT_OK(try_forward(module, x, &y, NULL));
    ASSERT_SAME(y, w4a4_product(weights, *qc_array_tensor(x), false));
}

static void assert_counts(int64_t hits, int64_t misses, int64_t entries) {
    qc_engine_counts counts = qc_engine_count(engine);
    ck_assert_int_eq(counts.hits, hits);
    ck_assert_int_eq(counts.misses, misses);
    ck_assert_int_eq(counts.entries, entries);
    ck_assert_int_eq(spy_runs("orbit", "quantize_activation"), misses);
}

START_TEST(q_k_and_v_quantize_their_input_once) {
    set_up((qc_engine_options){0});
    qc_call key = orbit_description(N, K, 4);
    qc_call value = orbit_description(2 * N, K, 4);
    qc_array *x = array_of(&w.probe->device, random_matrix(QC_F16, M, K));
    assert_product(layer, &orbit, x);
    assert_product(add_engine_layer(engine, "k", &key), &key, x);
    assert_product(add_engine_layer(engine, "v", &value), &value, x);
    assert_counts(2, 1, 1);
    ck_assert_int_eq(qc_engine_count(engine).linear_calls, 3);
    ck_assert_int_eq(qc_module_describe(layer).calls, 1);

    size_t held = w.probe->bytes;
    qc_engine_clear(engine);
    ck_assert_uint_eq(held - w.probe->bytes, M * K / 2 + M * 4);
    assert_counts(2, 1, 0);
    world_free(&w);
}
END_TEST

START_TEST(a_changed_array_never_hits) {
    set_up((qc_engine_options){0});
    qc_array *x = array_of(NULL, random_matrix(QC_BF16, M, K));
    qc_array *view = NULL;
    ASSERT_OK(qc_array_reshape(x, 1, (int64_t[]){M * K}, &view, &error));
    assert_product(layer, &orbit, x);
    ASSERT_OK(qc_array_write(x, random_matrix(QC_BF16, M, K).data, &error));
    assert_product(layer, &orbit, x);
    store_float(qc_array_modify(view), QC_BF16, 0, 100);
    assert_product(layer, &orbit, x);
    qc_module *dense = add_layer(&w, "dense", dense_description(K, K));
    ASSERT_OK(
        qc_forward(dense, array_of(NULL, random_matrix(QC_BF16, M, K)), x, NULL, NULL, &error));
    assert_product(layer, &orbit, x);
    assert_counts(0, 4, 4);
    qc_array_free(view);
    world_free(&w);
}
END_TEST

static qc_status allocate_same(const qc_device *self, size_t bytes, void **memory, qc_error *why) {
    (void)bytes;
    (void)why;
    *memory = self->context;
    return QC_OK;
}

static void release_nothing(const qc_device *self, void *memory) {
    (void)self;
    (void)memory;
}

START_TEST(a_new_array_at_a_freed_address_misses_and_replaces_the_entry) {
    set_up((qc_engine_options){0});
    qc_device recycler = *qc_host_device();
    recycler.context = random_matrix(QC_F16, M, K).data;
    recycler.allocate = allocate_same;
    recycler.release = release_nothing;
    for (int i = 1; i <= 3; i++) {
        qc_tensor values = random_matrix(QC_F16, M, K);
        qc_array *x = NULL;
        ASSERT_OK(qc_array_create(&recycler, &values, &x, &error));
        assert_product(layer, &orbit, x);
        qc_array_free(x);
        assert_counts(0, i, 1);
    }
    world_free(&w);
}
END_TEST

START_TEST(borrowed_memory_is_never_cached) {
    set_up((qc_engine_options){0});
    qc_tensor values = random_matrix(QC_F32, M, K);
    qc_array *x = NULL;
    ASSERT_OK(qc_array_wrap(NULL, &values, &x, &error));
    assert_product(layer, &orbit, x);
    tensor_set_float(&values, 0, 100);
    assert_product(layer, &orbit, x);
    assert_counts(0, 2, 0);
    qc_array_free(x);
    world_free(&w);
}
END_TEST

START_TEST(an_input_packed_ahead_serves_the_int8_product) {
    set_up((qc_engine_options){.int8 = true});
    qc_array *x = array_of(NULL, random_matrix(QC_F32, M, K));
    qc_tensor y;
    ASSERT_OK(qc_engine_quantize(engine, x, K, "gpu", &error));
    ASSERT_OK(try_forward(layer, x, &y, NULL));
    ASSERT_SAME(y, w4a4_product(&orbit, *qc_array_tensor(x), true));
    ck_assert_int_eq(y.dtype, QC_BF16);
    assert_counts(1, 1, 1);
    ASSERT_REFUSED(qc_engine_quantize(engine, x, 5, NULL, &error), QC_ERROR_SHAPE, "rows of 5");
    world_free(&w);
}
END_TEST

START_TEST(a_rotation_goes_to_the_device_once) {
    set_up((qc_engine_options){.cache_capacity = -1});
    qc_module *second = add_engine_layer(engine, "k", &orbit);
    ASSERT_OK(qc_module_prepare(layer, QC_F16, &error));
    size_t both = w.probe->bytes;
    qc_module_release(layer);
    ck_assert_uint_ge(w.probe->bytes, K * 5);
    assert_product(second, &orbit, array_of(NULL, random_matrix(QC_F16, M, K)));
    ck_assert_uint_eq(w.probe->bytes, both);
    world_free(&w);
}
END_TEST

START_TEST(an_offloaded_layer_leaves_nothing_in_the_engine) {
    set_up((qc_engine_options){0});
    ASSERT_OK(qc_module_set_hook(layer, &(qc_hook){.offload = true}, &error));
    assert_product(layer, &orbit, array_of(NULL, random_matrix(QC_F16, M, K)));
    ck_assert_uint_eq(w.probe->bytes, 0);
    world_free(&w);
}
END_TEST

START_TEST(missing_boundaries_are_the_midpoints) {
    set_up((qc_engine_options){0});
    qc_tensor centroids = *qc_input(&orbit, "centroids");
    qc_tensor midpoints = random_vector(QC_F32, 15);
    for (int i = 0; i < 16; i++) {
        tensor_set_float(&centroids, i, (float)(i - 7) / 32);
    }
    for (int i = 0; i < 15; i++) {
        tensor_set_float(&midpoints, i, (float)(2 * i - 13) / 64);
    }
    qc_set_input(&orbit, "boundaries", (qc_tensor){0});
    ASSERT_OK(qc_engine_create(w.model, NULL, &engine, &error));
    qc_module *module = add_engine_layer(engine, "k", &orbit);
    qc_set_input(&orbit, "boundaries", midpoints);
    assert_product(module, &orbit, array_of(NULL, random_matrix(QC_F16, M, K)));
    world_free(&w);
}
END_TEST

START_TEST(a_layer_needs_packed_weights_of_its_shape_and_a_rotation) {
    set_up((qc_engine_options){0});
    qc_module *empty = NULL;
    qc_tensor y;
    ASSERT_REFUSED(qc_engine_add_layer(engine, "odd", 7, N, NULL, NULL, &error), QC_ERROR_SHAPE,
                   "pairs");
    ASSERT_OK(qc_engine_add_layer(engine, "o", 32, N, NULL, &empty, &error));
    qc_array *x = array_of(NULL, random_matrix(QC_F16, M, 32));
    ASSERT_REFUSED(try_forward(empty, x, &y, NULL), QC_ERROR_STATE, "qc_module_set_packed");

    uint8_t codes[16 * N] = {0};
    qc_tensor packed = matrix_view(codes, QC_U8, 16, N);
    qc_tensor scales = random_vector(QC_BF16, N);
    qc_tensor wrong = matrix_view(codes, QC_U8, N, 16);
    ASSERT_REFUSED(qc_module_set_packed(empty, &wrong, &scales, &error), QC_ERROR_SHAPE, "[16, 8]");
    wrong = matrix_view(codes, QC_I8, 16, N);
    ASSERT_REFUSED(qc_module_set_packed(empty, &wrong, &scales, &error), QC_ERROR_DTYPE, "u8");
    wrong = random_vector(QC_F32, N + 1);
    ASSERT_REFUSED(qc_module_set_packed(empty, &packed, &wrong, &error), QC_ERROR_SHAPE,
                   "row_scale");
    ck_assert_ptr_null(qc_module_tensor(empty, "w_native"));
    ASSERT_STATUS(qc_module_set_packed(qc_model_find(w.model, ""), &packed, &scales, &error),
                  QC_ERROR_STATE);

    ASSERT_OK(qc_module_set_packed(empty, &packed, &scales, &error));
    ASSERT_REFUSED(try_forward(empty, x, &y, NULL), QC_ERROR_STATE, "width 32");
    ck_assert_int_eq(qc_module_describe(empty).calls + qc_engine_count(engine).linear_calls, 0);
    world_free(&w);
}
END_TEST

START_TEST(adopted_layers_must_agree_on_their_rotation) {
    set_up((qc_engine_options){0});
    qc_call wide = orbit_description(N, 2 * K, 4);
    qc_module *adopted = add_layer(&w, "wide", wide);
    qc_module *odd_one = add_layer(&w, "odd_one", orbit);
    add_layer(&w, "three_bits", orbit_description(N, K, 3));
    qc_tensor signs = converted(*qc_input(&orbit, "signs"), QC_I8);
    ((int8_t *)signs.data)[0] *= -1;
    ASSERT_OK(qc_module_set_tensor(odd_one, "signs", &signs, &error));
    int64_t count = 0;
    ASSERT_REFUSED(qc_engine_adopt_layers(engine, &count, &error), QC_ERROR_STATE, "odd_one");
    qc_array *x = array_of(NULL, random_matrix(QC_F16, M, 2 * K));
    ASSERT_STATUS(qc_engine_quantize(engine, x, 2 * K, NULL, &error), QC_ERROR_STATE);
    ck_assert_str_eq(qc_module_describe(adopted).format, "orbit");

    ASSERT_OK(qc_module_set_tensor(odd_one, "signs", qc_input(&orbit, "signs"), &error));
    ASSERT_OK(qc_engine_adopt_layers(engine, &count, &error));
    ck_assert_int_eq(count, 2);
    assert_product(adopted, &wide, x);
    ASSERT_REFUSED(qc_model_save(w.model, "unwritten", &error), QC_ERROR_UNSUPPORTED, "engine");
    world_free(&w);
}
END_TEST

int main(void) {
    return RUN_TESTS(q_k_and_v_quantize_their_input_once, a_changed_array_never_hits,
                     a_new_array_at_a_freed_address_misses_and_replaces_the_entry,
                     borrowed_memory_is_never_cached, an_input_packed_ahead_serves_the_int8_product,
                     a_rotation_goes_to_the_device_once,
                     an_offloaded_layer_leaves_nothing_in_the_engine,
                     missing_boundaries_are_the_midpoints,
                     a_layer_needs_packed_weights_of_its_shape_and_a_rotation,
                     adopted_layers_must_agree_on_their_rotation);
}
