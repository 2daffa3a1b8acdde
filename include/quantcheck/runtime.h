/* Models and their layers. policy.h decides which kernels they run and what they keep, engine.h has
 * the W4A4 engine, and docs/runtime.md is the guide.
 *
 * Refusals. A call that fails names the module and the cause, and changes nothing: no setting,
 * cache, counter or allocation. Only the contents of qc_forward's `y` are then unspecified. To that
 * end a call builds its new state beside the old, so one that replaces something holds both.
 *
 * Threads. Different models share nothing. On one model, with its modules and engines:
 *  - qc_forward, qc_module_prepare, qc_engine_quantize, qc_engine_clear, and every function whose
 *    model, module or engine is const, may run concurrently. Calls on one layer take turns, and so
 *    do the layers of one engine, and exllama layers on one device.
 *  - Any other call needs the model to itself.
 *  - Concurrent calls may share `x`. Each needs a `y` and a scratch array of its own.
 *  - Calls then reach the backend and the device from several threads; ours allow that. */
#ifndef QUANTCHECK_RUNTIME_H
#define QUANTCHECK_RUNTIME_H

#include <quantcheck/array.h>
#include <quantcheck/ops.h>

QC_BEGIN_DECLS

enum {
    QC_MAX_MODULE_NAME = 1024, /* bytes */
    QC_MAX_HOOK_PARTS = 64     /* a hook and all its descendants */
};

typedef struct qc_model qc_model;
/* A node of a model's tree: a layer, a container of others, or both. It lives as long as the model,
 * also when its layer is replaced. */
typedef struct qc_module qc_module;

/* A named place where layers run. Zero is the default in every field. */
typedef struct qc_placement {
    const char *name;          /* any, such as "cuda:1"; by default the device's own */
    const qc_backend *backend; /* by default the reference, which also runs what a backend lacks */
    const qc_device *device;   /* by default the backend's; it must outlive the model */
    void *stream;
    int32_t threads; /* host threads; 0 means all */
} qc_placement;

/* `placement`, which may be NULL, is where layers run unless they are moved. */
QC_API qc_status qc_model_create(const qc_placement *placement, qc_model **model, qc_error *error);
/* Reads every layer and tensor of a checkpoint, at any path that qc_checkpoint_open takes, into
 * host memory. Nothing is on the device yet. The model takes the dtype of its largest unquantized
 * tensor. */
QC_API qc_status qc_model_load(const char *path, const qc_placement *placement, qc_model **model,
                               qc_error *error);
/* The same, with the `format` of qc_checkpoint_open_as. */
QC_API qc_status qc_model_load_as(const char *path, const char *format,
                                  const qc_placement *placement, qc_model **model, qc_error *error);
/* Writes a checkpoint into a folder that is absent or empty. A loaded model's other files are
 * copied from where it came from, which must be unchanged: QC_ERROR_IO. A layer whose kernel is
 * built (see policy.h) makes it QC_ERROR_STATE, and one that no file can express
 * QC_ERROR_UNSUPPORTED. No file can express an engine's layer, a row shard of an act-order layer, a
 * zero rule other than the format's, or orbit layers in different modes. Nor can it express an
 * orbit layer whose activation_bits is 0, or whose unquantized weight stands beside codes or
 * outside the debug modes. */
QC_API qc_status qc_model_save(const qc_model *model, const char *path, qc_error *error);
/* `model` may be NULL. */
QC_API void qc_model_free(qc_model *model);

QC_API qc_status qc_model_add_placement(qc_model *model, const qc_placement *placement,
                                        qc_error *error);

/* The type that the model computes in: f32, f16, bf16, or QC_NONE if nothing has said. */
QC_API qc_dtype qc_model_dtype(const qc_model *model);
QC_API qc_status qc_model_set_dtype(qc_model *model, qc_dtype dtype, qc_error *error);

/* A checkpoint's tensor that belongs to no layer, such as an embedding or a norm's weight, in host
 * memory. NULL if there is none of that name. */
QC_API const qc_tensor *qc_model_tensor(const qc_model *model, const char *name);

/* Adds a layer under a dotted name, with any containers that the name implies. Of `description` it
 * reads the format, the parameters and the inputs, which docs/runtime.md lists, and copies them
 * from host memory. `module` may be NULL. */
QC_API qc_status qc_model_add_layer(qc_model *model, const char *name, const qc_call *description,
                                    qc_module **module, qc_error *error);

