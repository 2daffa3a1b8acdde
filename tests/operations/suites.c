#include "formats/format.h"
#include "tests/diagnosis/harness.h"
#include "verify/operations/operations.h"

#include <stdlib.h>

static tampering untouched;

static verdict verdict_within(qc_kernel kernel, int64_t most_terms) {
    bench *b = bench_open(kernel);
    b->most_terms = most_terms;
    verdict result = bench_run(b);
    size_t passed = 0;
    for (size_t i = 0; i < b->failure.result_count; i++) {
        passed += b->results[i].verdict == VERDICT_PASSED;
    }
    ck_assert(verdict_is_failure(result) || passed >= 10);
    bench_close(b);
    return result;
}

/* There is room for the shape at which every probe and option meet. */
static verdict verdict_of(qc_kernel kernel) {
    return verdict_within(kernel, 40000);
}

static qc_status run_reference(const qc_call *call, qc_error *error) {
    qc_call copy = *call;
    TRY(qc_run(qc_reference(), &copy, NULL, error));
    copy_outputs(&copy, call);
    qc_free_outputs(&copy);
    return QC_OK;
}

START_TEST(every_operation_but_set_up_has_a_suite) {
    for (size_t i = 0; qc_format_at(i); i++) {
        const char *family = qc_format_at(i)->family;
        for (size_t j = 0; qc_op_at(family, j); j++) {
            const qc_op_info *op = qc_op_at(family, j);
            ck_assert_msg((op->kind != QC_OP_SETUP) == (check_suite_find(family, op->name) != NULL),
                          "%s %s", family, op->name);
        }
    }
}
END_TEST

/* The long rows among these cases cross the oracle's slices, and their sums pass 2^24. */
START_TEST(the_oracles_of_products_agree_with_the_reference) {
    const char *const products[][2] = {{"orbit", "gemm_int8"},
                                       {"orbit", "linear_int8"},
                                       {"orbit", "gemm_lut"},
                                       {"orbit", "gemm_packed"},
                                       {"dense", "gemm"}};
    for (size_t i = 0; i < LENGTH(products); i++) {
        qc_kernel kernel = {
            products[i][0], products[i][1], {.complete = true}, .run = run_reference};
        ck_assert_msg(verdict_within(kernel, 140000) == VERDICT_PASSED, "%s", kernel.op);
    }
}
END_TEST

/* A quantizer as a GPU kernel has it: an f32 sum, a reciprocal, and the scale before the
 * butterflies, which run from the widest down. Returns the norm. */
static float quantize_loosely(const qc_call *call, const qc_tensor *rows, int64_t row,
                              uint8_t *codes) {
    const int32_t *perm = qc_input(call, "perm")->data;
    const int8_t *signs = qc_input(call, "signs")->data;
    const float *boundaries = qc_input(call, "boundaries")->data;
    int64_t block = qc_parameter(call, "block")->integer;
    int64_t k = call->k;
    float sum = 0;
    for (int64_t i = 0; i < k; i++) {
        sum = fmaf(tensor_float(rows, row * k + i), tensor_float(rows, row * k + i), sum);
    }
    float divisor = call->m ? sqrtf(sum) + 1e-10f : fmaxf(sqrtf(sum), 1e-10f);
    float *v = malloc((size_t)k * sizeof *v);
    ck_assert_ptr_nonnull(v);
    for (int64_t i = 0; perm && i < k; i++) {
        v[i] = tensor_float(rows, row * k + perm[i]) *
               ((float)signs[i] / divisor / sqrtf((float)block));
    }
    for (int64_t half = block / 2; half > 0; half /= 2) {
        for (int64_t i = 0; i < k; i++) {
            if (!(i & half)) {
                float other = v[i + half];
                v[i + half] = v[i] - other;
                v[i] += other;
            }
        }
    }
    for (int64_t i = 0; perm && i < k; i++) {
        codes[i] = 0;
        while (codes[i] < 15 && boundaries[codes[i]] < v[i]) {
            codes[i]++;
        }
    }
    free(v);
    return sqrtf(sum);
}

static void finish_product(const qc_call *call, int64_t m, const uint8_t *codes, float norm) {
    const uint8_t *native = qc_input(call, "w_native")->data;
    const int8_t *a_table = qc_input(call, "a_table")->data;
    const int8_t *w_table = qc_input(call, "w_table")->data;
    const qc_tensor *bias = qc_input(call, "bias");
    float tables = (float)tensor_value(qc_input(call, "a_scale"), 0) *
                   (float)tensor_value(qc_input(call, "w_scale"), 0);
    for (int64_t n = 0; n < call->n; n++) {
        int32_t sum = 0;
        for (int64_t k = 0; k < call->k; k++) {
            sum += a_table[codes[k]] * w_table[native[k / 2 * call->n + n] >> k % 2 * 4 & 15];
        }
        float y = round_float(call->dtype,
                              (float)sum *
                                  (tables * tensor_float(qc_input(call, "row_scale"), n) * norm));
        tensor_set_float(qc_output(call, "y"), m * call->n + n,
                         bias->data ? y + tensor_float(bias, n) : y);
    }
}

