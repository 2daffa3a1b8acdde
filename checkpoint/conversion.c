#include "checkpoint/conversion.h"

#include "base/status.h"
#include "base/tensor.h"

#include <stdlib.h>

const qc_backend *fastest_host_backend(void) {
    const qc_backend *backend = NULL;
    bool opened = qc_backend_open("x86", &backend, NULL) == QC_OK ||
                  qc_backend_open("blas", &backend, NULL) == QC_OK;
    return opened ? backend : qc_reference();
}

qc_status conversion_begin(const char *input, const qc_inspect_options *reading, conversion **job,
                           qc_error *error) {
    conversion *self = *job = calloc(1, sizeof **job);
    if (!self) {
        return OUT_OF_MEMORY(error);
    }
    TRY(checkpoint_open_whole(input, reading, &self->input, error));
    self->backend = fastest_host_backend();
    self->layers = pool_allocate(&self->memory, self->input->layers.count, sizeof *self->layers);
    if (!self->layers) {
        return OUT_OF_MEMORY(error);
    }
    for (size_t i = 0; i < self->input->layers.count; i++) {
        self->layers[i].info = self->input->layers.items[i].info;
    }
    for (size_t i = 0; i < self->input->log.found.count; i++) {
        const qc_problem *problem = &self->input->log.found.items[i];
        LIST_ADD(&self->memory, self->warnings,
                 pool_print(&self->memory, "%s: %s%s%s", problem->file, problem->tensor,
                            *problem->tensor ? ": " : "", problem->cause));
    }
    return QC_OK;
}

static void report_sidecars(conversion *job, const sidecar_files *sidecars) {
    pool *memory = &job->memory;
    name_list copied = {0};
    LIST(qc_left_file) left = {0};
    for (size_t i = 0; i < sidecars->copied.count; i++) {
        LIST_ADD(memory, copied, pool_print(memory, "%s", sidecars->copied.items[i].name));
    }
    for (size_t i = 0; i < sidecars->left.count; i++) {
        qc_left_file file = sidecars->left.items[i];
        file.name = pool_print(memory, "%s", file.name);
        LIST_ADD(memory, left, file);
    }
    job->report.copied = copied.items;
    job->report.copied_count = copied.count;
    job->report.left = left.items;
    job->report.left_count = left.count;
}

qc_status conversion_write(conversion *job, const qc_destination *destination, qc_dtype dtype,
                           producer *produce, void *context, qc_error *error) {
    output to = {.destination = destination, .source = job->input, .dtype = dtype};
    qc_status status = output_write(&to, produce, context, error);
    job->report.output_bytes = to.total_bytes;
    report_sidecars(job, &to.sidecars);
    if (status == QC_OK && to.staging_remains) {
        LIST_ADD(&job->memory, job->warnings,
                 pool_print(&job->memory,
                            "%s was kept, because it holds files that this run could not or may "
                            "not remove; look through it, and delete it yourself",
                            to.staging.path));
    }
    for (size_t i = 0; i < to.overflowed.count; i++) {
        LIST_ADD(&job->memory, job->warnings,
                 pool_print(&job->memory,
                            "%s has values too large for %s, which became infinite; use f32",
                            to.overflowed.items[i], qc_dtype_name(dtype)));
    }
    pool_free(&to.memory);
    return status;
}

qc_status conversion_end(conversion *job, qc_status status, qc_conversion **report,
                         qc_error *error) {
    *report = job ? &job->report : NULL;
    if (!job || status != QC_OK || job->memory.exhausted) {
        qc_conversion_free(*report);
        *report = NULL;
        return status != QC_OK ? status : OUT_OF_MEMORY(error);
    }
    job->report.backend = job->backend->name;
    job->report.layers = job->layers;
    job->report.layer_count = job->input->layers.count;
    job->report.warnings = job->warnings.items;
    job->report.warning_count = job->warnings.count;
    job->report.input_bytes = qc_checkpoint_summarize(job->input).bytes;
    return QC_OK;
}

void qc_conversion_free(qc_conversion *report) {
    conversion *job = (conversion *)report;
    if (job) {
        qc_checkpoint_close(job->input);
        pool_free(&job->memory);
        free(job);
    }
}

qc_status conversion_load(const conversion *job, const output *to, size_t index,
                          qc_loaded_layer *layer, qc_error *error) {
    if (to->writing) {
        return qc_checkpoint_load_layer(job->input, index, layer, error);
    }
    const layer_entry *entry = &job->input->layers.items[index];
    const qc_stored_layer *info = &entry->info;
    *layer = (qc_loaded_layer){.info = *info};
    layer_adopt(layer, "weight",
                matrix_view(NULL, info->dtype, info->out_features, info->in_features));
    if (entry->bias) {
        layer_adopt(layer, "bias", stored_view(entry->bias));
    }
    return QC_OK;
}

qc_status conversion_keep(const conversion *job, output *to, size_t index, bool transposed,
                          qc_error *error) {
    qc_loaded_layer layer;
    TRY(conversion_load(job, to, index, &layer, error));
    layer.info.transposed = transposed;
    qc_status status = output_layer(to, &layer, error);
    qc_loaded_layer_free(&layer);
    return status;
}

qc_status copy_other_tensors(output *to, name_list except, qc_error *error) {
    for (size_t i = 0; to->source && i < to->source->header.tensors.count; i++) {
        const stored_tensor *tensor = &to->source->header.tensors.items[i];
        if (!tensor->info.in_layer && !LIST_FIND(except, tensor->info.name)) {
            TRY(output_copy(to, tensor, error));
        }
    }
    return QC_OK;
}
