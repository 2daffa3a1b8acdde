/* Decodes GGUF a run of blocks at a time, so that no tensor is ever whole in memory. */
#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "checkpoint/gguf/gguf.h"
#include "checkpoint/output.h"

enum {
    PIECE_WEIGHTS = 1 << 21,
    ROW_BLOCKS = 64 /* blocks are independent, so a piece can have any rows that suit the backend */
};

static qc_status check_readable(const qc_checkpoint *self, qc_error *error) {
    for (size_t i = 0; i < self->header.tensors.count; i++) {
        const stored_tensor *tensor = &self->header.tensors.items[i];
        if (!gguf_type_is_readable(tensor->gguf)) {
            return QC_FAIL(error, QC_ERROR_UNSUPPORTED,
                           "%.200s: %s has the type %s, which quantcheck does not decode. "
                           "`llama-quantize --allow-requantize IN OUT F16` does",
                           tensor->info.file, tensor->info.name, tensor->gguf->name);
        }
    }
    return QC_OK;
}

static qc_status output_blocks(output *to, const stored_tensor *tensor, const qc_backend *backend,
                               int64_t first, int64_t count, qc_error *error) {
    const gguf_type *type = tensor->gguf;
    int64_t row_blocks = gcd_i64(count, ROW_BLOCKS);
    qc_tensor blocks = matrix_view(NULL, QC_U8, count / row_blocks, row_blocks * type->bytes);
    qc_call call = {.format = type->name, .op = "dequantize"};
    TRY(qc_tensor_allocate(&blocks, error));
    qc_set_input(&call, "blocks", blocks);
    qc_status status = source_read(tensor->source, (int64_t)tensor->begin + first * type->bytes,
                                   blocks.data, qc_tensor_bytes(&blocks), error);
    if (status == QC_OK) {
        status = qc_run(backend, &call, NULL, error);
    }
    if (status == QC_OK) {
        status = output_elements(to, qc_output(&call, "weight"), first * type->weights, error);
    }
    qc_free_outputs(&call);
    qc_tensor_free(&blocks);
    return status;
}

static qc_status output_decoded(output *to, const stored_tensor *tensor, const qc_backend *backend,
                                qc_error *error) {
    qc_tensor whole = stored_view(tensor);
    whole.dtype = QC_F32;
    if (!to->writing || tensor->info.bytes == 0) {
        return output_tensor(to, tensor->info.name, &whole, error);
    }
    int64_t blocks = tensor->info.bytes / tensor->gguf->bytes;
    int64_t step = PIECE_WEIGHTS / tensor->gguf->weights;
    for (int64_t first = 0; first < blocks; first += step) {
        TRY(output_blocks(to, tensor, backend, first, min_i64(blocks - first, step), error));
    }
    return QC_OK;
}

qc_status gguf_output_dense(output *to, const qc_backend *backend, qc_error *error) {
    TRY(check_readable(to->source, error));
    for (size_t i = 0; i < to->source->header.tensors.count; i++) {
        const stored_tensor *tensor = &to->source->header.tensors.items[i];
        TRY(tensor->gguf->element ? output_copy(to, tensor, error)
                                  : output_decoded(to, tensor, backend, error));
    }
    return QC_OK;
}
