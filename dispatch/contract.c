/* Whether a kernel's contract makes sense. */
#include "dispatch/contract.h"

#include "base/text.h"
#include "dispatch/facts.h"
#include "dispatch/formats.h"
#include "formats/activations.h"
#include "formats/experts.h"
#include "formats/format.h"

static qc_status validate_types(const qc_contract *contract, const qc_format_info *format,
                                qc_error *error) {
    if (contract->bits & ~format->bits) {
        return QC_FAIL(error, QC_ERROR_VALUE,
                       "contract.bits has a width that %s lacks; write QC_BIT(4) for 4 bits",
                       format->name);
    }
    if (contract->dtypes & ~FLOAT_TYPES) {
        return QC_FAIL(error, QC_ERROR_VALUE,
                       "contract.dtypes is not a set of f32, f16 and bf16; write QC_BIT(QC_F16)%s",
                       contract->activations ? ". With a quantized x, it is the type of y" : "");
    }
    if ((contract->accumulate && !is_float_dtype(contract->accumulate)) ||
        (contract->scale_dtype && !is_float_dtype(contract->scale_dtype))) {
        return QC_FAIL(error, QC_ERROR_VALUE,
                       "contract.accumulate and scale_dtype must be QC_F32, QC_F16 or QC_BF16");
    }
    if (contract->alignment &&
        (!is_power_of_two(contract->alignment) || contract->alignment > 256)) {
        return QC_FAIL(error, QC_ERROR_VALUE,
                       "contract.alignment is %u; expected a power of two up to 256",
                       contract->alignment);
    }
    if (contract->batch_invariant && contract->nondeterministic) {
        return QC_FAIL(error, QC_ERROR_VALUE,
                       "a kernel that is not deterministic cannot be batch_invariant; declare only "
                       "one of them");
    }
    return QC_OK;
}

static bool applies_to_format(const contract_fact *fact, const char *format) {
    for (size_t i = 0; qc_op_at(format, i); i++) {
        if (fact_applies(fact, format, qc_op_at(format, i)->name)) {
            return true;
        }
    }
    return false;
}

static qc_status refuse_idle_facts(const qc_contract *contract, const char *format,
                                   qc_error *error) {
    const char *idle = NULL;
    FOR_EACH_FACT(fact) {
        if (!idle && fact_is_declared(fact, contract) && !applies_to_format(fact, format)) {
            idle = fact->name;
        }
    }
    if (contract->act_order == QC_ALWAYS && format_find(format)->group_index == NEVER_STORED) {
        idle = "act_order";
    }
    return idle ? QC_FAIL(error, QC_ERROR_VALUE, "%s has no %s; leave it out of the contract",
                          format, idle)
                : QC_OK;
}

static qc_status require_choice(const char *name, const char *word, const char *const *choices,
                                qc_error *error) {
    qc_call call = {0};
    int index = 0;
    qc_set_text(&call, name, word);
    return word ? param_choice(&call, name, choices, &index, error) : QC_OK;
}

static qc_status validate_rules(const qc_contract *contract, const char *format, qc_error *error) {
    FOR_EACH_FACT(fact) {
        if (fact->scope == SCOPE_PARAMETER && fact->type == MEMBER_WORD) {
            const char *choices[MAX_FORMAT_VARIANTS + MAX_SCALE_RULES] = {0};
            for (int i = 0; fact_choice(fact, format, i); i++) {
                choices[i] = fact_choice(fact, format, i);
            }
            TRY(require_choice(fact->name, fact_word(fact, contract), choices, error));
        }
    }
    return QC_OK;
}

static qc_status validate_blocks(const qc_contract *contract, const weight_format *format,
                                 qc_error *error) {
    for (int i = 0; i < QC_MAX_BLOCK_HEIGHTS; i++) {
        if (contract->block_n[i] < -1) {
            return QC_FAIL(error, QC_ERROR_VALUE,
                           "block_n has %d; expected positive numbers, or -1 for all the rows",
                           contract->block_n[i]);
        }
    }
    for (int i = 0; i < QC_MAX_GROUP_SIZES && contract->group_sizes[i]; i++) {
        int64_t size = contract->group_sizes[i];
        if (size == format_fit_group_size(format, size)) {
            continue;
        }
        qc_describe(error, "%s has no groups of %" PRId64 "; its scales cover", format->name, size);
        for (size = format->least_group_size; size <= format->greatest_group_size; size *= 2) {
            error_append(error, "%s %" PRId64, size > format->least_group_size ? "," : "", size);
        }
        return QC_ERROR_VALUE;
    }
    return QC_OK;
}

static qc_status validate_scales(const qc_contract *contract, qc_error *error) {
    int32_t least = contract->scale_range[0];
    int32_t greatest = contract->scale_range[1];
    if ((least || greatest) &&
        (least >= greatest || least < LEAST_SCALE_EXPONENT || greatest > GREATEST_SCALE_EXPONENT)) {
        return QC_FAIL(error, QC_ERROR_VALUE,
                       "scale_range is %d to %d; expected two ascending exponents from %d to %d. "
                       "The exponent of an E8M0 byte is %d less than the byte",
                       least, greatest, LEAST_SCALE_EXPONENT, GREATEST_SCALE_EXPONENT, E8M0_BIAS);
    }
    if (contract->scale_spread < 0) {
        return QC_FAIL(error, QC_ERROR_VALUE, "scale_spread is %d; expected 1 binade or more",
                       contract->scale_spread);
    }
    return QC_OK;
}

