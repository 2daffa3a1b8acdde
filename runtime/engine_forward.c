/* Running the W4A4 engine: packing an input, or finding it packed, and multiplying it. */
#include "base/float_mode.h"
#include "base/fork.h"
#include "runtime/engine.h"

#include "runtime/orbit.h"

#include <stdlib.h>

/* One input on its way through the engine. The engine changes only in end_packing. */
typedef struct packing_job {
    qc_engine *engine;
    banked_rotation *rotation;
    device_rotation *new_copy;
    const packed_input *hit;
    packed_input miss; /* it has arrays if it is to be cached */
    qc_tensor codes, norms;
} packing_job;

static qc_status copy_rotation(forward_context *context, packing_job *job, qc_error *error) {
    device_rotation *copy = job->new_copy = calloc(1, sizeof *copy);
    if (!copy) {
        return OUT_OF_MEMORY(error);
    }
    copy->placement = context->home.placement;
    copy->quantizer.key = context->dtype;
    qc_call quantize =
        call_for(&job->rotation->tables->description, "orbit", "quantize_activation");
    qc_set_input(&quantize, "x", context_sample(context, context->dtype));
    TRY(context_prepare(context, &quantize, &copy->quantizer, error));
    qc_call pack = {.format = "orbit",
                    .op = "pack",
                    .inputs = {{"codes", vector_view(NULL, QC_U8, context->k)}}};
    return context_prepare(context, &pack, &copy->packer, error);
}

static qc_status find_copy(forward_context *context, packing_job *job,
                           const device_rotation **found, qc_error *error) {
    const device_rotation *copy = job->rotation->copies;
    while (copy &&
           (copy->placement != context->home.placement || copy->quantizer.key != context->dtype)) {
        copy = copy->next;
    }
    if (!copy) {
        TRY(copy_rotation(context, job, error));
    }
    *found = copy ? copy : job->new_copy;
    return QC_OK;
}

static qc_status allocate_packed(forward_context *context, packing_job *job, qc_error *error) {
    if (context->m == 0 || context->x->storage->borrowed || context->home.offloaded ||
        job->engine->state->cache.capacity == 0) {
        TRY(context_allocate(context, &job->codes, error));
        return context_allocate(context, &job->norms, error);
    }
    const qc_device *device = context_settings(context)->device;
    TRY(qc_array_create(device, &job->codes, &job->miss.codes, error));
    TRY(qc_array_create(device, &job->norms, &job->miss.norms, error));
    job->codes = job->miss.codes->tensor;
    job->norms = job->miss.norms->tensor;
    return QC_OK;
}

static qc_status quantize_and_pack(forward_context *context, packing_job *job, qc_error *error) {
    const device_rotation *copy = NULL;
    TRY(find_copy(context, job, &copy, error));
    TRY(allocate_packed(context, job, error));

    qc_call quantize = {.inputs = {{.name = "x"}}};
    qc_argument quantized[3] = {{"codes", matrix_view(NULL, QC_U8, context->m, context->k)},
                                {"norms", job->norms}};
    TRY(context_input(context, context->dtype, &quantize.inputs[0].tensor, error));
    TRY(context_allocate(context, &quantized[0].tensor, error));
    TRY(context_watch_input(context, error));
    TRY(context_run(context, &copy->quantizer, &quantize, quantized, error));

    qc_call pack = {.inputs = {{"codes", vector_view(quantized[0].tensor.data, QC_U8,
                                                     context->m * context->k)}}};
    qc_argument packed[2] = {{"packed", job->codes}};
    return context_run(context, &copy->packer, &pack, packed, error);
}

/* Takes the engine's lock, which end_packing gives back whatever this returns. */
static qc_status begin_packing(forward_context *context, packing_job *job, qc_error *error) {
    lock_acquire(&job->engine->state->lock);
    job->rotation = engine_rotation(job->engine, context->k);
    if (!job->rotation) {
        return QC_FAIL(error, QC_ERROR_STATE,
                       "the engine's bank has no rotation for the width %lld; add one with "
                       "qc_engine_add_rotation",
                       (long long)context->k);
    }
    if (context->m > 0) {
        job->miss = packed_input_of(context->x, context->home.placement, context->k);
        job->hit = activation_cache_find(&job->engine->state->cache, &job->miss);
    }
    if (job->hit) {
        job->codes = job->hit->codes->tensor;
        job->norms = job->hit->norms->tensor;
        return QC_OK;
    }
    job->codes = matrix_view(NULL, QC_U8, context->m, context->k / 2);
    job->norms = vector_view(NULL, QC_F32, context->m);
    return quantize_and_pack(context, job, error);
}

static void keep_packing(const forward_context *context, packing_job *job) {
    engine_state *state = job->engine->state;
    state->linear_calls += context->y != NULL;
    if (job->hit) {
        state->cache.hits++;
        activation_cache_touch(&state->cache, job->hit);
    } else if (context->m > 0) {
        state->cache.misses++;
    }
    if (job->miss.codes) {
        activation_cache_store(&state->cache, &job->miss);
    }
    if (job->new_copy && !context->home.offloaded) {
        job->new_copy->next = job->rotation->copies;
        job->rotation->copies = job->new_copy;
        job->new_copy = NULL;
    }
}

