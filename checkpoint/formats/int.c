/* The integers of compressed-tensors. A file packs the codes into words or keeps one to a byte, and
 * a loaded layer has them packed either way. */
#include "formats/int.h"

#include "base/status.h"
#include "base/tensor.h"
#include "checkpoint/formats/compressed_tensors.h"
#include "checkpoint/formats/transformers.h"
#include "checkpoint/groupwise.h"
#include "checkpoint/roles.h"
#include "formats/packing.h"

#include <inttypes.h>
#include <stdlib.h>

/* Before this version, a packed layer's zero points were left out if all were 0. */
#define FIRST_VERSION_TO_KEEP_ZEROS "0.10"

enum {
    INT_SIZES = INT_GROUP_INDEX + 1, /* the part that follows the format's tensors */
    NO_GROUP = -1                    /* fills a g_idx that was never computed */
};

static bool is_int_scheme(const weight_scheme *scheme) {
    return scheme && strcmp(scheme->format, "int") == 0;
}

static bool is_packed(const qc_checkpoint *checkpoint, const weight_scheme *scheme,
                      const char *name) {
    return scheme->storage ? strcmp(scheme->storage, PACK_QUANTIZED) == 0
                           : find_tensor(checkpoint, name, "weight_packed") != NULL;
}

/* Without a config, the layer is claimed so that `describe_packed` can ask for one. */
static bool claims_packed(qc_checkpoint *checkpoint, void *config, const char *name) {
    if (!config) {
        const stored_tensor *packed = find_tensor(checkpoint, name, "weight_packed");
        return packed && packed->info.dtype != QC_U8; /* bytes hold FP4 */
    }
    const weight_scheme *scheme = compressed_scheme_for(config, name);
    return is_int_scheme(scheme) && is_packed(checkpoint, scheme, name);
}

static bool claims_bytes(qc_checkpoint *checkpoint, void *config, const char *name) {
    const stored_tensor *weight = find_tensor(checkpoint, name, "weight");
    bool is_quantized =
        (weight && weight->info.dtype == QC_I8) || find_tensor(checkpoint, name, "weight_scale");
    const weight_scheme *scheme = is_quantized ? compressed_scheme_for(config, name) : NULL;
    return is_int_scheme(scheme) && !is_packed(checkpoint, scheme, name);
}

static bool expect_part(qc_checkpoint *checkpoint, const layer_entry *layer, int index,
                        const char *reason) {
    return layer->parts[index] ||
           log_problem(&checkpoint->log, &missing_layer, layer->parts[INT_CODES]->info.file,
                       layer->info.name, "%s, but %s is missing", reason,
                       layer->layout->parts[index].suffix);
}

static bool has_needed_parts(qc_checkpoint *checkpoint, const compressed_config *config,
                             const weight_scheme *scheme, const layer_entry *layer) {
    bool may_omit_zeros =
        layer->parts[INT_SIZES] && strverscmp(config->version, FIRST_VERSION_TO_KEEP_ZEROS) < 0;
    return (scheme->is_symmetric || may_omit_zeros ||
            expect_part(checkpoint, layer, INT_ZEROS, "symmetric is false")) &&
           (!scheme->has_group_index ||
            expect_part(checkpoint, layer, INT_GROUP_INDEX, "actorder is group"));
}

static bool expect_one_value(qc_checkpoint *checkpoint, const stored_tensor *tensor,
                             qc_dtype dtype) {
    qc_tensor view = stored_view(tensor);
    return expect_stored_dtype(checkpoint, tensor, dtype) &&
           (tensor->info.bytes == (int64_t)qc_dtype_bytes(view.dtype) ||
            log_problem(&checkpoint->log, &config_mismatch, tensor->info.file, tensor->info.name,
                        "its shape is %s, but the strategy tensor calls for one value",
                        tensor_shape_text(&view).text));
}

