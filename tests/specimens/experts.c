/* Kernels of `gemm_experts`: one plain product, and the ways in which each specimen departs from
 * it. */
#include "base/float8.h"
#include "base/sizes.h"
#include "reference/bit_stream.h"
#include "tests/specimens/product.h"

#include <cblas.h>

typedef enum departure {
    PLAIN,
    /* Sound. */
    WEIGHTS_BEFORE_PRODUCT,
    ROUNDED_AND_ADDED_BACKWARDS,
    PADDING_WRITTEN,
    /* Faulty. */
    SCALES_OF_FIRST_EXPERT,
    BIAS_OF_NEXT_EXPERT,
    G_IDX_OF_FIRST_EXPERT,
    TENSOR_SCALE_OF_FIRST_EXPERT,
    EXPERT_IN_A_BYTE,
    ALIGNMENT_IGNORED,
    MASK_PACKED_IN_X,
    EMPTY_NOT_COUNTED,
    EMPTY_ENDS_LOOP,
    EMPTY_TIMES_ZERO,
    ONE_TILE_OF_ROWS,
    TILE_SPANS_EXPERTS,
    COUNTS_KEPT,
    WEIGHTS_DROPPED,
    WEIGHTS_TWICE,
    WEIGHTS_OF_NEXT_SLOT,
    BIAS_NOT_WEIGHTED,
    IDS_ASSUMED_SORTED,
    SLOTS_OVERWRITTEN,
    UNROUTED_WRAPS,
    X_SCALES_WITHOUT_OFFSET,
    X_SCALES_OF_EVEN_TILE,
    ZEROS_OFF_IN_LAST_EXPERT,
    NIBBLES_SWAPPED_IN_SECOND_EXPERT
} departure;

enum {
    ROW_TILE = 64,
    SMALL_ROW_TILE = 16,
    X_BLOCK = 32,
    MX_BLOCK = 32,
    NV_BLOCK = 16,
    NIBBLE = 4,
    MOST_WEIGHTS = 1 << 19,
    MOST_TERMS = 1 << 26
};

static const float E2M1[] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6, -0.0f, -0.5f, -1, -1.5f, -2, -3, -4, -6};

/* One row of one expert's product. */
typedef struct routed_row {
    int64_t x_row, y_row;
    float weight;
} routed_row;

typedef struct work {
    const qc_call *call;
    departure how;
    const int32_t *counts; /* NULL under top-k */
    routed_row *rows;
    int64_t row_count;
    float *x, *w, *product; /* [rows, K], [N, K] and [rows, N] */
} work;

static bool is_format(const work *job, const char *name) {
    return strcmp(job->call->format, name) == 0;
}

/* The weights */

static const void *data_of(const work *job, const char *name, int64_t expert, size_t width) {
    const qc_tensor *stack = qc_input(job->call, name);
    return (const char *)stack->data + (size_t)(expert * qc_stride(stack, 0)) * width;
}

static float float_of(const work *job, const char *name, int64_t expert, int64_t index) {
    const qc_tensor *stack = qc_input(job->call, name);
    return tensor_float(stack, expert * qc_stride(stack, 0) + index);
}

static void decode_gptq(const work *job, int64_t expert) {
    const qc_call *call = job->call;
    const uint32_t *codes = data_of(job, "qweight", expert, sizeof *codes);
    const uint32_t *zeros = data_of(job, "qzeros", expert, sizeof *zeros);
    const int32_t *groups =
        data_of(job, "g_idx", job->how == G_IDX_OF_FIRST_EXPERT ? 0 : expert, sizeof *groups);
    int64_t scales_from = job->how == SCALES_OF_FIRST_EXPERT ? 0 : expert;
    bool zeros_are_off = job->how == ZEROS_OFF_IN_LAST_EXPERT && expert == call->experts - 1;
    for (int64_t n = 0; n < call->n; n++) {
        float zero = 0;
        float scale = 0;
        for (int64_t k = 0; k < call->k; k++) {
            if (k == 0 || groups[k] != groups[k - 1]) {
                int64_t index = groups[k] * call->n + n;
                zero = (float)(word_stream_get(zeros, 1, NIBBLE, index) + zeros_are_off);
                scale = float_of(job, "scales", scales_from, index);
            }
            float code = (float)word_stream_get(codes + n, call->n, NIBBLE, k);
            job->w[n * call->k + k] = (code - zero) * scale;
        }
    }
}

