/* Reads GPTQ layers. The tensors decide the width and the groups; the config must agree. */
#include "checkpoint/formats/gptq.h"

#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "checkpoint/groupwise.h"
#include "checkpoint/roles.h"

#include <inttypes.h>

static const problem_kind dense_among_quantized = {
    QC_PROBLEM_WARNING, "dense-among-quantized",
    "Exclude it with a \"-:\" pattern under `dynamic`, or loaders that go by the config will leave "
    "its weights unloaded."};
static const problem_kind nothing_quantized = {
    QC_PROBLEM_WARNING, "nothing-quantized",
    "Remove the quantization config, or fetch the quantized weights."};

/* The columns of qzeros hold N fields, which gives their width, and then the rows of qweight give
 * K.
 */
static bool find_sizes(qc_checkpoint *checkpoint, const layer_entry *layer, layer_dims *dims) {
    const stored_tensor *qweight = layer->parts[GPTQ_CODES];
    const stored_tensor *qzeros = layer->parts[GPTQ_ZEROS];
    const stored_tensor *scales = layer->parts[GPTQ_SCALES];
    if (!expect_matrix(checkpoint, qweight, QC_I32, ANY, ANY) ||
        !expect_matrix(checkpoint, qzeros, QC_I32, ANY, ANY) ||
        !expect_matrix(checkpoint, scales, QC_NONE, qzeros->info.shape[0],
                       qweight->info.shape[1])) {
        return false;
    }
    int64_t n = qweight->info.shape[1];
    int64_t bits = WORD_BITS * qzeros->info.shape[1] / n;
    if (bits * n != WORD_BITS * qzeros->info.shape[1] || !format_has_width("gptq", bits)) {
        log_problem(&checkpoint->log, &bad_tensor, qzeros->info.file, qzeros->info.name,
                    "its shape has %" PRId64 " columns, which do not hold N = %" PRId64
                    " zero points of 2, 3, 4 or 8 bits",
                    qzeros->info.shape[1], n);
        return false;
    }
    if (WORD_BITS * qweight->info.shape[0] % bits != 0) {
        log_problem(&checkpoint->log, &bad_tensor, qweight->info.file, qweight->info.name,
                    "its shape has %" PRId64 " rows, which do not hold whole 3-bit codes",
                    qweight->info.shape[0]);
        return false;
    }
    *dims = (layer_dims){.n = n,
                         .k = WORD_BITS * qweight->info.shape[0] / bits,
                         .bits = (int32_t)bits,
                         .scale_dtype = scales->info.dtype,
                         .has_group_index = layer->parts[GPTQ_GROUP_INDEX] != NULL};
    return true;
}

static bool find_group_size(problem_log *log, const gptq_claims *claims, const layer_entry *layer,
                            layer_dims *dims) {
    const char *file = claims->config->file.file;
    const qc_stored_tensor *scales = &layer->parts[GPTQ_SCALES]->info;
    int64_t k = dims->k;
    int64_t groups = scales->shape[0];
    int64_t size = claims->group_size;
    if (size == ABSENT) {
        dims->group_size = k / groups;
        return k % groups == 0 || log_problem(log, &config_mismatch, scales->file, scales->name,
                                              "its %" PRId64 " groups do not divide K = %" PRId64
                                              ", and no config gives the group_size",
                                              groups, k);
    }
    if (size < 1 && size != -1) {
        return log_problem(log, &bad_setting, file, layer->info.name,
                           "group_size is %" PRId64 ", but must be positive or -1", size);
    }
    dims->group_size = size == -1 ? k : min_i64(size, k);
    return ceil_div(k, dims->group_size) == groups ||
           log_problem(log, &config_mismatch, file, layer->info.name,
                       "group_size is %" PRId64 ", but the shape of scales gives %" PRId64
                       " groups for K = %" PRId64 ", which means %" PRId64 "%s",
                       size, groups, k, ceil_div(k, groups), claims->origin);
}

static bool describe(qc_checkpoint *checkpoint, void *context, layer_entry *layer) {
    problem_log *log = &checkpoint->log;
    gptq_config *config = context;
    const char *name = layer->info.name;
    const gptq_claims *claims = layer->details = gptq_claims_for(config, name);
    layer->info.format = gptq_format_name(config);
    config->layer_count++;
    layer_dims dims = {0};
    if (!find_sizes(checkpoint, layer, &dims)) {
        return false;
    }
    if (claims->excluded) {
        return log_problem(log, &config_mismatch, config->file.file, name,
                           "the config excludes it, but it is quantized%s", claims->origin);
    }
    if (claims->bits != ABSENT && claims->bits != dims.bits) {
        return log_problem(log, &config_mismatch, config->file.file, name,
                           "bits is %" PRId64 ", but the tensors hold %d bits%s", claims->bits,
                           dims.bits, claims->origin);
    }
    return find_group_size(log, claims, layer, &dims) &&
           expect_layout(checkpoint, layer, &dims, &bad_tensor, 0) &&
           (layer->parts[GPTQ_GROUP_INDEX] || !gptq_needs_g_idx(layer) ||
            log_problem(log, &missing_layer, layer->parts[GPTQ_CODES]->info.file, name,
                        "desc_act is true, but g_idx, which holds the order, is missing"));
}

