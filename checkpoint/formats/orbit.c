/* Reads OrbitQuant's three kinds of layer: rotated, AdaLN, and rotated but not quantized. */
#include "checkpoint/formats/orbit.h"

#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"

static bool is_listed(qc_checkpoint *checkpoint, const orbit_config *config, const char *name,
                      bool adaln) {
    if (!config->present) {
        return log_problem(
            &checkpoint->log, &missing_file, ORBIT_MANIFEST, name,
            "the file is missing, and this OrbitQuant layer needs it and its tables");
    }
    const config_map *listed = adaln ? &config->adaln : &config->rotated;
    return config->usable && (LIST_FIND(*listed, name) ||
                              log_problem(&checkpoint->log, &config_mismatch, ORBIT_MANIFEST, name,
                                          "the weights have this layer, but %s does not list it",
                                          adaln ? "adaln_modules" : "quantized_modules"));
}

static void copy_settings(const orbit_settings *from, qc_stored_layer *info) {
    info->dtype = QC_F32;
    info->activation_bits = (int32_t)from->activation_bits;
    info->codebook_version = (int32_t)from->codebook_version;
    info->rotation_seed = from->seed;
    info->block = orbit_block(from->block, info->in_features);
    info->eps = from->eps;
    info->runtime_mode = from->runtime_mode;
}

static bool find_width(problem_log *log, const orbit_config *config, qc_stored_layer *info) {
    const config_entry *override = LIST_FIND(config->module_bits, info->name);
    int64_t bits = config->settings.weight_bits;
    if (override && !(json_integer(override->value, &bits) && format_has_width("orbit", bits))) {
        return log_problem(log, &bad_setting, ORBIT_MANIFEST, info->name,
                           "its module_bits must be 2, 3, 4, 6 or 8, not %s",
                           config_value_text(override->value).text);
    }
    info->bits = (int32_t)bits;
    return true;
}

/* No file states K. It is the width of the stored rotation that gives a stream of this length. */
static bool find_in_features(problem_log *log, const orbit_config *config,
                             const stored_tensor *packed, qc_stored_layer *info) {
    int64_t bytes = packed->info.bytes;
    int64_t column_bits = info->out_features * info->bits;
    int matches = 0;
    for (int64_t k = 8 * bytes / column_bits; ceil_div(k * column_bits, 8) == bytes; k--) {
        if (orbit_find_rotation(config, k)) {
            info->in_features = k;
            matches++;
        }
    }
    return matches == 1 ||
           log_problem(log, &config_mismatch, packed->info.file, packed->info.name,
                       "%s rotation in " ORBIT_ROTATIONS " fits its %" PRId64 " bytes as %" PRId64
                       " rows of %d bits, with the config's rotation_seed and block_size",
                       matches ? "more than one" : "no", bytes, info->out_features, info->bits);
}

static bool describe_rotated(qc_checkpoint *checkpoint, void *context, layer_entry *layer) {
    const orbit_config *config = context;
    qc_stored_layer *info = &layer->info;
    if (!is_listed(checkpoint, config, info->name, false) ||
        !expect_vector(checkpoint, layer->parts[0], QC_U8, ANY) ||
        !expect_vector(checkpoint, layer->parts[1], QC_BF16, ANY)) {
        return false;
    }
    info->out_features = layer->parts[1]->info.shape[0];
    if (!find_width(&checkpoint->log, config, info) ||
        !find_in_features(&checkpoint->log, config, layer->parts[0], info)) {
        return false;
    }
    copy_settings(&config->settings, info);
    return orbit_find_tables(checkpoint, config, layer, true);
}

static bool describe_debug(qc_checkpoint *checkpoint, void *context, layer_entry *layer) {
    const orbit_config *config = context;
    qc_stored_layer *info = &layer->info;
    if (!is_listed(checkpoint, config, info->name, false) ||
        !expect_matrix(checkpoint, layer->parts[0], QC_F32, ANY, ANY) ||
        !find_width(&checkpoint->log, config, info)) {
        return false;
    }
    info->out_features = layer->parts[0]->info.shape[0];
    info->in_features = layer->parts[0]->info.shape[1];
    copy_settings(&config->settings, info);
    return orbit_find_tables(checkpoint, config, layer, false);
}

