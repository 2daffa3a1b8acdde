/* Checkpoints of every format: loading, running on every backend, and saving. */
#include "tests/runtime/support.h"

#include <cblas.h>
#include <stdlib.h>

static const char *const checkpoints[] = {
    "dense-bf16",        "sym4",          "gptq-3bit",   "gptq-4bit-actorder",
    "gptq-8bit-sharded", "gptq-v2-mixed", "dashq-mixed", "orbit-w4a4"};

typedef struct input_kind {
    qc_dtype dtype;
    int rows;
} input_kind;

/* In f32 on OpenBLAS: far closer than the tolerance, and much quicker than the exact sum. */
static qc_tensor plain_product(qc_tensor x, qc_tensor weight, const qc_tensor *bias) {
    int m = (int)x.shape[0];
    int n = (int)weight.shape[0];
    int k = (int)weight.shape[1];
    qc_tensor y = random_matrix(QC_F32, m, n);
    for (int i = 0; i < m * n; i++) {
        tensor_set_float(&y, i, tensor_present(bias) ? tensor_float(bias, i % n) : 0);
    }
    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, m, n, k, 1, converted(x, QC_F32).data, k,
                weight.data, k, 1, y.data, n);
    return y;
}

/* `inputs` ends at QC_NONE. */
static void check_layer(qc_module *module, const qc_loaded_layer *stored,
                        const input_kind *inputs) {
    qc_tensor weight;
    ASSERT_OK(qc_loaded_layer_weight(stored, qc_reference(), &weight, &error));
    qc_tensor wide = converted(weight, QC_F32);
    qc_tensor_free(&weight);
    for (; inputs->dtype != QC_NONE; inputs++) {
        qc_tensor x = random_matrix(inputs->dtype, inputs->rows, stored->info.in_features);
        double gap = distance(forward(module, x, NULL),
                              plain_product(x, wide, qc_loaded_tensor(stored, "bias")));
        /* Four roundings to bf16 at the most; 4-bit activations alone are about 10% off. */
        ck_assert_msg(gap < (stored->info.activation_bits ? 0.2 : 0x1p-6), "%s in %s is off by %g",
                      stored->info.name, qc_dtype_name(x.dtype), gap);
    }
}

static void check_layers(const world *w, const char *name, const input_kind *inputs) {
    qc_checkpoint *checkpoint = NULL;
    ASSERT_OK(qc_checkpoint_open(fixture_path(name), &checkpoint, &error));
    for (size_t i = 0; qc_checkpoint_layer_at(checkpoint, i); i++) {
        qc_loaded_layer stored;
        ASSERT_OK(qc_checkpoint_load_layer(checkpoint, i, &stored, &error));
        check_layer(qc_model_find(w->model, stored.info.name), &stored, inputs);
        qc_loaded_layer_free(&stored);
    }
    qc_checkpoint_close(checkpoint);
}

static void check_checkpoint(const char *name, const qc_backend *backend) {
    world w = world_load(name);
    qc_placement placement = {.name = "chosen", .backend = backend, .threads = 1};
    ASSERT_OK(qc_model_add_placement(w.model, &placement, &error));
    ASSERT_OK(qc_module_move(qc_model_find(w.model, ""), "chosen", &error));
    check_layers(&w, name, (input_kind[]){{QC_F32, 5}, {QC_F16, 5}, {QC_BF16, 5}, {QC_NONE}});

    /* Again on each format's fast path, on both sides of exllama's threshold. */
    qc_engine *engine = NULL;
    int64_t built = 0;
    int64_t total = 0;
    ASSERT_OK(qc_use_exllama(w.model, NULL, &error));
    ASSERT_OK(qc_quant_post_init(w.model, 8, &error));
    ASSERT_OK(qc_build_dashq_kernels(w.model, &built, &total, &error));
    ck_assert_int_eq(built, backend == qc_reference() ? 0 : total);
    ASSERT_OK(qc_engine_create(w.model, NULL, &engine, &error));
    ASSERT_OK(qc_engine_adopt_layers(engine, NULL, &error));
    check_layers(&w, name, (input_kind[]){{QC_F16, 7}, {QC_F16, 8}, {QC_NONE}});
    world_free(&w);
}

