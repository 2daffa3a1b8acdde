#include "verify/requirements.h"

#include "base/half.h"
#include "base/sizes.h"
#include "base/status.h"
#include "base/text.h"
#include "dispatch/facts.h"
#include "formats/activations.h"
#include "formats/experts.h"

#include <errno.h>
#include <stdlib.h>
#include <strings.h>

typedef enum value_kind {
    VALUE_FLAG,
    VALUE_CHOICE, /* a flag, or "either" for both */
    VALUE_DTYPE,
    VALUE_WIDTH,
    VALUE_GROUP_SIZE,
    VALUE_ALIGNMENT,
    VALUE_COUNT,
    VALUE_LIMIT, /* a count, or "any" */
    VALUE_RANGE, /* two exponents, or "any" */
    VALUE_DIVISOR,
    VALUE_X_SCALE_DTYPE,
    VALUE_ACTIVATIONS,
    VALUE_WORD /* one of `words`, or else of the formats' own */
} value_kind;

static const char *const expected_values[] = {
    [VALUE_FLAG] = "true or false",
    [VALUE_CHOICE] = "true, false or either",
    [VALUE_DTYPE] = "f32, f16 or bf16",
    [VALUE_WIDTH] = "widths from 1 to 8",
    [VALUE_GROUP_SIZE] = "positive sizes, or -1 for a whole row",
    [VALUE_ALIGNMENT] = "a power of two up to 256",
    [VALUE_COUNT] = "a positive number",
    [VALUE_LIMIT] = "a positive number, or any",
    [VALUE_RANGE] = "two ascending exponents, such as -24,15, or any",
    [VALUE_DIVISOR] = "a number such as 127 or 127.5",
    [VALUE_X_SCALE_DTYPE] = "f32, f16, bf16, e8m0 or e4m3",
    [VALUE_ACTIVATIONS] = ("none; or " ACTIVATION_CHOICES),
    [VALUE_WORD] = "one of",
};

static const char *const quantizer_kinds[] = {"dynamic", "static", "asymmetric", NULL};
static const char *const tie_rules[] = {"either", "even", "away", NULL};

/* A fact has the name of its keyword in Python, and that of its member in C if it is another. */
static const struct {
    const char *name, *other_name;
    value_kind kind;
    bool takes_list;
    const char *const *words;
} facts[FACT_COUNT] = {
    [FACT_BITS] = {"bits", NULL, VALUE_WIDTH, true},
    [FACT_DTYPE] = {"dtype", "dtypes", VALUE_DTYPE, true},
    [FACT_GROUP_SIZES] = {"group_sizes", "group_size", VALUE_GROUP_SIZE, true},
    [FACT_BIAS] = {"bias", NULL, VALUE_CHOICE},
    [FACT_ACT_ORDER] = {"act_order", NULL, VALUE_CHOICE},
    [FACT_SYMMETRIC] = {"symmetric", NULL, VALUE_CHOICE},
    [FACT_STRIDED] = {"strided", NULL, VALUE_FLAG},
    [FACT_VIEWS] = {"views", NULL, VALUE_FLAG},
    [FACT_BATCH_INVARIANT] = {"batch_invariant", NULL, VALUE_FLAG},
    [FACT_DETERMINISTIC] = {"deterministic", "nondeterministic", VALUE_FLAG},
    [FACT_ZEROED_WORKSPACE] = {"zeroed_workspace", NULL, VALUE_FLAG},
    [FACT_ACCUMULATE] = {"accumulate", NULL, VALUE_DTYPE},
    [FACT_ALIGNMENT] = {"alignment", NULL, VALUE_ALIGNMENT},
    [FACT_SCALE_DTYPE] = {"scale_dtype", NULL, VALUE_DTYPE},
    [FACT_ZERO_RULE] = {"zero_rule", NULL, VALUE_WORD},
    [FACT_SCALE_RULE] = {"scale_rule", NULL, VALUE_WORD},
    [FACT_QUANT_TYPE] = {"quant_type", NULL, VALUE_WORD},
    [FACT_BLOCK_N] = {"block_n", NULL, VALUE_GROUP_SIZE, true},
    [FACT_SCALE_RANGE] = {"scale_range", NULL, VALUE_RANGE},
    [FACT_SCALE_SPREAD] = {"scale_spread", NULL, VALUE_LIMIT},
    [FACT_F32_SCALES] = {"f32_scales", NULL, VALUE_FLAG},
    [FACT_ACTIVATIONS] = {"activations", NULL, VALUE_ACTIVATIONS},
    [FACT_QUANTIZES] = {"quantizes", NULL, VALUE_WORD, .words = quantizer_kinds},
    [FACT_DIVISOR] = {"divisor", NULL, VALUE_DIVISOR},
    [FACT_TIES] = {"ties", NULL, VALUE_WORD, .words = tie_rules},
    [FACT_X_SCALE_DTYPE] = {"x_scale_dtype", NULL, VALUE_X_SCALE_DTYPE},
    [FACT_MAY_SKIP] = {"may_skip", NULL, VALUE_FLAG},
    [FACT_APPROXIMATE] = {"approximate", NULL, VALUE_FLAG},
    [FACT_SUM_BITS] = {"sum_bits", NULL, VALUE_COUNT},
    [FACT_SUM_SPAN] = {"sum_span", NULL, VALUE_COUNT},
    [FACT_EXPERTS] = {"experts", NULL, VALUE_WORD, .words = routing_names},
    [FACT_EXPERT_ALIGNMENT] = {"expert_alignment", NULL, VALUE_COUNT},
    [FACT_UNROUTED_SLOTS] = {"unrouted_slots", NULL, VALUE_FLAG},
};

