#include "verify/obligations.h"

#include "base/status.h"
#include "dispatch/facts.h"
#include "verify/declared_facts.h"
#include "verify/plan/stand_in.h"

#include <inttypes.h>
#include <stdlib.h>

/* Chooses among cases. `context` is the caller's. */
typedef bool case_filter(const target *t, const check_case *c, const void *context);

static bool any_case(const target *t, const check_case *c, const void *context) {
    (void)t, (void)c, (void)context;
    return true;
}

static bool has_run(const case_result *result) {
    return result->verdict == VERDICT_PASSED || verdict_is_failure(result->verdict);
}

static bool ran_any(sibling_runs siblings, case_filter *wanted, const void *context) {
    for (const kernel_run *run = siblings.runs; run < siblings.runs + siblings.count; run++) {
        for (size_t i = 0; i < run->result_count; i++) {
            if (has_run(&run->results[i]) && wanted(&run->target, &run->results[i].c, context)) {
                return true;
            }
        }
    }
    return false;
}

static sibling_runs only(kernel_run *run) {
    return (sibling_runs){run, 1};
}

/* NULL if it declined no such case. One that it declined only when called comes first. */
static const case_result *find_declined(const kernel_run *run, case_filter *wanted,
                                        const void *context) {
    const case_result *found = NULL;
    for (const case_result *r = run->results; r < run->results + run->result_count; r++) {
        if (r->verdict == VERDICT_DECLINED && wanted(&run->target, &r->c, context) &&
            (!found || (r->declined_when_called && !found->declined_when_called))) {
            found = r;
        }
    }
    return found;
}

/* A part of a run may have only cases that the kernel declines, though it takes others. */
static bool takes_cases_of_other_parts(const kernel_run *run) {
    const qc_verify_options *options = run->target.options;
    if (options->part_count == 0 || options->shape_count > 0) {
        return false;
    }
    stand_in_search *search = stand_in_search_create(&run->target, case_is_run_when_called);
    bool takes = options->checkpoint || (search && stand_in_any(search));
    free(search);
    return takes;
}

/* `declined` may be NULL. */
static qc_status add_breach(kernel_run *run, verdict kind, const case_result *declined,
                            qc_error *message, qc_error *error) {
    if (declined && *declined->message) {
        error_append(message, "; %s%s", declined->declined_when_called ? "it said: " : "",
                     declined->message);
    }
    for (int i = 0; i < MAX_NOTES && run->notes.notes[i]; i++) {
        const char *note = run->notes.notes[i];
        if (strncmp(note, NOTE_ON_ALL, strlen(NOTE_ON_ALL)) == 0) {
            error_append(message, "; %s", note + strlen(NOTE_ON_ALL));
        }
    }
    return kernel_run_add_breach(run, kind, declined ? &declined->c : NULL, message->message,
                                 error);
}

/* Declining */

static bool has_shape(const target *t, const check_case *c, const void *context) {
    (void)t;
    const qc_shape *shape = context;
    if (c->m == 0 && c->n == 0) {
        return c->k == shape->n * shape->k;
    }
    return (c->m == 0 || c->m == shape->m) && (c->n == 0 || c->n == shape->n) && c->k == shape->k;
}

/* Whether the kernel may leave those cases undone: a sibling does them, and would get the call. */
static bool leaves_to_sibling(sibling_runs siblings, const case_result *declined,
                              case_filter *wanted, const void *context) {
    return !declined->declined_when_called && ran_any(siblings, wanted, context);
}

static qc_status check_named_shapes(sibling_runs siblings, kernel_run *run, qc_error *error) {
    const qc_verify_options *options = run->target.options;
    for (const qc_shape *shape = options->shapes; shape < options->shapes + options->shape_count;
         shape++) {
        const case_result *declined = find_declined(run, has_shape, shape);
        if (declined && !ran_any(only(run), has_shape, shape) &&
            !leaves_to_sibling(siblings, declined, has_shape, shape)) {
            qc_error message;
            qc_describe(&message,
                        "it declined the shape %" PRId64 ",%" PRId64 ",%" PRId64
                        ", which was asked for by name",
                        shape->m, shape->n, shape->k);
            return add_breach(run, VERDICT_UNTESTED, declined, &message, error);
        }
    }
    return QC_OK;
}

