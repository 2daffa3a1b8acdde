/* Setting up the W4A4 engine: its bank of rotations, and its layers. */
#include "runtime/engine.h"

#include "base/float_mode.h"
#include "base/fork.h"
#include "runtime/orbit.h"

#include <stdlib.h>

enum {
    DEFAULT_CAPACITY = 4,
    LEVELS = 16
};

qc_status qc_engine_create(qc_model *model, const qc_engine_options *options, qc_engine **engine,
                           qc_error *error) {
    qc_engine_options chosen = options ? *options : (qc_engine_options){0};
    int32_t capacity = chosen.cache_capacity ? chosen.cache_capacity : DEFAULT_CAPACITY;
    capacity = capacity < 0 ? 0 : capacity;
    qc_engine *made = malloc(sizeof *made);
    engine_state *state = calloc(1, sizeof *state);
    packed_input *entries = calloc((size_t)capacity + 1, sizeof *entries);
    if (!made || !state || !entries) {
        free(made);
        free(state);
        free(entries);
        return OUT_OF_MEMORY(error);
    }
    pthread_mutex_init(&state->lock, NULL);
    state->cache = (activation_cache){.entries = entries, .capacity = capacity};
    *made =
        (qc_engine){.model = model, .int8 = chosen.int8, .state = state, .next = model->engines};
    model->engines = made;
    *engine = made;
    return QC_OK;
}

void device_rotation_free(device_rotation *copy) {
    while (copy) {
        device_rotation *next = copy->next;
        device_cache_free(&copy->quantizer);
        device_cache_free(&copy->packer);
        free(copy);
        copy = next;
    }
}

/* Removes the rotations that were added after `last_kept`. */
static void unbank(qc_engine *engine, const banked_rotation *last_kept) {
    while (engine->bank != last_kept) {
        banked_rotation *rotation = engine->bank;
        engine->bank = rotation->next;
        device_rotation_free(rotation->copies);
        layer_free(rotation->tables);
        free(rotation);
    }
}

void engines_free(qc_engine *first) {
    while (first) {
        qc_engine *engine = first;
        first = engine->next;
        unbank(engine, NULL);
        activation_cache_clear(&engine->state->cache);
        pthread_mutex_destroy(&engine->state->lock);
        free(engine->state->cache.entries);
        free(engine->state);
        free(engine);
    }
}

banked_rotation *engine_rotation(const qc_engine *engine, int64_t width) {
    banked_rotation *rotation = engine->bank;
    while (rotation && rotation->tables->description.k != width) {
        rotation = rotation->next;
    }
    return rotation;
}

static qc_status check_tables(qc_call *description, qc_error *error) {
    qc_call call = call_for(description, "orbit", "quantize_activation");
    int64_t width = qc_input(description, "perm")->shape[0];
    qc_set_input(&call, "x", matrix_view(NULL, QC_F32, 1, width));
    TRY(check_as(description, call, error));
    if (width % 2 != 0) {
        return QC_FAIL(error, QC_ERROR_SHAPE,
                       "a width of %lld cannot be packed in pairs; it must be even",
                       (long long)width);
    }
    description->n = width;
    return QC_OK;
}

static const layer_kind rotation_tables = {
    .format = "rotation",
    .tensors = {"perm", "signs", "centroids", "boundaries"},
    .params = {INT_SETTING("block", 0), REAL_SETTING("eps", 1e-10)},
    .check = check_tables};

static qc_status copy_tables(const qc_rotation *rotation, layer **tables, qc_error *error) {
    qc_call description = {.inputs = {{"perm", rotation->perm},
                                      {"signs", rotation->signs},
                                      {"centroids", rotation->centroids},
                                      {"boundaries", rotation->boundaries}}};
    float midpoints[LEVELS - 1] = {0};
    if (!tensor_present(&rotation->boundaries)) {
        /* Centroids of another type or length are refused with the rest. */
        const qc_tensor *levels = &rotation->centroids;
        bool readable = levels->data && levels->dtype == QC_F32 && levels->rank == 1 &&
                        levels->shape[0] == LEVELS;
        for (int i = 0; readable && i < LEVELS - 1; i++) {
            midpoints[i] = (float)((tensor_value(levels, i) + tensor_value(levels, i + 1)) / 2);
        }
        qc_set_input(&description, "boundaries", vector_view(midpoints, QC_F32, LEVELS - 1));
    }
    qc_set_int(&description, "block", rotation->block);
    if (rotation->eps != 0) {
        qc_set_real(&description, "eps", rotation->eps);
    }
    return layer_create(&rotation_tables, &description, tables, error);
}

static bool same_values(const qc_tensor *a, const qc_tensor *b) {
    return tensor_same_shape(a, b) && memcmp(a->data, b->data, qc_tensor_bytes(a)) == 0;
}

static int64_t block_of(const layer *tables) {
    int64_t width = tables->description.k;
    return layer_int(tables, "block") ? layer_int(tables, "block") : width & -width;
}

static bool same_tables(const layer *a, const layer *b) {
    bool same = block_of(a) == block_of(b) && (float)qc_parameter(&a->description, "eps")->real ==
                                                  (float)qc_parameter(&b->description, "eps")->real;
    for (const char *const *name = rotation_tables.tensors; *name; name++) {
        same = same && same_values(layer_tensor(a, *name), layer_tensor(b, *name));
    }
    return same;
}

