/* The checks that read tensors' data. */
#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "checkpoint/format.h"
#include "checkpoint/roles.h"

#include <inttypes.h>

enum {
    CHUNK_WORDS = 8192,
    /* A run of equal codes of any width repeats within this many bytes, in bytes or in words. */
    CODE_PERIOD_BYTES = 12,
    PROBE_BYTES = 256 * CODE_PERIOD_BYTES,
    SMALL_DENSE_BYTES = 1 << 20 /* norms and biases pass; a large model's matrices do not */
};

static const problem_kind dense_not_finite = {
    QC_PROBLEM_WARNING, "dense-not-finite",
    "Download the file again. If it is the same, the model overflowed before it was saved."};
static const problem_kind zero_scales = {
    QC_PROBLEM_WARNING, "zero-scales",
    "Unless the layer was all zeros, the file has a hole or the layer was never quantized."};
static const problem_kind zero_weights = {
    QC_PROBLEM_WARNING, "zero-weights",
    "Unless the layer is meant to be zero, it was never packed or its bytes never arrived: "
    "download the file again, and if it is the same, export the model again."};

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

/* Whether its bytes repeat `period` throughout. Real weights fail at once, so little is read. */
static bool repeats(qc_checkpoint *self, const stored_tensor *tensor,
                    unsigned char period[CODE_PERIOD_BYTES]) {
    problem_log *log = &self->log;
    unsigned char bytes[PROBE_BYTES];
    bool same = true;
    folder_hold_open(&self->files, tensor->source);
    for (int64_t at = 0; same && at < tensor->info.bytes; at += PROBE_BYTES) {
        int64_t size = min_i64(tensor->info.bytes - at, PROBE_BYTES);
        if (!log_status(log, source_read(tensor->source, (int64_t)tensor->begin + at, bytes, size,
                                         &log->error))) {
            return false;
        }
        int64_t head = min_i64(size, CODE_PERIOD_BYTES);
        if (at == 0) {
            memcpy(period, bytes, head);
        }
        same = memcmp(bytes, period, head) == 0 && memcmp(bytes, bytes + head, size - head) == 0;
    }
    return same;
}

/* A layer that cannot be decoded has its own problem. */
static bool decodes_to_zeros(qc_checkpoint *self, const layer_entry *layer) {
    qc_loaded_layer loaded;
    qc_tensor weight = {0};
    qc_status status =
        qc_checkpoint_load_layer(self, (size_t)(layer - self->layers.items), &loaded, NULL);
    if (status == QC_OK) {
        status = qc_loaded_layer_weight(&loaded, qc_reference(), &weight, NULL);
    }
    self->log.memory.exhausted |= status == QC_ERROR_MEMORY;
    bool zero = status == QC_OK;
    for (int64_t i = 0; zero && i < qc_tensor_count(&weight); i++) {
        zero = tensor_float(&weight, i) == 0;
    }
    qc_tensor_free(&weight);
    qc_loaded_layer_free(&loaded);
    return zero;
}

/* Bytes that were never written are zeros, whatever they decode to. A layer that was quantized
 * from such bytes has one code throughout instead. */
static void check_weights_exist(qc_checkpoint *self, const layer_entry *layer) {
    static const unsigned char zeros[CODE_PERIOD_BYTES];
    const stored_tensor *codes = layer->parts[0];
    unsigned char period[CODE_PERIOD_BYTES] = {0};
    if (!repeats(self, codes, period)) {
        return;
    }
    if (memcmp(period, zeros, sizeof zeros) == 0) {
        log_problem(&self->log, &zero_weights, codes->info.file, codes->info.name,
                    "every byte of the layer's weights is zero");
    } else if (layer->layout != &dense_layout && decodes_to_zeros(self, layer)) {
        log_problem(&self->log, &zero_weights, codes->info.file, codes->info.name,
                    "every weight of the layer decodes to zero");
    }
}

static void check_quantized_layer(qc_checkpoint *self, const layer_entry *layer) {
    bool has_scales = true;
    for (int i = 0; i < MAX_PARTS; i++) {
        stored_tensor *tensor = layer->parts[i];
        unsigned flags = layer->layout->parts[i].flags;
        if (tensor && (flags & PART_FINITE) && !check_finite(self, tensor, &not_finite).nonzero &&
            (flags & PART_SCALES) && !log_stopped(&self->log)) {
            has_scales = false;
            log_problem(&self->log, &zero_scales, tensor->info.file, tensor->info.name,
                        "every value is zero, and so is every weight of the layer");
        }
    }
    if (has_scales) {
        check_weights_exist(self, layer);
    }
    if (layer->bias) {
        check_finite(self, layer->bias, &not_finite);
    }
    if (layer->layout->check_values && !log_stopped(&self->log)) {
        layer->layout->check_values(self, layer);
    }
}

void check_stored_values(qc_checkpoint *self) {
    int64_t count = (int64_t)self->layers.count;
    for (int64_t i = 0; i < count && keep_checking(self, i, count, "checking layers"); i++) {
        if (self->layers.items[i].layout != &dense_layout) {
            check_quantized_layer(self, &self->layers.items[i]);
        } else {
            check_weights_exist(self, &self->layers.items[i]);
        }
    }
    count = (int64_t)self->header.tensors.count;
    for (int64_t i = 0; i < count && keep_checking(self, i, count, "checking tensors"); i++) {
        stored_tensor *tensor = &self->header.tensors.items[i];
        if (!tensor->checked && is_float_dtype(tensor->info.dtype) && is_parameter(&tensor->info) &&
            (self->options.thorough || tensor->info.bytes <= SMALL_DENSE_BYTES)) {
            check_finite(self, tensor, &dense_not_finite);
        }
    }
    for (const checkpoint_format *const *format = checkpoint_formats; *format; format++) {
        if ((*format)->check_files && !log_stopped(&self->log)) {
            (*format)->check_files(self);
        }
    }
}
