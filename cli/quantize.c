#include "cli/conversion.h"

#include <stdlib.h>

static const char help[] =
    "usage: quantcheck quantize IN OUT --format F [OPTION]...\n\n"
    "Quantizes the linear layers of the dense safetensors model IN, writes the format's own\n"
    "checkpoint to the folder OUT, and reports each layer's error.\n\n"
    "  --format F           one of the formats below, other than dense and GGUF's\n"
    "  --bits B             the width of a weight's code (4, or the format's only width)\n"
    "  --group-size G       weights to a scale, or -1 for a whole row (128; nf4 and orbit: 64;\n"
    "                       for transformers: the largest of 128, 64 and 32 that divides each K)\n"
    "  --block-rows R       fp8: rows to a scale, or -1 for all (1). A block is R by R if R is\n"
    "                       above 1, or else whole rows; --group-size sets another width\n"
    "  --quant-type T       nf4: nf4 (the default) or fp4\n"
    "  --asymmetric         fit a zero point to each group, if the format leaves the choice\n"
    "  --scale-rule R       sym4: divide, as on a CPU (the default), or reciprocal, as on a GPU;\n"
    "                       mxfp4: floor (the default), up or even; mxfp8: floor or up\n"
    "  --activation-bits B  orbit: the width of an activation's code (4)\n"
    "  --skip NAME          leave this layer dense; it takes * and ?, and may be repeated\n"
    "  --include NAME       likewise, convert a layer that the usual loader wants "
    "dense\n" DESTINATION_HELP "  --json               print one JSON object\n\n"
    "example:\n  quantcheck quantize model model-gptq --format gptq --bits 8\n";

static const struct option long_options[] = {{"format", required_argument, NULL, 'f'},
                                             {"bits", required_argument, NULL, 'b'},
                                             {"group-size", required_argument, NULL, 'g'},
                                             {"block-rows", required_argument, NULL, 'R'},
                                             {"quant-type", required_argument, NULL, 'q'},
                                             {"asymmetric", no_argument, NULL, 'a'},
                                             {"scale-rule", required_argument, NULL, 'r'},
                                             {"activation-bits", required_argument, NULL, 'A'},
                                             {"skip", required_argument, NULL, 's'},
                                             {"include", required_argument, NULL, 'i'},
                                             DESTINATION_OPTIONS,
                                             COMMON_OPTIONS};

static void take_option(int option, qc_quantize_options *options, const char **skips,
                        const char **includes, qc_destination *destination) {
    switch (option) {
    case 'f':
        options->format = optarg;
        break;
    case 'b':
        options->bits = (int32_t)cli_integer("--bits", optarg, 1, 8);
        break;
    case 'g':
        options->group_size = cli_integer("--group-size", optarg, -1, INT32_MAX);
        if (options->group_size == 0) {
            cli_usage("--group-size must be positive, or -1 for a whole row, not 0");
        }
        break;
    case 'R':
        options->block_rows = cli_integer("--block-rows", optarg, -1, INT32_MAX);
        if (options->block_rows == 0) {
            cli_usage("--block-rows must be positive, or -1 for all rows, not 0");
        }
        break;
    case 'q':
        options->quant_type = optarg;
        break;
    case 'a':
        options->asymmetric = true;
        break;
    case 'r':
        options->scale_rule = optarg;
        break;
    case 'A':
        options->activation_bits = (int32_t)cli_integer("--activation-bits", optarg, 1, 8);
        break;
    case 's':
        skips[options->skip_count++] = optarg;
        break;
    case 'i':
        includes[options->include_count++] = optarg;
        break;
    default:
        take_destination_option(option, destination);
    }
}

int command_quantize(int argc, char **argv) {
    const char **skips = calloc(2 * (size_t)argc, sizeof *skips);
    if (!skips) {
        return cli_print(NULL, EXIT_USAGE);
    }
    const char **includes = skips + argc;
    qc_quantize_options options = {.skip = skips, .include = includes};
    qc_destination destination = {0};
    for (int option = 0; (option = cli_next_option(argc, argv, long_options, help)) != -1;) {
        take_option(option, &options, skips, includes, &destination);
    }
    const char *input = begin_conversion(argc, argv, &destination);
    if (!options.format) {
        cli_usage("--format is required");
    }
    qc_conversion *report = NULL;
    qc_error error;
    qc_status status = qc_checkpoint_quantize(input, &options, &destination, &report, &error);
    free(skips);
    return finish_conversion(status, &error, report, destination.path, true);
}
