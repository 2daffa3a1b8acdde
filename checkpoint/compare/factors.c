/* Activation-aware quantizers multiply a channel by a factor where one layer makes it, and divide
 * by it where the next layers take it. Factors are never fitted freely: those that one side of such
 * a link shows are allowed only if the other side shows their inverses. */
#include "base/status.h"
#include "checkpoint/compare/comparison.h"

#include <math.h>
#include <stdlib.h>

/* A fit that leaves more of the error than this has found no factors, only noise. */
#define LEFT_BY_A_FIT 0.87
/* A neighbour's factors carry its noise, so they fit less well than a layer's own. */
#define NEIGHBOUR_SLACK 1.5
/* Factors improve a layer's direction if they leave less than this share of its misalignment. */
#define LESS_MISALIGNED 0.97
/* Neighbours were quantized alike, so one that is left this much further off has another fault. */
#define FURTHER_OFF 2.0

enum {
    WITNESSES = 4 /* of a norm's factors; a block of experts has hundreds of candidates */
};

static int by_place(const void *wanted, const void *pair) {
    return compare_places(wanted, ((const pair_entry *)pair)->place);
}

static pair_entry *find_pair(const pair_block *within, weight_use use, int expert, bool is_bias) {
    weight_place wanted = {within->pairs->place->scope, .expert = expert, .use = use,
                           .is_bias = is_bias};
    return bsearch(&wanted, within->pairs, within->count, sizeof *within->pairs, by_place);
}

static const weight *weight_of(const pair_entry *pair) {
    return pair->pairing.views[SIDE_A].of;
}

static void set_factors(pair_entry *pair, axis along, const float *factors) {
    int side = finer_side(&pair->pairing);
    weight_view *view = &pair->pairing.views[side];
    view->divides = side == SIDE_B;
    *(along == ROWS ? &view->row_factors : &view->column_factors) = factors;
    pair->result.is_rescaled = true;
}

/* A bias takes its rows' factors, and with them the noise that they were measured through. */
static void set_row_factors(const pair_block *within, pair_entry *pair, const float *factors,
                            double noise) {
    pair_entry *bias = find_pair(within, pair->place->use, pair->place->expert, true);
    set_factors(pair, ROWS, factors);
    if (bias && weight_of(bias)->rows == weight_of(pair)->rows) {
        set_factors(bias, ROWS, factors);
        bias->pairing.allowance = noise;
    }
}

/* Where attention and the feed-forward layers run side by side, they share one norm. */
static bool takes_norm(const pair_block *within, const pair_entry *pair, const pair_entry *norm) {
    weight_use use = pair->place->use;
    weight_use feeder = USE_UNKNOWN;
    if (use == USE_HEAD) {
        feeder = USE_FINAL_NORM;
    } else if (use == USE_FROM_QUERY_LATENT) {
        feeder = USE_QUERY_LATENT_NORM;
    } else if (use == USE_FROM_KEY_LATENT) {
        feeder = USE_KEY_LATENT_NORM;
    } else if (use >= USE_QKV && use <= USE_VALUE) {
        feeder = USE_ATTENTION_NORM;
    } else if (use >= USE_ROUTER && use <= USE_EXPERT_GATE_UP) {
        bool is_parallel = !find_pair(within, USE_FFN_NORM, NO_EXPERT, false);
        feeder = is_parallel ? USE_ATTENTION_NORM : USE_FFN_NORM;
    }
    return feeder == norm->place->use && !pair->place->is_bias &&
           weight_of(pair)->columns == weight_of(norm)->rows;
}

/* The squared sine of the angle between the matrices, once A's columns have these factors. NULL
 * stands for ones. */
static double misalignment(const pair_tally *of, const float *factors) {
    line_sums total = {0};
    for (int64_t k = 0; k < of->lengths[COLUMNS]; k++) {
        const line_sums *column = &of->lines[COLUMNS][k];
        double factor = factors ? factors[k] : 1;
        double basis = of->finer_side == SIDE_A ? 1 : 1 / (factor * factor);
        total.energy[SIDE_A] += basis * factor * factor * column->energy[SIDE_A];
        total.energy[SIDE_B] += basis * column->energy[SIDE_B];
        total.product += basis * factor * column->product;
    }
    return 1 - total.product * total.product / (total.energy[SIDE_A] * total.energy[SIDE_B]);
}

/* The layer's rows may have factors that are not known yet. Those can hide a gain in distance, but
 * not one in direction. */
static bool comes_closer(const pair_tally *of, const float *factors) {
    return tally_error_with(of, COLUMNS, factors) < tally_error(of) ||
           misalignment(of, factors) < LESS_MISALIGNED * misalignment(of, NULL);
}

/* Whether at least half of the layers that the norm feeds come closer with these factors. */
static qc_status poll_layers(compare_job *self, const pair_block *within, const pair_entry *norm,
                             const float *factors, bool *agree, qc_error *error) {
    int asked = 0;
    int closer = 0;
    pair_tally sample = {0};
    qc_status status = QC_OK;
    for (size_t i = 0; i < within->count && asked < WITNESSES && status == QC_OK; i++) {
        if (takes_norm(within, &within->pairs[i], norm)) {
            status = measure(&self->meter, &within->pairs[i].pairing,
                             FIRST_BAND_ONLY | WITH_COLUMNS, &sample, error);
            closer += status == QC_OK && comes_closer(&sample, factors);
            asked++;
        }
    }
    tally_free(&sample);
    *agree = closer > 0 && 2 * closer >= asked;
    return status;
}

