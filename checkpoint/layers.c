/* Groups a checkpoint's tensors into layers. */
#include "base/file.h"
#include "base/half.h"
#include "checkpoint/conv1d.h"
#include "checkpoint/format.h"
#include "checkpoint/roles.h"
#include "checkpoint/stacks.h"

static const problem_kind mixed_layer = {
    QC_PROBLEM_ERROR, "mixed-layer",
    "Two saves were merged. Export the model again into an empty folder."};
static const problem_kind orphan_scales = {
    QC_PROBLEM_WARNING, "orphan-scales",
    "If this model is quantized, its packed weights are missing; download it again."};

static bool describe_dense(qc_checkpoint *checkpoint, void *config, layer_entry *layer) {
    (void)config;
    const stored_tensor *weight = layer->parts[0];
    qc_stored_layer *info = &layer->info;
    info->transposed = is_stored_transposed(checkpoint, info->name, weight);
    info->out_features = weight->info.shape[info->transposed];
    info->in_features = weight->info.shape[!info->transposed];
    info->dtype = weight->info.dtype;
    info->bits = weight->type->bits;
    return true;
}

const stored_layout dense_layout = {.variant = "",
                                    .product = "gemm",
                                    .parts = {{"weight", "weight", 0}},
                                    .describe = describe_dense};

/* NAME of NAME.SUFFIX. */
static const char *layer_name(qc_checkpoint *self, const stored_tensor *tensor,
                              const char *suffix) {
    const char *name = tensor->info.name;
    size_t size = strlen(name) - strlen(suffix) - strlen(suffix_separator(suffix));
    return pool_text(&self->log.memory, name, size);
}

/* Claims the layer's tensors, and says whether all that it needs are there and its own. */
static bool gather_parts(qc_checkpoint *self, layer_entry *layer, const char *file) {
    const char *name = layer->info.name;
    bool whole = true;
    for (int i = 0; i < MAX_PARTS && layer->layout->parts[i].suffix; i++) {
        const part *wanted = &layer->layout->parts[i];
        stored_tensor *tensor = layer->parts[i] = find_tensor(self, name, wanted->suffix);
        if (tensor) {
            tensor->info.in_layer = true;
            layer->info.bytes += tensor->info.bytes;
        } else if (may_lie_elsewhere(self, name, wanted->suffix)) {
            whole = false;
        } else if (!(wanted->flags & PART_OPTIONAL)) {
            whole =
                log_problem(&self->log, &missing_layer, file, name,
                            "the %s layer is incomplete: %.300s%s%s is missing", layer->info.format,
                            name, suffix_separator(wanted->suffix), wanted->suffix);
        }
    }
    layer->bias = find_tensor(self, name, bias_suffix(layer->layout));
    if (layer->bias) {
        layer->bias->info.in_layer = layer->info.has_bias = true;
    }
    return whole;
}

bool describe_layer(qc_checkpoint *checkpoint, void *config, layer_entry *layer) {
    return layer->layout->describe(checkpoint, config, layer) &&
           (!layer->bias ||
            expect_vector(checkpoint, layer->bias, QC_NONE, layer->info.out_features));
}

static void add_layer(qc_checkpoint *self, const char *name, const char *file, const char *format,
                      const stored_layout *kind, void *config) {
    layer_entry layer = {.info = {.name = name,
                                  .format = format,
                                  .variant = kind->variant,
                                  .product = kind->product,
                                  .runtime_mode = ""},
                         .layout = kind};
    if (!gather_parts(self, &layer, file)) {
        return;
    }
    if (kind->stacking == ALWAYS_STACKED) {
        add_stacked_layers(self, &layer, name, config);
    } else if (kind->stacking == STACKED_IF_RANK_3 && layer.parts[0]->info.rank == 3) {
        add_stacked_layers(self, &layer, pool_print(&self->log.memory, "%s.weight", name), config);
    } else if (describe_layer(self, config, &layer)) {
        LIST_ADD(&self->log.memory, self->layers, layer);
    }
}

/* A format, with what it has read of the checkpoint's configs. */
typedef struct format_reader {
    const checkpoint_format *format;
    void *config;
} format_reader;

/* Likewise, a method that the checkpoint has. */
typedef struct method_reader {
    const stored_method *method;
    void *config;
} method_reader;

