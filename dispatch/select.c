/* Which kernel takes a call. */
#include "base/float_mode.h"
#include "dispatch/contract.h"
#include "dispatch/formats.h"
#include "formats/activations.h"
#include "formats/experts.h"
#include "formats/format.h"

static bool mask_admits(uint32_t mask, int value) {
    return mask == 0 || value == 0 || (mask & QC_BIT(value));
}

static bool group_size_admitted(const qc_contract *contract, const qc_call *call) {
    for (int i = 0; i < QC_MAX_GROUP_SIZES && contract->group_sizes[i]; i++) {
        int64_t size = contract->group_sizes[i];
        if (call->group_size == (size == -1 ? call->k : size)) {
            return true;
        }
    }
    return contract->group_sizes[0] == 0 || call->group_size == 0;
}

static bool bias_admitted(const qc_contract *contract, const qc_call *call) {
    bool has_bias = tensor_present(qc_input(call, "bias"));
    return contract->bias == QC_EITHER || has_bias == (contract->bias == QC_ALWAYS);
}

static bool rule_admitted(const qc_call *call, const char *name, const char *declared,
                          const char *usual) {
    const qc_param *rule = qc_parameter(call, name);
    return !rule->name || strcmp(rule->text, declared ? declared : usual) == 0;
}

static bool open_dtypes_admitted(const qc_contract *contract, const qc_call *call) {
    const operation *op = NULL;
    operation_find(call->format, call->op, &op, NULL);
    return !op || !op->has_usual_dtypes || op->has_usual_dtypes(call, contract->scale_dtype);
}

static bool block_rows_admitted(const qc_contract *contract, const qc_call *call) {
    const qc_param *given = qc_parameter(call, "block_n");
    int64_t rows = given->integer == -1 ? call->n : given->integer;
    for (int i = 0; i < QC_MAX_BLOCK_HEIGHTS && contract->block_n[i]; i++) {
        if (rows == (contract->block_n[i] == -1 ? call->n : contract->block_n[i])) {
            return true;
        }
    }
    return contract->block_n[0] == 0 || !given->name;
}

/* A kernel that declares no word takes them all. */
static bool activations_admitted(const qc_contract *contract, const qc_call *call) {
    const qc_param *word = qc_parameter(call, "activations");
    return !word->name || !contract->activations || strcmp(word->text, contract->activations) == 0;
}

/* Whether the scales of x, and the parameters of its quantizer, are those of the contract. */
static bool x_scales_admitted(const qc_contract *contract, const qc_call *call) {
    activation_facts facts;
    if (!qc_parameter(call, "activations")->name || !contract->activations ||
        activation_facts_of(contract, &facts, NULL) != QC_OK) {
        return true;
    }
    const qc_tensor *given = qc_input(call, "x_scales");
    const qc_param *divisor = qc_parameter(call, "divisor");
    if (!divisor->name) {
        return given->dtype == facts.scheme.scale_dtype;
    }
    bool is_static = tensor_present(given) || tensor_present(qc_input(call, "x_tensor_scale"));
    return is_static == facts.is_static && divisor->real == facts.scheme.divisor &&
           rule_admitted(call, "x_scale_dtype", NULL, qc_dtype_name(facts.scheme.scale_dtype)) &&
           (facts.ties == TIES_EITHER || rule_admitted(call, "ties", contract->ties, "either"));
}

/* A complete kernel that names no routing takes them all. */
static bool routing_admitted(const qc_contract *contract, const qc_call *call) {
    if (!call->experts || (contract->complete && !contract->experts)) {
        return true;
    }
    int64_t alignment = contract->expert_alignment ? contract->expert_alignment : 1;
    return routing_of(call) == routing_named(contract->experts) &&
           row_layout_of(call).alignment == alignment &&
           (contract->unrouted_slots || !qc_parameter(call, "unrouted_slots")->integer);
}

/* Whether the call has only what the format's own product takes, or what the kernel asks for. */
static bool extensions_admitted(const qc_contract *contract, const format_product *product,
                                const qc_call *call) {
    if (!product || !product->is_usually_f32) {
        return true;
    }
    return (contract->dtypes || call->dtype == QC_F32) &&
           (contract->bias == QC_ALWAYS || !tensor_present(qc_input(call, "bias")));
}

static bool defaults_admitted(const qc_contract *contract, const qc_format_info *named,
                              const qc_call *call) {
    const weight_format *format = format_find(named->family);
    return rule_admitted(call, "zero_rule", contract->zero_rule, named->zero_rule) &&
           rule_admitted(call, "quant_type", contract->quant_type, format->variants[0].name) &&
           rule_admitted(call, "scale_rule", contract->scale_rule, format->scale_rules[0]) &&
           extensions_admitted(contract, format_underlying_product(format, call->op), call) &&
           open_dtypes_admitted(contract, call) && x_scales_admitted(contract, call);
}

const char *contract_excluding_fact(const qc_contract *contract, const qc_call *call) {
    const struct {
        const char *name;
        bool admits;
    } facts[] = {{"bits", mask_admits(contract->bits, call->bits)},
                 {"dtype", mask_admits(contract->dtypes, call->dtype)},
                 {"group_sizes", group_size_admitted(contract, call)},
                 {"block_n", block_rows_admitted(contract, call)},
                 {"bias", bias_admitted(contract, call)},
                 {"activations", activations_admitted(contract, call)},
                 {"experts", routing_admitted(contract, call)}};
    for (size_t i = 0; i < LENGTH(facts); i++) {
        if (!facts[i].admits) {
            return facts[i].name;
        }
    }
    return NULL;
}

bool qc_kernel_takes(const qc_kernel *kernel, const qc_call *call) {
    const qc_contract *contract = &kernel->contract;
    const qc_format_info *format = NULL;
    if (strcmp(kernel->op, call->op) != 0 ||
        qc_format_find(kernel->format, &format, NULL) != QC_OK ||
        strcmp(format->family, call->format) != 0) {
        return false;
    }
    if (contract_excluding_fact(contract, call)) {
        return false;
    }
    if (!contract->complete && !defaults_admitted(contract, format, call)) {
        return false;
    }
    if (!kernel->supports) {
        return true;
    }
    USE_DEFAULT_FLOAT_MODE();
    qc_call offered = *call;
    offered.context = kernel->context;
    return kernel->supports(&offered);
}

const qc_kernel *qc_kernel_find(const qc_backend *backend, const qc_call *call) {
    for (size_t i = 0; i < backend->kernel_count; i++) {
        if (qc_kernel_takes(&backend->kernels[i], call)) {
            return &backend->kernels[i];
        }
    }
    return NULL;
}
