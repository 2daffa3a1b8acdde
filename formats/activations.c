/* What an `activations` word and a contract's facts say of x. The CUDA module links this file too,
 * so it calls nothing else in the library. */
#include "formats/activations.h"

#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"

#include <ctype.h>
#include <stdlib.h>

enum {
    LONGEST_BLOCK = 1 << 16,
    E2M1_LARGEST = 6,
    FP8_SUM_BITS = 14,
    F32_SUM_BITS = 24
};

typedef struct named_scheme {
    const char *name;
    activation_scheme scheme;
} named_scheme;

#define OPEN(type, largest)                                                                        \
    { .element = (type), .scale_dtype = QC_F32, .divisor = (largest), .ties = TIES_EVEN }
#define FIXED(type, largest, length, scale)                                                        \
    .element = (type), .block = (length), .is_fixed = true, .scale_dtype = (scale),                \
    .divisor = (largest)
#define GGML_Q8                                                                                    \
    FIXED(ELEMENT_INT8, INT8_MAX, 32, QC_F16), .rounds_scale_last = true, .ties = TIES_AWAY

/* Each is followed by what shares a scale. */
static const named_scheme PREFIXES[] = {{"int8/", OPEN(ELEMENT_INT8, INT8_MAX)},
                                        {"uint8/", OPEN(ELEMENT_UINT8, UINT8_MAX)},
                                        {"e4m3/", OPEN(ELEMENT_E4M3, E4M3_LARGEST)}};

static const named_scheme WORDS[] = {
    {"mxfp8", {FIXED(ELEMENT_E4M3, E4M3_LARGEST, 32, QC_E8M0), .ties = TIES_EVEN}},
    {"mxfp4", {FIXED(ELEMENT_E2M1, E2M1_LARGEST, 32, QC_E8M0), .ties = TIES_EVEN}},
    {"nvfp4",
     {FIXED(ELEMENT_E2M1, E2M1_LARGEST, 16, QC_E4M3), .has_tensor_scale = true, .ties = TIES_EVEN}},
    {"q8_0", {GGML_Q8}},
    {"q8_1", {GGML_Q8, .has_f16_sums = true}},
    {"q8_k",
     {FIXED(ELEMENT_INT8, INT8_MAX, 256, QC_F32), .has_signed_scales = true, .ties = TIES_EVEN}},
};

static bool parse_extent(const char *text, activation_scheme *scheme) {
    if (strcmp(text, "row") == 0 || strcmp(text, "tensor") == 0) {
        scheme->extent = text[0] == 'r' ? EXTENT_ROW : EXTENT_TENSOR;
        return true;
    }
    char *end = NULL;
    long block = isdigit((unsigned char)text[0]) && text[0] != '0' ? strtol(text, &end, 10) : 0;
    scheme->block = (int32_t)min_i64(block, LONGEST_BLOCK);
    return block > 1 && block <= LONGEST_BLOCK && *end == '\0';
}

static bool is_plain_text(const char *text) {
    while (*text >= ' ' && *text <= '~') {
        text++;
    }
    return *text == '\0';
}

/* A word that could steer a terminal is left out of the message. */
static qc_status refuse_word(const char *fact, const char *word, const char *choices,
                             qc_error *error) {
    return QC_FAIL(error, QC_ERROR_VALUE, "%s is '%.40s'; expected %s", fact,
                   is_plain_text(word) ? word : "?", choices);
}

qc_status activation_scheme_parse(const char *word, activation_scheme *scheme, qc_error *error) {
    for (size_t i = 0; i < LENGTH(WORDS); i++) {
        if (strcmp(word, WORDS[i].name) == 0) {
            *scheme = WORDS[i].scheme;
            return QC_OK;
        }
    }
    for (size_t i = 0; i < LENGTH(PREFIXES); i++) {
        size_t length = strlen(PREFIXES[i].name);
        activation_scheme found = PREFIXES[i].scheme;
        if (strncmp(word, PREFIXES[i].name, length) == 0 && parse_extent(word + length, &found)) {
            *scheme = found;
            return QC_OK;
        }
    }
    return refuse_word("activations", word,
                       strstr(word, "e5m2") ? ACTIVATION_CHOICES ". E5M2 is not supported"
                                            : ACTIVATION_CHOICES,
                       error);
}

