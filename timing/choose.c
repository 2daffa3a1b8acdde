/* Settling what the caller left open, by asking the kernels what they take. */
#include "base/status.h"
#include "base/text.h"
#include "timing/workload.h"
#include "verify/family.h"

#include <inttypes.h>

enum {
    USUAL_BITS = 4,
    USUAL_GROUP_SIZE = 128,
    MAX_BITS = 8
};

/* Keeps the products of two sides, in bits, far from overflow. */
static const int64_t MAX_SIDE = INT64_C(1) << 24;

static const qc_shape HOST_PRODUCTS[] = {{1, 4096, 4096}, {16, 4096, 4096}, {512, 4096, 4096}};
static const qc_shape DEVICE_PRODUCTS[] = {
    {1, 4096, 4096}, {16, 4096, 4096}, {64, 4096, 4096}, {256, 4096, 4096}, {4096, 4096, 4096}};
static const qc_shape HOST_MATRIX = {4096, 4096, 4096};
static const qc_shape DEVICE_MATRIX = {8192, 8192, 8192};

/* The most usual first. */
static const char *const PRODUCTS[] = {"linear_int8", "gemm",    "linear",     "gemm_int8",
                                       "gemm_lut",    "exllama", "gemm_packed"};

typedef struct search {
    const qc_backend *backend;
    const qc_device *device;
    const qc_bench_options *options;
    bool planned;     /* some call was well-formed */
    qc_status status; /* why the first that was not, was not */
    qc_error reason;
} search;

static size_t product_rank(const char *op) {
    size_t rank = 0;
    while (rank < LENGTH(PRODUCTS) && strcmp(PRODUCTS[rank], op) != 0) {
        rank++;
    }
    return rank;
}

static void default_shapes(const qc_device *device, const char *op, qc_bench_options *options) {
    if (options->shape_count > 0) {
        return;
    }
    if (product_rank(op) == LENGTH(PRODUCTS)) {
        options->shapes = device->is_host ? &HOST_MATRIX : &DEVICE_MATRIX;
        options->shape_count = 1;
    } else {
        options->shapes = device->is_host ? HOST_PRODUCTS : DEVICE_PRODUCTS;
        options->shape_count = device->is_host ? LENGTH(HOST_PRODUCTS) : LENGTH(DEVICE_PRODUCTS);
    }
}

static int32_t usual_bits(const qc_contract *contract) {
    if (contract->bits == 0 || (contract->bits & QC_BIT(USUAL_BITS))) {
        return USUAL_BITS;
    }
    return __builtin_ctz(contract->bits);
}

static int64_t usual_group_size(const qc_contract *contract) {
    for (int i = 0; i < QC_MAX_GROUP_SIZES && contract->group_sizes[i]; i++) {
        if (contract->group_sizes[i] == USUAL_GROUP_SIZE) {
            return USUAL_GROUP_SIZE;
        }
    }
    return contract->group_sizes[0] ? contract->group_sizes[0] : USUAL_GROUP_SIZE;
}

static bool takes_a_shape(search *s, const qc_kernel *kernel, const workload *w) {
    qc_bench_options options = *s->options;
    default_shapes(s->device, w->op, &options);
    for (size_t i = 0; i < options.shape_count; i++) {
        qc_call call;
        qc_error *reason = s->status == QC_OK ? &s->reason : NULL;
        qc_status status = workload_plan(w, options.shapes[i], &call, reason);
        s->status = s->status == QC_OK ? status : s->status;
        s->planned |= status == QC_OK;
        /* An operation may have no parameter for its width. */
        bool as_asked = status == QC_OK && (call.bits == 0 || call.bits == w->bits);
        if (as_asked && qc_kernel_takes(kernel, &call)) {
            return true;
        }
    }
    return false;
}

static bool try_kernel(search *s, const qc_kernel *kernel, qc_dtype dtype, workload *w) {
    const qc_bench_options *options = s->options;
    const qc_contract *contract = &kernel->contract;
    if (options->act_order && contract->act_order == QC_NEVER) {
        return false;
    }
    *w = (workload){
        .format = options->format ? options->format : kernel->format,
        .op = kernel->op,
        .bits = options->bits ? options->bits : usual_bits(contract),
        .group_size = options->group_size ? options->group_size : usual_group_size(contract),
        .dtype = dtype,
        .act_order = options->act_order || contract->act_order == QC_ALWAYS,
        .seed = options->seed,
        .contract = *contract,
    };
    return takes_a_shape(s, kernel, w);
}

