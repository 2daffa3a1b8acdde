#include "tests/runtime/support.h"

#include "base/random.h"

#include <ftw.h>
#include <stdlib.h>

enum {
    MOST_KEPT = 4096
};

_Thread_local qc_error error;

static qc_tensor tensors[MOST_KEPT];
static qc_array *arrays[MOST_KEPT];
static atomic_int tensor_count, array_count;
static rng generator;

static qc_tensor keep(qc_tensor tensor) {
    int index = tensor_count++;
    if (index >= MOST_KEPT) {
        abort();
    }
    return tensors[index] = tensor;
}

static world empty_world(const char *missing_op) {
    generator = rng_seeded(test_seed(), 0);
    world made = {.probe = probe_create()};
    made.placement = (qc_placement){.name = "gpu",
                                    .backend = spy_backend(missing_op),
                                    .device = &made.probe->device,
                                    .threads = 1};
    return made;
}

world world_create(const char *missing_op) {
    world made = empty_world(missing_op);
    ASSERT_OK(qc_model_create(&made.placement, &made.model, &error));
    return made;
}

const char *fixture_path(const char *checkpoint) {
    char relative[128];
    snprintf(relative, sizeof relative, "tests/checkpoint/data/%s", checkpoint);
    return source_path(relative);
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk) {
    (void)status, (void)kind, (void)walk;
    return remove(path);
}

void remove_folder(const char *path) {
    ck_assert_int_eq(nftw(path, remove_entry, 4, FTW_DEPTH | FTW_PHYS), 0);
}

qc_model *save_and_load(const world *w) {
    char folder[] = "saved-XXXXXX";
    ck_assert_ptr_nonnull(mkdtemp(folder));
    qc_model *saved = NULL;
    ASSERT_OK(qc_model_save(w->model, folder, &error));
    ASSERT_STATUS(qc_model_save(w->model, folder, &error), QC_ERROR_STATE);
    ASSERT_OK(qc_model_load(folder, NULL, &saved, &error));
    remove_folder(folder);
    return saved;
}

world world_load(const char *checkpoint) {
    world made = empty_world(NULL);
    ASSERT_OK(qc_model_load(fixture_path(checkpoint), &made.placement, &made.model, &error));
    return made;
}

void world_free(world *self) {
    qc_model_free(self->model);
    while (array_count > 0) {
        qc_array_free(arrays[--array_count]);
    }
    while (tensor_count > 0) {
        qc_tensor_free(&tensors[--tensor_count]);
    }
    ck_assert_uint_eq(self->probe->bytes, 0);
    free(self->probe);
}

qc_tensor allocated(qc_tensor tensor) {
    ASSERT_OK(qc_tensor_allocate(&tensor, &error));
    return keep(tensor);
}

qc_tensor random_matrix(qc_dtype dtype, int64_t rows, int64_t columns) {
    qc_tensor matrix = allocated(matrix_view(NULL, dtype, rows, columns));
    for (int64_t i = 0; i < rows * columns; i++) {
        tensor_set_float(&matrix, i, rng_gaussian(&generator));
    }
    return matrix;
}

qc_tensor random_vector(qc_dtype dtype, int64_t count) {
    return vector_view(random_matrix(dtype, 1, count).data, dtype, count);
}

qc_tensor converted(qc_tensor from, qc_dtype dtype) {
    qc_tensor to;
    ASSERT_OK(qc_tensor_convert(&from, dtype, &to, &error));
    return keep(to);
}

qc_array *array_of(const qc_device *device, qc_tensor values) {
    qc_array *array = NULL;
    ASSERT_OK(qc_array_create(device, &values, &array, &error));
    ck_assert_int_lt(array_count, MOST_KEPT);
    return arrays[array_count++] = array;
}

qc_tensor reference_output(qc_call *call, const char *output) {
    call->threads = 1;
    ASSERT_OK(qc_run(qc_reference(), call, NULL, &error));
    for (int i = 0; i < QC_MAX_OUTPUTS; i++) {
        keep(call->outputs[i].tensor);
    }
    return *qc_output(call, output);
}

qc_call call_with(const qc_call *description, const char *format, const char *op, ...) {
    qc_call call = {.format = format, .op = op};
    int params = 0;
    va_list names;
    va_start(names, op);
    for (const char *name = NULL; (name = va_arg(names, const char *));) {
        if (qc_parameter(description, name)->name) {
            call.params[params++] = *qc_parameter(description, name);
        } else if (tensor_present(qc_input(description, name))) {
            qc_set_input(&call, name, *qc_input(description, name));
        }
    }
    va_end(names);
    return call;
}

