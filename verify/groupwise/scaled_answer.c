/* The answers of the scaled probes: one, where the contract leaves a kernel no choice, and else the
 * few that it may give. */
#include "base/status.h"
#include "base/tensor.h"
#include "verify/groupwise/answer.h"
#include "verify/probes/scaled/audit.h"
#include "verify/quantizer_epsilon.h"

#include <stdlib.h>

enum {
    /* The table, two levels of scales and their product may each round; so may the scale of x and
     * its product with the code; and inside a kernel, x and the scale that it finds. The error of
     * quantizing x is not among them, since the kernel gets an x that is quantized already. */
    WEIGHT_ROUNDINGS = 4,
    X_ROUNDINGS = 2,
    QUANTIZER_ROUNDINGS = 2,
    /* An approximate quantizer errs once in each block, and a few times at the end. */
    FINAL_ROUNDINGS = 4
};

static void exact_scaled_row(const void *context, int64_t n, float *weights, float *parts) {
    (void)parts;
    scaled_weight_row(context, n, weights, NULL);
}

/* The least scale whose rounding to f16 still errs in proportion to it. */
static float least_relative_scale(const probe_operands *o, int64_t group) {
    const layout_field *outer = &o->layer->layout.fields[o->traits.outer_scale];
    bool has_inner_scale = o->traits.outer_scale != ROLE_SCALE;
    if (o->model.dtype != QC_F16 || (outer->dtype == QC_F16 && !has_inner_scale)) {
        return 0;
    }
    float inner = has_inner_scale && outer->dtype != QC_F16 ? fabsf(o->scales[group]) : 1;
    return ldexpf(larger(inner, 1), min_exponent(QC_F16));
}

/* A weight's part is the most that the numbers whose difference it is can be together. */
static void rounded_scaled_row(const void *context, int64_t n, float *weights, float *parts) {
    const probe_operands *o = context;
    if (o->layer->layout.weight_dtype == QC_F32) {
        scaled_weight_row(o, n, weights, NULL);
    } else {
        planes_weight_row(o->layer, n, weights);
    }
    const uint8_t *codes = o->codes + n * o->k;
    float middle = (float)o->model.middle_zero;
    for (int64_t k = 0; parts && k < o->k;) {
        int64_t group = group_at(o, n, k);
        float scale = larger(fabsf(o->merged.scales[group]), least_relative_scale(o, group));
        float zero = larger(fabsf(o->layer->values[ROLE_ZERO][group]), middle);
        float offset = zero * scale + fabsf(o->merged.mins[group]);
        for (int64_t end = run_end(o, n, k); k < end; k++) {
            parts[k] = scale * larger(fabsf(o->level_of[codes[k]]), middle) + offset;
        }
    }
}

static qc_dtype narrower(qc_dtype a, qc_dtype b) {
    return is_float_dtype(b) && significand_bits(b) < significand_bits(a) ? b : a;
}

static arithmetic scaled_arithmetic(const probe_operands *o) {
    const scaled_facts *facts = &o->facts;
    const layer_layout *layout = &o->layer->layout;
    bool is_inside = facts->x_form == X_QUANTIZED_INSIDE;
    arithmetic allowed = arithmetic_of_operands(o);
    allowed.scale = narrower(facts->third_dtype, facts->x.scheme.scale_dtype);
    allowed.has_offset_codes = scaled_carried_constant(o) > 0;
    allowed.running_sum = facts->running_sum;
    /* A kernel that leaves x as it is keeps half a step of a pin that others clamp. */
    if (is_inside && facts->x.may_skip && !pin_is_code(facts)) {
        allowed.scale = QC_BF16;
    }
    if (o->probe == PROBE_REALISTIC_X) {
        return allowed; /* its weights are exact in every type */
    }
    bool keeps_operands = facts->f32_scales && x_is_quantized(facts) &&
                          !o->traits.has_long_levels && o->model.dtype != QC_F32 &&
                          layout->weight_dtype == QC_F32 && !facts->x.scheme.has_f16_sums;
    allowed.weight_roundings = is_inside ? QUANTIZER_ROUNDINGS : 0;
    if (keeps_operands) {
        return allowed; /* what f32 rounds is counted with the sums */
    }
    bool subtracts_floats = o->traits.has_minima || layout->fields[ROLE_ZERO].kind == FIELD_FLOAT;
    allowed.weight_roundings += WEIGHT_ROUNDINGS + (x_is_quantized(facts) ? X_ROUNDINGS : 0);
    allowed.part_roundings = o->traits.has_offsets ? 2 + subtracts_floats : 1;
    return allowed;
}

/* Each value of x, and what a kernel adds to it if it sums the codes and the zero point apart. */
static void write_x_parts(const probe_operands *o, float *parts) {
    const activation_scheme *scheme = &o->facts.x.scheme;
    for (int64_t i = 0; i < o->m * o->k; i++) {
        int64_t block = activation_scale_index(scheme, o->k, i / o->k, i % o->k);
        parts[i] = fabsf(o->x[i]) + o->coded.zeros[block] * o->coded.scales[block];
    }
}

