#include "tests/specimens/product.h"

#include "base/sizes.h"
#include "reference/bit_stream.h"

#include <cblas.h>
#include <stdlib.h>

enum {
    PANEL_COLUMNS = 256, /* multiplied at once */
    STAGED_COLUMNS = 16, /* of GPTQ's words, which share a cache line */
    SHORT_RUN = 8,       /* of inputs with one group, as act-order has them */
    FEW_ROWS = 4         /* up to here, OpenBLAS spends longer packing than multiplying */
};

/* What one call allocates, beside the arrays of its column. */
typedef struct buffers {
    float *weights; /* [panel, k] */
    float *sums;    /* [m, panel] */
    int32_t *run_ends;
    uint32_t *staged_words;
    float *group_zeros, *group_scales;
} buffers;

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

/* Most specimens have 4-bit codes. The compiler makes vector code of this loop, which large layers
 * need. */
static void unpack_nibbles(const uint8_t *bytes, uint8_t flipped_bits, float *codes,
                           int64_t pairs) {
#pragma omp simd
    for (int64_t i = 0; i < pairs; i++) {
        uint8_t pair = bytes[i] ^ flipped_bits;
        codes[2 * i] = (float)(pair & 15);
        codes[2 * i + 1] = (float)(pair >> 4);
    }
}

/* For codes that never span two words. The first is field `field` of `*word`. */
static void unpack_codes(const column *c, const uint32_t *word, int field, uint32_t flipped_bits) {
    int bits = c->call->bits;
    if (bits == 4 && field % 2 == 0 && c->k % 2 == 0) {
        unpack_nibbles((const uint8_t *)word + field / 2, (uint8_t)flipped_bits, c->code, c->k / 2);
        return;
    }
    int per_word = 32 / bits;
    uint32_t mask = (1u << bits) - 1;
    for (int64_t k = 0; k < c->k; field = 0) {
        uint32_t fields = (*word++ ^ flipped_bits) >> field * bits;
        for (int64_t end = min_i64(k + per_word - field, c->k); k < end; k++, fields >>= bits) {
            c->code[k] = (float)(int)(fields & mask);
        }
    }
}

static void fill_run(const column *c, int64_t from, int64_t to, float zero, float scale) {
    float *zeros = c->zero;
    float *scales = c->scale;
#pragma omp simd
    for (int64_t k = from; k < to; k++) {
        zeros[k] = zero;
        scales[k] = scale;
    }
}

/* Notes where each run of inputs with one group ends, at the run's first input. */
static void find_runs(const column *c, int32_t *run_ends) {
    for (int64_t k = c->k - 1; k >= 0; k--) {
        bool goes_on = k + 1 < c->k && c->group[k + 1] == c->group[k];
        run_ends[k] = goes_on ? run_ends[k + 1] : (int32_t)k + 1;
    }
}

static void read_sym4(const column *c, const buffers *b) {
    const uint32_t *words = (const uint32_t *)qc_input(c->call, "q_weight")->data + c->n * c->k / 8;
    const float *scales =
        (const float *)qc_input(c->call, "scales")->data + c->n * (c->k / c->call->group_size);
    unpack_codes(c, words, 0, 0x88888888);
    for (int64_t k = 0; k < c->k; k = b->run_ends[k]) {
        fill_run(c, k, b->run_ends[k], 8, scales[c->group[k]]);
    }
}

/* The column's words, side by side. Columns must be asked for in order. */
static const uint32_t *staged_gptq_words(const column *c, uint32_t *staged) {
    const qc_tensor *qweight = qc_input(c->call, "qweight");
    int64_t rows = qweight->shape[0];
    int64_t width = min_i64(STAGED_COLUMNS, c->call->n - c->n);
    for (int64_t row = 0; c->n % STAGED_COLUMNS == 0 && row < rows; row++) {
        const uint32_t *words = (const uint32_t *)qweight->data + row * c->call->n + c->n;
        for (int64_t i = 0; i < width; i++) {
            staged[i * rows + row] = words[i];
        }
    }
    return staged + c->n % STAGED_COLUMNS * rows;
}

static void read_gptq(const column *c, const buffers *b) {
    const qc_call *call = c->call;
    const uint32_t *words = staged_gptq_words(c, b->staged_words);
    if (32 % call->bits == 0) {
        unpack_codes(c, words, 0, 0);
    } else {
        EACH(k) {
            c->code[k] = (float)word_stream_get(words, 1, call->bits, k);
        }
    }
    const uint32_t *qzeros = qc_input(call, "qzeros")->data;
    const qc_tensor *scales = qc_input(call, "scales");
    uint32_t added = strcmp(qc_parameter(call, "zero_rule")->text, "v2") != 0;
    for (int64_t group = 0; group < scales->shape[0]; group++) {
        int64_t index = group * call->n + c->n;
        b->group_zeros[group] =
            (float)((word_stream_get(qzeros, 1, call->bits, index) + added) % (1u << call->bits));
        b->group_scales[group] = tensor_float(scales, index);
    }
    if (b->run_ends[0] < SHORT_RUN) {
        EACH(k) {
            c->zero[k] = b->group_zeros[c->group[k]];
            c->scale[k] = b->group_scales[c->group[k]];
        }
        return;
    }
    for (int64_t k = 0; k < c->k; k = b->run_ends[k]) {
        fill_run(c, k, b->run_ends[k], b->group_zeros[c->group[k]], b->group_scales[c->group[k]]);
    }
}

