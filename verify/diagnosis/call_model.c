#include "verify/diagnosis/call_model.h"

#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "formats/packing.h"
#include "verify/diagnosis/operands.h"
#include "verify/diagnosis/quantized_x.h"

#include <stdlib.h>

static void sort_by_group(call_model *s, int32_t *next) {
    for (int64_t k = 0; k < s->k; k++) {
        next[s->g_idx[k] + 1]++;
    }
    for (int64_t group = 0; group < s->groups; group++) {
        next[group + 1] += next[group];
    }
    for (int64_t k = 0; k < s->k; k++) {
        s->rank[k] = next[s->g_idx[k]]++;
        s->order[s->rank[k]] = (int32_t)k;
    }
}

static bool allocate(call_model *s) {
    size_t k = (size_t)s->k;
    if (s->traits & (ROTATES | NORMALIZES)) {
        s->row.values = calloc(k, 2 * sizeof(float) + 1);
        if (!s->row.values) {
            return false;
        }
        s->row.scratch = s->row.values + k;
        s->row.codes = (uint8_t *)(s->row.scratch + k);
    }
    if (s->g_idx) {
        s->order = calloc(2 * k + (size_t)s->groups + 1, sizeof *s->order);
        if (!s->order) {
            return false;
        }
        s->rank = s->order + k;
        sort_by_group(s, s->rank + k);
    }
    s->values = calloc(1, sizeof *s->values);
    s->blocks = s->recipe.block_columns ? calloc(1, sizeof *s->blocks) : NULL;
    return s->values && (s->blocks || !s->recipe.block_columns);
}

static void read_operands(const qc_call *call, call_model *s) {
    if (strcmp(call->op, "quantize_activations") == 0) {
        read_activation_operands(call, s);
    } else if (format_is_groupwise(s->format)) {
        read_groupwise_operands(call, s);
    } else if (strcmp(call->format, "orbit") == 0) {
        read_orbit_operands(call, s);
    } else if (strcmp(call->format, "dense") == 0 && strcmp(call->op, "gemm") == 0) {
        read_dense_operands(call, s);
    }
}

bool model_open(const qc_call *call, call_model *s) {
    return model_open_under(NULL, call, s);
}

bool model_open_under(const qc_contract *contract, const qc_call *call, call_model *s) {
    const qc_argument *output = &call->outputs[0];
    *s = (call_model){.call = call,
                      .format = format_find(call->format),
                      .m = call->m,
                      .n = call->n,
                      .k = call->k,
                      .bits = call->bits,
                      .top = (1 << call->bits) - 1,
                      .low_bits = call->bits,
                      .x = input_view(call, "x"),
                      .bias = input_view(call, "bias"),
                      .a_scale = 1,
                      .w_scale = 1,
                      .weight_dtype = QC_F64,
                      .written_codes = view_of(call, output->name, &output->tensor).packed,
                      .group_size = max_i64(call->group_size, 1),
                      .output_fill = POISON_BYTE,
                      .workspace_fill = POISON_BYTE,
                      .margin_fill = POISON_BYTE};
    read_operands(call, s);
    s->traits |= model_has(s, SUMS) && tensor_present(&s->bias.tensor) ? HAS_BIAS : 0;
    s->packed_codes = s->weights.packed.bits ? s->weights.packed : s->written_codes;
    return open_quantized_x(contract, s) && allocate(s);
}

void model_free(call_model *s) {
    free(s->row.values);
    free(s->order);
    free(s->values);
    free(s->blocks);
    free_quantized_x(s);
}

int32_t model_code(const call_model *s, int64_t n, int64_t k) {
    const view *v = &s->weights;
    bool is_past_end = n >= v->rows || k >= v->columns;
    if (n < 0 || k < 0 || (is_past_end && !v->packed.is_row_major)) {
        return 0;
    }
    return v->packed.bits ? code_of_field(s, packed_get(&v->packed, n, k))
                          : (int32_t)view_value(v, n, k) + s->plain_offset;
}

int64_t model_group(const call_model *s, int64_t n, int64_t k) {
    if (!model_has(s, HAS_GROUPS)) {
        return 0;
    }
    int64_t row_start = model_has(s, HAS_FLAT_GROUPS) ? n * s->k : 0;
    return s->g_idx ? s->g_idx[k] : (row_start + k) / s->group_size;
}

