/* One call of a layer. It gathers temporaries and newly prepared weights beside the layer's state,
 * which changes only once the call has succeeded. A pass with no rows prepares and runs nothing. */
#ifndef RUNTIME_PASS_H
#define RUNTIME_PASS_H

#include "runtime/model.h"

enum {
    MAX_TEMPORARIES = 48,
    ARRAY_ALIGNMENT = 16 /* bytes; a less aligned x or y is copied */
};

struct pass {
    qc_model *model;
    layer *layer;
    residence home;
    const qc_array *x; /* NULL when only preparing */
    qc_array *y;
    qc_dtype dtype; /* of x */
    int64_t m, k;
    qc_trace trace;

    char *scratch; /* what is left of the caller's */
    size_t scratch_bytes;
    struct {
        const qc_device *device; /* NULL for memory from qc_tensor_allocate */
        void *memory;
    } temporaries[MAX_TEMPORARIES];
    int temporary_count;
    int32_t *refused;
};

static inline const qc_placement *pass_settings(const pass *run) {
    return &run->home.place->settings;
}

/* Fills `made`, which the caller frees if this fails. */
typedef qc_status (*resident_maker)(pass *run, resident *made, qc_error *error);

/* Gives what the layer holds in a slot, if it was made for `key`, or else makes and stages it. */
qc_status pass_hold(pass *run, slot which, int64_t key, resident_maker make, const resident **item,
                    qc_error *error);
/* QC_ERROR_UNSUPPORTED if the pass's backend lacks the call. */
qc_status pass_prepare_on_backend(const pass *run, qc_call *call, resident *made, qc_error *error);
/* The same, but the reference then stands in. */
qc_status pass_prepare(const pass *run, qc_call *call, resident *made, qc_error *error);

/* pass_keep hands memory to pass_end; pass_check_room must have allowed for it. */
qc_status pass_check_room(const pass *run, int more, qc_error *error);
void pass_keep(pass *run, const qc_device *device, void *memory);
/* Set `tensor->data` to memory that lasts until pass_end. */
qc_status pass_allocate(pass *run, qc_tensor *tensor, qc_error *error);
qc_status pass_allocate_host(pass *run, qc_tensor *tensor, qc_error *error);

/* Whether kernels can be given an array as it is. */
bool pass_can_use(const pass *run, const qc_array *array);
/* Copies between an array and contiguous memory on the pass's device. */
qc_status pass_copy_array(const pass *run, const qc_array *array, void *memory, bool inwards,
                          qc_error *error);
/* Give x as a contiguous matrix of `dtype`: on the pass's device, and on the host. */
qc_status pass_input(pass *run, qc_dtype dtype, qc_tensor *x, qc_error *error);
qc_status pass_input_on_host(pass *run, qc_dtype dtype, qc_tensor *x, qc_error *error);
/* Converts a matrix in host memory to `dtype`, and copies it to the pass's device. */
qc_status pass_upload(pass *run, const qc_tensor *from, qc_dtype dtype, qc_tensor *to,
                      qc_error *error);

/* Lets the kernels that follow report input that they cannot quantize. */
qc_status pass_watch_input(pass *run, qc_error *error);
/* Queues a call that has its inputs on the device. `outputs` ends at a NULL name. */
qc_status pass_run(pass *run, const resident *item, qc_call *call, const qc_argument *outputs,
                   qc_error *error);
/* Waits for what is queued. */
qc_status pass_wait(pass *run, qc_error *error);
/* Runs the last call into y and waits, so that nothing after it can fail. */
qc_status pass_finish(pass *run, const resident *item, qc_call *call, qc_error *error);
/* pass_finish for a product whose only changing input is x. */
qc_status pass_multiply(pass *run, const resident *item, const qc_tensor *x, qc_error *error);
/* The whole pass of a layer that is one such product, with x in `dtype`. */
qc_status pass_plain(pass *run, slot which, qc_dtype dtype, resident_maker make, qc_error *error);
void pass_end(pass *run);

/* Stands for x while preparing. */
static inline qc_tensor pass_sample(const pass *run, qc_dtype dtype) {
    return matrix_view(NULL, dtype, 1, run->k);
}

/* A pass of a module's layer that has no rows. */
pass pass_without_rows(const qc_module *module, qc_dtype dtype);
/* Stages what a layer needs for x of `dtype`, unless it is offloaded. */
qc_status module_stage(const qc_module *module, qc_dtype dtype, qc_error *error);

/* Run a call as qc_run would, on tensors in host memory, into outputs that last until pass_end. */
qc_status pass_run_backend(pass *run, qc_call *call, qc_error *error);
qc_status pass_run_reference(pass *run, qc_call *call, qc_error *error);

/* Prepare the product with a dense weight in host memory and the layer's bias, both in `dtype`: of
 * the weight given, and of the one that `call` dequantizes. */
qc_status prepare_dense(pass *run, const qc_tensor *weight, qc_dtype dtype, resident *made,
                        qc_error *error);
qc_status prepare_dequantized(pass *run, qc_call *call, qc_dtype dtype, resident *made,
                              qc_error *error);
/* Sets a call's bias to the layer's, if it has one, in `dtype`. */
qc_status pass_set_bias(pass *run, qc_call *call, qc_dtype dtype, qc_error *error);
/* A host tensor in `dtype`: itself, or a copy that lasts until pass_end. */
qc_status pass_convert(pass *run, const qc_tensor *from, qc_dtype dtype, qc_tensor *to,
                       qc_error *error);

#endif
