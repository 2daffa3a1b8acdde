#include "base/json.h"

#include <inttypes.h>
#include <math.h>

qc_status json_parse(const char *text, size_t size, cJSON **root, qc_error *error) {
    /* cJSON takes a NUL for white space or for the end of a string. */
    const char *end = memchr(text, '\0', size);
    *root = end ? NULL : cJSON_ParseWithLengthOpts(text, size + 1, &end, true);
    if (*root) {
        return QC_OK;
    }
    size_t line = 1;
    const char *line_start = text;
    for (const char *c = text; c < end; c++) {
        if (*c == '\n') {
            line++;
            line_start = c + 1;
        }
    }
    return QC_FAIL(error, QC_ERROR_CORRUPT, "not valid JSON at line %zu, column %td", line,
                   end - line_start + 1);
}

bool json_integer(const cJSON *item, int64_t *value) {
    if (!cJSON_IsNumber(item) || !(fabs(item->valuedouble) < 0x1p53) ||
        item->valuedouble != trunc(item->valuedouble)) {
        return false;
    }
    *value = (int64_t)item->valuedouble;
    return true;
}

bool json_add_integer(cJSON *object, const char *name, int64_t value) {
    char digits[24];
    snprintf(digits, sizeof digits, "%" PRId64, value);
    return cJSON_AddRawToObject(object, name, digits) != NULL;
}

bool json_add_tally(cJSON *object, qc_tally tally) {
    return json_add_integer(object, "passed", tally.passed) &&
           json_add_integer(object, "failed", tally.failed) &&
           json_add_integer(object, "skipped", tally.skipped);
}
