#include "base/float_mode.h"
#include "base/status.h"
#include "base/tensor.h"
#include "checkpoint/conv1d.h"
#include "checkpoint/roles.h"
#include "checkpoint/selection.h"

#include <inttypes.h>

#define SKIP_ADVICE "Repair the model, or leave this layer dense with --skip"

enum {
    PARALLEL_ELEMENTS = 1 << 16
};

static void measure_error(const qc_tensor *exact, const qc_tensor *rounded,
                          qc_converted_layer *result) {
    int64_t count = qc_tensor_count(exact);
    double energy = 0;
    double lost = 0;
    double largest = 0;
#pragma omp parallel for reduction(+ : energy, lost) reduction(max : largest)                      \
    if (count >= PARALLEL_ELEMENTS)
    for (int64_t i = 0; i < count; i++) {
        double value = tensor_float(exact, i);
        double difference = fabs(tensor_float(rounded, i) - value);
        energy += value * value;
        lost += difference * difference;
        largest = difference > largest ? difference : largest;
    }
    result->relative_error = energy > 0 ? sqrt(lost / energy) : 0;
    result->max_error = largest;
}

/* A weight near the top of its type's range can round to a code that decodes past it. */
static qc_status judge_result(const quantization *self, const qc_tensor *weight,
                              const qc_loaded_layer *layer, qc_converted_layer *result,
                              qc_error *error) {
    qc_tensor rounded;
    TRY(qc_loaded_layer_weight(layer, self->job->backend, &rounded, error));
    measure_error(weight, &rounded, result);
    qc_tensor_free(&rounded);
    return isfinite(result->relative_error)
               ? QC_OK
               : QC_FAIL(error, QC_ERROR_VALUE, "its largest weights would decode to infinity");
}

/* The format refused the weights' values. Unless they are not finite, the layer can stay dense. */
static qc_status keep_after_refusal(quantization *self, size_t index, const qc_tensor *weight,
                                    qc_error *error) {
    int64_t bad = first_not_finite(weight);
    if (bad >= 0) {
        return QC_FAIL(error, QC_ERROR_CORRUPT,
                       "the weight at row %" PRId64 ", column %" PRId64
                       " is not finite (NaN or infinity). " SKIP_ADVICE,
                       bad / weight->shape[1], bad % weight->shape[1]);
    }
    conversion *job = self->job;
    job->layers[index] =
        (qc_converted_layer){.info = job->input->layers.items[index].info,
                             .kept = pool_print(&job->memory, "%s", error->message),
                             .does_not_fit = true};
    self->plan_is_stale = true;
    return QC_OK;
}

static qc_status write_quantized(quantization *self, output *to, size_t index,
                                 const qc_tensor *weight, qc_loaded_layer *layer, qc_error *error) {
    int64_t bad = first_not_finite(qc_loaded_tensor(layer, "bias"));
    if (bad >= 0) {
        return QC_FAIL(error, QC_ERROR_CORRUPT,
                       "bias[%" PRId64 "] is not finite (NaN or infinity). " SKIP_ADVICE, bad);
    }
    qc_converted_layer *result = &self->job->layers[index];
    qc_status status = self->format->quantize(&self->tool, weight, layer, error);
    if (status == QC_OK && to->writing) {
        status = judge_result(self, weight, layer, result, error);
    }
    if (status == QC_ERROR_VALUE && to->writing) {
        return keep_after_refusal(self, index, weight, error);
    }
    if (status != QC_OK || self->plan_is_stale) {
        return status;
    }
    const stored_layout *kind = NULL;
    TRY(layout_find(&layer->info, &kind, error));
    result->info.product = kind->product;
    result->info.bytes = output_layer_bytes(to, layer);
    return output_layer(to, layer, error);
}

static qc_status write_layer(quantization *self, output *to, size_t index, qc_error *error) {
    conversion *job = self->job;
    const qc_stored_layer *info = &job->layers[index].info;
    TRY(output_progress(to, info->name, error));
    if (job->layers[index].kept) {
        bool transposed = info->transposed || loaders_expect_conv1d(job->input, info->name);
        return self->plan_is_stale ? QC_OK : conversion_keep(job, to, index, transposed, error);
    }
    qc_loaded_layer dense;
    qc_loaded_layer layer = {.info = *info};
    TRY(conversion_load(job, to, index, &dense, error));
    layer_move(&dense, &layer, "bias");
    qc_status status =
        write_quantized(self, to, index, qc_loaded_tensor(&dense, "weight"), &layer, error);
    qc_loaded_layer_free(&dense);
    qc_loaded_layer_free(&layer);
    if (status != QC_OK && status != QC_ERROR_IO && status != QC_ERROR_CANCELLED) {
        error_prefix(error, "%.300s", info->name);
    }
    return status;
}

