/* The suites of the groupwise products. There is one for each product in a format's description,
 * and it learns all that it knows of the format from there. */
#ifndef VERIFY_GROUPWISE_GROUPWISE_H
#define VERIFY_GROUPWISE_GROUPWISE_H

#include "formats/format.h"
#include "verify/loaded_layer.h"
#include "verify/probes/probes.h"
#include "verify/suite.h"

/* With none on, a case is the plainest that the format has. */
typedef enum groupwise_option {
    OPTION_BIAS,
    OPTION_ASYMMETRIC,
    OPTION_ACT_ORDER,
    OPTION_SHARD,          /* with act-order: half the inputs of a layer, so groups are uneven */
    OPTION_NO_GROUP_INDEX, /* for complete kernels only */
    OPTION_BATCHED,        /* x has rank 3 */
    /* The product's switches follow, and then each variant of the format but its default. */
    COMMON_OPTION_COUNT,
    MAX_GROUPWISE_OPTIONS = COMMON_OPTION_COUNT + MAX_PRODUCT_SWITCHES + MAX_FORMAT_VARIANTS
} groupwise_option;

enum {
    SHARD_COUNT = 2,
    NOTE_SIZE = 256
};

/* A suite's context. Sets of options have the QC_BIT of each. */
typedef struct groupwise_product {
    const weight_format *format;
    const format_product *product;
    const char *option_names[MAX_GROUPWISE_OPTIONS + 1];
    int32_t option_count, switch_count;
    uint32_t options;          /* those that any kernel may be given */
    uint32_t complete_options; /* those that only a complete kernel is given */
    uint32_t variant_options;
    bool has_float_zeros;
    /* Notes for the report, on why a kernel or a layer has no case. */
    char other_types_note[NOTE_SIZE], no_bias_note[NOTE_SIZE], uneven_groups_note[NOTE_SIZE];
} groupwise_product;

/* Enumeration ends with NULL. */
const check_suite *groupwise_suite_at(size_t index);

/* The checker knows only layers of the form (code - zero) * scale, by groups along K. For any
 * other, this gives QC_ERROR_STATE, which ends a run, so that no part of a layer goes unchecked. */
qc_status require_plain_groups(const packed_layer *layer, qc_error *error);

static inline const groupwise_product *product_of(const target *t) {
    return t->suite->context;
}

static inline bool has_option(const check_case *c, int32_t option) {
    return c->options & QC_BIT(option);
}

/* The option that selects a variant other than the default, which is variant 0. */
static inline int32_t variant_option(const groupwise_product *p, int32_t variant) {
    return COMMON_OPTION_COUNT + p->switch_count + variant - 1;
}

/* The rest is shared by the files of this folder. */

/* The options that a contract rules out, and those that it demands. */
uint32_t options_excluded(const qc_contract *contract);
uint32_t options_required(const target *t);

/* Whether the case's probe suits its options and the kernel's accumulator. */
bool probe_applies(const target *t, const check_case *c);
/* Whether the product takes the case's groups. */
bool groups_suit_product(const format_product *product, const check_case *c);

/* The case's layer, with no data. */
qc_status case_lay_out(const target *t, const check_case *c, packed_layer *layer, qc_error *error);

/* Members of the suites. */
void groupwise_describe_space(const target *t, case_space *space);
uint32_t groupwise_draw_options(const target *t, uint32_t given, rng *random);
void groupwise_fit(const target *t, check_case *c);
qc_status groupwise_plan_layer(const target *t, case_list *list, qc_error *error);
qc_status groupwise_describe(const target *t, const check_case *c, qc_call *call, qc_error *error);
qc_status groupwise_fill(const target *t, const check_case *c, problem *p, qc_error *error);

/* Gives the problem, whose inputs are written, the product of the operands as its answer.
 * QC_ERROR_STATE if the reference reads other weights from those inputs. */
qc_status groupwise_answer(const check_case *c, const probe_operands *o, problem *p,
                           qc_error *error);

#endif
