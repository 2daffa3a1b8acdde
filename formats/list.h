/* Every format. A name in these lists stands for NAME_format, its description; NAME_operations, its
 * reference; and, if it is groupwise, NAME_locate. */
#ifndef FORMATS_LIST_H
#define FORMATS_LIST_H

#include "formats/awq.h"
#include "formats/dashq.h"
#include "formats/fp8.h"
#include "formats/gguf.h"
#include "formats/gptq.h"
#include "formats/int.h"
#include "formats/mx.h"
#include "formats/nf4.h"
#include "formats/nvfp4.h"
#include "formats/sym4.h"

/* W is (code - zero) * scale. */
#define FOR_EACH_AFFINE_FORMAT(X) X(sym4) X(gptq) X(dashq) X(int) X(awq)
/* A code stands for a small float, or for an entry of a table. */
#define FOR_EACH_FLOAT_FORMAT(X) X(fp8) X(mxfp4) X(mxfp8) X(nvfp4) X(nf4)
/* A layer is one tensor of blocks, each of which holds its own scales. */
/* clang-format off */
#define FOR_EACH_GGUF_FORMAT(X)                                                                    \
    X(q4_0) X(q4_1) X(q5_0) X(q5_1) X(q8_0) X(q2_k) X(q3_k) X(q4_k) X(q5_k) X(q6_k)                \
    X(iq4_nl) X(iq4_xs) X(gguf_mxfp4)
/* clang-format on */

#define FOR_EACH_GROUPWISE_FORMAT(X)                                                               \
    FOR_EACH_AFFINE_FORMAT(X) FOR_EACH_FLOAT_FORMAT(X) FOR_EACH_GGUF_FORMAT(X)

/* Each of these names also stands for NAME_checkpoint, its names in a safetensors checkpoint. */
#define FOR_EACH_SAFETENSORS_FORMAT(X) FOR_EACH_AFFINE_FORMAT(X) FOR_EACH_FLOAT_FORMAT(X) X(orbit)

#define FOR_EACH_FORMAT(X) FOR_EACH_GROUPWISE_FORMAT(X) X(orbit) X(dense)

#define NUMBER_FORMAT(name) FORMAT_NUMBER_##name,
enum {
    FOR_EACH_FORMAT(NUMBER_FORMAT) FORMAT_COUNT
};

#endif
