/* AutoAWQ's GEMM layout. Its tensors have GPTQ's names, so the config or their shapes must tell. */
#include "formats/awq.h"

#include "base/file.h"
#include "base/status.h"
#include "base/tensor.h"
#include "checkpoint/formats/module_names.h"
#include "checkpoint/formats/refit.h"
#include "checkpoint/formats/transformers.h"
#include "checkpoint/groupwise.h"
#include "checkpoint/roles.h"

#include <inttypes.h>
#include <strings.h>

#define METHOD "awq"

enum {
    CODE_BITS = 4
};

/* GPTQ has as many columns of scales as of codes. The first whole layer decides. */
static bool is_packed_along_n(qc_checkpoint *checkpoint) {
    for (size_t i = 0; i < checkpoint->header.tensors.count; i++) {
        const stored_tensor *codes = &checkpoint->header.tensors.items[i];
        if (!has_suffix(codes->info.name, ".qweight") || codes->info.rank != 2) {
            continue;
        }
        const stored_tensor *scales =
            find_tensor(checkpoint, module_of(checkpoint, codes), "scales");
        if (scales && scales->info.rank == 2 && codes->info.bytes > 0) {
            return scales->info.shape[1] == AWQ_OUTPUTS_PER_WORD * codes->info.shape[1];
        }
    }
    return false;
}

/* An old quant_config.json has no quant_method, but may name the kernel that it was packed for. */
static bool recognizes(qc_checkpoint *checkpoint, const cJSON *config) {
    static const char *const kernels[] = {"gemm", "gemv*", "marlin", NULL};
    const char *version = cJSON_GetStringValue(setting_quietly(config, "version"));
    return (version && matches_any(version, kernels)) || is_packed_along_n(checkpoint);
}

typedef struct awq_config {
    const char *file;
    int64_t group_size; /* ABSENT if the tensors alone give it */
} awq_config;

static void check_packing(const settings *file) {
    const char *version = setting_text(file, "version|format|checkpoint_format", "gemm");
    int64_t bits = setting_integer(file, "bits|w_bit", CODE_BITS);
    if (strcasecmp(version, "gemm") != 0) {
        log_problem(file->log, &unsupported_format, file->file, "",
                    "the AWQ version \"%.200s\" is not supported; only gemm is", version);
    } else if (bits != CODE_BITS) {
        log_problem(file->log, &unsupported_format, file->file, "",
                    "bits is %" PRId64 ", but AWQ is supported only at 4 bits", bits);
    } else if (setting_flag(file, "zero_point") == QC_NEVER) {
        log_problem(file->log, &unsupported_format, file->file, "",
                    "zero_point is false, but AWQ's gemm layout always has zero points");
    }
}

static void *read_config(qc_checkpoint *checkpoint) {
    problem_log *log = &checkpoint->log;
    awq_config *config =
        method_is(checkpoint, METHOD) ? pool_allocate(&log->memory, 1, sizeof *config) : NULL;
    if (!config) {
        return NULL;
    }
    settings file = config_of_method(checkpoint, METHOD);
    check_packing(&file);
    *config = (awq_config){file.file, setting_integer(&file, "group_size|q_group_size", ABSENT)};
    if (config->group_size < 1 && config->group_size != -1 && config->group_size != ABSENT) {
        log_problem(log, &bad_setting, file.file, "",
                    "group_size is %" PRId64 ", but must be positive or -1", config->group_size);
        config->group_size = ABSENT;
    }
    return config;
}

static bool describe(qc_checkpoint *checkpoint, void *context, layer_entry *layer) {
    const awq_config *config = context;
    const stored_tensor *codes = layer->parts[AWQ_CODES];
    const stored_tensor *scales = layer->parts[AWQ_SCALES];
    if (!expect_matrix(checkpoint, codes, QC_I32, ANY, ANY) ||
        !expect_matrix(checkpoint, scales, QC_NONE, ANY, ANY)) {
        return false;
    }
    if (scales->info.shape[1] == codes->info.shape[1]) {
        return log_problem(&checkpoint->log, &config_mismatch, config->file, layer->info.name,
                           "the checkpoint is AWQ's, but this layer has the shapes of GPTQ");
    }
    layer_dims dims = {.n = codes->info.shape[1] * AWQ_OUTPUTS_PER_WORD,
                       .k = codes->info.shape[0],
                       .bits = CODE_BITS,
                       .scale_dtype = scales->info.dtype};
    dims.group_size = size_of_even_groups(checkpoint, scales, scales->info.shape[0], dims.k);
    if (dims.group_size == 0 || !expect_layout(checkpoint, layer, &dims, &bad_tensor, 0)) {
        return false;
    }
    int64_t stated = config->group_size == -1 ? dims.k : config->group_size;
    return stated == ABSENT || stated == dims.group_size ||
           log_problem(&checkpoint->log, &config_mismatch, config->file, layer->info.name,
                       "group_size is %" PRId64 ", but the shape of scales gives %" PRId64
                       " groups for K = %" PRId64 ", which means %" PRId64,
                       config->group_size, scales->info.shape[0], dims.k, dims.group_size);
}