/* Lower is more usual: products before the rest, then gptq, then the order of the types. */
static size_t unusualness(const qc_kernel *kernel, size_t dtype_rank) {
    size_t rank = product_rank(kernel->op);
    const char *family = family_of(kernel->format);
    return (rank == LENGTH(PRODUCTS)) * 1000U + (strcmp(family, "gptq") != 0) * 100U +
           (strcmp(family, "dense") == 0) * 100U + dtype_rank * 10 + rank;
}

static bool is_asked_for(const qc_bench_options *options, const qc_kernel *kernel) {
    return (!options->op || strcmp(options->op, kernel->op) == 0) &&
           (!options->format || same_family(options->format, kernel->format));
}

static qc_dtype dtype_at(const search *s, const qc_kernel *kernel, size_t rank) {
    static const qc_dtype host[] = {QC_F32, QC_F16, QC_BF16};
    static const qc_dtype device[] = {QC_F16, QC_BF16, QC_F32};
    static const qc_dtype diffusion[] = {QC_BF16, QC_F16, QC_F32};
    if (s->options->dtype != QC_NONE) {
        return rank == 0 ? s->options->dtype : QC_NONE;
    }
    if (rank >= LENGTH(host)) {
        return QC_NONE;
    }
    if (s->device->is_host) {
        return host[rank];
    }
    return strcmp(kernel->format, "orbit") == 0 ? diffusion[rank] : device[rank];
}

static bool find_most_usual(search *s, workload *chosen) {
    size_t best = SIZE_MAX;
    for (size_t row = 0; row < s->backend->kernel_count; row++) {
        const qc_kernel *kernel = &s->backend->kernels[row];
        if (!is_asked_for(s->options, kernel)) {
            continue;
        }
        for (size_t rank = 0; dtype_at(s, kernel, rank) != QC_NONE; rank++) {
            workload w;
            if (unusualness(kernel, rank) < best &&
                try_kernel(s, kernel, dtype_at(s, kernel, rank), &w)) {
                best = unusualness(kernel, rank);
                *chosen = w;
            }
        }
    }
    return best != SIZE_MAX;
}

/* Without a format, the name need only be one that some format has. */
static qc_status check_op(const qc_bench_options *options, qc_error *error) {
    const qc_op_info *op = NULL;
    if (options->format) {
        TRY(qc_op_find(options->format, options->op, &op, error));
    }
    for (size_t i = 0; !op && qc_format_at(i); i++) {
        (void)qc_op_find(qc_format_at(i)->name, options->op, &op, NULL);
    }
    if (!op) {
        return QC_FAIL(error, QC_ERROR_VALUE,
                       "no format has the operation '%s'; name a format too, to see its operations",
                       escaped(options->op).text);
    }
    if (op->kind == QC_OP_SETUP) {
        return QC_FAIL(error, QC_ERROR_UNSUPPORTED,
                       "%s is a set-up operation, which is not timed; choose another", op->name);
    }
    return QC_OK;
}

static qc_status check_options(const qc_bench_options *options, qc_error *error) {
    const qc_format_info *format = NULL;
    if (options->format) {
        TRY(qc_format_find(options->format, &format, error));
    }
    if (options->op) {
        TRY(check_op(options, error));
    }
    if (options->bits < 0 || options->bits > MAX_BITS || options->group_size < -1) {
        return QC_FAIL(error, QC_ERROR_VALUE,
                       "bits must be 1 to 8, and the group size positive or -1");
    }
    for (size_t i = 0; i < options->shape_count; i++) {
        qc_shape s = options->shapes[i];
        if (s.m < 1 || s.n < 1 || s.k < 1 || s.m > MAX_SIDE || s.n > MAX_SIDE || s.k > MAX_SIDE) {
            return QC_FAIL(error, QC_ERROR_SHAPE,
                           "cannot time %" PRId64 ",%" PRId64 ",%" PRId64
                           ": M, N and K must each be 1 to %" PRId64,
                           s.m, s.n, s.k, MAX_SIDE);
        }
    }
    return QC_OK;
}

qc_status workload_choose(const qc_backend *backend, const qc_device *device,
                          qc_bench_options *options, workload *chosen, qc_error *error) {
    TRY(check_options(options, error));
    search s = {.backend = backend, .device = device, .options = options};
    if (find_most_usual(&s, chosen)) {
        default_shapes(device, chosen->op, options);
        return QC_OK;
    }
    if (!s.planned && s.status != QC_OK) {
        return QC_FAIL(error, s.status, "%.900s; choose another shape or other options",
                       s.reason.message);
    }
    return QC_FAIL(error, QC_ERROR_UNSUPPORTED,
                   "%s takes none of these shapes with this format, operation, width, group size "
                   "and type; verify lists what it covers",
                   escaped(backend->name).text);
}
