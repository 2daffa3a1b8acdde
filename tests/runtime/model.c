/* The tree, arrays, and what every layer's forward shares. */
#include "tests/runtime/support.h"

#include <stdlib.h>

enum {
    N = 8,
    K = 128
};

static qc_tensor expected_of(const qc_call *dense, qc_tensor x) {
    return dense_product(x, *qc_input(dense, "weight"), qc_input(dense, "bias"));
}

START_TEST(modules_are_walked_parents_first_in_the_order_added) {
    world w = world_create(NULL);
    qc_call dense = dense_description(N, K);
    add_layer(&w, "b.x", dense);
    add_layer(&w, "a.y.z", dense);
    add_layer(&w, "b.w", dense);
    add_layer(&w, "a", dense);
    char walk[128] = "";
    qc_module *root = qc_model_find(w.model, "");
    for (qc_module *module = root; module; module = qc_module_next(module, root)) {
        qc_module_info info = qc_module_describe(module);
        snprintf(walk + strlen(walk), 16, "%s%s ", info.name, info.format ? "*" : "");
    }
    ck_assert_str_eq(walk, " b b.x* b.w* a* a.y a.y.z* ");
    qc_module *b = qc_model_find(w.model, "b");
    ck_assert_ptr_null(qc_module_next(qc_model_find(w.model, "b.w"), b));
    ck_assert_ptr_null(qc_model_find(w.model, "a.z"));
    ck_assert_ptr_null(qc_module_tensor(b, "weight"));
    ck_assert_ptr_null(qc_module_parameter(b, "bits"));
    ck_assert_uint_eq(qc_module_describe(qc_model_find(w.model, "a")).host_bytes, 2 * (N * K + N));
    world_free(&w);
}
END_TEST

START_TEST(thousands_of_layers_are_all_found) {
    world w = world_create(NULL);
    qc_call dense = dense_description(1, 1);
    char name[32];
    for (int pass = 0; pass < 2; pass++) {
        for (int i = 0; i < 2000; i++) {
            snprintf(name, sizeof name, "experts.%d.up", i);
            qc_module *module = pass ? qc_model_find(w.model, name) : add_layer(&w, name, dense);
            ck_assert_str_eq(qc_module_describe(module).name, name);
        }
    }
    world_free(&w);
}
END_TEST

START_TEST(a_bad_layer_is_refused_by_name_and_leaves_no_container) {
    world w = world_create(NULL);
    const qc_call dense = dense_description(N, K);
    add_layer(&w, "taken", dense);
    char long_name[QC_MAX_MODULE_NAME + 2] = "";
    memset(long_name, 'n', QC_MAX_MODULE_NAME + 1);
#define ADD(name, description) qc_model_add_layer(w.model, name, &(description), NULL, &error)
    ASSERT_REFUSED(ADD("taken", dense), QC_ERROR_STATE, "\"taken\"");
    ASSERT_REFUSED(ADD("a..b\033", dense), QC_ERROR_VALUE, "a..b\\x1b");
    ASSERT_REFUSED(ADD(long_name, dense), QC_ERROR_VALUE, "1024");
    qc_call bad = dense;
    bad.format = "nonesuch";
    ASSERT_REFUSED(ADD("a.b", bad), QC_ERROR_VALUE, "gptq_v2");
    bad = dense;
    qc_set_int(&bad, "bits", 4);
    ASSERT_REFUSED(ADD("a.b", bad), QC_ERROR_VALUE, "no parameter \"bits\"");
    bad = dense;
    bad.inputs[2] = bad.inputs[0];
    ASSERT_REFUSED(ADD("a.b", bad), QC_ERROR_VALUE, "twice");
    bad.inputs[2].name = "scales";
    ASSERT_REFUSED(ADD("a.b", bad), QC_ERROR_VALUE, "no tensor \"scales\"; they take weight, bias");
    bad = (qc_call){.format = "dense"};
    ASSERT_REFUSED(ADD("a.b", bad), QC_ERROR_VALUE, "weight is missing");
    bad = dense;
    bad.inputs[0].tensor.data = NULL;
    ASSERT_REFUSED(ADD("a.b", bad), QC_ERROR_VALUE, "weight has no data");
    bad = gptq_description(N, K, 32, false);
    qc_set_input(&bad, "bias", random_vector(QC_F16, N + 1));
    ASSERT_REFUSED(ADD("a.b", bad), QC_ERROR_SHAPE, "bias");
    qc_set_input(&bad, "bias", *qc_input(&bad, "qzeros"));
    ASSERT_REFUSED(ADD("a.b", bad), QC_ERROR_DTYPE, "bias");
    qc_set_text(&bad, "bits", "4");
    ASSERT_REFUSED(ADD("a.b", bad), QC_ERROR_VALUE, "bits must be a whole number");
    bad = gptq_description(N, K, 32, false);
    qc_set_text(&bad, "zero_rule", long_name);
    ASSERT_REFUSED(ADD("a.b", bad), QC_ERROR_VALUE, "longer than any known name");
    ck_assert_ptr_null(qc_model_find(w.model, "a"));
    world_free(&w);
}
END_TEST

