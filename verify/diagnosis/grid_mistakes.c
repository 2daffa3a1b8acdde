/* Mistakes in finding a weight's place in the grid of its scales. */
#include "base/sizes.h"
#include "verify/diagnosis/stored_values.h"

/* What a kernel finds past the last value. */
typedef enum overrun {
    FINDS_MARGIN,
    FINDS_LAST,
    FINDS_FIRST_AGAIN,
    FINDS_ZERO_BYTES,
    FINDS_ONE,
    OVERRUN_COUNT
} overrun;

static double value_at(const call_model *s, const stored_value *v, int64_t row, int64_t column) {
    plane_position at = {min_i64(row, v->field->rows - 1), min_i64(column, v->field->columns - 1)};
    return stored_value_at(s, v->role, at).value;
}

/* `index` counts row by row. */
static double value_at_index(const call_model *s, const stored_value *v, int64_t index,
                             overrun past_end) {
    const uint32_t each_byte = 0x01010101;
    int64_t count = v->field->rows * v->field->columns;
    if (index >= count) {
        switch (past_end) {
        case FINDS_MARGIN:
            return decode_field(v->field, each_byte * s->margin_fill);
        case FINDS_ZERO_BYTES:
            return decode_field(v->field, 0);
        case FINDS_ONE:
            return 1;
        default:
            index = past_end == FINDS_LAST ? count - 1 : index % count;
        }
    }
    return value_at(s, v, index / v->field->columns, index % v->field->columns);
}

static double transpose(const call_model *s, const candidate *tried, const stored_value *v) {
    (void)tried;
    return value_at_index(s, v, v->at.column * v->field->rows + v->at.row, FINDS_LAST);
}

static double swap_indices(const call_model *s, const candidate *tried, const stored_value *v) {
    return value_at_index(s, v, v->at.column * v->field->columns + v->at.row, tried->second);
}

static double swap_clamped_indices(const call_model *s, const candidate *tried,
                                   const stored_value *v) {
    (void)tried;
    return value_at(s, v, v->at.column, v->at.row);
}

static double floor_width(const call_model *s, const candidate *tried, const stored_value *v) {
    int64_t least_width = tried->second;
    int64_t width = max_i64(s->k / v->field->block_columns, least_width);
    return value_at_index(s, v, v->at.row * width + v->at.column, FINDS_LAST);
}

static void pad_width(const call_model *s, const candidate *tried, term *t) {
    stored_value v = stored_value_of(s, ROLE_SCALE, t);
    int64_t width = round_up(v.field->columns, tried->first);
    t->scale = value_at_index(s, &v, v.at.row * width + v.at.column, tried->second);
}

static double take_width_from_rows(const call_model *s, const candidate *tried,
                                   const stored_value *v) {
    return value_at_index(s, v, v->at.row * v->field->rows + v->at.column, tried->second);
}

static double fix_block_rows(const call_model *s, const candidate *tried, const stored_value *v) {
    return value_at(s, v, v->n / tried->second, v->at.column);
}

static double swap_block_sides(const call_model *s, const candidate *tried, const stored_value *v) {
    (void)tried;
    return value_at(s, v, v->n / v->field->block_columns, v->k / v->field->block_rows);
}

static void infer_block(const call_model *s, const candidate *tried, term *t) {
    bool rounds_up = tried->first;
    bool infers_width = tried->second;
    stored_value v = stored_value_of(s, ROLE_SCALE, t);
    int64_t rows = v.field->rows;
    int64_t columns = v.field->columns;
    int64_t height = rounds_up ? ceil_div(s->n, rows) : max_i64(s->n / rows, 1);
    int64_t width = rounds_up ? ceil_div(s->k, columns) : max_i64(s->k / columns, 1);
    t->scale = value_at(s, &v, t->n / height, infers_width ? t->k / width : v.at.column);
}

static double drop_short_block(const call_model *s, const candidate *tried, const stored_value *v) {
    (void)tried;
    int64_t whole_blocks = max_i64(s->n / v->field->block_rows, 1);
    return value_at(s, v, min_i64(v->at.row, whole_blocks - 1), v->at.column);
}

static double slip_row(const call_model *s, const candidate *tried, const stored_value *v) {
    return value_at(s, v, slipped(tried->second, v->at.row, v->field->rows), v->at.column);
}

static double slip_column(const call_model *s, const candidate *tried, const stored_value *v) {
    return value_at(s, v, v->at.row, slipped(tried->second, v->at.column, v->field->columns));
}

/* cuBLAS and CUTLASS keep scales in tiles of 128 rows and 4 columns, whose rows are interleaved. */
enum {
    TILE_ROWS = 128,
    TILE_COLUMNS = 4,
    ROWS_APART = 32
};