static void check_backend(const char *name) {
    const qc_backend *backend = NULL;
    if (qc_backend_open(name, &backend, &error) != QC_OK) {
        SKIP_TEST(error.message);
    }
    for (size_t i = 0; i < LENGTH(checkpoints); i++) {
        check_checkpoint(checkpoints[i], backend);
    }
}

START_TEST(every_format_runs_on_the_reference) {
    check_backend("reference");
}
END_TEST

START_TEST(every_format_runs_on_blas) {
    check_backend("blas");
}
END_TEST

START_TEST(every_format_runs_on_x86) {
    check_backend("x86");
}
END_TEST

START_TEST(every_format_runs_on_cuda) {
    check_backend("cuda");
}
END_TEST

START_TEST(a_loaded_model_has_its_dtype_and_other_tensors) {
    world w = world_load("sym4");
    ck_assert_int_eq(qc_model_dtype(w.model), QC_BF16);
    ck_assert_str_eq(tensor_shape_text(qc_model_tensor(w.model, "model.embed_tokens.weight")).text,
                     "[48, 128]");
    ck_assert_ptr_null(qc_model_tensor(w.model, "model.layers"));
    ck_assert_uint_eq(w.probe->allocations, 0);
    qc_model *broken = NULL;
    ASSERT_STATUS(qc_model_load(fixture_path("files/bad-hole.safetensors"), NULL, &broken, &error),
                  QC_ERROR_CORRUPT);
    world_free(&w);
}
END_TEST

/* Expects what is saved to be the checkpoint of that name. */
static void check_saved(const world *w, const char *name) {
    qc_model *saved = save_and_load(w);
    qc_model *expected = NULL;
    ASSERT_OK(qc_model_load(fixture_path(name), NULL, &expected, &error));
    qc_module *root = qc_model_find(expected, "");
    for (qc_module *module = root; module; module = qc_module_next(module, root)) {
        qc_module_info info = qc_module_describe(module);
        qc_module *copy = qc_model_find(saved, info.name);
        ck_assert_msg(copy, "%s of %s was not saved", info.name, name);
        if (info.format) {
            qc_tensor x = random_matrix(QC_F32, 1, info.in_features);
            ASSERT_SAME(forward(copy, x, NULL), forward(module, x, NULL));
        } else if (qc_model_tensor(expected, info.name)) {
            ASSERT_SAME(*qc_model_tensor(saved, info.name), *qc_model_tensor(expected, info.name));
        }
    }
    qc_model_free(saved);
    qc_model_free(expected);
}

START_TEST(every_format_is_saved_as_it_was_loaded) {
    for (size_t i = 0; i < LENGTH(checkpoints); i++) {
        world w = world_load(checkpoints[i]);
        check_saved(&w, checkpoints[i]);
        world_free(&w);
    }
}
END_TEST

START_TEST(a_dense_model_with_its_layers_replaced_is_saved_as_sym4) {
    world w = world_load("dense-bf16");
    ASSERT_OK(qc_replace_linear_layers(w.model, (const char *[]){"lm_head"}, 1, NULL, &error));
    check_saved(&w, "sym4");
    world_free(&w);
}
END_TEST

START_TEST(an_orbit_model_built_by_hand_is_saved) {
    world w = world_create(NULL);
    qc_module *layer = add_layer(&w, "h.0.fc", orbit_description(8, 64, 3));
    qc_tensor x = random_matrix(QC_F32, 1, 64);
    qc_model *saved = save_and_load(&w);
    ASSERT_SAME(forward(qc_model_find(saved, "h.0.fc"), x, NULL), forward(layer, x, NULL));
    qc_model_free(saved);
    world_free(&w);
}
END_TEST

