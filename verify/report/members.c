#include "verify/report/members.h"

#include "base/text.h"

#include <stdlib.h>

cJSON *json_append_object(cJSON *parent, const char *array) {
    cJSON *object = cJSON_CreateObject();
    if (!cJSON_AddItemToArray(cJSON_GetObjectItemCaseSensitive(parent, array), object)) {
        cJSON_Delete(object);
        return NULL;
    }
    return object;
}

bool json_append_once(cJSON *array, const char *text) {
    const cJSON *item = NULL;
    cJSON_ArrayForEach(item, array) {
        if (strcmp(item->valuestring, text) == 0) {
            return true;
        }
    }
    return array && cJSON_AddItemToArray(array, cJSON_CreateString(text));
}

double json_number(const cJSON *object, const char *name) {
    const cJSON *member = json_member(object, name);
    if (cJSON_IsRaw(member)) {
        return strtod(member->valuestring, NULL);
    }
    return cJSON_IsNumber(member) ? member->valuedouble : 0;
}

static bool add_printed(cJSON *object, const char *name, void (*print)(FILE *, const char *),
                        const char *text) {
    char *safe = NULL;
    size_t size = 0;
    FILE *out = open_memstream(&safe, &size);
    if (!out) {
        return false;
    }
    print(out, text);
    bool added = fclose(out) == 0 && cJSON_AddStringToObject(object, name, safe);
    free(safe);
    return added;
}

bool json_add_name(cJSON *object, const char *name, const char *text) {
    return text ? add_printed(object, name, print_escaped, text)
                : cJSON_AddNullToObject(object, name) != NULL;
}

/* A lone carriage return could overwrite its line, and is escaped like any other control. */
static void print_message(FILE *out, const char *text) {
    char *copy = strdup(text);
    for (char *rest = copy; rest;) {
        char *line = strsep(&rest, "\n");
        char *last = strrchr(line, '\r');
        if (rest && last && !last[1]) {
            *last = '\0';
        }
        while (line) {
            print_escaped(out, strsep(&line, "\t"));
            fputs(line ? "    " : "", out);
        }
        fputs(rest && *rest ? "\n" : "", out);
    }
    free(copy);
}

bool json_add_message(cJSON *object, const char *name, const char *text) {
    return add_printed(object, name, print_message, text);
}

bool json_add_fact(cJSON *object, const contract_fact *fact, const qc_contract *contract) {
    cJSON *value = cJSON_Parse(fact_value_text(fact, contract, SPELL_JSON).text);
    if (!cJSON_AddItemToObject(object, fact->name, value)) {
        cJSON_Delete(value);
        return false;
    }
    return true;
}

void print_indented(FILE *out, int indent, const char *message) {
    for (; *message; message++) {
        fprintf(out, "%c%*s", *message, *message == '\n' ? indent : 0, "");
    }
    fputc('\n', out);
}
