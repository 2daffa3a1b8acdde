/* Products that go wrong at the edge of a tile, a dispatch threshold or an index type. */
#include "tests/specimens/product.h"

static bool skips_n_tail_of_gemv(const column *c, int64_t m) {
    (void)m;
    return c->call->m == 1 && c->k >= 1024 && c->n >= c->call->n / 64 * 64;
}

/* The tiled path's last tile of 32 runs on into the next row of x. */
static float overrun_k_tail(const column *c, int64_t m) {
    bool overruns =
        c->call->m >= 32 && c->call->group_size == 16 && c->k % 32 == 16 && m + 1 < c->call->m;
    return plain_sum(c, m) + (overruns ? dot(x_row(c, m + 1), c->weight, 16) : 0);
}

static float drop_k_tail(const column *c, int64_t m) {
    return dot(x_row(c, m), c->weight, c->k < 64 ? c->k : c->k / 64 * 64);
}

/* Above 16 rows, the rows after the last whole tile are read from the first tile. */
static float misplace_m_tail(const column *c, int64_t m) {
    return plain_sum(c, c->call->m > 16 && m >= c->call->m / 16 * 16 ? m % 16 : m);
}

static bool skips_rows_past_256(const column *c, int64_t m) {
    (void)c;
    return m >= 256;
}

static bool skips_columns_past_16_bits(const column *c, int64_t m) {
    (void)m;
    return c->n > INT16_MAX;
}

/* The last of eight slices of K stores its partial sum at an offset that has wrapped. */
static float lose_slice_past_int32(const column *c, int64_t m) {
    int64_t offset = (7 * c->call->m + m) * c->call->n + c->n;
    return dot(x_row(c, m), c->weight, offset > INT32_MAX ? c->k - c->k / 8 : c->k);
}

/* Rows are padded to 256 weights, and the padding's scale, times zero, comes from what follows. */
static float multiply_padding_by_zero(const column *c, int64_t m) {
    const float *scales = qc_input(c->call, "scales")->data;
    int64_t next = (c->n + 1) * (c->k / c->call->group_size);
    return plain_sum(c, m) + (c->k % 256 == 128 ? 0 * scales[next] : 0);
}

/* Rows go in pairs, and each masks the other out by multiplying. */
static float leak_between_rows(const column *c, int64_t m) {
    return plain_sum(c, m) + ((m ^ 1) < c->call->m ? 0 * plain_sum(c, m ^ 1) : 0);
}

static void store_whole_last_vector(const qc_call *call) {
    int64_t count = call->m * call->n;
    for (int64_t i = count; i % 8 != 0; i++) {
        tensor_set_float(qc_output(call, "y"), i, 0);
    }
}

static void ignore_stride(qc_call *call) {
    for (int i = 0; i < QC_MAX_INPUTS; i++) {
        call->inputs[i].tensor.row_stride = 0;
    }
}

static void trap_unless_aligned(qc_call *call) {
    if ((uintptr_t)qc_input(call, "x")->data % 4 != 0) {
        __builtin_trap();
    }
}

const specimen faulty_tiling[] = {
    {"n-tail-of-gemv", "", "unwritten column-tail m-below k-above n-not-multiple reads-output",
     PRODUCT("gptq_v2", "gemm", F16, .skips = skips_n_tail_of_gemv)},
    {"k-tail-overrun", "k-tail-overrun", "k-not-multiple m-above group-below",
     PRODUCT("sym4", "linear", F16, .sum = overrun_k_tail)},
    {"k-tail-dropped", "k-tail-lost", "k-not-multiple k-above input-tail",
     PRODUCT("dashq", "gemm", AND(TAKES(5, QC_F16)), .sum = drop_k_tail)},
    {"m-tail-past-16", "row-index", "m-above m-not-multiple row-tail",
     PRODUCT("gptq_v2", "gemm", F16, .sum = misplace_m_tail)},
    {"rows-past-256", "", "unwritten m-above last-rows",
     PRODUCT("sym4", "gemm", F32, .skips = skips_rows_past_256)},
    {"columns-past-16-bits", "", "unwritten n-above last-columns",
     PRODUCT("gptq_v2", "gemm", F16, .skips = skips_columns_past_16_bits)},
    {"offset-past-int32",
     "k-tail-lost term-lost",
     "only-huge last-rows",
     {.format = "sym4", .op = "linear", .contract = {F16}, STEPS(.sum = lose_slice_past_int32)},
     .needs_thorough = true},
    {"padding-times-zero", "padding-times-zero",
     "reads-padding out-of-bounds k-not-multiple k-multiple last-columns",
     PRODUCT("sym4", "gemm", F32, .sum = multiply_padding_by_zero)},
    {"rows-leak", "row-leak", "nan m-above",
     PRODUCT("dashq", "gemm", F16, .sum = leak_between_rows)},
    {"store-past-the-end", "", "out-of-bounds n-not-multiple m-not-multiple",
     PRODUCT("sym4", "linear", F16, .afterwards = store_whole_last_vector)},
    {"stride-ignored", "stride-ignored", "only-strided m-above",
     PRODUCT("gptq_v2", "gemm", AND(F16, .strided = true), .edit_call = ignore_stride)},
    {"misaligned-x-traps", "", "only-misaligned",
     PRODUCT("sym4", "linear", AND(F16, .alignment = 1), .edit_call = trap_unless_aligned)},
    {NULL}};
