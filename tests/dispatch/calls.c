/* Planning, choosing a kernel, staging and prepared weights. */
#include "dispatch/modules.h"
#include "formats/format.h"
#include "tests/support/tensors.h"

/* y = x * (1, 2, ..., 7, -8) * 0.5, for two rows of x. */
static qc_call small_product(void) {
    static uint32_t q_weight = 0x87654321;
    static float scale = 0.5f;
    qc_tensor x = zero_matrix(QC_F32, 2, 8);
    tensor_set_float(&x, 1, 1);
    tensor_set_float(&x, 15, 1);
    qc_call call = with_input((qc_call){.format = "sym4", .op = "gemm"}, "x", x);
    qc_set_input(&call, "q_weight", matrix_view(&q_weight, QC_I32, 1, 1));
    qc_set_input(&call, "scales", matrix_view(&scale, QC_F32, 1, 1));
    return with_int(call, "group_size", 8);
}

static qc_call planned(qc_call call) {
    qc_error error;
    ASSERT_OK(qc_plan(&call, &error));
    return call;
}

START_TEST(planning_names_what_is_wrong) {
    qc_call call = small_product();
    ASSERT_REFUSED(with_int(call, "groupsize", 8), QC_ERROR_VALUE,
                   "no parameter 'groupsize'; it takes group_size");
    ASSERT_REFUSED(with_text(call, "group_size", "8"), QC_ERROR_VALUE, "must be a whole number");
    ASSERT_REFUSED(with_input(call, "weight", zero_vector(QC_F32, 1)), QC_ERROR_VALUE,
                   "no input 'weight'; it takes x, q_weight, scales");
    ASSERT_REFUSED(with_input(call, "scales", (qc_tensor){0}), QC_ERROR_VALUE, "scales is missing");
    ASSERT_REFUSED(with_input(call, "x", matrix_view(NULL, QC_F32, 1, 8)), QC_ERROR_VALUE,
                   "data of x is NULL");
    ASSERT_REFUSED(with_input(call, "x", matrix_view(NULL, QC_F32, -1, 8)), QC_ERROR_SHAPE,
                   "x: the shape [-1, 8]");
    ASSERT_REFUSED(((qc_call){.format = "orbit", .op = "codebook"}), QC_ERROR_VALUE,
                   "dim is missing");
    ASSERT_REFUSED((qc_call){0}, QC_ERROR_VALUE, "unknown format ''");
    qc_tensor strided = *qc_input(&call, "x");
    strided.row_stride = 7;
    ASSERT_REFUSED(with_input(call, "x", strided), QC_ERROR_SHAPE, "row stride of 7");
    ASSERT_REFUSED(with_input(call, "scales", strided), QC_ERROR_SHAPE, "only a product's x");
}
END_TEST

static qc_call gptq_product(const char *format, qc_dtype scale_dtype) {
    qc_call call =
        with_input((qc_call){.format = format, .op = "gemm"}, "x", zero_matrix(QC_F16, 1, 64));
    qc_set_input(&call, "qweight", zero_matrix(QC_I32, 8, 8));
    qc_set_input(&call, "qzeros", zero_matrix(QC_I32, 1, 1));
    qc_set_input(&call, "scales", zero_matrix(scale_dtype, 1, 8));
    return planned(with_int(call, "group_size", -1));
}

START_TEST(gptq_v2_is_gptq_with_another_default) {
    qc_call call = gptq_product("gptq_v2", QC_F16);
    ck_assert_str_eq(call.format, "gptq");
    call = planned(call);
    ck_assert_str_eq(qc_parameter(&call, "zero_rule")->text, "v2");
    ck_assert_int_eq(call.group_size, 64);
}
END_TEST

