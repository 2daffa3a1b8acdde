/* Replacing the dense layers of a model. */
#include "runtime/vectors/case.h"

#include <stdlib.h>

enum {
    MOST_INPUTS = 4096
};

static qc_status add_dense_layers(qc_model *model, const cJSON *widths, qc_error *error) {
    float zeros[MOST_INPUTS] = {0};
    for (const cJSON *json = widths->child; json; json = json->next) {
        int64_t k = 0;
        if (!json_integer(json, &k) || k < 1 || k > MOST_INPUTS) {
            return MALFORMED(error, "each of \"in_features\" must be from 1 to %d", MOST_INPUTS);
        }
        qc_call layer = {.format = "dense",
                         .inputs = {{"weight", matrix_view(zeros, QC_F32, 1, k)}}};
        TRY(qc_model_add_layer(model, json->string, &layer, NULL, error));
    }
    return QC_OK;
}

static void observe(policy_case *test, int64_t count) {
    cJSON_AddNumberToObject(test->observed, "count", (double)count);
    cJSON *replaced = cJSON_AddArrayToObject(test->observed, "replaced");
    const qc_module *root = qc_model_find(test->model, "");
    for (const qc_module *module = root; module; module = qc_module_next(module, root)) {
        if (qc_module_tensor(module, "q_weight")) {
            cJSON_AddItemToArray(replaced, cJSON_CreateString(qc_module_describe(module).name));
            test->refusal_changed_model = test->outcome != QC_OK;
        }
    }
}

static qc_status replace(policy_case *test, const cJSON *skip, const char **names,
                         qc_error *error) {
    size_t name_count = 0;
    for (const cJSON *json = skip->child; json; json = json->next) {
        if (!cJSON_IsString(json)) {
            return MALFORMED(error, "\"skip\" must be a list of names");
        }
        names[name_count++] = json->valuestring;
    }
    int64_t count = 0;
    test->outcome =
        qc_replace_linear_layers(test->model, names, name_count, &count, &test->refusal);
    observe(test, count);
    return QC_OK;
}

qc_status policy_replace_linear(policy_case *test, qc_error *error) {
    const cJSON *widths = json_member(test->in, "in_features");
    const cJSON *skip = NULL;
    if (!cJSON_IsObject(widths)) {
        return MALFORMED(error, "\"in_features\" must map names to widths");
    }
    TRY(policy_list(test->in, "skip", &skip, error));
    TRY(add_dense_layers(test->model, widths, error));
    const char **names = (const char **)calloc((size_t)cJSON_GetArraySize(skip) + 1, sizeof *names);
    qc_status status = names ? replace(test, skip, names, error) : OUT_OF_MEMORY(error);
    free((void *)names);
    return status;
}
