#include "checkpoint/formats/pattern.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

enum {
    MAX_GROUP_DEPTH = 32,
    UNBOUNDED = MAX_PATTERN_SUBJECT + 2 /* more repeats than this reach no new position */
};

typedef enum term_kind {
    TERM_BYTE,
    TERM_GROUP,
    TERM_START,
    TERM_END,
    TERM_OR /* ends one alternative and begins the next */
} term_kind;

typedef struct term {
    term_kind kind;
    int least, most;
    bool any_byte;
    bit_set bytes;
    const struct term *inside, *next;
} term;

struct pattern {
    const term *first;
    pattern_outline needs;
    pattern_head fixed; /* 0xff for each byte of the head that `needs` gives */
};

static void add(bit_set *set, unsigned member) {
    set->words[member / 64] |= UINT64_C(1) << (member % 64);
}

static bool has(const bit_set *set, unsigned member) {
    return set->words[member / 64] >> (member % 64) & 1;
}

static bool is_empty(const bit_set *set) {
    return !(set->words[0] | set->words[1] | set->words[2] | set->words[3]);
}

static void add_range(bit_set *set, unsigned first, unsigned last) {
    for (unsigned i = first / 64; i <= last / 64; i++) {
        uint64_t from_first = i == first / 64 ? UINT64_MAX << (first % 64) : UINT64_MAX;
        uint64_t to_last = i == last / 64 ? UINT64_MAX >> (63 - last % 64) : UINT64_MAX;
        set->words[i] |= from_first & to_last;
    }
}

typedef struct compiler {
    pool *memory;
    const char *at;
    const char *fault;
} compiler;

static void refuse(compiler *self, const char *fault) {
    self->fault = self->fault ? self->fault : fault;
    self->at = "";
}

static bool take(compiler *self, const char *word) {
    bool found = strncmp(self->at, word, strlen(word)) == 0;
    self->at += found ? strlen(word) : 0;
    return found;
}

static unsigned take_literal(compiler *self) {
    bool escaped = take(self, "\\");
    unsigned char byte = (unsigned char)*self->at;
    if (!byte) {
        refuse(self, "it ends early");
    } else if (escaped && isalnum(byte)) {
        refuse(self, "of the escapes with a letter or digit, only \\d is supported");
    } else {
        self->at++;
    }
    return byte;
}

static void parse_class(compiler *self, bit_set *bytes) {
    bool negated = take(self, "^");
    do {
        if (take(self, "\\d")) {
            add_range(bytes, '0', '9');
        } else if (take(self, "[:")) {
            refuse(self, "Python and POSIX read [:name:] differently");
        } else {
            unsigned first = take_literal(self);
            bool range = strncmp(self->at, "-]", 2) != 0 && take(self, "-");
            unsigned last = range ? take_literal(self) : first;
            add_range(bytes, first, last);
            if (last < first) {
                refuse(self, "a range runs backwards");
            }
        }
    } while (!self->fault && !take(self, "]"));
    for (int i = 0; negated && i < 4; i++) {
        bytes->words[i] = ~bytes->words[i];
    }
}

static int take_count(compiler *self, int absent) {
    if (!isdigit((unsigned char)*self->at)) {
        return absent;
    }
    char *end = NULL;
    long count = strtol(self->at, &end, 10);
    self->at = end;
    return count < UNBOUNDED ? (int)count : UNBOUNDED;
}

static void parse_repeat(compiler *self, term *item) {
    item->least = item->most = 1;
    if (take(self, "{")) {
        item->least = take_count(self, 0);
        item->most = take(self, ",") ? take_count(self, UNBOUNDED) : item->least;
        if (!take(self, "}") || item->most < item->least) {
            refuse(self, "a count in braces is malformed");
        }
    } else if (*self->at && strchr("*+?", *self->at)) {
        item->least = *self->at == '+';
        item->most = *self->at == '?' ? 1 : UNBOUNDED;
        self->at++;
    }
}

static const term *parse_terms(compiler *self, int depth);

static void parse_atom(compiler *self, term *item, int depth) {
    if (take(self, "(?:") || take(self, "(")) {
        item->kind = TERM_GROUP;
        if (*self->at == '?' || depth == MAX_GROUP_DEPTH) {
            refuse(self, depth == MAX_GROUP_DEPTH ? "groups nest past the limit of 32"
                                                  : "of the (? forms, only (?: is supported");
            return;
        }
        item->inside = parse_terms(self, depth + 1);
        if (!take(self, ")")) {
            refuse(self, "a group is not closed");
        }
    } else if (take(self, "^")) {
        item->kind = TERM_START;
    } else if (take(self, "$")) {
        item->kind = TERM_END;
    } else if (take(self, ".")) {
        item->any_byte = true;
        memset(&item->bytes, 0xff, sizeof item->bytes);
    } else if (take(self, "\\d")) {
        add_range(&item->bytes, '0', '9');
    } else if (take(self, "[")) {
        parse_class(self, &item->bytes);
    } else if (strchr("*+?{", *self->at)) {
        refuse(self, "a repeat follows nothing, or is lazy or possessive");
    } else {
        add(&item->bytes, take_literal(self));
    }
}

static const term *parse_terms(compiler *self, int depth) {
    const term *first = NULL;
    const term **link = &first;
    while (*self->at && *self->at != ')') {
        term *item = pool_allocate(self->memory, 1, sizeof *item);
        if (!item) {
            refuse(self, "out of memory");
            break;
        }
        if (take(self, "|")) {
            item->kind = TERM_OR;
        } else {
            parse_atom(self, item, depth);
            parse_repeat(self, item);
        }
        *link = item;
        link = &item->next;
    }
    return first;
}

