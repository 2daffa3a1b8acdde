#include "checkpoint/config.h"

#include "base/tensor.h"

#include <stdlib.h>
#include <strings.h>

enum {
    MAX_CONFIG_VALUES = 4000000 /* cJSON takes about 130 bytes for each */
};

bool log_json_fault(problem_log *log, const char *file, const scanner *json) {
    size_t line = 1;
    const char *line_start = json->start;
    for (const char *at = json->start; at < json->at; at++) {
        if (*at == '\n') {
            line++;
            line_start = at + 1;
        }
    }
    return log_problem(log, json->depth > MAX_NESTING ? &past_limit : &bad_json, file, "",
                       "not valid JSON: %s, at line %zu, column %td", json->fault, line,
                       json->at - line_start + 1);
}

/* Mending hides each \u0000 from cJSON. A config may name tensors, so this spells them as the
 * names in a header are spelled, as C0 80. Returns the text's new size. */
static size_t spell_nuls(const scanner *json) {
    static const char escape[] = "\\u0000";
    const size_t escape_size = sizeof escape - 1;
    size_t size = (size_t)(json->end - json->start);
    char *end = json->mended;
    for (size_t at = 0; at < size;) {
        if (size - at >= escape_size && memcmp(json->start + at, escape, escape_size) == 0 &&
            memcmp(json->mended + at, escape, escape_size) != 0) {
            end = mempcpy(end, "\xc0\x80", 2);
            at += escape_size;
        } else {
            *end++ = json->mended[at++];
        }
    }
    *end = '\0';
    return (size_t)(end - json->mended);
}

static cJSON *parse_mended(problem_log *log, const char *file, scanner json) {
    if (scan_peek(&json) == '{') {
        scan_value(&json);
    } else {
        scan_open(&json, '{');
    }
    cJSON *root = NULL;
    qc_error error;
    if (!scan_end(&json)) {
        log_json_fault(log, file, &json);
    } else if (json.values > MAX_CONFIG_VALUES) {
        log_problem(log, &past_limit, file, "", "it has %zu values; the limit is %d", json.values,
                    MAX_CONFIG_VALUES);
    } else if (json_parse(json.mended, spell_nuls(&json), &root, &error) != QC_OK) {
        log_problem(log, &bad_json, file, "", "%s", error.message);
    }
    return root;
}

cJSON *config_parse(problem_log *log, const char *file, const char *text, size_t size) {
    char *mended = calloc(size + 1, 1);
    if (!mended) {
        log->memory.exhausted = true;
        return NULL;
    }
    cJSON *root = parse_mended(log, file, scan_leniently(text, size, memcpy(mended, text, size)));
    free(mended);
    return root;
}

static bool is_spelling(const char *name, const char *keys) {
    size_t length = strlen(name);
    for (const char *key = keys;; key += strcspn(key, "|") + 1) {
        size_t size = strcspn(key, "|");
        if (size == length && strncasecmp(key, name, size) == 0) {
            return true;
        }
        if (!key[size]) {
            return false;
        }
    }
}

bool same_setting(const cJSON *a, const cJSON *b) {
    if (cJSON_IsString(a) && cJSON_IsString(b)) {
        return strcasecmp(a->valuestring, b->valuestring) == 0;
    }
    /* Comparing containers is quadratic in cJSON, so full ones count as different. */
    return !a->child && !b->child && cJSON_Compare(a, b, true);
}

/* `*rival` becomes an earlier member that disagrees, if there is one. */
static const cJSON *find_setting(const cJSON *object, const char *keys, const cJSON **rival) {
    const cJSON *found = NULL;
    const cJSON *members = cJSON_IsObject(object) ? object->child : NULL;
    for (const cJSON *member = members; member; member = member->next) {
        if (!is_spelling(member->string, keys)) {
            continue;
        }
        bool repeats = found && strcmp(found->string, member->string) == 0;
        if (cJSON_IsNull(member)) {
            found = repeats ? NULL : found;
        } else {
            *rival = found && !same_setting(found, member) ? found : *rival;
            found = member;
        }
    }
    return found;
}

const cJSON *setting_quietly(const cJSON *object, const char *keys) {
    const cJSON *rival = NULL;
    return find_setting(object, keys, &rival);
}

