/* What is timed: an operation's call at a shape, and data for it. */
#ifndef TIMING_WORKLOAD_H
#define TIMING_WORKLOAD_H

#include <quantcheck/bench.h>

typedef struct workload {
    const char *format;
    const char *op;
    int32_t bits;
    int64_t group_size;
    qc_dtype dtype;
    bool act_order;
    uint64_t seed;
    qc_contract contract;
} workload;

/* Settles what `options` leave open, so that a kernel of `backend` takes one of their shapes. With
 * no shapes it also points `options` at the default ones. */
qc_status workload_choose(const qc_backend *backend, const qc_device *device,
                          qc_bench_options *options, workload *chosen, qc_error *error);

/* A planned call with no data. Outputs that are not wanted have dtype QC_NONE. */
qc_status workload_plan(const workload *w, qc_shape shape, qc_call *call, qc_error *error);

/* Adds the inputs that qc_contract.unpacked_codes asks for to a planned product. */
void workload_add_unpacked(const workload *w, qc_call *call);

/* Allocates the start of an input, which is valid when repeated to the input's length. The values
 * are as irregular as real ones, but inputs need not agree: no timed result is read. */
qc_status workload_pattern(const workload *w, const qc_call *call, const qc_argument *input,
                           qc_tensor *pattern, qc_error *error);

/* The QC_ARG_ flags of an input of the planned call. The unpacked codes count as weights. */
uint32_t input_flags(const qc_call *call, const char *name);

static inline bool is_product(const qc_call *call) {
    return call->n > 0 && qc_output(call, "y")->dtype != QC_NONE;
}

static inline double product_operations(qc_shape shape) {
    return 2 * (double)shape.m * (double)shape.n * (double)shape.k;
}

#endif
