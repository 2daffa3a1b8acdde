#include "checkpoint/groupwise.h"

#include "base/tensor.h"

#include <inttypes.h>

/* NULL for a part that is no input of the format's operations. */
static const qc_tensor *tensor_for(const packed_layer *expected, const part *stored) {
    for (int32_t i = 0; i < format_tensor_count(expected->format); i++) {
        if (strcmp(expected->format->tensors[i], stored->argument) == 0) {
            return &expected->tensors[i];
        }
    }
    return NULL;
}

static bool expect_part(qc_checkpoint *checkpoint, const layer_entry *layer, int index,
                        const qc_tensor *wanted, const problem_kind *misfit) {
    const qc_stored_layer *info = &layer->info;
    stored_tensor tensor = *layer->parts[index];
    tensor.info.dtype = loaded_dtype(layer, index);
    if (!expect_stored_dtype(checkpoint, &tensor, wanted->dtype)) {
        return false;
    }
    qc_tensor actual = stored_view(&tensor);
    return tensor_same_shape(&actual, wanted) ||
           log_problem(&checkpoint->log, misfit, tensor.info.file, tensor.info.name,
                       "its shape is %s, but %s with N = %" PRId64 ", K = %" PRId64
                       ", %d bits and groups of %" PRId64 " calls for %s",
                       tensor_shape_text(&actual).text, info->format, info->out_features,
                       info->in_features, info->bits, info->group_size,
                       tensor_shape_text(wanted).text);
}

bool expect_layout(qc_checkpoint *checkpoint, layer_entry *layer, const layer_dims *dims,
                   const problem_kind *misfit, uint32_t stored_otherwise) {
    qc_stored_layer *info = &layer->info;
    packed_layer expected;
    qc_error fault;
    if (format_lay_out(format_find(info->format), dims, &expected, &fault) != QC_OK) {
        return log_problem(&checkpoint->log, misfit, layer->parts[0]->info.file, info->name, "%s",
                           fault.message);
    }
    info->bits = dims->bits;
    info->out_features = dims->n;
    info->in_features = dims->k;
    info->group_size = dims->group_size;
    info->block_rows = dims->block_rows;
    info->dtype = expected.layout.weight_dtype;
    for (int i = 0; i < MAX_PARTS; i++) {
        if (!layer->parts[i] || (stored_otherwise & QC_BIT(i))) {
            continue;
        }
        const qc_tensor *wanted = tensor_for(&expected, &layer->layout->parts[i]);
        if (wanted && !expect_part(checkpoint, layer, i, wanted, misfit)) {
            return false;
        }
    }
    return true;
}

int64_t size_of_even_groups(qc_checkpoint *checkpoint, const stored_tensor *scales, int64_t groups,
                            int64_t k) {
    if (k % groups == 0) {
        return k / groups;
    }
    log_problem(&checkpoint->log, &bad_tensor, scales->info.file, scales->info.name,
                "its shape gives %" PRId64 " groups, which do not divide K = %" PRId64, groups, k);
    return 0;
}
