/* The cases of `gemm_experts`, and their calls. */
#include "base/status.h"
#include "base/tensor.h"
#include "formats/activations.h"
#include "formats/list.h"
#include "verify/attempt.h"
#include "verify/experts/experts.h"
#include "verify/experts/stacking.h"
#include "verify/groupwise/groupwise.h"

#include <assert.h>
#include <inttypes.h>
#include <pthread.h>

enum {
    MOST_OPTIONS = 32,
    MOST_EXPERTS = 1 << 16,
    COMPLETE_ALIGNMENT = 16,
    /* One top-k case in so many has one slot, and as many have unrouted ones. */
    SLOT_OPTION_RARITY = 4,
    /* Past so many elements in a masked x and y, or in the slots' outputs, a case has fewer. */
    MOST_MASKED_ELEMENTS = 1 << 24,
    MOST_SLOT_OUTPUTS = 1 << 23,
    STREAM_SLOTS = 0x736c6f74
};

static const char *const OPTION_NAMES[ROUTING_OPTION_COUNT] = {
    [ROWS_TO_ONE_EXPERT] = "one-expert",
    [ROWS_EMPTY_FIRST] = "empty-first",
    [ROWS_EMPTY_LAST] = "empty-last",
    [ROWS_EMPTY_RUN] = "empty-run",
    [ROWS_TILE_EDGES] = "tile-edges",
    [ROWS_SKEWED] = "skewed",
    [ROWS_ONE_IN_ALL] = "one-row",
    [OPTION_ONE_SLOT] = "one-slot",
    [OPTION_UNROUTED] = "unrouted",
    [OPTION_MASKED] = "masked",
    [OPTION_TOP_K] = "top-k",
    [OPTION_ALIGNED] = "aligned",
};

typedef struct suite_context {
    const check_suite *gemm;
    int32_t first_option;
    const char *option_names[MOST_OPTIONS + 1];
} suite_context;

static const suite_context *context_of(const target *t) {
    return t->suite->context;
}

uint32_t routing_option_bit(const target *t, routing_option option) {
    return QC_BIT(context_of(t)->first_option + option);
}

uint32_t routing_option_bits(const target *t) {
    return ~(routing_option_bit(t, 0) - 1);
}

static uint32_t sharing_bits(const target *t) {
    return routing_option_bit(t, ROWS_EVEN) - routing_option_bit(t, 0);
}

routing_option row_sharing_of(const target *t, const check_case *c) {
    routing_option sharing = 0;
    while (sharing < ROWS_EVEN && !has_routing_option(t, c, sharing)) {
        sharing++;
    }
    return sharing;
}

check_case with_row_sharing(const target *t, check_case c, routing_option sharing) {
    c.options &= ~sharing_bits(t);
    c.options |= sharing == ROWS_EVEN ? 0 : routing_option_bit(t, sharing);
    return c;
}

target one_expert_target(const target *t) {
    target one = *t;
    one.suite = context_of(t)->gemm;
    one.run = NULL;
    return one;
}

check_case one_expert_case(const target *t, const check_case *c, int64_t rows) {
    check_case one = *c;
    one.m = rows;
    one.options &= ~routing_option_bits(t);
    one.experts = one.slots = 0;
    one.scenario = SCENARIO_PLAIN;
    one.strided = false;
    one.view = VIEW_NONE;
    memset(one.viewed, 0, sizeof one.viewed);
    return one;
}

bool experts_share_x(const target *t, const check_case *c) {
    activation_facts facts;
    if (t->contract.activations && activation_facts_of(&t->contract, &facts, NULL) == QC_OK) {
        return c->slots > 1 || activation_rows_share_a_scale(&facts.scheme);
    }
    /* Only experts that are drawn apart have group indices of their own. On these probes a row
     * stays finite with any of them, which is all that a slot with no weight needs. */
    bool may_be_apart =
        has_option(c, OPTION_ACT_ORDER) && probe_can_be_halved(c->probe) && !slots_are_summed(t, c);
    return c->slots > 1 && !may_be_apart;
}

static bool takes_every_routing(const target *t) {
    return t->contract.complete && !t->contract.experts;
}

static routing_kind kind_of(const target *t, uint32_t options) {
    if (options & routing_option_bit(t, OPTION_TOP_K)) {
        return ROUTING_TOP_K;
    }
    return options & routing_option_bit(t, OPTION_MASKED) ? ROUTING_MASKED
                                                          : routing_named(t->contract.experts);
}

