#include "verify/diagnosis/view.h"

#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "verify/diagnosis/operands.h"
#include "verify/leeway.h"

static view plain_view(const qc_call *call, const qc_tensor *tensor) {
    view v = {.tensor = *tensor};
    if (tensor_present(tensor)) {
        /* A vector with a value for each row of the input stands upright. */
        int64_t rows = call->m ? call->m : call->n;
        bool upright = tensor->rank == 1 && tensor->shape[0] == rows && tensor->dtype != QC_I32;
        v.columns = upright ? 1 : tensor->shape[tensor->rank - 1];
        v.rows = qc_tensor_count(tensor) / max_i64(v.columns, 1);
    }
    return v;
}

view view_of(const qc_call *call, const char *name, const qc_tensor *tensor) {
    view v = plain_view(call, tensor);
    if (!tensor_present(tensor) || is_float_dtype(tensor->dtype)) {
        return v;
    }
    if (format_is_groupwise(format_find(call->format))) {
        find_groupwise_packing(call, name, ROLE_CODE, &v);
    } else if (strcmp(call->format, "orbit") == 0) {
        find_orbit_packing(call, name, &v);
    }
    if (v.packed.bits) {
        v.rows = v.transposed ? v.packed.columns : v.packed.rows;
        v.columns = v.transposed ? v.packed.rows : v.packed.columns;
    }
    return v;
}

view input_view(const qc_call *call, const char *name) {
    return view_of(call, name, qc_input(call, name));
}

bit_place view_place(const view *v, int64_t row, int64_t column) {
    return packed_place(&v->packed, v->transposed ? column : row, v->transposed ? row : column);
}

int64_t view_element(const view *v, int64_t row, int64_t column) {
    return v->packed.bits ? view_place(v, row, column).low.bit / v->packed.word_bits
                          : row * v->columns + column;
}

double view_value(const view *v, int64_t row, int64_t column) {
    if (!v->packed.bits) {
        return tensor_value(&v->tensor, row * v->columns + column);
    }
    int32_t bits = packed_read(&v->packed, view_place(v, row, column));
    return view_is_decoded(v) ? decode_field(&v->packed.field, (uint32_t)bits) : bits;
}

void view_set(const view *v, int64_t row, int64_t column, double value) {
    int64_t index = row * v->columns + column;
    if (view_is_decoded(v)) {
        packed_write(&v->packed, view_place(v, row, column),
                     (int32_t)encode_field(&v->packed.field, value));
    } else if (v->packed.bits) {
        packed_write(&v->packed, view_place(v, row, column), (int32_t)value);
    } else if (is_float_dtype(v->tensor.dtype)) {
        tensor_set_float(&v->tensor, index, (float)value);
    } else if (v->tensor.dtype == QC_I32) {
        ((int32_t *)v->tensor.data)[index] = (int32_t)value;
    } else {
        ((uint8_t *)v->tensor.data)[index] = (uint8_t)(int32_t)value;
    }
}

bool compare_output(const attempt *a, int32_t output, comparison *c) {
    const problem *p = &a->problem;
    const judgement *j = &a->judgement;
    if (!tensor_present(&p->expected[output]) || !a->outcome.outputs[output].data) {
        return false;
    }
    const char *name = p->call.outputs[output].name;
    *c = (comparison){.name = name,
                      .output = output,
                      .expected = view_of(&p->call, name, &p->expected[output]),
                      .actual = view_of(&p->call, name, &a->outcome.outputs[output]),
                      .bound = tensor_present(&p->bound[output]) ? &p->bound[output] : NULL,
                      .mask = output == j->output ? j->mask : NULL,
                      .accepted = !j->mask || output < j->output,
                      .by_value = p->by_value || tensor_present(&p->bound[output]),
                      .with_leeway = output == 0 && problem_has_leeway(p) ? p : NULL};
    return true;
}

