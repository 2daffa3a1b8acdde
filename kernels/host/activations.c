/* The quantizer of x, for every `activations` word. */
#include "formats/activations.h"

#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "kernels/host/bits.h"
#include "kernels/host/minifloat.h"
#include "kernels/host/rows.h"
#include "kernels/host/table.h"

#include <inttypes.h>

/* A value becomes value * factor / step before it is rounded. */
typedef struct block_scaling {
    float stored, factor, step, zero;
} block_scaling;

typedef struct quantizer_job {
    quantized_x out; /* its scheme has the call's divisor, ties and type of scales */
    float mx_carry;
    float tensor_scale;
    block_scaling whole; /* where one scale serves all of x */
} quantizer_job;

static minifloat_type element_type(const activation_scheme *scheme) {
    return scheme->element == ELEMENT_E4M3 ? MINIFLOAT_E4M3 : MINIFLOAT_E2M1;
}

static float power_of_two_above(float value) {
    if (!isfinite(value)) {
        return value;
    }
    int exponent;
    float fraction = frexpf(fmaxf(value, e8m0_to_f32(0)), &exponent);
    return ldexpf(fraction == 0.5f ? fraction : 1, exponent);
}

static block_scaling plain_scale(const activation_scheme *scheme, value_range range) {
    bool has_zero = activation_has_zeros(scheme);
    float scale = (has_zero ? range.high - range.low : range_magnitude(range, 0)) / scheme->divisor;
    scale = scheme->scale_dtype == QC_E8M0 ? power_of_two_above(scale)
                                           : round_float(scheme->scale_dtype, scale);
    float zero = 0;
    if (has_zero && scale != 0) {
        zero = activation_nearest_code(scheme, -range.low / scale, scheme->ties);
    }
    return (block_scaling){scale, 1, scale, zero};
}

/* `values` are the block's. Only a scheme with signed scales reads them. */
static block_scaling find_scale(const quantizer_job *job, value_range range, const float *values) {
    const activation_scheme *scheme = &job->out.scheme;
    float largest = range_magnitude(range, 0);
    if (scheme->has_tensor_scale) {
        float ratio = largest / (scheme->divisor * job->tensor_scale);
        float scale = e4m3_to_f32(nvfp4_scale_code(largest == 0 ? 1 : ratio));
        return (block_scaling){scale, 1, scale * job->tensor_scale};
    }
    if (scheme->has_signed_scales) {
        while (fabsf(*values) != largest) {
            values++;
        }
        float factor = -scheme->divisor / *values;
        return (block_scaling){largest == 0 ? 0 : 1 / factor, factor, 1};
    }
    if (scheme->rounds_scale_last) {
        float scale = largest / scheme->divisor;
        return (block_scaling){round_float(scheme->scale_dtype, scale), 1 / scale, 1};
    }
    if (scheme->is_fixed) {
        float scale = e8m0_to_f32(mx_scale_code(element_type(scheme), job->mx_carry, largest));
        return (block_scaling){scale, 1, scale};
    }
    return plain_scale(scheme, range);
}

static qc_status store_scale(const quantized_x *out, int64_t row, int64_t column,
                             block_scaling scale, qc_error *error) {
    if (!isfinite(scale.stored)) {
        return QC_FAIL(error, QC_ERROR_VALUE,
                       "the block at x[%" PRId64 ", %" PRId64 "] needs a scale beyond %s's range",
                       row, column, qc_dtype_name(out->scheme.scale_dtype));
    }
    int64_t index = activation_scale_index(&out->scheme, out->k, row, column);
    quantized_x_set_scale(out, index, scale.stored);
    if (activation_has_zeros(&out->scheme)) {
        ((uint8_t *)out->zeros.data)[index] = (uint8_t)scale.zero;
    }
    return QC_OK;
}

/* A block that is too small for its scale counts as +0. */
static void scale_values(block_scaling scale, float *values, int64_t count) {
    if (scale.step == 0 || !isfinite(scale.factor)) {
        memset(values, 0, (size_t)count * sizeof *values);
        return;
    }
#pragma omp simd
    for (int64_t i = 0; i < count; i++) {
        values[i] = values[i] * scale.factor / scale.step;
    }
}

/* A tie has a last bit of 0. Setting it moves ties away from zero, and no other value past one. */
static void break_ties_away(float *values, int64_t count) {
#pragma omp simd
    for (int64_t i = 0; i < count; i++) {
        values[i] = f32_from_bits(f32_bits(values[i]) | (fabsf(values[i]) < INFINITY));
    }
}

static void encode_block(const host_task *task, block_scaling scale, float *values, uint8_t *codes,
                         int64_t count) {
    const activation_scheme *scheme = &((const quantizer_job *)task->job)->out.scheme;
    scale_values(scale, values, count);
    if (scheme->ties == TIES_AWAY) {
        break_ties_away(values, count);
    }
    if (activation_is_float(scheme)) {
        encode_minifloats(element_type(scheme), values, codes, count);
        return;
    }
    int32_t zero = activation_has_zeros(scheme) ? (int32_t)scale.zero : -INT8_MIN;
    code_grid grid = {.scale = 1, .low = -zero, .high = UINT8_MAX - zero, .offset = zero};
    task->use->encode(QC_F32, values, &grid, codes, count);
    if (!activation_has_zeros(scheme)) {
        offset_codes(BYTE_BITS, INT8_MIN, codes, count);
    }
}

