/* Every groupwise format against the reference, with nothing known of it but its description. */
#include "formats/call.h"
#include "formats/packing.h"
#include "formats/planes.h"
#include "kernels/host/groupwise.h"
#include "kernels/host/portable.h"
#include "tests/cpu/layers.h"

enum {
    LAYERS_PER_AFFINE_FORMAT = 24, /* these have the most options */
    LAYERS_PER_FORMAT = 6,
    MANY_ROWS = 50 /* of x: more than the fused x86 kernel takes */
};

static int layers_to_try(const weight_format *format) {
    packed_layer sample = format_sample_layer(format);
    return layout_is_affine(&sample.layout) ? LAYERS_PER_AFFINE_FORMAT : LAYERS_PER_FORMAT;
}

BACKEND_TEST(random_bytes_dequantize_as_on_the_reference) {
    for (size_t i = 0; groupwise_format_at(i); i++, free_tensors()) {
        const weight_format *format = groupwise_format_at(i);
        for (int j = 0; j < layers_to_try(format); j++) {
            packed_layer layer = random_layer(format, draw_dims(format, PICK(float_dtypes)));
            expect_same(call_on(&layer, "dequantize"));
        }
    }
}

static void expect_same_product(const weight_format *format, const format_product *product) {
    qc_dtype dtype = PICK(float_dtypes);
    while (product->dtypes && !(product->dtypes & QC_BIT(dtype))) {
        dtype = PICK(float_dtypes);
    }
    layer_dims dims = draw_dims(format, dtype);
    packed_layer layer = random_layer(format, dims);
    make_weights_whole(&layer);
    qc_call call = call_on(&layer, product->op);
    int64_t m = rng_below(&generator, 8) ? rng_between(&generator, 1, 3) : MANY_ROWS;
    qc_set_input(&call, "x", integers(dtype, m, dims.k, -3, 3));
    if (product->has_bias && rng_bool(&generator)) {
        qc_dtype bias_dtype = packed_layer_bias_dtype(&layer);
        qc_set_input(&call, "bias", integers(bias_dtype, dims.n, -1, -999, 999));
    }
    expect_same(call);
}

BACKEND_TEST(products_match_the_reference) {
    for (size_t i = 0; groupwise_format_at(i); i++, free_tensors()) {
        const weight_format *format = groupwise_format_at(i);
        for (int j = 0; j < layers_to_try(format); j++) {
            const format_product *product = &format->products[j % MAX_PRODUCTS];
            bool is_generic = product->op && !product->declare_scratch;
            expect_same_product(format, is_generic ? product : &format->products[0]);
        }
    }
}

static packed_layer whole_layer(const char *name, int64_t n, int64_t k) {
    const weight_format *format = format_find(name);
    layer_dims dims = {
        .n = n, .k = k, .group_size = 32, .bits = __builtin_ctz(format->widths), .dtype = QC_F32};
    format_fit(format, &dims);
    packed_layer layer = random_layer(format, dims);
    make_weights_whole(&layer);
    return layer;
}

static void expect_same_gemm(const packed_layer *layer, qc_tensor x) {
    qc_call call = call_on(layer, "gemm");
    qc_set_input(&call, "x", x);
    expect_same(call);
}

/* The x86 kernels have code of their own for each of these, at each height of a tile. */
BACKEND_TEST(every_form_of_codes_is_right_in_every_tile) {
    static const char *const names[] = {"q4_1", "q5_0", "q8_0", "mxfp4", "nf4", "fp8"};
    for (size_t i = 0; i < LENGTH(names); i++, free_tensors()) {
        packed_layer layer = whole_layer(names[i], 131, 64);
        for (int64_t m = 1; m <= 14; m++) {
            expect_same_gemm(&layer, integers(QC_F32, m < 14 ? m : MANY_ROWS, 64, -3, 3));
        }
    }
}

/* Scaling a sum instead of its weights would give finite results here. */
BACKEND_TEST(weights_that_overflow_or_are_nan_reach_the_output) {
    for (int64_t m = 1; m <= MANY_ROWS; m += MANY_ROWS - 1) {
        packed_layer layer = whole_layer("mxfp4", 3, 64);
        write_plane_value(&layer, ROLE_SCALE, 1, 1, 0x1p127f);
        expect_same_gemm(&layer, integers(QC_F32, m, 64, 0, 0));
        write_plane_value(&layer, ROLE_SCALE, 1, 1, NAN);
        expect_same_gemm(&layer, integers(QC_F32, m, 64, -3, 3));
        layer = whole_layer("fp8", 3, 64);
        uint8_t *codes = layer.tensors[packed_layer_tensor_of(&layer, ROLE_CODE)].data;
        codes[40] = E4M3_NAN;
        codes[2 * 64 + 63] = E4M3_SIGN | E4M3_NAN;
        expect_same_gemm(&layer, integers(QC_F32, m, 64, -3, 3));
    }
}

