/* What has to be known of the pairs before any is judged. */
#include "base/sizes.h"
#include "base/status.h"
#include "checkpoint/compare/comparison.h"
#include "checkpoint/names.h"

#include <math.h>

/* Weights that were never quantized repeat far less often than this, even in bf16. */
#define REPEATS_OF_QUANTIZED 0.06
/* No format of two bits or more is further from its model than this. */
#define COARSEST_ERROR 0.6

enum {
    NEIGHBOURS = 16,
    SAMPLED_WEIGHTS = 4096,
    SAMPLED_LAYERS = 15,
    LEAST_SAMPLED_LAYERS = 3
};

/* llama.cpp's converter interleaves the halves of each head for some architectures. For one that is
 * in neither list, and for Meta's names, the weights decide. */
static qc_choice interleaves_heads(const char *architecture) {
    static const char *const always[] = {"llama",      "mistral3", "smollm3", "arcee",    "granite",
                                         "granitemoe", "olmo",     "minicpm", "deepseek", NULL};
    static const char *const never[] = {"qwen2",  "qwen2moe", "qwen3", "qwen3moe", "gemma",
                                        "gemma2", "gemma3",   "olmo2", "gpt-oss",  NULL};
    if (matches_any(architecture, always)) {
        return QC_ALWAYS;
    }
    return matches_any(architecture, never) ? QC_NEVER : QC_EITHER;
}

int64_t rotary_head_size(const compare_job *self, const weight *of) {
    int64_t heads = of->place.use == USE_QUERY ? self->model.heads : self->model.key_heads;
    bool is_rotated = of->place.use == USE_QUERY || of->place.use == USE_KEY;
    return is_rotated && heads > 0 && heads <= of->rows && of->rows % (2 * heads) == 0
               ? of->rows / heads
               : 0;
}

qc_status choose_row_order(compare_job *self, pair_entry *pair, qc_error *error) {
    weight_view *views = pair->pairing.views;
    bool is_b = views[SIDE_B].of->place.may_interleave;
    if (views[SIDE_A].of->place.may_interleave == is_b) {
        return QC_OK;
    }
    weight_view *view = &views[is_b ? SIDE_B : SIDE_A];
    qc_choice order = interleaves_heads(self->model.architecture);
    pairing as_stored = pair->pairing;
    view->head_size = order == QC_NEVER ? 0 : rotary_head_size(self, view->of);
    qc_status status = QC_OK;
    if (order == QC_EITHER && view->head_size) {
        pair_tally stored = {0};
        pair_tally reordered = {0};
        status = measure(&self->meter, &as_stored, FIRST_BAND_ONLY, &stored, error);
        if (status == QC_OK) {
            status = measure(&self->meter, &pair->pairing, FIRST_BAND_ONLY, &reordered, error);
        }
        view->head_size = reordered.total.product > stored.total.product ? view->head_size : 0;
        tally_free(&stored);
        tally_free(&reordered);
    }
    pair->result.is_reordered = view->head_size != 0;
    return status;
}

/* Whether values recur among their neighbours as only those of a few levels do. */
static bool has_few_levels(const band *rows) {
    int64_t count = min_i64(rows->rows * rows->columns, SAMPLED_WEIGHTS);
    int64_t repeats = 0;
    for (int64_t i = NEIGHBOURS; i < count; i++) {
        bool is_repeat = false;
        for (int64_t j = i - NEIGHBOURS; j < i; j++) {
            is_repeat |= rows->values[j] == rows->values[i];
        }
        repeats += is_repeat;
    }
    return (double)repeats > REPEATS_OF_QUANTIZED * (double)count;
}

static qc_status is_dequantized(compare_job *self, const pair_entry *pair, bool *found,
                                qc_error *error) {
    *found = false;
    for (int side = 0; side < SIDES && !*found; side++) {
        const weight_view view = {.of = pair->pairing.views[side].of};
        row_reader *reader = &self->meter.readers[side];
        if (!view.of->layer && !view.of->is_vector) {
            int64_t rows = min_i64(view.of->rows, ceil_div(SAMPLED_WEIGHTS, view.of->columns));
            TRY(read_band(reader, &view, 0, rows, error));
            *found = has_few_levels(&reader->band);
        }
    }
    return QC_OK;
}

static int by_size(const void *left, const void *right) {
    double a = *(const double *)left;
    double b = *(const double *)right;
    return (a > b) - (a < b);
}

/* Samples the pairs that have a dequantized side. The factors between neighbours are not known yet,
 * so each layer is measured with those that fit it best. */
static qc_status find_median_error(compare_job *self, const size_t *indexes, size_t count,
                                   double *median, qc_error *error) {
    double errors[SAMPLED_LAYERS];
    size_t taken = (size_t)min_i64((int64_t)count, SAMPLED_LAYERS);
    pair_tally sample = {0};
    qc_status status = QC_OK;
    for (size_t i = 0; i < taken && status == QC_OK; i++) {
        status = measure(&self->meter, &self->pairs.items[indexes[i * count / taken]].pairing,
                         FIRST_BAND_ONLY | WITH_COLUMNS, &sample, error);
        errors[i] = status == QC_OK ? fmin(tally_error_with(&sample, ROWS, NULL),
                                           tally_error_with(&sample, COLUMNS, NULL))
                                    : NAN;
        errors[i] = isnan(errors[i]) ? INFINITY : errors[i];
    }
    sort_items(errors, status == QC_OK ? taken : 0, sizeof *errors, by_size);
    *median = status == QC_OK ? errors[taken / 2] : 0;
    *median = *median > tally_expected(&sample) ? *median : 0;
    tally_free(&sample);
    return status;
}

qc_status allow_for_dequantized(compare_job *self, size_t count, qc_error *error) {
    LIST(size_t) found = {0};
    for (size_t i = 0; i < count; i++) {
        bool is_found = false;
        TRY(is_dequantized(self, &self->pairs.items[i], &is_found, error));
        if (is_found) {
            LIST_ADD(&self->memory, found, i);
        }
    }
    double median = 0;
    if (found.count >= LEAST_SAMPLED_LAYERS) {
        TRY(find_median_error(self, found.items, found.count, &median, error));
    }
    if (median == 0 || median > COARSEST_ERROR) {
        return QC_OK;
    }
    for (size_t i = 0; i < found.count; i++) {
        self->pairs.items[found.items[i]].pairing.allowance = median;
    }
    LIST_ADD(&self->memory, self->notes,
             pool_print(&self->memory,
                        "%zu dense layers hold dequantized weights. No file gives their width, so "
                        "they are held to their median distance, %.2f%%",
                        found.count, 100 * median));
    return QC_OK;
}
