/* From a probe to an exact case: which probes suit a kernel, and how a recipe steps down. */
#include "base/status.h"
#include "verify/probes/scaled/recipe.h"

enum {
    SHORTEST_ACCUMULATOR_K = 64,
    SHORTEST_ACCUMULATOR_BLOCK = 16
};

/* What shows the fewest faults goes first. Scales that differ go late, and terms last. */
static const ladder_step LADDER[] = {
    {SIZE_SHIFT, 0, FOR_RANGE},
    {SIZE_UNITS, 0, FOR_RANGE},
    {SIZE_SPREAD, 0, FOR_F32 | FOR_RANGE},
    {SIZE_X_ZERO_TOP, 7, FOR_X_ZERO},
    {SIZE_SIGNIFICAND, 2, FOR_ALL},
    {SIZE_WIDE_COUNT, 1, FOR_SUMS},
    {SIZE_X_TOP, 15, FOR_SUMS | FOR_BLOCKS | FOR_OPERANDS},
    {SIZE_SCALE_TOP, 2, FOR_WEIGHTS | FOR_OPERANDS},
    {SIZE_X_TOP, 7, FOR_SUMS | FOR_BLOCKS},
    {SIZE_SUPER_TOP, 1, FOR_WEIGHTS},
    {SIZE_W_TOP, 15, FOR_WEIGHTS},
    {SIZE_X_TOP, 3, FOR_SUMS},
    {SIZE_W_TOP, 3, FOR_WEIGHTS},
    {SIZE_X_TOP, 1, FOR_SUMS | FOR_BLOCKS},
    {SIZE_X_SCALE_TOP, 1, FOR_WEIGHTS},
    {SIZE_W_TOP, 1, FOR_WEIGHTS},
    {SIZE_W_COUNT, 1, FOR_WEIGHTS},
    {SIZE_SCALE_TOP, 1, FOR_WEIGHTS},
    {SIZE_X_ZERO_TOP, 0, FOR_X_ZERO},
    {SIZE_WIDE_COUNT, 0, FOR_SUMS},
    {SIZE_IDLE_PINS, 0, FOR_SUMS},
    {SIZE_X_COUNT, 1, FOR_SUMS | FOR_BLOCKS},
    {SIZE_BIAS_TOP, 0, FOR_WEIGHTS},
};

static bool take_step(const probe_operands *o, recipe *r, ladder_step s, audit_rule broken) {
    /* The parts of an offset code are as large where the weight is 0. */
    bool is_of_weights = s.size == SIZE_W_TOP || s.size == SIZE_W_COUNT;
    if (!(s.rules & QC_BIT(broken)) || r->size[s.size] <= s.floor ||
        (broken == RULE_F32_SUM && is_of_weights && o->traits.has_offsets)) {
        return false;
    }
    r->size[s.size] = max_i64(r->size[s.size] / 2, s.floor);
    return true;
}

/* Halves one size. False if none is left that could help. */
static bool step_down(const probe_operands *o, recipe *r, audit_rule broken) {
    /* A table with no 0 lets every pin count, and those of idle blocks serve least. */
    if (!o->traits.has_zero_weight &&
        take_step(o, r, (ladder_step){SIZE_IDLE_PINS, 0, FOR_TERMS}, broken)) {
        return true;
    }
    if (take_step(o, r, r->first_step, broken)) {
        return true;
    }
    for (size_t i = 0; i < LENGTH(LADDER); i++) {
        if (take_step(o, r, LADDER[i], broken)) {
            return true;
        }
    }
    return false;
}

/* Takes as many steps as would meet the rule if each halved the sums. A step may do more than that,
 * so far from the limit it takes a few at a time. */
static bool step_down_for(const probe_operands *o, recipe *r, const audit_result *result) {
    const double most_at_once = 0x1p6;
    bool has_stepped = step_down(o, r, result->broken);
    for (double left = fmin(result->excess, most_at_once) / 2; has_stepped && left > 1; left /= 2) {
        step_down(o, r, result->broken);
    }
    return has_stepped;
}