static int64_t swizzled_index(int64_t row, int64_t column, int64_t columns) {
    int64_t tile = row / TILE_ROWS * ceil_div(columns, TILE_COLUMNS) + column / TILE_COLUMNS;
    int64_t line = row % ROWS_APART * (TILE_ROWS / ROWS_APART) + row % TILE_ROWS / ROWS_APART;
    return (tile * TILE_ROWS + line) * TILE_COLUMNS + column % TILE_COLUMNS;
}

static double read_as_swizzled(const call_model *s, const candidate *tried, const stored_value *v) {
    int64_t index = swizzled_index(v->at.row, v->at.column, v->field->columns);
    return value_at_index(s, v, index, tried->second);
}

static double read_swizzled_copy(const call_model *s, const candidate *tried,
                                 const stored_value *v) {
    int64_t index = v->at.row * v->field->columns + v->at.column;
    int64_t tiles_across = ceil_div(v->field->columns, TILE_COLUMNS);
    int64_t tile = index / TILE_COLUMNS / TILE_ROWS;
    int64_t line = index / TILE_COLUMNS % TILE_ROWS;
    int64_t interleaved = TILE_ROWS / ROWS_APART;
    int64_t row =
        tile / tiles_across * TILE_ROWS + line % interleaved * ROWS_APART + line / interleaved;
    int64_t column = tile % tiles_across * TILE_COLUMNS + index % TILE_COLUMNS;
    (void)tried;
    bool is_padding = row >= v->field->rows || column >= v->field->columns;
    return is_padding ? decode_field(v->field, 0) : value_at(s, v, row, column);
}

#define OVERRUNS                                                                                   \
    { EACH, 0, OVERRUN_COUNT - 1 }

static const hypothesis table[] = {
    {"scales-transposed", "The grid that holds each $1 is read as its transpose.", HAS_PLANES,
     ROLES, .general = true, IN_VALUES(transpose)},
    {"scales-transposed", "The two indices of each $1 change places.", HAS_PLANES, ROLES, OVERRUNS,
     .general = true, IN_VALUES(swap_indices)},
    {"scales-transposed", "The two indices of each $1 change places.", HAS_PLANES, ROLES,
     .general = true, IN_VALUES(swap_clamped_indices)},
    {"scale-stride",
     "In finding each $1, the length of a row of them is rounded down, so a short last block is "
     "not counted.",
     HAS_PLANES, ROLES, EITHER, .general = true, IN_VALUES(floor_width)},
    {"scale-stride",
     "The rows of the scales are taken to be padded to a multiple of $1.",
     HAS_PLANES,
     {DOUBLING, 2, 64},
     OVERRUNS,
     .general = true,
     .term = pad_width},
    {"scale-stride", "In finding each $1, the number of their rows is taken for a row's length.",
     HAS_PLANES, ROLES, OVERRUNS, .general = true, IN_VALUES(take_width_from_rows)},
    {"scales-swizzled",
     "Each $1 is looked for in tiles of 128 x 4, as cuBLAS takes them, but they lie row by row.",
     HAS_PLANES, ROLES, OVERRUNS, .general = true, IN_VALUES(read_as_swizzled)},
    {"scales-swizzled",
     "Each $1 is swizzled into tiles of 128 x 4, and then looked for as if they lay row by row.",
     HAS_PLANES, ROLES, .general = true, IN_VALUES(read_swizzled_copy)},
    {"column-index",
     "The height of the block that shares a $1 is taken to be $2.",
     HAS_PLANES,
     ROLES,
     {DOUBLING, 1, 512},
     .general = true,
     IN_VALUES(fix_block_rows)},
    {"block-shape", "The two sides of the block that shares a $1 change places.", HAS_PLANES, ROLES,
     .general = true, IN_VALUES(swap_block_sides)},
    {"block-shape",
     "A block's size is worked out from the shape of the scales, which is wrong when the last "
     "block is short.",
     HAS_PLANES, EITHER, EITHER, .general = true, .term = infer_block},
    {"column-index", "A short last block of outputs gets the $1 of the one before.", HAS_PLANES,
     ROLES, .general = true, IN_VALUES(drop_short_block)},
    {"column-index",
     "For each block of outputs, the $1 is taken from $2.",
     HAS_PLANES,
     ROLES,
     {EACH_SLIP},
     .general = true,
     IN_VALUES(slip_row)},
    {"group-index",
     "For each block of inputs, the $1 is taken from $2.",
     HAS_PLANES,
     ROLES,
     {EACH_SLIP},
     .general = true,
     IN_VALUES(slip_column)},
    {0},
};

const hypothesis_table grid_hypotheses = {HAS_PLANES, table, predict_from_codes};
