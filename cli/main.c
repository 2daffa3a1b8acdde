#include "cli/cli.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <quantcheck/bench.h>
#include <stdlib.h>
#include <unistd.h>

static const struct {
    const char *name;
    int (*run)(int argc, char **argv);
    const char *summary;
} commands[] = {
    {"verify", command_verify, "check a plug-in's kernels, or our own"},
    {"vectors", command_vectors, "run the golden vectors"},
    {"inspect", command_inspect, "list a checkpoint's layers and problems"},
    {"quantize", command_quantize, "write a quantized checkpoint"},
    {"dequantize", command_dequantize, "write a dense checkpoint"},
    {"compare", command_compare, "find the layers in which two checkpoints differ"},
    {"bench", command_bench, "verify, then time beside the dense product"},
};
enum {
    COMMAND_COUNT = sizeof commands / sizeof commands[0]
};

static void print_help(FILE *stream) {
    fputs("usage: quantcheck COMMAND [OPTION]...\n\n"
          "Says whether a low-bit GEMM kernel is right and, if not, where and why.\n\n",
          stream);
    for (int i = 0; i < COMMAND_COUNT; i++) {
        fprintf(stream, "  %-12s%s\n", commands[i].name, commands[i].summary);
    }
    fputs("\nEvery command takes --help and --json. 'quantcheck --version' prints the version,\n"
          "and 'quantcheck --prefix' the folder that holds the installed include/ and lib/.\n"
          "Exit status: 0 all is well, 1 the kernel or file is at fault, 2 the call is wrong or\n"
          "could not run.\n\n"
          "example:\n  quantcheck verify ./my_kernel.so\n",
          stream);
}

static int print_prefix(void) {
    char self[PATH_MAX];
    if (!realpath("/proc/self/exe", self)) {
        perror("quantcheck: cannot find its own file through /proc/self/exe");
        return EXIT_USAGE;
    }
    puts(dirname(dirname(self)));
    return EXIT_SUCCESS;
}

static int run(int argc, char **argv) {
    if (argc < 2) {
        print_help(stderr);
        return EXIT_USAGE;
    }
    if (argc == 3 && strcmp(argv[1], "help") == 0) {
        argv[1] = argv[2];
        argv[2] = "--help";
    }
    const char *name = argv[1];
    if (strcmp(name, "--help") == 0 || strcmp(name, "-h") == 0 || strcmp(name, "help") == 0) {
        print_help(stdout);
        return EXIT_SUCCESS;
    }
    if (strcmp(name, "--version") == 0) {
        printf("quantcheck %s\n", qc_version());
        return EXIT_SUCCESS;
    }
    if (strcmp(name, "--prefix") == 0) {
        return print_prefix();
    }
    for (int i = 0; i < COMMAND_COUNT; i++) {
        if (strcmp(name, commands[i].name) == 0) {
            cli_begin(argc - 1, argv + 1);
            return commands[i].run(argc - 1, argv + 1);
        }
    }
    argv[0] = "";
    cli_begin(argc, argv);
    if (*name == '-') {
        cli_usage("give the command first, and then options such as %s", name);
    }
    cli_usage("unknown command '%s'", name);
}

/* OpenBLAS chooses its kernels as it loads, and its slowest on a processor newer than itself. */
static void restart_with_better_blas(char **argv) {
    const char *core = qc_bench_better_blas_core();
    char self[PATH_MAX]; /* run through the link, the process would be called "exe" */
    if (core && realpath("/proc/self/exe", self) && setenv("OPENBLAS_CORETYPE", core, 0) == 0) {
        execv(self, argv);
        unsetenv("OPENBLAS_CORETYPE");
    }
}

/* Otherwise the next file to be opened would take a closed stream's number, and its text. */
static bool open_closed_streams(void) {
    for (int stream = STDIN_FILENO; stream <= STDERR_FILENO; stream++) {
        if (fcntl(stream, F_GETFD) < 0 && open("/dev/null", O_RDWR) != stream) {
            return false;
        }
    }
    return true;
}

int main(int argc, char **argv) {
    if (!open_closed_streams()) {
        perror("quantcheck: cannot open /dev/null in place of a closed stream");
        return EXIT_USAGE;
    }
    restart_with_better_blas(argv);
    int exit_status = run(argc, argv);
    if (fflush(stdout) != 0 || ferror(stdout)) {
        fprintf(stderr, "quantcheck: cannot write the output: %s; send it somewhere else\n",
                strerror(errno));
        exit_status = EXIT_USAGE;
    }
    cli_progress_finish();
    return exit_status;
}
