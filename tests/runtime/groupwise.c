/* Layers of every groupwise format, built from its description and held to its reference. */
#include "base/sizes.h"
#include "checkpoint/format.h"
#include "formats/call.h"
#include "formats/packing.h"
#include "formats/planes.h"
#include "tests/runtime/support.h"

#include "base/random.h"

enum {
    N = 32,
    K = 256,
    GROUP_SIZE = 32,
    ROWS = 3
};

/* One layer. `product` is a call of the reference that lacks only x. */
typedef struct example_layer {
    packed_layer packed;
    qc_call product;
    size_t bytes;
} example_layer;

static const qc_op_info *product_with_bias(const weight_format *format) {
    const format_product *product = format->products;
    while (!product->has_bias) {
        product++;
    }
    const qc_op_info *op = NULL;
    ASSERT_OK(qc_op_find(format->name, product->op, &op, &error));
    return op;
}

static float draw_value(rng *random, const layout_field *field, int64_t levels) {
    if (field->kind == FIELD_POWER_OF_TWO) {
        return ldexpf(1, -(int)rng_below(random, BYTE_BITS));
    }
    /* Every rule for zero points can store those from 1 on. */
    if (field->kind == FIELD_INTEGER) {
        return (float)rng_between(random, 1, min_i64(levels - 1, field_greatest(field)));
    }
    return (float)rng_between(random, 1, levels - 1) / (float)levels;
}

static void fill_planes(planes *p) {
    rng random = rng_seeded(test_seed(), 1);
    const layout_field *fields = p->layout.fields;
    int64_t levels = (int64_t)1 << p->layout.dims.bits;
    for (int64_t i = 0; i < (int64_t)N * K; i++) {
        do {
            p->codes[i] = (uint8_t)rng_below(&random, levels);
        } while (isnan(level_of_code(&p->layout, p->codes[i])));
    }
    for (int role = ROLE_ZERO; role < ROLE_COUNT; role++) {
        const layout_field *field = &fields[role];
        for (int64_t i = 0; field->kind != FIELD_CONSTANT && i < field->rows * field->columns;
             i++) {
            p->values[role][i] = draw_value(&random, field, levels);
        }
    }
    for (int32_t k = 0; p->layout.dims.has_group_index && k < K; k++) {
        p->group_of[k] = k % (K / GROUP_SIZE);
    }
}

static example_layer make_example(const qc_format_info *info, int32_t bits, bool optional_tensors) {
    const weight_format *format = format_find(info->name);
    layer_dims dims = {.n = N,
                       .k = K,
                       .group_size = format_fit_group_size(format, GROUP_SIZE),
                       .block_rows = optional_tensors ? N / 2 : 1,
                       .bits = bits,
                       .variant =
                           info->zero_rule ? format_find_variant(format, info->zero_rule) : 0,
                       .dtype = QC_F16,
                       .has_zeros = optional_tensors,
                       .has_group_index = optional_tensors};
    example_layer made = {.product = {.format = info->name, .op = product_with_bias(format)->name}};
    ASSERT_OK(format_lay_out(format, &dims, &made.packed, &error));
    for (qc_tensor *tensor = made.packed.tensors; tensor < made.packed.tensors + MAX_LAYER_TENSORS;
         tensor++) {
        if (tensor_present(tensor)) {
            *tensor = allocated(*tensor);
            made.bytes += qc_tensor_bytes(tensor);
        }
    }
    planes p;
    ASSERT_OK(planes_create(&made.packed, &p, &error));
    fill_planes(&p);
    ASSERT_OK(planes_write(&p, &made.packed, false, &error));
    planes_free(&p);
    packed_layer_set_call(&made.packed, product_with_bias(format), &made.product);
    qc_tensor bias = random_vector(packed_layer_bias_dtype(&made.packed), N);
    qc_set_input(&made.product, "bias", bias);
    made.bytes += qc_tensor_bytes(&bias);
    return made;
}

/* Each name of each groupwise format, at each width, with and without its optional tensors. */
static void for_each_example(void (*check)(const world *w, const example_layer *example)) {
    int examples = 0;
    const qc_format_info *info = NULL;
    for (size_t i = 0; (info = qc_format_at(i)); i++) {
        for (int32_t bits = 1; format_is_groupwise(format_find(info->name)) && bits <= BYTE_BITS;
             bits++) {
            for (int optional = 0; optional < 2 && info->bits & QC_BIT(bits); optional++) {
                world w = world_create(NULL);
                example_layer example = make_example(info, bits, optional);
                check(&w, &example);
                world_free(&w);
                examples++;
            }
        }
    }
    ck_assert_int_gt(examples, 0);
}

