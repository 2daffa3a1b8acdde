/* A plain product, any one of whose steps a specimen can replace. */
#ifndef TESTS_SPECIMENS_PRODUCT_H
#define TESTS_SPECIMENS_PRODUCT_H

#include "base/tensor.h"
#include "tests/specimens/specimen.h"

/* The operands of one output column, each array of k values but x. */
typedef struct column {
    const qc_call *call;
    int64_t n, k;
    float *x; /* [m, k] */
    int32_t *group;
    float *code, *zero, *scale;
    float *weight;
    float bias;
} column;

/* Over the inputs of the column `c` that is in scope. */
#define EACH(k) for (int64_t k = 0; (k) < c->k; (k)++)

/* Any may be NULL. They run in this order. Without `sum`, OpenBLAS multiplies many columns at once,
 * so `skips` and `finish` find only the column's `n` and `bias`, not its arrays. */
typedef struct product_steps {
    void (*edit_call)(qc_call *call);
    void (*edit_x)(const column *c);
    void (*edit_groups)(const column *c);
    /* Fills the column's codes, zero points and scales. Only sym4, GPTQ and DASH-Q go without. */
    void (*read_column)(const column *c, int flaw);
    int flaw;
    void (*edit_column)(column *c);
    void (*dequantize)(const column *c);
    float (*sum)(const column *c, int64_t m);
    bool (*skips)(const column *c, int64_t m);
    float (*finish)(const column *c, int64_t m, float sum);
    void (*afterwards)(const qc_call *call);
} product_steps;

/* The kernel's context is its product_steps. */
qc_status run_product(const qc_call *given, qc_error *error);

float dot(const float *a, const float *b, int64_t count);

static inline float *x_row(const column *c, int64_t m) {
    return c->x + m * c->k;
}

static inline float plain_sum(const column *c, int64_t m) {
    return dot(x_row(c, m), c->weight, c->k);
}

/* To the type of x. */
static inline float narrow(const column *c, float value) {
    return round_float(c->call->dtype, value);
}

/* Declines what would take these unoptimised kernels more than a moment. */
bool takes_moderate_sizes(const qc_call *call);
/* The same, for a kernel that rounds each term in software. */
bool takes_small_sizes(const qc_call *call);

/* clang-format off */
#define STEPS(...) .run = run_product, .context = &(product_steps){__VA_ARGS__}
#define TAKES(width, type) .bits = QC_BIT(width), .dtypes = QC_BIT(type)
#define PRODUCT(format_name, op_name, declared, ...) \
    {.format = (format_name), .op = (op_name), .contract = {declared}, \
     .supports = takes_moderate_sizes, STEPS(__VA_ARGS__)}
#define SLOW_PRODUCT(format_name, op_name, declared, ...) \
    {.format = (format_name), .op = (op_name), .contract = {declared}, \
     .supports = takes_small_sizes, STEPS(__VA_ARGS__)}
#define ANY_SIZE_PRODUCT(format_name, op_name, declared, ...) \
    {.format = (format_name), .op = (op_name), .contract = {declared}, STEPS(__VA_ARGS__)}
#define AND(...) __VA_ARGS__
#define F16 TAKES(4, QC_F16)
#define BF16 TAKES(4, QC_BF16)
#define F32 TAKES(4, QC_F32)
/* clang-format on */

#endif
