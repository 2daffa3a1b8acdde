/* Running the formats' operations on a backend. docs/operations.md lists them.
 *
 *     qc_call call = {.format = "sym4", .op = "quantize"};
 *     qc_set_int(&call, "group_size", 128);
 *     qc_set_input(&call, "weight", weight);
 *     if (qc_run(qc_reference(), &call, NULL, &error) == QC_OK) {
 *         use(qc_output(&call, "q_weight"), qc_output(&call, "scales"));
 *         qc_free_outputs(&call);
 *     } */
#ifndef QUANTCHECK_OPS_H
#define QUANTCHECK_OPS_H

#include <quantcheck/base.h>
#include <quantcheck/device.h>

QC_BEGIN_DECLS

typedef enum qc_op_kind {
    QC_OP_SETUP, /* runs once for a width; backends leave it to the reference */
    QC_OP_EXACT, /* has one right answer */
    QC_OP_SUM    /* a floating-point sum, whose order a fast kernel may choose */
} qc_op_kind;

enum {
    QC_ARG_OPTIONAL = 1, /* an input that may be absent; an output whose data may be NULL */
    QC_ARG_WEIGHT = 2,   /* fixed by `prepare`; other inputs change with each call */
    QC_ARG_SCRATCH = 4   /* an input that the kernel may overwrite */
};

typedef struct qc_argument_info {
    const char *name;
    uint32_t flags;
} qc_argument_info;

typedef struct qc_param_info {
    qc_param value; /* the name, the kind and, unless required, the default */
    bool required;
} qc_param_info;

/* Each array ends at its first NULL name, or when full. */
typedef struct qc_op_info {
    const char *name;
    qc_op_kind kind;
    qc_param_info params[QC_MAX_PARAMS];
    qc_argument_info inputs[QC_MAX_INPUTS];
    qc_argument_info outputs[QC_MAX_OUTPUTS];
} qc_op_info;

typedef struct qc_format_info {
    const char *name;
    const char *family;    /* whose operations it uses: "gptq" for "gptq_v2", else its own name */
    const char *zero_rule; /* the default, if the format has zero rules; else NULL */
    uint32_t bits;         /* QC_BIT of each code width */
    qc_dtype scale_dtype;  /* the type of the scales, if the format fixes it; else QC_NONE */
    bool groupwise;        /* W is a code's value, scaled by blocks */
    bool has_zero_points;  /* a layer may store its own; otherwise it is always symmetric */
    bool usually_f32;      /* a product gets another type of x only if its contract asks for it */
} qc_format_info;

/* Enumeration ends with NULL. */
QC_API const qc_format_info *qc_format_at(size_t index);
QC_API const qc_op_info *qc_op_at(const char *format, size_t index);
QC_API const char *qc_backend_name_at(size_t index);

/* An unknown name is QC_ERROR_VALUE, and the message lists the known ones. */
QC_API qc_status qc_format_find(const char *name, const qc_format_info **format, qc_error *error);
QC_API qc_status qc_op_find(const char *format, const char *name, const qc_op_info **op,
                            qc_error *error);

/* Each adds or replaces an entry. Names and text are not copied. */
QC_API void qc_set_int(qc_call *call, const char *name, int64_t value);
QC_API void qc_set_bool(qc_call *call, const char *name, bool value);
QC_API void qc_set_real(qc_call *call, const char *name, double value);
QC_API void qc_set_text(qc_call *call, const char *name, const char *value);
QC_API void qc_set_input(qc_call *call, const char *name, qc_tensor tensor);
/* After qc_plan: says where a planned output is to be written. */
QC_API void qc_set_output_data(qc_call *call, const char *name, void *data);

/* Validates names, parameters, dtypes and shapes, and reads no data (but for `shard`, whose shapes
 * depend on g_idx). It replaces `format` with its family, adds default parameters, fills the
 * derived fields, and lists the outputs in the order of qc_op_info with their dtypes and shapes and
 * NULL data. An output that this call does not produce has dtype QC_NONE. */
QC_API qc_status qc_plan(qc_call *call, qc_error *error);

/* Validates the small tables that kernels trust (g_idx, perm, signs, boundaries) of a planned call
 * in host memory. */
