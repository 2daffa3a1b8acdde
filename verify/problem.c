/* Making a case's inputs and its answer.
 *
 * Rows of x are independent of each other in every operation, and so are a layer's columns. A large
 * problem is therefore a small one whose rows and columns repeat, and its answer repeats likewise:
 * it costs a copy, not M * N * K. The period is an odd prime, so no index that wraps at a power of
 * two, and no neighbouring tile, finds the same values. The last rows and columns do not repeat. */
#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "formats/format.h"
#include "verify/attempt.h"

enum {
    /* How many distinct values a large case keeps. The scalar reference answers for all but the
     * products, so those keep fewer. */
    DISTINCT_WEIGHTS = 1 << 21,
    DISTINCT_ELEMENTS = 1 << 18,
    COSTLY_VALUE_FACTOR = 4,
    LEAST_PERIOD = 3,
    LEAST_ROW_PERIOD = 7,
    MOST_DISTINCT_COLUMNS = 1024,
    MOST_DISTINCT_ROWS = 256,
    /* Up to these, nothing repeats. */
    SMALL_ELEMENTS = 1 << 20,
    SMALL_TERMS = 1 << 27,
    THREADED_BYTES = 1 << 22
};

/* Along one axis, the small problem has `period` blocks and then a tail. The large one has `blocks`
 * of them in turn, and the same tail. */
typedef struct repetition {
    int64_t period, blocks;
    bool leads; /* the axis is the first in every tensor that has it */
} repetition;

static qc_status allocate_inputs(problem *p, qc_error *error) {
    for (int i = 0; i < QC_MAX_INPUTS && p->call.inputs[i].name; i++) {
        qc_tensor *input = &p->call.inputs[i].tensor;
        if (tensor_present(input)) {
            TRY(qc_tensor_allocate(input, error));
            memset(input->data, 0, qc_tensor_bytes(input));
        }
    }
    return QC_OK;
}

qc_status problem_build_whole(const target *t, const check_case *c, problem *p, qc_error *error) {
    *p = (problem){0};
    TRY(case_plan(t, c, &p->call, error));
    TRY(allocate_inputs(p, error));
    return t->suite->fill(t, c, p, error);
}

/* The number of slices of a tensor, each of which has the whole repeated axis. */
static int64_t count_slices(const qc_tensor *small, const qc_tensor *large, repetition along) {
    int64_t slices = 1;
    for (int axis = 0; !along.leads && axis < small->rank; axis++) {
        if (small->shape[axis] != large->shape[axis]) {
            return slices;
        }
        slices *= small->shape[axis];
    }
    return 1;
}

/* `large` has its shape and type. It takes over the data of `small` if they are of one size. */
static qc_status repeat_tensor(qc_tensor *small, int64_t slices, repetition along, qc_tensor *large,
                               qc_error *error) {
    int64_t small_bytes = (int64_t)qc_tensor_bytes(small) / slices;
    int64_t large_bytes = (int64_t)qc_tensor_bytes(large) / slices;
    if (small_bytes == large_bytes) {
        large->data = small->data;
        small->data = NULL;
        return QC_OK;
    }
    TRY(qc_tensor_allocate(large, error));
    int64_t block_bytes = (large_bytes - small_bytes) / (along.blocks - along.period);
    int64_t period_bytes = along.period * block_bytes;
    int64_t repeated_bytes = along.blocks * block_bytes;
    int64_t periods = ceil_div(repeated_bytes, period_bytes);
#pragma omp parallel for if (slices * large_bytes > THREADED_BYTES)
    for (int64_t i = 0; i < slices * periods; i++) {
        const char *from = (const char *)small->data + i / periods * small_bytes;
        char *to = (char *)large->data + i / periods * large_bytes;
        int64_t start = i % periods * period_bytes;
        memcpy(to + start, from, (size_t)min_i64(period_bytes, repeated_bytes - start));
        if (start == 0) {
            memcpy(to + repeated_bytes, from + period_bytes, (size_t)(small_bytes - period_bytes));
        }
    }
    return QC_OK;
}

/* For a tensor that has an element for each of an output's. */
static qc_status repeat_like_output(const problem *small, qc_tensor *from, int output,
                                    repetition along, const problem *large, qc_tensor *to,
                                    qc_error *error) {
    if (!tensor_present(from)) {
        return QC_OK;
    }
    *to = large->call.outputs[output].tensor;
    to->dtype = from->dtype;
    int64_t slices = count_slices(&small->call.outputs[output].tensor, to, along);
    return repeat_tensor(from, slices, along, to, error);
}

static qc_status repeat_answer(problem *small, repetition along, problem *large, qc_error *error) {
    int bounded = 0;
    for (int i = QC_MAX_OUTPUTS - 1; i >= 0; i--) {
        bounded = tensor_present(&small->bound[i]) ? i : bounded;
        TRY(repeat_like_output(small, &small->expected[i], i, along, large, &large->expected[i],
                               error));
        TRY(repeat_like_output(small, &small->bound[i], i, along, large, &large->bound[i], error));
    }
    qc_tensor *from[] = {&small->deviation, &small->rounding, &small->unit};
    qc_tensor *to[] = {&large->deviation, &large->rounding, &large->unit};
    for (size_t i = 0; i < LENGTH(from); i++) {
        TRY(repeat_like_output(small, from[i], bounded, along, large, to[i], error));
    }
    for (int i = 0; i < LEEWAY_COUNT; i++) {
        TRY(repeat_like_output(small, &small->leeway[i], 0, along, large, &large->leeway[i],
                               error));
    }
    if (!tensor_present(&small->detail)) {
        return QC_OK;
    }
    large->detail = matrix_view(NULL, small->detail.dtype, large->call.n, small->detail.shape[1]);
    return repeat_tensor(&small->detail, 1, along, &large->detail, error);
}

