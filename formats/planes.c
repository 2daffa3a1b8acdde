#include "formats/planes.h"

#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "formats/packing.h"

#include <inttypes.h>
#include <stdlib.h>

enum {
    THREADED_WEIGHTS = 1 << 19, /* below this many, threads cost more than they save */
    BLOCK_ROWS = 2 * INDEPENDENT_ROWS
};

static const char *const ROLE_NAMES[ROLE_COUNT] = {
    [ROLE_CODE] = "code",   [ROLE_ZERO] = "zero point",
    [ROLE_SCALE] = "scale", [ROLE_SUPER_SCALE] = "super-scale",
    [ROLE_MIN] = "minimum", [ROLE_SUPER_MIN] = "super-minimum",
};

static bool is_large(const layer_layout *layout) {
    return layout->dims.n * layout->dims.k > THREADED_WEIGHTS;
}

static qc_status create_value_plane(planes *p, plane_role role, qc_error *error) {
    const layout_field *field = &p->layout.fields[role];
    if (field->kind == FIELD_CONSTANT && role != ROLE_ZERO && role != ROLE_SCALE) {
        return QC_OK;
    }
    int64_t count = field->rows * field->columns;
    p->values[role] = calloc((size_t)count, sizeof(float));
    if (!p->values[role]) {
        return OUT_OF_MEMORY(error);
    }
    for (int64_t i = 0; field->kind == FIELD_CONSTANT && i < count; i++) {
        p->values[role][i] = field->constant;
    }
    return QC_OK;
}

qc_status planes_create(const packed_layer *layer, planes *p, qc_error *error) {
    const layer_dims *dims = &layer->layout.dims;
    *p = (planes){.format = layer->format, .layout = layer->layout};
    p->codes = calloc((size_t)dims->n, (size_t)dims->k);
    p->group_of = calloc((size_t)dims->k, sizeof *p->group_of);
    if (!p->codes || !p->group_of) {
        return OUT_OF_MEMORY(error);
    }
    for (int64_t k = 0; k < dims->k; k++) {
        p->group_of[k] = (int32_t)(k / dims->group_size);
    }
    for (int role = ROLE_ZERO; role < ROLE_COUNT; role++) {
        TRY(create_value_plane(p, (plane_role)role, error));
    }
    return QC_OK;
}

qc_status planes_read(const packed_layer *layer, planes *p, qc_error *error) {
    TRY(planes_create(layer, p, error));
    const layer_layout *layout = &layer->layout;
    int64_t block = BLOCK_ROWS * layout->row_period;
#pragma omp parallel for if (is_large(layout))
    for (int64_t n = 0; n < layout->dims.n; n += block) {
        read_code_rows(layer, n, min_i64(block, layout->dims.n - n), p->codes + n * layout->dims.k);
    }
    for (int role = ROLE_ZERO; role < ROLE_COUNT; role++) {
        const layout_field *field = &layout->fields[role];
        int64_t rows = field->kind == FIELD_CONSTANT ? 0 : field->rows;
#pragma omp parallel for if (rows && is_large(layout))
        for (int64_t row = 0; row < rows; row += block) {
            read_value_rows(layer, (plane_role)role, row, min_i64(block, rows - row),
                            p->values[role] + row * field->columns);
        }
    }
    const qc_tensor *group_index = packed_layer_group_index(layer);
    if (tensor_present(group_index)) {
        memcpy(p->group_of, group_index->data, qc_tensor_bytes(group_index));
    }
    return QC_OK;
}