static qc_status bound_answer(const probe_operands *o, product terms, float *room, problem *p,
                              qc_error *error) {
    if (activation_has_zeros(&o->facts.x.scheme)) {
        write_x_parts(o, room);
        terms.x_parts = room;
    }
    arithmetic allowed = scaled_arithmetic(o);
    return bound_product(&terms, &allowed, p, error);
}

/* Slack */

typedef struct slack_rule {
    const probe_operands *o;
    float of_terms, of_parts;
} slack_rule;

static void slack_row(const void *context, int64_t n, float *sizes, float *unused) {
    (void)unused;
    const slack_rule *rule = context;
    const probe_operands *o = rule->o;
    const uint8_t *codes = o->codes + n * o->k;
    float carried = scaled_carried_constant(o);
    for (int64_t k = 0; k < o->k;) {
        int64_t group = group_at(o, n, k);
        float scale = fabsf(o->merged.scales[group]);
        float zero = o->layer->values[ROLE_ZERO][group];
        float min = fabsf(o->merged.mins[group]);
        for (int64_t end = run_end(o, n, k); k < end; k++) {
            float level = o->level_of[codes[k]];
            float term = fabsf(level - zero) * scale + min;
            float part =
                (larger(larger(level, zero), (float)o->model.middle_zero) + carried) * scale + min;
            sizes[k] = rule->of_terms * term + rule->of_parts * part;
        }
    }
}

static float least_peak_of(const probe_operands *o) {
    float least = INFINITY;
    for (int64_t i = 0; i < o->coded.scale_count; i++) {
        least = smaller(least, o->coded.scales[i]);
    }
    return least * o->facts.x.scheme.divisor;
}

/* `scale` lets a scale move by its margin, and a sum of a pin's and a value's parts round a few
 * times. An epsilon moves a small scale, and an approximate division may miss any by one step of
 * f32, after which the sum rounds wherever a scale is applied: once for each block of either
 * operand. */
static slack_rule slack_rule_of(const probe_operands *o) {
    const activation_scheme *scheme = &o->facts.x.scheme;
    slack_rule rule = {o};
    if (o->probe == PROBE_SCALE) {
        rule.of_terms = scale_margin(o);
        rule.of_parts = o->traits.has_offsets ? 0x1p-20f : 0;
    }
    bool shows_epsilon = x_is_pinned(&o->facts) && probe_tests_range(o->probe) &&
                         scheme->scale_dtype == QC_F32 && least_peak_of(o) < LEAST_EXACT_MAXIMUM;
    if (shows_epsilon) {
        rule.of_terms = LARGEST_EPSILON / least_peak_of(o);
        rule.of_parts = o->traits.has_offsets ? 0x1p-22f : 0;
    }
    if (shows_epsilon || (o->facts.x_form == X_QUANTIZED_INSIDE && o->facts.x.approximate)) {
        int64_t blocks = activation_row_blocks(scheme, o->k) + ceil_div(o->k, o->group_size);
        rule.of_terms += (float)(blocks + FINAL_ROUNDINGS) * 0x1p-23f;
    }
    return rule;
}

static qc_status add_slack(const slack_rule *rule, product terms, float *room, problem *p,
                           qc_error *error) {
    const probe_operands *o = rule->o;
    bool has_x_zeros = o->probe == PROBE_SCALE && activation_has_zeros(&o->facts.x.scheme) &&
                       o->facts.x.scheme.scale_dtype == QC_F32;
    if (has_x_zeros) {
        write_x_parts(o, room);
    }
    for (int64_t i = 0; i < o->m * o->k; i++) {
        room[i] = has_x_zeros && o->x[i] != 0 ? room[i] : fabsf(o->x[i]);
    }
    terms = (product){terms.m, terms.n, terms.k, .x = room, .row = slack_row, .context = rule};
    qc_tensor *slack = &p->leeway[LEEWAY_SLACK];
    TRY(oracle_exact(&terms, QC_F32, slack, error));
    for (int64_t i = 0; o->bias && i < o->m * o->n; i++) {
        ((float *)slack->data)[i] += rule->of_terms * fabsf(o->bias[i % o->n]);
    }
    return QC_OK;
}

static qc_status zeroed_leeway(const probe_operands *o, int kind, problem *p, qc_error *error) {
    qc_tensor *tensor = &p->leeway[kind];
    if (!tensor_present(tensor)) {
        *tensor = matrix_view(NULL, QC_F32, o->m, o->n);
        TRY(qc_tensor_allocate(tensor, error));
        memset(tensor->data, 0, qc_tensor_bytes(tensor));
    }
    return QC_OK;
}

