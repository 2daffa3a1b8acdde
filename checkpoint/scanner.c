#include "checkpoint/scanner.h"

#include "base/text.h"

static const char escape_letters[] = "\"\\/bfnrt";
static const char escaped_bytes[] = "\"\\/\b\f\n\r\t";

scanner scan_strictly(const char *text, size_t size) {
    return (scanner){.start = text, .at = text, .end = text + size};
}

bool scan_fail(scanner *json, const char *fault) {
    if (!json->fault) {
        json->fault = fault;
    }
    return false;
}

static inline bool take(scanner *json, const char *word) {
    size_t size = strlen(word);
    if ((size_t)(json->end - json->at) < size || memcmp(json->at, word, size) != 0) {
        return false;
    }
    json->at += size;
    return true;
}

scanner scan_leniently(const char *text, size_t size, char *mended) {
    scanner json = scan_strictly(text, size);
    json.lenient = true;
    json.mended = mended;
    take(&json, "\xef\xbb\xbf");
    return json;
}

char scan_peek(scanner *json) {
    for (; json->at < json->end && !json->fault; json->at++) {
        char next = *json->at;
        if (next != ' ' && next != '\n' && next != '\r' && next != '\t') {
            return next;
        }
    }
    return 0;
}

static bool expect(scanner *json, char wanted, const char *fault) {
    if (scan_peek(json) != wanted) {
        return scan_fail(json, json->at == json->end ? "the text ends early" : fault);
    }
    json->at++;
    return true;
}

bool scan_open(scanner *json, char bracket) {
    if (!expect(json, bracket, bracket == '{' ? "expected an object" : "expected a list")) {
        return false;
    }
    json->just_opened = true;
    return ++json->depth <= MAX_NESTING || scan_fail(json, "nesting passes the limit of 128");
}

static bool next_item(scanner *json, char closer) {
    bool first = json->just_opened;
    json->just_opened = false;
    if (scan_peek(json) == closer) {
        json->at++;
        json->depth--;
        return false;
    }
    json->values++;
    return first ? !json->fault : expect(json, ',', "expected a comma or a closing bracket");
}

bool scan_member(scanner *json, span *key) {
    return next_item(json, '}') && scan_string(json, key) && expect(json, ':', "expected a colon");
}

bool scan_element(scanner *json) {
    return next_item(json, ']');
}

/* The code unit of a \uXXXX at `at`, or -1. */
static int32_t code_unit(const char *at, const char *end) {
    if (end - at < 6 || at[0] != '\\' || at[1] != 'u') {
        return -1;
    }
    int32_t unit = 0;
    for (int i = 2; i < 6; i++) {
        int letter = at[i] | 0x20;
        if (at[i] >= '0' && at[i] <= '9') {
            unit = unit * 16 + (at[i] - '0');
        } else if (letter >= 'a' && letter <= 'f') {
            unit = unit * 16 + (letter - 'a' + 10);
        } else {
            return -1;
        }
    }
    return unit;
}

/* Passes over one \u escape, or a surrogate pair of them, and gives its code point or -1. */
static int32_t take_code_point(const char **at, const char *end) {
    int32_t point = code_unit(*at, end);
    if (point < 0) {
        return -1;
    }
    *at += 6;
    int32_t low = point >> 10 == 0xd800 >> 10 ? code_unit(*at, end) : -1;
    if (low < 0xdc00 || low > 0xdfff) {
        return point;
    }
    *at += 6;
    return 0x10000 + ((point & 0x3ff) << 10) + (low & 0x3ff);
}

static void mend(scanner *json, const char *from, const char *replacement) {
    if (json->mended) {
        char *place = json->mended + (from - json->start);
        memset(place, ' ', (size_t)(json->at - from));
        for (size_t i = 0; replacement[i]; i++) {
            place[i] = replacement[i];
        }
    }
}

static bool take_escape(scanner *json) {
    const char *from = json->at;
    if (json->end - from >= 2 && from[1] && strchr(escape_letters, from[1])) {
        json->at += 2;
        return true;
    }
    int32_t point = take_code_point(&json->at, json->end);
    bool lone = point >= 0xd800 && point <= 0xdfff;
    if (point < 0 || (lone && !json->lenient)) {
        return scan_fail(json, "a string has an invalid escape");
    }
    if (point == 0 || lone) {
        mend(json, from, "\\ufffd");
    }
    return true;
}

static bool take_utf8(scanner *json) {
    uint32_t ignored = 0;
    size_t size = utf8_decode(json->at, (size_t)(json->end - json->at), &ignored);
    json->at += size;
    return size > 0 || scan_fail(json, "a string is not valid UTF-8");
}

