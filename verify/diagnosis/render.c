#include "base/json.h"
#include "verify/diagnosis/diagnosis.h"

#include <inttypes.h>
#include <math.h>

enum {
    WIDTH = 100,
    LABEL_WIDTH = 9
};

/* Wraps the text beside its label. */
static void print_labelled(FILE *out, int indent, const char *label, const char *text) {
    int room = WIDTH - indent - LABEL_WIDTH;
    while (*text) {
        int length = (int)strcspn(text, "\n");
        /* A line that ends in a break is one to copy, and stays whole. */
        const char *space =
            length > room && !text[length] ? memrchr(text, ' ', (size_t)room + 1) : NULL;
        length = space ? (int)(space - text) : length;
        fprintf(out, "%*s%-*s%.*s\n", indent, "", LABEL_WIDTH, label, length, text);
        text += length + (text[length] != '\0');
        label = "";
    }
}

static void print_samples(FILE *out, const diagnosis *d, int indent) {
    fprintf(out, "%*s%-*s%" PRId64 " of %" PRId64 " %s of %s\n", indent, "", LABEL_WIDTH,
            "wrong:", d->wrong, d->total, d->unit, d->output);
    for (int i = 0; i < d->sample_count; i++) {
        const value_sample *s = &d->samples[i];
        fprintf(out, "%*s[%" PRId64 ", %" PRId64 "] is %.9g (0x%0*" PRIx64 "), expected %.9g",
                indent + LABEL_WIDTH, "", s->row, s->column, s->actual, s->hex_digits,
                s->actual_bits, s->expected);
        if (s->bound > 0) {
            fprintf(out, " within %.3g\n", s->bound);
        } else {
            fprintf(out, " (0x%0*" PRIx64 ")\n", s->hex_digits, s->expected_bits);
        }
    }
}

static void print_map(FILE *out, const error_map *map, int indent) {
    fprintf(out,
            "%*s%-*s%s [%" PRId64 ", %" PRId64 "] in cells of %" PRId64 " x %" PRId64
            ": # all wrong, + some, . none\n",
            indent, "", LABEL_WIDTH, "map:", map->output, map->rows, map->columns, map->cell_rows,
            map->cell_columns);
    for (int row = 0; row < MAP_ROWS && map->lines[row][0]; row++) {
        fprintf(out, "%*s%s\n", indent + LABEL_WIDTH, "", map->lines[row]);
    }
}

void diagnosis_text(FILE *out, const diagnosis *d, int indent) {
    if (d->output) {
        print_samples(out, d, indent);
    }
    if (d->map.output) {
        print_map(out, &d->map, indent);
    }
    for (int i = 0; i < d->pattern_count; i++) {
        print_labelled(out, indent, "pattern:", d->patterns[i].text);
    }
    print_labelled(out, indent, "cause:", d->cause.text);
    print_labelled(out, indent, "declare:", d->declaration.text);
}

/* Each of the rest is false, or NULL, if memory ran out. */

static cJSON *append_object(cJSON *array) {
    cJSON *item = array ? cJSON_CreateObject() : NULL;
    return cJSON_AddItemToArray(array, item) ? item : NULL;
}

static bool fill_message(cJSON *object, const message *s) {
    return object && cJSON_AddStringToObject(object, "id", s->id) &&
           cJSON_AddStringToObject(object, "text", s->text);
}

static bool add_message(cJSON *object, const char *name, const message *s) {
    return s->id ? fill_message(cJSON_AddObjectToObject(object, name), s)
                 : cJSON_AddNullToObject(object, name) != NULL;
}

/* JSON has no NaN or infinity, so such a value is null; its bits tell which. */
static bool add_value(cJSON *object, const char *name, double value, const char *bits_name,
                      uint64_t bits, int32_t digits) {
    char hex[24];
    snprintf(hex, sizeof hex, "0x%0*" PRIx64, digits, bits);
    return cJSON_AddNumberToObject(object, name, value) &&
           cJSON_AddStringToObject(object, bits_name, hex);
}

static bool fill_sample(cJSON *object, const value_sample *s) {
    return object && json_add_integer(object, "row", s->row) &&
           json_add_integer(object, "column", s->column) &&
           add_value(object, "expected", s->expected, "expected_bits", s->expected_bits,
                     s->hex_digits) &&
           add_value(object, "actual", s->actual, "actual_bits", s->actual_bits, s->hex_digits) &&
           cJSON_AddNumberToObject(object, "bound", s->bound);
}

static bool add_map(cJSON *parent, const error_map *map) {
    if (!map->output) {
        return cJSON_AddNullToObject(parent, "map");
    }
    cJSON *object = cJSON_AddObjectToObject(parent, "map");
    bool added = object && cJSON_AddStringToObject(object, "output", map->output) &&
                 json_add_integer(object, "rows", map->rows) &&
                 json_add_integer(object, "columns", map->columns) &&
                 json_add_integer(object, "cell_rows", map->cell_rows) &&
                 json_add_integer(object, "cell_columns", map->cell_columns);
    cJSON *lines = added ? cJSON_AddArrayToObject(object, "lines") : NULL;
    added = lines != NULL;
    for (int row = 0; added && row < MAP_ROWS && map->lines[row][0]; row++) {
        added = cJSON_AddItemToArray(lines, cJSON_CreateString(map->lines[row]));
    }
    return added;
}

bool diagnosis_json(const diagnosis *d, cJSON *object) {
    bool added = (d->output ? cJSON_AddStringToObject(object, "output", d->output)
                            : cJSON_AddNullToObject(object, "output")) &&
                 json_add_integer(object, "wrong", d->wrong) &&
                 json_add_integer(object, "total", d->total);
    cJSON *samples = cJSON_AddArrayToObject(object, "samples");
    for (int i = 0; i < d->sample_count; i++) {
        added = added && fill_sample(append_object(samples), &d->samples[i]);
    }
    added = added && samples && add_map(object, &d->map);
    cJSON *patterns = cJSON_AddArrayToObject(object, "patterns");
    for (int i = 0; i < d->pattern_count; i++) {
        added = added && fill_message(append_object(patterns), &d->patterns[i]);
    }
    return added && patterns && add_message(object, "cause", &d->cause) &&
           add_message(object, "declaration", &d->declaration) &&
           (!d->declaration.id || cJSON_AddRawToObject(cJSON_GetObjectItem(object, "declaration"),
                                                       "facts", d->declared_facts));
}
