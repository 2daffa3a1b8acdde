/* The facts of a contract that have one name in Python, on the command line and in reports. */
#ifndef DISPATCH_FACTS_H
#define DISPATCH_FACTS_H

#include <quantcheck/ops.h>

typedef enum member_type {
    MEMBER_FLAG,
    MEMBER_DENIAL, /* a bool that is the fact's opposite */
    MEMBER_WORD,
    MEMBER_DTYPE,
    MEMBER_NUMBER,
    MEMBER_REAL,
    MEMBER_HEIGHTS, /* up to QC_MAX_BLOCK_HEIGHTS numbers */
    MEMBER_RANGE    /* two numbers */
} member_type;

/* The operations that a fact says something of. */
typedef enum fact_scope {
    SCOPE_ANY,
    SCOPE_PARAMETER,   /* those with a parameter of its name */
    SCOPE_SCALES,      /* those that apply the scales of a groupwise layer */
    SCOPE_PRODUCT,     /* a groupwise product */
    SCOPE_QUANTIZED_X, /* the same, or a quantizer of x */
    SCOPE_QUANTIZER,   /* the same, unless x arrives quantized */
    SCOPE_EXPERTS
} fact_scope;

typedef struct contract_fact {
    const char *name;
    const char *member; /* of qc_contract */
    size_t offset, size;
    member_type type;
    fact_scope scope;
} contract_fact;

enum {
    CONTRACT_FACT_COUNT = 24
};

extern const contract_fact contract_facts[CONTRACT_FACT_COUNT];

#define FOR_EACH_FACT(fact)                                                                        \
    for (const contract_fact *(fact) = contract_facts;                                             \
         (fact) < contract_facts + CONTRACT_FACT_COUNT; (fact)++)

/* NULL if there is no such fact. */
const contract_fact *fact_named(const char *name);
bool fact_applies(const contract_fact *fact, const char *format, const char *op);

bool fact_is_declared(const contract_fact *fact, const qc_contract *contract);
bool fact_is_equal(const contract_fact *fact, const qc_contract *a, const qc_contract *b);
void fact_copy(const contract_fact *fact, const qc_contract *from, qc_contract *to);

/* Both for a MEMBER_WORD. */
const char *fact_word(const contract_fact *fact, const qc_contract *contract);
void fact_set_word(const contract_fact *fact, qc_contract *contract, const char *word);
/* The words of a fact whose choices depend on the format: `zero_rule`, `quant_type` or
 * `scale_rule`. NULL past the last. */
const char *fact_choice(const contract_fact *fact, const char *format, int index);
/* The one of those that holds if none is declared, or NULL. */
const char *fact_usual_choice(const contract_fact *fact, const qc_format_info *format);

typedef enum fact_spelling {
    SPELL_PLAIN, /* as `--require` takes it */
    SPELL_JSON,
    SPELL_PYTHON,
    SPELL_C /* the member's value, so a MEMBER_DENIAL is not turned round */
} fact_spelling;

typedef struct fact_text {
    char text[64];
} fact_text;

/* The value of a fact in a validated contract. A word must not be NULL. */
fact_text fact_value_text(const contract_fact *fact, const qc_contract *contract,
                          fact_spelling spelling);

#endif
