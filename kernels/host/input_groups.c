#include "kernels/host/input_groups.h"

#include "base/sizes.h"

#include <string.h>

bool groups_are_sequential(const input_groups *groups) {
    int32_t differences = 0;
    int32_t group = 0;
    for (int64_t first = 0; groups->index && first < groups->k && !differences; group++) {
        int64_t end = first + min_i64(groups->size, groups->k - first);
#pragma omp simd reduction(| : differences)
        for (int64_t k = first; k < end; k++) {
            differences |= groups->index[k] ^ group;
        }
        first = end;
    }
    return !differences;
}

/* This is a counting sort. `ends` holds each group's size, then its start, and at last its end. */
void sort_inputs_by_group(const input_groups *groups, int32_t *order, int64_t *ends) {
    memset(ends, 0, (size_t)groups->count * sizeof *ends);
    for (int64_t k = 0; k < groups->k; k++) {
        ends[group_of_input(groups, k)]++;
    }
    for (int64_t group = 0, start = 0; group < groups->count; group++) {
        int64_t size = ends[group];
        ends[group] = start;
        start += size;
    }
    for (int64_t k = 0; k < groups->k; k++) {
        order[ends[group_of_input(groups, k)]++] = (int32_t)k;
    }
}
