#include "cli/checkpoints.h"

#include <inttypes.h>
#include <math.h>

enum {
    MAX_KINDS = 12,
    FEW_LAYERS = 24
};

static const char help[] =
    "usage: quantcheck inspect PATH [OPTION]...\n\n"
    "Summarizes a checkpoint, and lists every problem in its files, shapes and values. PATH is a\n"
    "folder, a safetensors or GGUF file, an index, or a model or snapshot in the Hub cache.\n"
    "Errors and formats that are not supported give exit status 1; warnings alone give 0.\n\n"
    "  --layers             list every linear layer, however many there are\n"
    "  --tensors            list every tensor\n"
    "  --thorough           also look for NaN and infinity in dense tensors of over 1 "
    "MiB\n" CHECKPOINT_FORMAT_HELP "  --json               print one JSON object\n\n"
    "example:\n  quantcheck inspect ~/.cache/huggingface/hub/models--OWNER--NAME\n";

static const struct option long_options[] = {{"layers", no_argument, NULL, 'l'},
                                             {"tensors", no_argument, NULL, 't'},
                                             {"thorough", no_argument, NULL, 'T'},
                                             CHECKPOINT_FORMAT_OPTION,
                                             COMMON_OPTIONS};

static const char *const severity_names[] = {[QC_PROBLEM_WARNING] = "warning",
                                             [QC_PROBLEM_ERROR] = "error",
                                             [QC_PROBLEM_UNSUPPORTED] = "unsupported"};

/* Layers of one format, width and group size. */
typedef struct kind_total {
    label name;
    size_t count;
    int64_t bytes;
    double weights;
} kind_total;

static void add_to_kind(kind_total *kind, const qc_stored_layer *layer) {
    kind->count++;
    kind->bytes += layer->bytes;
    kind->weights += (double)layer->in_features * (double)layer->out_features;
}

static double bits_per_weight(const kind_total *kind) {
    return 8.0 * (double)kind->bytes / kind->weights;
}

static void show_kinds(const qc_checkpoint *checkpoint) {
    kind_total kinds[MAX_KINDS] = {[MAX_KINDS - 1] = {.name = {"others"}}};
    const qc_stored_layer *layer = NULL;
    for (size_t i = 0; (layer = qc_checkpoint_layer_at(checkpoint, i)); i++) {
        label name = format_label(layer);
        kind_total *kind = kinds;
        while (kind < kinds + MAX_KINDS - 1 && kind->count &&
               strcmp(kind->name.text, name.text) != 0) {
            kind++;
        }
        kind->name = *kind->name.text ? kind->name : name;
        add_to_kind(kind, layer);
    }
    for (const kind_total *kind = kinds; kind < kinds + MAX_KINDS && kind->count; kind++) {
        printf("%7zu layer%-2s %-36s %5.2f bits per weight %10s\n", kind->count,
               plural(kind->count), kind->name.text, bits_per_weight(kind),
               size_label(kind->bytes).text);
    }
}

static void show_layers(const qc_checkpoint *checkpoint) {
    const qc_stored_layer *layer = NULL;
    for (size_t i = 0; (layer = qc_checkpoint_layer_at(checkpoint, i)); i++) {
        if (i == 0) {
            printf("\n%7s %7s  %-36s %s\n", "N", "K", "format", "layer");
        }
        if (!is_listed(layer)) {
            continue;
        }
        printf("%7" PRId64 " %7" PRId64 "  %-36s ", layer->out_features, layer->in_features,
               format_label(layer).text);
        show_text(stdout, listed_name(layer));
        if (layer->stack) {
            printf(" (%d expert%s)", layer->experts, plural((size_t)layer->experts));
        }
        putchar('\n');
    }
}

static void show_shape(const qc_stored_tensor *tensor) {
    putchar('[');
    for (int i = 0; i < tensor->rank; i++) {
        printf("%s%" PRId64, i ? ", " : "", tensor->shape[i]);
    }
    putchar(']');
}

static void show_tensors(const qc_checkpoint *checkpoint) {
    const qc_stored_tensor *tensor = NULL;
    for (size_t i = 0; (tensor = qc_checkpoint_tensor_at(checkpoint, i)); i++) {
        printf("%s%11s  ", i ? "" : "\n", tensor->dtype_name);
        show_text(stdout, tensor->name);
        putchar(' ');
        show_shape(tensor);
        putchar('\n');
    }
}

static void show_place(const char *place) {
    if (*place) {
        show_text(stdout, place);
        fputs(": ", stdout);
    }
}

/* A run of problems of one kind shares its remedy. */
static void show_problems(const qc_checkpoint *checkpoint) {
    bool coloured = cli_colour();
    const qc_problem *problem = NULL;
    for (size_t i = 0; (problem = qc_checkpoint_problem_at(checkpoint, i)); i++) {
        const char *colour = problem->severity == QC_PROBLEM_WARNING ? "\033[1;33m" : "\033[1;31m";
        printf("%s%s%s%s: ", i ? "" : "\n", coloured ? colour : "",
               severity_names[problem->severity], coloured ? "\033[0m" : "");
        show_place(problem->file);
        show_place(problem->tensor);
        show_text(stdout, problem->cause);
        printf(" [%s]\n", problem->code);
        const qc_problem *next = qc_checkpoint_problem_at(checkpoint, i + 1);
        if (!next || strcmp(next->code, problem->code) != 0) {
            printf("  %s\n", problem->remedy);
        }
    }
}

