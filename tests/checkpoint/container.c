/* The safetensors container and the shard index. */
#include "base/fork.h"
#include "base/json.h"
#include "base/tensor.h"
#include "checkpoint/safetensors.h"
#include "tests/checkpoint/sample.h"

#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define BYTE "{'dtype':'U8','shape':[1],'data_offsets':[0,1]}"
#define EMPTY "{'dtype':'U8','shape':[0],'data_offsets':[0,0]}"
#define INDEX "model.safetensors.index.json"
#define SHARD_1 "model-00001-of-00002.safetensors"
#define SHARD_2 "model-00002-of-00002.safetensors"

static const struct {
    const char *file, *code, *text;
} broken_files[] = {
    {"bad-empty", "truncated-header", "empty"},
    {"bad-truncated-length", "truncated-header", "too short"},
    {"bad-truncated-header", "truncated-header", "inside the header"},
    {"bad-truncated-data", "truncated-data", "40 bytes"},
    {"bad-all-zeros", "truncated-header", "header is empty"},
    {"bad-lfs-pointer", "lfs-pointer", "Git LFS"},
    {"bad-html-page", "web-page", "HTML"},
    {"bad-zip", "not-safetensors", "zip"},
    {"bad-pickle", "not-safetensors", "pickle"},
    {"bad-gguf", "not-safetensors", "GGUF"},
    {"bad-trailing-bytes", "bad-header", "extra bytes"},
    {"bad-overlap", "bad-header", "overlaps"},
    {"bad-hole", "bad-header", "gap"},
    {"bad-shape-size-mismatch", "bad-header", "disagrees"},
    {"bad-shape-overflow", "bad-header", "overflows"},
    {"bad-unknown-dtype", "unknown-dtype", "I4"},
    {"bad-metadata-not-string", "bad-header", "not a string"},
};

START_TEST(example_files_get_their_verdicts) {
    pool memory = {0};
    cJSON *expected = cJSON_Parse(text_of(&memory, fixture_path("files/expected.json")));
    size_t broken = 0;
    for (const cJSON *file = expected->child; file; file = file->next) {
        qc_checkpoint *checkpoint = NULL;
        qc_error error;
        const char *path = fixture_path(pool_print(&memory, "files/%s", file->string));
        ASSERT_OK(qc_checkpoint_inspect(path, NULL, &checkpoint, &error));
        if (cJSON_IsTrue(json_member(file, "valid"))) {
            expect_problems(checkpoint, "", NULL, 0);
            ck_assert_int_eq(qc_checkpoint_summarize(checkpoint).tensors,
                             json_member(file, "tensors")->valueint);
        } else {
            ASSERT_CONTAINS(file->string, broken_files[broken].file);
            expect_problems(checkpoint, broken_files[broken].code, broken_files[broken].text,
                            broken);
            broken++;
        }
        qc_checkpoint_close(checkpoint);
    }
    ck_assert_uint_eq(broken, LENGTH(broken_files));
    cJSON_Delete(expected);
    pool_free(&memory);
}
END_TEST

