/* One call of a layer. It gathers temporaries and newly prepared weights beside the layer's state,
 * which changes only once the call has succeeded. A context with no rows only prepares the weights,
 * and launches no kernel. */
#ifndef RUNTIME_FORWARD_CONTEXT_H
#define RUNTIME_FORWARD_CONTEXT_H

#include "runtime/model.h"

enum {
    MAX_TEMPORARIES = 48,
    DEVICE_ALIGNMENT = 256, /* bytes; that of a device's allocations */
    ARRAY_ALIGNMENT = 16    /* bytes; a less aligned x or y is copied */
};

struct forward_context {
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
    int32_t *refused; /* on the device; a kernel sets it if it cannot quantize x */
};

static inline const qc_placement *context_settings(const forward_context *context) {
    return &context->home.placement->settings;
}

/* Fills `made`, which the caller frees if this fails. */
typedef qc_status (*cache_maker)(forward_context *context, device_cache *made, qc_error *error);

/* Gives what the layer holds in a slot, if it was made for `key`, or else makes and stages it. */
qc_status context_hold(forward_context *context, slot which, int64_t key, cache_maker make,
                       const device_cache **item, qc_error *error);
/* QC_ERROR_UNSUPPORTED if the context's backend lacks the call. */
qc_status context_prepare_on_backend(const forward_context *context, qc_call *call,
                                     device_cache *made, qc_error *error);
/* The same, but the reference then stands in. */
qc_status context_prepare(const forward_context *context, qc_call *call, device_cache *made,
                          qc_error *error);

/* context_keep hands memory to context_end; context_check_room must have allowed for it. */
qc_status context_check_room(const forward_context *context, int more, qc_error *error);
void context_keep(forward_context *context, const qc_device *device, void *memory);
/* Set `tensor->data` to memory that lasts until context_end. */
qc_status context_allocate(forward_context *context, qc_tensor *tensor, qc_error *error);
qc_status context_allocate_host(forward_context *context, qc_tensor *tensor, qc_error *error);

/* Whether kernels can be given an array as it is. */
bool context_can_use(const forward_context *context, const qc_array *array);
/* Copies between an array and contiguous memory on the context's device. */
qc_status context_copy_array(const forward_context *context, const qc_array *array, void *memory,
                             bool inwards, qc_error *error);
/* Give x as a contiguous matrix of `dtype`: on the context's device, and on the host. */
qc_status context_input(forward_context *context, qc_dtype dtype, qc_tensor *x, qc_error *error);
qc_status context_input_on_host(forward_context *context, qc_dtype dtype, qc_tensor *x,
                                qc_error *error);
/* Converts a matrix in host memory to `dtype`, and copies it to the context's device. */
qc_status context_upload(forward_context *context, const qc_tensor *from, qc_dtype dtype,
                         qc_tensor *to, qc_error *error);

/* Lets the kernels that follow report input that they cannot quantize. */
qc_status context_watch_input(forward_context *context, qc_error *error);
/* Queues a call that has its inputs on the device. `outputs` ends at a NULL name. */
qc_status context_run(forward_context *context, const device_cache *item, qc_call *call,
                      const qc_argument *outputs, qc_error *error);
/* Waits for what is queued. */
qc_status context_wait(forward_context *context, qc_error *error);
/* Runs the last call into y and waits, so that nothing after it can fail. */
qc_status context_finish(forward_context *context, const device_cache *item, qc_call *call,
                         qc_error *error);
/* context_finish for a product whose only changing input is x. */
qc_status context_multiply(forward_context *context, const device_cache *item, const qc_tensor *x,
                           qc_error *error);
/* The whole forward call of a layer that is one such product, with x in `dtype`. */
qc_status context_run_product(forward_context *context, slot which, qc_dtype dtype,
                              cache_maker make, qc_error *error);
void context_end(forward_context *context);

/* Stands for x while preparing. */
static inline qc_tensor context_sample(const forward_context *context, qc_dtype dtype) {
    return matrix_view(NULL, dtype, 1, context->k);
}

/* A context of a module's layer that has no rows. */
forward_context context_without_rows(const qc_module *module, qc_dtype dtype);
/* Stages what a layer needs for x of `dtype`, unless it is offloaded. */
qc_status module_stage(const qc_module *module, qc_dtype dtype, qc_error *error);

/* Run a call as qc_run would, on tensors in host memory, into outputs that last until context_end.
 */
qc_status context_run_backend(forward_context *context, qc_call *call, qc_error *error);
qc_status context_run_reference(forward_context *context, qc_call *call, qc_error *error);

/* Prepare the product with a dense weight in host memory and the layer's bias, both in `dtype`: of
 * the weight given, and of the one that `call` dequantizes. */
qc_status prepare_dense(forward_context *context, const qc_tensor *weight, qc_dtype dtype,
                        device_cache *made, qc_error *error);
qc_status prepare_dequantized(forward_context *context, qc_call *call, qc_dtype dtype,
                              device_cache *made, qc_error *error);
/* Sets a call's bias to the layer's, if it has one, in `dtype`. */
qc_status context_set_bias(forward_context *context, qc_call *call, qc_dtype dtype,
                           qc_error *error);
/* A host tensor in `dtype`: itself, or a copy that lasts until context_end. */
qc_status context_convert(forward_context *context, const qc_tensor *from, qc_dtype dtype,
                          qc_tensor *to, qc_error *error);

#endif