/* A quantizer may drop a NaN, so a row that has one may come out as anything. */
static qc_status free_rows_with_nans(const probe_operands *o, problem *p, qc_error *error) {
    TRY(zeroed_leeway(o, LEEWAY_SLACK, p, error));
    float *slack = p->leeway[LEEWAY_SLACK].data;
    for (int64_t i = 0; i < o->m * o->n; i++) {
        slack[i] = isnan(tensor_float(&p->expected[0], i)) ? INFINITY : slack[i];
    }
    return QC_OK;
}

/* Where the contract lets the 1 be lost, a sum that is cut to P bits errs by two of its last bits
 * at most. */
static qc_status label_accumulator_tests(const probe_operands *o, problem *p, qc_error *error) {
    TRY(zeroed_leeway(o, LEEWAY_SLACK, p, error));
    TRY(zeroed_leeway(o, LEEWAY_SUM_TEST, p, error));
    float *slack = p->leeway[LEEWAY_SLACK].data;
    float *labels = p->leeway[LEEWAY_SUM_TEST].data;
    for (int64_t i = 0; i < o->m * o->n; i++) {
        accumulator_test test = accumulator_test_at(o, i / o->n, i % o->n);
        if (test.may_be_lost) {
            float one = fabsf(tensor_float(&p->expected[0], i));
            slack[i] += ldexpf(one, test.gap + 2 - o->facts.running_sum.bits);
        }
        if (test.distance == 0) {
            labels[i] = (float)test.gap;
        } else if (test.is_widest) {
            labels[i] = (float)-test.distance;
        }
    }
    return QC_OK;
}

/* Read-backs */

/* A table with no 0 cannot hide a pin that is no code. It is clamped, or else left as it is. */
static bool reads_back(const probe_operands *o) {
    const scaled_facts *facts = &o->facts;
    bool shows_pins = x_is_pinned(facts) && !pin_is_code(facts) && !o->traits.has_zero_weight;
    return o->probe == PROBE_ROUNDING || o->probe == PROBE_CLAMP || o->probe == PROBE_SCALE ||
           (shows_pins && facts->x.may_skip);
}

static answer_kind usual_answer(const probe_operands *o) {
    return o->facts.x.ties == TIES_AWAY ? ANSWER_TIES_AWAY : ANSWER_TIES_EVEN;
}

static bool is_allowed(const probe_operands *o, answer_kind kind) {
    const activation_facts *x = &o->facts.x;
    if (kind == ANSWER_UNQUANTIZED) {
        return x->may_skip;
    }
    if (kind == ANSWER_OTHER_LIMIT) {
        return o->probe == PROBE_CLAMP;
    }
    bool has_free_ties = o->probe == PROBE_ROUNDING && (x->ties == TIES_EITHER || x->approximate);
    return has_free_ties || kind == usual_answer(o);
}

static qc_status add_read_back_answers(const probe_operands *o, product terms, float *room,
                                       problem *p, qc_error *error) {
    terms.x = room;
    for (answer_kind kind = 0; kind < ANSWER_COUNT; kind++) {
        if (is_allowed(o, kind)) {
            write_read_back_x(o, kind, room);
            TRY(oracle_exact(&terms, QC_F32, &p->leeway[kind], error));
        }
    }
    return qc_tensor_convert(&p->leeway[usual_answer(o)], o->model.dtype, &p->expected[0], error);
}

static qc_status exact_answers(const probe_operands *o, product terms, float *room, problem *p,
                               qc_error *error) {
    slack_rule rule = slack_rule_of(o);
    p->by_value = true;
    if (reads_back(o)) {
        TRY(add_read_back_answers(o, terms, room, p, error));
    } else if (rule.of_terms > 0) {
        TRY(oracle_exact(&terms, QC_F32, &p->leeway[ANSWER_TIES_EVEN], error));
        TRY(qc_tensor_convert(&p->leeway[ANSWER_TIES_EVEN], o->model.dtype, &p->expected[0],
                              error));
    } else {
        TRY(oracle_exact(&terms, o->model.dtype, &p->expected[0], error));
    }
    if (rule.of_terms > 0) {
        TRY(add_slack(&rule, terms, room, p, error));
    }
    if (o->probe == PROBE_ISOLATION && x_is_quantized(&o->facts)) {
        return free_rows_with_nans(o, p, error);
    }
    return o->probe == PROBE_ACCUMULATOR ? label_accumulator_tests(o, p, error) : QC_OK;
}

qc_status scaled_answer(const probe_operands *o, problem *p, qc_error *error) {
    bool is_exact = !probe_is_realistic(o->probe);
    product terms;
    TRY(product_of_operands(o, is_exact ? exact_scaled_row : rounded_scaled_row, &p->call, &terms,
                            error));
    float *room = malloc((size_t)(o->m * o->k) * sizeof *room);
    if (!room) {
        return OUT_OF_MEMORY(error);
    }
    qc_status status = (is_exact ? exact_answers : bound_answer)(o, terms, room, p, error);
    free(room);
    return status;
}
