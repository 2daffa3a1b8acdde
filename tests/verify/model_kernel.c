#include "tests/verify/model_kernel.h"

#include "base/sizes.h"
#include "base/tensor.h"
#include "formats/activations.h"
#include "formats/planes.h"

#include <stdlib.h>

enum {
    TENSOR_CORE_STEP = 32,
    SKIPPED_LANE = 21,
    WRONG_LEVEL = 5,
    WRONG_E4M3_SCALE = 0x03,
    WRONG_EXPONENT = -120
};

/* Each array is [m, k]: a value is (code - zero) * scale. */
typedef struct model_x {
    float *codes, *zeros, *scales;
    int64_t block;
} model_x;

typedef struct model {
    const model_kernel *kernel;
    qc_dtype dtype, accumulate;
    activation_facts facts;
    planes layer;
    int64_t m, k;
    model_x x;
} model;

/* The quantizer */

static float round_to_step(const model_kernel *kernel, float value, float step) {
    float steps = fabsf(value) / step;
    float rounded[] = {[TO_EVEN] = rintf(steps),
                       [AWAY_FROM_ZERO] = roundf(steps),
                       [TOWARD_ZERO] = steps - truncf(steps) > 0.5f ? ceilf(steps) : floorf(steps)};
    return copysignf(kernel->fault == CODES_TRUNCATED ? floorf(steps) : rounded[kernel->ties],
                     value) *
           step;
}

static float code_of(const model *s, float value, float zero) {
    const model_kernel *kernel = s->kernel;
    activation_element element = s->facts.scheme.element;
    int exponent = value == 0 || !isfinite(value) ? -INT8_MAX : ilogbf(value);
    float step = 1;
    float least = kernel->stops_at_127 ? -127 : -128;
    float largest = 127;
    if (element == ELEMENT_E4M3) {
        step = ldexpf(1, (int)max_i64(exponent, -6) - 3);
        least = -(largest = 448);
    } else if (element == ELEMENT_E2M1) {
        step = ldexpf(1, (int)max_i64(exponent, 0) - 1);
        least = -(largest = 6);
    } else if (element == ELEMENT_UINT8) {
        least = 0;
        largest = 255;
    }
    float code = round_to_step(kernel, value, step) + zero;
    if (kernel->fault == SUBNORMAL_X_FLUSHED && fabsf(code) < 0x1p-6f) {
        return 0;
    }
    if (kernel->fault == NO_CLAMP && (code > largest || code < least)) {
        return NAN;
    }
    return isnan(code) ? code : fminf(fmaxf(code, least), largest);
}

typedef struct value_span {
    float low, high;
} value_span;

static value_span span_of(const model *s, const float *values, int64_t count) {
    value_span span = {0};
    for (int64_t i = 0; i < count; i++) {
        if (s->kernel->fault != MAXIMUM_SKIPS_A_LANE || i % WORD_BITS != SKIPPED_LANE) {
            span = (value_span){fminf(span.low, values[i]), fmaxf(span.high, values[i])};
        }
    }
    span.low = s->kernel->fault == MAXIMUM_WITHOUT_ABS ? 0 : span.low;
    return span;
}

static float peak_of(value_span span) {
    return fmaxf(span.high, -span.low);
}

static float block_scale(const model *s, value_span span, float tensor_scale) {
    const model_kernel *kernel = s->kernel;
    const activation_scheme *scheme = &s->facts.scheme;
    float peak = activation_has_zeros(scheme) ? span.high - span.low : peak_of(span);
    float divisor = scheme->divisor;
    if (peak == 0) {
        return kernel->fault == ZERO_BLOCK_DIVIDES ? 0 : 1;
    }
    if (scheme->has_tensor_scale) {
        return e4m3_to_f32(f32_to_e4m3(fmaxf(peak / divisor / tensor_scale, 0x1p-6f))) *
               tensor_scale;
    }
    if (scheme->scale_dtype == QC_E8M0 || kernel->fault == X_SCALE_IS_A_POWER) {
        float down = ldexpf(1, ilogbf(peak) - ilogbf(divisor));
        bool goes_up = kernel->rounds_exponent_up || !scheme->is_fixed;
        return goes_up && down * divisor < peak ? 2 * down : down;
    }
    float floor = kernel->fault == HIGH_FLOOR ? 4 : 1e-4f;
    peak = kernel->adds_epsilon && !scheme->is_fixed ? peak + 1e-5f : fmaxf(peak, floor);
    float scale = kernel->multiplies_by_reciprocal ? peak * (1 / divisor) : peak / divisor;
    scale = kernel->misses_by_a_step ? nextafterf(scale, 0) : scale;
    return round_float(kernel->fault == X_SCALE_THROUGH_BF16 ? QC_BF16 : scheme->scale_dtype,
                       scale);
}

