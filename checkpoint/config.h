/* JSON configs, read as Python reads them: NaN and Infinity parse, the last of two equal keys wins,
 * and null means absent. */
#ifndef CHECKPOINT_CONFIG_H
#define CHECKPOINT_CONFIG_H

#include "base/json.h"
#include "checkpoint/problems.h"
#include "checkpoint/scanner.h"

/* An object for cJSON_Delete, or NULL after logging why. */
cJSON *config_parse(problem_log *log, const char *file, const char *text, size_t size);

/* Logs a scanner's fault with its line and column, and returns false. */
bool log_json_fault(problem_log *log, const char *file, const scanner *json);

/* An object of settings, and where to report bad ones. */
typedef struct settings {
    problem_log *log;
    const char *file;
    const char *layer;   /* the one that they describe, or "" */
    const cJSON *object; /* NULL: every key is absent */
} settings;

/* `keys` lists the spellings of one setting, such as "bits|w_bit|wbits"; case is ignored. Spellings
 * that disagree, and a value of the wrong type, are logged, and the latter then counts as absent.
 */
const cJSON *setting(const settings *from, const char *keys);
const cJSON *setting_object(const settings *from, const char *keys);
int64_t setting_integer(const settings *from, const char *keys, int64_t absent);
const char *setting_text(const settings *from, const char *keys, const char *absent);
qc_choice setting_flag(const settings *from, const char *keys);

/* The rows and columns that share a scale. */
typedef struct block_shape {
    int64_t rows, columns;
} block_shape;

enum {
    WHOLE = -1 /* all rows, or all columns */
};

/* Two positive numbers, as a list or as in "128x128". */
block_shape setting_block(const settings *from, const char *keys, block_shape absent);

/* The same search, with no complaint. `object` may be NULL. */
const cJSON *setting_quietly(const cJSON *object, const char *keys);
bool same_setting(const cJSON *a, const cJSON *b);

/* No integer in a file can equal this. */
#define ABSENT INT64_MIN

typedef struct value_text {
    char text[96];
} value_text;

/* A value as JSON, for messages. */
value_text config_value_text(const cJSON *value);

typedef struct config_entry {
    const char *name;
    const cJSON *value;
    size_t place;
} config_entry;

typedef LIST(config_entry) config_map;

/* An object's members, or a list's strings, sorted for LIST_FIND: cJSON's own search is linear. */
config_map config_map_of(const settings *from, const cJSON *container);

/* For f32, f16 and bf16. */
static inline const char *torch_dtype_name(qc_dtype dtype) {
    if (dtype == QC_F32) {
        return "float32";
    }
    return dtype == QC_F16 ? "float16" : "bfloat16";
}

static inline const char *without_dot_slash(const char *path) {
    return strncmp(path, "./", 2) == 0 ? path + 2 : path;
}

#endif
