/* The cases that a grouped product has, as the planner needs to know them. */
#include "base/sizes.h"
#include "base/status.h"
#include "verify/grouped/probe.h"

static const qc_dtype DTYPES[] = {QC_F16, QC_BF16, QC_F32};

enum {
    ZERO_RULES = QC_BIT(OPTION_V1_ADD) | QC_BIT(OPTION_V1_WORD) | QC_BIT(OPTION_V2),
    /* exllama's groups hold whole words. */
    EVEN_GROUP_MULTIPLE = 8
};

static qc_dtype scale_dtype_for(const target *t, qc_dtype dtype) {
    const grouped_format *format = operation_of(t)->format;
    if (format->scale_dtype != QC_NONE) {
        return format->scale_dtype;
    }
    return t->contract.scale_dtype != QC_NONE ? t->contract.scale_dtype : dtype;
}

static uint32_t dtypes_of(const target *t) {
    uint32_t floats = QC_BIT(QC_F16) | QC_BIT(QC_BF16) | QC_BIT(QC_F32);
    uint32_t own = operation_of(t)->dtypes;
    return (t->contract.dtypes ? t->contract.dtypes : floats) & (own ? own : floats);
}

static uint32_t possible_options(const target *t) {
    uint32_t options =
        options_for(operation_of(t), t->contract.complete) & ~options_excluded(&t->contract);
    if (strcmp(t->format->name, t->format->family) != 0) {
        options &= ~ZERO_RULES; /* the format's name has chosen one */
    }
    if (t->contract.act_order == QC_ALWAYS) {
        options &= ~QC_BIT(OPTION_NO_G_IDX);
    }
    return options;
}

static void describe_probes(const target *t, uint32_t options, case_space *space) {
    for (int32_t probe = 0; probe < PROBE_COUNT; probe++) {
        check_case richest = {.probe = probe, .options = options};
        space->probes |= probe_applies(t, &richest) ? QC_BIT(probe) : 0;
        space->bounded_probes |= probe_is_realistic(probe) ? QC_BIT(probe) : 0;
    }
    space->sized_probes = space->probes & (QC_BIT(PROBE_SPARSE_W) | QC_BIT(PROBE_DENSE_TOP) |
                                           QC_BIT(PROBE_DENSE_WIDE) | QC_BIT(PROBE_REALISTIC) |
                                           QC_BIT(PROBE_ISOLATION) | QC_BIT(PROBE_GAUSSIAN_X));
    bool has_dense = space->probes & QC_BIT(PROBE_DENSE);
    space->plain_probe = PROBE_SPARSE_X;
    space->bias_probe = PROBE_SPARSE_W;
    space->every_term_probe = has_dense ? PROBE_DENSE : PROBE_SPARSE_W;
    space->precise_probe = has_dense ? PROBE_GAUSSIAN : PROBE_SPARSE_W;
    space->largest_sum_probe = has_dense ? PROBE_DENSE_TOP : PROBE_SPARSE_W;
    space->realistic_probe = PROBE_REALISTIC;
}

static void add_notes(const target *t, case_space *space) {
    const char **note = space->notes;
    if (t->contract.accumulate != QC_F32) {
        *note++ = "the dense probes: their sums are exact only in an f32 accumulator";
    }
    if (!space->widths || !space->dtypes) {
        *note = NOTE_ON_ALL "the operation has none of these widths and types; sym4's gemm is f32 "
                            "(16-bit x is `linear`), and exllama is 4-bit f16";
    } else if (t->contract.bias == QC_ALWAYS && !operation_of(t)->has_bias) {
        *note = NOTE_ON_ALL "the contract requires a bias; sym4 has one in `linear`, not in gemm";
    }
}

void grouped_describe_space(const target *t, case_space *space) {
    const grouped_operation *operation = operation_of(t);
    uint32_t options = possible_options(t);
    *space = (case_space){
        .has_m = true,
        .has_n = true,
        .has_groups = true,
        .has_strided_x = true,
        .takes_any_scale_dtype =
            t->contract.complete && !operation->format->fixed_scale_dtype && !operation->dtypes,
        .widths = t->contract.bits & (operation->bits ? operation->bits : UINT32_MAX),
        .dtypes = dtypes_of(t),
        .required_options = options_required(t),
        .bias_option = options & QC_BIT(OPTION_BIAS),
        .batched_option = options & QC_BIT(OPTION_BATCHED),
        .tensor_options =
            options & (QC_BIT(OPTION_BIAS) | QC_BIT(OPTION_ASYMMETRIC) | QC_BIT(OPTION_ACT_ORDER)),
        .unusual_options = ~(QC_BIT(OPTION_BIAS) | QC_BIT(OPTION_ASYMMETRIC) | ZERO_RULES),
    };
    describe_probes(t, options, space);
    space->variants[space->variant_count++] = space->required_options;
    for (int option = 0; option < OPTION_COUNT; option++) {
        if (options & QC_BIT(option)) {
            space->variants[space->variant_count++] =
                space->required_options | QC_BIT(option) | (options & QC_BIT(OPTION_ASYMMETRIC));
        }
    }
    add_notes(t, space);
}

