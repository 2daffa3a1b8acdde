/* Judges GPTQ's g_idx. */
#include "checkpoint/formats/gptq.h"

#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"

#include <inttypes.h>

static const problem_kind placeholder_g_idx = {
    QC_PROBLEM_WARNING, "placeholder-g-idx",
    "Remove it or fill it with k / group_size, or kernels that read it use one group's scales."};
static const problem_kind undeclared_act_order = {
    QC_PROBLEM_WARNING, "undeclared-act-order",
    "Set desc_act to true, or loaders that trust it ignore g_idx."};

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
    return gptq_settle_zeros(layer, qc_loaded_tensor(loaded, "qzeros"), error);
}

static void check_g_idx(problem_log *log, const layer_entry *layer, const qc_tensor *g_idx) {
    const gptq_claims *claims = layer->details;
    const qc_stored_tensor *stored = &layer->parts[GPTQ_GROUP_INDEX]->info;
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

void gptq_check_values(qc_checkpoint *checkpoint, const layer_entry *layer) {
    problem_log *log = &checkpoint->log;
    qc_tensor tensor;
    if (layer->parts[GPTQ_GROUP_INDEX] &&
        log_status(log, stored_load(layer->parts[GPTQ_GROUP_INDEX], &tensor, &log->error))) {
        check_g_idx(log, layer, &tensor);
        qc_tensor_free(&tensor);
    }
    gptq_check_zeros(log, layer);
}
