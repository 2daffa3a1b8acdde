/* The norm and the two quantizers. A weight is rotated and then divided; a token the other way. */
#include "reference/bit_stream.h"
#include "reference/exact_sum.h"
#include "reference/orbit.h"
#include "reference/product.h"

#include <stdlib.h>

float orbit_norm(const float *x, int64_t count) {
    exact_sum sum = {0};
    exact_sum_add_products(&sum, x, x, count);
    double square = exact_sum_value(&sum);
    double root = sqrt(square);
    /* The root is rounded to odd as well, so that narrowing it counts as the only rounding. */
    double excess = fma(root, root, -square);
    uint64_t bits;
    memcpy(&bits, &root, sizeof bits);
    if (excess != 0 && bits % 2 == 0) {
        root = nextafter(root, excess > 0 ? 0 : INFINITY);
    }
    return (float)root;
}

static qc_status load_row_and_norm(const qc_call *call, const char *name, int64_t index, float *row,
                                   float *norm, qc_error *error) {
    load_row(qc_input(call, name), index, row);
    for (int64_t k = 0; k < call->k; k++) {
        if (!isfinite(row[k])) {
            return QC_FAIL(error, QC_ERROR_VALUE,
                           "%s[%" PRId64 ", %" PRId64
                           "] is NaN or infinite; expected finite values",
                           name, index, k);
        }
    }
    *norm = orbit_norm(row, call->k);
    if (isinf(*norm)) {
        return QC_FAIL(error, QC_ERROR_VALUE, "the norm of row %" PRId64 " of %s overflows f32",
                       index, name);
    }
    return QC_OK;
}

static uint8_t boundaries_below(const float *boundaries, int bits, float value) {
    int count = 0;
    for (int step = 1 << (bits - 1); step > 0; step /= 2) {
        if (boundaries[count + step - 1] < value) {
            count += step;
        }
    }
    return (uint8_t)count;
}

qc_status orbit_plan_tokens(qc_call *call, uint32_t dtypes, qc_error *error) {
    TRY(EXPECT(call, error, "x", dtypes, ANY, SOME));
    call->m = input_length(call, "x", 0);
    call->k = input_length(call, "x", 1);
    call->dtype = qc_input(call, "x")->dtype;
    return QC_OK;
}

static qc_status plan_norm(qc_call *call, qc_error *error) {
    TRY(orbit_plan_tokens(call, FLOAT_TYPES, error));
    DECLARE(call, "norms", QC_F32, call->m);
    return QC_OK;
}

static qc_status norms(const qc_call *call, qc_error *error) {
    float *results = output_data(call, "norms");
    float *row = allocate_rows(call, 1);
    qc_status status = row ? QC_OK : OUT_OF_MEMORY(error);
    for (int64_t m = 0; status == QC_OK && m < call->m; m++) {
        status = load_row_and_norm(call, "x", m, row, &results[m], error);
    }
    free(row);
    return status;
}

static float epsilon(const qc_call *call) {
    return (float)qc_parameter(call, "eps")->real;
}

qc_status orbit_plan_quantizer(qc_call *call, qc_error *error) {
    if (!(epsilon(call) > 0) || isinf(epsilon(call))) {
        return QC_FAIL(error, QC_ERROR_VALUE, "eps is %g; expected a positive f32 value",
                       qc_parameter(call, "eps")->real);
    }
    TRY(orbit_plan_rotation(call, error));
    return EXPECT(call, error, "boundaries", QC_BIT(QC_F32), (1 << call->bits) - 1);
}

qc_status orbit_check_quantizer(const qc_call *call, qc_error *error) {
    const float *boundaries = input_data(call, "boundaries");
    for (int i = 1; i < (1 << call->bits) - 1; i++) {
        if (!(boundaries[i - 1] < boundaries[i])) {
            return QC_FAIL(error, QC_ERROR_VALUE,
                           "boundaries[%d] is %g, after %g; expected strictly ascending values", i,
                           boundaries[i], boundaries[i - 1]);
        }
    }
    return orbit_check_rotation(call, error);
}

static qc_status plan_quantize_weight(qc_call *call, qc_error *error) {
    TRY(plan_bits(call, "bits", ORBIT_WIDTHS, error));
    TRY(plan_dense_weight(call, error));
    TRY(orbit_plan_quantizer(call, error));
    DECLARE(call, "packed", QC_U8, orbit_stream_bytes(call->bits, call->n * call->k));
    DECLARE(call, "row_norms", QC_BF16, call->n);
    return QC_OK;
}

