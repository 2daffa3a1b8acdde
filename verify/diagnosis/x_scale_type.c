/* Under a narrow type the probe `scale` has only maxima whose scales that type holds, so passing it
 * does not show which type a kernel has. Here the reference repeats the f32 form with each type. */
#include "verify/diagnosis/x_scale_type.h"

#include "base/tensor.h"
#include "verify/x_quantizer/x_quantizer.h"

enum {
    MOST_SEEDS = 8,
    ENOUGH_WRONG = 64
};

/* A kernel may find its codes before it rounds the scale, or in the narrow type, and so miss some.
 */
static const double LEAST_SHARE = 0.25;

/* Replaces the values of `x`, which is f32, with those that its codes stand for. */
static qc_status requantize(const qc_contract *contract, qc_dtype scale_dtype, const qc_tensor *x,
                            int64_t k) {
    qc_call call = {.format = "dense", .op = "quantize_activations"};
    qc_set_text(&call, "activations", contract->activations);
    qc_set_real(&call, "divisor", contract->divisor);
    qc_set_text(&call, "x_scale_dtype", qc_dtype_name(scale_dtype));
    qc_set_input(&call, "x", matrix_view(x->data, QC_F32, qc_tensor_count(x) / k, k));
    /* The rows between those of two experts are NaN. */
    for (int64_t i = 0; i < qc_tensor_count(x); i++) {
        tensor_set_float(x, i, isnan(tensor_float(x, i)) ? 0 : tensor_float(x, i));
    }
    TRY(qc_run(qc_reference(), &call, NULL, NULL));
    qc_tensor outputs[X_OUTPUT_COUNT];
    for (int i = 0; i < X_OUTPUT_COUNT; i++) {
        outputs[i] = call.outputs[i].tensor;
    }
    quantized_x coded = x_quantizer_result(&call, outputs);
    for (int64_t m = 0; m < call.m; m++) {
        quantized_x_read_row(&coded, m, (float *)x->data + m * k);
    }
    qc_free_outputs(&call);
    return QC_OK;
}

/* How many of the kernel's wrong outputs a scale of this type gives. */
static int64_t count_explained(const qc_contract *contract, qc_dtype scale_dtype,
                               const attempt *a) {
    const qc_tensor *actual = &a->outcome.outputs[0];
    qc_call call = a->problem.call;
    qc_tensor x;
    if (qc_tensor_convert(qc_input(&call, "x"), QC_F32, &x, NULL) != QC_OK) {
        return 0;
    }
    qc_set_input(&call, "x", x);
    int64_t equal = 0;
    if (requantize(contract, scale_dtype, &x, call.k) == QC_OK &&
        qc_run(qc_reference(), &call, NULL, NULL) == QC_OK) {
        for (int64_t i = 0; i < qc_tensor_count(actual); i++) {
            float value = round_float(actual->dtype, tensor_float(qc_output(&call, "y"), i));
            equal += a->judgement.mask[i] && value == tensor_float(actual, i);
        }
        qc_free_outputs(&call);
    }
    qc_tensor_free(&x);
    return equal;
}

qc_dtype find_x_scale_type(diagnosis_run *run, const target *t, const check_case *c) {
    static const qc_dtype types[] = {QC_F16, QC_BF16, QC_E8M0};
    int64_t explained[LENGTH(types)] = {0};
    int64_t wrong = 0;
    int passes = 0;
    for (int seed = 0; seed < MOST_SEEDS && wrong < ENOUGH_WRONG; seed++) {
        check_case other = reseeded(*c, seed);
        attempt a;
        passes += diagnosis_run_attempt_as(run, t, &other, &a) == ANSWER_PASSES;
        wrong += a.judgement.wrong;
        for (size_t i = 0; a.judgement.mask && i < LENGTH(types); i++) {
            explained[i] += count_explained(&t->contract, types[i], &a);
        }
        attempt_free(&a);
    }
    size_t best = 0;
    for (size_t i = 1; i < LENGTH(types); i++) {
        best = explained[i] > explained[best] ? i : best;
    }
    if ((double)explained[best] > LEAST_SHARE * (double)wrong) {
        return types[best];
    }
    return passes == MOST_SEEDS ? QC_F32 : QC_NONE;
}
