#include "checkpoint/digest.h"

#include "base/sizes.h"
#include "base/status.h"

#include <sha2.h>

enum {
    PIECE_BYTES = 1 << 16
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

qc_status source_digest(const source *file, bool as_unix_text, const qc_progress *progress,
                        digest *result, qc_error *error) {
    SHA2_CTX state;
    SHA256Init(&state);
    uint8_t piece[PIECE_BYTES];
    for (int64_t at = 0; at < file->size; at += PIECE_BYTES) {
        size_t size = (size_t)min_i64(file->size - at, PIECE_BYTES);
        if (!progress_continues(progress, at, file->size, "computing checksums")) {
            return QC_FAIL(error, QC_ERROR_CANCELLED, "cancelled");
        }
        TRY(source_read(file, at, piece, size, error));
        SHA256Update(&state, piece, as_unix_text ? to_unix_text(piece, size, at == 0) : size);
    }
    SHA256End(&state, result->hex);
    return QC_OK;
}
