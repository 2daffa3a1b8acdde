/* Compares two checkpoints a block at a time, since factors move only within one. */
#include "base/file.h"
#include "base/float_mode.h"
#include "base/status.h"
#include "checkpoint/compare/comparison.h"
#include "checkpoint/conversion.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

enum {
    MOST_PROBLEMS_NOTED = 10
};

static qc_status open_side(compare_job *self, int side, const char *path, const char *format,
                           qc_error *error) {
    qc_status status = checkpoint_open_to_compare(path, format, &self->checkpoints[side], error);
    if (status != QC_OK) {
        error_prefix(error, "%c", side_name(side));
        return status;
    }
    const problem_log *log = &self->checkpoints[side]->log;
    for (size_t i = 0; i < log->found.count && i < MOST_PROBLEMS_NOTED; i++) {
        const qc_problem *problem = &log->found.items[i];
        LIST_ADD(&self->memory, self->notes,
                 pool_print(&self->memory, "%c: %s: %s%s%s", side_name(side), problem->file,
                            problem->tensor, *problem->tensor ? ": " : "", problem->cause));
    }
    self->report.errors += log->errors;
    return QC_OK;
}

/* A vocabulary is often padded, and is the same without its padding. */
static bool have_one_shape(const pair_entry *pair) {
    const weight *a = pair->pairing.views[SIDE_A].of;
    const weight *b = pair->pairing.views[SIDE_B].of;
    bool is_vocabulary = pair->place->use == USE_EMBEDDING || pair->place->use == USE_HEAD;
    return a->columns == b->columns && (a->rows == b->rows || is_vocabulary);
}

static pair_entry begin_pair(const weight_match *match) {
    const weight *a = match->of[SIDE_A];
    const weight *b = match->of[SIDE_B];
    const weight *named = match->is_tied && b->place.use == USE_HEAD ? b : a;
    return (pair_entry){.place = &named->place,
                        .pairing.views = {{.of = a}, {.of = b}},
                        .result = {.name = named->name,
                                   .names = {a->name, b->name},
                                   .formats = {weight_format_name(a), weight_format_name(b)},
                                   .is_vector = a->is_vector && b->is_vector,
                                   .relative_error = NAN,
                                   .expected_error = NAN,
                                   .error_without_mistake = NAN}};
}

static void add_pairs(compare_job *self, match_list matches) {
    LIST(qc_uncompared_layer) skipped = {0};
    LIST_RESERVE(&self->memory, self->pairs, matches.count);
    for (const weight_match *match = matches.items; match != LIST_END(matches); match++) {
        pair_entry pair = begin_pair(match);
        int side = weight_is_readable(match->of[SIDE_B]) ? SIDE_A : SIDE_B;
        if (!weight_is_readable(match->of[side])) {
            const char *reason =
                pool_print(&self->memory, "%c has it as %s, which quantcheck does not decode",
                           side_name(side), pair.result.formats[side]);
            LIST_ADD(&self->memory, skipped, ((qc_uncompared_layer){pair.result.name, reason}));
            continue;
        }
        LIST_ADD(&self->memory, self->pairs, pair);
        self->meter.total += match->of[SIDE_A]->rows * match->of[SIDE_A]->columns;
        if (match->is_tied) {
            LIST_ADD(&self->memory, self->notes,
                     pool_print(&self->memory,
                                "only one has an output head, so %s is compared with the other's "
                                "embedding",
                                pair.result.name));
        }
        if (have_one_shape(&pair) && match->of[SIDE_A]->rows != match->of[SIDE_B]->rows) {
            LIST_ADD(&self->memory, self->notes,
                     pool_print(&self->memory,
                                "%s has %" PRId64 " rows in A and %" PRId64
                                " in B; those that both have are compared",
                                pair.result.name, match->of[SIDE_A]->rows,
                                match->of[SIDE_B]->rows));
        }
    }
    self->report.uncompared = skipped.items;
    self->report.uncompared_count = skipped.count;
}