START_TEST(headers_are_strict_json) {
    static const char *const refused[] = {
        "\xef\xbb\xbf{'a':" BYTE "}",
        "{'a':" BYTE "}x",
        "{'a':" BYTE "}\x01",
        "{'a':" BYTE ",}",
        "{'a':" BYTE,
        "{'a' " BYTE "}",
        "[" BYTE "]",
        "{'a",
        "{'\xff':" BYTE "}",
        "{'\xc0\x80':" BYTE "}",
        "{'a\tb':" BYTE "}",
        "{'\\uZZZZ':" BYTE "}",
        "{'\\x':" BYTE "}",
        "{'\\ud800':" BYTE "}",
        "{'a':{'dtype':'U8','shape':[1.0],'data_offsets':[0,1]}}",
        "{'a':{'dtype':'U8','shape':[1e0],'data_offsets':[0,1]}}",
        "{'a':{'dtype':'U8','shape':[01],'data_offsets':[0,1]}}",
        "{'a':{'dtype':'U8','shape':[-1],'data_offsets':[0,1]}}",
        "{'a':{'dtype':'U8','shape':['1'],'data_offsets':[0,1]}}",
        "{'a':{'dtype':'U8','shape':[18446744073709551617],'data_offsets':[0,1]}}",
        "{'a':{'dtype':'U8','shape':[1],'data_offsets':[0,1,1]}}",
        "{'a':{'dtype':'U8','shape':[1],'data_offsets':[1,0]}}",
        "{'a':{'dtype':'U8','shape':[1]}}",
        "{'a':{'DTYPE':'U8','shape':[1],'data_offsets':[0,1]}}",
        "{'a':{'dtype':8,'shape':[1],'data_offsets':[0,1]}}",
        "{'a':{'dtype':'U8','dtype':'U8','shape':[1],'data_offsets':[0,1]}}",
        "{'a':{'dtype':'U8','shape':[1],'data_offsets':[0,1],'x':NaN}}",
        "{'a':{'dtype':'F4','shape':[1],'data_offsets':[0,1]}}",
        "{'a':" BYTE ",'b':" BYTE "}",
        "{'__metadata__':{},'__metadata__':{},'a':" BYTE "}",
        "{'__metadata__':[],'a':" BYTE "}",
    };
    for (size_t i = 0; i < LENGTH(refused); i++) {
        sample made = sample_make(NULL, (edit[MAX_EDITS]){HEADER(refused[i], "00")});
        qc_checkpoint *checkpoint = sample_inspect(&made);
        expect_problems(checkpoint, "bad-header", NULL, i);
        qc_checkpoint_close(checkpoint);
        pool_free(&made.memory);
    }
}
END_TEST

START_TEST(odd_but_legal_headers_are_read) {
    static const verdict cases[] = {
        {NULL, {HEADER(" \n{'a':" BYTE "}\t\r\n", "00")}, "", NULL},
        {NULL, {HEADER("{'':" BYTE "}", "00")}, "", NULL},
        {NULL, {HEADER("{'a\\u0000b':" BYTE ",'a':" EMPTY "}", "00")}, "", NULL},
        {NULL,
         {HEADER("{'a':{'x':[{'y':-1.5e+3},true,false,null],'d\\u0074ype':'U8','shape':[],"
                 "'data_offsets':[0,1]}}",
                 "00")},
         "",
         NULL},
        {NULL, {HEADER("{'a':" EMPTY ",'a':" BYTE "}", "00")}, "duplicate-name", "last"},
        {NULL,
         {HEADER("{'a':" BYTE ",'a':" EMPTY "}", "00")},
         "duplicate-name bad-header",
         "extra"},
        {NULL,
         {HEADER("{'a':{'dtype':'U8','shape':[9007199254740993],"
                 "'data_offsets':[0,9007199254740993]}}",
                 "")},
         "truncated-data",
         "9007199254740993 bytes"},
        {NULL, {WRITE(MODEL, "\x89HDF\r\n\x1a\n....")}, "not-safetensors", "HDF5"},
        {NULL, {WRITE(MODEL, "Entry not found")}, "unknown-file", "does not look like"},
    };
    EXPECT_VERDICTS(cases);
}
END_TEST

START_TEST(names_and_metadata_survive_writing) {
    enter_scratch_folder();
    int32_t words[] = {1, -2};
    uint8_t byte = 7;
    const qc_argument tensors[] = {
        {"a\xc0\x80\"\\\n\xf0\x9d\x91\xa4", vector_view(&byte, QC_U8, 1)},
        {"b", matrix_view(words, QC_I32, 1, 2)}};
    const qc_metadata metadata[] = {{"k", "v\t"}, {"other", ""}};
    qc_error error;
    ASSERT_OK(qc_safetensors_write("t", tensors, 2, metadata, 2, &error));
    pool memory = {0};
    ck_assert_str_eq(
        text_of(&memory, "t") + 8,
        "{\"__metadata__\":{\"k\":\"v\\u0009\",\"other\":\"\"},\"b\":{\"dtype\":\"I32\","
        "\"shape\":[1,2],\"data_offsets\":[0,8]},\"a\\u0000\\\"\\\\\\u000a\xf0\x9d\x91"
        "\xa4\":{\"dtype\":\"U8\",\"shape\":[1],\"data_offsets\":[8,9]}}      \1");
    ck_assert_int_eq(text_of(&memory, "t")[0] % 8, 0);
    qc_checkpoint *checkpoint = NULL;
    qc_tensor loaded;
    ASSERT_OK(qc_checkpoint_open("t", &checkpoint, &error));
    ck_assert_str_eq(qc_checkpoint_metadata(checkpoint, "k"), "v\t");
    ck_assert_ptr_null(qc_checkpoint_metadata(checkpoint, "K"));
    ASSERT_OK(qc_checkpoint_load_tensor(checkpoint, tensors[0].name, &loaded, &error));
    ck_assert_int_eq(*(uint8_t *)loaded.data, 7);
    qc_tensor_free(&loaded);
    ASSERT_STATUS(qc_checkpoint_load_tensor(checkpoint, "a", &loaded, &error), QC_ERROR_VALUE);
    qc_checkpoint_close(checkpoint);
    pool_free(&memory);
}
END_TEST