static qc_status write_value_plane(const planes *p, const packed_layer *layer, plane_role role,
                                   qc_error *error) {
    const layout_field *field = &layer->layout.fields[role];
    const float *values = p->values[role];
    int64_t block = BLOCK_ROWS * layer->layout.row_period;
    int64_t first_refused = INT64_MAX;
#pragma omp parallel for reduction(min : first_refused) if (is_large(&layer->layout))
    for (int64_t first = 0; first < field->rows; first += block) {
        for (int64_t row = first; row < min_i64(first + block, field->rows); row++) {
            for (int64_t column = 0; column < field->columns; column++) {
                int64_t i = row * field->columns + column;
                if (!write_plane_value(layer, role, row, column, values[i])) {
                    first_refused = min_i64(first_refused, i);
                }
            }
        }
    }
    if (first_refused != INT64_MAX) {
        return QC_FAIL(error, QC_ERROR_VALUE,
                       "this %s layer cannot store %g as the %s of row %" PRId64 ", group %" PRId64,
                       layer->format->name, (double)values[first_refused], ROLE_NAMES[role],
                       first_refused / field->columns, first_refused % field->columns);
    }
    finish_value_plane(layer, role);
    return QC_OK;
}

qc_status planes_write(const planes *p, const packed_layer *layer, bool spare_bits,
                       qc_error *error) {
    const layer_layout *layout = &layer->layout;
    for (int i = 0; i < MAX_LAYER_TENSORS; i++) {
        if (tensor_present(&layer->tensors[i])) {
            memset(layer->tensors[i].data, spare_bits ? UINT8_MAX : 0,
                   qc_tensor_bytes(&layer->tensors[i]));
        }
    }
    int64_t block = BLOCK_ROWS * layout->row_period;
#pragma omp parallel for if (is_large(layout))
    for (int64_t n = 0; n < layout->dims.n; n += block) {
        write_code_rows(layer, n, min_i64(block, layout->dims.n - n), p->codes + n * layout->dims.k,
                        spare_bits);
    }
    for (int role = ROLE_ZERO; role < ROLE_COUNT; role++) {
        if (p->values[role]) {
            TRY(write_value_plane(p, layer, (plane_role)role, error));
        }
    }
    const qc_tensor *group_index = packed_layer_group_index(layer);
    if (tensor_present(group_index)) {
        memcpy(group_index->data, p->group_of, qc_tensor_bytes(group_index));
    }
    return QC_OK;
}

void planes_free(planes *p) {
    free(p->codes);
    free(p->group_of);
    for (int role = 0; role < ROLE_COUNT; role++) {
        free(p->values[role]);
    }
    *p = (planes){0};
}

int64_t planes_run_end(const planes *p, int64_t n, int64_t k) {
    const layer_layout *layout = &p->layout;
    int64_t end = layout->dims.k;
    if (layout->dims.has_group_index) {
        end = k + 1;
        while (end < layout->dims.k && p->group_of[end] == p->group_of[k]) {
            end++;
        }
        return end;
    }
    int64_t along = layout->groups_cross_rows ? n * layout->dims.k + k : k;
    for (int role = ROLE_ZERO; role < ROLE_COUNT; role++) {
        if (p->values[role]) {
            int64_t size = layout->fields[role].block_columns;
            end = min_i64(end, k + size - along % size);
        }
    }
    return end;
}

static float value_at(const planes *p, plane_role role, int64_t n, int64_t k) {
    if (!p->values[role]) {
        return p->layout.fields[role].constant;
    }
    return round_float(p->layout.step_dtype, p->values[role][planes_index(p, role, n, k)]);
}

void planes_weight_row(const planes *p, int64_t n, float *weights) {
    const layer_layout *layout = &p->layout;
    const uint8_t *codes = p->codes + n * layout->dims.k;
    for (int64_t k = 0; k < layout->dims.k;) {
        float zero = value_at(p, ROLE_ZERO, n, k);
        float scale = value_at(p, ROLE_SCALE, n, k) * value_at(p, ROLE_SUPER_SCALE, n, k);
        float least = value_at(p, ROLE_MIN, n, k) * value_at(p, ROLE_SUPER_MIN, n, k);
        for (int64_t end = planes_run_end(p, n, k); k < end; k++) {
            float steps = round_float(layout->step_dtype, level_of_code(layout, codes[k]) - zero);
            weights[k] = round_float(layout->weight_dtype, steps * scale - least);
        }
    }
}
