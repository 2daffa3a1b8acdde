/* The kernel interface: all that a plug-in needs. The reference and our own backends fill the same
 * table. Nothing here needs the library at link time.
 *
 * Rules for every quantcheck header:
 *  - A product is y[m, n] = x[m, k] * W[n, k]^T. Tensors are row-major and little-endian.
 *  - A pointer may be NULL only where its description says so. `error` may always be NULL.
 *  - A function that fails returns the class of the failure and describes it in `error`.
 *  - The library never prints, exits or aborts. Calls on different objects may run concurrently.
 *  - It computes, and calls kernels, in the default floating-point mode, and returns in the
 *    caller's. A kernel that changes the mode, on any thread, must restore it. */
#ifndef QUANTCHECK_KERNEL_H
#define QUANTCHECK_KERNEL_H

#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#ifdef __cplusplus
#define QC_BEGIN_DECLS extern "C" {
#define QC_END_DECLS }
#else
#define QC_BEGIN_DECLS
#define QC_END_DECLS
#endif
#define QC_API __attribute__((visibility("default")))

QC_BEGIN_DECLS

typedef enum qc_status {
    QC_OK = 0,
    QC_ERROR_SHAPE,
    QC_ERROR_DTYPE,
    QC_ERROR_VALUE,
    QC_ERROR_STATE,
    QC_ERROR_MEMORY,
    QC_ERROR_IO,          /* the system refused to open, read or write */
    QC_ERROR_CORRUPT,     /* a file's contents break its format */
    QC_ERROR_UNSUPPORTED, /* well-formed, but not handled; from a kernel, it declines the call */
    QC_ERROR_UNAVAILABLE, /* a backend or device that cannot run on this machine */
    QC_ERROR_DEVICE,      /* a device fault; the process may be unable to use the device again */
    QC_ERROR_CANCELLED
} qc_status;

typedef struct qc_error {
    char message[1024];
} qc_error;

typedef enum qc_dtype {
    QC_NONE = 0, /* an absent tensor */
    QC_F64,
    QC_F32,
    QC_F16,
    QC_BF16,
    QC_I8,
    QC_U8,
    QC_I32,
    QC_I64,
    QC_E4M3, /* an 8-bit float up to 448, with no infinity; 0x7f and 0xff are NaN */
    QC_E8M0  /* byte b is 2^(b - 127), and 255 is NaN */
} qc_dtype;

enum {
    QC_MAX_RANK = 8,
    QC_MAX_PARAMS = 8,
    QC_MAX_INPUTS = 16,
    QC_MAX_OUTPUTS = 6,
    QC_MAX_GROUP_SIZES = 8,
    QC_MAX_BLOCK_HEIGHTS = 4
};

/* A view; it does not own `data`. */
typedef struct qc_tensor {
    void *data;
    qc_dtype dtype;
    int32_t rank;
    int64_t shape[QC_MAX_RANK];
    int64_t row_stride; /* elements between rows; 0 if contiguous. Only a product's x has one */
    /* All 0, except in a call that the checker makes of a kernel that declares `views`. */
    int64_t strides[QC_MAX_RANK];
} qc_tensor;

/* Elements from one index of the axis to the next, in a tensor of any layout. */
static inline int64_t qc_stride(const qc_tensor *tensor, int32_t axis) {
    if (tensor->strides[axis]) {
        return tensor->strides[axis];
    }
    int64_t stride = 1;
    for (int32_t later = tensor->rank - 1; later > axis; later--) {
        bool padded = later == tensor->rank - 1 && tensor->row_stride;
        stride *= padded ? tensor->row_stride : tensor->shape[later];
    }
    return stride;
}

typedef struct qc_argument {
    const char *name;
    qc_tensor tensor;
} qc_argument;

typedef enum qc_param_kind {
    QC_PARAM_INT,
    QC_PARAM_BOOL,
    QC_PARAM_REAL,
    QC_PARAM_TEXT
} qc_param_kind;

typedef struct qc_param {
    const char *name;
    qc_param_kind kind;
    int64_t integer; /* also holds a bool */
    double real;
    const char *text;
} qc_param;

typedef struct qc_device qc_device; /* see device.h */

/* One operation on named tensors; docs/operations.md lists the names. Each array ends at its first
 * NULL name, or when full. A kernel sees only calls that qc_plan has accepted: shapes agree, every
 * parameter is present, and indices such as g_idx are in range. */
