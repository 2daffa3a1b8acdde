#include "checkpoint/pattern.h"

#include "base/file.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <string.h>

#define ESCAPED_NUL "\xc0\x80"
#define MAX_TOTAL_STEPS INT64_C(5000000000)

enum {
    /* PCRE2 does not say how many steps a match took. So a match is tried under a low limit, then
     * under ever higher ones, and each try is charged its limit. */
    FIRST_STEP_LIMIT = 100,
    STEP_LIMIT_FACTOR = 10,
    LAST_STEP_LIMIT = 1000000,
    MAX_MATCH_KIB = 1 << 16,
    /* A few bytes of nested counts compile to 64 KB, so the text's size does not bound this. */
    MAX_COMPILED_BYTES = 256 << 20,
    /* Machine code is several times faster, and several times larger. */
    MAX_BYTES_FOR_MACHINE_CODE = 32 << 20,
    LONGEST_RESPELLING = 2 /* bytes of PCRE2's syntax for one of Python's */
};

static const problem_kind bad_pattern = {QC_PROBLEM_UNSUPPORTED, "bad-pattern",
                                         "Rewrite it as a regular expression that Python takes."};
static const problem_kind match_limit = {
    QC_PROBLEM_ERROR, "match-limit",
    "Simplify the pattern. A repeat inside a repeat, as in (a+)+, is the usual cause."};

/* Whether it begins with a count that has no lower bound, such as {,3}. */
static bool is_open_count(const char *text) {
    return has_prefix(text, "{,") && text[2 + strspn(text + 2, "0123456789")] == '}';
}

/* Copies the escape at `*from`, and moves past it. */
static char *respell_escape(const char **from, char *to) {
    const char *escape = *from;
    *from += 2;
    if (escape[1] == 'Z') {
        return stpcpy(to, "\\z");
    }
    return escape[1] == 'v' ? stpcpy(to, "\v") : mempcpy(to, escape, 2);
}

/* Rewrites what both syntaxes take, but with different meanings: \Z, \v, {,n} and [ in a set. */
static void respell_for_pcre2(const char *from, char *to) {
    const char *first_member = NULL; /* of the set that is open; a ] there does not close it */
    while (*from) {
        if (has_prefix(from, ESCAPED_NUL)) {
            to = stpcpy(to, "\\x00");
            from += strlen(ESCAPED_NUL);
        } else if (from[0] == '\\' && from[1]) {
            to = respell_escape(&from, to);
        } else if (first_member) {
            bool looks_like_posix = from == first_member && strchr(":.=", *from);
            to = stpcpy(to, *from == '[' || looks_like_posix ? "\\" : "");
            first_member = *from == ']' && from > first_member ? NULL : first_member;
            *to++ = *from++;
        } else if (is_open_count(from)) {
            to = stpcpy(to, "{0");
            from++;
        } else {
            first_member = *from == '[' ? from + 1 + (from[1] == '^') : NULL;
            *to++ = *from++;
        }
    }
}

static size_t size_of_code(const pcre2_code *code, uint32_t which) {
    size_t size = 0;
    pcre2_pattern_info(code, which, &size);
    return size;
}

static pcre2_code *compile(problem_log *log, const char *file, const char *text) {
    char *respelled = pool_allocate(&log->memory, strlen(text) + 1, LONGEST_RESPELLING);
    if (!respelled) {
        return NULL;
    }
    respell_for_pcre2(text, respelled);
    int fault = 0;
    size_t offset = 0;
    pcre2_code *code = pcre2_compile((PCRE2_SPTR)respelled, PCRE2_ZERO_TERMINATED,
                                     PCRE2_ANCHORED | PCRE2_UTF | PCRE2_UCP | PCRE2_ALT_BSUX |
                                         PCRE2_NEVER_BACKSLASH_C,
                                     &fault, &offset, NULL);
    if (!code) {
        PCRE2_UCHAR message[256];
        pcre2_get_error_message(fault, message, sizeof message);
        log->memory.exhausted |= fault == PCRE2_ERROR_HEAP_FAILED;
        log_problem(log, &bad_pattern, file, "", "the pattern \"%.300s\" is not supported: %s",
                    text, (const char *)message);
    }
    return code;
}

static void fail(pattern_matcher *matcher) {
    matcher->has_stopped = matcher->has_failed = true;
}

