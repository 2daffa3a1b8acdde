#include "checkpoint/formats/floats.h"

#include "base/file.h"
#include "base/status.h"
#include "base/tensor.h"
#include "checkpoint/names.h"

bool relabel_part(qc_checkpoint *checkpoint, layer_entry *layer, int index, qc_tensor view) {
    struct {
        stored_tensor tensor;
        int64_t shape[2];
    } *copy = pool_allocate(&checkpoint->log.memory, 1, sizeof *copy);
    if (!copy) {
        return false;
    }
    memcpy(copy->shape, view.shape, sizeof copy->shape);
    copy->tensor = *layer->parts[index];
    copy->tensor.type = element_type_of(view.dtype);
    qc_stored_tensor *info = &copy->tensor.info;
    info->dtype = view.dtype;
    info->dtype_name = copy->tensor.type->name;
    info->rank = view.rank;
    info->shape = copy->shape;
    info->bytes = (int64_t)qc_tensor_bytes(&view);
    layer->parts[index]->checked = true; /* its own label says nothing about its values */
    layer->parts[index] = &copy->tensor;
    return true;
}

bool relabel_bytes_as_e8m0(qc_checkpoint *checkpoint, layer_entry *layer, int index) {
    qc_tensor view = stored_view(layer->parts[index]);
    if (view.dtype != QC_U8 || view.rank > 2) {
        return true;
    }
    view.dtype = QC_E8M0;
    return relabel_part(checkpoint, layer, index, view);
}

bool expect_lone_scale(qc_checkpoint *checkpoint, layer_entry *layer, int index, int32_t rank) {
    const stored_tensor *scale = layer->parts[index];
    qc_tensor view = stored_view(scale);
    if (!has_one_element(scale)) {
        return log_problem(&checkpoint->log, &config_mismatch, scale->info.file, scale->info.name,
                           "its shape is %s, but the config calls for one value",
                           tensor_shape_text(&view).text);
    }
    return (view.dtype == QC_E8M0 || expect_stored_dtype(checkpoint, scale, QC_NONE)) &&
           relabel_part(checkpoint, layer, index,
                        (qc_tensor){.dtype = view.dtype, .rank = rank, .shape = {1, 1}});
}

bool size_e4m3_codes(qc_checkpoint *checkpoint, const stored_tensor *codes, layer_dims *dims) {
    if (is_small_float(codes) && codes->info.dtype != QC_E4M3) {
        return refuse_small_floats(checkpoint, codes);
    }
    if (!expect_matrix(checkpoint, codes, QC_E4M3, ANY, ANY)) {
        return false;
    }
    *dims = (layer_dims){.n = codes->info.shape[0], .k = codes->info.shape[1], .bits = BYTE_BITS};
    return true;
}

bool size_e2m1_codes(qc_checkpoint *checkpoint, const stored_tensor *codes, layer_dims *dims) {
    if (!expect_matrix(checkpoint, codes, QC_U8, ANY, ANY)) {
        return false;
    }
    *dims =
        (layer_dims){.n = codes->info.shape[0], .k = 2 * codes->info.shape[1], .bits = NIBBLE_BITS};
    return true;
}

bool has_codes_or_scale(const qc_checkpoint *checkpoint, const char *name) {
    const stored_tensor *weight = find_tensor(checkpoint, name, "weight");
    return (weight && weight->type->bits <= BYTE_BITS) ||
           find_tensor(checkpoint, name, "weight_scale");
}

/* A model may have parameters of these names itself, so there must be weights beside them. */
static bool scales_a_layers_activations(const qc_checkpoint *checkpoint, const char *name) {
    static const char *const suffixes[] = {".input_scale",        ".input_zero_point",
                                           ".input_global_scale", ".output_scale",
                                           ".output_zero_point",  ".output_global_scale",
                                           ".activation_scale",   ".input_quantizer._amax"};
    for (size_t i = 0; i < LENGTH(suffixes); i++) {
        if (has_suffix(name, suffixes[i])) {
            return has_tensor_under(checkpoint, name, strlen(name) - strlen(suffixes[i]),
                                    ".weight");
        }
    }
    return strstr(name, "experts") &&
           (has_suffix(name, "_activation_scale") || has_suffix(name, "_input_scale"));
}

/* Likewise, these must be one number, unless the config says that the cache is quantized. */
static bool scales_the_cache(const stored_tensor *tensor, bool cache_is_quantized) {
    static const char *const names[] = {"[qkv]_scale", "[qkv]_zero_point", "kv_scale", "prob_scale",
                                        NULL};
    const char *name = tensor->info.name;
    bool has_the_name = has_suffix(name, ".k_proj.k_bias") || has_suffix(name, ".v_proj.v_bias") ||
                        matches_any(last_component(name), names);
    return has_the_name && (cache_is_quantized || has_one_element(tensor));
}

void claim_scales_of_activations(qc_checkpoint *checkpoint, const cJSON *config) {
    bool cache_is_quantized = setting_quietly(config, "kv_cache_scheme|kv_cache_quant_algo");
    for (size_t i = 0; i < checkpoint->header.tensors.count; i++) {
        stored_tensor *tensor = &checkpoint->header.tensors.items[i];
        tensor->info.in_layer = tensor->info.in_layer ||
                                scales_a_layers_activations(checkpoint, tensor->info.name) ||
                                scales_the_cache(tensor, cache_is_quantized);
    }
}
