/* The target for the reader of vector files. It also runs the cases that it reads. */
#include "fuzz/fuzz.h"

#include "base/file.h"
#include "base/tensor.h"
#include "runtime/vectors/policy_vectors.h"
#include "verify/vectors/vector_file.h"

enum {
    MAX_ELEMENTS = 4096,
    MAX_SEED_BYTES = 3000,
    SEEDS_FROM_A_FILE = 3
};

/* A few bytes can ask for any size of output, and for a codebook that takes seconds. */
static bool is_quick(qc_call call) {
    if (qc_plan(&call, NULL) != QC_OK) {
        return true;
    }
    bool quick = strcmp(call.op, "codebook") != 0 || call.bits <= 2;
    for (int i = 0; i < QC_MAX_OUTPUTS && call.outputs[i].name; i++) {
        quick = quick && qc_tensor_count(&call.outputs[i].tensor) <= MAX_ELEMENTS;
    }
    return quick;
}

static bool run_case(const vector_file *file, const cJSON *item) {
    qc_error error = {""};
    qc_status status = QC_OK;
    if (vector_file_is_policy(file)) {
        bool passed = false;
        status = policy_case_run(file->op, item, qc_reference(), &passed, &error);
    } else {
        vector_case test;
        status = vector_case_read(file, item, &test, &error);
        if (status == QC_OK && is_quick(test.call)) {
            run_everywhere(&test.call);
            qc_free_outputs(&test.call);
        }
        vector_case_free(&test);
    }
    REQUIRE(status == QC_OK || error.message[0], "a case was refused without a message");
    return status == QC_OK;
}

static bool run_vector_file(const fuzz_target *self, const uint8_t *data, size_t size) {
    (void)self;
    byte_string text = bytes_copy(data, size);
    bytes_append(&text, "", 1);
    vector_file file = {0};
    bool valid = vector_file_parse((const char *)text.data, size, &file, NULL) == QC_OK;
    for (const cJSON *item = valid ? file.cases->child : NULL; item; item = item->next) {
        valid &= run_case(&file, item);
    }
    vector_file_free(&file);
    free(text.data);
    return valid;
}

/* Adds files of one case each: the first few that are small, and the first refusal. */
static void seed_from(const char *path, bytes_list *seeds) {
    byte_string text = {0};
    qc_error error;
    REQUIRE(file_read(path, VECTOR_FILE_LIMIT_BYTES, (char **)&text.data, &text.size, &error) ==
                QC_OK,
            "%s", error.message);
    cJSON *root = json_of_bytes(text);
    cJSON *cases = cJSON_DetachItemFromObject(root, "cases");
    cJSON_DeleteItemFromObject(root, "origin");
    int wanted[] = {SEEDS_FROM_A_FILE, 1};
    for (const cJSON *item = cases ? cases->child : NULL; item; item = item->next) {
        int *left = &wanted[json_member(item, "error") != NULL];
        if (*left == 0) {
            continue;
        }
        cJSON *one = cJSON_Duplicate(root, true);
        cJSON *copy = cJSON_Duplicate(item, true);
        cJSON_DeleteItemFromObject(copy, "note");
        cJSON_AddItemToArray(cJSON_AddArrayToObject(one, "cases"), copy);
        byte_string seed = bytes_of_json(one);
        if (seed.size <= MAX_SEED_BYTES) {
            list_add(seeds, seed);
            --*left;
        } else {
            free(seed.data);
        }
    }
    cJSON_Delete(cases);
    cJSON_Delete(root);
    free(text.data);
}

static void seed_vector_file(const fuzz_target *self, bytes_list *seeds) {
    (void)self;
    glob_t found = find_in_source_tree("vectors/*/*.json");
    for (size_t i = 0; i < found.gl_pathc; i++) {
        seed_from(found.gl_pathv[i], seeds);
    }
    globfree(&found);
}

const fuzz_target vector_file_target = {.name = "vector_file",
                                        .run = run_vector_file,
                                        .seeds = seed_vector_file,
                                        .mutate = mutate_json};
