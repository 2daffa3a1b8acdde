#include "cli/cli.h"

#include <stdlib.h>

static const char help[] =
    "usage: quantcheck verify [PLUGIN.so] [OPTION]...\n"
    "Checks the kernels of a plug-in, or else of quantcheck's own backends, on inputs for which\n"
    "every correct kernel gives the same bits. A failure is shrunk and explained.\n"
    "With no plug-in and no --op, it is a short self-test.\n"
    "\n"
    "What to check:\n"
    "  --backend B        only reference, blas, x86 or cuda\n"
    "  --format F         only this format\n"
    "  --op OP            only one operation, such as gemm or quantize\n"
    "  --bits B, --dtype f16|bf16|f32, --group-size G\n"
    "                     only this width, type of x, or group size (-1 is a whole row)\n"
    "  --activations A    only kernels for x quantized like this, such as int8/32 or e4m3/128\n"
    "  --expert-count E, --top-k K\n"
    "                     in gemm_experts, only so many experts, or so many for each row\n"
    "On what:\n"
    "  --checkpoint PATH  the real weights and shapes of its layers\n"
    "  --checkpoint-format gptq|gptq_v2\n"
    "                     how its zero points are stored, if its configs do not settle that\n"
    "  --shape M,N,K      this shape, instead of the built-in ones; may be repeated\n"
    "  --case NAME        one case, as a report names it\n"
    "  --seed N|random    draws the data, and the sizes within their classes (default 0)\n"
    "  --quick            only a dozen layers, for an edit loop or a kernel that compiles for "
    "each\n"
    "  --part I/N         one of N shares of the layers, for parallel jobs; I counts from 1\n"
    "  --thorough         more shapes, and sizes past 2^31 elements; takes minutes and many GiB\n"
    "How:\n"
    "  --require FACT=VALUE\n"
    "                     fail a kernel that declares more liberty than this, or takes less, as\n"
    "                     in accumulate=f32, bits=4,8 or bias=true; may be repeated\n"
    "  --timeout SECONDS  when a plug-in's call counts as a hang (default 300)\n"
    "  --threads T        host threads for the kernels (default all)\n"
    "  --fail-fast        leave each kernel at its first failure\n"
    "Output:\n"
    "  --json             print one JSON object\n"
    "  --junit FILE       also write JUnit XML\n"
    "  --save-case FILE   write the first failure's smallest case as safetensors\n"
    "                     Each replaces only an empty file, or an earlier one of its kind.\n"
    "\n"
    "Exit status: 0 all passed; 1 a kernel failed, nothing was tested, or the checkpoint is\n"
    "broken; 2 the check could not run.\n"
    "\n"
    "example:\n"
    "  quantcheck verify ./kernel.so --shape 16,4096,4096 --junit report.xml\n";

static const struct option flags[] = {
    {"backend", required_argument, NULL, 'b'},
    {"format", required_argument, NULL, 'f'},
    {"op", required_argument, NULL, 'o'},
    {"bits", required_argument, NULL, 'w'},
    {"dtype", required_argument, NULL, 'd'},
    {"group-size", required_argument, NULL, 'g'},
    {"activations", required_argument, NULL, 'A'},
    {"expert-count", required_argument, NULL, 'E'},
    {"top-k", required_argument, NULL, 'Y'},
    {"checkpoint", required_argument, NULL, 'k'},
    {"checkpoint-format", required_argument, NULL, 'K'},
    {"shape", required_argument, NULL, 's'},
    {"case", required_argument, NULL, 'c'},
    {"seed", required_argument, NULL, 'r'},
    {"thorough", no_argument, NULL, 'a'},
    {"quick", no_argument, NULL, 'q'},
    {"part", required_argument, NULL, 'n'},
    {"require", required_argument, NULL, 'e'},
    {"timeout", required_argument, NULL, 't'},
    {"threads", required_argument, NULL, 'p'},
    {"fail-fast", no_argument, NULL, 'x'},
    {"junit", required_argument, NULL, 'u'},
    {"save-case", required_argument, NULL, 'v'},
    COMMON_OPTIONS,
};

enum {
    MOST_SHAPES = 1024,
    MOST_PARTS = 1024,
    MOST_THREADS = 1024
};

typedef struct verify_request {
    qc_verify_options options;
    qc_shape shapes[MOST_SHAPES];
    cli_requirements requirements;
    const char *junit;
} verify_request;

