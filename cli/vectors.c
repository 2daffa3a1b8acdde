#include "cli/cli.h"

#include <quantcheck/vectors.h>
#include <stdlib.h>

static const char help[] =
    "usage: quantcheck vectors [PATH...] [OPTION]...\n\n"
    "Runs golden vector files, or the .json files below folders; by default the installed set.\n\n"
    "  --backend B      reference (the default), blas, x86 or cuda\n"
    "  --plugin P.so    a plug-in's kernels instead\n"
    "  --format F       only this format, or 'policy'\n"
    "  --op OP          only this operation\n"
    "  --timeout S      seconds that a plug-in may take over one call (300)\n"
    "  --json           print one JSON object\n\n"
    "example:\n"
    "  quantcheck vectors --backend blas --format gptq\n";

static const struct option known_options[] = {
    {"backend", required_argument, NULL, 'b'}, {"plugin", required_argument, NULL, 'p'},
    {"format", required_argument, NULL, 'f'},  {"op", required_argument, NULL, 'o'},
    {"timeout", required_argument, NULL, 't'}, COMMON_OPTIONS};

static qc_vectors_options parse_options(int argc, char **argv) {
    qc_vectors_options options = {0};
    for (int option; (option = cli_next_option(argc, argv, known_options, help)) != -1;) {
        switch (option) {
        case 'b':
            options.backend_name = optarg;
            break;
        case 'p':
            options.plugin = optarg;
            break;
        case 'f':
            options.format = optarg;
            break;
        case 'o':
            options.op = optarg;
            break;
        default:
            options.timeout_seconds = cli_seconds("--timeout", optarg);
        }
    }
    if (options.plugin && options.backend_name) {
        cli_usage("give --backend or --plugin, not both");
    }
    if (options.timeout_seconds > 0 && !options.plugin) {
        cli_usage("--timeout needs --plugin: only another process can be stopped");
    }
    options.paths = (const char *const *)argv + optind;
    options.path_count = argc - optind;
    return options;
}

int command_vectors(int argc, char **argv) {
    qc_vectors_options options = parse_options(argc, argv);
    options.progress = cli_progress();
    qc_vectors_report *report = NULL;
    qc_error error;
    qc_status status = qc_vectors_run(&options, &report, &error);
    if (status != QC_OK) {
        return cli_error(EXIT_USAGE, status, &error);
    }
    int exit_status = cli_print(qc_vectors_render(report, cli_json()),
                                qc_vectors_passed(report) ? EXIT_SUCCESS : EXIT_FAULT);
    qc_vectors_free(report);
    return exit_status;
}
