/* What cJSON leaves to its callers. */
#ifndef BASE_JSON_H
#define BASE_JSON_H

#include <cJSON.h>
#include <quantcheck/base.h>

/* Parses `size` bytes, which a NUL must follow, as one value. QC_ERROR_CORRUPT gives the line and
 * column. */
qc_status json_parse(const char *text, size_t size, cJSON **root, qc_error *error);

/* A member by its exact name, or NULL. `object` may be NULL or of another type. */
static inline const cJSON *json_member(const cJSON *object, const char *name) {
    return cJSON_IsObject(object) ? cJSON_GetObjectItemCaseSensitive(object, name) : NULL;
}

/* A member's text, or NULL if it is absent or of another type. */
static inline const char *json_text(const cJSON *object, const char *name) {
    return cJSON_GetStringValue(json_member(object, name));
}

/* False unless `item` is a whole number of magnitude below 2^53, where doubles are exact. */
bool json_integer(const cJSON *item, int64_t *value);

/* Each is false if memory ran out. */

/* cJSON would print a large integer rounded. */
bool json_add_integer(cJSON *object, const char *name, int64_t value);
/* Adds "passed", "failed" and "skipped". */
bool json_add_tally(cJSON *object, qc_tally tally);

#endif