typedef struct qc_call {
    const char *format;
    const char *op;
    qc_param params[QC_MAX_PARAMS];
    qc_argument inputs[QC_MAX_INPUTS];
    qc_argument outputs[QC_MAX_OUTPUTS];

    /* Derived by qc_plan; 0 where the operation has none. */
    int64_t m, n, k;
    int64_t group_size; /* never -1: one group is k */
    int32_t bits;
    qc_dtype dtype; /* of x, or else of the dense weight or output */

    /* Where it runs. Every tensor's data, and the workspace, are memory of this device. */
    const qc_device *device;
    void *stream;    /* a cudaStream_t on CUDA: queue all work on it, and do not wait for it */
    int32_t threads; /* host threads to use; 0 means all */
    void *workspace; /* as many bytes as workspace_bytes asked for, aligned to 256 */
    /* NULL, or a flag in device memory. A kernel that cannot return QC_ERROR_VALUE for data that
     * the format refuses, because it runs asynchronously, writes 1 here instead. */
    int32_t *refused;
    void *context; /* the kernel's own `context` */
    void *state;   /* what `prepare` made */

    int64_t experts; /* derived by qc_plan: E in `gemm_experts`, and otherwise 0 */

    uint64_t reserved[15]; /* zeros; see QC_ABI_VERSION */
} qc_call;

typedef enum qc_choice {
    QC_EITHER = 0,
    QC_NEVER,
    QC_ALWAYS
} qc_choice;

#define QC_BIT(value) (1u << (value))

/* Facts about a kernel. Zero is the default in every field. */
typedef struct qc_contract {
    uint32_t bits;          /* QC_BIT(4) | QC_BIT(8); by default every width of the format */
    uint32_t dtypes;        /* of x: QC_BIT(QC_F16); by default every type of the operation */
    qc_dtype scale_dtype;   /* of scales and bias; by default x's, unless the format fixes it */
    qc_dtype accumulate;    /* the narrowest type that holds a partial sum; by default f32 */
    uint32_t alignment;     /* bytes, of every tensor; by default 16. 1 means the element's own */
    const char *zero_rule;  /* GPTQ; by default the format's */
    const char *scale_rule; /* of a quantizer; by default the format's */
    int64_t group_sizes[QC_MAX_GROUP_SIZES]; /* up to a 0; -1 is one group; by default any */
    qc_choice symmetric;                     /* every zero point is 2^(bits-1) */
    qc_choice act_order;
    qc_choice bias;
    bool nondeterministic; /* equal calls may give different bits */
    bool strided;          /* honours x's row_stride */
    bool zeroed_workspace; /* needs zeros in the workspace */
    bool unpacked_codes;   /* wants the layer as plain arrays too, to pack it its own way */
    bool owns_weights;     /* after `prepare`, `run` never reads the data of a weight tensor */
    /* Takes every zero rule, scale rule and scale type, and matches the reference bit for bit on
     * whatever is not a floating-point sum, W4A4's quantizer and epilogue included. */
    bool complete;
    /* Honours qc_stride for every input and output. It may decline a view or fail on it. */
    bool views;
    /* A row of the output has the same bits whatever the other rows are, and however many. */
    bool batch_invariant;

    const char *quant_type; /* nf4: "nf4" by default, or "fp4" */
    /* fp8: the rows of W that share a scale, up to a 0; -1 is all; by default any. `group_sizes`
     * gives block_k. */
    int32_t block_n[QC_MAX_BLOCK_HEIGHTS];
    /* The least and the greatest exponent of a block scale. Two zeros stand for every scale that
     * keeps W finite and normal in x's type. */
    int32_t scale_range[2];
    int32_t scale_spread; /* the most binades between the scales of one row of W; by default any */
    bool f32_scales;      /* scales are never narrowed to x's type */

    /* These describe a kernel that quantizes x, or takes it quantized. */
    bool may_skip;           /* on some shapes it leaves x as it is */
    bool approximate;        /* its quantizer's division is not correctly rounded */
    const char *activations; /* "int8/32", "e4m3/128", "q8_k", ...; docs/activations.md has all */
    const char *quantizes;   /* "dynamic" by default, or "static" with a given scale */
    const char *ties;        /* "either" by default, "even" or "away" */
    float divisor;           /* x's scale is its maximum over this; by default the largest code */
    qc_dtype x_scale_dtype;  /* in which that scale is computed or kept; by default f32 */
    /* The significant bits of the narrowest running sum, and how many consecutive terms it takes
     * before f32 does. By default 14 and all of them if both operands are FP8; otherwise 24. */
    int32_t sum_bits, sum_span;

    const char *experts;      /* the routing of `gemm_experts`: "counts", "masked" or "top-k" */
    int32_t expert_alignment; /* with "counts", each expert's rows start at a multiple of this */
    bool unrouted_slots;      /* with "top-k", an expert id may be -1, for no expert */

    uint64_t reserved[12]; /* zeros; see QC_ABI_VERSION */
} qc_contract;