START_TEST(a_whole_number_serves_as_a_flag_as_it_does_in_a_call) {
    world w = world_create(NULL);
    qc_call gptq = gptq_description(N, K, 32, false);
    qc_set_int(&gptq, "desc_act", 2);
    ck_assert_int_eq(qc_module_parameter(add_layer(&w, "fc", gptq), "desc_act")->integer, 1);
    world_free(&w);
}
END_TEST

START_TEST(input_of_any_rank_and_dtype_gives_the_product) {
    world w = world_create(NULL);
    qc_call dense = dense_description(N, K);
    qc_module *layer = add_layer(&w, "fc", dense);
    for (qc_dtype dtype = QC_F32; dtype <= QC_BF16; dtype++) {
        qc_tensor x = random_matrix(dtype, 6, K);
        qc_tensor y = forward(layer, (qc_tensor){x.data, dtype, 4, {3, 1, 2, K}, 0}, NULL);
        ck_assert_str_eq(tensor_shape_text(&y).text, "[3, 1, 2, 8]");
        ASSERT_SAME(y, expected_of(&dense, x));
        y = forward(layer, vector_view(x.data, dtype, K), NULL);
        ck_assert_int_eq(y.rank, 1);
        ASSERT_SAME(y, expected_of(&dense, matrix_view(x.data, dtype, 1, K)));
        y = forward(layer, matrix_view(NULL, dtype, 0, K), NULL);
        ck_assert_str_eq(tensor_shape_text(&y).text, "[0, 8]");
    }
    ck_assert_int_eq(qc_module_describe(layer).calls, 9);
    world_free(&w);
}
END_TEST

START_TEST(strided_and_misaligned_arrays_are_read_and_written_in_place) {
    world w = world_create(NULL);
    qc_call dense = dense_description(N, K);
    qc_module *layer = add_layer(&w, "fc", dense);
    qc_tensor x = random_matrix(QC_F32, 3, K + 1);
    x = (qc_tensor){(float *)x.data + 1, QC_F32, 2, {3, K}, K + 1};
    float results[3][N + 1] = {{0}};
    qc_tensor y = {&results[0][1], QC_F32, 2, {3, N}, N + 1};
    qc_array *in = NULL;
    qc_array *out = NULL;
    ASSERT_OK(qc_array_wrap(&w.probe->device, &x, &in, &error));
    ASSERT_OK(qc_array_wrap(&w.probe->device, &y, &out, &error));
    ASSERT_OK(qc_forward(layer, in, out, NULL, NULL, &error));
    qc_tensor read = random_matrix(QC_F32, 3, N);
    ASSERT_OK(qc_array_read(out, read.data, &error));
    ASSERT_SAME(read, expected_of(&dense, converted(x, QC_F32)));
    ck_assert(results[0][0] == 0 && results[1][0] == 0 && results[2][0] == 0);
    qc_array_free(in);
    qc_array_free(out);
    world_free(&w);
}
END_TEST

