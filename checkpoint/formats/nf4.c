#include "checkpoint/formats/nf4.h"

#include "base/file.h"
#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "checkpoint/formats/floats.h"

#include <inttypes.h>
#include <strings.h>

#define STATE_SUFFIX "weight.quant_state.bitsandbytes__"

enum {
    NESTED_LEVELS = 256,
    MAX_STATE_BYTES = 1 << 16
};

/* What a layer's JSON says. */
typedef struct quant_state {
    layer_dims dims;
    int64_t nested_block_size; /* ABSENT unless absmax is itself quantized */
    float nested_offset;
} quant_state;

void nf4_levels(const qc_stored_layer *layer, float levels[TABLE_LEVELS]) {
    const weight_format *format = format_find("nf4");
    layer_dims dims = format_sample_layer(format).layout.dims;
    dims.variant = format_find_variant(format, nf4_quant_type(layer));
    packed_layer sample;
    format_lay_out(format, &dims, &sample, NULL);
    memcpy(levels, sample.layout.table, sizeof sample.layout.table);
}

/* The oldest configs have no quant_method. */
static bool recognizes(qc_checkpoint *checkpoint, const cJSON *config) {
    (void)checkpoint;
    return cJSON_IsTrue(setting_quietly(config, "load_in_4bit")) ||
           cJSON_IsTrue(setting_quietly(config, "load_in_8bit"));
}

/* The layers need nothing from it, so the result only shows that it is there. */
static void *read_config(qc_checkpoint *checkpoint) {
    settings file = config_of_method(checkpoint, BITSANDBYTES);
    if (setting_flag(&file, "load_in_8bit|_load_in_8bit") == QC_ALWAYS) {
        log_problem(file.log, &unsupported_format, file.file, "",
                    "load_in_8bit is true, but LLM.int8, the 8-bit format of bitsandbytes, is not "
                    "supported");
    }
    return (void *)file.object;
}

/* Codes that have lost their other tensors may be labelled as floats, and look like a dense weight
 * with one input. */
static void check_unclaimed(qc_checkpoint *checkpoint, void *config) {
    const char *storage = cJSON_GetStringValue(setting_quietly(config, "bnb_4bit_quant_storage"));
    bool stores_floats = storage && strcasestr(storage, "float");
    for (size_t i = 0; config && i < checkpoint->header.tensors.count; i++) {
        stored_tensor *tensor = &checkpoint->header.tensors.items[i];
        qc_stored_tensor *info = &tensor->info;
        bool holds_codes = info->rank == 2 && info->shape[1] == 1 &&
                           (info->dtype == QC_U8 || (stores_floats && is_float_dtype(info->dtype)));
        if (holds_codes && !info->in_layer && has_suffix(info->name, ".weight")) {
            info->in_layer = tensor->checked = true;
            if (!may_lie_elsewhere(checkpoint, info->name, "absmax")) {
                log_problem(&checkpoint->log, &missing_layer, info->file, info->name,
                            "it holds 4-bit codes, but its absmax and quant_state are missing");
            }
        }
    }
}

static bool claims_fp4(qc_checkpoint *checkpoint, void *config, const char *name) {
    (void)config;
    return find_tensor(checkpoint, name, STATE_SUFFIX "fp4") != NULL ||
           (!checkpoint->damaged && may_lie_elsewhere(checkpoint, name, STATE_SUFFIX "fp4"));
}

static bool claims_nf4(qc_checkpoint *checkpoint, void *config, const char *name) {
    return find_tensor(checkpoint, name, STATE_SUFFIX "nf4") ||
           !claims_fp4(checkpoint, config, name);
}

/* An object for cJSON_Delete, or NULL after logging why. */
static cJSON *parse_state(qc_checkpoint *checkpoint, const stored_tensor *stored) {
    problem_log *log = &checkpoint->log;
    const qc_stored_tensor *info = &stored->info;
    if (info->bytes > MAX_STATE_BYTES) {
        log_problem(log, &past_limit, info->file, info->name, "it has over %d bytes, the limit",
                    MAX_STATE_BYTES);
        return NULL;
    }
    qc_tensor text;
    if (!expect_vector(checkpoint, stored, QC_U8, ANY) ||
        !log_status(log, stored_load(stored, &text, &log->error))) {
        return NULL;
    }
    size_t first = log->found.count;
    cJSON *root = config_parse(log, info->file, text.data, (size_t)info->bytes);
    qc_tensor_free(&text);
    for (size_t i = first; i < log->found.count; i++) {
        log->found.items[i].tensor = info->name;
        log->found.items[i].remedy = bad_tensor.remedy;
    }
    return root;
}

