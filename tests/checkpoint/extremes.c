/* Unusual weights are quantized as well as usual ones, and whatever is written can be read. */
#include "base/random.h"
#include "base/tensor.h"
#include "tests/checkpoint/sample.h"

#include <sys/stat.h>
#include <unistd.h>

enum {
    ROWS = 32,
    COLUMNS = 96,
    GROUP = 32
};

/* Saves "a.weight", uniform between `low` and `high`, as the checkpoint "in". */
static qc_tensor write_uniform(qc_dtype dtype, float low, float high) {
    rng generator = rng_seeded(test_seed(), 0);
    qc_argument weight = {"a.weight", matrix_view(NULL, dtype, ROWS, COLUMNS)};
    qc_error error;
    ASSERT_OK(qc_tensor_allocate(&weight.tensor, &error));
    for (int64_t i = 0; i < qc_tensor_count(&weight.tensor); i++) {
        float share = (float)rng_below(&generator, 1001) / 1000;
        tensor_set_float(&weight.tensor, i, low + (high - low) * share);
    }
    enter_scratch_folder();
    ck_assert_int_eq(mkdir("in", 0700), 0);
    ASSERT_OK(qc_safetensors_write("in/" MODEL, &weight, 1, NULL, 0, &error));
    return weight.tensor;
}

START_TEST(no_group_is_clipped) {
    static const qc_quantize_options cases[] = {
        {"gptq", .bits = 2}, {"gptq", .bits = 3},    {"gptq", .bits = 4},
        {"gptq", .bits = 8}, {"gptq_v2", .bits = 8}, {"gptq_v2", .bits = 8, .asymmetric = true},
        {"sym4", .bits = 4}, {"dashq", .bits = 5},   {"dashq", .bits = 8}};
    /* The last ones make scales of one or two of f16's least steps, or less. */
    static const struct {
        qc_dtype dtype;
        float low, high;
    } ranges[] = {{QC_F32, 0, 1},       {QC_F32, 0.5F, 0.5F},        {QC_F16, 0.25F, 1},
                  {QC_F32, -1, 0},      {QC_F16, -1.1e-5F, 1.1e-5F}, {QC_F16, -3e-6F, 3e-6F},
                  {QC_F16, 0, 2.2e-5F}, {QC_F16, -1.3e-6F, 1.3e-6F}};
    for (size_t r = 0; r < LENGTH(ranges); r++) {
        qc_tensor weight = write_uniform(ranges[r].dtype, ranges[r].low, ranges[r].high);
        for (size_t i = 0; i < LENGTH(cases); i++) {
            qc_quantize_options options = cases[i];
            options.group_size = GROUP;
            qc_conversion_free(quantize_input(options));
            dequantize_to_back((qc_dequantize_options){0}, NULL);
            qc_tensor back = tensor_in("back", "a.weight");
            /* A step of the coarsest grid that covers both signs, which f16 can only round up. */
            float largest = fmaxf(-ranges[r].low, ranges[r].high);
            float step = largest / (float)((1 << (options.bits - 1)) - 1) + 0x1p-24F;
            float allowed = ranges[r].high > 0.1F ? 0.6F * step : step;
            for (int64_t j = 0; j < qc_tensor_count(&weight); j++) {
                float lost = fabsf(tensor_float(&back, j) - tensor_float(&weight, j));
                ck_assert_msg(lost <= allowed, "range %zu, case %zu: %g > %g", r, i, lost, allowed);
            }
            qc_tensor_free(&back);
        }
        qc_tensor_free(&weight);
    }
}
END_TEST

START_TEST(usual_groups_keep_the_scales_of_the_operation) {
    qc_tensor weight = write_uniform(QC_BF16, -1, 1);
    qc_conversion_free(quantize_input((qc_quantize_options){"gptq", .bits = 8}));
    qc_call call = {.format = "gptq", .op = "quantize"};
    qc_error error;
    qc_set_int(&call, "bits", 8);
    qc_set_int(&call, "group_size", 128);
    qc_set_input(&call, "weight", weight);
    ASSERT_OK(qc_run(qc_reference(), &call, NULL, &error));
    qc_tensor scales = tensor_in("out", "a.scales");
    ck_assert_mem_eq(scales.data, qc_output(&call, "scales")->data, qc_tensor_bytes(&scales));
    qc_tensor_free(&scales);
    qc_tensor_free(&weight);
    qc_free_outputs(&call);
}
END_TEST

#define SOUND "a.weight F16 [8,128] ~;"

