/* Mistakes of index that follow no known rule. Each wrong row, output or input may take its operand
 * from any other, as long as that one source explains all its readings on every seed and probe. */
#include "base/sizes.h"
#include "base/status.h"
#include "verify/diagnosis/wrong_part.h"

#include <stdlib.h>

enum {
    /* A source is chosen freely, so it takes several readings to confirm it. */
    MIN_READINGS_FOR_EACH_SOURCE = 4,
    MIN_READINGS = 16,
    LONGEST_REORDERED_RUN = 256
};

/* What comes from the source. */
enum {
    TAKES_X = 1 << 0,
    TAKES_CODE = 1 << 1,
    TAKES_SCALE = 1 << 2,
    TAKES_ZERO = 1 << 3,
    TAKES_MIN = 1 << 4,
    TAKES_SUPER_VALUES = 1 << 5,
    TAKES_LOW_BITS = 1 << 6,
    TAKES_HIGH_BITS = 1 << 7,
    TAKES_SCALES = TAKES_SCALE | TAKES_MIN | TAKES_SUPER_VALUES,
    TAKES_WEIGHT = TAKES_CODE | TAKES_ZERO | TAKES_SCALES
};

typedef struct source_kind {
    const char *id, *what;
    case_axis axis;
    uint32_t takes;
} source_kind;

typedef struct source_fit {
    const wrong_part *part;
    const source_kind *kind;
    int32_t *sources; /* for each index along the axis; -1 until one is found */
    int32_t example;  /* the first index that has a source */
} source_fit;

static bool explains(const source_kind *kind, const evidence *e, int32_t source) {
    const reading *at = e->at;
    int64_t place[TERM_AXES] = {at->m, at->n, at->k};
    place[kind->axis] = source;
    term other =
        term_at(&e->from->model, place[DIMENSION_M], place[DIMENSION_N], place[DIMENSION_K]);
    term t = reading_term(e->from, at);
    t.x = kind->takes & TAKES_X ? other.x : t.x;
    t.code = kind->takes & TAKES_CODE ? other.code : t.code;
    t.level = kind->takes & TAKES_CODE ? other.level : t.level;
    t.scale = kind->takes & TAKES_SCALE ? other.scale : t.scale;
    t.zero = kind->takes & TAKES_ZERO ? other.zero : t.zero;
    t.min = kind->takes & TAKES_MIN ? other.min : t.min;
    if (kind->takes & TAKES_SUPER_VALUES) {
        t.super_scale = other.super_scale;
        t.super_min = other.super_min;
    }
    if (kind->takes & (TAKES_LOW_BITS | TAKES_HIGH_BITS)) {
        int32_t low = (1 << e->from->model.low_bits) - 1;
        int32_t mask = kind->takes & TAKES_LOW_BITS ? low : ~low;
        t.code = (t.code & ~mask) | (other.code & mask);
    }
    return reading_is(at, reading_value(e->from, &sound_candidate, at, &t));
}

/* Whether the layer has all that the kind's sentence names. */
static bool suits(const source_kind *kind, const call_model *s) {
    if (kind->takes == TAKES_WEIGHT) {
        return true;
    }
    uint32_t lacks = model_has(s, HAS_SPLIT_CODES) ? 0 : TAKES_LOW_BITS | TAKES_HIGH_BITS;
    lacks |= model_stores(s, ROLE_SUPER_SCALE) ? 0 : TAKES_SUPER_VALUES;
    lacks |= model_stores(s, ROLE_MIN) || kind->takes == TAKES_SCALES ? 0 : TAKES_MIN;
    lacks |= model_has(s, HAS_PLANES) ? TAKES_ZERO : 0;
    return !(kind->takes & lacks);
}

static bool explains_list(const source_kind *kind, const evidence_list *list, int32_t index,
                          int32_t source) {
    for (const evidence *e = list->items; e < list->items + list->count; e++) {
        if (reading_index(e->at, kind->axis) == index && !explains(kind, e, source)) {
            return false;
        }
    }
    return true;
}

/* The nearest comes first, since a large problem repeats its rows and columns. -1 if none fits. */
static int32_t find_source(const source_fit *fit, const evidence *e) {
    const wrong_part *part = fit->part;
    const source_kind *kind = fit->kind;
    int32_t index = reading_index(e->at, kind->axis);
    int64_t length = part->lengths[kind->axis];
    for (int32_t step = 2; step < 2 * length; step++) {
        int32_t source = index + (step % 2 ? step / 2 : -step / 2);
        if (source >= 0 && source < length && explains(kind, e, source) &&
            explains_list(kind, &part->wrong, index, source) &&
            explains_list(kind, &part->right, index, source)) {
            return source;
        }
    }
    return -1;
}

static bool find_sources(source_fit *fit) {
    const wrong_part *part = fit->part;
    size_t found = 0;
    memset(fit->sources, 0xff, (size_t)part->lengths[fit->kind->axis] * sizeof *fit->sources);
    fit->example = INT32_MAX;
    for (size_t i = 0; i < part->wrong.count; i++) {
        const evidence *e = &part->wrong.items[i];
        int32_t index = reading_index(e->at, fit->kind->axis);
        if (fit->sources[index] >= 0) {
            continue;
        }
        fit->sources[index] = find_source(fit, e);
        fit->example = (int32_t)min_i64(fit->example, index);
        if (fit->sources[index] < 0 || !diagnosis_run_goes_on(part->run) ||
            ++found * MIN_READINGS_FOR_EACH_SOURCE > part->telling_count) {
            return false;
        }
    }
    return true;
}

