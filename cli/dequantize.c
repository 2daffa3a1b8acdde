#include "cli/conversion.h"

static const char help[] =
    "usage: quantcheck dequantize IN OUT [OPTION]...\n\n"
    "Writes the quantized checkpoint IN to the folder OUT as a dense one. Each layer becomes\n"
    "NAME.weight in the original basis: [N, K], or [K, N] if it is GPT-2's Conv1D.\n"
    "Stacked experts stay stacked; gpt-oss's become [E, K, N] under the bare NAME. The tensors\n"
    "of a GGUF file keep their own names and shapes, outermost dimension first.\n\n"
    "  --dtype T            f32 (the default), f16 or bf16, for every tensor of those types\n"
    "  --conv1d             take c_attn and its kin for Conv1D, though no config says "
    "so\n" CHECKPOINT_FORMAT_HELP DESTINATION_HELP
    "  --json               print one JSON object\n\n"
    "example:\n  quantcheck dequantize model-gptq model-dense --dtype bf16\n";

static const struct option long_options[] = {{"dtype", required_argument, NULL, 'd'},
                                             {"conv1d", no_argument, NULL, 'c'},
                                             CHECKPOINT_FORMAT_OPTION,
                                             DESTINATION_OPTIONS,
                                             COMMON_OPTIONS};

int command_dequantize(int argc, char **argv) {
    qc_dequantize_options options = {0};
    qc_destination destination = {0};
    for (int option = 0; (option = cli_next_option(argc, argv, long_options, help)) != -1;) {
        if (option == 'd') {
            options.dtype = cli_float_dtype("--dtype", optarg);
        } else if (option == 'c') {
            options.conv1d = true;
        } else if (option == 'K') {
            options.checkpoint_format = optarg;
        } else {
            take_destination_option(option, &destination);
        }
    }
    const char *input = begin_conversion(argc, argv, &destination);
    qc_conversion *report = NULL;
    qc_error error;
    qc_status status = qc_checkpoint_dequantize(input, &options, &destination, &report, &error);
    return finish_conversion(status, &error, report, destination.path, false);
}