START_TEST(writer_refuses_what_no_reader_would_take) {
    enter_scratch_folder();
    uint8_t bytes[4] = {0};
    qc_tensor byte = vector_view(bytes, QC_U8, 1);
    qc_tensor strided = matrix_view(bytes, QC_U8, 2, 1);
    strided.row_stride = 2;
    const qc_argument twice[] = {{"a", byte}, {"a", byte}};
    qc_error error;
    ASSERT_STATUS(qc_safetensors_write("t", twice, 2, NULL, 0, &error), QC_ERROR_VALUE);
    ASSERT_STATUS(qc_safetensors_write("t", &(qc_argument){"\xff", byte}, 1, NULL, 0, &error),
                  QC_ERROR_VALUE);
    ASSERT_STATUS(qc_safetensors_write("t", &(qc_argument){"a", strided}, 1, NULL, 0, &error),
                  QC_ERROR_SHAPE);
    ASSERT_STATUS(qc_safetensors_write("no/t", twice, 1, NULL, 0, &error), QC_ERROR_IO);
    qc_checkpoint *checkpoint = NULL;
    ASSERT_STATUS(qc_checkpoint_open("t", &checkpoint, &error), QC_ERROR_IO);
}
END_TEST

static const char *repeated(pool *memory, const char *text, size_t times) {
    char *all = pool_allocate(memory, times * strlen(text) + 1, 1);
    for (char *end = all; times > 0; times--) {
        end = stpcpy(end, text);
    }
    return all;
}

START_TEST(rank_and_nesting_stop_at_their_limits) {
    pool memory = {0};
    for (size_t past = 0; past < 2; past++) {
        const char *ranked =
            pool_print(&memory, "{'a':{'dtype':'U8','shape':[1%s],'data_offsets':[0,1]}}",
                       repeated(&memory, ",1", 63 + past));
        const char *nested =
            pool_print(&memory, "{'a':{'x':%s%s,'dtype':'U8','shape':[],'data_offsets':[0,1]}}",
                       repeated(&memory, "[", 126 + past), repeated(&memory, "]", 126 + past));
        const char *codes = past ? "past-limit" : "";
        const verdict cases[] = {
            {NULL, {HEADER(ranked, "00")}, codes, NULL},
            {NULL, {HEADER(nested, "00")}, codes, NULL},
            {NULL, {HEADER("{}", ""), WRITE("config.json", nested)}, codes, NULL}};
        EXPECT_VERDICTS(cases);
    }
    pool_free(&memory);
}
END_TEST

START_TEST(counts_stop_at_their_limits) {
    pool memory = {0};
    const char *tensors =
        pool_print(&memory, "{%s}", repeated(&memory, "'':" EMPTY ",", MAX_TENSORS + 1));
    const char *values = pool_print(&memory, "{'a':[%s0]}", repeated(&memory, "0,", 4000000));
    const char *entries =
        pool_print(&memory, "{'weight_map':{%s}}", repeated(&memory, "'':'',", MAX_TENSORS + 1));
    const verdict cases[] = {
        {NULL, {HEADER(tensors, "")}, "past-limit", "1000000 tensors"},
        {NULL, {WRITE(INDEX, entries)}, "past-limit", "1000000 tensors"},
        {NULL, {HEADER("{}", ""), WRITE("config.json", values)}, "past-limit", "values"}};
    EXPECT_VERDICTS(cases);
    problem_log log = {0};
    uint64_t prefix[PREFIX_BYTES / 8] = {MAX_HEADER_BYTES, '{'};
    ck_assert_uint_eq(safetensors_header_size(&log, "f", (uint8_t *)prefix, INT64_MAX), prefix[0]);
    prefix[0]++;
    ck_assert_uint_eq(safetensors_header_size(&log, "f", (uint8_t *)prefix, INT64_MAX), 0);
    ck_assert_str_eq(log.found.items[0].code, "past-limit");
    pool_free(&log.memory);
    pool_free(&memory);
}
END_TEST