static bool read_shape(const settings *from, layer_dims *dims) {
    const cJSON *shape = setting(from, "shape");
    if (cJSON_IsArray(shape) && cJSON_GetArraySize(shape) != 2) {
        return log_problem(from->log, &unsupported_format, from->file, from->layer,
                           "its shape is %s, but of bitsandbytes' tensors only matrices are "
                           "supported",
                           config_value_text(shape).text);
    }
    block_shape sizes = setting_block(from, "shape", (block_shape){ABSENT, ABSENT});
    dims->n = sizes.rows;
    dims->k = sizes.columns;
    return true;
}

static bool read_nesting(const settings *from, quant_state *state) {
    state->nested_block_size = setting_integer(from, "nested_blocksize", ABSENT);
    if (state->nested_block_size == ABSENT) {
        return true;
    }
    const char *dtype = setting_text(from, "nested_dtype", "float32");
    if (strcmp(dtype, "float32") != 0) {
        return log_problem(from->log, &unsupported_format, from->file, from->layer,
                           "the nested_dtype \"%.200s\" is not supported; only float32 is", dtype);
    }
    state->nested_offset = (float)cJSON_GetNumberValue(setting(from, "nested_offset"));
    return (state->nested_block_size > 0 && isfinite(state->nested_offset)) ||
           log_problem(from->log, &bad_setting, from->file, from->layer,
                       "it needs a positive nested_blocksize and a finite nested_offset");
}

static qc_dtype torch_dtype_named(const char *name) {
    static const qc_dtype dtypes[] = {QC_F32, QC_F16, QC_BF16};
    for (size_t i = 0; i < LENGTH(dtypes); i++) {
        if (strcmp(name, torch_dtype_name(dtypes[i])) == 0) {
            return dtypes[i];
        }
    }
    return QC_NONE;
}

static bool read_state(const settings *from, qc_stored_layer *info, quant_state *state) {
    size_t errors = from->log->errors;
    const char *type = setting_text(from, "quant_type", nf4_quant_type(info));
    if (strcasecmp(type, nf4_quant_type(info)) != 0) {
        return log_problem(from->log, &config_mismatch, from->file, from->layer,
                           "its quant_type is \"%.200s\", but its name says %s", type,
                           nf4_quant_type(info));
    }
    info->dense_dtype = torch_dtype_named(setting_text(from, "dtype", ""));
    state->dims =
        (layer_dims){.group_size = setting_integer(from, "blocksize", ABSENT), .bits = NIBBLE_BITS};
    if (!read_shape(from, &state->dims) || !read_nesting(from, state) ||
        from->log->errors > errors) {
        return false;
    }
    return (state->dims.n != ABSENT && state->dims.group_size != ABSENT) ||
           log_problem(from->log, &bad_setting, from->file, from->layer,
                       "it must give the shape and the blocksize");
}

/* Whatever their dtype says, the codes are bytes, and may be padded to a whole element. */
static bool expect_codes(qc_checkpoint *checkpoint, layer_entry *layer) {
    const stored_tensor *codes = layer->parts[NF4_CODES];
    int64_t bytes = ceil_div(layer->info.out_features * layer->info.in_features, 2);
    if (codes->info.bytes != round_up(bytes, ceil_div(codes->type->bits, BYTE_BITS))) {
        return log_problem(
            &checkpoint->log, &bad_tensor, codes->info.file, codes->info.name,
            "it has %" PRId64 " bytes, but N = %" PRId64 " and K = %" PRId64 " call for %" PRId64,
            codes->info.bytes, layer->info.out_features, layer->info.in_features, bytes);
    }
    return relabel_part(checkpoint, layer, NF4_CODES, vector_view(NULL, QC_U8, bytes));
}

static bool expect_absmax(qc_checkpoint *checkpoint, const layer_entry *layer,
                          const quant_state *state) {
    const stored_tensor *absmax = layer->parts[NF4_ABSMAX];
    const stored_tensor *nested = layer->parts[NF4_NESTED_ABSMAX];
    const stored_tensor *table = layer->parts[NF4_NESTED_TABLE];
    int64_t blocks = ceil_div(state->dims.n * state->dims.k, state->dims.group_size);
    if (state->nested_block_size == ABSENT) {
        return expect_vector(checkpoint, absmax, QC_F32, blocks);
    }
    if (!nested || !table) {
        return log_problem(
            &checkpoint->log, &missing_layer, absmax->info.file, layer->info.name,
            "its absmax is nested, but %s is missing",
            layer->layout->parts[nested ? NF4_NESTED_TABLE : NF4_NESTED_ABSMAX].suffix);
    }
    return expect_vector(checkpoint, absmax, QC_U8, blocks) &&
           expect_vector(checkpoint, nested, QC_F32, ceil_div(blocks, state->nested_block_size)) &&
           expect_vector(checkpoint, table, QC_F32, NESTED_LEVELS);
}

