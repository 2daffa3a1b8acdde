/* One scale and one minimum for each group of a layer, whatever levels the format keeps them in:
 * W = (level[code] - zero) * scale - min. */
#ifndef VERIFY_MERGED_SCALES_H
#define VERIFY_MERGED_SCALES_H

#include "formats/planes.h"

static inline bool layout_stores(const layer_layout *layout, plane_role role) {
    return layout->fields[role].kind != FIELD_CONSTANT;
}

/* The groups are the elements of the plane of ROLE_SCALE. */
static inline int64_t plane_length(const layer_layout *layout, plane_role role) {
    return layout->fields[role].rows * layout->fields[role].columns;
}

/* The index, in the plane of a super-scale or a super-minimum, of the value that a group shares. */
static inline int64_t super_index(const layer_layout *layout, plane_role role, int64_t row,
                                  int64_t column) {
    const layout_field *group = &layout->fields[ROLE_SCALE];
    const layout_field *super = &layout->fields[role];
    return row * group->block_rows / super->block_rows * super->columns +
           column * group->block_columns / super->block_columns;
}

/* Writes, for each group, the product of `role`, which is ROLE_SCALE or ROLE_MIN, and the level
 * above it. */
void merge_levels(const planes *layer, plane_role role, float *merged);

#endif