START_TEST(a_zero_rule_that_no_file_can_state_is_not_saved) {
    world w = world_create(NULL);
    qc_call gptq = gptq_description(8, 32, 32, false);
    qc_set_text(&gptq, "zero_rule", "v1_add");
    add_layer(&w, "fc", gptq);
    ASSERT_REFUSED(qc_model_save(w.model, "unwritten", &error), QC_ERROR_UNSUPPORTED, "v1_add");
    world_free(&w);
}
END_TEST

START_TEST(a_row_shard_that_would_not_load_is_not_saved) {
    world w = world_create(NULL);
    qc_module *whole = add_layer(&w, "whole", gptq_description(8, 128, 32, true));
    ASSERT_OK(qc_model_add_shard(w.model, "part", whole, QC_SPLIT_ROW, 2, 0, NULL, &error));
    ASSERT_REFUSED(qc_model_save(w.model, "unwritten", &error), QC_ERROR_UNSUPPORTED, "\"part\"");
    world_free(&w);
}
END_TEST

START_TEST(an_unquantized_orbit_weight_is_saved_only_in_a_debug_mode) {
    world w = world_create(NULL);
    qc_call orbit = orbit_description(8, 64, 2);
    qc_set_input(&orbit, "packed", (qc_tensor){0});
    qc_set_input(&orbit, "weight", random_matrix(QC_F32, 8, 64));
    qc_module *layer = add_layer(&w, "fc", orbit);
    ASSERT_REFUSED(qc_model_save(w.model, "unwritten", &error), QC_ERROR_UNSUPPORTED, "debug mode");
    ASSERT_OK(qc_module_set_runtime_mode(layer, "debug_no_quant", &error));
    qc_tensor x = random_matrix(QC_F32, 1, 64);
    qc_model *saved = save_and_load(&w);
    ASSERT_SAME(forward(qc_model_find(saved, "fc"), x, NULL), forward(layer, x, NULL));
    qc_model_free(saved);

    qc_set_input(&orbit, "a_centroids", (qc_tensor){0});
    qc_set_input(&orbit, "a_boundaries", (qc_tensor){0});
    qc_set_int(&orbit, "activation_bits", 0);
    qc_set_text(&orbit, "runtime_mode", "debug_no_quant");
    add_layer(&w, "plain_x", orbit);
    ASSERT_REFUSED(qc_model_save(w.model, "unwritten", &error), QC_ERROR_UNSUPPORTED,
                   "activation_bits is 0");
    world_free(&w);
}
END_TEST

START_TEST(what_an_artifact_would_lose_is_not_saved) {
    world w = world_create(NULL);
    qc_call orbit = orbit_description(8, 64, 2);
    add_layer(&w, "first", orbit);
    qc_module *second = add_layer(&w, "second", orbit);
    ASSERT_OK(qc_module_set_runtime_mode(second, "debug_no_quant", &error));
    ASSERT_REFUSED(qc_model_save(w.model, "unwritten", &error), QC_ERROR_UNSUPPORTED,
                   "one runtime mode");
    ASSERT_OK(qc_module_set_runtime_mode(second, "auto_fused", &error));
    qc_set_input(&orbit, "weight", random_matrix(QC_F32, 8, 64));
    add_layer(&w, "third", orbit);
    ASSERT_REFUSED(qc_model_save(w.model, "unwritten", &error), QC_ERROR_UNSUPPORTED, "not both");
    world_free(&w);
}
END_TEST

int main(void) {
    return RUN_TESTS(
        every_format_runs_on_the_reference, every_format_runs_on_blas, every_format_runs_on_x86,
        every_format_runs_on_cuda, a_loaded_model_has_its_dtype_and_other_tensors,
        every_format_is_saved_as_it_was_loaded,
        a_dense_model_with_its_layers_replaced_is_saved_as_sym4,
        an_orbit_model_built_by_hand_is_saved, a_zero_rule_that_no_file_can_state_is_not_saved,
        a_row_shard_that_would_not_load_is_not_saved,
        an_unquantized_orbit_weight_is_saved_only_in_a_debug_mode,
        what_an_artifact_would_lose_is_not_saved);
}
