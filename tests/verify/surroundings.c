/* Memory, state and stream checks: each catches its fault, and passes a kernel without it. */
#include "base/status.h"
#include "tests/support/tensors.h"
#include "tests/verify/product.h"
#include "tests/verify/queue_device.h"
#include "verify/kernel_run.h"

#include <quantcheck/ops.h>
#include <stdlib.h>

static qc_status sound(const qc_call *call, qc_error *error) {
    (void)error;
    queue_launch(call->stream, sym4_product, call);
    return QC_OK;
}

static float *y_of(const qc_call *call) {
    return qc_output(call, "y")->data;
}

static qc_error last_message;

static const char *shape = "3x8x16";

/* `suffix` is the end of a case's name. */
static verdict verdict_on(qc_kernel kernel, const char *suffix) {
    kernel.format = "sym4";
    kernel.op = "gemm";
    qc_backend backend = {QC_ABI_VERSION, "test", "cuda", &kernel, 1};
    qc_verify_options options = {.backend = &backend, .device = queue_device()};
    qc_error error;
    qc_error name;
    subject *s = NULL;
    target t;
    check_case c;
    attempt a;
    ASSERT_OK(subject_open(&options, &s, &error));
    ck_assert(target_for(s, 0, &options, &t));
    qc_describe(&name, "sym4.gemm/0/sparse-x/%s/b4/g8/f32%s", shape, suffix);
    ASSERT_OK(case_parse(&t, name.message, &c, &error));
    ASSERT_OK(attempt_run(&t, &c, &a, &error));
    last_message = a.outcome.message;
    attempt_free(&a);
    subject_close(s);
    ck_assert_int_eq(queue_device_blocks(), 0);
    return a.outcome.verdict;
}

#define EXPECT(suffix, expected, ...)                                                              \
    ck_assert_str_eq(verdict_name(verdict_on((qc_kernel){__VA_ARGS__}, suffix)), expected)

START_TEST(a_sound_kernel_passes_in_all_surroundings) {
    static const char *const suffixes[] = {
        "",       "/repeat",  "/repeat-400", "/new-weights", "/stream", "/after-large",
        "/graph", "/strided", "/guard-end"};
    for (size_t i = 0; i < LENGTH(suffixes); i++) {
        EXPECT(suffixes[i], "passed", .run = sound);
    }
}
END_TEST

static qc_status writes_past_y(const qc_call *call, qc_error *error) {
    y_of(call)[call->m * call->n] = 0;
    return sound(call, error);
}

static qc_status writes_before_y(const qc_call *call, qc_error *error) {
    y_of(call)[-2] = 0;
    return sound(call, error);
}

static qc_status changes_scales(const qc_call *call, qc_error *error) {
    qc_status status = sound(call, error);
    ((float *)qc_input(call, "scales")->data)[5] = 3;
    return status;
}

START_TEST(stray_writes_are_located) {
    EXPECT("", "out-of-bounds", .run = writes_past_y);
    ASSERT_CONTAINS(last_message.message, "past the end of y, at byte 96 of its 96");
    EXPECT("", "out-of-bounds", .run = writes_before_y);
    ASSERT_CONTAINS(last_message.message, "8 bytes before the start of y");
    EXPECT("", "input-changed", .run = changes_scales);
    ASSERT_CONTAINS(last_message.message, "scales, first at element 5");
}
END_TEST

START_TEST(a_changed_input_is_not_taken_for_a_race) {
    EXPECT("/repeat", "input-changed", .run = changes_scales);
}
END_TEST

static qc_status changes_scales_and_declines(const qc_call *call, qc_error *error) {
    changes_scales(call, error);
    return QC_FAIL(error, QC_ERROR_UNSUPPORTED, "not for me");
}

static qc_status writes_past_y_and_refuses(const qc_call *call, qc_error *error) {
    *call->refused = 1;
    return writes_past_y(call, error);
}

START_TEST(declining_or_refusing_excuses_no_damage) {
    EXPECT("", "input-changed", .run = changes_scales_and_declines);
    ASSERT_CONTAINS(last_message.message, "element 5, in a call that it declined: not for me");
    EXPECT("", "out-of-bounds", .run = writes_past_y_and_refuses);
}
END_TEST

START_TEST(so_they_are_in_tensors_too_large_for_the_arena) {
    shape = "600x600x8";
    EXPECT("", "passed", .run = sound);
    EXPECT("", "out-of-bounds", .run = writes_past_y);
}
END_TEST

