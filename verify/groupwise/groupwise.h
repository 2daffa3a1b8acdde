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
    bool takes_codes;    /* it is the product's twin that takes x as codes and scales */
    layer_layout sample; /* of a small layer, which shows how each role is stored */
    /* W is (code - zero) * scale, by groups along K, and the kernel chooses the type of the scales.
     */
    bool has_plain_groups;
    /* Notes for the report, on why a kernel or a layer has no case. */
    char other_types_note[NOTE_SIZE], no_bias_note[NOTE_SIZE], uneven_groups_note[NOTE_SIZE];
} groupwise_product;

/* Enumeration ends with NULL. */
const check_suite *groupwise_suite_at(size_t index);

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
uint32_t options_excluded(const target *t);
uint32_t options_required(const target *t);

/* Whether the case gets the scaled probes, and not the plain ones. */
bool uses_scaled_probes(const target *t, const check_case *c);
/* The first has only `x_form`, `x` and `f32_scales`. */
scaled_facts facts_of_x(const target *t);
scaled_facts facts_of_case(const target *t, const check_case *c, const layer_layout *layout);

/* The options without which the probe has nothing to show. */
uint32_t options_needed_by(const groupwise_product *product, int32_t probe);
/* Whether the case's probe suits the format, the contract and the case's options. A case with no
 * sizes and no type stands for any. */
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

/* Sets the call's inputs and parameters that concern x, and writes the scaled probes' x there. */
void declare_x_inputs(const target *t, const check_case *c, qc_call *call);
void write_x_inputs(const probe_operands *o, const qc_call *call);

#endif
