/* The checks that read tensors' data. */
#include "base/float8.h"
#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "checkpoint/format.h"
#include "checkpoint/roles.h"

#include <inttypes.h>
#include <limits.h>

enum {
    CHUNK_WORDS = 8192,
    E5M2_EXPONENT = 0x7c,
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
static const problem_kind negative_scales = {
    QC_PROBLEM_WARNING, "negative-scales",
    "No quantizer of this format writes one, and some kernels ignore its sign. Download the file "
    "again, and if it is the same, export the model again."};
static const problem_kind zero_weights = {
    QC_PROBLEM_WARNING, "zero-weights",
    "Unless the layer is meant to be zero, it was never packed or its bytes never arrived: "
    "download the file again, and if it is the same, export the model again."};

/* How many of a tensor's values are of some kind, and the index of the first. */
typedef struct occurrences {
    int64_t count, first;
} occurrences;

typedef struct census {
    bool counts_negatives;
    occurrences not_finite, negative;
    bool nonzero;
} census;

static void count_if(bool condition, int64_t index, occurrences *so_far) {
    if (condition && so_far->count++ == 0) {
        so_far->first = index;
    }
}

static void count_wide_floats(const qc_tensor *chunk, int64_t count, int64_t start,
                              census *so_far) {
    /* Testing exponent bits vectorizes; the exact pass below runs only on a hit. */
    uint32_t mask = chunk->dtype == QC_F16 ? 0x7c000000 : 0x7f800000;
    uint32_t low_mask = chunk->dtype == QC_F32 ? mask : mask >> 16;
    int64_t words = ceil_div(count * (int64_t)qc_dtype_bytes(chunk->dtype), 4);
    uint32_t hit = so_far->counts_negatives;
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
        float value = tensor_float(chunk, i);
        count_if(!isfinite(value), start + i, &so_far->not_finite);
        count_if(so_far->counts_negatives && value < 0, start + i, &so_far->negative);
    }
}

/* A byte is NaN or infinite if it has all of these bits. */
static uint8_t bits_of_not_finite(qc_dtype dtype) {
    if (dtype == QC_E8M0) {
        return E8M0_NAN;
    }
    return dtype == QC_E4M3 ? E4M3_NAN : E5M2_EXPONENT;
}

static void count_bytes(const qc_tensor *chunk, int64_t count, int64_t start, census *so_far) {
    const uint8_t *bytes = chunk->data;
    uint8_t mask = bits_of_not_finite(chunk->dtype);
    uint8_t sign = chunk->dtype == QC_E8M0 ? 0 : E4M3_SIGN;
    uint8_t hit = 0;
    uint8_t any = 0;
#pragma omp simd reduction(| : hit, any)
    for (int64_t i = 0; i < count; i++) {
        hit |= (bytes[i] & mask) == mask;
        any |= bytes[i];
    }
    so_far->nonzero |= (any & ~sign) != 0;
    bool has_signs = so_far->counts_negatives && (any & sign);
    for (int64_t i = 0; (hit || has_signs) && i < count; i++) {
        bool is_finite = (bytes[i] & mask) != mask;
        count_if(!is_finite, start + i, &so_far->not_finite);
        count_if(has_signs && is_finite && bytes[i] > sign, start + i, &so_far->negative);
    }
}

static qc_status scan_floats(const stored_tensor *tensor, census *result, qc_error *error) {
    union {
        float singles[CHUNK_WORDS];
        uint16_t halves[2 * CHUNK_WORDS];
    } buffer;
    qc_tensor chunk = vector_view(&buffer, tensor->info.dtype, 0);
    int64_t width = tensor->type->bits / CHAR_BIT;
    for (int64_t at = 0; at < tensor->info.bytes; at += sizeof buffer) {
        int64_t size = min_i64(tensor->info.bytes - at, sizeof buffer);
        buffer.singles[(size - 1) / 4] = 0;
        TRY(source_read(tensor->source, (int64_t)tensor->begin + at, &buffer, size, error));
        (width == 1 ? count_bytes : count_wide_floats)(&chunk, size / width, at / width, result);
    }
    return QC_OK;
}

typedef struct place_text {
    char text[128];
} place_text;

/* The index counts through the whole tensor in the file. `layer` may be NULL. */
static place_text place_of(const stored_tensor *tensor, const layer_entry *layer, int64_t index) {
    const qc_stored_tensor *info = &tensor->info;
    place_text place;
    char expert[32] = "";
    int64_t earlier = 0;
    if (layer && layer->stack) {
        snprintf(expert, sizeof expert, ", in expert %d", layer->info.expert);
        earlier = layer->info.expert * (info->bytes / (tensor->type->bits / CHAR_BIT));
    }
    int size =
        snprintf(place.text, sizeof place.text, "index %" PRId64 "%s", earlier + index, expert);
    if (info->rank == 2) {
        snprintf(place.text + size, sizeof place.text - (size_t)size,
                 " (row %" PRId64 ", column %" PRId64 ")", index / info->shape[1],
                 index % info->shape[1]);
    }
    return place;
}