static float given_or(const qc_call *call, const char *name, float otherwise) {
    const qc_tensor *given = qc_input(call, name);
    return tensor_present(given) ? (float)tensor_value(given, 0) : otherwise;
}

static void quantize(const model *s, const qc_call *call, const float *values) {
    const activation_scheme *scheme = &s->facts.scheme;
    value_span whole = span_of(s, values, s->m * s->k);
    float tensor_scale = given_or(call, "x_tensor_scale", peak_of(whole) / (6 * 448));
    bool shares = scheme->extent == EXTENT_TENSOR && s->kernel->fault != MAXIMUM_OF_EACH_ROW;
    int64_t seen = s->x.block * (s->kernel->fault == SCALE_OF_TWO_BLOCKS ? 2 : 1);
    for (int64_t row = 0; row < s->m * s->k; row += s->k) {
        for (int64_t start = 0; start < s->k; start += seen) {
            int64_t count = min_i64(seen, s->k - start);
            value_span span = shares ? whole : span_of(s, values + row + start, count);
            float scale = given_or(call, "x_scales", block_scale(s, span, tensor_scale));
            float zero = activation_has_zeros(scheme) ? rintf(-span.low / scale) : 0;
            zero = given_or(call, "x_zeros", zero);
            for (int64_t i = row + start; i < row + start + count; i++) {
                float steps = s->kernel->multiplies_by_reciprocal ? values[i] * (1 / scale)
                                                                  : values[i] / scale;
                s->x.codes[i] = code_of(s, steps, zero);
                s->x.zeros[i] = zero;
                s->x.scales[i] = scale;
            }
        }
    }
}

static void read_codes(model *s, const qc_call *call) {
    quantized_x x;
    quantized_x_of(call, &x, NULL);
    for (int64_t m = 0; m < s->m; m++) {
        const uint8_t *row = (const uint8_t *)x.codes.data + m * x.codes.shape[1];
        for (int64_t k = 0, i = m * s->k; k < s->k; k++, i++) {
            int64_t block = activation_scale_index(&x.scheme, s->k, m, k);
            float scale = quantized_x_scale(&x, m, k);
            s->x.codes[i] = activation_level(&x.scheme, activation_code_at(&x.scheme, row, k));
            s->x.zeros[i] = x.zeros.data ? (float)tensor_value(&x.zeros, block) : 0;
            s->x.scales[i] =
                s->kernel->fault == X_SCALE_THROUGH_BF16 ? round_float(QC_BF16, scale) : scale;
        }
    }
}

static void read_x(model *s, const qc_call *call) {
    int64_t count = s->m * s->k;
    float *room = calloc(4 * (size_t)count, sizeof *room);
    float *values = room + 3 * count;
    s->x = (model_x){room, room + count, room + 2 * count, s->k};
    bool is_quantized = s->facts.scheme.element != ELEMENT_NONE && !s->kernel->skips_quantizer;
    s->x.block = is_quantized ? activation_block_length(&s->facts.scheme, s->k) : s->k;
    if (qc_parameter(call, "activations")->name) {
        read_codes(s, call);
    } else {
        for (int64_t i = 0; i < count; i++) {
            s->x.codes[i] = values[i] = tensor_float(qc_input(call, "x"), i);
            s->x.scales[i] = 1;
        }
        if (is_quantized) {
            quantize(s, call, values);
        }
    }
    /* Codes would overflow a 16-bit sum. */
    for (int64_t i = 0; (s->kernel->decodes_x || s->accumulate != QC_F32) && i < count; i++) {
        s->x.codes[i] = round_float(s->dtype, (s->x.codes[i] - s->x.zeros[i]) * s->x.scales[i]);
        s->x.zeros[i] = 0;
        s->x.scales[i] = 1;
    }
}

/* The weights */

typedef struct model_group {
    float zero, inner, outer, min; /* `outer` is 1 unless there are two levels of scales */
} model_group;

static float value_at(const model *s, plane_role role, int64_t n, int64_t k) {
    if (!s->layer.values[role]) {
        return s->layer.layout.fields[role].constant;
    }
    n = s->kernel->fault == FIRST_BLOCK_ROW_ONLY ? 0 : n;
    return s->layer.values[role][planes_index(&s->layer, role, n, k)];
}

