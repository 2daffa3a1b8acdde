/* What a report says of a failure: the smallest case, where it is wrong, and why. */
#ifndef VERIFY_DIAGNOSIS_DIAGNOSIS_H
#define VERIFY_DIAGNOSIS_DIAGNOSIS_H

#include "verify/attempt.h"

#include <cJSON.h>

enum {
    DIAGNOSIS_SAMPLES = 4,
    DIAGNOSIS_PATTERNS = 10,
    MAP_ROWS = 8,
    MAP_COLUMNS = 64,
    SENTENCE_SIZE = 512
};

/* docs/diagnosis.md lists the ids. `id` is static, or NULL if there is nothing to say. */
typedef struct message {
    const char *id;
    char text[SENTENCE_SIZE];
} message;

typedef struct value_sample {
    int64_t row, column;
    double expected, actual;
    double bound; /* 0 if they have to be equal */
    /* The elements' bits. `expected_bits` is of the nearest value of the output's type. */
    uint64_t expected_bits, actual_bits;
    int32_t hex_digits;
} value_sample;

/* An output's wrong elements, in cells of several. */
typedef struct error_map {
    const char *output; /* static; NULL if there is no map */
    int64_t rows, columns;
    int64_t cell_rows, cell_columns;
    char lines[MAP_ROWS][MAP_COLUMNS + 1]; /* '.' none is wrong, '+' some are, '#' all are */
} error_map;

/* A plain value. */
typedef struct diagnosis {
    /* If false, the failure did not come back, or would take too long to: `smallest` is the case as
     * it was given, and only `patterns` says more. */
    bool recurred;
    check_case smallest;
    verdict verdict;  /* of the smallest case */
    qc_error message; /* its outcome's. Not escaped */

    /* Of the smallest case's first wrong output. Packed codes count one by one. */
    const char *output; /* static; NULL if no element is wrong */
    const char *unit;   /* what `wrong` counts: "elements", "codes", "scales" or "minima" */
    int64_t wrong, total;
    value_sample samples[DIAGNOSIS_SAMPLES];
    int32_t sample_count;

    error_map map; /* of a larger case that fails too */
    message patterns[DIAGNOSIS_PATTERNS];
    int32_t pattern_count;
    message cause;                      /* "none" if none matched, and "several" if several did */
    message declaration;                /* its id is the first fact that it changes */
    char declared_facts[SENTENCE_SIZE]; /* the same, as a JSON object */
} diagnosis;

/* Runs more cases on the kernel, within the failure's budget. */
qc_status diagnose(const failure *f, diagnosis *d, qc_error *error);

/* Neither shows `smallest`, `verdict` or `message`, which head the caller's own account. */
void diagnosis_text(FILE *out, const diagnosis *d, int indent);
/* Adds "output", "wrong", "total", "samples", "map", "patterns", "cause" and "declaration". False
 * if memory ran out. */
bool diagnosis_json(const diagnosis *d, cJSON *object);

/* Writes the case's inputs and its expected and actual outputs as safetensors. `seen` is its
 * verdict so far: a case that crashed or hung is not run again. */
qc_status diagnosis_save(const target *t, const check_case *c, verdict seen, const char *path,
                         qc_error *error);

#endif
