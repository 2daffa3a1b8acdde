/* Writes the config of compressed-tensors: a group for each scheme that the layers have. */
#include "checkpoint/formats/compressed_tensors.h"

#include "base/status.h"
#include "checkpoint/formats/module_names.h"
#include "checkpoint/output.h"
#include "checkpoint/roles.h"

#include <inttypes.h>

/* Past so many, names are listed instead, since each pattern is tried on every module. */
enum {
    MOST_PATTERNS = 256
};

typedef struct scheme_group {
    weight_scheme scheme;
    name_list layers;
} scheme_group;

typedef LIST(scheme_group) group_list;

static bool is_same_scheme(const weight_scheme *a, const weight_scheme *b) {
    return strcmp(a->storage, b->storage) == 0 && a->bits == b->bits &&
           a->strategy == b->strategy && a->group_size == b->group_size &&
           a->is_symmetric == b->is_symmetric && a->has_group_index == b->has_group_index;
}

qc_status compressed_note_layer(output *to, const qc_stored_layer *layer, weight_scheme scheme,
                                qc_error *error) {
    if (strlen(layer->name) > MAX_MATCHED_NAME) {
        return QC_FAIL(error, QC_ERROR_SHAPE,
                       "its name has over %d bytes, so the config's patterns could not be matched",
                       MAX_MATCHED_NAME);
    }
    group_list *groups = output_notes(to, sizeof *groups);
    if (!groups) {
        return OUT_OF_MEMORY(error);
    }
    size_t i = 0;
    while (i < groups->count && !is_same_scheme(&groups->items[i].scheme, &scheme)) {
        i++;
    }
    if (i == groups->count) {
        LIST_ADD(&to->memory, *groups, ((scheme_group){.scheme = scheme}));
    }
    if (i < groups->count) {
        LIST_ADD(&to->memory, groups->items[i].layers, layer->name);
    }
    return to->memory.exhausted ? OUT_OF_MEMORY(error) : QC_OK;
}

static void add_names(pool *memory, name_list *names, name_list more) {
    for (size_t i = 0; i < more.count; i++) {
        LIST_ADD(memory, *names, more.items[i]);
    }
}

#define ANY_START "re:(.*\\.)?"

/* One pattern serves the layer in every block, unless it would match one of the others. In a
 * skeleton, every number is 0. */
static const char *target_for(pool *memory, const char *name, name_endings other_names,
                              name_endings other_skeletons) {
    if (strcmp(name, HEAD_NAME) == 0) {
        return name;
    }
    const char *ending = own_ending(name_skeleton(memory, name, "0"), other_skeletons);
    if (!ends_any(ending, other_skeletons)) {
        return pattern_for_name(memory, ANY_START, name_skeleton(memory, ending, ANY_NUMBER));
    }
    ending = own_ending(name, other_names);
    return ends_any(ending, other_names) ? name : pattern_for_name(memory, ANY_START, ending);
}

/* Targets that match all of `wanted` and none of `others`. They go by how a name ends, because
 * transformers changes how some begin as it loads them. */
static name_list targets_for(pool *memory, name_list wanted, name_list others) {
    name_list skeletons = {0};
    for (size_t i = 0; i < others.count; i++) {
        LIST_ADD(memory, skeletons, name_skeleton(memory, others.items[i], "0"));
    }
    name_endings other_names = endings_of(memory, others);
    name_endings other_skeletons = endings_of(memory, skeletons);
    name_list targets = {0};
    for (size_t i = 0; i < wanted.count; i++) {
        LIST_ADD(memory, targets,
                 target_for(memory, wanted.items[i], other_names, other_skeletons));
    }
    sort_distinct(&targets);
    return targets.count > MOST_PATTERNS ? wanted : targets;
}

/* The names of the quantized layers, but for those of one group, which may be NULL. */
static name_list quantized_layers(output *to, const scheme_group *except) {
    const group_list *groups = to->notes;
    name_list names = {0};
    for (size_t i = 0; i < groups->count; i++) {
        if (&groups->items[i] != except) {
            add_names(&to->memory, &names, groups->items[i].layers);
        }
    }
    return names;
}

static name_list dense_layers(output *to) {
    name_list names = {0};
    for (size_t i = 0; i < to->layers.count; i++) {
        if (is_dense(&to->layers.items[i])) {
            LIST_ADD(&to->memory, names, to->layers.items[i].name);
        }
    }
    sort_distinct(&names);
    return names;
}

/* `ignore` wins over the targets, so they may match the dense layers, but not other modules. */
static name_list modules_to_miss(output *to, const scheme_group *group) {
    name_list others = quantized_layers(to, group);
    name_list ignored = dense_layers(to);
    name_list dense = dense_modules(to, "");
    for (size_t i = 0; i < dense.count; i++) {
        if (!LIST_FIND(ignored, dense.items[i])) {
            LIST_ADD(&to->memory, others, dense.items[i]);
        }
    }
    return others;
}

static void print_group(FILE *stream, output *to, const scheme_group *group) {
    const weight_scheme *scheme = &group->scheme;
    name_list others = modules_to_miss(to, group);
    fprintf(stream, "{\n        \"format\": \"%s\",\n        \"targets\": ", scheme->storage);
    print_json_strings(stream, targets_for(&to->memory, group->layers, others), 8);
    fprintf(stream,
            ",\n        \"weights\": {\"type\": \"int\", \"num_bits\": %" PRId64
            ", \"symmetric\": %s, \"strategy\": \"%s\"",
            scheme->bits, scheme->is_symmetric ? "true" : "false", strategy_name(scheme->strategy));
    if (scheme->strategy == STRATEGY_GROUP) {
        fprintf(stream, ", \"group_size\": %" PRId64, scheme->group_size);
    }
    fputs(scheme->has_group_index ? ", \"actorder\": \"group\"}\n      }" : "}\n      }", stream);
}

/* A tied head is in no file, but the library's own tools list it too. */
static name_list ignored_modules(output *to) {
    name_list dense = dense_layers(to);
    bool has_head = false;
    for (size_t i = 0; i < to->layers.count; i++) {
        has_head |= strcmp(to->layers.items[i].name, HEAD_NAME) == 0;
    }
    if (!has_head) {
        LIST_ADD(&to->memory, dense, HEAD_NAME);
    }
    return targets_for(&to->memory, dense, quantized_layers(to, NULL));
}

void compressed_print_config(FILE *stream, output *to) {
    const group_list *groups = to->notes;
    fprintf(stream,
            "{\n    \"quant_method\": \"" COMPRESSED_TENSORS "\",\n    \"format\": \"%s\",\n"
            "    \"quantization_status\": \"compressed\",\n    \"config_groups\": {",
            groups->items[0].scheme.storage);
    for (size_t i = 0; i < groups->count; i++) {
        fprintf(stream, "%s\n      \"group_%zu\": ", i ? "," : "", i);
        print_group(stream, to, &groups->items[i]);
    }
    fputs("\n    },\n    \"ignore\": ", stream);
    print_json_strings(stream, ignored_modules(to), 4);
    fputs("\n  }", stream);
}
