/* GPTQ's packers and make_sequential. Each column of `qweight` is the bit stream of one output's
 * codes, and a task is a run of GPTQ_COLUMNS outputs. */
#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "kernels/host/bits.h"
#include "kernels/host/input_groups.h"
#include "kernels/host/rows.h"
#include "kernels/host/table.h"

#include <inttypes.h>

enum {
    GPTQ_COLUMNS = WORD_BITS, /* so many fields fill whole words at every width */
    REORDER_COPIES = 3        /* of the codes: packed, unpacked and sorted */
};

/* How a zero point is stored. */
typedef struct zero_coding {
    uint32_t word_bias; /* added to each word on reading */
    int32_t field_bias; /* then added to each field */
    bool wraps;         /* and the sum is cut to the width of a code */
} zero_coding;

static zero_coding zero_coding_of(const qc_call *call) {
    const char *rule = qc_parameter(call, "zero_rule")->text;
    zero_coding coding = {.wraps = strcmp(rule, "v1_add") != 0};
    if (strcmp(rule, "v1_word") == 0 && codes_fill_words(call->bits)) {
        coding.word_bias = UINT32_MAX / ((1u << call->bits) - 1); /* 1 in every field */
    } else {
        coding.field_bias = strcmp(rule, "v2") != 0;
    }
    return coding;
}

/* `copies` of the task's codes fit in the scratch. */
static host_loop column_loop(const qc_call *call, qc_status (*run)(const host_task *), int copies) {
    return (host_loop){run, call->n, GPTQ_COLUMNS,
                       .bytes = copies * min_i64(call->n, GPTQ_COLUMNS) * call->k};
}

static qc_status pack_zeros(const host_task *task, const zero_coding *coding, int64_t group) {
    const qc_call *call = task->call;
    int64_t first = group * call->n + task->first;
    const int32_t *zeros = (const int32_t *)qc_input(call, "zeros")->data + first;
    int32_t top = (1 << call->bits) - 1;
    int32_t least = coding->wraps ? 0 : 1;
    uint8_t fields[GPTQ_COLUMNS];
    for (int64_t i = 0; i < task->count; i++) {
        if (zeros[i] < least || zeros[i] > least + top) {
            return QC_FAIL(task->error, QC_ERROR_VALUE,
                           "zeros[%" PRId64 ", %" PRId64 "] is %d, but zero_rule %s holds %d to %d",
                           group, task->first + i, zeros[i], qc_parameter(call, "zero_rule")->text,
                           least, least + top);
        }
        fields[i] = (uint8_t)((zeros[i] - coding->field_bias) & top);
    }
    uint32_t *words = (uint32_t *)qc_output(call, "qzeros")->data + first * call->bits / WORD_BITS;
    task->use->pack(call->bits, fields, (uint8_t *)words, task->count);
    for (int64_t i = 0; i < task->count * call->bits / WORD_BITS; i++) {
        words[i] -= coding->word_bias;
    }
    return QC_OK;
}

static qc_status pack_outputs(const host_task *task) {
    const qc_call *call = task->call;
    const uint8_t *codes = qc_input(call, "q")->data;
    TRY(check_codes(codes, call->bits, task->first * call->k, task->count * call->k, task->error));
    pack_columns(task->use, call->bits, qc_output(call, "qweight"), task->first, task->count,
                 codes + task->first * call->k, task->bytes);
    zero_coding coding = zero_coding_of(call);
    for (int64_t group = 0; group < qc_input(call, "zeros")->shape[0]; group++) {
        TRY(pack_zeros(task, &coding, group));
    }
    return QC_OK;
}

static host_loop pack_loop(const qc_call *call) {
    return column_loop(call, pack_outputs, 1);
}

/* `stored` holds the task's zero points of one group. */
static void unpack_zeros(const host_task *task, const zero_coding *coding, const uint32_t *stored,
                         int32_t *zeros) {
    int bits = task->call->bits;
    uint32_t words[GPTQ_COLUMNS * BYTE_BITS / WORD_BITS] = {0};
    for (int64_t i = 0; i < task->count * bits / WORD_BITS; i++) {
        words[i] = stored[i] + coding->word_bias;
    }
    int32_t mask = coding->wraps ? (1 << bits) - 1 : -1;
    for (int64_t i = 0; i < task->count; i++) {
        zeros[i] = (stream_code((const uint8_t *)words, bits, i) + coding->field_bias) & mask;
    }
}

