/* What a contract means to the probes, and which probes a case can have. */
#include "verify/groupwise/groupwise.h"
#include "verify/probes/scaled/scaled.h"

scaled_facts facts_of_x(const target *t) {
    scaled_facts facts = {.x_form = X_AS_FLOATS};
    /* The contract has been validated. */
    (void)activation_facts_of(&t->contract, &facts.x, NULL);
    if (facts.x.scheme.element == ELEMENT_NONE) {
        facts.x = (activation_facts){.scheme.extent = EXTENT_ROW};
    } else {
        facts.x_form = product_of(t)->takes_codes ? X_AS_CODES : X_QUANTIZED_INSIDE;
    }
    facts.f32_scales = t->contract.f32_scales;
    return facts;
}

scaled_facts facts_of_case(const target *t, const check_case *c, const layer_layout *layout) {
    const qc_contract *contract = &t->contract;
    scaled_facts facts = facts_of_x(t);
    facts.running_sum = running_sum_of(contract, &facts.x.scheme, layout);
    /* A kernel may put the inputs in the order of their groups, which has other spans. */
    facts.running_sum.span = has_option(c, OPTION_ACT_ORDER) ? c->k : facts.running_sum.span;
    facts.has_scale_range = contract->scale_range[0] || contract->scale_range[1];
    facts.scale_range = (exponent_range){contract->scale_range[0], contract->scale_range[1]};
    facts.scale_spread = contract->scale_spread;
    facts.is_complete = contract->complete;
    bool chooses_scales = product_of(t)->format->scale_dtype_rule != SCALES_FIXED;
    facts.third_dtype = chooses_scales ? layout->dims.scale_dtype : c->dtype;
    facts.slots = c->slots;
    return facts;
}

bool uses_scaled_probes(const target *t, const check_case *c) {
    const qc_contract *contract = &t->contract;
    return !product_of(t)->has_plain_groups || contract->activations || contract->f32_scales ||
           contract->scale_range[0] || contract->scale_range[1] || contract->scale_spread ||
           contract->sum_bits || c->slots > 1;
}

static bool plain_probe_applies(const target *t, const check_case *c) {
    if (c->probe == PROBE_BITS_ZERO) {
        return product_of(t)->sample.fields[ROLE_ZERO].kind == FIELD_FLOAT;
    }
    /* No groupwise product takes its levels as an input. */
    return c->probe != PROBE_BITS_TABLE && c->probe < PLAIN_PROBE_COUNT &&
           (!probe_needs_f32_sums(c->probe) || t->contract.accumulate == QC_F32);
}

bool probe_applies(const target *t, const check_case *c) {
    const groupwise_product *product = product_of(t);
    if (c->layer) {
        return c->probe == PROBE_REALISTIC || c->probe == PROBE_REALISTIC_FEW;
    }
    uint32_t needed = options_needed_by(product, c->probe);
    if (~c->options & needed) {
        return false;
    }
    if (!uses_scaled_probes(t, c)) {
        return plain_probe_applies(t, c);
    }
    scaled_facts facts = facts_of_x(t);
    layer_layout sample = product->sample;
    if (product->format->scale_dtype_rule != SCALES_FIXED) {
        qc_dtype widest = format_scale_dtype(product->format, t->contract.scale_dtype, QC_F32);
        sample.fields[ROLE_SCALE].dtype = c->scale_dtype ? c->scale_dtype : widest;
    }
    return scaled_probe_applies((product_probe)c->probe, &facts, &sample, c->dtype,
                                t->contract.accumulate, c->k, c->group_size);
}

uint32_t options_needed_by(const groupwise_product *product, int32_t probe) {
    if (probe == PROBE_BITS_ZERO) {
        return product->options & QC_BIT(OPTION_ASYMMETRIC);
    }
    return probe == PROBE_BITS_BIAS ? QC_BIT(OPTION_BIAS) : 0;
}
