#include "verify/operations/codecs.h"

#include "base/status.h"
#include "formats/list.h"
#include "verify/block_rows.h"
#include "verify/operations/layer.h"

#include <pthread.h>

typedef struct codec {
    const char *op;
    codec_builder *of_matrix; /* for a groupwise format */
    codec_builder *of_run;    /* for an operation on codes alone, without their zero points */
} codec;

static const codec CODECS[] = {
    {"quantize", build_quantize, NULL},
    {"pack", build_pack, build_flat_pack},
    {"unpack", build_unpack, build_flat_unpack},
    {"dequantize", build_dequantize, NULL},
    {"make_sequential", build_make_sequential, NULL},
    {"swizzle", build_swizzle, NULL},
    {"unswizzle", build_unswizzle, NULL},
    {"expand_absmax", build_expand_absmax, NULL},
};

typedef struct codec_suite {
    check_suite suite;
    checked_op op;
    const char *options[OPERATION_OPTION_COUNT + 1];
} codec_suite;

static codec_suite suites[FORMAT_COUNT * LENGTH(CODECS)];
static size_t suite_count;

static codec_builder *builder_for(const weight_format *format, const codec *kind,
                                  const qc_op_info *info) {
    if (kind->of_run && strcmp(info->inputs[0].name, "codes") == 0) {
        return kind->of_run;
    }
    if (!format_is_groupwise(format)) {
        return NULL;
    }
    bool gives_codes = kind->of_run && strcmp(info->outputs[0].name, "codes") == 0;
    return gives_codes ? kind->of_run : kind->of_matrix;
}

static void add_suite(const weight_format *format, const codec *kind) {
    const qc_op_info *info = NULL;
    if (qc_op_find(format->name, kind->op, &info, NULL) != QC_OK ||
        !builder_for(format, kind, info)) {
        return;
    }
    codec_suite *added = &suites[suite_count++];
    added->op.format = format;
    builder_for(format, kind, info)(format, info, &added->op);
    memcpy(added->options, operation_options, FIRST_VARIANT_OPTION * sizeof *added->options);
    for (int i = 1; i < MAX_FORMAT_VARIANTS; i++) {
        added->options[FIRST_VARIANT_OPTION + i - 1] = format->variants[i].name;
    }
    added->suite = (check_suite){OPERATION_FUNCTIONS, .format = format->name, .op = kind->op,
                                 .options = added->options, .context = &added->op};
}

static void add_suites(void) {
    for (size_t i = 0; format_at(i); i++) {
        for (size_t j = 0; j < LENGTH(CODECS); j++) {
            add_suite(format_at(i), &CODECS[j]);
        }
    }
}

const check_suite *codec_suite_at(size_t index) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, add_suites);
    return index < suite_count ? &suites[index].suite : NULL;
}

const qc_op_info *codec_info(const target *t) {
    const qc_op_info *info = NULL;
    qc_op_find(t->suite->format, t->suite->op, &info, NULL);
    return info;
}

int32_t codec_bits(const weight_format *format, const check_case *c) {
    return c->bits ? c->bits : __builtin_ctz(format->widths);
}

static uint32_t codec_variant_option(int32_t variant) {
    return QC_BIT(FIRST_VARIANT_OPTION + variant - 1);
}

/* A complete kernel takes any variant, and so reads a checkpoint's layer as it is stored. */
static int32_t variant_of(const target *t, const check_case *c) {
    const weight_format *format = codec_format(t);
    for (int32_t variant = 1; variant < MAX_FORMAT_VARIANTS; variant++) {
        if (case_has(c, codec_variant_option(variant))) {
            return variant;
        }
    }
    packed_layer stored;
    if (t->layer && t->contract.complete &&
        loaded_layer_lay_out(t->layer, &stored, NULL) == QC_OK) {
        return stored.layout.dims.variant;
    }
    const char *declared = format_declared_variant(format, &t->contract);
    return declared ? format_find_variant(format, declared) : 0;
}

layer_dims codec_dims(const target *t, const check_case *c) {
    layer_dims dims = {.n = c->n,
                       .k = c->k,
                       .group_size = c->group_size,
                       .bits = codec_bits(codec_format(t), c),
                       .variant = variant_of(t, c),
                       .dtype = c->dtype ? c->dtype : QC_F32,
                       .has_zeros = case_has(c, WITH_ASYMMETRY)};
    set_block_rows(t, c, &dims);
    return dims;
}

uint32_t matrix_uses(const weight_format *format) {
    return format_param_name(format, DIM_BITS) ? USES_N | USES_BITS : USES_N;
}

void add_format_variants(const weight_format *format, uint32_t options, checked_op *op) {
    for (int32_t i = 1; i < MAX_FORMAT_VARIANTS && format->variants[i].name; i++) {
        add_codec_variant(op, options | codec_variant_option(i));
    }
}

void add_codec_variant(checked_op *op, uint32_t options) {
    size_t count = 0;
    while (op->variants[count]) {
        count++;
    }
    op->variants[count] = options;
}
