/* The CUDA products of the formats with tables, small floats, minima or two levels of scales. */
#include "base/status.h"
#include "base/tensor.h"
#include "tests/cuda/exact.h"

#define ANY_PATH "gemv-mma gemv-f32 wgmma expand-cublas"

/* Defines `format` for the statement that follows. */
#define FOR_EACH_CODED(format)                                                                     \
    FOR_EACH_GROUPWISE(format)                                                                     \
    if (!is_plainly_affine(format))

/* Each format moves the group size to one that it has. */
START_TEST(each_kind_of_layer_takes_its_path) {
    const layer_case cases[] = {
        {QC_F16, 1, 136, 1152, 128, "gemv-mma"},
        {QC_BF16, 5, 70, 576, 64, "gemv-mma"},
        {QC_F16, 13, 33, 272, 16, "gemv-mma wgmma"},
        {QC_BF16, 40, 130, 352, 32, "gemv-mma wgmma"},
        {QC_BF16, 8, 8, 16384, 128, "gemv-mma"}, /* refills its ring */
        {QC_F32, 1, 48, 336, 48, "gemv-f32"},
        {QC_F32, 7, 40, 640, 128, "gemv-f32"},
        {QC_BF16, 3, 36, 200, 40, "gemv-mma general"}, /* its groups may be padded */
        {QC_F16, 5, 41, 201, 8, "gemv-mma general"},
        {QC_F16, 70, 136, 256, 32, "wgmma expand-cublas"},
        {QC_BF16, 70, 37, 35, 5, "wgmma expand-cublas"},
        {QC_F32, 40, 24, 400, 16, "expand-cublas"}};
    open_cuda();
    FOR_EACH_CODED(format) {
        for (size_t i = 0; i < LENGTH(cases); i++) {
            const layer_case *c = &cases[i];
            qc_call call = exact_call(format, "gemm", c->m, dims_of(c, usual_width(format)));
            if (rng_bool(&generator)) {
                add_whole_input(&call, "bias", vector_view(NULL, c->dtype, c->n));
            }
            assert_matches_reference(call, c->paths);
        }
    }
}
END_TEST

/* Any value of a field of up to 8 bits stays, if it is neither a NaN nor too far from 1. */
static void tame_plane(planes *p, plane_role role) {
    const layout_field *field = &p->layout.fields[role];
    if (field->kind == FIELD_CONSTANT || field->kind == FIELD_INTEGER) {
        return;
    }
    for (int64_t i = 0; i < field->rows * field->columns; i++) {
        if (field->dtype != QC_E4M3 || isnan(p->values[role][i])) {
            p->values[role][i] = ldexpf(1, (int)rng_between(&generator, -4, 0));
        }
    }
}

/* Each row of x has one value, so y shows single weights. `value_at` gives it. */
static void check_single_terms(planes *p, const packed_layer *layer, int64_t m,
                               float (*value_at)(const layer_layout *, int64_t)) {
    const layer_dims *dims = &layer->layout.dims;
    ASSERT_OK(planes_write(p, layer, false, &error));
    planes_free(p);
    qc_call call = call_with_layer(layer, "gemm");
    qc_tensor x = add_input(&call, "x", matrix_view(NULL, dims->dtype, m, dims->k));
    for (int64_t row = 0; row < m; row++) {
        int64_t k = rng_below(&generator, dims->k);
        tensor_set_float(&x, row * dims->k + k, value_at(&layer->layout, k));
    }
    assert_matches_reference(call, ANY_PATH);
}

static float one(const layer_layout *layout, int64_t k) {
    (void)layout, (void)k;
    return 1;
}

