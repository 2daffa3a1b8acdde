#ifndef CHECKPOINT_DIGEST_H
#define CHECKPOINT_DIGEST_H

#include "checkpoint/folder.h"

typedef struct digest {
    char hex[65];
} digest;

/* A file's SHA-256. With `as_unix_text`, a BOM and every carriage return are left out. */
qc_status source_digest(const source *file, bool as_unix_text, const qc_progress *progress,
                        digest *result, qc_error *error);

/* 64 bits that tell whether a file was edited, at the speed of reading it; SHA-256 would take as
 * long as a conversion. They do not resist forgery. Records hold them, so the rule is fixed.
 *
 * The file is padded with zeros to a multiple of 32 bytes, and its little-endian 64-bit words are
 * dealt in turn to four lanes that start at 0. A lane s takes a word w as s = f(s xor w), where
 * f(x) is SplitMix64's first output from the state x. A fifth lane takes the four in order, and is
 * the result. A record has it as 16 hex digits. */
qc_status source_fingerprint(const source *file, const qc_progress *progress, uint64_t *result,
                             qc_error *error);

#endif
