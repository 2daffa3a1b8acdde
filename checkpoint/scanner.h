/* Walks JSON text without building a tree. Headers and indexes are read with this alone: cJSON
 * accepts text that safetensors refuses, rounds 64-bit offsets, cuts names at \u0000, and takes up
 * to 4 GB for a header of 100 MB. Configs pass through it before cJSON, for their limits and NaN.
 *
 * After a fault every call returns false, so loops end and `fault` is checked once. */
#ifndef CHECKPOINT_SCANNER_H
#define CHECKPOINT_SCANNER_H

#include "checkpoint/pool.h"

#include <stdint.h>

enum {
    MAX_NESTING = 128
};

/* What lies between a string's quotes, valid but still escaped. */
typedef struct span {
    const char *text;
    size_t size;
} span;

typedef struct scanner {
    const char *start, *at, *end;
    /* Also takes what Python writes and editors save: a BOM, NaN, Infinity, lone surrogates, and
     * bytes that are not UTF-8. */
    bool lenient;
    /* NULL, or a copy of the text, in which whatever cJSON would misread is replaced. */
    char *mended;
    bool just_opened;
    int depth;
    size_t values; /* members and elements so far */
    const char *fault;
} scanner;

scanner scan_strictly(const char *text, size_t size);
scanner scan_leniently(const char *text, size_t size, char *mended);

/* Skips white space and returns the next byte, or 0 at the end. */
char scan_peek(scanner *json);
/* Enters an object or array; `bracket` is '{' or '['. */
bool scan_open(scanner *json, char bracket);
/* Move to the next value of what was entered, or leave it and return false. */
bool scan_member(scanner *json, span *key);
bool scan_element(scanner *json);

bool scan_string(scanner *json, span *string);
/* Digits only: 1.0, 1e0 and -1 are faults. */
bool scan_unsigned(scanner *json, uint64_t *value);
/* Passes over any one value. */
bool scan_value(scanner *json);
/* Nothing but white space is left. */
bool scan_end(scanner *json);
/* Records the first fault, and returns false. */
bool scan_fail(scanner *json, const char *fault);

/* Writes at most `string.size` bytes and a terminator. \u0000 becomes C0 80. */
void span_decode(span string, char *text);
const char *span_keep(span string, pool *memory);
/* `word` is shorter than 32 bytes. */
bool span_is(span string, const char *word);

#endif
