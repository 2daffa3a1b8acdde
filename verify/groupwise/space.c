/* The cases that a groupwise product has, as the planner needs to know them. */
#include "base/sizes.h"
#include "base/status.h"
#include "formats/packing.h"
#include "verify/block_rows.h"
#include "verify/groupwise/groupwise.h"
#include "verify/probes/scaled/scaled.h"

enum {
    FLOAT_DTYPES = QC_BIT(QC_F16) | QC_BIT(QC_BF16) | QC_BIT(QC_F32),
    /* The chance that a case has an option is given in eighths. */
    CHANCE_UNITS = 8,
    /* The rows of x for a checkpoint's layer, besides a single one. */
    FEW_ROWS = 6,
    HOST_PROMPT_ROWS = 32,
    DEVICE_PROMPT_ROWS = 144
};

static qc_dtype scale_dtype_for(const target *t, qc_dtype dtype) {
    return format_scale_dtype(product_of(t)->format, t->contract.scale_dtype, dtype);
}

/* In a contract and in a product, an empty set stands for no limit. */
static uint32_t within(uint32_t set, uint32_t limit) {
    return limit ? set & limit : set;
}

static uint32_t dtypes_of(const target *t) {
    const format_product *product = product_of(t)->product;
    if (product->is_usually_f32 && !t->contract.dtypes && !t->contract.complete) {
        return QC_BIT(QC_F32);
    }
    return within(within(FLOAT_DTYPES, t->contract.dtypes), product->dtypes);
}

static uint32_t possible_options(const target *t) {
    const groupwise_product *product = product_of(t);
    uint32_t options = product->options | (t->contract.complete ? product->complete_options : 0);
    if (strcmp(t->format->name, t->format->family) != 0) {
        options &= ~product->variant_options; /* the format's name has chosen one */
    }
    if (t->contract.act_order == QC_ALWAYS) {
        options &= ~QC_BIT(OPTION_NO_GROUP_INDEX);
    }
    return options & ~options_excluded(t);
}

static int32_t probe_or(const case_space *space, product_probe wanted, int32_t otherwise) {
    return space->probes & QC_BIT(wanted) ? (int32_t)wanted : otherwise;
}

static void describe_probes(const target *t, uint32_t options, case_space *space) {
    for (int32_t probe = 0; probe < PROBE_COUNT; probe++) {
        check_case richest = {.probe = probe, .options = options};
        space->probes |= probe_applies(t, &richest) ? QC_BIT(probe) : 0;
        space->bounded_probes |= probe_is_realistic(probe) ? QC_BIT(probe) : 0;
    }
    uint32_t of_quantizer = QC_BIT(PROBE_PINS) | QC_BIT(PROBE_NEIGHBOURS) | QC_BIT(PROBE_ROUNDING);
    space->sized_probes = space->probes & (QC_BIT(PROBE_SPARSE_W) | QC_BIT(PROBE_DENSE_TOP) |
                                           QC_BIT(PROBE_DENSE_WIDE) | QC_BIT(PROBE_REALISTIC) |
                                           QC_BIT(PROBE_ISOLATION) | QC_BIT(PROBE_GAUSSIAN_X) |
                                           QC_BIT(PROBE_CODES) | of_quantizer);
    space->read_back_probes =
        space->probes & (QC_BIT(PROBE_ROUNDING) | QC_BIT(PROBE_CLAMP) | QC_BIT(PROBE_SCALE));
    space->enumerating_probes =
        space->read_back_probes |
        (space->probes & (QC_BIT(PROBE_CODES) | QC_BIT(PROBE_PINS) | QC_BIT(PROBE_ACCUMULATOR)));
    space->plain_probe = PROBE_SPARSE_X;
    space->bias_probe = PROBE_SPARSE_W;
    space->every_term_probe = probe_or(space, PROBE_DENSE, PROBE_SPARSE_W);
    space->precise_probe = probe_or(space, PROBE_GAUSSIAN, PROBE_SPARSE_W);
    space->wide_x_probe = probe_or(space, PROBE_DENSE_WIDE, space->every_term_probe);
    space->largest_sum_probe = probe_or(space, PROBE_DENSE_TOP, PROBE_SPARSE_W);
    space->realistic_probe = PROBE_REALISTIC;
    /* Sums draw on a part of the codes, and pinned values do not round, so the probes that show the
     * rest meet every path too. */
    uint32_t of_x = space->wide_x_probe == PROBE_DENSE_WIDE ? 0 : QC_BIT(PROBE_BITS_X);
    space->significand_probes = space->probes & (QC_BIT(PROBE_BITS_SCALE) | of_x |
                                                 QC_BIT(PROBE_CODES) | QC_BIT(PROBE_ROUNDING));
}

