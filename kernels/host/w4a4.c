#include "kernels/host/w4a4.h"

#include "base/tensor.h"
#include "kernels/host/orbit.h"

qc_status w4a4_read_codes(const host_task *task, int64_t row, float *token_norm) {
    const qc_call *call = task->call;
    const qc_tensor *packed = qc_input(call, "a_packed");
    if (!tensor_present(packed)) {
        return quantize_activation_row(task, NIBBLE_BITS, row, task->bytes, token_norm);
    }
    task->use->unpack(NIBBLE_BITS, (const uint8_t *)packed->data + row * call->k / 2, task->bytes,
                      call->k);
    *token_norm = tensor_float(qc_input(call, "token_norms"), row);
    return QC_OK;
}

void int8_epilogue_init(int8_epilogue *epilogue, const qc_call *call, int64_t first,
                        int64_t count) {
    const double *a_scale = qc_input(call, "a_scale")->data;
    const double *w_scale = qc_input(call, "w_scale")->data;
    output_columns_init(&epilogue->columns, call, QC_F32, first, count);
    epilogue->row_scale = (const float *)qc_input(call, "row_scale")->data + first;
    epilogue->gain = (float)(*a_scale * *w_scale);
    epilogue->acc = qc_output(call, "acc")->data;
}

void int8_epilogue_store(const int8_epilogue *epilogue, int64_t row, float token_norm,
                         const int32_t *sums) {
    const output_columns *columns = &epilogue->columns;
    if (epilogue->acc) {
        memcpy(epilogue->acc + row * columns->n + columns->first, sums,
               (size_t)columns->count * sizeof *sums);
    }
    float values[OUTPUT_COLUMNS];
#pragma omp simd
    for (int64_t i = 0; i < columns->count; i++) {
        values[i] = (float)sums[i] * token_norm * epilogue->row_scale[i] * epilogue->gain;
    }
    output_columns_store(columns, row, values);
}