enum {
    LONGEST_TEXT = 256,
    LARGEST_ALIGNMENT = 256,
    LARGEST_GROUP = 1 << 30,
    MOST_WORDS = 16
};

const char *requirement_name(const requirement *r) {
    return facts[r->fact].name;
}

static bool is_among(const char *text, const char *first, const char *second, const char *third) {
    return strcasecmp(text, first) == 0 || strcasecmp(text, second) == 0 ||
           strcasecmp(text, third) == 0;
}

static bool parse_flag(const char *text, int64_t *value) {
    *value = is_among(text, "true", "always", "1");
    return *value || is_among(text, "false", "never", "0");
}

static bool parse_number(const char *text, int64_t least, int64_t most, int64_t *value) {
    char *end = NULL;
    errno = 0;
    *value = strtoll(text, &end, 10);
    return errno == 0 && end != text && !*end && *value != 0 && *value >= least && *value <= most;
}

static bool parse_range(const char *text, requirement *r) {
    char *comma = NULL;
    char *end = NULL;
    r->value = strtoll(text, &comma, 10);
    if (comma == text || *comma != ',') {
        return false;
    }
    r->last = strtoll(comma + 1, &end, 10);
    return end != comma + 1 && !*end && r->value < r->last;
}

/* strtod would read the point in the caller's locale. */
static bool parse_halves(const char *text, int64_t *halves) {
    char *end = NULL;
    int64_t whole = strtoll(text, &end, 10);
    if (whole < 1 || whole > LARGEST_GROUP) {
        return false;
    }
    *halves = 2 * whole + (strcmp(end, ".5") == 0);
    return is_among(end, "", ".0", ".5");
}

typedef struct word_list {
    const char *words[MOST_WORDS];
    int count;
} word_list;

static bool has_word(const word_list *list, const char *word) {
    for (int i = 0; i < list->count; i++) {
        if (strcmp(list->words[i], word) == 0) {
            return true;
        }
    }
    return false;
}

static void add_word(word_list *list, const char *word) {
    if (!has_word(list, word) && list->count < MOST_WORDS) {
        list->words[list->count++] = word;
    }
}

static word_list words_of(fact which) {
    word_list list = {0};
    for (const char *const *word = facts[which].words; word && *word; word++) {
        add_word(&list, *word);
    }
    const contract_fact *member = fact_named(facts[which].name);
    for (size_t i = 0; member && qc_format_at(i); i++) {
        for (int j = 0; fact_choice(member, qc_format_at(i)->name, j); j++) {
            add_word(&list, fact_choice(member, qc_format_at(i)->name, j));
        }
    }
    return list;
}

