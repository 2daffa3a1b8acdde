/* Mistakes in storing a result that is right, and those of make_sequential. */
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

/* The outputs of make_sequential. */
enum {
    MAP_OUTPUT,
    CODES_OUTPUT,
    X_OUTPUT
};

/* The input that make_sequential puts at `place` in this output. */
static int64_t source_of(const call_model *s, int mistake, int32_t output, int64_t place) {
    if (mistake == REVERSES_TIES) {
        int64_t start = place - place % s->group_size;
        return s->order[start + min_i64(start + s->group_size, s->k) - 1 - place];
    }
    if ((output == CODES_OUTPUT && mistake == KEEPS_CODES) ||
        (output == X_OUTPUT && mistake == KEEPS_X)) {
        return place;
    }
    bool scatters = (output == CODES_OUTPUT && mistake == SCATTERS_CODES) ||
                    (output == X_OUTPUT && mistake == SCATTERS_X) || mistake == INVERTS_MAP;
    return scatters ? s->rank[place] : s->order[place];
}

static double sorted_wrongly(const call_model *s, const candidate *tried, const comparison *output,
                             int64_t row, int64_t column) {
    int mistake = tried->hypothesis->mistake;
    int64_t k = source_of(s, mistake, output->output, column);
    if (output->output == MAP_OUTPUT) {
        return (double)k;
    }
    bool only_map_is_wrong = mistake == INVERTS_MAP && tried->first;
    const view *source = output->output == CODES_OUTPUT ? &s->weights : &s->x;
    return only_map_is_wrong ? view_value(&output->expected, row, column)
                             : view_value(source, row, k);
}

static double ored_in(const call_model *s, const view *right, int64_t row, int64_t column) {
    double value = view_value(right, row, column);
    if (!right->packed.bits) {
        return value;
    }
    int64_t shift = view_place(right, row, column).low.bit % BYTE_BITS;
    return (int32_t)value | ((s->output_fill | s->output_fill << BYTE_BITS) >> shift & s->top);
}

typedef enum addition {
    ADDS_ROUNDED_RESULT,
    ADDS_BEFORE_ROUNDING,
    ADDS_TO_FLOATS_ONLY
} addition;

static double added_on(call_model *s, const candidate *tried, const comparison *output, int64_t row,
                       int64_t column) {
    addition how = tried->first;
    qc_dtype dtype = output->actual.tensor.dtype;
    double value = view_value(&output->expected, row, column);
    double before = filled_value(dtype, s->output_fill);
    if (!is_float_dtype(dtype) || (how == ADDS_BEFORE_ROUNDING && !model_has(s, SUMS))) {
        return how == ADDS_TO_FLOATS_ONLY ? value : value + before;
    }
    if (how == ADDS_BEFORE_ROUNDING) {
        candidate sound = sound_candidate;
        sound.style = tried->style;
        comparison wide = *output;
        wide.actual.tensor.dtype = QC_F32;
        value = predict_from_codes(s, &sound, &wide, row, column);
    }
    return round_double(dtype, value + before);
}

static double predict(call_model *s, const candidate *tried, const comparison *output, int64_t row,
                      int64_t column) {
    const view *right = &output->expected;
    int64_t index = row * right->columns + column;
    switch (tried->hypothesis->mistake) {
    case ADDS:
        return added_on(s, tried, output, row, column);
    case ORS:
        return ored_in(s, right, row, column);
    case TRANSPOSES:
        return output->output == tried->first
                   ? view_value(right, index % right->rows, index / right->rows)
                   : view_value(right, row, column);
    default:
        return sorted_wrongly(s, tried, output, row, column);
    }
}

static const hypothesis table[] = {
    {"output-accumulated",
     "The result is added to what the output held.",
     0,
     {EACH, ADDS_ROUNDED_RESULT, ADDS_TO_FLOATS_ONLY},
     .mistake = ADDS},
    {"output-accumulated", "Codes are ORed into the output, which is not cleared first.", 0,
     .mistake = ORS},
    {"output-transposed",
     "The output is written as its transpose.",
     0,
     {EACH, 0, 2},
     .general = true,
     .mistake = TRANSPOSES},
    {"gather", "x_map is the inverse of the right order.", SORTS, EITHER, .mistake = INVERTS_MAP},
    {"gather", "The codes are not reordered.", SORTS, .mistake = KEEPS_CODES},
    {"gather", "x is not gathered.", SORTS, .mistake = KEEPS_X},
    {"gather", "The codes are scattered through x_map, not gathered.", SORTS,
     .mistake = SCATTERS_CODES},
    {"gather", "x is scattered through x_map, not gathered.", SORTS, .mistake = SCATTERS_X},
    {"sort-unstable", "The inputs of one group are in descending order.", SORTS,
     .mistake = REVERSES_TIES},
    {0},
};

const hypothesis_table output_hypotheses = {UINT32_MAX, table, predict};
