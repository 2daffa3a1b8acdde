#include "verify/declared_facts.h"

#include "dispatch/contract.h"
#include "dispatch/facts.h"
#include "dispatch/formats.h"
#include "formats/activations.h"
#include "formats/experts.h"
#include "formats/format.h"

static bool is_required_word(const requirement *r, const char *declared, const char *usual) {
    return strcmp(declared ? declared : usual, r->word) == 0;
}

static bool takes_block_height(const qc_contract *contract, int64_t rows) {
    for (int i = 0; i < QC_MAX_BLOCK_HEIGHTS && contract->block_n[i]; i++) {
        if (contract->block_n[i] == rows) {
            return true;
        }
    }
    return contract->block_n[0] == 0;
}

static bool takes_scale_range(const qc_contract *contract, const requirement *r) {
    const int32_t *range = contract->scale_range;
    return range[0] == range[1] || (!r->is_any && range[0] <= r->value && range[1] >= r->last);
}

static const char *quantizer_kind(const activation_facts *facts) {
    if (facts->is_static) {
        return "static";
    }
    return facts->scheme.element == ELEMENT_NONE ? "" : "dynamic";
}

/* A kernel that leaves x as it is has no liberty to abuse, but it has no divisor either. */
static bool quantizer_meets(const target *t, const requirement *r) {
    const qc_contract *contract = &t->contract;
    activation_facts facts;
    activation_facts_of(contract, &facts, NULL);
    bool is_exact = facts.scheme.element == ELEMENT_NONE;
    switch (r->fact) {
    case FACT_QUANTIZES:
        return strcmp(r->word, "asymmetric") == 0 ? activation_has_zeros(&facts.scheme)
                                                  : strcmp(r->word, quantizer_kind(&facts)) == 0;
    case FACT_DIVISOR:
        return 2 * facts.scheme.divisor == (float)r->value;
    case FACT_TIES:
        return is_exact || strcmp(r->word, "either") == 0 ||
               is_required_word(r, contract->ties, "either");
    default: {
        /* Where no tensor holds the scale, f32 serves a caller who allows less. */
        bool is_inside = !format_has_parameter(t->format->name, t->suite->op, "activations");
        return is_exact || facts.scheme.scale_dtype == r->value ||
               (is_inside && facts.scheme.scale_dtype == QC_F32);
    }
    }
}

static bool sums_meet(const target *t, const requirement *r) {
    const qc_contract *contract = &t->contract;
    activation_facts facts;
    activation_facts_of(contract, &facts, NULL);
    layer_layout narrowest = format_sample_layer(format_find(t->format->name)).layout;
    narrowest.dims.bits = __builtin_ctz(contract->bits);
    int32_t bits = running_sum_of(contract, &facts.scheme, &narrowest).bits;
    if (r->fact == FACT_SUM_BITS) {
        return bits >= r->value;
    }
    return bits == GREATEST_SUM_BITS || (contract->sum_span && contract->sum_span <= r->value);
}

bool declared_fact_meets(const target *t, const qc_contract *declared, const requirement *r) {
    const qc_contract *filled = &t->contract;
    const contract_fact *member = fact_named(requirement_name(r));
    bool is_parameter = format_has_parameter(t->format->name, t->suite->op, member->name);
    if (declared->complete && is_parameter &&
        (member->scope == SCOPE_PARAMETER ? member->type == MEMBER_WORD
                                          : !fact_is_declared(member, declared))) {
        return true;
    }
    switch (r->fact) {
    case FACT_BLOCK_N:
        return takes_block_height(filled, r->value);
    case FACT_SCALE_RANGE:
        return takes_scale_range(filled, r);
    case FACT_SCALE_SPREAD:
        return !filled->scale_spread || (!r->is_any && filled->scale_spread >= r->value);
    case FACT_F32_SCALES:
    case FACT_UNROUTED_SLOTS:
        return fact_is_declared(member, filled) || !r->value;
    case FACT_MAY_SKIP:
    case FACT_APPROXIMATE:
        return !fact_is_declared(member, filled) || r->value;
    case FACT_QUANTIZES:
    case FACT_DIVISOR:
    case FACT_TIES:
    case FACT_X_SCALE_DTYPE:
        return quantizer_meets(t, r);
    case FACT_SUM_BITS:
    case FACT_SUM_SPAN:
        return sums_meet(t, r);
    case FACT_EXPERTS:
        return is_required_word(r, filled->experts, routing_names[0]);
    case FACT_EXPERT_ALIGNMENT:
        return !filled->expert_alignment || r->value % filled->expert_alignment == 0;
    default:
        return is_required_word(r, fact_word(member, filled), "none");
    }
}