static model_group group_of(const model *s, int64_t n, int64_t k) {
    model_fault fault = s->kernel->fault;
    plane_role super_min = fault == SUPER_SCALE_FOR_SUPER_MIN ? ROLE_SUPER_SCALE : ROLE_SUPER_MIN;
    model_group g = {value_at(s, ROLE_ZERO, n, k), value_at(s, ROLE_SCALE, n, k),
                     value_at(s, ROLE_SUPER_SCALE, n, k),
                     value_at(s, ROLE_MIN, n, k) * value_at(s, super_min, n, k)};
    float *last = s->layer.values[ROLE_SUPER_SCALE] ? &g.outer : &g.inner;
    if (fault == SCALE_THROUGH_BF16 || fault == SCALE_THROUGH_X_TYPE) {
        *last = round_float(fault == SCALE_THROUGH_BF16 ? QC_BF16 : s->dtype, *last);
    } else if (fault == SUBNORMAL_SCALES_FLUSHED && fabsf(*last) < 0x1p-14f) {
        *last = 0;
    } else if (fault == ONE_SCALE_BYTE_WRONG &&
               (g.inner == e4m3_to_f32(WRONG_E4M3_SCALE) || g.inner == ldexpf(1, WRONG_EXPONENT) ||
                g.inner == -31)) {
        g.inner *= 2;
    } else if (fault == MIN_THROUGH_BF16) {
        g.min = round_float(QC_BF16, g.min);
    } else if (fault == TOP_ZERO_POINT_WRAPS) {
        g.zero = fmodf(g.zero, (float)(1 << s->layer.layout.dims.bits));
    }
    return g;
}

static float level_at(const model *s, int64_t n, int64_t k) {
    uint8_t code = s->layer.codes[n * s->k + k];
    float level = level_of_code(&s->layer.layout, code);
    if (s->kernel->fault == LAST_TERM_LOST && k == s->k - 1) {
        return value_at(s, ROLE_ZERO, n, k);
    }
    if (s->kernel->fault == SUBNORMAL_CODES_FLUSHED && fabsf(level) < 0x1p-6f) {
        return 0;
    }
    return s->kernel->fault == ONE_LEVEL_WRONG && code == WRONG_LEVEL ? level * 1.01f : level;
}

static float narrowed_weight(const model *s, const model_group *g, float level) {
    qc_dtype type = s->dtype;
    float scale = round_float(type, round_float(type, g->outer) * g->inner);
    float min = round_float(type, g->min);
    if (s->kernel->route == FOLDED_OFFSETS) {
        /* The table passes through f16 on its way to bf16. */
        level = round_float(type, type == QC_BF16 ? round_float(QC_F16, level) : level);
        return round_float(type, round_float(type, level * scale) -
                                     round_float(type, g->zero * scale) - min);
    }
    return round_float(type, round_float(type, round_float(type, level - g->zero) * scale) - min);
}

/* The sums */

static float keep(const model *s, double exact) {
    float value = round_double(s->accumulate, exact);
    if (s->kernel->truncates && s->accumulate == QC_F32 && fabs((double)value) > fabs(exact)) {
        value = nextafterf(value, 0);
    }
    return fabsf(value) < 0x1p-126f ? 0 : value;
}

static double cut(double value, int exponent, int bits) {
    return ldexp(trunc(ldexp(value, bits - 1 - exponent)), exponent + 1 - bits);
}

/* One step of a tensor core aligns its products and the sum to the largest exponent. */
static double tensor_core_step(const model *s, const float *x, int64_t n, int64_t from, int64_t to,
                               float zero, double sum) {
    if (!isfinite(sum)) {
        return sum;
    }
    int top = sum == 0 ? INT16_MIN : ilogb(sum);
    for (int64_t k = from; k < to; k++) {
        float w = level_at(s, n, k) - zero;
        if (x[k] != 0 && w != 0 && !isnan(x[k])) {
            top = (int)max_i64(top, max_i64(ilogbf(x[k]), -6) + max_i64(ilogbf(w), -6));
        }
    }
    sum = cut(sum, top, s->kernel->sum_bits);
    for (int64_t k = from; k < to; k++) {
        sum += cut((double)x[k] * (level_at(s, n, k) - zero), top, s->kernel->sum_bits);
    }
    return sum == 0 || isnan(sum) ? sum : cut(sum, ilogb(sum), s->kernel->sum_bits);
}

static float tensor_core_sum(const model *s, const float *x, int64_t n, int64_t from, int64_t to,
                             float zero) {
    float total = 0;
    for (int64_t span = from; span < to; span += s->kernel->sum_span) {
        int64_t end = min_i64(span + s->kernel->sum_span, to);
        double sum = 0;
        for (int64_t k = span; k < end; k += TENSOR_CORE_STEP) {
            sum = tensor_core_step(s, x, n, k, min_i64(k + TENSOR_CORE_STEP, end), zero, sum);
        }
        total += (float)sum;
    }
    return total;
}

typedef struct row_sums {
    float total, subtracted;
} row_sums;

