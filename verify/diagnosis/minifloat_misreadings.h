/* The ways to get a wrong value from a byte of E4M3, be it a code or a scale. */
#ifndef VERIFY_DIAGNOSIS_MINIFLOAT_MISREADINGS_H
#define VERIFY_DIAGNOSIS_MINIFLOAT_MISREADINGS_H

#include <stdint.h>

typedef enum e4m3_misreading {
    E4M3_AS_FNUZ,
    E4M3_AS_E5M2,
    E4M3_AS_E8M0,
    E4M3_AS_U8,
    E4M3_AS_I8,
    E4M3_WITH_INFINITIES,
    E4M3_WITHOUT_SUBNORMALS,
    E4M3_WITH_HALVED_SUBNORMALS,
    E4M3_SIGN_AS_EXPONENT,
    E4M3_WITHOUT_NAN,
    E4M3_MISREADING_COUNT
} e4m3_misreading;

extern const char *const e4m3_misreadings[E4M3_MISREADING_COUNT];
double misread_e4m3(e4m3_misreading how, uint8_t byte);

#endif
