/* Judges GPTQ's g_idx and zero points. */
#include "checkpoint/formats/gptq.h"

#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"

#include <inttypes.h>

enum {
    FIELDS_FOR_CERTAINTY = 32 /* fewer zero points could all be equal by chance */
};

static const problem_kind bad_g_idx = {
    QC_PROBLEM_ERROR, "bad-g-idx",
    "Download the file again. If it is the same, quantize the model again."};
static const problem_kind placeholder_g_idx = {
    QC_PROBLEM_WARNING, "placeholder-g-idx",
    "Remove it or fill it with k / group_size, or kernels that read it use one group's scales."};
static const problem_kind undeclared_act_order = {
    QC_PROBLEM_WARNING, "undeclared-act-order",
    "Set desc_act to true, or loaders that trust it ignore g_idx."};
static const problem_kind zero_convention = {
    QC_PROBLEM_ERROR, "zero-convention",
    "Correct checkpoint_format in the config: gptq stores each zero point less one, and gptq_v2 "
    "stores it as it is."};
static const problem_kind not_symmetric = {
    QC_PROBLEM_WARNING, "not-symmetric",
    "Set sym to false, or kernels that trust it ignore qzeros."};
static const problem_kind ambiguous_zeros = {
    QC_PROBLEM_WARNING, "ambiguous-zeros",
    "Check your kernel's zero_rule on this layer, or quantize again as gptq_v2."};

static int64_t group_count(const layer_entry *layer) {
    return layer->parts[GPTQ_SCALES]->info.shape[0];
}

bool gptq_needs_g_idx(const layer_entry *layer) {
    const gptq_claims *claims = layer->details;
    return claims->desc_act == QC_ALWAYS && !claims->config->static_groups &&
           group_count(layer) > 1;
}

bool g_idx_is_in_order(const qc_tensor *g_idx, int64_t group_size) {
    const int32_t *groups = g_idx->data;
    int64_t count = qc_tensor_count(g_idx);
    bool sequential = true;
    for (int64_t first = 0, group = 0; first < count; first += group_size, group++) {
        for (int64_t k = first; k < min_i64(first + group_size, count); k++) {
            sequential &= groups[k] == group;
        }
    }
    return sequential;
}

static bool is_placeholder(const layer_entry *layer, const qc_tensor *g_idx) {
    return group_count(layer) > 1 && g_idx_is_in_order(g_idx, g_idx->shape[0]);
}

static qc_status validate_g_idx(const layer_entry *layer, const qc_tensor *g_idx, qc_error *error) {
    const int32_t *groups = g_idx->data;
    for (int64_t k = 0; k < g_idx->shape[0]; k++) {
        if (groups[k] < 0 || groups[k] >= group_count(layer)) {
            return QC_FAIL(error, QC_ERROR_CORRUPT,
                           "g_idx[%" PRId64 "] is %d, out of range: the groups are 0 to %" PRId64,
                           k, groups[k], group_count(layer) - 1);
        }
    }
    if (gptq_needs_g_idx(layer) && is_placeholder(layer, g_idx)) {
        return QC_FAIL(error, QC_ERROR_CORRUPT,
                       "desc_act is true, but g_idx is all zeros, so the order is lost");
    }
    return QC_OK;
}

qc_status gptq_finish_load(const layer_entry *layer, qc_loaded_layer *loaded, qc_error *error) {
    const qc_tensor *g_idx = qc_loaded_tensor(loaded, "g_idx");
    if (tensor_present(g_idx)) {
        TRY(validate_g_idx(layer, g_idx, error));
        if (is_placeholder(layer, g_idx)) {
            layer_adopt(loaded, "g_idx", (qc_tensor){0});
        }
    }
    return QC_OK;
}

static void check_g_idx(problem_log *log, const layer_entry *layer, const qc_tensor *g_idx) {
    const gptq_claims *claims = layer->details;
    const qc_stored_tensor *stored = &layer->parts[GPTQ_G_IDX]->info;
    qc_error fault;
    if (validate_g_idx(layer, g_idx, &fault) != QC_OK) {
        log_problem(log, &bad_g_idx, stored->file, stored->name, "%s", fault.message);
    } else if (is_placeholder(layer, g_idx)) {
        log_problem(log, &placeholder_g_idx, stored->file, stored->name,
                    "it is all zeros, a placeholder, so the groups are taken to be in order");
    } else if (claims->desc_act == QC_NEVER && !g_idx_is_in_order(g_idx, layer->info.group_size)) {
        log_problem(log, &undeclared_act_order, stored->file, stored->name,
                    "it is shuffled, but desc_act is false");
    }
}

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

static void check_zeros(problem_log *log, const layer_entry *layer, const qc_tensor *qzeros) {
    const gptq_claims *claims = layer->details;
    const qc_stored_tensor *stored = &layer->parts[GPTQ_QZEROS]->info;
    bool v2 = claims->config->v2;
    int middle = 1 << (layer->info.bits - 1);
    int symmetric = v2 ? middle : middle - 1;
    int mislabelled = v2 ? middle - 1 : middle;
    int64_t total = group_count(layer) * layer->info.out_features;
    int64_t counts[256];
    gptq_count_zero_fields(qzeros, layer->info.bits, counts);
    int64_t all_ones = counts[2 * middle - 1];
    if (counts[mislabelled] == total &&
        (claims->sym == QC_ALWAYS || (claims->sym == QC_EITHER && total >= FIELDS_FOR_CERTAINTY))) {
        log_problem(log, &zero_convention, stored->file, stored->name,
                    "every stored zero point is %d, as in symmetric %s, but the layer is read as "
                    "%s, which stores %d: each weight is off by one scale",
                    mislabelled, v2 ? "gptq" : "gptq_v2", layer->info.format, symmetric);
    } else if (claims->sym == QC_ALWAYS && counts[symmetric] != total) {
        log_problem(log, &not_symmetric, stored->file, stored->name,
                    "sym is true, but %" PRId64 " of %" PRId64 " zero points are not %d",
                    total - counts[symmetric], total, middle);
    }
    if (!v2 && all_ones > 0) {
        log_problem(log, &ambiguous_zeros, stored->file, stored->name,
                    "%" PRId64
                    " zero point fields are all ones, which readers take for 0 (v1_wrap, "
                    "used here) or for %d (v1_add)%s",
                    all_ones, 2 * middle,
                    claims->config->from_gptqmodel ? "; GPTQModel wrote them, so try v1_word" : "");
    }
}

void gptq_check_values(qc_checkpoint *checkpoint, const layer_entry *layer) {
    problem_log *log = &checkpoint->log;
    qc_tensor tensor;
    if (layer->parts[GPTQ_G_IDX] &&
        log_status(log, stored_load(layer->parts[GPTQ_G_IDX], &tensor, &log->error))) {
        check_g_idx(log, layer, &tensor);
        qc_tensor_free(&tensor);
    }
    const gptq_claims *claims = layer->details;
    if (!claims->config->broken &&
        log_status(log, stored_load(layer->parts[GPTQ_QZEROS], &tensor, &log->error))) {
        check_zeros(log, layer, &tensor);
        qc_tensor_free(&tensor);
    }
}