static void add_shape(verify_request *r) {
    if (r->options.shape_count == MOST_SHAPES) {
        cli_usage("--shape can be given at most %d times", MOST_SHAPES);
    }
    r->shapes[r->options.shape_count++] = cli_shape(optarg);
    r->options.shapes = r->shapes;
}

static void parse_part(qc_verify_options *options) {
    char *slash = strchr(optarg, '/');
    if (!slash) {
        cli_usage("--part takes I/N, such as 1/4, not '%s'", optarg);
    }
    *slash = '\0';
    options->part_count = (uint32_t)cli_integer("the N of --part", slash + 1, 1, MOST_PARTS);
    options->part = (uint32_t)cli_integer("the I of --part", optarg, 1, options->part_count);
}

static void apply(verify_request *r, int flag) {
    qc_verify_options *options = &r->options;
    /* clang-format off */
    switch (flag) {
    case 'b': options->backend_name = optarg; break;
    case 'f': options->format = optarg; break;
    case 'o': options->op = optarg; break;
    case 'w': options->bits = (int32_t)cli_integer("--bits", optarg, 1, 8); break;
    case 'd': options->dtype = cli_float_dtype("--dtype", optarg); break;
    case 'g': options->group_size = cli_integer("--group-size", optarg, -1, 1 << 30); break;
    case 'A': options->activations = optarg; break;
    case 'E': options->expert_count = cli_count("--expert-count", optarg); break;
    case 'Y': options->top_k = cli_count("--top-k", optarg); break;
    case 'k': options->checkpoint = optarg; break;
    case 'K': options->checkpoint_format = optarg; break;
    case 's': add_shape(r); break;
    case 'c': options->only_case = optarg; break;
    case 'r': options->seed = cli_seed(optarg); break;
    case 'a': options->thorough = true; break;
    case 'q': options->quick = true; break;
    case 'n': parse_part(options); break;
    case 'e': options->requirements = cli_add_requirement(&r->requirements, optarg); break;
    case 't': options->timeout_seconds = cli_seconds("--timeout", optarg); break;
    case 'p': options->threads = (int32_t)cli_integer("--threads", optarg, 1, MOST_THREADS); break;
    case 'x': options->fail_fast = true; break;
    case 'u': r->junit = optarg; break;
    default: options->save_case = optarg; break;
    }
    /* clang-format on */
    if (flag == 'g' && options->group_size == 0) {
        cli_usage("--group-size takes a positive number, or -1 for a whole row");
    }
}

static void parse(int argc, char **argv, verify_request *r) {
    for (int flag; (flag = cli_next_option(argc, argv, flags, help)) != -1;) {
        apply(r, flag);
    }
    if (argc - optind > 1) {
        cli_usage("verify takes one plug-in, and '%s' is a second", argv[optind + 1]);
    }
    r->options.plugin = optind < argc ? argv[optind] : NULL;
    if (r->options.plugin && r->options.backend_name) {
        cli_usage("give either a plug-in or --backend");
    }
    if (r->options.timeout_seconds > 0 && !r->options.plugin) {
        cli_usage("--timeout needs a plug-in: only another process can be stopped");
    }
    if (r->options.only_case && r->options.shape_count > 0) {
        cli_usage("a case has its own shape; give either --case or --shape");
    }
}

int command_verify(int argc, char **argv) {
    verify_request r = {0};
    parse(argc, argv, &r);
    qc_error error;
    qc_status status = r.junit ? qc_verify_check_junit(&r.options, r.junit, &error) : QC_OK;
    if (status != QC_OK) {
        return cli_error(EXIT_USAGE, status, &error);
    }
    r.options.progress = cli_progress();
    qc_report *report = NULL;
    status = qc_verify(&r.options, &report, &error);
    cli_progress_finish();
    if (status != QC_OK) {
        return cli_error(status == QC_ERROR_CORRUPT ? EXIT_FAULT : EXIT_USAGE, status, &error);
    }
    qc_report_style text_style = cli_colour() ? QC_REPORT_COLOUR : QC_REPORT_TEXT;
    qc_report_style style = cli_json() ? QC_REPORT_JSON : text_style;
    int exit_status = qc_report_passed(report) ? EXIT_SUCCESS : EXIT_FAULT;
    status = r.junit ? qc_report_write_junit(report, r.junit, &error) : QC_OK;
    if (status != QC_OK) {
        exit_status = cli_error(EXIT_USAGE, status, &error);
    }
    /* Under --json, an error has been the one object. */
    if (exit_status != EXIT_USAGE || !cli_json()) {
        exit_status = cli_print(qc_report_render(report, style), exit_status);
    }
    qc_report_free(report);
    return exit_status;
}
