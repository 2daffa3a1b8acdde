/* What the commands share: options, errors, progress and Ctrl-C. */
#ifndef CLI_CLI_H
#define CLI_CLI_H

#include <getopt.h>
#include <quantcheck/verify.h>

enum {
    EXIT_FAULT = 1,
    EXIT_USAGE = 2
};

/* Each takes its own name as argv[0], and returns the exit status. */
int command_verify(int argc, char **argv);
int command_vectors(int argc, char **argv);
int command_inspect(int argc, char **argv);
int command_quantize(int argc, char **argv);
int command_dequantize(int argc, char **argv);
int command_compare(int argc, char **argv);
int command_bench(int argc, char **argv);

/* Notes the command's name and whether --json is among its arguments. */
void cli_begin(int argc, char **argv);
bool cli_json(void);
bool cli_colour(void);

/* Ends a table of long options. Others' values must not be 'h', 'j', ':' or '?'. */
#define COMMON_OPTIONS                                                                             \
    {"help", no_argument, NULL, 'h'}, {"json", no_argument, NULL, 'j'}, {                          \
        NULL, 0, NULL, 0                                                                           \
    }

/* getopt_long, ending with -1. It deals with --json, and exits after --help or a bad option. */
int cli_next_option(int argc, char **argv, const struct option *options, const char *help);

/* Both report on stderr, and as an object on stdout under --json. cli_error returns `exit_status`;
 * cli_usage points to --help and exits with EXIT_USAGE. */
int cli_error(int exit_status, qc_status status, const qc_error *error);
__attribute__((format(printf, 1, 2))) _Noreturn void cli_usage(const char *format, ...);

/* Each parses an option's value, or calls cli_usage. */
int64_t cli_integer(const char *option, const char *text, int64_t least, int64_t most);
static inline int32_t cli_count(const char *option, const char *text) {
    return (int32_t)cli_integer(option, text, 1, INT32_MAX);
}
enum {
    CLI_MOST_REQUIREMENTS = 32
};
/* The texts of --require. It starts as zeros, and ends in NULL. */
typedef struct cli_requirements {
    const char *texts[CLI_MOST_REQUIREMENTS + 1];
    int count;
} cli_requirements;
const char *const *cli_add_requirement(cli_requirements *list, const char *text);
uint64_t cli_seed(const char *text);
double cli_seconds(const char *option, const char *text);
qc_shape cli_shape(const char *text);
qc_dtype cli_float_dtype(const char *option, const char *text);

/* Shows progress on stderr if that is a terminal. SIGINT, SIGTERM and SIGHUP cancel the work. */
qc_progress cli_progress(void);
/* Erases the progress line. Call it before printing results. */
void cli_progress_clear(void);
/* If a signal cancelled the work, dies of it, as the shell expects. */
void cli_progress_finish(void);

/* Prints and frees a rendered report, and returns `exit_status`; NULL is an error. */
int cli_print(char *report, int exit_status);

#endif