/* `layer` is NULL for a dense tensor. Returns whether a value is not zero. */
static bool check_floats(qc_checkpoint *self, const layer_entry *layer, stored_tensor *tensor,
                         unsigned flags) {
    problem_log *log = &self->log;
    const qc_stored_tensor *info = &tensor->info;
    census found = {.counts_negatives = flags & PART_NOT_NEGATIVE};
    tensor->checked = true;
    folder_hold_open(&self->files, tensor->source);
    log_status(log, scan_floats(tensor, &found, &log->error));
    if (found.not_finite.count > 0) {
        log_problem(log, layer ? &not_finite : &dense_not_finite, info->file, info->name,
                    "%" PRId64 " of its values %s %s, the first at %s", found.not_finite.count,
                    found.not_finite.count == 1 ? "is" : "are",
                    is_float8_dtype(info->dtype) ? "NaN" : "not finite (NaN or infinity)",
                    place_of(tensor, layer, found.not_finite.first).text);
    }
    if (found.negative.count > 0) {
        log_problem(log, &negative_scales, info->file, info->name,
                    "%" PRId64 " of its values %s negative, the first at %s", found.negative.count,
                    found.negative.count == 1 ? "is" : "are",
                    place_of(tensor, layer, found.negative.first).text);
    }
    return found.nonzero;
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

/* What holds of one expert's slice does not hold of the tensor. */
static const char *name_to_blame(const layer_entry *layer, const stored_tensor *tensor) {
    return layer->stack ? layer->info.name : tensor->info.name;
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
        log_problem(&self->log, &zero_weights, codes->info.file, name_to_blame(layer, codes),
                    "every byte of the layer's weights is zero");
    } else if (layer->layout != &dense_layout && decodes_to_zeros(self, layer)) {
        log_problem(&self->log, &zero_weights, codes->info.file, name_to_blame(layer, codes),
                    "every weight of the layer decodes to zero");
    }
}

/* A part may have been checked with another expert, or hold codes where it usually has floats. */
static bool has_floats_to_check(const stored_tensor *tensor, unsigned flags) {
    return tensor && !tensor->checked && (flags & PART_FINITE) &&
           (is_float_dtype(tensor->info.dtype) || is_small_float(tensor));
}

static void check_quantized_layer(qc_checkpoint *self, const layer_entry *layer) {
    bool has_scales = true;
    for (int i = 0; i < MAX_PARTS; i++) {
        stored_tensor *tensor = layer->parts[i];
        unsigned flags = layer->layout->parts[i].flags;
        if (has_floats_to_check(tensor, flags) && !check_floats(self, layer, tensor, flags) &&
            (flags & PART_SCALES) && !log_stopped(&self->log)) {
            has_scales = false;
            log_problem(
                &self->log, &zero_scales, tensor->info.file, name_to_blame(layer, tensor),
                tensor->info.dtype == QC_E8M0
                    ? "every scale is the byte 0, so every weight of the layer is below 2^-118"
                    : "every value is zero, and so is every weight of the layer");
        }
    }
    if (has_scales) {
        check_weights_exist(self, layer);
    }
    if (layer->bias) {
        check_floats(self, layer, layer->bias, 0);
    }
    if (layer->layout->check_values && !log_stopped(&self->log)) {
        layer->layout->check_values(self, layer);
    }
}

/* A weight that has tensors under its own name holds codes, whatever its dtype says. */
static bool is_dense_parameter(const qc_checkpoint *self, const qc_stored_tensor *tensor) {
    return is_float_dtype(tensor->dtype) && is_parameter(tensor) &&
           !has_tensor_under(self, tensor->name, strlen(tensor->name), ".");
}

bool scans_dense_tensor(const qc_checkpoint *self, const qc_stored_tensor *tensor) {
    return self->options.thorough || tensor->bytes <= SMALL_DENSE_BYTES;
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
        if (!tensor->checked && is_dense_parameter(self, &tensor->info) &&
            scans_dense_tensor(self, &tensor->info)) {
            check_floats(self, NULL, tensor, 0);
        }
    }
    for (const checkpoint_format *const *format = checkpoint_formats; *format; format++) {
        if ((*format)->check_files && !log_stopped(&self->log)) {
            (*format)->check_files(self);
        }
    }
}
