#include "timing/workload.h"

#include "base/half.h"
#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "dispatch/formats.h"
#include "formats/activations.h"
#include "formats/experts.h"

enum {
    /* Whole words of every width, and whole groups of every usual size, divide this many codes. */
    ROUND_EXTENT = 960 * 256,
    /* A probe has rows of x up to the limits on its terms and on the elements of x and y. */
    MOST_ROWS = 4096,
    USUAL_ROWS = 256,
    LEAST_ROWS = 8,
    PROBE_ELEMENTS = 1 << 23,
    /* Slices of weights may lie in thousands of runs, each of which a GPU copies by itself. */
    WEIGHT_SLICES = 64,
    FLAT_SLICE_CODES = 1024
};

static const int64_t PROBE_TERMS = INT64_C(1) << 32;

uint32_t input_flags(const qc_call *call, const char *name) {
    const operation *op = NULL;
    if (operation_find(call->format, call->op, &op, NULL) != QC_OK) {
        return 0;
    }
    const qc_argument_info *info = input_info(op, name);
    return info ? info->flags : 0;
}

double call_bytes(const qc_call *call) {
    double bytes = 0;
    for (int i = 0; i < QC_MAX_INPUTS && call->inputs[i].name; i++) {
        if (!(input_flags(call, call->inputs[i].name) & QC_ARG_SCRATCH)) {
            bytes += (double)qc_tensor_bytes(&call->inputs[i].tensor);
        }
    }
    for (int i = 0; i < QC_MAX_OUTPUTS && call->outputs[i].name; i++) {
        bytes += (double)qc_tensor_bytes(&call->outputs[i].tensor);
    }
    return bytes;
}

static bool has_rows(const qc_call *probe, int64_t expert) {
    const int32_t *counts = qc_input(probe, "expert_counts")->data;
    const int32_t *ids = qc_input(probe, "expert_ids")->data;
    for (int64_t i = 0; ids && i < probe->m * slots_per_row(probe); i++) {
        if (ids[i] == expert) {
            return true;
        }
    }
    return counts && counts[expert] > 0;
}

static int64_t experts_with_rows(const qc_call *probe) {
    int64_t count = 0;
    for (int64_t expert = 0; expert < probe->experts; expert++) {
        count += has_rows(probe, expert);
    }
    return count;
}

double unread_bytes(const workload *w) {
    const qc_call *call = &w->call;
    double bytes = 0;
    for (int i = 0; call->experts && i < QC_MAX_INPUTS && call->inputs[i].name; i++) {
        if (input_is_stacked(call->inputs[i].name)) {
            bytes += (double)qc_tensor_bytes(&call->inputs[i].tensor) / (double)call->experts;
        }
    }
    return bytes * (double)(call->experts - experts_with_rows(&w->probe));
}

qc_shape dense_twin(const workload *w) {
    const qc_call *call = &w->call;
    int64_t used = max_i64(experts_with_rows(&w->probe), 1);
    int64_t rows = (call->m * slots_per_row(call) + used / 2) / used;
    return (qc_shape){rows, used * call->n, call->k};
}

int64_t slice_at(const tensor_slicing *layout, const qc_tensor *tensor, size_t byte) {
    if (layout->run_bytes == 0) {
        return -1;
    }
    return (int64_t)(byte % (qc_tensor_bytes(tensor) / layout->runs) / layout->run_bytes);
}

/* The size along which a case is sliced: m if it has one, else n, else k. */
static int64_t *extent_of(check_case *c) {
    if (c->m > 0) {
        return &c->m;
    }
    return c->n > 0 ? &c->n : &c->k;
}

static check_case with_extent(check_case c, int64_t extent) {
    *extent_of(&c) = extent;
    return c;
}

/* A call's inputs, and then its outputs. */
enum {
    TENSOR_COUNT = QC_MAX_INPUTS + QC_MAX_OUTPUTS
};

static const qc_tensor *tensor_at(const qc_call *call, int index) {
    return index < QC_MAX_INPUTS ? &call->inputs[index].tensor
                                 : &call->outputs[index - QC_MAX_INPUTS].tensor;
}