static const char *skip_plain_ascii(const char *at, const char *end) {
    while (at < end && (signed char)*at > '"' && *at != '\\') {
        at++;
    }
    return at;
}

bool scan_string(scanner *json, span *string) {
    if (!expect(json, '"', "expected a string in double quotes")) {
        return false;
    }
    const char *from = json->at;
    while (json->at < json->end && !json->fault) {
        unsigned char next = (unsigned char)*json->at;
        if (next == '"') {
            *string = (span){from, (size_t)(json->at++ - from)};
            return true;
        }
        if (next < 0x20) {
            scan_fail(json, "a string has a raw control character");
        } else if (next == '\\') {
            take_escape(json);
        } else if (next >= 0x80 && !json->lenient) {
            take_utf8(json);
        } else {
            json->at = skip_plain_ascii(json->at + 1, json->end);
        }
    }
    return scan_fail(json, "the text ends inside a string");
}

static bool take_digits(scanner *json) {
    const char *from = json->at;
    while (json->at < json->end && *json->at >= '0' && *json->at <= '9') {
        json->at++;
    }
    return json->at > from;
}

static bool take_number(scanner *json) {
    take(json, "-");
    bool valid = take(json, "0") || take_digits(json);
    if (valid && take(json, ".")) {
        valid = take_digits(json);
    }
    if (valid && (take(json, "e") || take(json, "E"))) {
        if (!take(json, "+")) {
            take(json, "-");
        }
        valid = take_digits(json);
    }
    return valid;
}

bool scan_unsigned(scanner *json, uint64_t *value) {
    bool valid = scan_peek(json) != 0;
    const char *digit = json->at;
    valid = valid && take_number(json);
    for (*value = 0; valid && digit < json->at; digit++) {
        valid = *digit >= '0' && *digit <= '9' && !__builtin_mul_overflow(*value, 10, value) &&
                !__builtin_add_overflow(*value, *digit - '0', value);
    }
    return valid || scan_fail(json, "expected an unsigned 64-bit integer");
}

static bool take_scalar(scanner *json) {
    const char *from = json->at;
    if (json->lenient && (take(json, "NaN") || take(json, "Infinity") || take(json, "-Infinity"))) {
        mend(json, from, "\"\""); /* a string, so that no setting takes it for a number */
        return true;
    }
    return take(json, "true") || take(json, "false") || take(json, "null") || take_number(json) ||
           scan_fail(json, json->at == json->end ? "the text ends early" : "expected a value");
}

bool scan_value(scanner *json) {
    span ignored;
    char next = scan_peek(json);
    if (next == '{' || next == '[') {
        scan_open(json, next);
        while (next == '{' ? scan_member(json, &ignored) : scan_element(json)) {
            scan_value(json);
        }
        return !json->fault;
    }
    return next == '"' ? scan_string(json, &ignored) : !json->fault && take_scalar(json);
}

bool scan_end(scanner *json) {
    scan_peek(json);
    return !json->fault && (json->at == json->end || scan_fail(json, "text follows the object"));
}

static char *put_utf8(char *text, int32_t point) {
    static const unsigned char leads[] = {0x00, 0xc0, 0xe0, 0xf0};
    int tail = (point == 0 || point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
    *text++ = (char)(leads[tail] | point >> (6 * tail));
    while (tail-- > 0) {
        *text++ = (char)(0x80 | (point >> (6 * tail) & 0x3f));
    }
    return text;
}

void span_decode(span string, char *text) {
    const char *at = string.text;
    const char *end = at + string.size;
    for (const char *escape = NULL; (escape = memchr(at, '\\', (size_t)(end - at)));) {
        text = mempcpy(text, at, (size_t)(escape - at));
        at = escape;
        if (at[1] == 'u') {
            text = put_utf8(text, take_code_point(&at, end));
        } else {
            *text++ = escaped_bytes[strchr(escape_letters, at[1]) - escape_letters];
            at += 2;
        }
    }
    *(char *)mempcpy(text, at, (size_t)(end - at)) = '\0';
}

const char *span_keep(span string, pool *memory) {
    char *text = pool_allocate(memory, string.size + 1, 1);
    if (!text) {
        return "";
    }
    span_decode(string, text);
    return text;
}

bool span_is(span string, const char *word) {
    char text[6 * 32]; /* any byte may be written as \uXXXX */
    if (string.size >= sizeof text || !memchr(string.text, '\\', string.size)) {
        return string.size == strlen(word) && memcmp(string.text, word, string.size) == 0;
    }
    span_decode(string, text);
    return strcmp(text, word) == 0;
}
