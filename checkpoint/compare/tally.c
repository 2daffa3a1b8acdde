#include "checkpoint/compare/tally.h"

#include "base/sizes.h"
#include "base/status.h"

#include <math.h>
#include <stdlib.h>

/* Two roundings to bf16. A file in any type may have been through those. */
#define LEAST_EXPECTED 0.0024
/* Quantizers that minimize the error of a layer's outputs move its weights further than rounding
 * does: two or three times as far, where few directions of its inputs matter. */
#define ERROR_LIMIT 4.0
#define ROW_ERROR_LIMIT 6.0
/* A row with this share of the mean row's energy does not round to nothing, at any width. */
#define LOST_ROW_SHARE 0.25
#define LOST_SCALES_SHARE 0.25 /* of all the rounding error */
/* Searches for the best clipping shrink a group's range by at most this. */
#define CLIP_LIMIT 2.0f
/* They clip only to save rounding error, so they do not lose many times as much by it. */
#define MOST_CLIPPED 4.0
/* Even one bit keeps more of the direction than this. */
#define LEAST_COSINE 0.3
/* Clipping shrinks a matrix a little, and coarse rounding by up to about its squared error. */
#define SLOPE_SLACK 0.1
#define SLOPE_SLACK_PER_SQUARED_ERROR 1.5
/* Truncation, the most biased rounding, moves weights by half a step. */
#define DRIFT_LIMIT 0.75
/* A much coarser other side has a bias of many such steps, which is a small share of its error. */
#define LEAST_DRIFT_SHARE 0.2
/* In a small layer, a slope or a drift within so many standard errors may be chance. */
#define STANDARD_ERRORS 6.0

enum {
    BAND_WEIGHTS = 1 << 20,
    COLUMN_BLOCK = 256
};

int64_t band_rows(const weight *of) {
    return min_i64(of->rows, ceil_div(BAND_WEIGHTS, of->columns));
}

int finer_side(const pairing *pair) {
    int32_t bits[SIDES];
    for (int side = 0; side < SIDES; side++) {
        const layer_entry *layer = pair->views[side].of->layer;
        bits[side] = layer ? layer->info.bits : WORD_BITS;
    }
    return bits[SIDE_A] >= bits[SIDE_B] ? SIDE_A : SIDE_B;
}

void tally_free(pair_tally *self) {
    free(self->lines[ROWS]);
    free(self->lines[COLUMNS]);
    free(self->row_errors);
    *self = (pair_tally){0};
}

/* Rounding has an error of step^2 / 12. A value at the end of its range may also have been clipped,
 * if the other side's lies a little further out. */
static void add_noise(const band *own, const band *other, int64_t start, int side, sums *row) {
    const float *values = own->values + start;
    const float *others = other->values + start;
    const float *steps = own->steps + start;
    double step_energy = 0;
    double drift = 0;
    double blank = 0;
    double clipped = 0;
#pragma omp simd reduction(+ : step_energy, drift, blank)
    for (int64_t k = 0; k < own->columns; k++) {
        step_energy += (double)steps[k] * steps[k];
        double difference = values[k] - others[k];
        drift += difference * steps[k];
        blank += difference * difference * (steps[k] == 0);
    }
    const uint8_t *ends = own->is_at_end + start;
    for (const uint8_t *at = ends; (at = memchr(at, 1, own->columns - (at - ends))); at++) {
        float ratio = others[at - ends] / values[at - ends];
        double excess = others[at - ends] - values[at - ends];
        clipped += ratio > 1 && ratio <= CLIP_LIMIT ? excess * excess : 0;
    }
    double rounded = step_energy * STEP_VARIANCE;
    row->blank[side] = blank;
    row->step_energy[side] = step_energy;
    row->drift_in_steps[side] = side == SIDE_B ? drift : -drift;
    row->noise[side] = rounded + fmin(clipped, MOST_CLIPPED * rounded);
}

static sums sum_row(const band *a, const band *b, int64_t start) {
    double energy_a = 0;
    double energy_b = 0;
    double product = 0;
    double lost = 0;
    double drift = 0;
#pragma omp simd reduction(+ : energy_a, energy_b, product, lost, drift)
    for (int64_t i = start; i < start + a->columns; i++) {
        double x = a->values[i];
        double y = b->values[i];
        energy_a += x * x;
        energy_b += y * y;
        product += x * y;
        lost += (y - x) * (y - x);
        drift += y - x;
    }
    sums row = {.energy = {energy_a, energy_b}, .product = product, .lost = lost, .drift = drift};
    add_noise(a, b, start, SIDE_A, &row);
    add_noise(b, a, start, SIDE_B, &row);
    return row;
}

static void add_sums(sums *total, const sums *row) {
    for (int side = 0; side < SIDES; side++) {
        total->energy[side] += row->energy[side];
        total->blank[side] += row->blank[side];
        total->noise[side] += row->noise[side];
        total->step_energy[side] += row->step_energy[side];
        total->drift_in_steps[side] += row->drift_in_steps[side];
    }
    total->product += row->product;
    total->lost += row->lost;
    total->drift += row->drift;
}