/* Replaces `p` with the problem of the case `c`, which is larger along one axis. */
static qc_status repeat_problem(const target *t, const check_case *c, repetition along, problem *p,
                                qc_error *error) {
    if (along.blocks == 0) {
        return QC_OK;
    }
    problem small = *p;
    *p = (problem){
        .rms_limit = small.rms_limit, .by_value = small.by_value, .refusal = small.refusal};
    qc_status status = case_plan(t, c, &p->call, error);
    for (int i = 0; status == QC_OK && i < QC_MAX_INPUTS && p->call.inputs[i].name; i++) {
        qc_tensor *from = &small.call.inputs[i].tensor;
        qc_tensor *to = &p->call.inputs[i].tensor;
        if (tensor_present(to)) {
            status = repeat_tensor(from, count_slices(from, to, along), along, to, error);
        }
    }
    if (status == QC_OK) {
        status = repeat_answer(&small, along, p, error);
    }
    problem_free(&small);
    return status;
}

static int64_t largest_odd_prime(int64_t most) {
    for (int64_t candidate = most - (most % 2 == 0); candidate > LEAST_PERIOD; candidate -= 2) {
        int64_t factor = 3;
        while (factor * factor <= candidate && candidate % factor != 0) {
            factor += 2;
        }
        if (factor * factor > candidate) {
            return candidate;
        }
    }
    return LEAST_PERIOD;
}

/* Shortens `*size` to about `distinct`, in blocks of `block`, if that saves at least half. */
static repetition shorten(int64_t *size, int64_t block, int64_t distinct) {
    repetition along = {largest_odd_prime(distinct / block), *size / block - 1};
    if (along.blocks < 2 * (along.period + 1)) {
        return (repetition){0};
    }
    *size -= (along.blocks - along.period) * block;
    return along;
}

/* An operation that has no choice of widths has codes of 4 bits, or none. */
static int32_t width_of(const check_case *c) {
    return c->bits ? c->bits : 4;
}

/* So many codes fill whole words in every packing, whether or not a code may span two words. */
static int64_t code_block(const check_case *c) {
    return lcm_i64(WORD_BITS / width_of(c), codes_in_whole_words(width_of(c)));
}

int64_t case_column_block(const check_case *c) {
    int64_t run = lcm_i64(code_block(c), max_i64(c->group_size, 1));
    int64_t columns = lcm_i64(run / gcd_i64(run, c->k), codes_in_whole_words(width_of(c)));
    return lcm_i64(columns, max_i64(c->block_rows, 1));
}

static int64_t thrift_of(const case_space *space) {
    return space->has_costly_values ? COSTLY_VALUE_FACTOR : 1;
}

static repetition shorten_columns(check_case *c, const case_space *space) {
    if (c->n > 0) {
        int64_t distinct =
            (c->m > 0 ? DISTINCT_WEIGHTS : DISTINCT_ELEMENTS) / thrift_of(space) / c->k;
        int64_t block = lcm_i64(case_column_block(c), max_i64(space->tile_rows, 1));
        return shorten(&c->n, block, min_i64(distinct, MOST_DISTINCT_COLUMNS));
    }
    int64_t block = lcm_i64(code_block(c), space->has_groups ? c->group_size : 1);
    return c->m > 0 ? (repetition){0} : shorten(&c->k, block, DISTINCT_ELEMENTS);
}

static repetition shorten_rows(check_case *c, const case_space *space) {
    int64_t distinct = min_i64(DISTINCT_ELEMENTS / thrift_of(space) / c->k, MOST_DISTINCT_ROWS);
    repetition along = shorten(&c->m, 1, max_i64(distinct, LEAST_ROW_PERIOD));
    along.leads = true;
    return along;
}

static bool is_small(const check_case *c) {
    double m = (double)c->m;
    double n = (double)c->n;
    double k = (double)c->k;
    return fmax(m + n, 1) * k + m * n <= SMALL_ELEMENTS && m * n * k <= SMALL_TERMS;
}

qc_status problem_build(const target *t, const check_case *c, problem *p, qc_error *error) {
    if (c->layer || c->experts || is_small(c)) {
        return problem_build_whole(t, c, p, error);
    }
    case_space space;
    t->suite->describe_space(t, &space);
    check_case few_rows = *c;
    repetition rows = shorten_rows(&few_rows, &space);
    check_case small = few_rows;
    repetition columns = shorten_columns(&small, &space);
    TRY(problem_build_whole(t, &small, p, error));
    TRY(repeat_problem(t, &few_rows, columns, p, error));
    return repeat_problem(t, c, rows, p, error);
}

void problem_free(problem *p) {
    for (int i = 0; i < QC_MAX_INPUTS; i++) {
        qc_tensor_free(&p->call.inputs[i].tensor);
    }
    for (int i = 0; i < QC_MAX_OUTPUTS; i++) {
        qc_tensor_free(&p->expected[i]);
        qc_tensor_free(&p->bound[i]);
    }
    for (int i = 0; i < LEEWAY_COUNT; i++) {
        qc_tensor_free(&p->leeway[i]);
    }
    qc_tensor_free(&p->deviation);
    qc_tensor_free(&p->rounding);
    qc_tensor_free(&p->unit);
    qc_tensor_free(&p->detail);
    *p = (problem){0};
}
