/* The plan that qc_quant_post_init carries out, for layers too large to allocate. */
#include "runtime/vectors/case.h"

#include <stdlib.h>

static const int64_t most_size = (int64_t)1 << 40;

static qc_status read_shape(const cJSON *json, qc_gptq_shape *shape, qc_error *error) {
    const char *kind = NULL;
    TRY(policy_text(json, "kind", &kind, error));
    if (strcmp(kind, "row") == 0) {
        shape->split = QC_SPLIT_ROW;
    } else if (strcmp(kind, "column") == 0) {
        shape->split = QC_SPLIT_COLUMN;
    } else if (strcmp(kind, "plain") != 0) {
        return MALFORMED(error, "\"kind\" must be plain, row or column");
    }
    TRY(policy_text(json, "device", &shape->device, error));
    TRY(policy_integer(json, "input_size", most_size, &shape->input_size, error));
    TRY(policy_integer(json, "output_size", most_size, &shape->output_size, error));
    TRY(policy_integer(json, "partitions", most_size, &shape->parts, error));
    TRY(policy_flag(json, "use_exllama", &shape->use_exllama, error));
    return policy_flag(json, "desc_act", &shape->act_order, error);
}

static void write_size(cJSON *json, const char *name, const int64_t shape[2]) {
    double sizes[] = {(double)shape[0], (double)shape[1]};
    cJSON_AddItemToObjectCS(json, name, cJSON_CreateDoubleArray(sizes, 2));
}

static void write_step(const qc_init_step *step, cJSON *json) {
    if (step->action == QC_INIT_PREPARE_BUFFERS) {
        cJSON_AddStringToObject(json, "do", "prepare_buffers");
        cJSON_AddStringToObject(json, "device", step->device);
        write_size(json, "temp_state", step->temp_state);
        write_size(json, "temp_dq", step->temp_dq);
    } else if (step->action == QC_INIT_SET_TUNING) {
        cJSON_AddStringToObject(json, "do", "set_tuning");
        cJSON *values = cJSON_AddArrayToObject(json, "values");
        cJSON_AddItemToArray(values, cJSON_CreateNumber((double)step->tuning.matmul_recons_thd));
        cJSON_AddItemToArray(values, cJSON_CreateBool(step->tuning.matmul_fused_remap));
        cJSON_AddItemToArray(values, cJSON_CreateBool(step->tuning.matmul_no_half2));
    } else {
        cJSON_AddStringToObject(json, "do", "post_init");
        cJSON_AddNumberToObject(json, "module", (double)step->layer);
    }
}

static qc_status plan(policy_case *test, const cJSON *modules, qc_gptq_shape *shapes,
                      qc_error *error) {
    int64_t max_input_length = 0;
    size_t count = 0;
    TRY(policy_integer(test->in, "max_input_length", most_size, &max_input_length, error));
    for (const cJSON *json = modules->child; json; json = json->next) {
        TRY(read_shape(json, &shapes[count++], error));
    }
    qc_init_step *steps = NULL;
    size_t step_count = 0;
    test->outcome =
        qc_plan_post_init(shapes, count, max_input_length, &steps, &step_count, &test->refusal);
    cJSON *calls = cJSON_AddArrayToObject(test->observed, "calls");
    for (size_t i = 0; i < step_count; i++) {
        write_step(&steps[i], policy_append(calls));
    }
    qc_free(steps);
    return QC_OK;
}

qc_status policy_post_init(policy_case *test, qc_error *error) {
    const cJSON *modules = NULL;
    TRY(policy_list(test->in, "modules", &modules, error));
    qc_gptq_shape *shapes = calloc((size_t)cJSON_GetArraySize(modules) + 1, sizeof *shapes);
    qc_status status = shapes ? plan(test, modules, shapes, error) : OUT_OF_MEMORY(error);
    free(shapes);
    return status;
}
