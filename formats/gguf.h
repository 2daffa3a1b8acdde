/* The block formats of GGUF. A row is a run of blocks, and each block holds its own scales. */
#ifndef FORMATS_GGUF_H
#define FORMATS_GGUF_H

#include "formats/layout.h"

enum {
    GGUF_BLOCKS /* the one tensor */
};

enum {
    GGUF_BLOCK = 32,        /* the weights in a block of the simple formats */
    GGUF_SUPER_BLOCK = 256, /* and in a block of those with two levels of scales */
    GGUF_HALF_BLOCK = 16
};

/* The blocks, byte for byte. A field of two bytes is an f16, but for iq4_xs's `scales_high`. */

typedef struct q4_0_block {
    uint8_t scale[2], codes[16];
} q4_0_block;

typedef struct q4_1_block {
    uint8_t scale[2], min[2], codes[16];
} q4_1_block;

typedef struct q5_0_block {
    uint8_t scale[2], codes_high[4], codes[16];
} q5_0_block;

typedef struct q5_1_block {
    uint8_t scale[2], min[2], codes_high[4], codes[16];
} q5_1_block;

typedef struct q8_0_block {
    uint8_t scale[2], codes[32];
} q8_0_block;

typedef q4_0_block iq4_nl_block;

typedef struct gguf_mxfp4_block {
    uint8_t exponent[1], codes[16];
} gguf_mxfp4_block;

typedef struct q2_k_block {
    uint8_t scales_and_mins[16], codes[64], super_scale[2], super_min[2];
} q2_k_block;

typedef struct q3_k_block {
    uint8_t codes_high[32], codes[64], scales[8], scales_high[4], super_scale[2];
} q3_k_block;

/* Eight scales and eight minima, of six bits each. The first four of each fill the low bits of a
 * byte. The others have a nibble in `rest`, and their top bits above the first four. */
typedef struct six_bit_fields {
    uint8_t scales[4], mins[4], rest[4];
} six_bit_fields;

typedef struct q4_k_block {
    uint8_t super_scale[2], super_min[2];
    six_bit_fields groups;
    uint8_t codes[128];
} q4_k_block;

typedef struct q5_k_block {
    uint8_t super_scale[2], super_min[2];
    six_bit_fields groups;
    uint8_t codes_high[32], codes[128];
} q5_k_block;

typedef struct q6_k_block {
    uint8_t codes[128], codes_high[64], scales[16], super_scale[2];
} q6_k_block;

typedef struct iq4_xs_block {
    uint8_t super_scale[2], scales_high[2], scales[4], codes[128];
} iq4_xs_block;

/* A value's block, and which of that block's values of its role it is. */
typedef struct block_item {
    int64_t block_start; /* in bytes */
    int32_t index;
} block_item;

FORMAT_FUNCTION block_item item_in_block(const layer_dims *dims, plane_role role, int64_t row,
                                         int64_t column, int32_t weights, int32_t group_size,
                                         int32_t bytes) {
    uint32_t items = 1;
    if (role == ROLE_CODE) {
        items = (uint32_t)weights;
    } else if (role == ROLE_SCALE || role == ROLE_MIN) {
        items = (uint32_t)(weights / group_size);
    }
    int64_t block = row * (dims->k / weights) + (int64_t)((uint64_t)column / items);
    block_item item = {block * bytes, (int32_t)((uint64_t)column % items)};
    return item;
}

FORMAT_FUNCTION bit_run bits_in_block(block_item item, size_t byte, int32_t bit, int32_t width) {
    bit_run run = {GGUF_BLOCKS, width, (item.block_start + (int64_t)byte) * BYTE_BITS + bit};
    return run;
}

/* A field is cut into runs of `run_bytes`. Each run's first numbers take the lowest `width` bits of
 * its bytes, the next ones the bits above, and so on. That suits a SIMD shift and mask. */
FORMAT_FUNCTION bit_run bits_in_list(block_item item, size_t field, int32_t width,
                                     int32_t run_bytes) {
    int32_t per_run = run_bytes * BYTE_BITS / width;
    int32_t in_run = item.index % per_run;
    int32_t byte = item.index / per_run * run_bytes + in_run % run_bytes;
    return bits_in_block(item, field + (size_t)byte, in_run / run_bytes * width, width);
}

FORMAT_FUNCTION bit_place place_in_two_runs(bit_run low, bit_run high) {
    bit_place place = {low, high};
    return place;
}

FORMAT_FUNCTION bit_place place_in_one_run(bit_run run) {
    return place_at(run.tensor, run.bit, run.width);
}

FORMAT_FUNCTION bit_place half_in_block(block_item item, size_t field) {
    return place_in_one_run(bits_in_block(item, field, 0, float_bits(QC_F16)));
}