START_TEST(a_contract_decides_which_calls_a_kernel_takes) {
    static const struct {
        const char *format;
        qc_contract contract;
        qc_dtype scale_dtype;
        bool takes;
    } rows[] = {
        {"gptq", {0}, QC_F16, true},
        {"gptq_v2", {0}, QC_F16, false},
        {"gptq_v2", {.zero_rule = "v1_wrap"}, QC_F16, true},
        {"dashq", {0}, QC_F16, false},
        {"gptq", {.bits = QC_BIT(8)}, QC_F16, false},
        {"gptq", {.dtypes = QC_BIT(QC_BF16)}, QC_F16, false},
        {"gptq", {.group_sizes = {32, 128}}, QC_F16, false},
        {"gptq", {.group_sizes = {32, -1}}, QC_F16, true},
        {"gptq", {.bias = QC_ALWAYS}, QC_F16, false},
        {"gptq", {.bias = QC_NEVER}, QC_F16, true},
        {"gptq", {0}, QC_F32, false},
        {"gptq", {.scale_dtype = QC_F32}, QC_F32, true},
        {"gptq_v2", {.complete = true}, QC_F32, true},
    };
    for (size_t i = 0; i < LENGTH(rows); i++) {
        qc_kernel kernel = {rows[i].format, "gemm", rows[i].contract};
        qc_call call = gptq_product("gptq", rows[i].scale_dtype);
        ck_assert_msg(qc_kernel_takes(&kernel, &call) == rows[i].takes, "row %zu", i);
    }
}
END_TEST

/* Needs aligned, contiguous tensors and a zeroed workspace, and otherwise runs the reference. */
static qc_status fussy_run(const qc_call *call, qc_error *error) {
    ck_assert_int_eq(qc_input(call, "x")->row_stride, 0);
    ck_assert_uint_eq((uintptr_t)qc_input(call, "x")->data % 16, 0);
    ck_assert_int_eq(*(int64_t *)call->workspace, 0);
    *(int64_t *)call->workspace = -1;
    return qc_kernel_find(qc_reference(), call)->run(call, error);
}

static size_t eight_bytes(const qc_call *call) {
    (void)call;
    return 8;
}

static bool up_to_two_rows(const qc_call *call) {
    return call->m <= 2;
}

static const qc_kernel fussy_kernel = {"sym4",
                                       "gemm",
                                       {.zeroed_workspace = true},
                                       .supports = up_to_two_rows,
                                       .workspace_bytes = eight_bytes,
                                       .run = fussy_run};
static const qc_backend fussy = {QC_ABI_VERSION, "fussy", "cpu", &fussy_kernel, 1};

START_TEST(run_copies_what_a_kernel_cannot_read_in_place) {
    qc_tensor x = matrix_view((float *)zero_vector(QC_F32, 32).data + 1, QC_F32, 2, 8);
    x.row_stride = 9;
    tensor_set_float(&x, 1, 1);
    tensor_set_float(&x, 16, 1);
    qc_call call = with_input(small_product(), "x", x);
    qc_route route;
    qc_error error;
    ASSERT_OK(qc_run(&fussy, &call, &route, &error));
    ck_assert_str_eq(route.backend, "fussy");
    const float *y = qc_output(&call, "y")->data;
    ck_assert(y[0] == 1 && y[1] == -4);
    qc_free_outputs(&call);
}
END_TEST

START_TEST(only_run_falls_back_to_the_reference_and_it_says_so) {
    qc_call call = with_input(small_product(), "x", zero_matrix(QC_F32, 3, 8));
    qc_route route;
    qc_error error;
    qc_prepared *prepared = NULL;
    ASSERT_STATUS(qc_run_kernel(&fussy, &fussy_kernel, NULL, &call, NULL, &error),
                  QC_ERROR_UNSUPPORTED);
    ASSERT_STATUS(qc_prepare(&fussy, NULL, &call, &prepared, &error), QC_ERROR_UNSUPPORTED);
    ASSERT_OK(qc_run(&fussy, &call, &route, &error));
    ck_assert_str_eq(route.backend, "reference");
    qc_free_outputs(&call);
}
END_TEST