static qc_status is_all_zeros(compare_job *self, const weight *of, bool *is_zero, qc_error *error) {
    pairing alone = {.views = {{.of = of}, {.of = of}}};
    pair_tally measured = {0};
    qc_status status = measure(&self->meter, &alone, 0, &measured, error);
    *is_zero = measured.total.energy[SIDE_A] == 0;
    tally_free(&measured);
    return status;
}

static bool has_llama_cpp_names(const weight_list *list) {
    bool found = false;
    for (size_t i = 0; i < list->count && !found; i++) {
        found = list->items[i].checkpoint->is_gguf || has_prefix(list->items[i].name, "blk.");
    }
    return found;
}

/* Between llama.cpp's names and others, a weight may only have a name that is not known here. It is
 * surely missing if others of its use were matched. Some quantizers add biases of zeros. */
static qc_status list_unmatched(compare_job *self, const weight_list lists[SIDES],
                                qc_error *error) {
    bool is_renamed = has_llama_cpp_names(&lists[SIDE_A]) != has_llama_cpp_names(&lists[SIDE_B]);
    bool is_known[USE_COUNT] = {false};
    for (size_t i = 0; i < self->pairs.count; i++) {
        is_known[self->pairs.items[i].place->use] = true;
    }
    LIST(qc_unmatched_layer) unmatched = {0};
    for (int side = 0; side < SIDES; side++) {
        for (const weight *of = lists[side].items; of != LIST_END(lists[side]); of++) {
            bool is_idle = of->is_matched;
            if (!is_idle && of->place.is_bias && weight_is_readable(of)) {
                TRY(is_all_zeros(self, of, &is_idle, error));
            }
            if (!is_idle) {
                bool is_missing =
                    !is_renamed || (is_in_language_model(of) && is_known[of->place.use]);
                LIST_ADD(&self->memory, unmatched,
                         ((qc_unmatched_layer){of->name, side, is_missing}));
            }
        }
    }
    self->report.unmatched = unmatched.items;
    self->report.unmatched_count = unmatched.count;
    return QC_OK;
}

qc_status settle(compare_job *self, pair_entry *pair, const pair_tally *measured, qc_error *error) {
    qc_compared_layer *result = &pair->result;
    const weight *of = pair->pairing.views[SIDE_A].of;
    pair->is_settled = true;
    result->relative_error = tally_error(measured);
    result->expected_error = tally_expected(measured);
    result->is_marked = tally_is_faulty(measured);
    self->meter.done += of->rows * of->columns;
    memcpy(pair->sketches, measured->sketches, sizeof pair->sketches);
    return result->is_marked ? find_mistake(self, pair, measured, error) : QC_OK;
}

static qc_status compare_block(compare_job *self, pair_block *within, qc_error *error) {
    TRY(follow_norms(self, within, error));
    TRY(follow_layers(self, within, error));
    pair_tally measured = {0};
    qc_status status = QC_OK;
    for (pair_entry *pair = within->pairs; pair < within->pairs + within->count; pair++) {
        if (status == QC_OK && !pair->is_settled) {
            status = measure(&self->meter, &pair->pairing, 0, &measured, error);
            status = status == QC_OK ? settle(self, pair, &measured, error) : status;
        }
        weight_view *rescaled = &pair->pairing.views[finer_side(&pair->pairing)];
        rescaled->row_factors = rescaled->column_factors = NULL;
    }
    tally_free(&measured);
    return status;
}

/* Those that cannot be measured go last. */
static int by_shape_then_place(const void *left, const void *right) {
    const pair_entry *a = left;
    const pair_entry *b = right;
    int order = have_one_shape(b) - have_one_shape(a);
    return order ? order : compare_places(a->place, b->place);
}

