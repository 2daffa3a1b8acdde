/* What is timed: a call, and the data from which its inputs are made.
 *
 * Every operation works on slices that do not depend on each other: the rows of x, the rows of a
 * weight matrix, or runs of codes. The probe is a problem of the checker's with the call's weights
 * and tables, and slices of its own. A timed call's inputs are filler, scrambled from the probe, in
 * which some of the probe's slices are planted. The kernel must answer those as the probe says.
 * Where one scale is found from the whole input, the whole input is one slice.
 * A call of experts keeps the probe's routing, so each of its rows is planted in its own place. */
#ifndef TIMING_WORKLOAD_H
#define TIMING_WORKLOAD_H

#include "timing/timed_case.h"

/* Where a tensor keeps its slices. It has `runs` parts of equal length, and in each of them slice i
 * starts at byte i * run_bytes. */
typedef struct tensor_slicing {
    size_t runs;
    size_t run_bytes; /* 0 if the tensor is the same for all slices */
} tensor_slicing;

typedef struct slicing {
    tensor_slicing inputs[QC_MAX_INPUTS];
    tensor_slicing outputs[QC_MAX_OUTPUTS];
    int64_t call_slices, probe_slices; /* whole ones; both 0 if the inputs never change */
} slicing;

typedef struct workload {
    qc_call call; /* planned, with no data. Outputs that are not wanted have dtype QC_NONE */
    /* The same tensors in the same order, and the inputs' data in host memory. An input that is not
     * sliced is repeated, if it is shorter than the call's. */
    qc_call probe;
    slicing slicing;
} workload;

/* Builds a probe for the case. `w` borrows from `probe`, which is fit for problem_free even on
 * failure. */
qc_status workload_build(const timed_case *timed, workload *w, problem *probe, qc_error *error);

/* The slice that holds a byte of one of the probe's tensors; -1 if it belongs to all. */
int64_t slice_at(const tensor_slicing *layout, const qc_tensor *tensor, size_t byte);

/* The QC_ARG_ flags of an input of the planned call. The unpacked codes count as weights. */
uint32_t input_flags(const qc_call *call, const char *name);

/* What a planned call must read and write. */
double call_bytes(const qc_call *call);

/* Those of the call's bytes that belong to experts with no rows. */
double unread_bytes(const workload *w);
/* The dense product that has as many weights as the experts with rows, and as many terms. */
qc_shape dense_twin(const workload *w);

static inline bool is_product(const qc_call *call) {
    return call->n > 0 && qc_output(call, "y")->dtype != QC_NONE;
}

static inline double product_operations(qc_shape shape) {
    return 2 * (double)shape.m * (double)shape.n * (double)shape.k;
}

#endif
