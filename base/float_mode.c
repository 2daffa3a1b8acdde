#include "base/float_mode.h"

#include "base/fork.h"

#include <float.h>
#include <omp.h>
#include <string.h>

femode_t float_mode_current(void) {
    femode_t mode;
    memset(&mode, 0, sizeof mode);
    fegetmode(&mode);
#if defined(__x86_64__) || defined(__i386__)
    /* MXCSR also records which exceptions have occurred, and that is no part of the mode. */
    enum {
        MXCSR_EXCEPTION_FLAGS = 0x3f
    };
    mode.__mxcsr &= ~(unsigned)MXCSR_EXCEPTION_FLAGS;
#endif
    return mode;
}

saved_float_mode float_mode_enter(void) {
    saved_float_mode saved = {float_mode_current(), fegetexcept()};
    if (team_may_be_lost()) {
        saved.parallel_levels = omp_get_max_active_levels();
        omp_set_max_active_levels(0);
    }
    fesetmode(FE_DFL_MODE);
    return saved;
}

void float_mode_leave(const saved_float_mode *saved) {
    /* An x87 exception that we raised would trap as soon as the caller's mode unmasked it. */
    if (saved->traps > 0) {
        feclearexcept(saved->traps);
    }
    fesetmode(&saved->mode);
    if (saved->parallel_levels > 0) {
        omp_set_max_active_levels(saved->parallel_levels);
    }
}

/* Only the outermost of a thread's nested entries visits its team. A member keeps its own mode,
 * since OpenMP may end it, or start others, before the team is visited again. */
static _Thread_local int team_entries;
static _Thread_local saved_float_mode member_mode;
static _Thread_local bool member_mode_is_saved;

saved_float_mode float_mode_enter_team(void) {
    if (team_entries++ == 0 && !team_may_be_lost()) {
#pragma omp parallel
        if (omp_get_thread_num() != 0) {
            member_mode = float_mode_enter();
            member_mode_is_saved = true;
        }
    }
    return float_mode_enter();
}

void float_mode_leave_team(const saved_float_mode *saved) {
    if (--team_entries == 0 && !team_may_be_lost()) {
#pragma omp parallel
        if (omp_get_thread_num() != 0) {
            /* A member that started meanwhile would have inherited the caller's mode. */
            float_mode_leave(member_mode_is_saved ? &member_mode : saved);
            member_mode_is_saved = false;
        }
    }
    float_mode_leave(saved);
}

/* What a mode does to arithmetic. Trying it needs no knowledge of the processor's registers. */
typedef struct mode_effects {
    bool flushes;
    float rounded_positive, rounded_negative;
} mode_effects;

static mode_effects effects_of(const femode_t *mode) {
    fenv_t without_traps;
    feclearexcept(FE_ALL_EXCEPT);
    fesetmode(mode);
    feholdexcept(&without_traps);
    volatile float least_normal = FLT_MIN;
    volatile float subnormal = least_normal / 2;
    volatile float most_of_a_step = 0.75F * FLT_EPSILON;
    volatile mode_effects effects = {subnormal * 2 != least_normal, 1 + most_of_a_step,
                                     -1 - most_of_a_step};
    return effects;
}

const char *float_mode_repair(const femode_t *mode) {
    femode_t found = float_mode_current();
    if (memcmp(&found, mode, sizeof found) == 0) {
        return NULL;
    }
    mode_effects after = effects_of(&found);
    mode_effects before = effects_of(mode);
    feclearexcept(FE_ALL_EXCEPT);
    fesetmode(mode);
    if (after.flushes != before.flushes) {
        return "the flushing of subnormals (flush-to-zero or denormals-are-zero)";
    }
    if (after.rounded_positive != before.rounded_positive ||
        after.rounded_negative != before.rounded_negative) {
        return "the rounding direction";
    }
    return "which exceptions trap, or another control bit";
}

const char *float_mode_repair_team(const femode_t *mode) {
    const char *change = NULL;
#pragma omp parallel
    {
        const char *own_change = float_mode_repair(mode);
        if (own_change) {
#pragma omp atomic write
            change = own_change;
        }
    }
    return change;
}
