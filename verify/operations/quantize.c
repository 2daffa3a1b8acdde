/* `quantize`, in any groupwise format. */
#include "formats/call.h"
#include "verify/operations/codecs.h"
#include "verify/operations/values.h"

static layer_dims dims_of(const weight_format *format, const check_case *c) {
    return (layer_dims){.n = c->n,
                        .k = c->k,
                        .group_size = c->group_size,
                        .bits = codec_bits(format, c),
                        .dtype = c->dtype,
                        .has_zeros = case_has(c, WITH_ASYMMETRY)};
}

static void describe(const target *t, const check_case *c, qc_call *call) {
    layer_dims dims = dims_of(codec_format(t), c);
    format_set_params(codec_format(t), &dims, codec_info(t), call);
    if (op_has_param(codec_info(t), "scale_rule")) {
        bool divides = strcmp(t->contract.scale_rule, "divide") == 0;
        qc_set_text(call, "scale_rule",
                    divides != case_has(c, WITH_OTHER_SCALE_RULE) ? "divide" : "reciprocal");
    }
    declare_matrix(call, "weight", c->dtype, c->n, c->k);
}

static qc_status fill(const target *t, const check_case *c, problem *p, qc_error *error) {
    const weight_format *format = codec_format(t);
    layer_dims dims = dims_of(format, c);
    quantizer_grid grid = format->grid(&dims);
    int64_t row_length = format->grouping == FLAT_GROUPS ? c->n * c->k : c->k;
    rng r = case_rng(t, c);
    fill_groups(&r, c->probe, &grid, row_length, c->group_size, qc_input(&p->call, "weight"));
    return answer_from_reference(c, p, error);
}

void build_quantize(const weight_format *format, const qc_op_info *info, checked_op *op) {
    check_case asymmetric = {.options = WITH_ASYMMETRY, .dtype = QC_F32};
    layer_dims dims = dims_of(format, &asymmetric);
    quantizer_grid grid = format->grid(&dims);
    op->uses = matrix_uses(format) | USES_DTYPE;
    op->grouping = format->grouping;
    op->is_packed = strcmp(info->outputs[0].name, format->tensors[0]) == 0;
    op->probes = QUANTIZER_PROBES;
    op->probes |= isfinite(grid.most) ? QC_BIT(DATA_BAD_LARGE) : 0;
    op->probes |= grid.least > 0 ? QC_BIT(DATA_BAD_SMALL) : 0;
    op->describe = describe;
    op->fill = fill;
    if (op_has_param(info, format_param_name(format, DIM_SYMMETRIC))) {
        add_codec_variant(op, WITH_ASYMMETRY);
    }
    if (op_has_param(info, "scale_rule")) {
        add_codec_variant(op, WITH_OTHER_SCALE_RULE);
    }
}
