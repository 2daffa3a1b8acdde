/* The GGUF container, against files that llama.cpp wrote or judged, and against headers made here.
 */
#include "base/file.h"
#include "base/json.h"
#include "base/tensor.h"
#include "tests/checkpoint/sample.h"

#include <sha2.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    U16 = 2,
    U32 = 4,
    I32 = 5,
    STRING = 8,
    ARRAY = 9,
    TYPE_F32 = 0,
    TYPE_Q8_0 = 8,
    Q8_0_BYTES = 34,
    ALIGNMENT = 32
};

static pool memory;

static const char *gguf_path(const char *name) {
    return pool_print(&memory, "%s", fixture_path(pool_print(&memory, "gguf/%s", name)));
}

static cJSON *expectations(const char *name) {
    cJSON *root = cJSON_Parse(text_of(&memory, gguf_path(name)));
    ck_assert_ptr_nonnull(root);
    return root;
}

static qc_checkpoint *inspect_path(const char *path) {
    qc_error error;
    qc_checkpoint *checkpoint = NULL;
    ASSERT_OK(qc_checkpoint_inspect(path, NULL, &checkpoint, &error));
    return checkpoint;
}

START_TEST(each_file_gets_the_verdict_of_llama_cpp) {
    cJSON *all = expectations("files/expected.json");
    ck_assert_int_gt(cJSON_GetArraySize(all), 30);
    for (const cJSON *file = all->child; file; file = file->next) {
        qc_checkpoint *checkpoint =
            inspect_path(gguf_path(pool_print(&memory, "files/%s", file->string)));
        qc_checkpoint_summary summary = qc_checkpoint_summarize(checkpoint);
        const qc_problem *problem = qc_checkpoint_problem_at(checkpoint, 0);
        const char *theirs = json_text(file, "llama.cpp");
        ck_assert_msg(summary.errors == (strcmp(theirs, "ok") != 0), "%s", file->string);
        if (json_text(file, "bad_tensor")) {
            ck_assert_str_eq(problem->tensor, json_text(file, "bad_tensor"));
            ASSERT_CONTAINS(problem->cause, pool_print(&memory, "block %d ",
                                                       json_member(file, "bad_block")->valueint));
        }
        const char *cause = json_text(file, "cause");
        if (!cause) {
            ck_assert_int_eq(summary.tensors, json_member(file, "tensors")->valueint);
        } else {
            ASSERT_CONTAINS(problem->cause, strstr(cause, "LFS") ? "Git LFS pointer" : cause);
        }
        const char *blamed = strstr(json_text(file, "libggml"), "'blk.");
        if (blamed) {
            ASSERT_CONTAINS(blamed, pool_print(&memory, "'%s'", problem->tensor));
        }
        qc_checkpoint_close(checkpoint);
    }
    cJSON_Delete(all);
}
END_TEST

/* Frees the tensor. */
static void expect_hash(qc_tensor tensor, const cJSON *expected) {
    SHA2_CTX context;
    char hex[SHA256_DIGEST_STRING_LENGTH];
    SHA256Init(&context);
    for (int64_t i = 0; i < qc_tensor_count(&tensor); i++) {
        float value = (float)tensor_value(&tensor, i);
        SHA256Update(&context, (const uint8_t *)&value, sizeof value);
    }
    ck_assert_msg(strcmp(SHA256End(&context, hex), json_text(expected, "sha256")) == 0,
                  "%s differs", json_text(expected, "name"));
    qc_tensor_free(&tensor);
}

static const qc_stored_tensor *expect_listed(const qc_checkpoint *checkpoint,
                                             const cJSON *expected) {
    const qc_stored_tensor *tensor = NULL;
    for (size_t i = 0; !tensor || strcmp(tensor->name, json_text(expected, "name")) != 0; i++) {
        tensor = qc_checkpoint_tensor_at(checkpoint, i);
        ck_assert_ptr_nonnull(tensor);
    }
    const cJSON *shape = json_member(expected, "shape");
    ck_assert_int_eq(tensor->rank, cJSON_GetArraySize(shape));
    for (int i = 0; i < tensor->rank; i++) {
        ck_assert_int_eq(tensor->shape[i], cJSON_GetArrayItem(shape, i)->valueint);
    }
    return tensor;
}

