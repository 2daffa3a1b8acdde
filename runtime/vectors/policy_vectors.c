#include "runtime/vectors/policy_vectors.h"

#include "base/text.h"
#include "runtime/vectors/case.h"

static const struct {
    const char *name;
    policy_op run;
} operations[] = {{"activation_cache", policy_activation_cache},
                  {"disable_dequantized_weight_cache", policy_disable_cache},
                  {"enable_w4a4_int8_weight_cache", policy_int8_weight_cache},
                  {"quant_post_init", policy_post_init},
                  {"replace_linear_layers", policy_replace_linear},
                  {"set_quantized_runtime_mode", policy_runtime_mode},
                  {"validate_native_w4_compute_dtype", policy_compute_dtype}};

static void append_json(qc_error *why, const char *label, const cJSON *value) {
    char *text = value ? cJSON_PrintUnformatted(value) : NULL;
    error_append(why, "%s%s", label, text ? escaped(text).text : "nothing");
    cJSON_free(text);
}

/* Steps into the first member or element that differs, and adds it to the path in `why`. */
static bool descend(const cJSON **expected, const cJSON **observed, qc_error *why) {
    if (!*expected || !*observed || (*expected)->type != (*observed)->type) {
        return false;
    }
    const cJSON *element = (*observed)->child;
    int index = 0;
    for (const cJSON *wanted = (*expected)->child; wanted; wanted = wanted->next, index++) {
        const cJSON *found = wanted->string ? json_member(*observed, wanted->string) : element;
        if (!cJSON_Compare(wanted, found, true)) {
            if (wanted->string) {
                error_append(why, ".%s", escaped(wanted->string).text);
            } else {
                error_append(why, "[%d]", index);
            }
            *expected = wanted;
            *observed = found;
            return true;
        }
        element = element ? element->next : NULL;
    }
    return false;
}

static bool matches(const cJSON *expected, const cJSON *observed, qc_error *why) {
    if (cJSON_Compare(expected, observed, true)) {
        return true;
    }
    qc_describe(why, "out");
    while (descend(&expected, &observed, why)) {
    }
    append_json(why, ": expected ", expected);
    append_json(why, ", got ", observed);
    return false;
}

static bool judge(const policy_case *test, const cJSON *out, const char *refusal, qc_error *why) {
    if (strcmp(qc_status_name(test->outcome), out ? "ok" : refusal) != 0) {
        qc_describe(why, "expected %s, got %s", out ? "a result" : escaped(refusal).text,
                    test->outcome == QC_OK ? "a result" : qc_status_name(test->outcome));
        if (test->outcome != QC_OK) {
            error_append(why, ": %s", test->refusal.message);
        }
        return false;
    }
    if (test->refusal_changed_model) {
        qc_describe(why, "the refused call changed the model");
        return false;
    }
    return !out || matches(out, test->observed, why);
}

qc_status policy_case_run(const char *op, const cJSON *test_case, const qc_backend *backend,
                          bool *passed, qc_error *why) {
    size_t index = 0;
    while (index < LENGTH(operations) && strcmp(operations[index].name, op) != 0) {
        index++;
    }
    if (index == LENGTH(operations)) {
        qc_describe(why, "policy has no operation \"%s\"; it has", escaped(op).text);
        for (size_t i = 0; i < LENGTH(operations); i++) {
            error_append(why, "%s %s", i ? "," : "", operations[i].name);
        }
        return QC_ERROR_VALUE;
    }
    policy_case test = {.in = json_member(test_case, "in"),
                        .placement = {.name = "default", .backend = backend, .threads = 1}};
    const cJSON *out = json_member(test_case, "out");
    const char *refusal = json_text(test_case, "error");
    if (!cJSON_IsObject(test.in) || (refusal ? out || strcmp(refusal, "ok") == 0 : !out)) {
        return MALFORMED(why, "a case has an object \"in\", and either \"out\" or an \"error\"");
    }
    test.observed = cJSON_CreateObject();
    qc_status status = qc_model_create(&test.placement, &test.model, why);
    if (status == QC_OK) {
        status = operations[index].run(&test, why);
    }
    *passed = status == QC_OK && judge(&test, out, refusal, why);
    qc_model_free(test.model);
    cJSON_Delete(test.observed);
    return status == QC_ERROR_CORRUPT ? status : QC_OK;
}
