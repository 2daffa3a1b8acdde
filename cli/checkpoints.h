/* Shows a checkpoint's names, layers and sizes. Reports are streamed, not built as a tree, because
 * a model may have 200,000 tensors. */
#ifndef CLI_CHECKPOINTS_H
#define CLI_CHECKPOINTS_H

#include "cli/cli.h"

#include <quantcheck/checkpoint.h>

#define CHECKPOINT_FORMAT_OPTION                                                                   \
    { "checkpoint-format", required_argument, NULL, 'K' }
#define CHECKPOINT_FORMAT_HELP                                                                     \
    "  --checkpoint-format gptq|gptq_v2\n"                                                         \
    "                       how GPTQ's zero points are stored, if no config settles that\n"

/* Text from a file, made safe for a terminal. */
void show_text(FILE *stream, const char *text);
void show_json_string(const char *text);
/* `"key": "text"`, and before it `separator`. */
void show_json_text(const char *separator, const char *key, const char *text);
/* The same for a number; one that is not finite becomes null. */
void show_json_real(const char *key, double value);
/* A comma, and then `"key": ["a", "b"]`. */
void show_json_strings(const char *key, const char *const *strings, size_t count);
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

/* For a command that holds one layer at a time: has their memory go back to the system. */
void return_freed_layers(void);
/* cli_error, with the exit status that says whether a checkpoint or the call is at fault. */
int checkpoint_error(qc_status status, const qc_error *error);

static inline bool is_dense_layer(const qc_stored_layer *layer) {
    return strcmp(layer->format, "dense") == 0;
}

/* A list has one entry for a stack of experts, which is its first under the stack's name. */
static inline bool is_listed(const qc_stored_layer *layer) {
    return layer->expert == 0;
}

static inline const char *listed_name(const qc_stored_layer *layer) {
    return layer->stack ? layer->stack : layer->name;
}

#endif
