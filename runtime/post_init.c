/* The exllama path's scratch: planning it from shapes, and carrying the plan out. */
#include "base/float_mode.h"
#include "runtime/forward_context.h"
#include "runtime/gptq.h"

#include <stdlib.h>

static const qc_exllama_tuning default_tuning = {.matmul_recons_thd = 8};

/* Widens a device's buffers for one layer. */
static qc_status make_room(const qc_gptq_shape *shape, qc_init_step *buffers, qc_error *error) {
    int64_t k = shape->input_size;
    int64_t n = shape->output_size;
    if (shape->split != QC_SPLIT_NONE) {
        int64_t *cut = shape->split == QC_SPLIT_ROW ? &k : &n;
        if (shape->parts < 1 || *cut % shape->parts != 0) {
            return QC_FAIL(error, shape->parts < 1 ? QC_ERROR_VALUE : QC_ERROR_SHAPE,
                           "%lld cannot be split into %lld equal parts", (long long)*cut,
                           (long long)shape->parts);
        }
        *cut /= shape->parts;
    }
    int64_t weights = 0;
    if (k < 1 || n < 1 || k % EXLLAMA_WORD_CODES != 0 || !size_multiply(k, n, &weights)) {
        return QC_FAIL(error, QC_ERROR_SHAPE, "no 4-bit layer has %lld inputs and %lld outputs",
                       (long long)k, (long long)n);
    }
    buffers->temp_dq[1] = max_i64(buffers->temp_dq[1], weights);
    if (shape->act_order) {
        buffers->temp_state[1] = max_i64(buffers->temp_state[1], max_i64(k, n));
    }
    return QC_OK;
}

/* Adds a layer to the steps that prepare buffers, of which there are `*devices`. */
static qc_status plan_layer(const qc_gptq_shape *shape, int64_t max_input_length,
                            qc_init_step *steps, size_t *devices, qc_error *error) {
    if (!shape->device) {
        return QC_FAIL(error, QC_ERROR_VALUE, "it names no device; set its `device`");
    }
    if (shape->act_order && max_input_length < 1) {
        return QC_FAIL(error, QC_ERROR_VALUE,
                       "it is act-order, so exllama needs max_input_length: the most rows of x");
    }
    size_t at = 0;
    while (at < *devices && strcmp(steps[at].device, shape->device) != 0) {
        at++;
    }
    if (at == *devices) {
        steps[(*devices)++] = (qc_init_step){.action = QC_INIT_PREPARE_BUFFERS,
                                             .device = shape->device,
                                             .temp_state = {1, 1},
                                             .temp_dq = {1, 1}};
    }
    return make_room(shape, &steps[at], error);
}

static qc_status plan(const qc_gptq_shape *layers, size_t layer_count, int64_t max_input_length,
                      qc_init_step *steps, size_t *step_count, qc_error *error) {
    size_t count = 0;
    bool act_order = false;
    for (size_t i = 0; i < layer_count; i++) {
        if (layers[i].use_exllama) {
            char number[24];
            snprintf(number, sizeof number, "%zu", i);
            TRY(blame_name(layers[i].name ? layers[i].name : number,
                           plan_layer(&layers[i], max_input_length, steps, &count, error), error));
            act_order |= layers[i].act_order;
        }
    }
    for (size_t i = 0; i < count && act_order; i++) {
        steps[i].temp_state[0] = max_input_length;
    }
    if (count > 0) {
        steps[count++] = (qc_init_step){.action = QC_INIT_SET_TUNING, .tuning = default_tuning};
        for (size_t i = 0; i < layer_count; i++) {
            steps[count++] = (qc_init_step){.action = QC_INIT_LAYER, .layer = i};
        }
    }
    *step_count = count;
    return QC_OK;
}

qc_status qc_plan_post_init(const qc_gptq_shape *layers, size_t layer_count,
                            int64_t max_input_length, qc_init_step **steps, size_t *step_count,
                            qc_error *error) {
    qc_init_step *made = calloc(2 * layer_count + 1, sizeof *made);
    if (!made) {
        return OUT_OF_MEMORY(error);
    }
    qc_status status = plan(layers, layer_count, max_input_length, made, step_count, error);
    if (status != QC_OK) {
        free(made);
        return status;
    }
    *steps = made;
    return QC_OK;
}

static qc_status allocate_zeros(const model_placement *where, const int64_t shape[2],
                                qc_array **array, qc_error *error) {
    const qc_device *device = where->settings.device;
    qc_tensor like = matrix_view(NULL, QC_F16, shape[0], shape[1]);
    TRY(qc_array_create(device, &like, array, error));
    TRY(device->fill(device, qc_array_modify(*array), 0, qc_tensor_bytes(&like), NULL, error));
    return device->synchronize(device, NULL, error);
}

