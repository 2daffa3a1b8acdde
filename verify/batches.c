/* The scenario that shows whether a row's bits depend on its batch. After the whole call, runs of
 * its rows are called on their own, in other places of a batch and among other neighbours. */
#include "base/random.h"
#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "verify/experts/routing.h"
#include "verify/scenarios.h"
#include "verify/strides.h"

#include <stdlib.h>

/* Each side of the usual tiles and dispatch thresholds. */
static const int64_t batch_sizes[] = {1,   2,   3,   4,   6,   8,   9,    12,  16,
                                      17,  24,  32,  33,  48,  64,  65,   96,  128,
                                      129, 192, 256, 257, 384, 512, 1024, 2048};

/* A 16-bit output hides all but one in some thousand differences between f32 sums, so even a batch
 * of one is tried on this many rows. */
enum {
    COMPARED_ROWS = 32
};

/* x is an operation's first input. A vector of M values, such as the rows' norms, goes with it,
 * and so do the slots of top-k routing, and the scales of x unless all its rows share one. */
static bool has_rows(const site *s, int input) {
    if (!s->inputs[input]) {
        return false;
    }
    const qc_tensor *tensor = &s->call.inputs[input].tensor;
    bool changes = !(s->flags[input] & (QC_ARG_WEIGHT | QC_ARG_SCRATCH));
    bool is_part_of_x = strncmp(s->call.inputs[input].name, "x_", strlen("x_")) == 0;
    bool may_have_rows = is_part_of_x || tensor->rank == (s->call.experts ? 2 : 1);
    return changes && (input == 0 || (may_have_rows && tensor->shape[0] == s->call.m));
}

/* The first rows of the main site's memory, as a call of their own. */
static site shortened(const site *whole, int64_t rows) {
    site part = *whole;
    part.call.m = rows;
    for (int i = 0; i < QC_MAX_INPUTS; i++) {
        if (has_rows(whole, i)) {
            part.call.inputs[i].tensor.shape[0] = rows;
        }
    }
    for (int i = 0; i < QC_MAX_OUTPUTS; i++) {
        part.call.outputs[i].tensor.shape[0] = rows;
    }
    return part;
}

static size_t row_bytes(const qc_tensor *tensor) {
    return qc_tensor_bytes(tensor) / (size_t)tensor->shape[0];
}

/* A run of rows may start only where an expert's may. */
static int64_t row_alignment(const qc_call *call) {
    return call->experts ? row_layout_of(call).alignment : 1;
}

static qc_status load_counts(execution *s, const site *part, int64_t first) {
    const qc_device *device = s->how->device;
    const qc_tensor *to = qc_input(&part->call, "expert_counts");
    if (!tensor_present(to)) {
        return QC_OK;
    }
    int32_t *counts = malloc(qc_tensor_bytes(to));
    if (!counts) {
        return OUT_OF_MEMORY(s->error);
    }
    count_rows_within(s->t->call, first, part->call.m, counts);
    qc_status status =
        device->copy(device, to->data, counts, qc_tensor_bytes(to), s->memory.stream, s->error);
    free(counts);
    return status;
}

static qc_status load_rows(execution *s, const site *part, int64_t first) {
    const qc_device *device = s->how->device;
    for (int i = 0; i < QC_MAX_INPUTS; i++) {
        const qc_tensor *to = &part->call.inputs[i].tensor;
        if (has_rows(&s->main, i)) {
            const char *rows = s->t->call->inputs[i].tensor.data;
            TRY(device->copy(device, to->data, rows + (size_t)first * row_bytes(to),
                             qc_tensor_bytes(to), s->memory.stream, s->error));
        }
    }
    return load_counts(s, part, first);
}

static bool rows_differ(const qc_tensor *part, const qc_tensor *whole, int64_t first) {
    for (int i = 0; i < QC_MAX_OUTPUTS; i++) {
        if (part[i].data &&
            memcmp(part[i].data, (const char *)whole[i].data + (size_t)first * row_bytes(&whole[i]),
                   qc_tensor_bytes(&part[i])) != 0) {
            return true;
        }
    }
    return false;
}

static qc_status compare_batches(execution *s, site *part, qc_tensor *outputs, rng *random) {
    outcome *result = s->result;
    int64_t rows = part->call.m;
    for (int64_t done = 0; done < min_i64(COMPARED_ROWS, s->main.call.m); done += rows) {
        int64_t first = rng_between(random, 0, s->main.call.m - rows);
        first -= first % row_alignment(&part->call);
        TRY(load_rows(s, part, first));
        qc_status status = execution_call_once(s, part);
        if (status == QC_ERROR_UNSUPPORTED) {
            *s->error = (qc_error){""};
            s->kernel_failed = false;
            return QC_OK;
        }
        TRY(status);
        TRY(execution_fetch(s, part, outputs));
        if (rows_differ(outputs, result->outputs, first)) {
            result->differing_batch = rows;
            break;
        }
    }
    result->batches++;
    return QC_OK;
}

static size_t list_parts(const execution *s, site *parts) {
    size_t count = 0;
    for (size_t i = 0; i < LENGTH(batch_sizes) && batch_sizes[i] < s->main.call.m; i++) {
        if (batch_sizes[i] % row_alignment(&s->main.call) != 0) {
            continue;
        }
        parts[count] = shortened(&s->main, batch_sizes[i]);
        qc_call call = execution_call(s, &parts[count]);
        count += !s->kernel->supports || s->kernel->supports(&call);
    }
    return count;
}

static qc_status run_parts(execution *s, site *parts) {
    const qc_tensor *x = &s->main.call.inputs[0].tensor;
    bool is_matrix = x->rank == 2 && !tensor_has_strides(x) && s->t->view == VIEW_NONE;
    size_t count = is_matrix ? list_parts(s, parts) : 0;
    TRY(execution_set_up(s, s->t->call, s->t->call, parts, count));
    TRY(execution_call_once(s, &s->main));
    TRY(execution_fetch(s, &s->main, s->result->outputs));
    TRY(execution_check_inputs(s, s->t->call, ACTIVATIONS));
    rng random = {s->t->seed};
    for (size_t i = 0; i < count && !s->result->differing_batch; i++) {
        qc_tensor outputs[QC_MAX_OUTPUTS] = {0};
        qc_status status = compare_batches(s, &parts[i], outputs, &random);
        for (int j = 0; j < QC_MAX_OUTPUTS; j++) {
            qc_tensor_free(&outputs[j]);
        }
        TRY(status);
    }
    return site_load(&s->main, s->t->call, ACTIVATIONS, s->error);
}

qc_status run_batches(execution *s) {
    site *parts = calloc(LENGTH(batch_sizes), sizeof *parts);
    qc_status status = parts ? run_parts(s, parts) : OUT_OF_MEMORY(s->error);
    free(parts);
    return status;
}
