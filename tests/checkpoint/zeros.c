/* Which rule GPTQ's zero points are read by, in everything that decodes them. */
#include "base/tensor.h"
#include "tests/checkpoint/sample.h"

#include <quantcheck/runtime.h>
#include <quantcheck/verify.h>

/* 4 bits, K = N = 8, one group. Every code is 9 and every scale 1, so row n of W is 9 - z[n]. */
#define LAYER(qzeros)                                                                              \
    TENSORS(MODEL, "a.qweight I32 [1,8] 99; a.scales F16 [1,8] 003c; a.qzeros I32 [1,1] " qzeros)
/* The zero points 3 5 0 7 2 9 4 6, as three writers store them. */
#define AS_V1_WRAP LAYER("426f8153")
#define AS_V1_WORD LAYER("425f8153")
#define AS_V2 LAYER("53709264")
#define ZEROS "35072946"

#define FIRST(text) WRITE("quantize_config.json", text)
#define SECOND(text) WRITE("quant_config.json", text)
#define EMBEDDED(text) WRITE("config.json", "{'quantization_config':" text "}")
#define V1 "{'checkpoint_format':'gptq'}"
#define V2 "{'checkpoint_format':'gptq_v2'}"
#define GPTQMODEL "{'meta':{'quantizer':['optimum:2','gptqmodel:7']}}"

typedef struct reading {
    edit edits[MAX_EDITS];
    const char *option;
    const char *codes; /* of inspect's problems */
    const char *zeros; /* a digit for each row, or NULL if decoding must be refused */
} reading;

static const reading readings[] = {
    {{AS_V2, FIRST(V2), EMBEDDED(V2)}, NULL, "", ZEROS},
    {{AS_V2, FIRST("{}"), EMBEDDED(V2)}, NULL, "configs-differ", ZEROS},
    {{AS_V2, FIRST(V2), EMBEDDED("{}")}, NULL, "configs-differ", ZEROS},
    {{AS_V2, FIRST("{'format':null}"), SECOND("{'FORMAT':'GPTQ_V2'}")},
     NULL,
     "configs-differ",
     ZEROS},
    {{AS_V2, WRITE("config.json",
                   "{'quantization_config':{},'text_config':{'quantization_config':" V2 "}}")},
     NULL,
     "configs-differ",
     ZEROS},
    {{AS_V1_WRAP, FIRST("{}"), EMBEDDED("{}")}, NULL, "ambiguous-zeros", ZEROS},

    {{AS_V2, FIRST(V1), EMBEDDED(V2)}, NULL, "labels-conflict", NULL},
    {{AS_V2, FIRST(V2), SECOND(V1)}, NULL, "labels-conflict", NULL},
    {{AS_V2, FIRST(V2), EMBEDDED("{'format':'marlin'}")}, NULL, "labels-conflict", NULL},
    {{AS_V2, FIRST(V1), EMBEDDED(V2)}, "gptq_v2", "label-overridden", ZEROS},

    {{AS_V2}, NULL, "unknown-convention", NULL},
    {{AS_V2, WRITE("config.json", "{'model_type':'llama'}")}, NULL, "unknown-convention", NULL},
    {{AS_V2}, "gptq_v2", "", ZEROS},
    {{AS_V1_WRAP}, "gptq", "ambiguous-zeros", ZEROS},
    {{LAYER("77")}, NULL, "", "88888888"},
    {{LAYER("88")}, NULL, "", "88888888"},
    {{TENSORS(MODEL, "a.qweight I32 [1,8] 99; a.scales F16 [1,8] 003c; a.qzeros I32 [1,1] 77;"
                     "b.qweight I32 [1,8] 99; b.scales F16 [1,8] 003c; b.qzeros I32 [1,1] 88")},
     NULL,
     "unknown-convention",
     NULL},

    {{LAYER("88"), FIRST("{'sym':true}")}, NULL, "zero-convention", NULL},
    {{LAYER("88"), FIRST("{'sym':true}")}, "gptq_v2", "", "88888888"},

    {{AS_V1_WORD, FIRST(GPTQMODEL)}, NULL, "ambiguous-zeros", ZEROS},
    {{AS_V1_WORD, FIRST("{}"), EMBEDDED(GPTQMODEL)}, NULL, "ambiguous-zeros", ZEROS},
    {{AS_V1_WORD, FIRST("{'meta':{'quantizer':'other'}}")}, NULL, "ambiguous-zeros", "35062946"},
    {{AS_V2, FIRST(V2), EMBEDDED("{'format':'gptq_v2','meta':{'quantizer':'gptqmodel'}}")},
     NULL,
     "",
     ZEROS},
};

