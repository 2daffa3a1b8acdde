/* Mistakes that any operation can make with a result that is right, and those of make_sequential.
 */
#include "base/sizes.h"
#include "base/tensor.h"
#include "verify/diagnosis/product.h"

enum {
    ADDS = 1,
    ORS,
    TRANSPOSES,
    INVERTS_MAP,
    REVERSES_TIES,
    KEEPS_CODES,
    KEEPS_X,
    SCATTERS_CODES,
    SCATTERS_X
};

/* The input that make_sequential puts at `place` in this output. */
static int64_t source_of(const scene *s, int mistake, int32_t output, int64_t place) {
    if (mistake == REVERSES_TIES) {
        int64_t start = place - place % s->group_size;
        return s->order[start + min_i64(start + s->group_size, s->k) - 1 - place];
    }
    if ((output == 1 && mistake == KEEPS_CODES) || (output == 2 && mistake == KEEPS_X)) {
        return place;
    }
    bool scatters = (output == 1 && mistake == SCATTERS_CODES) ||
                    (output == 2 && mistake == SCATTERS_X) || mistake == INVERTS_MAP;
    return scatters ? s->rank[place] : s->order[place];
}

static double predict(scene *s, const guess *g, const comparison *output, int64_t row,
                      int64_t column) {
    const view *right = &output->expected;
    qc_dtype dtype = output->actual.tensor.dtype;
    int mistake = g->hypothesis->mistake;
    if (mistake >= INVERTS_MAP) {
        int64_t k = source_of(s, mistake, output->output, column);
        return output->output == 0 || (g->first && mistake == INVERTS_MAP)
                   ? (output->output ? view_value(right, row, column) : (double)k)
                   : view_value(output->output == 1 ? &s->weights : &s->x, row, k);
    }
    double value = view_value(right, row, column);
    if (mistake == TRANSPOSES) {
        int64_t index = row * right->columns + column;
        return output->output != g->first
                   ? value
                   : view_value(right, index % right->rows, index / right->rows);
    }
    if (mistake == ORS) {
        int64_t shift = right->codes.bits ? code_bit(&right->codes, row, column) % 8 : 0;
        return right->codes.bits ? (int32_t)value | (s->output_fill * 0x101 >> shift & s->top)
                                 : value;
    }
    double before = filled_value(dtype, s->output_fill);
    if (!is_float_dtype(dtype) || (g->first == 1 && !scene_has(s, SUMS))) {
        return g->first == 2 ? value : value + before;
    }
    static const hypothesis none = {0};
    guess sound = {.hypothesis = &none, .style = g->style, .serial = UINT64_MAX};
    comparison wide = *output;
    wide.actual.tensor.dtype = QC_F32;
    value = g->first == 1 ? predict_from_codes(s, &sound, &wide, row, column) : value;
    return round_double(dtype, value + before);
}

static const hypothesis table[] = {
    {"output-accumulated",
     "The result is added to what the output held.",
     0,
     {EACH, 0, 2},
     .mistake = ADDS},
    {"output-accumulated", "Codes are ORed into the output, which is not cleared first.", 0,
     .mistake = ORS},
    {"output-transposed",
     "The output is written as its transpose.",
     0,
     {EACH, 0, 2},
     .general = true,
     .mistake = TRANSPOSES},
    {"gather",
     "x_map is the inverse of the right order.",
     SORTS,
     {EACH, 0, 1},
     .mistake = INVERTS_MAP},
    {"gather", "The codes are not reordered.", SORTS, .mistake = KEEPS_CODES},
    {"gather", "x is not gathered.", SORTS, .mistake = KEEPS_X},
    {"gather", "The codes are scattered through x_map, not gathered.", SORTS,
     .mistake = SCATTERS_CODES},
    {"gather", "x is scattered through x_map, not gathered.", SORTS, .mistake = SCATTERS_X},
    {"sort-unstable", "The inputs of one group are in descending order.", SORTS,
     .mistake = REVERSES_TIES},
    {0},
};

const theory output_theory = {UINT32_MAX, table, predict};
