/* A correct sym4 product in f32, for test kernels to misuse. It needs only kernel.h. */
#ifndef TESTS_VERIFY_PRODUCT_H
#define TESTS_VERIFY_PRODUCT_H

#include <quantcheck/kernel.h>

static inline void sym4_product(const qc_call *call) {
    const qc_tensor *x = qc_input(call, "x");
    const uint32_t *words = qc_input(call, "q_weight")->data;
    const float *scales = qc_input(call, "scales")->data;
    float *y = qc_output(call, "y")->data;
    for (int64_t i = 0; i < call->m * call->n; i++) {
        const float *row =
            (const float *)x->data + i / call->n * (x->row_stride ? x->row_stride : call->k);
        int64_t first = i % call->n * call->k;
        float sum = 0;
        for (int64_t start = 0; start < call->k; start += call->group_size) {
            float scale = scales[(first + start) / call->group_size];
            for (int64_t k = start; k < start + call->group_size; k++) {
                int code = (int)(words[(first + k) / 8] >> k % 8 * 4 & 15);
                sum += row[k] * ((float)((code ^ 8) - 8) * scale);
            }
        }
        y[i] = sum;
    }
}

#endif
