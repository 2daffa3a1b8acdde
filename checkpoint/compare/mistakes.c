/* Names the one simple mistake that accounts for a distance: undoing it must leave about the error
 * that the formats explain. */
#include "base/sizes.h"
#include "base/status.h"
#include "checkpoint/compare/comparison.h"

#include <inttypes.h>
#include <math.h>

/* Undoing a mistake may leave at most this multiple of the expected error, this share of the
 * measured one, and this relative error. */
#define LEFT_OVER_EXPECTED 3.0
#define LEFT_OVER_ERROR 0.9
#define MOST_LEFT 0.7
/* Two files with one grid are each mended by the opposite repair. B is the suspect, so a later
 * repair wins only if it leaves less than this share of the error. */
#define CLEARLY_BETTER 0.9
/* One constant is named only if it does about as well as a factor for each row or column. */
#define ABOUT_AS_WELL 1.15

enum {
    MOST_SEARCHES = 1000, /* each looks at every layer */
    LEAST_SAMPLE = 64,    /* fewer weights could look transposed by chance */
    ROWS_FOR_EACH_BAD = 4 /* with more bad rows, the fault is the whole layer's */
};

static const struct {
    const char *code, *text;
} repairs[REPAIR_COUNT] = {
    [LOWER_ZEROS] = {"zero-point", "zero points are off by one: each is one too high"},
    [RAISE_ZEROS] = {"zero-point", "zero points are off by one: each is one too low"},
    [INVERT_SCALES] = {"inverted-scale", "scales are inverted: it stores 1 / scale"},
    [INVERT_SUPER_SCALES] = {"inverted-scale",
                             "second-level scale is inverted: it stores 1 / scale"},
    [FLIP_TOP_BITS] = {"signed-codes", "codes are signed where the format adds an offset, or the "
                                       "reverse: the top bit of each is flipped"},
    [SWAP_NIBBLES] = {"swapped-nibbles", "codes have the two nibbles of each byte swapped"},
    [REVERSE_NIBBLES] = {"nibble-order", "words are packed from the top nibble down"},
    [SPREAD_NIBBLES] = {"nibble-order", "words have their nibbles in the order 0 2 4 6 1 3 5 7"},
    [GATHER_NIBBLES] = {"nibble-order", "words have their nibbles in the order 0 4 1 5 2 6 3 7, as "
                                        "when a format's interleaving is left out"},
    [TRANSPOSE_SCALES] = {"scale-order", "scales are laid out with their two axes exchanged"},
    [IGNORE_GROUP_INDEX] = {"group-index", "g_idx is wrong: its groups are really in order"}};

__attribute__((format(printf, 5, 6))) static void name_mistake(compare_job *self, pair_entry *pair,
                                                               const char *code, double left,
                                                               const char *format, ...) {
    qc_error text;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text.message, sizeof text.message, format, arguments);
    va_end(arguments);
    pair->result.mistake = code;
    pair->result.explanation = pool_print(&self->memory, "%s", text.message);
    pair->result.error_without_mistake = left;
}

static bool accounts_for(const pair_entry *pair, double left, double expected) {
    return left <= LEFT_OVER_EXPECTED * expected && left <= MOST_LEFT &&
           left <= LEFT_OVER_ERROR * pair->result.relative_error;
}

static bool is_mended(const pair_entry *pair, const pair_tally *trial) {
    return accounts_for(pair, tally_error(trial), tally_expected(trial)) && !tally_is_faulty(trial);
}

typedef struct mistake_search {
    compare_job *job;
    pair_entry *pair;
    pair_tally trial;
    pairing best;
    int best_side;
    double least_error;
} mistake_search;

static qc_status try_view(mistake_search *self, int side, weight_view view, qc_error *error) {
    pairing changed = self->pair->pairing;
    changed.views[side] = view;
    TRY(measure(&self->job->meter, &changed, FIRST_BAND_ONLY, &self->trial, error));
    if (is_mended(self->pair, &self->trial) &&
        tally_error(&self->trial) < CLEARLY_BETTER * self->least_error) {
        self->best = changed;
        self->best_side = side;
        self->least_error = tally_error(&self->trial);
    }
    return QC_OK;
}