bool pattern_add(pattern_matcher *matcher, pattern_list *patterns, const char *file,
                 const char *text) {
    problem_log *log = matcher->log;
    compiled_pattern made = {matcher->has_failed ? NULL : compile(log, file, text), file, text};
    if (!made.code) {
        return false;
    }
    size_t owned = matcher->compiled.count;
    LIST_ADD(&log->memory, matcher->compiled, made);
    if (matcher->compiled.count == owned) {
        pcre2_code_free(made.code);
        return false;
    }
    if (matcher->compiled_bytes < MAX_BYTES_FOR_MACHINE_CODE) {
        pcre2_jit_compile(made.code, PCRE2_JIT_COMPLETE);
    }
    matcher->compiled_bytes +=
        size_of_code(made.code, PCRE2_INFO_SIZE) + size_of_code(made.code, PCRE2_INFO_JITSIZE);
    if (matcher->compiled_bytes > MAX_COMPILED_BYTES) {
        fail(matcher);
        return log_problem(log, &past_limit, file, "",
                           "its patterns compile to over %d bytes, the limit", MAX_COMPILED_BYTES);
    }
    LIST_ADD(&log->memory, *patterns, made);
    return true;
}

/* One name, being matched. */
typedef struct subject {
    const char *name;
    PCRE2_UCHAR text[MAX_MATCHED_NAME];
    size_t size;
    uint32_t options;
    pcre2_match_data *result;
    pcre2_match_context *limits;
} subject;

static void set_text(subject *self) {
    for (const char *at = self->name; *at;) {
        bool is_nul = has_prefix(at, ESCAPED_NUL);
        self->text[self->size++] = is_nul ? 0 : (PCRE2_UCHAR)*at;
        at += is_nul ? strlen(ESCAPED_NUL) : 1;
    }
}

static bool matches(pattern_matcher *matcher, const compiled_pattern *tried, subject *self) {
    int result = PCRE2_ERROR_MATCHLIMIT;
    for (uint32_t limit = FIRST_STEP_LIMIT;
         result == PCRE2_ERROR_MATCHLIMIT && limit <= LAST_STEP_LIMIT; limit *= STEP_LIMIT_FACTOR) {
        pcre2_set_match_limit(self->limits, limit);
        result = pcre2_match(tried->code, self->text, self->size, 0, self->options, self->result,
                             self->limits);
        matcher->steps += limit;
    }
    matcher->has_stopped = matcher->steps > MAX_TOTAL_STEPS;
    if (result >= 0 || result == PCRE2_ERROR_NOMATCH) {
        self->options = PCRE2_NO_UTF_CHECK; /* the name has now been checked */
        return result >= 0;
    }
    PCRE2_UCHAR message[256];
    pcre2_get_error_message(result, message, sizeof message);
    fail(matcher);
    matcher->log->memory.exhausted |= result == PCRE2_ERROR_NOMEMORY;
    return log_problem(matcher->log, &match_limit, tried->file, self->name,
                       "the pattern \"%.300s\" cannot be matched against this name within %d "
                       "steps: %s",
                       tried->text, LAST_STEP_LIMIT, (const char *)message);
}

static size_t search(pattern_matcher *matcher, pattern_list patterns, subject *self) {
    set_text(self);
    pcre2_set_heap_limit(self->limits, MAX_MATCH_KIB);
    for (size_t i = 0; i < patterns.count && !matcher->has_stopped; i++) {
        if (matches(matcher, &patterns.items[i], self) && !matcher->has_stopped) {
            return i;
        }
    }
    return patterns.count;
}

size_t pattern_first_match(pattern_matcher *matcher, pattern_list patterns, const char *name) {
    matcher->has_stopped |= patterns.count > 0 && strlen(name) > MAX_MATCHED_NAME;
    if (patterns.count == 0 || matcher->has_stopped) {
        return patterns.count;
    }
    subject self = {.name = name,
                    .result = pcre2_match_data_create(1, NULL),
                    .limits = pcre2_match_context_create(NULL)};
    size_t found = patterns.count;
    if (self.result && self.limits) {
        found = search(matcher, patterns, &self);
    } else {
        matcher->log->memory.exhausted = true;
        fail(matcher);
    }
    pcre2_match_data_free(self.result);
    pcre2_match_context_free(self.limits);
    return found;
}

void pattern_matcher_free(pattern_matcher *matcher) {
    for (size_t i = 0; i < matcher->compiled.count; i++) {
        pcre2_code_free(matcher->compiled.items[i].code);
    }
    *matcher = (pattern_matcher){.log = matcher->log};
}
