#include "verify/diagnosis/diagnosis_run.h"

__attribute__((format(printf, 2, 0))) static void append(message *s, const char *format,
                                                         va_list arguments) {
    size_t used = strlen(s->text);
    vsnprintf(s->text + used, sizeof s->text - used, format, arguments);
}

void set_message(message *s, const char *id, const char *format, ...) {
    *s = (message){.id = id};
    va_list arguments;
    va_start(arguments, format);
    append(s, format, arguments);
    va_end(arguments);
}

void append_message(message *s, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    append(s, format, arguments);
    va_end(arguments);
}

void add_pattern(diagnosis_run *run, const char *id, const char *format, ...) {
    diagnosis *d = run->diagnosis;
    if (d->pattern_count == DIAGNOSIS_PATTERNS) {
        return;
    }
    message *s = &d->patterns[d->pattern_count++];
    *s = (message){.id = id};
    va_list arguments;
    va_start(arguments, format);
    append(s, format, arguments);
    va_end(arguments);
}