static void dequantize_to_out(const char *path) {
    qc_error error;
    qc_conversion *report = NULL;
    ASSERT_OK(qc_checkpoint_dequantize(path, &(qc_dequantize_options){0},
                                       &(qc_destination){.path = "out"}, &report, &error));
    qc_conversion_free(report);
}

START_TEST(dequantize_gives_the_bits_of_libggml) {
    static const char *const names[] = {"align-4096",   "align-8",   "dense-bf16", "experts",
                                        "llama-q4_k_m", "pure-q4_0", "split"};
    for (size_t i = 0; i < LENGTH(names); i++) {
        cJSON *expected = expectations(pool_print(&memory, "%s.expected.json", names[i]));
        const char *path = gguf_path(json_text(expected, "open"));
        enter_scratch_folder();
        dequantize_to_out(path);
        qc_checkpoint *dense = open_sound("out");
        const cJSON *tensors = json_member(expected, "tensors");
        ck_assert_int_eq(qc_checkpoint_summarize(dense).tensors, cJSON_GetArraySize(tensors));
        for (const cJSON *tensor = tensors->child; tensor; tensor = tensor->next) {
            expect_hash(tensor_in("out", expect_listed(dense, tensor)->name), tensor);
        }
        qc_checkpoint_close(dense);
        cJSON_Delete(expected);
    }
}
END_TEST

static qc_tensor weight_of(const qc_checkpoint *checkpoint, const char *name) {
    qc_error error;
    qc_loaded_layer layer;
    qc_tensor weight;
    ASSERT_OK(qc_checkpoint_load_layer(checkpoint, layer_named(checkpoint, name), &layer, &error));
    ASSERT_OK(qc_loaded_layer_weight(&layer, qc_reference(), &weight, &error));
    qc_loaded_layer_free(&layer);
    return weight;
}

START_TEST(every_type_is_sized_and_named_and_only_ours_are_layers) {
    cJSON *expected = expectations("every-type.expected.json");
    qc_checkpoint *checkpoint = inspect_path(gguf_path("every-type.gguf"));
    size_t decoded = 0;
    for (const cJSON *each = json_member(expected, "tensors")->child; each; each = each->next) {
        const qc_stored_tensor *tensor = expect_listed(checkpoint, each);
        ck_assert_str_eq(tensor->dtype_name, json_text(each, "type"));
        ck_assert_int_eq(tensor->bytes, json_member(each, "bytes")->valueint);
        if (tensor->in_layer) {
            const char *layer = pool_text(&memory, tensor->name, strcspn(tensor->name, "."));
            expect_hash(weight_of(checkpoint, layer), each);
            decoded++;
        } else if (tensor->dtype != QC_NONE) {
            expect_hash(tensor_in(gguf_path("every-type.gguf"), tensor->name), each);
        }
    }
    ck_assert_int_eq(decoded, 13 + 3);
    expect_problems(checkpoint, "undecoded-type", "the type nvfp4 (4.5 bits per weight)", 0);
    ck_assert_int_eq(qc_checkpoint_summarize(checkpoint).errors, 0);
    qc_checkpoint_close(checkpoint);
    cJSON_Delete(expected);
}
END_TEST

START_TEST(each_expert_is_a_layer) {
    const char *path = gguf_path("experts.gguf");
    enter_scratch_folder();
    dequantize_to_out(path);
    qc_checkpoint *checkpoint = open_sound(path);
    qc_tensor all = tensor_in("out", "blk.0.ffn_up_exps.weight");
    qc_tensor third = weight_of(checkpoint, "blk.0.ffn_up_exps.2");
    size_t bytes = qc_tensor_bytes(&third);
    ck_assert_int_eq(qc_tensor_bytes(&all), 4 * bytes);
    ck_assert_mem_eq((char *)all.data + 2 * bytes, third.data, bytes);
    qc_tensor_free(&all);
    qc_tensor_free(&third);
    qc_checkpoint_close(checkpoint);
}
END_TEST

