#include "verify/diagnosis/wrong_part.h"

#include "base/sizes.h"
#include "base/status.h"
#include "verify/diagnosis/steps.h"

#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>

enum {
    ENOUGH_WRONG = 48,
    MORE_SEEDS = 12,
    PIN_SEEDS = 6,
    MAX_EVIDENCE = 1 << 13,
    /* After the first readouts, more are made only up to this many readings. */
    MAX_READ = 1 << 21
};

int32_t reading_index(const reading *at, case_axis d) {
    const int32_t indices[TERM_AXES] = {
        [DIMENSION_M] = at->m, [DIMENSION_N] = at->n, [DIMENSION_K] = at->k};
    return indices[d];
}

static int64_t element_of(const wrong_part *part, const reading *at) {
    return (part->side == SIDE_X ? at->m : at->n) * part->lengths[DIMENSION_K] + at->k;
}

static void mark(wrong_part *part, const reading *at) {
    int64_t element = element_of(part, at);
    part->wrong_elements[element / CHAR_BIT] |= (uint8_t)(1 << element % CHAR_BIT);
    for (case_axis d = 0; d <= DIMENSION_K; d++) {
        part->marked[d][reading_index(at, d)] = 1;
    }
}

static readout *read_out(const wrong_part *part, const check_case *c) {
    if (part->side == SIDE_X) {
        return readout_of_x(part->run, c);
    }
    /* Only sparse-x leaves room for a bias beside any one term. */
    return c->m == 0
               ? readout_of_decoder(part->run, c)
               : readout_of_weights(part->run, c, c->probe == probe_named(part->run, "sparse-x"));
}

static void add_readout(wrong_part *part, const check_case *c) {
    readout *r = read_out(part, c);
    if (!r) {
        return;
    }
    part->readouts[part->readout_count++] = r;
    part->wrong_count += r->wrong_count;
    part->read_count += r->count;
    for (const reading *at = r->readings; at < r->readings + r->count; at++) {
        if (reading_is_wrong(at)) {
            mark(part, at);
        }
    }
}

/* Probes with plain values, with varied ones and with full significands tell most mistakes apart.
 * The case's own probe may be the only one that shows the fault. */
static void add_readouts(wrong_part *part, const check_case *c) {
    static const char *const probes[SIDE_COUNT][4] = {
        [SIDE_WEIGHTS] = {"sparse-x", "gaussian", "bits-scale", "codes"},
        [SIDE_X] = {"gaussian-x", "dense-wide", "bits-x", "pins"}};
    check_case other = *c;
    bool has_own = c->probe == probe_named(part->run, "isolation");
    for (size_t i = 0; i < LENGTH(probes[0]); i++) {
        other.probe = probe_named(part->run, probes[part->side][i]);
        has_own |= other.probe == c->probe;
        add_readout(part, &other);
    }
    /* A quantized x lacks the probes above that fill its rows. */
    other.probe = probe_named(part->run, "dense");
    if (part->side == SIDE_X && part->run->target->contract.activations) {
        has_own |= other.probe == c->probe;
        add_readout(part, &other);
    }
    if (!has_own) {
        add_readout(part, c);
    }
    /* Each block of a quantizer shows only one place of its maximum. */
    other.probe = probe_named(part->run, "pins");
    for (int seed_step = 1; part->side == SIDE_X && part->wrong_count > 0 && seed_step <= PIN_SEEDS;
         seed_step++) {
        check_case reseeded_pins = reseeded(other, seed_step);
        add_readout(part, &reseeded_pins);
    }
    const int32_t in_turn[] = {probe_named(part->run, probes[part->side][0]), c->probe};
    for (int seed_step = 1;
         part->wrong_count > 0 && part->wrong_count < ENOUGH_WRONG && part->read_count < MAX_READ &&
         part->readout_count < MAX_READOUTS && seed_step <= MORE_SEEDS;
         seed_step++) {
        other = reseeded(*c, seed_step);
        other.probe = in_turn[seed_step % 2];
        other.probe =
            other.probe >= 0 && case_is_taken(part->run->target, &other) ? other.probe : c->probe;
        add_readout(part, &other);
    }
}

typedef bool reading_test(const wrong_part *part, const reading *at);

static bool is_wrong(const wrong_part *part, const reading *at) {
    (void)part;
    return reading_is_wrong(at);
}

static bool is_right_within(const wrong_part *part, const reading *at) {
    return !reading_is_wrong(at) && part->marked[DIMENSION_M][at->m] &&
           part->marked[DIMENSION_N][at->n] && part->marked[DIMENSION_K][at->k];
}