static void count_not_finite(const band *rows, int side, int64_t first_row, pair_tally *result) {
    for (int64_t i = 0; i < rows->rows * rows->columns; i++) {
        if (isfinite(rows->values[i])) {
            continue;
        }
        if (result->not_finite == 0) {
            result->not_finite_side = side;
            result->first_not_finite = first_row * rows->columns + i;
        }
        result->not_finite += side == result->not_finite_side;
    }
}

/* The rows are added up in order, so that the result does not depend on the threads. */
static qc_status add_rows(const band *a, const band *b, int64_t first, pair_tally *result,
                          qc_error *error) {
    sums *rows = malloc((size_t)a->rows * sizeof *rows);
    if (!rows) {
        return OUT_OF_MEMORY(error);
    }
#pragma omp parallel for if (a->rows * a->columns >= PARALLEL_WEIGHTS)
    for (int64_t i = 0; i < a->rows; i++) {
        rows[i] = sum_row(a, b, i * a->columns);
    }
    for (int64_t i = 0; i < a->rows; i++) {
        const sums *row = &rows[i];
        add_sums(&result->total, row);
        result->lines[ROWS][first + i] =
            (line_sums){{row->energy[SIDE_A], row->energy[SIDE_B]}, row->product};
        result->row_errors[first + i] =
            (struct row_error){row->lost, row->noise[SIDE_A] + row->noise[SIDE_B]};
    }
    free(rows);
    if (!isfinite(result->total.lost)) {
        count_not_finite(b, SIDE_B, first, result);
        count_not_finite(a, SIDE_A, first, result);
    }
    return QC_OK;
}

static void add_columns(const band *a, const band *b, line_sums *columns) {
#pragma omp parallel for if (a->rows * a->columns >= PARALLEL_WEIGHTS)
    for (int64_t first = 0; first < a->columns; first += COLUMN_BLOCK) {
        int64_t end = min_i64(first + COLUMN_BLOCK, a->columns);
        for (int64_t start = 0; start < a->rows * a->columns; start += a->columns) {
            for (int64_t k = first; k < end; k++) {
                double x = a->values[start + k];
                double y = b->values[start + k];
                columns[k].energy[SIDE_A] += x * x;
                columns[k].energy[SIDE_B] += y * y;
                columns[k].product += x * y;
            }
        }
    }
}

qc_status measure(meter *self, const pairing *pair, unsigned flags, pair_tally *result,
                  qc_error *error) {
    const weight *a = pair->views[SIDE_A].of;
    int64_t step = band_rows(a);
    int64_t rows = min_i64(flags & FIRST_BAND_ONLY ? step : a->rows, pair->views[SIDE_B].of->rows);
    tally_free(result);
    *result = (pair_tally){.lengths = {rows, a->columns},
                           .finer_side = finer_side(pair),
                           .allowance = pair->allowance};
    result->lines[ROWS] = calloc((size_t)rows, sizeof(line_sums));
    result->row_errors = calloc((size_t)rows, sizeof *result->row_errors);
    if (flags & WITH_COLUMNS) {
        result->lines[COLUMNS] = calloc((size_t)a->columns, sizeof(line_sums));
    }
    if (!result->lines[ROWS] || !result->row_errors ||
        (flags & WITH_COLUMNS && !result->lines[COLUMNS])) {
        return OUT_OF_MEMORY(error);
    }
    const band *bands[SIDES] = {&self->readers[SIDE_A].band, &self->readers[SIDE_B].band};
    for (int64_t first = 0; first < rows; first += step) {
        if (!progress_continues(&self->progress, self->done, self->total, a->name)) {
            return QC_FAIL(error, QC_ERROR_CANCELLED, "cancelled");
        }
        for (int side = 0; side < SIDES; side++) {
            TRY(read_band(&self->readers[side], &pair->views[side], first,
                          min_i64(step, rows - first), error));
        }
        for (int side = 0; side < SIDES && first == 0; side++) {
            int64_t count = min_i64(bands[side]->rows * a->columns, SKETCH_WEIGHTS);
            memcpy(result->sketches[side], bands[side]->values, (size_t)count * sizeof(float));
        }
        TRY(add_rows(bands[SIDE_A], bands[SIDE_B], first, result, error));
        if (result->lines[COLUMNS]) {
            add_columns(bands[SIDE_A], bands[SIDE_B], result->lines[COLUMNS]);
        }
    }
    return QC_OK;
}

/* Two layers of zeros are equal, so 0 / 0 counts as 0. */
static double share(double some, double whole) {
    return some == 0 ? 0 : some / whole;
}

double tally_error(const pair_tally *self) {
    return self->not_finite ? NAN : sqrt(share(self->total.lost, self->total.energy[SIDE_A]));
}

/* Each side's noise is set against its own size, so that a wrong scale cannot excuse itself. */
static double noise_share(const pair_tally *self, int side) {
    double noise = share(self->total.noise[side], self->total.energy[side]);
    return isfinite(noise) ? noise : 0;
}

