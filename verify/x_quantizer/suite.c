/* The cases of a quantizer of x. */
#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "verify/operations/values.h"
#include "verify/x_quantizer/x_quantizer.h"

#include <pthread.h>

static const char *const probe_names[X_PROBE_COUNT + 1] = {
    [X_PROBE_PINS] = "pins",
    [X_PROBE_NEIGHBOURS] = "neighbours",
    [X_PROBE_ROUNDING] = "rounding",
    [X_PROBE_TIES] = "ties",
    [X_PROBE_CLAMP] = "clamp",
    [X_PROBE_SCALE] = "scale",
    [X_PROBE_EDGES] = "edges",
    [X_PROBE_BAD_NAN] = "bad-nan",
    [X_PROBE_BAD_INFINITY] = "bad-infinity",
};

/* A kernel that declares no word takes them all, and every other fact too. The options of its cases
 * choose: the first few change a fact, and each of the rest is a word. */
enum {
    OPTION_STATIC,
    OPTION_TIES_AWAY,
    OPTION_HALF_DIVISOR,
    OPTION_F16_SCALE,
    OPTION_BF16_SCALE,
    OPTION_E8M0_SCALE,
    OPTION_RULE_UP,
    OPTION_RULE_EVEN,
    FIRST_WORD_OPTION,
    MOST_WORDS = MAX_VARIANTS - 1,
    WORD_SIZE = 16
};

static const char PLAIN_WORD[] = "int8/32";
static const char *const open_words[] = {"int8/row",     "int8/tensor", "uint8/row",  "uint8/100",
                                         "uint8/tensor", "e4m3/128",    "e4m3/tensor"};

static const char *option_names[FIRST_WORD_OPTION + MOST_WORDS + 1] = {
    "static",     "ties-away",  "half-divisor", "f16-scale",
    "bf16-scale", "e8m0-scale", "rule-up",      "rule-even"};
static int word_count;

static const char *word_at(size_t index) {
    return index < LENGTH(open_words) ? open_words[index]
                                      : activation_fixed_word_at(index - LENGTH(open_words));
}

/* A slash would end the option in a case's name. */
static void name_word_options(void) {
    static char names[MOST_WORDS][WORD_SIZE];
    for (; word_count < MOST_WORDS && word_at((size_t)word_count); word_count++) {
        char *name = names[word_count];
        snprintf(name, WORD_SIZE, "%s", word_at((size_t)word_count));
        char *slash = strchr(name, '/');
        if (slash) {
            *slash = '-';
        }
        option_names[FIRST_WORD_OPTION + word_count] = name;
    }
}

static qc_contract contract_of_options(uint32_t options) {
    uint32_t words = options >> FIRST_WORD_OPTION;
    qc_contract facts = {.activations = words ? word_at((size_t)__builtin_ctz(words)) : PLAIN_WORD};
    facts.quantizes = options & QC_BIT(OPTION_STATIC) ? "static" : NULL;
    facts.ties = options & QC_BIT(OPTION_TIES_AWAY) ? "away" : NULL;
    facts.divisor = options & QC_BIT(OPTION_HALF_DIVISOR) ? INT8_MAX + 0.5f : 0;
    facts.x_scale_dtype = options & QC_BIT(OPTION_F16_SCALE) ? QC_F16 : QC_NONE;
    facts.x_scale_dtype = options & QC_BIT(OPTION_BF16_SCALE) ? QC_BF16 : facts.x_scale_dtype;
    facts.x_scale_dtype = options & QC_BIT(OPTION_E8M0_SCALE) ? QC_E8M0 : facts.x_scale_dtype;
    facts.scale_rule = options & QC_BIT(OPTION_RULE_UP) ? "up" : NULL;
    facts.scale_rule = options & QC_BIT(OPTION_RULE_EVEN) ? "even" : facts.scale_rule;
    return facts;
}

static qc_contract contract_of_case(const target *t, uint32_t options) {
    return t->contract.activations ? t->contract : contract_of_options(options);
}

