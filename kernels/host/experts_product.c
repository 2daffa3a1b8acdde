/* `gemm_experts`: one expert after another, each on all the threads. An expert with no rows is
 * never read. */
#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "formats/experts.h"
#include "kernels/host/derived.h"
#include "kernels/host/rows.h"

enum {
    NO_SLOT = -1
};

typedef struct expert_states {
    int64_t count;
    void *of[];
} expert_states;

static void release(void *state) {
    const expert_states *states = state;
    for (int64_t expert = 0; states && expert < states->count; expert++) {
        host_state_release(states->of[expert]);
    }
    host_state_release(state);
}

static qc_status prepare(const qc_call *call, void **state, qc_error *error) {
    size_t bytes = sizeof(expert_states) + (size_t)call->experts * sizeof(void *);
    TRY(host_state_allocate(call, bytes, state, error));
    expert_states *states = *state;
    for (states->count = 0; states->count < call->experts; states->count++) {
        qc_call one = expert_call(call, states->count, 0, 0);
        qc_status status = ordinary_product(call)->prepare(&one, &states->of[states->count], error);
        if (status != QC_OK) {
            release(states);
            *state = NULL;
            return status;
        }
    }
    return QC_OK;
}

static qc_call part_of(const qc_call *call, int64_t expert, int64_t first, int64_t count) {
    qc_call part = expert_call(call, expert, first, count);
    const expert_states *states = call->state;
    part.state = states ? states->of[expert] : NULL;
    return part;
}

static int64_t most_part_rows(const qc_call *call) {
    int64_t capacity = row_layout_of(call).capacity;
    return min_i64(capacity ? capacity : call->m, PART_ROWS);
}

/* The counts are not known yet, and fewer rows do not always need less. */
static int64_t product_bytes(const qc_call *call) {
    qc_call part = expert_call(call, 0, 0, 0);
    int64_t most = 0;
    for (part.m = most_part_rows(call); part.m > 0; part.m--) {
        most = max_i64(most, (int64_t)ordinary_product(call)->workspace_bytes(&part));
    }
    return most;
}

/* A slot is an index into `expert_ids`. */
typedef struct top_k_job {
    int64_t *first_slot, *next_slot; /* a list for each expert, which ends with NO_SLOT */
    int64_t *part_slots;
    float *part_x, *part_y;
    float *totals; /* [m][n] */
} top_k_job;

/* The product's own workspace comes first, where it looks for it. */
static top_k_job lay_out_workspace(const qc_call *call, host_arena *arena) {
    top_k_job job = {0};
    host_take(arena, product_bytes(call), 1);
    if (routing_of(call) == ROUTING_TOP_K) {
        job.first_slot = host_take(arena, call->experts, sizeof *job.first_slot);
        job.next_slot = host_take(arena, call->m * slots_per_row(call), sizeof *job.next_slot);
        job.part_slots = host_take(arena, most_part_rows(call), sizeof *job.part_slots);
        job.part_x = host_take(arena, most_part_rows(call) * call->k, sizeof(float));
        job.part_y = host_take(arena, most_part_rows(call) * call->n, sizeof(float));
        job.totals = host_take(arena, call->m * call->n, sizeof(float));
    }
    return job;
}

static size_t workspace_bytes(const qc_call *call) {
    host_arena arena = {0};
    lay_out_workspace(call, &arena);
    return arena.used;
}

static void list_slots(const qc_call *call, const top_k_job *job) {
    const int32_t *ids = qc_input(call, "expert_ids")->data;
    for (int64_t expert = 0; expert < call->experts; expert++) {
        job->first_slot[expert] = NO_SLOT;
    }
    for (int64_t slot = call->m * slots_per_row(call) - 1; slot >= 0; slot--) {
        if (ids[slot] != NO_EXPERT) {
            job->next_slot[slot] = job->first_slot[ids[slot]];
            job->first_slot[ids[slot]] = slot;
        }
    }
}

static qc_status gather_rows(const host_task *task) {
    const top_k_job *job = task->job;
    const qc_tensor *x = qc_input(task->call, "x");
    int64_t slots = slots_per_row(task->call);
    for (int64_t i = task->first; i < task->first + task->count; i++) {
        read_row(task->use, x, job->part_slots[i] / slots, job->part_x + i * task->call->k);
    }
    return QC_OK;
}

