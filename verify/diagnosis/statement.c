#include "verify/diagnosis/inquiry.h"

__attribute__((format(printf, 2, 0))) static void append(statement *s, const char *format,
                                                         va_list arguments) {
    size_t used = strlen(s->text);
    vsnprintf(s->text + used, sizeof s->text - used, format, arguments);
}

void state(statement *s, const char *id, const char *format, ...) {
    *s = (statement){.id = id};
    va_list arguments;
    va_start(arguments, format);
    append(s, format, arguments);
    va_end(arguments);
}

void state_more(statement *s, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    append(s, format, arguments);
    va_end(arguments);
}

void state_pattern(inquiry *q, const char *id, const char *format, ...) {
    diagnosis *d = q->diagnosis;
    if (d->pattern_count == DIAGNOSIS_PATTERNS) {
        return;
    }
    statement *s = &d->patterns[d->pattern_count++];
    *s = (statement){.id = id};
    va_list arguments;
    va_start(arguments, format);
    append(s, format, arguments);
    va_end(arguments);
}
