#include "cli/conversion.h"

#include <inttypes.h>
#include <signal.h>

enum {
    FILES_SHOWN = 24 /* on one line */
};

void take_destination_option(int option, qc_destination *destination) {
    if (option == 'F') {
        destination->replace = true;
    } else {
        destination->shard_bytes = cli_integer("--shard-size", optarg, 1, 1000000000) * 1000000;
    }
}

const char *begin_conversion(int argc, char **argv, qc_destination *destination) {
    if (argc - optind != 2) {
        cli_usage("give two paths, the input and then the folder to write, not %d", argc - optind);
    }
    return_freed_layers();
    signal(SIGXFSZ, SIG_IGN); /* a file size limit is then an error like a full disk */
    destination->path = argv[optind + 1];
    destination->progress = cli_progress();
    return argv[optind];
}

static void show_json_conversion(const qc_conversion *report, const char *path, bool quantized) {
    show_json_text("{", "output", path);
    show_json_text(", ", "backend", report->backend);
    printf(", \"input_bytes\": %" PRId64 ", \"output_bytes\": %" PRId64, report->input_bytes,
           report->output_bytes);
    for (int dense = 0; dense < 2; dense++) {
        printf(",\n\"%s\": [", dense ? "dense_layers" : "layers");
        for (size_t i = 0, place = 0; i < report->layer_count; i++) {
            const qc_converted_layer *layer = &report->layers[i];
            if (is_dense_layer(&layer->info) != dense || !is_listed(&layer->info)) {
                continue;
            }
            show_json_layer(place++, &layer->info);
            if (layer->kept) {
                show_json_text(", ", "reason", layer->kept);
            } else if (quantized) {
                show_json_real("relative_error", layer->relative_error);
                show_json_real("max_error", layer->max_error);
            }
            putchar('}');
        }
        putchar(']');
    }
    show_json_strings("copied_files", report->copied, report->copied_count);
    fputs(",\n\"left_files\": [", stdout);
    for (size_t i = 0; i < report->left_count; i++) {
        show_json_text(i ? ",\n{" : "\n{", "name", report->left[i].name);
        show_json_text(", ", "reason", report->left[i].reason);
        putchar('}');
    }
    putchar(']');
    show_json_strings("warnings", report->warnings, report->warning_count);
    puts("}");
}

static void show_layer_errors(const qc_conversion *report) {
    puts("  relative     largest");
    puts("     error       error  layer [N, K]");
    for (size_t i = 0; i < report->layer_count; i++) {
        const qc_converted_layer *layer = &report->layers[i];
        if (layer->kept) {
            printf("%10s  %10s  ", "-", "-");
        } else {
            printf("%9.2f%%  %10.3g  ", 100 * layer->relative_error, layer->max_error);
        }
        show_text(stdout, layer->info.name);
        printf(" [%" PRId64 ", %" PRId64 "]", layer->info.out_features, layer->info.in_features);
        if (layer->kept || *layer->info.variant) {
            fputs(layer->kept ? " stays dense: " : " as ", stdout);
        }
        show_text(stdout, layer->kept ? layer->kept : layer->info.variant);
        putchar('\n');
    }
    putchar('\n');
}

static void show_file_name(size_t place, const char *name) {
    if (place < FILES_SHOWN) {
        fputs(place ? ", " : "", stdout);
        show_text(stdout, name);
    }
}

static void end_file_names(size_t count) {
    if (count > FILES_SHOWN) {
        printf(" and %zu more, which --json lists", count - FILES_SHOWN);
    }
    putchar('\n');
}

static void show_sidecar_files(const qc_conversion *report) {
    if (report->copied_count > 0) {
        fputs("Copied: ", stdout);
        for (size_t i = 0; i < report->copied_count; i++) {
            show_file_name(i, report->copied[i]);
        }
        end_file_names(report->copied_count);
    }
    const qc_left_file *left = report->left;
    for (size_t first = 0, end = 0; first < report->left_count; first = end) {
        printf("Not copied (%s): ", left[first].reason);
        for (; end < report->left_count && strcmp(left[end].reason, left[first].reason) == 0;
             end++) {
            show_file_name(end - first, left[end].name);
        }
        end_file_names(end - first);
    }
}

static void show_conversion(const qc_conversion *report, const char *path, bool quantized) {
    size_t converted = 0;
    for (size_t i = 0; i < report->layer_count; i++) {
        converted += !is_dense_layer(&report->layers[i].info);
    }
    if (quantized) {
        show_layer_errors(report);
    }
    show_sidecar_files(report);
    printf("%s %zu of %zu linear layer%s on %s, %s to %s, into ",
           quantized ? "Quantized" : "Dequantized", converted, report->layer_count,
           plural(report->layer_count), report->backend, size_label(report->input_bytes).text,
           size_label(report->output_bytes).text);
    show_text(stdout, path);
    putchar('\n');
    fflush(stdout);
    for (size_t i = 0; i < report->warning_count; i++) {
        fputs("quantcheck: warning: ", stderr);
        show_text(stderr, report->warnings[i]);
        fputc('\n', stderr);
    }
}

int finish_conversion(qc_status status, const qc_error *error, qc_conversion *report,
                      const char *path, bool quantized) {
    if (status != QC_OK) {
        return checkpoint_error(status, error);
    }
    cli_progress_clear();
    (cli_json() ? show_json_conversion : show_conversion)(report, path, quantized);
    qc_conversion_free(report);
    return 0;
}
