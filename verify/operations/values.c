#include "verify/operations/values.h"

#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"

/* A run of a tensor's elements. */
typedef struct element_run {
    const qc_tensor *tensor;
    int64_t start, count;
} element_run;

static void put(const element_run *s, int64_t index, float value) {
    tensor_set_float(s->tensor, s->start + index, value);
}

int64_t telling_index(rng *r, int64_t count) {
    int64_t choice = rng_below(r, 4);
    if (choice > 1) {
        return rng_below(r, count);
    }
    return choice == 0 ? 0 : count - 1;
}

/* A number from 1 to 2, times a power of two. */
static float any_size_between(rng *r, int low, int high) {
    float significand = (float)(1 + rng_uniform(r));
    return significand * power_of_two_between(r, low, high);
}

static float least_subnormal(qc_dtype dtype) {
    return ldexpf(1, min_exponent(dtype) - significand_bits(dtype) + 1);
}

void fill_bytes(rng *r, const qc_tensor *tensor) {
    size_t size = qc_tensor_bytes(tensor);
    for (size_t i = 0; i < size; i += 8) {
        uint64_t bits = rng_next(r);
        memcpy((uint8_t *)tensor->data + i, &bits, size - i < 8 ? size - i : 8);
    }
}

void fill_codes(rng *r, data_kind kind, int32_t bits, const qc_tensor *codes) {
    uint8_t *data = codes->data;
    int64_t count = qc_tensor_count(codes);
    fill_bytes(r, codes);
    for (int64_t i = 0; i < count; i++) {
        data[i] &= (1 << bits) - 1;
    }
    if (kind == DATA_BAD_CODE && bits < 8) {
        int64_t place = telling_index(r, count);
        data[place] = (uint8_t)(1 << (rng_bool(r) ? bits : 7));
    }
}

static float edge_scale(rng *r, qc_dtype dtype) {
    float significand = full_significand(r, significand_bits(dtype));
    switch (rng_below(r, 8)) {
    case 0:
        return 0;
    case 1:
        return least_subnormal(dtype) * (float)rng_between(r, 1, 3);
    case 2:
        return ldexpf(significand, min_exponent(dtype) - (int)rng_between(r, 1, 6));
    case 3:
        return ldexpf(significand, min_exponent(dtype));
    case 4:
        return largest_float(dtype);
    case 5:
        return largest_float(dtype) / significand * power_of_two_between(r, -8, -1);
    case 6:
        /* Its products with small integers fall on ties of f16 or bf16. */
        return full_significand(r, (int)rng_between(r, 7, 12));
    default:
        return power_of_two_between(r, -10, 4);
    }
}

float draw_scale(rng *r, data_kind kind, bool is_signed, qc_dtype dtype) {
    float size = kind == DATA_EDGES ? edge_scale(r, dtype) : any_size_between(r, -8, -2);
    return is_signed && rng_below(r, 4) == 0 ? -size : size;
}

void fill_scales(rng *r, data_kind kind, bool is_signed, const qc_tensor *scales) {
    int64_t count = qc_tensor_count(scales);
    for (int64_t i = 0; i < count; i++) {
        tensor_set_float(scales, i, draw_scale(r, kind, is_signed, scales->dtype));
    }
}

static void fill_gaussian(rng *r, const element_run *s, float deviation) {
    for (int64_t i = 0; i < s->count; i++) {
        put(s, i, rng_gaussian(r) * deviation);
    }
}

static void fill_uniform(rng *r, const element_run *s, double low, double high) {
    for (int64_t i = 0; i < s->count; i++) {
        put(s, i, (float)(low + (high - low) * rng_uniform(r)));
    }
}

static void fill_zeros(rng *r, const element_run *s) {
    int64_t negative_of_two = rng_below(r, 3);
    for (int64_t i = 0; i < s->count; i++) {
        put(s, i, rng_below(r, 2) < negative_of_two ? -0.0f : 0.0f);
    }
}

/* Sets the group's range, at two different places. */
static void pin_range(rng *r, const quantizer_grid *grid, const element_run *s, float low,
                      float high) {
    int64_t place = telling_index(r, s->count);
    bool one_end = grid->symmetric && rng_bool(r);
    bool low_first = rng_bool(r);
    if (!one_end) {
        put(s, (place + 1 + rng_below(r, s->count - 1)) % s->count, low_first ? high : low);
    }
    put(s, place, low_first ? low : high);
}

/* A short scale, and values on its levels and halfway between them. An asymmetric range may put
 * the zero point on a tie too. */
static void fill_tied_group(rng *r, const quantizer_grid *grid, const element_run *s) {
    int64_t odd = rng_bool(r) ? 1 : 2 * rng_below(r, 16) + 1;
    float half_step = (float)odd * power_of_two_between(r, -9, -3);
    int64_t halves = (int64_t)(2 * grid->steps);
    int64_t low = grid->symmetric ? -halves / 2 : -rng_between(r, 0, halves);
    for (int64_t i = 0; i < s->count; i++) {
        put(s, i, (float)(low + rng_between(r, 1, halves - 1)) * half_step);
    }
    pin_range(r, grid, s, (float)low * half_step, (float)(low + halves) * half_step);
}