typedef struct reader_list {
    LIST(format_reader) formats;
    LIST(method_reader) methods;
} reader_list;

/* Formats may share suffixes, so those that the config chose come first and claim first. */
static reader_list read_configs(qc_checkpoint *self) {
    reader_list readers = {0};
    for (int wants_chosen = 1; wants_chosen >= 0; wants_chosen--) {
        for (const checkpoint_format *const *format = checkpoint_formats; *format; format++) {
            if (method_is(self, (*format)->method) == wants_chosen) {
                void *config = (*format)->read_config ? (*format)->read_config(self) : NULL;
                LIST_ADD(&self->log.memory, readers.formats, ((format_reader){*format, config}));
            }
        }
    }
    for (const stored_method *const *method = stored_methods; *method; method++) {
        void *config = (*method)->read_config(self);
        if (config) {
            LIST_ADD(&self->log.memory, readers.methods, ((method_reader){*method, config}));
        }
    }
    return readers;
}

static void *config_for(const reader_list *readers, const format_reader *reader,
                        const stored_layout *kind) {
    for (size_t i = 0; i < readers->methods.count; i++) {
        if (readers->methods.items[i].method == kind->method) {
            return readers->methods.items[i].config;
        }
    }
    return kind->method ? NULL : reader->config;
}

static void claim_tensor(qc_checkpoint *self, const format_reader *reader,
                         const stored_layout *kind, const stored_tensor *tensor,
                         name_list *claimed) {
    if (tensor->info.in_layer) {
        return;
    }
    const part *found = layout_part_of(kind, tensor->info.name);
    if (!found || !(found->flags & PART_TELLTALE)) {
        return;
    }
    const char *name = layer_name(self, tensor, found->suffix);
    if (!kind->claims || kind->claims(self, reader->config, name)) {
        LIST_ADD(&self->log.memory, *claimed, name);
        add_layer(self, name, tensor->info.file, reader->format->family, kind, reader->config);
    }
}

static bool layout_applies(const stored_layout *kind, const format_reader *reader) {
    if (!reader->config) {
        return !kind->needs_config;
    }
    return !kind->method || !kind->method->may_have_format ||
           kind->method->may_have_format(reader->config, reader->format->family);
}

static void claim_layers(qc_checkpoint *self, const reader_list *readers,
                         const format_reader *format, name_list *claimed) {
    for (const stored_layout *const *kind = format->format->layouts; *kind; kind++) {
        format_reader reader = {format->format, config_for(readers, format, *kind)};
        size_t count = layout_applies(*kind, &reader) ? self->header.tensors.count : 0;
        for (size_t i = 0; i < count && !self->log.foreign; i++) {
            claim_tensor(self, &reader, *kind, &self->header.tensors.items[i], claimed);
        }
    }
}

static void refuse_mixed_layers(qc_checkpoint *self, name_list claimed) {
    LIST_SORT(claimed, compare_names);
    for (size_t i = 0; i < claimed.count; i++) {
        stored_tensor *weight = find_tensor(self, claimed.items[i], "weight");
        if (weight && !weight->info.in_layer) {
            weight->info.in_layer = true;
            log_problem(&self->log, &mixed_layer, weight->info.file, claimed.items[i],
                        "the layer has both packed weights and a plain weight");
        } else if (i > 0 && strcmp(claimed.items[i - 1], claimed.items[i]) == 0) {
            log_problem(&self->log, &mixed_layer, self->weights_name, claimed.items[i],
                        "the layer has tensors of two formats");
        }
    }
}

/* A matrix of scales or zero points that no layer has claimed. */
static void report_orphan(qc_checkpoint *self, const stored_tensor *tensor) {
    const char *suffix = strrchr(tensor->info.name, '.') + 1;
    const char *name = layer_name(self, tensor, suffix);
    if (find_tensor(self, name, "weight")) {
        return;
    }
    for (const checkpoint_format *const *any = checkpoint_formats; *any; any++) {
        for (const stored_layout *const *kind = (*any)->layouts; *kind; kind++) {
            if (may_lie_elsewhere(self, name, (*kind)->parts[0].suffix)) {
                return;
            }
        }
    }
    /* Dense models have tensors called scale and zero too, but none called scales. */
    bool certain = has_suffix(tensor->info.name, ".scales");
    log_problem(&self->log, certain ? &missing_layer : &orphan_scales, tensor->info.file, name,
                "the layer is incomplete: it has %s, but its packed weights are missing", suffix);
}

