/* The checks that read tensors' data. */
#include "base/file.h"
#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "checkpoint/formats/format.h"

#include <inttypes.h>

enum {
    CHUNK_WORDS = 8192,
    SMALL_DENSE_BYTES = 1 << 20 /* norms and biases pass; a large model's matrices do not */
};

static const problem_kind dense_not_finite = {
    QC_PROBLEM_WARNING, "dense-not-finite",
    "Download the file again. If it is the same, the model overflowed before it was saved."};
static const problem_kind zero_scales = {
    QC_PROBLEM_WARNING, "zero-scales",
    "Unless the layer was all zeros, the file has a hole or the layer was never quantized."};

typedef struct census {
    int64_t bad, first_bad;
    bool nonzero;
} census;

static void take_census(const qc_tensor *chunk, int64_t count, int64_t start, census *so_far) {
    /* Testing exponent bits vectorizes; the exact pass below runs only on a hit. */
    uint32_t mask = chunk->dtype == QC_F16 ? 0x7c000000 : 0x7f800000;
    uint32_t low_mask = chunk->dtype == QC_F32 ? mask : mask >> 16;
    int64_t words = ceil_div(count * (int64_t)qc_dtype_bytes(chunk->dtype), 4);
    uint32_t hit = 0;
    uint32_t any = 0;
#pragma omp simd reduction(| : hit, any)
    for (int64_t i = 0; i < words; i++) {
        uint32_t word;
        memcpy(&word, (const char *)chunk->data + 4 * i, sizeof word);
        hit |= ((word & mask) == mask) | ((word & low_mask) == low_mask);
        any |= word;
    }
    so_far->nonzero |= any != 0;
    for (int64_t i = 0; hit && i < count; i++) {
        if (!isfinite(tensor_float(chunk, i)) && so_far->bad++ == 0) {
            so_far->first_bad = start + i;
        }
    }
}

static qc_status scan_floats(const stored_tensor *tensor, census *result, qc_error *error) {
    union {
        float singles[CHUNK_WORDS];
        uint16_t halves[2 * CHUNK_WORDS];
    } buffer;
    qc_tensor chunk = vector_view(&buffer, tensor->info.dtype, 0);
    int64_t width = tensor->type->bits / 8;
    for (int64_t at = 0; at < tensor->info.bytes; at += sizeof buffer) {
        int64_t size = min_i64(tensor->info.bytes - at, sizeof buffer);
        buffer.singles[(size - 1) / 4] = 0;
        TRY(source_read(tensor->source, (int64_t)tensor->begin + at, &buffer, size, error));
        take_census(&chunk, size / width, at / width, result);
    }
    return QC_OK;
}

static qc_status scan_float8(const stored_tensor *tensor, census *result, qc_error *error) {
    qc_tensor wide;
    TRY(stored_load_floats(tensor, &wide, error));
    for (int64_t i = 0; i < tensor->info.bytes; i++) {
        result->nonzero |= tensor_float(&wide, i) != 0;
        if (!isfinite(tensor_float(&wide, i)) && result->bad++ == 0) {
            result->first_bad = i;
        }
    }
    qc_tensor_free(&wide);
    return QC_OK;
}

static census check_finite(qc_checkpoint *self, stored_tensor *tensor, const problem_kind *kind) {
    problem_log *log = &self->log;
    census result = {0};
    tensor->checked = true;
    folder_hold_open(&self->files, tensor->source);
    log_status(log, (is_float8(tensor) ? scan_float8 : scan_floats)(tensor, &result, &log->error));
    if (result.bad > 0) {
        log_problem(log, kind, tensor->info.file, tensor->info.name,
                    "%" PRId64 " of its values %s not finite (NaN or infinity), the first at "
                    "index %" PRId64,
                    result.bad, result.bad == 1 ? "is" : "are", result.first_bad);
    }
    return result;
}

bool keep_checking(qc_checkpoint *self, int64_t done, int64_t total, const char *what) {
    problem_log *log = &self->log;
    if (!log_stopped(log) && !progress_continues(&self->options.progress, done, total, what)) {
        log_status(log, QC_FAIL(&log->error, QC_ERROR_CANCELLED, "cancelled"));
    }
    return !log_stopped(log);
}

static void check_quantized_layer(qc_checkpoint *self, const layer_entry *layer) {
    for (int i = 0; i < MAX_PARTS; i++) {
        stored_tensor *tensor = layer->parts[i];
        unsigned flags = layer->layout->parts[i].flags;
        if (tensor && (flags & PART_FINITE) && !check_finite(self, tensor, &not_finite).nonzero &&
            (flags & PART_SCALES) && !log_stopped(&self->log)) {
            log_problem(&self->log, &zero_scales, tensor->info.file, tensor->info.name,
                        "every value is zero, and so is every weight of the layer");
        }
    }
    if (layer->bias) {
        check_finite(self, layer->bias, &not_finite);
    }
    if (layer->layout->check_values && !log_stopped(&self->log)) {
        layer->layout->check_values(self, layer);
    }
}

/* Buffers such as attention masks may hold infinities on purpose. */
static bool is_dense_parameter(const qc_stored_tensor *tensor) {
    return is_float_dtype(tensor->dtype) &&
           (has_suffix(tensor->name, ".weight") ||
            (has_suffix(tensor->name, ".bias") && tensor->rank == 1));
}

void check_stored_values(qc_checkpoint *self) {
    int64_t count = (int64_t)self->layers.count;
    for (int64_t i = 0; i < count && keep_checking(self, i, count, "checking layers"); i++) {
        if (self->layers.items[i].layout != &dense_layout) {
            check_quantized_layer(self, &self->layers.items[i]);
        }
    }
    count = (int64_t)self->header.tensors.count;
    for (int64_t i = 0; i < count && keep_checking(self, i, count, "checking tensors"); i++) {
        stored_tensor *tensor = &self->header.tensors.items[i];
        if (!tensor->checked && is_dense_parameter(&tensor->info) &&
            (self->options.thorough || tensor->info.bytes <= SMALL_DENSE_BYTES)) {
            check_finite(self, tensor, self->quantized_count ? &not_finite : &dense_not_finite);
        }
    }
    for (const checkpoint_format *const *format = checkpoint_formats; *format; format++) {
        if ((*format)->check_files && !log_stopped(&self->log)) {
            (*format)->check_files(self);
        }
    }
}