static double other_noise_share(const pair_tally *self) {
    return LEAST_EXPECTED * LEAST_EXPECTED + self->allowance * self->allowance;
}

double tally_expected(const pair_tally *self) {
    return sqrt(noise_share(self, SIDE_A) + noise_share(self, SIDE_B) + other_noise_share(self));
}

bool tally_exceeds(const pair_tally *self, double error) {
    return !(error <= ERROR_LIMIT * tally_expected(self));
}

static double slope_of(const pair_tally *self, const double energy[SIDES], double product) {
    return self->finer_side == SIDE_A ? product / energy[SIDE_A] : energy[SIDE_B] / product;
}

double tally_slope(const pair_tally *self) {
    return slope_of(self, self->total.energy, self->total.product);
}

float tally_line_slope(const pair_tally *self, axis along, int64_t line) {
    const line_sums *of = &self->lines[along][line];
    float slope = (float)slope_of(self, of->energy, of->product);
    return isnormal(slope) && slope > 0 ? slope : 1;
}

double tally_error_with(const pair_tally *self, axis along, const float *factors) {
    double lost = 0;
    double energy = 0;
    for (int64_t i = 0; i < self->lengths[along]; i++) {
        const line_sums *line = &self->lines[along][i];
        double factor = factors ? factors[i] : tally_line_slope(self, along, i);
        double scaled = factor * factor * line->energy[SIDE_A];
        double basis = self->finer_side == SIDE_A ? 1 : 1 / (factor * factor);
        lost += basis * (line->energy[SIDE_B] - 2 * factor * line->product + scaled);
        energy += basis * scaled;
    }
    return sqrt(share(lost < 0 ? 0 : lost, energy));
}

static double weight_count(const pair_tally *self) {
    return (double)self->lengths[ROWS] * (double)self->lengths[COLUMNS];
}

static bool has_wrong_size(const pair_tally *self) {
    double expected = tally_expected(self);
    double slope = tally_slope(self);
    slope = self->finer_side == SIDE_A ? slope : 1 / slope;
    return fabs(slope - 1) > SLOPE_SLACK + SLOPE_SLACK_PER_SQUARED_ERROR * expected * expected +
                                 STANDARD_ERRORS * expected / sqrt(weight_count(self));
}

/* A shift by one step can hide beneath the error of a coarser other side, but not its mean. */
static bool has_drifted(const pair_tally *self, int side) {
    const sums *total = &self->total;
    if (noise_share(self, side) < other_noise_share(self)) {
        return false;
    }
    double steps = fabs(total->drift_in_steps[side]) / total->step_energy[side];
    double standard_error = sqrt(total->lost / weight_count(self) / total->step_energy[side]);
    return steps > DRIFT_LIMIT && steps > STANDARD_ERRORS * standard_error &&
           steps * steps * total->step_energy[side] > LEAST_DRIFT_SHARE * total->lost;
}

/* A scale is rightly zero only where the weights are too small to matter. */
bool tally_has_lost_scales(const pair_tally *self, int side) {
    const sums *total = &self->total;
    double noise = total->noise[SIDE_A] + total->noise[SIDE_B] +
                   other_noise_share(self) * total->energy[SIDE_A];
    return noise_share(self, side) >= other_noise_share(self) &&
           total->blank[side] > LOST_SCALES_SHARE * noise;
}

bool tally_row_is_faulty(const pair_tally *self, int64_t row) {
    const sums *total = &self->total;
    double rows = (double)self->lengths[ROWS];
    double mean = (total->noise[SIDE_A] + total->noise[SIDE_B]) / rows;
    double energy = fmax(self->lines[ROWS][row].energy[SIDE_A], total->energy[SIDE_A] / rows);
    double noise = fmax(self->row_errors[row].noise, mean) + other_noise_share(self) * energy;
    const double *energies = self->lines[ROWS][row].energy;
    bool is_lost = self->lengths[COLUMNS] > 1 && energies[SIDE_A] * energies[SIDE_B] == 0 &&
                   self->row_errors[row].lost > fmax(mean, LOST_ROW_SHARE * energy);
    return is_lost || self->row_errors[row].lost > ROW_ERROR_LIMIT * ROW_ERROR_LIMIT * noise;
}

bool tally_is_faulty(const pair_tally *self) {
    const sums *total = &self->total;
    if (total->lost == 0) {
        return false;
    }
    double cosine = total->product / sqrt(total->energy[SIDE_A] * total->energy[SIDE_B]);
    bool is_faulty =
        tally_exceeds(self, tally_error(self)) || !(cosine >= LEAST_COSINE) || has_wrong_size(self);
    for (int side = 0; side < SIDES; side++) {
        is_faulty |= has_drifted(self, side) || tally_has_lost_scales(self, side);
    }
    for (int64_t row = 0; row < self->lengths[ROWS] && !is_faulty; row++) {
        is_faulty = tally_row_is_faulty(self, row);
    }
    return is_faulty;
}
