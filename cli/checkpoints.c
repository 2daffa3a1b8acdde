#include "cli/checkpoints.h"

#include <inttypes.h>
#include <malloc.h>
#include <math.h>
#include <signal.h>

enum {
    PIECE_BYTES = 256,
    ESCAPE_GROWTH = 4
};

typedef struct escaped_piece {
    char text[PIECE_BYTES * ESCAPE_GROWTH + 1];
} escaped_piece;

/* Escapes at most `size` bytes, ending between characters, and moves past them. */
static escaped_piece take_piece(const char **text, size_t size) {
    if (size > PIECE_BYTES) {
        for (size = PIECE_BYTES; size > PIECE_BYTES - 3 && ((*text)[size] & 0xc0) == 0x80;) {
            size--;
        }
    }
    char raw[PIECE_BYTES + 1];
    memcpy(raw, *text, size);
    raw[size] = '\0';
    *text += size;
    escaped_piece piece;
    qc_escape(raw, piece.text, sizeof piece.text);
    return piece;
}

void show_text(FILE *stream, const char *text) {
    while (*text) {
        fputs(take_piece(&text, strnlen(text, PIECE_BYTES + 1)).text, stream);
    }
}

/* A run without quotes or backslashes of its own, so each backslash begins one of qc_escape's. */
static void show_json_run(const char *text, const char *end) {
    while (text < end) {
        if (*text >= ' ' && *text <= '~') {
            putchar_unlocked(*text++);
            continue;
        }
        escaped_piece piece = take_piece(&text, (size_t)(end - text));
        for (const char *at = piece.text; *at; at++) {
            if (strncmp(at, "\\xc0\\x80", 8) == 0) {
                fputs("\\u0000", stdout);
                at += 7;
            } else if (at[0] == '\\' && at[1] == 'x') {
                fputs("\\u00", stdout);
                at++;
            } else {
                putchar_unlocked(*at);
            }
        }
    }
}

static void show_json_string(const char *text) {
    putchar('"');
    while (*text) {
        const char *end = text + strcspn(text, "\"\\");
        show_json_run(text, end);
        if (*end) {
            printf("\\%c", *end++);
        }
        text = end;
    }
    putchar('"');
}

static void show_json_key(const char *separator, const char *key) {
    fputs_unlocked(separator, stdout);
    putchar_unlocked('"');
    fputs_unlocked(key, stdout);
    fputs_unlocked("\": ", stdout);
}

void show_json_text(const char *separator, const char *key, const char *text) {
    show_json_key(separator, key);
    show_json_string(text);
}

void show_json_real(const char *key, double value) {
    if (isfinite(value)) {
        printf(", \"%s\": %.6g", key, value);
    } else {
        printf(", \"%s\": null", key);
    }
}

void show_json_layer(size_t place, const qc_stored_layer *layer) {
    show_json_text(place ? ",\n{" : "\n{", "name", layer->name);
    printf(", \"format\": \"%s\", \"bits\": %d, \"in_features\": %" PRId64
           ", \"out_features\": %" PRId64 ", \"group_size\": %" PRId64
           ", \"dtype\": \"%s\", \"bias\": %s, \"bytes\": %" PRId64,
           layer->format, layer->bits, layer->in_features, layer->out_features, layer->group_size,
           qc_dtype_name(layer->dtype), layer->has_bias ? "true" : "false", layer->bytes);
    if (*layer->variant) {
        show_json_text(", ", "variant", layer->variant);
    }
    if (layer->activation_bits) {
        printf(", \"activation_bits\": %d", layer->activation_bits);
    }
}

label size_label(int64_t bytes) {
    static const char *const units[] = {"B", "kB", "MB", "GB", "TB"};
    double size = (double)bytes;
    int unit = 0;
    for (; size >= 999.95 && unit < 4; unit++) {
        size /= 1000;
    }
    label result;
    snprintf(result.text, sizeof result.text, "%.*f %s", unit > 0, size, units[unit]);
    return result;
}

label format_label(const qc_stored_layer *layer) {
    label result;
    char detail[40] = "";
    if (is_dense_layer(layer)) {
        snprintf(result.text, sizeof result.text, "dense, %s", qc_dtype_name(layer->dtype));
        return result;
    }
    if (layer->group_size) {
        snprintf(detail, sizeof detail, ", groups of %" PRId64, layer->group_size);
    } else if (layer->activation_bits) {
        snprintf(detail, sizeof detail, ", %d-bit activations", layer->activation_bits);
    }
    snprintf(result.text, sizeof result.text, "%s%s%s, %d bit%s%s", layer->format,
             *layer->variant ? " " : "", layer->variant, layer->bits, plural(layer->bits), detail);
    return result;
}

const char *plural(size_t count) {
    return count == 1 ? "" : "s";
}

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
    /* Left to adapt, glibc keeps freed layers in its heap, and the peak grows several times over.
     */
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