START_TEST(run_passes_over_a_kernel_that_needs_promises_about_the_data) {
    const qc_contract contracts[] = {
        {.symmetric = QC_ALWAYS}, {.act_order = QC_NEVER}, {.unpacked_codes = true}};
    for (size_t i = 0; i < LENGTH(contracts); i++) {
        qc_call call = gptq_product("gptq", QC_F16);
        qc_kernel kernel = {"gptq", "gemm", contracts[i],
                            .run = qc_kernel_find(qc_reference(), &call)->run};
        qc_backend backend = {QC_ABI_VERSION, "narrow", "cpu", &kernel, 1};
        qc_route route;
        qc_error error;
        ck_assert(qc_kernel_takes(&kernel, &call));
        ASSERT_OK(qc_run(&backend, &call, &route, &error));
        ck_assert_str_eq(route.backend, "reference");
        qc_free_outputs(&call);
    }
}
END_TEST

START_TEST(data_outside_a_contract_never_reaches_the_kernel) {
    /* Two groups of 32, whose zero points are all stored as 7 and so are 8. */
    qc_call plain = with_int(gptq_product("gptq", QC_F16), "group_size", 32);
    qc_tensor qzeros = zero_matrix(QC_I32, 2, 1);
    memset(qzeros.data, 0x77, qc_tensor_bytes(&qzeros));
    qc_set_input(&plain, "qzeros", qzeros);
    qc_set_input(&plain, "scales", zero_matrix(QC_F16, 2, 8));
    qc_call shuffled = with_input(plain, "g_idx", zero_vector(QC_I32, 64));
    const struct {
        qc_contract contract;
        qc_call inside, outside;
        const char *part;
    } rows[] = {
        {{.symmetric = QC_ALWAYS},
         plain,
         with_input(plain, "qzeros", zero_matrix(QC_I32, 2, 1)),
         "symmetric"},
        {{.act_order = QC_NEVER}, plain, shuffled, "without act-order"},
        {{.act_order = QC_ALWAYS}, shuffled, plain, "g_idx"},
        {{.unpacked_codes = true},
         with_input(plain, "q", zero_matrix(QC_U8, 8, 64)),
         plain,
         "unpacked"},
    };
    for (size_t i = 0; i < LENGTH(rows); i++) {
        qc_call inside = planned(rows[i].inside);
        qc_call outside = rows[i].outside;
        qc_kernel kernel = {"gptq", "gemm", rows[i].contract,
                            .run = qc_kernel_find(qc_reference(), &inside)->run};
        qc_backend backend = {QC_ABI_VERSION, "narrow", "cpu", &kernel, 1};
        qc_prepared *prepared = NULL;
        qc_error error;
        ASSERT_STATUS(qc_prepare(&backend, NULL, &outside, &prepared, &error),
                      QC_ERROR_UNSUPPORTED);
        ASSERT_CONTAINS(error.message, rows[i].part);
        ASSERT_STATUS(qc_run_kernel(&backend, &kernel, NULL, &outside, NULL, &error),
                      QC_ERROR_UNSUPPORTED);
        ASSERT_OK(qc_prepare(&backend, NULL, &inside, &prepared, &error));
        qc_prepared_free(prepared);
    }
}
END_TEST