uint32_t grouped_draw_options(const target *t, uint32_t given, rng *random) {
    /* In eighths. The plain forms of g_idx are the usual ones, and take the fastest paths. */
    static const int64_t chances[OPTION_COUNT] = {
        [OPTION_BIAS] = 4,        [OPTION_ASYMMETRIC] = 6,   [OPTION_ACT_ORDER] = 2,
        [OPTION_SHARD] = 1,       [OPTION_ALWAYS_FUSED] = 2, [OPTION_NEVER_FUSED] = 2,
        [OPTION_FUSED_REMAP] = 4, [OPTION_NO_HALF2] = 2,     [OPTION_NO_G_IDX] = 2,
        [OPTION_V1_ADD] = 1,      [OPTION_V1_WORD] = 1,      [OPTION_V2] = 3,
        [OPTION_BATCHED] = 1,
    };
    /* A case has at most one option of each of these sets. */
    static const uint32_t rivals[] = {
        ZERO_RULES,
        QC_BIT(OPTION_ALWAYS_FUSED) | QC_BIT(OPTION_NEVER_FUSED),
        QC_BIT(OPTION_ACT_ORDER) | QC_BIT(OPTION_NO_G_IDX),
        QC_BIT(OPTION_SHARD) | QC_BIT(OPTION_NO_G_IDX),
    };
    uint32_t possible = possible_options(t);
    uint32_t options = given;
    for (int i = 0; i < OPTION_COUNT; i++) {
        bool on = rng_below(random, 8) < chances[i] && possible & QC_BIT(i);
        for (size_t j = 0; j < LENGTH(rivals); j++) {
            on = on && !(rivals[j] & QC_BIT(i) && rivals[j] & options);
        }
        options |= on ? QC_BIT(i) : 0;
    }
    return options;
}

void grouped_fit(const target *t, check_case *c) {
    const grouped_operation *operation = operation_of(t);
    c->options |= c->probe == PROBE_BITS_BIAS ? QC_BIT(OPTION_BIAS) : 0;
    c->options |= c->probe == PROBE_BITS_ZERO ? QC_BIT(OPTION_ASYMMETRIC) : 0;
    c->options |= has_option(c, OPTION_SHARD) ? QC_BIT(OPTION_ACT_ORDER) : 0;
    /* A kernel may refuse batch axes, which must not cost it a check of its state or strides. */
    if (c->scenario != SCENARIO_PLAIN || c->strided) {
        c->options &= ~QC_BIT(OPTION_BATCHED);
    }
    if (c->scale_dtype == QC_NONE) {
        c->scale_dtype = scale_dtype_for(t, c->dtype);
    }
    bool whole_row = c->group_size < 0;
    c->group_size = whole_row ? 1 : c->group_size;
    if (operation->even_groups) {
        c->group_size = round_up(c->group_size, EVEN_GROUP_MULTIPLE);
        c->k = round_up(c->k, c->group_size);
    }
    operation->format->fit(c);
    c->group_size = whole_row ? c->k : c->group_size;
}

/* The first of the kernel's types that is 16 bits wide, or else f32; QC_NONE if it has none. */
static qc_dtype narrowest_dtype(const target *t) {
    for (size_t i = 0; i < LENGTH(DTYPES); i++) {
        if (dtypes_of(t) & QC_BIT(DTYPES[i])) {
            return DTYPES[i];
        }
    }
    return QC_NONE;
}

static check_case case_on_layer(const target *t) {
    const qc_stored_layer *info = &t->layer->info;
    check_case c = {.n = info->out_features,
                    .k = info->in_features,
                    .group_size = info->group_size,
                    .bits = info->bits,
                    .layer = t->layer_number,
                    .seed = t->options->seed};
    c.options = (info->has_bias ? QC_BIT(OPTION_BIAS) : 0) & ~options_excluded(&t->contract);
    c.options |= layer_has_act_order(t->layer) ? QC_BIT(OPTION_ACT_ORDER) : 0;
    c.options |=
        t->contract.complete && strcmp(info->format, "gptq_v2") == 0 ? QC_BIT(OPTION_V2) : 0;
    c.options = (c.options | options_required(t)) & options_for(operation_of(t), true);
    return c;
}

/* A layer runs in its own type, or else in the first that the kernel takes. One in f32 also runs
 * in 16 bits, as it would be served. */
qc_status grouped_plan_layer(const target *t, case_list *list, qc_error *error) {
    check_case c = case_on_layer(t);
    if (operation_of(t)->even_groups &&
        (c.k % c.group_size != 0 || c.group_size % EVEN_GROUP_MULTIPLE != 0)) {
        case_list_note(list, "exllama on layers whose groups are uneven: it cannot take them");
        return QC_OK;
    }
    qc_dtype stored = t->layer->info.dtype;
    qc_dtype own = dtypes_of(t) & QC_BIT(stored) ? stored : narrowest_dtype(t);
    const struct {
        int64_t m;
        grouped_probe probe;
        qc_dtype dtype;
    } runs[] = {
        {1, PROBE_REALISTIC, own},
        {6, PROBE_REALISTIC_FEW, own},
        {subject_has_streams(t->subject) ? 144 : 32, PROBE_REALISTIC,
         own == QC_F32 ? narrowest_dtype(t) : own},
    };
    /* The reference only has time to read each weight once. */
    for (size_t i = 0; i < (t->slow ? 1 : LENGTH(runs)) && own != QC_NONE; i++) {
        c.m = runs[i].m;
        c.probe = (int32_t)runs[i].probe;
        c.dtype = runs[i].dtype;
        c.scale_dtype = scale_dtype_for(t, c.dtype);
        TRY(case_list_add(list, &c, error));
    }
    return QC_OK;
}
