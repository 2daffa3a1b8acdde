/* The ways that an index goes wrong. */
#include "base/sizes.h"
#include "base/status.h"
#include "verify/diagnosis/product.h"

typedef enum slip_kind {
    PLUS,
    PLUS_WRAPPING,
    TIMES,
    DIVIDED_BY,
    FROM_THE_END,
    MIRRORED,
    MIRRORED_AMONG,
    EVEN_FIRST_AMONG,
    INTERLEAVED_AMONG,
    MODULO
} slip_kind;

static const struct {
    const char *name;
    slip_kind kind;
    int32_t operand;
} slips[] = {
    {"the next one", PLUS, 1},
    {"the one before", PLUS, -1},
    {"the first one", TIMES, 0},
    {"the last one", FROM_THE_END, 1},
    {"the next one, wrapping round to the first", PLUS_WRAPPING, 1},
    {"the one before, wrapping round to the last", PLUS_WRAPPING, -1},
    {"its index doubled", TIMES, 2},
    {"its index halved", DIVIDED_BY, 2},
    {"the other of its pair", MIRRORED_AMONG, 2},
    {"its mirror image among 4", MIRRORED_AMONG, 4},
    {"its mirror image among 8", MIRRORED_AMONG, 8},
    {"its mirror image among 16", MIRRORED_AMONG, 16},
    {"its mirror image", MIRRORED, 1},
    {"its place among 8 with even ones first", EVEN_FIRST_AMONG, 8},
    {"its place among 8 with the halves interleaved", INTERLEAVED_AMONG, 8},
    /* Just past a wrap, each smaller power of two fits the wrong outputs too, and would be named
     * if the true one were missing here. */
    {"its index mod 8", MODULO, 8},
    {"its index mod 16", MODULO, 16},
    {"its index mod 32", MODULO, 32},
    {"its index mod 64", MODULO, 64},
    {"its index mod 128", MODULO, 128},
    {"its index mod 256", MODULO, 256},
    {"its index mod 512", MODULO, 512},
    {"its index mod 1024", MODULO, 1024},
    {"its index mod 2048", MODULO, 2048},
    {"its index mod 4096", MODULO, 4096},
    {"its index mod 8192", MODULO, 8192},
    {"its index mod 16384", MODULO, 16384},
    {"its index mod 32768", MODULO, 32768},
    {"its index mod 65536", MODULO, 65536},
};

int32_t slip_count(void) {
    return LENGTH(slips);
}

const char *slip_name(int32_t slip) {
    return slips[slip].name;
}

static int64_t unclamped(slip_kind kind, int64_t operand, int64_t index, int64_t count) {
    switch (kind) {
    case PLUS:
        return index + operand;
    case PLUS_WRAPPING:
        return (index + count + operand) % count;
    case TIMES:
        return index * operand;
    case DIVIDED_BY:
        return index / operand;
    case FROM_THE_END:
        return count - operand;
    case MIRRORED:
        return count - operand - index;
    case MIRRORED_AMONG:
        return reordered(ORDER_REVERSED, operand, index);
    case EVEN_FIRST_AMONG:
        return reordered(ORDER_EVEN_FIRST, operand, index);
    case INTERLEAVED_AMONG:
        return reordered(ORDER_INTERLEAVED, operand, index);
    default:
        return index % operand;
    }
}

int64_t slipped(int32_t slip, int64_t index, int64_t count) {
    int64_t other = unclamped(slips[slip].kind, slips[slip].operand, index, count);
    return max_i64(0, min_i64(other, count - 1));
}