START_TEST(what_quantize_writes_has_no_error_and_dequantizes) {
    static const char *const formats[] = {"gptq", "gptq_v2", "sym4", "dashq", "orbit"};
    static const char *const inputs[] = {
        SOUND "skipped.weight F16 [8,128] 007e; skipped.bias F16 [8] 00fc",
        SOUND "norm.weight F16 [8] 007c; embed.weight F16 [2,8] 007e",
        SOUND "b.scale F16 [2,2] ~; c.zero F16 [2,2] ~",
        SOUND "b.weight F16 [8,128] ~; b.scales F16 [1,8] ~",
        SOUND "b.weight F16 [8,128] ~; b.zeros F16 [8] ~; b.bias F16 [8] ~",
        SOUND "b.weight F16 [8,128] ~; b.scale F16 [1] ~; b.bias F16 [8] ~",
        SOUND "b.weight F16 [8,128] fffbff7b",
        SOUND "b.weight F32 [8,128] 00000000ffff7f7f",
        SOUND "b.weight F16 [8,128] 00"};
    for (size_t i = 0; i < LENGTH(inputs) * LENGTH(formats); i++) {
        write_input(NULL, (edit[MAX_EDITS]){TENSORS(MODEL, inputs[i / LENGTH(formats)])});
        qc_quantize_options options = {formats[i % LENGTH(formats)],
                                       .skip = (const char *[]){"skipped"}, .skip_count = 1};
        qc_conversion *report = NULL;
        qc_checkpoint *written = NULL;
        qc_error error;
        ASSERT_OK(qc_checkpoint_quantize("in", &options, &(qc_destination){.path = "out"}, &report,
                                         &error));
        for (size_t j = 0; j < report->layer_count; j++) {
            ck_assert_msg(isfinite(report->layers[j].relative_error), "case %zu", i);
        }
        qc_conversion_free(report);
        ASSERT_OK(qc_checkpoint_inspect("out", &(qc_inspect_options){.thorough = true}, &written,
                                        &error));
        ck_assert_msg(qc_checkpoint_summarize(written).errors == 0, "case %zu", i);
        qc_checkpoint_close(written);
        ASSERT_OK(qc_checkpoint_dequantize("out", &(qc_dequantize_options){0},
                                           &(qc_destination){.path = "back"}, &report, &error));
        qc_conversion_free(report);
    }
}
END_TEST

START_TEST(a_name_with_a_nul_is_found_in_the_config_again) {
    static const char *const formats[] = {"gptq", "dashq", "orbit"};
    write_input(NULL, (edit[MAX_EDITS]){TENSORS(MODEL, SOUND "a\\u0000b.weight F16 [8,128] ~;"
                                                             "a\\\\u0000b.weight F16 [8,128] ~")});
    for (size_t i = 0; i < LENGTH(formats); i++) {
        qc_conversion_free(quantize_input((qc_quantize_options){.format = formats[i]}));
        dequantize_to_back((qc_dequantize_options){0}, NULL);
        ck_assert_double_lt(relative_distance("in", "back",
                                              "a\xc0\x80"
                                              "b.weight"),
                            0.2);
    }
}
END_TEST

START_TEST(a_weight_that_the_dtype_cannot_hold_is_refused) {
    write_input(NULL, (edit[MAX_EDITS]){TENSORS(MODEL, "a.weight F32 [8,8] 0000004f")});
    qc_conversion *report = NULL;
    qc_error error;
    ASSERT_STATUS(qc_checkpoint_dequantize("in", &(qc_dequantize_options){.dtype = QC_F16},
                                           &(qc_destination){.path = "out"}, &report, &error),
                  QC_ERROR_VALUE);
    ASSERT_CONTAINS(error.message, "a.weight has values too large for f16");
    ck_assert_int_ne(access("out", F_OK), 0);
}
END_TEST

#define GPTQ(codes) "a.qweight I32 [1,8] " codes "; a.qzeros I32 [1,1] 77; a.scales F16 [1,8] 003c"
#define BLANK(fixture, tensor)                                                                     \
    fixture, {                                                                                     \
        POKE(MODEL, tensor, "00*")                                                                 \
    }

START_TEST(layers_of_zeros_are_named_in_every_format) {
    static const char *const code = "zero-weights";
    static const char *const with_checksum = "zero-weights checksum";
    const verdict cases[] = {
        {BLANK("gptq-3bit", "model.layers.0.mlp.up_proj.qweight"), code, "up_proj.qweight"},
        {BLANK("sym4", "model.layers.0.mlp.up_proj.q_weight"), code, "up_proj.q_weight"},
        {BLANK("dashq-mixed", "model.layers.0.mlp.up_proj.W_q_packed"), code, "up_proj.W_q"},
        {BLANK("dense-bf16", "model.layers.0.mlp.up_proj.weight"), code, "up_proj.weight"},
        {BLANK("orbit-w4a4", "blocks.0.mlp.up.packed_weight_indices"), with_checksum, "mlp.up"},
        {NULL, {TENSORS(MODEL, GPTQ("88"))}, code, "decodes to zero"},
        {NULL, {TENSORS(MODEL, GPTQ("99"))}, "", NULL},
        {NULL, {TENSORS(MODEL, GPTQ("00")), POKE(MODEL, "a.qweight", "0001")}, "", NULL}};
    EXPECT_VERDICTS(cases);

    qc_tensor weight = write_uniform(QC_F32, 0, 0);
    tensor_set_float(&weight, qc_tensor_count(&weight) - 1, 1);
    qc_error error;
    ASSERT_OK(
        qc_safetensors_write("in/" MODEL, &(qc_argument){"a.weight", weight}, 1, NULL, 0, &error));
    qc_checkpoint_close(open_sound("in"));
    qc_tensor_free(&weight);
}
END_TEST

int main(void) {
    return RUN_TESTS(no_group_is_clipped, usual_groups_keep_the_scales_of_the_operation,
                     what_quantize_writes_has_no_error_and_dequantizes,
                     a_name_with_a_nul_is_found_in_the_config_again,
                     a_weight_that_the_dtype_cannot_hold_is_refused,
                     layers_of_zeros_are_named_in_every_format);
}
