/* What a quantizer of x may give. It may divide or multiply by a reciprocal, in any order, so a
 * scale has a narrow range. A code has two right values only where that range holds a tie. */
#include "base/status.h"
#include "base/tensor.h"
#include "verify/quantizer_epsilon.h"
#include "verify/x_quantizer/x_quantizer.h"

/* A few roundings in f32, or an approximate division. */
static const double F32_SLACK = 0x1p-21;
/* Half a unit in the last place of an f32 sum of a quotient and a zero point. */
static const double ZERO_POINT_SLACK = 0x1p-16;

typedef struct allowed_range {
    float low, high;
} allowed_range;

/* An output whose elements each have an interval, as a middle and a bound. */
typedef struct allowance {
    qc_tensor middle, bound;
    bool is_needed; /* some interval has more than the reference's value */
} allowance;

typedef struct answer_maker {
    activation_facts facts;
    const qc_call *call;
    quantized_x reference;
    allowance outputs[X_OUTPUT_COUNT];
} answer_maker;

static qc_status allowance_open(const qc_tensor *expected, allowance *a, qc_error *error) {
    if (!tensor_present(expected)) {
        return QC_OK;
    }
    a->middle = a->bound = *expected;
    a->middle.dtype = a->bound.dtype = QC_F64;
    a->middle.data = a->bound.data = NULL;
    TRY(qc_tensor_allocate(&a->middle, error));
    TRY(qc_tensor_allocate(&a->bound, error));
    for (int64_t i = 0; i < qc_tensor_count(expected); i++) {
        ((double *)a->middle.data)[i] = tensor_value(expected, i);
        ((double *)a->bound.data)[i] = 0;
    }
    return QC_OK;
}

static void allow(allowance *a, int64_t index, allowed_range range) {
    if (range.low != range.high) {
        ((double *)a->middle.data)[index] = ((double)range.low + range.high) / 2;
        ((double *)a->bound.data)[index] = fabs((double)range.high - range.low) / 2;
        a->is_needed = true;
    }
}

static allowed_range around(qc_dtype dtype, double value, double slack) {
    return (allowed_range){round_double(dtype, value * (1 - slack)),
                           round_double(dtype, value * (1 + slack))};
}

/* The block's scale before any rounding, and how far from it a kernel's may be. */
typedef struct block_step {
    double step, slack;
    float zero;
} block_step;

static block_step step_of(const answer_maker *maker, const scale_block *block) {
    const activation_scheme *scheme = &maker->facts.scheme;
    const qc_tensor *x = qc_input(maker->call, "x");
    const uint8_t *zeros = maker->reference.zeros.data;
    int64_t k = maker->call->k;
    block_step found = {quantized_x_scale(&maker->reference, block->start / k, block->start % k)};
    found.zero = zeros ? (float)zeros[block->index] : 0;
    double low = 0;
    double high = 0;
    for (int64_t i = block->start; i < block->start + block->count; i++) {
        low = fmin(low, tensor_float(x, i));
        high = fmax(high, tensor_float(x, i));
    }
    double range = zeros ? high - low : fmax(high, -low);
    bool is_found = !maker->facts.is_static && is_float_dtype(scheme->scale_dtype) && range > 0;
    if (is_found) {
        found.step = copysign(range / scheme->divisor, found.step);
    }
    int exponent = 0;
    bool is_pinned =
        fabs(frexp(found.step, &exponent)) == 0.5 && (!is_found || range >= LEAST_EXACT_MAXIMUM);
    found.slack = is_pinned && !maker->facts.approximate ? 0 : F32_SLACK;
    if (is_found && !is_pinned) {
        bool is_narrow = !scheme->is_fixed && scheme->scale_dtype != QC_F32;
        found.slack += (double)LARGEST_EPSILON / range;
        found.slack += is_narrow ? ldexp(1, 1 - significand_bits(scheme->scale_dtype)) : 0;
    }
    return found;
}

static float nearest_level(const activation_scheme *scheme, double steps) {
    return activation_level(scheme, activation_nearest_code(scheme, (float)steps, TIES_EVEN));
}

static float level_at(const quantized_x *x, int64_t index) {
    const uint8_t *codes = x->codes.data;
    return activation_level(&x->scheme, activation_code_at(&x->scheme, codes, index));
}

