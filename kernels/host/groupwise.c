#include "kernels/host/groupwise.h"

#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "formats/packing.h"

static bool is_constant(const layout_field *field, float value) {
    return field->kind == FIELD_CONSTANT && field->constant == value;
}

bool layout_is_affine(const layer_layout *layout) {
    return layout->levels == LEVELS_WHOLE && is_constant(&layout->fields[ROLE_SUPER_SCALE], 1) &&
           is_constant(&layout->fields[ROLE_MIN], 0) &&
           is_constant(&layout->fields[ROLE_SUPER_MIN], 1);
}

static bool fits_groups(const layer_layout *layout, plane_role role) {
    const layout_field *field = &layout->fields[role];
    if (role != ROLE_SUPER_SCALE && role != ROLE_SUPER_MIN) {
        return field->block_columns == layout->dims.group_size;
    }
    return is_constant(field, 1) ||
           (field->block_columns % layout->dims.group_size == 0 && !layout->groups_cross_rows);
}

bool host_decodes(const packed_layer *layer) {
    const layer_layout *layout = &layer->layout;
    const layout_field *zero = &layout->fields[ROLE_ZERO];
    for (int role = ROLE_ZERO; role < ROLE_COUNT; role++) {
        if (!fits_groups(layout, (plane_role)role)) {
            return false;
        }
    }
    if (layout_is_affine(layout)) {
        return !(layout->groups_cross_rows && layout->dims.has_group_index);
    }
    return !layout->dims.has_group_index && zero->kind == FIELD_CONSTANT &&
           (layout->levels == LEVELS_WHOLE || zero->constant == 0) &&
           (layout->fields[ROLE_MIN].kind != FIELD_CONSTANT ||
            (is_constant(&layout->fields[ROLE_MIN], 0) &&
             is_constant(&layout->fields[ROLE_SUPER_MIN], 1))) &&
           layout->step_dtype == QC_F32 && layout->weight_dtype == QC_F32;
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
    const layer_layout *layout = &layer->packed.layout;
    layer->reader = code_reader_for(&layer->packed);
    layer->is_sequential = groups_are_sequential(&layer->groups);
    for (int role = ROLE_ZERO; role < ROLE_COUNT; role++) {
        value_reader_init(&layer->value_readers[role], &layer->packed, (plane_role)role);
    }
    for (uint32_t code = 0; code < 1u << layout->dims.bits; code++) {
        layer->levels[code] = level_of_code(layout, code);
    }
}

static bool is_in_batches(const host_layer *layer, int role) {
    return role == ROLE_ZERO || role == ROLE_SCALE ||
           layer->packed.layout.fields[role].kind != FIELD_CONSTANT;
}

row_batch row_batch_take(const host_layer *layer, host_arena *arena) {
    int64_t rows = min_i64(layer->packed.layout.dims.n, BATCH_ROWS);
    row_batch batch = {0};
    batch.codes = host_take(arena, rows * layer->groups.k + OCTET_CODES, 1);
    batch.scratch = host_take(arena, code_reader_scratch_bytes(&layer->packed, rows), 1);
    for (int role = ROLE_ZERO; role < ROLE_COUNT; role++) {
        if (is_in_batches(layer, role)) {
            batch.values[role] = host_take(arena, rows * layer->groups.count, sizeof(float));
        }
    }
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
    int64_t rows_at_once = field->block_rows == 1 ? count : 1;
    for (int64_t row = 0; row < count; row += rows_at_once) {
        value_reader_read(&layer->value_readers[role], &layer->packed, layer->use,
                          (first + row) / field->block_rows, rows_at_once,
                          values + row * field->columns);
    }
    layer->use->round(layout->step_dtype, values, count * field->columns);
}

void row_batch_read(const host_layer *layer, int64_t first, int64_t count, row_batch *batch) {
    const input_groups *groups = &layer->groups;
    code_reader_read(&layer->reader, &layer->packed, layer->use, first, count, batch->codes,
                     batch->scratch);
    for (int role = ROLE_ZERO; role < ROLE_COUNT; role++) {
        if (is_in_batches(layer, role)) {
            read_group_values(layer, (plane_role)role, first, count, batch->values[role]);
        }
    }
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
    const float *mins; /* or NULL */
    int64_t phase;     /* see host_layer_phase */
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

/* For a layer that is not affine, which has a constant zero point and rounds only to f32. */
static void decode_by_levels(const host_layer *layer, unpacked_row row, float *weights) {
    const layer_layout *layout = &layer->packed.layout;
    int64_t k = layer->groups.k;
    int64_t size = layer->groups.size;
    if (layout->levels == LEVELS_WHOLE) {
        layer->use->decode(QC_F32, row.codes, *row.zeros, 1, weights, k);
    } else {
        layer->use->look_up(row.codes, layer->levels, layout->dims.bits, weights, k);
    }
    for (int64_t first = 0, end = size - row.phase; first < k; first = end, end += size) {
        float scale = *row.scales++;
        float least = row.mins ? *row.mins++ : 0;
        int64_t last = min_i64(end, k);
#pragma omp simd
        for (int64_t i = first; i < last; i++) {
            weights[i] = weights[i] * scale - least;
        }
    }
}

/* Multiplies the scales or the minima of a batch's row by their second level. */
static void apply_super(const host_layer *layer, const row_batch *batch, int64_t row,
                        plane_role super, float *values) {
    const layout_field *field = &layer->packed.layout.fields[super];
    if (is_constant(field, 1)) {
        return;
    }
    int64_t count = layer->groups.count;
    int64_t shared = field->block_columns / layer->groups.size;
    for (int64_t first = 0, i = row * field->columns; first < count; first += shared, i++) {
        float factor = batch->values[super] ? batch->values[super][i] : field->constant;
        for (int64_t group = first; group < min_i64(first + shared, count); group++) {
            values[group] *= factor;
        }
    }
}

static void decode_row(const host_layer *layer, const row_batch *batch, int64_t index,
                       int64_t phase, float *weights) {
    const layer_layout *layout = &layer->packed.layout;
    int64_t group = batch->first_group[index];
    float *scales = batch->values[ROLE_SCALE] + group;
    float *mins = batch->values[ROLE_MIN] ? batch->values[ROLE_MIN] + group : NULL;
    unpacked_row row = {.codes = batch->codes + index * layer->groups.k,
                        .scales = scales,
                        .zeros = batch->values[ROLE_ZERO] + group,
                        .mins = mins,
                        .phase = phase};
    if (!layout_is_affine(layout)) {
        apply_super(layer, batch, index, ROLE_SUPER_SCALE, scales);
        if (mins) {
            apply_super(layer, batch, index, ROLE_SUPER_MIN, mins);
        }
        decode_by_levels(layer, row, weights);
    } else if (layer->is_sequential && suits_decode_primitive(layout)) {
        decode_by_group(layer, row, weights);
    } else {
        decode_by_input(layer, row, weights);
    }
}

void host_layer_read_rows(const host_layer *layer, int64_t first, int64_t count, float *rows,
                          uint8_t *scratch) {
    row_batch batch = row_batch_take(layer, &(host_arena){scratch, 0});
    for (int64_t end = first + count; first < end; first += BATCH_ROWS) {
        int64_t batch_rows = min_i64(end - first, BATCH_ROWS);
        row_batch_read(layer, first, batch_rows, &batch);
        for (int64_t i = 0; i < batch_rows; i++, rows += layer->groups.k) {
            decode_row(layer, &batch, i, host_layer_phase(layer, first + i), rows);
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
