#include "base/float_mode.h"
#include "base/status.h"
#include "base/tensor.h"
#include "checkpoint/conv1d.h"
#include "checkpoint/conversion.h"
#include "checkpoint/gguf/gguf.h"
#include "checkpoint/stacks.h"

typedef struct dequantization {
    conversion *job;
    bool conv1d;
} dequantization;

/* Replaces a layer's packed tensors with its weight. */
static qc_status make_dense(const conversion *job, qc_loaded_layer *layer, qc_error *error) {
    qc_loaded_layer dense = {.info = layer->info};
    qc_tensor tensor;
    TRY(qc_loaded_layer_weight(layer, job->backend, &tensor, error));
    layer_adopt(&dense, "weight", tensor);
    layer_move(layer, &dense, "bias");
    qc_loaded_layer_free(layer);
    *layer = dense;
    return QC_OK;
}

static qc_status finish_dense(const conversion *job, qc_loaded_layer *layer, qc_error *error) {
    if (!is_dense(&layer->info)) {
        TRY(make_dense(job, layer, error));
    }
    for (const checkpoint_format *const *format = checkpoint_formats; *format; format++) {
        if ((*format)->fold_into_dense && method_is(job->input, (*format)->method)) {
            TRY((*format)->fold_into_dense(job->input, layer, error));
        }
    }
    return QC_OK;
}

/* A dense layer among quantized ones already lies as its loader takes it. */
static bool writes_transposed(const dequantization *self, const qc_stored_layer *layer) {
    const qc_checkpoint *input = self->job->input;
    if (is_dense(layer) && (layer->transposed || input->quantized_count > 0)) {
        return layer->transposed;
    }
    return loaders_expect_conv1d(input, layer->name) ||
           (self->conv1d && has_conv1d_name(layer->name));
}

/* The stack's bias follows its last expert, whole. */
static qc_status write_expert(output *to, const expert_stack *stack, qc_loaded_layer *layer,
                              qc_error *error) {
    const qc_stored_layer *info = &layer->info;
    if (stack->is_transposed) {
        qc_tensor transposed;
        TRY(tensor_transpose(qc_loaded_tensor(layer, "weight"), &transposed, error));
        layer_adopt(layer, "weight", transposed);
    }
    TRY(output_slice(to, stack->weight_name, qc_loaded_tensor(layer, "weight"), info->expert,
                     info->experts, error));
    bool is_last = info->expert == info->experts - 1;
    return is_last && stack->bias ? output_copy(to, stack->bias, error) : QC_OK;
}

static qc_status write_layer(const dequantization *self, output *to, size_t index,
                             qc_error *error) {
    qc_loaded_layer layer;
    TRY(conversion_load(self->job, to, index, &layer, error));
    qc_status status = to->writing ? finish_dense(self->job, &layer, error) : QC_OK;
    layer.info.transposed = writes_transposed(self, &layer.info);
    layer.info.format = "dense";
    const expert_stack *stack = self->job->input->layers.items[index].stack;
    if (status == QC_OK) {
        status = stack ? write_expert(to, stack, &layer, error) : output_layer(to, &layer, error);
    }
    qc_loaded_layer_free(&layer);
    return status;
}

static qc_status produce_dense(output *to, void *context, qc_error *error) {
    const dequantization *self = context;
    if (self->job->input->is_gguf) {
        return gguf_output_dense(to, self->job->backend, error);
    }
    for (size_t i = 0; i < self->job->input->layers.count; i++) {
        TRY(write_layer(self, to, i, error));
    }
    return copy_other_tensors(to, (name_list){0}, error);
}

static void warn_of_surprises(const dequantization *self) {
    conversion *job = self->job;
    bool may_be_conv1d = false;
    for (size_t i = 0; i < job->input->layers.count; i++) {
        const qc_stored_layer *layer = &job->layers[i].info;
        may_be_conv1d |=
            !is_dense(layer) && has_conv1d_name(layer->name) && !writes_transposed(self, layer);
    }
    if (may_be_conv1d && !*job->input->model.type) {
        LIST_ADD(&job->memory, job->warnings,
                 "no model_type says whether c_attn and its kin are GPT-2's Conv1D, so they are "
                 "written as [N,K]; if they are, add --conv1d");
    }
    if (job->input->quantized_count == 0) {
        LIST_ADD(&job->memory, job->warnings,
                 "the input has no quantized layer, so only its dtype was changed");
    }
}

qc_status qc_checkpoint_dequantize(const char *input, const qc_dequantize_options *options,
                                   const qc_destination *destination, qc_conversion **report,
                                   qc_error *error) {
    USE_DEFAULT_FLOAT_MODE_IN_TEAM();
    *report = NULL;
    qc_dtype dtype = options->dtype == QC_NONE ? QC_F32 : options->dtype;
    if (!is_float_dtype(dtype)) {
        return QC_FAIL(error, QC_ERROR_DTYPE, "the dtype must be f32, f16 or bf16, not %s",
                       qc_dtype_name(dtype));
    }
    dequantization self = {.conv1d = options->conv1d};
    qc_inspect_options reading = {.progress = destination->progress,
                                  .checkpoint_format = options->checkpoint_format};
    qc_status status = conversion_begin(input, &reading, &self.job, error);
    if (status == QC_OK) {
        warn_of_surprises(&self);
        status = conversion_write(self.job, destination, dtype, produce_dense, &self, error);
    }
    return conversion_end(self.job, status, report, error);
}
