#include "cli/cli.h"

#include <cJSON.h>
#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <unistd.h>

static const char *command = "";
static bool json;

void cli_begin(int argc, char **argv) {
    command = argv[0];
    for (int i = 1; i < argc && strcmp(argv[i], "--") != 0; i++) {
        json |= strcmp(argv[i], "--json") == 0;
    }
}

bool cli_json(void) {
    return json;
}

bool cli_colour(void) {
    const char *refusal = getenv("NO_COLOR");
    return isatty(STDOUT_FILENO) && !(refusal && *refusal);
}

int cli_error(int exit_status, qc_status status, const qc_error *error) {
    char message[4 * sizeof error->message];
    qc_escape(error->message, message, sizeof message);
    cli_progress_clear();
    fprintf(stderr, "quantcheck: %s\n", message);
    if (json) {
        cJSON *object = cJSON_CreateObject();
        cJSON_AddStringToObject(object, "error", message);
        cJSON_AddStringToObject(object, "class", qc_status_name(status));
        char *text = cJSON_PrintUnformatted(object);
        puts(text ? text : "{}");
        free(text);
        cJSON_Delete(object);
    }
    return exit_status;
}

void cli_usage(const char *format, ...) {
    char problem[800];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(problem, sizeof problem, format, arguments);
    va_end(arguments);
    qc_error error;
    qc_describe(&error, "%s; see 'quantcheck %s%s--help'", problem, command, *command ? " " : "");
    exit(cli_error(EXIT_USAGE, QC_ERROR_VALUE, &error));
}

static void print_formats(void) {
    enum {
        WRAP_COLUMN = 80
    };
    int column = WRAP_COLUMN;
    fputs("\nformats:", stdout);
    for (size_t i = 0; qc_format_at(i); i++) {
        if (column >= WRAP_COLUMN) {
            column = printf("\n ");
        }
        column += printf(" %s", qc_format_at(i)->name);
    }
    putchar('\n');
}

static void print_help(const char *help, const struct option *options) {
    fputs(help, stdout);
    while (options->name && strcmp(options->name, "format") != 0) {
        options++;
    }
    if (options->name) {
        print_formats();
    }
}

int cli_next_option(int argc, char **argv, const struct option *options, const char *help) {
    for (;;) {
        int option = getopt_long(argc, argv, ":h", options, NULL);
        switch (option) {
        case 'j':
            json = true;
            break;
        case 'h':
            print_help(help, options);
            exit(EXIT_SUCCESS);
        case ':':
            cli_usage("%s needs a value", argv[optind - 1]);
        case '?':
            if (strncmp(argv[optind - 1], "--", 2) != 0) {
                cli_usage("unknown option -%c", optopt);
            }
            if (optopt) {
                cli_usage("%s has a value, but takes none", argv[optind - 1]);
            }
            cli_usage("unknown option %s", argv[optind - 1]);
        default:
            return option;
        }
    }
}

/* Reads a decimal integer that `terminator` follows, and moves past both. */
static bool take_integer(const char **text, char terminator, int64_t *value) {
    char *end = NULL;
    errno = 0;
    *value = strtoll(*text, &end, 10);
    bool valid = errno == 0 && end != *text && *end == terminator;
    *text = end + 1;
    return valid;
}

int64_t cli_integer(const char *option, const char *text, int64_t least, int64_t most) {
    int64_t value = 0;
    const char *rest = text;
    if (!take_integer(&rest, '\0', &value) || value < least || value > most) {
        cli_usage("%s takes a whole number from %" PRId64 " to %" PRId64 ", not '%s'", option,
                  least, most, text);
    }
    return value;
}

const char *const *cli_add_requirement(cli_requirements *list, const char *text) {
    if (list->count == CLI_MOST_REQUIREMENTS) {
        cli_usage("--require can be given at most %d times", CLI_MOST_REQUIREMENTS);
    }
    list->texts[list->count++] = text;
    return list->texts;
}

uint64_t cli_seed(const char *text) {
    if (strcmp(text, "random") == 0) {
        /* Of 32 bits, so that every reader of the JSON report holds it exactly. */
        uint32_t drawn = 0;
        if (getentropy(&drawn, sizeof drawn) != 0) {
            cli_usage("cannot draw a random seed: %s", strerror(errno));
        }
        fprintf(stderr, "quantcheck: the seed is %" PRIu32 "\n", drawn);
        return drawn;
    }
    char *end = NULL;
    errno = 0;
    uint64_t seed = strtoull(text, &end, 10);
    if (!isdigit((unsigned char)*text) || errno != 0 || *end) {
        cli_usage("--seed takes a whole number from 0 to %" PRIu64 ", or random, not '%s'",
                  UINT64_MAX, text);
    }
    return seed;
}

double cli_seconds(const char *option, const char *text) {
    char *end = NULL;
    double seconds = strtod(text, &end);
    if (*end || !(seconds > 0) || isinf(seconds)) {
        cli_usage("%s takes a positive number of seconds, not '%s'", option, text);
    }
    return seconds;
}

qc_shape cli_shape(const char *text) {
    qc_shape shape = {0};
    const char *rest = text;
    if (!take_integer(&rest, ',', &shape.m) || !take_integer(&rest, ',', &shape.n) ||
        !take_integer(&rest, '\0', &shape.k) || shape.m < 1 || shape.n < 1 || shape.k < 1) {
        cli_usage("--shape takes three positive numbers M,N,K such as 16,4096,4096, not '%s'",
                  text);
    }
    return shape;
}

qc_dtype cli_float_dtype(const char *option, const char *text) {
    qc_dtype dtype = qc_dtype_from_name(text);
    if (dtype != QC_F32 && dtype != QC_F16 && dtype != QC_BF16) {
        cli_usage("%s takes f32, f16 or bf16, not '%s'", option, text);
    }
    return dtype;
}

int cli_print(char *report, int exit_status) {
    if (!report) {
        return cli_error(EXIT_USAGE, QC_ERROR_MEMORY, &(qc_error){"out of memory for the report"});
    }
    cli_progress_clear();
    size_t length = strlen(report);
    printf("%s%s", report, length > 0 && report[length - 1] != '\n' ? "\n" : "");
    qc_free(report);
    return exit_status;
}
