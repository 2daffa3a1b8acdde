/* From a case to the inputs of `gemm_experts`.
 *
 * Where it can be, each expert is an ordinary case of its own. A row of x that meets several
 * experts has to suit them all. Their layers are then the columns of one wide layer, which is drawn
 * with x and cut apart. */
#include "base/status.h"
#include "base/tensor.h"
#include "formats/packing.h"
#include "verify/attempt.h"
#include "verify/bound.h"
#include "verify/experts/answer.h"
#include "verify/experts/experts.h"

#include <stdlib.h>

enum {
    /* Past so many outputs, a wide layer's problem has fewer rows and layers, which then repeat.
     * The periods are odd primes, so no neighbour and no wrapped index finds the same values. */
    MOST_WIDE_OUTPUTS = 1 << 22,
    WIDE_ROW_PERIOD = 61,
    STREAM_LAYERS = 0x6c617965
};

static const int64_t LAYER_PERIODS[] = {31, 13, 7, 3};

typedef struct filler {
    const target *t;
    const check_case *c;
    problem *p;
    routing routes;
    /* Of the rms limits of the draws, each weighted by its rows. */
    double limit_squares, limit_rows;
} filler;

/* `drawn` is fit for problem_free even on failure. */
static qc_status draw(filler *f, check_case one, int64_t number, problem *drawn, qc_error *error) {
    target ordinary = one_expert_target(f->t);
    one.seed = rng_seeded(case_seed(f->t->suite, f->c, STREAM_LAYERS), (uint64_t)number).state;
    TRY(problem_build(&ordinary, &one, drawn, error));
    return answer_start(f->p, drawn, error);
}

/* Each draw's mean square keeps its own limit, so that of all keeps their mean. */
static void count_rms_limit(filler *f, const problem *drawn) {
    f->limit_squares += (double)drawn->call.m * drawn->rms_limit * drawn->rms_limit;
    f->limit_rows += (double)drawn->call.m;
}

/* `wide` has `parts` times the columns that `to` has, or a few more. A tensor that does not grow
 * with the columns serves every part. */
static void copy_columns(const qc_tensor *to, const qc_tensor *wide, int64_t part, int64_t parts) {
    size_t runs = 1;
    int32_t axis = 0;
    for (; axis < to->rank && to->shape[axis] == wide->shape[axis]; axis++) {
        runs *= (size_t)to->shape[axis];
    }
    if (axis == to->rank) {
        memcpy(to->data, wide->data, qc_tensor_bytes(to));
        return;
    }
    size_t bytes = qc_tensor_bytes(to) / runs;
    size_t part_bytes = qc_tensor_bytes(wide) / runs / (size_t)parts;
    for (size_t run = 0; run < runs; run++) {
        memcpy((char *)to->data + run * bytes,
               (const char *)wide->data + (run * (size_t)parts + (size_t)part) * part_bytes, bytes);
    }
}

static void copy_layer(const filler *f, int64_t expert, const qc_call *drawn, int64_t part,
                       int64_t parts) {
    for (int i = 0; i < QC_MAX_INPUTS && drawn->inputs[i].name; i++) {
        const qc_argument *input = &drawn->inputs[i];
        if (tensor_present(&input->tensor) && input_is_stacked(input->name)) {
            qc_tensor to = expert_part(qc_input(&f->p->call, input->name), expert);
            copy_columns(&to, &input->tensor, part, parts);
        }
    }
}

static void copy_row_of_x(const filler *f, int64_t row, const qc_call *drawn, int64_t drawn_row) {
    const qc_tensor *x = qc_input(&f->p->call, "x");
    size_t bytes = (size_t)drawn->k * qc_dtype_bytes(x->dtype);
    memcpy((char *)x->data + (size_t)row * bytes,
           (const char *)qc_input(drawn, "x")->data + (size_t)drawn_row * bytes, bytes);
}

/* Each expert apart */

/* Of the slots of one row, at most one counts here. */
static bool counts_toward(const routing *r, int64_t slot, int32_t expert) {
    return r->ids[slot] == expert && r->weights[slot] != 0;
}

static int64_t rows_to_draw(const routing *r, int32_t expert) {
    int64_t rows = 0;
    for (int64_t i = 0; i < r->rows * r->slots; i++) {
        rows += counts_toward(r, i, expert);
    }
    return max_i64(rows, 1);
}

static qc_status adopt_expert(filler *f, int32_t expert, const problem *drawn, qc_error *error) {
    const routing *r = &f->routes;
    copy_layer(f, expert, &drawn->call, 0, 1);
    count_rms_limit(f, drawn);
    slot_answer slot = {.drawn = drawn};
    for (int64_t i = 0; i < r->rows * r->slots; i++) {
        if (counts_toward(r, i, expert)) {
            int64_t row = i / r->slots;
            slot.weight = r->weights[i];
            copy_row_of_x(f, row, &drawn->call, slot.drawn_row);
            TRY(answer_add(f->p, row, &slot, error));
            slot.drawn_row++;
        }
    }
    return QC_OK;
}