static qc_status needs_32_bytes(const qc_call *call, qc_error *error) {
    return (uintptr_t)qc_input(call, "x")->data % 32 ? QC_FAIL(error, QC_ERROR_VALUE, "misaligned")
                                                     : sound(call, error);
}

START_TEST(tensors_get_no_more_alignment_than_declared) {
    EXPECT("", "error", .run = needs_32_bytes);
    EXPECT("", "passed", .run = needs_32_bytes, .contract.alignment = 32);
}
END_TEST

static size_t one_float(const qc_call *call) {
    (void)call;
    return sizeof(float);
}

static qc_status trusts_its_workspace(const qc_call *call, qc_error *error) {
    qc_status status = sound(call, error);
    y_of(call)[0] += *(float *)call->workspace;
    *(float *)call->workspace = 1;
    return status;
}

START_TEST(the_workspace_is_dirty_unless_declared_otherwise) {
    EXPECT("", "wrong", .run = trusts_its_workspace, .workspace_bytes = one_float);
    EXPECT("/after-large", "passed", .run = trusts_its_workspace, .workspace_bytes = one_float,
           .contract.zeroed_workspace = true);
}
END_TEST

static qc_status ignores_strides(const qc_call *call, qc_error *error) {
    qc_call dense = with_input(*call, "x", matrix_view(qc_input(call, "x")->data, QC_F32, 3, 16));
    return sound(&dense, error);
}

static qc_status refuses(const qc_call *call, qc_error *error) {
    (void)call;
    return QC_FAIL(error, QC_ERROR_SHAPE, "x must be contiguous");
}

START_TEST(an_undeclared_stride_may_be_refused_but_not_ignored) {
    EXPECT("/strided", "wrong", .run = ignores_strides);
    EXPECT("/strided", "declined", .run = refuses);
    EXPECT("/strided", "error", .run = refuses, .contract.strided = true);
}
END_TEST

static qc_status wrong_now_and_then(const qc_call *call, qc_error *error) {
    static int calls;
    qc_status status = sound(call, error);
    y_of(call)[1] += ++calls % 300 == 0 ? 1.0f : 0.0f;
    return status;
}

START_TEST(a_rare_race_shows_in_the_400_repeats) {
    EXPECT("/repeat", "passed", .run = wrong_now_and_then);
    EXPECT("/repeat-400", "unrepeatable", .run = wrong_now_and_then);
    ASSERT_CONTAINS(last_message.message, "call 297");
    EXPECT("/repeat-400", "wrong", .run = wrong_now_and_then, .contract.nondeterministic = true);
}
END_TEST

static qc_status caches_by_address(const qc_call *call, qc_error *error) {
    static const void *address;
    static uint32_t words[16];
    const qc_tensor *weight = qc_input(call, "q_weight");
    if (weight->data != address) {
        address = weight->data;
        memcpy(words, address, sizeof words);
    }
    qc_call cached = with_input(*call, "q_weight", matrix_view(words, QC_I32, 8, 2));
    return sound(&cached, error);
}

START_TEST(stale_weights_show) {
    EXPECT("/new-weights", "wrong", .run = caches_by_address);
}
END_TEST

static qc_status copy_weights(const qc_call *call, void **state, qc_error *error) {
    ck_assert_ptr_null(qc_input(call, "x")->data);
    qc_tensor *copies = calloc(2, sizeof *copies);
    *state = copies;
    TRY(qc_tensor_convert(qc_input(call, "q_weight"), QC_I32, &copies[0], error));
    return qc_tensor_convert(qc_input(call, "scales"), QC_F32, &copies[1], error);
}

static void free_weights(void *state) {
    qc_tensor_free(state);
    qc_tensor_free((qc_tensor *)state + 1);
    free(state);
}

static qc_status uses_its_copies(const qc_call *call, qc_error *error) {
    const qc_tensor *copies = call->state;
    qc_call own = with_input(with_input(*call, "q_weight", copies[0]), "scales", copies[1]);
    return sound(&own, error);
}

START_TEST(a_claim_to_own_the_weights_is_tested) {
    EXPECT("/new-weights", "passed", .run = uses_its_copies, .prepare = copy_weights,
           .release = free_weights, .contract.owns_weights = true);
    EXPECT("", "wrong", .run = sound, .prepare = copy_weights, .release = free_weights,
           .contract.owns_weights = true);
}
END_TEST

static qc_status remembers_more_rows(const qc_call *call, qc_error *error) {
    static int64_t most_rows;
    qc_status status = sound(call, error);
    y_of(call)[0] += call->m < most_rows ? 1.0f : 0.0f;
    most_rows = call->m;
    return status;
}

