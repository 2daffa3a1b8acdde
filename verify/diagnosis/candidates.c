#include "verify/diagnosis/candidates.h"

#include "base/sizes.h"

#include <stdlib.h>

enum {
    MAX_NAMED = 3,
    FIRST_CAPACITY = 16
};

void guess_list_add(inquiry *q, guess_list *list, const guess *g) {
    if (list->count == list->capacity) {
        size_t capacity = 2 * list->capacity + FIRST_CAPACITY;
        guess *more = realloc(list->items, capacity * sizeof *more);
        if (!inquiry_allocated(q, more)) {
            return;
        }
        list->items = more;
        list->capacity = capacity;
    }
    list->items[list->count++] = *g;
}

static choices resolved(const scene *s, choices values) {
    int32_t low = scene_has(s, HAS_SIGNED_CODES) ? -(s->top + 1) / 2 : 0;
    int32_t beyond = 0;
    if (values.progression == EACH_LEVEL && !scene_has(s, HAS_TABLE)) {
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

static uint32_t count_styles(const scene *s) {
    if (!scene_has(s, SUMS)) {
        return 1;
    }
    return scene_has(s, HAS_BIAS) ? STYLE_COUNT : STYLE_LATE_BIAS;
}

void each_guess(inquiry *q, const scene *s, const theory *t, const hypothesis *row,
                void (*visit)(void *context, const guess *g), void *context) {
    choices firsts = resolved(s, row->first);
    choices seconds = resolved(s, row->second);
    for (int32_t first = firsts.from; first <= firsts.to && inquiry_goes_on(q);
         first = next_value(firsts, first)) {
        for (int32_t second = seconds.from; second <= seconds.to;
             second = next_value(seconds, second)) {
            for (uint32_t style = 0; style < count_styles(s); style++) {
                visit(context, &(guess){t, row, first, second, style, ++q->last_serial});
            }
        }
    }
}

static void state_guess(statement *s, const guess *g) {
    for (const char *text = g->hypothesis->sentence; *text; text++) {
        if (*text != '$') {
            state_more(s, "%c", *text);
            continue;
        }
        bool first = *++text == '1';
        const choices *values = first ? &g->hypothesis->first : &g->hypothesis->second;
        int32_t value = first ? g->first : g->second;
        if (values->names) {
            state_more(s, "%s", values->names[value]);
        } else {
            state_more(s, "%d", value);
        }
    }
}

/* The first guess of each id, leaving out general ones if there are others. */
static size_t distinct_guesses(const guess_list *list, const guess *named[MAX_NAMED]) {
    size_t count = 0;
    for (int general = 0; general < 2 && count == 0; general++) {
        for (size_t i = 0; i < list->count; i++) {
            const guess *g = &list->items[i];
            bool known = g->hypothesis->general != general;
            for (size_t j = 0; j < count; j++) {
                known |= strcmp(named[j]->hypothesis->id, g->hypothesis->id) == 0;
            }
            if (strcmp(g->hypothesis->id, NOTHING_SUMMED) == 0) {
                return 0;
            }
            if (!known && count < MAX_NAMED) {
                named[count++] = g;
            }
        }
    }
    return count;
}

bool state_guesses(const guess_list *list, statement *cause) {
    const guess *named[MAX_NAMED];
    size_t count = distinct_guesses(list, named);
    if (count == 0) {
        return false;
    }
    if (count == 1) {
        *cause = (statement){.id = named[0]->hypothesis->id};
    } else {
        state(cause, "several",
              "Each of these reproduces the output, and no input told them apart. ");
    }
    for (size_t i = 0; i < count; i++) {
        state_more(cause, "%s", i ? " " : "");
        state_guess(cause, named[i]);
    }
    return true;
}
