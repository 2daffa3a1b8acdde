/* The regular expressions of GPTQ's `dynamic`: POSIX ERE with (?: and \d, anchored at the start.
 * libc's cannot do this job: a few bytes of nested counts make regcomp take any time or memory, and
 * regexec is too slow to try hundreds of patterns on each of 50,000 layers. */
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

/* A set of bytes, of positions in a subject, or of hashes. */
typedef struct bit_set {
    uint64_t words[4];
} bit_set;

/* The first bytes of a text. */
typedef union pattern_head {
    unsigned char bytes[sizeof(bit_set)];
    uint64_t words[4];
} pattern_head;

/* What a subject has, or must have to match. It rules most patterns out in one step. */
typedef struct pattern_outline {
    pattern_head head;
    bit_set triples; /* a hash of each three bytes in a row */
} pattern_outline;

typedef struct pattern_subject {
    const char *text;
    size_t size;
    pattern_outline outline;
} pattern_subject;

pattern_subject pattern_subject_of(const char *text);

/* Counts its steps against `*budget`. The answer is void if that is left negative, as it is by a
 * subject that is too long. */
bool pattern_matches(const pattern *compiled, const pattern_subject *subject, int64_t *budget);

#endif
