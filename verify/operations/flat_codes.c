/* `pack` and `unpack`, in the formats where they take codes alone. */
#include "formats/call.h"
#include "verify/operations/codecs.h"
#include "verify/operations/values.h"

static layer_dims run_of_codes(const check_case *c) {
    return (layer_dims){.n = 1, .k = c->k, .group_size = 1, .bits = c->bits, .dtype = QC_F32};
}

/* A format with a choice of widths packs one flat run. The others pack rows into whole bytes. */
static void set_sizes_used(const weight_format *format, checked_op *op) {
    if (format_param_name(format, DIM_BITS)) {
        op->uses = USES_BITS;
    } else {
        op->uses = USES_N;
        op->k_multiple = BYTE_BITS / __builtin_ctz(format->widths);
    }
}

static void describe_pack(const target *t, const check_case *c, qc_call *call) {
    layer_dims dims = run_of_codes(c);
    format_set_params(codec_format(t), &dims, codec_info(t), call);
    if (c->n) {
        declare_matrix(call, "codes", QC_U8, c->n, c->k);
    } else {
        declare_vector(call, "codes", QC_U8, c->k);
    }
}

static qc_status fill_pack(const target *t, const check_case *c, problem *p, qc_error *error) {
    rng r = case_rng(t, c);
    fill_codes(&r, c->probe, codec_bits(codec_format(t), c), qc_input(&p->call, "codes"));
    return answer_from_reference(c, p, error);
}

void build_flat_pack(const weight_format *format, const qc_op_info *info, checked_op *op) {
    (void)info;
    set_sizes_used(format, op);
    op->probes = QC_BIT(DATA_CODES) | QC_BIT(DATA_BAD_CODE);
    op->describe = describe_pack;
    op->fill = fill_pack;
}

static void describe_unpack(const target *t, const check_case *c, qc_call *call) {
    layer_dims dims = run_of_codes(c);
    packed_layer layer;
    if (c->n) {
        int64_t row_bytes = c->k * codec_bits(codec_format(t), c) / BYTE_BITS;
        declare_matrix(call, codec_info(t)->inputs[0].name, QC_U8, c->n, row_bytes);
    } else if (format_lay_out(codec_format(t), &dims, &layer, NULL) == QC_OK) {
        packed_layer_set_call(&layer, codec_info(t), call);
    }
}

void build_flat_unpack(const weight_format *format, const qc_op_info *info, checked_op *op) {
    (void)info;
    set_sizes_used(format, op);
    op->probes = QC_BIT(DATA_CODES);
    op->describe = describe_unpack;
    op->fill = fill_packed_input;
}