/* The module of that dotted name, or NULL. The root's name is "". */
QC_API qc_module *qc_model_find(const qc_model *model, const char *name);
/* Walks the modules under `top`, parents first and siblings in the order they were added: begin
 * with `module` = `top`, and stop at NULL. */
QC_API qc_module *qc_module_next(const qc_module *module, const qc_module *top);

/* Pointers stay valid until the model is next changed. */
typedef struct qc_module_info {
    const char *name;
    const char *format; /* NULL for a container */
    int64_t in_features, out_features;
    const char *placement; /* where it runs, hooks considered */
    bool offloaded;        /* under an offloading hook or hint, its own or an ancestor's */
    size_t host_bytes;     /* of its tensors */
    int64_t calls;         /* of qc_forward */

    /* OrbitQuant. A width is 0, and the mode NULL, where the layer has none. */
    int32_t weight_bits, activation_bits;
    const char *runtime_mode;
    bool has_int8_cache, int8_cache_enabled;
    bool has_dequantized_cache, dequantized_cache_filled;
} qc_module_info;

QC_API qc_module_info qc_module_describe(const qc_module *module);

/* One of a layer's parameters. NULL if it has none of that name. */
QC_API const qc_param *qc_module_parameter(const qc_module *module, const char *name);
/* One of a layer's tensors in host memory. NULL if it has none of that name, or has released it. */
QC_API const qc_tensor *qc_module_tensor(const qc_module *module, const char *name);
/* Adds or replaces one, with a copy. What the layer had made of its old tensors is freed. */
QC_API qc_status qc_module_set_tensor(qc_module *module, const char *name, const qc_tensor *tensor,
                                      qc_error *error);

/* Moves a module, and all under it, to the placement of that name. What its layers hold at the old
 * one is freed. */
QC_API qc_status qc_module_move(qc_module *module, const char *placement, qc_error *error);

/* Frees what the layers under a module hold on their devices, caches included; their next calls
 * bring it back. A layer whose kernel is built has no other copy, and keeps its own. */
QC_API void qc_module_release(qc_module *module);

/* Sets `y` to the dtype and shape of a layer's result for `x`, whose data is not read. */
QC_API qc_status qc_module_output(const qc_module *module, const qc_tensor *x, qc_tensor *y,
                                  qc_error *error);

/* A layer brings its weights to the device at its first call, and again when x changes type. This
 * does it beforehand, for x of `dtype`. */
QC_API qc_status qc_module_prepare(qc_module *module, qc_dtype dtype, qc_error *error);

/* What a call did. */
typedef struct qc_trace {
    const char *op;       /* the product: "linear_int8", "gemm_packed", "gemm", ... */
    const char *format;   /* whose product that is; "dense" after dequantizing */
    qc_route route;       /* who ran it */
    size_t scratch_bytes; /* a scratch array this large would have held all temporaries */
} qc_trace;

/* y = x * W^T + bias, for x [..., K] of any rank; the result is complete on return. `y` must match
 * qc_module_output and not overlap `x`. Either may be on the host or on the layer's device.
 *
 * Temporaries are cut from `scratch`, an array on the layer's device; what does not fit is
 * allocated for the call. `scratch` and `trace` may be NULL. With enough scratch, a prepared layer
 * allocates nothing on the device, unless it misses in an engine's cache or dequantizes at every
 * call, as an unbuilt DASH-Q layer and an orbit layer without its dequantized cache do. */
QC_API qc_status qc_forward(qc_module *module, const qc_array *x, qc_array *y, qc_array *scratch,
                            qc_trace *trace, qc_error *error);

/* Says where a module and those under it run, and whether they offload. A hook offloads if
 * `offload` is set on it or on one of its direct children, and the first of these to name a device
 * decides. An offloading hook on its own, as qc_disable_dequantized_weight_cache installs, is a
 * hint. */
typedef struct qc_hook {
    bool offload;
    const char *execution_device; /* the name of a placement, or NULL */
    const struct qc_hook *children;
    size_t child_count;
} qc_hook;

/* Installs a copy of `hook`, or removes the module's hook if that is NULL. An offloaded layer keeps
 * its weights on the host, brings them to the device for each call, and keeps nothing there
 * afterwards. What it holds is freed now, but for a filled dequantized cache: that goes with the
 * next call, or with qc_disable_dequantized_weight_cache. */
QC_API qc_status qc_module_set_hook(qc_module *module, const qc_hook *hook, qc_error *error);
/* The module's own hook, or NULL. */
QC_API const qc_hook *qc_module_hook(const qc_module *module);

QC_END_DECLS
#endif
