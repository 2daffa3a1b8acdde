#include "base/text.h"

#include <inttypes.h>

enum {
    LONGEST_SEQUENCE = 4,
    PIECE_SIZE = 8
};

size_t utf8_decode(const char *text, size_t available, uint32_t *code_point) {
    static const uint32_t least[] = {0, 0, 0x80, 0x800, 0x10000};
    uint8_t lead = (uint8_t)text[0];
    if (lead < 0x80) {
        *code_point = lead;
        return 1;
    }
    /* A lead byte starts with as many ones as its sequence has bytes. */
    size_t length = 0;
    while (lead << length & 0x80) {
        length++;
    }
    if (length < 2 || length > LONGEST_SEQUENCE || length > available) {
        return 0;
    }
    uint32_t value = lead & (0x7f >> length);
    for (size_t i = 1; i < length; i++) {
        if ((text[i] & 0xc0) != 0x80) {
            return 0;
        }
        value = value << 6 | (text[i] & 0x3f);
    }
    if (value < least[length] || value > 0x10ffff || (value >= 0xd800 && value < 0xe000)) {
        return 0;
    }
    *code_point = value;
    return length;
}

/* C1 controls, line and paragraph separators, direction marks, and what XML forbids. */
static bool alters_display(uint32_t c) {
    return (c >= 0x80 && c < 0xa0) || c == 0x061c || c == 0x200e || c == 0x200f ||
           (c >= 0x2028 && c <= 0x202e) || (c >= 0x2066 && c <= 0x2069) || c == 0xfffe ||
           c == 0xffff;
}

/* Writes the safe form of the first character, and returns the text after it. */
static const char *escape_character(const char *text, char piece[PIECE_SIZE]) {
    uint32_t c = 0;
    size_t length = utf8_decode(text, LONGEST_SEQUENCE, &c);
    if (length == 0 || c < 0x20 || c == 0x7f) {
        snprintf(piece, PIECE_SIZE, "\\x%02x", (uint8_t)*text);
        return text + 1;
    }
    if (alters_display(c)) {
        snprintf(piece, PIECE_SIZE, "\\u%04x", c);
    } else {
        memcpy(piece, text, length);
        piece[length] = '\0';
    }
    return text + length;
}

const char *qc_escape(const char *text, char *buffer, size_t size) {
    size_t used = 0;
    while (*text) {
        char piece[PIECE_SIZE];
        text = escape_character(text, piece);
        size_t length = strlen(piece);
        if (used + length >= size) {
            break;
        }
        memcpy(buffer + used, piece, length + 1);
        used += length;
    }
    if (size > 0) {
        buffer[used] = '\0';
    }
    return buffer;
}

escaped_text escaped(const char *text) {
    escaped_text result;
    qc_escape(text, result.text, sizeof result.text);
    return result;
}

void print_escaped(FILE *stream, const char *text) {
    while (*text) {
        char piece[PIECE_SIZE];
        text = escape_character(text, piece);
        fputs(piece, stream);
    }
}

void print_xml_escaped(FILE *stream, const char *text) {
    while (*text) {
        if (strchr("<>&\"'\n", *text)) {
            fprintf(stream, "&#%d;", *text++);
            continue;
        }
        char piece[PIECE_SIZE];
        text = escape_character(text, piece);
        fputs(piece, stream);
    }
}

void print_tally(FILE *stream, qc_tally tally) {
    fprintf(stream, "%" PRId64 " passed, %" PRId64 " failed, %" PRId64 " skipped\n", tally.passed,
            tally.failed, tally.skipped);
}