START_TEST(a_prepared_layer_with_scratch_allocates_nothing_on_the_device) {
    world w = world_create(NULL);
    const qc_device *device = &w.probe->device;
    qc_module *layer = add_layer(&w, "fc", orbit_description(N, K, 3));
    qc_array *x = array_of(device, random_matrix(QC_F16, 5, K));
    qc_array *y = array_of(device, matrix_view(NULL, QC_F16, 5, N));
    size_t before = w.probe->bytes;
    ASSERT_OK(qc_module_prepare(layer, QC_F16, &error));
    size_t prepared = w.probe->bytes;
    ck_assert_uint_gt(prepared, before);

    qc_trace trace;
    ASSERT_OK(qc_forward(layer, x, y, NULL, &trace, &error));
    ck_assert_uint_eq(w.probe->bytes, prepared);
    ck_assert_uint_ge(trace.scratch_bytes, 5 * K * 2);
    qc_tensor expected = converted(*qc_array_tensor(y), QC_F16);
    qc_array *scratch = array_of(device, vector_view(NULL, QC_U8, (int64_t)trace.scratch_bytes));
    long allocations = w.probe->allocations;
    memset(qc_array_modify(y), 0, 5 * N * 2);
    ASSERT_OK(qc_forward(layer, x, y, scratch, NULL, &error));
    ck_assert_int_eq(w.probe->allocations, allocations);
    ASSERT_SAME(*qc_array_tensor(y), expected);
    ASSERT_REFUSED(qc_forward(layer, x, y, x, NULL, &error), QC_ERROR_VALUE, "scratch");
    world_free(&w);
}
END_TEST

START_TEST(a_wrong_call_is_refused_by_name) {
    world w = world_create(NULL);
    qc_module *layer = add_layer(&w, "mlp.up", dense_description(K, K));
    qc_array *x = array_of(NULL, random_matrix(QC_F16, 2, K));
    qc_array *narrow = array_of(NULL, random_matrix(QC_F16, 2, N));
    qc_array *wide = array_of(NULL, random_matrix(QC_F32, 2, K));
    qc_array *codes = array_of(NULL, matrix_view(NULL, QC_U8, 2, K));
    ASSERT_REFUSED(qc_forward(layer, narrow, x, NULL, NULL, &error), QC_ERROR_SHAPE,
                   "module \"mlp.up\": x is [2, 8]");
    ASSERT_REFUSED(qc_forward(layer, x, narrow, NULL, NULL, &error), QC_ERROR_SHAPE, "y is [2, 8]");
    ASSERT_REFUSED(qc_forward(layer, x, wide, NULL, NULL, &error), QC_ERROR_DTYPE, "y is f32");
    ASSERT_REFUSED(qc_forward(layer, codes, x, NULL, NULL, &error), QC_ERROR_DTYPE, "x is u8");
    ASSERT_REFUSED(qc_forward(layer, x, x, NULL, NULL, &error), QC_ERROR_VALUE, "overlaps");
    ASSERT_REFUSED(qc_forward(qc_model_find(w.model, "mlp"), x, x, NULL, NULL, &error),
                   QC_ERROR_STATE, "container");
    ASSERT_REFUSED(qc_model_set_dtype(w.model, QC_I8, &error), QC_ERROR_DTYPE, "i8");
    ck_assert_int_eq(qc_module_describe(layer).calls, 0);
    ck_assert_uint_eq(w.probe->bytes, 0);
    world_free(&w);
}
END_TEST