static tensor_slicing *slicing_at(slicing *all, int index) {
    return index < QC_MAX_INPUTS ? &all->inputs[index] : &all->outputs[index - QC_MAX_INPUTS];
}

static bool is_scratch(const qc_call *call, int index) {
    return index < QC_MAX_INPUTS && call->inputs[index].name &&
           (input_flags(call, call->inputs[index].name) & QC_ARG_SCRATCH);
}

/* How a case's tensors grow with its extent, as its plans at two extents show. */
typedef struct growth {
    qc_call round;          /* at ROUND_EXTENT */
    int axes[TENSOR_COUNT]; /* the one that is proportional to the extent; else -1 */
    int64_t step;           /* the least extent that is whole elements of every tensor */
} growth;

/* Whether a call of one step pads a tensor, as a layout of tiles does until a tile is full. */
static bool step_is_padded(const timed_case *timed, const growth *g) {
    check_case c = with_extent(timed->c, g->step);
    qc_call one;
    if (case_plan(&timed->target, &c, &one, NULL) != QC_OK) {
        return false;
    }
    for (int i = 0; i < TENSOR_COUNT; i++) {
        int axis = g->axes[i];
        if (axis >= 0 && tensor_at(&one, i)->shape[axis] * ROUND_EXTENT >
                             tensor_at(&g->round, i)->shape[axis] * g->step) {
            return true;
        }
    }
    return false;
}

static qc_status find_growth(const timed_case *timed, growth *g, qc_error *error) {
    check_case round = with_extent(timed->c, ROUND_EXTENT);
    check_case twice = with_extent(timed->c, INT64_C(2) * ROUND_EXTENT);
    qc_call doubled;
    TRY(case_plan(&timed->target, &round, &g->round, error));
    TRY(case_plan(&timed->target, &twice, &doubled, error));
    g->step = 1;
    for (int i = 0; i < TENSOR_COUNT; i++) {
        const qc_tensor *tensor = tensor_at(&g->round, i);
        g->axes[i] = -1;
        for (int axis = 0; axis < tensor->rank && !is_scratch(&g->round, i); axis++) {
            if (tensor_at(&doubled, i)->shape[axis] == 2 * tensor->shape[axis]) {
                g->axes[i] = axis;
            }
        }
        for (int64_t least = g->step;
             g->axes[i] >= 0 && g->step * tensor->shape[g->axes[i]] % ROUND_EXTENT != 0;) {
            g->step += least;
        }
    }
    while (ROUND_EXTENT % (2 * g->step) == 0 && step_is_padded(timed, g)) {
        g->step *= 2;
    }
    return QC_OK;
}

static void slice_by_steps(const growth *g, slicing *all) {
    for (int i = 0; i < TENSOR_COUNT; i++) {
        const qc_tensor *tensor = tensor_at(&g->round, i);
        tensor_slicing *layout = slicing_at(all, i);
        if (g->axes[i] < 0) {
            continue;
        }
        layout->runs = 1;
        layout->run_bytes = qc_dtype_bytes(tensor->dtype);
        for (int axis = 0; axis < tensor->rank; axis++) {
            if (axis < g->axes[i]) {
                layout->runs *= (size_t)tensor->shape[axis];
            } else if (axis == g->axes[i]) {
                layout->run_bytes *= (size_t)(tensor->shape[axis] * g->step / ROUND_EXTENT);
            } else {
                layout->run_bytes *= (size_t)tensor->shape[axis];
            }
        }
    }
}

/* Whether the kernel finds one scale from all the rows of x. */
static bool scales_x_as_a_whole(const timed_case *timed) {
    activation_facts facts;
    return activation_facts_of(&timed->target.contract, &facts, NULL) == QC_OK &&
           activation_rows_share_a_scale(&facts.scheme) && !facts.is_static &&
           tensor_present(qc_input(&timed->call, "x"));
}

/* Whether a quantizer writes a scale that all of its slices help to set. */
static bool writes_a_shared_scale(const growth *g) {
    for (int i = QC_MAX_INPUTS; i < TENSOR_COUNT; i++) {
        if (g->axes[i] < 0 && is_float_dtype(tensor_at(&g->round, i)->dtype)) {
            return true;
        }
    }
    return false;
}

