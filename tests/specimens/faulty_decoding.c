/* Products that read a code, a zero point or a scale wrongly. */
#include "tests/specimens/product.h"

static void reorder_codes(column *c, const int source[8]) {
    for (int64_t start = 0; start + 8 <= c->k; start += 8) {
        float word[8];
        memcpy(word, c->code + start, sizeof word);
        for (int i = 0; i < 8; i++) {
            c->code[start + i] = word[source[i]];
        }
    }
}

static void reverse_nibbles(column *c) {
    reorder_codes(c, (const int[]){7, 6, 5, 4, 3, 2, 1, 0});
}

static void read_high_nibble_first(column *c) {
    reorder_codes(c, (const int[]){1, 0, 3, 2, 5, 4, 7, 6});
}

static void read_awq_order(column *c) {
    reorder_codes(c, (const int[]){0, 4, 1, 5, 2, 6, 3, 7});
}

static void read_13_as_12(column *c) {
    EACH(k) {
        c->code[k] -= c->code[k] == 13;
    }
}

static void read_offset_binary(column *c) {
    EACH(k) {
        c->code[k] = (float)((int)c->code[k] ^ 8);
    }
}

static void clamp_to_minus_7(column *c) {
    EACH(k) {
        c->code[k] += c->code[k] == 0;
    }
}

/* Codes 10 and 21 of each 32 have their upper bits in the next word. */
static void drop_straddling_bits(column *c) {
    EACH(k) {
        if (k % 32 == 10 || k % 32 == 21) {
            c->code[k] = (float)((int)c->code[k] & (k % 32 == 10 ? 3 : 1));
        }
    }
}

static void read_signed_bytes(column *c) {
    EACH(k) {
        c->code[k] -= c->code[k] >= 128 ? 256 : 0;
    }
}

static void add_one_to_zeros(column *c) {
    EACH(k) {
        c->zero[k] += 1;
    }
}

/* Repacks z as z - 1 in four bits, and adds the 1 back without wrapping. */
static void wrap_zero_of_0(column *c) {
    EACH(k) {
        c->zero[k] = c->zero[k] == 0 ? 16 : c->zero[k];
    }
}

static void assume_symmetric(column *c) {
    EACH(k) {
        c->zero[k] = (float)(1 << (c->call->bits - 1));
    }
}

static void mask_zeros_with_15(column *c) {
    EACH(k) {
        c->zero[k] = (float)((int)c->zero[k] & 15);
    }
}

static void round_zeros(column *c) {
    EACH(k) {
        c->zero[k] = rintf(c->zero[k]);
    }
}

static void drop_scale_signs(column *c) {
    EACH(k) {
        c->scale[k] = fabsf(c->scale[k]);
    }
}

static void flush_subnormal_scales(column *c) {
    EACH(k) {
        c->scale[k] = fabsf(c->scale[k]) < 0x1p-14f ? 0 : c->scale[k];
    }
}

static void ignore_g_idx(const column *c) {
    EACH(k) {
        c->group[k] = (int32_t)(k / c->call->group_size);
    }
}

/* Sorts the inputs by group and takes the groups to be even, as a row shard's are not. */
static void assume_even_groups(const column *c) {
    const int32_t *g_idx = qc_input(c->call, "g_idx")->data;
    int64_t rank = 0;
    for (int32_t group = 0; g_idx && group < qc_input(c->call, "scales")->shape[0]; group++) {
        EACH(k) {
            if (g_idx[k] == group) {
                c->group[k] = (int32_t)(rank++ / c->call->group_size);
            }
        }
    }
}

static void count_only_whole_groups(const column *c) {
    int32_t whole = (int32_t)(c->k / c->call->group_size);
    EACH(k) {
        c->group[k] -= whole > 0 && c->k % c->call->group_size && c->group[k] == whole;
    }
}

static void switch_groups_late(const column *c) {
    for (int64_t k = c->k - 1; k > 0; k--) {
        c->group[k] = c->group[k - 1];
    }
}

static void restart_groups_in_each_row(column *c) {
    int64_t first = c->n * c->k / c->call->group_size;
    EACH(k) {
        c->zero[k] = tensor_float(qc_input(c->call, "zero"), first + k / c->call->group_size);
        c->scale[k] = tensor_float(qc_input(c->call, "scale"), first + k / c->call->group_size);
    }
}

#define GPTQ(...) PRODUCT("gptq_v2", "gemm", F16, __VA_ARGS__)
#define SYM4(...) PRODUCT("sym4", "gemm", F32, __VA_ARGS__)

const specimen faulty_decoding[] = {
    {"nibbles-reversed", "code-order", "", GPTQ(.edit_column = reverse_nibbles)},
    {"high-nibble-first", "code-order", "", SYM4(.edit_column = read_high_nibble_first)},
    {"awq-order", "code-order code-index", "",
     PRODUCT("dashq", "gemm", F16, .edit_column = read_awq_order)},
    {"one-wrong-code", "code-value", "one-code", GPTQ(.edit_column = read_13_as_12)},
    {"offset-binary-codes", "code-sign", "", SYM4(.edit_column = read_offset_binary)},
    {"no-minus-8", "code-value", "one-code", SYM4(.edit_column = clamp_to_minus_7)},
    {"straddle-lost", "straddle", "input-period",
     PRODUCT("gptq", "gemm", AND(TAKES(3, QC_F16)), .edit_column = drop_straddling_bits)},
    {"signed-bytes", "code-sign", "",
     PRODUCT("gptq_v2", "gemm", AND(TAKES(8, QC_F16)), .edit_column = read_signed_bytes)},
    {"zero-plus-one", "zero-off-by-one", "", GPTQ(.edit_column = add_one_to_zeros)},
    {"zero-of-0-wraps", "zero-wraps", "only-asymmetric", GPTQ(.edit_column = wrap_zero_of_0)},
    {"zeros-ignored", "zero-ignored", "only-asymmetric",
     PRODUCT("gptq", "gemm", AND(TAKES(2, QC_BF16)), .edit_column = assume_symmetric)},
    {"zeros-masked-with-15", "zero-mask", "",
     PRODUCT("gptq", "gemm", AND(TAKES(8, QC_F16)), .edit_column = mask_zeros_with_15)},
    {"zeros-rounded", "zero-rounded", "",
     PRODUCT("dashq", "gemm", AND(TAKES(6, QC_F16)), .edit_column = round_zeros)},
    {"scale-sign-lost", "scale-misapplied", "", GPTQ(.edit_column = drop_scale_signs)},
    {"subnormal-scales-flushed", "flush-to-zero", "", GPTQ(.edit_column = flush_subnormal_scales)},
    {"g-idx-ignored", "g-idx-ignored", "only-act-order", GPTQ(.edit_groups = ignore_g_idx)},
    {"row-shard-taken-as-even", "groups-assumed-even", "only-uneven-groups only-act-order",
     GPTQ(.edit_groups = assume_even_groups)},
    {"ragged-group-merged", "group-index", "k-not-multiple input-tail",
     GPTQ(.edit_groups = count_only_whole_groups)},
    {"group-switched-late", "group-index", "input-period", SYM4(.edit_groups = switch_groups_late)},
    {"groups-restart-in-each-row", "group-index", "k-not-multiple",
     PRODUCT("dashq", "gemm", AND(TAKES(3, QC_F32)), .edit_column = restart_groups_in_each_row)},
    {NULL}};
