/* DASH-Q's tensors are flat, so each layer's sizes come from its entry in the config. */
#include "formats/dashq.h"
#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "checkpoint/formats/refit.h"
#include "checkpoint/groupwise.h"
#include "checkpoint/output.h"
#include "checkpoint/quantizer.h"

#include <inttypes.h>
#include <strings.h>

#define CONFIG_FILE "dashq_config.json"
#define FORMAT_NAME "dashq-packed-linear"

typedef struct dashq_config {
    settings file;
    config_map modules;
    bool broken; /* and already reported */
} dashq_config;

static void *read_config(qc_checkpoint *checkpoint) {
    dashq_config *config = pool_allocate(&checkpoint->log.memory, 1, sizeof *config);
    if (!config) {
        return NULL;
    }
    config->file = checkpoint_config(checkpoint, "config.json");
    const cJSON *modules = setting_object(&config->file, "dashq_modules");
    size_t errors = checkpoint->log.errors;
    if (!modules || !modules->child) {
        config->file = checkpoint_config(checkpoint, CONFIG_FILE);
        const char *format = setting_text(&config->file, "format", FORMAT_NAME);
        if (strcasecmp(format, FORMAT_NAME) != 0) {
            log_problem(&checkpoint->log, &unsupported_format, CONFIG_FILE, "",
                        "the format \"%.200s\" is not supported; only " FORMAT_NAME " is", format);
        }
        modules = setting_object(&config->file, "quantized_modules");
    }
    config->modules = config_map_of(&config->file, modules);
    config->broken = checkpoint->log.errors > errors;
    return config;
}

static qc_dtype read_dtype(const settings *module) {
    static const struct {
        const char *name;
        qc_dtype dtype;
    } spellings[] = {{"float16", QC_F16}, {"fp16", QC_F16},      {"half", QC_F16},
                     {"bf16", QC_BF16},   {"bfloat16", QC_BF16}, {"float32", QC_F32},
                     {"fp32", QC_F32}};
    const char *text = setting_text(module, "linear_dtype", "float16");
    const char *name = strncasecmp(text, "torch.", 6) == 0 ? text + 6 : text;
    for (size_t i = 0; i < LENGTH(spellings); i++) {
        if (strcasecmp(name, spellings[i].name) == 0) {
            return spellings[i].dtype;
        }
    }
    log_problem(module->log, &bad_setting, module->file, module->layer,
                "linear_dtype must be float16, bfloat16 or float32, not \"%.100s\"", text);
    return QC_NONE;
}

static int64_t read_size(const settings *module, const char *key) {
    size_t errors = module->log->errors;
    int64_t size = setting_integer(module, key, 0);
    if (size < 1 && module->log->errors == errors) {
        log_problem(module->log, &bad_setting, module->file, module->layer,
                    "%s is missing, or is not positive", key);
    }
    return size;
}

static bool read_module(const settings *module, layer_dims *dims) {
    problem_log *log = module->log;
    size_t errors = log->errors;
    int64_t bits = read_size(module, "nbits");
    int64_t described_k = read_size(module, "in_features");
    int64_t k = setting_integer(module, "quant_in_features", 0);
    dims->k = k ? k : described_k;
    dims->n = read_size(module, "out_features");
    dims->group_size = read_size(module, "group_size");
    dims->dtype = read_dtype(module);
    if (log->errors > errors) {
        return false;
    }
    if (!format_has_width("dashq", bits)) {
        return log_problem(log, &bad_setting, module->file, module->layer,
                           "nbits is %" PRId64 ", but must be 1 to 8", bits);
    }
    dims->bits = (int32_t)bits;
    int64_t count = 0;
    if (k < 0 || !size_multiply(dims->n, dims->k, &count) || count % dims->group_size != 0) {
        return log_problem(log, &bad_setting, module->file, module->layer,
                           "%" PRId64 " x %" PRId64
                           " weights do not make whole groups of group_size %" PRId64,
                           dims->n, dims->k, dims->group_size);
    }
    int64_t groups = count / dims->group_size;
    int64_t stated = setting_integer(module, "num_groups", groups);
    return stated == groups ||
           log_problem(log, &config_mismatch, module->file, module->layer,
                       "num_groups is %" PRId64 ", but the sizes give %" PRId64, stated, groups);
}

