#include "kernels/host/groupwise.h"

#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "formats/packing.h"

static bool is_constant(const layout_field *field, float value) {
    return field->kind == FIELD_CONSTANT && field->constant == value;
}

static bool has_one_value_for_each_group(const layer_layout *layout, plane_role role) {
    const layout_field *field = &layout->fields[role];
    return field->block_rows == 1 && field->block_columns == layout->dims.group_size;
}

bool host_decodes(const packed_layer *layer) {
    const layer_layout *layout = &layer->layout;
    return layout->levels == LEVELS_WHOLE && layout->fields[ROLE_CODE].kind == FIELD_INTEGER &&
           is_constant(&layout->fields[ROLE_SUPER_SCALE], 1) &&
           is_constant(&layout->fields[ROLE_MIN], 0) &&
           is_constant(&layout->fields[ROLE_SUPER_MIN], 1) &&
           has_one_value_for_each_group(layout, ROLE_SCALE) &&
           has_one_value_for_each_group(layout, ROLE_ZERO) &&
           !(layout->groups_cross_rows && layout->dims.has_group_index);
}

qc_status host_layer_of(const qc_call *call, host_layer *layer, qc_error *error) {
    TRY(packed_layer_of(call, &layer->packed, error));
    if (!host_decodes(&layer->packed)) {
        return QC_FAIL(error, QC_ERROR_UNSUPPORTED,
                       "the CPU kernels do not decode this %s layer; qc_reference() does",
                       call->format);
    }
    const layer_layout *layout = &layer->packed.layout;
    layer->use = host_primitives_of(call);
    layer->groups = (input_groups){.k = layout->dims.k,
                                   .size = layout->dims.group_size,
                                   .count = layout->dims.row_groups + layout->groups_cross_rows,
                                   .index = packed_layer_group_index(&layer->packed)->data};
    return QC_OK;
}

void host_layer_open(host_layer *layer) {
    layer->reader = code_reader_for(&layer->packed);
    layer->is_sequential = groups_are_sequential(&layer->groups);
}

row_batch row_batch_take(const host_layer *layer, host_arena *arena) {
    int64_t rows = min_i64(layer->packed.layout.dims.n, BATCH_ROWS);
    row_batch batch = {0};
    batch.codes = host_take(arena, rows * layer->groups.k, 1);
    batch.scratch = host_take(arena, code_reader_scratch_bytes(&layer->packed, rows), 1);
    batch.scales = host_take(arena, rows * layer->groups.count, sizeof(float));
    batch.zeros = host_take(arena, rows * layer->groups.count, sizeof(float));
    return batch;
}

static void read_group_values(const host_layer *layer, plane_role role, int64_t first,
                              int64_t count, float *values) {
    const layer_layout *layout = &layer->packed.layout;
    if (layout->groups_cross_rows) {
        /* The plane then has a row for each group, not for each row of W. */
        int64_t end = ceil_div((first + count) * layer->groups.k, layer->groups.size);
        first = first * layer->groups.k / layer->groups.size;
        count = end - first;
    }
    const layout_field *field = &layout->fields[role];
    if (field->is_whole_tensor) {
        const void *plane =
            layer->packed.tensors[packed_layer_tensor_of(&layer->packed, role)].data;
        layer->use->widen(field->dtype, float_address(plane, field->dtype, first * field->columns),
                          values, count * field->columns);
    } else {
        read_value_rows(&layer->packed, role, first, count, values);
    }
    layer->use->round(layout->step_dtype, values, count * field->columns);
}

void row_batch_read(const host_layer *layer, int64_t first, int64_t count, row_batch *batch) {
    const input_groups *groups = &layer->groups;
    code_reader_read(&layer->reader, &layer->packed, layer->use, first, count, batch->codes,
                     batch->scratch);
    read_group_values(layer, ROLE_SCALE, first, count, batch->scales);
    read_group_values(layer, ROLE_ZERO, first, count, batch->zeros);
    int64_t phase = host_layer_phase(layer, first);
    for (int64_t row = 0; row < count; row++) {
        batch->first_group[row] = layer->packed.layout.groups_cross_rows
                                      ? (phase + row * groups->k) / groups->size
                                      : row * groups->count;
    }
}

int64_t host_layer_scratch_bytes(const host_layer *layer) {
    host_arena arena = {0};
    row_batch_take(layer, &arena);
    return (int64_t)arena.used;
}

/* The `decode` primitive rounds the difference and the weight to one type. That is also right for a
 * layout with two types, if neither of them changes the difference. */
