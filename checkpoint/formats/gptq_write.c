/* Quantizes to GPTQ by rounding to nearest, and writes the config that its layers call for. */
#include "checkpoint/formats/gptq.h"

#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "checkpoint/formats/module_names.h"
#include "checkpoint/formats/refit.h"
#include "checkpoint/output.h"
#include "checkpoint/quantizer.h"
#include "checkpoint/roles.h"

#include <inttypes.h>

static bool fills_words(const qc_stored_layer *layer, int bits) {
    return layer->in_features * bits % 32 == 0 && layer->out_features * bits % 32 == 0;
}

static const char *options_that_fit(const qc_stored_layer *layer) {
    if (fills_words(layer, 4)) {
        return "--bits 4";
    }
    return fills_words(layer, 8) ? "--bits 8" : "--format dashq with --group-size -1";
}

bool gptq_choose(const qc_quantize_options *options, qc_stored_layer *layer, qc_error *reason) {
    layer->group_size = chosen_group_size(options, layer->in_features);
    if (fills_words(layer, layer->bits)) {
        return true;
    }
    bool k_fits = layer->in_features * layer->bits % 32 == 0;
    qc_describe(reason,
                "%s = %" PRId64 " is not a multiple of %" PRId64
                ", so %d-bit codes do not fill whole words; %s would fit",
                k_fits ? "N" : "K", k_fits ? layer->out_features : layer->in_features,
                32 / largest_power_dividing(layer->bits), layer->bits, options_that_fit(layer));
    return false;
}

/* v1 stores a zero point of 0 as all ones, which its readers decode in different ways. */
static qc_status refuse_wrapped_zeros(const qc_stored_layer *layer, const int64_t *field_counts,
                                      qc_error *error) {
    int64_t wrapped = strcmp(layer->format, "gptq") == 0 ? field_counts[(1 << layer->bits) - 1] : 0;
    return wrapped == 0 ? QC_OK
                        : QC_FAIL(error, QC_ERROR_VALUE,
                                  "gptq (v1) cannot store a zero point of 0, and it has %" PRId64
                                  "; --format gptq_v2 would fit",
                                  wrapped);
}

/* Some loaders insist on a g_idx. */
static qc_status add_g_idx(const quantizer *self, qc_loaded_layer *layer, qc_error *error) {
    qc_tensor g_idx = vector_view(NULL, QC_I32, layer->info.in_features);
    if (!self->planning) {
        TRY(qc_tensor_allocate(&g_idx, error));
        for (int64_t k = 0; k < g_idx.shape[0]; k++) {
            ((int32_t *)g_idx.data)[k] = (int32_t)(k / layer->info.group_size);
        }
    }
    layer_adopt(layer, "g_idx", g_idx);
    return QC_OK;
}

qc_status gptq_quantize(quantizer *self, const qc_tensor *weight, qc_loaded_layer *layer,
                        qc_error *error) {
    TRY(quantizer_round(self, weight, layer, error));
    if (!self->planning) {
        refit_clipped_groups(weight, layer);
    }
    TRY(quantizer_pack(self, layer, error));
    if (!self->planning) {
        int64_t counts[256];
        gptq_count_zero_fields(qc_loaded_tensor(layer, "qzeros"), layer->info.bits, counts);
        TRY(refuse_wrapped_zeros(&layer->info, counts, error));
    }
    return add_g_idx(self, layer, error);
}

typedef struct gptq_notes {
    qc_stored_layer first; /* its width and groups become the defaults */
    bool groups_differ, asymmetric, shuffled;
} gptq_notes;

qc_status gptq_note_layer(output *to, const qc_loaded_layer *layer, qc_error *error) {
    const qc_stored_layer *info = &layer->info;
    gptq_notes *notes = output_notes(to, sizeof *notes);
    if (!notes) {
        return OUT_OF_MEMORY(error);
    }
    if (!notes->first.name) {
        *notes = (gptq_notes){.first = *info};
    }
    if (strcmp(info->format, notes->first.format) != 0) {
        return QC_FAIL(error, QC_ERROR_VALUE, "gptq and gptq_v2 cannot share a checkpoint");
    }
    bool v2 = strcmp(info->format, "gptq_v2") == 0;
    const qc_tensor *qzeros = qc_loaded_tensor(layer, "qzeros");
    int64_t counts[256];
    gptq_count_zero_fields(qzeros, info->bits, counts);
    TRY(refuse_wrapped_zeros(info, counts, error));
    int symmetric = (1 << (info->bits - 1)) - !v2;
    notes->asymmetric |= counts[symmetric] != qzeros->shape[0] * info->out_features;
    notes->shuffled |= !g_idx_is_in_order(qc_loaded_tensor(layer, "g_idx"), info->group_size);
    notes->groups_differ |= info->group_size != notes->first.group_size;
    return QC_OK;
}