static qc_status follow_norm(compare_job *self, pair_block *within, pair_entry *norm,
                             pair_tally *measured, qc_error *error) {
    TRY(measure(&self->meter, &norm->pairing, 0, measured, error));
    if (!tally_is_faulty(measured)) {
        return QC_OK;
    }
    int64_t count = measured->lengths[ROWS];
    float *factors = pool_allocate(&within->memory, (size_t)count, sizeof *factors);
    float *inverses = pool_allocate(&within->memory, (size_t)count, sizeof *inverses);
    if (!factors || !inverses) {
        return OUT_OF_MEMORY(error);
    }
    for (int64_t i = 0; i < count; i++) {
        factors[i] = tally_line_slope(measured, ROWS, i);
        inverses[i] = 1 / factors[i];
    }
    bool agree = false;
    TRY(poll_layers(self, within, norm, inverses, &agree, error));
    for (size_t i = 0; agree && i < within->count; i++) {
        if (takes_norm(within, &within->pairs[i], norm)) {
            set_factors(&within->pairs[i], COLUMNS, inverses);
        }
    }
    if (agree) {
        set_row_factors(within, norm, factors, 0);
    }
    return QC_OK;
}

qc_status follow_norms(compare_job *self, pair_block *within, qc_error *error) {
    static const weight_use norms[] = {USE_FINAL_NORM, USE_ATTENTION_NORM, USE_QUERY_LATENT_NORM,
                                       USE_KEY_LATENT_NORM, USE_FFN_NORM};
    pair_tally measured = {0};
    qc_status status = QC_OK;
    for (size_t i = 0; i < LENGTH(norms) && status == QC_OK; i++) {
        pair_entry *norm = find_pair(within, norms[i], NO_EXPERT, false);
        if (norm && weight_of(norm)->columns == 1) {
            status = follow_norm(self, within, norm, &measured, error);
        }
    }
    tally_free(&measured);
    return status;
}

/* The ends of a link are the layer that makes the channels, such as v, and the one that takes them,
 * such as o. */
enum {
    MAKER,
    TAKER,
    ENDS
};

/* The maker's last `channels` rows meet the taker's rows or columns. Where heads share a key and a
 * value, each run of `head_size` channels meets several such runs in a row. */
typedef struct channel_link {
    pair_entry *pairs[ENDS];
    axis axes[ENDS];
    int64_t lengths[ENDS];
    int64_t channels, head_size;
    pair_tally tallies[ENDS];
} channel_link;

static int64_t maker_row(const channel_link *self, int64_t line) {
    int64_t run = self->head_size * (self->lengths[TAKER] / self->channels);
    return self->lengths[MAKER] - self->channels + line / run * self->head_size +
           line % self->head_size;
}

static bool size_link(channel_link *self, const model_facts *model) {
    const weight *taker = weight_of(self->pairs[TAKER]);
    weight_use use = self->pairs[MAKER]->place->use;
    int64_t made = self->lengths[MAKER] = weight_of(self->pairs[MAKER])->rows;
    int64_t taken = self->lengths[TAKER] = self->axes[TAKER] == ROWS ? taker->rows : taker->columns;
    if (use == USE_QKV) {
        self->channels = (made - taken) / 2;
    } else {
        self->channels = made == 2 * taken ? taken : made;
    }
    self->head_size = self->channels == taken || model->heads <= 0 ? taken : taken / model->heads;
    return self->channels > 0 && self->head_size > 0 && taken % self->channels == 0 &&
           self->channels % self->head_size == 0;
}

/* The factors of both ends, as one end's own slopes have them. */
typedef struct proposal {
    float *factors[ENDS];
    double errors[ENDS];
    double size; /* how far the factors are from 1 */
} proposal;

static bool propose(pool *memory, const channel_link *self, int witness, proposal *made) {
    float *rows = made->factors[MAKER] = pool_allocate(memory, self->lengths[MAKER], sizeof(float));
    float *lines = made->factors[TAKER] =
        pool_allocate(memory, self->lengths[TAKER], sizeof(float));
    if (!rows || !lines) {
        return false;
    }
    for (int64_t row = 0; row < self->lengths[MAKER]; row++) {
        rows[row] = 1;
    }
    for (int64_t line = 0; line < self->lengths[TAKER]; line++) {
        int64_t row = maker_row(self, line);
        rows[row] = witness == MAKER
                        ? tally_line_slope(&self->tallies[MAKER], ROWS, row)
                        : 1 / tally_line_slope(&self->tallies[TAKER], self->axes[TAKER], line);
    }
    for (int64_t line = 0; line < self->lengths[TAKER]; line++) {
        lines[line] = 1 / rows[maker_row(self, line)];
        made->size += fabsf(logf(lines[line]));
    }
    for (int end = 0; end < ENDS; end++) {
        made->errors[end] =
            tally_error_with(&self->tallies[end], self->axes[end], made->factors[end]);
    }
    return true;
}

