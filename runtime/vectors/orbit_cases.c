/* OrbitQuant's four calls, on small real layers that have just the attributes a case gives them. */
#include "runtime/vectors/case.h"

#include <limits.h>

enum {
    OUTPUTS = 8,
    MOST_HOOK_DEPTH = 8
};

typedef struct hook_pool {
    qc_hook parts[QC_MAX_HOOK_PARTS];
    size_t used;
} hook_pool;

static qc_status read_hook(const cJSON *json, int depth, hook_pool *pool, qc_hook *hook,
                           qc_error *error) {
    const cJSON *children = json_member(json, "hooks");
    size_t count = (size_t)cJSON_GetArraySize(children);
    if (!cJSON_IsObject(json) || depth > MOST_HOOK_DEPTH ||
        count > LENGTH(pool->parts) - pool->used) {
        return MALFORMED(error, "a hook must be an object of at most %d levels and %d parts",
                         MOST_HOOK_DEPTH, QC_MAX_HOOK_PARTS);
    }
    qc_hook *child = pool->parts + pool->used;
    pool->used += count;
    *hook = (qc_hook){.children = child, .child_count = count};
    TRY(policy_flag(json, "offload", &hook->offload, error));
    for (const cJSON *item = count ? children->child : NULL; item; item = item->next) {
        TRY(read_hook(item, depth + 1, pool, child++, error));
    }
    return QC_OK;
}

static void write_hook(const qc_hook *hook, cJSON *json) {
    cJSON_AddBoolToObject(json, "offload", hook->offload);
    if (hook->execution_device) {
        cJSON_AddStringToObject(json, "execution_device", hook->execution_device);
    }
    cJSON *children = hook->child_count ? cJSON_AddArrayToObject(json, "hooks") : NULL;
    for (size_t i = 0; i < hook->child_count; i++) {
        write_hook(&hook->children[i], policy_append(children));
    }
}

/* A layer of zeros, in the mode that fills the dequantized cache. */
static qc_status add_layer(qc_model *model, const char *name, const cJSON *json, qc_module **module,
                           qc_error *error) {
    int64_t bits = 0;
    int64_t activation_bits = 0;
    TRY(policy_integer(json, "weight_bits", POLICY_MOST_BITS, &bits, error));
    TRY(policy_integer(json, "activation_bits", POLICY_MOST_BITS, &activation_bits, error));
    qc_call layer = {.format = "orbit"};
    qc_set_int(&layer, "bits", bits);
    qc_set_int(&layer, "activation_bits", activation_bits);
    qc_set_text(&layer, "runtime_mode", "dequant_bf16");
    qc_set_bool(&layer, "fixed_mode", !json_member(json, "runtime_mode"));
    qc_set_bool(&layer, "int8_cache", json_member(json, "int8_weight_cache"));
    qc_set_bool(&layer, "dequantized_cache", json_member(json, "dequantized_cache"));

    policy_tables tables[2];
    float zeros[OUTPUTS * POLICY_WIDTH] = {0};
    qc_rotation weights = policy_rotation(&tables[0], POLICY_WIDTH, bits);
    qc_rotation activations = policy_rotation(&tables[1], POLICY_WIDTH, activation_bits);
    qc_set_input(&layer, "perm", weights.perm);
    qc_set_input(&layer, "signs", weights.signs);
    if (bits) {
        qc_set_input(&layer, "packed",
                     vector_view(zeros, QC_U8, OUTPUTS * POLICY_WIDTH * bits / CHAR_BIT));
        qc_set_input(&layer, "row_norms", vector_view(zeros, QC_BF16, OUTPUTS));
        qc_set_input(&layer, "centroids", weights.centroids);
    } else {
        qc_set_input(&layer, "weight", matrix_view(zeros, QC_F32, OUTPUTS, POLICY_WIDTH));
    }
    if (activation_bits) {
        qc_set_input(&layer, "a_centroids", activations.centroids);
        qc_set_input(&layer, "a_boundaries", activations.boundaries);
    }
    return qc_model_add_layer(model, name, &layer, module, error);
}

static qc_status add_module(qc_model *model, const char *name, const cJSON *json, qc_error *error) {
    bool filled = false;
    bool int8_enabled = false;
    TRY(policy_flag(json, "dequantized_cache", &filled, error));
    TRY(policy_flag(json, "int8_weight_cache", &int8_enabled, error));
    if (!cJSON_IsObject(json) || int8_enabled) {
        return MALFORMED(error, "a module must be an object, whose INT8 cache starts disabled");
    }
    qc_module *module = NULL;
    TRY(add_layer(model, name, json, &module, error));
    if (filled) {
        TRY(qc_module_prepare(module, QC_BF16, error));
    }
    if (json_member(json, "runtime_mode")) {
        const char *mode = NULL;
        TRY(policy_text(json, "runtime_mode", &mode, error));
        TRY(qc_module_set_runtime_mode(module, mode, error));
    }
    if (json_member(json, "hook")) {
        hook_pool pool = {.used = 1};
        TRY(read_hook(json_member(json, "hook"), 1, &pool, &pool.parts[0], error));
        TRY(qc_module_set_hook(module, &pool.parts[0], error));
    }
    return QC_OK;
}

