#include "verify/vectors/expert_bounds.h"

#include "base/status.h"
#include "verify/experts/routing.h"

#include <math.h>
#include <stdlib.h>

/* A slot's own bound covers three roundings of all its terms. Its weight, and the addition of each
 * other slot, cost one more each. */
static qc_status add_slot(const qc_call *call, const routing *r, int64_t index, qc_dtype accumulate,
                          sum_bound *bounds, qc_error *error) {
    int64_t row = index / r->slots;
    qc_call one = expert_call(call, r->ids[index], row, 1);
    sum_bound *own = NULL;
    TRY(sum_bounds(&one, accumulate, &own, error));
    double growth = r->kind == ROUTING_TOP_K ? 1 + r->slots / 3.0 : 1;
    for (int64_t n = 0; n < call->n; n++) {
        sum_bound *bound = &bounds[row * call->n + n];
        bound->error += growth * fabs((double)r->weights[index]) * own[n].error;
        bound->near_overflow |= own[n].near_overflow;
    }
    free(own);
    return QC_OK;
}

qc_status expert_sum_bounds(const qc_call *call, qc_dtype accumulate, sum_bound **bounds,
                            qc_error *error) {
    routing r;
    qc_status status = routing_read(call, &r, error);
    *bounds = calloc((size_t)(call->m * call->n) + 1, sizeof **bounds);
    status = status == QC_OK && !*bounds ? OUT_OF_MEMORY(error) : status;
    for (int64_t i = 0; status == QC_OK && i < r.rows * r.slots; i++) {
        if (r.ids[i] != NO_EXPERT) {
            status = add_slot(call, &r, i, accumulate, *bounds, error);
        }
    }
    routing_free(&r);
    if (status != QC_OK) {
        free(*bounds);
        *bounds = NULL;
    }
    return status;
}
