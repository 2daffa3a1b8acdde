#include "checkpoint/compare/rows.h"

#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "formats/packing.h"

#include <stdlib.h>

#define LEAST_F16 0x1p-24F
/* The best quantizer of b bits leaves a normal variable an error of about 1.65 / 2^b of its size.
 * Even steps have an error of 1 / sqrt(12) of one step. */
#define BEST_STEP_TIMES_LEVELS 5.7

enum {
    WORD_NIBBLES = WORD_BITS / NIBBLE_BITS
};

static void drop_rows(row_reader *self) {
    qc_tensor_free(&self->dense);
    qc_loaded_layer_free(&self->loaded);
    qc_loaded_layer_free(&self->folded);
    planes_free(&self->planes);
    self->dense = (qc_tensor){0};
    self->loaded = self->folded = (qc_loaded_layer){0};
    self->planes = (planes){0};
    self->of = NULL;
}

void row_reader_free(row_reader *self) {
    drop_rows(self);
    free(self->band.values);
    free(self->band.steps);
    free(self->band.is_at_end);
}

/* A level's gap is the mean of those to its neighbours. NaN codes compare with nothing. */
static void measure_levels(row_reader *self) {
    const layer_layout *layout = &self->planes.layout;
    int count = 1 << layout->dims.bits;
    for (int code = 0; code < count; code++) {
        self->levels[code] = level_of_code(layout, (uint32_t)code);
    }
    for (int code = 0; code < count; code++) {
        float below = INFINITY;
        float above = INFINITY;
        for (int other = 0; other < count; other++) {
            float gap = self->levels[other] - self->levels[code];
            below = gap < 0 ? fminf(below, -gap) : below;
            above = gap > 0 ? fminf(above, gap) : above;
        }
        self->is_end[code] = isinf(below) || isinf(above);
        self->gaps[code] = self->is_end[code] ? fminf(below, above) : (below + above) / 2;
    }
}

static qc_status unpack_loaded(row_reader *self, qc_error *error) {
    qc_call call;
    TRY(qc_loaded_layer_call(&self->loaded, self->of->layer->layout->dequantize, &call, error));
    TRY(qc_plan(&call, error));
    TRY(packed_layer_of(&call, &self->packed, error));
    TRY(planes_read(&self->packed, &self->planes, error));
    measure_levels(self);
    return QC_OK;
}

/* A dense copy takes over what the format's loader does besides, so the comparison does too. */
static qc_status fold_loader_factors(row_reader *self, qc_error *error) {
    const weight *of = self->of;
    const checkpoint_format *format = checkpoint_format_named(of->layer->info.format);
    if (!format || !format->fold_into_dense) {
        return QC_OK;
    }
    qc_tensor ones = matrix_view(NULL, QC_F32, 1, of->columns);
    TRY(qc_tensor_allocate(&ones, error));
    for (int64_t k = 0; k < of->columns; k++) {
        tensor_set_float(&ones, k, 1);
    }
    self->folded.info = of->layer->info;
    layer_adopt(&self->folded, "weight", ones);
    return format->fold_into_dense(of->checkpoint, &self->folded, error);
}

static qc_status hold_layer(row_reader *self, qc_error *error) {
    const weight *of = self->of;
    self->first_held = 0;
    self->rows_held = of->layer->info.out_features;
    TRY(qc_checkpoint_load_layer(of->checkpoint, (size_t)(of->layer - of->checkpoint->layers.items),
                                 &self->loaded, error));
    if (!format_is_groupwise(format_find(of->layer->info.format))) {
        return qc_loaded_layer_weight(&self->loaded, self->backend, &self->dense, error);
    }
    TRY(unpack_loaded(self, error));
    return fold_loader_factors(self, error);
}

static qc_status read_matrix(const stored_tensor *from, qc_tensor *matrix, int64_t first_row,
                             qc_error *error) {
    TRY(qc_tensor_allocate(matrix, error));
    int64_t row_bytes = (int64_t)qc_tensor_bytes(matrix) / matrix->shape[0];
    return source_read(from->source, (int64_t)from->begin + first_row * row_bytes, matrix->data,
                       qc_tensor_bytes(matrix), error);
}