static qc_status compare_pairs(compare_job *self, qc_error *error) {
    pair_entry *pairs = self->pairs.items;
    LIST_SORT(self->pairs, by_shape_then_place);
    size_t count = 0;
    for (; count < self->pairs.count && have_one_shape(&pairs[count]); count++) {
        TRY(choose_row_order(self, &pairs[count], error));
    }
    TRY(allow_for_dequantized(self, count, error));
    for (size_t first = 0, end = 0; first < count; first = end) {
        while (end < count && strcmp(pairs[end].place->scope, pairs[first].place->scope) == 0) {
            end++;
        }
        pair_block within = {.pairs = pairs + first, .count = end - first};
        qc_status status = compare_block(self, &within, error);
        pool_free(&within.memory);
        TRY(status);
    }
    for (size_t i = count; i < self->pairs.count; i++) {
        TRY(explain_shapes(self, &pairs[i], error));
    }
    return find_misplaced_layers(self, error);
}

/* NaN is the worst of all. */
static int worst_first(const void *left, const void *right) {
    const qc_compared_layer *a = left;
    const qc_compared_layer *b = right;
    int order = !!isnan(b->relative_error) - !!isnan(a->relative_error);
    if (order == 0) {
        order = (a->relative_error < b->relative_error) - (a->relative_error > b->relative_error);
    }
    return order ? order : strverscmp(a->name, b->name);
}

static void finish_report(compare_job *self) {
    LIST(qc_compared_layer) layers = {0};
    LIST_RESERVE(&self->memory, layers, self->pairs.count);
    for (size_t i = 0; i < self->pairs.count; i++) {
        LIST_ADD(&self->memory, layers, self->pairs.items[i].result);
        self->report.marked += self->pairs.items[i].result.is_marked;
    }
    LIST_SORT(layers, worst_first);
    self->report.layers = layers.items;
    self->report.layer_count = layers.count;
    self->report.notes = self->notes.items;
    self->report.note_count = self->notes.count;
}

static qc_status compare(compare_job *self, const char *const paths[SIDES], const char *format,
                         qc_error *error) {
    weight_list lists[SIDES];
    for (int side = 0; side < SIDES; side++) {
        TRY(open_side(self, side, paths[side], format, error));
        self->meter.readers[side].backend = fastest_host_backend();
    }
    self->model = read_model_facts(self->checkpoints);
    for (int side = 0; side < SIDES; side++) {
        lists[side] = list_weights(&self->memory, self->checkpoints[side], &self->model);
    }
    add_pairs(self, match_weights(&self->memory, lists, &self->model));
    if (self->memory.exhausted) {
        return OUT_OF_MEMORY(error);
    }
    TRY(list_unmatched(self, lists, error));
    TRY(compare_pairs(self, error));
    for (int side = 0; side < SIDES; side++) {
        TRY(qc_checkpoint_check_unchanged(self->checkpoints[side], error));
    }
    finish_report(self);
    return self->memory.exhausted ? OUT_OF_MEMORY(error) : QC_OK;
}

qc_status qc_checkpoint_compare(const char *a, const char *b, const qc_compare_options *options,
                                qc_comparison **report, qc_error *error) {
    USE_DEFAULT_FLOAT_MODE_IN_TEAM();
    const qc_compare_options chosen = options ? *options : (qc_compare_options){0};
    compare_job *self = calloc(1, sizeof *self);
    *report = NULL;
    if (!self) {
        return OUT_OF_MEMORY(error);
    }
    self->meter.progress = chosen.progress;
    qc_status status = compare(self, (const char *[]){a, b}, chosen.checkpoint_format, error);
    for (int side = 0; side < SIDES; side++) {
        row_reader_free(&self->meter.readers[side]);
    }
    if (status == QC_OK) {
        *report = &self->report;
    } else {
        qc_comparison_free(&self->report);
    }
    return status;
}

void qc_comparison_free(qc_comparison *report) {
    compare_job *self = (compare_job *)report;
    if (self) {
        qc_checkpoint_close(self->checkpoints[SIDE_A]);
        qc_checkpoint_close(self->checkpoints[SIDE_B]);
        pool_free(&self->memory);
        free(self);
    }
}
