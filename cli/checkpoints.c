#include "cli/checkpoints.h"

#include <inttypes.h>
#include <malloc.h>
#include <math.h>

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

void show_json_string(const char *text) {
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

void show_json_strings(const char *key, const char *const *strings, size_t count) {
    printf(",\n\"%s\": [", key);
    for (size_t i = 0; i < count; i++) {
        fputs(i ? ",\n" : "\n", stdout);
        show_json_string(strings[i]);
    }
    putchar(']');
}

void show_json_real(const char *key, double value) {
    if (isfinite(value)) {
        printf(", \"%s\": %.6g", key, value);
    } else {
        printf(", \"%s\": null", key);
    }
}

void show_json_layer(size_t place, const qc_stored_layer *layer) {
    show_json_text(place ? ",\n{" : "\n{", "name", listed_name(layer));
    printf(", \"format\": \"%s\", \"bits\": %d, \"in_features\": %" PRId64
           ", \"out_features\": %" PRId64 ", \"group_size\": %" PRId64
           ", \"dtype\": \"%s\", \"bias\": %s, \"bytes\": %" PRId64,
           layer->format, layer->bits, layer->in_features, layer->out_features, layer->group_size,
           qc_dtype_name(layer->dtype), layer->has_bias ? "true" : "false",
           layer->stack ? layer->bytes * layer->experts : layer->bytes);
    if (layer->stack) {
        printf(", \"experts\": %d", layer->experts);
    }
    if (layer->block_rows) {
        printf(", \"block_rows\": %" PRId64, layer->block_rows);
    }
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
    char detail[56] = "";
    if (is_dense_layer(layer)) {
        snprintf(result.text, sizeof result.text, "dense, %s", qc_dtype_name(layer->dtype));
        return result;
    }
    bool has_whole_rows = layer->block_rows && layer->group_size == layer->in_features;
    if (has_whole_rows && layer->block_rows == 1) {
        snprintf(detail, sizeof detail, ", a scale for each row");
    } else if (has_whole_rows && layer->block_rows == layer->out_features) {
        snprintf(detail, sizeof detail, ", one scale");
    } else if (layer->block_rows > 1) {
        snprintf(detail, sizeof detail, ", blocks of %" PRId64 " x %" PRId64, layer->block_rows,
                 layer->group_size);
    } else if (layer->group_size) {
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

void return_freed_layers(void) {
    /* Left to adapt, glibc keeps freed layers in its heap, and the peak grows severalfold. */
    mallopt(M_MMAP_THRESHOLD, 1 << 20);
}

int checkpoint_error(qc_status status, const qc_error *error) {
    bool input_is_at_fault = status == QC_ERROR_CORRUPT || status == QC_ERROR_UNSUPPORTED;
    return cli_error(input_is_at_fault ? EXIT_FAULT : EXIT_USAGE, status, error);
}