static qc_status hold_transposed(row_reader *self, qc_error *error) {
    const stored_tensor *tensor = &self->of->tensor;
    self->first_held = 0;
    self->rows_held = tensor->info.shape[1];
    qc_tensor stored = stored_view(tensor);
    qc_status status = read_matrix(tensor, &stored, 0, error);
    status = status == QC_OK ? tensor_transpose(&stored, &self->dense, error) : status;
    qc_tensor_free(&stored);
    return status;
}

/* Dense rows and GGUF's lie one after another, so only those that are wanted are read. */
static qc_status hold_rows(row_reader *self, qc_error *error) {
    const weight *of = self->of;
    if (of->layer && !of->tensor.gguf) {
        return hold_layer(self, error);
    }
    if (of->is_transposed) {
        return hold_transposed(self, error);
    }
    if (!of->layer) {
        self->dense = matrix_view(NULL, of->tensor.info.dtype, self->rows_held, of->columns);
        return read_matrix(&of->tensor, &self->dense, self->first_held, error);
    }
    qc_tensor blocks = matrix_view(NULL, QC_U8, self->rows_held, of->tensor.info.shape[1]);
    qc_status status = read_matrix(&of->tensor, &blocks, self->first_held, error);
    self->loaded.info = of->layer->info;
    self->loaded.info.out_features = self->rows_held;
    layer_adopt(&self->loaded, "blocks", blocks);
    return status == QC_OK ? unpack_loaded(self, error) : status;
}

static int64_t stored_row(const weight_view *view, int64_t row) {
    if (view->head_size) {
        int64_t half = view->head_size / 2;
        int64_t in_head = row % view->head_size;
        row += 2 * (in_head % half) + in_head / half - in_head;
    }
    return view->of->first_row + row * view->of->row_step;
}

static qc_status hold(row_reader *self, const weight_view *view, int64_t first, int64_t count,
                      qc_error *error) {
    int64_t lowest = INT64_MAX;
    int64_t highest = 0;
    for (int64_t row = first; row < first + count; row++) {
        lowest = min_i64(lowest, stored_row(view, row));
        highest = max_i64(highest, stored_row(view, row));
    }
    if (self->of == view->of && lowest >= self->first_held &&
        highest < self->first_held + self->rows_held) {
        return QC_OK;
    }
    drop_rows(self);
    self->of = view->of;
    self->first_held = lowest;
    self->rows_held = highest - lowest + 1;
    qc_status status = hold_rows(self, error);
    if (status != QC_OK) {
        drop_rows(self);
    }
    return status;
}

/* Where the nibble that belongs at each place of a word lies; NULL for any other repair. */
static const uint8_t *nibble_order(repair change) {
    static const uint8_t orders[REPAIR_COUNT][WORD_NIBBLES] = {
        [SWAP_NIBBLES] = {1, 0, 3, 2, 5, 4, 7, 6},
        [REVERSE_NIBBLES] = {7, 6, 5, 4, 3, 2, 1, 0},
        [SPREAD_NIBBLES] = {0, 4, 1, 5, 2, 6, 3, 7},
        [GATHER_NIBBLES] = {0, 2, 4, 6, 1, 3, 5, 7}};
    return change >= SWAP_NIBBLES && change <= GATHER_NIBBLES ? orders[change] : NULL;
}

bool repair_applies(const row_reader *self, repair change) {
    const layer_layout *layout = &self->planes.layout;
    const layout_field *scales = &layout->fields[ROLE_SCALE];
    if (!self->planes.codes) {
        return false;
    }
    if (nibble_order(change)) {
        qc_dtype words =
            self->packed.tensors[packed_layer_tensor_of(&self->packed, ROLE_CODE)].dtype;
        return layout->dims.bits == NIBBLE_BITS && (change == SWAP_NIBBLES || words == QC_I32);
    }
    switch (change) {
    case LOWER_ZEROS:
    case RAISE_ZEROS:
    case FLIP_TOP_BITS:
        return layout->levels == LEVELS_WHOLE;
    case INVERT_SCALES:
        return scales->kind != FIELD_INTEGER;
    case INVERT_SUPER_SCALES:
        return self->planes.values[ROLE_SUPER_SCALE] != NULL;
    case TRANSPOSE_SCALES:
        return scales->kind != FIELD_INTEGER && scales->rows > 1 && scales->columns > 1;
    default:
        return layout->dims.has_group_index;
    }
}

