#include "verify/plan/stand_in.h"

#include "base/sizes.h"
#include "base/status.h"
#include "verify/attempt.h"
#include "verify/block_rows.h"

#include <stdlib.h>

/* The least come first, so that the tails which a kernel takes survive. */
static const int64_t alignments[] = {1, 8, 16, 32, 64, 128, 256, 512, 1024};
static const int64_t usual_group_sizes[] = {128, 64, 32, WHOLE_ROW, 256, 16};
/* A kernel takes one row, or only whole tiles of rows, or anything but one row. */
static const int64_t first_rows[] = {1, 16, 128, 2};

stand_in_search *stand_in_search_create(const target *t,
                                        bool (*takes)(const target *t, const check_case *c)) {
    stand_in_search *search = calloc(1, sizeof *search);
    if (search) {
        search->planner = planner_for(t, NULL, NULL);
        search->takes = takes;
    }
    return search;
}

static bool takes(const stand_in_search *search, check_case *c) {
    const target *t = search->planner.t;
    t->suite->fit(t, c);
    return takes_at_some_height(t, c, search->takes);
}

/* An odd multiple has a tail under every larger tile. */
static int64_t odd_multiple(int64_t size, int64_t multiple) {
    return (ceil_div(size, multiple) | 1) * multiple;
}

/* Rounds up, and keeps a tail where the size had one. */
static int64_t align(int64_t size, int64_t multiple) {
    return size % multiple == 0 ? size : odd_multiple(size, multiple);
}

static bool find_base_with(const stand_in_search *search, check_case wanted,
                           kernel_limits *limits) {
    check_case previous = {0};
    for (size_t i = 0; i < LENGTH(alignments); i++) {
        check_case c = wanted;
        c.n = round_up(c.n, alignments[i]);
        c.k = round_up(c.k, alignments[i]);
        if (c.n == previous.n && c.k == previous.k) {
            continue;
        }
        previous = c;
        if (takes(search, &c)) {
            limits->base = c;
            limits->base_group_size = wanted.group_size;
            return true;
        }
    }
    return false;
}

static bool find_base(const stand_in_search *search, precision chosen, kernel_limits *limits) {
    const planner *p = &search->planner;
    for (size_t i = 0; i < (p->space.has_m ? LENGTH(first_rows) : 1); i++) {
        for (size_t j = 0; j < LENGTH(usual_group_sizes); j++) {
            layer_shape layer = {BASE_LAYER.n, BASE_LAYER.k, usual_group_sizes[j]};
            check_case wanted = plan_draft(p, layer, first_rows[i], p->space.plain_probe);
            wanted.bits = chosen.bits;
            wanted.dtype = chosen.dtype;
            if (find_base_with(search, wanted, limits)) {
                return true;
            }
        }
    }
    return false;
}

/* NULL if the kernel takes nothing in that precision. */
static kernel_limits *limits_at(stand_in_search *search, int32_t index) {
    kernel_limits *limits = &search->limits[index];
    if (!limits->searched) {
        limits->searched = true;
        limits->found = find_base(search, search->planner.precisions[index], limits);
    }
    return limits->found ? limits : NULL;
}

/* Those of the case's own precision, or else of the next that the kernel takes. */
static kernel_limits *limits_for(stand_in_search *search, const check_case *c) {
    const planner *p = &search->planner;
    int32_t own = 0;
    while (own < p->precision_count &&
           (p->precisions[own].bits != c->bits || p->precisions[own].dtype != c->dtype)) {
        own++;
    }
    kernel_limits *limits = NULL;
    for (int32_t i = 0; i < p->precision_count && !limits; i++) {
        limits = limits_at(search, (own + i) % p->precision_count);
    }
    return limits;
}

bool stand_in_any(stand_in_search *search) {
    return limits_for(search, &(check_case){0}) != NULL;
}

static int64_t n_multiple(const stand_in_search *search, kernel_limits *limits) {
    for (size_t i = 0; i < LENGTH(alignments) && !limits->n_multiple; i++) {
        check_case c = limits->base;
        c.n = odd_multiple(c.n, alignments[i]);
        if (c.n == limits->base.n || takes(search, &c)) {
            limits->n_multiple = alignments[i];
        }
    }
    return limits->n_multiple ? limits->n_multiple : limits->base.n;
}