static void decode_fp4(const work *job, int64_t expert) {
    const uint8_t *codes = data_of(job, "packed", expert, 1);
    const uint8_t *scales = data_of(job, "scales", expert, 1);
    bool is_mx = is_format(job, "mxfp4");
    int64_t tensor_scale_from = job->how == TENSOR_SCALE_OF_FIRST_EXPERT ? 0 : expert;
    float tensor_scale = is_mx ? 1 : float_of(job, "tensor_scale", tensor_scale_from, 0);
    bool is_swapped = job->how == NIBBLES_SWAPPED_IN_SECOND_EXPERT && expert == 1;
    for (int64_t i = 0; i < job->call->n * job->call->k; i++) {
        float scale = is_mx ? e8m0_to_f32(scales[i / MX_BLOCK])
                            : e4m3_to_f32(scales[i / NV_BLOCK]) * tensor_scale;
        job->w[i] = E2M1[codes[i / 2] >> (i + is_swapped) % 2 * NIBBLE & 0xf] * scale;
    }
}

/* The rows */

static void list_counted_rows(work *job, int64_t expert) {
    const qc_call *call = job->call;
    const qc_tensor *x = qc_input(call, "x");
    int64_t given = qc_parameter(call, "expert_alignment")->integer;
    int64_t alignment = max_i64(job->how == ALIGNMENT_IGNORED ? 1 : given, 1);
    int64_t packed = 0;
    for (int64_t before = 0; before < expert; before++) {
        packed = round_up(packed + job->counts[before], alignment);
    }
    int64_t first = x->rank == 3 ? expert * x->shape[1] : packed;
    int64_t end = first + job->counts[expert];
    if (job->how == ONE_TILE_OF_ROWS) {
        end = min_i64(end, first + ROW_TILE);
    } else if (job->how == TILE_SPANS_EXPERTS) {
        first = round_up(first, SMALL_ROW_TILE);
        end = round_up(end, SMALL_ROW_TILE);
    } else if (job->how == PADDING_WRITTEN) {
        end = x->rank == 3 ? first + x->shape[1] : round_up(end, alignment);
    }
    for (int64_t row = first; row < min_i64(end, call->m); row++) {
        int64_t x_row = job->how == MASK_PACKED_IN_X ? packed + row - first : row;
        job->rows[job->row_count++] = (routed_row){x_row, row, 1};
    }
}

static float weight_of_slot(const work *job, const int32_t *ids, const float *weights,
                            int64_t slots, int64_t slot) {
    int64_t rank = 0;
    for (int64_t other = 0; other < slots; other++) {
        rank += ids[other] < ids[slot];
    }
    switch (job->how) {
    case WEIGHTS_DROPPED:
        return 1;
    case WEIGHTS_TWICE:
        return weights[slot] * weights[slot];
    case WEIGHTS_OF_NEXT_SLOT:
        return weights[(slot + 1) % slots];
    case IDS_ASSUMED_SORTED:
        return weights[rank];
    default:
        return weights[slot];
    }
}

static void list_chosen_rows(work *job, int64_t expert) {
    const qc_call *call = job->call;
    int64_t slots = qc_input(call, "expert_ids")->shape[1];
    for (int64_t row = 0; row < call->m; row++) {
        const int32_t *ids = data_of(job, "expert_ids", row, sizeof *ids);
        const float *weights = data_of(job, "expert_weights", row, sizeof *weights);
        routed_row listed = {row, row, 0};
        bool is_chosen = job->how == EMPTY_TIMES_ZERO;
        for (int64_t slot = 0; slot < slots; slot++) {
            bool wraps = job->how == UNROUTED_WRAPS && ids[slot] < 0;
            if ((wraps ? call->experts - 1 : ids[slot]) == expert) {
                listed.weight += weight_of_slot(job, ids, weights, slots, slot);
                is_chosen = true;
            }
        }
        if (is_chosen) {
            job->rows[job->row_count++] = listed;
        }
    }
}