static void expect_refusal(qc_status status, const qc_error *error) {
    ck_assert_int_eq(status, QC_ERROR_CORRUPT);
    ASSERT_CONTAINS(error->message, "--checkpoint-format");
}

static void expect_dequantized(const reading *each) {
    qc_conversion *report = NULL;
    qc_error error;
    qc_status status =
        qc_checkpoint_dequantize("in", &(qc_dequantize_options){.checkpoint_format = each->option},
                                 &(qc_destination){.path = "out"}, &report, &error);
    qc_conversion_free(report);
    if (!each->zeros) {
        expect_refusal(status, &error);
        return;
    }
    ASSERT_OK(status);
    qc_tensor weight = tensor_in("out", "a.weight");
    for (int i = 0; i < 64; i++) {
        int zero = each->zeros[i / 8] - '0';
        ck_assert_float_eq(tensor_float(&weight, i), 9 - zero);
    }
    qc_tensor_free(&weight);
}

static void expect_run(const reading *each) {
    qc_model *model = NULL;
    qc_error error;
    qc_status status = qc_model_load_as("in", each->option, NULL, &model, &error);
    if (!each->zeros) {
        expect_refusal(status, &error);
        return;
    }
    ASSERT_OK(status);
    float x[8] = {1};
    float y[8];
    qc_tensor in = matrix_view(x, QC_F32, 1, 8);
    qc_tensor out = matrix_view(NULL, QC_F32, 1, 8);
    qc_array *arrays[2];
    ASSERT_OK(qc_array_create(NULL, &in, &arrays[0], &error));
    ASSERT_OK(qc_array_create(NULL, &out, &arrays[1], &error));
    ASSERT_OK(qc_forward(qc_model_find(model, "a"), arrays[0], arrays[1], NULL, NULL, &error));
    ASSERT_OK(qc_array_read(arrays[1], y, &error));
    for (int n = 0; n < 8; n++) {
        ck_assert_float_eq(y[n], 9 - (each->zeros[n] - '0'));
    }
    qc_array_free(arrays[0]);
    qc_array_free(arrays[1]);
    qc_model_free(model);
}

static void expect_verified(const reading *each) {
    qc_verify_options options = {.backend_name = "reference",
                                 .op = "dequantize",
                                 .checkpoint = "in",
                                 .checkpoint_format = each->option};
    qc_report *report = NULL;
    qc_error error;
    qc_status status = qc_verify(&options, &report, &error);
    if (each->zeros) {
        ASSERT_OK(status);
        ck_assert(qc_report_passed(report));
        qc_report_free(report);
    } else {
        expect_refusal(status, &error);
    }
}

START_TEST(every_decoder_reads_the_same_zero_points_or_refuses) {
    for (size_t i = 0; i < LENGTH(readings); i++) {
        const reading *each = &readings[i];
        write_input(NULL, each->edits);
        qc_checkpoint *checkpoint = NULL;
        qc_error error;
        ASSERT_OK(qc_checkpoint_inspect(
            "in", &(qc_inspect_options){.checkpoint_format = each->option}, &checkpoint, &error));
        expect_problems(checkpoint, each->codes, NULL, i);
        qc_checkpoint_close(checkpoint);
        expect_dequantized(each);
        expect_run(each);
        expect_verified(each);
    }
}
END_TEST

START_TEST(another_format_named_only_by_the_second_config_is_refused) {
    static const verdict cases[] = {{NULL,
                                     {AS_V2, FIRST("{}"), EMBEDDED("{'format':'marlin'}")},
                                     "unsupported-format",
                                     "marlin"}};
    EXPECT_VERDICTS(cases);
}
END_TEST

START_TEST(an_option_that_cannot_apply_is_refused) {
    qc_checkpoint *checkpoint = NULL;
    qc_error error;
    ASSERT_STATUS(qc_checkpoint_open_as(fixture_path("gptq-3bit"), "v2", &checkpoint, &error),
                  QC_ERROR_VALUE);
    ASSERT_CONTAINS(error.message, "gptq or gptq_v2");
    ASSERT_STATUS(qc_checkpoint_open_as(fixture_path("sym4"), "gptq", &checkpoint, &error),
                  QC_ERROR_VALUE);
    ASSERT_CONTAINS(error.message, "no GPTQ layer");
}
END_TEST

int main(void) {
    return RUN_TESTS(every_decoder_reads_the_same_zero_points_or_refuses,
                     another_format_named_only_by_the_second_config_is_refused,
                     an_option_that_cannot_apply_is_refused);
}
