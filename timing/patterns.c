/* Values for the inputs. Zeros would flatter a kernel, since they draw less power. */
#include "base/random.h"
#include "base/status.h"
#include "base/tensor.h"
#include "timing/operands.h"

#include <math.h>

/* 256 times a prime: repeats stay aligned, and do not line up with rows. */
enum {
    PATTERN_ELEMENTS = 256 * 257
};

typedef struct source {
    const workload *w;
    const qc_call *call;
    const qc_tensor *pattern;
    rng random;
} source;

static int64_t zero_point(source *s) {
    int64_t levels = INT64_C(1) << s->w->bits;
    return s->w->contract.symmetric == QC_ALWAYS ? levels / 2
                                                 : rng_between(&s->random, 1, levels - 1);
}

static double level(const source *s, int64_t index) {
    double middle = (double)(qc_tensor_count(s->pattern) - 1) / 2;
    double position = ((double)index - middle) / (middle + 0.5);
    return s->pattern->dtype == QC_I8 ? rint(111 * position)
                                      : 2.7 * position / sqrt((double)s->call->k + 1);
}

static double next_value(source *s, operand_values values, int64_t index) {
    int64_t levels = INT64_C(1) << s->w->bits;
    switch (values) {
    case VALUES_GAUSSIAN:
        return rng_gaussian(&s->random);
    case VALUES_SCALES:
        return (1 + rng_uniform(&s->random)) / 256;
    case VALUES_CODES:
        return (double)rng_below(&s->random, levels);
    case VALUES_SIGNED_CODES:
        return (double)rng_below(&s->random, levels) - (double)levels / 2;
    case VALUES_ZEROS:
        return (double)zero_point(s);
    case VALUES_GROUPS:
        return floor((double)index / (double)s->call->group_size);
    case VALUES_PERMUTATION:
        return (double)index;
    case VALUES_SIGNS:
        return rng_bool(&s->random) ? 1 : -1;
    default:
        return level(s, index);
    }
}

static void store(const qc_tensor *tensor, int64_t index, double value) {
    if (is_float_dtype(tensor->dtype)) {
        tensor_set_float(tensor, index, (float)value);
    } else if (tensor->dtype == QC_F64) {
        ((double *)tensor->data)[index] = value;
    } else if (tensor->dtype == QC_I32) {
        ((int32_t *)tensor->data)[index] = (int32_t)value;
    } else {
        ((uint8_t *)tensor->data)[index] = (uint8_t)(int)value;
    }
}

static void shuffle(source *s) {
    int32_t *values = s->pattern->data;
    for (int64_t i = qc_tensor_count(s->pattern) - 1; i > 0; i--) {
        int64_t other = rng_below(&s->random, i + 1);
        int32_t value = values[i];
        values[i] = values[other];
        values[other] = value;
    }
}

static void fill(source *s, operand_values values) {
    if (values == VALUES_BITS) {
        uint8_t *bytes = s->pattern->data;
        for (size_t i = 0, size = qc_tensor_bytes(s->pattern); i < size; i++) {
            bytes[i] = (uint8_t)rng_next(&s->random);
        }
        return;
    }
    for (int64_t i = 0, count = qc_tensor_count(s->pattern); i < count; i++) {
        store(s->pattern, i, next_value(s, values, i));
    }
    if (values == VALUES_PERMUTATION || (values == VALUES_GROUPS && s->w->act_order)) {
        shuffle(s);
    }
}

/* One row of qzeros for 32 columns. The reference packs it, since the zero rules differ. */
static qc_status pack_zeros(source *s, qc_tensor *pattern, qc_error *error) {
    enum {
        SIDE = 32
    };
    uint8_t codes[SIDE * SIDE] = {0};
    int32_t zeros[SIDE];
    for (int i = 0; i < SIDE; i++) {
        zeros[i] = (int32_t)zero_point(s);
    }
    const qc_param *rule = qc_parameter(s->call, "zero_rule");
    qc_call pack = {.format = s->w->format, .op = "pack"};
    qc_set_int(&pack, "bits", s->w->bits);
    qc_set_text(&pack, "zero_rule", rule->text);
    qc_set_input(&pack, "q", matrix_view(codes, QC_U8, SIDE, SIDE));
    qc_set_input(&pack, "zeros", matrix_view(zeros, QC_I32, 1, SIDE));
    TRY(qc_run(qc_reference(), &pack, NULL, error));
    qc_status status = qc_tensor_convert(qc_output(&pack, "qzeros"), QC_I32, pattern, error);
    qc_free_outputs(&pack);
    return status;
}

qc_status workload_pattern(const workload *w, const qc_call *call, const qc_argument *input,
                           qc_tensor *pattern, qc_error *error) {
    operand_values values = operand_values_of(call->format, input->name);
    source s = {w, call, pattern, rng_seeded(w->seed, (uint64_t)(input - call->inputs))};
    if (values == VALUES_PACKED_ZEROS) {
        return pack_zeros(&s, pattern, error);
    }
    int64_t count = qc_tensor_count(&input->tensor);
    bool repeats = values != VALUES_GROUPS && values != VALUES_PERMUTATION;
    *pattern = vector_view(NULL, input->tensor.dtype,
                           repeats && count > PATTERN_ELEMENTS ? PATTERN_ELEMENTS : count);
    TRY(qc_tensor_allocate(pattern, error));
    fill(&s, values);
    return QC_OK;
}
