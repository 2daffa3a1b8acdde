/* Runs one block of an OrbitQuant checkpoint in every runtime mode, and prints the device memory
 * that its layers hold and their distance from the dense model's. */
#include <quantcheck/engine.h>
#include <quantcheck/policy.h>

#include <math.h>
#include <stdlib.h>

enum {
    TOKENS = 16
};

static const char usage[] = "usage: runtime_modes QUANTIZED DENSE BLOCK [reference|blas|x86|cuda]\n"
                            "example:\n"
                            "  quantcheck quantize model model-orbit --format orbit\n"
                            "  runtime_modes model-orbit model model.layers.0\n";

static qc_error error;

static void require(qc_status status) {
    if (status != QC_OK) {
        char shown[sizeof error.message];
        fprintf(stderr, "runtime_modes: %s\n", qc_escape(error.message, shown, sizeof shown));
        exit(2);
    }
}

typedef struct comparison {
    qc_model *quantized, *dense;
    qc_module *block;
    const qc_device *device;
    qc_meter *meter;
} comparison;

/* The same pseudo-random tokens for every mode. */
static qc_array *make_input(const qc_device *device, int64_t width) {
    qc_tensor wide = {.dtype = QC_F32, .rank = 3, .shape = {1, TOKENS, width}};
    require(qc_tensor_allocate(&wide, &error));
    uint32_t state = 1;
    for (int64_t i = 0; i < TOKENS * width; i++) {
        state = state * 1664525 + 1013904223;
        ((float *)wide.data)[i] = (float)(state >> 8) * 0x1p-23f - 1;
    }
    qc_tensor narrow;
    qc_array *x = NULL;
    require(qc_tensor_convert(&wide, QC_BF16, &narrow, &error));
    require(qc_array_create(device, &narrow, &x, &error));
    qc_tensor_free(&narrow);
    qc_tensor_free(&wide);
    return x;
}

/* Returns the layer's result as f32 in host memory. */
static qc_tensor run_layer(qc_module *layer, const qc_array *x, qc_trace *trace) {
    qc_tensor shape;
    qc_tensor wide;
    qc_array *y = NULL;
    require(qc_module_output(layer, qc_array_tensor(x), &shape, &error));
    require(qc_array_create(NULL, &shape, &y, &error));
    require(qc_forward(layer, x, y, NULL, trace, &error));
    require(qc_tensor_convert(qc_array_tensor(y), QC_F32, &wide, &error));
    qc_array_free(y);
    return wide;
}

static qc_module *find_module(const qc_model *model, const char *name) {
    qc_module *module = qc_model_find(model, name);
    if (!module) {
        require(QC_FAIL(&error, QC_ERROR_VALUE,
                        "a checkpoint has no module \"%s\"; quantcheck inspect lists its layers",
                        name));
    }
    return module;
}

static bool is_rotated(const qc_module_info *info) {
    return info->runtime_mode || (info->format && strcmp(info->format, "w4a4") == 0);
}

/* Runs the block's rotated layers, and prints a row of the table. */
static void report(const comparison *run, const char *label) {
    double distance = 0;
    double length = 0;
    qc_trace trace = {0};
    qc_array *x = NULL;
    for (qc_module *layer = run->block; layer; layer = qc_module_next(layer, run->block)) {
        qc_module_info info = qc_module_describe(layer);
        if (!is_rotated(&info)) {
            continue;
        }
        if (!x || qc_array_tensor(x)->shape[2] != info.in_features) {
            qc_array_free(x);
            x = make_input(run->device, info.in_features);
        }
        qc_tensor y = run_layer(layer, x, &trace);
        qc_tensor truth = run_layer(find_module(run->dense, info.name), x, NULL);
        if (qc_tensor_count(&y) != qc_tensor_count(&truth)) {
            require(QC_FAIL(&error, QC_ERROR_SHAPE, "the checkpoints are of different models"));
        }
        for (int64_t i = 0; i < qc_tensor_count(&y); i++) {
            double expected = ((float *)truth.data)[i];
            distance += pow(((float *)y.data)[i] - expected, 2);
            length += expected * expected;
        }
        qc_tensor_free(&y);
        qc_tensor_free(&truth);
    }
    if (!x) {
        require(QC_FAIL(&error, QC_ERROR_VALUE,
                        "the block has no OrbitQuant layer; quantize with --format orbit"));
    }
    qc_array_free(x);
    printf("%-27s %-18s %-9s %11zu %8.2f%%", label, trace.op, trace.route.backend,
           qc_meter_read(run->meter).bytes, 100 * sqrt(distance / length));
    size_t used = 0;
    if (run->device->used_bytes) {
        require(run->device->used_bytes(run->device, &used, &error));
        printf(" %10.1f", (double)used / (1 << 20));
    }
    putchar('\n');
}