static void write_module(const qc_module *module, cJSON *json) {
    qc_module_info info = qc_module_describe(module);
    if (info.weight_bits) {
        cJSON_AddNumberToObject(json, "weight_bits", info.weight_bits);
    }
    if (info.activation_bits) {
        cJSON_AddNumberToObject(json, "activation_bits", info.activation_bits);
    }
    if (info.runtime_mode) {
        cJSON_AddStringToObject(json, "runtime_mode", info.runtime_mode);
    }
    if (info.has_int8_cache) {
        cJSON_AddBoolToObject(json, "int8_weight_cache", info.int8_cache_enabled);
    }
    if (info.has_dequantized_cache) {
        cJSON_AddBoolToObject(json, "dequantized_cache", info.dequantized_cache_filled);
    }
    if (qc_module_hook(module)) {
        write_hook(qc_module_hook(module), cJSON_AddObjectToObject(json, "hook"));
    }
}

static cJSON *write_modules(const qc_model *model, cJSON *object) {
    cJSON *list = cJSON_AddArrayToObject(object, "modules");
    const qc_module *root = qc_model_find(model, "");
    for (const qc_module *module = root; (module = qc_module_next(module, root));) {
        write_module(module, policy_append(list));
    }
    return list;
}

static qc_status build_model(policy_case *test, qc_error *error) {
    const cJSON *modules = NULL;
    TRY(policy_list(test->in, "modules", &modules, error));
    int index = 0;
    for (const cJSON *json = modules->child; json; json = json->next) {
        char name[16];
        snprintf(name, sizeof name, "%d", index++);
        TRY(add_module(test->model, name, json, error));
    }
    return QC_OK;
}

/* After a refusal, the modules must still be those of `in`. */
static qc_status observe(policy_case *test, int64_t count) {
    const cJSON *modules = write_modules(test->model, test->observed);
    cJSON_AddNumberToObject(test->observed, "count", (double)count);
    test->refusal_changed_model =
        test->outcome != QC_OK && !cJSON_Compare(modules, json_member(test->in, "modules"), true);
    return QC_OK;
}

qc_status policy_int8_weight_cache(policy_case *test, qc_error *error) {
    int64_t count = 0;
    TRY(build_model(test, error));
    test->outcome = qc_enable_w4a4_int8_weight_cache(test->model, &count, &test->refusal);
    return observe(test, count);
}

qc_status policy_runtime_mode(policy_case *test, qc_error *error) {
    int64_t count = 0;
    const char *mode = NULL;
    TRY(policy_text(test->in, "runtime_mode", &mode, error));
    TRY(build_model(test, error));
    test->outcome = qc_set_quantized_runtime_mode(test->model, mode, &count, &test->refusal);
    return observe(test, count);
}

qc_status policy_disable_cache(policy_case *test, qc_error *error) {
    int64_t count = 0;
    qc_placement named = test->placement;
    TRY(policy_text(test->in, "execution_device", &named.name, error));
    TRY(qc_model_add_placement(test->model, &named, error));
    TRY(build_model(test, error));
    test->outcome =
        qc_disable_dequantized_weight_cache(test->model, named.name, &count, &test->refusal);
    return observe(test, count);
}

qc_status policy_compute_dtype(policy_case *test, qc_error *error) {
    const char *dtype = json_text(test->in, "model_dtype");
    if (dtype && qc_dtype_from_name(dtype) == QC_NONE) {
        return MALFORMED(error, "\"model_dtype\" must be f32, f16, bf16 or null");
    }
    TRY(qc_model_set_dtype(test->model, dtype ? qc_dtype_from_name(dtype) : QC_NONE, error));
    TRY(build_model(test, error));
    qc_compute_report report = {0};
    test->outcome = qc_validate_native_w4_compute_dtype(test->model, &report, &test->refusal);

    cJSON *out = test->observed;
    if (report.model_dtype == QC_NONE) {
        cJSON_AddNullToObject(out, "model_dtype");
    } else {
        cJSON_AddStringToObject(out, "model_dtype", qc_dtype_name(report.model_dtype));
    }
    cJSON_AddNumberToObject(out, "quantized_module_count", (double)report.quantized_modules);
    cJSON_AddNumberToObject(out, "native_module_count", (double)report.native_modules);
    cJSON_AddItemToObjectCS(
        out, "runtime_modes",
        cJSON_CreateStringArray(report.runtime_modes, (int)report.runtime_mode_count));
    return QC_OK;
}
