#include "checkpoint/selection.h"

#include "base/status.h"
#include "checkpoint/roles.h"
#include "formats/format.h"

#include <fnmatch.h>

static qc_status check_width(const qc_format_info *format, const char *option, int32_t bits,
                             qc_error *error) {
    if (format_has_width(format->name, bits)) {
        return QC_OK;
    }
    qc_describe(error, "%s %d is not a width of %s, which has", option, bits, format->name);
    for (int width = 1, listed = 0; width < 32; width++) {
        if (format->bits & QC_BIT(width)) {
            error_append(error, "%s %d", listed++ ? "," : "", width);
        }
    }
    return QC_ERROR_VALUE;
}

static qc_status check_options_apply(const quantization *self, qc_error *error) {
    const qc_quantize_options *options = &self->options;
    const struct {
        unsigned flag;
        bool is_given;
        const char *name;
    } optional[] = {{OPTION_ASYMMETRIC, options->asymmetric, "--asymmetric"},
                    {OPTION_SCALE_RULE, options->scale_rule != NULL, "--scale-rule"},
                    {OPTION_ACTIVATION_BITS, options->activation_bits != 0, "--activation-bits"},
                    {OPTION_BLOCK_ROWS, options->block_rows != 0, "--block-rows"},
                    {OPTION_QUANT_TYPE, options->quant_type != NULL, "--quant-type"}};
    for (size_t i = 0; i < LENGTH(optional); i++) {
        if (optional[i].is_given && !(self->format->options & optional[i].flag)) {
            return QC_FAIL(error, QC_ERROR_VALUE, "%s does not apply to %s; leave it out",
                           optional[i].name, options->format);
        }
    }
    return QC_OK;
}

static qc_status check_scale_rule(const qc_quantize_options *options, qc_error *error) {
    const char *const *rules = format_find(options->format)->scale_rules;
    size_t count = 0;
    for (; rules[count]; count++) {
        if (strcmp(rules[count], options->scale_rule) == 0) {
            return QC_OK;
        }
    }
    qc_describe(error, "--scale-rule takes");
    for (size_t i = 0; i < count; i++) {
        error_append(error, "%s %s", i > 0 ? " or" : "", rules[i]);
    }
    error_append(error, ", not '%s'", options->scale_rule);
    return QC_ERROR_VALUE;
}

static qc_status refuse_format(const char *name, qc_error *error) {
    /* These take in llama.cpp's recipes, such as Q4_K_M. */
    static const char *const gguf_names[] = {"gguf*", "q[0-9]_*", "[it]q[0-9]_*", NULL};
    if (matches_any(name, gguf_names)) {
        return QC_FAIL(error, QC_ERROR_VALUE,
                       "'%s' is a format of GGUF, which quantcheck reads but does not write. Use "
                       "llama.cpp: convert_hf_to_gguf.py, and then llama-quantize",
                       name);
    }
    qc_describe(error, "cannot quantize to '%s'; the formats are", name);
    const qc_format_info *info = NULL;
    for (size_t i = 0; (info = qc_format_at(i)); i++) {
        if (checkpoint_format_named(info->name)) {
            error_append(error, "%s %s", i ? "," : "", info->name);
        }
    }
    return QC_ERROR_VALUE;
}

qc_status check_quantize_options(quantization *self, qc_error *error) {
    qc_quantize_options *options = &self->options;
    const qc_format_info *info = NULL;
    self->format = options->format ? checkpoint_format_named(options->format) : NULL;
    if (!self->format || qc_format_find(options->format, &info, error) != QC_OK) {
        return refuse_format(options->format ? options->format : "", error);
    }
    options->format = info->name;
    int32_t usual_bits = info->bits & QC_BIT(NIBBLE_BITS) ? NIBBLE_BITS : BYTE_BITS;
    options->bits = options->bits ? options->bits : usual_bits;
    if (options->group_size < -1) {
        return QC_FAIL(error, QC_ERROR_VALUE, "the group size must be positive, or -1 for a row");
    }
    TRY(check_width(info, "--bits", options->bits, error));
    TRY(check_options_apply(self, error));
    if (options->scale_rule) {
        TRY(check_scale_rule(options, error));
    }
    if (options->activation_bits) {
        TRY(check_width(info, "--activation-bits", options->activation_bits, error));
    }
    return self->format->check_options ? self->format->check_options(options, error) : QC_OK;
}

static const char *advice_on_name(const quantization *self, const char *name) {
    const qc_checkpoint *input = self->job->input;
    if (find_tensor(input, name, "weight")) {
        return "it is no linear layer, and is always left alone";
    }
    return pool_print(&self->job->memory,
                      has_tensor_under(input, name, strlen(name), ".")
                          ? "only whole names match; for all that is under it, give '%s.*'"
                          : "give a whole name, or a pattern such as '*%s*'",
                      name);
}