static qc_status validate_sums(const qc_contract *contract, qc_error *error) {
    /* A complete kernel takes every form of x, so it names none. */
    if ((contract->sum_bits || contract->sum_span) && !contract->activations &&
        !contract->complete) {
        return QC_FAIL(error, QC_ERROR_VALUE,
                       "sum_bits and sum_span describe the sums of a quantized x, so they need "
                       "activations; for 16-bit sums, declare accumulate");
    }
    if (contract->sum_bits &&
        (contract->sum_bits < LEAST_SUM_BITS || contract->sum_bits > GREATEST_SUM_BITS)) {
        return QC_FAIL(error, QC_ERROR_VALUE, "sum_bits is %d; expected %d to %d",
                       contract->sum_bits, LEAST_SUM_BITS, GREATEST_SUM_BITS);
    }
    if (contract->sum_span < 0) {
        return QC_FAIL(error, QC_ERROR_VALUE,
                       "sum_span is %d; expected a number of terms, or none for all of K",
                       contract->sum_span);
    }
    return QC_OK;
}

static qc_status validate_activations(const qc_contract *contract, const char *format,
                                      const char *op, qc_error *error) {
    bool has_word = format_has_parameter(format, op, "activations");
    if (has_word && !contract->activations && !contract->complete) {
        return QC_FAIL(error, QC_ERROR_VALUE, "%s needs activations: " ACTIVATION_CHOICES, op);
    }
    activation_facts facts;
    TRY(activation_facts_of(contract, &facts, error));
    if (contract->batch_invariant && activation_rows_share_a_scale(&facts.scheme) &&
        !facts.is_static && fact_applies(fact_named("quantizes"), format, op)) {
        return QC_FAIL(error, QC_ERROR_VALUE,
                       "with %s every row helps to set the scale, so only a static quantizer can "
                       "be batch_invariant",
                       contract->activations);
    }
    if (!contract->activations || format_is_groupwise(format_find(format))) {
        return QC_OK;
    }
    if (!has_word) {
        return QC_FAIL(error, QC_ERROR_VALUE,
                       "%s %s cannot have activations; choose a quantized format for its weights",
                       format, op);
    }
    /* The quantizer of x knows which words have which scale rules. */
    qc_call call = {.format = format, .op = op};
    qc_set_text(&call, "activations", contract->activations);
    qc_set_input(&call, "x", matrix_view(NULL, QC_F32, 1, activation_k_multiple(&facts.scheme)));
    qc_set_text(&call, "scale_rule", contract->scale_rule);
    return contract->scale_rule ? qc_plan(&call, error) : QC_OK;
}

static qc_status validate_experts(const qc_contract *contract, qc_error *error) {
    TRY(require_choice("experts", contract->experts, routing_names, error));
    const char *routing = contract->experts ? contract->experts : routing_names[0];
    if (contract->expert_alignment < 0 || contract->expert_alignment > GREATEST_EXPERT_ALIGNMENT) {
        return QC_FAIL(error, QC_ERROR_VALUE, "expert_alignment is %d; expected 1 to %d",
                       contract->expert_alignment, GREATEST_EXPERT_ALIGNMENT);
    }
    if (contract->expert_alignment > 1 && strcmp(routing, "counts") != 0) {
        return QC_FAIL(error, QC_ERROR_VALUE, "expert_alignment needs experts to be counts, not %s",
                       routing);
    }
    if (contract->unrouted_slots && strcmp(routing, "top-k") != 0) {
        return QC_FAIL(error, QC_ERROR_VALUE, "unrouted_slots needs experts to be top-k, not %s",
                       routing);
    }
    return QC_OK;
}

qc_status contract_validate(const qc_contract *contract, const qc_format_info *format,
                            const char *op, qc_error *error) {
    TRY(validate_types(contract, format, error));
    TRY(validate_rules(contract, format->name, error));
    TRY(validate_blocks(contract, format_find(format->name), error));
    TRY(validate_scales(contract, error));
    TRY(validate_activations(contract, format->name, op, error));
    TRY(validate_sums(contract, error));
    return validate_experts(contract, error);
}

qc_status kernel_validate(const qc_kernel *kernel, qc_error *error) {
    const qc_contract *contract = &kernel->contract;
    const qc_format_info *format = NULL;
    const qc_op_info *op = NULL;
    TRY(qc_format_find(kernel->format, &format, error));
    TRY(qc_op_find(kernel->format, kernel->op, &op, error));
    if (!kernel->run) {
        return QC_FAIL(error, QC_ERROR_VALUE, "run is NULL; point it at the kernel");
    }
    TRY(refuse_idle_facts(contract, format->name, error));
    static const qc_kernel blank;
    if (memcmp(kernel->reserved, blank.reserved, sizeof blank.reserved) != 0 ||
        memcmp(contract->reserved, blank.contract.reserved, sizeof blank.contract.reserved) != 0) {
        return QC_FAIL(error, QC_ERROR_UNSUPPORTED,
                       "it sets a member that this quantcheck does not know; use the release that "
                       "it was built for, or zero the whole qc_kernel and rebuild it");
    }
    return contract_validate(contract, format, op->name, error);
}

qc_status qc_kernel_check(const qc_kernel *kernel, qc_error *error) {
    const qc_op_info *op = NULL;
    TRY(qc_op_find(kernel->format, kernel->op, &op, error));
    FOR_EACH_FACT(fact) {
        if (fact_is_declared(fact, &kernel->contract) &&
            !fact_applies(fact, kernel->format, op->name)) {
            return QC_FAIL(error, QC_ERROR_VALUE, "%s does not apply to %s %s; leave it out",
                           fact->name, kernel->format, op->name);
        }
    }
    return kernel_validate(kernel, error);
}
