/* Holds every description to the reference, on tensors of random bytes. */
#include "base/sizes.h"
#include "formats/call.h"
#include "formats/packing.h"
#include "formats/planes.h"
#include "reference/minifloat.h"
#include "tests/support/tensors.h"

#include <stdlib.h>

enum {
    LAYERS_PER_FORMAT = 60,
    MOST_SIZE = 300 /* past a strip of codes, and past a block of rows */
};

static const qc_dtype DTYPES[] = {QC_F32, QC_F16, QC_BF16};
static const int64_t GROUP_SIZES[] = {1, 3, 8, 32, 40, 128};

#define PICK(generator, array) (array)[rng_below(generator, (int64_t)LENGTH(array))]

static layer_dims draw_dims(const weight_format *format, rng *r) {
    layer_dims dims = {0};
    dims.n = rng_between(r, 1, rng_bool(r) ? 20 : MOST_SIZE);
    dims.k = rng_between(r, 1, dims.n > 20 ? 40 : MOST_SIZE);
    dims.group_size = PICK(r, GROUP_SIZES);
    dims.block_rows = PICK(r, GROUP_SIZES);
    while (!(format->widths & QC_BIT(dims.bits))) {
        dims.bits = (int32_t)rng_between(r, 1, BYTE_BITS);
    }
    do {
        dims.variant = (int32_t)rng_below(r, MAX_FORMAT_VARIANTS);
    } while (dims.variant && !format->variants[dims.variant].name);
    dims.dtype = PICK(r, DTYPES);
    dims.scale_dtype = PICK(r, DTYPES);
    dims.zero_dtype = PICK(r, DTYPES);
    dims.has_zeros = rng_bool(r);
    dims.has_group_index = rng_bool(r) && format->group_index != NEVER_STORED;
    format_fit(format, &dims);
    if (format->has_shards && dims.has_group_index && rng_bool(r)) {
        dims.row_groups = ceil_div(2 * dims.k, dims.group_size);
    }
    return dims;
}

static void allocate(packed_layer *layer) {
    qc_error error;
    for (int i = 0; i < MAX_LAYER_TENSORS; i++) {
        if (tensor_present(&layer->tensors[i])) {
            ASSERT_OK(qc_tensor_allocate(&layer->tensors[i], &error));
            memset(layer->tensors[i].data, 0, qc_tensor_bytes(&layer->tensors[i]));
        }
    }
}

static void release(packed_layer *layer) {
    for (int i = 0; i < MAX_LAYER_TENSORS; i++) {
        qc_tensor_free(&layer->tensors[i]);
    }
}

static void shuffle_groups(const packed_layer *layer, rng *r) {
    const layer_dims *dims = &layer->layout.dims;
    int32_t *groups = packed_layer_group_index(layer)->data;
    for (int64_t k = 0; groups && k < dims->k; k++) {
        int64_t other = rng_below(r, k + 1);
        groups[k] = groups[other];
        groups[other] = (int32_t)(layer->format->has_shards ? rng_below(r, dims->row_groups)
                                                            : k / dims->group_size);
    }
}

/* A NaN may come back from the planes with another payload, so all get the same one. */
static void normalize_nans(const packed_layer *layer) {
    for (plane_role role = ROLE_ZERO; role < ROLE_COUNT; role++) {
        const layout_field *field = &layer->layout.fields[role];
        for (int64_t i = 0; field->kind == FIELD_FLOAT && i < field->rows * field->columns; i++) {
            if (isnan(read_plane_value(layer, role, i / field->columns, i % field->columns))) {
                write_plane_value(layer, role, i / field->columns, i % field->columns, NAN);
            }
        }
    }
}

static packed_layer random_layer(const weight_format *format, rng *r) {
    qc_error error;
    layer_dims dims = draw_dims(format, r);
    packed_layer layer;
    ASSERT_OK(format_lay_out(format, &dims, &layer, &error));
    allocate(&layer);
    for (int i = 0; i < MAX_LAYER_TENSORS; i++) {
        uint8_t *bytes = layer.tensors[i].data;
        for (size_t j = 0, count = bytes ? qc_tensor_bytes(&layer.tensors[i]) : 0; j < count; j++) {
            bytes[j] = (uint8_t)rng_next(r);
        }
    }
    shuffle_groups(&layer, r);
    normalize_nans(&layer);
    return layer;
}

