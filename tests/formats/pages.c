/* Holds the manual to the library: each name that an operation takes or returns must stand on its
 * format's page, or on the page of the operations that formats share. */
#include "base/file.h"
#include "checkpoint/gguf/types.h"
#include "tests/support/suite.h"

#include <ctype.h>
#include <quantcheck/ops.h>
#include <stdlib.h>

enum {
    MAX_PAGE_BYTES = 1 << 20
};

static char *read_page(const char *relative) {
    qc_error error;
    char *text = NULL;
    size_t size = 0;
    ASSERT_OK(file_read(source_path(relative), MAX_PAGE_BYTES, &text, &size, &error));
    return text;
}

static char *read_page_of(const char *family) {
    if (strcmp(family, "dense") == 0) {
        return read_page("docs/activations.md");
    }
    if (is_gguf_format(family)) {
        return read_page("docs/formats/gguf.md");
    }
    char path[64];
    snprintf(path, sizeof path, "docs/formats/%s.md", has_prefix(family, "mx") ? "mx" : family);
    return read_page(path);
}

static bool is_in_name(char letter) {
    return isalnum((unsigned char)letter) || letter == '_';
}

static bool has_word(const char *text, const char *word) {
    for (const char *at = text; (at = strstr(at, word)); at++) {
        if ((at == text || !is_in_name(at[-1])) && !is_in_name(at[strlen(word)])) {
            return true;
        }
    }
    return false;
}

typedef struct format_pages {
    const char *format;
    char *own, *shared;
} format_pages;

static void expect_name(const format_pages *pages, const qc_op_info *op, const char *name) {
    ck_assert_msg(!name || has_word(pages->own, name) || has_word(pages->shared, name),
                  "the manual lacks `%s`, of %s.%s", name, pages->format, op->name);
}

static void expect_operation(const format_pages *pages, const qc_op_info *op) {
    expect_name(pages, op, op->name);
    for (size_t i = 0; i < QC_MAX_PARAMS; i++) {
        expect_name(pages, op, op->params[i].value.name);
    }
    for (size_t i = 0; i < QC_MAX_INPUTS; i++) {
        expect_name(pages, op, op->inputs[i].name);
    }
    for (size_t i = 0; i < QC_MAX_OUTPUTS; i++) {
        expect_name(pages, op, op->outputs[i].name);
    }
}

START_TEST(every_name_in_an_operation_is_documented) {
    format_pages pages = {.shared = read_page("docs/operations.md")};
    const qc_format_info *format = NULL;
    for (size_t i = 0; (format = qc_format_at(i)); i++) {
        pages.format = format->name;
        pages.own = read_page_of(format->family);
        const qc_op_info *op = NULL;
        for (size_t j = 0; (op = qc_op_at(format->name, j)); j++) {
            /* Its routings are the same in every format, and have a page of their own. */
            if (strcmp(op->name, "gemm_experts") != 0) {
                expect_operation(&pages, op);
            }
        }
        free(pages.own);
    }
    free(pages.shared);
}
END_TEST

int main(void) {
    return RUN_TESTS(every_name_in_an_operation_is_documented);
}
