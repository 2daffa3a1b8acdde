/* Decides how GPTQ's zero points are to be read, and judges them. Version 1 stores each less one,
 * and version 2 as it is, so the wrong choice moves every weight by one scale. */
#include "checkpoint/formats/gptq.h"

#include "base/status.h"
#include "base/tensor.h"

#include <inttypes.h>

#define BOTH_OPTIONS "--checkpoint-format gptq or --checkpoint-format gptq_v2"
#define UNSETTLED "no config names the checkpoint_format, and the zero points fit gptq and gptq_v2"

enum {
    FIELDS_FOR_CERTAINTY = 32 /* fewer zero points could all be equal by chance */
};

static const problem_kind unknown_convention = {
    QC_PROBLEM_WARNING, "unknown-convention",
    "Restore the config, or say which it is with " BOTH_OPTIONS ". Until then, no layer can be "
    "decoded."};
static const problem_kind zero_convention = {
    QC_PROBLEM_ERROR, "zero-convention",
    "Correct checkpoint_format in the config, or override it with --checkpoint-format: gptq "
    "stores each zero point less one, and gptq_v2 stores it as it is."};
static const problem_kind not_symmetric = {
    QC_PROBLEM_WARNING, "not-symmetric",
    "Set sym to false, or kernels that trust it ignore qzeros."};
static const problem_kind ambiguous_zeros = {
    QC_PROBLEM_WARNING, "ambiguous-zeros",
    "Check your kernel's zero_rule on this layer, or quantize again as gptq_v2."};

void gptq_count_zero_fields(const qc_tensor *qzeros, int bits, int64_t counts[256]) {
    const uint32_t *words = qzeros->data;
    int64_t word_count = qc_tensor_count(qzeros);
    uint64_t pending = 0;
    int pending_bits = 0;
    memset(counts, 0, ((size_t)1 << bits) * sizeof *counts);
    for (int64_t i = 0; i < word_count; i++) {
        pending |= (uint64_t)words[i] << pending_bits;
        for (pending_bits += 32; pending_bits >= bits; pending_bits -= bits, pending >>= bits) {
            counts[pending & ((1U << bits) - 1)]++;
        }
    }
}

typedef struct field_census {
    int64_t total, all_ones;
    int64_t symmetric_v1, symmetric_v2; /* fields that hold the middle code in each version */
} field_census;

static field_census count_fields(const qc_tensor *qzeros, const qc_stored_layer *layer) {
    int middle = 1 << (layer->bits - 1);
    int64_t counts[256];
    gptq_count_zero_fields(qzeros, layer->bits, counts);
    return (field_census){.total = qzeros->shape[0] * layer->out_features,
                          .all_ones = counts[2 * middle - 1],
                          .symmetric_v1 = counts[middle - 1],
                          .symmetric_v2 = counts[middle]};
}

static bool read_fields(problem_log *log, const layer_entry *layer, field_census *fields) {
    qc_tensor qzeros;
    if (!log_status(log, stored_load(layer->parts[GPTQ_ZEROS], &qzeros, &log->error))) {
        return false;
    }
    *fields = count_fields(&qzeros, &layer->info);
    qc_tensor_free(&qzeros);
    return true;
}

/* Only symmetric zero points tell the versions apart: any others are valid in both. */
void gptq_infer_version(qc_checkpoint *checkpoint, gptq_config *config) {
    bool all_v1 = true;
    bool all_v2 = true;
    layer_entry *end = LIST_END(checkpoint->layers);
    for (const layer_entry *layer = checkpoint->layers.items; layer < end; layer++) {
        field_census fields;
        if (layer->layout != &gptq_layout) {
            continue;
        }
        if (!read_fields(&checkpoint->log, layer, &fields)) {
            return;
        }
        all_v1 &= fields.symmetric_v1 == fields.total;
        all_v2 &= fields.symmetric_v2 == fields.total;
        if (!all_v1 && !all_v2) {
            log_problem(&checkpoint->log, &unknown_convention, checkpoint->weights_name, "",
                        UNSETTLED);
            return;
        }
    }
    config->version = all_v1 ? GPTQ_VERSION_1 : GPTQ_VERSION_2;
    for (layer_entry *layer = checkpoint->layers.items; layer < end; layer++) {
        if (layer->layout == &gptq_layout) {
            layer->info.format = gptq_format_name(config);
        }
    }
}