/* transformers saves a tied head only as the embedding, which most loaders cannot undo. */
static qc_status write_omitted_head(const quantization *self, output *to, qc_error *error) {
    const stored_tensor *embedding = find_omitted_head(self->job->input);
    if (!embedding || self->format->ties_weights) {
        return QC_OK;
    }
    stored_tensor head = *embedding;
    head.info.name = HEAD_NAME ".weight";
    return output_copy(to, &head, error);
}

/* Once the plan is stale, the other layers are only tried, so that one more pass is enough. */
static qc_status produce_quantized(output *to, void *context, qc_error *error) {
    quantization *self = context;
    self->tool.planning = !to->writing;
    TRY(check_something_converts(self, error));
    for (size_t i = 0; i < self->job->input->layers.count; i++) {
        output_expect_layer(to, &self->job->layers[i].info);
    }
    for (size_t i = 0; i < self->job->input->layers.count; i++) {
        TRY(write_layer(self, to, i, error));
    }
    if (self->plan_is_stale) {
        return QC_ERROR_VALUE;
    }
    TRY(write_omitted_head(self, to, error));
    return copy_other_tensors(to, (name_list){0}, error);
}

/* Among hundreds of layers, a line for each is easily missed. */
static void warn_of_misfits(conversion *job) {
    size_t count = 0;
    const char *reason = NULL;
    for (size_t i = 0; i < job->input->layers.count; i++) {
        if (job->layers[i].does_not_fit && count++ == 0) {
            reason = job->layers[i].kept;
        }
    }
    if (count > 0) {
        LIST_ADD(&job->memory, job->warnings,
                 pool_print(&job->memory, "%zu %s %s", count,
                            count == 1 ? "layer does not fit the format, and stays dense:"
                                       : "layers do not fit the format, and stay dense. The first:",
                            reason));
    }
}

static qc_status quantize(quantization *self, const qc_destination *destination, qc_error *error) {
    conversion *job = self->job;
    if (job->input->is_gguf) {
        return QC_FAIL(error, QC_ERROR_STATE,
                       "the input is GGUF, and no other loader takes its names. Start from the "
                       "model's safetensors, or use llama-quantize");
    }
    for (size_t i = 0; i < job->input->layers.count; i++) {
        const qc_stored_layer *layer = &job->layers[i].info;
        if (job->input->layers.items[i].layout != &dense_layout) {
            return QC_FAIL(error, QC_ERROR_STATE,
                           "the input is already quantized (%.300s is %s). Start from the dense "
                           "model, or run `quantcheck dequantize` first",
                           layer->name, layer->format);
        }
    }
    self->tool =
        (quantizer){.options = &self->options, .backend = job->backend, .memory = &job->memory};
    TRY(select_layers(self, error));
    qc_status status = conversion_write(job, destination, QC_NONE, produce_quantized, self, error);
    if (status == QC_ERROR_VALUE && self->plan_is_stale) {
        self->plan_is_stale = false;
        status = conversion_write(job, destination, QC_NONE, produce_quantized, self, error);
    }
    warn_of_misfits(job);
    return status;
}

qc_status qc_checkpoint_quantize(const char *input, const qc_quantize_options *options,
                                 const qc_destination *destination, qc_conversion **report,
                                 qc_error *error) {
    USE_DEFAULT_FLOAT_MODE_IN_TEAM();
    qc_error unwanted;
    error = error ? error : &unwanted; /* a refusal's message becomes part of the report */
    quantization self = {.options = *options};
    qc_status status = check_quantize_options(&self, error);
    if (status == QC_OK) {
        qc_inspect_options reading = {.progress = destination->progress};
        status = conversion_begin(input, &reading, &self.job, error);
    }
    if (status == QC_OK) {
        status = quantize(&self, destination, error);
    }
    return conversion_end(self.job, status, report, error);
}
