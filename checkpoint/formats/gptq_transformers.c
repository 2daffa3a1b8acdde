/* What transformers needs of a GPTQ checkpoint. It builds the dense model, and has optimum replace
 * linear layers going by the config alone. If those are not exactly the layers that the file holds
 * quantized, the rest keep random weights, and the model still runs. */
#include "checkpoint/formats/gptq.h"

#include "base/file.h"
#include "checkpoint/formats/module_names.h"
#include "checkpoint/formats/transformers.h"
#include "checkpoint/roles.h"

void gptq_suit_loaders(quantization *self) {
    keep_output_head(self);
    if (!transformers_could_load(self)) {
        return;
    }
    keep_layers_outside_blocks(self);
    keep_falcon_layers(self);
    keep_experts(self);
    keep_layers_initialized_by_parent(self);
    if (self->options.group_size == 0) {
        keep_layers_that_defeat_kernels(self);
        self->options.group_size = common_group_size(self);
    }
}

void gptq_print_modules(FILE *stream, output *to) {
    const char *stack = to->source ? find_decoder_stack(to->source) : NULL;
    const qc_stored_layer *end = LIST_END(to->layers);
    for (const qc_stored_layer *layer = to->layers.items; stack && layer < end; layer++) {
        stack = is_dense(layer) || has_prefix(layer->name, stack) ? stack : NULL;
    }
    name_endings dense = endings_of(&to->memory, dense_modules(to, stack ? stack : ""));
    /* transformers renames some models' modules as it loads them, so a list is only a risk where
     * none is needed. */
    if (stack && dense.reversed.count == 0) {
        return;
    }
    /* The blocks' real name would not do: it depends on the class that the model is loaded as. */
    if (!stack) {
        fputs(",\n    \"block_name_to_quantize\": \"\"", stream);
    }
    /* optimum converts each module whose name ends with an entry, even a convolution. */
    name_list entries = {0};
    for (const qc_stored_layer *layer = to->layers.items; layer < end; layer++) {
        if (!is_dense(layer)) {
            LIST_ADD(&to->memory, entries, own_ending(layer->name, dense));
        }
    }
    sort_distinct(&entries);
    fputs(",\n    \"modules_in_block_to_quantize\": [", stream);
    print_json_strings(stream, entries, 4);
    fputc(']', stream);
}