/* Codes are out of order if nearby ones only change places. */
static bool only_reorders_codes(const source_fit *fit) {
    bool along_n = fit->part->readouts[0]->model.packed_codes.stream == STREAM_OF_COLUMN;
    case_axis packed_axis = along_n ? DIMENSION_N : DIMENSION_K;
    if (!(fit->kind->takes == TAKES_CODE || fit->kind->takes == TAKES_LOW_BITS) ||
        fit->kind->axis != packed_axis) {
        return false;
    }
    for (int32_t start = 0; start < fit->part->lengths[packed_axis]; start++) {
        int32_t k = fit->sources[start];
        for (int step = 0; k >= 0 && k != start && step < LONGEST_REORDERED_RUN; step++) {
            k = fit->sources[k];
        }
        if (fit->sources[start] >= 0 &&
            (k != start || abs(fit->sources[start] - start) >= LONGEST_REORDERED_RUN)) {
            return false;
        }
    }
    return true;
}

static void report_source(const source_fit *fit, message *cause) {
    static const char *const nouns[TERM_AXES] = {
        [DIMENSION_M] = "row", [DIMENSION_N] = "output", [DIMENSION_K] = "input"};
    const char *noun = nouns[fit->kind->axis];
    set_message(cause, only_reorders_codes(fit) ? "code-order" : fit->kind->id,
                "%s taken from another %s: %s %d gets that of %s %d.", fit->kind->what, noun, noun,
                fit->example, noun, fit->sources[fit->example]);
}

static bool fit_first_of(const wrong_part *part, const source_kind *kinds, size_t count,
                         message *cause) {
    bool fits = false;
    for (size_t i = 0; i < count && !fits && part->telling_count >= MIN_READINGS; i++) {
        if ((kinds[i].takes == TAKES_X) != (part->side == SIDE_X) ||
            !suits(&kinds[i], &part->readouts[0]->model)) {
            continue;
        }
        source_fit fit = {part, &kinds[i]};
        fit.sources = calloc((size_t)part->lengths[kinds[i].axis], sizeof *fit.sources);
        fits = diagnosis_run_allocated(part->run, fit.sources) && find_sources(&fit);
        if (fits) {
            report_source(&fit, cause);
        }
        free(fit.sources);
    }
    return fits;
}

bool fit_row_or_parameter_source(const wrong_part *part, message *cause) {
    static const source_kind kinds[] = {
        {"row-index", "x is", DIMENSION_M, TAKES_X},
        {"group-index", "The scale is", DIMENSION_K, TAKES_SCALE},
        {"group-index", "The zero point is", DIMENSION_K, TAKES_ZERO},
        {"group-index", "The scale and zero point are", DIMENSION_K, TAKES_SCALE | TAKES_ZERO},
        {"group-index", "The minimum is", DIMENSION_K, TAKES_MIN},
        {"group-index", "The scale and minimum are", DIMENSION_K, TAKES_SCALE | TAKES_MIN},
        {"group-index", "The super-block's scale is", DIMENSION_K, TAKES_SUPER_VALUES},
        {"group-index", "The scales of both levels are", DIMENSION_K, TAKES_SCALES},
        {"column-index", "The scale is", DIMENSION_N, TAKES_SCALE},
        {"column-index", "The zero point is", DIMENSION_N, TAKES_ZERO},
        {"column-index", "The scale and zero point are", DIMENSION_N, TAKES_SCALE | TAKES_ZERO},
        {"column-index", "The minimum is", DIMENSION_N, TAKES_MIN},
        {"column-index", "The scale and minimum are", DIMENSION_N, TAKES_SCALE | TAKES_MIN},
        {"column-index", "The super-block's scale is", DIMENSION_N, TAKES_SUPER_VALUES},
        {"column-index", "The scales of both levels are", DIMENSION_N, TAKES_SCALES},
        {"high-bits", "The code's high bits are", DIMENSION_K, TAKES_HIGH_BITS},
        {"code-index", "The code's low bits are", DIMENSION_K, TAKES_LOW_BITS},
        {"code-index", "The code is", DIMENSION_K, TAKES_CODE},
        {"code-index", "The code is", DIMENSION_N, TAKES_CODE},
    };
    return fit_first_of(part, kinds, LENGTH(kinds), cause);
}

bool fit_whole_operand_source(const wrong_part *part, message *cause) {
    static const source_kind kinds[] = {
        {"input-index", "x is", DIMENSION_K, TAKES_X},
        {"code-index", "The whole weight is", DIMENSION_K, TAKES_WEIGHT},
        {"code-index", "The whole weight is", DIMENSION_N, TAKES_WEIGHT},
    };
    return fit_first_of(part, kinds, LENGTH(kinds), cause);
}
