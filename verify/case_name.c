/* A case's name: FORMAT.OP/ROW/PROBE/MxNxK, and then whatever is not at its default. */
#include "base/half.h"
#include "base/status.h"
#include "base/text.h"
#include "verify/attempt.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

/* Past these, the sizes that suites derive could overflow. */
static const uint64_t LARGEST_SIZE = ((uint64_t)1 << 30);
static const char SCALES_PREFIX[] = "scales-";

const char *case_name(const target *t, const check_case *c, char name[CASE_NAME_SIZE]) {
    qc_error text;
    qc_describe(&text, "%s.%s/%zu/%s/%" PRId64 "x%" PRId64 "x%" PRId64, t->format->name,
                t->suite->op, t->row, t->suite->probes[c->probe], c->m, c->n, c->k);
    if (c->layer) {
        error_append(&text, "/layer%d", c->layer);
    }
    if (c->experts) {
        error_append(&text, "/e%d", c->experts);
    }
    if (c->slots) {
        error_append(&text, "/top%d", c->slots);
    }
    if (c->bits) {
        error_append(&text, "/b%d", c->bits);
    }
    if (c->group_size) {
        error_append(&text, "/g%" PRId64, c->group_size);
    }
    if (c->block_rows) {
        error_append(&text, "/rows%d", c->block_rows);
    }
    if (c->dtype != QC_NONE) {
        error_append(&text, "/%s", qc_dtype_name(c->dtype));
    }
    if (c->scale_dtype != c->dtype) {
        error_append(&text, "/%s%s", SCALES_PREFIX, qc_dtype_name(c->scale_dtype));
    }
    for (int i = 0; t->suite->options && t->suite->options[i]; i++) {
        if (c->options & QC_BIT(i)) {
            error_append(&text, "/%s", t->suite->options[i]);
        }
    }
    if (c->scenario != SCENARIO_PLAIN) {
        error_append(&text, "/%s", scenario_names[c->scenario]);
    }
    if (c->view != VIEW_NONE) {
        error_append(&text, "/%s%s%s", view_names[c->view], *c->viewed ? "-" : "", c->viewed);
    }
    if (c->placement != PLACEMENT_MARGINS) {
        error_append(&text, "/%s", placement_names[c->placement]);
    }
    snprintf(name, CASE_NAME_SIZE, "%.220s%s/seed%" PRIu64, text.message,
             c->strided ? "/strided" : "", c->seed);
    return name;
}

static int index_of(const char *const *names, const char *name) {
    for (int i = 0; names && names[i]; i++) {
        if (strcmp(names[i], name) == 0) {
            return i;
        }
    }
    return -1;
}

/* Reads `prefix` and a number of at most `most`. Returns what follows, or NULL. */
static const char *take_number(const char *text, const char *prefix, uint64_t most,
                               uint64_t *value) {
    size_t length = strlen(prefix);
    if (!text || strncmp(text, prefix, length) != 0 || !isdigit((unsigned char)text[length])) {
        return NULL;
    }
    char *end = NULL;
    errno = 0;
    *value = strtoull(text + length, &end, 10);
    return errno == 0 && *value <= most ? end : NULL;
}

static bool is_number(const char *text, const char *prefix, uint64_t most, uint64_t *value) {
    const char *end = take_number(text, prefix, most, value);
    return end && !*end;
}

static bool parse_number(const char *part, check_case *c) {
    uint64_t value = 0;
    if (is_number(part, "seed", UINT64_MAX, &value)) {
        c->seed = value;
    } else if (is_number(part, "layer", INT32_MAX, &value)) {
        c->layer = (int32_t)value;
    } else if (is_number(part, "e", LARGEST_SIZE, &value)) {
        c->experts = (int32_t)value;
    } else if (is_number(part, "top", LARGEST_SIZE, &value)) {
        c->slots = (int32_t)value;
    } else if (is_number(part, "b", 8, &value)) {
        c->bits = (int32_t)value;
    } else if (is_number(part, "g", LARGEST_SIZE, &value)) {
        c->group_size = (int64_t)value;
    } else if (is_number(part, "rows", LARGEST_SIZE, &value)) {
        c->block_rows = (int32_t)value;
    } else if (strcmp(part, "rows-1") == 0) {
        c->block_rows = -1;
    } else if (strcmp(part, "g-1") == 0) {
        c->group_size = -1;
    } else {
        return false;
    }
    return true;
}

