#include "studies/usual_rules.h"

#include "base/random.h"
#include "base/status.h"
#include "base/tensor.h"
#include "formats/call.h"

#include <quantcheck/ops.h>

enum {
    N = 256,
    K = 4096,
    BLOCK_ROWS = 128
};
static const int64_t row_counts[] = {1, 16, 64};

const char *const usual_rule_names[] = {"ggml: normalised squared error 5e-4",
                                        "vLLM: mean relative error 0.04", "`allclose` at 1e-2",
                                        "PyTorch's `assert_close`"};

bool usual_rules_apply(const specimen *s) {
    const qc_op_info *quantize = NULL;
    return format_is_groupwise(format_find(s->kernel.format)) && !s->kernel.contract.activations &&
           qc_op_find(s->kernel.format, "quantize", &quantize, NULL) == QC_OK &&
           (strcmp(s->kernel.op, "gemm") == 0 || strcmp(s->kernel.op, "linear") == 0);
}

static void judge(const qc_tensor *actual, const qc_tensor *expected,
                  bool failed[USUAL_RULE_COUNT]) {
    static const double torch_tolerances[] = {
        [QC_F32] = 1.3e-6, [QC_F16] = 1e-3, [QC_BF16] = 1.6e-2};
    double torch_relative = torch_tolerances[actual->dtype];
    double squared_error = 0, squared_size = 0, total_error = 0, total_size = 0;
    for (int64_t i = 0; i < qc_tensor_count(expected); i++) {
        double size = fabs(tensor_value(expected, i));
        double gap = fabs(tensor_value(actual, i) - tensor_value(expected, i));
        squared_error += gap * gap;
        squared_size += size * size;
        total_error += gap;
        total_size += size;
        failed[2] |= !(gap <= 1e-2 + 1e-2 * size);
        failed[3] |= !(gap <= 1e-5 + torch_relative * size);
    }
    failed[0] |= !(squared_error / squared_size <= 5e-4);
    failed[1] |= !(total_error / total_size < 0.04);
}

static qc_status draw(qc_tensor *tensor, float deviation, rng *generator, qc_error *error) {
    TRY(qc_tensor_allocate(tensor, error));
    for (int64_t i = 0; i < qc_tensor_count(tensor); i++) {
        tensor_set_float(tensor, i, deviation * rng_gaussian(generator));
    }
    return QC_OK;
}

/* All that one layer allocates. */
typedef struct gaussian_layer {
    qc_tensor weight, bias, x;
    qc_call quantize, pack, product;
} gaussian_layer;

static void take_outputs(qc_call *to, const qc_call *from) {
    for (int i = 0; i < QC_MAX_OUTPUTS && from->outputs[i].name; i++) {
        qc_set_input(to, from->outputs[i].name, from->outputs[i].tensor);
    }
}

static qc_status start_call(const packed_layer *layer, const char *format, const char *op,
                            qc_call *call, qc_error *error) {
    const qc_op_info *info = NULL;
    TRY(qc_op_find(format, op, &info, error));
    *call = (qc_call){.format = format, .op = op};
    format_set_params(layer->format, &layer->layout.dims, info, call);
    return QC_OK;
}

static qc_status lay_out(const qc_kernel *kernel, packed_layer *layer, qc_error *error) {
    const weight_format *format = format_find(kernel->format);
    uint32_t widths = kernel->contract.bits ? kernel->contract.bits : format->widths;
    layer_dims dims = {.n = N,
                       .k = K,
                       .group_size = format_usual_group_size(format),
                       .block_rows = BLOCK_ROWS,
                       .bits = __builtin_ctz(widths),
                       .dtype = (qc_dtype)__builtin_ctz(kernel->contract.dtypes),
                       .has_zeros = true};
    for (int32_t i = 0; i < MAX_FORMAT_VARIANTS; i++) {
        const char *name = format->variants[i].format_name;
        dims.variant = name && strcmp(name, kernel->format) == 0 ? i : dims.variant;
    }
    return format_lay_out(format, &dims, layer, error);
}

/* Weights of variance 1 / K give outputs of variance 1, which the absolute tolerances presume. */
static qc_status make_layer(const qc_kernel *kernel, uint64_t seed, gaussian_layer *l,
                            qc_error *error) {
    packed_layer layer;
    TRY(lay_out(kernel, &layer, error));
    qc_dtype dtype = layer.layout.dims.dtype;
    rng generator = rng_seeded(seed, 0);
    l->weight = matrix_view(NULL, dtype, N, K);
    l->bias = vector_view(NULL, packed_layer_bias_dtype(&layer), N);
    l->x = matrix_view(NULL, dtype, row_counts[LENGTH(row_counts) - 1], K);
    TRY(draw(&l->weight, 1 / sqrtf(K), &generator, error));
    TRY(draw(&l->bias, 1, &generator, error));
    TRY(draw(&l->x, 1, &generator, error));

    TRY(start_call(&layer, kernel->format, "quantize", &l->quantize, error));
    TRY(start_call(&layer, kernel->format, kernel->op, &l->product, error));
    qc_set_input(&l->quantize, "weight", l->weight);
    if (format_find_product(layer.format, kernel->op)->has_bias) {
        qc_set_input(&l->product, "bias", l->bias);
    }
    TRY(qc_run(qc_reference(), &l->quantize, NULL, error));
    if (!tensor_present(qc_output(&l->quantize, "q"))) {
        take_outputs(&l->product, &l->quantize);
        return QC_OK;
    }
    TRY(start_call(&layer, kernel->format, "pack", &l->pack, error));
    qc_set_input(&l->pack, "q", *qc_output(&l->quantize, "q"));
    qc_set_input(&l->pack, "zeros", *qc_output(&l->quantize, "zeros"));
    TRY(qc_run(qc_reference(), &l->pack, NULL, error));
    take_outputs(&l->product, &l->pack);
    qc_set_input(&l->product, "scales", *qc_output(&l->quantize, "scales"));
    return QC_OK;
}

static qc_status try_rows(const qc_backend *backend, const gaussian_layer *l, int64_t m,
                          bool failed[USUAL_RULE_COUNT], qc_error *error) {
    qc_call expected = l->product;
    qc_set_input(&expected, "x", matrix_view(l->x.data, l->x.dtype, m, K));
    qc_call actual = expected;
    TRY(qc_run(qc_reference(), &expected, NULL, error));
    qc_status status = qc_run_kernel(backend, backend->kernels, NULL, &actual, NULL, error);
    if (status == QC_OK) {
        judge(qc_output(&actual, "y"), qc_output(&expected, "y"), failed);
    }
    qc_free_outputs(&actual);
    qc_free_outputs(&expected);
    return status;
}

qc_status apply_usual_rules(const specimen *s, const char *device, uint64_t seed,
                            bool failed[USUAL_RULE_COUNT], qc_error *error) {
    qc_kernel kernel = s->kernel;
    kernel.supports = NULL;
    qc_backend backend = {QC_ABI_VERSION, s->name, device, &kernel, 1};
    gaussian_layer layer = {0};
    qc_status status = make_layer(&kernel, seed, &layer, error);
    for (size_t i = 0; status == QC_OK && i < LENGTH(row_counts); i++) {
        status = try_rows(&backend, &layer, row_counts[i], failed, error);
    }
    qc_free_outputs(&layer.pack);
    qc_free_outputs(&layer.quantize);
    qc_tensor_free(&layer.x);
    qc_tensor_free(&layer.bias);
    qc_tensor_free(&layer.weight);
    return status;
}