START_TEST(index_and_shards_must_agree) {
    static const char *const sharded = "gptq-8bit-sharded";
    const verdict cases[] = {
        {sharded, {REMOVE(SHARD_2)}, "missing-shard", SHARD_2},
        {sharded,
         {WRITE(SHARD_1, "version https://git-lfs.github.com/spec/v1\n")},
         "lfs-pointer",
         SHARD_1},
        {sharded, {REMOVE(INDEX)}, "missing-file", "index"},
        {sharded, {TENSORS("old.safetensors", "a U8 [1] 00")}, "stray-file", "old"},
        {sharded, {RESAVE(INDEX)}, "", NULL},
        {sharded, {REPLACE(INDEX, ": 'model-0", ": './model-0")}, "", NULL},
        {sharded,
         {REPLACE(INDEX, ": 'model-0", ": '../model-0")},
         "outside-folder unlisted-tensor",
         "../"},
        {sharded,
         {REPLACE(INDEX, ": 'model-0", ": '/model-0")},
         "outside-folder unlisted-tensor",
         NULL},
        {sharded,
         {REPLACE(INDEX, "lm_head.weight", "other")},
         "unlisted-tensor index-mismatch",
         "other"},
        {sharded, {REPLACE(INDEX, "weight_map", "map")}, "bad-index", NULL},
        {sharded, {WRITE(INDEX, "{'weight_map':\n{'a':1}}")}, "bad-json", "line 2, column 6"},
        {NULL,
         {TENSORS("x", "a U8 [1] 00; c U8 [1] 00"), TENSORS("y", "b U8 [1] 00; c U8 [1] 00"),
          WRITE(INDEX, "{'weight_map':{'a':'y','a':'x','b':'y'}}")},
         "duplicate-name unlisted-tensor index-mismatch",
         "has it too"},
        {NULL, {TENSORS("a.safetensors", ""), TENSORS("b.safetensors", "")}, "no-weights", "2 "},
        {NULL, {WRITE("config.json", "{}")}, "no-weights", NULL},
        {NULL, {WRITE("pytorch_model.bin", "PK")}, "not-safetensors", ".bin"},
    };
    EXPECT_VERDICTS(cases);
}
END_TEST

START_TEST(index_decides_between_two_copies) {
    sample made =
        sample_make(NULL, (edit[MAX_EDITS]){TENSORS("x", "a U8 [1] 01; b U8 [1] 02"),
                                            TENSORS("y", "b U8 [1] 03"),
                                            WRITE(INDEX, "{'weight_map':{'a':'x','b':'y'}}")});
    qc_checkpoint *checkpoint = sample_inspect(&made);
    qc_tensor loaded;
    qc_error error;
    ASSERT_OK(qc_checkpoint_load_tensor(checkpoint, "b", &loaded, &error));
    ck_assert_int_eq(*(uint8_t *)loaded.data, 3);
    qc_tensor_free(&loaded);
    qc_checkpoint_close(checkpoint);
    pool_free(&made.memory);
}
END_TEST

#define DIFFUSERS "diffusion_pytorch_model.safetensors"
#define MAP_TO(file) "{'weight_map':{'old':'" file "'}}"

