#include "verify/merged_scales.h"

#include "base/sizes.h"

void merge_levels(const planes *layer, plane_role role, float *merged) {
    const layer_layout *layout = &layer->layout;
    const layout_field *groups = &layout->fields[ROLE_SCALE];
    plane_role upper = role == ROLE_SCALE ? ROLE_SUPER_SCALE : ROLE_SUPER_MIN;
    const float *own = layer->values[role];
    const float *supers = layer->values[upper];
    int64_t sharing = groups->columns;
    if (supers) {
        sharing = layout->fields[upper].block_columns / groups->block_columns;
    }
    for (int64_t row = 0; row < groups->rows; row++) {
        for (int64_t first = 0; first < groups->columns; first += sharing) {
            float factor = supers ? supers[super_index(layout, upper, row, first)]
                                  : layout->fields[upper].constant;
            for (int64_t column = first; column < min_i64(first + sharing, groups->columns);
                 column++) {
                int64_t i = row * groups->columns + column;
                merged[i] = (own ? own[i] : layout->fields[role].constant) * factor;
            }
        }
    }
}