static bool turn_to_role(const attempt *a, plane_role role, comparison *c) {
    const qc_call *call = &a->problem.call;
    if (!c->actual.packed.bits || c->actual.packed.role != ROLE_CODE ||
        !format_is_groupwise(format_find(call->format))) {
        return false;
    }
    find_groupwise_packing(call, c->name, role, &c->expected);
    find_groupwise_packing(call, c->name, role, &c->actual);
    c->expected.columns = c->actual.columns = c->actual.packed.columns;
    return c->actual.packed.role == role;
}

bool compare_role(const attempt *a, int32_t output, plane_role role, comparison *c) {
    return compare_output(a, output, c) && turn_to_role(a, role, c);
}

static bool compare_calls(const attempt *a, int32_t output, comparison *c) {
    const qc_tensor *first = &a->outcome.first_outputs[output];
    if (!first->data || !compare_output(a, output, c)) {
        return false;
    }
    *c = (comparison){c->name, output, view_of(&a->problem.call, c->name, first), c->actual};
    return comparison_next_wrong(c, &(int64_t){0});
}

bool compare_first_wrong(const attempt *a, comparison *c) {
    if (a->judgement.mask && compare_output(a, a->judgement.output, c)) {
        /* Wrong scales make the codes wrong too, so they are shown first. */
        for (plane_role role = ROLE_SCALE; role < ROLE_COUNT; role++) {
            comparison values = *c;
            if (turn_to_role(a, role, &values) && comparison_next_wrong(&values, &(int64_t){0})) {
                *c = values;
                return true;
            }
        }
        /* If every code is right, the bits between them are not. */
        if (!comparison_next_wrong(c, &(int64_t){0})) {
            c->expected = plain_view(&a->problem.call, &c->expected.tensor);
            c->actual = plain_view(&a->problem.call, &c->actual.tensor);
        }
        return true;
    }
    for (int32_t output = 0; output < QC_MAX_OUTPUTS; output++) {
        if (compare_calls(a, output, c)) {
            return true;
        }
    }
    return false;
}

bool comparison_equal(const comparison *c, double a, double b) {
    qc_dtype dtype = c->actual.tensor.dtype;
    bool holds_floats = is_float_dtype(dtype) || dtype == QC_E4M3 || view_is_decoded(&c->actual);
    bool signed_zeros = !c->by_value && holds_floats;
    return (isnan(a) && isnan(b)) || (a == b && (!signed_zeros || !signbit(a) == !signbit(b)));
}

double comparison_bound(const comparison *c, int64_t row, int64_t column) {
    return c->bound ? tensor_value(c->bound, view_element(&c->actual, row, column)) : 0;
}

bool comparison_admits(const comparison *c, int64_t row, int64_t column, double value) {
    if (c->with_leeway) {
        return leeway_admits(c->with_leeway, c->actual.tensor.dtype, (float)value,
                             view_element(&c->actual, row, column));
    }
    double expected = view_value(&c->expected, row, column);
    return comparison_equal(c, value, expected) ||
           (c->bound && fabs(value - expected) <= comparison_bound(c, row, column));
}

bool comparison_is_wrong(const comparison *c, int64_t row, int64_t column) {
    bool may_straddle = c->actual.packed.bits && !c->actual.packed.slot_count;
    if (c->accepted ||
        (c->mask && !may_straddle && !c->mask[view_element(&c->actual, row, column)])) {
        return false;
    }
    return !comparison_admits(c, row, column, view_value(&c->actual, row, column));
}

bool comparison_next_wrong(const comparison *c, int64_t *index) {
    int64_t columns = c->actual.columns;
    int64_t count = c->actual.rows * columns;
    if (c->mask && !c->actual.packed.bits && *index < count) {
        const uint8_t *next = memchr(c->mask + *index, 1, (size_t)(count - *index));
        *index = next ? next - c->mask : count;
    }
    while (*index < count && !comparison_is_wrong(c, *index / columns, *index % columns)) {
        ++*index;
    }
    return *index < count;
}