/* Given N and K. `stored_otherwise` is as in expect_layout. */
static bool describe(qc_checkpoint *checkpoint, compressed_config *config, layer_entry *layer,
                     layer_dims dims, uint32_t stored_otherwise) {
    const weight_scheme *scheme = compressed_scheme_for(config, layer->info.name);
    const stored_tensor *scales = layer->parts[INT_SCALES];
    const stored_tensor *zeros = layer->parts[INT_ZEROS];
    if (!has_needed_parts(checkpoint, config, scheme, layer) ||
        !expect_stored_dtype(checkpoint, scales, QC_NONE)) {
        return false;
    }
    dims.bits = (int32_t)scheme->bits;
    dims.group_size = scheme->strategy == STRATEGY_GROUP ? scheme->group_size : dims.k;
    dims.scale_dtype = scales->info.dtype;
    dims.has_zeros = zeros != NULL;
    dims.has_group_index = layer->parts[INT_GROUP_INDEX] != NULL;
    if (scheme->strategy == STRATEGY_TENSOR) {
        return expect_one_value(checkpoint, scales, QC_NONE) &&
               (!zeros || expect_one_value(checkpoint, zeros, QC_I8)) &&
               expect_layout(checkpoint, layer, &dims, &config_mismatch,
                             stored_otherwise | QC_BIT(INT_SCALES) | QC_BIT(INT_ZEROS));
    }
    if (zeros && zeros->info.dtype == QC_I8) {
        return expect_layout(checkpoint, layer, &dims, &config_mismatch,
                             stored_otherwise | QC_BIT(INT_ZEROS)) &&
               expect_matrix(checkpoint, zeros, QC_I8, dims.n, dims.k / dims.group_size);
    }
    return expect_layout(checkpoint, layer, &dims, &config_mismatch, stored_otherwise);
}

/* A row may end in a padded word, so only weight_shape gives K. */
static bool read_sizes(qc_checkpoint *checkpoint, const stored_tensor *stored, layer_dims *dims) {
    problem_log *log = &checkpoint->log;
    qc_dtype dtype = stored->info.dtype == QC_I32 ? QC_I32 : QC_I64;
    qc_tensor sizes;
    if (!expect_vector(checkpoint, stored, dtype, 2) ||
        !log_status(log, stored_load(stored, &sizes, &log->error))) {
        return false;
    }
    const int32_t *narrow = sizes.data;
    const int64_t *wide = sizes.data;
    dims->n = dtype == QC_I32 ? narrow[0] : wide[0];
    dims->k = dtype == QC_I32 ? narrow[1] : wide[1];
    qc_tensor_free(&sizes);
    return true;
}

static bool describe_packed(qc_checkpoint *checkpoint, void *config, layer_entry *layer) {
    if (!config) {
        return !checkpoint->config_is_broken &&
               log_problem(&checkpoint->log, &missing_file, "config.json", layer->info.name,
                           "this layer is stored by " COMPRESSED_TENSORS
                           ", whose quantization_config is missing, and only it gives the width");
    }
    layer_dims dims = {0};
    return read_sizes(checkpoint, layer->parts[INT_SIZES], &dims) &&
           describe(checkpoint, config, layer, dims, 0);
}

static bool describe_bytes(qc_checkpoint *checkpoint, void *config, layer_entry *layer) {
    const stored_tensor *weight = layer->parts[INT_CODES];
    if (!expect_matrix(checkpoint, weight, QC_I8, ANY, ANY)) {
        return false;
    }
    layer_dims dims = {.n = weight->info.shape[0], .k = weight->info.shape[1]};
    return describe(checkpoint, config, layer, dims, QC_BIT(INT_CODES));
}

static bool is_placeholder(const qc_tensor *g_idx) {
    const int32_t *groups = g_idx->data;
    bool found = false;
    for (int64_t k = 0; k < g_idx->shape[0]; k++) {
        found |= groups[k] == NO_GROUP;
    }
    return found;
}

/* K is a whole number of groups, so if none has too many inputs, none has too few. */
static qc_status count_inputs(const qc_stored_layer *info, const int32_t *groups, int64_t *counts,
                              qc_error *error) {
    int64_t group_count = info->in_features / info->group_size;
    for (int64_t k = 0; k < info->in_features; k++) {
        if (groups[k] < 0 || groups[k] >= group_count) {
            return QC_FAIL(error, QC_ERROR_CORRUPT,
                           "weight_g_idx[%" PRId64
                           "] is %d, out of range: the groups are 0 to %" PRId64,
                           k, groups[k], group_count - 1);
        }
        if (++counts[groups[k]] > info->group_size) {
            return QC_FAIL(error, QC_ERROR_CORRUPT,
                           "weight_g_idx gives group %d more than its %" PRId64 " inputs",
                           groups[k], info->group_size);
        }
    }
    return QC_OK;
}