/* bitsandbytes decodes with its own table in some kernels and with the stored one in others. */
static bool expect_table(qc_checkpoint *checkpoint, const layer_entry *layer) {
    problem_log *log = &checkpoint->log;
    const stored_tensor *table = layer->parts[NF4_TABLE];
    float stored[TABLE_LEVELS];
    float levels[TABLE_LEVELS];
    if (!expect_vector(checkpoint, table, QC_F32, TABLE_LEVELS) ||
        !log_status(log, source_read(table->source, (int64_t)table->begin, stored, sizeof stored,
                                     &log->error))) {
        return false;
    }
    nf4_levels(&layer->info, levels);
    for (int code = 0; code < TABLE_LEVELS; code++) {
        if (stored[code] != levels[code]) {
            return log_problem(log, &unsupported_format, table->info.file, table->info.name,
                               "it gives code %d the value %.9g, where %s has %.9g; a quant_map of "
                               "one's own is not supported",
                               code, (double)stored[code], nf4_quant_type(&layer->info),
                               (double)levels[code]);
        }
    }
    return true;
}

static bool describe(qc_checkpoint *checkpoint, void *config, layer_entry *layer) {
    (void)config;
    const qc_stored_tensor *stored = &layer->parts[NF4_STATE]->info;
    quant_state *state = pool_allocate(&checkpoint->log.memory, 1, sizeof *state);
    cJSON *root = state ? parse_state(checkpoint, layer->parts[NF4_STATE]) : NULL;
    settings json = {&checkpoint->log, stored->file, stored->name, root};
    bool has_state = root && read_state(&json, &layer->info, state);
    cJSON_Delete(root);
    layer->details = state;
    return has_state &&
           expect_layout(checkpoint, layer, &state->dims, &bad_tensor,
                         QC_BIT(NF4_CODES) | QC_BIT(NF4_ABSMAX)) &&
           expect_codes(checkpoint, layer) && expect_absmax(checkpoint, layer, state) &&
           expect_table(checkpoint, layer);
}

static qc_status expand_absmax(const layer_entry *layer, qc_loaded_layer *loaded, qc_error *error) {
    quant_state state = *(const quant_state *)layer->details;
    if (state.nested_block_size == ABSENT) {
        return QC_OK;
    }
    qc_tensor nested = {0};
    qc_tensor table = {0};
    qc_status status = stored_load(layer->parts[NF4_NESTED_ABSMAX], &nested, error);
    status = status == QC_OK ? stored_load(layer->parts[NF4_NESTED_TABLE], &table, error) : status;
    qc_call call = {.format = "nf4", .op = "expand_absmax"};
    qc_set_int(&call, "nested_block_size", state.nested_block_size);
    qc_set_input(&call, "absmax_codes", *qc_loaded_tensor(loaded, "absmax"));
    qc_set_input(&call, "nested_absmax", nested);
    qc_set_input(&call, "nested_table", table);
    qc_set_input(&call, "offset", vector_view(&state.nested_offset, QC_F32, 1));
    status = status == QC_OK ? qc_run(qc_reference(), &call, NULL, error) : status;
    if (status == QC_OK) {
        layer_adopt_outputs(loaded, &call);
    }
    qc_tensor_free(&nested);
    qc_tensor_free(&table);
    return status;
}

#define NESTED_FLAGS (PART_OPTIONAL | PART_FINITE | PART_NOT_LOADED)
#define NF4_LAYOUT(type)                                                                           \
    .product = "gemm", .dequantize = "dequantize",                                                 \
    .parts = {[NF4_CODES] = {"weight", "packed", 0},                                               \
              [NF4_ABSMAX] = {"weight.absmax", "absmax", PART_TELLTALE | PART_POSITIVE_SCALES},    \
              [NF4_TABLE] = {"weight.quant_map", "quant_map", PART_TELLTALE | PART_NOT_LOADED},    \
              [NF4_STATE] = {STATE_SUFFIX type, "quant_state", PART_TELLTALE | PART_NOT_LOADED},   \
              [NF4_NESTED_ABSMAX] = {"weight.nested_absmax", "nested_absmax", NESTED_FLAGS},       \
              [NF4_NESTED_TABLE] = {"weight.nested_quant_map", "nested_table", NESTED_FLAGS}},     \
    .needs_config = true, .describe = describe, .finish_load = expand_absmax,                      \
    .part_to_write = nf4_part_to_write

static const stored_layout nf4_layout = {NF4_LAYOUT("nf4"), .variant = "", .claims = claims_nf4};
static const stored_layout fp4_layout = {NF4_LAYOUT("fp4"), .variant = "fp4", .claims = claims_fp4};

const checkpoint_format nf4_checkpoint = {
    .family = "nf4",
    .method = BITSANDBYTES,
    .layouts = {&nf4_layout, &fp4_layout},
    .options = OPTION_QUANT_TYPE,
    .ties_weights = true,
    .lives_in_model_config = true,
    .recognizes = recognizes,
    .read_config = read_config,
    .check_unclaimed = check_unclaimed,
    .check_options = nf4_check_options,
    .suit_loaders = nf4_suit_loaders,
    .choose = nf4_choose,
    .quantize = quantizer_quantize,
    .print_config = nf4_print_config,
};
