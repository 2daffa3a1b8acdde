#include "verify/plan/size_classes.h"

#include "base/sizes.h"
#include "base/status.h"

/* The edges are where kernels change paths: from one row to a few, to tiles, to large tiles or a
 * dense product; from a narrow layer to a wide one; from a short sum to one that is split; and
 * where a 16-bit index ends. Each range has an aligned class and a ragged one. */

/* clang-format off */
static const size_class m_classes[] = {
    {1, 1, 1},
    {2, 4, 2},            {3, 3, RAGGED},
    {8, 8, 8},            {5, 7, RAGGED},
    {16, 16, 16},         {9, 15, RAGGED},
    {32, 32, 32},         {17, 31, RAGGED},
    {64, 64, 64},         {33, 63, RAGGED},
    {128, 128, 128},      {65, 127, RAGGED},
    {256, 384, 128},      {129, 383, RAGGED},
    {512, 2048, 128},     {385, 2047, RAGGED},
    {2176, 32768, 128},   {2049, 32767, RAGGED},
    {32896, 131072, 128}, {32769, 131071, RAGGED},
};

static const size_class n_classes[] = {
                          {1, 7, RAGGED},
    {32, 32, 32},         {9, 31, RAGGED},
    {128, 1024, 128},     {33, 1023, RAGGED},
    {1280, 8192, 256},    {1025, 8191, RAGGED},
    {8448, 32768, 256},   {8193, 32767, RAGGED},
    {33024, 131072, 256}, {32769, 131071, RAGGED},
};

static const size_class k_classes[] = {
    {64, 128, 64},        {17, 127, RAGGED},
    {256, 1024, 256},     {129, 1023, RAGGED},
    {1280, 2048, 256},    {1025, 2047, RAGGED},
    {2304, 12288, 256},   {2049, 12287, RAGGED},
    {12544, 32768, 256},  {12289, 32767, RAGGED},
};

static const size_class whole_tile_k_classes[] = {
    {256, 1024, 256}, {1280, 2048, 256}, {2304, 12288, 256}, {12544, 32768, 256},
};
/* clang-format on */

static const size_class absent_class = {1, 1, 1};

_Static_assert(LENGTH(m_classes) <= MAX_SIZE_CLASSES, "the covering array has room for each");

const size_axis M_AXIS = {m_classes, LENGTH(m_classes)};
const size_axis N_AXIS = {n_classes, LENGTH(n_classes)};
const size_axis K_AXIS = {k_classes, LENGTH(k_classes)};
const size_axis WHOLE_TILE_K_AXIS = {whole_tile_k_classes, LENGTH(whole_tile_k_classes)};
const size_axis ABSENT_AXIS = {&absent_class, 1};

enum {
    ALWAYS_OPEN_SHARE = 16
};

int64_t size_class_lowest_limit(const size_class *sizes) {
    return min_i64(sizes->least + sizes->least / ALWAYS_OPEN_SHARE, sizes->most);
}

int64_t size_class_draw(const size_class *sizes, int64_t limit, rng *random) {
    int64_t step = sizes->tile == RAGGED ? 2 : sizes->tile;
    int64_t most = min_i64(max_i64(limit, size_class_lowest_limit(sizes)), sizes->most);
    /* Whole numbers only, so that a seed draws the same sizes on every machine. */
    int doublings = 0;
    while (sizes->least << (doublings + 1) <= most) {
        doublings++;
    }
    int64_t low = sizes->least << rng_between(random, 0, doublings);
    int64_t drawn = rng_between(random, low, min_i64(2 * low, most));
    return sizes->least + (drawn - sizes->least) / step * step;
}
