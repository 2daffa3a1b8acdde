/* The shape and the kind of values of every input that bench makes. A new format adds rows. */
#ifndef TIMING_OPERANDS_H
#define TIMING_OPERANDS_H

#include "timing/workload.h"

typedef enum operand_values {
    VALUES_BITS,     /* any bit pattern */
    VALUES_GAUSSIAN, /* of deviation 1 */
    VALUES_SCALES,   /* small and positive */
    VALUES_CODES,    /* 0 to 2^bits - 1 */
    VALUES_SIGNED_CODES,
    VALUES_ZEROS,        /* zero points that every zero rule can store */
    VALUES_PACKED_ZEROS, /* the same, as GPTQ's qzeros */
    VALUES_GROUPS,       /* g_idx */
    VALUES_PERMUTATION,
    VALUES_SIGNS,
    VALUES_LEVELS /* ascending, and spread like a unit vector's coordinates; in i8, over +-104 */
} operand_values;

/* False if the family has no such input. `w->group_size` must be positive. */
bool operand_describe(const char *family, const char *name, const workload *w, qc_shape shape,
                      qc_tensor *tensor);

operand_values operand_values_of(const char *family, const char *name);

#endif
