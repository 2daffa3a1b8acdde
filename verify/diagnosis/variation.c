/* Cases that differ from a given one in one way. */
#include "base/sizes.h"
#include "verify/diagnosis/diagnosis_run.h"
#include "verify/plan/plan.h"

static const double LARGE_COST = 0x1p19;

int64_t case_size(const check_case *c, case_axis d) {
    const int64_t sizes[] = {c->m, c->n, c->k, c->group_size};
    return sizes[d];
}

double case_work(const check_case *c) {
    return (double)max_i64(c->m, 1) * (double)max_i64(c->n, 1) * (double)max_i64(c->k, 1);
}

bool case_is_large(const check_case *c) {
    return case_cost(c) * scenario_calls(c->scenario) > LARGE_COST;
}

bool case_resize(const diagnosis_run *run, check_case *c, case_axis d, int64_t size) {
    if (case_size(c, d) == 0 || (c->layer && d != DIMENSION_M)) {
        return false;
    }
    check_case other = *c;
    int64_t *sizes[] = {&other.m, &other.n, &other.k, &other.group_size};
    *sizes[d] = size;
    bool one_group = d == DIMENSION_K && c->group_size == c->k;
    if (!case_is_taken(run->target, &other)) {
        other.group_size = size;
        if (!one_group || !case_is_taken(run->target, &other)) {
            return false;
        }
    }
    *c = other;
    return true;
}

bool case_resize_up(const diagnosis_run *run, check_case *c, case_axis d, int64_t size) {
    for (int64_t multiple = 1; multiple <= 1024; multiple *= 2) {
        if (case_resize(run, c, d, round_up(size, multiple))) {
            return true;
        }
    }
    return d == DIMENSION_K && c->group_size > 0 &&
           case_resize(run, c, d, round_up(size, c->group_size));
}

bool case_drop_option(const diagnosis_run *run, check_case *c, int option) {
    check_case other = *c;
    other.options &= ~QC_BIT(option);
    if (other.options == c->options || !case_is_taken(run->target, &other)) {
        return false;
    }
    *c = other;
    return true;
}

int32_t probe_named(const diagnosis_run *run, const char *name) {
    const char *const *probes = run->target->suite->probes;
    for (int32_t i = 0; probes[i]; i++) {
        if (strcmp(probes[i], name) == 0) {
            return i;
        }
    }
    return -1;
}
