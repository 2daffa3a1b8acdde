#include "cli/cli.h"

#include <quantcheck/bench.h>
#include <stdlib.h>

static const char help[] =
    "usage: quantcheck bench [PLUGIN.so] [OPTION]...\n\n"
    "Verifies a kernel on the given shapes, then times it beside the dense product (other\n"
    "operations: beside a copy) and this machine's limits. The timed calls are checked too.\n"
    "A kernel that fails, or declines a --shape, gets no time.\n\n"
    "  --backend B      reference, blas, x86 or cuda; by default the fastest that runs here\n"
    "  --format F       by default gptq, or the plug-in's\n"
    "  --op OP          by default the format's product; also quantize, pack, dequantize, ...\n"
    "  --shape M,N,K    may be repeated; by default a few M at N = K = 4096\n"
    "  --bits B         by default 4\n"
    "  --group-size G   by default 128; -1 is one group\n"
    "  --dtype T        f32, f16 or bf16; by default f32 on a CPU and 16 bits on a GPU\n"
    "  --act-order      shuffle g_idx\n"
    "  --expert-count E in gemm_experts; by default 8\n"
    "  --top-k K        the experts of each row, under top-k routing; by default 2\n"
    "  --threads T      CPU threads; by default all\n"
    "  --spacing S      of calls on a GPU: apart as in a model (the default), chained or eager\n"
    "  --activations A  how x is quantized, in gemm_quantized; by default as is usual\n"
    "  --seconds S      of timing for each shape; by default 1 on a CPU and 0.15 on a GPU\n"
    "  --seed N         of the checker's cases; the timed data are new in each run\n"
    "  --require F=V    fail a kernel that declares more liberty, or takes less; see verify\n"
    "  --timeout S      when a plug-in's call counts as a hang (default 300)\n"
    "  --json           print one JSON object\n\n"
    "example:\n"
    "  quantcheck bench --backend x86 --format gptq --threads 1 --shape 16,4096,4096\n";

static const struct option long_options[] = {
    {"backend", required_argument, NULL, 'B'},      {"format", required_argument, NULL, 'f'},
    {"op", required_argument, NULL, 'o'},           {"shape", required_argument, NULL, 's'},
    {"bits", required_argument, NULL, 'b'},         {"group-size", required_argument, NULL, 'g'},
    {"dtype", required_argument, NULL, 'd'},        {"act-order", no_argument, NULL, 'a'},
    {"expert-count", required_argument, NULL, 'E'}, {"top-k", required_argument, NULL, 'Y'},
    {"threads", required_argument, NULL, 't'},      {"seconds", required_argument, NULL, 'S'},
    {"seed", required_argument, NULL, 'r'},         {"require", required_argument, NULL, 'R'},
    {"timeout", required_argument, NULL, 'T'},      {"spacing", required_argument, NULL, 'P'},
    {"activations", required_argument, NULL, 'A'},  COMMON_OPTIONS,
};

enum {
    MAX_SHAPES = 1024,
    MAX_THREADS = 1024
};

static qc_spacing parse_spacing(const char *word) {
    static const char *const words[] = {
        [QC_APART] = "apart", [QC_CHAINED] = "chained", [QC_EAGER] = "eager"};
    for (qc_spacing spacing = QC_APART; spacing <= QC_EAGER; spacing++) {
        if (strcmp(word, words[spacing]) == 0) {
            return spacing;
        }
    }
    cli_usage("--spacing takes apart, chained or eager");
}

static void take_option(int option, qc_bench_options *options, qc_shape *shapes,
                        cli_requirements *requirements) {
    switch (option) {
    case 'B':
        options->backend_name = optarg;
        break;
    case 'f':
        options->format = optarg;
        break;
    case 'o':
        options->op = optarg;
        break;
    case 'A':
        options->activations = optarg;
        break;
    case 's':
        if (options->shape_count == MAX_SHAPES) {
            cli_usage("at most %d shapes fit in one run", MAX_SHAPES);
        }
        shapes[options->shape_count++] = cli_shape(optarg);
        break;
    case 'b':
        options->bits = (int32_t)cli_integer("--bits", optarg, 1, 8);
        break;
    case 'g':
        options->group_size =
            strcmp(optarg, "-1") == 0 ? -1 : cli_integer("--group-size", optarg, 1, INT32_MAX);
        break;
    case 'd':
        options->dtype = cli_float_dtype("--dtype", optarg);
        break;
    case 'a':
        options->act_order = true;
        break;
    case 'E':
        options->expert_count = cli_count("--expert-count", optarg);
        break;
    case 'Y':
        options->top_k = cli_count("--top-k", optarg);
        break;
    case 't':
        options->threads = (int32_t)cli_integer("--threads", optarg, 1, MAX_THREADS);
        break;
    case 'S':
        options->seconds = cli_seconds("--seconds", optarg);
        break;
    case 'R':
        options->requirements = cli_add_requirement(requirements, optarg);
        break;
    case 'P':
        options->spacing = parse_spacing(optarg);
        break;
    case 'T':
        options->timeout_seconds = cli_seconds("--timeout", optarg);
        break;
    default:
        options->seed = cli_seed(optarg);
    }
}

int command_bench(int argc, char **argv) {
    qc_shape shapes[MAX_SHAPES];
    cli_requirements requirements = {0};
    qc_bench_options options = {.shapes = shapes};
    for (int option; (option = cli_next_option(argc, argv, long_options, help)) != -1;) {
        take_option(option, &options, shapes, &requirements);
    }
    if (argc - optind > (options.backend_name ? 0 : 1)) {
        cli_usage("bench takes one plug-in or one --backend");
    }
    options.plugin = optind < argc ? argv[optind] : NULL;
    options.progress = cli_progress();

    qc_bench_report *report = NULL;
    qc_error error;
    qc_status status = qc_bench(&options, &report, &error);
    if (status != QC_OK) {
        return cli_error(EXIT_USAGE, status, &error);
    }
    bool passed = qc_report_passed(qc_bench_verification(report));
    char *text = qc_bench_render(report, cli_json());
    qc_bench_free(report);
    return cli_print(text, passed ? EXIT_SUCCESS : EXIT_FAULT);
}
