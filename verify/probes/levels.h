/* The value that each code of an operand stands for, as the probes need to know it. */
#ifndef VERIFY_PROBES_LEVELS_H
#define VERIFY_PROBES_LEVELS_H

#include <stdint.h>

enum {
    MAX_LEVELS = 256
};

/* Code i stands for levels[i] * unit. The levels are whole numbers in ascending order, and none is
 * as far as MAX_LEVELS from 0. */
typedef struct level_table {
    int32_t count; /* a power of two */
    int32_t levels[MAX_LEVELS];
    float unit;
    int32_t largest;                 /* the largest magnitude of a level */
    uint8_t code_of[2 * MAX_LEVELS]; /* for code_of_level */
} level_table;

/* Both give a unit of 1. */
level_table levels_from(const int32_t *levels, int32_t count);
level_table consecutive_levels(int32_t first, int32_t count);

/* The table must have that level. */
static inline uint8_t code_of_level(const level_table *table, int32_t level) {
    return table->code_of[MAX_LEVELS + level];
}

/* Lists the codes whose level is 0 or a power of two in magnitude, and stays so when `zero` is
 * subtracted from it. Multiplying by such a level never rounds. Returns their number. */
int32_t list_power_of_two_codes(const level_table *table, int32_t zero, uint8_t *codes);

typedef struct code_span {
    uint8_t first, last;
} code_span;

/* Gives, for each code, the codes whose levels are at most `distance` from its own. */
void list_codes_nearby(const level_table *table, int64_t distance, code_span *spans);

#endif
