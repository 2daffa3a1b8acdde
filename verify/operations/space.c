/* The cases that one of these operations has, as the planner needs to know them. */
#include "base/sizes.h"
#include "base/status.h"
#include "verify/attempt.h"
#include "verify/block_rows.h"
#include "verify/operations/codecs.h"
#include "verify/operations/layer.h"

enum {
    FLOATS = QC_BIT(QC_F32) | QC_BIT(QC_F16) | QC_BIT(QC_BF16),
    LAYER_ROWS = 33,
    /* A larger block of the rotation is left to the operation's default. */
    LARGEST_EXPLICIT_BLOCK = 32
};

static uint32_t dtypes_of(const target *t) {
    const checked_op *op = t->suite->context;
    if (!(op->uses & USES_DTYPE)) {
        return QC_BIT(QC_NONE);
    }
    return t->contract.dtypes ? t->contract.dtypes & FLOATS : FLOATS;
}

static int32_t probe_or(const case_space *space, data_kind wanted, int32_t otherwise) {
    return space->probes & QC_BIT(wanted) ? (int32_t)wanted : otherwise;
}

static void describe_probes(const target *t, case_space *space) {
    const checked_op *op = t->suite->context;
    for (int32_t probe = 0; probe < DATA_COUNT; probe++) {
        check_case richest = {.probe = probe, .options = space->bias_option};
        if (op->probes & QC_BIT(probe) && (!op->has_case || op->has_case(t, &richest))) {
            *(probe_is_refusal(probe) ? &space->refusal_probes : &space->probes) |= QC_BIT(probe);
        }
    }
    space->sized_probes =
        space->probes & (QC_BIT(DATA_SPARSE_W) | QC_BIT(DATA_DENSE_TOP) | QC_BIT(DATA_INTEGERS) |
                         QC_BIT(DATA_EDGES) | QC_BIT(DATA_ISOLATION) | QC_BIT(DATA_REALISTIC));
    bool sums_floats = space->probes & QC_BIT(DATA_SPARSE_W);
    space->bounded_probes = sums_floats ? QC_BIT(DATA_REALISTIC) : 0;
    space->plain_probe = __builtin_ctz(space->probes);
    space->bias_probe = probe_or(space, DATA_SPARSE_W, space->plain_probe);
    space->every_term_probe = probe_or(space, DATA_DENSE, space->bias_probe);
    space->precise_probe = space->every_term_probe;
    space->wide_x_probe = space->every_term_probe;
    space->significand_probes = space->probes & (QC_BIT(DATA_BITS_X) | QC_BIT(DATA_BITS_SCALE));
    space->largest_sum_probe = probe_or(space, DATA_DENSE_TOP, space->every_term_probe);
    space->realistic_probe = probe_or(space, DATA_REALISTIC, space->plain_probe);
}

static void add_variant(case_space *space, uint32_t options) {
    for (int32_t i = 0; i < space->variant_count; i++) {
        if (space->variants[i] == options) {
            return;
        }
    }
    space->variants[space->variant_count++] = options;
}

void operation_describe_space(const target *t, case_space *space) {
    const checked_op *op = t->suite->context;
    uint32_t options = options_within_contract(t, offered_options(op));
    *space = (case_space){
        .has_m = op->uses & USES_M,
        .has_n = op->uses & USES_N,
        .has_groups = op->grouping != NO_GROUPS && op->grouping != BLOCKS,
        .tile_rows = op->tile_rows,
        .has_strided_x = op->uses & USES_STRIDE,
        .takes_any_scale_dtype = t->contract.complete && op->uses & USES_SCALE_DTYPE,
        .widths = op->uses & USES_BITS ? t->contract.bits : QC_BIT(0),
        .dtypes = dtypes_of(t),
        .required_options = options_within_contract(t, 0),
        .bias_option = options & WITH_BIAS,
        .tensor_options = options & (WITH_BIAS | WITH_ASYMMETRY | WITH_ACT_ORDER),
        .unusual_options = ~(uint32_t)(WITH_BIAS | WITH_ASYMMETRY),
    };
    describe_probes(t, space);
    add_variant(space, space->required_options);
    for (size_t i = 0; i < LENGTH(op->variants) && op->variants[i]; i++) {
        add_variant(space, options_within_contract(t, op->variants[i]));
    }
}

uint32_t operation_draw_options(const target *t, uint32_t given, rng *random) {
    const checked_op *op = t->suite->context;
    int64_t count = 0;
    while (count < (int64_t)LENGTH(op->variants) && op->variants[count]) {
        count++;
    }
    int64_t drawn = rng_below(random, count + 1);
    return options_within_contract(t, given | (drawn < count ? op->variants[drawn] : 0));
}

