/* The suites of the operations that quantize, pack and unpack weights. They are made from each
 * format's description. */
#ifndef VERIFY_OPERATIONS_CODECS_H
#define VERIFY_OPERATIONS_CODECS_H

#include "verify/operations/operation.h"

/* Enumeration ends with NULL. */
const check_suite *codec_suite_at(size_t index);

/* Each sets the members of `op` that say which cases the format's operation has. */
typedef void codec_builder(const weight_format *format, const qc_op_info *info, checked_op *op);
codec_builder build_quantize, build_pack, build_unpack, build_dequantize, build_make_sequential,
    build_flat_pack, build_flat_unpack, build_swizzle, build_unswizzle, build_expand_absmax;

/* The operation that the target's suite checks. */
const qc_op_info *codec_info(const target *t);

static inline const weight_format *codec_format(const target *t) {
    return ((const checked_op *)t->suite->context)->format;
}

/* The width of the case's codes, also in a format that has only one. */
int32_t codec_bits(const weight_format *format, const check_case *c);

/* The case's layer, with the format's usual scales and no group index. */
layer_dims codec_dims(const target *t, const check_case *c);

/* USES_N, and USES_BITS if the format has a choice of widths. */
uint32_t matrix_uses(const weight_format *format);

void add_codec_variant(checked_op *op, uint32_t options);
/* Adds `options` together with each variant of the format but its first. */
void add_format_variants(const weight_format *format, uint32_t options, checked_op *op);

#endif
