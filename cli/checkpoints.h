/* What inspect, quantize and dequantize share. Reports are streamed, not built as a tree, because
 * a model may have 200,000 tensors. */
#ifndef CLI_CHECKPOINTS_H
#define CLI_CHECKPOINTS_H

#include "cli/cli.h"

#include <quantcheck/checkpoint.h>

/* Text from a file, made safe for a terminal. */
void show_text(FILE *stream, const char *text);
/* `"key": "text"`, and before it `separator`. */
void show_json_text(const char *separator, const char *key, const char *text);
/* The same for a number; one that is not finite becomes null. */
void show_json_real(const char *key, double value);
/* A layer's members, after an opening brace and without a closing one. */
void show_json_layer(size_t place, const qc_stored_layer *layer);

typedef struct label {
    char text[96];
} label;

/* "12.3 MB". */
label size_label(int64_t bytes);
/* "gptq, 4 bits, groups of 128". */
label format_label(const qc_stored_layer *layer);
const char *plural(size_t count);

static inline bool is_dense_layer(const qc_stored_layer *layer) {
    return strcmp(layer->format, "dense") == 0;
}

#define DESTINATION_OPTIONS                                                                        \
    {"force", no_argument, NULL, 'F'}, {                                                           \
        "shard-size", required_argument, NULL, 'S'                                                 \
    }
#define DESTINATION_HELP                                                                           \
    "  --force              replace the checkpoint in OUT, if there is one\n"                      \
    "  --shard-size MB      the most in one weights file (5000)\n"

void take_destination_option(int option, qc_destination *destination);
/* Takes IN and OUT from what is left of the arguments, readies the process, and returns IN. */
const char *begin_conversion(int argc, char **argv, qc_destination *destination);

/* Reports a finished or failed conversion, frees the report, and returns the exit status. */
int finish_conversion(qc_status status, const qc_error *error, qc_conversion *report,
                      const char *path, bool quantized);

#endif
