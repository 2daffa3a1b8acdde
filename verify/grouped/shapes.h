/* The shapes of a run, and the probes' share of them. */
#ifndef VERIFY_GROUPED_SHAPES_H
#define VERIFY_GROUPED_SHAPES_H

#include "verify/grouped/probe.h"

/* A format rounds n and k up to what it can hold. A group size of -1 is a whole row. */
typedef struct layer_shape {
    int64_t n, k, group_size;
} layer_shape;

/* Lists cases for one width and type at a time. */
typedef struct planner {
    const target *t;
    case_list *list;
    qc_error *error;
    qc_status status;   /* the first failure; after one, nothing more is added */
    check_case primary; /* the plainest case that the kernel takes, on a small aligned layer */
    uint32_t options;   /* those that it takes */
    /* This is number `turn` of `turns` widths and types, which share the cases. */
    int64_t turn, turns;
    int64_t offered;
    bool ask_only; /* for now, no case is run to see whether the kernel takes it */
} planner;

typedef enum share {
    SHARE_ALL,  /* every width and type runs the case */
    SHARE_SOME, /* up to four do */
    SHARE_ONE
} share;

/* The case `c`, on the nearest layer to `wanted` that the kernel takes. False if there is none. */
bool plan_layer(planner *p, layer_shape wanted, check_case *c);

/* Adds the case with a mix of the options, and those in `options` for certain. If the kernel
 * declines its m, a case with another m stands in. */
void plan_offer(planner *p, check_case c, share who);

/* Adds the case as it is. */
void plan_add(planner *p, const check_case *c);

/* Our own host backends take every width and type through much the same code, and all have to fit
 * in one short run, so those share their cases more thinly. */
bool plan_is_thin(const planner *p);

/* The probe that shows any lost term most plainly, for the kernel's accumulator. */
grouped_probe plan_every_term(const planner *p);

/* The cases of a run on the built-in shapes, and on one that the user gave. */
void plan_built_in(planner *p);
void plan_given(planner *p, check_case c);

#endif
