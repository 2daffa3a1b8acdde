#include "base/status.h"
#include "base/tensor.h"
#include "verify/grouped/probe.h"

static const char *const probes[PROBE_COUNT + 1] = {
    [PROBE_SPARSE_X] = "sparse-x",
    [PROBE_SPARSE_W] = "sparse-w",
    [PROBE_DENSE] = "dense",
    [PROBE_DENSE_WIDE] = "dense-wide",
    [PROBE_DENSE_TOP] = "dense-top",
    [PROBE_BITS_X] = "bits-x",
    [PROBE_BITS_SCALE] = "bits-scale",
    [PROBE_BITS_BIAS] = "bits-bias",
    [PROBE_BITS_ZERO] = "bits-zero",
    [PROBE_HIGH_X] = "range-high-x",
    [PROBE_HIGH_SCALE] = "range-high-scale",
    [PROBE_LOW_X] = "range-low-x",
    [PROBE_LOW_SCALE] = "range-low-scale",
    [PROBE_ISOLATION] = "isolation",
    [PROBE_REALISTIC] = "realistic",
    [PROBE_REALISTIC_FEW] = "realistic-few",
    [PROBE_OUTLIERS] = "outliers",
    [PROBE_SPREAD] = "spread",
    [PROBE_GAUSSIAN] = "gaussian",
    [PROBE_GAUSSIAN_X] = "gaussian-x",
    [PROBE_DENSE_SCALE] = "dense-scale",
    [PROBE_REALISTIC_X] = "realistic-x",
};

static const char *const options[OPTION_COUNT + 1] = {
    [OPTION_BIAS] = "bias",
    [OPTION_ASYMMETRIC] = "asymmetric",
    [OPTION_ACT_ORDER] = "act-order",
    [OPTION_SHARD] = "shard",
    [OPTION_ALWAYS_FUSED] = "always-fused",
    [OPTION_NEVER_FUSED] = "never-fused",
    [OPTION_FUSED_REMAP] = "fused-remap",
    [OPTION_NO_HALF2] = "no-half2",
    [OPTION_NO_G_IDX] = "no-g_idx",
    [OPTION_V1_ADD] = "v1_add",
    [OPTION_V1_WORD] = "v1_word",
    [OPTION_V2] = "v2",
    [OPTION_BATCHED] = "batched",
};

bool layer_has_act_order(const qc_loaded_layer *layer) {
    const qc_tensor *g_idx = qc_loaded_tensor(layer, "g_idx");
    for (int64_t k = 0; g_idx->data && k < layer->info.in_features; k++) {
        if (((const int32_t *)g_idx->data)[k] != k / layer->info.group_size) {
            return true;
        }
    }
    return false;
}

static qc_status check_layer(const target *t, const check_case *c, qc_error *error) {
    const qc_stored_layer *info = t->layer ? &t->layer->info : NULL;
    if (!info || c->n != info->out_features || c->k != info->in_features || c->bits != info->bits ||
        c->group_size != info->group_size ||
        (layer_has_act_order(t->layer) && !has_option(c, OPTION_ACT_ORDER))) {
        return QC_FAIL(error, QC_ERROR_SHAPE, "the case does not fit its checkpoint layer");
    }
    return QC_OK;
}

