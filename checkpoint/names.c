#include "checkpoint/names.h"

#include "base/sizes.h"

#include <fnmatch.h>
#include <string.h>

bool matches_any(const char *text, const char *const *patterns) {
    while (*patterns && fnmatch(*patterns, text, FNM_CASEFOLD) != 0) {
        patterns++;
    }
    return *patterns != NULL;
}

bool is_number(const char *component) {
    size_t digits = strspn(component, "0123456789");
    return digits > 0 && (component[digits] == '.' || !component[digits]);
}

const char *component_before(const char *layer, const char *end) {
    while (end > layer && end[-1] != '.') {
        end--;
    }
    return end;
}

const char *last_component(const char *layer) {
    return component_before(layer, layer + strlen(layer));
}

bool is_called(const char *layer, const char *const *patterns) {
    const char *last = last_component(layer);
    if (is_number(last) && last > layer) {
        last = component_before(layer, last - 1);
    }
    char component[64] = "";
    memcpy(component, last, min_i64(strcspn(last, "."), sizeof component - 1));
    return matches_any(component, patterns);
}

bool is_in_block(const char *layer) {
    for (const char *dot = strchr(layer, '.'); dot; dot = strchr(dot + 1, '.')) {
        if (is_number(dot + 1)) {
            return true;
        }
    }
    return is_number(layer);
}

const char *name_in_block(const char *layer) {
    for (const char *at = layer, *dot = NULL; (dot = strchr(at, '.')); at = dot + 1) {
        if (is_number(at)) {
            return dot + 1;
        }
    }
    return layer;
}

const char *name_skeleton(pool *memory, const char *layer, const char *number) {
    size_t number_size = strlen(number);
    char *skeleton = pool_allocate(memory, strlen(layer) + 1, number_size + 1);
    char *end = skeleton;
    for (const char *at = layer; skeleton && *at;) {
        if ((at == layer || at[-1] == '.') && is_number(at)) {
            end = mempcpy(end, number, number_size);
            at += strcspn(at, ".");
        } else {
            *end++ = *at++;
        }
    }
    return skeleton ? skeleton : "";
}
