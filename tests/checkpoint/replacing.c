/* Replacing an output loses nothing, whenever the run is killed or a file is saved. */
#include "tests/checkpoint/sample.h"

#include <errno.h>
#include <signal.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

/* The linker's --wrap sends the library's calls here, and one of them is preceded by `event`. */
static int calls_until_event;
static void (*event)(void);
static bool can_exchange = true;

static void count_call(void) {
    if (--calls_until_event == 0) {
        event();
    }
}

#define WRAP(name, parameters, arguments)                                                          \
    int __real_##name parameters;                                                                  \
    int __wrap_##name parameters;                                                                  \
    int __wrap_##name parameters {                                                                 \
        count_call();                                                                              \
        return __real_##name arguments;                                                            \
    }

WRAP(rename, (const char *from, const char *to), (from, to))
WRAP(mkdir, (const char *path, mode_t mode), (path, mode))
WRAP(rmdir, (const char *path), (path))
WRAP(unlinkat, (int at, const char *path, int flags), (at, path, flags))
WRAP(fsync, (int descriptor), (descriptor))

int __real_renameat2(int from_at, const char *from, int to_at, const char *to, unsigned flags);
int __wrap_renameat2(int from_at, const char *from, int to_at, const char *to, unsigned flags);
int __wrap_renameat2(int from_at, const char *from, int to_at, const char *to, unsigned flags) {
    count_call();
    errno = EINVAL;
    return can_exchange ? __real_renameat2(from_at, from, to_at, to, flags) : -1;
}

static pool memory;
static qc_error error;

static void write_model(void) {
    enter_scratch_folder();
    sample made = sample_make(NULL, (edit[MAX_EDITS]){TENSORS(MODEL, "a.weight F16 [8,128] ~"),
                                                      WRITE("code/model.py", "pass")});
    sample_save(&made, "in");
    pool_free(&made.memory);
}

static qc_status convert(const char *format) {
    qc_conversion *report = NULL;
    qc_status status =
        qc_checkpoint_quantize("in", &(qc_quantize_options){.format = format},
                               &(qc_destination){"out", .replace = true}, &report, &error);
    qc_conversion_free(report);
    return status;
}

/* The format of the output, which must be whole. */
static const char *output_format(void) {
    qc_checkpoint *checkpoint = NULL;
    ASSERT_OK(qc_checkpoint_inspect("out", NULL, &checkpoint, &error));
    expect_problems(checkpoint, "", NULL, 0);
    const char *format = pool_print(&memory, "%s", qc_checkpoint_layer_at(checkpoint, 0)->format);
    qc_checkpoint_close(checkpoint);
    ck_assert_int_eq(access("out/code/model.py", F_OK), 0);
    ck_assert((access("out/dashq_config.json", F_OK) == 0) == (strcmp(format, "dashq") == 0));
    return format;
}

static void die(void) {
    raise(SIGKILL);
}

static bool is_killed_at(int step) {
    pid_t child = fork();
    if (child == 0) {
        calls_until_event = step;
        event = die;
        _exit(convert("sym4"));
    }
    int status = 0;
    ck_assert_int_eq(waitpid(child, &status, 0), child);
    ck_assert(status == 0 || (WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL));
    return status != 0;
}

START_TEST(a_kill_at_any_step_leaves_the_old_or_the_new_and_the_next_run_clears_up) {
    write_model();
    ASSERT_OK(convert("dashq"));
    int old = 0;
    int new = 0;
    for (int step = 1; is_killed_at(step); step++) {
        bool is_new = strcmp(output_format(), "sym4") == 0;
        new += is_new;
        old += !is_new;
        ASSERT_OK(convert("dashq"));
        ck_assert_msg(access(".out.partial", F_OK) != 0, "step %d", step);
    }
    ck_assert(old > 5 && new > 5);
    pool_free(&memory);
}
END_TEST

static const char *saved_path;

static void save_a_file(void) {
    FILE *file = fopen(saved_path, "w");
    ck_assert(file && fputs("mine", file) >= 0 && fclose(file) == 0);
}

START_TEST(a_file_saved_at_any_step_survives) {
    /* The last has the name and the size of one that was written. */
    static const char *const paths[] = {"out/notes.txt", "out/code/notes.txt", "out/code/model.py"};
    write_model();
    event = save_a_file;
    for (size_t i = 0; i < LENGTH(paths); i++) {
        saved_path = paths[i];
        int refusals = 0;
        for (int step = 1;; step++) {
            ASSERT_OK(convert("dashq"));
            /* Older kernels give two writes the same time if they fall in one clock tick. */
            usleep(i == 2 ? 10000 : 0);
            calls_until_event = step;
            qc_status status = convert("sym4");
            if (calls_until_event > 0) {
                calls_until_event = 0;
                break;
            }
            ck_assert_str_eq(text_of(&memory, saved_path), "mine");
            ck_assert_str_eq(output_format(), status == QC_OK ? "sym4" : "dashq");
            if (status != QC_OK) {
                ASSERT_STATUS(status, QC_ERROR_STATE);
                ASSERT_CONTAINS(error.message, saved_path + strlen("out/"));
                refusals++;
            }
            ck_assert(access(".out.partial", F_OK) != 0 && unlink(saved_path) == 0);
        }
        ck_assert_int_gt(refusals, 5);
    }
    pool_free(&memory);
}
END_TEST

START_TEST(a_file_system_that_cannot_exchange_keeps_the_old_output) {
    write_model();
    can_exchange = false;
    ASSERT_OK(convert("dashq"));
    ASSERT_STATUS(convert("sym4"), QC_ERROR_IO);
    ASSERT_CONTAINS(error.message, "delete it yourself");
    ck_assert_str_eq(output_format(), "dashq");
    ck_assert_int_ne(access(".out.partial", F_OK), 0);
    can_exchange = true;
    pool_free(&memory);
}
END_TEST

int main(void) {
    return RUN_TESTS(a_kill_at_any_step_leaves_the_old_or_the_new_and_the_next_run_clears_up,
                     a_file_saved_at_any_step_survives,
                     a_file_system_that_cannot_exchange_keeps_the_old_output);
}
