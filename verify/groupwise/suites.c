/* Making the suites, and their options, from the formats' descriptions. */
#include "base/status.h"
#include "formats/list.h"
#include "verify/groupwise/groupwise.h"
#include "verify/merged_scales.h"

#include <pthread.h>

#define ENUMERATE_FORMAT(name) INDEX_OF_##name,

enum {
    FOR_EACH_GROUPWISE_FORMAT(ENUMERATE_FORMAT) GROUPWISE_FORMAT_COUNT,
    MAX_SUITES = GROUPWISE_FORMAT_COUNT * (MAX_PRODUCTS + 1)
};

/* The planner gives each option cases of its own, beside those with none. */
_Static_assert((int)MAX_GROUPWISE_OPTIONS < (int)MAX_VARIANTS, "case_space.variants is too short");

static groupwise_product products[MAX_SUITES];
static check_suite suites[MAX_SUITES];
static size_t suite_count;

static uint32_t option_if(bool condition, groupwise_option option) {
    return condition ? QC_BIT(option) : 0;
}

static uint32_t add_option(groupwise_product *p, const char *name) {
    p->option_names[p->option_count] = name;
    return QC_BIT(p->option_count++);
}

static void append_limits(qc_error *text, const format_product *product) {
    for (int bits = 1; bits <= BYTE_BITS; bits++) {
        if (product->widths & QC_BIT(bits)) {
            error_append(text, " %d-bit", bits);
        }
    }
    for (qc_dtype dtype = QC_NONE; product->dtypes >> dtype; dtype++) {
        if (product->dtypes & QC_BIT(dtype)) {
            error_append(text, " %s", qc_dtype_name(dtype));
        }
    }
}

/* A kernel with no case has often named the wrong one of the format's products, so the notes point
 * to the others. */
static void write_notes(groupwise_product *p) {
    const char *op = p->product->op;
    qc_error types = {NOTE_ON_ALL "the operation has none of these widths and types"};
    qc_error bias;
    qc_describe(&bias, NOTE_ON_ALL "the contract requires a bias, and %s has none", op);
    if (p->product->widths || p->product->dtypes) {
        error_append(&types, "; %s's %s is", p->format->name, op);
        append_limits(&types, p->product);
    }
    for (int i = 0; i < MAX_PRODUCTS && p->format->products[i].op; i++) {
        const format_product *other = &p->format->products[i];
        if (other != p->product && !other->widths && !other->dtypes) {
            error_append(&types, ", but `%s` takes all", other->op);
        }
        if (other->has_bias) {
            error_append(&bias, "; %s has one in `%s`", p->format->name, other->op);
        }
    }
    snprintf(p->other_types_note, NOTE_SIZE, "%.*s", NOTE_SIZE - 1, types.message);
    snprintf(p->no_bias_note, NOTE_SIZE, "%.*s", NOTE_SIZE - 1, bias.message);
    snprintf(p->uneven_groups_note, NOTE_SIZE,
             "%s on layers whose groups are uneven: it cannot take them", op);
}

static groupwise_product describe_product(const weight_format *format,
                                          const format_product *product, bool takes_codes) {
    groupwise_product p = {
        .takes_codes = takes_codes,
        .sample = format_sample_layer(format).layout,
        .format = format,
        .product = product,
        .option_names = {[OPTION_BIAS] = "bias",
                         [OPTION_ASYMMETRIC] = "asymmetric",
                         [OPTION_ACT_ORDER] = "act-order",
                         [OPTION_SHARD] = "shard",
                         [OPTION_NO_GROUP_INDEX] = "no-g_idx",
                         [OPTION_BATCHED] = "batched"},
        .option_count = COMMON_OPTION_COUNT,
        .options = option_if(product->has_bias, OPTION_BIAS) |
                   option_if(format->zeros != NEVER_STORED, OPTION_ASYMMETRIC) |
                   option_if(format->group_index != NEVER_STORED, OPTION_ACT_ORDER) |
                   option_if(format->has_shards && !product->group_multiple, OPTION_SHARD) |
                   option_if(product->takes_batch_axes && !takes_codes, OPTION_BATCHED),
        .complete_options = option_if(format->group_index == USUALLY_STORED, OPTION_NO_GROUP_INDEX),
    };
    while (p.switch_count < MAX_PRODUCT_SWITCHES && product->switches[p.switch_count].name) {
        p.options |= add_option(&p, product->switches[p.switch_count++].name);
    }
    for (int i = 1; i < MAX_FORMAT_VARIANTS && format->variants[i].name; i++) {
        p.variant_options |= add_option(&p, format->variants[i].name);
    }
    p.complete_options |= p.variant_options;
    p.has_plain_groups =
        p.sample.levels == LEVELS_WHOLE && format->scale_dtype_rule != SCALES_FIXED &&
        !layout_stores(&p.sample, ROLE_SUPER_SCALE) && !layout_stores(&p.sample, ROLE_MIN) &&
        !format_param_name(format, DIM_BLOCK_ROWS);
    write_notes(&p);
    return p;
}

static void add_suite(const weight_format *format, const format_product *product,
                      bool takes_codes) {
    groupwise_product *context = &products[suite_count];
    *context = describe_product(format, product, takes_codes);
    suites[suite_count++] = (check_suite){
        .format = format->name,
        .op = takes_codes ? "gemm_quantized" : product->op,
        .probes = product_probe_names,
        .options = context->option_names,
        .describe_space = groupwise_describe_space,
        .draw_options = groupwise_draw_options,
        .fit = groupwise_fit,
        .plan_layer = groupwise_plan_layer,
        .describe = groupwise_describe,
        .fill = groupwise_fill,
        .context = context,
    };
}

static void make_suites(void) {
    for (size_t i = 0; format_at(i); i++) {
        const weight_format *format = format_at(i);
        for (int j = 0; j < MAX_PRODUCTS && format->products[j].op; j++) {
            add_suite(format, &format->products[j], false);
        }
        if (format_is_groupwise(format)) {
            add_suite(format, format_fullest_product(format), true);
        }
    }
}

const check_suite *groupwise_suite_at(size_t index) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, make_suites);
    return index < suite_count ? &suites[index] : NULL;
}

uint32_t options_excluded(const target *t) {
    const qc_contract *contract = &t->contract;
    bool has_no_usual_bias = product_of(t)->product->is_usually_f32 && !contract->complete;
    bool asks_for_bias = contract->bias == QC_ALWAYS;
    return option_if(contract->bias == QC_NEVER || (has_no_usual_bias && !asks_for_bias),
                     OPTION_BIAS) |
           option_if(contract->symmetric == QC_ALWAYS, OPTION_ASYMMETRIC) |
           option_if(contract->act_order == QC_NEVER, OPTION_ACT_ORDER) |
           option_if(contract->act_order == QC_NEVER, OPTION_SHARD);
}

uint32_t options_required(const target *t) {
    const qc_contract *contract = &t->contract;
    uint32_t required = option_if(contract->bias == QC_ALWAYS, OPTION_BIAS) |
                        option_if(contract->symmetric == QC_NEVER, OPTION_ASYMMETRIC) |
                        option_if(contract->act_order == QC_ALWAYS, OPTION_ACT_ORDER);
    return required & product_of(t)->options;
}