static bool parse_value(const char *text, requirement *r) {
    switch (facts[r->fact].kind) {
    case VALUE_FLAG:
    case VALUE_CHOICE:
        return parse_flag(text, &r->value);
    case VALUE_DTYPE:
        r->value = qc_dtype_from_name(text);
        return is_float_dtype((qc_dtype)r->value);
    case VALUE_WIDTH:
        return parse_number(text, 1, 8, &r->value);
    case VALUE_GROUP_SIZE:
        return parse_number(text, -1, LARGEST_GROUP, &r->value);
    case VALUE_ALIGNMENT:
        return parse_number(text, 1, LARGEST_ALIGNMENT, &r->value) && is_power_of_two(r->value);
    case VALUE_COUNT:
        return parse_number(text, 1, LARGEST_GROUP, &r->value);
    case VALUE_LIMIT:
        return r->is_any || parse_number(text, 1, LARGEST_GROUP, &r->value);
    case VALUE_RANGE:
        return r->is_any || parse_range(text, r);
    case VALUE_DIVISOR:
        return parse_halves(text, &r->value);
    case VALUE_X_SCALE_DTYPE:
        r->value = qc_dtype_from_name(text);
        return is_float_dtype((qc_dtype)r->value) || is_float8_dtype((qc_dtype)r->value);
    case VALUE_ACTIVATIONS:
        return strcmp(text, "none") == 0 ||
               activation_scheme_parse(text, &(activation_scheme){0}, NULL) == QC_OK;
    case VALUE_WORD: {
        word_list known = words_of(r->fact);
        return has_word(&known, text);
    }
    }
    return false;
}

static qc_status add_value(const char *name, fact which, const char *text, requirement_list *list,
                           qc_error *error) {
    if (list->count == MAX_REQUIREMENTS) {
        return QC_FAIL(error, QC_ERROR_VALUE, "at most %d values can be required",
                       MAX_REQUIREMENTS);
    }
    requirement *r = &list->items[list->count++];
    *r = (requirement){.fact = which, .is_any = strcmp(text, "any") == 0};
    snprintf(r->word, sizeof r->word, "%s", text);
    if (!parse_value(text, r)) {
        qc_describe(error, "cannot require %s=%s; expected %s", name, escaped(text).text,
                    expected_values[facts[which].kind]);
        word_list known = words_of(which);
        for (int i = 0; i < known.count; i++) {
            error_append(error, "%s %s", i ? "," : "", known.words[i]);
        }
        return QC_ERROR_VALUE;
    }
    r->value = strcmp(name, "nondeterministic") == 0 ? !r->value : r->value;
    snprintf(r->text, sizeof r->text, "%.20s=%.20s", name, text);
    return QC_OK;
}

static qc_status find_fact(const char *name, fact *found, qc_error *error) {
    if (strcmp(name, "block_k") == 0 || strcmp(name, "block_size") == 0) {
        *found = FACT_GROUP_SIZES;
        return QC_OK;
    }
    for (*found = 0; *found < FACT_COUNT; (*found)++) {
        const char *other = facts[*found].other_name;
        if (strcmp(name, facts[*found].name) == 0 || (other && strcmp(name, other) == 0)) {
            return QC_OK;
        }
    }
    qc_describe(error, "cannot require '%s'; the facts are", escaped(name).text);
    for (size_t i = 0; i < LENGTH(facts); i++) {
        error_append(error, "%s %s", i ? "," : "", facts[i].name);
    }
    return QC_ERROR_VALUE;
}

static qc_status parse_text(const char *text, requirement_list *list, qc_error *error) {
    char name[LONGEST_TEXT];
    bool fits = (size_t)snprintf(name, sizeof name, "%s", text) < sizeof name;
    char *values = strchr(name, '=');
    if (!fits || !values) {
        return QC_FAIL(error, QC_ERROR_VALUE,
                       "a requirement is FACT=VALUE, such as accumulate=f32, not '%s'",
                       escaped(text).text);
    }
    *values++ = '\0';
    for (char *hyphen; (hyphen = strchr(name, '-'));) {
        *hyphen = '_';
    }
    fact which;
    TRY(find_fact(name, &which, error));
    if (facts[which].kind == VALUE_CHOICE && strcasecmp(values, "either") == 0) {
        TRY(add_value(name, which, "true", list, error));
        return add_value(name, which, "false", list, error);
    }
    while (values) {
        TRY(add_value(name, which, strsep(&values, facts[which].takes_list ? "," : ""), list,
                      error));
    }
    return QC_OK;
}

qc_status requirements_parse(const char *const *texts, requirement_list *list, qc_error *error) {
    list->count = 0;
    for (; texts && *texts; texts++) {
        TRY(parse_text(*texts, list, error));
    }
    return QC_OK;
}