static int count_bytes(const term *item) {
    int count = 0;
    for (int i = 0; i < 4; i++) {
        count += __builtin_popcountll(item->bytes.words[i]);
    }
    return count;
}

static unsigned first_member(const bit_set *set) {
    unsigned i = 0;
    while (!set->words[i]) {
        i++;
    }
    return 64 * i + (unsigned)__builtin_ctzll(set->words[i]);
}

/* `run` holds the bytes before this one, none of them 0. Returns it with this one added. */
static uint32_t note_byte(pattern_outline *outline, uint32_t run, unsigned byte) {
    run = (run << 8 | byte) & 0xffffff;
    if (run > 0xffff) {
        add(&outline->triples, run * UINT32_C(2654435761) >> 24);
    }
    return run;
}

static void find_needs(pattern *compiled) {
    pattern found = *compiled;
    uint32_t run = 0;
    size_t offset = 0; /* in the head; past it once a term's width varies */
    for (const term *item = found.first; item; item = item->next) {
        if (item->kind == TERM_OR) {
            return;
        }
        bool once = item->kind == TERM_BYTE && item->least == 1 && item->most == 1;
        unsigned byte = once && count_bytes(item) == 1 ? first_member(&item->bytes) : 0;
        run = byte ? note_byte(&found.needs, run, byte) : 0;
        if (byte && offset < sizeof found.fixed) {
            found.needs.head.bytes[offset] = (unsigned char)byte;
            found.fixed.bytes[offset] = 0xff;
        }
        offset += once ? 1 : item->kind == TERM_START ? 0 : sizeof found.fixed;
    }
    *compiled = found;
}

const pattern *pattern_compile(pool *memory, const char *text, const char **fault) {
    compiler self = {memory, text, NULL};
    const term *first = parse_terms(&self, 0);
    pattern *compiled = pool_allocate(memory, 1, sizeof *compiled);
    *fault = *self.at ? "a group is closed but never opened" : self.fault;
    if (*fault || !compiled) {
        *fault = *fault ? *fault : "out of memory";
        return NULL;
    }
    compiled->first = first;
    find_needs(compiled);
    return compiled;
}

pattern_subject pattern_subject_of(const char *text) {
    pattern_subject subject = {.text = text, .size = strnlen(text, MAX_PATTERN_SUBJECT + 1)};
    uint32_t run = 0;
    for (size_t i = 0; i < subject.size; i++) {
        run = note_byte(&subject.outline, run, (unsigned char)text[i]);
    }
    memcpy(subject.outline.head.bytes, text, strnlen(text, sizeof subject.outline.head));
    return subject;
}

static bool could_match(const pattern *compiled, const pattern_outline *outline) {
    uint64_t lacking = 0;
    for (int i = 0; i < 4; i++) {
        lacking |=
            (outline->head.words[i] & compiled->fixed.words[i]) ^ compiled->needs.head.words[i];
        lacking |= compiled->needs.triples.words[i] & ~outline->triples.words[i];
    }
    return !lacking;
}

/* Matching maps the set of positions where a term may begin to those where it may end. */
typedef struct matcher {
    const char *subject;
    unsigned size;
    int64_t budget;
} matcher;

static bit_set match_terms(matcher *self, const term *first, bit_set from);

static bit_set match_once(matcher *self, const term *item, bit_set from) {
    self->budget -= 4;
    if (item->kind == TERM_GROUP) {
        return match_terms(self, item->inside, from);
    }
    bit_set to = {{0}};
    for (unsigned i = 0; i < 4; i++) {
        for (uint64_t word = from.words[i]; word; word &= word - 1, self->budget--) {
            unsigned at = 64 * i + (unsigned)__builtin_ctzll(word);
            if (item->kind != TERM_BYTE) {
                if (at == (item->kind == TERM_START ? 0 : self->size)) {
                    add(&to, at);
                }
            } else if (at < self->size && has(&item->bytes, (unsigned char)self->subject[at])) {
                add(&to, at + 1);
            }
        }
    }
    return to;
}

static bit_set match_repeats(matcher *self, const term *item, bit_set from) {
    if (item->least == 1 && item->most == 1) {
        return match_once(self, item, from);
    }
    bit_set reached = {{0}};
    if (item->any_byte && item->most == UNBOUNDED) { /* .* reaches every later position */
        add_range(&reached, first_member(&from) + (unsigned)item->least, self->size);
        return reached;
    }
    for (int count = 0; !is_empty(&from) && self->budget >= 0; count++) {
        for (int i = 0; count >= item->least && i < 4; i++) {
            from.words[i] &= ~reached.words[i];
            reached.words[i] |= from.words[i];
        }
        if (count == item->most) {
            break;
        }
        from = match_once(self, item, from);
    }
    return reached;
}

static bit_set match_terms(matcher *self, const term *first, bit_set from) {
    bit_set ends = {{0}};
    bit_set at = from;
    for (const term *item = first; self->budget-- >= 0; item = item->next) {
        if (item && item->kind != TERM_OR) {
            at = is_empty(&at) ? at : match_repeats(self, item, at);
            continue;
        }
        for (int i = 0; i < 4; i++) {
            ends.words[i] |= at.words[i];
        }
        if (!item) {
            break;
        }
        at = from;
    }
    return ends;
}

bool pattern_matches(const pattern *compiled, const pattern_subject *subject, int64_t *budget) {
    *budget = subject->size > MAX_PATTERN_SUBJECT ? -1 : *budget - 1;
    if (*budget < 0 || !could_match(compiled, &subject->outline)) {
        return false;
    }
    matcher self = {subject->text, (unsigned)subject->size, *budget};
    bit_set ends = match_terms(&self, compiled->first, (bit_set){{1}});
    *budget = self.budget;
    return !is_empty(&ends);
}