static qc_status require_finite(value_range range, qc_error *error) {
    return range.finite
               ? QC_OK
               : QC_FAIL(error, QC_ERROR_VALUE,
                         "x has a NaN or an infinity; only finite values can be quantized");
}

static qc_status quantize_row(const host_task *task, int64_t row) {
    const quantizer_job *job = task->job;
    const quantized_x *out = &job->out;
    int64_t block = activation_block_length(&out->scheme, out->k);
    read_row(task->use, qc_input(task->call, "x"), row, task->values);
    for (int64_t first = 0; first < out->k; first += block) {
        int64_t count = min_i64(block, out->k - first);
        value_range range = task->use->range(QC_F32, task->values + first, count);
        TRY(require_finite(range, task->error));
        block_scaling scale = job->whole;
        if (out->scheme.extent != EXTENT_TENSOR) {
            scale = find_scale(job, range, task->values + first);
            TRY(store_scale(out, row, first, scale, task->error));
        }
        encode_block(task, scale, task->values + first, task->bytes + first, count);
    }
    int bits = out->scheme.element == ELEMENT_E2M1 ? NIBBLE_BITS : BYTE_BITS;
    task->use->pack(bits, task->bytes, (uint8_t *)out->codes.data + row * out->codes.shape[1],
                    out->k);
    return QC_OK;
}

static qc_status quantize_rows(const host_task *task) {
    for (int64_t row = task->first; row < task->first + task->count; row++) {
        TRY(quantize_row(task, row));
    }
    return QC_OK;
}

static qc_status read_given_scale(const qc_call *call, const char *name, float *scale,
                                  qc_error *error) {
    *scale = tensor_float(qc_input(call, name), 0);
    if (!(*scale > 0 && isfinite(*scale))) {
        return QC_FAIL(error, QC_ERROR_VALUE, "%s is %g; expected a positive, finite scale", name,
                       (double)*scale);
    }
    return QC_OK;
}

/* Reads or finds the scale that all of x shares, if the scheme has one. */
static qc_status set_shared_scale(const qc_call *call, quantizer_job *job, qc_error *error) {
    const activation_scheme *scheme = &job->out.scheme;
    if (tensor_present(qc_input(call, "x_tensor_scale"))) {
        return read_given_scale(call, "x_tensor_scale", &job->tensor_scale, error);
    }
    if (tensor_present(qc_input(call, "x_scales"))) {
        const uint8_t *zero = qc_input(call, "x_zeros")->data;
        job->whole = (block_scaling){.factor = 1, .zero = zero ? (float)*zero : 0};
        return read_given_scale(call, "x_scales", &job->whole.step, error);
    }
    if (!activation_rows_share_a_scale(scheme)) {
        return QC_OK;
    }
    const qc_tensor *x = qc_input(call, "x");
    value_range range = host_primitives_of(call)->range(x->dtype, x->data, call->m * call->k);
    TRY(require_finite(range, error));
    if (scheme->has_tensor_scale) {
        float scale = range_magnitude(range, 0) / (MINIFLOAT_E2M1.largest * MINIFLOAT_E4M3.largest);
        job->tensor_scale = scale == 0 ? 1 : scale;
        tensor_set_float(qc_output(call, "x_tensor_scale"), 0, job->tensor_scale);
        return QC_OK;
    }
    job->whole = plain_scale(scheme, range);
    return store_scale(&job->out, 0, 0, job->whole, error);
}

static size_t workspace_bytes(const qc_call *call) {
    return host_loop_bytes(host_row_loop(quantize_rows, call->m, call->k));
}

static qc_status run(const qc_call *call, qc_error *error) {
    quantizer_job job = {.out = {.m = call->m,
                                 .k = call->k,
                                 .codes = call->outputs[0].tensor,
                                 .scales = *qc_output(call, "x_scales"),
                                 .zeros = *qc_output(call, "x_zeros")}};
    activation_scheme *scheme = &job.out.scheme;
    TRY(activation_scheme_parse(qc_parameter(call, "activations")->text, scheme, error));
    scheme->divisor = (float)qc_parameter(call, "divisor")->real;
    scheme->scale_dtype = qc_dtype_from_name(qc_parameter(call, "x_scale_dtype")->text);
    scheme->ties = strcmp(qc_parameter(call, "ties")->text, "away") == 0 ? TIES_AWAY : TIES_EVEN;
    job.mx_carry = mx_carry(call, element_type(scheme));
    TRY(set_shared_scale(call, &job, error));
    return host_loop_run(host_row_loop(quantize_rows, call->m, call->k), call, &job,
                         call->workspace, error);
}

const host_op activation_host_ops[] = {
    {"dense", "quantize_activations", .workspace_bytes = workspace_bytes, .run = run},
    {0},
};