static void expect_reference_result(qc_module *module, const example_layer *example,
                                    qc_dtype dtype) {
    qc_call call = example->product;
    qc_tensor x = random_matrix(dtype, ROWS, K);
    qc_set_input(&call, "x", x);
    ck_assert_msg(same_bits(forward(module, x, NULL), reference_output(&call, "y")),
                  "%s at %d bits differs from the reference in %s", example->product.format,
                  example->packed.layout.dims.bits, qc_dtype_name(dtype));
}

static void check_products(const world *w, const example_layer *example) {
    qc_module *module = add_layer(w, "fc", example->product);
    expect_reference_result(module, example, QC_F32);
    expect_reference_result(module, example, QC_F16);
    expect_reference_result(module, example, QC_BF16);
}

START_TEST(a_layer_gives_the_bits_of_the_reference) {
    for_each_example(check_products);
}
END_TEST

static void check_memory(const world *w, const example_layer *example) {
    qc_module *module = add_layer(w, "fc", example->product);
    qc_module_info info = qc_module_describe(module);
    ck_assert_str_eq(info.format, example->product.format);
    ck_assert_int_eq(info.in_features, K);
    ck_assert_int_eq(info.out_features, N);
    ck_assert_uint_eq(info.host_bytes, example->bytes);
    ck_assert_uint_eq(w->probe->peak_bytes, 0);
    forward(module, random_matrix(QC_F16, ROWS, K), NULL);
    ck_assert_uint_gt(w->probe->peak_bytes, 0);
    qc_module_release(module);
    ck_assert_uint_eq(w->probe->bytes, 0);
}

START_TEST(a_layer_accounts_for_its_memory) {
    for_each_example(check_memory);
}
END_TEST

static void check_saved(const world *w, const example_layer *example) {
    add_layer(w, "h.0.fc", example->product);
    if (!checkpoint_format_named(example->product.format)) {
        ASSERT_REFUSED(qc_model_save(w->model, "unwritten", &error), QC_ERROR_UNSUPPORTED, "GGUF");
        return;
    }
    qc_model *saved = save_and_load(w);
    qc_module *module = qc_model_find(saved, "h.0.fc");
    ck_assert_str_eq(qc_module_describe(module).format, example->product.format);
    expect_reference_result(module, example, QC_F32);
    qc_model_free(saved);
}

START_TEST(a_layer_is_saved_and_loaded_whole) {
    for_each_example(check_saved);
}
END_TEST

static void check_refusals(const world *w, const example_layer *example) {
    const packed_layer *packed = &example->packed;
    qc_module *module = add_layer(w, "fc", example->product);
    for (int32_t i = 0; i < format_tensor_count(packed->format); i++) {
        qc_tensor shorter = packed->tensors[i];
        if (tensor_present(&shorter)) {
            shorter.shape[0]--;
            ASSERT_STATUS(
                qc_module_set_tensor(module, packed->format->tensors[i], &shorter, &error),
                QC_ERROR_SHAPE);
        }
    }
    ASSERT_REFUSED(qc_module_set_tensor(module, "nonesuch", &packed->tensors[0], &error),
                   QC_ERROR_VALUE, packed->format->tensors[0]);
    expect_reference_result(module, example, QC_F32);
}

START_TEST(a_tensor_that_does_not_fit_is_refused_and_changes_nothing) {
    for_each_example(check_refusals);
}
END_TEST

static void check_default_variant(const world *w, const example_layer *example) {
    qc_call description = example->product;
    const char *variant = format_param_name(example->packed.format, DIM_VARIANT);
    memset(description.params, 0, sizeof description.params);
    int kept = 0;
    for (const qc_param *param = example->product.params; param->name; param++) {
        if (!variant || strcmp(param->name, variant) != 0) {
            description.params[kept++] = *param;
        }
    }
    expect_reference_result(add_layer(w, "fc", description), example, QC_F32);
}

START_TEST(the_name_of_the_format_chooses_the_variant) {
    for_each_example(check_default_variant);
}
END_TEST

int main(void) {
    return RUN_TESTS(a_layer_gives_the_bits_of_the_reference, a_layer_accounts_for_its_memory,
                     a_layer_is_saved_and_loaded_whole,
                     a_tensor_that_does_not_fit_is_refused_and_changes_nothing,
                     the_name_of_the_format_chooses_the_variant);
}