qc_status qc_engine_add_rotation(qc_engine *engine, const qc_rotation *rotation, qc_error *error) {
    USE_DEFAULT_FLOAT_MODE();
    layer *tables = NULL;
    TRY(copy_tables(rotation, &tables, error));
    const banked_rotation *earlier = engine_rotation(engine, tables->description.k);
    if (earlier) {
        bool same = same_tables(earlier->tables, tables);
        layer_free(tables);
        return same ? QC_OK
                    : QC_FAIL(
                          error, QC_ERROR_STATE,
                          "the bank has another rotation for the width %lld; use a second engine",
                          (long long)earlier->tables->description.k);
    }
    banked_rotation *made = malloc(sizeof *made);
    if (!made) {
        layer_free(tables);
        return OUT_OF_MEMORY(error);
    }
    *made = (banked_rotation){.tables = tables, .next = engine->bank};
    engine->bank = made;
    return QC_OK;
}

static qc_status create_layer(qc_engine *engine, int64_t k, int64_t n, qc_call *description,
                              layer **made, qc_error *error) {
    qc_set_int(description, "k", k);
    qc_set_int(description, "n", n);
    TRY(layer_create(&w4a4_layer, description, made, error));
    (*made)->engine = engine;
    return QC_OK;
}

qc_status qc_engine_add_layer(qc_engine *engine, const char *name, int64_t in_features,
                              int64_t out_features, const qc_tensor *bias, qc_module **module,
                              qc_error *error) {
    qc_call description = {.inputs = {{"bias", bias ? *bias : (qc_tensor){0}}}};
    layer *made = NULL;
    TRY(blame_name(
        name, create_layer(engine, in_features, out_features, &description, &made, error), error));
    return blame_name(name, model_attach(engine->model, name, made, module, error), error);
}

static qc_status set_packed(layer *self, const qc_tensor *packed, const qc_tensor *scales,
                            qc_error *error) {
    qc_argument tensors[] = {{"w_native", *packed}, {.name = "row_scale"}};
    TRY(check_values("packed", packed, error));
    TRY(check_values("scales", scales, error));
    TRY(qc_tensor_convert(scales, QC_F32, &tensors[1].tensor, error));
    qc_status status = layer_set_tensors(self, tensors, LENGTH(tensors), error);
    qc_tensor_free(&tensors[1].tensor);
    return status;
}

qc_status qc_module_set_packed(qc_module *module, const qc_tensor *packed, const qc_tensor *scales,
                               qc_error *error) {
    if (!module_is(module, &w4a4_layer)) {
        return REFUSE(
            module, error, QC_ERROR_STATE,
            "it is not an engine's layer; use qc_module_set_tensor, or qc_engine_add_layer");
    }
    return BLAME(module, set_packed(module->layer, packed, scales, error), error);
}

static qc_status adopt(qc_engine *engine, forward_context *context, layer **made, qc_error *error) {
    const layer *self = context->layer;
    if (!has_input(&self->description, "packed") ||
        !same_values(layer_tensor(self, "centroids"), layer_tensor(self, "a_centroids"))) {
        return QC_FAIL(error, QC_ERROR_STATE,
                       "the engine needs packed weights, and one codebook for them and for x");
    }
    qc_rotation rotation = {.perm = *layer_tensor(self, "perm"),
                            .signs = *layer_tensor(self, "signs"),
                            .centroids = *layer_tensor(self, "a_centroids"),
                            .boundaries = *layer_tensor(self, "a_boundaries"),
                            .block = layer_int(self, "block"),
                            .eps = qc_parameter(&self->description, "eps")->real};
    TRY(qc_engine_add_rotation(engine, &rotation, error));
    qc_call description = {.inputs = {{.name = "w_native"},
                                      {.name = "row_scale"},
                                      {"bias", *layer_tensor(self, "bias")}}};
    TRY(orbit_native_weights(context, &description.inputs[0].tensor, error));
    TRY(context_convert(context, layer_tensor(self, "row_norms"), QC_F32,
                        &description.inputs[1].tensor, error));
    return create_layer(engine, context->k, self->description.n, &description, made, error);
}

qc_status qc_engine_adopt_layers(qc_engine *engine, int64_t *count, qc_error *error) {
    USE_DEFAULT_FLOAT_MODE();
    const banked_rotation *earlier = engine->bank;
    qc_status status = QC_OK;
    FOR_EACH_MODULE(module, engine->model->root) {
        if (status == QC_OK && module_is(module, &orbit_layer) &&
            layer_int(module->layer, "bits") == W4A4_BITS &&
            layer_int(module->layer, "activation_bits") == W4A4_BITS) {
            forward_context context = context_without_rows(module, QC_NONE);
            status = BLAME(module, adopt(engine, &context, &module->replacement, error), error);
            context_end(&context);
        }
    }
    if (status != QC_OK) {
        unbank(engine, earlier);
    }
    return model_commit_replacements(engine->model, status, count);
}

void qc_engine_clear(qc_engine *engine) {
    lock_acquire(&engine->state->lock);
    activation_cache_clear(&engine->state->cache);
    lock_release(&engine->state->lock);
}

qc_engine_counts qc_engine_count(const qc_engine *engine) {
    engine_state *state = engine->state;
    lock_acquire(&state->lock);
    qc_engine_counts counts = {state->linear_calls, state->cache.hits, state->cache.misses,
                               state->cache.count};
    lock_release(&state->lock);
    return counts;
}