static qc_dtype scale_dtype_for(const target *t, qc_dtype dtype) {
    const checked_op *op = t->suite->context;
    if (!(op->uses & USES_SCALE_DTYPE)) {
        return QC_NONE;
    }
    if (op->format && dtype) {
        return format_scale_dtype(op->format, t->contract.scale_dtype, dtype);
    }
    return t->contract.scale_dtype && dtype ? t->contract.scale_dtype : dtype;
}

static void fit_sizes(const checked_op *op, check_case *c) {
    int64_t k_multiple = max_i64(op->k_multiple, 1);
    int64_t n_multiple = 1;
    if (op->is_packed) {
        layer_dims least = {.n = 1, .k = 1, .group_size = 1, .bits = codec_bits(op->format, c)};
        format_fit(op->format, &least);
        n_multiple = least.n;
        k_multiple = least.k;
    }
    int64_t group = c->group_size;
    if (op->format && op->format->least_group_size) {
        group = format_fit_group_size(op->format, group < 0 ? c->k : group);
    }
    bool divides_k = op->grouping == WHOLE_GROUPS && group > 0;
    c->k = round_up(c->k, divides_k ? lcm_i64(k_multiple, group) : k_multiple);
    group = group < 0 ? c->k : group;
    if (op->grouping == FLAT_GROUPS && group > 0) {
        n_multiple = lcm_i64(n_multiple, group / gcd_i64(group, c->k));
    }
    c->n = round_up(c->n, n_multiple);
    bool explicit_block =
        is_power_of_two(group) && c->k % group == 0 && group <= LARGEST_EXPLICIT_BLOCK;
    bool has_none = op->grouping == NO_GROUPS || (op->grouping == BLOCKS && !explicit_block);
    c->group_size = has_none ? 0 : group;
}

void operation_fit(const target *t, check_case *c) {
    const checked_op *op = t->suite->context;
    uint32_t needed = c->options & WITH_SHARD ? WITH_ACT_ORDER : 0;
    needed |= c->probe == DATA_BITS_BIAS ? WITH_BIAS : 0;
    /* Only the integer sums show a lane that wraps, but not every kernel can give them. */
    needed |= c->probe == DATA_DENSE_TOP ? WITH_ACC : 0;
    c->options |= options_within_contract(t, needed & offered_options(op));
    if (c->scale_dtype == QC_NONE) {
        c->scale_dtype = scale_dtype_for(t, c->dtype);
    }
    fit_sizes(op, c);
    fit_block_rows(t, c);
}

/* The layer's own type if the kernel takes it. With many rows a 16-bit type comes first, since that
 * is what tensor cores take. */
static qc_dtype layer_dtype(const target *t, int64_t rows) {
    qc_dtype own = t->layer->info.dtype;
    qc_dtype wanted = rows > 1 && own == QC_F32 ? QC_BF16 : own;
    return dtypes_of(t) & QC_BIT(wanted) ? wanted : (qc_dtype)__builtin_ctz(dtypes_of(t));
}

static qc_status add_layer_case(const target *t, int64_t rows, uint32_t options, case_list *list,
                                qc_error *error) {
    const checked_op *op = t->suite->context;
    case_space space;
    operation_describe_space(t, &space);
    check_case c = {.probe = space.realistic_probe, .seed = t->options->seed};
    if (!fit_case_to_layer(t, &c)) {
        return QC_OK;
    }
    options |= options_of_layer(t->layer) & offered_options(op);
    c.options = options_within_contract(t, options);
    c.layer = t->layer_number;
    c.m = space.has_m ? rows : 0;
    c.dtype = layer_dtype(t, c.m);
    c.scale_dtype = scale_dtype_for(t, c.dtype);
    packed_layer stored;
    if (space.takes_any_scale_dtype && loaded_layer_lay_out(t->layer, &stored, NULL) == QC_OK) {
        c.scale_dtype = stored.layout.dims.scale_dtype;
    }
    qc_call call;
    return case_plan(t, &c, &call, NULL) == QC_OK ? case_list_add(list, &c, error) : QC_OK;
}

qc_status operation_plan_layer(const target *t, case_list *list, qc_error *error) {
    const checked_op *op = t->suite->context;
    TRY(add_layer_case(t, 1, 0, list, error));
    return add_layer_case(t, LAYER_ROWS, op->layer_options, list, error);
}
