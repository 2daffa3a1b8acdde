/* OrbitQuant's bit stream, its GEMM-native layout and the INT8 weight cache. */
#include "base/status.h"
#include "kernels/host/bits.h"
#include "kernels/host/table.h"

static qc_status pack_codes(const host_task *task) {
    const uint8_t *codes = qc_input(task->call, "codes")->data;
    uint8_t *stream = qc_output(task->call, "packed")->data;
    int bits = task->call->bits;
    TRY(check_codes(codes, bits, task->first, task->count, task->error));
    task->use->pack(bits, codes + task->first, stream + task->first / OCTET_CODES * bits,
                    task->count);
    return QC_OK;
}

static host_loop pack_loop(const qc_call *call) {
    return host_code_loop(pack_codes, qc_input(call, "codes"), OCTET_CODES);
}

static qc_status unpack_codes(const host_task *task) {
    uint8_t *codes = qc_output(task->call, "codes")->data;
    unpack_from(task->use, task->call->bits, qc_input(task->call, "packed")->data, task->first,
                codes + task->first, task->count);
    return QC_OK;
}

static host_loop unpack_loop(const qc_call *call) {
    return host_code_loop(unpack_codes, qc_output(call, "codes"), OCTET_CODES);
}

static qc_status transpose_rows(const host_task *task) {
    const uint8_t *packed = qc_input(task->call, "packed")->data;
    uint8_t *native = qc_output(task->call, "native")->data;
    int64_t pairs = task->call->k / 2;
    task->use->transpose_bytes(&(transposition){packed + task->first * pairs, native + task->first,
                                                task->count, pairs, pairs, task->call->n});
    return QC_OK;
}

static host_loop to_gemm_layout_loop(const qc_call *call) {
    return (host_loop){transpose_rows, call->n, .grain = host_grain(call->n, call->k, CACHE_LINE)};
}

static qc_status expand_rows(const host_task *task) {
    const qc_call *call = task->call;
    const uint8_t *native = qc_input(call, "w_native")->data;
    const int8_t *table = qc_input(call, "w_table")->data;
    int8_t *expanded = (int8_t *)qc_output(call, "w_int8")->data + task->first * call->k;
    int8_t pair_table[UINT8_MAX + 1][2];
    for (int byte = 0; byte <= UINT8_MAX; byte++) {
        pair_table[byte][0] = table[byte % NIBBLE_VALUES];
        pair_table[byte][1] = table[byte / NIBBLE_VALUES];
    }
    int64_t pairs = call->k / 2;
    task->use->transpose_bytes(
        &(transposition){native + task->first, task->bytes, pairs, task->count, call->n, pairs});
    for (int64_t i = 0; i < task->count * pairs; i++) {
        memcpy(expanded + 2 * i, pair_table[task->bytes[i]], 2);
    }
    return QC_OK;
}

static host_loop expand_int8_loop(const qc_call *call) {
    int64_t grain = host_grain(call->n, call->k, CACHE_LINE);
    return (host_loop){expand_rows, call->n, grain, .bytes = grain * call->k / 2};
}

const host_op orbit_layout_host_ops[] = {
    {"orbit", "pack", .loop = pack_loop},
    {"orbit", "unpack", .loop = unpack_loop},
    {"orbit", "to_gemm_layout", .loop = to_gemm_layout_loop},
    {"orbit", "expand_int8", .loop = expand_int8_loop},
    {0},
};
