#include "reference/op.h"

#include "base/text.h"

void op_add_param(qc_op_info *info, qc_param_info param) {
    int count = 0;
    while (count < QC_MAX_PARAMS && info->params[count].value.name) {
        count++;
    }
    assert(count < QC_MAX_PARAMS);
    info->params[count] = param;
}

void op_add_input(qc_op_info *info, qc_argument_info input) {
    int count = 0;
    while (count < QC_MAX_INPUTS && info->inputs[count].name) {
        count++;
    }
    assert(count < QC_MAX_INPUTS);
    info->inputs[count] = input;
}

qc_status expect_dtype(const qc_call *call, const char *name, uint32_t dtypes, qc_error *error) {
    const qc_tensor *tensor = qc_input(call, name);
    if (!tensor_present(tensor) || (dtypes & QC_BIT(tensor->dtype))) {
        return QC_OK;
    }
    qc_describe(error, "%s is %s; expected", name, qc_dtype_name(tensor->dtype));
    const char *separator = " ";
    for (int dtype = QC_F64; qc_dtype_bytes(dtype); dtype++) {
        if (dtypes & QC_BIT(dtype)) {
            error_append(error, "%s%s", separator, qc_dtype_name(dtype));
            separator = " or ";
        }
    }
    return QC_ERROR_DTYPE;
}

static bool shape_fits(const qc_tensor *tensor, int rank, const int64_t *shape) {
    bool fits = tensor->rank == rank;
    for (int i = 0; fits && i < rank; i++) {
        fits = shape[i] == ANY || shape[i] == tensor->shape[i] ||
               (shape[i] == SOME && tensor->shape[i] > 0);
    }
    return fits;
}

qc_status expect_input(const qc_call *call, const char *name, uint32_t dtypes, int rank,
                       const int64_t *shape, qc_error *error) {
    TRY(expect_dtype(call, name, dtypes, error));
    const qc_tensor *tensor = qc_input(call, name);
    if (!tensor_present(tensor) || shape_fits(tensor, rank, shape)) {
        return QC_OK;
    }
    qc_describe(error, "%s has shape %s; expected [", name, tensor_shape_text(tensor).text);
    for (int i = 0; i < rank; i++) {
        const char *after = i + 1 < rank ? ", " : "]";
        if (shape[i] < 0) {
            error_append(error, "%s%s", shape[i] == ANY ? "any" : "1 or more", after);
        } else {
            error_append(error, "%" PRId64 "%s", shape[i], after);
        }
    }
    return QC_ERROR_SHAPE;
}

void declare_output(qc_call *call, const char *name, qc_dtype dtype, int rank,
                    const int64_t *shape) {
    for (int i = 0; i < QC_MAX_OUTPUTS && call->outputs[i].name; i++) {
        if (strcmp(call->outputs[i].name, name) == 0) {
            qc_tensor *tensor = &call->outputs[i].tensor;
            *tensor = (qc_tensor){.dtype = dtype, .rank = rank};
            memcpy(tensor->shape, shape, rank * sizeof *shape);
        }
    }
}

qc_status plan_bits(qc_call *call, const char *name, uint32_t allowed, qc_error *error) {
    int64_t bits = int_param(call, name);
    if (bits >= 1 && bits <= 8 && (allowed & QC_BIT(bits))) {
        call->bits = (int32_t)bits;
        return QC_OK;
    }
    qc_describe(error, "%s is %" PRId64 "; expected one of", name, bits);
    for (int width = 1; width <= 8; width++) {
        if (allowed & QC_BIT(width)) {
            error_append(error, " %d", width);
        }
    }
    return QC_ERROR_VALUE;
}

qc_status plan_group_size(qc_call *call, qc_error *error) {
    call->group_size = int_param(call, "group_size");
    if (call->group_size < 1) {
        return QC_FAIL(error, QC_ERROR_VALUE, "group_size is %" PRId64 "; expected 1 or more",
                       call->group_size);
    }
    return QC_OK;
}

qc_status plan_group_size_or_row(qc_call *call, qc_error *error) {
    int64_t group_size = int_param(call, "group_size");
    /* The upper limit lets kernels add a size to it. */
    if ((group_size < 1 && group_size != -1) || group_size > TENSOR_MAX_COUNT) {
        return QC_FAIL(error, QC_ERROR_VALUE,
                       "group_size is %" PRId64 "; expected 1 to 2^56, or -1 for one group",
                       group_size);
    }
    call->group_size = group_size == -1 ? call->k : group_size;
    return QC_OK;
}

qc_status plan_even_groups(qc_call *call, qc_error *error) {
    TRY(plan_group_size_or_row(call, error));
    if (call->k % call->group_size != 0) {
        return QC_FAIL(error, QC_ERROR_SHAPE,
                       "K = %" PRId64 " is not a multiple of the group size %" PRId64, call->k,
                       call->group_size);
    }
    return QC_OK;
}