static void add_notes(const target *t, case_space *space) {
    const groupwise_product *product = product_of(t);
    const char **note = space->notes;
    if (t->contract.accumulate != QC_F32) {
        *note++ = "the dense probes: their sums are exact only in an f32 accumulator";
    }
    if (!space->widths || !space->dtypes) {
        *note = product->other_types_note;
    } else if (t->contract.bias == QC_ALWAYS && !product->product->has_bias) {
        *note = product->no_bias_note;
    }
}

void groupwise_describe_space(const target *t, case_space *space) {
    const groupwise_product *product = product_of(t);
    uint32_t options = possible_options(t);
    uint32_t usual = QC_BIT(OPTION_BIAS) | QC_BIT(OPTION_ASYMMETRIC);
    *space = (case_space){
        .has_m = true,
        .has_n = true,
        .has_groups = true,
        .has_strided_x = true,
        .has_costly_values = uses_scaled_probes(t, &(check_case){0}),
        .takes_any_scale_dtype = t->contract.complete && !product->product->dtypes &&
                                 !format_products_fix_scale_dtype(product->format),
        .widths = within(t->contract.bits, product->product->widths),
        .dtypes = dtypes_of(t),
        .required_options = options_required(t),
        .bias_option = options & QC_BIT(OPTION_BIAS),
        .batched_option = options & QC_BIT(OPTION_BATCHED),
        .tensor_options = options & (usual | QC_BIT(OPTION_ACT_ORDER)),
        .unusual_options = ~(usual | product->variant_options),
    };
    describe_probes(t, options, space);
    space->variants[space->variant_count++] = space->required_options;
    for (int32_t option = 0; option < product->option_count; option++) {
        if (options & QC_BIT(option)) {
            space->variants[space->variant_count++] =
                space->required_options | QC_BIT(option) | (options & QC_BIT(OPTION_ASYMMETRIC));
        }
    }
    add_notes(t, space);
}

/* How an option is drawn. */
typedef struct option_rule {
    int64_t chance;
    uint32_t rivals; /* a case that has one of these does not get the option */
} option_rule;

/* Groups in order are the usual ones, and take the fastest paths. */
static const option_rule COMMON_RULES[COMMON_OPTION_COUNT] = {
    [OPTION_BIAS] = {4},
    [OPTION_ASYMMETRIC] = {6},
    [OPTION_ACT_ORDER] = {2, QC_BIT(OPTION_NO_GROUP_INDEX)},
    [OPTION_SHARD] = {1, QC_BIT(OPTION_NO_GROUP_INDEX)},
    [OPTION_NO_GROUP_INDEX] = {2, QC_BIT(OPTION_ACT_ORDER) | QC_BIT(OPTION_SHARD)},
    [OPTION_BATCHED] = {1},
};

/* Half of the cases leave the parameter alone. The switches that set it share the other half. */
static option_rule rule_of_switch(const groupwise_product *product, int32_t index) {
    const product_switch *switches = product->product->switches;
    uint32_t rivals = 0;
    int64_t count = 1;
    for (int32_t i = 0; i < product->switch_count; i++) {
        if (i != index && strcmp(switches[i].value.name, switches[index].value.name) == 0) {
            rivals |= QC_BIT(COMMON_OPTION_COUNT + i);
            count++;
        }
    }
    return (option_rule){CHANCE_UNITS / 2 / count, rivals};
}

static option_rule rule_of(const groupwise_product *product, int32_t option) {
    if (option < COMMON_OPTION_COUNT) {
        return COMMON_RULES[option];
    }
    int32_t variant = option - variant_option(product, 0);
    if (variant < 1) {
        return rule_of_switch(product, option - COMMON_OPTION_COUNT);
    }
    /* A variant that has a format name of its own is common in files. */
    bool is_common = product->format->variants[variant].format_name;
    return (option_rule){is_common ? 3 : 1, product->variant_options};
}

uint32_t groupwise_draw_options(const target *t, uint32_t given, rng *random) {
    const groupwise_product *product = product_of(t);
    uint32_t possible = possible_options(t);
    uint32_t options = given;
    for (int32_t option = 0; option < product->option_count; option++) {
        option_rule rule = rule_of(product, option);
        if (rng_below(random, CHANCE_UNITS) < rule.chance && !(options & rule.rivals)) {
            options |= possible & QC_BIT(option);
        }
    }
    return options;
}

