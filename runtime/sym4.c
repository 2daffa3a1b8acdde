/* Quantizing the dense layers of a model to sym4. */
#include "base/float_mode.h"
#include "runtime/forward_context.h"

#include <stdlib.h>

enum {
    GROUP_SIZE = 128
};

static qc_status quantize_layer(forward_context *context, layer **made, qc_error *error) {
    if (context->k % GROUP_SIZE != 0) {
        return QC_FAIL(error, QC_ERROR_SHAPE,
                       "its %lld inputs are no multiple of the group of %d; name it in `skip`",
                       (long long)context->k, GROUP_SIZE);
    }
    qc_call call = call_for(&context->layer->description, "sym4", "quantize");
    TRY(context_run_backend(context, &call, error));
    qc_call description = {.format = "sym4"};
    memcpy(description.inputs, call.outputs, sizeof call.outputs);
    TRY(context_set_bias(context, &description, QC_F32, error));
    return layer_create(&groupwise_layer, &description, made, error);
}

static int compare_names(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

qc_status qc_replace_linear_layers(qc_model *model, const char *const *skip, size_t skip_count,
                                   int64_t *count, qc_error *error) {
    USE_DEFAULT_FLOAT_MODE();
    const char **sorted = (const char **)calloc(skip_count + 1, sizeof *sorted);
    if (!sorted) {
        return OUT_OF_MEMORY(error);
    }
    for (size_t i = 0; i < skip_count; i++) {
        sorted[i] = skip[i];
    }
    qsort((void *)sorted, skip_count, sizeof *sorted, compare_names);
    qc_status status = QC_OK;
    FOR_EACH_MODULE(module, model->root) {
        const char *name = module->name;
        if (status == QC_OK && module_is(module, &dense_layer) &&
            !bsearch((const void *)&name, (const void *)sorted, skip_count, sizeof *sorted,
                     compare_names)) {
            forward_context context = context_without_rows(module, QC_NONE);
            status = BLAME(module, quantize_layer(&context, &module->replacement, error), error);
            context_end(&context);
        }
    }
    free((void *)sorted);
    return model_commit_replacements(model, status, count);
}
