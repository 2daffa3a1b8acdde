/* The target for the layers of every groupwise format. It lays one out from the format's
 * description, and holds the backends and the description to the reference. */
#include "formats/call.h"
#include "formats/planes.h"
#include "fuzz/layout_input.h"

enum {
    MAX_N = 40,
    MAX_K = 160,
    MAX_GROUP_SIZE = 132,
    LEAST_USUAL_GROUP = 8,
    USUAL_GROUPS = 5 /* the powers of two from that one on */
};

typedef enum group_order {
    NO_GROUP_INDEX,
    EVEN_GROUPS,
    ANY_GROUPS,
    ANY_NUMBERS,
    GROUP_ORDERS
} group_order;

static const weight_format *choose_format(layout_input *in) {
    int64_t count = 0;
    for (size_t i = 0; format_at(i); i++) {
        count += format_is_groupwise(format_at(i));
    }
    REQUIRE(count > 0, "there is no groupwise format");
    int64_t left = choose(in, count);
    size_t at = 0;
    while (!format_is_groupwise(format_at(at)) || left-- > 0) {
        at++;
    }
    return format_at(at);
}

static int32_t choose_width(layout_input *in, const weight_format *format) {
    uint32_t widths = format->widths;
    for (int64_t skipped = choose(in, __builtin_popcount(widths)); skipped > 0; skipped--) {
        widths &= widths - 1;
    }
    return __builtin_ctz(widths);
}

static int32_t choose_variant(layout_input *in, const weight_format *format) {
    int32_t count = 1;
    while (count < MAX_FORMAT_VARIANTS && format->variants[count].name) {
        count++;
    }
    return (int32_t)choose(in, count);
}

static int64_t choose_group_size(layout_input *in) {
    if (choose(in, 2)) {
        return (int64_t)LEAST_USUAL_GROUP << choose(in, USUAL_GROUPS);
    }
    return 1 + choose(in, MAX_GROUP_SIZE);
}

static layer_dims choose_dims(layout_input *in, const weight_format *format, group_order order) {
    layer_dims dims = {
        .has_group_index = order != NO_GROUP_INDEX, .whole_rows = true, .whole_columns = true};
    dims.n = 1 + choose(in, MAX_N);
    dims.k = 1 + choose(in, MAX_K);
    dims.group_size = choose_group_size(in);
    dims.block_rows = format_param_name(format, DIM_BLOCK_ROWS) ? 1 + choose(in, MAX_N) : 1;
    dims.bits = choose_width(in, format);
    dims.variant = choose_variant(in, format);
    dims.dtype = choose_dtype(in);
    dims.has_zeros = choose(in, 2);
    /* Fast kernels take the usual types, which are the defaults. */
    if (choose(in, 2)) {
        dims.scale_dtype = choose_dtype(in);
        dims.zero_dtype = choose_dtype(in);
    }
    /* format_fit would lengthen the rows instead, and then no group would cross one. */
    while (format->grouping == FLAT_GROUPS && dims.n * dims.k % dims.group_size != 0) {
        dims.group_size--;
    }
    format_fit(format, &dims);
    return dims;
}

/* Turns the noise in a group index into groups in that order. */
static void order_groups(const qc_tensor *index, const layer_dims *dims, group_order order) {
    uint32_t *groups = index->data;
    for (int64_t k = 0; k < index->shape[0]; k++) {
        if (order == ANY_GROUPS) {
            groups[k] %= (uint32_t)dims->row_groups;
        } else if (order == EVEN_GROUPS) {
            int64_t other = groups[k] % (k + 1);
            groups[k] = groups[other];
            groups[other] = (uint32_t)(k / dims->group_size);
        }
    }
}

/* Every parameter and input that some operation of the format takes. */
static qc_call fill_call(layout_input *in, packed_layer *layer, group_order order) {
    const weight_format *format = layer->format;
    const layer_dims *dims = &layer->layout.dims;
    qc_call weights = {.format = format->name};
    for (int32_t i = 0; i < format_tensor_count(format); i++) {
        if (tensor_present(&layer->tensors[i])) {
            layer->tensors[i] = fill(in, layer->tensors[i]);
        }
    }
    if (dims->has_group_index) {
        order_groups(packed_layer_group_index(layer), dims, order);
    }
    for (size_t i = 0; qc_op_at(format->name, i); i++) {
        packed_layer_set_call(layer, qc_op_at(format->name, i), &weights);
    }
    for (qc_param *param = weights.params; param < weights.params + QC_MAX_PARAMS; param++) {
        if (param->name && param->kind == QC_PARAM_INT) {
            param->integer = maybe_damage(in, param->integer);
        }
    }
    qc_set_input(&weights, "weight", fill_matrix(in, dims->dtype, dims->n, dims->k));
    qc_set_input(&weights, "x", fill_matrix(in, dims->dtype, choose(in, MAX_X_ROWS + 1), dims->k));
    if (choose(in, 2)) {
        qc_set_input(&weights, "bias", fill_vector(in, packed_layer_bias_dtype(layer), dims->n));
    }
    return weights;
}