static int64_t alignment_of(const target *t, const check_case *c) {
    return has_routing_option(t, c, OPTION_ALIGNED) ? COMPLETE_ALIGNMENT
                                                    : max_i64(t->contract.expert_alignment, 1);
}

/* Those of a case with that routing, beside the option that chooses it. */
static uint32_t options_of_kind(const target *t, routing_kind kind) {
    uint32_t options = sharing_bits(t);
    if (kind == ROUTING_TOP_K) {
        bool may_be_unrouted = t->contract.unrouted_slots || takes_every_routing(t);
        options &= ~routing_option_bit(t, ROWS_ONE_IN_ALL);
        options |= routing_option_bit(t, OPTION_ONE_SLOT) |
                   (may_be_unrouted ? routing_option_bit(t, OPTION_UNROUTED) : 0);
    }
    return options;
}

static uint32_t options_choosing_kind(const target *t) {
    if (!takes_every_routing(t)) {
        return 0;
    }
    if (t->options->top_k) {
        return routing_option_bit(t, OPTION_TOP_K);
    }
    return routing_option_bit(t, OPTION_MASKED) | routing_option_bit(t, OPTION_TOP_K) |
           routing_option_bit(t, OPTION_ALIGNED);
}

/* A run that names a number of slots is for top-k routing alone. */
static uint32_t options_required_by_run(const target *t) {
    return t->options->top_k ? options_choosing_kind(t) : 0;
}

static void add_note(case_space *space, const char *note) {
    for (int i = 0; i + 1 < MAX_NOTES; i++) {
        if (!space->notes[i]) {
            space->notes[i] = note;
            return;
        }
    }
}

static void describe_space(const target *t, case_space *space) {
    target one = one_expert_target(t);
    one.suite->describe_space(&one, space);
    uint32_t required = options_required_by_run(t);
    space->required_options |= required;
    int32_t kept = 0;
    for (int32_t i = 0; i < space->variant_count; i++) {
        if (!(space->variants[i] & space->batched_option)) {
            space->variants[kept++] = space->variants[i] | required;
        }
    }
    routing_kind kind = kind_of(t, required);
    uint32_t options = options_of_kind(t, kind) | options_choosing_kind(t);
    for (routing_option option = 0; option < ROUTING_OPTION_COUNT; option++) {
        if (options & routing_option_bit(t, option)) {
            assert(kept < MAX_VARIANTS);
            space->variants[kept++] = space->required_options | routing_option_bit(t, option);
        }
    }
    space->variant_count = kept;
    space->batched_option = 0;
    space->routing_options = routing_option_bits(t);
    space->unusual_options &= ~routing_option_bits(t);
    space->has_strided_x &= kind != ROUTING_MASKED;
    if (kind != ROUTING_TOP_K && t->options->top_k) {
        add_note(space,
                 NOTE_ON_ALL "the run names a number of slots, but the routing is not top-k");
    }
    if (kind == ROUTING_MASKED && t->contract.batch_invariant) {
        add_note(space, "batch invariance: the rows of a masked x are not called apart");
    }
}

static uint32_t draw_options(const target *t, uint32_t given, rng *random) {
    target one = one_expert_target(t);
    uint32_t own = given & routing_option_bits(t);
    if (options_choosing_kind(t) && !(own & options_choosing_kind(t))) {
        routing_option choice =
            (routing_option)rng_between(random, OPTION_MASKED, ROUTING_OPTION_COUNT);
        own |= choice < ROUTING_OPTION_COUNT ? routing_option_bit(t, choice) : 0;
    }
    /* A single row would waste a large case, so in its place stand even shares. */
    routing_option sharing = (routing_option)rng_below(random, ROWS_EVEN);
    if (!(own & sharing_bits(t)) && sharing != ROWS_ONE_IN_ALL) {
        own |= routing_option_bit(t, sharing);
    }
    for (routing_option option = OPTION_ONE_SLOT; option <= OPTION_UNROUTED; option++) {
        if (rng_below(random, SLOT_OPTION_RARITY) == 0) {
            own |= routing_option_bit(t, option) & options_of_kind(t, kind_of(t, own));
        }
    }
    uint32_t drawn = one.suite->draw_options(&one, given & ~routing_option_bits(t), random);
    return own | (drawn & ~QC_BIT(OPTION_BATCHED));
}

/* A layer always gets the same number, so that a kernel compiles for it once. The least layer has
 * more than a byte counts. */