/* The last expert that has rows gets the checkpoint's layer, if the case has one. */
static qc_status fill_apart(filler *f, qc_error *error) {
    int32_t layer = f->c->layer;
    qc_status status = QC_OK;
    for (int32_t expert = f->routes.experts - 1; status == QC_OK && expert >= 0; expert--) {
        if (f->routes.counts[expert] == 0) {
            continue;
        }
        check_case one = one_expert_case(f->t, f->c, rows_to_draw(&f->routes, expert));
        one.layer = layer;
        layer = 0;
        problem drawn;
        status = draw(f, one, expert, &drawn, error);
        if (status == QC_OK) {
            status = adopt_expert(f, expert, &drawn, error);
        }
        problem_free(&drawn);
    }
    return status;
}

/* All experts from one wide layer */

typedef struct wide_layer {
    problem drawn;
    int64_t parts, part_columns;
    /* For each expert: which part it has, and whether that has been halved. */
    struct expert_source {
        int64_t part;
        bool is_halved;
    } * sources;
} wide_layer;

static check_case wide_case(const filler *f, wide_layer *wide) {
    const routing *r = &f->routes;
    int64_t rows = 0;
    for (int64_t row = 0; row < r->rows; row++) {
        rows += !is_padding_row(r, row);
    }
    wide->parts = 0;
    for (int32_t expert = 0; expert < r->experts; expert++) {
        wide->parts += r->counts[expert] > 0;
    }
    wide->parts = max_i64(wide->parts, 1);
    wide->part_columns = round_up(f->c->n, case_column_block(f->c));
    if (rows * wide->parts * wide->part_columns > MOST_WIDE_OUTPUTS) {
        rows = min_i64(rows, WIDE_ROW_PERIOD);
    }
    for (size_t i = 0; i < LENGTH(LAYER_PERIODS); i++) {
        if (rows * wide->parts * wide->part_columns > MOST_WIDE_OUTPUTS) {
            wide->parts = min_i64(wide->parts, LAYER_PERIODS[i]);
        }
    }
    check_case one = one_expert_case(f->t, f->c, rows);
    one.n = wide->parts > 1 ? wide->parts * wide->part_columns : one.n;
    one.slots = slots_are_summed(f->t, f->c) && !probe_is_realistic(one.probe) ? r->slots : 0;
    return one;
}

static void halve(const qc_tensor *tensor) {
    for (int64_t i = 0; tensor_present(tensor) && i < qc_tensor_count(tensor); i++) {
        tensor_set_float(tensor, i, tensor_float(tensor, i) / 2);
    }
}

/* A scale of the whole wide layer would be the same in every expert, and a kernel that takes the
 * wrong expert's would pass. Returns whether there is one, and the expert's outputs are halved. */
static bool halve_shared_scale(const filler *f, int64_t expert, const qc_call *drawn) {
    const qc_call *call = &f->p->call;
    const int32_t *range = f->t->contract.scale_range;
    bool may_leave_range = f->c->block_rows && range[0] < range[1];
    for (int i = 0; !may_leave_range && i < QC_MAX_INPUTS && drawn->inputs[i].name; i++) {
        const qc_argument *input = &drawn->inputs[i];
        if (input_is_stacked(input->name) && is_float_dtype(input->tensor.dtype) &&
            qc_tensor_count(&input->tensor) == 1) {
            const qc_tensor scale = expert_part(qc_input(call, input->name), expert);
            const qc_tensor bias = expert_part(qc_input(call, "bias"), expert);
            halve(&scale);
            halve(&bias);
            return true;
        }
    }
    return false;
}

static void cut_layers(const filler *f, const wide_layer *wide) {
    const qc_call *drawn = &wide->drawn.call;
    for (int64_t expert = 0, used = 0; expert < f->routes.experts; expert++) {
        if (f->routes.counts[expert] > 0) {
            struct expert_source *source = &wide->sources[expert];
            source->part = used % wide->parts;
            copy_layer(f, expert, drawn, source->part, wide->parts);
            source->is_halved = used++ % 2 == 1 && probe_can_be_halved(f->c->probe) &&
                                halve_shared_scale(f, expert, drawn);
        }
    }
    /* The scales of a static quantizer serve all the experts. */
    for (int i = 0; i < QC_MAX_INPUTS && drawn->inputs[i].name; i++) {
        const qc_argument *input = &drawn->inputs[i];
        if (input->tensor.data && !input_is_stacked(input->name) && strcmp(input->name, "x") != 0) {
            copy_columns(qc_input(&f->p->call, input->name), &input->tensor, 0, 1);
        }
    }
}