static const char *parent_skeleton(pool *memory, const char *layer) {
    const char *skeleton = name_skeleton(memory, layer, "0");
    const char *dot = strrchr(skeleton, '.');
    return dot && is_in_block(layer) ? pool_text(memory, skeleton, (size_t)(dot - skeleton))
                                     : skeleton;
}

static void report_dense_layers(qc_checkpoint *checkpoint, gptq_config *config) {
    pool scratch = {0};
    name_list quantized = {0};
    const layer_entry *end = LIST_END(checkpoint->layers);
    for (const layer_entry *layer = checkpoint->layers.items; layer < end; layer++) {
        if (!is_dense(&layer->info)) {
            LIST_ADD(&scratch, quantized, parent_skeleton(&scratch, layer->info.name));
        }
    }
    sort_distinct(&quantized);
    for (const layer_entry *layer = checkpoint->layers.items; layer < end; layer++) {
        const char *name = layer->info.name;
        if (is_dense(&layer->info) && LIST_FIND(quantized, parent_skeleton(&scratch, name)) &&
            !reason_to_stay_dense(checkpoint, layer, NULL) &&
            !gptq_claims_for(config, name)->excluded && !config->matcher->has_stopped) {
            log_problem(&checkpoint->log, &dense_among_quantized, layer->parts[0]->info.file, name,
                        "it holds a plain weight, and is read as dense, but the layers like it are "
                        "quantized");
        }
    }
    checkpoint->log.memory.exhausted |= scratch.exhausted;
    pool_free(&scratch);
}

static void check_layers(qc_checkpoint *checkpoint, void *context) {
    gptq_config *config = context;
    problem_log *log = &checkpoint->log;
    if (checkpoint->options.checkpoint_format && config->layer_count == 0 && log->errors == 0) {
        log_status(log, QC_FAIL(&log->error, QC_ERROR_VALUE,
                                "--checkpoint-format does not apply, because the checkpoint has no "
                                "GPTQ layer; leave it out"));
    }
    config->trusts_label = checkpoint->trusts_labels;
    if (config->version == GPTQ_VERSION_UNKNOWN && !config->broken) {
        gptq_infer_version(checkpoint, config);
    }
    size_t dense_count = checkpoint->layers.count - checkpoint->quantized_count;
    if (!config->file.object || dense_count == 0) {
        return;
    }
    if (config->layer_count > 0 && !setting(&config->file, "modules_in_block_to_quantize")) {
        report_dense_layers(checkpoint, config);
    } else if (checkpoint->quantized_count == 0 && log->errors == 0 && !checkpoint->one_file) {
        log_problem(log, &nothing_quantized, config->file.file, "",
                    "it describes GPTQ, but no layer has a qweight");
    }
}

const stored_layout gptq_layout = {
    .variant = "",
    .product = "gemm",
    .dequantize = "dequantize",
    .parts = {[GPTQ_CODES] = {"qweight", "qweight", PART_TELLTALE},
              [GPTQ_ZEROS] = {"qzeros", "qzeros", PART_TELLTALE},
              [GPTQ_SCALES] = {"scales", "scales", PART_FINITE | PART_SCALES},
              [GPTQ_GROUP_INDEX] = {"g_idx", "g_idx", PART_TELLTALE | PART_OPTIONAL}},
    .describe = describe,
    .check_values = gptq_check_values,
    .finish_load = gptq_finish_load,
};

const checkpoint_format gptq_checkpoint = {
    .family = "gptq",
    .method = "gptq",
    .layouts = {&gptq_layout},
    .options = OPTION_ASYMMETRIC,
    .ties_weights = true,
    .base_names = gptq_base_names,
    .read_config = gptq_read_config,
    .check_layers = check_layers,
    .suit_loaders = gptq_suit_loaders,
    .choose = gptq_choose,
    .quantize = gptq_quantize,
    .note_layer = gptq_note_layer,
    .print_config = gptq_print_config,
    .write_config = gptq_write_config,
};