START_TEST(a_prepared_call_refuses_a_bias_or_a_parameter_that_it_would_ignore) {
    qc_call bare = small_product();
    bare.op = "linear";
    qc_call biased = with_input(bare, "bias", zero_vector(QC_F32, 1));
    qc_call only_x = with_input((qc_call){0}, "x", *qc_input(&bare, "x"));
    qc_prepared *with_bias = NULL;
    qc_prepared *without = NULL;
    size_t bytes = 0;
    qc_error error;
    ASSERT_OK(qc_prepare(qc_reference(), NULL, &biased, &with_bias, &error));
    ASSERT_OK(qc_prepare(qc_reference(), NULL, &bare, &without, &error));

    qc_call call = biased;
    ASSERT_STATUS(qc_prepared_plan(without, &call, &bytes, NULL, &error), QC_ERROR_VALUE);
    ASSERT_CONTAINS(error.message, "bias cannot change");
    call = with_input(only_x, "bias", zero_vector(QC_F32, 1));
    ASSERT_STATUS(qc_prepared_plan(with_bias, &call, &bytes, NULL, &error), QC_ERROR_VALUE);
    call = with_int(only_x, "group_size", 4);
    ASSERT_STATUS(qc_prepared_plan(without, &call, &bytes, NULL, &error), QC_ERROR_VALUE);

    /* The call that was prepared will do, and then serves one layer after another. */
    call = biased;
    ASSERT_OK(qc_prepared_plan(with_bias, &call, &bytes, NULL, &error));
    ASSERT_OK(qc_prepared_plan(without, &call, &bytes, NULL, &error));
    ck_assert(!tensor_present(qc_input(&call, "bias")));
    char name[] = "bias"; /* linked statically, a literal could be the library's own */
    qc_set_input(&call, name, zero_vector(QC_F32, 1));
    ASSERT_STATUS(qc_prepared_plan(without, &call, &bytes, NULL, &error), QC_ERROR_VALUE);
    qc_prepared_free(with_bias);
    qc_prepared_free(without);
}
END_TEST

static qc_status flag_refusal(const qc_call *call, qc_error *error) {
    (void)error;
    *call->refused = 1;
    return QC_OK;
}

START_TEST(a_flagged_refusal_gets_the_references_message) {
    qc_kernel kernel = {"sym4", "quantize", .run = flag_refusal};
    qc_backend backend = {QC_ABI_VERSION, "flagging", "cpu", &kernel, 1};
    qc_tensor weight = zero_matrix(QC_F32, 1, 128);
    qc_call call = with_input((qc_call){.format = "sym4", .op = "quantize"}, "weight", weight);
    qc_error error;
    ASSERT_STATUS(qc_run(&backend, &call, NULL, &error), QC_ERROR_VALUE);
    ASSERT_CONTAINS(error.message, "the kernel refused");
    ck_assert_ptr_null(qc_output(&call, "scales")->data);
    tensor_set_float(&weight, 7, NAN);
    ASSERT_STATUS(qc_run(&backend, &call, NULL, &error), QC_ERROR_VALUE);
    ASSERT_CONTAINS(error.message, "weight[0, 7] is NaN");
}
END_TEST

START_TEST(prepared_weights_outlive_their_source_and_misuse_is_refused) {
    float scale = 0.5f;
    qc_call weights = with_input(small_product(), "scales", matrix_view(&scale, QC_F32, 1, 1));
    qc_prepared *prepared = NULL;
    qc_error error;
    ASSERT_OK(qc_prepare(&fussy, NULL, &weights, &prepared, &error));
    scale = NAN;

    qc_tensor x = *qc_input(&weights, "x");
    qc_call call = with_input((qc_call){0}, "x", x);
    size_t bytes = 0;
    ASSERT_STATUS(qc_prepared_run(prepared, &call, &error), QC_ERROR_STATE);
    ASSERT_OK(qc_prepared_plan(prepared, &call, &bytes, NULL, &error));
    ASSERT_STATUS(qc_prepared_run(prepared, &call, &error), QC_ERROR_VALUE);
    float *y = zero_vector(QC_F32, 4).data;
    qc_set_output_data(&call, "y", y + 1);
    ASSERT_STATUS(qc_prepared_run(prepared, &call, &error), QC_ERROR_VALUE);
    ASSERT_CONTAINS(error.message, "less aligned");
    qc_set_output_data(&call, "y", y);
    ASSERT_STATUS(qc_prepared_run(prepared, &call, &error), QC_ERROR_STATE);
    call.workspace = zero_vector(QC_U8, (int64_t)bytes).data;
    ASSERT_OK(qc_prepared_run(prepared, &call, &error));
    ASSERT_OK(qc_prepared_run(prepared, &call, &error));
    ck_assert(y[0] == 1 && y[1] == -4);

    x.row_stride = 12;
    qc_set_input(&call, "x", x);
    ASSERT_STATUS(qc_prepared_plan(prepared, &call, &bytes, NULL, &error), QC_ERROR_UNSUPPORTED);
    qc_set_input(&call, "x", zero_matrix(QC_F32, 3, 8));
    ASSERT_STATUS(qc_prepared_plan(prepared, &call, &bytes, NULL, &error), QC_ERROR_UNSUPPORTED);
    qc_prepared_free(prepared);
}
END_TEST