static qc_status try_views(mistake_search *self, int side, qc_error *error) {
    const weight_view stored = self->pair->pairing.views[side];
    row_reader *reader = &self->job->meter.readers[side];
    TRY(read_band(reader, &stored, 0, 1, error));
    for (repair change = NO_REPAIR + 1; change < REPAIR_COUNT; change++) {
        weight_view view = stored;
        view.repair = change;
        TRY(repair_applies(reader, change) ? try_view(self, side, view, error) : QC_OK);
    }
    weight_view reordered = stored;
    reordered.head_size = stored.head_size ? 0 : rotary_head_size(self->job, stored.of);
    return reordered.head_size != stored.head_size ? try_view(self, side, reordered, error) : QC_OK;
}

/* Each other way to read a side is tried on the first band, and the best on the whole. */
static qc_status find_other_reading(mistake_search *self, qc_error *error) {
    TRY(try_views(self, SIDE_B, error));
    TRY(try_views(self, SIDE_A, error));
    if (isinf(self->least_error)) {
        return QC_OK;
    }
    TRY(measure(&self->job->meter, &self->best, 0, &self->trial, error));
    if (!is_mended(self->pair, &self->trial)) {
        return QC_OK;
    }
    const weight_view *view = &self->best.views[self->best_side];
    char side = side_name(self->best_side);
    double left = tally_error(&self->trial);
    if (view->repair != NO_REPAIR) {
        name_mistake(self->job, self->pair, repairs[view->repair].code, left, "%c's %s", side,
                     repairs[view->repair].text);
    } else {
        name_mistake(self->job, self->pair, "row-order", left,
                     "%c's rows are in the wrong order for rotary embeddings: the halves of each "
                     "head are %sinterleaved",
                     side, view->head_size ? "" : "not ");
    }
    return QC_OK;
}

/* Whether one side's first weights, in the order of memory, are the start of the other's columns.
 * That covers a transpose under either shape. */
static qc_status find_transpose(compare_job *self, pair_entry *pair, int side, qc_error *error) {
    row_reader *readers = self->meter.readers;
    const weight_view *views = pair->pairing.views;
    for (int each = 0; each < SIDES; each++) {
        TRY(read_band(&readers[each], &views[each], 0, band_rows(views[each].of), error));
    }
    const band *turned = &readers[side].band;
    const band *upright = &readers[!side].band;
    int64_t height = views[!side].of->rows;
    double energy = 0;
    double lost = 0;
    double steps = 0;
    int64_t count = 0;
    for (int64_t n = 0; n < upright->rows; n++) {
        for (int64_t at = n * upright->columns, there = n; there < turned->rows * turned->columns;
             at++, there += height, count++) {
            double value = upright->values[at];
            energy += value * value;
            lost += pow(turned->values[there] - value, 2);
            steps += pow(turned->steps[there], 2) + pow(upright->steps[at], 2);
        }
    }
    pair_tally sample = {.total = {.energy = {energy, energy}, .noise = {steps * STEP_VARIANCE}},
                         .allowance = pair->pairing.allowance};
    double left = sqrt(lost / energy);
    if (count >= min_i64(LEAST_SAMPLE, height * upright->columns) &&
        accounts_for(pair, left, tally_expected(&sample))) {
        name_mistake(self, pair, "transposed", left, "%c is the transpose of %c", side_name(side),
                     side_name(!side));
    }
    return QC_OK;
}

static void find_constant(compare_job *self, pair_entry *pair, const pair_tally *measured,
                          double most_left) {
    const sums *total = &measured->total;
    double count = (double)measured->lengths[ROWS] * (double)measured->lengths[COLUMNS];
    double expected = tally_expected(measured);
    double slope = tally_slope(measured);
    double scaled = slope * slope * total->energy[SIDE_A];
    double unscaled =
        sqrt(fabs(total->energy[SIDE_B] - 2 * slope * total->product + scaled) / scaled);
    double unshifted =
        sqrt(fabs(total->lost - total->drift * total->drift / count) / total->energy[SIDE_A]);
    if (fmin(unscaled, unshifted) > most_left) {
        return;
    }
    if (unscaled <= unshifted && accounts_for(pair, unscaled, expected)) {
        name_mistake(self, pair, "factor", unscaled, "B is A times a constant factor, %.3g", slope);
    } else if (accounts_for(pair, unshifted, expected)) {
        name_mistake(self, pair, "offset", unshifted, "B is A plus a constant, %.3g",
                     total->drift / count);
    }
}