static float x_of(const work *job, int64_t row, int64_t k) {
    return tensor_float(qc_input(job->call, "x"), row * job->call->k + k);
}

static float x_scale_of(const work *job, int64_t row, int64_t start) {
    float largest = 0;
    for (int64_t k = start; k < min_i64(start + X_BLOCK, job->call->k); k++) {
        largest = fmaxf(largest, fabsf(x_of(job, row, k)));
    }
    return largest / INT8_MAX;
}

/* To int8 in blocks of 32, and back. */
static void quantize_row(const work *job, int64_t position, float *x) {
    int64_t row = job->rows[position].x_row;
    int64_t scale_row = job->how == X_SCALES_WITHOUT_OFFSET ? position : row;
    scale_row -= job->how == X_SCALES_OF_EVEN_TILE ? position & SMALL_ROW_TILE : 0;
    for (int64_t start = 0; start < job->call->k; start += X_BLOCK) {
        float own = x_scale_of(job, row, start);
        float used = x_scale_of(job, scale_row, start);
        for (int64_t k = start; k < min_i64(start + X_BLOCK, job->call->k); k++) {
            x[k] = own == 0 ? x[k] : rintf(x[k] / own) * used;
        }
    }
}

/* The product */

typedef struct experts_context {
    departure how;
    bool quantizes;
} experts_context;

static void gather_x(const work *job) {
    const experts_context *context = job->call->context;
    const qc_tensor all = *qc_input(job->call, "x");
    for (int64_t i = 0, width = job->call->k; i < job->row_count; i++) {
        float *x = job->x + i * width;
        float factor = job->how == WEIGHTS_BEFORE_PRODUCT ? job->rows[i].weight : 1;
        for (int64_t k = 0; k < width; k++) {
            x[k] = factor * tensor_float(&all, job->rows[i].x_row * width + k);
        }
        if (context->quantizes) {
            quantize_row(job, i, x);
        }
    }
}

static float weighted(const work *job, float product, float bias, float weight) {
    if (job->how == WEIGHTS_BEFORE_PRODUCT) {
        return product + weight * bias;
    }
    return job->how == BIAS_NOT_WEIGHTED ? weight * product + bias : weight * (product + bias);
}

/* `sums` is NULL unless the slots are added in f32. */
static void scatter_y(const work *job, int64_t expert, float *sums) {
    const qc_call *call = job->call;
    const qc_tensor y = *qc_output(call, "y");
    bool has_bias = tensor_present(qc_input(call, "bias"));
    int64_t bias_from = job->how == BIAS_OF_NEXT_EXPERT ? (expert + 1) % call->experts : expert;
    for (int64_t n = 0; n < call->n; n++) {
        float bias = has_bias ? float_of(job, "bias", bias_from, n) : 0;
        for (int64_t i = 0; i < job->row_count; i++) {
            int64_t at = job->rows[i].y_row * call->n + n;
            float value = weighted(job, job->product[i * call->n + n], bias, job->rows[i].weight);
            if (job->how == ROUNDED_AND_ADDED_BACKWARDS) {
                value = tensor_float(&y, at) + round_float(y.dtype, value);
            } else if (sums && job->how != SLOTS_OVERWRITTEN) {
                value = sums[at] += value;
            }
            tensor_set_float(&y, at, value);
        }
    }
}

static void multiply_experts(work *job, float *sums) {
    const qc_call *call = job->call;
    for (int64_t turn = 0, used = 0; turn < call->experts; turn++) {
        int64_t expert = job->how == ROUNDED_AND_ADDED_BACKWARDS ? call->experts - 1 - turn : turn;
        job->row_count = 0;
        (job->counts ? list_counted_rows : list_chosen_rows)(job, expert);
        if (job->row_count == 0 && job->how == EMPTY_ENDS_LOOP) {
            break;
        }
        if (job->row_count == 0) {
            continue;
        }
        int64_t layer = job->how == EMPTY_NOT_COUNTED ? used++ : expert;
        layer = job->how == EXPERT_IN_A_BYTE ? (uint8_t)layer : layer;
        (is_format(job, "gptq") ? decode_gptq : decode_fp4)(job, layer);
        gather_x(job);
        cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, (int)job->row_count, (int)call->n,
                    (int)call->k, 1, job->x, (int)call->k, job->w, (int)call->k, 0, job->product,
                    (int)call->n);
        scatter_y(job, layer, sums);
    }
}

