/* sym4 layers, and making them from dense ones. */
#include "base/float_mode.h"
#include "runtime/pass.h"

#include <stdlib.h>

enum {
    GROUP_SIZE = 128
};

static qc_status check(qc_call *description, qc_error *error) {
    qc_call call = call_for(description, "sym4", "gemm");
    int64_t k = 8 * qc_input(description, "q_weight")->shape[1];
    qc_set_input(&call, "x", matrix_view(NULL, QC_F32, 1, k));
    return check_as(description, call, error);
}

static qc_status make_product(pass *run, resident *made, qc_error *error) {
    qc_call call = call_for(&run->layer->description, "sym4", "linear");
    qc_set_input(&call, "x", pass_sample(run, run->dtype));
    TRY(pass_set_bias(run, &call, QC_F32, error));
    return pass_prepare(run, &call, made, error);
}

static qc_status forward(pass *run, qc_error *error) {
    return pass_plain(run, SLOT_PRODUCT, run->dtype, make_product, error);
}

const layer_kind sym4_layer = {.format = "sym4",
                               .tensors = {"q_weight", "scales"},
                               .params = {INT_PARAM("group_size", GROUP_SIZE)},
                               .check = check,
                               .forward = forward};

static qc_status quantize_layer(pass *run, layer **made, qc_error *error) {
    if (run->k % GROUP_SIZE != 0) {
        return QC_FAIL(error, QC_ERROR_SHAPE,
                       "its %lld inputs are no multiple of the group of %d; name it in `skip`",
                       (long long)run->k, GROUP_SIZE);
    }
    qc_call call = call_for(&run->layer->description, "sym4", "quantize");
    TRY(pass_run_backend(run, &call, error));
    qc_call description = {0};
    memcpy(description.inputs, call.outputs, sizeof call.outputs);
    TRY(pass_set_bias(run, &description, QC_F32, error));
    return layer_create(&sym4_layer, &description, made, error);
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
            pass run = pass_without_rows(module, QC_NONE);
            status = BLAME(module, quantize_layer(&run, &module->replacement, error), error);
            pass_end(&run);
        }
    }
    free((void *)sorted);
    return model_commit_replacements(model, status, count);
}