static qc_status prepare_nothing(const qc_call *call, void **state, qc_error *error) {
    (void)call, (void)state, (void)error;
    return QC_OK;
}

START_TEST(a_plugins_state_serves_only_the_type_that_it_was_made_for) {
    qc_kernel kernel = {"sym4", "linear", .prepare = prepare_nothing, .run = fussy_run};
    qc_backend backend = {QC_ABI_VERSION, "stateful", "cpu", &kernel, 1};
    qc_call call = small_product();
    call.op = "linear";
    qc_prepared *prepared = NULL;
    size_t bytes = 0;
    qc_error error;
    ASSERT_OK(qc_prepare(&backend, NULL, &call, &prepared, &error));
    ASSERT_OK(qc_prepared_plan(prepared, &call, &bytes, NULL, &error));
    qc_set_input(&call, "x", zero_matrix(QC_F16, 2, 8));
    ASSERT_STATUS(qc_prepared_plan(prepared, &call, &bytes, NULL, &error), QC_ERROR_UNSUPPORTED);
    qc_prepared_free(prepared);
}
END_TEST

START_TEST(a_prepared_call_checks_tables_that_come_with_it) {
    qc_call call = with_input((qc_call){.format = "gptq", .op = "dequantize"}, "g_idx",
                              zero_vector(QC_I32, 64));
    qc_set_input(&call, "qweight", zero_matrix(QC_I32, 8, 8));
    qc_set_input(&call, "qzeros", zero_matrix(QC_I32, 1, 1));
    qc_set_input(&call, "scales", zero_matrix(QC_F16, 1, 8));
    qc_prepared *prepared = NULL;
    size_t bytes = 0;
    qc_error error;
    ASSERT_OK(qc_prepare(qc_reference(), NULL, &call, &prepared, &error));
    ASSERT_OK(qc_prepared_plan(prepared, &call, &bytes, NULL, &error));
    qc_set_output_data(&call, "weight", zero_matrix(QC_F16, 8, 64).data);
    ASSERT_OK(qc_prepared_run(prepared, &call, &error));
    ((int32_t *)qc_input(&call, "g_idx")->data)[5] = 1;
    ASSERT_STATUS(qc_prepared_run(prepared, &call, &error), QC_ERROR_VALUE);
    ASSERT_CONTAINS(error.message, "g_idx[5] is 1");
    qc_prepared_free(prepared);
}
END_TEST

