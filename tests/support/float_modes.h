/* Changing this thread's floating-point mode, and observing it by what arithmetic gives. */
#ifndef TESTS_SUPPORT_FLOAT_MODES_H
#define TESTS_SUPPORT_FLOAT_MODES_H

#include <fenv.h>
#include <float.h>
#include <stdbool.h>

/* Does what a library that was linked with -ffast-math does on loading. */
static inline void start_flushing(void) {
    femode_t mode;
    fegetmode(&mode);
#if defined(__x86_64__)
    mode.__mxcsr |= 0x8040; /* FTZ and DAZ */
#elif defined(__aarch64__)
    mode |= 1U << 24; /* FZ */
#endif
    fesetmode(&mode);
}

static inline bool is_flushing(void) {
    volatile float least_normal = FLT_MIN;
    return least_normal / 2 == 0;
}

#endif
