/* A device and a backend that can be watched, and small layers to run on them. */
#ifndef TESTS_RUNTIME_SUPPORT_H
#define TESTS_RUNTIME_SUPPORT_H

#include "base/status.h"
#include "base/tensor.h"
#include "tests/support/suite.h"

#include <quantcheck/checkpoint.h>
#include <quantcheck/engine.h>
#include <quantcheck/policy.h>

#include <stdatomic.h>

extern _Thread_local qc_error error;

/* Host memory that claims not to be, so that the runtime must copy to and from it. */
typedef struct probe_device {
    qc_device device;
    atomic_size_t bytes, peak_bytes;
    atomic_long allocations;
    atomic_long transfers_until_fault; /* the copy, fill or wait that takes it to 0 fails */
} probe_device;

probe_device *probe_create(void);

/* The reference under another name, less one operation, with a count of each kernel's runs. */
const qc_backend *spy_backend(const char *missing_op);
long spy_runs(const char *format, const char *op);
extern atomic_long spy_runs_with_int8_weights;

/* A model on the spy and a probe. All that the functions below make lives until world_free. */
typedef struct world {
    probe_device *probe;
    qc_placement placement;
    qc_model *model;
} world;

world world_create(const char *missing_op);
world world_load(const char *checkpoint);
void world_free(world *self);

const char *fixture_path(const char *checkpoint);
void remove_folder(const char *path);
/* The loaded model runs on the reference, and is for qc_model_free. */
qc_model *save_and_load(const world *w);

/* `tensor` with memory of its own. */
qc_tensor allocated(qc_tensor tensor);
qc_tensor random_matrix(qc_dtype dtype, int64_t rows, int64_t columns);
qc_tensor random_vector(qc_dtype dtype, int64_t count);
qc_tensor converted(qc_tensor from, qc_dtype dtype);
qc_array *array_of(const qc_device *device, qc_tensor values);
/* Runs a call on the reference, and returns one output. */
qc_tensor reference_output(qc_call *call, const char *output);

/* Descriptions of random layers with a bias. */
qc_call dense_description(int64_t n, int64_t k);
qc_call orbit_description(int64_t n, int64_t k, int64_t bits);
qc_call gptq_description(int64_t n, int64_t k, int64_t group_size, bool act_order);
qc_call dashq_description(int64_t n, int64_t k, int64_t group_size);
qc_rotation rotation_of(const qc_call *orbit);

qc_module *add_layer(const world *self, const char *name, qc_call description);
/* An engine's layer with the weights of an OrbitQuant one. */
qc_module *add_engine_layer(qc_engine *engine, const char *name, const qc_call *orbit);

/* A call of `op` with the description's parameters and tensors of these names, up to a NULL. */
qc_call call_with(const qc_call *description, const char *format, const char *op, ...);

/* Expected values, from the reference's operations alone. */
qc_tensor native_weights(const qc_call *orbit);
/* quantize_activation, already run. */
qc_call activation_call(const qc_call *orbit, qc_tensor x);
qc_tensor w4a4_product(const qc_call *orbit, qc_tensor x, bool int8);
qc_tensor dense_product(qc_tensor x, qc_tensor weight, const qc_tensor *bias);

/* Both leave the result in host memory; `trace` may be NULL. */
qc_status try_forward(qc_module *module, const qc_array *x, qc_tensor *y, qc_trace *trace);
qc_tensor forward(qc_module *module, qc_tensor x, qc_trace *trace);

bool same_bits(qc_tensor a, qc_tensor b);
/* |a - b| / |b|. */
double distance(qc_tensor a, qc_tensor b);

#define ASSERT_REFUSED(expression, status, text)                                                   \
    do {                                                                                           \
        ASSERT_STATUS(expression, status);                                                         \
        ASSERT_CONTAINS(error.message, text);                                                      \
    } while (0)

#define ASSERT_SAME(a, b) ck_assert_msg(same_bits(a, b), "%s differs from %s", #a, #b)

#endif