/* No file records an AdaLN layer's K, so it is taken to be a whole number of groups. */
static bool describe_adaln(qc_checkpoint *checkpoint, void *context, layer_entry *layer) {
    const orbit_config *config = context;
    qc_stored_layer *info = &layer->info;
    const stored_tensor *scales = layer->parts[1];
    if (!is_listed(checkpoint, config, info->name, true) ||
        !expect_matrix(checkpoint, scales, QC_BF16, ANY, ANY)) {
        return false;
    }
    info->bits = 4;
    info->dtype = QC_F32;
    info->group_size = config->settings.adaln_group_size;
    info->out_features = scales->info.shape[0];
    int64_t count = 0;
    if (!size_multiply(scales->info.shape[1], info->group_size, &info->in_features) ||
        !size_multiply(info->out_features, info->in_features, &count)) {
        return log_problem(&checkpoint->log, &bad_setting, ORBIT_CONFIG, info->name,
                           "adaln_group_size is too large for any layer");
    }
    return expect_vector(checkpoint, layer->parts[0], QC_U8, ceil_div(count, 2));
}

static qc_status unrotate_weight(const qc_loaded_layer *layer, const qc_backend *backend,
                                 qc_tensor *weight, qc_error *error) {
    qc_call call;
    TRY(qc_loaded_layer_call(layer, "rotate", &call, error));
    qc_set_bool(&call, "inverse", true);
    qc_set_input(&call, "x", *qc_loaded_tensor(layer, "weight"));
    TRY(qc_run(backend, &call, NULL, error));
    *weight = *qc_output(&call, "y");
    return QC_OK;
}

static void set_parameter(const qc_stored_layer *layer, const char *name, qc_call *call) {
    if (strcmp(name, "n") == 0) {
        qc_set_int(call, name, layer->out_features);
    } else if (strcmp(name, "k") == 0 || strcmp(name, "dim") == 0) {
        qc_set_int(call, name, layer->in_features);
    } else if (strcmp(name, "seed") == 0) {
        qc_set_int(call, name, layer->rotation_seed);
    } else if (strcmp(name, "block") == 0) {
        qc_set_int(call, name, layer->block);
    } else if (strcmp(name, "eps") == 0) {
        qc_set_real(call, name, layer->eps);
    } else if (strcmp(name, "basis") == 0) {
        qc_set_text(call, name, "original");
    }
}

static const stored_layout rotated_layout = {
    .variant = "",
    .product = "gemm_packed",
    .dequantize = "dequantize",
    .parts = {{"packed_weight_indices", "packed", PART_TELLTALE},
              {"row_norms", "row_norms", PART_TELLTALE | PART_FINITE | PART_SCALES}},
    .describe = describe_rotated,
    .check_values = orbit_check_tables,
    .finish_load = orbit_load_tables,
};

static const stored_layout adaln_layout = {
    .variant = "adaln",
    .dequantize = "adaln_dequantize",
    .parts = {{"packed_weight", "packed", PART_TELLTALE},
              {"scales", "scales", PART_FINITE | PART_SCALES}},
    .describe = describe_adaln,
};

static const stored_layout debug_layout = {
    .variant = "debug",
    .parts = {{"debug_weight", "weight", PART_TELLTALE | PART_FINITE}},
    .describe = describe_debug,
    .check_values = orbit_check_tables,
    .finish_load = orbit_load_tables,
    .weight = unrotate_weight,
};

const checkpoint_format orbit_checkpoint = {
    .family = "orbit",
    .method = "orbitquant",
    .layouts = {&rotated_layout, &adaln_layout, &debug_layout},
    .table_files = {ORBIT_CODEBOOKS, ORBIT_ROTATIONS},
    .options = OPTION_ACTIVATION_BITS,
    .single_file = true,
    .read_config = orbit_read_config,
    .check_layers = orbit_check_manifest,
    .check_files = orbit_check_files,
    .set_parameter = set_parameter,
    .check_options = orbit_check_options,
    .choose = orbit_choose,
    .quantize = orbit_quantize,
    .note_layer = orbit_note_layer,
    .owns_file = orbit_owns_file,
    .write_config = orbit_write_config,
};