/* A scale with a full significand, and the values nearest to its ties. Dividing by it, and
 * multiplying by its reciprocal, send these to different codes. */
static void fill_nearly_tied_group(rng *r, const quantizer_grid *grid, const element_run *s) {
    qc_dtype dtype = s->tensor->dtype;
    float width = any_size_between(r, -4, 2);
    float share = grid->symmetric ? 0.5f : (float)rng_uniform(r);
    float low = round_float(dtype, -width * share);
    float high = round_float(dtype, width * (1 - share));
    float scale = (high - low) / (float)grid->steps;
    scale = round_float(grid->scale_dtype, scale);
    float zero =
        grid->fractional_zero ? round_float(grid->scale_dtype, -low / scale) : rintf(-low / scale);
    for (int64_t i = 0; i < s->count; i++) {
        double tie = ((double)rng_below(r, (int64_t)grid->steps) + 0.5 - zero) * scale;
        double nudge = ldexp((double)rng_between(r, -1, 1), -significand_bits(dtype));
        put(s, i, fminf(fmaxf(round_double(dtype, tie * (1 + nudge)), low), high));
    }
    pin_range(r, grid, s, low, high);
}

static void fill_group_reaching(rng *r, const element_run *s, float peak) {
    fill_uniform(r, s, -peak, peak);
    float sign = random_sign(r);
    put(s, telling_index(r, s->count), sign * peak);
}

static void fill_edge_group(rng *r, const quantizer_grid *grid, const element_run *s) {
    qc_dtype dtype = s->tensor->dtype;
    float least = fmaxf(grid->least, least_subnormal(dtype));
    float most = fminf(grid->most, largest_float(dtype));
    float ordinary = any_size_between(r, -6, 2);
    float sign = random_sign(r);
    switch (rng_below(r, 9)) {
    case 0:
        fill_zeros(r, s);
        break;
    case 1:
        fill_zeros(r, s);
        put(s, telling_index(r, s->count), sign * ordinary);
        break;
    case 2:
        fill_uniform(r, s, sign * ordinary, sign * ordinary);
        break;
    case 3:
    case 4:
        fill_uniform(r, s, sign * ordinary / 4, sign * ordinary);
        break;
    case 5:
        fill_group_reaching(r, s, least * (float)rng_between(r, 1, 200));
        break;
    case 6:
        /* Around the floors that the formats put under a scale. */
        fill_group_reaching(r, s, fmaxf(least, ordinary * power_of_two_between(r, -42, -12)));
        break;
    case 7:
        fill_group_reaching(r, s, most * power_of_two_between(r, -2, 0));
        break;
    default:
        fill_gaussian(r, s, ordinary / 64);
        put(s, telling_index(r, s->count), sign * ordinary);
    }
}

void add_refused_value(rng *r, data_kind kind, int64_t run, const qc_tensor *tensor) {
    int64_t index = telling_index(r, qc_tensor_count(tensor));
    if (kind == DATA_BAD_NAN || kind == DATA_BAD_INFINITY) {
        tensor_set_float(tensor, index, random_sign(r) * (kind == DATA_BAD_NAN ? NAN : INFINITY));
    }
    if (kind == DATA_BAD_LARGE || kind == DATA_BAD_SMALL) {
        float size =
            kind == DATA_BAD_LARGE ? largest_float(tensor->dtype) : least_subnormal(tensor->dtype);
        for (int64_t i = 0; i < run; i++) {
            tensor_set_float(tensor, index / run * run + i, i % 2 ? -size : size);
        }
    }
}

static void fill_run(rng *r, data_kind kind, const quantizer_grid *grid, const element_run *s) {
    if (kind == DATA_TIES) {
        fill_tied_group(r, grid, s);
    } else if (kind == DATA_NEAR_TIES) {
        fill_nearly_tied_group(r, grid, s);
    } else if (kind == DATA_EDGES) {
        fill_edge_group(r, grid, s);
    } else {
        fill_gaussian(r, s, 0.02f * power_of_two_between(r, -2, 2));
    }
}

void fill_one_group(rng *r, data_kind kind, const quantizer_grid *grid, const qc_tensor *group) {
    fill_run(r, kind, grid, &(element_run){group, 0, qc_tensor_count(group)});
}

void fill_groups(rng *r, data_kind kind, const quantizer_grid *grid, int64_t row_length,
                 int64_t group_size, const qc_tensor *weight) {
    int64_t count = qc_tensor_count(weight);
    for (element_run s = {weight, 0, 0}; s.start < count; s.start += s.count) {
        s.count = min_i64(group_size, row_length - s.start % row_length);
        fill_run(r, kind, grid, &s);
    }
    add_refused_value(r, kind, weight->shape[1], weight);
}

