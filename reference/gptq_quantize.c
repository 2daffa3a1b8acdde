/* GPTQ's round-to-nearest quantizer. */
#include "reference/gptq.h"

static qc_status plan_quantize(qc_call *call, qc_error *error) {
    TRY(plan_bits(call, "bits", GPTQ_WIDTHS, error));
    TRY(plan_dense_weight(call, error));
    TRY(plan_group_size_or_row(call, error));
    int64_t groups = ceil_div(call->k, call->group_size);
    DECLARE(call, "q", QC_U8, call->n, call->k);
    DECLARE(call, "scales", call->dtype, groups, call->n);
    DECLARE(call, "zeros", QC_I32, groups, call->n);
    return QC_OK;
}

typedef struct group_bounds {
    float low, high;
} group_bounds;

static group_bounds group_range(const qc_tensor *weight, int64_t start, int64_t end,
                                bool symmetric) {
    group_bounds range = {0, 0};
    for (int64_t i = start; i < end; i++) {
        range.low = fminf(range.low, tensor_float(weight, i));
        range.high = fmaxf(range.high, tensor_float(weight, i));
    }
    if (symmetric) {
        range.high = fmaxf(-range.low, range.high);
        /* As in the original, a group with no negative weight keeps its low end at 0. */
        if (range.low < 0) {
            range.low = -range.high;
        }
    }
    return range.low == 0 && range.high == 0 ? (group_bounds){-1, 1} : range;
}

static qc_status quantize(const qc_call *call, qc_error *error) {
    TRY(require_finite(call, "weight", error));
    const qc_tensor *weight = qc_input(call, "weight");
    const qc_tensor *scales = qc_output(call, "scales");
    int32_t *zeros = output_data(call, "zeros");
    uint8_t *q = output_data(call, "q");
    bool symmetric = int_param(call, "sym");
    float top = (float)((1 << call->bits) - 1);

    for (int64_t n = 0; n < call->n; n++) {
        for (int64_t group = 0; group < scales->shape[0]; group++) {
            int64_t first_k = group * call->group_size;
            int64_t start = n * call->k + first_k;
            int64_t end = start + min_i64(call->group_size, call->k - first_k);
            group_bounds range = group_range(weight, start, end, symmetric);
            float scale = (range.high - range.low) / top;
            if (!isnormal(scale)) {
                return QC_FAIL(error, QC_ERROR_VALUE,
                               "group %" PRId64 " of row %" PRId64
                               " spans %g to %g, so its scale is not a normal f32 value",
                               group, n, range.low, range.high);
            }
            float zero = symmetric ? (top + 1) / 2 : rintf(-range.low / scale);
            tensor_set_float(scales, group * call->n + n, scale);
            zeros[group * call->n + n] = (int32_t)zero;
            /* Codes come from the f32 scale, not from the stored one. */
            for (int64_t i = start; i < end; i++) {
                q[i] = (uint8_t)clamp(rintf(tensor_float(weight, i) / scale) + zero, 0, top);
            }
        }
    }
    return QC_OK;
}

const operation gptq_quantize_operation = {
    .info = {.name = "quantize",
             .kind = QC_OP_EXACT,
             .params = {GPTQ_GROUPS, BOOL_PARAM("sym", true)},
             .inputs = {{"weight"}},
             .outputs = {{"q"}, {"scales"}, {"zeros"}}},
    .plan = plan_quantize,
    .run = quantize,
};
