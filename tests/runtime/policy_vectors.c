/* The policy vectors pass, and could fail. */
#include "runtime/vectors/policy_vectors.h"

#include "base/file.h"
#include "base/json.h"
#include "tests/runtime/support.h"

#include <stdlib.h>

static const char *const operations[] = {"activation_cache",
                                         "disable_dequantized_weight_cache",
                                         "enable_w4a4_int8_weight_cache",
                                         "quant_post_init",
                                         "replace_linear_layers",
                                         "set_quantized_runtime_mode",
                                         "validate_native_w4_compute_dtype"};

static cJSON *read_vectors(const char *op) {
    char relative[128];
    snprintf(relative, sizeof relative, "vectors/policy/%s.json", op);
    char *text = NULL;
    size_t size = 0;
    cJSON *root = NULL;
    ASSERT_OK(file_read(source_path(relative), 1 << 20, &text, &size, &error));
    ASSERT_OK(json_parse(text, size, &root, &error));
    free(text);
    return root;
}

static bool passes(const char *op, const cJSON *test_case, const qc_backend *backend) {
    bool passed = false;
    ASSERT_OK(policy_case_run(op, test_case, backend, &passed, &error));
    return passed;
}

START_TEST(all_cases_pass) {
    int count = 0;
    for (size_t i = 0; i < LENGTH(operations); i++) {
        cJSON *root = read_vectors(operations[i]);
        for (const cJSON *item = json_member(root, "cases")->child; item; item = item->next) {
            ck_assert_msg(passes(operations[i], item, qc_reference()) &&
                              passes(operations[i], item, spy_backend(NULL)),
                          "%s %s: %s", operations[i], json_text(item, "id"), error.message);
            count++;
        }
        cJSON_Delete(root);
    }
    ck_assert_int_eq(count, 178);
}
END_TEST

/* Changes each leaf under `value` in turn, and returns how many there were. */
static int change_each_leaf(const char *op, const cJSON *test_case, cJSON *value) {
    int leaves = 0;
    for (cJSON *child = value->child; child; child = child->next) {
        leaves += change_each_leaf(op, test_case, child);
    }
    if (cJSON_IsArray(value) || cJSON_IsObject(value)) {
        return leaves;
    }
    cJSON original = *value;
    if (cJSON_IsString(value)) {
        value->valuestring = "other";
    } else if (cJSON_IsNumber(value)) {
        value->valuedouble++;
    } else {
        value->type = cJSON_IsTrue(value) ? cJSON_False : cJSON_True;
    }
    ck_assert(!passes(op, test_case, qc_reference()));
    ASSERT_CONTAINS(error.message, "expected ");
    *value = original;
    return 1;
}

START_TEST(any_changed_expectation_fails_its_case) {
    int leaves = 0;
    for (size_t i = 0; i < LENGTH(operations); i++) {
        cJSON *root = read_vectors(operations[i]);
        int index = 0;
        for (cJSON *item = json_member(root, "cases")->child; item; item = item->next) {
            cJSON *refusal = cJSON_GetObjectItem(item, "error");
            if (refusal || index++ % 8 == 3) {
                leaves += change_each_leaf(operations[i], item,
                                           refusal ? refusal : cJSON_GetObjectItem(item, "out"));
            }
        }
        cJSON_Delete(root);
    }
    ck_assert_int_gt(leaves, 200);
}
END_TEST

static cJSON *parse_quoted(const char *text) {
    char *copy = strdup(text);
    for (char *quote = copy; (quote = strchr(quote, '\''));) {
        *quote = '"';
    }
    cJSON *json = cJSON_Parse(copy);
    ck_assert_ptr_nonnull(json);
    free(copy);
    return json;
}

START_TEST(a_failure_says_where) {
    cJSON *json = parse_quoted("{'in': {'steps': [{'do': 'get', 'tensor': 'a', 'd': 8}]},"
                               " 'out': {'gets': ['hit']}}");
    ck_assert(!passes("activation_cache", json, qc_reference()));
    ck_assert_str_eq(error.message, "out.gets[0]: expected \"hit\", got \"miss\"");
    cJSON_Delete(json);
}
END_TEST

START_TEST(a_malformed_case_is_an_error) {
    static const char *const rows[][2] = {
        {"no_such_call", "{}"},
        {"activation_cache", "[]"},
        {"activation_cache", "{'steps': 1}"},
        {"activation_cache", "{'capacity': 0.5, 'steps': []}"},
        {"activation_cache", "{'steps': [{'do': 'get', 'tensor': 'A'}]}"},
        {"activation_cache", "{'steps': [{'do': 'drop', 'tensor': 'a'}]}"},
        {"enable_w4a4_int8_weight_cache", "{'modules': [1]}"},
        {"enable_w4a4_int8_weight_cache", "{'modules': [{'hook': 1}]}"},
        {"enable_w4a4_int8_weight_cache", "{'modules': [{'dequantized_cache': 1}]}"},
        {"quant_post_init", "{'modules': [{'kind': 'diagonal'}]}"},
        {"replace_linear_layers", "{'in_features': [], 'skip': []}"},
        {"replace_linear_layers", "{'in_features': {'a': 0}, 'skip': []}"},
        {"replace_linear_layers", "{'in_features': {}, 'skip': [1]}"},
        {"validate_native_w4_compute_dtype", "{'model_dtype': 'f8', 'modules': []}"}};
    for (size_t i = 0; i < LENGTH(rows); i++) {
        char text[256];
        snprintf(text, sizeof text, "{'in': %s, 'out': {}}", rows[i][1]);
        cJSON *json = parse_quoted(text);
        bool passed = false;
        ASSERT_STATUS(policy_case_run(rows[i][0], json, qc_reference(), &passed, &error),
                      i == 0 ? QC_ERROR_VALUE : QC_ERROR_CORRUPT);
        cJSON_Delete(json);
    }
}
END_TEST

int main(void) {
    return RUN_TESTS(all_cases_pass, any_changed_expectation_fails_its_case, a_failure_says_where,
                     a_malformed_case_is_an_error);
}