static qc_status validate_g_idx(const qc_stored_layer *info, const qc_tensor *g_idx,
                                qc_error *error) {
    if (is_placeholder(g_idx)) {
        return QC_OK;
    }
    int64_t *counts = calloc((size_t)(info->in_features / info->group_size), sizeof *counts);
    qc_status status =
        counts ? count_inputs(info, g_idx->data, counts, error) : OUT_OF_MEMORY(error);
    free(counts);
    return status;
}

/* Turns signed bytes into the unsigned values that fields hold, in place. */
static qc_status add_offset(const qc_tensor *bytes, int32_t bits, const char *what,
                            qc_error *error) {
    int offset = 1 << (bits - 1);
    int64_t count = qc_tensor_count(bytes);
    for (int64_t i = 0; i < count; i++) {
        int value = (int)((const int8_t *)bytes->data)[i];
        if (value < -offset || value >= offset) {
            return QC_FAIL(error, QC_ERROR_CORRUPT,
                           "%s holds %d at index %" PRId64 ", but %d bits reach from %d to %d",
                           what, value, i, bits, -offset, offset - 1);
        }
        ((uint8_t *)bytes->data)[i] = (uint8_t)(value + offset);
    }
    return QC_OK;
}

/* Allocates the packed form of one of the layer's tensors, as zeros. */
static qc_status allocate_cleared(qc_tensor *tensor, qc_error *error) {
    TRY(qc_tensor_allocate(tensor, error));
    memset(tensor->data, 0, qc_tensor_bytes(tensor));
    return QC_OK;
}

static qc_status pack_codes(packed_layer *packed, qc_loaded_layer *loaded, qc_error *error) {
    const qc_tensor *bytes = qc_loaded_tensor(loaded, "packed");
    TRY(add_offset(bytes, loaded->info.bits, "weight", error));
    TRY(allocate_cleared(&packed->tensors[INT_CODES], error));
    write_code_rows(packed, 0, loaded->info.out_features, bytes->data, false);
    layer_adopt(loaded, "packed", packed->tensors[INT_CODES]);
    return QC_OK;
}

/* One zero point for the whole layer is repeated. */
static qc_status pack_zeros(packed_layer *packed, qc_loaded_layer *loaded, qc_error *error) {
    const qc_tensor *bytes = qc_loaded_tensor(loaded, "packed_zeros");
    const layer_dims *dims = &packed->layout.dims;
    int64_t count = qc_tensor_count(bytes);
    TRY(add_offset(bytes, dims->bits, "weight_zero_point", error));
    TRY(allocate_cleared(&packed->tensors[INT_ZEROS], error));
    for (int64_t i = 0; i < dims->n * dims->row_groups; i++) {
        write_plane_value(packed, ROLE_ZERO, i / dims->row_groups, i % dims->row_groups,
                          ((const uint8_t *)bytes->data)[i % count]);
    }
    layer_adopt(loaded, "packed_zeros", packed->tensors[INT_ZEROS]);
    return QC_OK;
}

static qc_status repeat_scale(packed_layer *packed, qc_loaded_layer *loaded, qc_error *error) {
    qc_tensor *scales = &packed->tensors[INT_SCALES];
    float scale = tensor_float(qc_loaded_tensor(loaded, "scales"), 0);
    TRY(qc_tensor_allocate(scales, error));
    for (int64_t n = 0; n < loaded->info.out_features; n++) {
        tensor_set_float(scales, n, scale);
    }
    layer_adopt(loaded, "scales", *scales);
    return QC_OK;
}

static qc_status finish_load(const layer_entry *layer, qc_loaded_layer *loaded, qc_error *error) {
    const qc_tensor *g_idx = qc_loaded_tensor(loaded, "g_idx");
    if (tensor_present(g_idx)) {
        TRY(validate_g_idx(&layer->info, g_idx, error));
        if (is_placeholder(g_idx)) {
            layer_adopt(loaded, "g_idx", (qc_tensor){0});
        }
    }
    const qc_tensor *scales = qc_loaded_tensor(loaded, "scales");
    layer_dims dims = {.n = layer->info.out_features,
                       .k = layer->info.in_features,
                       .group_size = layer->info.group_size,
                       .bits = layer->info.bits,
                       .scale_dtype = scales->dtype,
                       .has_zeros = true};
    packed_layer packed;
    TRY(format_lay_out(format_find("int"), &dims, &packed, error));
    if (!tensor_same_shape(scales, &packed.tensors[INT_SCALES])) {
        TRY(repeat_scale(&packed, loaded, error));
    }
    if (qc_loaded_tensor(loaded, "packed_zeros")->dtype == QC_I8) {
        TRY(pack_zeros(&packed, loaded, error));
    }
    return qc_loaded_tensor(loaded, "packed")->dtype == QC_I8 ? pack_codes(&packed, loaded, error)
                                                              : QC_OK;
}

