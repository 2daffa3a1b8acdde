/* `quantize`, in any groupwise format. */
#include "base/status.h"
#include "base/tensor.h"
#include "formats/call.h"
#include "verify/operations/block_weights.h"
#include "verify/operations/codecs.h"
#include "verify/operations/values.h"

static int count_scale_rules(const weight_format *format) {
    int count = 0;
    while (format->scale_rules[count]) {
        count++;
    }
    return count;
}

/* The options count on from the rule that the kernel declares. */
static const char *scale_rule_of(const target *t, const check_case *c) {
    const weight_format *format = codec_format(t);
    int index = case_has(c, WITH_OTHER_SCALE_RULE) + 2 * case_has(c, WITH_THIRD_SCALE_RULE);
    int count = count_scale_rules(format);
    assert(count > 0);
    for (int i = 0; i < count; i++) {
        if (strcmp(format->scale_rules[i], t->contract.scale_rule) == 0) {
            index += i;
        }
    }
    return format->scale_rules[index % count];
}

static void describe(const target *t, const check_case *c, qc_call *call) {
    layer_dims dims = codec_dims(t, c);
    format_set_params(codec_format(t), &dims, codec_info(t), call);
    if (op_has_param(codec_info(t), "scale_rule")) {
        qc_set_text(call, "scale_rule", scale_rule_of(t, c));
    }
    declare_matrix(call, "weight", c->dtype, c->n, c->k);
    if (case_has(c, WITH_GIVEN_SCALE)) {
        declare_vector(call, "given_scale", QC_F32, 1);
    }
}

static qc_status fill(const target *t, const check_case *c, problem *p, qc_error *error) {
    const weight_format *format = codec_format(t);
    layer_dims dims = codec_dims(t, c);
    rng r = case_rng(t, c);
    if (format->grid) {
        quantizer_grid grid = format->grid(&dims);
        int64_t row_length = format->grouping == FLAT_GROUPS ? c->n * c->k : c->k;
        fill_groups(&r, c->probe, &grid, row_length, c->group_size, qc_input(&p->call, "weight"));
    } else {
        packed_layer layer;
        TRY(format_lay_out(format, &dims, &layer, error));
        TRY(fill_block_weights(&r, c->probe, &layer.layout, &p->call, error));
    }
    return answer_from_reference(c, p, error);
}

static quantizer_grid widest_grid(const weight_format *format) {
    packed_layer sample = format_sample_layer(format);
    sample.layout.dims.dtype = QC_F32;
    return format->grid ? format->grid(&sample.layout.dims) : block_grid(&sample.layout);
}

void build_quantize(const weight_format *format, const qc_op_info *info, checked_op *op) {
    quantizer_grid grid = widest_grid(format);
    op->uses = matrix_uses(format) | USES_DTYPE;
    op->grouping = format->grouping;
    op->is_packed = strcmp(info->outputs[0].name, format->tensors[0]) == 0;
    op->probes = QUANTIZER_PROBES;
    op->probes |= isfinite(grid.most) ? QC_BIT(DATA_BAD_LARGE) : 0;
    op->probes |= format->grid && grid.least > 0 ? QC_BIT(DATA_BAD_SMALL) : 0;
    op->describe = describe;
    op->fill = fill;
    if (op_has_param(info, format_param_name(format, DIM_SYMMETRIC))) {
        add_codec_variant(op, WITH_ASYMMETRY);
    }
    if (op_has_param(info, format_param_name(format, DIM_VARIANT))) {
        add_format_variants(format, 0, op);
    }
    if (count_scale_rules(format) > 1) {
        add_codec_variant(op, WITH_OTHER_SCALE_RULE);
    }
    if (count_scale_rules(format) > 2) {
        add_codec_variant(op, WITH_THIRD_SCALE_RULE);
    }
    if (op_has_input(info, "given_scale")) {
        add_codec_variant(op, WITH_GIVEN_SCALE);
    }
}
