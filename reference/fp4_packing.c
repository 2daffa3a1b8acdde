#include "reference/fp4_packing.h"

static qc_status plan_pack(qc_call *call, qc_error *error) {
    TRY(EXPECT(call, error, "codes", QC_BIT(QC_U8), SOME, SOME));
    call->n = input_length(call, "codes", 0);
    call->k = input_length(call, "codes", 1);
    call->bits = 4;
    if (call->k % 2 != 0) {
        return QC_FAIL(error, QC_ERROR_SHAPE, "K = %" PRId64 " is odd; a byte holds two codes",
                       call->k);
    }
    DECLARE(call, "packed", QC_U8, call->n, call->k / 2);
    return QC_OK;
}

static qc_status pack(const qc_call *call, qc_error *error) {
    TRY(require_codes_fit(call, "codes", error));
    const uint8_t *codes = input_data(call, "codes");
    uint8_t *packed = output_data(call, "packed");
    clear_output(call, "packed");
    for (int64_t i = 0; i < call->n * call->k; i++) {
        fp4_put(packed, i, codes[i]);
    }
    return QC_OK;
}

qc_status plan_fp4_codes(qc_call *call, qc_error *error) {
    TRY(EXPECT(call, error, "packed", QC_BIT(QC_U8), SOME, SOME));
    call->n = input_length(call, "packed", 0);
    call->k = input_length(call, "packed", 1) * 2;
    call->bits = 4;
    return QC_OK;
}

static qc_status plan_unpack(qc_call *call, qc_error *error) {
    TRY(plan_fp4_codes(call, error));
    DECLARE(call, "codes", QC_U8, call->n, call->k);
    return QC_OK;
}

static qc_status unpack(const qc_call *call, qc_error *error) {
    (void)error;
    const uint8_t *packed = input_data(call, "packed");
    uint8_t *codes = output_data(call, "codes");
    for (int64_t i = 0; i < call->n * call->k; i++) {
        codes[i] = fp4_get(packed, i);
    }
    return QC_OK;
}

const operation fp4_pack_operation = {
    .info = {.name = "pack", .kind = QC_OP_EXACT, .inputs = {{"codes"}}, .outputs = {{"packed"}}},
    .plan = plan_pack,
    .run = pack,
};

const operation fp4_unpack_operation = {
    .info = {.name = "unpack", .kind = QC_OP_EXACT, .inputs = {{"packed"}}, .outputs = {{"codes"}}},
    .plan = plan_unpack,
    .run = unpack,
};
