#include "verify/probes/levels.h"

#include "base/sizes.h"

#include <stdlib.h>

level_table levels_from(const int32_t *levels, int32_t count) {
    level_table table = {.count = count, .unit = 1};
    for (int32_t code = 0; code < count; code++) {
        table.levels[code] = levels[code];
        table.largest = (int32_t)max_i64(table.largest, abs(levels[code]));
        table.code_of[MAX_LEVELS + levels[code]] = (uint8_t)code;
    }
    return table;
}

level_table consecutive_levels(int32_t first, int32_t count) {
    int32_t levels[MAX_LEVELS];
    for (int32_t code = 0; code < count; code++) {
        levels[code] = first + code;
    }
    return levels_from(levels, count);
}

static bool is_zero_or_power_of_two(int32_t level) {
    return level == 0 || is_power_of_two(abs(level));
}

int32_t list_power_of_two_codes(const level_table *table, int32_t zero, uint8_t *codes) {
    int32_t count = 0;
    for (int32_t code = 0; code < table->count; code++) {
        int32_t level = table->levels[code];
        if (is_zero_or_power_of_two(level) && is_zero_or_power_of_two(level - zero)) {
            codes[count++] = (uint8_t)code;
        }
    }
    return count;
}

void list_codes_nearby(const level_table *table, int64_t distance, code_span *spans) {
    const int32_t *levels = table->levels;
    int32_t first = 0;
    int32_t last = 0;
    for (int32_t code = 0; code < table->count; code++) {
        while (levels[code] - levels[first] > distance) {
            first++;
        }
        while (last + 1 < table->count && levels[last + 1] - levels[code] <= distance) {
            last++;
        }
        spans[code] = (code_span){(uint8_t)first, (uint8_t)last};
    }
}