static qc_status end_packing(const forward_context *context, packing_job *job, qc_status status) {
    if (status == QC_OK) {
        keep_packing(context, job);
    }
    lock_release(&job->engine->state->lock);
    device_rotation_free(job->new_copy);
    qc_array_free(job->miss.codes);
    qc_array_free(job->miss.norms);
    return status;
}

qc_status qc_engine_quantize(qc_engine *engine, const qc_array *x, int64_t width,
                             const char *placement, qc_error *error) {
    USE_DEFAULT_FLOAT_MODE();
    forward_context context = {
        .model = engine->model, .x = x, .dtype = x->tensor.dtype, .k = width};
    TRY(model_find_placement(engine->model, placement, &context.home.placement, error));
    TRY(check_input_dtype(context.dtype, error));
    if (width < 1 || qc_tensor_count(&x->tensor) % width != 0) {
        return QC_FAIL(error, QC_ERROR_SHAPE, "x is %s, which makes no whole rows of %lld",
                       tensor_shape_text(&x->tensor).text, (long long)width);
    }
    context.m = qc_tensor_count(&x->tensor) / width;
    packing_job job = {.engine = engine};
    qc_status status = begin_packing(&context, &job, error);
    status = end_packing(&context, &job, status == QC_OK ? context_wait(&context, error) : status);
    context_end(&context);
    return status;
}

static qc_status check_tensor(const qc_call *description, const char *name, qc_tensor wanted,
                              qc_error *error) {
    const qc_tensor *tensor = qc_input(description, name);
    if (!tensor_present(tensor) ||
        (tensor->dtype == wanted.dtype && tensor_same_shape(tensor, &wanted))) {
        return QC_OK;
    }
    return QC_FAIL(error, tensor->dtype == wanted.dtype ? QC_ERROR_SHAPE : QC_ERROR_DTYPE,
                   "%s is %s %s, but must be %s %s", name, qc_dtype_name(tensor->dtype),
                   tensor_shape_text(tensor).text, qc_dtype_name(wanted.dtype),
                   tensor_shape_text(&wanted).text);
}

static qc_status check(qc_call *description, qc_error *error) {
    int64_t n = description->n = qc_parameter(description, "n")->integer;
    int64_t k = description->k = qc_parameter(description, "k")->integer;
    if (k % 2 != 0) {
        return QC_FAIL(error, QC_ERROR_SHAPE,
                       "its %lld inputs cannot be packed in pairs; in_features must be even",
                       (long long)k);
    }
    TRY(check_tensor(description, "w_native", matrix_view(NULL, QC_U8, k / 2, n), error));
    return check_tensor(description, "row_scale", vector_view(NULL, QC_F32, n), error);
}

static qc_dtype output_dtype(const layer *self, qc_dtype x) {
    (void)self;
    return is_half_dtype(x) ? x : QC_BF16;
}

static qc_status make_product(forward_context *context, device_cache *made, qc_error *error) {
    const qc_engine *engine = context->layer->engine;
    const qc_tensor *centroids =
        layer_tensor(engine_rotation(engine, context->k)->tables, "centroids");
    qc_call call =
        call_for(&context->layer->description, "orbit", engine->int8 ? "gemm_int8" : "gemm_lut");
    qc_set_text(&call, "dtype", qc_dtype_name(output_dtype(context->layer, context->dtype)));
    qc_set_input(&call, "a_packed", matrix_view(NULL, QC_U8, 1, context->k / 2));
    qc_set_input(&call, "token_norms", vector_view(NULL, QC_F32, 1));
    if (engine->int8) {
        TRY(orbit_set_int8_tables(context, centroids, centroids, &call, error));
    } else {
        qc_set_input(&call, "a_centroids", *centroids);
        qc_set_input(&call, "w_centroids", *centroids);
    }
    return context_prepare(context, &call, made, error);
}

static qc_status multiply(forward_context *context, const packing_job *job, qc_error *error) {
    const device_cache *product = NULL;
    TRY(context_hold(context, SLOT_PRODUCT, output_dtype(context->layer, context->dtype),
                     make_product, &product, error));
    qc_call call = {.inputs = {{"a_packed", job->codes}, {"token_norms", job->norms}}};
    return context_finish(context, product, &call, error);
}

static qc_status forward(forward_context *context, qc_error *error) {
    const qc_call *description = &context->layer->description;
    if (!has_input(description, "w_native") || !has_input(description, "row_scale")) {
        return QC_FAIL(error, QC_ERROR_STATE, "it has no weights yet; call qc_module_set_packed");
    }
    packing_job job = {.engine = context->layer->engine};
    qc_status status = begin_packing(context, &job, error);
    return end_packing(context, &job, status == QC_OK ? multiply(context, &job, error) : status);
}

const layer_kind w4a4_layer = {.format = "w4a4",
                               .tensors = {"w_native", "row_scale"},
                               .params = {INT_SETTING("n", 0), INT_SETTING("k", 0)},
                               .check = check,
                               .output_dtype = output_dtype,
                               .forward = forward};