static layer_dims usual_dims(const weight_format *format, int32_t bits) {
    return (layer_dims){.n = 64,
                        .k = 512,
                        .group_size = format_usual_group_size(format),
                        .bits = bits,
                        .dtype = QC_F32,
                        .has_zeros = true};
}

BACKEND_TEST(every_format_takes_the_tuned_path) {
    const char *expected = strcmp(backend->name, "x86") == 0 ? " fused" : "panels";
    for (size_t i = 0; groupwise_format_at(i); i++) {
        const weight_format *format = groupwise_format_at(i);
        for (int32_t bits = 1; bits <= BYTE_BITS; bits++) {
            if (!(format->widths & QC_BIT(bits))) {
                continue;
            }
            qc_error error;
            qc_route route;
            packed_layer layer = random_layer(format, usual_dims(format, bits));
            ck_assert_int_ne(code_reader_for(&layer).packing, PACKED_OTHERWISE);
            qc_call call = call_on(&layer, format->products[0].op);
            qc_set_input(&call, "x", gaussian(QC_F32, 1, layer.layout.dims.k));
            ASSERT_OK(qc_run(backend, &call, &route, &error));
            ASSERT_CONTAINS(route.path, expected);
            qc_free_outputs(&call);
        }
    }
}

/* x86 rounds such a format's scales when it prepares the layer, and blas prepares nothing. */
BACKEND_TEST(a_prepared_layer_refuses_x_that_would_round_its_scales_otherwise) {
    for (size_t i = 0; groupwise_format_at(i); i++) {
        const weight_format *format = groupwise_format_at(i);
        const format_product *product = &format->products[0];
        layer_dims dims = usual_dims(format, __builtin_ctz(format->widths));
        packed_layer layer = random_layer(format, dims);
        if (product->dtypes) {
            continue;
        }
        qc_error error;
        qc_prepared *prepared;
        qc_call call = call_on(&layer, product->op);
        qc_set_input(&call, "x", gaussian(QC_F32, 1, dims.k));
        ASSERT_OK(qc_prepare(backend, NULL, &call, &prepared, &error));

        size_t bytes;
        const qc_device *host = qc_host_device();
        call = (qc_call){0};
        qc_set_input(&call, "x", gaussian(QC_BF16, 1, dims.k));
        ASSERT_OK(qc_prepared_plan(prepared, &call, &bytes, NULL, &error));
        ASSERT_OK(host->allocate(host, bytes, &call.workspace, &error));
        qc_set_output_data(&call, "y", new_tensor(QC_BF16, 1, dims.n).data);
        ASSERT_OK(packed_layer_of(&call, &layer, &error));
        bool refuses = layer.layout.step_dtype != QC_F32 && strcmp(backend->name, "x86") == 0;
        ASSERT_STATUS(qc_prepared_run(prepared, &call, &error), refuses ? QC_ERROR_STATE : QC_OK);
        host->release(host, call.workspace);
        qc_prepared_free(prepared);
    }
}

static void expect_whole_tensor(const packed_layer *layer, plane_role role) {
    const layout_field *field = &layer->layout.fields[role];
    int32_t tensor = packed_layer_tensor_of(layer, role);
    ck_assert(field->kind == FIELD_FLOAT && layer->tensors[tensor].dtype == field->dtype);
    ck_assert_int_eq(qc_tensor_count(&layer->tensors[tensor]), field->rows * field->columns);
    int64_t misplaced = 0;
    for (int64_t i = 0; i < field->rows * field->columns; i++) {
        bit_place place = layer->format->locate(&layer->layout.dims, role, i / field->columns,
                                                i % field->columns);
        misplaced += place.low.tensor != tensor || place.low.bit != i * field->bits;
    }
    ck_assert_int_eq(misplaced, 0);
}

START_TEST(a_plane_that_claims_a_whole_tensor_is_located_so) {
    int claims = 0;
    generator = rng_seeded(test_seed(), 0);
    for (size_t i = 0; groupwise_format_at(i); i++, free_tensors()) {
        const weight_format *format = groupwise_format_at(i);
        for (int j = 0; j < layers_to_try(format); j++) {
            packed_layer layer = random_layer(format, draw_dims(format, PICK(float_dtypes)));
            for (int role = 0; role < ROLE_COUNT; role++) {
                if (layer.layout.fields[role].is_whole_tensor) {
                    expect_whole_tensor(&layer, (plane_role)role);
                    claims++;
                }
            }
        }
    }
    ck_assert_int_gt(claims, 0);
}
END_TEST

static packed_layer usual_layer(void) {
    generator = rng_seeded(test_seed(), 0);
    const weight_format *format = format_find("sym4");
    return random_layer(format, usual_dims(format, 4));
}

