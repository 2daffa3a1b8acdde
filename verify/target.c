/* What the options make of a kernel's contract. */
#include "dispatch/facts.h"
#include "dispatch/formats.h"
#include "formats/activations.h"
#include "verify/kernel_run.h"

static const qc_format_info *format_named(const char *name) {
    const qc_format_info *format = NULL;
    qc_format_find(name, &format, NULL);
    return format;
}

/* A complete kernel serves every format of its family, and a family's name selects them all. */
static const qc_format_info *format_to_check(const qc_kernel *kernel, const char *wanted) {
    const qc_format_info *own = format_named(kernel->format);
    const qc_format_info *asked = wanted ? format_named(wanted) : own;
    if (!asked || strcmp(asked->family, own->family) != 0) {
        return NULL;
    }
    if (kernel->contract.complete) {
        return asked;
    }
    return asked == own || strcmp(asked->name, own->family) == 0 ? own : NULL;
}

static bool narrow(qc_contract *contract, const qc_verify_options *options) {
    if (options->bits) {
        contract->bits &= QC_BIT(options->bits);
    }
    if (options->dtype) {
        contract->dtypes = (contract->dtypes ? contract->dtypes : ~0u) & QC_BIT(options->dtype);
    }
    if (options->group_size) {
        memset(contract->group_sizes, 0, sizeof contract->group_sizes);
        contract->group_sizes[0] = options->group_size;
    }
    if (contract->act_order == QC_EITHER) {
        contract->act_order = options->act_order;
    }
    return (!options->bits || contract->bits) && (!options->dtype || contract->dtypes) &&
           (!options->act_order || contract->act_order == options->act_order);
}

/* Fills in the format's usual rules, and drops what a shared contract says of other operations. */
static void settle_facts(qc_contract *contract, const qc_format_info *format, const char *op) {
    static const qc_contract blank;
    FOR_EACH_FACT(fact) {
        if (fact->scope != SCOPE_PARAMETER && !fact_applies(fact, format->name, op)) {
            fact_copy(fact, &blank, contract);
        } else if (format->groupwise && fact->type == MEMBER_WORD && !fact_word(fact, contract)) {
            fact_set_word(fact, contract, fact_usual_choice(fact, format));
        }
    }
}

/* A product that takes x in any form is checked on one at a time. False if the options ask for a
 * form that the kernel does not have. */
static bool choose_activations(target *t, const char *op) {
    const char *wanted = t->options->activations;
    const char **word = &t->contract.activations;
    if (*word || !format_has_parameter(t->format->name, op, "activations")) {
        return !wanted || (*word && strcmp(*word, wanted) == 0);
    }
    *word = wanted || !t->format->groupwise ? wanted : activation_usual_word(t->format->family);
    return true;
}

bool target_for(subject *s, size_t row, const qc_verify_options *options, target *t) {
    const qc_backend *backend = subject_backend(s);
    const qc_kernel *kernel = &backend->kernels[row];
    *t = (target){.subject = s,
                  .row = row,
                  .format = format_to_check(kernel, options->format),
                  .contract = kernel->contract,
                  .options = options,
                  .slow = backend == qc_reference()};
    if (!t->format || (options->op && strcmp(options->op, kernel->op) != 0)) {
        return false;
    }
    t->suite = check_suite_find(t->format->family, kernel->op);
    qc_contract *contract = &t->contract;
    contract->bits = contract->bits ? contract->bits : t->format->bits;
    contract->accumulate = contract->accumulate ? contract->accumulate : QC_F32;
    contract->alignment = trial_for(NULL, contract).alignment;
    settle_facts(contract, t->format, kernel->op);
    return narrow(contract, options) && choose_activations(t, kernel->op);
}

case_space target_whole_space(const target *t) {
    target open = *t;
    open.contract = (qc_contract){.bits = t->format->bits, .accumulate = QC_F32};
    /* These say what the calls are, rather than which of them the kernel takes. */
    open.contract.activations = t->contract.activations;
    open.contract.experts = t->contract.experts;
    case_space space;
    t->suite->describe_space(&open, &space);
    return space;
}