static int32_t read_moved_nibble(const packed_layer *layer, plane_role role, int64_t row,
                                 int64_t column, const uint8_t *order) {
    void *data[MAX_LAYER_TENSORS];
    for (int i = 0; i < MAX_LAYER_TENSORS; i++) {
        data[i] = layer->tensors[i].data;
    }
    bit_place place = layer->format->locate(&layer->layout.dims, role, row, column);
    int64_t nibble = place.low.bit / NIBBLE_BITS % WORD_NIBBLES;
    place.low.bit += (order[nibble] - nibble) * NIBBLE_BITS;
    return read_integer_field(&layer->layout.fields[role], data, place);
}

/* Where a scale is found in its plane, if its tensor was written in the other order of axes. */
static int64_t index_if_transposed(const planes *p, plane_position at) {
    const layout_field *field = &p->layout.fields[ROLE_SCALE];
    bool runs_down = p->format->locate(&p->layout.dims, ROLE_SCALE, 1, 0).low.bit <
                     p->format->locate(&p->layout.dims, ROLE_SCALE, 0, 1).low.bit;
    if (!runs_down) {
        return at.column * field->rows + at.row;
    }
    int64_t stored = at.row * field->columns + at.column;
    return stored % field->rows * field->columns + stored / field->rows;
}

/* A wrong order within words moves zero points that are packed in words, as it moves the codes. */
static float group_value(const row_reader *self, repair change, plane_role role, int64_t n,
                         int64_t k) {
    const planes *p = &self->planes;
    const layout_field *field = &p->layout.fields[role];
    if (!p->values[role]) {
        return field->constant;
    }
    bool is_indexed = p->layout.dims.has_group_index && change != IGNORE_GROUP_INDEX;
    plane_position at = position_in_plane(&p->layout, role, is_indexed ? p->group_of : NULL, n, k);
    at.column = min_i64(at.column, field->columns - 1);
    if (role == ROLE_ZERO && field->kind == FIELD_INTEGER && change != SWAP_NIBBLES &&
        nibble_order(change) &&
        self->packed.tensors[packed_layer_tensor_of(&self->packed, role)].dtype == QC_I32) {
        return (float)read_moved_nibble(&self->packed, role, at.row, at.column,
                                        nibble_order(change));
    }
    int64_t index = role == ROLE_SCALE && change == TRANSPOSE_SCALES
                        ? index_if_transposed(p, at)
                        : at.row * field->columns + at.column;
    float value = round_float(p->layout.step_dtype, p->values[role][index]);
    bool is_inverted = (role == ROLE_SCALE && change == INVERT_SCALES) ||
                       (role == ROLE_SUPER_SCALE && change == INVERT_SUPER_SCALES);
    return is_inverted && value != 0 ? 1 / value : value;
}

static int zero_shift(repair change) {
    return (change == RAISE_ZEROS) - (change == LOWER_ZEROS);
}

/* Where the zero point is the format's constant, it is the codes that are off by one. */
static uint8_t code_at(const row_reader *self, repair change, int64_t n, int64_t k) {
    const layer_dims *dims = &self->planes.layout.dims;
    if (nibble_order(change)) {
        return (uint8_t)read_moved_nibble(&self->packed, ROLE_CODE, n, k, nibble_order(change));
    }
    uint8_t code = self->planes.codes[n * dims->k + k];
    if (zero_shift(change) != 0 && self->planes.layout.fields[ROLE_ZERO].kind == FIELD_CONSTANT) {
        return (uint8_t)((code - zero_shift(change)) & ((1 << dims->bits) - 1));
    }
    return change == FLIP_TOP_BITS ? code ^ 1 << (dims->bits - 1) : code;
}

/* A packed zero point that went past its range came back at the other end. */
static float shift_zero(const layer_layout *layout, repair change, float zero) {
    field_kind kind = layout->fields[ROLE_ZERO].kind;
    if (zero_shift(change) == 0 || kind == FIELD_CONSTANT) {
        return zero;
    }
    float shifted = zero + (float)zero_shift(change);
    return kind == FIELD_INTEGER ? (float)((int)shifted & ((1 << layout->dims.bits) - 1)) : shifted;
}

/* A weight that its type cannot hold stays as it is, so that a wrong scale still has a distance. */
static void round_row(qc_dtype dtype, const band *row) {
    for (int64_t k = 0; dtype != QC_F32 && k < row->columns; k++) {
        float rounded = round_float(dtype, row->values[k]);
        row->values[k] = isinf(rounded) ? row->values[k] : rounded;
    }
}