/* The file being made. */
static FILE *made;

static void put(uint64_t value, size_t bytes) {
    fwrite(&value, bytes, 1, made);
}

static void put_string(const char *text) {
    put(strlen(text), 8);
    fputs(text, made);
}

static void begin_file(const char *name, uint64_t tensors, uint64_t keys) {
    made = fopen(name, "wb");
    ck_assert_ptr_nonnull(made);
    fputs("GGUF", made);
    put(3, 4);
    put(tensors, 8);
    put(keys, 8);
}

static void put_key(const char *name, uint32_t type, uint64_t value, size_t bytes) {
    put_string(name);
    put(type, 4);
    put(value, bytes);
}

static void put_matrix(const char *name, uint64_t rows, uint64_t columns, uint32_t type) {
    put_string(name);
    put(2, 4);
    put(columns, 8);
    put(rows, 8);
    put(type, 4);
    put(0, 8);
}

static void put_padding(void) {
    while (ftell(made) % ALIGNMENT != 0) {
        put(0, 1);
    }
}

/* The file gets `zeros` more bytes, as a hole. */
static void end_file(int64_t zeros) {
    fflush(made);
    ck_assert_int_eq(ftruncate(fileno(made), ftell(made) + zeros), 0);
    fclose(made);
}

static void expect_verdict(const char *path, const char *codes, const char *text) {
    qc_checkpoint *checkpoint = inspect_path(path);
    expect_problems(checkpoint, codes, text, 0);
    qc_checkpoint_close(checkpoint);
}

START_TEST(a_large_vocabulary_is_ordinary_and_other_keys_become_text) {
    static const struct {
        uint32_t type, bytes;
        uint64_t bits;
        const char *text;
    } values[] = {{0, 1, 255, "255"},
                  {1, 1, 255, "-1"},
                  {3, 2, 0xfffe, "-2"},
                  {5, 4, 0xfffffffd, "-3"},
                  {6, 4, 0x3fc00000, "1.5"},
                  {7, 1, 2, "true"},
                  {10, 8, 1ULL << 40, "1099511627776"},
                  {11, 8, UINT64_MAX, "-1"},
                  {12, 8, 0xc004000000000000, "-2.5"}};
    const uint64_t tokens = 250000;
    const uint64_t template_bytes = 100000;
    enter_scratch_folder();
    begin_file("m.gguf", 0, LENGTH(values) + 2);
    put_key("tokenizer.ggml.tokens", ARRAY, STRING, 4);
    put(tokens, 8);
    for (uint64_t i = 0; i < tokens; i++) {
        put_string(&"token"[i % 5]);
    }
    put_string("tokenizer.chat_template");
    put(STRING, 4);
    put_string(pool_print(&memory, "%*s", (int)template_bytes, ""));
    for (size_t i = 0; i < LENGTH(values); i++) {
        put_key(pool_print(&memory, "%zu", i), values[i].type, values[i].bits, values[i].bytes);
    }
    end_file(0);
    qc_checkpoint *checkpoint = open_sound("m.gguf");
    for (size_t i = 0; i < LENGTH(values); i++) {
        ck_assert_str_eq(qc_checkpoint_metadata(checkpoint, pool_print(&memory, "%zu", i)),
                         values[i].text);
    }
    ck_assert_int_eq(strlen(qc_checkpoint_metadata(checkpoint, "tokenizer.chat_template")),
                     template_bytes);
    qc_checkpoint_close(checkpoint);
}
END_TEST

START_TEST(headers_past_the_limits_are_refused_unread) {
    const int64_t room = 1LL << 30;
    enter_scratch_folder();
    begin_file("m.gguf", 1000001, 0);
    end_file(room);
    expect_verdict("m.gguf", "past-limit", "1000001 tensors");
    begin_file("m.gguf", 0, 100001);
    end_file(room);
    expect_verdict("m.gguf", "past-limit", "100001 keys");
    begin_file("m.gguf", 0, 1);
    put_key("tokens", ARRAY, STRING, 4);
    put(room / 8, 8);
    end_file(room);
    expect_verdict("m.gguf", "past-limit", "100000000 bytes, at the key tokens");
}
END_TEST

