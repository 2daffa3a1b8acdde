#include "verify/block_rows.h"

#include "base/sizes.h"
#include "dispatch/formats.h"
#include "verify/plan/plan.h"

enum {
    USUAL_HEIGHT = 128,
    STREAM_HEIGHT = 0x726f7773
};

const int32_t *block_heights_of(const target *t) {
    /* A scale for each row, for each tile and for all, and a height that no tile divides. */
    static const int32_t free_heights[QC_MAX_BLOCK_HEIGHTS] = {1, USUAL_HEIGHT, ALL_ROWS, 24};
    static const int32_t none[QC_MAX_BLOCK_HEIGHTS];
    const weight_format *format = format_find(t->format->family);
    const char *name = format ? format_param_name(format, DIM_BLOCK_ROWS) : NULL;
    if (!name || !format_has_parameter(t->format->name, t->suite->op, name)) {
        return none;
    }
    return t->contract.block_n[0] ? t->contract.block_n : free_heights;
}

/* Models have square blocks, or else a scale for each row. */
static int32_t usual_height(const int32_t *heights, int32_t count, const check_case *c) {
    int32_t wanted = c->group_size == USUAL_HEIGHT ? USUAL_HEIGHT : 1;
    for (int32_t i = 0; i < count; i++) {
        if (heights[i] == wanted) {
            return wanted;
        }
    }
    return heights[0];
}

void fit_block_rows(const target *t, check_case *c) {
    const int32_t *heights = c->block_rows ? NULL : block_heights_of(t);
    int32_t count = 0;
    while (heights && count < QC_MAX_BLOCK_HEIGHTS && heights[count]) {
        count++;
    }
    if (count == 0) {
        return;
    }
    rng random = {case_seed(t->suite, c, STREAM_HEIGHT)};
    bool is_brief = t->options && t->options->brief;
    c->block_rows = is_brief ? usual_height(heights, count, c) : heights[rng_below(&random, count)];
}

/* A kernel that has not asked for a height of -1 is told the height of its one block. */
void set_block_rows(const target *t, const check_case *c, layer_dims *dims) {
    dims->block_rows = c->block_rows == ALL_ROWS ? c->n : c->block_rows;
    dims->whole_columns =
        c->block_rows == ALL_ROWS && (t->contract.complete || t->contract.block_n[0]);
}

bool takes_at_some_height(const target *t, check_case *c,
                          bool (*takes)(const target *t, const check_case *c)) {
    c->placement = case_placement(t, c);
    if (takes(t, c)) {
        return true;
    }
    const int32_t *heights = block_heights_of(t);
    for (int i = 0; i < QC_MAX_BLOCK_HEIGHTS && heights[i]; i++) {
        check_case other = *c;
        other.block_rows = heights[i];
        other.placement = case_placement(t, &other);
        if (other.block_rows != c->block_rows && takes(t, &other)) {
            *c = other;
            return true;
        }
    }
    return false;
}
