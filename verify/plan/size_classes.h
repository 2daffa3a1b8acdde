/* The classes into which the covering array divides M, N and K. */
#ifndef VERIFY_PLAN_SIZE_CLASSES_H
#define VERIFY_PLAN_SIZE_CLASSES_H

#include "base/random.h"

/* The sizes from `least` to `most` that are multiples of `tile`; or, if that is RAGGED, odd. */
typedef struct size_class {
    int64_t least, most, tile;
} size_class;

enum {
    RAGGED = 0,
    MAX_SIZE_CLASSES = 24
};

typedef struct size_axis {
    const size_class *classes;
    int32_t count;
} size_axis;

extern const size_axis M_AXIS, N_AXIS, K_AXIS;
/* For a format whose K is a multiple of the largest tile, and so has no ragged class. */
extern const size_axis WHOLE_TILE_K_AXIS;
/* Stands for a size that an operation does not have. Its one class holds only 1. */
extern const size_axis ABSENT_AXIS;

/* A draw may always reach this far into the class, so that no kernel can list the sizes. */
int64_t size_class_lowest_limit(const size_class *sizes);

/* A size of the class up to `limit`, with each binade as likely as any other. */
int64_t size_class_draw(const size_class *sizes, int64_t limit, rng *random);

#endif
