#include "checkpoint/formats/transformers.h"

#include "base/file.h"
#include "base/sizes.h"
#include "base/status.h"
#include "checkpoint/conv1d.h"
#include "checkpoint/roles.h"

#include <fnmatch.h>

/* GPTQModel's 4-bit CPU kernel takes only whole groups of at least 32, and outputs in sixteens. */
enum {
    LEAST_GROUP_SIZE = 32,
    OUTPUT_TILE = 16
};

void keep_output_head(const quantization *self) {
    for (size_t i = 0; i < self->job->input->layers.count; i++) {
        if (is_head(self->job->layers[i].info.name)) {
            keep_by_default(self, i, "the format's loaders expect the output head dense");
        }
    }
}

void keep_layers_outside_blocks(const quantization *self) {
    const conversion *job = self->job;
    const char *stack = find_decoder_stack(job->input);
    bool has_blocks = false;
    for (size_t i = 0; i < job->input->layers.count; i++) {
        has_blocks |= is_in_block(job->layers[i].info.name);
    }
    for (size_t i = 0; i < job->input->layers.count; i++) {
        const char *name = job->layers[i].info.name;
        if (stack ? !has_prefix(name, stack) : has_blocks && !is_in_block(name)) {
            keep_by_default(self, i, "the format's usual tools convert only the decoder's blocks");
        }
    }
}

void keep_falcon_layers(const quantization *self) {
    bool is_falcon = strcmp(self->job->input->model.type, "falcon") == 0;
    for (size_t i = 0; is_falcon && i < self->job->input->layers.count; i++) {
        keep_by_default(self, i,
                        "transformers cannot load Falcon's own class of linear layer "
                        "quantized; for other loaders, --include '*.h.*'");
    }
}

void keep_experts(const quantization *self) {
    conversion *job = self->job;
    size_t experts = 0;
    for (size_t i = 0; i < job->input->layers.count; i++) {
        if (is_expert(job->layers[i].info.name)) {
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

void keep_layers_initialized_by_parent(const quantization *self) {
    keep_unless_all(self, is_initialized_by_parent,
                    "transformers cannot load this model with that layer quantized; for other "
                    "loaders, name it with --include");
}

static bool defeats_kernels(const quantization *self, const qc_stored_layer *layer) {
    return layer->in_features % LEAST_GROUP_SIZE != 0 ||
           (self->options.bits == 4 && layer->out_features % OUTPUT_TILE != 0);
}

void keep_layers_that_defeat_kernels(const quantization *self) {
    keep_unless_all(self, defeats_kernels,
                    "transformers needs K to be a multiple of 32, and at 4 bits N one of 16; "
                    "for other loaders, give --group-size or --include");
}

int64_t common_group_size(const quantization *self) {
    const conversion *job = self->job;
    int64_t size = DEFAULT_GROUP_SIZE;
    for (size_t i = 0; i < job->input->layers.count; i++) {
        int64_t divisor = largest_power_dividing(job->layers[i].info.in_features);
        if (!job->layers[i].kept && divisor >= LEAST_GROUP_SIZE) {
            size = min_i64(size, divisor);
        }
    }
    return size;
}

static void keep_conv1d_layers(const quantization *self) {
    const conversion *job = self->job;
    for (size_t i = 0; i < job->input->layers.count; i++) {
        const qc_stored_layer *layer = &job->layers[i].info;
        if (layer->transposed || loaders_expect_conv1d(job->input, layer->name)) {
            keep_by_default(self, i,
                            "it is a Conv1D, which this format's loaders do not convert; use "
                            "--format gptq, or for other loaders --include '*.c_*'");
        }
    }
}

void suit_linear_replacement(quantization *self) {
    keep_output_head(self);
    if (!transformers_could_load(self)) {
        return;
    }
    keep_conv1d_layers(self);
    keep_layers_outside_blocks(self);
    keep_layers_initialized_by_parent(self);
    if (self->options.group_size == 0) {
        self->options.group_size = common_group_size(self);
    }
}

static void warn_of_included_experts(const quantization *self) {
    conversion *job = self->job;
    bool found = false;
    for (size_t i = 0; i < job->input->layers.count; i++) {
        found |= is_expert(job->layers[i].info.name) && !job->layers[i].kept;
    }
    if (found) {
        LIST_ADD(&job->memory, job->warnings,
                 "do not load this with transformers, which misreads or refuses experts that have "
                 "these scales");
    }
}

void suit_compressed_floats(quantization *self, bool decodes_experts) {
    if (!decodes_experts && transformers_could_load(self)) {
        keep_experts(self);
        warn_of_included_experts(self);
    }
    keep_falcon_layers(self);
    suit_linear_replacement(self);
}
