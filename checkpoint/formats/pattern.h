/* The regular expressions of GPTQ's `dynamic`: POSIX ERE with (?: and \d, anchored at the start.
 * They come from a file, and regcomp can be made to take any time or memory, so this matcher counts
 * its steps against a budget. */
#ifndef CHECKPOINT_FORMATS_PATTERN_H
#define CHECKPOINT_FORMATS_PATTERN_H

#include <stdint.h>

#include "checkpoint/pool.h"

enum {
    MAX_PATTERN_SUBJECT = 255
};

typedef struct pattern pattern;

/* NULL if it is refused, and then `*fault` says why. */
const pattern *pattern_compile(pool *memory, const char *text, const char **fault);

/* The answer is void if it leaves `*budget` negative, as a subject that is too long does. */
bool pattern_matches(const pattern *compiled, const char *subject, int64_t *budget);

#endif
