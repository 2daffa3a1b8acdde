/* Whether a quantizer of x goes wrong in just those blocks whose largest value lies at certain
 * places. That is a maximum which leaves those places out, by whatever rule. */
#include "base/sizes.h"
#include "base/tensor.h"
#include "verify/diagnosis/wrong_part.h"

#include <inttypes.h>
#include <stdlib.h>

enum {
    /* Wrong blocks whose place another wrong block has too. */
    MIN_CONFIRMATIONS = 8,
    MAX_LISTED = 8
};

typedef enum block_state {
    PEAK_UNREAD,
    BLOCK_RIGHT,
    BLOCK_WRONG
} block_state;

typedef struct place_tally {
    size_t wrong, right; /* blocks that have their largest value there */
} place_tally;

/* -1 unless one value is larger than all the others. */
static int64_t input_of_peak(const call_model *s, int64_t m, int64_t start) {
    int64_t peak = -1;
    float largest = 0;
    for (int64_t k = start; k < min_i64(start + s->recipe.block_columns, s->k); k++) {
        float size = fabsf(tensor_float(&s->x.tensor, m * s->k + k));
        if (size >= largest) {
            peak = size > largest ? k : -1;
            largest = size;
        }
    }
    return peak;
}

/* A block whose maximum is missed has a wrong peak, unless that is hardly larger than the rest. So
 * only a peak that was read, and that stands out, speaks for its place. */
static bool stands_out(const call_model *s, int64_t m, int64_t peak) {
    const float margin = 1.125f;
    int64_t start = peak - peak % s->recipe.block_columns;
    float largest = fabsf(tensor_float(&s->x.tensor, m * s->k + peak));
    for (int64_t k = start; k < min_i64(start + s->recipe.block_columns, s->k); k++) {
        if (k != peak && margin * fabsf(tensor_float(&s->x.tensor, m * s->k + k)) > largest) {
            return false;
        }
    }
    return true;
}

static void add_readout(const readout *r, int64_t *peaks, uint8_t *states, place_tally *places) {
    const call_model *s = &r->model;
    int64_t length = s->recipe.block_columns;
    int64_t row_blocks = ceil_div(s->k, length);
    for (int64_t i = 0; i < s->m * row_blocks; i++) {
        peaks[i] = input_of_peak(s, i / row_blocks, i % row_blocks * length);
        states[i] = PEAK_UNREAD;
    }
    for (const reading *at = r->readings; at < r->readings + r->count; at++) {
        int64_t i = at->m * row_blocks + at->k / length;
        if (reading_is_wrong(at)) {
            states[i] = BLOCK_WRONG;
        } else if (at->k == peaks[i] && states[i] == PEAK_UNREAD && stands_out(s, at->m, at->k)) {
            states[i] = BLOCK_RIGHT;
        }
    }
    for (int64_t i = 0; i < s->m * row_blocks; i++) {
        if (peaks[i] >= 0) {
            places[peaks[i] % length].wrong += states[i] == BLOCK_WRONG;
            places[peaks[i] % length].right += states[i] == BLOCK_RIGHT;
        }
    }
}

static bool report_places(const place_tally *places, int64_t length, message *cause) {
    message list = {0};
    size_t wrong_places = 0;
    place_tally all = {0};
    for (int64_t place = 0; place < length; place++) {
        if (places[place].wrong && places[place].right) {
            return false;
        }
        if (places[place].wrong && wrong_places++ < MAX_LISTED) {
            append_message(&list, "%s%" PRId64, wrong_places > 1 ? ", " : "", place);
        }
        all.wrong += places[place].wrong;
        all.right += places[place].right;
    }
    if (all.wrong < wrong_places + MIN_CONFIRMATIONS || 2 * all.right < all.wrong) {
        return false;
    }
    set_message(cause, "group-range",
                "A block of x is wrong only if its largest value lies at %s %s%s of the block: the "
                "maximum leaves those out.",
                wrong_places > 1 ? "one of the places" : "place", list.text,
                wrong_places > MAX_LISTED ? ", ..." : "");
    return true;
}

bool fit_missed_peaks(const wrong_part *part, message *cause) {
    if (part->wrong.count == 0 || !model_has(&part->readouts[0]->model, QUANTIZES_X) ||
        part->readouts[0]->model.recipe.block_rows > 1) {
        return false;
    }
    const call_model *s = &part->readouts[0]->model;
    int64_t length = s->recipe.block_columns;
    size_t blocks = (size_t)(s->m * ceil_div(s->k, length));
    int64_t *peaks = calloc(blocks, sizeof *peaks);
    uint8_t *states = calloc(blocks, sizeof *states);
    place_tally *places = calloc((size_t)length, sizeof *places);
    bool fits = diagnosis_run_allocated(part->run, peaks) &&
                diagnosis_run_allocated(part->run, states) &&
                diagnosis_run_allocated(part->run, places);
    for (size_t i = 0; fits && i < part->readout_count; i++) {
        add_readout(part->readouts[i], peaks, states, places);
    }
    fits = fits && report_places(places, length, cause);
    free(places);
    free(states);
    free(peaks);
    return fits;
}
