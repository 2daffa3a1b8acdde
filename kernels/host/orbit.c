/* OrbitQuant's rotation, norm, quantizers and dequantizer. */
#include "kernels/host/orbit.h"

#include "base/status.h"
#include "base/tensor.h"
#include "kernels/host/bits.h"
#include "kernels/host/rows.h"
#include "kernels/host/table.h"
#include "reference/orbit.h"

#include <float.h>
#include <inttypes.h>

static void mix_blocks(const host_task *task, float *values) {
    int64_t block = qc_parameter(task->call, "block")->integer;
    task->use->hadamard(values, block, orbit_rotation_scale(block), task->call->k);
}

static void rotate_row(const host_task *task, const float *from, float *to) {
    const int8_t *signs = qc_input(task->call, "signs")->data;
    gather_values(from, qc_input(task->call, "perm")->data, to, task->call->k);
#pragma omp simd
    for (int64_t i = 0; i < task->call->k; i++) {
        to[i] *= (float)signs[i];
    }
    mix_blocks(task, to);
}

/* It overwrites `from`. */
static void unrotate_row(const host_task *task, float *from, float *to) {
    const int32_t *perm = qc_input(task->call, "perm")->data;
    const int8_t *signs = qc_input(task->call, "signs")->data;
    mix_blocks(task, from);
    for (int64_t i = 0; i < task->call->k; i++) {
        to[perm[i]] = from[i] * (float)signs[i];
    }
}

static qc_status rotate_rows(const host_task *task) {
    const qc_call *call = task->call;
    float *y = qc_output(call, "y")->data;
    for (int64_t row = task->first; row < task->first + task->count; row++) {
        read_row(task->use, qc_input(call, "x"), row, task->values);
        if (qc_parameter(call, "inverse")->integer) {
            unrotate_row(task, task->values, y + row * call->k);
        } else {
            rotate_row(task, task->values, y + row * call->k);
        }
    }
    return QC_OK;
}

static host_loop rotate_loop(const qc_call *call) {
    return host_row_loop(rotate_rows, call->m, call->k);
}

/* Leaves the row of the input `name` in the task's values. */
static qc_status read_with_norm(const host_task *task, const char *name, int64_t row, float *norm) {
    int64_t k = task->call->k;
    read_row(task->use, qc_input(task->call, name), row, task->values);
    double root = sqrt(task->use->square_sum(task->values, k));
    if (!isfinite(root)) {
        return QC_FAIL(task->error, QC_ERROR_VALUE,
                       "row %" PRId64 " of %s holds a NaN or an infinity", row, name);
    }
    /* The sum's error, in any order, lies within this margin. Only near a tie does it matter. */
    double margin = (double)k * DBL_EPSILON;
    *norm = (float)(root * (1 - margin));
    if (*norm != (float)(root * (1 + margin))) {
        *norm = orbit_norm(task->values, k);
    }
    if (isinf(*norm)) {
        return QC_FAIL(task->error, QC_ERROR_VALUE,
                       "the norm of row %" PRId64 " of %s overflows f32", row, name);
    }
    return QC_OK;
}

static qc_status norm_rows(const host_task *task) {
    float *norms = qc_output(task->call, "norms")->data;
    for (int64_t row = task->first; row < task->first + task->count; row++) {
        TRY(read_with_norm(task, "x", row, &norms[row]));
    }
    return QC_OK;
}

static host_loop norm_loop(const qc_call *call) {
    return host_row_loop(norm_rows, call->m, call->k);
}

static float epsilon(const qc_call *call) {
    return (float)qc_parameter(call, "eps")->real;
}

static qc_status quantize_weight_rows(const host_task *task) {
    const qc_call *call = task->call;
    float *unit = task->values + call->k;
    for (int64_t i = 0, row = task->first; i < task->count; i++, row++) {
        float norm;
        TRY(read_with_norm(task, "weight", row, &norm));
        tensor_set_float(qc_output(call, "row_norms"), row, norm);
        rotate_row(task, task->values, unit);
        task->use->divide(unit, fmaxf(norm, epsilon(call)), call->k);
        task->use->classify(unit, qc_input(call, "boundaries")->data, call->bits,
                            task->bytes + i * call->k, call->k);
    }
    uint8_t *stream = qc_output(call, "packed")->data;
    task->use->pack(call->bits, task->bytes,
                    stream + task->first * call->k * call->bits / BYTE_BITS, task->count * call->k);
    return QC_OK;
}

