#include "verify/vectors/compare.h"

#include "base/status.h"
#include "base/tensor.h"
#include "base/text.h"

#include <inttypes.h>

bool outputs_are_as_planned(const qc_call *call, const qc_argument *expected, qc_error *why) {
    for (int i = 0; i < QC_MAX_OUTPUTS && expected[i].name; i++) {
        if (!tensor_present(qc_output(call, expected[i].name))) {
            qc_describe(why, "the call has no output %s", escaped(expected[i].name).text);
            return false;
        }
    }
    for (int i = 0; i < QC_MAX_OUTPUTS && call->outputs[i].name; i++) {
        const char *name = call->outputs[i].name;
        const qc_tensor *planned = &call->outputs[i].tensor;
        const qc_tensor *stored = qc_find_tensor(expected, QC_MAX_OUTPUTS, name);
        if (planned->dtype != stored->dtype || !tensor_same_shape(planned, stored)) {
            qc_describe(why, "%s is %s %s; the file has %s %s", name, qc_dtype_name(planned->dtype),
                        tensor_shape_text(planned).text, qc_dtype_name(stored->dtype),
                        tensor_shape_text(stored).text);
            return false;
        }
    }
    return true;
}

static bool within_bound(const qc_tensor *actual, const qc_tensor *expected, int64_t index,
                         const sum_bound *bound) {
    double got = tensor_value(actual, index);
    double wanted = tensor_value(expected, index);
    if (bound->near_overflow) {
        got = isinf(got) ? copysign(largest_float(actual->dtype), got) : got;
        wanted = isinf(wanted) ? copysign(largest_float(actual->dtype), wanted) : wanted;
    }
    return fabs(got - wanted) <= bound->error;
}

static void append_element(qc_error *why, const qc_tensor *tensor, int64_t index) {
    error_append(why, "%.10g (0x%0*" PRIx64 ")", tensor_value(tensor, index),
                 2 * (int)qc_dtype_bytes(tensor->dtype), tensor_element_bits(tensor, index));
}

static bool tensor_matches(const char *name, const qc_tensor *actual, const qc_tensor *expected,
                           const sum_bound *bounds, qc_error *why) {
    int64_t count = qc_tensor_count(expected);
    int64_t wrong = 0;
    int64_t first = 0;
    for (int64_t i = count - 1; i >= 0; i--) {
        if (!tensor_elements_match(actual, expected, i) &&
            !(bounds && within_bound(actual, expected, i, &bounds[i]))) {
            wrong++;
            first = i;
        }
    }
    if (wrong == 0) {
        return true;
    }
    qc_tensor place = {.rank = expected->rank};
    int64_t rest = first;
    for (int axis = place.rank - 1; axis >= 0; axis--) {
        place.shape[axis] = rest % expected->shape[axis];
        rest /= expected->shape[axis];
    }
    qc_describe(why, "%s%s is ", name, tensor_shape_text(&place).text);
    append_element(why, actual, first);
    error_append(why, "; expected ");
    append_element(why, expected, first);
    if (bounds) {
        error_append(why, " within %.3g", bounds[first].error);
    }
    error_append(why, ". %" PRId64 " of %" PRId64 " elements are wrong", wrong, count);
    return false;
}

bool outputs_match(const qc_call *call, const qc_tensor *actual, const qc_argument *expected,
                   const sum_bound *bounds, qc_error *why) {
    for (int i = 0; i < QC_MAX_OUTPUTS && call->outputs[i].name; i++) {
        const char *name = call->outputs[i].name;
        if (!tensor_matches(name, &actual[i], qc_find_tensor(expected, QC_MAX_OUTPUTS, name),
                            bounds, why)) {
            return false;
        }
    }
    return true;
}
