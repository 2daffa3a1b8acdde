/* A thread's floating-point mode: whether it flushes subnormals, how it rounds, and which
 * exceptions trap. Our arithmetic needs the default mode, and a caller may be in any: loading a
 * library that was linked with -ffast-math is enough to change it. */
#ifndef BASE_FLOAT_MODE_H
#define BASE_FLOAT_MODE_H

#include <fenv.h>
#include <stdbool.h>

/* Puts this thread in the default mode until the end of the enclosing block, and then back in the
 * mode that it has now. Every public function that computes begins with this or the next,
 * so they also keep parallel regions on this thread if a fork may have cost it its team. */
#define USE_DEFAULT_FLOAT_MODE()                                                                   \
    __attribute__((cleanup(float_mode_leave), unused)) const saved_float_mode saved_float_mode_ =  \
        float_mode_enter()

/* The same for this thread and the OpenMP threads that serve it, so that the parallel regions
 * below need nothing of their own. It costs two parallel regions, which suits only long work. */
#define USE_DEFAULT_FLOAT_MODE_IN_TEAM()                                                           \
    __attribute__((cleanup(float_mode_leave_team), unused))                                        \
    const saved_float_mode saved_float_mode_ = float_mode_enter_team()

typedef struct saved_float_mode {
    femode_t mode;
    int traps;
    int parallel_levels; /* to restore, or 0 */
} saved_float_mode;

saved_float_mode float_mode_enter(void);
void float_mode_leave(const saved_float_mode *saved);
saved_float_mode float_mode_enter_team(void);
void float_mode_leave_team(const saved_float_mode *saved);

femode_t float_mode_current(void);

/* Puts this thread back in `mode` after someone else's code has run. Returns NULL if it still was
 * in it, and otherwise what had changed, such as "the rounding direction". */
const char *float_mode_repair(const femode_t *mode);
/* The same for this thread and the OpenMP threads that serve it. */
const char *float_mode_repair_team(const femode_t *mode);

#endif