/* A row names an expert only once, so no two tasks add to the same totals. */
static qc_status add_rows(const host_task *task) {
    const top_k_job *job = task->job;
    const float *weights = qc_input(task->call, "expert_weights")->data;
    int64_t slots = slots_per_row(task->call);
    int64_t n = task->call->n;
    for (int64_t i = task->first; i < task->first + task->count; i++) {
        float weight = weights[job->part_slots[i]];
        float *totals = job->totals + job->part_slots[i] / slots * n;
        const float *y = job->part_y + i * n;
#pragma omp simd
        for (int64_t column = 0; column < n; column++) {
            totals[column] += weight * y[column];
        }
    }
    return QC_OK;
}

static qc_status add_part(const qc_call *call, const top_k_job *job, int64_t expert, int64_t rows,
                          qc_error *error) {
    qc_call part = part_of(call, expert, 0, rows);
    qc_set_input(&part, "x", matrix_view(job->part_x, QC_F32, rows, call->k));
    part.outputs[0].tensor = matrix_view(job->part_y, QC_F32, rows, call->n);
    host_loop gather = {gather_rows, rows, host_grain(rows, call->k, 1)};
    host_loop add = {add_rows, rows, host_grain(rows, call->n, 1)};
    TRY(host_loop_run(gather, call, job, NULL, error));
    TRY(ordinary_product(call)->run(&part, error));
    return host_loop_run(add, call, job, NULL, error);
}

static qc_status multiply_top_k(const qc_call *call, qc_error *error) {
    top_k_job job = lay_out_workspace(call, &(host_arena){call->workspace, 0});
    assert(job.totals);
    memset(job.totals, 0, (size_t)(call->m * call->n) * sizeof *job.totals);
    list_slots(call, &job);
    for (int64_t expert = 0; expert < call->experts; expert++) {
        for (int64_t slot = job.first_slot[expert]; slot != NO_SLOT;) {
            int64_t rows = 0;
            for (; slot != NO_SLOT && rows < PART_ROWS; slot = job.next_slot[slot]) {
                job.part_slots[rows++] = slot;
            }
            TRY(add_part(call, &job, expert, rows, error));
        }
    }
    const qc_tensor *y = qc_output(call, "y");
    host_primitives_of(call)->narrow(y->dtype, job.totals, y->data, call->m * call->n);
    return QC_OK;
}

/* Padding rows get zeros, so that y shows nothing of what its memory held. */
static qc_status multiply_by_counts(const qc_call *call, qc_error *error) {
    const int32_t *counts = qc_input(call, "expert_counts")->data;
    const qc_tensor *y = qc_output(call, "y");
    row_layout layout = row_layout_of(call);
    memset(y->data, 0, qc_tensor_bytes(y));
    for (int64_t expert = 0, first = 0; expert < call->experts; expert++) {
        for (int64_t done = 0; done < counts[expert]; done += PART_ROWS) {
            qc_call part =
                part_of(call, expert, first + done, min_i64(counts[expert] - done, PART_ROWS));
            TRY(ordinary_product(call)->run(&part, error));
        }
        first = next_first_row(layout, first, counts[expert]);
    }
    return QC_OK;
}

static qc_status run(const qc_call *call, qc_error *error) {
    if (call->m == 0) {
        return QC_OK;
    }
    return routing_of(call) == ROUTING_TOP_K ? multiply_top_k(call, error)
                                             : multiply_by_counts(call, error);
}

static bool supports(const qc_call *call) {
    qc_call part = expert_call(call, 0, 0, 0);
    return ordinary_product(call)->supports(&part);
}

/* That of an expert with an even share of the rows. */
static const char *path(const qc_call *call) {
    qc_call part = expert_call(call, 0, 0, ceil_div(call->m * slots_per_row(call), call->experts));
    return ordinary_product(call)->path(&part);
}

host_op host_experts_product(const host_op *ordinary) {
    return (host_op){.op = EXPERTS_OP,
                     .ordinary = ordinary,
                     .supports = supports,
                     .prepare = ordinary->prepare ? prepare : NULL,
                     .release = release,
                     .workspace_bytes = workspace_bytes,
                     .run = run,
                     .path = path,
                     .owns_weights = ordinary->owns_weights};
}