static void store_row(const qc_call *call, int64_t row, const uint8_t *codes, float norm) {
    const qc_tensor *dequantized = qc_output(call, "dequantized");
    uint8_t *loose = qc_output(call, "codes")->data;
    uint8_t *packed = qc_output(call, "packed")->data;
    tensor_set_float(qc_output(call, call->m ? "norms" : "row_norms"), row, norm);
    for (int64_t k = 0, i = row * call->k; k < call->k; k++, i++) {
        if (packed) {
            packed[i / 2] = (uint8_t)(i % 2 ? packed[i / 2] | codes[k] << 4 : codes[k]);
        }
        if (loose) {
            loose[i] = codes[k];
        }
        if (dequantized->data) {
            tensor_set_float(dequantized, i,
                             norm * tensor_float(qc_input(call, "centroids"), codes[k]));
        }
    }
}

static float norm_factor = 1;

static qc_status run_loosely(const qc_call *call, qc_error *error) {
    (void)error;
    const qc_tensor *rows = qc_input(call, call->m ? "x" : "weight");
    uint8_t *codes = calloc((size_t)call->k, 1);
    ck_assert_ptr_nonnull(codes);
    for (int64_t row = 0; row < rows->shape[0]; row++) {
        float norm = quantize_loosely(call, rows, row, codes) * norm_factor;
        (call->m && call->n ? finish_product : store_row)(call, row, codes, norm);
    }
    free(codes);
    return QC_OK;
}

static const char *const row_operations[] = {"norm", "quantize_weight", "quantize_activation",
                                             "linear_int8"};

START_TEST(a_stranger_may_round_otherwise_but_a_complete_kernel_may_not) {
    for (size_t i = 0; i < LENGTH(row_operations); i++) {
        qc_kernel kernel = {"orbit", row_operations[i], {QC_BIT(4)}, .run = run_loosely};
        ck_assert_msg(verdict_of(kernel) == VERDICT_PASSED, "%s", kernel.op);
        kernel.contract.complete = true;
        ck_assert_msg(verdict_of(kernel) == VERDICT_WRONG, "%s", kernel.op);
    }
}
END_TEST

START_TEST(the_allowance_does_not_cover_a_norm_that_is_off_by_16_steps) {
    norm_factor = 1 + 0x1p-19f;
    for (size_t i = 0; i < LENGTH(row_operations); i++) {
        qc_kernel kernel = {"orbit", row_operations[i], {QC_BIT(4)}, .run = run_loosely};
        bool keeps_bf16_norm = strcmp(kernel.op, "quantize_weight") == 0;
        ck_assert_msg(keeps_bf16_norm || verdict_of(kernel) == VERDICT_WRONG, "%s", kernel.op);
    }
    norm_factor = 1;
}
END_TEST

static qc_status run_without_refusing(const qc_call *call, qc_error *error) {
    qc_status status = run_reference(call, error);
    return status == QC_ERROR_VALUE ? QC_OK : status;
}

START_TEST(only_a_complete_kernel_has_to_refuse) {
    const char *const refusers[][2] = {{"sym4", "quantize"},
                                       {"gptq", "pack"},
                                       {"gptq", "quantize"},
                                       {"dashq", "pack"},
                                       {"orbit", "norm"}};
    for (size_t i = 0; i < LENGTH(refusers); i++) {
        qc_kernel kernel = {
            refusers[i][0], refusers[i][1], {QC_BIT(4)}, .run = run_without_refusing};
        ck_assert_int_eq(verdict_of(kernel), VERDICT_PASSED);
        kernel.contract.complete = true;
        ck_assert_int_eq(verdict_of(kernel), VERDICT_NOT_REFUSED);
    }
}
END_TEST

static int spoiled_output;

/* Changes the last element of one output, in a bit that every format uses. */
static qc_status run_and_spoil(const qc_call *call, qc_error *error) {
    TRY(run_reference(call, error));
    const qc_tensor *output = &call->outputs[spoiled_output].tensor;
    if (output->data) {
        ((uint8_t *)output->data)[qc_tensor_bytes(output) - qc_dtype_bytes(output->dtype)] ^= 1;
    }
    return QC_OK;
}

