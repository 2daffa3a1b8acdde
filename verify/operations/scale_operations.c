/* The operations on scales alone: `swizzle`, `unswizzle` and `expand_absmax`. In the first two, a
 * case's N and K are the rows and columns of the scales. */
#include "base/sizes.h"
#include "base/tensor.h"
#include "verify/operations/codecs.h"
#include "verify/operations/values.h"

enum {
    SWIZZLE_TILE_ROWS = 128
};

static qc_dtype scale_dtype_of(const check_case *c) {
    return case_has(c, WITH_E8M0) ? QC_E8M0 : QC_E4M3;
}

static void describe_swizzle(const target *t, const check_case *c, qc_call *call) {
    (void)t;
    declare_matrix(call, "scales", scale_dtype_of(c), c->n, c->k);
}

/* Planning the opposite operation gives the padded length. */
static void describe_unswizzle(const target *t, const check_case *c, qc_call *call) {
    qc_call swizzle = {.format = call->format, .op = "swizzle"};
    describe_swizzle(t, c, &swizzle);
    if (qc_plan(&swizzle, NULL) == QC_OK) {
        qc_set_int(call, "rows", c->n);
        qc_set_int(call, "columns", c->k);
        qc_set_input(call, "swizzled", *qc_output(&swizzle, "swizzled"));
    }
}

void build_swizzle(const weight_format *format, const qc_op_info *info, checked_op *op) {
    (void)format;
    (void)info;
    op->uses = USES_N;
    op->tile_rows = SWIZZLE_TILE_ROWS;
    op->probes = QC_BIT(DATA_CODES);
    op->describe = describe_swizzle;
    op->fill = fill_packed_input;
    add_codec_variant(op, WITH_E8M0);
}

void build_unswizzle(const weight_format *format, const qc_op_info *info, checked_op *op) {
    build_swizzle(format, info, op);
    op->describe = describe_unswizzle;
}

static void describe_expand_absmax(const target *t, const check_case *c, qc_call *call) {
    (void)t;
    qc_set_int(call, "nested_block_size", c->group_size);
    declare_vector(call, "absmax_codes", QC_U8, c->k);
    declare_vector(call, "nested_absmax", QC_F32, ceil_div(c->k, c->group_size));
    declare_vector(call, "nested_table", QC_F32, 1 << BYTE_BITS);
    declare_vector(call, "offset", QC_F32, 1);
}

/* With full significands, a fused multiply-add gives other bits than two roundings do. */
static qc_status fill_expand_absmax(const target *t, const check_case *c, problem *p,
                                    qc_error *error) {
    rng r = case_rng(t, c);
    fill_bytes(&r, qc_input(&p->call, "absmax_codes"));
    fill_scales(&r, c->probe, false, qc_input(&p->call, "nested_absmax"));
    fill_scales(&r, DATA_CODES, true, qc_input(&p->call, "nested_table"));
    fill_scales(&r, DATA_CODES, false, qc_input(&p->call, "offset"));
    return answer_from_reference(c, p, error);
}

void build_expand_absmax(const weight_format *format, const qc_op_info *info, checked_op *op) {
    (void)format;
    (void)info;
    op->grouping = RAGGED_GROUPS;
    op->probes = DECODER_PROBES;
    op->describe = describe_expand_absmax;
    op->fill = fill_expand_absmax;
}