START_TEST(the_weights_are_those_that_the_loader_takes) {
    const edit wanted = TENSORS(MODEL, "wanted U8 [1] 00");
    const edit old_shard = TENSORS(SHARD_1, "old U8 [1] 00");
    const edit for_diffusers = TENSORS(DIFFUSERS, "wanted U8 [1] 00");
    const struct {
        edit edits[MAX_EDITS];
        const char *codes;
        bool is_read;
    } cases[] = {
        {{wanted, WRITE(INDEX, MAP_TO(SHARD_1))}, "stale-index", true},
        {{for_diffusers, WRITE(DIFFUSERS ".index.json", MAP_TO("gone"))}, "stale-index", true},
        {{TENSORS("x.safetensors", "wanted U8 [1] 00"),
          WRITE("x.safetensors.index.json", MAP_TO("gone"))},
         "stale-index",
         true},
        {{wanted, old_shard, WRITE(INDEX, MAP_TO(SHARD_1))}, "ambiguous-weights", false},
        {{wanted, old_shard, WRITE(INDEX, "{'weight_map':{'old':'" SHARD_1 "','b':'gone'}}")},
         "ambiguous-weights",
         false},
        {{wanted, WRITE(INDEX, "{'weight_map':{'wanted':'" MODEL "'}}")}, "", true},
        {{wanted, old_shard}, "stray-file", true},
        {{wanted, TENSORS(DIFFUSERS, "old U8 [1] 00")}, "stray-file", true},
        {{TENSORS(MODEL, "old U8 [1] 00"), for_diffusers,
          WRITE("config.json", "{'_diffusers_version':'0.35.0'}")},
         "stray-file",
         true},
        {{TENSORS(MODEL, "old U8 [1] 00"), TENSORS("x.safetensors", "wanted U8 [1] 00"),
          WRITE("config.json", "{'transformers_weights':'x.safetensors'}")},
         "stray-file",
         true},
        {{wanted, WRITE("config.json", "{'transformers_weights':'gone.safetensors'}")}, "", true}};
    for (size_t i = 0; i < LENGTH(cases); i++) {
        sample made = sample_make(NULL, cases[i].edits);
        qc_checkpoint *checkpoint = sample_inspect(&made);
        expect_problems(checkpoint, cases[i].codes, NULL, i);
        const qc_stored_tensor *first = qc_checkpoint_tensor_at(checkpoint, 0);
        ck_assert_str_eq(first ? first->name : "none", cases[i].is_read ? "wanted" : "none");
        qc_checkpoint_close(checkpoint);
        pool_free(&made.memory);
    }
}
END_TEST

START_TEST(writer_replaces_only_a_safetensors_file) {
    enter_scratch_folder();
    sample made =
        sample_make(NULL, (edit[MAX_EDITS]){WRITE("notes", "my own notes"), WRITE("empty", "")});
    const char *unfinished = pool_print(&made.memory, "t.%d.partial", thread_id());
    sample_set(&made, unfinished, "mine", 4);
    sample_save(&made, ".");
    ck_assert_int_eq(mkfifo("pipe", 0600), 0);
    qc_error error;
    ASSERT_STATUS(qc_safetensors_write("notes", NULL, 0, NULL, 0, &error), QC_ERROR_STATE);
    ASSERT_STATUS(qc_safetensors_write("pipe", NULL, 0, NULL, 0, &error), QC_ERROR_STATE);
    ASSERT_OK(qc_safetensors_write("empty", NULL, 0, NULL, 0, &error));
    ASSERT_OK(qc_safetensors_write("t", NULL, 0, NULL, 0, &error));
    ck_assert_int_eq(chmod("t", 0600), 0);
    ASSERT_OK(qc_safetensors_write("t", NULL, 0, &(qc_metadata){"k", "new"}, 1, &error));
    ASSERT_CONTAINS(text_of(&made.memory, "t") + 8, "new");
    struct stat facts;
    ck_assert(stat("t", &facts) == 0 && (facts.st_mode & 0777) == 0600);
    ck_assert_str_eq(text_of(&made.memory, "notes"), "my own notes");
    ck_assert_str_eq(text_of(&made.memory, unfinished), "mine");
    pool_free(&made.memory);
}
END_TEST

int main(void) {
    return RUN_TESTS(
        example_files_get_their_verdicts, headers_are_strict_json, odd_but_legal_headers_are_read,
        names_and_metadata_survive_writing, writer_refuses_what_no_reader_would_take,
        rank_and_nesting_stop_at_their_limits, counts_stop_at_their_limits,
        index_and_shards_must_agree, index_decides_between_two_copies,
        the_weights_are_those_that_the_loader_takes, writer_replaces_only_a_safetensors_file);
}