START_TEST(a_new_tensor_replaces_what_was_prepared) {
    world w = world_create(NULL);
    qc_call dense = dense_description(N, K);
    qc_module *layer = add_layer(&w, "fc", dense);
    qc_tensor x = random_matrix(QC_F16, 2, K);
    forward(layer, x, NULL);
    qc_set_input(&dense, "weight", random_matrix(QC_F16, N, K));
    ASSERT_OK(qc_module_set_tensor(layer, "weight", qc_input(&dense, "weight"), &error));
    ASSERT_REFUSED(
        qc_module_set_tensor(layer, "weight", &(qc_tensor){x.data, QC_F16, 2, {N, 8}, 0}, &error),
        QC_ERROR_SHAPE, "size");
    ASSERT_SAME(forward(layer, x, NULL), expected_of(&dense, x));
    world_free(&w);
}
END_TEST

START_TEST(the_reference_runs_what_the_backend_lacks) {
    world w = world_create("gemm");
    qc_call dense = dense_description(N, K);
    qc_tensor x = random_matrix(QC_F16, 3, K);
    qc_trace trace;
    ASSERT_SAME(forward(add_layer(&w, "fc", dense), x, &trace), expected_of(&dense, x));
    ck_assert_str_eq(trace.route.backend, "reference");
    ck_assert_uint_eq(w.probe->bytes, 0);
    world_free(&w);
}
END_TEST

START_TEST(moving_and_hooks_choose_the_device) {
    world w = world_create(NULL);
    probe_device *second = probe_create();
    qc_placement other = {.name = "gpu:1", .device = &second->device};
    ASSERT_OK(qc_model_add_placement(w.model, &other, &error));
    ASSERT_REFUSED(qc_model_add_placement(w.model, &other, &error), QC_ERROR_STATE, "gpu:1");
    qc_module *layer = add_layer(&w, "block.fc", dense_description(N, K));
    qc_module *block = qc_model_find(w.model, "block");
    qc_tensor x = random_matrix(QC_F16, 2, K);
    qc_tensor y = forward(layer, x, NULL);

    ASSERT_REFUSED(qc_module_move(block, "gpu:7", &error), QC_ERROR_VALUE, "gpu:7");
    ck_assert_uint_ge(w.probe->bytes, N * K * 2);
    ASSERT_OK(qc_module_move(block, "gpu:1", &error));
    ASSERT_SAME(forward(layer, x, NULL), y);
    ck_assert(w.probe->bytes == 0 && second->bytes >= N * K * 2);

    qc_hook align = {.execution_device = "gpu"};
    ASSERT_OK(qc_module_set_hook(block, &(qc_hook){.children = &align, .child_count = 1}, &error));
    ASSERT_SAME(forward(layer, x, NULL), y);
    ck_assert(w.probe->bytes >= N * K * 2 && second->bytes == 0);
    ck_assert_str_eq(qc_module_describe(layer).placement, "gpu");
    qc_module_release(block);
    ck_assert_uint_eq(w.probe->bytes, 0);
    world_free(&w);
    free(second);
}
END_TEST

START_TEST(bad_placements_and_hooks_are_refused) {
    world w = world_create(NULL);
    qc_module *layer = add_layer(&w, "fc", dense_description(N, K));
    qc_hook hook = {.offload = true, .execution_device = "cuda:3"};
    ASSERT_REFUSED(qc_module_set_hook(layer, &hook, &error), QC_ERROR_VALUE, "cuda:3");
    hook = (qc_hook){.child_count = 1};
    ASSERT_REFUSED(qc_module_set_hook(layer, &hook, &error), QC_ERROR_VALUE, "no children");
    hook.children = &hook;
    ASSERT_REFUSED(qc_module_set_hook(layer, &hook, &error), QC_ERROR_VALUE, "contains itself");
    ck_assert_ptr_null(qc_module_hook(layer));
    qc_device foreign = w.probe->device;
    foreign.name = "cuda";
    ASSERT_REFUSED(qc_model_add_placement(w.model, &(qc_placement){.device = &foreign}, &error),
                   QC_ERROR_VALUE, "runs on cpu");
    ASSERT_REFUSED(qc_model_add_placement(w.model, &(qc_placement){.threads = -1}, &error),
                   QC_ERROR_VALUE, "threads");
    world_free(&w);
}
END_TEST