static void take_outputs(qc_call *description, const qc_call *call, int count) {
    for (int i = 0; i < count; i++) {
        qc_set_input(description, call->outputs[i].name, call->outputs[i].tensor);
    }
}

qc_call dense_description(int64_t n, int64_t k) {
    return (qc_call){
        .format = "dense",
        .inputs = {{"weight", random_matrix(QC_F16, n, k)}, {"bias", random_vector(QC_F16, n)}}};
}

qc_call orbit_description(int64_t n, int64_t k, int64_t bits) {
    qc_call description = {.format = "orbit", .inputs = {{"bias", random_vector(QC_F32, n)}}};
    qc_call rotation = {.format = "orbit", .op = "rotation_from_seed"};
    qc_set_int(&rotation, "dim", k);
    reference_output(&rotation, "perm");
    take_outputs(&description, &rotation, 2);

    qc_call codebook = {.format = "orbit", .op = "codebook"};
    qc_set_int(&codebook, "dim", k);
    qc_set_int(&codebook, "bits", bits);
    qc_set_input(&description, "a_centroids", reference_output(&codebook, "centroids"));
    qc_set_input(&description, "a_boundaries", *qc_output(&codebook, "boundaries"));
    take_outputs(&description, &codebook, 2);
    qc_set_int(&description, "bits", bits);
    qc_set_int(&description, "activation_bits", bits);

    qc_call quantize = call_with(&description, "orbit", "quantize_weight", "bits", "perm", "signs",
                                 "boundaries", NULL);
    qc_set_input(&quantize, "weight", random_matrix(QC_F32, n, k));
    reference_output(&quantize, "packed");
    take_outputs(&description, &quantize, 2);
    return description;
}

qc_call gptq_description(int64_t n, int64_t k, int64_t group_size, bool act_order) {
    qc_call description = {.format = "gptq_v2", .inputs = {{"bias", random_vector(QC_F16, n)}}};
    qc_set_int(&description, "group_size", group_size);
    qc_call quantize = call_with(&description, "gptq_v2", "quantize", "group_size", NULL);
    qc_set_bool(&quantize, "sym", false);
    qc_set_input(&quantize, "weight", random_matrix(QC_F16, n, k));
    qc_set_input(&description, "scales", reference_output(&quantize, "scales"));
    qc_call pack = {
        .format = "gptq_v2",
        .op = "pack",
        .inputs = {{"q", *qc_output(&quantize, "q")}, {"zeros", *qc_output(&quantize, "zeros")}}};
    reference_output(&pack, "qweight");
    take_outputs(&description, &pack, 2);
    if (act_order) {
        qc_tensor g_idx = allocated(vector_view(NULL, QC_I32, k));
        int32_t *groups = g_idx.data;
        for (int64_t i = 0; i < k; i++) {
            int64_t other = rng_below(&generator, i + 1);
            groups[i] = other < i ? groups[other] : 0;
            groups[other] = (int32_t)(i / group_size);
        }
        qc_set_input(&description, "g_idx", g_idx);
    }
    return description;
}

qc_call dashq_description(int64_t n, int64_t k, int64_t group_size) {
    qc_call description = {.format = "dashq", .inputs = {{"bias", random_vector(QC_F16, n)}}};
    qc_set_int(&description, "nbits", 3);
    qc_set_int(&description, "group_size", group_size);
    qc_call quantize = call_with(&description, "dashq", "quantize", "nbits", "group_size", NULL);
    qc_set_input(&quantize, "weight", random_matrix(QC_F32, n, k));
    reference_output(&quantize, "scale");
    take_outputs(&description, &quantize, 3);
    qc_set_int(&description, "out_features", n);
    qc_set_int(&description, "quant_in_features", k);
    return description;
}

qc_rotation rotation_of(const qc_call *orbit) {
    return (qc_rotation){.perm = *qc_input(orbit, "perm"),
                         .signs = *qc_input(orbit, "signs"),
                         .centroids = *qc_input(orbit, "centroids"),
                         .boundaries = *qc_input(orbit, "boundaries")};
}

qc_module *add_layer(const world *self, const char *name, qc_call description) {
    qc_module *module = NULL;
    ASSERT_OK(qc_model_add_layer(self->model, name, &description, &module, &error));
    return module;
}

qc_tensor native_weights(const qc_call *orbit) {
    qc_call layout = call_with(orbit, "orbit", "to_gemm_layout", "packed", NULL);
    qc_set_int(&layout, "n", qc_input(orbit, "row_norms")->shape[0]);
    qc_set_int(&layout, "k", qc_input(orbit, "perm")->shape[0]);
    return reference_output(&layout, "native");
}