static qc_status answer_row(const filler *f, const wide_layer *wide, int64_t row, int64_t drawn_row,
                            qc_error *error) {
    const routing *r = &f->routes;
    float *given_weights = qc_input(&f->p->call, "expert_weights")->data;
    double roundoff = fmax(unit_roundoff(f->c->dtype), unit_roundoff(f->t->contract.accumulate));
    slot_answer slot = {
        .drawn = &wide->drawn,
        .drawn_row = drawn_row,
        .summing_loss = slots_are_summed(f->t, f->c) ? (r->slots - 1) * roundoff : 0,
    };
    for (int64_t i = row * r->slots; i < (row + 1) * r->slots; i++) {
        if (r->ids[i] == NO_EXPERT || r->weights[i] == 0) {
            continue;
        }
        const struct expert_source *source = &wide->sources[r->ids[i]];
        slot.first_column = source->part * wide->part_columns;
        slot.weight = source->is_halved ? 0.5f : r->weights[i];
        /* The budget has room for only one halving. */
        if (source->is_halved && given_weights) {
            given_weights[i] = 1;
        }
        TRY(answer_add(f->p, row, &slot, error));
    }
    return QC_OK;
}

static qc_status fill_from_wide_layer(filler *f, wide_layer *wide, qc_error *error) {
    TRY(draw(f, wide_case(f, wide), 0, &wide->drawn, error));
    cut_layers(f, wide);
    count_rms_limit(f, &wide->drawn);
    for (int64_t row = 0, used = 0; row < f->routes.rows; row++) {
        if (!is_padding_row(&f->routes, row)) {
            int64_t drawn_row = used++ % wide->drawn.call.m;
            copy_row_of_x(f, row, &wide->drawn.call, drawn_row);
            TRY(answer_row(f, wide, row, drawn_row, error));
        }
    }
    return QC_OK;
}

static qc_status fill_together(filler *f, qc_error *error) {
    wide_layer wide = {.sources = calloc((size_t)f->routes.experts, sizeof *wide.sources)};
    qc_status status = wide.sources ? fill_from_wide_layer(f, &wide, error) : OUT_OF_MEMORY(error);
    problem_free(&wide.drawn);
    free(wide.sources);
    return status;
}

/* What no row uses */

/* Every level of scales that can hold a NaN gets it. */
static qc_status poison_scales(const qc_call *ordinary, qc_error *error) {
    packed_layer layer;
    TRY(packed_layer_of(ordinary, &layer, error));
    for (plane_role role = ROLE_SCALE; role <= ROLE_SUPER_SCALE; role++) {
        const layout_field *field = &layer.layout.fields[role];
        bool has_nan = field->kind == FIELD_FLOAT || field->dtype == QC_E8M0;
        for (int64_t i = 0; has_nan && i < field->rows * field->columns; i++) {
            write_plane_value(&layer, role, i / field->columns, i % field->columns, NAN);
        }
    }
    return QC_OK;
}

/* They share one layer. Where an earlier call has another routing, it has to be a usable one. */
static qc_status fill_empty_experts(filler *f, qc_error *error) {
    problem drawn = {0};
    qc_status status = QC_OK;
    for (int32_t expert = 0; status == QC_OK && expert < f->routes.experts; expert++) {
        if (f->routes.counts[expert] > 0) {
            continue;
        }
        if (!drawn.call.op) {
            check_case one = one_expert_case(f->t, f->c, 1);
            one.layer = 0;
            status = draw(f, one, f->routes.experts, &drawn, error);
            if (status == QC_OK && f->c->scenario < SCENARIO_NEW_WEIGHTS) {
                status = poison_scales(&drawn.call, error);
            }
        }
        if (status == QC_OK) {
            copy_layer(f, expert, &drawn.call, 0, 1);
        }
    }
    problem_free(&drawn);
    return status;
}

/* A NaN would spoil a scale that all rows share, so there the padding stays 0. */
static void poison_padding_rows(const filler *f) {
    const qc_tensor *x = qc_input(&f->p->call, "x");
    size_t bytes = (size_t)f->c->k * qc_dtype_bytes(x->dtype);
    bool shares_scale = experts_share_x(f->t, f->c);
    for (int64_t row = 0; row < f->routes.rows && !shares_scale; row++) {
        if (is_padding_row(&f->routes, row)) {
            memset((char *)x->data + (size_t)row * bytes, POISON_BYTE, bytes);
        }
    }
}

static qc_status fill_routed(filler *f, qc_error *error) {
    TRY(draw_routing(f->t, f->c, &f->p->call, error));
    TRY(routing_read(&f->p->call, &f->routes, error));
    TRY(experts_share_x(f->t, f->c) ? fill_together(f, error) : fill_apart(f, error));
    TRY(fill_empty_experts(f, error));
    poison_padding_rows(f);
    f->p->rms_limit = f->limit_rows > 0 ? sqrt(f->limit_squares / f->limit_rows) : 1;
    return QC_OK;
}

qc_status experts_fill(const target *t, const check_case *c, problem *p, qc_error *error) {
    filler f = {.t = t, .c = c, .p = p};
    qc_status status = fill_routed(&f, error);
    routing_free(&f.routes);
    return status;
}