START_TEST(a_view_keeps_its_memory_alive_and_bad_shapes_are_refused) {
    world w = world_create(NULL);
    qc_tensor values = random_matrix(QC_F32, 2, 6);
    qc_array *base = NULL;
    qc_array *view = NULL;
    ASSERT_OK(qc_array_create(&w.probe->device, &values, &base, &error));
    ASSERT_STATUS(qc_array_reshape(base, 1, (int64_t[]){11}, &view, &error), QC_ERROR_SHAPE);
    ASSERT_OK(qc_array_reshape(base, 3, (int64_t[]){3, 2, 2}, &view, &error));
    qc_array_free(base);
    ck_assert_uint_eq(w.probe->bytes, 48);
    ASSERT_SAME(*qc_array_tensor(view), values);
    qc_array_free(view);
    values.row_stride = 5;
    ASSERT_STATUS(qc_array_wrap(NULL, &values, &view, &error), QC_ERROR_SHAPE);
    values.row_stride = 7;
    ASSERT_STATUS(qc_array_create(NULL, &values, &view, &error), QC_ERROR_SHAPE);
    values = matrix_view(NULL, QC_F32, INT64_MAX, 2);
    ASSERT_STATUS(qc_array_create(NULL, &values, &view, &error), QC_ERROR_SHAPE);
    world_free(&w);
}
END_TEST

static qc_status count_call(void *calls, qc_error *why) {
    (void)why;
    ++*(int *)calls;
    return QC_OK;
}

START_TEST(a_meter_counts_and_caps_a_device) {
    world w = world_create(NULL);
    qc_meter *meter = NULL;
    ASSERT_OK(qc_meter_create(&w.probe->device, 3 * N * K, &meter, &error));
    const qc_device *device = qc_meter_device(meter);
    ASSERT_OK(qc_model_add_placement(w.model, &(qc_placement){.device = device}, &error));
    ASSERT_OK(qc_module_move(qc_model_find(w.model, ""), "cpu", &error));
    qc_module *first = add_layer(&w, "first", dense_description(N, K));
    qc_module *second = add_layer(&w, "second", dense_description(N, K));
    forward(first, random_matrix(QC_F16, 1, K), NULL);
    ASSERT_REFUSED(qc_module_prepare(second, QC_F16, &error), QC_ERROR_MEMORY, "limit of 3072");
    ck_assert_uint_eq(qc_meter_read(meter).bytes, w.probe->bytes);
    qc_module_release(first);
    ck_assert_uint_eq(qc_meter_read(meter).bytes, 0);
    ck_assert_uint_eq(qc_meter_read(meter).peak_bytes, w.probe->peak_bytes);

    int calls = 0;
    double seconds = 0;
    ASSERT_OK(device->time(device, NULL, count_call, &calls, &seconds, &error));
    ASSERT_OK(device->fill(device, &calls, 0x11, 1, NULL, &error));
    ck_assert_int_eq(calls, 0x11);
    world_free(&w);
    qc_meter_free(meter);
}
END_TEST

int main(void) {
    return RUN_TESTS(
        modules_are_walked_parents_first_in_the_order_added, thousands_of_layers_are_all_found,
        a_bad_layer_is_refused_by_name_and_leaves_no_container,
        a_whole_number_serves_as_a_flag_as_it_does_in_a_call,
        input_of_any_rank_and_dtype_gives_the_product,
        strided_and_misaligned_arrays_are_read_and_written_in_place,
        a_prepared_layer_with_scratch_allocates_nothing_on_the_device,
        a_wrong_call_is_refused_by_name, a_new_tensor_replaces_what_was_prepared,
        the_reference_runs_what_the_backend_lacks, moving_and_hooks_choose_the_device,
        bad_placements_and_hooks_are_refused,
        a_view_keeps_its_memory_alive_and_bad_shapes_are_refused, a_meter_counts_and_caps_a_device);
}
