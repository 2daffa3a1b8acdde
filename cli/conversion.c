#include "cli/conversion.h"

#include <inttypes.h>
#include <malloc.h>
#include <signal.h>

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
    /* Left to adapt, glibc keeps freed layers in its heap, and the peak grows severalfold. */
    mallopt(M_MMAP_THRESHOLD, 1 << 20);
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
            if (is_dense_layer(&layer->info) != dense) {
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
    fputs(",\n\"warnings\": [", stdout);
    for (size_t i = 0; i < report->warning_count; i++) {
        fputs(i ? ",\n" : "\n", stdout);
        show_json_string(report->warnings[i]);
    }
    puts("]}");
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
        printf(" [%" PRId64 ", %" PRId64 "]%s", layer->info.out_features, layer->info.in_features,
               layer->kept            ? " stays dense: "
               : *layer->info.variant ? " as "
                                      : "");
        show_text(stdout, layer->kept ? layer->kept : layer->info.variant);
        putchar('\n');
    }
    putchar('\n');
}

static void show_conversion(const qc_conversion *report, const char *path, bool quantized) {
    size_t converted = 0;
    for (size_t i = 0; i < report->layer_count; i++) {
        converted += !is_dense_layer(&report->layers[i].info);
    }
    if (quantized) {
        show_layer_errors(report);
    }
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
        bool input_is_at_fault = status == QC_ERROR_CORRUPT || status == QC_ERROR_UNSUPPORTED;
        return cli_error(input_is_at_fault ? EXIT_FAULT : EXIT_USAGE, status, error);
    }
    cli_progress_clear();
    (cli_json() ? show_json_conversion : show_conversion)(report, path, quantized);
    qc_conversion_free(report);
    return 0;
}
