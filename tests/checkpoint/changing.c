/* An input that changes while it is read fails whatever reads it. */
#include "tests/checkpoint/sample.h"

#include <fcntl.h>
#include <quantcheck/runtime.h>
#include <quantcheck/verify.h>
#include <sys/stat.h>
#include <unistd.h>

#define SHARD "in/model-00002-of-00002.safetensors"

static qc_error error;

/* Older kernels give two writes the same time if they fall in one clock tick. */
static void let_the_clock_tick(void) {
    usleep(10000);
}

static void write_model(void) {
    sample made = sample_make("gptq-8bit-sharded", (edit[MAX_EDITS]){WRITE("vocab.txt", "a b")});
    sample_save(&made, "in");
    pool_free(&made.memory);
    let_the_clock_tick();
}

/* As `cp -p` does: the inode, the size and the modification time stay. */
static void rewrite(const char *path) {
    struct stat facts;
    int file = open(path, O_RDWR);
    char last = 0;
    ck_assert(fstat(file, &facts) == 0 && pread(file, &last, 1, facts.st_size - 1) == 1);
    last = last == ' ' ? '\n' : ' ';
    ck_assert_int_eq(pwrite(file, &last, 1, facts.st_size - 1), 1);
    ck_assert_int_eq(futimens(file, (struct timespec[]){facts.st_atim, facts.st_mtim}), 0);
    close(file);
}

static void replace(const char *path) {
    ck_assert_int_eq(close(creat("other", 0666)), 0);
    ck_assert_int_eq(rename("other", path), 0);
}

static void delete_file(const char *path) {
    ck_assert_int_eq(unlink(path), 0);
}

typedef struct change {
    void (*apply)(const char *path);
    const char *path;
    const char *moment; /* part of a progress report; NULL for the first */
    bool done;
} change;

static bool change_once(void *context, int64_t done, int64_t total, const char *what) {
    (void)done, (void)total;
    change *self = context;
    if (!self->done && (!self->moment || strstr(what, self->moment))) {
        self->apply(self->path);
        self->done = true;
    }
    return true;
}

START_TEST(a_conversion_fails_and_writes_nothing) {
    static const char *const paths[] = {SHARD, "in/model.safetensors.index.json", "in/config.json",
                                        "in/quantize_config.json", "in/vocab.txt"};
    static const char *const moments[] = {"vocab.txt", "finishing"};
    void (*const ways[])(const char *) = {rewrite, replace, delete_file};
    enter_scratch_folder();
    for (size_t path = 0; path < LENGTH(paths); path++) {
        for (size_t i = 0; i < LENGTH(ways) * LENGTH(moments); i++) {
            write_model();
            change planned = {ways[i % LENGTH(ways)], paths[path],
                              .moment = moments[i / LENGTH(ways)]};
            qc_destination out = {"out", .progress = {change_once, &planned}};
            qc_conversion *report = NULL;
            ASSERT_STATUS(
                qc_checkpoint_dequantize("in", &(qc_dequantize_options){0}, &out, &report, &error),
                QC_ERROR_IO);
            ASSERT_CONTAINS(error.message, paths[path]);
            ck_assert(access("out", F_OK) != 0 && access(".out.partial", F_OK) != 0);
        }
    }
}
END_TEST

START_TEST(inspecting_fails) {
    static const char *const paths[] = {SHARD, "in/config.json"};
    enter_scratch_folder();
    for (size_t i = 0; i < LENGTH(paths); i++) {
        write_model();
        qc_inspect_options options = {
            .progress = {change_once, &(change){rewrite, .path = paths[i]}}};
        qc_checkpoint *checkpoint = NULL;
        ASSERT_STATUS(qc_checkpoint_inspect("in", &options, &checkpoint, &error), QC_ERROR_IO);
        ASSERT_CONTAINS(error.message, "changed while");
    }
}
END_TEST

START_TEST(verifying_fails) {
    enter_scratch_folder();
    write_model();
    qc_verify_options options = {.backend = qc_reference(),
                                 .op = "gemm",
                                 .checkpoint = "in",
                                 .progress = {change_once, &(change){rewrite, .path = SHARD}}};
    qc_report *report = NULL;
    ASSERT_STATUS(qc_verify(&options, &report, &error), QC_ERROR_IO);
    ASSERT_CONTAINS(error.message, "changed while");
}
END_TEST

START_TEST(an_open_checkpoint_gives_its_own_data_or_none) {
    enter_scratch_folder();
    write_model();
    qc_checkpoint *checkpoint = NULL;
    ASSERT_OK(qc_checkpoint_open("in", &checkpoint, &error));
    const char *name = qc_checkpoint_tensor_at(checkpoint, 0)->name;
    char path[64];
    snprintf(path, sizeof path, "in/%s", qc_checkpoint_tensor_at(checkpoint, 0)->file);
    qc_tensor tensor;
    ck_assert_int_eq(link(path, "backup"), 0);
    ASSERT_OK(qc_checkpoint_load_tensor(checkpoint, name, &tensor, &error));
    qc_tensor_free(&tensor);
    delete_file("backup");
    rewrite(path);
    ASSERT_STATUS(qc_checkpoint_load_tensor(checkpoint, name, &tensor, &error), QC_ERROR_IO);
    qc_checkpoint_close(checkpoint);
}
END_TEST

START_TEST(a_model_is_saved_with_the_files_that_it_was_loaded_with) {
    enter_scratch_folder();
    write_model();
    qc_model *model = NULL;
    ASSERT_OK(qc_model_load("in", NULL, &model, &error));
    ck_assert(mkdir("elsewhere", 0777) == 0 && chdir("elsewhere") == 0);
    ASSERT_OK(qc_model_save(model, "../out", &error));
    ck_assert(chdir("..") == 0 && access("out/vocab.txt", F_OK) == 0);
    rewrite("in/config.json");
    ASSERT_STATUS(qc_model_save(model, "second", &error), QC_ERROR_IO);
    ASSERT_CONTAINS(error.message, "config.json");
    ck_assert_int_ne(access("second", F_OK), 0);
    qc_model_free(model);
}
END_TEST

int main(void) {
    return RUN_TESTS(a_conversion_fails_and_writes_nothing, inspecting_fails, verifying_fails,
                     an_open_checkpoint_gives_its_own_data_or_none,
                     a_model_is_saved_with_the_files_that_it_was_loaded_with);
}
