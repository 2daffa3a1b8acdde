/* A case is made from its name, so each step here makes new data: the result can be replayed. */
#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "verify/diagnosis/steps.h"

enum {
    SEEDS_FOR_A_PIN = 8,
    LEAST_GROUP = 8 /* a smaller one makes a case no plainer */
};

static bool adopt_if_it_fails(diagnosis_run *run, attempt *best, const check_case *c) {
    if (case_equal(c, &best->c)) {
        return false;
    }
    attempt other;
    bool fails = diagnosis_run_attempt(run, c, &other) == ANSWER_FAILS;
    attempt_free(fails ? best : &other);
    if (fails) {
        *best = other;
    }
    return fails;
}

/* A small case may miss the fault by luck, so it gets a second seed. */
static bool adopt_either_seed(diagnosis_run *run, attempt *best, const check_case *c) {
    check_case second = reseeded(*c, 1);
    return adopt_if_it_fails(run, best, c) ||
           (!case_is_large(c) && adopt_if_it_fails(run, best, &second));
}

/* Where every tensor is a view, one of them may be enough. */
static void narrow_view(diagnosis_run *run, attempt *best) {
    qc_call call;
    if (best->c.view == VIEW_NONE || *best->c.viewed ||
        case_plan(run->target, &best->c, &call, NULL) != QC_OK) {
        return;
    }
    for (int i = 0; i < QC_MAX_INPUTS + QC_MAX_OUTPUTS && !*best->c.viewed; i++) {
        const qc_argument *argument =
            i < QC_MAX_INPUTS ? &call.inputs[i] : &call.outputs[i - QC_MAX_INPUTS];
        if (argument->name && tensor_present(&argument->tensor)) {
            check_case c = best->c;
            snprintf(c.viewed, sizeof c.viewed, "%s", argument->name);
            adopt_if_it_fails(run, best, &c);
        }
    }
}

/* Only the second call's output is judged, but the first may crash, hang or give an error. */
static void try_larger_call_alone(diagnosis_run *run, attempt *best) {
    if (best->c.scenario == SCENARIO_AFTER_LARGE && best->outcome.verdict != VERDICT_WRONG) {
        check_case larger = case_earlier(run->target, &best->c);
        check_case with_own_seed = larger;
        with_own_seed.seed = best->c.seed;
        if (!adopt_if_it_fails(run, best, &with_own_seed)) {
            adopt_if_it_fails(run, best, &larger);
        }
    }
}

static void simplify(diagnosis_run *run, attempt *best) {
    check_case c = best->c;
    /* A failure that comes and goes needs its repeats in order to be replayed. */
    if (!run->erratic && best->outcome.verdict != VERDICT_UNREPEATABLE) {
        c.scenario = SCENARIO_PLAIN;
        adopt_if_it_fails(run, best, &c);
        try_larger_call_alone(run, best);
    }
    c = best->c;
    c.strided = false;
    c.view = VIEW_NONE;
    memset(c.viewed, 0, sizeof c.viewed);
    adopt_if_it_fails(run, best, &c);
    narrow_view(run, best);
    c = best->c;
    c.placement = PLACEMENT_MARGINS;
    adopt_if_it_fails(run, best, &c);
    for (int option = 31; option >= 0; option--) {
        c = best->c;
        if (case_drop_option(run, &c, option)) {
            adopt_either_seed(run, best, &c);
        }
    }
}

/* 1, 2, 3, 4, 5, 8, 9, 16, 17, ...: tile sizes, and the first size past each. */
static int64_t next_landmark(int64_t size) {
    return size < 4 || is_power_of_two(size) ? size + 1
                                             : (int64_t)1 << (64 - __builtin_clzll((uint64_t)size));
}