void draw_recipe(probe_operands *o, const recipe *r) {
    choose_channels(o, r);
    draw_weights(o, r);
    draw_x(o, r);
    draw_bias(o, r);
}

static void multiply_all(float *values, int64_t count, int exponent) {
    /* A move may be longer than the range of f32. */
    double factor = ldexp(1, exponent);
    for (int64_t i = 0; values && exponent != 0 && i < count; i++) {
        values[i] = (float)(values[i] * factor);
    }
}

static void move_operands(probe_operands *o, operand_move move) {
    const plane_role roles[] = {o->traits.outer_scale, o->traits.outer_min};
    for (size_t i = 0; i < LENGTH(roles); i++) {
        multiply_all(o->layer->values[roles[i]], plane_length(&o->layer->layout, roles[i]), move.w);
    }
    if (o->facts.x.scheme.has_tensor_scale) {
        multiply_all(&o->coded.tensor_scale, 1, move.x);
    } else {
        multiply_all(o->coded.scales, o->coded.scale_count, move.x);
    }
    multiply_all(o->bias, o->n, move.x + move.w);
}

/* A kernel that may leave x as it is has the finer values, so the audit gets those. */
static void update_values(const probe_operands *o, const recipe *r) {
    merge_weight_scales(o);
    if (r->reads_back) {
        write_read_back_x(o, o->facts.x.may_skip ? ANSWER_UNQUANTIZED : FINEST_ANSWER, o->x);
    } else {
        write_product_x(o);
    }
}

static recipe recipe_of(const probe_operands *o) {
    switch (o->probe) {
    case PROBE_DENSE:
    case PROBE_DENSE_WIDE:
    case PROBE_DENSE_TOP:
    case PROBE_DENSE_SCALE:
    case PROBE_GAUSSIAN:
    case PROBE_GAUSSIAN_X:
    case PROBE_PINS:
        return dense_kind_recipe(o);
    case PROBE_BITS_X:
    case PROBE_BITS_SCALE:
    case PROBE_BITS_BIAS:
    case PROBE_BITS_ZERO:
    case PROBE_BITS_WIDE:
        return bits_recipe(o);
    case PROBE_CODES:
        return codes_recipe(o);
    case PROBE_ROUNDING:
    case PROBE_CLAMP:
    case PROBE_SCALE:
        return read_back_recipe(o);
    case PROBE_ACCUMULATOR:
        return accumulator_recipe(o);
    default:
        return sparse_recipe(o);
    }
}

qc_status scaled_operands_draw(probe_operands *o, product_probe probe, qc_error *error) {
    static const char *const needs[RULE_COUNT] = {
        [RULE_OPERANDS] = "the operands' types",
        [RULE_F32_SUM] = "an f32 sum",
        [RULE_X_ZERO_SUM] = "an f32 sum",
        [RULE_NARROW_SUM] = "the output and the accumulator",
        [RULE_RUNNING_SUM] = "the declared sum_bits",
        [RULE_BLOCK_SUM] = "the f16 sum of a block",
        [RULE_RANGE] = "the range of the types and the declared scales"};
    o->probe = probe;
    if (probe_is_realistic(probe)) {
        draw_lifelike_layer(o, probe);
        scaled_operands_draw_x(o, probe);
        return QC_OK;
    }
    recipe r = recipe_of(o);
    audit_result result;
    do {
        (r.draw ? r.draw : draw_recipe)(o, &r);
        update_values(o, &r);
        result = audit_case(o, &r.request);
    } while (result.broken != RULE_COUNT && step_down_for(o, &r, &result));
    if (result.broken != RULE_COUNT) {
        return QC_FAIL(error, QC_ERROR_SHAPE, "the probe %s has no values that fit %s",
                       product_probe_names[probe], needs[result.broken]);
    }
    move_operands(o, result.move);
    if (r.finish) {
        r.finish(o, &r);
    }
    if (r.finish || result.move.x != 0 || result.move.w != 0) {
        update_values(o, &r);
    }
    return QC_OK;
}