static qc_status check_label(const layer_entry *layer, const field_census *fields,
                             qc_error *error) {
    const gptq_claims *claims = layer->details;
    bool v2 = claims->config->version == GPTQ_VERSION_2;
    int middle = 1 << (layer->info.bits - 1);
    bool is_symmetric = claims->sym == QC_ALWAYS ||
                        (claims->sym == QC_EITHER && fields->total >= FIELDS_FOR_CERTAINTY);
    if (is_symmetric && (v2 ? fields->symmetric_v1 : fields->symmetric_v2) == fields->total) {
        return QC_FAIL(error, QC_ERROR_CORRUPT,
                       "every stored zero point is %d, as in symmetric %s, but the layer is read "
                       "as %s, which stores %d: each weight is off by one scale",
                       middle - v2, v2 ? "gptq" : "gptq_v2", layer->info.format, middle - !v2);
    }
    return QC_OK;
}

/* With 3 bits, GPTQModel works field by field, as v1_wrap does. */
static bool follows_v1_word(const layer_entry *layer) {
    const gptq_config *config = ((const gptq_claims *)layer->details)->config;
    return config->version == GPTQ_VERSION_1 && config->from_gptqmodel && layer->info.bits != 3;
}

void gptq_check_zeros(problem_log *log, const layer_entry *layer) {
    const gptq_claims *claims = layer->details;
    const qc_stored_tensor *stored = &layer->parts[GPTQ_ZEROS]->info;
    field_census fields;
    if (claims->config->version == GPTQ_VERSION_UNKNOWN || !read_fields(log, layer, &fields)) {
        return;
    }
    bool v2 = claims->config->version == GPTQ_VERSION_2;
    int middle = 1 << (layer->info.bits - 1);
    int64_t asymmetric = fields.total - (v2 ? fields.symmetric_v2 : fields.symmetric_v1);
    qc_error fault;
    if (check_label(layer, &fields, &fault) != QC_OK) {
        log_problem(log, &zero_convention, stored->file, stored->name, "%s", fault.message);
    } else if (claims->sym == QC_ALWAYS && asymmetric > 0) {
        log_problem(log, &not_symmetric, stored->file, stored->name,
                    "sym is true, but %" PRId64 " of %" PRId64 " zero points are not %d",
                    asymmetric, fields.total, middle);
    }
    if (!v2 && fields.all_ones > 0) {
        log_problem(log, &ambiguous_zeros, stored->file, stored->name,
                    "%" PRId64 " zero point fields are all ones, which readers take for 0 "
                    "(v1_wrap, v1_word) or for %d (v1_add); %s is used here",
                    fields.all_ones, 2 * middle,
                    follows_v1_word(layer) ? "GPTQModel wrote them, so v1_word" : "v1_wrap");
    }
}

/* v1_word subtracts from whole words, so a zero point of 0 borrows from its neighbour. Undoing the
 * borrows leaves the same zero points under v1_wrap, the rule that every user of a layer takes. */
static void rewrite_as_v1_wrap(const qc_tensor *qzeros, int bits) {
    uint32_t top = (1U << bits) - 1;
    uint32_t one_in_each_field = UINT32_MAX / top;
    uint32_t *words = qzeros->data;
    for (int64_t i = 0; i < qc_tensor_count(qzeros); i++) {
        uint32_t zeros = words[i] + one_in_each_field;
        words[i] = 0;
        for (int shift = 0; shift < 32; shift += bits) {
            words[i] |= (((zeros >> shift) - 1) & top) << shift;
        }
    }
}

qc_status gptq_settle_zeros(const layer_entry *layer, const qc_tensor *qzeros, qc_error *error) {
    const gptq_claims *claims = layer->details;
    if (claims->config->version == GPTQ_VERSION_UNKNOWN) {
        return QC_FAIL(error, QC_ERROR_CORRUPT,
                       "%s. Restore the config, or say which it is with " BOTH_OPTIONS,
                       claims->config->broken ? "the config does not settle its checkpoint_format"
                                              : UNSETTLED);
    }
    field_census fields = count_fields(qzeros, &layer->info);
    if (!claims->config->trusts_label && check_label(layer, &fields, error) != QC_OK) {
        error_append(error, ". %s", zero_convention.remedy);
        return QC_ERROR_CORRUPT;
    }
    if (follows_v1_word(layer)) {
        rewrite_as_v1_wrap(qzeros, layer->info.bits);
    }
    return QC_OK;
}