static bool looks_like_scales(const stored_tensor *tensor) {
    return tensor->info.rank == 2 && is_part_of_any_layout(tensor->info.name, PART_FINITE);
}

/* In a format that was refused, codes may be labelled as floats, with their scales beside them. */
static bool may_hold_codes(const qc_checkpoint *self, const stored_tensor *weight) {
    const char *name = weight->info.name;
    return self->log.foreign && (has_tensor_under(self, name, strlen(name), ".") ||
                                 has_tensor_under(self, name, strlen(name), "_scale"));
}

static void find_dense_layers(qc_checkpoint *self) {
    for (size_t i = 0; i < self->header.tensors.count; i++) {
        stored_tensor *tensor = &self->header.tensors.items[i];
        if (tensor->info.in_layer) {
            continue;
        }
        if (has_suffix(tensor->info.name, ".weight")) {
            const char *name = layer_name(self, tensor, "weight");
            if (is_linear_weight(self, name, tensor) && !may_hold_codes(self, tensor)) {
                add_layer(self, name, tensor->info.file, "dense", &dense_layout, NULL);
            }
        } else if (!self->log.foreign && looks_like_scales(tensor)) {
            report_orphan(self, tensor);
        }
    }
}

void expect_listed_layer(qc_checkpoint *checkpoint, const char *file, const char *name,
                         const char *suffix) {
    bool is_elsewhere = may_lie_elsewhere(checkpoint, name, suffix) ||
                        (checkpoint->one_file && checkpoint->quantized_count == 0);
    if (!is_elsewhere && !find_tensor(checkpoint, name, suffix)) {
        log_problem(&checkpoint->log, &config_mismatch, file, name,
                    "it is listed as quantized, but %.300s.%s is missing from the weights%s", name,
                    suffix, find_tensor(checkpoint, name, "weight") ? ", which hold it dense" : "");
    }
}

/* strverscmp is slow, and names share most of their length, so it starts where they part. */
static int compare_with_numbers(const char *a, const char *b) {
    size_t same = 0;
    while (a[same] && a[same] == b[same]) {
        same++;
    }
    while (same > 0 && a[same - 1] >= '0' && a[same - 1] <= '9') {
        same--;
    }
    return strverscmp(a + same, b + same);
}

int compare_layers(const void *left, const void *right) {
    const qc_stored_layer *a = &((const layer_entry *)left)->info;
    const qc_stored_layer *b = &((const layer_entry *)right)->info;
    int order = compare_with_numbers(a->stack ? a->stack : a->name, b->stack ? b->stack : b->name);
    if (order != 0) {
        return order;
    }
    return a->experts != b->experts ? a->experts - b->experts : a->expert - b->expert;
}

static void find_quantized_layers(qc_checkpoint *self, reader_list readers) {
    name_list claimed = {0};
    for (size_t i = 0; i < readers.formats.count; i++) {
        claim_layers(self, &readers, &readers.formats.items[i], &claimed);
    }
    self->quantized_count = self->layers.count;
    refuse_mixed_layers(self, claimed);
    for (size_t i = 0; i < readers.formats.count && !self->log.foreign; i++) {
        if (readers.formats.items[i].format->check_unclaimed) {
            readers.formats.items[i].format->check_unclaimed(self, readers.formats.items[i].config);
        }
    }
    for (size_t i = 0; i < readers.methods.count && !self->log.foreign; i++) {
        if (readers.methods.items[i].method->check_unclaimed) {
            readers.methods.items[i].method->check_unclaimed(self, readers.methods.items[i].config);
        }
    }
    refuse_foreign_tensors(self, true);
}

void find_layers(qc_checkpoint *self) {
    reader_list readers = read_configs(self);
    refuse_foreign_tensors(self, false);
    if (log_stopped(&self->log)) {
        return;
    }
    find_quantized_layers(self, readers);
    read_conv1d_facts(self);
    find_dense_layers(self);
    LIST_SORT(self->layers, compare_layers);
    for (size_t i = 0; i < readers.formats.count && !self->log.foreign; i++) {
        if (readers.formats.items[i].format->check_layers) {
            readers.formats.items[i].format->check_layers(self, readers.formats.items[i].config);
        }
    }
}
