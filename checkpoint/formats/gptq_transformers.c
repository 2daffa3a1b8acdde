/* What transformers needs of a GPTQ checkpoint. It builds the dense model, and has optimum replace
 * linear layers going by the config alone. If those are not exactly the layers that the file holds
 * quantized, the rest keep random weights, and the model still runs. */
#include "checkpoint/formats/gptq.h"

#include "base/file.h"
#include "base/sizes.h"
#include "base/status.h"
#include "checkpoint/output.h"
#include "checkpoint/roles.h"
#include "checkpoint/selection.h"

#include <fnmatch.h>
#include <stdlib.h>

/* Its 4-bit CPU kernel takes only whole groups of at least 32, and outputs in sixteens. */
enum {
    LEAST_GROUP_SIZE = 32,
    OUTPUT_TILE = 16
};

static void keep_unconverted_layers(const quantization *self) {
    conversion *job = self->job;
    const char *stack = find_decoder_stack(job->input);
    bool has_blocks = false;
    for (size_t i = 0; i < job->input->layers.count; i++) {
        has_blocks |= is_in_block(job->layers[i].info.name);
    }
    size_t experts = 0;
    for (size_t i = 0; i < job->input->layers.count; i++) {
        const char *name = job->layers[i].info.name;
        if (stack ? !has_prefix(name, stack) : has_blocks && !is_in_block(name)) {
            keep_by_default(self, i, "GPTQ's loaders convert only the decoder's blocks");
        } else if (strcmp(job->input->model.type, "falcon") == 0) {
            keep_by_default(self, i,
                            "transformers cannot load Falcon's own class of linear layer "
                            "quantized; for other loaders, --include '*.h.*'");
        } else if (is_expert(name)) {
            experts += keep_by_default(self, i,
                                       "transformers stacks experts, and cannot load them "
                                       "quantized; for other loaders, --include '*.experts.*'");
        }
    }
    if (experts > 0) {
        LIST_ADD(&job->memory, job->warnings,
                 pool_print(&job->memory,
                            "%zu layers of experts stay dense, because transformers cannot load "
                            "them quantized; for other loaders, add --include '*.experts.*'",
                            experts));
    }
}

typedef bool layer_test(const quantization *self, const qc_stored_layer *layer);

/* For layers on which transformers would stop with an error. A model that has no others can only
 * be meant for another loader, so there they are converted. */
static void keep_unless_all(const quantization *self, layer_test *fails, const char *reason) {
    conversion *job = self->job;
    bool others_remain = false;
    for (size_t i = 0; i < job->input->layers.count; i++) {
        others_remain |= !job->layers[i].kept && !fails(self, &job->layers[i].info);
    }
    for (size_t i = 0; others_remain && i < job->input->layers.count; i++) {
        if (fails(self, &job->layers[i].info) && keep_by_default(self, i, reason)) {
            job->layers[i].does_not_fit = true;
        }
    }
}

/* transformers 5 runs a model's initializer even as it loads, and these models' reach for a
 * layer's `weight`, which a quantized layer lacks. */
static bool is_initialized_by_parent(const quantization *self, const qc_stored_layer *layer) {
    static const struct {
        const char *model_type, *layer;
    } patterns[] = {{"@(gpt2|gpt-sw3|gpt_bigcode)", "c_proj"},
                    {"@(mamba|mamba2|falcon_mamba)", "out_proj"},
                    {"nanochat", "o_proj"},
                    {"recurrent_gemma", "@(?_proj|linear_*)"}};
    bool found = false;
    for (size_t i = 0; i < LENGTH(patterns); i++) {
        found |= fnmatch(patterns[i].model_type, self->job->input->model.type, FNM_EXTMATCH) == 0 &&
                 fnmatch(patterns[i].layer, last_component(layer->name), FNM_EXTMATCH) == 0;
    }
    return found;
}

static bool defeats_kernels(const quantization *self, const qc_stored_layer *layer) {
    return layer->in_features % LEAST_GROUP_SIZE != 0 ||
           (self->options.bits == 4 && layer->out_features % OUTPUT_TILE != 0);
}

/* One group size serves the whole model, and most kernels cannot take a short last group. */
static int64_t common_group_size(const conversion *job) {
    int64_t size = DEFAULT_GROUP_SIZE;
    for (size_t i = 0; i < job->input->layers.count; i++) {
        int64_t divisor = largest_power_dividing(job->layers[i].info.in_features);
        if (!job->layers[i].kept && divisor >= LEAST_GROUP_SIZE) {
            size = min_i64(size, divisor);
        }
    }
    return size;
}