static void require_same_weights(layout_input *in, const planes *p, const qc_tensor *expected) {
    const layer_dims *dims = &p->layout.dims;
    qc_tensor row = allocate_zeros(in, vector_view(NULL, QC_F32, dims->k));
    qc_tensor weight = allocate_zeros(in, matrix_view(NULL, expected->dtype, dims->n, dims->k));
    REQUIRE(tensor_same_shape(&weight, expected), "%s: W has another shape", p->format->name);
    for (int64_t n = 0; n < dims->n; n++) {
        planes_weight_row(p, n, row.data);
        for (int64_t k = 0; k < dims->k; k++) {
            int64_t at = n * dims->k + k;
            tensor_set_float(&weight, at, tensor_float(&row, k));
            REQUIRE(tensor_elements_match(&weight, expected, at),
                    "%s: the planes give %a for W[%lld, %lld], and the reference %a",
                    p->format->name, tensor_value(&weight, at), (long long)n, (long long)k,
                    tensor_value(expected, at));
        }
    }
}

/* The reference's `pack` and the description must write the same bytes, with spare bits clear. */
static void require_same_packing(layout_input *in, const qc_call *weights, const planes *p,
                                 packed_layer layer) {
    qc_call expected = {0};
    for (int32_t i = 0; i < format_tensor_count(layer.format); i++) {
        if (tensor_present(&layer.tensors[i])) {
            layer.tensors[i] = allocate_zeros(in, layer.tensors[i]);
            qc_set_input(&expected, layer.format->tensors[i], layer.tensors[i]);
        }
    }
    qc_error error;
    REQUIRE(planes_write(p, &layer, false, &error) == QC_OK, "%s cannot write what it read: %s",
            layer.format->name, error.message);
    require_round_trip(weights, &expected);
}

/* Whatever the reference has dequantized, damaged or not, the description must read alike. */
static void require_description_agrees(layout_input *in, const qc_call *weights,
                                       const qc_call *dequantized) {
    qc_error error;
    packed_layer layer;
    planes p;
    REQUIRE(packed_layer_of(dequantized, &layer, &error) == QC_OK &&
                planes_read(&layer, &p, &error) == QC_OK,
            "the reference takes a %s layer that its description refuses: %s", weights->format,
            error.message);
    require_same_weights(in, &p, qc_output(dequantized, "weight"));
    /* A wrong parameter that only `unpack` takes makes it read another layer. */
    if (!in->damaged) {
        require_same_packing(in, weights, &p, layer);
    }
    planes_free(&p);
}

static bool groupwise(layout_input *in) {
    const weight_format *format = choose_format(in);
    group_order order = (group_order)choose(in, GROUP_ORDERS);
    layer_dims dims = choose_dims(in, format, order);
    packed_layer layer;
    qc_error error;
    REQUIRE(format_lay_out(format, &dims, &layer, &error) == QC_OK, "%s refuses what fits it: %s",
            format->name, error.message);
    qc_call weights = fill_call(in, &layer, order);

    qc_call dequantize = call_of(&weights, "dequantize");
    bool valid = run_everywhere(&dequantize);
    bool may_be_refused = in->damaged || (layer.layout.dims.has_group_index && order > EVEN_GROUPS);
    REQUIRE(valid || may_be_refused, "the reference refuses a %s layer that was laid out for it",
            format->name);
    if (valid) {
        require_description_agrees(in, &weights, &dequantize);
    }
    qc_free_outputs(&dequantize);

    const qc_op_info *op = NULL;
    for (size_t i = 0; (op = qc_op_at(format->name, i)); i++) {
        if (strcmp(op->name, "dequantize") != 0) {
            try_op(&weights, op->name);
        }
    }
    return valid;
}

LAYOUT_TARGET(groupwise_layout_target, "groupwise_layout", groupwise);
