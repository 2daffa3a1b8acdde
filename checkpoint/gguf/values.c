/* The check that llama.cpp makes under --check-tensors, and one for tensors that are all zeros. */
#include "base/file.h"
#include "base/sizes.h"
#include "checkpoint/gguf/gguf.h"

#include <inttypes.h>

enum {
    CHUNK_BYTES = 1 << 16
};

static const problem_kind blank_tensor = {
    QC_PROBLEM_WARNING, "zero-weights",
    "Unless the tensor is meant to be zero, its bytes never arrived: download the file again."};

typedef struct block_census {
    int64_t bad, first_bad; /* blocks */
    bool nonzero;
} block_census;

static bool is_finite(const uint8_t *block, block_float place) {
    uint32_t word;
    memcpy(&word, block + place.offset, sizeof word);
    return !place.mask || (word & place.mask) != place.mask;
}

static void take_census(const gguf_type *type, const uint8_t *bytes, int64_t first, int64_t count,
                        block_census *so_far) {
    so_far->nonzero =
        so_far->nonzero || bytes[0] != 0 || memcmp(bytes, bytes + 1, count * type->bytes - 1) != 0;
    for (int64_t i = 0; i < count; i++, bytes += type->bytes) {
        bool finite = is_finite(bytes, type->floats[0]) && is_finite(bytes, type->floats[1]);
        if (!finite && so_far->bad++ == 0) {
            so_far->first_bad = first + i;
        }
    }
}

/* Unless it is `thorough`, it stops at the first chunk that is not all zeros. */
static block_census scan(qc_checkpoint *self, const stored_tensor *tensor, bool thorough) {
    problem_log *log = &self->log;
    const gguf_type *type = tensor->gguf;
    uint8_t chunk[CHUNK_BYTES + sizeof(uint32_t)]; /* the last word may pass the last block */
    int64_t blocks = tensor->info.bytes / type->bytes;
    int64_t step = CHUNK_BYTES / type->bytes;
    block_census result = {0};
    folder_hold_open(&self->files, tensor->source);
    for (int64_t at = 0; at < blocks && (thorough || !result.nonzero); at += step) {
        int64_t count = min_i64(blocks - at, step);
        memset(chunk + count * type->bytes, 0, sizeof(uint32_t));
        if (!log_status(log, source_read(tensor->source, (int64_t)tensor->begin + at * type->bytes,
                                         chunk, count * type->bytes, &log->error))) {
            break;
        }
        take_census(type, chunk, at, count, &result);
    }
    return result;
}

static void report_bad_blocks(qc_checkpoint *self, const stored_tensor *tensor,
                              block_census found) {
    const qc_stored_tensor *info = &tensor->info;
    if (tensor->gguf->element) {
        log_problem(&self->log, &not_finite, info->file, info->name,
                    "the value at index %" PRId64 " is not finite (NaN or infinity); %" PRId64
                    " such in all",
                    found.first_bad, found.bad);
        return;
    }
    int64_t row_blocks = info->shape[info->rank - 1] / tensor->gguf->weights;
    log_problem(&self->log, &not_finite, info->file, info->name,
                "block %" PRId64 " (row %" PRId64 ", from column %" PRId64
                ") has a scale or minimum that is not finite (NaN or infinity); %" PRId64
                " such in all",
                found.first_bad, found.first_bad / row_blocks,
                found.first_bad % row_blocks * tensor->gguf->weights, found.bad);
}

void check_gguf_values(qc_checkpoint *self) {
    const tensor_list *tensors = &self->header.tensors;
    int64_t total = qc_checkpoint_summarize(self).bytes;
    int64_t done = 0;
    for (size_t i = 0; i < tensors->count && keep_checking(self, done, total, "checking tensors");
         i++) {
        const stored_tensor *tensor = &tensors->items[i];
        const qc_stored_tensor *info = &tensor->info;
        block_census found =
            scan(self, tensor, !tensor->gguf->element || scans_dense_tensor(self, info));
        if (found.bad > 0) {
            report_bad_blocks(self, tensor, found);
        } else if (!found.nonzero && info->in_layer && info->rank > 1 &&
                   !has_suffix(info->name, ".bias")) {
            log_problem(&self->log, &blank_tensor, info->file, info->name,
                        "every byte of the tensor is zero");
        }
        done += info->bytes;
    }
}