static qc_status quantize_weight_row(const qc_call *call, int64_t n, float *scratch,
                                     qc_error *error) {
    const float *boundaries = input_data(call, "boundaries");
    uint8_t *packed = output_data(call, "packed");
    float *rotated = scratch + call->k;
    float norm;
    TRY(load_row_and_norm(call, "weight", n, scratch, &norm, error));
    tensor_set_float(qc_output(call, "row_norms"), n, norm);
    orbit_rotate(call, scratch, rotated);
    float divisor = fmaxf(norm, epsilon(call));
    for (int64_t k = 0; k < call->k; k++) {
        uint8_t code = boundaries_below(boundaries, call->bits, rotated[k] / divisor);
        byte_stream_put(packed, call->bits, n * call->k + k, code);
    }
    return QC_OK;
}

static qc_status quantize_weight(const qc_call *call, qc_error *error) {
    clear_output(call, "packed");
    float *scratch = allocate_rows(call, 2);
    qc_status status = scratch ? QC_OK : OUT_OF_MEMORY(error);
    for (int64_t n = 0; status == QC_OK && n < call->n; n++) {
        status = quantize_weight_row(call, n, scratch, error);
    }
    free(scratch);
    return status;
}

static qc_status quantize_token(const qc_call *call, int64_t m, float *scratch, uint8_t *codes,
                                float *norm, qc_error *error) {
    const float *boundaries = input_data(call, "boundaries");
    float *rotated = scratch + call->k;
    TRY(load_row_and_norm(call, "x", m, scratch, norm, error));
    float divisor = *norm + epsilon(call);
    for (int64_t k = 0; k < call->k; k++) {
        scratch[k] /= divisor;
    }
    orbit_rotate(call, scratch, rotated);
    for (int64_t k = 0; k < call->k; k++) {
        codes[k] = boundaries_below(boundaries, call->bits, rotated[k]);
    }
    return QC_OK;
}

static qc_status plan_quantize_activation(qc_call *call, qc_error *error) {
    TRY(plan_bits(call, "bits", ORBIT_WIDTHS, error));
    TRY(orbit_plan_tokens(call, FLOAT_TYPES, error));
    TRY(orbit_plan_quantizer(call, error));
    TRY(EXPECT(call, error, "centroids", QC_BIT(QC_F32), 1 << call->bits));
    DECLARE(call, "codes", QC_U8, call->m, call->k);
    DECLARE(call, "norms", QC_F32, call->m);
    DECLARE(call, "dequantized", call->dtype, call->m, call->k);
    return QC_OK;
}

static void store_token(const qc_call *call, int64_t m, const uint8_t *codes, float norm) {
    const float *centroids = input_data(call, "centroids");
    const qc_tensor *dequantized = qc_output(call, "dequantized");
    uint8_t *all_codes = output_data(call, "codes");
    ((float *)output_data(call, "norms"))[m] = norm;
    if (all_codes) {
        memcpy(all_codes + m * call->k, codes, call->k);
    }
    for (int64_t k = 0; dequantized->data && k < call->k; k++) {
        tensor_set_float(dequantized, m * call->k + k, centroids[codes[k]] * norm);
    }
}

qc_status orbit_quantize_tokens(const qc_call *call, token_consumer *consume, qc_error *error) {
    float *scratch = allocate_rows(call, 2);
    uint8_t *codes = calloc(call->k, 1);
    qc_status status = scratch && codes ? QC_OK : OUT_OF_MEMORY(error);
    for (int64_t m = 0; status == QC_OK && m < call->m; m++) {
        float norm;
        status = quantize_token(call, m, scratch, codes, &norm, error);
        if (status == QC_OK) {
            consume(call, m, codes, norm);
        }
    }
    free(codes);
    free(scratch);
    return status;
}

static qc_status quantize_activation(const qc_call *call, qc_error *error) {
    return orbit_quantize_tokens(call, store_token, error);
}

const operation orbit_norm_operation = {
    .info = {.name = "norm", .kind = QC_OP_EXACT, .inputs = {{"x"}}, .outputs = {{"norms"}}},
    .plan = plan_norm,
    .run = norms,
};

const operation orbit_quantize_weight_operation = {
    .info = {.name = "quantize_weight",
             .kind = QC_OP_EXACT,
             .params = {ORBIT_BITS, ORBIT_BLOCK, ORBIT_EPS},
             .inputs = {{"weight"}, ORBIT_ROTATION, WEIGHT("boundaries")},
             .outputs = {{"packed"}, {"row_norms"}}},
    .plan = plan_quantize_weight,
    .check_tables = orbit_check_quantizer,
    .run = quantize_weight,
};

const operation orbit_quantize_activation_operation = {
    .info = {.name = "quantize_activation",
             .kind = QC_OP_EXACT,
             .params = {ORBIT_BITS, ORBIT_BLOCK, ORBIT_EPS},
             .inputs = {{"x"}, ORBIT_ROTATION, WEIGHT("centroids"), WEIGHT("boundaries")},
             .outputs = {OPTIONAL("codes"), {"norms"}, OPTIONAL("dequantized")}},
    .plan = plan_quantize_activation,
    .check_tables = orbit_check_quantizer,
    .run = quantize_activation,
};