static float saturated_pairs(const model *s, const float *x, int64_t n, int64_t from, int64_t to,
                             float zero) {
    float sum = 0;
    for (int64_t k = from; k + 1 < to; k += 2) {
        float first = level_at(s, n, k) - zero;
        float second = level_at(s, n, k + 1) - zero;
        float pair = (x[k] + 128) * first + (x[k + 1] + 128) * second;
        sum += fmaxf(fminf(pair, INT16_MAX), INT16_MIN) - 128 * (first + second);
    }
    return sum;
}

/* Adds the terms of [from, to), in which neither operand changes its scale. */
static void add_run(const model *s, int64_t m, int64_t n, int64_t from, int64_t to,
                    float last_scale, row_sums *sums) {
    weight_route route = s->kernel->route;
    const float *x = s->x.codes + m * s->k;
    double x_zero = s->x.zeros[m * s->k + from];
    double x_scale = s->x.scales[m * s->k + from];
    model_group g = group_of(s, n, from);
    bool is_narrowed = route <= FOLDED_OFFSETS;
    bool is_apart = route >= OFFSETS_APART;
    double constant = route == CARRIED_CONSTANT ? 1024 : 0;
    float codes = 0;
    float inputs = 0;
    for (int64_t k = from; k < to; k++) {
        double value = x[k] - x_zero;
        double level = level_at(s, n, k);
        level = is_apart ? level + constant : level - g.zero;
        codes = keep(
            s, codes + value * (is_narrowed ? narrowed_weight(s, &g, level_at(s, n, k)) : level));
        inputs = keep(s, inputs + value);
    }
    if (s->kernel->sum_bits) {
        codes = tensor_core_sum(s, x, n, from, to, g.zero);
    } else if (s->kernel->fault == PAIRS_SATURATE) {
        codes = saturated_pairs(s, x, n, from, to, g.zero);
    } else if (s->kernel->fault == UNSCALED_SUM_THROUGH_F16) {
        codes = round_float(QC_F16, codes);
    }
    if (is_narrowed) {
        sums->total = keep(s, sums->total + codes * x_scale);
        return;
    }
    if (route == CARRIED_CONSTANT) {
        codes = keep(s, codes - constant * inputs);
    }
    double scale = (double)g.inner * g.outer / last_scale * x_scale;
    double offset = (g.min * x_scale + (is_apart ? g.zero * scale : 0));
    offset *= offset != 0 ? inputs : 0;
    if (is_apart) {
        sums->total = keep(s, sums->total + codes * scale);
        sums->subtracted = keep(s, sums->subtracted + offset);
    } else {
        sums->total = keep(s, sums->total + (double)keep(s, codes * scale - offset));
    }
}

static float output_at(const model *s, int64_t m, int64_t n, float bias) {
    const model_kernel *kernel = s->kernel;
    const layout_field *outer = &s->layer.layout.fields[ROLE_SUPER_SCALE];
    bool scales_last = kernel->route == SCALED_OUTPUT && outer->dtype == QC_F32;
    float last_scale = scales_last ? group_of(s, n, 0).outer : 1;
    float total = 0;
    for (int64_t slice = 0; slice < kernel->slices; slice++) {
        int64_t end = s->k * (slice + 1) / kernel->slices;
        row_sums sums = {0};
        for (int64_t k = s->k * slice / kernel->slices, next = 0; k < end; k = next) {
            next = min_i64(min_i64(planes_run_end(&s->layer, n, k), end),
                           (k / s->x.block + 1) * s->x.block);
            add_run(s, m, n, k, next, last_scale, &sums);
        }
        total = keep(s, (double)total + keep(s, (double)sums.total - sums.subtracted));
    }
    total *= last_scale;
    return (kernel->adds_bias_after_rounding ? round_float(s->dtype, total) : total) + bias;
}

void model_product(const model_kernel *kernel, const qc_call *call, const qc_tensor *y) {
    model s = {.kernel = kernel, .dtype = call->dtype, .m = call->m, .k = call->k};
    s.accumulate = kernel->contract.accumulate ? kernel->contract.accumulate : QC_F32;
    activation_facts_of(&kernel->contract, &s.facts, NULL);
    packed_layer packed;
    packed_layer_of(call, &packed, NULL);
    planes_read(&packed, &s.layer, NULL);
    read_x(&s, call);
    const qc_tensor *bias = qc_input(call, "bias");
    for (int64_t i = 0; i < call->m * call->n; i++) {
        int64_t n = i % call->n;
        tensor_set_float(y, i,
                         output_at(&s, i / call->n, n, bias->data ? tensor_float(bias, n) : 0));
    }
    free(s.x.codes);
    planes_free(&s.layer);
}