static bool expect_floats(qc_checkpoint *checkpoint, const stored_tensor *tensor) {
    return is_float8(tensor) || expect_stored_dtype(checkpoint, tensor, QC_NONE);
}

static bool report_unlisted(problem_log *log, const dashq_config *config, const char *name) {
    if (config->file.object) {
        return log_problem(log, &config_mismatch, config->file.file, name,
                           "the weights have this DASH-Q layer, but the config lacks it");
    }
    return log_problem(log, &missing_file, config->file.file, name,
                       "the file is missing, and only it gives this DASH-Q layer's sizes");
}

static bool describe(qc_checkpoint *checkpoint, void *context, layer_entry *layer) {
    const dashq_config *config = context;
    qc_stored_layer *info = &layer->info;
    const config_entry *entry = LIST_FIND(config->modules, info->name);
    if (!entry) {
        return !config->broken && report_unlisted(&checkpoint->log, config, info->name);
    }
    settings module = {&checkpoint->log, config->file.file, info->name, entry->value};
    layer_dims dims = {.scale_dtype = loaded_dtype(layer, DASHQ_SCALES),
                       .zero_dtype = loaded_dtype(layer, DASHQ_ZEROS)};
    return read_module(&module, &dims) && expect_floats(checkpoint, layer->parts[DASHQ_SCALES]) &&
           expect_floats(checkpoint, layer->parts[DASHQ_ZEROS]) &&
           expect_layout(checkpoint, layer, &dims, &config_mismatch, 0);
}

static void check_layers(qc_checkpoint *checkpoint, void *context) {
    const dashq_config *config = context;
    for (size_t i = 0; i < config->modules.count; i++) {
        expect_listed_layer(checkpoint, config->file.file, config->modules.items[i].name,
                            "W_q_packed");
    }
}

static bool choose(const qc_quantize_options *options, qc_stored_layer *layer, qc_error *reason) {
    int64_t count = layer->out_features * layer->in_features;
    layer->group_size = chosen_group_size(options, layer->in_features);
    if (count % layer->group_size == 0) {
        return true;
    }
    qc_describe(reason,
                "N x K = %" PRId64 " is not a multiple of the group size %" PRId64
                "; --group-size %" PRId64 " would fit",
                count, layer->group_size, layer->in_features);
    return false;
}

static void set_code(uint32_t *words, int bits, int64_t index, uint32_t code) {
    int64_t codes_per_word = WORD_BITS / bits;
    int64_t shift = index % codes_per_word * bits;
    uint32_t *word = &words[index / codes_per_word];
    *word = (*word & ~(((1U << bits) - 1) << shift)) | code << shift;
}

/* Repairs each group whose subnormal scale was rounded down. */
static void refit_tiny_groups(const qc_tensor *weight, const qc_loaded_layer *layer) {
    const qc_stored_layer *info = &layer->info;
    const qc_tensor *scales = qc_loaded_tensor(layer, "scale");
    const qc_tensor *zeros = qc_loaded_tensor(layer, "zero");
    uint32_t *words = qc_loaded_tensor(layer, "W_q_packed")->data;
    float least_normal = ldexpf(1, min_exponent(QC_F16));
    int top = (1 << info->bits) - 1;
    for (int64_t j = 0; j < scales->shape[0]; j++) {
        float scale = tensor_float(scales, j);
        if (scale >= least_normal) {
            continue;
        }
        weight_group values = measure_group(weight, j * info->group_size, info->group_size);
        if (values.high - values.low <= scale * (float)(top + 1)) {
            continue;
        }
        scale = round_away_from_zero(QC_F16, (values.high - values.low) / (float)top);
        float zero = round_float(QC_F16, fabsf(values.low) / scale);
        tensor_set_float(scales, j, scale);
        tensor_set_float(zeros, j, zero);
        for (int64_t i = values.first; i < values.end; i++) {
            set_code(words, info->bits, i,
                     nearest_code(tensor_float(weight, i) / scale + zero, top));
        }
    }
}