/* Returns a flag for each layer, or NULL if memory ran out. */
static bool *match_layers(const quantization *self, const char *option, const char *const *patterns,
                          size_t count) {
    conversion *job = self->job;
    bool *named = pool_allocate(&job->memory, job->input->layers.count, sizeof *named);
    for (size_t p = 0; named && p < count; p++) {
        bool matched = false;
        for (size_t i = 0; i < job->input->layers.count; i++) {
            const char *name = job->layers[i].info.name;
            const char *weight = job->input->layers.items[i].parts[0]->info.name;
            if (strcmp(patterns[p], name) == 0 || strcmp(patterns[p], weight) == 0 ||
                fnmatch(patterns[p], name, 0) == 0) {
                named[i] = matched = true;
            }
        }
        if (!matched) {
            LIST_ADD(&job->memory, job->warnings,
                     pool_print(&job->memory, "%s %s matches no layer: %s", option, patterns[p],
                                advice_on_name(self, patterns[p])));
        }
    }
    return named;
}

bool keep_by_default(const quantization *self, size_t index, const char *reason) {
    qc_converted_layer *layer = &self->job->layers[index];
    if (layer->kept || self->included[index]) {
        return false;
    }
    layer->kept = reason;
    return true;
}

static void keep_for_every_format(const quantization *self, const bool *skipped) {
    conversion *job = self->job;
    const stored_tensor *embedding = find_token_embedding(job->input);
    for (size_t i = 0; i < job->input->layers.count; i++) {
        const layer_entry *layer = &job->input->layers.items[i];
        if (skipped[i]) {
            job->layers[i].kept = "it was skipped on request";
        } else if (has_other_tensors(job->input, layer)) {
            job->layers[i].kept = "it holds more than a weight and a bias, and a quantized layer "
                                  "has no place for the rest";
        } else {
            keep_by_default(self, i, reason_to_stay_dense(job->input, layer, embedding));
        }
    }
}

static void choose_layers(const quantization *self) {
    conversion *job = self->job;
    for (size_t i = 0; i < job->input->layers.count; i++) {
        qc_converted_layer *layer = &job->layers[i];
        qc_stored_layer chosen = {.name = layer->info.name,
                                  .format = self->options.format,
                                  .variant = "",
                                  .bits = self->options.bits,
                                  .in_features = layer->info.in_features,
                                  .out_features = layer->info.out_features,
                                  .dtype = layer->info.dtype,
                                  .has_bias = layer->info.has_bias,
                                  .runtime_mode = ""};
        qc_error reason;
        if (!layer->kept && !self->format->choose(&self->options, &chosen, &reason)) {
            layer->kept = pool_print(&job->memory, "%s", reason.message);
            layer->does_not_fit = true;
        }
        layer->info = layer->kept ? layer->info : chosen;
    }
}

/* Stacked experts are linear layers too, so leaving them alone deserves a word. */
static void warn_of_stacked_experts(conversion *job) {
    for (size_t i = 0; i < job->input->header.tensors.count; i++) {
        const qc_stored_tensor *tensor = &job->input->header.tensors.items[i].info;
        if (is_stack_of_experts(tensor)) {
            LIST_ADD(&job->memory, job->warnings,
                     pool_print(&job->memory,
                                "experts that are stacked in one tensor, such as %s, stay dense: "
                                "these formats hold one matrix to a layer",
                                tensor->name));
            return;
        }
    }
}

qc_status select_layers(quantization *self, qc_error *error) {
    const qc_quantize_options *options = &self->options;
    const bool *skipped = match_layers(self, "--skip", options->skip, options->skip_count);
    self->included = match_layers(self, "--include", options->include, options->include_count);
    if (!skipped || !self->included) {
        return OUT_OF_MEMORY(error);
    }
    keep_for_every_format(self, skipped);
    if (self->format->suit_loaders) {
        self->format->suit_loaders(self);
    }
    choose_layers(self);
    warn_of_stacked_experts(self->job);
    return QC_OK;
}

qc_status check_something_converts(const quantization *self, qc_error *error) {
    const qc_converted_layer *example = NULL;
    for (size_t i = 0; i < self->job->input->layers.count; i++) {
        const qc_converted_layer *layer = &self->job->layers[i];
        if (!layer->kept) {
            return QC_OK;
        }
        example = example && example->does_not_fit ? example : layer;
    }
    if (!example) {
        return QC_FAIL(error, QC_ERROR_SHAPE,
                       "nothing to quantize: the input has no linear layer, which is a matrix "
                       "NAME.weight of f32, f16 or bf16 that is not an embedding");
    }
    return QC_FAIL(
        error, QC_ERROR_SHAPE,
        "no layer can be quantized, so nothing was written. For one, %.300s stays dense: "
        "%s",
        example->info.name, example->kept);
}