QC_API qc_status qc_check_tables(const qc_call *call, qc_error *error);

QC_API const qc_backend *qc_reference(void);
/* "reference", "blas", "x86" or "cuda". QC_ERROR_UNAVAILABLE says why it cannot run here. */
QC_API qc_status qc_backend_open(const char *name, const qc_backend **backend, qc_error *error);
/* Loads a plug-in into this process for good, and validates its table. */
QC_API qc_status qc_plugin_open(const char *path, const qc_backend **backend, qc_error *error);

/* Refuses a kernel whose contract makes no sense, or has a fact that does not apply to its own
 * operation. The checker asks less of a table, so that the rows of a format can share a contract.
 */
QC_API qc_status qc_kernel_check(const qc_kernel *kernel, qc_error *error);

/* Whether a kernel is for the planned call's operation, and its contract and `supports` admit the
 * call. It reads no data, so `symmetric` and `act_order` are left to the caller. */
QC_API bool qc_kernel_takes(const qc_kernel *kernel, const qc_call *call);
/* The backend's first kernel that takes the planned call, or NULL. */
QC_API const qc_kernel *qc_kernel_find(const qc_backend *backend, const qc_call *call);

/* Which code ran: "cuda" and "gemv". `path` is "" if the kernel names none. */
typedef struct qc_route {
    const char *backend;
    const char *path;
} qc_route;

/* Plans and runs a call in host memory, and allocates its outputs there, unless it fails. The
 * reference runs what the backend lacks, or has only under `symmetric`, `act_order` or
 * `unpacked_codes`; `route`, which may be NULL, tells. Of the placement only `threads` is read. */
QC_API qc_status qc_run(const qc_backend *backend, qc_call *call, qc_route *route, qc_error *error);
/* The same on one kernel, with no fallback: QC_ERROR_UNSUPPORTED if it declines, or the data
 * is outside its contract. `device` may be NULL for the backend's own. */
QC_API qc_status qc_run_kernel(const qc_backend *backend, const qc_kernel *kernel,
                               const qc_device *device, qc_call *call, qc_route *route,
                               qc_error *error);
QC_API void qc_free_outputs(qc_call *call);

/* An operation whose weights sit on a device in a kernel's own layout, ready for many calls. */
typedef struct qc_prepared qc_prepared;

/* `call` has the parameters, the weights in host memory, and the other inputs' dtypes and shapes
 * for any m. Nothing of it is referenced afterwards. All memory, on the device, comes from
 * `device`, which may be NULL for the backend's own. QC_ERROR_UNSUPPORTED if no kernel takes it,
 * with the weights held to `symmetric`, `act_order` and `unpacked_codes`. */
QC_API qc_status qc_prepare(const qc_backend *backend, const qc_device *device, const qc_call *call,
                            qc_prepared **prepared, qc_error *error);

/* Plans a call of the prepared operation. Beforehand `call` needs only the inputs that are not
 * weights, in device memory; a weight or a parameter other than qc_prepare's is QC_ERROR_VALUE.
 * Afterwards it needs the outputs' data, a workspace of
 * `*workspace_bytes` and, if wanted, `stream`, `threads` and `refused`. */
QC_API qc_status qc_prepared_plan(const qc_prepared *prepared, qc_call *call,
                                  size_t *workspace_bytes, qc_route *route, qc_error *error);
/* Queues that call. It allocates no device memory and does not wait, so it can be captured. On our
 * backends, threads may share `prepared` if each has a workspace of its own. Off the host, it
 * cannot check tables that are not weights, such as dequantize's g_idx: use qc_check_tables
 * beforehand. */
QC_API qc_status qc_prepared_run(const qc_prepared *prepared, const qc_call *call, qc_error *error);
/* The same for a planned product whose only input that is not a weight is x, on other memory of
 * the same shapes. It leaves `planned` as it is, so one plan serves many calls and threads. */
QC_API qc_status qc_prepared_multiply(const qc_prepared *prepared, const qc_call *planned, void *x,
                                      void *y, void *workspace, void *stream, qc_error *error);
/* `prepared` may be NULL. */
QC_API void qc_prepared_free(qc_prepared *prepared);

QC_END_DECLS
#endif