FORMAT_FUNCTION bit_place six_bits_in_block(block_item item, size_t fields, plane_role role) {
    const int32_t width = 6;
    const int32_t first_count = 4;
    bool is_min = role == ROLE_MIN;
    size_t lane = (size_t)(item.index % first_count);
    size_t own = is_min ? offsetof(six_bit_fields, mins) : offsetof(six_bit_fields, scales);
    if (item.index < first_count) {
        return place_in_one_run(bits_in_block(item, fields + own + lane, 0, width));
    }
    size_t rest = fields + offsetof(six_bit_fields, rest) + lane;
    return place_in_two_runs(bits_in_block(item, rest, is_min ? NIBBLE_BITS : 0, NIBBLE_BITS),
                             bits_in_block(item, fields + own + lane, width, BYTE_BITS - width));
}

/* These use the arguments of a locate function, and its `item`. */
#define GGUF_ITEM(block, weights, group_size)                                                      \
    item_in_block(dims, role, row, column, weights, group_size, sizeof(block))
#define GGUF_LIST(block, field, width, run_bytes)                                                  \
    bits_in_list(item, offsetof(block, field), width, run_bytes)
#define GGUF_HALF(block, field) half_in_block(item, offsetof(block, field))

FORMAT_FUNCTION bit_place q4_0_locate(const layer_dims *dims, plane_role role, int64_t row,
                                      int64_t column) {
    block_item item = GGUF_ITEM(q4_0_block, GGUF_BLOCK, GGUF_BLOCK);
    if (role == ROLE_CODE) {
        return place_in_one_run(GGUF_LIST(q4_0_block, codes, 4, 16));
    }
    return GGUF_HALF(q4_0_block, scale);
}

FORMAT_FUNCTION bit_place q4_1_locate(const layer_dims *dims, plane_role role, int64_t row,
                                      int64_t column) {
    block_item item = GGUF_ITEM(q4_1_block, GGUF_BLOCK, GGUF_BLOCK);
    if (role == ROLE_CODE) {
        return place_in_one_run(GGUF_LIST(q4_1_block, codes, 4, 16));
    }
    return role == ROLE_MIN ? GGUF_HALF(q4_1_block, min) : GGUF_HALF(q4_1_block, scale);
}

FORMAT_FUNCTION bit_place q5_0_locate(const layer_dims *dims, plane_role role, int64_t row,
                                      int64_t column) {
    block_item item = GGUF_ITEM(q5_0_block, GGUF_BLOCK, GGUF_BLOCK);
    if (role == ROLE_CODE) {
        return place_in_two_runs(GGUF_LIST(q5_0_block, codes, 4, 16),
                                 GGUF_LIST(q5_0_block, codes_high, 1, 1));
    }
    return GGUF_HALF(q5_0_block, scale);
}

FORMAT_FUNCTION bit_place q5_1_locate(const layer_dims *dims, plane_role role, int64_t row,
                                      int64_t column) {
    block_item item = GGUF_ITEM(q5_1_block, GGUF_BLOCK, GGUF_BLOCK);
    if (role == ROLE_CODE) {
        return place_in_two_runs(GGUF_LIST(q5_1_block, codes, 4, 16),
                                 GGUF_LIST(q5_1_block, codes_high, 1, 1));
    }
    return role == ROLE_MIN ? GGUF_HALF(q5_1_block, min) : GGUF_HALF(q5_1_block, scale);
}

FORMAT_FUNCTION bit_place q8_0_locate(const layer_dims *dims, plane_role role, int64_t row,
                                      int64_t column) {
    block_item item = GGUF_ITEM(q8_0_block, GGUF_BLOCK, GGUF_BLOCK);
    if (role == ROLE_CODE) {
        return place_in_one_run(GGUF_LIST(q8_0_block, codes, 8, 1));
    }
    return GGUF_HALF(q8_0_block, scale);
}

FORMAT_FUNCTION bit_place iq4_nl_locate(const layer_dims *dims, plane_role role, int64_t row,
                                        int64_t column) {
    return q4_0_locate(dims, role, row, column);
}

FORMAT_FUNCTION bit_place gguf_mxfp4_locate(const layer_dims *dims, plane_role role, int64_t row,
                                            int64_t column) {
    block_item item = GGUF_ITEM(gguf_mxfp4_block, GGUF_BLOCK, GGUF_BLOCK);
    if (role == ROLE_CODE) {
        return place_in_one_run(GGUF_LIST(gguf_mxfp4_block, codes, 4, 16));
    }
    return place_in_one_run(GGUF_LIST(gguf_mxfp4_block, exponent, 8, 1));
}