static qc_status describe(const target *t, const check_case *c, qc_call *call, qc_error *error) {
    const grouped_operation *operation = operation_of(t);
    if (c->m < 1 || c->n < 1 || c->k < 1 || c->group_size < 1 || c->bits < 1 || c->bits > 8 ||
        !(t->format->bits & QC_BIT(c->bits))) {
        return QC_FAIL(error, QC_ERROR_SHAPE, "a product needs sizes, a width and a group size");
    }
    if (c->options & ~(options_for(operation, true)) || !probe_applies(t, c)) {
        return QC_FAIL(error, QC_ERROR_VALUE, "the probe or an option does not suit this kernel");
    }
    if (c->options & options_excluded(&t->contract) || ~c->options & options_required(t)) {
        return QC_FAIL(error, QC_ERROR_VALUE, "the kernel's contract excludes these options");
    }
    if (operation->even_groups && (c->k % c->group_size != 0 || c->group_size % 8 != 0)) {
        return QC_FAIL(error, QC_ERROR_SHAPE, "%s needs equal groups, of a multiple of 8",
                       call->op);
    }
    if (c->layer) {
        TRY(check_layer(t, c, error));
    }
    qc_tensor x = matrix_view(NULL, c->dtype, c->m, c->k);
    if (has_option(c, OPTION_BATCHED)) {
        int64_t batches = c->m % 2 == 0 ? 2 : 1;
        x = (qc_tensor){.dtype = c->dtype, .rank = 3, .shape = {batches, c->m / batches, c->k}};
    }
    qc_set_input(call, "x", x);
    return operation->format->describe(t, c, call, error);
}

uint32_t options_for(const grouped_operation *operation, bool complete) {
    uint32_t all = operation->options | operation->format->options;
    all |= complete ? operation->format->complete_options : 0;
    all |= operation->has_bias ? QC_BIT(OPTION_BIAS) : 0;
    return operation->even_groups ? all & ~QC_BIT(OPTION_SHARD) : all;
}

uint32_t options_excluded(const qc_contract *contract) {
    return (contract->bias == QC_NEVER ? QC_BIT(OPTION_BIAS) : 0) |
           (contract->symmetric == QC_ALWAYS ? QC_BIT(OPTION_ASYMMETRIC) : 0) |
           (contract->act_order == QC_NEVER ? QC_BIT(OPTION_ACT_ORDER) | QC_BIT(OPTION_SHARD) : 0);
}

uint32_t options_required(const target *t) {
    const qc_contract *contract = &t->contract;
    uint32_t required = (contract->bias == QC_ALWAYS ? QC_BIT(OPTION_BIAS) : 0) |
                        (contract->symmetric == QC_NEVER ? QC_BIT(OPTION_ASYMMETRIC) : 0) |
                        (contract->act_order == QC_ALWAYS ? QC_BIT(OPTION_ACT_ORDER) : 0);
    return required & options_for(operation_of(t), false);
}

static const grouped_operation sym4_gemm = {.format = &grouped_sym4, .dtypes = QC_BIT(QC_F32)};
static const grouped_operation sym4_linear = {
    .format = &grouped_sym4, .has_bias = true, .options = QC_BIT(OPTION_BATCHED)};
static const grouped_operation gptq_gemm = {.format = &grouped_gptq, .has_bias = true};
static const grouped_operation gptq_exllama = {
    .format = &grouped_gptq,
    .bits = QC_BIT(4),
    .dtypes = QC_BIT(QC_F16),
    .options = QC_BIT(OPTION_ALWAYS_FUSED) | QC_BIT(OPTION_NEVER_FUSED) |
               QC_BIT(OPTION_FUSED_REMAP) | QC_BIT(OPTION_NO_HALF2),
    .has_bias = true,
    .even_groups = true,
};
static const grouped_operation dashq_gemm = {.format = &grouped_dashq, .has_bias = true};

#define SUITE(family, name, operation)                                                             \
    {                                                                                              \
        .format = (family), .op = (name), .probes = probes, .options = options,                    \
        .describe_space = grouped_describe_space, .draw_options = grouped_draw_options,            \
        .fit = grouped_fit, .plan_layer = grouped_plan_layer, .describe = describe,                \
        .fill = grouped_fill, .context = &(operation)                                              \
    }

static const check_suite suites[] = {
    SUITE("sym4", "gemm", sym4_gemm),   SUITE("sym4", "linear", sym4_linear),
    SUITE("gptq", "gemm", gptq_gemm),   SUITE("gptq", "exllama", gptq_exllama),
    SUITE("dashq", "gemm", dashq_gemm),
};

const check_suite *grouped_suite_at(size_t index) {
    return index < LENGTH(suites) ? &suites[index] : NULL;
}

bool suite_is_grouped(const check_suite *suite) {
    return suite->fill == grouped_fill;
}
