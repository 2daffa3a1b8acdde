#include "timing/choose.h"

#include "base/status.h"
#include "base/text.h"
#include "dispatch/usual.h"
#include "formats/activations.h"
#include "formats/format.h"
#include "verify/experts/experts.h"
#include "verify/family.h"

#include <inttypes.h>

enum {
    USUAL_BITS = 4,
    USUAL_EXPERTS = 8,
    USUAL_TOP_K = 2,
    MAX_BITS = 8,
    DTYPE_COUNT = 3
};

/* Keeps the products of two sides, in bits, far from overflow. */
static const int64_t MAX_SIDE = INT64_C(1) << 24;

static const qc_shape HOST_PRODUCTS[] = {{1, 4096, 4096}, {16, 4096, 4096}, {512, 4096, 4096}};
static const qc_shape DEVICE_PRODUCTS[] = {
    {1, 4096, 4096}, {16, 4096, 4096}, {64, 4096, 4096}, {256, 4096, 4096}, {4096, 4096, 4096}};
static const qc_shape HOST_MATRIX = {4096, 4096, 4096};
static const qc_shape DEVICE_MATRIX = {8192, 8192, 8192};

/* The most usual first. */
static const char *const PRODUCTS[] = {"linear_int8", "gemm",           "linear",
                                       "gemm_int8",   "gemm_lut",       "exllama",
                                       "gemm_packed", "gemm_quantized", EXPERTS_OP};

typedef struct kernel_search {
    subject *subject;
    const qc_device *device;
    const qc_bench_options *options;
    bool trusts_contract; /* `supports` is not asked */
    bool planned;         /* some call was well-formed */
    qc_status status;     /* why the first that was not, was not */
    qc_error reason;
} kernel_search;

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

static int32_t usual_bits(const qc_kernel *kernel) {
    uint32_t widths =
        kernel->contract.bits ? kernel->contract.bits : format_find(kernel->format)->widths;
    return widths == 0 || (widths & QC_BIT(USUAL_BITS)) ? USUAL_BITS : __builtin_ctz(widths);
}

static int64_t usual_group_size(const qc_kernel *kernel) {
    const int64_t *declared = kernel->contract.group_sizes;
    int64_t usual = format_usual_group_size(format_find(kernel->format));
    for (int i = 0; i < QC_MAX_GROUP_SIZES && declared[i]; i++) {
        if (declared[i] == usual) {
            return usual;
        }
    }
    return declared[0] ? declared[0] : usual;
}

static bool takes_call(const kernel_search *s, size_t row, const qc_call *call) {
    if (!s->trusts_contract) {
        return subject_takes(s->subject, row, call);
    }
    qc_kernel promised = subject_backend(s->subject)->kernels[row];
    promised.supports = NULL;
    return qc_kernel_takes(&promised, call);
}

static bool takes_a_shape(kernel_search *s, size_t row, const bench_settings *settings) {
    qc_bench_options options = *s->options;
    default_shapes(s->device, settings->op, &options);
    for (size_t i = 0; i < options.shape_count; i++) {
        timed_case timed;
        qc_error *reason = s->status == QC_OK ? &s->reason : NULL;
        qc_status status =
            timed_case_find(s->subject, row, settings, options.shapes[i], &timed, reason);
        if (s->status == QC_OK && status != QC_ERROR_UNSUPPORTED) {
            s->status = status;
        }
        s->planned |= status == QC_OK;
        /* An operation may have no parameter for its width. */
        bool as_asked =
            status == QC_OK && (timed.call.bits == 0 || timed.call.bits == settings->bits);
        if (as_asked && takes_call(s, row, &timed.call)) {
            return true;
        }
    }
    return false;
}

static int32_t expert_count_for(const qc_bench_options *options, const qc_kernel *kernel) {
    if (strcmp(kernel->op, EXPERTS_OP) != 0) {
        return 0;
    }
    return options->expert_count ? options->expert_count
                                 : (int32_t)max_i64(USUAL_EXPERTS, options->top_k);
}

static int32_t top_k_for(const qc_bench_options *options, const qc_kernel *kernel) {
    if (options->top_k || routing_named(kernel->contract.experts) != ROUTING_TOP_K) {
        return options->top_k;
    }
    return (int32_t)min_i64(USUAL_TOP_K, expert_count_for(options, kernel));
}

