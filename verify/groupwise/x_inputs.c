/* The inputs that give a kernel x: as floats, as codes and scales, or as floats and the scale by
 * which to quantize them. */
#include "base/tensor.h"
#include "verify/groupwise/groupwise.h"
#include "verify/probes/scaled/scaled.h"

enum {
    /* The sign, the exponent and three bits of the fraction tell the 8-bit floats apart. */
    KEY_SHIFT = 20,
    KEY_COUNT = 1 << (WORD_BITS - KEY_SHIFT)
};

static qc_tensor float_x(const check_case *c) {
    if (!has_option(c, OPTION_BATCHED)) {
        return matrix_view(NULL, c->dtype, c->m, c->k);
    }
    int64_t batches = c->m % 2 == 0 ? 2 : 1;
    return (qc_tensor){.dtype = c->dtype, .rank = 3, .shape = {batches, c->m / batches, c->k}};
}

static void set_if_present(qc_call *call, const char *name, qc_tensor tensor) {
    if (tensor_present(&tensor)) {
        qc_set_input(call, name, tensor);
    }
}

void declare_x_inputs(const target *t, const check_case *c, qc_call *call) {
    scaled_facts facts = facts_of_x(t);
    if (facts.x_form != X_AS_CODES) {
        qc_set_input(call, "x", float_x(c));
    }
    if (facts.x_form != X_AS_CODES && !facts.x.is_static) {
        return;
    }
    quantized_x x = quantized_x_lay_out(&facts.x.scheme, c->m, c->k);
    if (facts.x_form == X_AS_CODES) {
        qc_set_input(call, "x", x.codes);
        qc_set_text(call, "activations", t->contract.activations);
        qc_set_text(call, "dtype", qc_dtype_name(c->dtype));
    } else {
        x.scales.dtype = facts.x.scheme.has_tensor_scale ? QC_NONE : QC_F32;
    }
    set_if_present(call, "x_scales", x.scales);
    set_if_present(call, "x_zeros", x.zeros);
    set_if_present(call, "x_tensor_scale", x.tensor_scale);
}

static void write_float_codes(const probe_operands *o, const quantized_x *x) {
    uint8_t code_of[KEY_COUNT] = {0};
    int codes = x->scheme.element == ELEMENT_E2M1 ? TABLE_LEVELS : UINT8_MAX + 1;
    for (int code = 0; code < codes; code++) {
        code_of[f32_bits(activation_level(&x->scheme, (uint8_t)code)) >> KEY_SHIFT] = (uint8_t)code;
    }
    for (int64_t m = 0; m < o->m; m++) {
        for (int64_t k = 0; k < o->k; k++) {
            quantized_x_set_code(x, m, k,
                                 code_of[f32_bits(o->coded.levels[m * o->k + k]) >> KEY_SHIFT]);
        }
    }
}

static void write_whole_codes(const probe_operands *o, const quantized_x *x) {
    int64_t block = activation_block_length(&x->scheme, o->k);
    uint8_t *codes = x->codes.data;
    for (int64_t m = 0; m < o->m; m++) {
        for (int64_t start = 0; start < o->k; start += block) {
            float zero = o->coded.zeros[activation_scale_index(&x->scheme, o->k, m, start)];
            for (int64_t i = m * o->k + start; i < m * o->k + min_i64(start + block, o->k); i++) {
                codes[i] = (uint8_t)(int)(o->coded.levels[i] + zero);
            }
        }
    }
}

static void write_floats(const probe_operands *o, qc_tensor x) {
    int64_t block = activation_block_length(&o->facts.x.scheme, o->k);
    for (int64_t m = 0; m < o->m; m++) {
        for (int64_t start = 0; start < o->k; start += block) {
            int64_t index = activation_scale_index(&o->facts.x.scheme, o->k, m, start);
            float scale = o->coded.scales[index] * o->coded.tensor_scale;
            const float *levels = o->coded.levels;
            for (int64_t i = m * o->k + start, end = m * o->k + min_i64(start + block, o->k);
                 i < end; i++) {
                tensor_set_float(&x, i, levels[i] * scale);
            }
        }
    }
}

void write_x_inputs(const probe_operands *o, const qc_call *call) {
    quantized_x x = {.scheme = o->facts.x.scheme,
                     .m = o->m,
                     .k = o->k,
                     .codes = *qc_input(call, "x"),
                     .scales = *qc_input(call, "x_scales"),
                     .zeros = *qc_input(call, "x_zeros"),
                     .tensor_scale = *qc_input(call, "x_tensor_scale")};
    for (int64_t i = 0; tensor_present(&x.scales) && i < o->coded.scale_count; i++) {
        quantized_x_set_scale(&x, i, o->coded.scales[i]);
    }
    for (int64_t i = 0; tensor_present(&x.zeros) && i < o->coded.scale_count; i++) {
        ((uint8_t *)x.zeros.data)[i] = (uint8_t)o->coded.zeros[i];
    }
    if (tensor_present(&x.tensor_scale)) {
        tensor_set_float(&x.tensor_scale, 0, o->coded.tensor_scale);
    }
    if (o->facts.x_form != X_AS_CODES) {
        write_floats(o, x.codes);
    } else {
        (activation_is_float(&x.scheme) ? write_float_codes : write_whole_codes)(o, &x);
    }
}