/* debug_no_quant multiplies by the rotated dense weight, which a quantized checkpoint lacks. */
static void give_unquantized_weights(const comparison *run) {
    for (qc_module *layer = run->block; layer; layer = qc_module_next(layer, run->block)) {
        qc_module_info info = qc_module_describe(layer);
        const qc_tensor *weight =
            is_rotated(&info) ? qc_module_tensor(find_module(run->dense, info.name), "weight")
                              : NULL;
        if (weight) {
            qc_tensor wide;
            require(qc_tensor_convert(weight, QC_F32, &wide, &error));
            qc_call rotate = {.format = "orbit", .op = "rotate"};
            qc_set_int(&rotate, "block", qc_module_parameter(layer, "block")->integer);
            qc_set_input(&rotate, "x", wide);
            qc_set_input(&rotate, "perm", *qc_module_tensor(layer, "perm"));
            qc_set_input(&rotate, "signs", *qc_module_tensor(layer, "signs"));
            require(qc_run(qc_reference(), &rotate, NULL, &error));
            require(qc_module_set_tensor(layer, "weight", qc_output(&rotate, "y"), &error));
            qc_free_outputs(&rotate);
            qc_tensor_free(&wide);
        }
    }
}

static void report_all(const comparison *run) {
    printf("%-27s %-18s %-9s %11s %9s%s\n", "mode", "product", "backend", "bytes held", "distance",
           run->device->used_bytes ? " driver MiB" : "");
    for (size_t i = 0; qc_runtime_mode_at(i); i++) {
        qc_module_release(run->block);
        require(qc_set_quantized_runtime_mode(run->quantized, qc_runtime_mode_at(i), NULL, &error));
        report(run, qc_runtime_mode_at(i));
    }

    require(qc_set_quantized_runtime_mode(run->quantized, "native_packed_matmul", NULL, &error));
    require(qc_enable_w4a4_int8_weight_cache(run->quantized, NULL, &error));
    report(run, "native+int8_cache");

    require(qc_disable_dequantized_weight_cache(run->quantized, run->device->name, NULL, &error));
    report(run, "native+offload");

    qc_engine *engine = NULL;
    int64_t adopted = 0;
    for (qc_module *layer = run->block; layer; layer = qc_module_next(layer, run->block)) {
        require(qc_module_set_hook(layer, NULL, &error));
    }
    require(qc_engine_create(run->quantized, NULL, &engine, &error));
    require(qc_engine_adopt_layers(engine, &adopted, &error));
    if (adopted > 0) {
        report(run, "w4a4_engine");
        qc_engine_counts counts = qc_engine_count(engine);
        printf("The engine ran %lld layers and quantized %lld inputs.\n",
               (long long)counts.linear_calls, (long long)counts.misses);
    }
}

int main(int argc, char **argv) {
    if (argc != 4 && argc != 5) {
        bool asked = argc == 2 && strcmp(argv[1], "--help") == 0;
        fputs(usage, asked ? stdout : stderr);
        return asked ? 0 : 2;
    }
    static comparison run;
    qc_placement placement = {0};
    require(qc_backend_open(argc == 5 ? argv[4] : "blas", &placement.backend, &error));
    require(qc_device_open(placement.backend->device, &run.device, &error));
    require(qc_meter_create(run.device, 0, &run.meter, &error));
    placement.device = qc_meter_device(run.meter);
    require(qc_model_load(argv[1], &placement, &run.quantized, &error));
    qc_placement host = {0};
    require(qc_backend_open("blas", &host.backend, &error));
    require(qc_model_load(argv[2], &host, &run.dense, &error));
    run.block = find_module(run.quantized, argv[3]);

    /* Offload the whole model but for the block, so that the caches are filled for it alone. */
    qc_module *root = qc_model_find(run.quantized, "");
    for (qc_module *module = root; module; module = qc_module_next(module, root)) {
        bool is_layer = qc_module_describe(module).format != NULL;
        require(qc_module_set_hook(module, is_layer ? &(qc_hook){.offload = true} : NULL, &error));
    }
    for (qc_module *layer = run.block; layer; layer = qc_module_next(layer, run.block)) {
        require(qc_module_set_hook(layer, NULL, &error));
    }

    give_unquantized_weights(&run);
    report_all(&run);
    qc_model_free(run.quantized);
    qc_model_free(run.dense);
    qc_meter_free(run.meter);
    return 0;
}