static int32_t usual_expert_count(const check_case *c) {
    static const struct {
        int64_t most_weights;
        int32_t experts;
    } by_size[] = {{1 << 10, 260}, {6 << 10, 33}, {1 << 14, 5}, {1 << 15, 4},
                   {1 << 16, 16},  {1 << 18, 8},  {1 << 21, 3}};
    for (size_t i = 0; i < LENGTH(by_size); i++) {
        if (c->n * c->k <= by_size[i].most_weights) {
            return by_size[i].experts;
        }
    }
    return 2;
}

static int32_t choose_expert_count(const target *t, const check_case *c) {
    if (t->options->expert_count) {
        return t->options->expert_count;
    }
    int64_t count = usual_expert_count(c);
    if (kind_of(t, c->options) == ROUTING_MASKED) {
        count = min_i64(count, max_i64(MOST_MASKED_ELEMENTS / max_i64(c->m * (c->n + c->k), 1), 2));
    }
    return (int32_t)max_i64(count, t->options->top_k + 1);
}

static int32_t choose_slots(const target *t, const check_case *c) {
    static const int32_t usual[] = {1, 2, 2, 3, 4, 8};
    if (t->options->top_k) {
        return t->options->top_k;
    }
    rng random = {case_seed(t->suite, c, STREAM_SLOTS)};
    int64_t affordable = max_i64(MOST_SLOT_OUTPUTS / max_i64(c->m * c->n, 1), 2);
    int64_t most = c->layer ? 1 : min_i64(c->experts, affordable);
    return (int32_t)min_i64(usual[rng_below(&random, LENGTH(usual))], most);
}

static void fit(const target *t, check_case *c) {
    target one = one_expert_target(t);
    uint32_t own = (c->options & routing_option_bits(t)) | options_required_by_run(t);
    c->options &= ~own;
    one.suite->fit(&one, c);
    c->options |= own;
    /* These shares differ most from those of the scenario's earlier call. */
    if (c->scenario >= SCENARIO_NEW_WEIGHTS) {
        *c = with_row_sharing(t, *c, ROWS_SKEWED);
    }
    c->experts = c->experts ? c->experts : choose_expert_count(t, c);
    if (kind_of(t, c->options) != ROUTING_TOP_K) {
        c->slots = 0;
    } else if (c->slots == 0) {
        c->slots = choose_slots(t, c);
    }
    /* The planner's plain probe is the one that it uses most, so the slots are summed in it. */
    if (c->probe == PROBE_SPARSE_X && c->slots > 1 && !has_routing_option(t, c, OPTION_ONE_SLOT)) {
        c->probe = PROBE_SPARSE_W;
    }
    /* So many rows hold the wanted ones with their padding, however they are shared out. */
    int64_t alignment = alignment_of(t, c);
    if (c->m % alignment != 0 && t->options->shape_count == 0) {
        c->m = alignment * (ceil_div(c->m, alignment) + min_i64(c->m, c->experts) - 1);
    }
}

/* The checkpoint's layer is one expert among made-up ones. */
static qc_status plan_layer(const target *t, case_list *list, qc_error *error) {
    target one = one_expert_target(t);
    case_list own = {0};
    qc_status status = one.suite->plan_layer(&one, &own, error);
    for (size_t i = 0; status == QC_OK && i < own.count; i++) {
        check_case c = own.cases[i];
        fit(t, &c);
        if (experts_share_x(t, &c)) {
            case_list_note(list, NOTE_ON_ALL "a checkpoint's layer cannot be an expert that shares "
                                             "rows of x, or their scale, with others");
        } else {
            status = case_list_add(list, &c, error);
        }
    }
    for (int i = 0; i < MAX_NOTES && own.notes[i]; i++) {
        case_list_note(list, own.notes[i]);
    }
    case_list_free(&own);
    return status;
}

static bool has_several(uint32_t set) {
    return (set & (set - 1)) != 0;
}

static bool suits_run(int32_t value, int32_t wanted) {
    return !wanted || value == wanted;
}