/* Groups run over the flattened matrix; `group` counts from the row's first one. */
static void read_dashq(const column *c) {
    const qc_call *call = c->call;
    const qc_tensor *zeros = qc_input(call, "zero");
    const qc_tensor *scales = qc_input(call, "scale");
    const uint32_t *words = qc_input(call, "W_q_packed")->data;
    int per_word = 32 / call->bits;
    int64_t start = c->n * c->k;
    unpack_codes(c, words + start / per_word, (int)(start % per_word), 0);
    int64_t first_group = start / call->group_size;
    for (int64_t k = 0, group = first_group; k < c->k; group++) {
        int64_t end = min_i64((group + 1) * call->group_size - start, c->k);
        int32_t *groups = c->group;
        fill_run(c, k, end, tensor_float(zeros, group), tensor_float(scales, group));
#pragma omp simd
        for (int64_t i = k; i < end; i++) {
            groups[i] = (int32_t)(group - first_group);
        }
        k = end;
    }
}

static void dequantize_in_f32(const column *c) {
#pragma omp simd
    for (int64_t k = 0; k < c->k; k++) {
        c->weight[k] = (c->code[k] - c->zero[k]) * c->scale[k];
    }
}

static void make_weights(column *c, const product_steps *steps, const buffers *b) {
    const qc_tensor *bias = qc_input(c->call, "bias");
    if (steps->read_column) {
        steps->read_column(c, steps->flaw);
    } else if (strcmp(c->call->format, "sym4") == 0) {
        read_sym4(c, b);
    } else if (strcmp(c->call->format, "dashq") == 0) {
        read_dashq(c);
    } else {
        read_gptq(c, b);
    }
    c->bias = tensor_present(bias) ? tensor_float(bias, c->n) : 0;
    if (steps->edit_column) {
        steps->edit_column(c);
    }
    (steps->dequantize ? steps->dequantize : dequantize_in_f32)(c);
}

static void run_panel(column *c, const product_steps *steps, const buffers *b, int64_t first) {
    const qc_call *call = c->call;
    int64_t width = min_i64(PANEL_COLUMNS, call->n - first);
    bool uses_blas = !steps->sum && call->m > FEW_ROWS;
    float biases[PANEL_COLUMNS];
    for (int64_t i = 0; i < width; i++) {
        c->n = first + i;
        c->weight = b->weights + (uses_blas ? i * c->k : 0);
        make_weights(c, steps, b);
        biases[i] = c->bias;
        for (int64_t m = 0; !uses_blas && m < call->m; m++) {
            b->sums[m * width + i] = (steps->sum ? steps->sum : plain_sum)(c, m);
        }
    }
    if (uses_blas) {
        cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, (int)call->m, (int)width, (int)c->k, 1,
                    c->x, (int)c->k, b->weights, (int)c->k, 0, b->sums, (int)width);
    }
    const qc_tensor y = *qc_output(call, "y");
    for (int64_t m = 0; m < call->m; m++) {
        for (int64_t i = 0; i < width; i++) {
            c->n = first + i;
            c->bias = biases[i];
            if (!steps->skips || !steps->skips(c, m)) {
                float sum = b->sums[m * width + i];
                tensor_set_float(&y, m * call->n + c->n,
                                 steps->finish ? steps->finish(c, m, sum) : sum + c->bias);
            }
        }
    }
}

static void load_x(const column *c) {
    const qc_tensor x = *qc_input(c->call, "x");
    int64_t stride = tensor_row_stride(&x);
    for (int64_t m = 0; m < c->call->m; m++) {
        EACH(k) {
            c->x[m * c->k + k] = tensor_float(&x, m * stride + k);
        }
    }
}

static void run_steps(column *c, const product_steps *steps, const buffers *b) {
    load_x(c);
    list_groups(c);
    if (steps->edit_x) {
        steps->edit_x(c);
    }
    if (steps->edit_groups) {
        steps->edit_groups(c);
    }
    find_runs(c, b->run_ends);
    for (int64_t first = 0; first < c->call->n; first += PANEL_COLUMNS) {
        run_panel(c, steps, b, first);
    }
    if (steps->afterwards) {
        steps->afterwards(c->call);
    }
}

static float *take(float **unused, int64_t count) {
    *unused += count;
    return *unused - count;
}

qc_status run_product(const qc_call *given, qc_error *error) {
    const product_steps *steps = given->context;
    qc_call call = *given;
    if (steps->edit_call) {
        steps->edit_call(&call);
    }
    int64_t k = call.k;
    int64_t width = min_i64(PANEL_COLUMNS, call.n);
    int64_t gptq_words = qc_input(&call, "qweight")->shape[0];
    int64_t gptq_groups = qc_input(&call, "qzeros")->shape[0];
    float *memory =
        calloc((3 + call.m + width) * k + call.m * width + 2 * gptq_groups, sizeof(float));
    int32_t *integers = calloc(2 * k + STAGED_COLUMNS * gptq_words, sizeof *integers);
    bool allocated = memory && integers;
    if (allocated) {
        float *unused = memory;
        column c = {.call = &call, .k = k, .group = integers};
        buffers b = {.run_ends = integers + k, .staged_words = (uint32_t *)integers + 2 * k};
        c.code = take(&unused, k);
        c.zero = take(&unused, k);
        c.scale = take(&unused, k);
        c.x = take(&unused, call.m * k);
        b.weights = take(&unused, width * k);
        b.sums = take(&unused, call.m * width);
        b.group_zeros = take(&unused, gptq_groups);
        b.group_scales = take(&unused, gptq_groups);
        run_steps(&c, steps, &b);
    }
    free(integers);
    free(memory);
    return allocated ? QC_OK : QC_FAIL(error, QC_ERROR_MEMORY, "out of memory");
}
