#ifndef BASE_TEXT_H
#define BASE_TEXT_H

#include <quantcheck/base.h>

/* The length of the UTF-8 sequence at `text`, or 0 if it is invalid or longer than `available`. */
size_t utf8_decode(const char *text, size_t available, uint32_t *code_point);

/* Writes text as qc_escape would, uncut. */
void print_escaped(FILE *stream, const char *text);

/* The same, for XML content or an attribute. Line breaks are kept. */
void print_xml_escaped(FILE *stream, const char *text);

/* Writes "N passed, N failed, N skipped" and a line break. */
void print_tally(FILE *stream, qc_tally tally);

typedef struct escaped_text {
    char text[320];
} escaped_text;

/* For messages: QC_FAIL(error, status, "no tensor %s", escaped(name).text). */
escaped_text escaped(const char *text);

#endif