/* A case may come from a name that the user typed. */
static qc_status check_case_exists(const target *t, const check_case *c, qc_error *error) {
    routing_kind kind = kind_of(t, c->options);
    uint32_t own = c->options & routing_option_bits(t);
    int64_t alignment = alignment_of(t, c);
    if (own & ~(options_of_kind(t, kind) | options_choosing_kind(t)) ||
        has_several(own & sharing_bits(t)) || has_several(own & options_choosing_kind(t)) ||
        has_option(c, OPTION_BATCHED)) {
        return QC_FAIL(error, QC_ERROR_VALUE, "an option does not suit this routing");
    }
    if (c->experts < 1 || c->experts > MOST_EXPERTS || c->slots > min_i64(c->experts, MOST_SLOTS) ||
        (c->slots > 0) != (kind == ROUTING_TOP_K)) {
        return QC_FAIL(
            error, QC_ERROR_SHAPE,
            "a case has 1 to %d experts, and with top-k routing 1 to %d of them for each row",
            MOST_EXPERTS, MOST_SLOTS);
    }
    if (!suits_run(c->experts, t->options->expert_count) ||
        !suits_run(c->slots, t->options->top_k)) {
        return QC_FAIL(error, QC_ERROR_SHAPE, "the run is for other numbers of experts or slots");
    }
    if (c->m % alignment != 0) {
        return QC_FAIL(error, QC_ERROR_SHAPE,
                       "M = %" PRId64 " is not a multiple of the expert_alignment, %" PRId64, c->m,
                       alignment);
    }
    if ((has_routing_option(t, c, ROWS_ONE_IN_ALL) && kind == ROUTING_COUNTS &&
         c->m != alignment) ||
        ((c->strided || c->scenario == SCENARIO_BATCH) && kind == ROUTING_MASKED) ||
        (c->layer && experts_share_x(t, c))) {
        return QC_FAIL(error, QC_ERROR_SHAPE, "this routing has no such case");
    }
    return QC_OK;
}

static qc_status describe(const target *t, const check_case *c, qc_call *call, qc_error *error) {
    TRY(check_case_exists(t, c, error));
    target one = one_expert_target(t);
    check_case layer = one_expert_case(t, c, c->m);
    qc_call ordinary = {.format = call->format, .op = one.suite->op};
    TRY(one.suite->describe(&one, &layer, &ordinary, error));
    *call = stacked_call(&ordinary, c->experts, kind_of(t, c->options), c->slots);
    qc_set_int(call, "expert_alignment", alignment_of(t, c));
    qc_set_bool(call, "unrouted_slots", has_routing_option(t, c, OPTION_UNROUTED));
    return QC_OK;
}

qc_status validate_expert_options(const char *op, int32_t expert_count, int32_t top_k,
                                  qc_error *error) {
    if ((expert_count || top_k) && op && strcmp(op, EXPERTS_OP) != 0) {
        return QC_FAIL(error, QC_ERROR_VALUE,
                       "only " EXPERTS_OP " has a number of experts or of slots");
    }
    if (expert_count < 0 || expert_count > MOST_EXPERTS || top_k < 0 || top_k > MOST_SLOTS ||
        (expert_count && top_k > expert_count)) {
        return QC_FAIL(error, QC_ERROR_VALUE,
                       "there can be 1 to %d experts, and 1 to %d of them for each row",
                       MOST_EXPERTS, MOST_SLOTS);
    }
    return QC_OK;
}

static suite_context contexts[FORMAT_COUNT];
static check_suite suites[FORMAT_COUNT];
static size_t suite_count;

static void add_suite(const check_suite *gemm) {
    suite_context *context = &contexts[suite_count];
    context->gemm = gemm;
    for (; gemm->options[context->first_option]; context->first_option++) {
        context->option_names[context->first_option] = gemm->options[context->first_option];
    }
    assert(context->first_option + ROUTING_OPTION_COUNT <= MOST_OPTIONS);
    memcpy(context->option_names + context->first_option, OPTION_NAMES, sizeof OPTION_NAMES);
    suites[suite_count++] = (check_suite){
        .format = gemm->format,
        .op = EXPERTS_OP,
        .probes = gemm->probes,
        .options = context->option_names,
        .describe_space = describe_space,
        .draw_options = draw_options,
        .fit = fit,
        .plan_layer = plan_layer,
        .describe = describe,
        .fill = experts_fill,
        .context = context,
    };
}

static void make_suites(void) {
    for (size_t i = 0; groupwise_suite_at(i); i++) {
        const check_suite *gemm = groupwise_suite_at(i);
        if (strcmp(gemm->op, format_fullest_product(format_find(gemm->format))->op) == 0) {
            add_suite(gemm);
        }
    }
}

const check_suite *experts_suite_at(size_t index) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, make_suites);
    return index < suite_count ? &suites[index] : NULL;
}
