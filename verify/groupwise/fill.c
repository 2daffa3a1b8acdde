/* From a case to the inputs of a groupwise product. */
#include "base/status.h"
#include "base/tensor.h"
#include "formats/packing.h"
#include "verify/groupwise/answer.h"
#include "verify/groupwise/groupwise.h"
#include "verify/probes/scaled/scaled.h"
#include "verify/random_values.h"

static operand_model model_of(const target *t, const check_case *c, const packed_layer *layer,
                              const qc_call *call) {
    const layout_field *zeros = &layer->layout.fields[ROLE_ZERO];
    int32_t count = 1 << layer->layout.dims.bits;
    int32_t middle = zeros->kind == FIELD_CONSTANT ? (int32_t)zeros->constant : count / 2;
    operand_model model = {
        .dtype = c->dtype,
        .accumulate = t->contract.accumulate,
        .bias_dtype = qc_input(call, "bias")->dtype,
        .weight_levels = consecutive_levels(0, count),
        .has_zero_points = true,
        .middle_zero = middle,
        .lowest_zero = middle,
        .highest_zero = middle,
    };
    if (has_option(c, OPTION_ASYMMETRIC)) {
        bool is_integer = zeros->kind == FIELD_INTEGER;
        model.lowest_zero = is_integer ? field_least(zeros) : 0;
        model.highest_zero = is_integer ? field_greatest(zeros) : count - 1;
    }
    return model;
}

/* A shard gets the first K inputs of a larger layer. */
static void draw_act_order(const check_case *c, probe_operands *o) {
    int64_t inputs = has_option(c, OPTION_SHARD) ? SHARD_COUNT * o->k : o->k;
    int32_t *groups = o->scratch;
    for (int64_t k = 0; k < inputs; k++) {
        groups[k] = (int32_t)(k / o->group_size);
    }
    shuffle(&o->random, groups, inputs);
    memcpy(o->layer->group_of, groups, (size_t)o->k * sizeof *groups);
    memset(groups, 0, (size_t)inputs * sizeof *groups);
}

/* Whether the layer's block scales are among those that the kernel declares. */
static bool keeps_to_scale_range(const probe_operands *o) {
    const exponent_range *range = &o->facts.scale_range;
    const float *scales = o->layer->values[o->traits.block_scale];
    int64_t count = plane_length(&o->layer->layout, o->traits.block_scale);
    for (int64_t i = 0; i < count; i++) {
        if (scales[i] != 0 && (ilogbf(scales[i]) < range->low || ilogbf(scales[i]) > range->high)) {
            return false;
        }
    }
    return true;
}

static void adopt_plane(const planes *real, const probe_operands *o, plane_role role) {
    const layer_layout *layout = &o->layer->layout;
    qc_dtype dtype = role == ROLE_ZERO ? layout->dims.zero_dtype : layout->fields[role].dtype;
    for (int64_t i = 0; o->layer->values[role] && i < plane_length(layout, role); i++) {
        float value = real->values[role][i];
        o->layer->values[role][i] = is_float_dtype(dtype) ? round_float(dtype, value) : value;
    }
}

/* Takes a checkpoint layer's codes and groups, and gives the rest the types of this case. */
static qc_status adopt_weights(const target *t, const planes *real, const probe_operands *o,
                               qc_error *error) {
    const layer_layout *layout = &o->layer->layout;
    if (real->layout.dims.row_groups != layout->dims.row_groups) {
        return QC_FAIL(error, QC_ERROR_UNSUPPORTED, "the layer is a shard of a larger one");
    }
    if (layout->levels == LEVELS_TABLE && real->layout.dims.variant != layout->dims.variant) {
        return QC_FAIL(error, QC_ERROR_UNSUPPORTED, "the layer has another table of levels");
    }
    memcpy(o->codes, real->codes, (size_t)(o->n * o->k));
    memcpy(o->layer->group_of, real->group_of, (size_t)o->k * sizeof *real->group_of);
    for (int64_t i = 0; t->contract.symmetric == QC_ALWAYS && i < o->group_count; i++) {
        if (real->values[ROLE_ZERO][i] != (float)o->model.middle_zero) {
            return QC_FAIL(error, QC_ERROR_UNSUPPORTED, "the layer is not symmetric");
        }
    }
    for (plane_role role = ROLE_ZERO; role < ROLE_COUNT; role++) {
        adopt_plane(real, o, role);
    }
    if (o->facts.has_scale_range && !keeps_to_scale_range(o)) {
        return QC_FAIL(error, QC_ERROR_UNSUPPORTED, "the layer has scales beyond scale_range");
    }
    const qc_tensor *bias = qc_loaded_tensor(t->layer, "bias");
    for (int64_t n = 0; o->bias && tensor_present(bias) && n < o->n; n++) {
        o->bias[n] = round_float(o->model.bias_dtype, tensor_float(bias, n));
    }
    return QC_OK;
}