const char *activation_fixed_word_at(size_t index) {
    return index < LENGTH(WORDS) ? WORDS[index].name : NULL;
}

const char *activation_usual_word(const char *format) {
    static const char *const pairs[][2] = {
        {"fp8", "e4m3/128"},    {"mxfp8", "mxfp8"}, {"mxfp4", "mxfp4"}, {"nvfp4", "nvfp4"},
        {"q4_0", "q8_0"},       {"q5_0", "q8_0"},   {"q8_0", "q8_0"},   {"iq4_nl", "q8_0"},
        {"gguf_mxfp4", "q8_0"}, {"q4_1", "q8_1"},   {"q5_1", "q8_1"},   {"q2_k", "q8_k"},
        {"q3_k", "q8_k"},       {"q4_k", "q8_k"},   {"q5_k", "q8_k"},   {"q6_k", "q8_k"},
        {"iq4_xs", "q8_k"}};
    for (size_t i = 0; i < LENGTH(pairs); i++) {
        if (strcmp(pairs[i][0], format) == 0) {
            return pairs[i][1];
        }
    }
    return "int8/row";
}

static bool is_word(const char *declared, const char *word) {
    return declared && strcmp(declared, word) == 0;
}

static qc_status refuse_quantizer_facts(const qc_contract *contract, qc_error *error) {
    const struct {
        const char *name;
        bool is_set;
    } facts[] = {{"quantizes", contract->quantizes != NULL},
                 {"ties", contract->ties != NULL},
                 {"divisor", contract->divisor != 0},
                 {"x_scale_dtype", contract->x_scale_dtype != QC_NONE},
                 {"may_skip", contract->may_skip},
                 {"approximate", contract->approximate}};
    for (size_t i = 0; i < LENGTH(facts); i++) {
        if (facts[i].is_set) {
            return QC_FAIL(
                error, QC_ERROR_VALUE,
                "%s describes how x is quantized, so it needs activations: " ACTIVATION_CHOICES,
                facts[i].name);
        }
    }
    return QC_OK;
}

static qc_status read_quantizes(const qc_contract *contract, activation_facts *facts,
                                qc_error *error) {
    activation_scheme *scheme = &facts->scheme;
    facts->is_static = is_word(contract->quantizes, "static");
    if (facts->is_static && !activation_rows_share_a_scale(scheme)) {
        return QC_FAIL(error, QC_ERROR_VALUE,
                       "a static quantizer is given one scale for all of x, which %s does not "
                       "have; activations must be int8/tensor, uint8/tensor, e4m3/tensor or nvfp4",
                       contract->activations);
    }
    if (facts->is_static && contract->divisor != 0 && contract->divisor != scheme->divisor) {
        return QC_FAIL(error, QC_ERROR_VALUE,
                       "a static quantizer is given its scale, so it has no divisor; leave it out");
    }
    if (is_word(contract->quantizes, "asymmetric")) {
        if (scheme->is_fixed || activation_is_float(scheme)) {
            return QC_FAIL(error, QC_ERROR_VALUE,
                           "%s has no zero point; an asymmetric quantizer's activations are "
                           "uint8/row, uint8/tensor or uint8/B, for blocks of B",
                           contract->activations);
        }
        scheme->element = ELEMENT_UINT8;
        scheme->divisor = UINT8_MAX;
    } else if (contract->quantizes && !facts->is_static &&
               !is_word(contract->quantizes, "dynamic")) {
        return refuse_word("quantizes", contract->quantizes, "dynamic, static or asymmetric",
                           error);
    }
    return QC_OK;
}

static qc_status read_ties(const char *word, tie_rule *ties, qc_error *error) {
    static const char *const names[] = {
        [TIES_EITHER] = "either", [TIES_EVEN] = "even", [TIES_AWAY] = "away"};
    for (size_t i = 0; word && i < LENGTH(names); i++) {
        if (is_word(word, names[i])) {
            *ties = (tie_rule)i;
            return QC_OK;
        }
    }
    return word ? refuse_word("ties", word, "either, even or away", error) : QC_OK;
}