START_TEST(keys_and_values_are_held_to_what_llama_cpp_takes) {
    static const struct {
        const char *key;
        uint32_t type;
        const char *code, *cause;
    } cases[] = {{"", U32, "bad-header", "empty name"},
                 {"a", 13, "bad-header", "unknown type of value 13, at the key a"},
                 {"general.alignment", I32, "bad-header", "is i32, but must be u32"},
                 {"split.count", U32, "bad-header", "must be u16"},
                 {"split.count", U16, "bad-split", "lacks split.no"}};
    enter_scratch_folder();
    for (size_t i = 0; i < LENGTH(cases); i++) {
        begin_file("m.gguf", 0, 1);
        put_key(cases[i].key, cases[i].type, 2, 4);
        end_file(ALIGNMENT);
        expect_verdict("m.gguf", cases[i].code, cases[i].cause);
    }
    begin_file("m.gguf", 1, 0);
    put_matrix("norm", 1, 2, TYPE_F32);
    put_padding();
    put(0xff80000000000000, 8);
    end_file(0);
    expect_verdict("m.gguf", "not-finite", "norm: the value at index 1");
    begin_file("m.gguf", 1, 0);
    put_matrix("w", 1ULL << 31, 1ULL << 31, TYPE_F32);
    end_file(0);
    expect_verdict("m.gguf", "bad-header", "counted in bytes");
}
END_TEST

/* Its blocks differ, so that a piece in the wrong place shows. */
START_TEST(a_tensor_of_several_pieces_is_decoded_whole) {
    const int64_t rows = 2200;
    const int64_t columns = 32 * 31;
    const uint16_t one = 0x3c00;
    enter_scratch_folder();
    begin_file("m.gguf", 1, 0);
    put_matrix("token_embd.weight", rows, columns, TYPE_Q8_0);
    put_padding();
    for (int64_t block = 0; block < rows * columns / 32; block++) {
        uint8_t bytes[Q8_0_BYTES];
        memset(bytes, (int)(block % 127), sizeof bytes);
        fwrite(memcpy(bytes, &one, sizeof one), sizeof bytes, 1, made);
    }
    end_file(0);
    dequantize_to_out("m.gguf");
    qc_tensor weight = tensor_in("out", "token_embd.weight");
    int64_t wrong = 0;
    for (int64_t i = 0; i < rows * columns; i++) {
        wrong += tensor_float(&weight, i) != (float)(i / 32 % 127);
    }
    ck_assert_int_eq(wrong, 0);
    qc_tensor_free(&weight);
}
END_TEST

START_TEST(gguf_is_never_saved) {
    qc_error error;
    qc_loaded_layer layer;
    qc_checkpoint *checkpoint = open_sound(gguf_path("pure-q4_0.gguf"));
    enter_scratch_folder();
    ASSERT_OK(qc_checkpoint_load_layer(checkpoint, 0, &layer, &error));
    qc_destination out = {.path = "out"};
    ASSERT_STATUS(
        qc_checkpoint_save(&(qc_save_contents){.layers = &layer, .layer_count = 1}, &out, &error),
        QC_ERROR_UNSUPPORTED);
    ASSERT_STATUS(qc_checkpoint_save(&(qc_save_contents){.source = checkpoint}, &out, &error),
                  QC_ERROR_UNSUPPORTED);
    qc_loaded_layer_free(&layer);
    qc_checkpoint_close(checkpoint);
}
END_TEST

int main(void) {
    return RUN_TESTS(each_file_gets_the_verdict_of_llama_cpp, dequantize_gives_the_bits_of_libggml,
                     every_type_is_sized_and_named_and_only_ours_are_layers, each_expert_is_a_layer,
                     a_large_vocabulary_is_ordinary_and_other_keys_become_text,
                     headers_past_the_limits_are_refused_unread,
                     keys_and_values_are_held_to_what_llama_cpp_takes,
                     a_tensor_of_several_pieces_is_decoded_whole, gguf_is_never_saved);
}