static qc_status validate_part(const layer_entry *layer, int index, qc_error *error) {
    qc_tensor tensor;
    TRY(stored_load(layer->parts[index], &tensor, error));
    qc_status status =
        index == INT_GROUP_INDEX
            ? validate_g_idx(&layer->info, &tensor, error)
            : add_offset(&tensor, layer->info.bits, layer->layout->parts[index].suffix, error);
    qc_tensor_free(&tensor);
    return status;
}

/* Any bits are valid in a packed field, but a byte can hold more than 4 bits do. */
static void check_values(qc_checkpoint *checkpoint, const layer_entry *layer) {
    problem_log *log = &checkpoint->log;
    for (int i = 0; i < MAX_PARTS && !log_stopped(log); i++) {
        const stored_tensor *tensor = layer->parts[i];
        bool may_be_too_wide =
            tensor && tensor->info.dtype == QC_I8 && layer->info.bits < BYTE_BITS;
        if (!may_be_too_wide && !(tensor && i == INT_GROUP_INDEX)) {
            continue;
        }
        qc_status status = validate_part(layer, i, &log->error);
        if (status == QC_ERROR_CORRUPT) {
            log_problem(log, may_be_too_wide ? &config_mismatch : &bad_g_idx, tensor->info.file,
                        tensor->info.name, "%s", log->error.message);
        } else {
            log_status(log, status);
        }
    }
}

/* transformers insists on quantized experts, and decodes them without their zero points. */
static void suit_loaders(quantization *self) {
    conversion *job = self->job;
    keep_falcon_layers(self);
    suit_linear_replacement(self);
    bool has_experts = false;
    for (size_t i = 0; i < job->input->layers.count; i++) {
        has_experts |= is_expert(job->layers[i].info.name);
    }
    if (has_experts && self->options.asymmetric && transformers_could_load(self)) {
        LIST_ADD(&job->memory, job->warnings,
                 "transformers cannot load asymmetric experts; for it, leave out --asymmetric");
    }
}

static bool choose(const qc_quantize_options *options, qc_stored_layer *layer, qc_error *reason) {
    layer->dtype = QC_F32;
    return choose_whole_groups(options, layer, reason);
}

static qc_status quantize(quantizer *self, const qc_tensor *weight, qc_loaded_layer *layer,
                          qc_error *error) {
    TRY(quantizer_round(self, weight, layer, error));
    if (!self->options->asymmetric) {
        layer_adopt(layer, "zeros", (qc_tensor){0});
    }
    return quantizer_pack(self, layer, error);
}

#define SHARED_PARTS                                                                               \
    [INT_SCALES] = {"weight_scale", "scales", PART_TELLTALE | PART_FINITE | PART_SCALES},          \
    [INT_ZEROS] = {"weight_zero_point", "packed_zeros", PART_OPTIONAL},                            \
    [INT_GROUP_INDEX] = {"weight_g_idx", "g_idx", PART_OPTIONAL}

static const stored_layout pack_quantized = {
    .variant = "",
    .product = "gemm",
    .dequantize = "dequantize",
    .parts = {[INT_CODES] = {"weight_packed", "packed", PART_TELLTALE},
              SHARED_PARTS,
              [INT_SIZES] = {"weight_shape", "weight_shape", PART_TELLTALE | PART_SIZES}},
    .method = &compressed_tensors_method,
    .claims = claims_packed,
    .describe = describe_packed,
    .check_values = check_values,
    .finish_load = finish_load,
};

static const stored_layout int_quantized = {
    .variant = "",
    .product = "gemm",
    .dequantize = "dequantize",
    .parts = {[INT_CODES] = {"weight", "packed", PART_TELLTALE}, SHARED_PARTS},
    .method = &compressed_tensors_method,
    .needs_config = true,
    .claims = claims_bytes,
    .describe = describe_bytes,
    .check_values = check_values,
    .finish_load = finish_load,
};

const checkpoint_format int_checkpoint = {
    .family = "int",
    .layouts = {&pack_quantized, &int_quantized},
    .options = OPTION_ASYMMETRIC,
    .ties_weights = true,
    .lives_in_model_config = true,
    .suit_loaders = suit_loaders,
    .choose = choose,
    .quantize = quantize,
};