static void decode_codes(const row_reader *self, repair change, int64_t n, const band *row) {
    const layer_layout *layout = &self->planes.layout;
    const uint8_t *codes = self->planes.codes + n * row->columns;
    for (int64_t k = 0; k < row->columns;) {
        float zero = shift_zero(layout, change, group_value(self, change, ROLE_ZERO, n, k));
        float scale = group_value(self, change, ROLE_SCALE, n, k) *
                      group_value(self, change, ROLE_SUPER_SCALE, n, k);
        float least = group_value(self, change, ROLE_MIN, n, k) *
                      group_value(self, change, ROLE_SUPER_MIN, n, k);
        int64_t end = change == IGNORE_GROUP_INDEX ? k + 1 : planes_run_end(&self->planes, n, k);
        for (; k < end; k++) {
            uint8_t code = change == NO_REPAIR ? codes[k] : code_at(self, change, n, k);
            row->values[k] =
                round_float(layout->step_dtype, self->levels[code] - zero) * scale - least;
            row->steps[k] = self->gaps[code] * scale;
            row->is_at_end[k] = self->is_end[code];
        }
    }
    round_row(layout->weight_dtype, row);
}

/* A quantized layer that has no planes is a rotated one, whose error is even along a row. */
static void widen_floats(const row_reader *self, int64_t n, const band *row) {
    const qc_tensor dense = self->dense;
    float addend = self->of->addend;
    double energy = 0;
    for (int64_t k = 0; k < row->columns; k++) {
        row->values[k] = tensor_float(&dense, n * row->columns + k) + addend;
    }
    for (int64_t k = 0; self->of->layer && k < row->columns; k++) {
        energy += (double)row->values[k] * row->values[k];
    }
    float step = dense.dtype == QC_F16 ? LEAST_F16 : 0;
    if (self->of->layer) {
        step = (float)ldexp(BEST_STEP_TIMES_LEVELS * sqrt(energy / (double)row->columns),
                            -self->of->layer->info.bits);
    }
    for (int64_t k = 0; k < row->columns; k++) {
        row->steps[k] = step;
    }
    memset(row->is_at_end, 0, (size_t)row->columns);
}

static void scale_row(const band *row, float factor, const float *column_factors, bool divides) {
    for (int64_t k = 0; (factor != 1 || column_factors) && k < row->columns; k++) {
        float product = column_factors ? factor * column_factors[k] : factor;
        product = divides ? 1 / product : product;
        row->values[k] *= product;
        row->steps[k] *= product;
    }
}

static qc_status reserve_band(row_reader *self, int64_t rows, int64_t columns, qc_error *error) {
    band *to = &self->band;
    to->rows = rows;
    to->columns = columns;
    if (rows * columns <= self->band_capacity) {
        return QC_OK;
    }
    size_t count = (size_t)(rows * columns);
    free(to->values);
    free(to->steps);
    free(to->is_at_end);
    to->values = malloc(count * sizeof *to->values);
    to->steps = malloc(count * sizeof *to->steps);
    to->is_at_end = malloc(count);
    bool is_whole = to->values && to->steps && to->is_at_end;
    self->band_capacity = is_whole ? rows * columns : 0;
    return is_whole ? QC_OK : OUT_OF_MEMORY(error);
}

qc_status read_band(row_reader *self, const weight_view *view, int64_t first, int64_t count,
                    qc_error *error) {
    int64_t columns = view->of->columns;
    TRY(hold(self, view, first, count, error));
    TRY(reserve_band(self, count, columns, error));
    const float *folded = qc_loaded_tensor(&self->folded, "weight")->data;
#pragma omp parallel for if (count * columns >= PARALLEL_WEIGHTS)
    for (int64_t i = 0; i < count; i++) {
        const band *all = &self->band;
        band row = {1, columns, all->values + i * columns, all->steps + i * columns,
                    all->is_at_end + i * columns};
        int64_t n = stored_row(view, first + i) - self->first_held;
        if (self->planes.codes) {
            decode_codes(self, view->repair, n, &row);
        } else {
            widen_floats(self, n, &row);
        }
        scale_row(&row, 1, folded, false);
        scale_row(&row, view->row_factors ? view->row_factors[first + i] : 1, view->column_factors,
                  view->divides);
    }
    return QC_OK;
}