/* The checker fixes a scale by giving a block this maximum, so it takes only the divisors that
 * every type of x holds, and whose product with their rounded reciprocal is 1. */
float activation_divisor_at(const activation_scheme *scheme, int index) {
    static const float divisors[][6] = {[ELEMENT_INT8] = {INT8_MAX, 127.5f, 128, 15, 7},
                                        [ELEMENT_UINT8] = {UINT8_MAX, 127, 15},
                                        [ELEMENT_E4M3] = {E4M3_LARGEST, 240, 224},
                                        [ELEMENT_E2M1] = {E2M1_LARGEST}};
    return scheme->is_fixed && index > 0 ? 0 : divisors[scheme->element][index];
}

static qc_status read_divisor(const qc_contract *contract, activation_scheme *scheme,
                              qc_error *error) {
    char choices[64] = "";
    for (int i = 0; activation_divisor_at(scheme, i) > 0; i++) {
        float divisor = activation_divisor_at(scheme, i);
        if (contract->divisor == 0 || contract->divisor == divisor) {
            scheme->divisor = divisor;
            return QC_OK;
        }
        size_t used = strlen(choices);
        snprintf(choices + used, sizeof choices - used, "%s%g", i ? " or " : "", (double)divisor);
    }
    return QC_FAIL(error, QC_ERROR_VALUE, "divisor is %g; with %s, expected %s",
                   (double)contract->divisor, contract->activations, choices);
}

static qc_status read_scale_dtype(const qc_contract *contract, activation_scheme *scheme,
                                  qc_error *error) {
    qc_dtype declared = contract->x_scale_dtype;
    if (declared == QC_NONE || declared == scheme->scale_dtype) {
        return QC_OK;
    }
    if (scheme->is_fixed) {
        return QC_FAIL(error, QC_ERROR_VALUE,
                       "%s fixes the type of its scales; leave x_scale_dtype out, or declare "
                       "activations as int8/B, uint8/B or e4m3/B",
                       contract->activations);
    }
    if (!is_float_dtype(declared) && declared != QC_E8M0) {
        return QC_FAIL(error, QC_ERROR_VALUE, "x_scale_dtype must be f32, f16, bf16 or e8m0");
    }
    scheme->scale_dtype = declared;
    return QC_OK;
}

qc_status activation_facts_of(const qc_contract *contract, activation_facts *facts,
                              qc_error *error) {
    *facts =
        (activation_facts){.may_skip = contract->may_skip, .approximate = contract->approximate};
    if (!contract->activations) {
        return refuse_quantizer_facts(contract, error);
    }
    TRY(activation_scheme_parse(contract->activations, &facts->scheme, error));
    TRY(read_quantizes(contract, facts, error));
    TRY(read_ties(contract->ties, &facts->ties, error));
    TRY(read_divisor(contract, &facts->scheme, error));
    return read_scale_dtype(contract, &facts->scheme, error);
}

running_sum running_sum_of(const qc_contract *contract, const activation_scheme *scheme,
                           const layer_layout *layout) {
    /* E4M3 holds every E2M1 value, and every whole number up to 16. */
    bool weights_fit = layout->levels == LEVELS_E4M3 || layout->dims.bits <= NIBBLE_BITS;
    int32_t usual = activation_is_float(scheme) && weights_fit ? FP8_SUM_BITS : F32_SUM_BITS;
    int64_t k = layout->dims.k;
    return (running_sum){contract->sum_bits ? contract->sum_bits : usual,
                         contract->sum_span ? min_i64(contract->sum_span, k) : k};
}

float activation_largest_level(const activation_scheme *scheme) {
    static const float largest[] = {[ELEMENT_INT8] = INT8_MAX,
                                    [ELEMENT_UINT8] = UINT8_MAX,
                                    [ELEMENT_E4M3] = E4M3_LARGEST,
                                    [ELEMENT_E2M1] = E2M1_LARGEST};
    return largest[scheme->element];
}

float activation_least_level(const activation_scheme *scheme) {
    if (activation_is_float(scheme)) {
        return -activation_largest_level(scheme);
    }
    return scheme->element == ELEMENT_INT8 ? INT8_MIN : 0;
}
