#include "checkpoint/gguf/types.h"

#include "base/status.h"
#include "formats/gguf.h"

#define F16_EXPONENT 0x7c00U
#define BF16_EXPONENT 0x7f80U
#define F32_EXPONENT 0x7f800000U
#define F64_EXPONENT 0x7ff00000U /* in the upper word */
#define E8M0_EXPONENT 0xffU
#define IQ1_M_EXPONENT 0x7000c000U /* its f16 is dealt over the top nibbles of four fields */

/* clang-format off */
#define F16_AT(format, field) {offsetof(format##_block, field), F16_EXPONENT}
#define FORMAT(format, weights, ...)                                                               \
    {#format, weights, sizeof(format##_block), NULL, true, {__VA_ARGS__}}
#define UNDECODED(name, weights, bytes, offset, mask)                                              \
    {name, weights, bytes, NULL, false, {{offset, mask}}}
#define NUMBER(name, bytes, element, offset, mask)                                                 \
    {name, 1, bytes, element, false, {{offset, mask}}}
/* clang-format on */

static const gguf_type types[GGUF_TYPE_IDS] = {
    [0] = NUMBER("f32", 4, "F32", 0, F32_EXPONENT),
    [1] = NUMBER("f16", 2, "F16", 0, F16_EXPONENT),
    [2] = FORMAT(q4_0, GGUF_BLOCK, F16_AT(q4_0, scale)),
    [3] = FORMAT(q4_1, GGUF_BLOCK, F16_AT(q4_1, scale), F16_AT(q4_1, min)),
    [6] = FORMAT(q5_0, GGUF_BLOCK, F16_AT(q5_0, scale)),
    [7] = FORMAT(q5_1, GGUF_BLOCK, F16_AT(q5_1, scale), F16_AT(q5_1, min)),
    [8] = FORMAT(q8_0, GGUF_BLOCK, F16_AT(q8_0, scale)),
    [9] = UNDECODED("q8_1", 32, 36, 0, F16_EXPONENT),
    [10] = FORMAT(q2_k, GGUF_SUPER_BLOCK, F16_AT(q2_k, super_scale), F16_AT(q2_k, super_min)),
    [11] = FORMAT(q3_k, GGUF_SUPER_BLOCK, F16_AT(q3_k, super_scale)),
    [12] = FORMAT(q4_k, GGUF_SUPER_BLOCK, F16_AT(q4_k, super_scale), F16_AT(q4_k, super_min)),
    [13] = FORMAT(q5_k, GGUF_SUPER_BLOCK, F16_AT(q5_k, super_scale), F16_AT(q5_k, super_min)),
    [14] = FORMAT(q6_k, GGUF_SUPER_BLOCK, F16_AT(q6_k, super_scale)),
    [15] = UNDECODED("q8_k", 256, 292, 0, F32_EXPONENT),
    [16] = UNDECODED("iq2_xxs", 256, 66, 0, F16_EXPONENT),
    [17] = UNDECODED("iq2_xs", 256, 74, 0, F16_EXPONENT),
    [18] = UNDECODED("iq3_xxs", 256, 98, 0, F16_EXPONENT),
    [19] = UNDECODED("iq1_s", 256, 50, 0, F16_EXPONENT),
    [20] = FORMAT(iq4_nl, GGUF_BLOCK, F16_AT(iq4_nl, scale)),
    [21] = UNDECODED("iq3_s", 256, 110, 0, F16_EXPONENT),
    [22] = UNDECODED("iq2_s", 256, 82, 0, F16_EXPONENT),
    [23] = FORMAT(iq4_xs, GGUF_SUPER_BLOCK, F16_AT(iq4_xs, super_scale)),
    [24] = NUMBER("i8", 1, "I8", 0, 0),
    [25] = NUMBER("i16", 2, "I16", 0, 0),
    [26] = NUMBER("i32", 4, "I32", 0, 0),
    [27] = NUMBER("i64", 8, "I64", 0, 0),
    [28] = NUMBER("f64", 8, "F64", 4, F64_EXPONENT),
    [29] = UNDECODED("iq1_m", 256, 56, 52, IQ1_M_EXPONENT),
    [30] = NUMBER("bf16", 2, "BF16", 0, BF16_EXPONENT),
    [34] = UNDECODED("tq1_0", 256, 54, 52, F16_EXPONENT),
    [35] = UNDECODED("tq2_0", 256, 66, 64, F16_EXPONENT),
    [39] = FORMAT(gguf_mxfp4, GGUF_BLOCK, {0, E8M0_EXPONENT}),
    [40] = UNDECODED("nvfp4", 64, 36, 0, 0), /* its blocks are not those of our nvfp4 */
    [41] = UNDECODED("q1_0", 128, 18, 0, F16_EXPONENT),
    [42] = UNDECODED("q2_0", 64, 18, 0, F16_EXPONENT),
};

static const char *const retired[] = {
    [4] = "Q4_2",      [5] = "Q4_3",        [31] = "Q4_0_4_4",   [32] = "Q4_0_4_8",
    [33] = "Q4_0_8_8", [36] = "IQ4_NL_4_4", [37] = "IQ4_NL_4_8", [38] = "IQ4_NL_8_8"};

const gguf_type *gguf_type_at(uint32_t id) {
    return id < LENGTH(types) && types[id].name ? &types[id] : NULL;
}

const char *gguf_retired_type(uint32_t id) {
    return id < LENGTH(retired) ? retired[id] : NULL;
}

bool is_gguf_format(const char *format) {
    bool found = false;
    for (size_t i = 0; i < LENGTH(types) && !found; i++) {
        found = types[i].is_format && strcmp(types[i].name, format) == 0;
    }
    return found;
}