/* AWQ folds a factor for each input into the layer before. In these models an activation lies
 * between the two, so the loaders divide its output by NAME.scales, which they insist on. */
static const struct {
    const char *model_type, *activation, *layer_after;
} scaled_activations[] = {{"bloom", "gelu_impl", "dense_4h_to_h"},
                          {"falcon", "act", "dense_4h_to_h"},
                          {"RefinedWebModel", "act", "dense_4h_to_h"},
                          {"gpt_bigcode", "act", "c_proj"},
                          {"gpt_neox", "act", "dense_4h_to_h"},
                          {"gptj", "act", "fc_out"},
                          {"mpt", "act", "down_proj"},
                          {"starcoder2", "act", "c_proj"}};

/* The name of the scales of the activation that feeds the layer, or NULL. */
static const char *activation_scales_name(pool *memory, const qc_checkpoint *model,
                                          const char *layer) {
    static const char *const feed_forward[] = {"*mlp.*", "*ffn.*", NULL};
    const char *last = last_component(layer);
    for (size_t i = 0; i < LENGTH(scaled_activations); i++) {
        if (strcmp(model->model.type, scaled_activations[i].model_type) == 0 &&
            strcmp(last, scaled_activations[i].layer_after) == 0 &&
            matches_any(layer, feed_forward)) {
            return pool_print(memory, "%.*s%s.scales", (int)(last - layer), layer,
                              scaled_activations[i].activation);
        }
    }
    return NULL;
}

static stored_tensor *find_activation_scales(pool *memory, const qc_checkpoint *model,
                                             const char *layer) {
    const char *name = activation_scales_name(memory, model, layer);
    return name ? LIST_FIND(model->header.tensors, name) : NULL;
}

/* They count as part of the layer that they feed, so no conversion copies them unasked. */
static void claim_activation_scales(qc_checkpoint *checkpoint, void *config) {
    for (size_t i = 0; config && i < checkpoint->layers.count; i++) {
        const qc_stored_layer *layer = &checkpoint->layers.items[i].info;
        stored_tensor *scales =
            find_activation_scales(&checkpoint->log.memory, checkpoint, layer->name);
        if (scales && expect_vector(checkpoint, scales, QC_NONE, layer->in_features)) {
            scales->info.in_layer = true;
        }
    }
}

static qc_status divide_columns(const qc_tensor *weight, const qc_tensor *scales, qc_error *error) {
    int64_t k = weight->shape[1];
    for (int64_t column = 0; column < k; column++) {
        float scale = tensor_float(scales, column);
        if (scale == 0 || !isfinite(scale)) {
            return QC_FAIL(error, QC_ERROR_CORRUPT,
                           "AWQ's scale of an activation is 0 or not finite, at index %" PRId64,
                           column);
        }
    }
    for (int64_t i = 0; i < qc_tensor_count(weight); i++) {
        tensor_set_float(weight, i, tensor_float(weight, i) / tensor_float(scales, i % k));
    }
    return QC_OK;
}

/* A dense model does not divide the activation, so the weights that it meets are divided. */
static qc_status fold_activation_scales(const qc_checkpoint *checkpoint, qc_loaded_layer *dense,
                                        qc_error *error) {
    pool scratch = {0};
    const stored_tensor *stored = find_activation_scales(&scratch, checkpoint, dense->info.name);
    bool is_exhausted = scratch.exhausted;
    pool_free(&scratch);
    if (!stored) {
        return is_exhausted ? OUT_OF_MEMORY(error) : QC_OK;
    }
    qc_tensor scales;
    TRY(layer_convert(dense, "weight", QC_F32, error));
    TRY(stored_load(stored, &scales, error));
    qc_status status = divide_columns(qc_loaded_tensor(dense, "weight"), &scales, error);
    qc_tensor_free(&scales);
    return status;
}

static qc_status write_ones(output *to, const char *name, int64_t count, qc_error *error) {
    qc_tensor ones = vector_view(NULL, QC_F16, count);
    TRY(qc_tensor_allocate(&ones, error));
    for (int64_t i = 0; i < count; i++) {
        tensor_set_float(&ones, i, 1);
    }
    qc_status status = output_tensor(to, name, &ones, error);
    qc_tensor_free(&ones);
    return status;
}

static qc_status write_activation_scales(output *to, qc_error *error) {
    for (size_t i = 0; to->source && i < to->layers.count; i++) {
        const qc_stored_layer *layer = &to->layers.items[i];
        const char *name = activation_scales_name(&to->memory, to->source, layer->name);
        const stored_tensor *stored = name ? LIST_FIND(to->source->header.tensors, name) : NULL;
        if (name && !stored) {
            TRY(write_ones(to, name, layer->in_features, error));
        } else if (stored && stored->info.in_layer) {
            TRY(output_copy(to, stored, error));
        }
    }
    return QC_OK;
}

