#include "tests/cuda/exact.h"

#include "base/status.h"
#include "base/tensor.h"

enum {
    LARGEST_E4M3_LEVEL = 15
};

qc_error error;
rng generator;
const qc_backend *cuda;

void open_cuda(void) {
    generator = rng_seeded(test_seed(), 0);
    require_gpu();
    ASSERT_OK(qc_backend_open("cuda", &cuda, &error));
}

layer_dims dims_of(const layer_case *c, int32_t bits) {
    return (layer_dims){.n = c->n,
                        .k = c->k,
                        .group_size = c->group_size,
                        .block_rows = rng_between(&generator, 1, c->n),
                        .bits = bits,
                        .dtype = c->dtype};
}

int32_t usual_width(const weight_format *format) {
    return format->widths & QC_BIT(NIBBLE_BITS) ? NIBBLE_BITS : __builtin_ctz(format->widths);
}

bool is_plainly_affine(const weight_format *format) {
    return format_sample_layer(format).layout.levels == LEVELS_WHOLE && !format->least_group_size;
}

qc_tensor add_input(qc_call *call, const char *name, qc_tensor tensor) {
    ASSERT_OK(qc_tensor_allocate(&tensor, &error));
    memset(tensor.data, 0, qc_tensor_bytes(&tensor));
    qc_set_input(call, name, tensor);
    return tensor;
}

qc_tensor add_whole_input(qc_call *call, const char *name, qc_tensor tensor) {
    tensor = add_input(call, name, tensor);
    for (int64_t i = 0, count = qc_tensor_count(&tensor); i < count; i++) {
        float size = (float)rng_between(&generator, 1, 3);
        tensor_set_float(&tensor, i, rng_bool(&generator) ? size : -size);
    }
    return tensor;
}

static bool has_whole_level(const layer_layout *layout, uint8_t code) {
    float level = level_of_code(layout, code);
    return level == floorf(level) &&
           (layout->levels != LEVELS_E4M3 || fabsf(level) <= LARGEST_E4M3_LEVEL);
}

static void fill_plane(planes *p, plane_role role, int least, int most) {
    const layout_field *field = &p->layout.fields[role];
    for (int64_t i = 0; field->kind != FIELD_CONSTANT && i < field->rows * field->columns; i++) {
        p->values[role][i] = (float)rng_between(&generator, least, most);
    }
}

packed_layer exact_layer(const weight_format *format, layer_dims dims) {
    packed_layer layer = random_layer(format, dims, &generator);
    const layer_layout *layout = &layer.layout;
    planes p;
    ASSERT_OK(planes_read(&layer, &p, &error));
    for (int64_t i = 0; i < layout->dims.n * layout->dims.k; i++) {
        while (!has_whole_level(layout, p.codes[i])) {
            p.codes[i] = (uint8_t)rng_below(&generator, 1 << dims.bits);
        }
    }
    fill_plane(&p, ROLE_SCALE, 1, 2);
    fill_plane(&p, ROLE_SUPER_SCALE, 1, 2);
    fill_plane(&p, ROLE_MIN, 0, 7);
    fill_plane(&p, ROLE_SUPER_MIN, 1, 2);
    if (layout->fields[ROLE_ZERO].kind == FIELD_FLOAT) {
        fill_plane(&p, ROLE_ZERO, 1, 1 << dims.bits);
    }
    ASSERT_OK(planes_write(&p, &layer, true, &error));
    planes_free(&p);
    return layer;
}

qc_call exact_call(const weight_format *format, const char *op, int64_t m, layer_dims dims) {
    packed_layer layer = exact_layer(format, dims);
    qc_call call = call_with_layer(&layer, op);
    add_whole_input(&call, "x", matrix_view(NULL, dims.dtype, m, layer.layout.dims.k));
    return call;
}

static void assert_matches(const qc_backend *judge, qc_call call, const char *paths) {
    qc_call expected = call;
    qc_route route;
    ASSERT_OK(qc_run(judge, &expected, NULL, &error));
    ASSERT_OK(qc_run(cuda, &call, &route, &error));
    ck_assert_str_eq(route.backend, "cuda");
    ck_assert_msg(strstr(paths, route.path), "%s %s, m = %d, k = %d: took %s, not %s", call.format,
                  call.op, (int)call.m, (int)call.k, route.path, paths);
    const qc_tensor *y = qc_output(&call, "y"), *wanted = qc_output(&expected, "y");
    int64_t wrong = 0, finite = 0, count = qc_tensor_count(y);
    for (int64_t i = 0; i < count; i++) {
        float got = tensor_float(y, i), right = tensor_float(wanted, i);
        wrong += isnan(right) ? !isnan(got) && !call.experts : got != right;
        finite += isfinite(right) != 0;
    }
    ck_assert_msg(wrong == 0 && finite > 0,
                  "%s %s, %s, %d bits, %s, m = %d, k = %d: %d outputs differ, and %d are finite",
                  call.format, call.op, route.path, call.bits, qc_dtype_name(call.dtype),
                  (int)call.m, (int)call.k, (int)wrong, (int)finite);
    qc_free_outputs(&expected);
    qc_free_outputs(&call);
    free_inputs(&call);
}

void assert_matches_reference(qc_call call, const char *paths) {
    assert_matches(qc_reference(), call, paths);
}

void assert_matches_blas(qc_call call, const char *paths) {
    const qc_backend *blas;
    ASSERT_OK(qc_backend_open("blas", &blas, &error));
    assert_matches(blas, call, paths);
}
