#include "checkpoint/digest.h"

#include "base/random.h"
#include "base/sizes.h"
#include "base/status.h"

#include <sha2.h>

enum {
    PIECE_BYTES = 1 << 16,
    LANES = 4 /* independent chains, which the processor overlaps */
};

static size_t to_unix_text(uint8_t *piece, size_t size, bool is_first) {
    size_t kept = 0;
    bool has_bom = is_first && size >= 3 && memcmp(piece, "\xef\xbb\xbf", 3) == 0;
    for (size_t i = has_bom ? 3 : 0; i < size; i++) {
        piece[kept] = piece[i];
        kept += piece[i] != '\r';
    }
    return kept;
}

static qc_status read_piece(const source *file, int64_t at, void *piece, size_t *size,
                            const qc_progress *progress, qc_error *error) {
    *size = (size_t)min_i64(file->size - at, PIECE_BYTES);
    if (!progress_continues(progress, at, file->size, "computing checksums")) {
        return QC_FAIL(error, QC_ERROR_CANCELLED, "cancelled");
    }
    return source_read(file, at, piece, *size, error);
}

qc_status source_digest(const source *file, bool as_unix_text, const qc_progress *progress,
                        digest *result, qc_error *error) {
    SHA2_CTX state;
    SHA256Init(&state);
    uint8_t piece[PIECE_BYTES];
    for (int64_t at = 0; at < file->size; at += PIECE_BYTES) {
        size_t size = 0;
        TRY(read_piece(file, at, piece, &size, progress, error));
        SHA256Update(&state, piece, as_unix_text ? to_unix_text(piece, size, at == 0) : size);
    }
    SHA256End(&state, result->hex);
    return QC_OK;
}

/* SplitMix64's step is a bijection, so a change to any one word always changes the result. */
static uint64_t absorb(uint64_t state, uint64_t word) {
    return rng_next(&(rng){state ^ word});
}

qc_status source_fingerprint(const source *file, const qc_progress *progress, uint64_t *result,
                             qc_error *error) {
    uint64_t lanes[LANES] = {0};
    uint64_t piece[PIECE_BYTES / sizeof lanes][LANES];
    for (int64_t at = 0; at < file->size; at += PIECE_BYTES) {
        size_t size = 0;
        TRY(read_piece(file, at, piece, &size, progress, error));
        memset((char *)piece + size, 0, sizeof piece - size);
        for (size_t row = 0; row * sizeof lanes < size; row++) {
            for (size_t lane = 0; lane < LANES; lane++) {
                lanes[lane] = absorb(lanes[lane], piece[row][lane]);
            }
        }
    }
    *result = 0;
    for (size_t lane = 0; lane < LANES; lane++) {
        *result = absorb(*result, lanes[lane]);
    }
    return QC_OK;
}