static void fit_sizes(const target *t, check_case *c) {
    const groupwise_product *product = product_of(t);
    scaled_facts facts = facts_of_x(t);
    int64_t x_multiple = activation_k_multiple(&facts.x.scheme);
    if (x_is_pinned(&facts)) {
        /* The pin of a tensor's scale takes a block of its own. */
        c->k = max_i64(c->k, facts.x.scheme.has_tensor_scale ? 2 * x_multiple : LEAST_QUANTIZED_K);
    }
    if (c->group_size < 0 && product->format->least_group_size) {
        c->group_size = c->k; /* the format takes the nearest that it has */
    }
    bool whole_rows = c->group_size < 0;
    layer_dims dims = {.n = c->n,
                       .k = c->k,
                       .group_size = whole_rows ? 1 : c->group_size,
                       .bits = c->bits,
                       .dtype = c->dtype,
                       .scale_dtype = c->scale_dtype};
    if (product->product->group_multiple) {
        dims.group_size = round_up(dims.group_size, product->product->group_multiple);
        dims.k = round_up(dims.k, dims.group_size);
    }
    /* K has to hold whole blocks of both operands. */
    do {
        dims.k = round_up(dims.k, x_multiple);
        format_fit(product->format, &dims);
    } while (dims.k % x_multiple != 0);
    c->n = dims.n;
    c->k = dims.k;
    c->group_size = whole_rows ? dims.k : dims.group_size;
}

void groupwise_fit(const target *t, check_case *c) {
    c->options |= options_needed_by(product_of(t), c->probe);
    c->options |= has_option(c, OPTION_SHARD) ? QC_BIT(OPTION_ACT_ORDER) : 0;
    /* A kernel may refuse batch axes, which must not cost it a check of its state or strides. */
    if (c->scenario != SCENARIO_PLAIN || c->strided) {
        c->options &= ~QC_BIT(OPTION_BATCHED);
    }
    if (c->scale_dtype == QC_NONE) {
        c->scale_dtype = scale_dtype_for(t, c->dtype);
    }
    fit_sizes(t, c);
    fit_block_rows(t, c);
}

/* The first of the kernel's types that is 16 bits wide, or else f32; QC_NONE if it has none. */
static qc_dtype narrowest_dtype(const target *t) {
    static const qc_dtype in_order[] = {QC_F16, QC_BF16, QC_F32};
    for (size_t i = 0; i < LENGTH(in_order); i++) {
        if (dtypes_of(t) & QC_BIT(in_order[i])) {
            return in_order[i];
        }
    }
    return QC_NONE;
}

/* The options that give a case the tensors of a checkpoint's layer. A kernel that cannot take its
 * act-order gets that option all the same, and so has no case on the layer. */
static uint32_t options_of_layer(const target *t, const packed_layer *layer) {
    const groupwise_product *product = product_of(t);
    const layer_dims *dims = &layer->layout.dims;
    uint32_t options = t->layer->info.has_bias ? QC_BIT(OPTION_BIAS) : 0;
    if (dims->has_zeros && product->format->zeros == STORED_IF_NEEDED) {
        options |= QC_BIT(OPTION_ASYMMETRIC);
    }
    options &= ~options_excluded(t);
    if (packed_layer_has_act_order(layer)) {
        options |= QC_BIT(OPTION_ACT_ORDER);
    }
    if (t->contract.complete && dims->variant > 0) {
        options |= QC_BIT(variant_option(product, dims->variant));
    }
    return (options | options_required(t)) & (product->options | product->complete_options);
}

/* A layer runs in its own type, or else in the first that the kernel takes. One in f32 also runs
 * in 16 bits, as it would be served. */
qc_status groupwise_plan_layer(const target *t, case_list *list, qc_error *error) {
    const qc_stored_layer *info = &t->layer->info;
    packed_layer layer;
    TRY(loaded_layer_lay_out(t->layer, &layer, error));
    check_case c = {.options = options_of_layer(t, &layer),
                    .n = info->out_features,
                    .k = info->in_features,
                    .group_size = info->group_size,
                    .bits = info->bits,
                    .layer = t->layer_number,
                    .seed = t->options->seed};
    if (block_heights_of(t)[0]) {
        bool has_one_block = layer.layout.dims.block_rows == c.n && c.n > 1;
        c.block_rows = has_one_block ? ALL_ROWS : (int32_t)layer.layout.dims.block_rows;
    }
    if (!groups_suit_product(product_of(t)->product, &c)) {
        case_list_note(list, product_of(t)->uneven_groups_note);
        return QC_OK;
    }
    qc_dtype own = dtypes_of(t) & QC_BIT(info->dtype) ? info->dtype : narrowest_dtype(t);
    const struct {
        int64_t m;
        product_probe probe;
        qc_dtype dtype;
    } runs[] = {
        {1, PROBE_REALISTIC, own},
        {FEW_ROWS, PROBE_REALISTIC_FEW, own},
        {subject_has_streams(t->subject) ? DEVICE_PROMPT_ROWS : HOST_PROMPT_ROWS, PROBE_REALISTIC,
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
