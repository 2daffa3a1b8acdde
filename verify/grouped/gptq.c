#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "verify/grouped/format.h"

#include <stdlib.h>

/* This many codes fill whole words at every width. */
enum {
    WHOLE_WORDS = 32
};

static const char *zero_rule_of(const target *t, const check_case *c) {
    if (has_option(c, OPTION_V2)) {
        return "v2";
    }
    if (has_option(c, OPTION_V1_ADD)) {
        return "v1_add";
    }
    return has_option(c, OPTION_V1_WORD) ? "v1_word" : t->contract.zero_rule;
}

static void fit(check_case *c) {
    int64_t unit = c->bits == 3 ? WHOLE_WORDS : WHOLE_WORDS / c->bits;
    c->n = round_up(c->n, unit);
    c->k = round_up(c->k, unit);
}

/* A kernel that has not asked for -1 is told the size of its one group. */
static bool knows_whole_rows(const qc_contract *contract) {
    for (int i = 0; i < QC_MAX_GROUP_SIZES; i++) {
        if (contract->group_sizes[i] == -1) {
            return true;
        }
    }
    return contract->complete;
}

static void describe_exllama(const check_case *c, qc_call *call) {
    if (has_option(c, OPTION_ALWAYS_FUSED) || has_option(c, OPTION_NEVER_FUSED)) {
        qc_set_int(call, "matmul_recons_thd", has_option(c, OPTION_NEVER_FUSED));
    }
    qc_set_bool(call, "matmul_fused_remap", has_option(c, OPTION_FUSED_REMAP));
    qc_set_bool(call, "matmul_no_half2", has_option(c, OPTION_NO_HALF2));
    qc_set_input(call, "temp_dq", vector_view(NULL, QC_F16, c->k * c->n));
    qc_set_input(call, "temp_state", matrix_view(NULL, QC_F16, c->m, c->k));
}

static qc_status describe(const target *t, const check_case *c, qc_call *call, qc_error *error) {
    if (c->k * c->bits % 32 != 0 || c->n * c->bits % 32 != 0) {
        return QC_FAIL(error, QC_ERROR_SHAPE,
                       "GPTQ needs K * bits and N * bits to be multiples of 32");
    }
    bool act_order = has_option(c, OPTION_ACT_ORDER);
    if (act_order ? has_option(c, OPTION_NO_G_IDX) : has_option(c, OPTION_SHARD)) {
        return QC_FAIL(error, QC_ERROR_VALUE, "a shard needs act-order, and act-order needs g_idx");
    }
    int64_t groups = ceil_div(has_option(c, OPTION_SHARD) ? 2 * c->k : c->k, c->group_size);
    bool whole_rows = groups == 1 && c->group_size == c->k && knows_whole_rows(&t->contract);
    qc_set_int(call, "bits", c->bits);
    qc_set_int(call, "group_size", whole_rows ? -1 : c->group_size);
    qc_set_text(call, "zero_rule", zero_rule_of(t, c));
    qc_set_input(call, "qweight", matrix_view(NULL, QC_I32, c->k * c->bits / 32, c->n));
    qc_set_input(call, "qzeros", matrix_view(NULL, QC_I32, groups, c->n * c->bits / 32));
    qc_set_input(call, "scales", matrix_view(NULL, c->scale_dtype, groups, c->n));
    if (!has_option(c, OPTION_NO_G_IDX)) {
        qc_set_input(call, "g_idx", vector_view(NULL, QC_I32, c->k));
    }
    if (has_option(c, OPTION_BIAS)) {
        qc_set_input(call, "bias", vector_view(NULL, c->scale_dtype, c->n));
    }
    if (strcmp(call->op, "exllama") == 0) {
        describe_exllama(c, call);
    }
    return QC_OK;
}

static void measure(const qc_call *call, grouped_layer *layer) {
    const qc_tensor *scales = qc_input(call, "scales");
    layer->scale_dtype = scales->dtype;
    layer->row_groups = scales->shape[0];
    layer->group_count = qc_tensor_count(scales);
}