static void for_each_random_layer(void (*check)(const packed_layer *layer)) {
    int checked = 0;
    for (size_t i = 0; format_at(i); i++) {
        rng r = rng_seeded(test_seed(), i);
        for (int j = 0; format_is_groupwise(format_at(i)) && j < LAYERS_PER_FORMAT; j++) {
            packed_layer layer = random_layer(format_at(i), &r);
            check(&layer);
            release(&layer);
            checked++;
        }
    }
    ck_assert_int_ge(checked, LAYERS_PER_FORMAT);
}

static bool same_float(float a, float b) {
    return f32_bits(a) == f32_bits(b) || (isnan(a) && isnan(b));
}

/* The planes are read through the planned call, so that packed_layer_of is held to it as well. */
static void compare_weights(const packed_layer *layer) {
    qc_error error;
    const layer_dims *dims = &layer->layout.dims;
    const qc_op_info *op = NULL;
    ASSERT_OK(qc_op_find(layer->format->name, "dequantize", &op, &error));
    qc_call call = {.format = layer->format->name, .op = op->name};
    packed_layer_set_call(layer, op, &call);
    ASSERT_OK(qc_run(qc_reference(), &call, NULL, &error));
    const qc_tensor *expected = qc_output(&call, "weight");
    packed_layer found;
    planes p;
    ASSERT_OK(packed_layer_of(&call, &found, &error));
    ASSERT_OK(planes_read(&found, &p, &error));
    float *row = calloc((size_t)dims->k, sizeof *row);
    int64_t wrong = 0;
    for (int64_t n = 0; n < dims->n; n++) {
        planes_weight_row(&p, n, row);
        for (int64_t k = 0; k < dims->k; k++) {
            wrong += !same_float(round_float(expected->dtype, row[k]),
                                 tensor_float(expected, n * dims->k + k));
        }
    }
    ck_assert_msg(wrong == 0, "%s: %ld of %ld x %ld weights of %d bits differ", layer->format->name,
                  wrong, dims->n, dims->k, dims->bits);
    free(row);
    planes_free(&p);
    qc_free_outputs(&call);
}

START_TEST(the_planes_give_the_weights_of_the_reference) {
    for_each_random_layer(compare_weights);
}
END_TEST

/* Sets the bits of `run` in `claimed`, and says whether they lie in the tensor and were clear. */
static bool claim(const packed_layer *claimed, bit_run run) {
    const qc_tensor *tensor = &claimed->tensors[run.tensor];
    uint8_t *bytes = tensor->data;
    for (int64_t bit = run.bit; bit < run.bit + run.width; bit++) {
        uint8_t mask = (uint8_t)(1 << bit % BYTE_BITS);
        if (bit < 0 || (size_t)bit / BYTE_BITS >= qc_tensor_bytes(tensor) ||
            bytes[bit / BYTE_BITS] & mask) {
            return false;
        }
        bytes[bit / BYTE_BITS] |= mask;
    }
    return true;
}

/* A layer of the same shape, with a one in each bit that `locate` gives to some value. */
static packed_layer claimed_bits(const packed_layer *layer) {
    packed_layer claimed = *layer;
    allocate(&claimed);
    bool sound = true;
    for (int role = 0; role < ROLE_COUNT; role++) {
        const layout_field *field = &layer->layout.fields[role];
        for (int64_t i = 0; field->kind != FIELD_CONSTANT && i < field->rows * field->columns;
             i++) {
            bit_place place = layer->format->locate(&layer->layout.dims, (plane_role)role,
                                                    i / field->columns, i % field->columns);
            sound = sound && place.low.width + place.high.width == field->bits &&
                    claim(&claimed, place.low) && claim(&claimed, place.high);
        }
    }
    ck_assert_msg(sound, "%s gives a bit to two values, or one outside its tensor",
                  layer->format->name);
    return claimed;
}

static bool bytes_agree(const qc_tensor *written, const qc_tensor *original,
                        const qc_tensor *claimed, bool spare_bits) {
    for (size_t i = 0; i < qc_tensor_bytes(original); i++) {
        uint8_t used = ((const uint8_t *)claimed->data)[i];
        uint8_t spare = spare_bits ? (uint8_t)~used : 0;
        if (((const uint8_t *)written->data)[i] !=
            ((((const uint8_t *)original->data)[i] & used) | spare)) {
            return false;
        }
    }
    return true;
}

