/* GPTQ: docs/formats/gptq.md. */
#ifndef REFERENCE_GPTQ_H
#define REFERENCE_GPTQ_H

#include "reference/op.h"

enum {
    GPTQ_WIDTHS = QC_BIT(2) | QC_BIT(3) | QC_BIT(4) | QC_BIT(8)
};

typedef enum gptq_zero_rule {
    GPTQ_V1_WRAP,
    GPTQ_V1_ADD,
    GPTQ_V1_WORD,
    GPTQ_V2
} gptq_zero_rule;

/* The rule of a planned call. With 3 bits, v1_word is v1_wrap. */
gptq_zero_rule gptq_rule_of(const qc_call *call);

/* The zero point of output n, from one group's row of qzeros. */
int32_t gptq_read_zero(const uint32_t *row, int bits, gptq_zero_rule rule, int64_t n);

/* Whether the call's g_idx, in host memory, is absent or k / group_size throughout. */
bool gptq_is_sequential(const qc_call *call);

/* Row n of W, in the type of the scales. */
void gptq_dequantize_row(const qc_call *call, int64_t n, float *row);

/* Sets `bits`, `n` and `k` from qweight. */
qc_status gptq_plan_qweight(qc_call *call, qc_error *error);
/* Checks qweight, qzeros, scales and g_idx against one another. */
qc_status gptq_plan_layer(qc_call *call, qc_error *error);
qc_status gptq_plan_gemm(qc_call *call, qc_error *error);
qc_status gptq_check_g_idx(const qc_call *call, qc_error *error);

#define GPTQ_BITS INT_PARAM("bits", 4)
#define GPTQ_GROUPS GPTQ_BITS, INT_PARAM("group_size", 128)
#define GPTQ_ZERO_RULE TEXT_PARAM("zero_rule", "v1_wrap")
#define GPTQ_WEIGHTS                                                                               \
    WEIGHT("qweight"), WEIGHT("qzeros"), WEIGHT("scales"), OPTIONAL_WEIGHT("g_idx"),               \
        OPTIONAL_WEIGHT("bias")

extern const operation gptq_quantize_operation;
extern const operation gptq_make_sequential_operation;
extern const operation gptq_exllama_operation;
extern const operation gptq_shard_operation;

#endif