static bool suits_decode_primitive(const layer_layout *layout) {
    const layout_field *zero = &layout->fields[ROLE_ZERO];
    if (layout->step_dtype == layout->weight_dtype) {
        return true;
    }
    if (zero->kind == FIELD_INTEGER) {
        return differences_are_exact((float)field_least(zero)) &&
               differences_are_exact((float)field_greatest(zero));
    }
    return zero->kind == FIELD_CONSTANT && differences_are_exact(zero->constant);
}

/* One row of a batch. */
typedef struct unpacked_row {
    const uint8_t *codes;
    const float *scales, *zeros;
    int64_t phase; /* see host_layer_phase */
} unpacked_row;

static void decode_by_group(const host_layer *layer, unpacked_row row, float *weights) {
    const host_primitives *use = layer->use;
    qc_dtype dtype = layer->packed.layout.weight_dtype;
    int64_t k = layer->groups.k;
    int64_t size = layer->groups.size;
    for (int64_t first = 0, end = size - row.phase; first < k; first = end, end += size) {
        use->decode(dtype, row.codes + first, *row.zeros++, *row.scales++, weights + first,
                    min_i64(end, k) - first);
    }
}

static void decode_by_input(const host_layer *layer, unpacked_row row, float *weights) {
    const layer_layout *layout = &layer->packed.layout;
    const input_groups *groups = &layer->groups;
    if (groups->index && layout->step_dtype == QC_F32) {
        /* This is the usual act-order layer, so it has a loop without branches. */
        for (int64_t k = 0; k < groups->k; k++) {
            int32_t group = groups->index[k];
            weights[k] = ((float)row.codes[k] - row.zeros[group]) * row.scales[group];
        }
    } else {
        for (int64_t k = 0; k < groups->k; k++) {
            int64_t group = group_of_input(groups, row.phase + k);
            float steps = round_float(layout->step_dtype, (float)row.codes[k] - row.zeros[group]);
            weights[k] = steps * row.scales[group];
        }
    }
    layer->use->round(layout->weight_dtype, weights, groups->k);
}

void host_layer_read_rows(const host_layer *layer, int64_t first, int64_t count, float *rows,
                          uint8_t *scratch) {
    row_batch batch = row_batch_take(layer, &(host_arena){scratch, 0});
    bool by_group = layer->is_sequential && suits_decode_primitive(&layer->packed.layout);
    int64_t k = layer->groups.k;
    for (int64_t end = first + count; first < end; first += BATCH_ROWS) {
        int64_t batch_rows = min_i64(end - first, BATCH_ROWS);
        row_batch_read(layer, first, batch_rows, &batch);
        for (int64_t i = 0; i < batch_rows; i++, rows += k) {
            unpacked_row row = {.codes = batch.codes + i * k,
                                .scales = batch.scales + batch.first_group[i],
                                .zeros = batch.zeros + batch.first_group[i],
                                .phase = host_layer_phase(layer, first + i)};
            if (by_group) {
                decode_by_group(layer, row, rows);
            } else {
                decode_by_input(layer, row, rows);
            }
        }
    }
}

static qc_status dequantize_rows(const host_task *task) {
    const host_layer *layer = task->job;
    const qc_tensor *weight = qc_output(task->call, "weight");
    void *to = float_address(weight->data, weight->dtype, task->first * task->call->k);
    if (weight->dtype == QC_F32) {
        host_layer_read_rows(layer, task->first, task->count, to, task->bytes);
    } else {
        host_layer_read_rows(layer, task->first, task->count, task->values, task->bytes);
        task->use->narrow(weight->dtype, task->values, to, task->count * task->call->k);
    }
    return QC_OK;
}

static host_loop dequantize_loop(const qc_call *call, const host_layer *layer) {
    int64_t grain = host_grain(call->n, call->k, BATCH_ROWS);
    return (host_loop){dequantize_rows, call->n, grain, .values = grain * call->k,
                       .bytes = host_layer_scratch_bytes(layer)};
}

static bool supports(const qc_call *call) {
    host_layer layer;
    return host_layer_of(call, &layer, NULL) == QC_OK;
}

static size_t dequantize_bytes(const qc_call *call) {
    host_layer layer;
    if (host_layer_of(call, &layer, NULL) != QC_OK) {
        return 0;
    }
    return host_loop_bytes(dequantize_loop(call, &layer));
}

static qc_status dequantize(const qc_call *call, qc_error *error) {
    host_layer layer;
    TRY(host_layer_of(call, &layer, error));
    host_layer_open(&layer);
    return host_loop_run(dequantize_loop(call, &layer), call, &layer, call->workspace, error);
}

host_op host_dequantize_op(const weight_format *format) {
    return (host_op){format->name, "dequantize", .supports = supports,
                     .workspace_bytes = dequantize_bytes, .run = dequantize};
}
