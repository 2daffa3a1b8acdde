#include "verify/diagnosis/candidates.h"

#include "base/sizes.h"
#include "verify/diagnosis/stored_values.h"

#include <stdlib.h>

enum {
    MAX_NAMED = 3,
    FIRST_CAPACITY = 16
};

void candidate_list_add(diagnosis_run *run, candidate_list *list, const candidate *tried) {
    if (list->count == list->capacity) {
        size_t capacity = 2 * list->capacity + FIRST_CAPACITY;
        candidate *more = realloc(list->items, capacity * sizeof *more);
        if (!diagnosis_run_allocated(run, more)) {
            return;
        }
        list->items = more;
        list->capacity = capacity;
    }
    list->items[list->count++] = *tried;
}

static int32_t count_variants(const weight_format *format) {
    int32_t count = 0;
    while (count < MAX_FORMAT_VARIANTS && format->variants[count].name) {
        count++;
    }
    return count;
}

static choices resolved(const call_model *s, choices values) {
    enum {
        /* With wider codes there would be too many pairs of a code and a level. */
        WIDEST_WITH_ALL_LEVELS = 4
    };
    int32_t low = model_has(s, HAS_SIGNED_CODES) ? -model_middle(s) : 0;
    int32_t beyond = 0;
    if (values.progression == EACH_LEVEL && !model_has(s, HAS_TABLE)) {
        beyond = s->bits <= WIDEST_WITH_ALL_LEVELS ? s->top + 1 : 1;
    }
    if (values.progression == EACH_K) {
        values.to = (int32_t)min_i64(s->k - 1, INT32_MAX - 1);
    } else if (values.progression == EACH_SLIP) {
        values.to = slip_count() - 1;
    } else if (values.progression == EACH_VARIANT) {
        values.to = count_variants(s->format) - 1;
    } else if (values.progression == EACH_TABLE) {
        values.to = known_table_count() - 1;
    } else if (values.progression == EACH_ROLE_SET) {
        values.to = role_set_count() - 1;
    } else if (values.progression == EACH_LEVEL && model_has(s, HAS_PLANES) &&
               s->bits == BYTE_BITS) {
        values.to = -1; /* a readout finds the level of each code at less cost */
    } else if (values.progression == EACH_CODE || values.progression == EACH_LEVEL) {
        values.from = low - beyond;
        values.to = low + s->top + beyond;
    }
    return values;
}

static int32_t next_value(choices values, int32_t value) {
    return values.progression == DOUBLING ? 2 * value : value + 1;
}

static uint32_t count_styles(const call_model *s) {
    if (!model_has(s, SUMS)) {
        return 1;
    }
    return model_has(s, HAS_BIAS) ? STYLE_COUNT : STYLE_LATE_BIAS;
}

void each_candidate(diagnosis_run *run, const call_model *s, const hypothesis_table *t,
                    const hypothesis *row, void (*visit)(void *context, const candidate *tried),
                    void *context) {
    choices firsts = resolved(s, row->first);
    choices seconds = resolved(s, row->second);
    for (int32_t first = firsts.from; first <= firsts.to && diagnosis_run_goes_on(run);
         first = next_value(firsts, first)) {
        if (firsts.progression == EACH_ROLE_SET && !role_set_is_stored(s, first)) {
            continue;
        }
        for (int32_t second = seconds.from; second <= seconds.to;
             second = next_value(seconds, second)) {
            for (uint32_t style = 0; style < count_styles(s); style++) {
                visit(context, &(candidate){t, row, first, second, style, ++run->last_serial});
            }
        }
    }
}

static void append_phrase(const call_model *s, const char *phrase, message *text) {
    const char *offset = strstr(phrase, "$O");
    if (offset) {
        append_message(text, "%.*s%s", (int)(offset - phrase), phrase,
                       model_stores(s, ROLE_MIN) ? "minimum" : "zero point");
    } else {
        append_message(text, "%s", phrase);
    }
}

static void describe_value(const call_model *s, const choices *values, int32_t value,
                           message *text) {
    if (values->progression == EACH_SLIP) {
        append_message(text, "%s", slip_name(value));
    } else if (values->progression == EACH_VARIANT) {
        append_message(text, "%s", s->format->variants[value].name);
    } else if (values->progression == EACH_TABLE) {
        append_message(text, "%s", known_table_at(value)->name);
    } else if (values->progression == EACH_ROLE_SET) {
        append_message(text, "%s", role_set_name(s, value));
    } else if (values->names) {
        append_phrase(s, values->names[value], text);
    } else {
        append_message(text, "%d", value);
    }
}

static void describe_candidate(const call_model *s, const candidate *tried, message *text) {
    const hypothesis *row = tried->hypothesis;
    for (const char *at = row->sentence; *at; at++) {
        if (*at != '$') {
            append_message(text, "%c", *at);
            continue;
        }
        switch (*++at) {
        case '1':
            describe_value(s, &row->first, tried->first, text);
            break;
        case '2':
            describe_value(s, &row->second, tried->second, text);
            break;
        case 'C':
            append_message(text, "%s", s->packed_codes.name);
            break;
        default:
            append_message(text, "%s", s->packed_zeros.name);
        }
    }
    if (row->explain) {
        row->explain(s, tried, text);
    }
}

/* The first candidate of each id, leaving out general ones if there are others. */
static size_t distinct_candidates(const candidate_list *list, const candidate *named[MAX_NAMED]) {
    size_t count = 0;
    for (int general = 0; general < 2 && count == 0; general++) {
        for (size_t i = 0; i < list->count; i++) {
            const candidate *tried = &list->items[i];
            bool known = tried->hypothesis->general != general;
            for (size_t j = 0; j < count; j++) {
                known |= strcmp(named[j]->hypothesis->id, tried->hypothesis->id) == 0;
            }
            if (strcmp(tried->hypothesis->id, NOTHING_SUMMED) == 0) {
                return 0;
            }
            if (!known && count < MAX_NAMED) {
                named[count++] = tried;
            }
        }
    }
    return count;
}

bool name_cause(const call_model *s, const candidate_list *list, message *cause) {
    const candidate *named[MAX_NAMED];
    size_t count = distinct_candidates(list, named);
    if (count == 0) {
        return false;
    }
    if (count == 1) {
        *cause = (message){.id = named[0]->hypothesis->id};
    } else {
        set_message(cause, "several",
                    "Each of these reproduces the output, and no input told them apart. ");
    }
    for (size_t i = 0; i < count; i++) {
        append_message(cause, "%s", i ? " " : "");
        describe_candidate(s, named[i], cause);
    }
    return true;
}