/* The zero rules are the reference's alone, so it converts the zeros, beside a few blank codes. */
static qc_status convert_zeros(const qc_call *product_call, bool pack, qc_tensor zeros,
                               qc_call *call, qc_error *error) {
    int64_t n = product_call->n;
    void *blank = calloc((size_t)n, WHOLE_WORDS);
    if (!blank) {
        return OUT_OF_MEMORY(error);
    }
    *call = (qc_call){.format = "gptq", .op = pack ? "pack" : "unpack"};
    qc_set_int(call, "bits", product_call->bits);
    qc_set_text(call, "zero_rule", qc_parameter(product_call, "zero_rule")->text);
    qc_set_input(call, pack ? "zeros" : "qzeros", zeros);
    qc_set_input(call, pack ? "q" : "qweight",
                 pack ? matrix_view(blank, QC_U8, n, WHOLE_WORDS)
                      : matrix_view(blank, QC_I32, product_call->bits, n));
    qc_status status = qc_run(qc_reference(), call, NULL, error);
    free(blank);
    return status;
}

static qc_status read_layer(const qc_call *call, const grouped_layer *layer, qc_error *error) {
    qc_call unpack;
    TRY(convert_zeros(call, false, *qc_input(call, "qzeros"), &unpack, error));
    const int32_t *zeros = qc_output(&unpack, "zeros")->data;
    const uint32_t *words = qc_input(call, "qweight")->data;
    const qc_tensor *scales = qc_input(call, "scales");
#pragma omp parallel for if (layer->n * layer->k > THREADED_WEIGHTS)
    for (int64_t n = 0; n < layer->n; n++) {
        unpack_row(layer, n, words + n, layer->n);
        for (int64_t j = 0; j < layer->row_groups; j++) {
            layer->zeros[n * layer->row_groups + j] = (float)zeros[j * layer->n + n];
            layer->scales[n * layer->row_groups + j] = tensor_float(scales, j * layer->n + n);
        }
    }
    qc_free_outputs(&unpack);
    const qc_tensor *g_idx = qc_input(call, "g_idx");
    if (g_idx->data) {
        memcpy(layer->group_of, g_idx->data, qc_tensor_bytes(g_idx));
    }
    return QC_OK;
}

static qc_status write_layer(const grouped_layer *layer, const qc_call *call, qc_error *error) {
    qc_tensor zeros = matrix_view(NULL, QC_I32, layer->row_groups, layer->n);
    TRY(qc_tensor_allocate(&zeros, error));
    uint32_t *words = qc_input(call, "qweight")->data;
    const qc_tensor *scales = qc_input(call, "scales");
#pragma omp parallel for if (layer->n * layer->k > THREADED_WEIGHTS)
    for (int64_t n = 0; n < layer->n; n++) {
        pack_row(layer, n, words + n, layer->n);
        for (int64_t j = 0; j < layer->row_groups; j++) {
            int64_t group = n * layer->row_groups + j;
            ((int32_t *)zeros.data)[j * layer->n + n] = (int32_t)layer->zeros[group];
            tensor_set_float(scales, j * layer->n + n, layer->scales[group]);
        }
    }
    const qc_tensor *g_idx = qc_input(call, "g_idx");
    if (g_idx->data) {
        memcpy(g_idx->data, layer->group_of, qc_tensor_bytes(g_idx));
    }
    qc_call pack;
    qc_status status = convert_zeros(call, true, zeros, &pack, error);
    qc_tensor_free(&zeros);
    TRY(status);
    const qc_tensor *qzeros = qc_input(call, "qzeros");
    memcpy(qzeros->data, qc_output(&pack, "qzeros")->data, qc_tensor_bytes(qzeros));
    qc_free_outputs(&pack);
    return QC_OK;
}

const grouped_format grouped_gptq = {
    .family = "gptq",
    .options = QC_BIT(OPTION_ASYMMETRIC) | QC_BIT(OPTION_ACT_ORDER) | QC_BIT(OPTION_SHARD),
    .complete_options = QC_BIT(OPTION_NO_G_IDX) | QC_BIT(OPTION_V1_ADD) | QC_BIT(OPTION_V1_WORD) |
                        QC_BIT(OPTION_V2),
    .fit = fit,
    .describe = describe,
    .measure = measure,
    .read = read_layer,
    .write = write_layer,
};