static bool quantizer_probe_applies(product_probe probe, const scaled_facts *facts,
                                    bool has_room_for_pin, qc_dtype accumulate) {
    const activation_scheme *scheme = &facts->x.scheme;
    bool is_mx = scheme->is_fixed && scheme->scale_dtype == QC_E8M0;
    switch (probe) {
    case PROBE_CLAMP:
        return facts->x.is_static || is_mx;
    case PROBE_SCALE:
        return x_is_pinned(facts) && accumulate == QC_F32 && is_float_dtype(scheme->scale_dtype) &&
               has_room_for_pin;
    case PROBE_ROUNDING:
        return true;
    default:
        return x_is_pinned(facts);
    }
}

bool scaled_probe_applies(product_probe probe, const scaled_facts *facts,
                          const layer_layout *sample, qc_dtype dtype, qc_dtype accumulate,
                          int64_t k, int64_t group_size) {
    const activation_scheme *scheme = &facts->x.scheme;
    weight_traits traits = weight_traits_of(sample);
    bool is_float = !x_is_quantized(facts);
    bool is_pinned = x_is_pinned(facts);
    bool has_float_scales = sample->fields[traits.outer_scale].kind == FIELD_FLOAT;
    bool shares_scale = activation_rows_share_a_scale(scheme);
    /* A kernel may round each value of x to 16 bits, so there `scale` needs the pin to be hidden.
     */
    bool has_room_for_pin = traits.has_zero_weight || dtype == QC_F32 || dtype == QC_NONE;
    if (probe_needs_f32_sums(probe) && accumulate != QC_F32) {
        return false;
    }
    switch (probe) {
    case PROBE_BITS_TABLE:
        return false;
    case PROBE_DENSE_WIDE:
    case PROBE_REALISTIC_X:
        return is_float;
    case PROBE_OUTLIERS:
    case PROBE_GAUSSIAN_X:
        return is_float && traits.has_zero_weight;
    case PROBE_DENSE_SCALE:
        return is_float && traits.has_zero_weight && has_float_scales;
    case PROBE_BITS_X:
        return is_float || (scheme->scale_dtype != QC_E8M0 && (!is_pinned || facts->x.is_static));
    case PROBE_BITS_SCALE:
        return has_float_scales;
    case PROBE_BITS_ZERO:
        return (traits.has_minima || sample->fields[ROLE_ZERO].kind == FIELD_FLOAT) &&
               (!is_pinned || pins_may_be_alone(facts, &traits, accumulate));
    case PROBE_BITS_WIDE:
        return facts->f32_scales && sample->fields[ROLE_SCALE].dtype == QC_F32 &&
               sample->weight_dtype == QC_F32 && accumulate == QC_F32 && (k == 0 || k > group_size);
    case PROBE_SPREAD:
        return is_float || scheme->extent == EXTENT_BLOCK;
    case PROBE_ISOLATION:
        /* A NaN would reach every row through a scale that they share. */
        return facts->x_form == X_AS_CODES ? scheme->extent != EXTENT_TENSOR
                                           : !shares_scale || facts->x.is_static;
    case PROBE_ACCUMULATOR:
        return scheme->element == ELEMENT_E4M3 && accumulate == QC_F32 && traits.has_zero_weight &&
               (scheme->extent != EXTENT_BLOCK || scheme->block >= SHORTEST_ACCUMULATOR_BLOCK) &&
               (k == 0 || k >= SHORTEST_ACCUMULATOR_K);
    case PROBE_PINS:
    case PROBE_NEIGHBOURS:
    case PROBE_ROUNDING:
    case PROBE_CLAMP:
    case PROBE_SCALE:
        return facts->x_form == X_QUANTIZED_INSIDE &&
               quantizer_probe_applies(probe, facts, has_room_for_pin, accumulate);
    default:
        return true;
    }
}