static qc_status check_something_ran(sibling_runs siblings, kernel_run *run, qc_error *error) {
    const qc_verify_options *options = run->target.options;
    if (ran_any(only(run), any_case, NULL) || takes_cases_of_other_parts(run)) {
        return QC_OK;
    }
    qc_error message = {"it declined every case, so nothing shows that it is right"};
    const case_result *declined = find_declined(run, any_case, NULL);
    if (declined) {
        bool excused = options->checkpoint && leaves_to_sibling(siblings, declined, any_case, NULL);
        return excused ? QC_OK : add_breach(run, VERDICT_UNTESTED, declined, &message, error);
    }
    bool narrowed = options->checkpoint || options->bits || options->dtype;
    if (run->result_count > 0 || narrowed || checks_our_own(options)) {
        return QC_OK;
    }
    qc_describe(&message, "its contract leaves no case, so nothing shows that it is right");
    return add_breach(run, VERDICT_UNTESTED, NULL, &message, error);
}

/* Requirements */

/* The suite's option that stands for the fact, or 0 if the operation lacks it. */
static uint32_t option_of(const target *t, fact which) {
    static const char *const names[FACT_COUNT] = {
        [FACT_BIAS] = "bias", [FACT_ACT_ORDER] = "act-order", [FACT_SYMMETRIC] = "asymmetric"};
    for (int i = 0; names[which] && t->suite->options && t->suite->options[i]; i++) {
        if (strcmp(t->suite->options[i], names[which]) == 0) {
            return QC_BIT(i) & target_whole_space(t).tensor_options;
        }
    }
    return 0;
}

static bool applies_to(const target *t, const requirement *r) {
    fact which = r->fact;
    case_space space = target_whole_space(t);
    switch (which) {
    case FACT_BITS:
        return space.widths != QC_BIT(0);
    case FACT_DTYPE:
    case FACT_SCALE_DTYPE:
        return space.dtypes != QC_BIT(QC_NONE);
    case FACT_GROUP_SIZES:
        return space.has_groups;
    case FACT_BIAS:
    case FACT_ACT_ORDER:
    case FACT_SYMMETRIC:
        return space_is_product(&space) || option_of(t, which);
    case FACT_STRIDED:
        return space.has_strided_x;
    case FACT_BATCH_INVARIANT:
        return space.has_m;
    default:
        return which < FACT_ZERO_RULE ||
               fact_applies(fact_named(requirement_name(r)), t->format->name, t->suite->op);
    }
}

static bool wants_option(const requirement *r) {
    return r->fact == FACT_SYMMETRIC ? !r->value : r->value;
}

static bool choice_admits(const target *t, qc_choice declared, const requirement *r) {
    if (!option_of(t, r->fact)) {
        return !wants_option(r);
    }
    return declared == QC_EITHER || (declared == QC_ALWAYS) == r->value;
}

static bool admits_group_size(const qc_contract *contract, int64_t size) {
    for (int i = 0; i < QC_MAX_GROUP_SIZES; i++) {
        if (contract->group_sizes[i] == size) {
            return true;
        }
    }
    return contract->group_sizes[0] == 0;
}

/* Without a declaration, scales have the format's type or else x's. */
static bool has_scale_dtype(const target *t, qc_dtype wanted) {
    planner p = planner_for(t, NULL, NULL);
    for (int32_t i = 0; i < p.precision_count; i++) {
        check_case c = plan_fit(&p, plan_draft(&p, BASE_LAYER, 1, 0), p.precisions[i]);
        if ((c.scale_dtype ? c.scale_dtype : c.dtype) == wanted) {
            return true;
        }
    }
    return p.space.takes_any_scale_dtype;
}