/* The levels that x[index] may get. */
static allowed_range levels_allowed(const answer_maker *maker, const block_step *block,
                                    int64_t index) {
    const activation_scheme *scheme = &maker->facts.scheme;
    float own = level_at(&maker->reference, index);
    if (block->step == 0) {
        return (allowed_range){own, own};
    }
    double steps = tensor_float(qc_input(maker->call, "x"), index) / block->step;
    /* The scale's own error, its reciprocal's and the product's. */
    double reach = fabs(steps) * (F32_SLACK + 3 * block->slack);
    reach += activation_has_zeros(scheme) ? ZERO_POINT_SLACK : 0;
    steps += block->zero;
    allowed_range range = {nearest_level(scheme, steps - reach),
                           nearest_level(scheme, steps + reach)};
    bool is_tie = range.low + range.high == 2 * steps;
    if (is_tie && block->slack == 0 && maker->facts.ties != TIES_EITHER) {
        range = (allowed_range){own, own};
    }
    /* Many kernels leave out the code that has no opposite. */
    if (scheme->element == ELEMENT_INT8 && range.high == INT8_MIN) {
        range.high++;
    }
    return range;
}

/* The least and the greatest code of an interval of E2M1 levels, where both zeros are code 0. */
static allowed_range codes_of(const activation_scheme *scheme, allowed_range levels) {
    float first =
        levels.low == 0 ? 0 : (float)activation_nearest_code(scheme, levels.low, TIES_EVEN);
    float last =
        levels.high == 0 ? 0 : (float)activation_nearest_code(scheme, levels.high, TIES_EVEN);
    return (allowed_range){fminf(first, last), fmaxf(first, last)};
}

static void allow_block(answer_maker *maker, const scale_block *block) {
    const activation_scheme *scheme = &maker->facts.scheme;
    allowance *codes = &maker->outputs[X_OUTPUT_CODES];
    block_step step = step_of(maker, block);
    if (!maker->facts.is_static && is_float_dtype(scheme->scale_dtype)) {
        allow(&maker->outputs[X_OUTPUT_SCALES], block->index,
              around(scheme->scale_dtype, step.step, step.slack));
    }
    for (int64_t i = block->start; i < block->start + block->count; i++) {
        allowed_range range = levels_allowed(maker, &step, i);
        if (scheme->element != ELEMENT_E2M1) {
            allow(codes, i, range);
            continue;
        }
        /* A byte that holds a free code may have any value between its two extremes. */
        allowed_range lower = codes_of(scheme, range);
        allowed_range upper = codes_of(scheme, levels_allowed(maker, &step, ++i));
        allow(codes, i / 2,
              (allowed_range){lower.low + TABLE_LEVELS * upper.low,
                              lower.high + TABLE_LEVELS * upper.high});
    }
}

/* E2M1's codes are compared as bytes, so its -0 becomes +0 first. */
static void drop_signs_of_zeros(const quantized_x *x) {
    for (int64_t i = 0; x->scheme.element == ELEMENT_E2M1 && i < x->m * x->k; i++) {
        if (level_at(x, i) == 0) {
            quantized_x_set_code(x, i / x->k, i % x->k, 0);
        }
    }
}

static qc_status add_allowances(answer_maker *maker, problem *p, qc_error *error) {
    drop_signs_of_zeros(&maker->reference);
    for (int i = 0; i < X_OUTPUT_COUNT; i++) {
        TRY(allowance_open(&p->expected[i], &maker->outputs[i], error));
    }
    for (scale_block block = {0}; scale_block_next(&maker->facts.scheme, maker->call, &block);) {
        allow_block(maker, &block);
    }
    const qc_tensor *tensor_scale = &p->expected[X_OUTPUT_TENSOR_SCALE];
    if (tensor_present(tensor_scale)) {
        allow(&maker->outputs[X_OUTPUT_TENSOR_SCALE], 0,
              around(QC_F32, tensor_float(tensor_scale, 0), F32_SLACK));
    }
    for (int i = 0; i < X_OUTPUT_COUNT; i++) {
        allowance *a = &maker->outputs[i];
        if (a->is_needed) {
            qc_tensor_free(&p->expected[i]);
            p->expected[i] = a->middle;
            p->bound[i] = a->bound;
            *a = (allowance){0};
        }
    }
    return QC_OK;
}