static void write_back(const packed_layer *layer) {
    qc_error error;
    planes p;
    ASSERT_OK(planes_read(layer, &p, &error));
    packed_layer claimed = claimed_bits(layer);
    packed_layer copy = *layer;
    allocate(&copy);
    for (int spare_bits = 0; spare_bits < 2; spare_bits++) {
        ASSERT_OK(planes_write(&p, &copy, spare_bits, &error));
        for (int i = 0; i < MAX_LAYER_TENSORS; i++) {
            const qc_tensor *original = &layer->tensors[i];
            if (original == packed_layer_group_index(layer)) {
                ASSERT_SAME(&copy.tensors[i], original);
            } else if (tensor_present(original)) {
                ck_assert_msg(
                    bytes_agree(&copy.tensors[i], original, &claimed.tensors[i], spare_bits),
                    "%s's %s changed", layer->format->name, layer->format->tensors[i]);
            }
        }
    }
    release(&copy);
    release(&claimed);
    planes_free(&p);
}

START_TEST(writing_what_was_read_gives_the_same_bits_and_no_bit_has_two_uses) {
    for_each_random_layer(write_back);
}
END_TEST

START_TEST(a_zero_point_that_its_field_cannot_hold_is_refused) {
    qc_error error;
    const weight_format *format = format_find("gptq");
    layer_dims dims = {.n = 8, .k = 8, .group_size = 8, .bits = 4, .dtype = QC_F16};
    dims.variant = format_find_variant(format, "v1_add");
    packed_layer layer;
    planes p;
    ASSERT_OK(format_lay_out(format, &dims, &layer, &error));
    allocate(&layer);
    ASSERT_OK(planes_create(&layer, &p, &error));
    ASSERT_STATUS(planes_write(&p, &layer, false, &error), QC_ERROR_VALUE);
    ASSERT_CONTAINS(error.message, "cannot store 0 as the zero point");
    planes_free(&p);
    release(&layer);
}
END_TEST

/* The codes and the midpoints between them are exact, so each expected value is plain. */
START_TEST(e4m3_rounds_to_the_nearest_code_and_ties_to_the_even_one) {
    for (int code = 0; code < E4M3_NAN - 1; code++) {
        float low = decode_e4m3((uint8_t)code);
        float midpoint = (low + decode_e4m3((uint8_t)(code + 1))) / 2;
        ck_assert_int_eq(f32_to_e4m3(low), code);
        ck_assert_int_eq(f32_to_e4m3(-low), code | E4M3_SIGN);
        ck_assert_int_eq(f32_to_e4m3(nextafterf(midpoint, 0)), code);
        ck_assert_int_eq(f32_to_e4m3(midpoint), code + code % 2);
        ck_assert_int_eq(f32_to_e4m3(nextafterf(midpoint, INFINITY)), code + 1);
    }
    ck_assert_int_eq(f32_to_e4m3(INFINITY), E4M3_NAN - 1);
    ck_assert_int_eq(f32_to_e4m3(NAN), E4M3_NAN);
}
END_TEST

START_TEST(a_scale_that_is_no_power_of_two_is_refused_where_an_exponent_is_stored) {
    packed_layer layer = format_sample_layer(format_find("mxfp4"));
    allocate(&layer);
    ck_assert(write_plane_value(&layer, ROLE_SCALE, 0, 0, 0x1p-127f));
    ck_assert(!write_plane_value(&layer, ROLE_SCALE, 0, 0, 0x1p-128f));
    ck_assert(!write_plane_value(&layer, ROLE_SCALE, 0, 0, 3));
    ck_assert(!write_plane_value(&layer, ROLE_SCALE, 0, 0, -2));
    ck_assert(!write_plane_value(&layer, ROLE_SCALE, 0, 0, 0));
    ck_assert_float_eq(read_plane_value(&layer, ROLE_SCALE, 0, 0), 0x1p-127f);
    release(&layer);
}
END_TEST

int main(void) {
    return RUN_TESTS(the_planes_give_the_weights_of_the_reference,
                     writing_what_was_read_gives_the_same_bits_and_no_bit_has_two_uses,
                     a_zero_point_that_its_field_cannot_hold_is_refused,
                     e4m3_rounds_to_the_nearest_code_and_ties_to_the_even_one,
                     a_scale_that_is_no_power_of_two_is_refused_where_an_exponent_is_stored);
}