/* Loaders take a whole row as -1, and as its length only if that is a usual group size. */
static int64_t default_group_size(const output *to) {
    const gptq_notes *notes = to->notes;
    int64_t size = notes->first.group_size;
    bool is_usual = is_power_of_two(size) && size <= DEFAULT_GROUP_SIZE;
    return to->rows_are_groups && (notes->groups_differ || !is_usual) ? -1 : size;
}

static bool follows_defaults(const output *to, const qc_stored_layer *layer) {
    const gptq_notes *notes = to->notes;
    int64_t size = default_group_size(to);
    return layer->bits == notes->first.bits &&
           layer->group_size == (size == -1 ? layer->in_features : size);
}

/* One pattern serves a layer that is dense in every block. */
static name_list exclusions(output *to) {
    pool *memory = &to->memory;
    name_list quantized = {0};
    name_list patterns = {0};
    const qc_stored_layer *end = LIST_END(to->layers);
    for (const qc_stored_layer *layer = to->layers.items; layer < end; layer++) {
        if (!is_dense(layer)) {
            LIST_ADD(memory, quantized, name_skeleton(memory, layer->name, ANY_NUMBER));
        }
    }
    sort_distinct(&quantized);
    for (const qc_stored_layer *layer = to->layers.items; layer < end; layer++) {
        if (is_dense(layer) && strcmp(layer->name, HEAD_NAME) != 0) {
            const char *skeleton = name_skeleton(memory, layer->name, ANY_NUMBER);
            const char *name = LIST_FIND(quantized, skeleton) ? layer->name : skeleton;
            LIST_ADD(memory, patterns, pattern_for_name(memory, "-:", name));
        }
    }
    sort_distinct(&patterns);
    return patterns;
}

static void print_dynamic(FILE *stream, output *to) {
    const char *opening = ",\n    \"dynamic\": {\n      ";
    size_t printed = 0;
    name_list excluded = exclusions(to);
    for (size_t i = 0; i < excluded.count; i++) {
        fputs(printed++ ? ",\n      " : opening, stream);
        print_json_string(stream, excluded.items[i]);
        fputs(": {}", stream);
    }
    for (size_t i = 0; i < to->layers.count; i++) {
        const qc_stored_layer *layer = &to->layers.items[i];
        if (!is_dense(layer) && !follows_defaults(to, layer)) {
            fputs(printed++ ? ",\n      " : opening, stream);
            print_json_string(stream, pattern_for_name(&to->memory, "+:", layer->name));
            fprintf(stream, ": {\"bits\": %d, \"group_size\": %" PRId64 "}", layer->bits,
                    layer->group_size);
        }
    }
    fputs(printed ? "\n    }" : "", stream);
}

void gptq_print_config(FILE *stream, output *to) {
    const gptq_notes *notes = to->notes;
    bool head = false;
    for (size_t i = 0; i < to->layers.count; i++) {
        head |= !is_dense(&to->layers.items[i]) && strcmp(to->layers.items[i].name, HEAD_NAME) == 0;
    }
    fprintf(stream,
            "{\n    \"quant_method\": \"gptq\",\n    \"checkpoint_format\": \"%s\",\n"
            "    \"bits\": %d,\n    \"group_size\": %" PRId64 ",\n    \"sym\": %s,\n"
            "    \"desc_act\": %s,\n    \"static_groups\": false,\n    \"lm_head\": %s,\n"
            "    \"pack_dtype\": \"int32\",\n    \"meta\": {\"quantizer\": [\"quantcheck:%s\"]}",
            notes->first.format, notes->first.bits, default_group_size(to),
            notes->asymmetric ? "false" : "true", notes->shuffled ? "true" : "false",
            head ? "true" : "false", qc_version());
    gptq_print_modules(stream, to);
    print_dynamic(stream, to);
    fputs("\n  }", stream);
}

static void print_config_file(FILE *stream, output *to) {
    gptq_print_config(stream, to);
    fputc('\n', stream);
}

qc_status gptq_write_config(output *to, qc_error *error) {
    name_list excluded = exclusions(to);
    size_t bytes = 0;
    for (size_t i = 0; i < excluded.count; i++) {
        bytes += strlen(excluded.items[i]) + 1;
    }
    if (bytes > MAX_PATTERN_BYTES) {
        return QC_FAIL(error, QC_ERROR_SHAPE,
                       "the config would need %zu bytes of patterns to name the dense layers, and "
                       "the limit is %d",
                       bytes, MAX_PATTERN_BYTES);
    }
    return output_text(to, "quantize_config.json", print_config_file, error);
}