/* Eight rows always fill whole bytes. */
static host_loop quantize_weight_loop(const qc_call *call) {
    int64_t grain = host_grain(call->n, call->k, OCTET_CODES);
    return (host_loop){quantize_weight_rows, call->n, grain, 2 * call->k, grain * call->k};
}

qc_status quantize_activation_row(const host_task *task, int bits, int64_t row, uint8_t *codes,
                                  float *norm) {
    const qc_call *call = task->call;
    float *unit = task->values + call->k;
    TRY(read_with_norm(task, "x", row, norm));
    task->use->divide(task->values, *norm + epsilon(call), call->k);
    rotate_row(task, task->values, unit);
    task->use->classify(unit, qc_input(call, "boundaries")->data, bits, codes, call->k);
    return QC_OK;
}

/* values[i] = dtype(norm * centroids[codes[i]]) */
static void scale_centroids(const host_task *task, qc_dtype dtype, float norm, const uint8_t *codes,
                            float *values) {
    const float *centroids = qc_input(task->call, "centroids")->data;
    int bits = task->call->bits;
    float table[UINT8_MAX + 1];
    memset(table, 0, NIBBLE_VALUES * sizeof *table);
    for (int code = 0; code < 1 << bits; code++) {
        table[code] = norm * centroids[code];
    }
    task->use->round(dtype, table, 1 << bits);
    task->use->look_up(codes, table, bits, values, task->call->k);
}

static qc_status quantize_activation_rows(const host_task *task) {
    const qc_call *call = task->call;
    uint8_t *all_codes = qc_output(call, "codes")->data;
    float *norms = qc_output(call, "norms")->data;
    const qc_tensor *dequantized = qc_output(call, "dequantized");
    for (int64_t row = task->first; row < task->first + task->count; row++) {
        uint8_t *codes = all_codes ? all_codes + row * call->k : task->bytes;
        TRY(quantize_activation_row(task, call->bits, row, codes, &norms[row]));
        if (dequantized->data) {
            scale_centroids(task, QC_F32, norms[row], codes, task->values);
            write_row(task->use, task->values, dequantized, row);
        }
    }
    return QC_OK;
}

static host_loop quantize_activation_loop(const qc_call *call) {
    return host_row_loop(quantize_activation_rows, call->m, call->k);
}

void decode_weight_row(const host_task *task, qc_dtype dtype, int64_t row, float *values) {
    const qc_call *call = task->call;
    unpack_from(task->use, call->bits, qc_input(call, "packed")->data, row * call->k, task->bytes,
                call->k);
    scale_centroids(task, dtype, tensor_float(qc_input(call, "row_norms"), row), task->bytes,
                    values);
}

static qc_status dequantize_rows(const host_task *task) {
    const qc_call *call = task->call;
    bool original = strcmp(qc_parameter(call, "basis")->text, "original") == 0;
    float *result = original ? task->values + call->k : task->values;
    for (int64_t row = task->first; row < task->first + task->count; row++) {
        decode_weight_row(task, QC_F32, row, task->values);
        if (original) {
            unrotate_row(task, task->values, result);
        }
        write_row(task->use, result, qc_output(call, "weight"), row);
    }
    return QC_OK;
}

static host_loop dequantize_loop(const qc_call *call) {
    return host_row_loop(dequantize_rows, call->n, call->k);
}

const host_op orbit_host_ops[] = {
    {"orbit", "rotate", .loop = rotate_loop},
    {"orbit", "norm", .loop = norm_loop},
    {"orbit", "quantize_weight", .loop = quantize_weight_loop},
    {"orbit", "quantize_activation", .loop = quantize_activation_loop},
    {"orbit", "dequantize", .loop = dequantize_loop},
    {0},
};