START_TEST(what_a_large_call_leaves_behind_shows) {
    EXPECT("", "passed", .run = remembers_more_rows);
    EXPECT("/after-large", "wrong", .run = remembers_more_rows);
}
END_TEST

static qc_status remember_count(const qc_call *call, void **state, qc_error *error) {
    static int64_t count;
    (void)error;
    count = qc_parameter(call, "out_features")->integer;
    *state = &count;
    return QC_OK;
}

static qc_status needs_prepared_count(const qc_call *call, qc_error *error) {
    if (*(const int64_t *)call->state != qc_parameter(call, "out_features")->integer) {
        return QC_FAIL(error, QC_ERROR_STATE, "it was prepared with other parameters");
    }
    qc_call plain = *call;
    plain.state = NULL;
    TRY(qc_run(qc_reference(), &plain, NULL, error));
    const qc_tensor *weight = qc_output(&plain, "weight");
    memcpy(qc_output(call, "weight")->data, weight->data, qc_tensor_bytes(weight));
    qc_free_outputs(&plain);
    return QC_OK;
}

START_TEST(a_state_gets_only_the_parameters_that_it_was_prepared_with) {
    qc_kernel kernel = {"dashq", "dequantize", .prepare = remember_count,
                        .run = needs_prepared_count};
    qc_backend backend = {QC_ABI_VERSION, "test", "cpu", &kernel, 1};
    qc_verify_options options = {
        .backend = &backend,
        .only_case = "dashq.dequantize/0/codes/0x32x128/b3/g128/f16/after-large/seed0"};
    qc_report *report = NULL;
    qc_error error;
    ASSERT_OK(qc_verify(&options, &report, &error));
    ck_assert_int_eq(qc_report_tally(report).passed, 1);
    qc_report_free(report);
}
END_TEST

static qc_status uses_the_default_stream(const qc_call *call, qc_error *error) {
    (void)error;
    queue_launch(NULL, sym4_product, call);
    return QC_OK;
}

static qc_status waits(const qc_call *call, qc_error *error) {
    sound(call, error);
    return call->device->synchronize(call->device, call->stream, error);
}

START_TEST(work_must_stay_on_the_stream_and_in_the_graph) {
    EXPECT("", "passed", .run = uses_the_default_stream);
    EXPECT("/stream", "wrong", .run = uses_the_default_stream);
    EXPECT("/graph", "wrong", .run = uses_the_default_stream);
    EXPECT("/stream", "passed", .run = waits);
    EXPECT("/graph", "error", .run = waits);
}
END_TEST

static qc_status sets_the_flag(const qc_call *call, qc_error *error) {
    *call->refused = 1;
    return sound(call, error);
}

START_TEST(refusing_valid_data_is_an_error) {
    EXPECT("", "error", .run = sets_the_flag);
}
END_TEST

static qc_status multiplies_the_codes(const qc_call *call, qc_error *error) {
    (void)error;
    for (int64_t i = 0; i < call->m * call->n; i++) {
        double sum = 0;
        for (int64_t k = 0, first = i % call->n * call->k; k < call->k; k++) {
            sum += tensor_value(qc_input(call, "x"), i / call->n * call->k + k) *
                   tensor_value(qc_input(call, "q"), first + k) *
                   tensor_value(qc_input(call, "scales"), (first + k) / call->group_size);
        }
        y_of(call)[i] = (float)sum;
    }
    return QC_OK;
}

START_TEST(unpacked_codes_are_given_on_request) {
    EXPECT("/after-large", "passed", .run = multiplies_the_codes, .contract.unpacked_codes = true);
}
END_TEST

int main(void) {
    return RUN_TESTS(
        a_sound_kernel_passes_in_all_surroundings, stray_writes_are_located,
        a_changed_input_is_not_taken_for_a_race, declining_or_refusing_excuses_no_damage,
        so_they_are_in_tensors_too_large_for_the_arena, tensors_get_no_more_alignment_than_declared,
        the_workspace_is_dirty_unless_declared_otherwise,
        an_undeclared_stride_may_be_refused_but_not_ignored, a_rare_race_shows_in_the_400_repeats,
        stale_weights_show, a_claim_to_own_the_weights_is_tested,
        what_a_large_call_leaves_behind_shows,
        a_state_gets_only_the_parameters_that_it_was_prepared_with,
        work_must_stay_on_the_stream_and_in_the_graph, refusing_valid_data_is_an_error,
        unpacked_codes_are_given_on_request);
}
