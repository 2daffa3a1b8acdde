#include "verify/diagnosis/candidates.h"

#include "base/sizes.h"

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

static choices resolved(const call_model *s, choices values) {
    int32_t low = model_has(s, HAS_SIGNED_CODES) ? -(s->top + 1) / 2 : 0;
    int32_t beyond = 0;
    if (values.progression == EACH_LEVEL && !model_has(s, HAS_TABLE)) {
        beyond = s->bits <= 4 ? s->top + 1 : 1;
    }
    if (values.progression == EACH_K) {
        values.to = (int32_t)min_i64(s->k - 1, INT32_MAX - 1);
    } else if (values.progression >= EACH_CODE) {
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
        for (int32_t second = seconds.from; second <= seconds.to;
             second = next_value(seconds, second)) {
            for (uint32_t style = 0; style < count_styles(s); style++) {
                visit(context, &(candidate){t, row, first, second, style, ++run->last_serial});
            }
        }
    }
}

static void describe_candidate(message *s, const candidate *tried) {
    for (const char *text = tried->hypothesis->sentence; *text; text++) {
        if (*text != '$') {
            append_message(s, "%c", *text);
            continue;
        }
        bool first = *++text == '1';
        const choices *values = first ? &tried->hypothesis->first : &tried->hypothesis->second;
        int32_t value = first ? tried->first : tried->second;
        if (values->names) {
            append_message(s, "%s", values->names[value]);
        } else {
            append_message(s, "%d", value);
        }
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

bool name_cause(const candidate_list *list, message *cause) {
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
        describe_candidate(cause, named[i]);
    }
    return true;
}
