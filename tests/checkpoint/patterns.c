/* The patterns of configs mean what they do in Python, and their cost is bounded. */
#include "base/status.h"
#include "checkpoint/pattern.h"
#include "tests/support/suite.h"

static problem_log problems;
static pattern_matcher matcher;

static void start_afresh(void) {
    pattern_matcher_free(&matcher);
    pool_free(&problems.memory);
    problems = (problem_log){0};
    matcher.log = &problems;
}

static bool compiles(const char *text) {
    return pattern_add(&matcher, &(pattern_list){0}, "config.json", text);
}

static bool matches(const char *text, const char *name) {
    pattern_list patterns = {0};
    ck_assert_msg(pattern_add(&matcher, &patterns, "config.json", text), "%s is refused", text);
    return pattern_first_match(&matcher, patterns, name) == 0;
}

/* Each answer is that of re.match in Python 3.11. */
START_TEST(patterns_match_as_in_python) {
    static const struct {
        const char *text, *name;
        bool expected;
    } cases[] = {{"mlp", "mlp.up_proj", true},
                 {"up_proj", "mlp.up_proj", false},
                 {"x|up", "mlp.up", false},
                 {".*?\\.\\w+$", "mlp.up_proj", true},
                 {"(?!.*gate).*proj", "mlp.gate_proj", false},
                 {"(?i)MLP", "mlp", true},
                 {"(?P<n>\\d)\\.(?P=n)", "3.3", true},
                 {"a{,2}$", "aa", true},
                 {"a{,2}$", "aaa", false},
                 {"a{,x}", "a{,x}", true},
                 {"a\\{,2}", "a{,2}", true},
                 {"a$", "a\n", true},
                 {"a\\Z", "a\n", false},
                 {"a\\\\Z", "a\\Z", true},
                 {"\\v", "\n", false},
                 {"[[:digit:]]", "7", false},
                 {"[[:digit:]]", "d]", true},
                 {"[.a.]$", "a", true},
                 {"[]{,2}]$", "0", false},
                 {"[^]]$", "a", true},
                 {"gr\\u00f6.e\\b", "größe", true},
                 {"\\w+$", "größe", true},
                 {"a.b$", "a\xc0\x80\x62", true},
                 {"a\xc0\x80$", "a\xc0\x80", true}};
    start_afresh();
    for (size_t i = 0; i < LENGTH(cases); i++) {
        ck_assert_msg(matches(cases[i].text, cases[i].name) == cases[i].expected, "%s on %s",
                      cases[i].text, cases[i].name);
    }
    ck_assert_uint_eq(problems.found.count, 0);
}
END_TEST

START_TEST(malformed_patterns_are_refused) {
    static const char *const refused[] = {"(a", "a)", "[a", "[b-a]", "a{2,1}", "*", "a\\", "\\C"};
    start_afresh();
    for (size_t i = 0; i < LENGTH(refused); i++) {
        ck_assert_msg(!compiles(refused[i]), "%s", refused[i]);
        ck_assert_str_eq(problems.found.items[i].code, "bad-pattern");
        ASSERT_CONTAINS(problems.found.items[i].cause, refused[i]);
    }
}
END_TEST

START_TEST(endless_backtracking_is_an_error) {
    start_afresh();
    ck_assert(!matches("(\\w+\\.?)+\\d$", "model.language_model.layers.3.self_attn.q_proj"));
    ck_assert(matcher.has_failed);
    ck_assert_uint_eq(problems.errors, 1);
    ck_assert_str_eq(problems.found.items[0].code, "match-limit");
    ASSERT_CONTAINS(problems.found.items[0].cause, "(\\w+\\.?)+");
}
END_TEST

START_TEST(patterns_that_compile_to_much_are_refused) {
    start_afresh();
    int count = 0;
    while (count < 10000 && compiles("(?:(?:ab){70}){70}")) {
        count++;
    }
    ck_assert_uint_eq(problems.errors, 1);
    ck_assert_str_eq(problems.found.items[0].code, "past-limit");
    start_afresh();
}
END_TEST

/* 50,000 layers may take 100,000 steps each. */
START_TEST(hundreds_of_patterns_fit_the_limit_for_a_large_model) {
    static const char *const shapes[][2] = {{"model.layers.", ".mlp.experts.7.down_proj"},
                                            {"^model\\.layers\\.", "\\.mlp\\.experts\\.\\d+\\..*"},
                                            {".*\\.", "\\..*down_proj"},
                                            {".*layers\\.", "\\..*(?:up|down)_proj$"}};
    for (size_t i = 0; i < LENGTH(shapes); i++) {
        start_afresh();
        for (int block = 100; block < 400; block++) {
            const char *text =
                pool_print(&problems.memory, "%s%d%s", shapes[i][0], block, shapes[i][1]);
            ck_assert(matches(text, "model.layers.123.mlp.experts.7.down_proj") == (block == 123));
        }
        ck_assert_int_le(matcher.steps, 100000);
    }
}
END_TEST

int main(void) {
    return RUN_TESTS(patterns_match_as_in_python, malformed_patterns_are_refused,
                     endless_backtracking_is_an_error, patterns_that_compile_to_much_are_refused,
                     hundreds_of_patterns_fit_the_limit_for_a_large_model);
}