qc_status plan_dtype(qc_call *call, qc_error *error) {
    const char *name = qc_parameter(call, "dtype")->text;
    call->dtype = qc_dtype_from_name(name);
    if (!is_float_dtype(call->dtype)) {
        return QC_FAIL(error, QC_ERROR_DTYPE, "dtype is '%s'; expected f32, f16 or bf16",
                       escaped(name).text);
    }
    return QC_OK;
}

qc_status plan_stated_shape(qc_call *call, const char *n_name, const char *k_name,
                            qc_error *error) {
    call->n = int_param(call, n_name);
    call->k = int_param(call, k_name);
    if (call->n < 1 || call->k < 1 || call->n > TENSOR_MAX_COUNT / call->k) {
        return QC_FAIL(error, QC_ERROR_SHAPE,
                       "%s is %" PRId64 " and %s is %" PRId64
                       "; expected positive sizes whose product is at most 2^56",
                       n_name, call->n, k_name, call->k);
    }
    return QC_OK;
}

qc_status plan_dense_weight(qc_call *call, qc_error *error) {
    TRY(EXPECT(call, error, "weight", FLOAT_TYPES, SOME, SOME));
    call->n = input_length(call, "weight", 0);
    call->k = input_length(call, "weight", 1);
    call->dtype = qc_input(call, "weight")->dtype;
    return QC_OK;
}

qc_status plan_fixed_groups(qc_call *call, int32_t bits, int64_t group_size, qc_error *error) {
    call->bits = bits;
    call->group_size = group_size;
    if (call->k % group_size != 0) {
        return QC_FAIL(error, QC_ERROR_SHAPE,
                       "K = %" PRId64 " is not a multiple of the block size %" PRId64, call->k,
                       group_size);
    }
    return QC_OK;
}

qc_status plan_weight_output(qc_call *call, qc_error *error) {
    TRY(plan_dtype(call, error));
    DECLARE(call, "weight", call->dtype, call->n, call->k);
    return QC_OK;
}

qc_status plan_product(qc_call *call, uint32_t x_dtypes, qc_error *error) {
    TRY(EXPECT(call, error, "x", x_dtypes, ANY, call->k));
    TRY(EXPECT(call, error, "bias", FLOAT_TYPES, call->n));
    call->m = input_length(call, "x", 0);
    call->dtype = qc_input(call, "x")->dtype;
    DECLARE(call, "y", call->dtype, call->m, call->n);
    return QC_OK;
}

bool bias_has_usual_dtype(const qc_call *call, qc_dtype scale_dtype) {
    return absent_or_of_dtype(call, "bias", scale_dtype ? scale_dtype : call->dtype);
}

bool bias_is_like_x(const qc_call *call, qc_dtype scale_dtype) {
    (void)scale_dtype;
    return absent_or_of_dtype(call, "bias", call->dtype);
}

bool scales_and_bias_have_usual_dtype(const qc_call *call, qc_dtype scale_dtype) {
    return absent_or_of_dtype(call, "scales", scale_dtype ? scale_dtype : call->dtype) &&
           bias_has_usual_dtype(call, scale_dtype);
}

qc_status param_choice(const qc_call *call, const char *name, const char *const *choices,
                       int *index, qc_error *error) {
    const char *text = qc_parameter(call, name)->text;
    for (int i = 0; choices[i]; i++) {
        if (strcmp(choices[i], text) == 0) {
            *index = i;
            return QC_OK;
        }
    }
    qc_describe(error, "%s is '%s'; expected one of", name, escaped(text).text);
    for (int i = 0; choices[i]; i++) {
        error_append(error, " %s", choices[i]);
    }
    return QC_ERROR_VALUE;
}

qc_status require_finite(const qc_call *call, const char *name, qc_error *error) {
    const qc_tensor *tensor = qc_input(call, name);
    int64_t count = qc_tensor_count(tensor);
    for (int64_t i = 0; i < count; i++) {
        float value = tensor_float(tensor, i);
        if (!isfinite(value)) {
            return QC_FAIL(error, QC_ERROR_VALUE,
                           "%s[%" PRId64 ", %" PRId64 "] is %s; expected finite values", name,
                           i / call->k, i % call->k, isnan(value) ? "NaN" : "infinite");
        }
    }
    return QC_OK;
}

float largest_magnitude(const qc_tensor *tensor, int64_t start, int64_t count) {
    float largest = 0;
    for (int64_t i = start; i < start + count; i++) {
        largest = fmaxf(largest, fabsf(tensor_float(tensor, i)));
    }
    return largest;
}

qc_status require_codes_fit(const qc_call *call, const char *name, qc_error *error) {
    const uint8_t *codes = input_data(call, name);
    int64_t count = qc_tensor_count(qc_input(call, name));
    for (int64_t i = 0; i < count; i++) {
        if (codes[i] >> call->bits) {
            return QC_FAIL(error, QC_ERROR_VALUE,
                           "element %" PRId64 " of %s is %d, which does not fit %d bits", i, name,
                           codes[i], call->bits);
        }
    }
    return QC_OK;
}