static qc_status prepare_buffers(qc_model *model, const qc_init_step *step, qc_error *error) {
    model_placement *where = NULL;
    TRY(model_find_placement(model, step->device, &where, error));
    qc_status status = allocate_zeros(where, step->temp_state, &where->scratch.temp_state, error);
    if (status == QC_OK) {
        status = allocate_zeros(where, step->temp_dq, &where->scratch.temp_dq, error);
    }
    if (status != QC_OK) {
        error_prefix(error, "exllama's scratch on \"%s\"", where->name);
    }
    return status;
}

static qc_status init_layer(const qc_module *module, qc_error *error) {
    qc_dtype dtype = module->model->dtype;
    if (layer_int(module->layer, "use_exllama") || dtype == QC_NONE) {
        dtype = layer_tensor(module->layer, "scales")->dtype;
    }
    return module_stage(module, dtype, error);
}

static void set_tuning(qc_model *model, const qc_exllama_tuning *tuning) {
    model->tuning = *tuning;
    model->tuning_version++;
}

static qc_status take_step(qc_model *model, const qc_init_step *step, const qc_gptq_shape *shapes,
                           qc_error *error) {
    if (step->action == QC_INIT_PREPARE_BUFFERS) {
        return prepare_buffers(model, step, error);
    }
    if (step->action == QC_INIT_SET_TUNING) {
        set_tuning(model, &step->tuning);
        return QC_OK;
    }
    return init_layer(qc_model_find(model, shapes[step->layer].name), error);
}

static qc_status take_steps(qc_model *model, const qc_init_step *steps, size_t step_count,
                            const qc_gptq_shape *shapes, qc_error *error) {
    qc_exllama_tuning tuning = model->tuning;
    int64_t tuning_version = model->tuning_version;
    for (model_placement *where = model->placements; where; where = where->next) {
        where->displaced = where->scratch;
        where->scratch = (exllama_scratch){0};
    }
    qc_status status = QC_OK;
    for (size_t i = 0; i < step_count && status == QC_OK; i++) {
        status = take_step(model, &steps[i], shapes, error);
    }
    for (model_placement *where = model->placements; where; where = where->next) {
        exllama_scratch unwanted = status == QC_OK ? where->displaced : where->scratch;
        where->scratch = status == QC_OK ? where->scratch : where->displaced;
        qc_array_free(unwanted.temp_dq);
        qc_array_free(unwanted.temp_state);
    }
    if (status != QC_OK) {
        model->tuning = tuning;
        model->tuning_version = tuning_version;
    }
    return model_commit_staged(model, status);
}

qc_status qc_quant_post_init(qc_model *model, int64_t max_input_length, qc_error *error) {
    USE_DEFAULT_FLOAT_MODE();
    qc_gptq_shape *shapes = calloc(model->module_count + 1, sizeof *shapes);
    if (!shapes) {
        return OUT_OF_MEMORY(error);
    }
    size_t count = 0;
    FOR_EACH_MODULE(module, model->root) {
        if (module_is_gptq(module)) {
            /* A shard is a layer of its own, so its sizes are already the local ones. */
            const qc_call *description = &module->layer->description;
            shapes[count++] =
                (qc_gptq_shape){.name = module->name,
                                .device = module_residence(module).placement->name,
                                .input_size = description->k,
                                .output_size = description->n,
                                .use_exllama = layer_int(module->layer, "use_exllama"),
                                .act_order = gptq_is_act_order(description)};
        }
    }
    qc_init_step *steps = NULL;
    size_t step_count = 0;
    qc_status status =
        qc_plan_post_init(shapes, count, max_input_length, &steps, &step_count, error);
    if (status == QC_OK && step_count > 0) {
        status = take_steps(model, steps, step_count, shapes, error);
    }
    free(steps);
    free(shapes);
    return status;
}

qc_status qc_set_exllama_tuning(qc_model *model, const qc_exllama_tuning *tuning, qc_error *error) {
    if (tuning->matmul_recons_thd < 0) {
        return QC_FAIL(error, QC_ERROR_VALUE, "matmul_recons_thd is negative; 0 means never");
    }
    if (model->tuning_version == 0) {
        return QC_FAIL(error, QC_ERROR_STATE,
                       "qc_quant_post_init resets the tuning, so call it first");
    }
    set_tuning(model, tuning);
    return QC_OK;
}

const qc_array *qc_exllama_buffer(const qc_model *model, const char *placement, const char *name) {
    model_placement *where = NULL;
    if (model_find_placement(model, placement, &where, NULL) != QC_OK) {
        return NULL;
    }
    if (strcmp(name, "temp_dq") == 0) {
        return where->scratch.temp_dq;
    }
    return strcmp(name, "temp_state") == 0 ? where->scratch.temp_state : NULL;
}
