#include "verify/experts/routing.h"

#include "base/sizes.h"
#include "base/status.h"
#include "verify/subject.h"

#include <inttypes.h>
#include <stdlib.h>

enum {
    MOST_LISTED = 16
};

static void read_counts(const qc_call *call, const routing *r) {
    const int32_t *counts = qc_input(call, "expert_counts")->data;
    for (int64_t row = 0; row < r->rows; row++) {
        r->ids[row] = NO_EXPERT;
        r->weights[row] = 1;
    }
    int64_t first = 0;
    for (int32_t expert = 0; expert < r->experts; expert++) {
        for (int64_t row = first; row < first + counts[expert]; row++) {
            r->ids[row] = expert;
        }
        first = next_first_row(row_layout_of(call), first, counts[expert]);
    }
}

qc_status routing_read(const qc_call *call, routing *r, qc_error *error) {
    const qc_tensor *ids = qc_input(call, "expert_ids");
    *r = (routing){.kind = routing_of(call),
                   .rows = call->m,
                   .experts = (int32_t)call->experts,
                   .slots = (int32_t)max_i64(ids->shape[1], 1)};
    size_t total = (size_t)(r->rows * r->slots);
    r->ids = calloc(total + 1, sizeof *r->ids);
    r->weights = calloc(total + 1, sizeof *r->weights);
    r->counts = calloc((size_t)r->experts, sizeof *r->counts);
    if (!r->ids || !r->weights || !r->counts) {
        return OUT_OF_MEMORY(error);
    }
    if (r->kind == ROUTING_TOP_K) {
        memcpy(r->ids, ids->data, total * sizeof *r->ids);
        memcpy(r->weights, qc_input(call, "expert_weights")->data, total * sizeof *r->weights);
    } else {
        read_counts(call, r);
    }
    for (size_t i = 0; i < total; i++) {
        if (r->ids[i] != NO_EXPERT) {
            r->counts[r->ids[i]]++;
        }
    }
    return QC_OK;
}

void routing_free(routing *r) {
    free(r->ids);
    free(r->weights);
    free(r->counts);
    *r = (routing){0};
}

void blank_padding_rows(const qc_call *call, const int32_t *counts, const qc_tensor *y) {
    size_t row_bytes = (size_t)call->n * qc_dtype_bytes(y->dtype);
    int64_t first = 0;
    for (int64_t expert = 0; expert < call->experts; expert++) {
        int64_t count = max_i64(counts[expert], 0);
        int64_t next = next_first_row(row_layout_of(call), first, count);
        int64_t end = expert + 1 < call->experts ? min_i64(next, call->m) : call->m;
        for (int64_t row = first + count; row < end; row++) {
            memset((char *)y->data + (size_t)row * row_bytes, POISON_BYTE, row_bytes);
        }
        first = next;
    }
}

void count_rows_within(const qc_call *call, int64_t first, int64_t rows, int32_t *counts) {
    const int32_t *whole = qc_input(call, "expert_counts")->data;
    int64_t start = 0;
    for (int64_t expert = 0; expert < call->experts; expert++) {
        int64_t end = min_i64(start + whole[expert], first + rows);
        counts[expert] = (int32_t)max_i64(end - max_i64(start, first), 0);
        start = next_first_row(row_layout_of(call), start, whole[expert]);
    }
}

static void append_list(qc_error *text, const int32_t *values, int64_t count) {
    for (int64_t i = 0; i < min_i64(count, MOST_LISTED); i++) {
        error_append(text, "%s%d", i ? ", " : "[", values[i]);
    }
    error_append(text, "%s", count > MOST_LISTED ? ", ...]" : "]");
}

static void append_slots(qc_error *text, const qc_call *call, int64_t row) {
    int64_t slots = qc_input(call, "expert_ids")->shape[1];
    const float *weights = (const float *)qc_input(call, "expert_weights")->data + row * slots;
    error_append(text, "top-k routing sends row %" PRId64 " to the experts ", row);
    append_list(text, (const int32_t *)qc_input(call, "expert_ids")->data + row * slots, slots);
    error_append(text, " of %" PRId64 ", with the weights ", call->experts);
    for (int64_t slot = 0; slot < min_i64(slots, MOST_LISTED); slot++) {
        error_append(text, "%s%g", slot ? ", " : "[", (double)weights[slot]);
    }
    error_append(text, "%s", slots > MOST_LISTED ? ", ...]" : "]");
}

void append_place_in_routing(qc_error *text, const qc_call *call, int64_t row) {
    if (routing_of(call) == ROUTING_TOP_K) {
        append_slots(text, call, row);
        return;
    }
    const int32_t *counts = qc_input(call, "expert_counts")->data;
    row_layout layout = row_layout_of(call);
    int64_t expert = 0;
    int64_t first = 0;
    for (; expert + 1 < call->experts && row >= first + counts[expert]; expert++) {
        first = next_first_row(layout, first, counts[expert]);
    }
    error_append(text,
                 "row %" PRId64 " of y is row %" PRId64 " of expert %" PRId64
                 ", under %s routing with the counts ",
                 row, row - first, expert, layout.capacity ? "masked" : "contiguous");
    append_list(text, counts, call->experts);
    if (layout.alignment > 1) {
        error_append(text, ", aligned to %" PRId64, layout.alignment);
    }
}
