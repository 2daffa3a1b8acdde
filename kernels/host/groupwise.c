#include "kernels/host/grouped.h"

#include "base/sizes.h"
#include "base/tensor.h"
#include "kernels/host/table.h"

#include <inttypes.h>

grouped_layer grouped_layer_of(const qc_call *call) {
    if (strcmp(call->format, "sym4") == 0) {
        return sym4_host_layer(call);
    }
    return strcmp(call->format, "dashq") == 0 ? dashq_host_layer(call) : gptq_host_layer(call);
}

int64_t grouped_common_run(const grouped_layer *layer) {
    int64_t divisor = layer->group_size;
    for (int64_t rest = layer->crosses_rows ? layer->call->k : 0; rest;) {
        int64_t next = divisor % rest;
        divisor = rest;
        rest = next;
    }
    return divisor;
}

bool grouped_is_sequential(const grouped_layer *layer) {
    int32_t differences = 0;
    int32_t group = 0;
    for (int64_t first = 0; layer->group_of && first < layer->call->k && !differences; group++) {
        int64_t end = first + min_i64(layer->group_size, layer->call->k - first);
#pragma omp simd reduction(| : differences)
        for (int64_t k = first; k < end; k++) {
            differences |= layer->group_of[k] ^ group;
        }
        first = end;
    }
    return !differences;
}

static int64_t group_at(const grouped_layer *layer, int64_t k) {
    return layer->group_of ? layer->group_of[k] : k / layer->group_size;
}

void grouped_sort(const grouped_layer *layer, int32_t *order, int64_t *ends) {
    memset(ends, 0, (size_t)layer->groups * sizeof *ends);
    for (int64_t k = 0; k < layer->call->k; k++) {
        ends[group_at(layer, k)]++;
    }
    for (int64_t group = 0, start = 0; group < layer->groups; group++) {
        int64_t size = ends[group];
        ends[group] = start;
        start += size;
    }
    for (int64_t k = 0; k < layer->call->k; k++) {
        order[ends[group_at(layer, k)]++] = (int32_t)k;
    }
}

typedef struct row_parts {
    uint8_t *codes;
    void *words;
    float *scales, *zeros;
} row_parts;

static row_parts lay_out_parts(const grouped_layer *layer, host_arena *arena) {
    int64_t rows = min_i64(layer->call->n, GROUPED_ROWS);
    row_parts parts;
    parts.codes = host_take(arena, rows * layer->call->k, 1);
    parts.words = host_take(arena, rows * layer->call->k, 1);
    parts.scales = host_take(arena, rows * layer->groups, sizeof(float));
    parts.zeros = host_take(arena, rows * layer->groups, sizeof(float));
    return parts;
}

int64_t grouped_scratch_bytes(const grouped_layer *layer) {
    host_arena arena = {0};
    lay_out_parts(layer, &arena);
    return (int64_t)arena.used;
}

static void decode_sequential(const grouped_layer *layer, int64_t phase, const uint8_t *codes,
                              const float *scales, const float *zeros, float *row) {
    const host_primitives *use = host_primitives_of(layer->call);
    for (int64_t first = 0, group = 0; first < layer->call->k; group++, phase = 0) {
        int64_t count = min_i64(layer->group_size - phase, layer->call->k - first);
        use->decode(layer->weight_dtype, codes + first, zeros[group], scales[group], row + first,
                    count);
        first += count;
    }
}

/* Only GPTQ shuffles its groups, and its zero points are whole, so the difference is exact. */
static void decode_shuffled(const grouped_layer *layer, const uint8_t *codes, const float *scales,
                            const float *zeros, float *row) {
    for (int64_t k = 0; k < layer->call->k; k++) {
        int32_t group = layer->group_of[k];
        row[k] = ((float)codes[k] - zeros[group]) * scales[group];
    }
    host_primitives_of(layer->call)->round(layer->weight_dtype, row, layer->call->k);
}

void grouped_read_rows(const grouped_layer *layer, int64_t first, int64_t count, float *rows,
                       uint8_t *scratch) {
    row_parts parts = lay_out_parts(layer, &(host_arena){scratch, 0});
    bool sequential = grouped_is_sequential(layer);
    int64_t k = layer->call->k;
    for (int64_t done = 0; done < count; done += GROUPED_ROWS) {
        int64_t batch = min_i64(count - done, GROUPED_ROWS);
        layer->read_codes(layer, first + done, batch, parts.codes, parts.words);
        layer->read_groups(layer, first + done, batch, parts.scales, parts.zeros);
        for (int64_t row = 0; row < batch; row++) {
            const float *scales = parts.scales + row * layer->groups;
            const float *zeros = parts.zeros + row * layer->groups;
            float *to = rows + (done + row) * k;
            if (sequential) {
                decode_sequential(layer, row_phase(layer, first + done + row),
                                  parts.codes + row * k, scales, zeros, to);
            } else {
                decode_shuffled(layer, parts.codes + row * k, scales, zeros, to);
            }
        }
    }
}

static qc_status dequantize_rows(const host_task *task) {
    grouped_layer layer = grouped_layer_of(task->call);
    const qc_tensor *weight = qc_output(task->call, "weight");
    void *to = float_address(weight->data, weight->dtype, task->first * task->call->k);
    if (weight->dtype == QC_F32) {
        grouped_read_rows(&layer, task->first, task->count, to, task->bytes);
    } else {
        grouped_read_rows(&layer, task->first, task->count, task->values, task->bytes);
        task->use->narrow(weight->dtype, task->values, to, task->count * task->call->k);
    }
    return QC_OK;
}

host_loop grouped_dequantize_loop(const qc_call *call) {
    grouped_layer layer = grouped_layer_of(call);
    int64_t grain = host_grain(call->n, call->k, GROUPED_ROWS);
    return (host_loop){dequantize_rows, call->n, grain, .values = grain * call->k,
                       .bytes = grouped_scratch_bytes(&layer)};
}

qc_status weight_range(const host_task *task, const qc_tensor *weight, int64_t first, int64_t count,
                       value_range *range) {
    *range =
        task->use->range(weight->dtype, float_address(weight->data, weight->dtype, first), count);
    if (range->finite) {
        return QC_OK;
    }
    while (isfinite(tensor_float(weight, first))) {
        first++;
    }
    return QC_FAIL(task->error, QC_ERROR_VALUE,
                   "weight[%" PRId64 ", %" PRId64 "] is %g; only finite weights can be quantized",
                   first / weight->shape[1], first % weight->shape[1],
                   (double)tensor_float(weight, first));
}