START_TEST(a_wrong_table_is_refused_with_the_remedy) {
    static const struct {
        qc_kernel kernel;
        const char *part;
    } rows[] = {
        {{"int5", "gemm", .run = fussy_run}, "kernels[0]: unknown format 'int5'"},
        {{"sym4", NULL, .run = fussy_run}, "unknown operation ''"},
        {{"sym4", "gemm"}, "run is NULL"},
        {{"sym4", "gemm", {.bits = 4}, .run = fussy_run}, "QC_BIT(4)"},
        {{"sym4", "gemm", {.dtypes = QC_F16}, .run = fussy_run}, "QC_BIT(QC_F16)"},
        {{"sym4", "gemm", {.accumulate = QC_I8}, .run = fussy_run}, "accumulate"},
        {{"sym4", "gemm", {.alignment = 12}, .run = fussy_run}, "power of two"},
        {{"gptq", "gemm", {.zero_rule = "v1"}, .run = fussy_run}, "v1_wrap v1_add v1_word v2"},
        {{"sym4", "gemm", {.zero_rule = "v2"}, .run = fussy_run}, "sym4 has no zero_rule"},
        {{"gptq", "gemm", {.scale_rule = "divide"}, .run = fussy_run}, "gptq has no scale_rule"},
        {{"dashq", "gemm", {.act_order = QC_ALWAYS}, .run = fussy_run}, "dashq has no act_order"},
        {{"sym4", "quantize", {.scale_rule = "x"}, .run = fussy_run}, "divide reciprocal"},
    };
    qc_error error;
    for (size_t i = 0; i < LENGTH(rows); i++) {
        qc_backend backend = {QC_ABI_VERSION, "wrong", "cpu", &rows[i].kernel, 1};
        ASSERT_STATUS(backend_validate(&backend, &error), QC_ERROR_VALUE);
        ASSERT_CONTAINS(error.message, rows[i].part);
    }
    ASSERT_STATUS(backend_validate(NULL, &error), QC_ERROR_VALUE);
    ASSERT_STATUS(backend_validate(&(qc_backend){QC_ABI_VERSION}, &error), QC_ERROR_VALUE);
    ASSERT_STATUS(backend_validate(&(qc_backend){QC_ABI_VERSION + 1}, &error),
                  QC_ERROR_UNSUPPORTED);
    const qc_device *device = NULL;
    ASSERT_STATUS(qc_device_open("tpu", &device, &error), QC_ERROR_VALUE);
}
END_TEST

static bool has_own_kernel(const qc_backend *backend, const qc_kernel *reference) {
    bool found = false;
    for (const qc_kernel *k = backend->kernels; k < backend->kernels + backend->kernel_count; k++) {
        found |= strcmp(k->format, reference->format) == 0 && strcmp(k->op, reference->op) == 0 &&
                 k->run != reference->run;
    }
    return found;
}

/* A description gives a format its products and `dequantize`. Its other codecs are written by hand,
 * and the formats that the speed tables cover must keep theirs. */
static bool has_tuned_codecs(const char *format) {
    return !format_is_groupwise(format_find(format)) || strcmp(format, "sym4") == 0 ||
           strcmp(format, "gptq") == 0 || strcmp(format, "dashq") == 0;
}

START_TEST(every_fast_backend_has_each_product_and_the_tuned_codecs) {
    for (size_t b = 1; qc_backend_name_at(b); b++) {
        const qc_backend *backend = NULL;
        if (qc_backend_open(qc_backend_name_at(b), &backend, NULL) != QC_OK) {
            continue;
        }
        for (size_t r = 0; r < qc_reference()->kernel_count; r++) {
            const qc_kernel *wanted = &qc_reference()->kernels[r];
            const qc_op_info *op = NULL;
            ck_assert_int_eq(qc_op_find(wanted->format, wanted->op, &op, NULL), QC_OK);
            bool found = has_own_kernel(backend, wanted);
            if (op->kind != QC_OP_EXACT || strcmp(op->name, "dequantize") == 0 ||
                has_tuned_codecs(wanted->format)) {
                ck_assert_msg(found == (op->kind != QC_OP_SETUP), "%s: %s %s", backend->name,
                              wanted->format, wanted->op);
            }
        }
    }
}
END_TEST

int main(void) {
    return RUN_TESTS(planning_names_what_is_wrong, gptq_v2_is_gptq_with_another_default,
                     a_contract_decides_which_calls_a_kernel_takes,
                     run_copies_what_a_kernel_cannot_read_in_place,
                     only_run_falls_back_to_the_reference_and_it_says_so,
                     run_passes_over_a_kernel_that_needs_promises_about_the_data,
                     data_outside_a_contract_never_reaches_the_kernel,
                     a_plugins_state_serves_only_the_type_that_it_was_made_for,
                     a_prepared_call_refuses_a_bias_or_a_parameter_that_it_would_ignore,
                     a_flagged_refusal_gets_the_references_message,
                     prepared_weights_outlive_their_source_and_misuse_is_refused,
                     a_prepared_call_checks_tables_that_come_with_it,
                     a_wrong_table_is_refused_with_the_remedy,
                     every_fast_backend_has_each_product_and_the_tuned_codecs);
}