static int64_t find_k_multiple(const stand_in_search *search, const kernel_limits *limits,
                               int64_t group_size) {
    for (size_t i = 0; i < LENGTH(alignments); i++) {
        check_case c = limits->base;
        c.k = odd_multiple(c.k, alignments[i]);
        c.group_size = group_size;
        if (takes(search, &c)) {
            return alignments[i];
        }
    }
    return group_size == limits->base_group_size ? limits->base.k : 0;
}

/* 0 if the kernel does not take the group size. */
static int64_t k_multiple(const stand_in_search *search, kernel_limits *limits,
                          int64_t group_size) {
    for (int32_t i = 0; i < limits->group_count; i++) {
        if (limits->groups[i].size == group_size) {
            return limits->groups[i].k_multiple;
        }
    }
    int64_t multiple = find_k_multiple(search, limits, group_size);
    if (limits->group_count < MAX_KNOWN_GROUP_SIZES) {
        limits->groups[limits->group_count].size = group_size;
        limits->groups[limits->group_count++].k_multiple = multiple;
    }
    return multiple;
}

static uint32_t options_taken(const stand_in_search *search, kernel_limits *limits,
                              uint32_t wanted) {
    for (int option = 0; option < 32; option++) {
        if (wanted & ~limits->options_known & QC_BIT(option)) {
            check_case c = limits->base;
            c.options |= QC_BIT(option);
            limits->options_known |= QC_BIT(option);
            limits->options_taken |= takes(search, &c) ? QC_BIT(option) : 0;
        }
    }
    return wanted & limits->options_taken;
}

static void keep_to_limits(const stand_in_search *search, kernel_limits *limits, check_case *c) {
    const check_case *base = &limits->base;
    if (c->bits != base->bits || c->dtype != base->dtype) {
        c->bits = base->bits;
        c->dtype = base->dtype;
        c->scale_dtype = base->scale_dtype;
    }
    c->options = options_taken(search, limits, c->options);
    c->m = base->m > 2 ? round_up(c->m, base->m) : max_i64(c->m, base->m);
    if (c->n % max_i64(base->n, 1) != 0) {
        c->n = align(c->n, n_multiple(search, limits));
    }
    int64_t group_size = c->group_size == c->k ? WHOLE_ROW : c->group_size;
    if (!k_multiple(search, limits, group_size)) {
        /* Several groups stay several, so that a mistake about groups still shows. */
        bool several = group_size > 0 && c->k > group_size;
        group_size = limits->base_group_size;
        c->k = several ? max_i64(c->k, 2 * group_size) : c->k;
    }
    c->group_size = group_size;
    c->k = align(c->k, k_multiple(search, limits, group_size));
}

/* Where the sizes are the caller's, only the options can give way. */
static bool drop_options(const stand_in_search *search, const check_case *declined,
                         check_case *stand_in) {
    uint32_t optional = declined->options & ~search->planner.space.required_options;
    for (int option = 0; option < 32; option++) {
        *stand_in = *declined;
        stand_in->options &= ~(optional & QC_BIT(option));
        if (stand_in->options != declined->options && takes(search, stand_in)) {
            return true;
        }
    }
    *stand_in = *declined;
    stand_in->options &= ~optional;
    return optional && takes(search, stand_in);
}

bool stand_in_find(stand_in_search *search, const check_case *declined, check_case *stand_in) {
    *stand_in = *declined;
    if (declined->block_rows && takes(search, stand_in)) {
        return true;
    }
    if (search->planner.t->options->shape_count > 0) {
        return drop_options(search, declined, stand_in);
    }
    kernel_limits *limits = limits_for(search, declined);
    if (!limits) {
        return false;
    }
    check_case nearest = *declined;
    keep_to_limits(search, limits, &nearest);
    /* Limits that tie sizes and options together are not learnt, so plainer cases follow. */
    check_case candidates[] = {nearest, nearest, nearest, nearest};
    candidates[1].options = limits->base.options;
    /* Two rows still show a mistake about rows or strides. */
    candidates[2].m = max_i64(min_i64(nearest.m, 2), limits->base.m);
    candidates[3].m = limits->base.m;
    for (size_t i = 0; i < LENGTH(candidates); i++) {
        *stand_in = candidates[i];
        if (takes(search, stand_in)) {
            return true;
        }
    }
    return false;
}
