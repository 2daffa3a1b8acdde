/* The regular expressions with which configs name layers. They are Python's, and are anchored at
 * the start as by re.match. PCRE2 matches them, within limits on time and memory. */
#ifndef CHECKPOINT_PATTERN_H
#define CHECKPOINT_PATTERN_H

#include "checkpoint/problems.h"

enum {
    MAX_PATTERN_BYTES = 4000000, /* of one config's patterns together */
    MAX_MATCHED_NAME = 255
};

typedef struct compiled_pattern {
    void *code; /* PCRE2's */
    const char *file, *text;
} compiled_pattern;

typedef LIST(compiled_pattern) pattern_list;

/* Owns the patterns of one checkpoint. It starts as zeros, but for `log`. */
typedef struct pattern_matcher {
    problem_log *log;
    pattern_list compiled;
    size_t compiled_bytes;
    int64_t steps;
    /* No more names are matched. Unless `has_failed`, which is logged, the steps for all names
     * together ran out or a name was too long, and the caller says what that means. */
    bool has_stopped, has_failed;
} pattern_matcher;

/* Compiles a pattern and adds it to the list, or logs why it cannot. `file` and `text` must outlive
 * the matcher. */
bool pattern_add(pattern_matcher *matcher, pattern_list *patterns, const char *file,
                 const char *text);

/* The index of the first pattern that matches. It is `patterns.count` if none does, or if the
 * matcher has stopped. */
size_t pattern_first_match(pattern_matcher *matcher, pattern_list patterns, const char *name);

void pattern_matcher_free(pattern_matcher *matcher);

#endif
