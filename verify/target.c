/* What the options make of a kernel's contract. */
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
    contract->zero_rule = contract->zero_rule ? contract->zero_rule : t->format->zero_rule;
    contract->scale_rule = contract->scale_rule ? contract->scale_rule : "divide";
    return narrow(contract, options);
}

case_space target_whole_space(const target *t) {
    target open = *t;
    open.contract = (qc_contract){.bits = t->format->bits, .accumulate = QC_F32};
    case_space space;
    t->suite->describe_space(&open, &space);
    return space;
}