/* Either every value is 1, 2 or 4 units, so that any sum of squares is exact; or as many are 1 unit
 * as the largest power of 4 allows, so that the norm is exact too. */
static void fill_integer_row(rng *r, const element_run *s, bool exact_norm) {
    float unit = power_of_two_between(r, -5, -2);
    int64_t wanted = 1;
    while (wanted * 4 <= s->count) {
        wanted *= 4;
    }
    for (int64_t i = 0; i < s->count; i++) {
        float value = random_sign(r) * unit;
        bool chosen = rng_below(r, s->count - i) < wanted;
        wanted -= chosen;
        if (exact_norm) {
            put(s, i, chosen ? value : 0);
        } else {
            put(s, i, value * power_of_two_between(r, 0, 2));
        }
    }
}

/* The legs of a right triangle whose hypotenuse lies halfway between two f32 values, and perhaps a
 * third value too small for f64 to notice, which breaks the tie. */
static void fill_tied_norm_row(rng *r, const element_run *s) {
    int64_t p = 2 * rng_between(r, 1950, 2000);
    int64_t q = 2 * rng_between(r, 750, 850) + 1;
    int64_t place = rng_below(r, s->count);
    fill_zeros(r, s);
    put(s, (place + 2) % s->count, rng_bool(r) ? 0x1p-40f : 0);
    put(s, (place + 1) % s->count, ldexpf((float)(p * p - q * q), -24));
    put(s, place, ldexpf((float)(2 * p * q), -24));
}

static void fill_edge_row(rng *r, bool extreme, const element_run *s) {
    qc_dtype dtype = s->tensor->dtype;
    float least = fmaxf(least_subnormal(dtype) * 8, extreme ? 0 : 0x1p-40f);
    float most = extreme ? fminf(largest_float(dtype), 0x1p125f / (float)s->count)
                         : fminf(largest_float(dtype) / 128, 0x1p40f);
    float sign = random_sign(r);
    float ordinary = sign * (float)(1 + rng_uniform(r));
    switch (rng_below(r, 7)) {
    case 0:
    case 1:
        fill_zeros(r, s);
        break;
    case 2:
        fill_zeros(r, s);
        put(s, telling_index(r, s->count), ordinary);
        break;
    case 3:
        fill_uniform(r, s, ordinary, ordinary);
        break;
    case 4:
        fill_group_reaching(r, s, least * power_of_two_between(r, 0, 4));
        break;
    case 5:
        /* A norm near the default eps. */
        fill_group_reaching(r, s, fmaxf(least, 2e-10f / sqrtf((float)s->count)));
        break;
    default:
        fill_group_reaching(r, s, most);
    }
}

/* Gaussian or heavy-tailed, with the same few channels large in every row. */
static void fill_realistic_row(rng *r, uint64_t channels, const element_run *s) {
    bool heavy = rng_bool(r);
    float deviation = (float)(1 + rng_uniform(r)) / 4;
    for (int64_t i = 0; i < s->count; i++) {
        rng channel = {channels + (uint64_t)i};
        float value = rng_gaussian(r) * deviation;
        float tail = heavy ? 0.25f + 4 * value * value : 1;
        put(s, i, value * fminf(tail, 3) * (rng_next(&channel) % 64 ? 1.0f : 8.0f));
    }
}

void fill_rows(rng *r, data_kind kind, bool extreme, const qc_tensor *rows) {
    uint64_t channels = rng_next(r);
    for (int64_t row = 0; row < rows->shape[0]; row++) {
        element_run s = {rows, row * rows->shape[1], rows->shape[1]};
        if (kind == DATA_INTEGERS || kind == DATA_SPARSE_X) {
            fill_integer_row(r, &s, kind == DATA_SPARSE_X);
        } else if (kind == DATA_NEAR_TIES) {
            fill_tied_norm_row(r, &s);
        } else if (kind == DATA_EDGES) {
            fill_edge_row(r, extreme, &s);
        } else {
            fill_realistic_row(r, channels, &s);
        }
    }
    add_refused_value(r, kind, rows->shape[1], rows);
}

void fill_realistic_bias(const target *t, rng *r, const qc_call *call) {
    const qc_tensor *bias = qc_input(call, "bias");
    if (tensor_present(bias)) {
        fill_gaussian(r, &(element_run){bias, 0, call->n}, 0.1f);
        adopt_tensor(t, "bias", bias);
    }
}

qc_status fill_packed_input(const target *t, const check_case *c, problem *p, qc_error *error) {
    (void)t;
    rng r = case_rng(t, c);
    for (int i = 0; i < QC_MAX_INPUTS && p->call.inputs[i].name; i++) {
        const qc_tensor *input = &p->call.inputs[i].tensor;
        if (input->dtype == QC_U8 || input->dtype == QC_I32 || is_float8_dtype(input->dtype)) {
            fill_bytes(&r, input);
        }
    }
    return answer_from_reference(c, p, error);
}