static bool contract_meets(const target *t, const requirement *r) {
    const qc_contract *declared = target_own_contract(t);
    const qc_contract *filled = &t->contract;
    case_space space = target_whole_space(t);
    switch (r->fact) {
    case FACT_BITS:
        return (declared->bits ? declared->bits : UINT32_MAX) & space.widths & QC_BIT(r->value);
    case FACT_DTYPE:
        return (declared->dtypes ? declared->dtypes : UINT32_MAX) & space.dtypes & QC_BIT(r->value);
    case FACT_GROUP_SIZES:
        return admits_group_size(declared, r->value);
    case FACT_BIAS:
        return choice_admits(t, declared->bias, r);
    case FACT_ACT_ORDER:
        return choice_admits(t, declared->act_order, r);
    case FACT_SYMMETRIC:
        return choice_admits(t, declared->symmetric, r);
    case FACT_STRIDED:
        return declared->strided || !r->value;
    case FACT_VIEWS:
        return declared->views || !r->value;
    case FACT_BATCH_INVARIANT:
        return declared->batch_invariant || !r->value;
    case FACT_DETERMINISTIC:
        return !declared->nondeterministic || !r->value;
    case FACT_ZEROED_WORKSPACE:
        return !declared->zeroed_workspace || r->value;
    case FACT_ACCUMULATE:
        /* Neither 16-bit type holds all the values of the other. */
        return filled->accumulate == QC_F32 || filled->accumulate == r->value;
    case FACT_ALIGNMENT:
        return filled->alignment <= r->value;
    case FACT_SCALE_DTYPE:
        return has_scale_dtype(t, (qc_dtype)r->value);
    default:
        return declared_fact_meets(t, declared, r);
    }
}

/* A requirement that the kernel take something, with what the filters need of it. */
typedef struct required_value {
    const requirement *r;
    uint32_t option;
    const check_case *declined; /* for the filters that look for a case like this one */
} required_value;

static bool has_value(const target *t, const check_case *c, const void *context) {
    (void)t;
    const required_value *wanted = context;
    int64_t value = wanted->r->value;
    switch (wanted->r->fact) {
    case FACT_BITS:
        return c->bits == value;
    case FACT_DTYPE:
        return c->dtype == value;
    case FACT_GROUP_SIZES:
        return c->group_size == (value == WHOLE_ROW ? c->k : value);
    case FACT_STRIDED:
        return c->strided == value;
    default:
        return ((c->options & wanted->option) != 0) == wants_option(wanted->r);
    }
}

static bool has_sizes_of(const check_case *a, const check_case *b) {
    return a->m == b->m && a->n == b->n && a->k == b->k && a->group_size == b->group_size &&
           a->bits == b->bits;
}

static bool has_sizes_and_value(const target *t, const check_case *c, const void *context) {
    const required_value *wanted = context;
    return has_sizes_of(c, wanted->declined) && has_value(t, c, context);
}

static bool differs_only_in_value(const target *t, const check_case *c, const void *context) {
    const required_value *wanted = context;
    const check_case *declined = wanted->declined;
    return has_sizes_of(c, declined) && !has_value(t, c, context) &&
           !((c->options ^ declined->options) & ~wanted->option) &&
           (c->dtype == declined->dtype || wanted->r->fact == FACT_DTYPE);
}

/* A case with the value that a kernel declined, where it takes the same case without. A width or a
 * group size may have shapes of its own, so those only have to be taken somewhere. */
static const case_result *find_unmet_shape(sibling_runs siblings, const kernel_run *run,
                                           required_value wanted) {
    if (wanted.r->fact == FACT_BITS || wanted.r->fact == FACT_GROUP_SIZES) {
        return NULL;
    }
    for (const case_result *r = run->results; r < run->results + run->result_count; r++) {
        wanted.declined = &r->c;
        if (r->verdict == VERDICT_DECLINED && r->c.scenario == SCENARIO_PLAIN &&
            r->c.view == VIEW_NONE && (!r->c.strided || wanted.r->fact == FACT_STRIDED) &&
            has_value(&run->target, &r->c, &wanted) &&
            ran_any(siblings, differs_only_in_value, &wanted) &&
            !ran_any(siblings, has_sizes_and_value, &wanted)) {
            return r;
        }
    }
    return NULL;
}

/* Whether the kernel takes a small layer with the required value. The plan need not have one: the
 * value may be an unusual group size, or its cases in another part of the run. */
