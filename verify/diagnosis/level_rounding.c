#include "verify/diagnosis/level_rounding.h"

const char *const level_roundings[] = {[ROUND_TIES_EVEN] = "to even",
                                       [ROUND_TIES_AWAY] = "away from zero",
                                       [ROUND_TIES_TOWARD_ZERO] = "toward zero",
                                       [ROUND_TIES_UP] = "up",
                                       [ROUND_TIES_DOWN] = "down",
                                       [ROUND_TOWARD_ZERO] = "toward zero",
                                       [ROUND_DOWN] = "down",
                                       [ROUND_UP] = "up",
                                       [ROUND_HALF_ADDED] = "by adding 0.5 and truncating"};

/* `below` and `above` are the levels on either side of the value. */
static float choose_level(float value, float below, float above, bool below_is_even,
                          level_rounding rule) {
    float middle = (below + above) / 2;
    float inner = fabsf(below) < fabsf(above) ? below : above;
    float outer = inner == below ? above : below;
    float nearest = value < middle ? below : above;
    bool is_tie = value == middle;
    const float levels[] = {[ROUND_TIES_EVEN] = below_is_even ? below : above,
                            [ROUND_TIES_AWAY] = outer,
                            [ROUND_TIES_TOWARD_ZERO] = inner,
                            [ROUND_TIES_UP] = above,
                            [ROUND_TIES_DOWN] = below,
                            [ROUND_TOWARD_ZERO] = inner,
                            [ROUND_DOWN] = below,
                            [ROUND_UP] = above,
                            [ROUND_HALF_ADDED] = nearest};
    return rule >= ROUND_TOWARD_ZERO || is_tie ? levels[rule] : nearest;
}

float round_whole(float value, level_rounding rule, int32_t offset) {
    const float half = 0.5f;
    if (rule == ROUND_TIES_UP || rule == ROUND_DOWN) {
        return floorf(value + ((float)offset + (rule == ROUND_DOWN ? 0 : half))) - (float)offset;
    }
    if (rule == ROUND_HALF_ADDED) {
        return truncf(value + half);
    }
    float below = floorf(value);
    return below == value ? value : choose_level(value, below, below + 1, !fmodf(below, 2), rule);
}

float round_minifloat(float value, int least_exponent, int fraction_bits, level_rounding rule) {
    if (!isfinite(value)) {
        return value;
    }
    int exponent = ilogbf(fmaxf(fabsf(value), ldexpf(1, least_exponent))) - fraction_bits;
    float steps = ldexpf(value, -exponent);
    float below = floorf(steps);
    steps = below == steps ? steps : choose_level(steps, below, below + 1, !fmodf(below, 2), rule);
    return ldexpf(steps, exponent);
}

float round_e4m3(float value, level_rounding rule) {
    return round_minifloat(value, E4M3_MIN_EXPONENT, E4M3_FRACTION_BITS, rule);
}

float round_to_table(const float table[TABLE_LEVELS], float value, level_rounding rule) {
    int below = -1;
    int above = -1;
    for (int code = 0; code < TABLE_LEVELS; code++) {
        below = table[code] <= value && (below < 0 || table[code] > table[below]) ? code : below;
        above = table[code] >= value && (above < 0 || table[code] < table[above]) ? code : above;
    }
    if (below < 0 && above < 0) {
        return NAN;
    }
    if (below < 0 || above < 0) {
        return table[below < 0 ? above : below];
    }
    return choose_level(value, table[below], table[above], below % 2 == 0, rule);
}
