/* In place of a case that a kernel declines, the nearest that it takes. */
#ifndef VERIFY_PLAN_STAND_IN_H
#define VERIFY_PLAN_STAND_IN_H

#include "verify/plan/planner.h"

enum {
    MAX_KNOWN_GROUP_SIZES = 16
};

/* What a kernel takes in one precision. It is learnt on small layers, when first needed. */
typedef struct kernel_limits {
    bool searched, found;    /* whether there is a case that it takes */
    check_case base;         /* that case */
    int64_t base_group_size; /* as it was asked for: it may be WHOLE_ROW */
    int64_t n_multiple;      /* 0 until it is known */
    uint32_t options_known, options_taken;
    struct {
        int64_t size;
        int64_t k_multiple; /* 0 if it does not take the size */
    } groups[MAX_KNOWN_GROUP_SIZES];
    int32_t group_count;
} kernel_limits;

typedef struct stand_in_search {
    planner planner;
    /* case_is_taken, or case_scout for a kernel that declines only when it is called. */
    bool (*takes)(const target *t, const check_case *c);
    kernel_limits limits[MAX_PRECISIONS];
} stand_in_search;

/* For free(); NULL if memory ran out. */
stand_in_search *stand_in_search_create(const target *t,
                                        bool (*takes)(const target *t, const check_case *c));

/* False if the kernel takes nothing like the case. */
bool stand_in_find(stand_in_search *search, const check_case *declined, check_case *stand_in);

/* Whether the kernel takes any small layer at all. */
bool stand_in_any(stand_in_search *search);

#endif