qc_status x_quantizer_answer(const qc_contract *contract, problem *p, qc_error *error) {
    qc_call call = p->call;
    qc_status status = qc_run(qc_reference(), &call, NULL, error);
    if (status == QC_ERROR_VALUE && contract->complete) {
        p->refusal = status;
        return QC_OK;
    }
    TRY(status);
    for (int i = 0; i < X_OUTPUT_COUNT; i++) {
        p->expected[i] = call.outputs[i].tensor;
    }
    if (contract->complete) {
        return QC_OK;
    }
    p->by_value = true;
    answer_maker maker = {x_quantizer_facts(&p->call), &p->call,
                          x_quantizer_result(&p->call, p->expected)};
    activation_facts declared;
    activation_facts_of(contract, &declared, NULL);
    maker.facts.ties = declared.ties;
    maker.facts.approximate = declared.approximate;
    status = add_allowances(&maker, p, error);
    for (int i = 0; i < X_OUTPUT_COUNT; i++) {
        qc_tensor_free(&maker.outputs[i].middle);
        qc_tensor_free(&maker.outputs[i].bound);
    }
    return status;
}

/* Whether x's block is all zeros, and the kernel's codes and scale stand for that. */
static bool stays_empty(const qc_tensor *x, const quantized_x *result, const scale_block *block) {
    const uint8_t *zeros = result->zeros.data;
    float zero = zeros ? (float)zeros[block->index] : 0;
    float scale = quantized_x_scale(result, block->start / result->k, block->start % result->k);
    for (int64_t i = block->start; i < block->start + block->count; i++) {
        if (tensor_float(x, i) != 0 || (level_at(result, i) - zero) * scale != 0) {
            return false;
        }
    }
    return true;
}

static void adopt_expected(const problem *p, const quantized_x *result, const scale_block *block) {
    const qc_tensor *scales = &p->expected[X_OUTPUT_SCALES];
    quantized_x_set_scale(result, block->index, (float)tensor_value(scales, block->index));
    if (result->zeros.data) {
        ((uint8_t *)result->zeros.data)[block->index] = 0;
    }
    for (int64_t i = block->start; i < block->start + block->count; i++) {
        quantized_x_set_code(result, i / result->k, i % result->k, 0);
    }
}

static void turn_signs(const quantized_x *result, const scale_block *block) {
    int8_t *codes = result->codes.data;
    quantized_x_set_scale(result, block->index, -tensor_float(&result->scales, block->index));
    for (int64_t i = block->start; i < block->start + block->count; i++) {
        codes[i] = (int8_t)-codes[i];
    }
}

/* Rewrites what has other bits than the reference's, but stands for the same values. */
static void respell(const problem *p, const qc_tensor *outputs) {
    quantized_x result = x_quantizer_result(&p->call, outputs);
    const qc_tensor *scales = &p->expected[X_OUTPUT_SCALES];
    drop_signs_of_zeros(&result);
    for (scale_block block = {0};
         tensor_present(scales) && scale_block_next(&result.scheme, &p->call, &block);) {
        if (stays_empty(qc_input(&p->call, "x"), &result, &block)) {
            adopt_expected(p, &result, &block);
        } else if (result.scheme.has_signed_scales &&
                   tensor_value(scales, block.index) * tensor_value(&result.scales, block.index) <
                       0) {
            turn_signs(&result, &block);
        }
    }
}

qc_status x_quantizer_judge(const problem *p, const qc_tensor *outputs, judgement *j,
                            qc_error *error) {
    if (!p->by_value) {
        return judge_outputs(p, outputs, j, error);
    }
    qc_tensor copies[QC_MAX_OUTPUTS] = {0};
    qc_status status = QC_OK;
    for (int i = 0; i < X_OUTPUT_COUNT && status == QC_OK; i++) {
        if (tensor_present(&p->expected[i])) {
            copies[i] = outputs[i];
            copies[i].data = NULL;
            status = qc_tensor_allocate(&copies[i], error);
        }
        if (copies[i].data && status == QC_OK) {
            memcpy(copies[i].data, outputs[i].data, qc_tensor_bytes(&outputs[i]));
        }
    }
    if (status == QC_OK) {
        respell(p, copies);
        status = judge_outputs(p, copies, j, error);
        j->accuracy = (accuracy){0};
    }
    for (int i = 0; i < X_OUTPUT_COUNT; i++) {
        qc_tensor_free(&copies[i]);
    }
    return status;
}