START_TEST(a_role_that_the_kernels_do_not_decode_is_declined) {
    const packed_layer usual = usual_layer();
    int64_t group_size = usual.layout.dims.group_size;
    ck_assert(host_decodes(&usual));
    for (int role = ROLE_ZERO; role < ROLE_COUNT; role++) {
        packed_layer layer = usual;
        layer.layout.fields[role] = float_field(QC_F16, group_size / 2);
        ck_assert(!host_decodes(&layer));
    }
    packed_layer layer = usual;
    layer.layout.fields[ROLE_MIN].constant = 1;
    ck_assert(!host_decodes(&layer));
    layer = usual;
    set_level_table(&layer.layout, E2M1_LEVELS);
    ck_assert(host_decodes(&layer));
    layer.layout.fields[ROLE_ZERO] = float_field(QC_F16, group_size);
    ck_assert(!host_decodes(&layer));
    free_tensors();
}
END_TEST

/* Two codes in the middle of each row have changed places. */
static bit_place locate_with_a_swap(const layer_dims *dims, plane_role role, int64_t row,
                                    int64_t column) {
    bool is_swapped = role == ROLE_CODE && column / 2 == dims->k / 4;
    return format_find("sym4")->locate(dims, role, row, is_swapped ? column ^ 1 : column);
}

START_TEST(a_packing_that_is_nearly_a_known_one_is_read_as_it_lies) {
    packed_layer layer = usual_layer();
    int64_t n = layer.layout.dims.n;
    int64_t k = layer.layout.dims.k;
    uint8_t *expected = new_tensor(QC_U8, n, k).data;
    uint8_t *codes = new_tensor(QC_U8, n, k).data;
    weight_format swapped = *layer.format;
    swapped.locate = locate_with_a_swap;
    layer.format = &swapped;
    read_code_rows(&layer, 0, n, expected);
    code_reader reader = code_reader_for(&layer);
    ck_assert_int_eq(reader.packing, PACKED_OTHERWISE);
    code_reader_read(&reader, &layer, &portable_primitives, 0, n, codes, NULL);
    ck_assert(memcmp(codes, expected, (size_t)(n * k)) == 0);
    free_tensors();
}
END_TEST

/* No listed format has these roundings yet, so the description's own decoder is the measure. */
START_TEST(any_pair_of_roundings_is_honoured) {
    generator = rng_seeded(test_seed(), 0);
    for (size_t i = 0; i < LENGTH(float_dtypes) * LENGTH(float_dtypes); i++, free_tensors()) {
        qc_error error;
        const weight_format *format = format_find("dashq");
        layer_dims dims = {.n = 20, .k = 24, .group_size = 16, .bits = 8, .dtype = QC_F32};
        host_layer layer = {.packed = random_layer(format, dims), .use = &portable_primitives};
        layer.packed.layout.step_dtype = float_dtypes[i / LENGTH(float_dtypes)];
        layer.packed.layout.weight_dtype = float_dtypes[i % LENGTH(float_dtypes)];
        layer.groups =
            (input_groups){dims.k, dims.group_size, ceil_div(dims.k, dims.group_size) + 1};
        host_layer_open(&layer);
        qc_tensor actual = new_tensor(QC_F32, dims.n, dims.k);
        qc_tensor expected = new_tensor(QC_F32, dims.n, dims.k);
        uint8_t *scratch = new_tensor(QC_U8, host_layer_scratch_bytes(&layer), -1).data;
        host_layer_read_rows(&layer, 0, dims.n, actual.data, scratch);
        planes unpacked;
        ASSERT_OK(planes_read(&layer.packed, &unpacked, &error));
        for (int64_t n = 0; n < dims.n; n++) {
            planes_weight_row(&unpacked, n, (float *)expected.data + n * dims.k);
        }
        planes_free(&unpacked);
        for (int64_t j = 0; j < dims.n * dims.k; j++) {
            ck_assert(tensor_elements_match(&actual, &expected, j));
        }
    }
}
END_TEST

int main(void) {
    return RUN_TESTS(
        ON_EACH(random_bytes_dequantize_as_on_the_reference), ON_EACH(products_match_the_reference),
        ON_EACH(every_form_of_codes_is_right_in_every_tile),
        ON_EACH(weights_that_overflow_or_are_nan_reach_the_output),
        ON_EACH(every_format_takes_the_tuned_path),
        ON_EACH(a_prepared_layer_refuses_x_that_would_round_its_scales_otherwise),
        a_plane_that_claims_a_whole_tensor_is_located_so,
        a_role_that_the_kernels_do_not_decode_is_declined,
        a_packing_that_is_nearly_a_known_one_is_read_as_it_lies, any_pair_of_roundings_is_honoured);
}