static bool is_right_by_data(const wrong_part *part, const reading *at) {
    int64_t element = element_of(part, at);
    return is_right_within(part, at) &&
           part->wrong_elements[element / CHAR_BIT] >> element % CHAR_BIT & 1;
}

/* Reservoir sampling keeps each readout's share, and falls in with no tile. */
static void sample_evidence(wrong_part *part, reading_test *is_wanted, evidence_list *list) {
    list->items = calloc(MAX_EVIDENCE, sizeof *list->items);
    if (!diagnosis_run_allocated(part->run, list->items)) {
        return;
    }
    rng random = {0};
    int64_t seen = 0;
    for (size_t i = 0; i < part->readout_count; i++) {
        const readout *r = part->readouts[i];
        for (const reading *at = r->readings; at < r->readings + r->count; at++) {
            if (!is_wanted(part, at)) {
                continue;
            }
            int64_t slot = seen < MAX_EVIDENCE ? seen : rng_below(&random, seen + 1);
            if (slot < MAX_EVIDENCE) {
                list->items[slot] = (evidence){r, at};
            }
            seen++;
        }
    }
    list->count = (size_t)min_i64(seen, MAX_EVIDENCE);
}

static bool is_lost(const evidence *e) {
    term nothing = {.has_weight = true};
    return e->at->actual == reading_value(e->from, &sound_candidate, e->at, &nothing);
}

void wrong_part_read(diagnosis_run *run, const check_case *c, operand_side side, wrong_part *part) {
    *part = (wrong_part){.run = run, .side = side};
    part->wrong_elements =
        calloc((size_t)((side == SIDE_X ? c->m : c->n) * c->k / CHAR_BIT + 1), 1);
    bool allocated = diagnosis_run_allocated(run, part->wrong_elements);
    for (case_axis d = 0; allocated && d <= DIMENSION_K; d++) {
        part->lengths[d] = max_i64(case_size(c, d), 1);
        part->marked[d] = calloc((size_t)part->lengths[d] + 1, 1);
        allocated = diagnosis_run_allocated(run, part->marked[d]);
    }
    if (!allocated) {
        return;
    }
    add_readouts(part, c);
    sample_evidence(part, is_wrong, &part->wrong);
    sample_evidence(part, is_right_within, &part->right);
    sample_evidence(part, is_right_by_data, &part->right_by_data);
    for (size_t i = 0; i < part->wrong.count; i++) {
        const evidence *e = &part->wrong.items[i];
        part->telling_count += isfinite(e->at->actual) && !is_lost(e);
    }
}

void wrong_part_free(wrong_part *part) {
    for (size_t i = 0; i < part->readout_count; i++) {
        readout_free(part->readouts[i]);
    }
    for (case_axis d = 0; d <= DIMENSION_K; d++) {
        free(part->marked[d]);
    }
    free(part->wrong.items);
    free(part->right.items);
    free(part->right_by_data.items);
    free(part->wrong_elements);
}

bool wrong_part_is_lost(const wrong_part *part) {
    for (size_t i = 0; i < part->wrong.count; i++) {
        if (!is_lost(&part->wrong.items[i])) {
            return false;
        }
    }
    return part->wrong.count > 0;
}

static void describe_axis(const wrong_part *part, case_axis d, const char *plural, message *s) {
    int64_t first = -1;
    int64_t last = -1;
    int64_t count = 0;
    for (int64_t i = 0; i < part->lengths[d]; i++) {
        if (part->marked[d][i]) {
            first = count++ ? first : i;
            last = i;
        }
    }
    if (count < last - first + 1) {
        append_message(s, "%" PRId64 " of the ", count);
    }
    append_message(s, "%s %" PRId64 " to %" PRId64, plural, first, last);
}

void wrong_part_describe(const wrong_part *part, message *s) {
    describe_axis(part, DIMENSION_K, "inputs", s);
    append_message(s, " and ");
    if (part->side == SIDE_WEIGHTS) {
        describe_axis(part, DIMENSION_N, "outputs", s);
    } else {
        describe_axis(part, DIMENSION_M, "rows", s);
    }
    append_message(s, ", at ");
    if (model_has(&part->readouts[0]->model, SUMS)) {
        append_message(s, "%" PRId64 " x ", part->lengths[DIMENSION_M]);
    }
    append_message(s, "%" PRId64 " x %" PRId64, part->lengths[DIMENSION_N],
                   part->lengths[DIMENSION_K]);
}