static void suit_loaders(quantization *self) {
    bool is_for_transformers = transformers_could_load(self);
    bool has_default_groups = self->options.group_size == 0;
    if (is_for_transformers) {
        keep_experts(self);
    }
    suit_linear_replacement(self);
    if (is_for_transformers && has_default_groups) {
        keep_layers_that_defeat_kernels(self);
    }
}

static bool choose(const qc_quantize_options *options, qc_stored_layer *layer, qc_error *reason) {
    layer->dtype = QC_F16;
    if (layer->out_features % AWQ_OUTPUTS_PER_WORD != 0) {
        qc_describe(reason,
                    "N = %" PRId64 " is not a multiple of 8, the codes in a word; --format int "
                    "would fit",
                    layer->out_features);
        return false;
    }
    return choose_whole_groups(options, layer, reason);
}

static qc_status quantize(quantizer *self, const qc_tensor *weight, qc_loaded_layer *layer,
                          qc_error *error) {
    TRY(quantizer_round(self, weight, layer, error));
    if (!self->planning) {
        refit_clipped_groups(weight, layer);
    }
    return quantizer_pack(self, layer, error);
}

/* The notes are the config's group_size. */
static qc_status note_layer(output *to, const qc_loaded_layer *layer, qc_error *error) {
    int64_t *group_size = output_notes(to, sizeof *group_size);
    if (!group_size) {
        return OUT_OF_MEMORY(error);
    }
    if (*group_size != 0 && *group_size != layer->info.group_size) {
        if (!to->rows_are_groups) {
            return QC_FAIL(error, QC_ERROR_VALUE,
                           "its groups have %" PRId64 " weights and an earlier layer's %" PRId64
                           ", but AWQ's config has one group_size",
                           layer->info.group_size, *group_size);
        }
        *group_size = -1;
    } else {
        *group_size = layer->info.group_size;
    }
    return QC_OK;
}

/* The distinct names, a line each. */
static const char *joined(pool *memory, name_list names) {
    sort_distinct(&names);
    size_t size = 1;
    for (size_t i = 0; i < names.count; i++) {
        size += strlen(names.items[i]) + 1;
    }
    char *text = pool_allocate(memory, size, 1);
    char *end = text;
    for (size_t i = 0; text && i < names.count; i++) {
        end = stpcpy(stpcpy(end, names.items[i]), "\n");
    }
    return text ? text : "";
}

/* transformers leaves a module dense if its name ends with an entry, and AutoAWQ if its name within
 * the block contains one. So mlp.gate would not do beside a quantized mlp.gate_proj. */
static name_list modules_to_not_convert(output *to) {
    pool *memory = &to->memory;
    name_list quantized = {0};
    name_list in_blocks = {0};
    const qc_stored_layer *end = LIST_END(to->layers);
    for (const qc_stored_layer *layer = to->layers.items; layer < end; layer++) {
        if (!is_dense(layer)) {
            LIST_ADD(memory, quantized, layer->name);
            LIST_ADD(memory, in_blocks, name_in_block(layer->name));
        }
    }
    name_endings endings = endings_of(memory, quantized);
    const char *within_blocks = joined(memory, in_blocks);
    name_list entries = {0};
    for (const qc_stored_layer *layer = to->layers.items; layer < end; layer++) {
        if (is_dense(layer)) {
            const char *ending = own_ending(layer->name, endings);
            LIST_ADD(memory, entries, strstr(within_blocks, ending) ? layer->name : ending);
        }
    }
    sort_distinct(&entries);
    return entries;
}

static void print_config(FILE *stream, output *to) {
    const int64_t *group_size = to->notes;
    fprintf(stream,
            "{\n    \"quant_method\": \"" METHOD "\",\n    \"version\": \"gemm\",\n"
            "    \"bits\": %d,\n    \"group_size\": %" PRId64 ",\n    \"zero_point\": true,\n"
            "    \"modules_to_not_convert\": ",
            CODE_BITS, *group_size);
    print_json_strings(stream, modules_to_not_convert(to), 4);
    fputs("\n  }", stream);
}

static const stored_layout gemm_layout = {
    .variant = "",
    .product = "gemm",
    .dequantize = "dequantize",
    .parts = {[AWQ_CODES] = {"qweight", "qweight", PART_TELLTALE},
              [AWQ_ZEROS] = {"qzeros", "qzeros", PART_TELLTALE},
              [AWQ_SCALES] = {"scales", "scales", PART_FINITE | PART_SCALES}},
    .needs_config = true,
    .describe = describe,
};

const checkpoint_format awq_checkpoint = {
    .family = "awq",
    .method = METHOD,
    .layouts = {&gemm_layout},
    .options = OPTION_ASYMMETRIC,
    .ties_weights = true,
    .lives_in_model_config = true,
    .recognizes = recognizes,
    .read_config = read_config,
    .check_layers = claim_activation_scales,
    .fold_into_dense = fold_activation_scales,
    .suit_loaders = suit_loaders,
    .choose = choose,
    .quantize = quantize,
    .note_layer = note_layer,
    .write_extra_tensors = write_activation_scales,
    .print_config = print_config,
};