/* A kind of view, and perhaps a hyphen and the name of the one tensor that has it. */
static bool parse_view(const char *part, check_case *c) {
    static const char name_characters[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_";
    size_t length = strcspn(part, "-");
    const char *tensor = part + length + (part[length] == '-');
    if (strlen(tensor) >= sizeof c->viewed || tensor[strspn(tensor, name_characters)]) {
        return false;
    }
    for (view_kind view = VIEW_PADDED; view < VIEW_COUNT; view++) {
        if (strlen(view_names[view]) == length && strncmp(part, view_names[view], length) == 0) {
            c->view = view;
            snprintf(c->viewed, sizeof c->viewed, "%s", tensor);
            return true;
        }
    }
    return false;
}

static bool parse_part(const target *t, const char *part, check_case *c) {
    int option = index_of(t->suite->options, part);
    int scenario_index = index_of(scenario_names, part);
    int placement_index = index_of(placement_names, part);
    if (option >= 0) {
        c->options |= QC_BIT(option);
    } else if (scenario_index >= 0) {
        c->scenario = (scenario)scenario_index;
    } else if (placement_index >= 0) {
        c->placement = (placement)placement_index;
    } else if (strcmp(part, "strided") == 0) {
        c->strided = true;
    } else if (strncmp(part, SCALES_PREFIX, strlen(SCALES_PREFIX)) == 0) {
        c->scale_dtype = qc_dtype_from_name(part + strlen(SCALES_PREFIX));
    } else if (qc_dtype_from_name(part) != QC_NONE) {
        c->dtype = c->scale_dtype = qc_dtype_from_name(part);
    } else {
        return parse_view(part, c) || parse_number(part, c);
    }
    return true;
}

static bool parse_shape(const char *part, check_case *c) {
    uint64_t m = 0;
    uint64_t n = 0;
    uint64_t k = 0;
    const char *rest = take_number(part, "", UINT32_MAX, &m);
    bool valid = is_number(take_number(rest, "x", UINT32_MAX, &n), "x", UINT32_MAX, &k);
    c->m = (int64_t)m;
    c->n = (int64_t)n;
    c->k = (int64_t)k;
    return valid && ((double)m + 1) * ((double)n + 1) * ((double)k + 1) < 0x1p60;
}

qc_status case_parse(const target *t, const char *name, check_case *c, qc_error *error) {
    char text[CASE_NAME_SIZE];
    int length = snprintf(text, sizeof text, "%s.%s/%zu/", t->format->name, t->suite->op, t->row);
    if (strncmp(name, text, (size_t)length) != 0) {
        return QC_FAIL(error, QC_ERROR_UNSUPPORTED, "the case is another kernel's");
    }
    snprintf(text, sizeof text, "%s", name + length);
    char *rest = text;
    const char *part = strsep(&rest, "/");
    *c = (check_case){.probe = index_of(t->suite->probes, part)};
    bool valid = c->probe >= 0;
    if (valid) {
        part = rest ? strsep(&rest, "/") : "";
        valid = parse_shape(part, c);
    }
    while (valid && rest) {
        part = strsep(&rest, "/");
        valid = parse_part(t, part, c);
    }
    return valid ? QC_OK
                 : QC_FAIL(error, QC_ERROR_VALUE,
                           "cannot read '%s' in the case's name; copy the whole name from a report",
                           escaped(part).text);
}