/* Zero points that are floats lie as the scales do. */
static int64_t scale_index(const call_model *s, int64_t n, int64_t group) {
    if (model_has(s, HAS_FLAT_GROUPS)) {
        return group;
    }
    if (!model_has(s, HAS_GROUPS)) {
        return n;
    }
    return s->scales_by_group ? group * s->n + n : n * s->groups + group;
}

plane_position model_position(const call_model *s, plane_role role, int64_t n, int64_t group) {
    const layout_field *field = &s->layer.layout.fields[role];
    if (model_has(s, HAS_FLAT_GROUPS)) {
        return (plane_position){group / field->columns, group % field->columns};
    }
    return (plane_position){n / field->block_rows, group * s->group_size / field->block_columns};
}

const double *model_values(const call_model *s, int64_t n, int64_t group) {
    value_memo *memo = s->values;
    if (!memo->filled || memo->n != n || memo->group != group) {
        *memo = (value_memo){true, n, group};
        for (plane_role role = ROLE_SCALE; role < ROLE_COUNT; role++) {
            plane_position at = model_position(s, role, n, group);
            memo->of[role] = read_plane_value(&s->layer, role, at.row, at.column);
        }
    }
    return memo->of;
}

double model_scale(const call_model *s, int64_t n, int64_t group) {
    if (model_has(s, HAS_PLANES)) {
        return model_values(s, n, group)[ROLE_SCALE];
    }
    const qc_tensor *scales = &s->scales.tensor;
    return tensor_present(scales) ? tensor_float(scales, scale_index(s, n, group)) : 1;
}

int32_t model_given_zero(const call_model *s, int64_t n, int64_t group) {
    if (!tensor_present(&s->zeros.tensor)) {
        return s->constant_zero;
    }
    int64_t index = s->zeros_by_output ? n * s->groups + group : group * s->n + n;
    return (int32_t)tensor_value(&s->zeros.tensor, index) + s->plain_offset;
}

/* Where an addend is taken off a whole word, a field may borrow from those above it. */
static int32_t field_of_zero(const call_model *s, const layout_field *field, int64_t n,
                             int64_t group) {
    if (!field->word_addend) {
        return (model_given_zero(s, n, group) - field->addend) & s->top;
    }
    const packed_matrix *zeros = &s->packed_zeros;
    plane_position own = {n, group};
    int64_t first = packed_stream_index(zeros, own) / zeros->slot_count * zeros->slot_count;
    uint32_t word = 0;
    for (int32_t slot = 0; slot < zeros->slot_count; slot++) {
        plane_position at = packed_stream_position(zeros, own, first + zeros->field_in_slot[slot]);
        if (at.row < zeros->rows && at.column < zeros->columns) {
            word |= (uint32_t)(model_given_zero(s, at.row, at.column) & s->top) << slot * s->bits;
        }
    }
    int64_t shift = packed_place(zeros, n, group).low.bit % WORD_BITS;
    return (int32_t)((word - field->word_addend) >> shift & (uint32_t)s->top);
}

int32_t model_zero_in_variant(const call_model *s, int32_t variant, int64_t n, int64_t group) {
    const packed_matrix *zeros = &s->packed_zeros;
    const layout_field *field = &s->zero_fields[variant];
    if (!zeros->bits) {
        return s->constant_zero;
    }
    return model_has(s, PACKS)
               ? field_of_zero(s, field, n, group)
               : read_integer_field(field, &zeros->tensor.data, packed_place(zeros, n, group));
}

double model_zero(const call_model *s, int64_t n, int64_t group) {
    if (model_has(s, HAS_FLOAT_ZEROS)) {
        return tensor_float(&s->zeros.tensor, scale_index(s, n, group));
    }
    return model_zero_in_variant(s, s->variant, n, group);
}

double filled_value(qc_dtype dtype, uint8_t fill) {
    uint64_t bytes = 0x0101010101010101u * fill;
    qc_tensor one = vector_view(&bytes, dtype, 1);
    return tensor_value(&one, 0);
}

double truncate_to(qc_dtype dtype, double value) {
    if (!isfinite(value) || value == 0) {
        return value;
    }
    int step = (int)max_i64(ilogb(value), min_exponent(dtype)) + 1 - significand_bits(dtype);
    double cut = ldexp(trunc(ldexp(value, -step)), step);
    return copysign(fmin(fabs(cut), largest_float(dtype)), value);
}