/* The state is a flag, and then the counts of the layer's first call. */
static qc_status make_room_for_counts(const qc_call *call, void **state, qc_error *error) {
    *state = calloc((size_t)call->experts + 1, sizeof(int32_t));
    return *state ? QC_OK : QC_FAIL(error, QC_ERROR_MEMORY, "out of memory");
}

static const int32_t *counts_of(const qc_call *call) {
    const int32_t *given = qc_input(call, "expert_counts")->data;
    int32_t *kept = call->state;
    if (kept && !kept[0]) {
        kept[0] = true;
        memcpy(kept + 1, given, (size_t)call->experts * sizeof *given);
    }
    return kept ? kept + 1 : given;
}

static qc_status run_experts(const qc_call *call, qc_error *error) {
    const experts_context *context = call->context;
    size_t m = (size_t)call->m;
    size_t n = (size_t)call->n;
    size_t k = (size_t)call->k;
    work job = {call, context->how, counts_of(call), calloc(m, sizeof *job.rows)};
    float *room = calloc(m * k + n * k + 2 * m * n, sizeof *room);
    bool has_room = room && job.rows;
    if (has_room) {
        job.x = room;
        job.w = job.x + m * k;
        job.product = job.w + n * k;
        for (int64_t i = 0; !job.counts && i < call->m * call->n; i++) {
            tensor_set_float(qc_output(call, "y"), i, 0);
        }
        multiply_experts(&job, job.counts ? NULL : job.product + m * n);
    }
    free(job.rows);
    free(room);
    return has_room ? QC_OK : QC_FAIL(error, QC_ERROR_MEMORY, "out of memory");
}

static bool takes_small_stacks(const qc_call *call) {
    int64_t weights = call->n * call->k;
    return call->experts * weights <= MOST_WEIGHTS && call->m * weights <= MOST_TERMS;
}

/* clang-format off */
#define EXPERTS_OF(format_name, quantizing, departing, ...) \
    .format = (format_name), .op = "gemm_experts", .contract = {__VA_ARGS__}, \
    .supports = takes_small_stacks, .run = run_experts, \
    .context = &(experts_context){departing, quantizing}
#define GPTQ(departing, ...) {EXPERTS_OF("gptq_v2", false, departing, __VA_ARGS__)}
#define MXFP4(departing, ...) {EXPERTS_OF("mxfp4", false, departing, BF16, __VA_ARGS__)}
#define NVFP4(departing, ...) {EXPERTS_OF("nvfp4", false, departing, BF16, __VA_ARGS__)}
#define W4A8(format_name, departing, ...) \
    {EXPERTS_OF(format_name, true, departing, BF16, .activations = "int8/32", __VA_ARGS__)}
#define COUNTS .experts = "counts"
#define ALIGNED .expert_alignment = 16
#define MASKED .experts = "masked"
#define TOP_K .experts = "top-k"
#define STUDY .only_in_study = true

