/* The checker's report and the vectors' are kept as JSON, whose strings are safe to show. */
#ifndef VERIFY_REPORT_MEMBERS_H
#define VERIFY_REPORT_MEMBERS_H

#include "base/json.h"
#include "dispatch/facts.h"

/* Appends a new object to an array that is a member of `parent`. */
cJSON *json_append_object(cJSON *parent, const char *array);

/* Appends safe text, unless the array has it. False if memory ran out. */
bool json_append_once(cJSON *array, const char *text);

/* A member that json_add_integer or cJSON_AddNumberToObject made; 0 if it is absent. */
double json_number(const cJSON *object, const char *name);

static inline const char *json_text_or_empty(const cJSON *object, const char *name) {
    const char *text = json_text(object, name);
    return text ? text : "";
}

/* Each makes text from a kernel or a file safe, adds it, and is false if memory ran out. */

/* A name or a path stays on one line. NULL is added as null. */
bool json_add_name(cJSON *object, const char *name, const char *text);
/* A message keeps its lines, as a traceback must. Show it with print_indented. */
bool json_add_message(cJSON *object, const char *name, const char *text);

/* Adds the fact's value in a validated contract, under the fact's name. */
bool json_add_fact(cJSON *object, const contract_fact *fact, const qc_contract *contract);

/* Indents each line after the first, so that none can pass for a line of the report's own. */
void print_indented(FILE *out, int indent, const char *message);

#endif