static qc_status set_call(const qc_contract *contract, const check_case *c, qc_call *call,
                          qc_error *error) {
    activation_facts facts;
    TRY(activation_facts_of(contract, &facts, error));
    qc_set_text(call, "activations", contract->activations);
    qc_set_real(call, "divisor", facts.scheme.divisor);
    qc_set_text(call, "x_scale_dtype", qc_dtype_name(facts.scheme.scale_dtype));
    if (facts.ties != TIES_EITHER) {
        qc_set_text(call, "ties", contract->ties);
    }
    if (contract->scale_rule) {
        qc_set_text(call, "scale_rule", contract->scale_rule);
    }
    qc_set_input(call, "x", matrix_view(NULL, c->dtype, c->m, c->k));
    if (facts.is_static && facts.scheme.has_tensor_scale) {
        qc_set_input(call, "x_tensor_scale", vector_view(NULL, QC_F32, 1));
    } else if (facts.is_static) {
        qc_set_input(call, "x_scales", matrix_view(NULL, QC_F32, 1, 1));
        if (activation_has_zeros(&facts.scheme)) {
            qc_set_input(call, "x_zeros", matrix_view(NULL, QC_U8, 1, 1));
        }
    }
    return QC_OK;
}

static bool has_probe(const qc_contract *contract, bool is_complete, x_probe probe) {
    activation_facts facts;
    activation_facts_of(contract, &facts, NULL);
    const activation_scheme *scheme = &facts.scheme;
    if (is_complete || probe >= X_PROBE_EDGES) {
        return is_complete;
    }
    if (probe == X_PROBE_CLAMP) {
        return facts.is_static || (scheme->is_fixed && scheme->scale_dtype == QC_E8M0);
    }
    /* The rounding of a narrow scale would move the zero point, or the scale that is given. */
    return probe != X_PROBE_SCALE || scheme->is_fixed || scheme->scale_dtype == QC_F32 ||
           !(activation_has_zeros(scheme) || facts.is_static);
}

static void describe_space(const target *t, case_space *space) {
    const uint32_t floats = QC_BIT(QC_F32) | QC_BIT(QC_F16) | QC_BIT(QC_BF16);
    *space = (case_space){
        .has_m = true,
        .widths = QC_BIT(0),
        .dtypes = t->contract.dtypes ? t->contract.dtypes & floats : floats,
        .unusual_options = UINT32_MAX,
        .variant_count = 1 + (t->contract.activations ? 0 : word_count),
    };
    qc_contract plainest = contract_of_case(t, 0);
    for (x_probe probe = 0; probe < X_PROBE_COUNT; probe++) {
        if (has_probe(&plainest, t->contract.complete, probe)) {
            *(probe >= X_PROBE_BAD_NAN ? &space->refusal_probes : &space->probes) |= QC_BIT(probe);
        }
    }
    space->sized_probes = space->probes & (QC_BIT(X_PROBE_NEIGHBOURS) | QC_BIT(X_PROBE_SCALE));
    space->plain_probe = space->largest_sum_probe = space->bias_probe = X_PROBE_PINS;
    space->every_term_probe = space->precise_probe = space->wide_x_probe = X_PROBE_ROUNDING;
    space->realistic_probe =
        space->probes & QC_BIT(X_PROBE_SCALE) ? X_PROBE_SCALE : X_PROBE_ROUNDING;
    for (int i = 1; i < space->variant_count; i++) {
        space->variants[i] = QC_BIT(FIRST_WORD_OPTION + i - 1);
    }
}

static int64_t k_multiple_of(const qc_contract *contract) {
    activation_facts facts;
    if (activation_facts_of(contract, &facts, NULL) != QC_OK) {
        return 1;
    }
    /* A block needs two values to lie on both sides of zero. */
    return activation_has_zeros(&facts.scheme) ? 2 : activation_k_multiple(&facts.scheme);
}