/* For a call that is smaller than one step, or whose parts depend on each other. */
static void slice_whole(const growth *g, const qc_call *call, slicing *all) {
    for (int i = 0; i < TENSOR_COUNT; i++) {
        if (g->axes[i] >= 0) {
            *slicing_at(all, i) = (tensor_slicing){1, qc_tensor_bytes(tensor_at(call, i))};
        }
    }
}

static int64_t wanted_slices(const check_case *c) {
    if (c->m == 0) {
        return WEIGHT_SLICES;
    }
    int64_t by_terms = max_i64(PROBE_TERMS / (max_i64(c->n, 1) * c->k), USUAL_ROWS);
    int64_t by_elements = max_i64(PROBE_ELEMENTS / max_i64(c->n, c->k), LEAST_ROWS);
    return min_i64(min_i64(by_terms, by_elements), MOST_ROWS);
}

/* Whether the tensors that are not sliced have the same shapes at that extent. */
static bool can_probe_at(const timed_case *timed, const growth *g, int64_t extent) {
    check_case c = with_extent(timed->c, extent);
    qc_call probe;
    bool fits = case_plan(&timed->target, &c, &probe, NULL) == QC_OK;
    for (int i = 0; fits && i < TENSOR_COUNT; i++) {
        fits = g->axes[i] >= 0 || is_scratch(&probe, i) ||
               tensor_same_shape(tensor_at(&probe, i), tensor_at(&timed->call, i));
    }
    return fits;
}

/* Also gives the probe's extent. */
static qc_status find_slicing(const timed_case *timed, slicing *all, int64_t *probe_extent,
                              qc_error *error) {
    growth g;
    TRY(find_growth(timed, &g, error));
    check_case c = timed->c;
    int64_t extent = *probe_extent = *extent_of(&c);
    if (g.step > extent || scales_x_as_a_whole(timed) || writes_a_shared_scale(&g)) {
        slice_whole(&g, &timed->call, all);
        all->call_slices = all->probe_slices = 1;
        return QC_OK;
    }
    while (c.m == 0 && c.n == 0 && 2 * g.step <= min_i64(extent, FLAT_SLICE_CODES)) {
        g.step *= 2;
    }
    slice_by_steps(&g, all);
    if (can_probe_at(timed, &g, wanted_slices(&c) * g.step)) {
        *probe_extent = wanted_slices(&c) * g.step;
    }
    all->call_slices = extent / g.step;
    all->probe_slices = min_i64(*probe_extent / g.step, wanted_slices(&c));
    return QC_OK;
}

/* x is the first input, and y the only output. Timed shares are even, so no row is padding. */
static void slice_routed_rows(const timed_case *timed, slicing *all) {
    const qc_call *call = &timed->call;
    int64_t rows = scales_x_as_a_whole(timed) ? call->m : 1;
    size_t width = qc_dtype_bytes(call->dtype);
    all->inputs[0] = (tensor_slicing){1, (size_t)(rows * call->k) * width};
    all->outputs[0] = (tensor_slicing){1, (size_t)(rows * call->n) * width};
    all->call_slices = all->probe_slices = call->m / rows;
}

qc_status workload_build(const timed_case *timed, workload *w, problem *probe, qc_error *error) {
    *w = (workload){.call = timed->call};
    *probe = (problem){0};
    int64_t extent = timed->c.m;
    if (timed->call.experts) {
        slice_routed_rows(timed, &w->slicing);
    } else {
        TRY(find_slicing(timed, &w->slicing, &extent, error));
    }
    check_case c = with_extent(timed->c, extent);
    TRY(problem_build_whole(&timed->target, &c, probe, error));
    w->probe = probe->call;
    for (int i = 0; i < QC_MAX_OUTPUTS; i++) {
        if (!tensor_present(&probe->expected[i])) {
            w->call.outputs[i].tensor.dtype = w->probe.outputs[i].tensor.dtype = QC_NONE;
        }
    }
    return QC_OK;
}
