/* Writes the config of compressed-tensors: a group for each scheme that the layers have. */
#include "checkpoint/formats/compressed_tensors.h"

#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "checkpoint/formats/module_names.h"
#include "checkpoint/output.h"
#include "checkpoint/roles.h"
#include "formats/format.h"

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
           a->block.rows == b->block.rows && a->block.columns == b->block.columns &&
           a->is_symmetric == b->is_symmetric && a->has_group_index == b->has_group_index;
}

/* A layer that is one block or one group keeps the strategy of the others, because transformers can
 * apply only one scheme while it decompresses. */
static scale_strategy strategy_of_blocks(const output *to, const qc_stored_layer *layer) {
    int64_t rows = max_i64(layer->block_rows, 1);
    bool is_like_others = rows == to->block.rows && layer->group_size == to->block.columns;
    if (!is_like_others && has_whole_rows(layer)) {
        return rows == 1 ? STRATEGY_CHANNEL : STRATEGY_TENSOR;
    }
    return rows == 1 && layer->in_features % layer->group_size == 0 ? STRATEGY_GROUP
                                                                    : STRATEGY_BLOCK;
}

scale_strategy compressed_strategy(const output *to, const qc_stored_layer *layer) {
    if (strcmp(layer->format, "fp8") == 0) {
        return strategy_of_blocks(to, layer);
    }
    if (strcmp(layer->format, "int") == 0 && to->rows_are_groups) {
        return STRATEGY_CHANNEL;
    }
    return strcmp(layer->format, "nvfp4") == 0 ? STRATEGY_TENSOR_GROUP : STRATEGY_GROUP;
}

static weight_scheme scheme_of(const output *to, const qc_loaded_layer *layer) {
    const qc_stored_layer *info = &layer->info;
    const weight_format *format = format_find(info->format);
    bool has_one_width = (format->widths & (format->widths - 1)) == 0;
    weight_scheme scheme = {.format = format->name,
                            .storage = compressed_storage(format->name),
                            .bits = has_one_width ? __builtin_ctz(format->widths) : info->bits,
                            .is_symmetric =
                                !tensor_present(qc_loaded_tensor(layer, "packed_zeros")),
                            .has_group_index = tensor_present(qc_loaded_tensor(layer, "g_idx"))};
    scheme.strategy = scheme.has_group_index ? STRATEGY_GROUP : compressed_strategy(to, info);
    if (scheme.strategy == STRATEGY_BLOCK) {
        scheme.block = (block_shape){max_i64(info->block_rows, 1), info->group_size};
    } else if (scheme.strategy == STRATEGY_GROUP || scheme.strategy == STRATEGY_TENSOR_GROUP) {
        scheme.group_size = format->least_group_size ? format->least_group_size : info->group_size;
    }
    return scheme;
}

qc_status compressed_note_layer(output *to, const qc_loaded_layer *loaded, qc_error *error) {
    const qc_stored_layer *layer = &loaded->info;
    weight_scheme scheme = scheme_of(to, loaded);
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
            ",\n        \"weights\": {\"type\": \"%s\", \"num_bits\": %" PRId64
            ", \"symmetric\": %s, \"strategy\": \"%s\"",
            strcmp(scheme->format, "int") == 0 ? "int" : "float", scheme->bits,
            scheme->is_symmetric ? "true" : "false", strategy_name(scheme->strategy));
    if (scheme->group_size > 0) {
        fprintf(stream, ", \"group_size\": %" PRId64, scheme->group_size);
    }
    if (scheme->strategy == STRATEGY_BLOCK) {
        fprintf(stream, ", \"block_structure\": [%" PRId64 ", %" PRId64 "]", scheme->block.rows,
                scheme->block.columns);
    }
    qc_dtype scale_dtype = format_find(scheme->format)->usual_scale_dtype;
    if (is_float8_dtype(scale_dtype)) {
        fprintf(stream, ", \"scale_dtype\": \"torch.%s\"",
                scale_dtype == QC_E8M0 ? "uint8" : "float8_e4m3fn");
    }
    fputs(scheme->has_group_index ? ", \"actorder\": \"group\"}\n      }" : "}\n      }", stream);
}

/* transformers decodes all numbered experts by the first group that mentions them, and lets dense
 * ones through only if that group is FP8. So they get such a group, which `ignore` then overrides.
 */
static void print_group_of_dense_experts(FILE *stream, const output *to) {
    bool has_dense = false;
    bool has_quantized = false;
    for (size_t i = 0; i < to->layers.count; i++) {
        const qc_stored_layer *layer = &to->layers.items[i];
        has_dense |= is_expert(layer->name) && is_dense(layer);
        has_quantized |= is_expert(layer->name) && !is_dense(layer);
    }
    if (has_dense && !has_quantized) {
        fputs("\n      \"dense_experts\": {\n        \"format\": \"float-quantized\",\n"
              "        \"targets\": [\"re:.*\\\\.experts\\\\.\\\\d+\\\\.\"],\n"
              "        \"weights\": {\"type\": \"float\", \"num_bits\": 8, \"strategy\": "
              "\"channel\"}\n"
              "      },",
              stream);
    }
}

void compressed_print_config(FILE *stream, output *to) {
    const group_list *groups = to->notes;
    const char *storage = groups->items[0].scheme.storage;
    for (size_t i = 1; i < groups->count; i++) {
        storage =
            strcmp(storage, groups->items[i].scheme.storage) == 0 ? storage : "mixed-precision";
    }
    fprintf(stream,
            "{\n    \"quant_method\": \"" COMPRESSED_TENSORS "\",\n    \"format\": \"%s\",\n"
            "    \"quantization_status\": \"compressed\",\n    \"config_groups\": {",
            storage);
    print_group_of_dense_experts(stream, to);
    for (size_t i = 0; i < groups->count; i++) {
        fprintf(stream, "%s\n      \"group_%zu\": ", i ? "," : "", i);
        print_group(stream, to, &groups->items[i]);
    }
    fputs("\n    },\n    \"ignore\": ", stream);
    name_list dense = dense_layers_and_head(to);
    print_json_strings(stream, targets_for(&to->memory, dense, quantized_layers(to, NULL)), 4);
    fputs("\n  }", stream);
}
