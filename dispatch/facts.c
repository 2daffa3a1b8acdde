#include "dispatch/facts.h"

#include "base/status.h"
#include "dispatch/formats.h"
#include "formats/format.h"

#include <ctype.h>

#define NAMED_FACT(name, member, type, scope)                                                      \
    { name, #member, offsetof(qc_contract, member), sizeof((qc_contract){0}.member), type, scope }
#define FACT(member, type, scope) NAMED_FACT(#member, member, type, scope)

const contract_fact contract_facts[CONTRACT_FACT_COUNT] = {
    FACT(accumulate, MEMBER_DTYPE, SCOPE_ANY),
    FACT(alignment, MEMBER_NUMBER, SCOPE_ANY),
    NAMED_FACT("deterministic", nondeterministic, MEMBER_DENIAL, SCOPE_ANY),
    FACT(zeroed_workspace, MEMBER_FLAG, SCOPE_ANY),
    FACT(batch_invariant, MEMBER_FLAG, SCOPE_ANY),
    FACT(zero_rule, MEMBER_WORD, SCOPE_PARAMETER),
    FACT(scale_rule, MEMBER_WORD, SCOPE_PARAMETER),
    FACT(quant_type, MEMBER_WORD, SCOPE_PARAMETER),
    FACT(block_n, MEMBER_HEIGHTS, SCOPE_PARAMETER),
    FACT(activations, MEMBER_WORD, SCOPE_QUANTIZED_X),
    FACT(quantizes, MEMBER_WORD, SCOPE_QUANTIZER),
    FACT(divisor, MEMBER_REAL, SCOPE_QUANTIZER),
    FACT(ties, MEMBER_WORD, SCOPE_QUANTIZER),
    FACT(x_scale_dtype, MEMBER_DTYPE, SCOPE_QUANTIZED_X),
    FACT(may_skip, MEMBER_FLAG, SCOPE_QUANTIZER),
    FACT(approximate, MEMBER_FLAG, SCOPE_QUANTIZER),
    FACT(sum_bits, MEMBER_NUMBER, SCOPE_PRODUCT),
    FACT(sum_span, MEMBER_NUMBER, SCOPE_PRODUCT),
    FACT(scale_range, MEMBER_RANGE, SCOPE_SCALES),
    FACT(scale_spread, MEMBER_NUMBER, SCOPE_SCALES),
    FACT(f32_scales, MEMBER_FLAG, SCOPE_PRODUCT),
    FACT(experts, MEMBER_WORD, SCOPE_EXPERTS),
    FACT(expert_alignment, MEMBER_NUMBER, SCOPE_EXPERTS),
    FACT(unrouted_slots, MEMBER_FLAG, SCOPE_EXPERTS),
};

const contract_fact *fact_named(const char *name) {
    FOR_EACH_FACT(fact) {
        if (strcmp(fact->name, name) == 0) {
            return fact;
        }
    }
    return NULL;
}

bool fact_applies(const contract_fact *fact, const char *format, const char *op) {
    const weight_format *description = format_find(format);
    bool is_product = format_underlying_product(description, op) != NULL;
    bool has_word = format_has_parameter(format, op, "activations");
    switch (fact->scope) {
    case SCOPE_ANY:
        return true;
    case SCOPE_PARAMETER:
        return format_has_parameter(format, op, fact->name);
    case SCOPE_SCALES:
        return is_product || (format_is_groupwise(description) && strcmp(op, "dequantize") == 0);
    case SCOPE_PRODUCT:
        return is_product;
    case SCOPE_QUANTIZED_X:
        return is_product || has_word;
    case SCOPE_QUANTIZER:
        return is_product != has_word;
    case SCOPE_EXPERTS:
        return format_has_parameter(format, op, "experts");
    }
    return false;
}

static const void *member_of(const contract_fact *fact, const qc_contract *contract) {
    return (const char *)contract + fact->offset;
}

const char *fact_word(const contract_fact *fact, const qc_contract *contract) {
    return *(const char *const *)member_of(fact, contract);
}

void fact_set_word(const contract_fact *fact, qc_contract *contract, const char *word) {
    *(const char **)((char *)contract + fact->offset) = word;
}

bool fact_is_equal(const contract_fact *fact, const qc_contract *a, const qc_contract *b) {
    if (fact->type == MEMBER_WORD && fact_word(fact, a) && fact_word(fact, b)) {
        return strcmp(fact_word(fact, a), fact_word(fact, b)) == 0;
    }
    return memcmp(member_of(fact, a), member_of(fact, b), fact->size) == 0;
}

bool fact_is_declared(const contract_fact *fact, const qc_contract *contract) {
    static const qc_contract blank;
    return !fact_is_equal(fact, contract, &blank);
}

void fact_copy(const contract_fact *fact, const qc_contract *from, qc_contract *to) {
    memcpy((char *)to + fact->offset, member_of(fact, from), fact->size);
}

const char *fact_choice(const contract_fact *fact, const char *format, int index) {
    const weight_format *description = format_find(format);
    const char *variant = format_param_name(description, DIM_VARIANT);
    if (variant && strcmp(variant, fact->name) == 0) {
        return index < MAX_FORMAT_VARIANTS ? description->variants[index].name : NULL;
    }
    bool is_scale_rule = fact == fact_named("scale_rule");
    return is_scale_rule && index < MAX_SCALE_RULES ? description->scale_rules[index] : NULL;
}

const char *fact_usual_choice(const contract_fact *fact, const qc_format_info *format) {
    return fact == fact_named("zero_rule") ? format->zero_rule : fact_choice(fact, format->name, 0);
}

static void spell_numbers(const contract_fact *fact, const int32_t *numbers, fact_spelling spelling,
                          qc_error *text) {
    static const char *const marks[][3] = {[SPELL_PLAIN] = {"", ",", ""},
                                           [SPELL_JSON] = {"[", ",", "]"},
                                           [SPELL_PYTHON] = {"[", ", ", "]"},
                                           [SPELL_C] = {"{", ", ", "}"}};
    error_append(text, "%s", marks[spelling][0]);
    for (size_t i = 0; i < fact->size / sizeof *numbers; i++) {
        if (fact->type == MEMBER_HEIGHTS && numbers[i] == 0) {
            break;
        }
        error_append(text, "%s%d", i ? marks[spelling][1] : "", numbers[i]);
    }
    error_append(text, "%s", marks[spelling][2]);
}

fact_text fact_value_text(const contract_fact *fact, const qc_contract *contract,
                          fact_spelling spelling) {
    static const char *const truths[][2] = {{"false", "true"}, {"False", "True"}};
    const void *member = member_of(fact, contract);
    const char *quote = spelling == SPELL_PLAIN ? "" : "\"";
    qc_error text = {""};
    switch (fact->type) {
    case MEMBER_FLAG:
    case MEMBER_DENIAL: {
        bool is_turned = fact->type == MEMBER_DENIAL && spelling != SPELL_C;
        qc_describe(&text, "%s",
                    truths[spelling == SPELL_PYTHON][*(const bool *)member != is_turned]);
        break;
    }
    case MEMBER_WORD:
        qc_describe(&text, "%s%s%s", quote, fact_word(fact, contract), quote);
        break;
    case MEMBER_DTYPE:
        qc_describe(&text, "%s%s%s", spelling == SPELL_C ? "qc_" : quote,
                    qc_dtype_name(*(const qc_dtype *)member), spelling == SPELL_C ? "" : quote);
        for (char *letter = text.message; spelling == SPELL_C && *letter; letter++) {
            *letter = (char)toupper((unsigned char)*letter);
        }
        break;
    case MEMBER_NUMBER:
        qc_describe(&text, "%d", *(const int32_t *)member);
        break;
    case MEMBER_REAL: {
        /* A divisor is a multiple of a half, and "%g" would write it in the caller's locale. */
        int halves = (int)(2 * *(const float *)member);
        qc_describe(&text, "%d%s", halves / 2, halves % 2 ? ".5" : "");
        break;
    }
    case MEMBER_HEIGHTS:
    case MEMBER_RANGE:
        spell_numbers(fact, member, spelling, &text);
        break;
    }
    fact_text value;
    snprintf(value.text, sizeof value.text, "%.63s", text.message);
    return value;
}