/* Only the first few rows of W keep their NaN codes, and the next one gets a NaN scale. */
static void check_every_code(const weight_format *format, const layer_case *c, bool has_nan_scale) {
    const int64_t nan_rows = 4;
    packed_layer layer = random_layer(format, dims_of(c, usual_width(format)), &generator);
    planes p;
    ASSERT_OK(planes_read(&layer, &p, &error));
    for (int64_t i = nan_rows * c->k; i < c->n * c->k; i++) {
        p.codes[i] -= isnan(level_of_code(&p.layout, p.codes[i])) != 0;
    }
    for (int role = ROLE_SCALE; role < ROLE_COUNT; role++) {
        tame_plane(&p, (plane_role)role);
    }
    const layout_field *scales = &p.layout.fields[ROLE_SCALE];
    if (has_nan_scale && scales->dtype != QC_NONE && scales->block_rows == 1) {
        p.values[ROLE_SCALE][nan_rows * scales->columns] = NAN;
    }
    check_single_terms(&p, &layer, c->m, one);
}

START_TEST(every_code_and_narrow_scale_is_decoded) {
    const qc_dtype dtypes[] = {QC_F16, QC_BF16, QC_F32};
    const int64_t heights[] = {1, 8, 20, 70};
    open_cuda();
    FOR_EACH_CODED(format) {
        for (size_t i = 0; i < LENGTH(dtypes) * LENGTH(heights); i++) {
            const layer_case c = {dtypes[i % LENGTH(dtypes)], heights[i / LENGTH(dtypes)], 160, 256,
                                  64};
            check_every_code(format, &c, false);
            check_every_code(format, &c, true);
        }
    }
}
END_TEST

/* The level of scales with the wider range. */
static plane_role outer_role(const layer_layout *layout) {
    return layout->fields[ROLE_SUPER_SCALE].kind == FIELD_CONSTANT ? ROLE_SCALE : ROLE_SUPER_SCALE;
}

static bool has_large_scale(const layer_layout *layout, int64_t k) {
    return k / layout->fields[outer_role(layout)].block_columns % 2 == 1;
}

static float against_scale(const layer_layout *layout, int64_t k) {
    return has_large_scale(layout, k) ? 0x1p-20f : 0x1p10f;
}

/* No one power of two brings both the large weights and the small ones into f16. */
START_TEST(scales_far_apart_neither_overflow_nor_vanish_in_f16) {
    open_cuda();
    FOR_EACH_CODED(format) {
        for (int64_t m = 8; m <= 200; m *= 5) {
            const layer_case c = {QC_F16, m, 40, 512, 64};
            packed_layer layer = exact_layer(format, dims_of(&c, usual_width(format)));
            const plane_role role = outer_role(&layer.layout);
            const layout_field *field = &layer.layout.fields[role];
            const int large = field->dtype == QC_F16 ? 14 : 24;
            const int small = field->dtype == QC_F16 ? -24 : -30;
            planes p;
            ASSERT_OK(planes_read(&layer, &p, &error));
            for (int64_t i = 0; i < field->rows * field->columns; i++) {
                bool is_large =
                    has_large_scale(&p.layout, i % field->columns * field->block_columns);
                p.values[role][i] = ldexpf(p.values[role][i], is_large ? large : small);
            }
            check_single_terms(&p, &layer, m, against_scale);
        }
    }
}
END_TEST

static float large_for_f16(const layer_layout *layout, int64_t k) {
    (void)layout, (void)k;
    return 0x1p15f;
}

/* The small rows' weights are within f16's range once the layer is scaled, but their scale is not.
 */
START_TEST(a_tiny_scale_of_large_levels_is_kept_in_f16) {
    open_cuda();
    for (int64_t m = 8; m <= 200; m *= 5) {
        const layer_case c = {QC_F16, m, 40, 256, 128};
        layer_dims dims = dims_of(&c, BYTE_BITS);
        dims.block_rows = 1;
        dims.scale_dtype = QC_F32;
        packed_layer layer = exact_layer(format_find("fp8"), dims);
        planes p;
        ASSERT_OK(planes_read(&layer, &p, &error));
        for (int64_t i = 0; i < c.n * c.k / c.group_size; i++) {
            p.values[ROLE_SCALE][i] = i < c.n ? 0x1p-4f : 0x1p-36f;
        }
        check_single_terms(&p, &layer, m, large_for_f16);
    }
}
END_TEST