static bool shows_factors(const channel_link *self, const proposal proposals[ENDS], int end) {
    return proposals[end].errors[end] < LEFT_BY_A_FIT * tally_error(&self->tallies[end]);
}

static bool is_confirmed(const channel_link *self, const proposal proposals[ENDS], int witness) {
    int other = !witness;
    const pair_tally *theirs = &self->tallies[other];
    double error = proposals[witness].errors[other];
    return error < tally_error(theirs) &&
           error <= NEIGHBOUR_SLACK * fmax(proposals[other].errors[other], tally_expected(theirs));
}

/* Where the ends disagree, one is at fault, and should not take the other with it. An end is
 * believed if its factors mend it, and the other end is past mending or asks for larger ones. */
static bool is_believed(const channel_link *self, const proposal proposals[ENDS], int end) {
    const pair_tally *own = &self->tallies[end];
    if (!tally_is_faulty(own) || !tally_is_faulty(&self->tallies[!end]) ||
        tally_exceeds(own, proposals[end].errors[end])) {
        return false;
    }
    double theirs = proposals[!end].errors[!end] / tally_expected(&self->tallies[!end]);
    return !(theirs <= FURTHER_OFF * fmax(1, proposals[end].errors[end] / tally_expected(own))) ||
           (shows_factors(self, proposals, !end) && proposals[end].size < proposals[!end].size);
}

/* NULL if the layers are best compared as they are. */
static const proposal *choose(const channel_link *self, const proposal proposals[ENDS]) {
    if (!shows_factors(self, proposals, MAKER) && !shows_factors(self, proposals, TAKER)) {
        return NULL;
    }
    const proposal *best = NULL;
    double least = INFINITY;
    for (int end = 0; end < ENDS; end++) {
        double excess = proposals[end].errors[!end] / tally_expected(&self->tallies[!end]);
        if (is_confirmed(self, proposals, end) && excess < least) {
            best = &proposals[end];
            least = excess;
        }
    }
    for (int end = 0; end < ENDS && !best; end++) {
        best = is_believed(self, proposals, end) ? &proposals[end] : NULL;
    }
    return best;
}

static qc_status measure_link(compare_job *self, channel_link *ends, qc_error *error) {
    for (int end = 0; end < ENDS; end++) {
        TRY(measure(&self->meter, &ends->pairs[end]->pairing,
                    ends->axes[end] == COLUMNS ? WITH_COLUMNS : 0, &ends->tallies[end], error));
    }
    return QC_OK;
}

static qc_status follow_link(compare_job *self, pair_block *within, channel_link *ends,
                             qc_error *error) {
    proposal proposals[ENDS] = {0};
    TRY(measure_link(self, ends, error));
    if (!propose(&within->memory, ends, MAKER, &proposals[MAKER]) ||
        !propose(&within->memory, ends, TAKER, &proposals[TAKER])) {
        return OUT_OF_MEMORY(error);
    }
    const proposal *chosen = choose(ends, proposals);
    if (chosen) {
        double noise = tally_expected(&ends->tallies[chosen - proposals]);
        set_row_factors(within, ends->pairs[MAKER], chosen->factors[MAKER], noise);
        if (ends->axes[TAKER] == ROWS) {
            set_row_factors(within, ends->pairs[TAKER], chosen->factors[TAKER], noise);
        } else {
            set_factors(ends->pairs[TAKER], COLUMNS, chosen->factors[TAKER]);
        }
        TRY(measure_link(self, ends, error));
    }
    TRY(settle(self, ends->pairs[TAKER], &ends->tallies[TAKER], error));
    return settle(self, ends->pairs[MAKER], &ends->tallies[MAKER], error);
}

qc_status follow_layers(compare_job *self, pair_block *within, qc_error *error) {
    static const weight_use takers[USE_COUNT] = {[USE_QKV] = USE_ATTENTION_OUTPUT,
                                                 [USE_VALUE] = USE_ATTENTION_OUTPUT,
                                                 [USE_KEY] = USE_QUERY,
                                                 [USE_UP] = USE_DOWN,
                                                 [USE_EXPERT_GATE_UP] = USE_DOWN};
    for (pair_entry *maker = within->pairs; maker < within->pairs + within->count; maker++) {
        const weight_place *at = maker->place;
        pair_entry *taker = takers[at->use] && !at->is_bias
                                ? find_pair(within, takers[at->use], at->expert, false)
                                : NULL;
        channel_link ends = {.pairs = {maker, taker},
                             .axes = {ROWS, at->use == USE_KEY ? ROWS : COLUMNS}};
        if (!taker || taker->is_settled || !size_link(&ends, &self->model)) {
            continue;
        }
        qc_status status = follow_link(self, within, &ends, error);
        tally_free(&ends.tallies[MAKER]);
        tally_free(&ends.tallies[TAKER]);
        TRY(status);
    }
    return QC_OK;
}
