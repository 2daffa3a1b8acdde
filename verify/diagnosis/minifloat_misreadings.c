#include "verify/diagnosis/minifloat_misreadings.h"

#include "base/half.h"
#include "formats/layout.h"

enum {
    LEADING_ONE = 1 << E4M3_FRACTION_BITS,
    TOP_EXPONENT = E4M3_NAN >> E4M3_FRACTION_BITS
};

const char *const e4m3_misreadings[E4M3_MISREADING_COUNT] = {
    [E4M3_AS_FNUZ] = "as E4M3FNUZ, in which the same bits are worth half and 0x80 is NaN",
    [E4M3_AS_E5M2] = "as E5M2",
    [E4M3_AS_E8M0] = "as E8M0",
    [E4M3_AS_U8] = "as an unsigned integer",
    [E4M3_AS_I8] = "as a signed integer",
    [E4M3_WITH_INFINITIES] = "with an infinity or a NaN for the top exponent, that is, from 256 up",
    [E4M3_WITHOUT_SUBNORMALS] = "with a leading 1 even if it is subnormal",
    [E4M3_WITH_HALVED_SUBNORMALS] = "with an exponent of -7, not -6, if it is subnormal",
    [E4M3_SIGN_AS_EXPONENT] = "with its sign bit as a fifth bit of the exponent",
    [E4M3_WITHOUT_NAN] = "with no NaN, so that 0x7f is 480"};

static double normal_value(int exponent, int fraction) {
    return ldexp(LEADING_ONE + fraction, exponent - 1 + E4M3_MIN_EXPONENT - E4M3_FRACTION_BITS);
}

double misread_e4m3(e4m3_misreading how, uint8_t byte) {
    double sign = byte & E4M3_SIGN ? -1 : 1;
    int exponent = (byte & ~E4M3_SIGN) >> E4M3_FRACTION_BITS;
    int fraction = byte % LEADING_ONE;
    double right = e4m3_to_f32(byte);
    double finite = exponent ? sign * normal_value(exponent, fraction) : right;
    switch (how) {
    case E4M3_AS_FNUZ:
        return byte == E4M3_SIGN ? NAN : finite / 2;
    case E4M3_AS_E5M2:
        return f16_to_f32((uint16_t)(byte << BYTE_BITS));
    case E4M3_AS_E8M0:
        return e8m0_to_f32(byte);
    case E4M3_AS_U8:
        return byte;
    case E4M3_AS_I8:
        return (int8_t)byte;
    case E4M3_WITH_INFINITIES:
        if (exponent == TOP_EXPONENT) {
            return fraction ? NAN : sign * INFINITY;
        }
        return right;
    case E4M3_WITHOUT_SUBNORMALS:
        return right == 0 ? right : sign * normal_value(exponent, fraction);
    case E4M3_WITH_HALVED_SUBNORMALS:
        return exponent ? right : right / 2;
    case E4M3_SIGN_AS_EXPONENT:
        return sign < 0 ? normal_value(exponent + TOP_EXPONENT + 1, fraction) : right;
    default:
        return finite;
    }
}