/* Failures come and go with the remainder of a size, so this climbs from 1 instead of halving. */
static void shrink_dimension(diagnosis_run *run, attempt *best, case_axis d) {
    int64_t passes = 0;
    for (int64_t size = d == DIMENSION_GROUP ? LEAST_GROUP : 1; size < case_size(&best->c, d);
         size = d == DIMENSION_GROUP ? 2 * size : next_landmark(size)) {
        check_case c = best->c;
        if (size <= passes || !case_resize_up(run, &c, d, size) ||
            case_size(&c, d) >= case_size(&best->c, d)) {
            continue;
        }
        if (!adopt_either_seed(run, best, &c)) {
            passes = case_size(&c, d);
        }
    }
    for (int64_t high = case_size(&best->c, d); high - passes > 1 && d != DIMENSION_GROUP;) {
        int64_t middle = passes + (high - passes) / 2;
        check_case c = best->c;
        if (!case_resize_up(run, &c, d, middle) || case_size(&c, d) >= high ||
            adopt_if_it_fails(run, best, &c)) {
            high = middle;
        } else {
            passes = case_size(&c, d);
        }
    }
}

/* The numbers of slots and of experts, where a case has them. */
static void shrink_routing(diagnosis_run *run, attempt *best) {
    for (int32_t slots = 1; slots < best->c.slots; slots++) {
        check_case c = best->c;
        c.slots = slots;
        adopt_either_seed(run, best, &c);
    }
    for (int64_t experts = 1; experts < best->c.experts; experts = next_landmark(experts)) {
        check_case c = best->c;
        c.experts = (int32_t)experts;
        adopt_either_seed(run, best, &c);
    }
}

/* These shapes cost no compilation. */
static void start_from_results(diagnosis_run *run, attempt *best) {
    const failure *f = run->failure;
    const check_case *least = &f->c;
    for (size_t i = 0; i < f->result_count; i++) {
        const check_case *c = &f->results[i].c;
        if (f->results[i].verdict == f->verdict && c->probe == f->c.probe &&
            c->layer == f->c.layer && c->scenario == best->c.scenario &&
            case_work(c) < case_work(least)) {
            least = c;
        }
    }
    if (least != &f->c) {
        adopt_if_it_fails(run, best, least);
    }
}

void shrink(diagnosis_run *run, attempt *smallest) {
    static const case_axis order[] = {DIMENSION_M, DIMENSION_K, DIMENSION_N, DIMENSION_GROUP,
                                      DIMENSION_K};
    start_from_results(run, smallest);
    /* Races tend to need many rows and columns, and a short K makes the search for those cheap. */
    if (smallest->c.scenario == SCENARIO_SOAK) {
        shrink_dimension(run, smallest, DIMENSION_K);
    }
    simplify(run, smallest);
    shrink_routing(run, smallest);
    for (size_t i = 0; i < LENGTH(order); i++) {
        shrink_dimension(run, smallest, order[i]);
    }
}

/* A fault in a quantizer of x may need a pin at a certain place, which one row has only by luck. */
static bool fails_on_some_seed(diagnosis_run *run, check_case *c) {
    int seeds = run->target->contract.activations && !case_is_large(c) ? SEEDS_FOR_A_PIN : 1;
    for (int seed_step = 0; seed_step < seeds; seed_step++) {
        check_case other = reseeded(*c, seed_step);
        if (diagnosis_run_ask(run, &other) == ANSWER_FAILS) {
            *c = other;
            return true;
        }
    }
    return false;
}

/* Adding whole tiles keeps a size's remainders, and so a fault in a tail. */
check_case enlarge(diagnosis_run *run, const check_case *c) {
    static const struct {
        case_axis d;
        int64_t enough, steps[4];
    } growth[] = {{DIMENSION_K, 257, {256, 64}},
                  {DIMENSION_N, 256, {256, 64, 32, 4}},
                  {DIMENSION_M, 64, {64, 4}}};
    check_case large = *c;
    for (size_t i = 0; i < LENGTH(growth) && c->scenario != SCENARIO_SOAK; i++) {
        case_axis d = growth[i].d;
        int64_t size = case_size(c, d);
        for (size_t j = 0;
             j < LENGTH(growth[i].steps) && growth[i].steps[j] && size < growth[i].enough; j++) {
            check_case other = large;
            int64_t least = d == DIMENSION_K && c->group_size < 256 ? c->group_size * 3 : 0;
            if (case_resize_up(run, &other, d,
                               size + round_up(max_i64(least, 1), growth[i].steps[j])) &&
                fails_on_some_seed(run, &other)) {
                large = other;
                break;
            }
        }
    }
    return large;
}