static bench_settings settings_for(const qc_bench_options *options, const qc_kernel *kernel,
                                   qc_dtype dtype) {
    const qc_contract *contract = &kernel->contract;
    return (bench_settings){
        .format = options->format ? options->format : kernel->format,
        .op = kernel->op,
        .bits = options->bits ? options->bits : usual_bits(kernel),
        .group_size = options->group_size ? options->group_size : usual_group_size(kernel),
        .dtype = dtype,
        .act_order = options->act_order || contract->act_order == QC_ALWAYS,
        .expert_count = expert_count_for(options, kernel),
        .top_k = top_k_for(options, kernel),
        .activations = options->activations,
    };
}

/* Lower is more usual: by family, then by type, then by operation. */
static size_t unusualness(const qc_kernel *kernel, size_t dtype_rank) {
    size_t rank = product_rank(kernel->op);
    size_t rarity = (size_t)family_rarity(family_of(kernel->format));
    return rarity * 100 + dtype_rank * 10 + rank;
}

static bool is_asked_for(const qc_bench_options *options, const qc_kernel *kernel) {
    return (!options->op || strcmp(options->op, kernel->op) == 0) &&
           (!options->format || same_family(options->format, kernel->format));
}

static qc_dtype dtype_at(const kernel_search *s, const qc_kernel *kernel, size_t rank) {
    if (s->options->dtype != QC_NONE) {
        return rank == 0 ? s->options->dtype : QC_NONE;
    }
    if (rank >= DTYPE_COUNT) {
        return QC_NONE;
    }
    qc_dtype served = family_serving_dtype(family_of(kernel->format));
    const qc_dtype host[DTYPE_COUNT] = {QC_F32, QC_F16, QC_BF16};
    const qc_dtype device[DTYPE_COUNT] = {served, served == QC_F16 ? QC_BF16 : QC_F16, QC_F32};
    return s->device->is_host ? host[rank] : device[rank];
}

static bool is_a_product(const qc_kernel *kernel) {
    return product_rank(kernel->op) < LENGTH(PRODUCTS);
}

static bool offers_a_product(const qc_backend *backend, const qc_bench_options *options) {
    for (size_t row = 0; row < backend->kernel_count; row++) {
        if (is_asked_for(options, &backend->kernels[row]) && is_a_product(&backend->kernels[row])) {
            return true;
        }
    }
    return false;
}

/* Another operation must not stand in for a product that does not take the shapes. */
static bool find_most_usual(kernel_search *s, bench_settings *chosen, size_t *chosen_row) {
    const qc_backend *backend = subject_backend(s->subject);
    bool only_products = offers_a_product(backend, s->options);
    size_t best = SIZE_MAX;
    for (size_t row = 0; row < backend->kernel_count; row++) {
        const qc_kernel *kernel = &backend->kernels[row];
        if (!is_asked_for(s->options, kernel) || (only_products && !is_a_product(kernel))) {
            continue;
        }
        for (size_t rank = 0; dtype_at(s, kernel, rank) != QC_NONE; rank++) {
            bench_settings settings = settings_for(s->options, kernel, dtype_at(s, kernel, rank));
            if (unusualness(kernel, rank) < best && takes_a_shape(s, row, &settings)) {
                best = unusualness(kernel, rank);
                *chosen = settings;
                *chosen_row = row;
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
    if (options->activations) {
        TRY(activation_scheme_parse(options->activations, &(activation_scheme){0}, error));
    }
    TRY(validate_expert_options(options->op, options->expert_count, options->top_k, error));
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

qc_status choose_settings(subject *tested, const qc_device *device, qc_bench_options *options,
                          bench_settings *chosen, size_t *row, qc_error *error) {
    TRY(check_options(options, error));
    kernel_search s = {.subject = tested, .device = device, .options = options};
    bool found = find_most_usual(&s, chosen, row);
    if (!found && options->shape_count > 0) {
        s.trusts_contract = true;
        found = find_most_usual(&s, chosen, row);
    }
    if (found) {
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
                   escaped(subject_backend(tested)->name).text);
}