static qc_status unpack_outputs(const host_task *task) {
    const qc_call *call = task->call;
    const qc_tensor *qzeros = qc_input(call, "qzeros");
    uint8_t *codes = qc_output(call, "q")->data;
    int32_t *zeros = qc_output(call, "zeros")->data;
    unpack_columns(task->use, call->bits, qc_input(call, "qweight"), task->first, task->count,
                   codes + task->first * call->k, task->bytes);
    zero_coding coding = zero_coding_of(call);
    for (int64_t group = 0; group < qzeros->shape[0]; group++) {
        int64_t first = group * call->n + task->first;
        const uint32_t *stored = (const uint32_t *)qzeros->data + first * call->bits / WORD_BITS;
        unpack_zeros(task, &coding, stored, zeros + first);
    }
    return QC_OK;
}

static host_loop unpack_loop(const qc_call *call) {
    return column_loop(call, unpack_outputs, 1);
}

static qc_status reorder_columns(const host_task *task) {
    const qc_call *call = task->call;
    const int32_t *x_map = task->job;
    int64_t k = call->k;
    uint8_t *words = task->bytes;
    uint8_t *codes = words + task->count * k;
    uint8_t *sorted = codes + task->count * k;
    unpack_columns(task->use, call->bits, qc_input(call, "qweight"), task->first, task->count,
                   codes, words);
    for (int64_t row = 0; row < task->count; row++) {
        for (int64_t i = 0; i < k; i++) {
            sorted[row * k + i] = codes[row * k + x_map[i]];
        }
    }
    pack_columns(task->use, call->bits, qc_output(call, "qweight"), task->first, task->count,
                 sorted, words);
    return QC_OK;
}

static input_groups groups_of(const qc_call *call) {
    return (input_groups){.k = call->k,
                          .size = call->group_size,
                          .count = ceil_div(call->k, call->group_size),
                          .index = qc_input(call, "g_idx")->data};
}

/* The sort is over before the loop starts, so the two share the workspace. */
static size_t make_sequential_bytes(const qc_call *call) {
    int64_t loop_bytes =
        (int64_t)host_loop_bytes(column_loop(call, reorder_columns, REORDER_COPIES));
    return (size_t)max_i64(loop_bytes, groups_of(call).count * (int64_t)sizeof(int64_t));
}

static qc_status require_even_groups(const input_groups *groups, const int64_t *ends,
                                     qc_error *error) {
    for (int64_t group = 0, start = 0; group < groups->count; start = ends[group++]) {
        int64_t expected = min_i64(groups->size, groups->k - start);
        if (ends[group] - start != expected) {
            return QC_FAIL(error, QC_ERROR_VALUE,
                           "g_idx puts %" PRId64 " inputs in group %" PRId64 ", not %" PRId64
                           ", so the layer cannot be made sequential; use gemm, which reads g_idx",
                           ends[group] - start, group, expected);
        }
    }
    return QC_OK;
}

static qc_status make_sequential(const qc_call *call, qc_error *error) {
    int32_t *x_map = qc_output(call, "x_map")->data;
    input_groups groups = groups_of(call);
    sort_inputs_by_group(&groups, x_map, call->workspace);
    TRY(require_even_groups(&groups, call->workspace, error));
    TRY(gather_f16_x(call, x_map, qc_output(call, "x")->data, error));
    return host_loop_run(column_loop(call, reorder_columns, REORDER_COPIES), call, x_map,
                         call->workspace, error);
}

const host_op gptq_layout_host_ops[] = {
    {"gptq", "pack", .loop = pack_loop},
    {"gptq", "unpack", .loop = unpack_loop},
    {"gptq", "make_sequential", .workspace_bytes = make_sequential_bytes, .run = make_sequential},
    {0},
};
