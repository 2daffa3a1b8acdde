/* From a case to the inputs of a groupwise product. */
#include "base/status.h"
#include "base/tensor.h"
#include "formats/packing.h"
#include "verify/groupwise/groupwise.h"
#include "verify/random_values.h"

/* Names a part of the layer that the probes would leave unchecked; NULL if there is none. */
static const char *unsupported_part(const packed_layer *layer) {
    const layout_field *fields = layer->layout.fields;
    if (layer->layout.levels != LEVELS_WHOLE) {
        return "a table of levels";
    }
    if (fields[ROLE_MIN].kind != FIELD_CONSTANT || fields[ROLE_MIN].constant != 0) {
        return "minima";
    }
    if (fields[ROLE_SUPER_SCALE].kind != FIELD_CONSTANT || fields[ROLE_SUPER_SCALE].constant != 1 ||
        fields[ROLE_SUPER_MIN].kind != FIELD_CONSTANT) {
        return "a second level of scales";
    }
    if (fields[ROLE_SCALE].kind != FIELD_FLOAT) {
        return "scales that are not floats";
    }
    for (int role = ROLE_ZERO; role <= ROLE_SCALE; role++) {
        if (fields[role].block_rows != 1 ||
            fields[role].block_columns != layer->layout.dims.group_size) {
            return "blocks that are not groups along K";
        }
    }
    return NULL;
}

qc_status require_plain_groups(const packed_layer *layer, qc_error *error) {
    const char *part = unsupported_part(layer);
    if (part) {
        return QC_FAIL(error, QC_ERROR_STATE, "%s has %s, which the checker does not handle",
                       layer->format->name, part);
    }
    return QC_OK;
}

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

/* Takes a checkpoint layer's codes and groups, and gives the rest the types of this case. */
static qc_status adopt_weights(const target *t, const planes *real, const probe_operands *o,
                               qc_error *error) {
    const layer_dims *dims = &o->layer->layout.dims;
    if (real->layout.dims.row_groups != dims->row_groups) {
        return QC_FAIL(error, QC_ERROR_UNSUPPORTED, "the layer is a shard of a larger one");
    }
    memcpy(o->codes, real->codes, (size_t)(o->n * o->k));
    memcpy(o->layer->group_of, real->group_of, (size_t)o->k * sizeof *real->group_of);
    for (int64_t i = 0; i < o->group_count; i++) {
        float zero = real->values[ROLE_ZERO][i];
        if (t->contract.symmetric == QC_ALWAYS && zero != (float)o->model.middle_zero) {
            return QC_FAIL(error, QC_ERROR_UNSUPPORTED, "the layer is not symmetric");
        }
        o->zeros[i] = round_float(dims->zero_dtype, zero);
        o->scales[i] = round_float(dims->scale_dtype, real->values[ROLE_SCALE][i]);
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
static void write_x_and_bias(const probe_operands *o, const qc_call *call) {
    const qc_tensor x = *qc_input(call, "x");
    for (int64_t m = 0; m < o->m; m++) {
        for (int64_t i = m * o->k; i < (m + 1) * o->k; i++) {
            o->x[i] *= o->row_factors[m];
            tensor_set_float(&x, i, o->x[i]);
        }
    }
    const qc_tensor *bias = qc_input(call, "bias");
    for (int64_t n = 0; o->bias && n < o->n; n++) {
        tensor_set_float(bias, n, o->bias[n]);
    }
}

static qc_status draw_and_write(const target *t, const check_case *c, const packed_layer *layer,
                                probe_operands *o, problem *p, qc_error *error) {
    if (c->layer) {
        TRY(load_weights(t, o, error));
        operands_draw_x(o, (product_probe)c->probe);
    } else {
        if (has_option(c, OPTION_ACT_ORDER)) {
            draw_act_order(c, o);
        }
        operands_draw(o, (product_probe)c->probe);
    }
    write_x_and_bias(o, &p->call);
    /* Readers have to ignore spare bits, so half of the cases have them set. */
    qc_status status = planes_write(o->layer, layer, rng_bool(&o->random), error);
    /* A real layer may hold a zero point that the kernel's zero rule cannot. */
    TRY(c->layer && status == QC_ERROR_VALUE ? QC_ERROR_UNSUPPORTED : status);
    return groupwise_answer(c, o, p, error);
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
    TRY(require_plain_groups(&layer, error));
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