const cJSON *setting(const settings *from, const char *keys) {
    const cJSON *rival = NULL;
    const cJSON *found = find_setting(from->object, keys, &rival);
    if (rival && found && strcmp(rival->string, found->string) == 0) {
        log_problem(from->log, &duplicate_name, from->file, from->layer,
                    "the key %s is given more than once; the last value is used", found->string);
    } else if (rival && found) {
        log_problem(from->log, &bad_setting, from->file, from->layer,
                    "%s and %s are one setting, but their values differ (%s, %s)", rival->string,
                    found->string, config_value_text(rival).text, config_value_text(found).text);
    }
    return found;
}

value_text config_value_text(const cJSON *value) {
    value_text shown = {"a long value"};
    char printed[sizeof shown.text];
    if (cJSON_PrintPreallocated((cJSON *)value, printed, sizeof printed - 5, false)) {
        memcpy(shown.text, printed, strlen(printed) + 1);
    }
    return shown;
}

static bool has_type(const settings *from, const cJSON *value, bool right, const char *type) {
    if (!value || right) {
        return value != NULL;
    }
    /* The scanner has turned NaN and Infinity into empty strings. */
    bool empty = cJSON_IsString(value) && !*value->valuestring;
    return log_problem(from->log, &bad_setting, from->file, from->layer, "%s must be %s, not %s",
                       value->string, type,
                       empty ? "NaN, Infinity or \"\"" : config_value_text(value).text);
}

const cJSON *setting_object(const settings *from, const char *keys) {
    const cJSON *value = setting(from, keys);
    return has_type(from, value, cJSON_IsObject(value), "an object") ? value : NULL;
}

int64_t setting_integer(const settings *from, const char *keys, int64_t absent) {
    const cJSON *value = setting(from, keys);
    int64_t number = absent;
    has_type(from, value, json_integer(value, &number), "a whole number");
    return number;
}

const char *setting_text(const settings *from, const char *keys, const char *absent) {
    const cJSON *value = setting(from, keys);
    return has_type(from, value, cJSON_IsString(value), "a string") ? value->valuestring : absent;
}

qc_choice setting_flag(const settings *from, const char *keys) {
    const cJSON *value = setting(from, keys);
    if (!has_type(from, value, cJSON_IsBool(value), "true or false")) {
        return QC_EITHER;
    }
    return cJSON_IsTrue(value) ? QC_ALWAYS : QC_NEVER;
}

static bool parse_block(const cJSON *value, block_shape *block) {
    if (cJSON_IsString(value)) {
        char *end = NULL;
        block->rows = strtoll(value->valuestring, &end, 10);
        block->columns = *end == 'x' ? strtoll(end + 1, &end, 10) : 0;
        return !*end;
    }
    return cJSON_IsArray(value) && cJSON_GetArraySize(value) == 2 &&
           json_integer(value->child, &block->rows) &&
           json_integer(value->child->next, &block->columns);
}

block_shape setting_block(const settings *from, const char *keys, block_shape absent) {
    const cJSON *value = setting(from, keys);
    block_shape block = {0};
    bool is_block = parse_block(value, &block) && block.rows > 0 && block.columns > 0 &&
                    block.rows <= TENSOR_MAX_COUNT && block.columns <= TENSOR_MAX_COUNT;
    return has_type(from, value, is_block, "two positive whole numbers") ? block : absent;
}

static int by_name_then_place(const void *left, const void *right) {
    const config_entry *a = left;
    const config_entry *b = right;
    int order = strcmp(a->name, b->name);
    return order ? order : (a->place > b->place) - (a->place < b->place);
}

config_map config_map_of(const settings *from, const cJSON *container) {
    config_map map = {0};
    for (const cJSON *item = container ? container->child : NULL; item; item = item->next) {
        config_entry entry = {item->string ? item->string : item->valuestring, item, map.count};
        if (entry.name) {
            LIST_ADD(&from->log->memory, map, entry);
        }
    }
    LIST_SORT(map, by_name_then_place);
    size_t kept = 0;
    for (size_t i = 0; i < map.count; i++) {
        if (kept > 0 && strcmp(map.items[kept - 1].name, map.items[i].name) == 0) {
            kept--;
            log_problem(from->log, &duplicate_name, from->file, map.items[i].name,
                        "it is given more than once in %s; the last is used", container->string);
        }
        map.items[kept++] = map.items[i];
    }
    map.count = kept;
    return map;
}
