/* The caller's contract, as `--require FACT=VALUE` gives it. */
#ifndef VERIFY_REQUIREMENTS_H
#define VERIFY_REQUIREMENTS_H

#include <quantcheck/verify.h>

typedef enum fact {
    /* What a kernel has to take. */
    FACT_BITS,
    FACT_DTYPE,
    FACT_GROUP_SIZES,
    FACT_BIAS,
    FACT_ACT_ORDER,
    FACT_SYMMETRIC,
    FACT_STRIDED,
    /* What it has to declare. */
    FACT_VIEWS,
    FACT_BATCH_INVARIANT,
    FACT_DETERMINISTIC,
    FACT_ZEROED_WORKSPACE,
    FACT_ACCUMULATE,
    FACT_ALIGNMENT,
    FACT_SCALE_DTYPE,
    /* The rest are in the table of dispatch/facts.h too. */
    FACT_ZERO_RULE,
    FACT_SCALE_RULE,
    FACT_QUANT_TYPE,
    FACT_BLOCK_N,
    FACT_SCALE_RANGE,
    FACT_SCALE_SPREAD,
    FACT_F32_SCALES,
    FACT_ACTIVATIONS,
    FACT_QUANTIZES,
    FACT_DIVISOR,
    FACT_TIES,
    FACT_X_SCALE_DTYPE,
    FACT_MAY_SKIP,
    FACT_APPROXIMATE,
    FACT_SUM_BITS,
    FACT_SUM_SPAN,
    FACT_EXPERTS,
    FACT_EXPERT_ALIGNMENT,
    FACT_UNROUTED_SLOTS,
    FACT_COUNT
} fact;

/* One value of one fact. A text that lists several values gives one of these for each. */
typedef struct requirement {
    fact fact;
    int64_t value; /* a number, twice a divisor, a qc_dtype, or 1 for true and 0 for false */
    int64_t last;  /* of a range that starts at `value` */
    bool is_any;   /* the kernel may set no limit */
    char word[24];
    char text[48]; /* such as "bits=4" */
    bool applied;  /* some kernel's operation has the fact */
} requirement;

enum {
    MAX_REQUIREMENTS = 64
};

typedef struct requirement_list {
    requirement items[MAX_REQUIREMENTS];
    int32_t count;
} requirement_list;

const char *requirement_name(const requirement *r);

/* `texts` ends in NULL, and may be NULL. */
qc_status requirements_parse(const char *const *texts, requirement_list *list, qc_error *error);

#endif