static void check_codec(const char *format, const qc_op_info *op) {
    qc_kernel kernel = {format, op->name, {.complete = true}, .run = run_reference};
    bench *b = bench_open(kernel);
    b->most_terms = 4000;
    ck_assert_int_eq(bench_run(b), VERDICT_PASSED);
    for (size_t i = 0; i < b->failure.result_count; i++) {
        ck_assert_msg(b->results[i].verdict == VERDICT_PASSED, "%s %s left out a case", format,
                      op->name);
    }
    bench_close(b);
    kernel.run = run_and_spoil;
    for (spoiled_output = 0; op->outputs[spoiled_output].name; spoiled_output++) {
        ck_assert_msg(verdict_is_failure(verdict_within(kernel, 4000)), "%s %s: %s", format,
                      op->name, op->outputs[spoiled_output].name);
    }
}

START_TEST(a_description_is_enough_to_check_every_output_of_every_codec) {
    int checked = 0;
    for (size_t i = 0; format_at(i); i++) {
        const char *name = format_at(i)->name;
        for (size_t j = 0; format_is_groupwise(format_at(i)) && qc_op_at(name, j); j++) {
            if (qc_op_at(name, j)->kind == QC_OP_EXACT) {
                check_codec(name, qc_op_at(name, j));
                checked++;
            }
        }
    }
    ck_assert_int_gt(checked, 10);
}
END_TEST

static void insist_on_contract(qc_call *call, const qc_call *given) {
    const int32_t *g_idx = qc_input(call, "g_idx")->data;
    ck_assert_int_eq(given->group_size, 32);
    ck_assert_int_eq(*(const uint32_t *)qc_input(call, "qzeros")->data, 0x77777777);
    ck_assert_int_eq(g_idx[given->k / 2], given->k / 2 / 32);
}

static bool takes_tiles(const qc_call *call) {
    return call->n % 64 == 0 && call->k % 128 == 0;
}

START_TEST(cases_keep_to_a_narrow_contract) {
    tampering how = {insist_on_contract};
    qc_contract narrow = {QC_BIT(4), .group_sizes = {32}, .symmetric = QC_ALWAYS,
                          .act_order = QC_NEVER};
    ck_assert_int_eq(
        verdict_of((qc_kernel){"gptq", "dequantize", narrow, takes_tiles, .context = &how}),
        VERDICT_PASSED);
}
END_TEST

START_TEST(a_case_out_of_range_does_not_exist) {
    bench *b = bench_open((qc_kernel){"dashq", "dequantize", .context = &untouched});
    const check_case sound = {
        .n = 4, .k = 8, .group_size = 8, .bits = 3, .dtype = QC_F16, .scale_dtype = QC_F16};
    check_case cases[] = {sound, sound, sound, sound, sound};
    cases[0].group_size = 0;
    cases[1].bits = 0;
    cases[2].n = cases[2].k = (int64_t)1 << 40;
    cases[3].probe = 1;
    cases[4].options = 1;
    ck_assert(case_is_taken(&b->target, &sound));
    for (size_t i = 0; i < LENGTH(cases); i++) {
        ck_assert(!case_is_taken(&b->target, &cases[i]));
    }
    bench_close(b);
}
END_TEST

START_TEST(golden_vectors_get_the_same_allowance) {
    qc_error error;
    float x[] = {3, 4};
    float norm = nextafterf(5, 6);
    bool within = false;
    qc_call call = {.format = "orbit", .op = "norm"};
    qc_set_input(&call, "x", matrix_view(x, QC_F32, 1, 2));
    ASSERT_OK(qc_plan(&call, &error));
    qc_tensor outputs[QC_MAX_OUTPUTS] = {vector_view(&norm, QC_F32, 1)};
    ASSERT_OK(operation_within_allowance(&call, outputs, &within, &error));
    ck_assert(within);
    norm = 5.0001f;
    ASSERT_OK(operation_within_allowance(&call, outputs, &within, &error));
    ck_assert(!within);
}
END_TEST

static bool passes_on(const char *checkpoint, qc_kernel kernel) {
    qc_error error;
    qc_report *report = NULL;
    qc_backend backend = {QC_ABI_VERSION, "test", "cpu", &kernel, 1};
    qc_verify_options options = {.backend = &backend, .checkpoint = source_path(checkpoint)};
    ASSERT_OK(qc_verify(&options, &report, &error));
    bool passed = qc_report_passed(report);
    qc_report_free(report);
    return passed;
}

static qc_checkpoint *real_model;