qc_module *add_engine_layer(qc_engine *engine, const char *name, const qc_call *orbit) {
    qc_tensor native = native_weights(orbit);
    qc_rotation rotation = rotation_of(orbit);
    qc_module *module = NULL;
    ASSERT_OK(qc_engine_add_rotation(engine, &rotation, &error));
    ASSERT_OK(qc_engine_add_layer(engine, name, 2 * native.shape[0], native.shape[1],
                                  qc_input(orbit, "bias"), &module, &error));
    ASSERT_OK(qc_module_set_packed(module, &native, qc_input(orbit, "row_norms"), &error));
    return module;
}

static void set_int8_tables(qc_call *call, const qc_call *orbit) {
    qc_call surrogate = call_with(orbit, "orbit", "int8_surrogate", "centroids", NULL);
    qc_set_input(call, "a_table", reference_output(&surrogate, "codes"));
    qc_set_input(call, "w_table", *qc_output(&surrogate, "codes"));
    qc_set_input(call, "a_scale", *qc_output(&surrogate, "scale"));
    qc_set_input(call, "w_scale", *qc_output(&surrogate, "scale"));
}

qc_call activation_call(const qc_call *orbit, qc_tensor x) {
    qc_call call = call_with(orbit, "orbit", "quantize_activation", "bits", "perm", "signs",
                             "centroids", "boundaries", NULL);
    qc_set_input(&call, "x", x);
    reference_output(&call, "norms");
    return call;
}

qc_tensor w4a4_product(const qc_call *orbit, qc_tensor x, bool int8) {
    qc_call quantized = activation_call(orbit, x);
    qc_call pack = {.format = "orbit", .op = "pack"};
    qc_set_input(&pack, "codes",
                 vector_view(qc_output(&quantized, "codes")->data, QC_U8, qc_tensor_count(&x)));
    qc_call call = call_with(orbit, "orbit", int8 ? "gemm_int8" : "gemm_lut", "bias", NULL);
    qc_set_text(&call, "dtype", x.dtype == QC_F16 ? "f16" : "bf16");
    qc_set_input(
        &call, "a_packed",
        matrix_view(reference_output(&pack, "packed").data, QC_U8, x.shape[0], x.shape[1] / 2));
    qc_set_input(&call, "token_norms", *qc_output(&quantized, "norms"));
    qc_set_input(&call, "w_native", native_weights(orbit));
    qc_set_input(&call, "row_scale", converted(*qc_input(orbit, "row_norms"), QC_F32));
    if (int8) {
        set_int8_tables(&call, orbit);
    } else {
        qc_set_input(&call, "a_centroids", *qc_input(orbit, "centroids"));
        qc_set_input(&call, "w_centroids", *qc_input(orbit, "centroids"));
    }
    return reference_output(&call, "y");
}

qc_tensor dense_product(qc_tensor x, qc_tensor weight, const qc_tensor *bias) {
    qc_call call = {.format = "dense",
                    .op = "gemm",
                    .inputs = {{"x", x}, {"weight", converted(weight, x.dtype)}}};
    if (bias && tensor_present(bias)) {
        qc_set_input(&call, "bias", converted(*bias, x.dtype));
    }
    return reference_output(&call, "y");
}

qc_status try_forward(qc_module *module, const qc_array *x, qc_tensor *y, qc_trace *trace) {
    qc_array *result = NULL;
    TRY(qc_module_output(module, qc_array_tensor(x), y, &error));
    TRY(qc_tensor_allocate(y, &error));
    keep(*y);
    TRY(qc_array_wrap(NULL, y, &result, &error));
    qc_status status = qc_forward(module, x, result, NULL, trace, &error);
    qc_array_free(result);
    return status;
}

qc_tensor forward(qc_module *module, qc_tensor x, qc_trace *trace) {
    qc_tensor y;
    ASSERT_OK(try_forward(module, array_of(NULL, x), &y, trace));
    return y;
}

bool same_bits(qc_tensor a, qc_tensor b) {
    return a.dtype == b.dtype && qc_tensor_count(&a) == qc_tensor_count(&b) &&
           memcmp(a.data, b.data, qc_tensor_bytes(&a)) == 0;
}

double distance(qc_tensor a, qc_tensor b) {
    ck_assert_int_eq(qc_tensor_count(&a), qc_tensor_count(&b));
    double gap = 0;
    double length = 0;
    for (int64_t i = 0; i < qc_tensor_count(&a); i++) {
        gap += pow(tensor_value(&a, i) - tensor_value(&b, i), 2);
        length += pow(tensor_value(&b, i), 2);
    }
    return sqrt(gap / length);
}
