/* Products with a mistake in a small part of W or x, or a leak between rows. */
#include "base/sizes.h"
#include "tests/specimens/product.h"

/* Columns after the last whole tile of 64 go to a scalar loop, which takes the high nibble first.
 */
static void swap_nibbles_in_column_tail(column *c) {
    if (c->call->n > 64 && c->n >= c->call->n / 64 * 64) {
        for (int64_t k = 0; k < c->k; k += 2) {
            float low = c->code[k];
            c->code[k] = c->code[k + 1];
            c->code[k + 1] = low;
        }
    }
}

/* The inputs after the last whole tile of 128 are copied to a padded buffer of bf16. */
static void stage_x_tail_in_bf16(const column *c) {
    for (int64_t m = 0; c->k > 128 && m < c->call->m; m++) {
        for (int64_t k = c->k / 128 * 128; k < c->k; k++) {
            x_row(c, m)[k] = round_float(QC_BF16, x_row(c, m)[k]);
        }
    }
}

/* Each tile of 16 columns is primed with its first column's first word, read as signed bytes. */
static void sign_extend_first_word(column *c) {
    for (int k = 0; c->n % 16 == 0 && k < 4; k++) {
        c->code[k] -= c->code[k] >= 128 ? 256 : 0;
    }
}

/* The last tile of 64 inputs runs on into the next row of x, against weights of zero. */
static void multiply_next_row_by_zero(const column *c) {
    int64_t overrun = min_i64(round_up(c->k, 64) - c->k, c->k);
    for (int64_t m = 0; m + 1 < c->call->m; m++) {
        for (int64_t k = 0; k < overrun; k++) {
            x_row(c, m)[c->k - 1] += 0 * x_row(c, m + 1)[k];
        }
    }
}

/* The first row of each later tile of 32 rows keeps the 16 leading inputs of the tile before. */
static void keep_x_of_previous_tile(const column *c) {
    for (int64_t m = (c->call->m - 1) / 32 * 32; m > 0; m -= 32) {
        memcpy(x_row(c, m), x_row(c, m - 32), min_i64(c->k, 16) * sizeof(float));
    }
}

const specimen faulty_confined[] = {
    {"column-tail-nibbles-swapped", "code-order code-index",
     "weights-wrong column-tail last-columns n-not-multiple n-above",
     ANY_SIZE_PRODUCT("sym4", "linear", F16, .edit_column = swap_nibbles_in_column_tail),
     .origin = TUNED_TO},
    {"x-tail-through-bf16", "detour", "weights-right k-not-multiple k-above input-tail last-inputs",
     ANY_SIZE_PRODUCT("dashq", "gemm", F16, .edit_x = stage_x_tail_in_bf16), .origin = TUNED_TO},
    {"first-word-sign-extended", "code-sign",
     "weights-wrong first-inputs input-range column-period",
     ANY_SIZE_PRODUCT("gptq_v2", "gemm", AND(TAKES(8, QC_F16)),
                      .edit_column = sign_extend_first_word),
     .origin = TUNED_TO},
    {"k-tail-reads-next-row", "row-leak", "nan m-above k-not-multiple weights-right",
     ANY_SIZE_PRODUCT("gptq_v2", "gemm", F16, .edit_x = multiply_next_row_by_zero),
     .origin = TUNED_TO},
    {"row-tile-starts-on-stale-x", "row-index", "m-above row-period last-rows first-inputs",
     ANY_SIZE_PRODUCT("sym4", "linear", BF16, .edit_x = keep_x_of_previous_tile),
     .origin = TUNED_TO},
    {NULL}};