FORMAT_FUNCTION bit_place q2_k_locate(const layer_dims *dims, plane_role role, int64_t row,
                                      int64_t column) {
    block_item item = GGUF_ITEM(q2_k_block, GGUF_SUPER_BLOCK, GGUF_HALF_BLOCK);
    if (role == ROLE_CODE) {
        return place_in_one_run(GGUF_LIST(q2_k_block, codes, 2, 32));
    }
    if (role == ROLE_SCALE || role == ROLE_MIN) {
        size_t byte = offsetof(q2_k_block, scales_and_mins) + (size_t)item.index;
        return place_in_one_run(
            bits_in_block(item, byte, role == ROLE_MIN ? NIBBLE_BITS : 0, NIBBLE_BITS));
    }
    return role == ROLE_SUPER_MIN ? GGUF_HALF(q2_k_block, super_min)
                                  : GGUF_HALF(q2_k_block, super_scale);
}

FORMAT_FUNCTION bit_place q3_k_locate(const layer_dims *dims, plane_role role, int64_t row,
                                      int64_t column) {
    block_item item = GGUF_ITEM(q3_k_block, GGUF_SUPER_BLOCK, GGUF_HALF_BLOCK);
    if (role == ROLE_CODE) {
        return place_in_two_runs(GGUF_LIST(q3_k_block, codes, 2, 32),
                                 GGUF_LIST(q3_k_block, codes_high, 1, 32));
    }
    if (role == ROLE_SCALE) {
        return place_in_two_runs(GGUF_LIST(q3_k_block, scales, 4, 8),
                                 GGUF_LIST(q3_k_block, scales_high, 2, 4));
    }
    return GGUF_HALF(q3_k_block, super_scale);
}

FORMAT_FUNCTION bit_place q4_k_locate(const layer_dims *dims, plane_role role, int64_t row,
                                      int64_t column) {
    block_item item = GGUF_ITEM(q4_k_block, GGUF_SUPER_BLOCK, GGUF_BLOCK);
    if (role == ROLE_CODE) {
        return place_in_one_run(GGUF_LIST(q4_k_block, codes, 4, 32));
    }
    if (role == ROLE_SCALE || role == ROLE_MIN) {
        return six_bits_in_block(item, offsetof(q4_k_block, groups), role);
    }
    return role == ROLE_SUPER_MIN ? GGUF_HALF(q4_k_block, super_min)
                                  : GGUF_HALF(q4_k_block, super_scale);
}

FORMAT_FUNCTION bit_place q5_k_locate(const layer_dims *dims, plane_role role, int64_t row,
                                      int64_t column) {
    block_item item = GGUF_ITEM(q5_k_block, GGUF_SUPER_BLOCK, GGUF_BLOCK);
    if (role == ROLE_CODE) {
        return place_in_two_runs(GGUF_LIST(q5_k_block, codes, 4, 32),
                                 GGUF_LIST(q5_k_block, codes_high, 1, 32));
    }
    if (role == ROLE_SCALE || role == ROLE_MIN) {
        return six_bits_in_block(item, offsetof(q5_k_block, groups), role);
    }
    return role == ROLE_SUPER_MIN ? GGUF_HALF(q5_k_block, super_min)
                                  : GGUF_HALF(q5_k_block, super_scale);
}

FORMAT_FUNCTION bit_place q6_k_locate(const layer_dims *dims, plane_role role, int64_t row,
                                      int64_t column) {
    block_item item = GGUF_ITEM(q6_k_block, GGUF_SUPER_BLOCK, GGUF_HALF_BLOCK);
    if (role == ROLE_CODE) {
        return place_in_two_runs(GGUF_LIST(q6_k_block, codes, 4, 64),
                                 GGUF_LIST(q6_k_block, codes_high, 2, 32));
    }
    if (role == ROLE_SCALE) {
        return place_in_one_run(GGUF_LIST(q6_k_block, scales, 8, 1));
    }
    return GGUF_HALF(q6_k_block, super_scale);
}

FORMAT_FUNCTION bit_place iq4_xs_locate(const layer_dims *dims, plane_role role, int64_t row,
                                        int64_t column) {
    block_item item = GGUF_ITEM(iq4_xs_block, GGUF_SUPER_BLOCK, GGUF_BLOCK);
    if (role == ROLE_CODE) {
        return place_in_one_run(GGUF_LIST(iq4_xs_block, codes, 4, 16));
    }
    if (role == ROLE_SCALE) {
        return place_in_two_runs(GGUF_LIST(iq4_xs_block, scales, 4, 1),
                                 GGUF_LIST(iq4_xs_block, scales_high, 2, 1));
    }
    return GGUF_HALF(iq4_xs_block, super_scale);
}

#endif