void gptq_suit_loaders(quantization *self) {
    const conversion *job = self->job;
    for (size_t i = 0; i < job->input->layers.count; i++) {
        if (is_head(job->layers[i].info.name)) {
            keep_by_default(self, i, "GPTQ's loaders expect the output head dense");
        }
    }
    /* Without a model_type, transformers could not load it anyway. */
    if (!*job->input->model.type) {
        return;
    }
    keep_unconverted_layers(self);
    keep_unless_all(self, is_initialized_by_parent,
                    "transformers cannot load this model with that layer quantized; for other "
                    "loaders, name it with --include");
    if (self->options.group_size == 0) {
        keep_unless_all(self, defeats_kernels,
                        "transformers needs K to be a multiple of 32, and at 4 bits N one of 16; "
                        "for other loaders, give --group-size or --include");
        self->options.group_size = common_group_size(job);
    }
}

static const char *reversed(pool *memory, const char *text, size_t size) {
    char *copy = pool_allocate(memory, size + 1, 1);
    for (size_t i = 0; copy && i < size; i++) {
        copy[i] = text[size - 1 - i];
    }
    return copy ? copy : "";
}

/* The names of the modules under `scope` that optimum could mistake for quantized layers, which
 * include convolutions. They are reversed and sorted, so that they can be searched by their end. */
static name_list dense_modules(output *to, const char *scope) {
    name_list names = {0};
    for (size_t i = 0; i < to->tensors.count; i++) {
        const qc_stored_tensor *tensor = &to->tensors.items[i].info;
        if (tensor->rank >= 2 && has_prefix(tensor->name, scope) &&
            has_suffix(tensor->name, ".weight")) {
            size_t size = strlen(tensor->name) - strlen(".weight");
            LIST_ADD(&to->memory, names, reversed(&to->memory, tensor->name, size));
        }
    }
    sort_distinct(&names);
    return names;
}

static int compare_ending(const void *ending, const void *reversed_name) {
    const span *text = ending;
    const unsigned char *name = *(const unsigned char *const *)reversed_name;
    int order = 0;
    for (size_t i = 0; i < text->size && order == 0; i++) {
        order = (unsigned char)text->text[text->size - 1 - i] - name[i];
    }
    return order;
}

static bool ends_any(const char *ending, name_list reversed_names) {
    span key = {ending, strlen(ending)};
    return reversed_names.count > 0 && bsearch(&key, reversed_names.items, reversed_names.count,
                                               sizeof *reversed_names.items, compare_ending);
}

/* optimum converts each module whose name ends with an entry. So the layer's name within its block
 * serves, unless a dense module ends the same way; then it takes more, as in layers.3.mlp.fc. */
static const char *entry_for(const char *layer, name_list dense) {
    const char *entry = name_in_block(layer);
    while (entry > layer && (is_number(entry) || ends_any(entry, dense))) {
        entry = component_before(layer, entry - 1);
    }
    return entry;
}

void gptq_print_modules(FILE *stream, output *to) {
    const char *stack = to->source ? find_decoder_stack(to->source) : NULL;
    const qc_stored_layer *end = to->layers.items + to->layers.count;
    for (const qc_stored_layer *layer = to->layers.items; stack && layer < end; layer++) {
        stack = is_dense(layer) || has_prefix(layer->name, stack) ? stack : NULL;
    }
    name_list dense = dense_modules(to, stack ? stack : "");
    /* transformers renames some models' modules as it loads them, so a list is only a risk where
     * none is needed. */
    if (stack && dense.count == 0) {
        return;
    }
    /* The blocks' real name would not do: it depends on the class that the model is loaded as. */
    if (!stack) {
        fputs(",\n    \"block_name_to_quantize\": \"\"", stream);
    }
    name_list entries = {0};
    for (const qc_stored_layer *layer = to->layers.items; layer < end; layer++) {
        if (!is_dense(layer)) {
            LIST_ADD(&to->memory, entries, entry_for(layer->name, dense));
        }
    }
    sort_distinct(&entries);
    fputs(",\n    \"modules_in_block_to_quantize\": [[", stream);
    for (size_t i = 0; i < entries.count; i++) {
        fputs(i ? ",\n      " : "\n      ", stream);
        print_json_string(stream, entries.items[i]);
    }
    fputs("\n    ]]", stream);
}
