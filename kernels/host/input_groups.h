/* Which group each of a layer's K inputs is in. */
#ifndef KERNELS_HOST_INPUT_GROUPS_H
#define KERNELS_HOST_INPUT_GROUPS_H

#include <stdbool.h>
#include <stdint.h>

typedef struct input_groups {
    int64_t k;
    int64_t size, count;  /* of the groups */
    const int32_t *index; /* the group of each input; if NULL, it is the input's number / size */
} input_groups;

static inline int64_t group_of_input(const input_groups *groups, int64_t input) {
    return groups->index ? groups->index[input] : input / groups->size;
}

/* Whether the index, if there is one, changes nothing. */
bool groups_are_sequential(const input_groups *groups);

/* Lists the inputs by group, and by number within a group. Group j ends at order[ends[j]]. */
void sort_inputs_by_group(const input_groups *groups, int32_t *order, int64_t *ends);

#endif
