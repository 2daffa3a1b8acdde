/* DASH-Q's packers and quantizer. Codes and groups both run through the flat matrix. */
#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "kernels/host/bits.h"
#include "kernels/host/quantize.h"
#include "kernels/host/table.h"

#include <inttypes.h>

#define LEAST_SCALE 0x1p-24f /* the smallest f16 above 0 */

/* Packs codes `first` onward of the whole matrix; `first` starts a word. */
static void store_codes(const host_task *task, const uint8_t *codes, int64_t first, int64_t count) {
    int bits = task->call->bits;
    uint32_t *words = qc_output(task->call, "W_q_packed")->data;
    pack_words(task->use, bits, codes, words + first / codes_per_word(bits), count);
}

static qc_status pack_codes(const host_task *task) {
    const uint8_t *codes = qc_input(task->call, "codes")->data;
    TRY(check_codes(codes, task->call->bits, task->first, task->count, task->error));
    store_codes(task, codes + task->first, task->first, task->count);
    return QC_OK;
}

static host_loop pack_loop(const qc_call *call) {
    return host_code_loop(pack_codes, qc_input(call, "codes"), codes_per_word(call->bits));
}

static qc_status unpack_codes(const host_task *task) {
    uint8_t *codes = qc_output(task->call, "codes")->data;
    unpack_words(task->use, task->call->bits, qc_input(task->call, "W_q_packed")->data, task->first,
                 codes + task->first, task->count);
    return QC_OK;
}

static host_loop unpack_loop(const qc_call *call) {
    return host_code_loop(unpack_codes, qc_output(call, "codes"), codes_per_word(call->bits));
}

static qc_status quantize_groups(const host_task *task) {
    const qc_call *call = task->call;
    const qc_tensor *weight = qc_input(call, "weight");
    uint16_t *scales = qc_output(call, "scale")->data;
    uint16_t *zeros = qc_output(call, "zero")->data;
    int64_t size = call->group_size;
    int32_t top = (1 << call->bits) - 1;
    for (int64_t i = 0, group = task->first; i < task->count; i++, group++) {
        value_range range;
        TRY(weight_range(task, weight, group * size, size, &range));
        scales[group] = f32_to_f16(fmaxf((range.high - range.low) / (float)top, LEAST_SCALE));
        float scale = f16_to_f32(scales[group]);
        if (isinf(scale)) {
            return QC_FAIL(task->error, QC_ERROR_VALUE,
                           "group %" PRId64 " spans %g to %g, so its scale overflows f16", group,
                           (double)range.low, (double)range.high);
        }
        zeros[group] = f32_to_f16(fabsf(range.low) / scale);
        code_grid grid = {.scale = scale, .shift = f16_to_f32(zeros[group]), .high = top};
        encode_weights(task, weight, group * size, size, grid, task->bytes + i * size);
    }
    store_codes(task, task->bytes, task->first * size, task->count * size);
    return QC_OK;
}

static host_loop quantize_loop(const qc_call *call) {
    int64_t groups = call->n * call->k / call->group_size;
    int64_t grain = host_grain(groups, call->group_size, codes_per_word(call->bits));
    return (host_loop){quantize_groups, groups, grain, .bytes = grain * call->group_size};
}

const host_op dashq_host_ops[] = {
    {"dashq", "pack", .loop = pack_loop},
    {"dashq", "unpack", .loop = unpack_loop},
    {"dashq", "quantize", .loop = quantize_loop},
    {0},
};