/* Notes a call whose codes are those of one of the model's layers. */
static qc_status run_on_real_codes(const qc_call *call, qc_error *error) {
    const qc_tensor *codes = qc_input(call, "packed");
    bool found = false;
    for (size_t i = 0; qc_checkpoint_layer_at(real_model, i) && !found; i++) {
        qc_loaded_layer layer;
        TRY(qc_checkpoint_load_layer(real_model, i, &layer, error));
        const qc_tensor *stored = qc_loaded_tensor(&layer, "packed");
        found = stored->data && tensor_same_shape(stored, codes) &&
                memcmp(stored->data, codes->data, qc_tensor_bytes(codes)) == 0;
        qc_loaded_layer_free(&layer);
    }
    return found ? run_reference(call, error) : QC_FAIL(error, QC_ERROR_VALUE, "made-up codes");
}

START_TEST(a_checkpoint_lends_its_layers) {
    const char *orbit = "tests/checkpoint/data/orbit-w4a4";
    qc_error error;
    ASSERT_OK(qc_checkpoint_open(source_path(orbit), &real_model, &error));
    ck_assert(passes_on(orbit, (qc_kernel){"orbit", "gemm_packed", .run = run_on_real_codes}));
    ck_assert(passes_on(orbit, (qc_kernel){"orbit", "dequantize", .run = run_on_real_codes}));
    ck_assert(passes_on(orbit, (qc_kernel){"orbit", "adaln_dequantize", .run = run_on_real_codes}));
    qc_checkpoint_close(real_model);
    ck_assert(passes_on(orbit, (qc_kernel){"orbit", "linear_int8", .run = run_loosely}));
    ck_assert(passes_on(orbit, (qc_kernel){"orbit", "gemm_lut", .run = run_reference}));
    const char *act_order = "tests/checkpoint/data/gptq-4bit-actorder";
    ck_assert(passes_on(act_order, (qc_kernel){"gptq", "dequantize", .run = run_reference}));
    ck_assert(!passes_on(
        act_order,
        (qc_kernel){"gptq", "dequantize", {.act_order = QC_NEVER}, .run = run_reference}));
}
END_TEST

/* A kernel that declares its rule need not read the call's. */
static void read_as_v1(qc_call *call, const qc_call *given) {
    (void)given;
    qc_set_text(call, "zero_rule", "v1_wrap");
}

static void read_as_v2(qc_call *call, const qc_call *given) {
    (void)given;
    qc_set_text(call, "zero_rule", "v2");
}

START_TEST(a_layer_gets_the_zero_rule_that_the_kernel_declares) {
    tampering as_v1 = {read_as_v1};
    tampering as_v2 = {read_as_v2};
    ck_assert(
        passes_on("tests/checkpoint/data/gptq-4bit-g32",
                  (qc_kernel){"gptq_v2", "dequantize", .run = run_tampered, .context = &as_v2}));
    ck_assert(passes_on("tests/checkpoint/data/gptq-v2-mixed",
                        (qc_kernel){"gptq", "dequantize", .run = run_tampered, .context = &as_v1}));
}
END_TEST

/* As when a report's replay line is given another checkpoint. */
START_TEST(a_case_that_does_not_fit_its_layer_is_refused) {
    qc_error error;
    qc_checkpoint *model = NULL;
    const char *path = source_path("tests/checkpoint/data/orbit-w4a4");
    ASSERT_OK(qc_checkpoint_open(path, &model, &error));
    for (size_t i = 0; qc_checkpoint_layer_at(model, i); i++) {
        char name[CASE_NAME_SIZE];
        snprintf(name, sizeof name, "orbit.gemm_lut/0/realistic/1x512x512/layer%zu/f32", i + 1);
        qc_kernel kernel = {"orbit", "gemm_lut", .run = run_reference};
        qc_backend backend = {QC_ABI_VERSION, "test", "cpu", &kernel, 1};
        qc_verify_options options = {.backend = &backend, .checkpoint = path, .only_case = name};
        qc_report *report = NULL;
        ASSERT_STATUS(qc_verify(&options, &report, &error), QC_ERROR_VALUE);
        ASSERT_CONTAINS(error.message, "give the checkpoint");
    }
    qc_checkpoint_close(model);
}
END_TEST

int main(void) {
    return RUN_TESTS(every_operation_but_set_up_has_a_suite,
                     the_oracles_of_products_agree_with_the_reference,
                     a_stranger_may_round_otherwise_but_a_complete_kernel_may_not,
                     the_allowance_does_not_cover_a_norm_that_is_off_by_16_steps,
                     only_a_complete_kernel_has_to_refuse,
                     a_description_is_enough_to_check_every_output_of_every_codec,
                     cases_keep_to_a_narrow_contract, a_case_out_of_range_does_not_exist,
                     golden_vectors_get_the_same_allowance, a_checkpoint_lends_its_layers,
                     a_layer_gets_the_zero_rule_that_the_kernel_declares,
                     a_case_that_does_not_fit_its_layer_is_refused);
}