static bool options_agree(const target *t, uint32_t options) {
    qc_contract contract = contract_of_options(options);
    check_case c = {.m = 1, .k = k_multiple_of(&contract), .dtype = QC_F32};
    qc_call call = {.format = t->suite->format, .op = t->suite->op};
    return set_call(&contract, &c, &call, NULL) == QC_OK && qc_plan(&call, NULL) == QC_OK;
}

static uint32_t draw_options(const target *t, uint32_t given, rng *random) {
    if (t->contract.activations) {
        return given;
    }
    int64_t word = rng_below(random, word_count + 1);
    if (given >> FIRST_WORD_OPTION == 0 && word < word_count) {
        given |= QC_BIT(FIRST_WORD_OPTION + word);
    }
    for (int option = 0; option < FIRST_WORD_OPTION; option++) {
        if (rng_below(random, 3) == 0 && options_agree(t, given | QC_BIT(option))) {
            given |= QC_BIT(option);
        }
    }
    return given;
}

static void fit(const target *t, check_case *c) {
    qc_contract contract = contract_of_case(t, c->options);
    c->k = round_up(c->k, k_multiple_of(&contract));
    c->group_size = 0;
    c->scale_dtype = c->dtype;
}

/* A checkpoint holds no activations. */
static qc_status plan_layer(const target *t, case_list *list, qc_error *error) {
    (void)t, (void)list, (void)error;
    return QC_OK;
}

static qc_status describe(const target *t, const check_case *c, qc_call *call, qc_error *error) {
    qc_contract contract = contract_of_case(t, c->options);
    TRY(set_call(&contract, c, call, error));
    bool has_one_word = __builtin_popcount(c->options >> FIRST_WORD_OPTION) <= 1;
    activation_scheme scheme;
    activation_scheme_parse(contract.activations, &scheme, NULL);
    /* The scale of the whole tensor has no rows to compare. */
    bool has_one_scale =
        scheme.extent == EXTENT_TENSOR && !tensor_present(qc_input(call, "x_scales"));
    if (c->scenario == SCENARIO_BATCH && (has_one_scale || scheme.has_tensor_scale)) {
        return QC_FAIL(error, QC_ERROR_VALUE, "the rows of this quantizer depend on each other");
    }
    if (c->m < 1 || c->n || c->k % k_multiple_of(&contract) != 0 || c->bits || c->strided ||
        c->layer || c->experts || !has_one_word || (c->options && t->contract.activations) ||
        !has_probe(&contract, t->contract.complete, (x_probe)c->probe)) {
        return QC_FAIL(error, QC_ERROR_VALUE,
                       "this quantizer cannot have these sizes, or this probe with these options");
    }
    return QC_OK;
}

static qc_status fill(const target *t, const check_case *c, problem *p, qc_error *error) {
    rng random = case_rng(t, c);
    const qc_tensor *x = qc_input(&p->call, "x");
    x_quantizer_fill(c->probe < X_PROBE_EDGES ? (x_probe)c->probe : X_PROBE_SCALE, &p->call,
                     &random);
    if (c->probe == X_PROBE_EDGES) {
        fill_rows(&random, DATA_EDGES, true, x);
    } else if (c->probe > X_PROBE_EDGES) {
        add_refused_value(&random, c->probe == X_PROBE_BAD_NAN ? DATA_BAD_NAN : DATA_BAD_INFINITY,
                          1, x);
    }
    return x_quantizer_answer(&t->contract, p, error);
}

const check_suite *x_quantizer_suite_at(size_t index) {
    static const check_suite suite = {.format = "dense",
                                      .op = "quantize_activations",
                                      .probes = probe_names,
                                      .options = option_names,
                                      .describe_space = describe_space,
                                      .draw_options = draw_options,
                                      .fit = fit,
                                      .plan_layer = plan_layer,
                                      .describe = describe,
                                      .fill = fill,
                                      .judge = x_quantizer_judge};
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, name_word_options);
    return index == 0 ? &suite : NULL;
}
