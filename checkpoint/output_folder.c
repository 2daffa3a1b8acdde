#include "checkpoint/output_folder.h"

#include "base/status.h"
#include "checkpoint/model_config.h"
#include "checkpoint/sidecar_files.h"

static qc_status produce_tensors(output *to, producer *produce, void *context, qc_error *error) {
    TRY(produce(to, context, error));
    bool has_extras = to->format && to->format->write_extra_tensors;
    return has_extras ? to->format->write_extra_tensors(to, error) : QC_OK;
}

static qc_status check_source_unchanged(const output *to, qc_error *error) {
    for (size_t i = 0; i < to->sidecars.copied.count; i++) {
        TRY(source_check_unchanged(&to->sidecars.copied.items[i], error));
    }
    return to->source ? folder_check_unchanged(&to->source->files, error) : QC_OK;
}

static qc_status write_files(output *to, producer *produce, void *context, qc_error *error) {
    TRY(staging_dir_begin(&to->staging, &to->memory, to->destination, to->source, error));
    TRY(produce_tensors(to, produce, context, error));
    TRY(output_begin_weights(to, error));
    TRY(sidecars_copy(to, error)); /* early, so that an unreadable one wastes no work */
    TRY(produce_tensors(to, produce, context, error));
    TRY(output_finish_weights(to, error));
    TRY(output_model_config(to, error));
    if (to->format && to->format->write_config) {
        TRY(to->format->write_config(to, error));
    }
    TRY(staging_dir_seal(&to->staging, error));
    TRY(output_progress(to, "finishing", error));
    TRY(check_source_unchanged(to, error));
    return staging_dir_commit(&to->staging, error);
}

qc_status output_write(output *to, producer *produce, void *context, qc_error *error) {
    to->file.descriptor = -1;
    qc_status status = sink_finish(&to->file, write_files(to, produce, context, error), error);
    to->staging_remains = staging_dir_end(&to->staging);
    /* An exhausted pool gives empty paths and names, which fail under other messages. */
    return status != QC_OK && to->memory.exhausted ? OUT_OF_MEMORY(error) : status;
}