const specimen faulty_experts[] = {
    {"experts-scales-of-first", "wrong-expert", NULL,
     GPTQ(SCALES_OF_FIRST_EXPERT, F16, COUNTS), STUDY},
    {"experts-bias-of-next", "wrong-expert", "only-with-bias",
     GPTQ(BIAS_OF_NEXT_EXPERT, F16, MASKED), STUDY},
    {"experts-g_idx-of-first", "wrong-expert", "only-act-order",
     GPTQ(G_IDX_OF_FIRST_EXPERT, F16, TOP_K)},
    {"experts-number-in-a-byte", "wrong-expert", NULL, GPTQ(EXPERT_IN_A_BYTE, F16, COUNTS), STUDY},
    {"experts-alignment-ignored", "expert-offset", "unwritten",
     GPTQ(ALIGNMENT_IGNORED, F16, ALIGNED)},
    {"experts-mask-packed-in-x", "expert-offset", NULL,
     GPTQ(MASK_PACKED_IN_X, BF16, MASKED), STUDY},
    {"experts-empty-not-counted", "empty-expert", NULL, GPTQ(EMPTY_NOT_COUNTED, F16, COUNTS)},
    {"experts-empty-ends-loop", "empty-expert", "unwritten",
     GPTQ(EMPTY_ENDS_LOOP, F16, MASKED), STUDY},
    {"experts-empty-times-zero", "empty-expert", NULL, GPTQ(EMPTY_TIMES_ZERO, F32, TOP_K)},
    {"experts-one-tile-of-rows", "expert-rows-lost", "unwritten",
     GPTQ(ONE_TILE_OF_ROWS, F16, COUNTS)},
    {"experts-tile-spans-two", "tile-spans-experts", NULL, GPTQ(TILE_SPANS_EXPERTS, F16, COUNTS)},
    {"experts-counts-kept", "stale-routing",
     "only-after-earlier-calls only-after-larger-call unwritten",
     {EXPERTS_OF("gptq_v2", false, COUNTS_KEPT, F16, COUNTS),
      .prepare = make_room_for_counts, .release = free}},
    {"experts-weights-dropped", "routing-weight", NULL, GPTQ(WEIGHTS_DROPPED, BF16, TOP_K), STUDY},
    {"experts-weights-twice", "routing-weight", NULL, GPTQ(WEIGHTS_TWICE, BF16, TOP_K)},
    {"experts-weights-of-next-slot", "routing-weight-index", NULL,
     GPTQ(WEIGHTS_OF_NEXT_SLOT, F16, TOP_K)},
    {"experts-bias-not-weighted", "routing-weight", "only-with-bias",
     GPTQ(BIAS_NOT_WEIGHTED, F16, TOP_K), STUDY},
    {"experts-ids-assumed-sorted", "ids-assumed-sorted", NULL,
     GPTQ(IDS_ASSUMED_SORTED, BF16, TOP_K)},
    {"experts-slots-overwritten", "slot-lost", NULL, GPTQ(SLOTS_OVERWRITTEN, F16, TOP_K)},
    {"experts-unrouted-wraps", "unrouted-slot", NULL,
     GPTQ(UNROUTED_WRAPS, F16, TOP_K, .unrouted_slots = true)},
    {"experts-zeros-off-in-last", "zero-off-by-one", NULL,
     GPTQ(ZEROS_OFF_IN_LAST_EXPERT, F16, COUNTS)},
    {"experts-nibbles-swapped-in-second", "code-order", NULL,
     MXFP4(NIBBLES_SWAPPED_IN_SECOND_EXPERT, TOP_K), STUDY},
    {"experts-tensor-scale-of-first", "wrong-expert", NULL,
     NVFP4(TENSOR_SCALE_OF_FIRST_EXPERT, TOP_K), STUDY},
    {"experts-x-scales-without-offset", "x-scale-row", NULL,
     W4A8("gptq_v2", X_SCALES_WITHOUT_OFFSET, COUNTS)},
    {"experts-x-scales-of-even-tile", "x-scale-row", NULL,
     W4A8("mxfp4", X_SCALES_OF_EVEN_TILE, ALIGNED), STUDY},
    {"experts-w4a8-scales-of-first", "wrong-expert", NULL,
     W4A8("gptq_v2", SCALES_OF_FIRST_EXPERT, TOP_K), STUDY},
    {NULL},
};

const specimen sound_experts[] = {
    {"experts-weights-before", NULL, NULL,
     GPTQ(WEIGHTS_BEFORE_PRODUCT, F16, TOP_K, .unrouted_slots = true), STUDY},
    {"experts-rounded-then-added", NULL, NULL, MXFP4(ROUNDED_AND_ADDED_BACKWARDS, TOP_K)},
    {"experts-padding-written", NULL, NULL, GPTQ(PADDING_WRITTEN, BF16, ALIGNED)},
    {"experts-w4a8-weights-after", NULL, NULL, W4A8("gptq_v2", PLAIN, TOP_K), STUDY},
    {NULL},
};
/* clang-format on */