static void show_verdict(const qc_checkpoint *checkpoint, qc_checkpoint_summary summary) {
    size_t unsupported = 0;
    const qc_problem *problem = NULL;
    for (size_t i = 0; (problem = qc_checkpoint_problem_at(checkpoint, i)); i++) {
        unsupported += problem->severity == QC_PROBLEM_UNSUPPORTED;
    }
    size_t errors = summary.errors - unsupported;
    if (summary.errors + summary.warnings == 0) {
        puts("\nNo problems found.");
    } else {
        printf("\n%s%zu error%s, %zu warning%s\n",
               unsupported ? "Not supported, so its layers were not checked; " : "", errors,
               plural(errors), summary.warnings, plural(summary.warnings));
    }
}

static void show_report(const qc_checkpoint *checkpoint, const char *path, bool layers,
                        bool tensors) {
    qc_checkpoint_summary summary = qc_checkpoint_summarize(checkpoint);
    show_place(path);
    printf("%zu tensor%s in %zu file%s, %s\n", summary.tensors, plural(summary.tensors),
           summary.files, plural(summary.files), size_label(summary.bytes).text);
    show_kinds(checkpoint);
    if (layers || summary.layers <= FEW_LAYERS) {
        show_layers(checkpoint);
    }
    if (tensors) {
        show_tensors(checkpoint);
    }
    show_problems(checkpoint);
    show_verdict(checkpoint, summary);
}

static kind_total show_json_layers(const qc_checkpoint *checkpoint, const char *key, bool dense) {
    kind_total all = {0};
    const qc_stored_layer *layer = NULL;
    printf(",\n\"%s\": [", key);
    for (size_t i = 0; (layer = qc_checkpoint_layer_at(checkpoint, i)); i++) {
        if (is_dense_layer(layer) == dense) {
            if (is_listed(layer)) {
                show_json_layer(all.count, layer);
                putchar('}');
            }
            add_to_kind(&all, layer);
        }
    }
    putchar(']');
    return all;
}

static void show_json_tensors(const qc_checkpoint *checkpoint) {
    const qc_stored_tensor *tensor = NULL;
    fputs(",\n\"tensor_list\": [", stdout);
    for (size_t i = 0; (tensor = qc_checkpoint_tensor_at(checkpoint, i)); i++) {
        show_json_text(i ? ",\n{" : "\n{", "name", tensor->name);
        show_json_text(", ", "file", tensor->file);
        printf(", \"dtype\": \"%s\", \"shape\": ", tensor->dtype_name);
        show_shape(tensor);
        putchar('}');
    }
    putchar(']');
}

static void show_json_report(const qc_checkpoint *checkpoint, const char *path, bool tensors) {
    qc_checkpoint_summary summary = qc_checkpoint_summarize(checkpoint);
    show_json_text("{", "path", path);
    printf(", \"files\": %zu, \"tensors\": %zu, \"bytes\": %" PRId64
           ", \"errors\": %zu, \"warnings\": %zu,\n\"problems\": [",
           summary.files, summary.tensors, summary.bytes, summary.errors, summary.warnings);
    const qc_problem *problem = NULL;
    for (size_t i = 0; (problem = qc_checkpoint_problem_at(checkpoint, i)); i++) {
        show_json_text(i ? ",\n{" : "\n{", "severity", severity_names[problem->severity]);
        show_json_text(", ", "code", problem->code);
        show_json_text(", ", "file", problem->file);
        show_json_text(", ", "tensor", problem->tensor);
        show_json_text(", ", "cause", problem->cause);
        show_json_text(", ", "remedy", problem->remedy);
        putchar('}');
    }
    putchar(']');
    kind_total quantized = show_json_layers(checkpoint, "layers", false);
    show_json_real("bits_per_weight", quantized.count ? bits_per_weight(&quantized) : NAN);
    show_json_layers(checkpoint, "dense_layers", true);
    if (tensors) {
        show_json_tensors(checkpoint);
    }
    puts("}");
}

int command_inspect(int argc, char **argv) {
    qc_inspect_options options = {0};
    bool layers = false;
    bool tensors = false;
    for (int option = 0; (option = cli_next_option(argc, argv, long_options, help)) != -1;) {
        layers |= option == 'l';
        tensors |= option == 't';
        options.thorough |= option == 'T';
        if (option == 'K') {
            options.checkpoint_format = optarg;
        }
    }
    if (argc - optind != 1) {
        cli_usage("give one path, of a checkpoint's folder or file, not %d", argc - optind);
    }
    const char *path = argv[optind];
    options.progress = cli_progress();
    qc_checkpoint *checkpoint = NULL;
    qc_error error;
    qc_status status = qc_checkpoint_inspect(path, &options, &checkpoint, &error);
    if (status != QC_OK) {
        return cli_error(EXIT_USAGE, status, &error);
    }
    cli_progress_clear();
    if (cli_json()) {
        show_json_report(checkpoint, path, tensors);
    } else {
        show_report(checkpoint, path, layers, tensors);
    }
    bool at_fault = qc_checkpoint_summarize(checkpoint).errors > 0;
    qc_checkpoint_close(checkpoint);
    return at_fault ? EXIT_FAULT : 0;
}