static qc_status quantize(quantizer *self, const qc_tensor *weight, qc_loaded_layer *layer,
                          qc_error *error) {
    TRY(quantizer_apply(self, "quantize", weight, layer, error));
    if (!self->planning) {
        refit_tiny_groups(weight, layer);
    }
    return QC_OK;
}

typedef LIST(qc_dtype) dtype_list; /* of each layer's scales */

static qc_status note_layer(output *to, const qc_loaded_layer *layer, qc_error *error) {
    dtype_list *dtypes = output_notes(to, sizeof *dtypes);
    if (dtypes) {
        LIST_ADD(&to->memory, *dtypes, qc_loaded_tensor(layer, "scale")->dtype);
    }
    return to->memory.exhausted ? OUT_OF_MEMORY(error) : QC_OK;
}

static void print_modules(FILE *stream, output *to) {
    const dtype_list *scale_dtypes = to->notes;
    size_t printed = 0;
    fputs("{\n  \"format\": \"" FORMAT_NAME "\",\n  \"format_version\": 1,\n", stream);
    /* The dashq package builds a text-only model unless it is told otherwise. */
    if (to->source && to->source->model.has_vision) {
        fputs("  \"model_class\": \"image_text_to_text\",\n", stream);
    }
    fputs("  \"quantized_modules\": {", stream);
    for (size_t i = 0; i < to->layers.count; i++) {
        const qc_stored_layer *layer = &to->layers.items[i];
        if (is_dense(layer)) {
            continue;
        }
        fputs(printed ? ",\n    " : "\n    ", stream);
        print_json_string(stream, layer->name);
        fprintf(stream,
                ": {\"in_features\": %" PRId64 ", \"out_features\": %" PRId64
                ", \"quant_in_features\": %" PRId64 ", \"nbits\": %d, \"group_size\": %" PRId64
                ", \"num_groups\": %" PRId64 ", \"linear_dtype\": \"%s\""
                ", \"scale_zero_dtype\": \"%s\", \"packing\": \"int%d_packed_u32\"}",
                layer->in_features, layer->out_features, layer->in_features, layer->bits,
                layer->group_size, layer->out_features * layer->in_features / layer->group_size,
                torch_dtype_name(layer->dtype), torch_dtype_name(scale_dtypes->items[printed++]),
                layer->bits);
    }
    fputs("\n  }\n}\n", stream);
}

static qc_status write_config(output *to, qc_error *error) {
    return output_text(to, CONFIG_FILE, print_modules, error);
}

static const stored_layout dashq_layout = {
    .variant = "",
    .product = "gemm",
    .dequantize = "dequantize",
    .parts = {[DASHQ_CODES] = {"W_q_packed", "W_q_packed", PART_TELLTALE},
              [DASHQ_SCALES] = {"scale", "scale", PART_FINITE | PART_SCALES | PART_WIDENED},
              [DASHQ_ZEROS] = {"zero", "zero", PART_FINITE | PART_WIDENED}},
    .describe = describe,
};

const checkpoint_format dashq_checkpoint = {
    .family = "dashq",
    .method = "dashq",
    .layouts = {&dashq_layout},
    .config_keys = {"dashq_modules", "dashq"},
    .config_file = CONFIG_FILE,
    .options = OPTION_ASYMMETRIC,
    .read_config = read_config,
    .check_layers = check_layers,
    .choose = choose,
    .quantize = quantize,
    .note_layer = note_layer,
    .write_config = write_config,
};