static bool takes_small_layer_with(const target *t, const requirement *r) {
    target narrowed = *t;
    qc_contract *contract = &narrowed.contract;
    qc_choice choice = r->value ? QC_ALWAYS : QC_NEVER;
    contract->bits = r->fact == FACT_BITS ? QC_BIT(r->value) : contract->bits;
    contract->dtypes = r->fact == FACT_DTYPE ? QC_BIT(r->value) : contract->dtypes;
    contract->bias = r->fact == FACT_BIAS ? choice : contract->bias;
    contract->act_order = r->fact == FACT_ACT_ORDER ? choice : contract->act_order;
    contract->symmetric = r->fact == FACT_SYMMETRIC ? choice : contract->symmetric;
    if (r->fact == FACT_GROUP_SIZES) {
        memset(contract->group_sizes, 0, sizeof contract->group_sizes);
        contract->group_sizes[0] = r->value;
    }
    stand_in_search *search = stand_in_search_create(&narrowed, case_is_run_when_called);
    bool takes = search && stand_in_any(search);
    free(search);
    return takes;
}

static bool is_taken_somewhere(sibling_runs siblings, required_value wanted) {
    if (ran_any(siblings, has_value, &wanted)) {
        return true;
    }
    for (const kernel_run *run = siblings.runs; run < siblings.runs + siblings.count; run++) {
        const qc_verify_options *options = run->target.options;
        bool declined = find_declined(run, has_value, &wanted) != NULL;
        /* On the caller's own shapes, and in a run that stopped early, only what was seen counts.
         */
        bool by_results = options->shape_count > 0 || options->checkpoint || options->only_case ||
                          wanted.r->fact == FACT_STRIDED || run->failures > 0;
        if (contract_meets(&run->target, wanted.r) &&
            (by_results ? !declined : takes_small_layer_with(&run->target, wanted.r))) {
            return true;
        }
    }
    return false;
}

static qc_status check_takes(sibling_runs siblings, const requirement *r, qc_error *error) {
    kernel_run *first = siblings.runs;
    required_value wanted = {r, option_of(&first->target, r->fact)};
    qc_error message;
    if (!is_taken_somewhere(siblings, wanted)) {
        const case_result *declined = find_declined(first, has_value, &wanted);
        qc_describe(&message, "%s is required, but %s", r->text,
                    contract_meets(&first->target, r) ? "it declines every such case"
                                                      : "its contract does not take that");
        return add_breach(first, VERDICT_UNMET, declined, &message, error);
    }
    for (kernel_run *run = first; run < first + siblings.count; run++) {
        const case_result *declined = find_unmet_shape(siblings, run, wanted);
        if (declined) {
            qc_describe(&message,
                        "%s is required, but it declines that on a shape which it takes otherwise",
                        r->text);
            return add_breach(run, VERDICT_UNMET, declined, &message, error);
        }
    }
    return QC_OK;
}

static qc_status check_requirement(sibling_runs siblings, requirement *r, qc_error *error) {
    if (!applies_to(&siblings.runs->target, r)) {
        return QC_OK;
    }
    r->applied = true;
    if (r->fact < FACT_STRIDED || (r->fact == FACT_STRIDED && r->value)) {
        TRY(check_takes(siblings, r, error));
    }
    for (kernel_run *run = siblings.runs; run < siblings.runs + siblings.count; run++) {
        if (r->fact > FACT_STRIDED && !contract_meets(&run->target, r)) {
            qc_error message;
            qc_describe(&message, "%s is required, but its contract does not promise that",
                        r->text);
            TRY(add_breach(run, VERDICT_UNMET, NULL, &message, error));
        }
    }
    return QC_OK;
}

qc_status check_obligations(sibling_runs siblings, requirement_list *requirements,
                            qc_error *error) {
    const qc_verify_options *options = siblings.runs->target.options;
    bool may_decline = options->brief || options->only_case;
    for (size_t i = 0; i < siblings.count && !may_decline; i++) {
        TRY(options->shape_count > 0 ? check_named_shapes(siblings, &siblings.runs[i], error)
                                     : check_something_ran(siblings, &siblings.runs[i], error));
    }
    for (int32_t i = 0; i < requirements->count; i++) {
        TRY(check_requirement(siblings, &requirements->items[i], error));
    }
    return QC_OK;
}
