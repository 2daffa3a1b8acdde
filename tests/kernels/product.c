#include "tests/kernels/product.h"

#include "reference/bit_stream.h"

#include <stdlib.h>

/* $QUANTCHECK_SPECIMEN_TERMS lowers both limits, for runs over hundreds of seeds. */
static bool within(int64_t terms, int64_t limit) {
    const char *lower = getenv("QUANTCHECK_SPECIMEN_TERMS");
    return terms <= limit && (!lower || terms <= strtoll(lower, NULL, 10));
}

bool takes_moderate_sizes(const qc_call *call) {
    return within((call->m + 4) * call->n * call->k, 1 << 27);
}

bool takes_small_sizes(const qc_call *call) {
    return within((call->m + 4) * call->n * call->k, 1 << 22);
}

float dot(const float *a, const float *b, int64_t count) {
    float sum = 0;
#pragma omp simd reduction(+ : sum) simdlen(16)
    for (int64_t i = 0; i < count; i++) {
        sum += a[i] * b[i];
    }
    return sum;
}

static void list_groups(const column *c) {
    const int32_t *g_idx = qc_input(c->call, "g_idx")->data;
    for (int64_t k = 0; k < c->k; k++) {
        c->group[k] = g_idx ? g_idx[k] : (int32_t)(k / c->call->group_size);
    }
}

static void read_sym4(const column *c) {
    const uint32_t *words = (const uint32_t *)qc_input(c->call, "q_weight")->data + c->n * c->k / 8;
    const float *scales =
        (const float *)qc_input(c->call, "scales")->data + c->n * (c->k / c->call->group_size);
    for (int64_t k = 0; k < c->k; k++) {
        c->code[k] = (float)((words[k >> 3] >> (k & 7) * 4 & 15) ^ 8);
        c->zero[k] = 8;
        c->scale[k] = scales[c->group[k]];
    }
}

static void read_gptq(const column *c) {
    const qc_call *call = c->call;
    const uint32_t *qweight = (const uint32_t *)qc_input(call, "qweight")->data + c->n;
    const uint32_t *qzeros = qc_input(call, "qzeros")->data;
    const qc_tensor *scales = qc_input(call, "scales");
    uint32_t added = strcmp(qc_parameter(call, "zero_rule")->text, "v2") != 0;
    for (int64_t k = 0; k < c->k; k++) {
        c->code[k] = (float)word_stream_get(qweight, call->n, call->bits, k);
        if (k > 0 && c->group[k] == c->group[k - 1]) {
            c->zero[k] = c->zero[k - 1];
            c->scale[k] = c->scale[k - 1];
            continue;
        }
        int64_t index = c->group[k] * call->n + c->n;
        c->zero[k] =
            (float)((word_stream_get(qzeros, 1, call->bits, index) + added) % (1u << call->bits));
        c->scale[k] = tensor_float(scales, index);
    }
}

/* Groups run over the flattened matrix; `group` counts from the row's first one. */
static void read_dashq(const column *c) {
    const qc_call *call = c->call;
    const qc_tensor *zeros = qc_input(call, "zero");
    const qc_tensor *scales = qc_input(call, "scale");
    int per_word = 32 / call->bits;
    const uint32_t *word =
        (const uint32_t *)qc_input(call, "W_q_packed")->data + c->n * c->k / per_word;
    int field = (int)(c->n * c->k % per_word);
    int64_t first_group = c->n * c->k / call->group_size;
    int64_t left = call->group_size - c->n * c->k % call->group_size;
    for (int64_t k = 0, group = 0; k < c->k; k++) {
        c->code[k] = (float)(*word >> field * call->bits & ((1u << call->bits) - 1));
        c->group[k] = (int32_t)group;
        c->zero[k] = tensor_float(zeros, first_group + group);
        c->scale[k] = tensor_float(scales, first_group + group);
        if (++field == per_word) {
            field = 0;
            word++;
        }
        if (--left == 0) {
            left = call->group_size;
            group++;
        }
    }
}

static void dequantize_in_f32(const column *c) {
#pragma omp simd
    for (int64_t k = 0; k < c->k; k++) {
        c->weight[k] = (c->code[k] - c->zero[k]) * c->scale[k];
    }
}

static void run_column(column *c, const product_steps *steps) {
    const qc_call *call = c->call;
    const qc_tensor *bias = qc_input(call, "bias");
    const qc_tensor *y = qc_output(call, "y");
    (call->format[0] == 's' ? read_sym4 : call->format[0] == 'g' ? read_gptq : read_dashq)(c);
    c->bias = tensor_present(bias) ? tensor_float(bias, c->n) : 0;
    if (steps->edit_column) {
        steps->edit_column(c);
    }
    (steps->dequantize ? steps->dequantize : dequantize_in_f32)(c);
    for (int64_t m = 0; m < call->m; m++) {
        if (!steps->skips || !steps->skips(c, m)) {
            float sum = (steps->sum ? steps->sum : plain_sum)(c, m);
            tensor_set_float(y, m * call->n + c->n,
                             steps->finish ? steps->finish(c, m, sum) : sum + c->bias);
        }
    }
}

static void load_x(const column *c) {
    const qc_tensor *x = qc_input(c->call, "x");
    for (int64_t m = 0; m < c->call->m; m++) {
        for (int64_t k = 0; k < c->k; k++) {
            c->x[m * c->k + k] = tensor_float(x, m * tensor_row_stride(x) + k);
        }
    }
}

qc_status run_product(const qc_call *given, qc_error *error) {
    const product_steps *steps = given->context;
    qc_call call = *given;
    if (steps->edit_call) {
        steps->edit_call(&call);
    }
    int64_t k = call.k;
    float *memory = calloc((call.m + 4) * k, sizeof(float));
    int32_t *groups = calloc(k, sizeof *groups);
    bool allocated = memory && groups;
    if (allocated) {
        column c = {.call = &call,
                    .k = k,
                    .group = groups,
                    .code = memory,
                    .zero = memory + k,
                    .scale = memory + 2 * k,
                    .weight = memory + 3 * k,
                    .x = memory + 4 * k};
        load_x(&c);
        list_groups(&c);
        if (steps->edit_x) {
            steps->edit_x(&c);
        }
        if (steps->edit_groups) {
            steps->edit_groups(&c);
        }
        for (c.n = 0; c.n < call.n; c.n++) {
            run_column(&c, steps);
        }
        if (steps->afterwards) {
            steps->afterwards(&call);
        }
    }
    free(groups);
    free(memory);
    return allocated ? QC_OK : QC_FAIL(error, QC_ERROR_MEMORY, "out of memory");
}
