#include "verify/experts/answer.h"

#include "base/status.h"
#include "base/tensor.h"
#include "formats/experts.h"

static qc_status allocate_like(const problem *p, const qc_tensor *drawn, uint8_t fill,
                               qc_tensor *own, qc_error *error) {
    if (!tensor_present(drawn) || tensor_present(own)) {
        return QC_OK;
    }
    *own = *qc_output(&p->call, "y");
    own->dtype = drawn->dtype;
    TRY(qc_tensor_allocate(own, error));
    memset(own->data, fill, qc_tensor_bytes(own));
    return QC_OK;
}

qc_status answer_start(problem *p, const problem *drawn, qc_error *error) {
    bool has_padding = routing_of(&p->call) != ROUTING_TOP_K;
    p->by_value = drawn->by_value;
    TRY(allocate_like(p, &drawn->expected[0], has_padding ? POISON_BYTE : 0, &p->expected[0],
                      error));
    TRY(allocate_like(p, &drawn->bound[0], 0, &p->bound[0], error));
    TRY(allocate_like(p, &drawn->deviation, 0, &p->deviation, error));
    TRY(allocate_like(p, &drawn->rounding, 0, &p->rounding, error));
    for (int kind = 0; kind < LEEWAY_COUNT; kind++) {
        TRY(allocate_like(p, &drawn->leeway[kind], 0, &p->leeway[kind], error));
    }
    return allocate_like(p, &drawn->unit, 0, &p->unit, error);
}

static double value_or_zero(const qc_tensor *tensor, int64_t index) {
    return tensor_present(tensor) ? tensor_value(tensor, index) : 0;
}

/* Returns whether the tensor holds the sum exactly. */
static bool add_to(const qc_tensor *tensor, int64_t index, double term) {
    if (!tensor_present(tensor)) {
        return true;
    }
    double sum = tensor_value(tensor, index) + term;
    if (tensor->dtype == QC_F64) {
        ((double *)tensor->data)[index] = sum;
    } else {
        tensor_set_float(tensor, index, (float)sum);
    }
    return tensor_value(tensor, index) == sum || isnan(sum);
}

/* The slots' errors may all have one sign, so their limits are added. The accuracy's unit is the
 * 2-norm of all the terms. */
static void add_limits(problem *p, int64_t to, const slot_answer *slot, int64_t from) {
    const problem *drawn = slot->drawn;
    double weight = slot->weight;
    double size = fabs(tensor_value(&drawn->expected[0], from));
    double bound = tensor_value(&drawn->bound[0], from);
    double loss = slot->summing_loss > 0 ? slot->summing_loss * (size + bound) : 0;
    add_to(&p->bound[0], to, weight * (bound + loss));
    add_to(&p->rounding, to, weight * (value_or_zero(&drawn->rounding, from) + loss));
    add_to(&p->deviation, to, weight * value_or_zero(&drawn->deviation, from));
    double unit = value_or_zero(&p->unit, to);
    add_to(&p->unit, to, hypot(unit, weight * value_or_zero(&drawn->unit, from)) - unit);
}

/* Each other answer is weighted as the expected one is. A label has no weight. */
static void add_leeway(problem *p, int64_t to, const slot_answer *slot, int64_t from) {
    for (int kind = 0; kind < LEEWAY_COUNT; kind++) {
        const qc_tensor *drawn = &slot->drawn->leeway[kind];
        double weight = kind == LEEWAY_SUM_TEST ? 1 : slot->weight;
        for (int64_t n = 0; tensor_present(drawn) && n < p->call.n; n++) {
            add_to(&p->leeway[kind], to + n, weight * tensor_value(drawn, from + n));
        }
    }
}

qc_status answer_add(problem *p, int64_t row, const slot_answer *slot, qc_error *error) {
    const qc_tensor *drawn = &slot->drawn->expected[0];
    const qc_tensor *own = &p->expected[0];
    bool is_bounded = tensor_present(&slot->drawn->bound[0]);
    size_t width = qc_dtype_bytes(own->dtype);
    int64_t from = slot->drawn_row * slot->drawn->call.n + slot->first_column;
    int64_t to = row * p->call.n;
    add_leeway(p, to, slot, from);
    if (routing_of(&p->call) != ROUTING_TOP_K) {
        void *start = (char *)own->data + (size_t)to * width;
        size_t bytes = (size_t)p->call.n * width;
        if (slot->weight == 1 && !is_bounded && drawn->dtype == own->dtype) {
            memcpy(start, (const char *)drawn->data + (size_t)from * width, bytes);
            return QC_OK;
        }
        memset(start, 0, bytes);
    }
    for (int64_t n = 0; n < p->call.n; n++) {
        bool is_exact = add_to(own, to + n, slot->weight * tensor_value(drawn, from + n));
        if (is_bounded) {
            add_limits(p, to + n, slot, from + n);
        } else if (!is_exact) {
            return QC_FAIL(error, QC_ERROR_STATE,
                           "internal error: the weighted sum of a row's slots rounds in an exact "
                           "probe. The kernel is not at fault");
        }
    }
    return QC_OK;
}
