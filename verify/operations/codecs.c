#include "verify/operations/codecs.h"

#include "base/status.h"
#include "formats/list.h"

#include <pthread.h>

typedef struct codec {
    const char *op;
    codec_builder *of_matrix; /* for a groupwise format */
    codec_builder *of_run;    /* for an operation on one flat run of codes */
} codec;

static const codec CODECS[] = {
    {"quantize", build_quantize, NULL},
    {"pack", build_pack, build_flat_pack},
    {"unpack", build_unpack, build_flat_unpack},
    {"dequantize", build_dequantize, NULL},
    {"make_sequential", build_make_sequential, NULL},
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
    if (strcmp(info->inputs[0].name, "codes") == 0) {
        return kind->of_run;
    }
    if (!format_is_groupwise(format)) {
        return NULL;
    }
    return strcmp(info->outputs[0].name, "codes") == 0 ? kind->of_run : kind->of_matrix;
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

uint32_t matrix_uses(const weight_format *format) {
    return format_param_name(format, DIM_BITS) ? USES_N | USES_BITS : USES_N;
}

void add_codec_variant(checked_op *op, uint32_t options) {
    size_t count = 0;
    while (op->variants[count]) {
        count++;
    }
    op->variants[count] = options;
}