/* One operation of one format. Only `format`, `op` and `run` are required. */
typedef struct qc_kernel {
    const char *format;
    const char *op;
    qc_contract contract;
    /* False declines the call. It must not read any tensor's data. */
    bool (*supports)(const qc_call *call);
    /* Called once for each set of weights, and may wait for the stream. The state then serves any
     * m, so the data of x and of the outputs may be NULL here. */
    qc_status (*prepare)(const qc_call *call, void **state, qc_error *error);
    size_t (*workspace_bytes)(const qc_call *call);
    /* Writes every element of every output whose data is not NULL, and returns QC_OK. */
    qc_status (*run)(const qc_call *call, qc_error *error);
    void (*release)(void *state);
    /* A static name for the code that `run` would use, for reports: "gemv", "avx2". */
    const char *(*path)(const qc_call *call);
    void *context;

    uint64_t reserved[8]; /* zeros; see QC_ABI_VERSION */
} qc_kernel;

/* A later release gives new members the room of `reserved`, and zero as their default. So a plug-in
 * that was built for this version keeps working with it. */
#define QC_ABI_VERSION 2

typedef struct qc_backend {
    uint32_t abi_version; /* QC_ABI_VERSION */
    const char *name;
    const char *device; /* "cpu" or "cuda" */
    const qc_kernel *kernels;
    size_t kernel_count;
} qc_backend;

/* A plug-in defines this function. The table must outlive every call. */
QC_API const qc_backend *qc_plugin(void);

#ifdef __clang_analyzer__
/* Planning has checked the required tensors. An analyzer that saw the body would take each for
 * absent. */
const qc_tensor *qc_find_tensor(const qc_argument *list, int size, const char *name);
#else
static inline const qc_tensor *qc_find_tensor(const qc_argument *list, int size, const char *name) {
    for (int i = 0; i < size && list[i].name; i++) {
        if (strcmp(list[i].name, name) == 0 && list[i].tensor.dtype != QC_NONE) {
            return &list[i].tensor;
        }
    }
    static const qc_tensor absent = {NULL, QC_NONE, 0, {0}, 0, {0}};
    return &absent;
}
#endif

/* Never NULL: an absent tensor has dtype QC_NONE and NULL data. */
static inline const qc_tensor *qc_input(const qc_call *call, const char *name) {
    return qc_find_tensor(call->inputs, QC_MAX_INPUTS, name);
}

static inline const qc_tensor *qc_output(const qc_call *call, const char *name) {
    return qc_find_tensor(call->outputs, QC_MAX_OUTPUTS, name);
}

/* Never NULL: an absent parameter has a NULL name, the value 0 and the text "". */
static inline const qc_param *qc_parameter(const qc_call *call, const char *name) {
    for (int i = 0; i < QC_MAX_PARAMS && call->params[i].name; i++) {
        if (strcmp(call->params[i].name, name) == 0) {
            return &call->params[i];
        }
    }
    static const qc_param absent = {NULL, QC_PARAM_INT, 0, 0.0, ""};
    return &absent;
}

__attribute__((format(printf, 2, 3))) static inline void qc_describe(qc_error *error,
                                                                     const char *format, ...) {
    if (error) {
        va_list arguments;
        va_start(arguments, format);
        vsnprintf(error->message, sizeof error->message, format, arguments);
        va_end(arguments);
    }
}

/* return QC_FAIL(error, QC_ERROR_SHAPE, "k is %d", k); */
#define QC_FAIL(error, status, ...) (qc_describe(error, __VA_ARGS__), (status))

QC_END_DECLS
#endif