static qc_status load_weights(const target *t, const probe_operands *o, qc_error *error) {
    packed_layer layer;
    TRY(loaded_layer_lay_out(t->layer, &layer, error));
    planes real;
    qc_status status = planes_read(&layer, &real, error);
    if (status == QC_OK) {
        status = adopt_weights(t, &real, o, error);
    }
    planes_free(&real);
    return status;
}

/* Also multiplies the rows' factors into the operands' own x, for the answer. */
static void write_plain_x(const probe_operands *o, const qc_call *call) {
    const qc_tensor x = *qc_input(call, "x");
    for (int64_t m = 0; m < o->m; m++) {
        for (int64_t i = m * o->k; i < (m + 1) * o->k; i++) {
            o->x[i] *= o->row_factors[m];
            tensor_set_float(&x, i, o->x[i]);
        }
    }
}

static qc_status draw(const target *t, const check_case *c, probe_operands *o, qc_error *error) {
    bool is_scaled = uses_scaled_probes(t, c);
    o->probe = (product_probe)c->probe;
    if (c->layer) {
        TRY(load_weights(t, o, error));
        (is_scaled ? scaled_operands_draw_x : operands_draw_x)(o, o->probe);
        return QC_OK;
    }
    if (has_option(c, OPTION_ACT_ORDER)) {
        draw_act_order(c, o);
    }
    if (is_scaled) {
        return scaled_operands_draw(o, o->probe, error);
    }
    operands_draw(o, o->probe);
    return QC_OK;
}

static qc_status write_inputs(const target *t, const check_case *c, const packed_layer *layer,
                              probe_operands *o, const qc_call *call, qc_error *error) {
    (uses_scaled_probes(t, c) ? write_x_inputs : write_plain_x)(o, call);
    for (int64_t n = 0; o->bias && n < o->n; n++) {
        tensor_set_float(qc_input(call, "bias"), n, o->bias[n]);
    }
    /* Readers have to ignore spare bits, so half of the cases have them set. */
    qc_status status = planes_write(o->layer, layer, rng_bool(&o->random), error);
    /* A real layer may hold a zero point that the kernel's zero rule cannot. */
    return c->layer && status == QC_ERROR_VALUE ? QC_ERROR_UNSUPPORTED : status;
}

static qc_status draw_and_write(const target *t, const check_case *c, const packed_layer *layer,
                                probe_operands *o, problem *p, qc_error *error) {
    bool is_scaled = uses_scaled_probes(t, c);
    if (is_scaled) {
        scaled_facts facts = facts_of_case(t, c, &layer->layout);
        TRY(scaled_operands_create(&facts, o, error));
    }
    TRY(draw(t, c, o, error));
    TRY(write_inputs(t, c, layer, o, &p->call, error));
    TRY(is_scaled ? scaled_answer(o, p, error) : groupwise_answer(c, o, p, error));
    if (c->probe != PROBE_REALISTIC) {
        /* The other probes say nothing of a kernel's accuracy in use. */
        qc_tensor_free(&p->unit);
        p->unit = (qc_tensor){0};
    }
    return QC_OK;
}

static qc_status fill_planes(const target *t, const check_case *c, const packed_layer *layer,
                             const planes *weights, problem *p, qc_error *error) {
    operand_model model = model_of(t, c, layer, &p->call);
    uint64_t seed = case_seed(t->suite, c, 0);
    probe_operands o;
    qc_status status = operands_create(&model, weights, c->m, seed, &o, error);
    if (status == QC_OK) {
        status = draw_and_write(t, c, layer, &o, p, error);
    }
    operands_free(&o);
    return status;
}

qc_status groupwise_fill(const target *t, const check_case *c, problem *p, qc_error *error) {
    packed_layer layer;
    TRY(case_lay_out(t, c, &layer, error));
    for (int32_t i = 0; i < format_tensor_count(layer.format); i++) {
        layer.tensors[i].data = qc_input(&p->call, layer.format->tensors[i])->data;
    }
    planes weights;
    qc_status status = planes_create(&layer, &weights, error);
    if (status == QC_OK) {
        /* Groups that are known to be in order are much quicker to walk. */
        weights.layout.dims.has_group_index = has_option(c, OPTION_ACT_ORDER);
        status = fill_planes(t, c, &layer, &weights, p, error);
    }
    planes_free(&weights);
    return status;
}