/* A few bad rows are no mistake of one kind, but their place is worth knowing. */
static void find_bad_rows(compare_job *self, pair_entry *pair, const pair_tally *measured) {
    int64_t count = 0;
    int64_t first = 0;
    int64_t last = 0;
    double lost = 0;
    double energy = 0;
    double energy_in_bad_rows = 0;
    for (int64_t row = 0; row < measured->lengths[ROWS]; row++) {
        const line_sums *line = &measured->lines[ROWS][row];
        if (tally_row_is_faulty(measured, row) ||
            (line->energy[SIDE_B] == 0 && line->energy[SIDE_A] > 0)) {
            first = count++ ? first : row;
            last = row;
            energy_in_bad_rows += line->energy[SIDE_B];
        } else {
            lost += measured->row_errors[row].lost;
            energy += line->energy[SIDE_A];
        }
    }
    bool is_local = ROWS_FOR_EACH_BAD * count <= measured->lengths[ROWS] || energy_in_bad_rows == 0;
    double left = sqrt(lost / energy);
    if (count > 0 && is_local &&
        left <= fmin(MOST_LEFT, LEFT_OVER_EXPECTED * tally_expected(measured))) {
        name_mistake(self, pair, "rows", left,
                     "%" PRId64 " of its rows, from row %" PRId64 " to row %" PRId64
                     ", %s, and the rest agree",
                     count, first, last, energy_in_bad_rows == 0 ? "are zero in B" : "differ");
    }
}

static void find_lost_scales(compare_job *self, pair_entry *pair, const pair_tally *measured) {
    const sums *total = &measured->total;
    for (int side = 0; side < SIDES; side++) {
        double left = sqrt(fabs(total->lost - total->blank[side]) / total->energy[SIDE_A]);
        if (tally_has_lost_scales(measured, side) &&
            accounts_for(pair, left, tally_expected(measured))) {
            name_mistake(self, pair, "zero-scales", left, "some of %c's scales are zero",
                         side_name(side));
        }
    }
}

static qc_status find_factors(mistake_search *self, qc_error *error) {
    static const char *const codes[AXES] = {"row-factors", "column-factors"};
    static const char *const lines[AXES] = {"row", "column"};
    const pair_tally *trial = &self->trial;
    TRY(measure(&self->job->meter, &self->pair->pairing, WITH_COLUMNS, &self->trial, error));
    double left[AXES] = {tally_error_with(trial, ROWS, NULL),
                         tally_error_with(trial, COLUMNS, NULL)};
    axis along = left[COLUMNS] < left[ROWS] ? COLUMNS : ROWS;
    find_constant(self->job, self->pair, trial,
                  ABOUT_AS_WELL * fmax(left[along], tally_expected(trial)));
    if (!self->pair->result.mistake) {
        find_bad_rows(self->job, self->pair, trial);
    }
    if (!self->pair->result.mistake) {
        find_lost_scales(self->job, self->pair, trial);
    }
    if (!self->pair->result.mistake &&
        accounts_for(self->pair, left[along], tally_expected(trial))) {
        name_mistake(self->job, self->pair, codes[along], left[along],
                     "each %s has a factor of its own, and %s", lines[along],
                     self->pair->place->use == USE_UNKNOWN
                         ? "quantcheck does not know which neighbour should undo it"
                         : "no neighbouring norm or layer undoes it");
    }
    return QC_OK;
}

static bool find_lost_values(compare_job *self, pair_entry *pair, const pair_tally *measured) {
    int64_t columns = measured->lengths[COLUMNS];
    if (measured->not_finite) {
        name_mistake(self, pair, "not-finite", NAN,
                     "%c has NaN or infinity in %" PRId64 " of its weights, first in row %" PRId64
                     ", column %" PRId64,
                     side_name(measured->not_finite_side), measured->not_finite,
                     measured->first_not_finite / columns, measured->first_not_finite % columns);
    }
    for (int side = 0; side < SIDES && !pair->result.mistake; side++) {
        if (measured->total.energy[side] == 0) {
            name_mistake(self, pair, "zeros", NAN, "every weight of %c is zero", side_name(side));
        }
    }
    return pair->result.mistake != NULL;
}