static float large(const layer_layout *layout, int64_t k) {
    (void)layout, (void)k;
    return 0x1p100f;
}

START_TEST(the_least_power_of_two_is_not_flushed) {
    open_cuda();
    FOR_EACH_CODED(format) {
        const layer_case c = {QC_BF16, rng_bool(&generator) ? 3 : 30, 40, 256, 32};
        packed_layer sample = format_sample_layer(format);
        const layout_field *field = &sample.layout.fields[ROLE_SCALE];
        if (field->kind != FIELD_POWER_OF_TWO) {
            continue;
        }
        packed_layer layer = exact_layer(format, dims_of(&c, usual_width(format)));
        planes p;
        ASSERT_OK(planes_read(&layer, &p, &error));
        for (int64_t i = 0; i < c.n * c.k / c.group_size; i++) {
            p.values[ROLE_SCALE][i] = ldexpf(p.values[ROLE_SCALE][i], field->addend);
        }
        check_single_terms(&p, &layer, c.m, large);
    }
}
END_TEST

/* The kernels that scale FP4 weights in x's type take only scales up to a limit, or in f16 only
 * those within a span. These lie on both sides of each. */
START_TEST(powers_of_two_at_the_limits_of_the_fp4_kernels_are_exact) {
    const struct {
        qc_dtype dtype;
        int least, largest;
    } spans[] = {{QC_BF16, -126, 6}, {QC_BF16, -126, 7}, {QC_BF16, -20, 125}, {QC_F16, -12, 12},
                 {QC_F16, -13, 12},  {QC_F16, -23, 1},   {QC_F16, 0, 0}};
    open_cuda();
    for (size_t i = 0; i < LENGTH(spans); i++) {
        for (int64_t m = 3; m <= 200; m *= 5) {
            const layer_case c = {spans[i].dtype, m, 37, 160, 32};
            packed_layer layer = exact_layer(format_find("mxfp4"), dims_of(&c, NIBBLE_BITS));
            planes p;
            ASSERT_OK(planes_read(&layer, &p, &error));
            for (int64_t j = 0; j < c.n * c.k; j++) {
                p.codes[j] = (uint8_t)rng_below(&generator, TABLE_LEVELS);
                p.values[ROLE_SCALE][j / c.group_size] =
                    ldexpf(1, rng_bool(&generator) ? spans[i].least : spans[i].largest);
            }
            check_single_terms(&p, &layer, m, one);
        }
    }
}
END_TEST

/* A narrow layer makes the Hopper kernel split K, and a wide one does not. */
START_TEST(tiles_of_every_height_are_right) {
    const char *const names[] = {"mxfp4", "nvfp4", "nf4", "q4_k", "q6_k", "fp8"};
    const int64_t heights[] = {16, 31, 48, 63, 96, 127, 159, 250};
    open_cuda();
    for (size_t i = 0; i < LENGTH(names) * LENGTH(heights); i++) {
        const weight_format *format = format_find(names[i / LENGTH(heights)]);
        const qc_dtype dtype = i % 3 ? QC_BF16 : QC_F16;
        const int64_t m = heights[i % LENGTH(heights)];
        const layer_case shapes[] = {{dtype, m, 132, 2048, 128}, {dtype, m, 17000, 256, 128}};
        for (size_t j = 0; j < LENGTH(shapes); j++) {
            assert_matches_blas(
                exact_call(format, "gemm", m, dims_of(&shapes[j], usual_width(format))), ANY_PATH);
        }
    }
}
END_TEST

int main(void) {
    return RUN_TESTS(
        each_kind_of_layer_takes_its_path, every_code_and_narrow_scale_is_decoded,
        scales_far_apart_neither_overflow_nor_vanish_in_f16,
        a_tiny_scale_of_large_levels_is_kept_in_f16, the_least_power_of_two_is_not_flushed,
        powers_of_two_at_the_limits_of_the_fp4_kernels_are_exact, tiles_of_every_height_are_right);
}