/* The narrower explanations come first: an inverted scale is also a factor, or one for each row. */
static qc_status search_for_mistake(mistake_search *self, const pair_tally *measured,
                                    qc_error *error) {
    const qc_compared_layer *result = &self->pair->result;
    const weight_view *views = self->pair->pairing.views;
    bool is_matrix = measured->lengths[ROWS] > 1 && measured->lengths[COLUMNS] > 1;
    TRY(find_other_reading(self, error));
    for (int side = SIDE_B; side >= SIDE_A && is_matrix && !result->mistake; side--) {
        bool is_same_size = views[SIDE_A].of->rows == views[SIDE_B].of->rows;
        TRY(is_same_size ? find_transpose(self->job, self->pair, side, error) : QC_OK);
    }
    if (!result->mistake && !is_matrix) {
        find_constant(self->job, self->pair, measured, INFINITY);
    }
    return is_matrix && !result->mistake ? find_factors(self, error) : QC_OK;
}

qc_status find_mistake(compare_job *self, pair_entry *pair, const pair_tally *measured,
                       qc_error *error) {
    if (find_lost_values(self, pair, measured)) {
        return QC_OK;
    }
    mistake_search state = {.job = self, .pair = pair, .least_error = INFINITY};
    qc_status status = search_for_mistake(&state, measured, error);
    tally_free(&state.trial);
    return status;
}

/* The distance of a transpose is that of the weights in the order of memory. */
static double distance_in_memory(const band *a, const band *b) {
    double energy = 0;
    double lost = 0;
    for (int64_t i = 0; i < min_i64(a->rows * a->columns, b->rows * b->columns); i++) {
        energy += pow(a->values[i], 2);
        lost += pow((double)b->values[i] - a->values[i], 2);
    }
    return sqrt(lost / energy);
}

qc_status explain_shapes(compare_job *self, pair_entry *pair, qc_error *error) {
    const weight *a = pair->pairing.views[SIDE_A].of;
    const weight *b = pair->pairing.views[SIDE_B].of;
    qc_compared_layer *result = &pair->result;
    result->is_marked = true;
    if (a->rows == b->columns && a->columns == b->rows) {
        result->relative_error = INFINITY;
        TRY(find_transpose(self, pair, SIDE_B, error));
        result->relative_error = distance_in_memory(&self->meter.readers[SIDE_A].band,
                                                    &self->meter.readers[SIDE_B].band);
    }
    if (!result->mistake) {
        result->relative_error = NAN;
        name_mistake(self, pair, "shape", NAN,
                     "its shape is [%" PRId64 ", %" PRId64 "] in A, but [%" PRId64 ", %" PRId64
                     "] in B",
                     a->rows, a->columns, b->rows, b->columns);
    }
    return QC_OK;
}

/* The other pair whose A begins most like this pair's B; or NULL. */
static const pair_entry *find_likeliest_source(const compare_job *self, const pair_entry *pair) {
    const weight *misplaced = pair->pairing.views[SIDE_B].of;
    const pair_entry *best = NULL;
    double least = INFINITY;
    for (const pair_entry *other = self->pairs.items; other != LIST_END(self->pairs); other++) {
        const weight *origin = other->pairing.views[SIDE_A].of;
        if (other == pair || origin->rows != misplaced->rows ||
            origin->columns != misplaced->columns) {
            continue;
        }
        double lost = 0;
        for (int i = 0; i < SKETCH_WEIGHTS; i++) {
            double difference = pair->sketches[SIDE_B][i] - other->sketches[SIDE_A][i];
            lost += difference * difference;
        }
        best = lost < least ? other : best;
        least = fmin(lost, least);
    }
    return best;
}

qc_status find_misplaced_layers(compare_job *self, qc_error *error) {
    pair_tally trial = {0};
    qc_status status = QC_OK;
    int searches = 0;
    for (size_t i = 0; i < self->pairs.count && searches < MOST_SEARCHES && status == QC_OK; i++) {
        pair_entry *pair = &self->pairs.items[i];
        if (!pair->result.is_marked || pair->result.mistake) {
            continue;
        }
        searches++;
        const pair_entry *origin = find_likeliest_source(self, pair);
        if (!origin) {
            continue;
        }
        pairing crossed = {{origin->pairing.views[SIDE_A], pair->pairing.views[SIDE_B]},
                           pair->pairing.allowance};
        status = measure(&self->meter, &crossed, 0, &trial, error);
        if (status == QC_OK && is_mended(pair, &trial)) {
            name_mistake(self, pair, "misplaced", tally_error(&trial),
                         "it is swapped or misplaced: B holds here what A has as %.300s",
                         origin->result.name);
        }
    }
    tally_free(&trial);
    return status;
}
