#include "checkpoint/formats/module_names.h"

#include "base/file.h"
#include "base/half.h"
#include "checkpoint/roles.h"

#include <stdlib.h>

const char *pattern_for_name(pool *memory, const char *prefix, const char *name) {
    char *text = pool_allocate(memory, strlen(prefix) + strlen(name) + 1, strlen("\\d+"));
    if (!text) {
        return "";
    }
    char *end = stpcpy(text, prefix);
    for (; *name; name++) {
        if (*name == ANY_NUMBER[0]) {
            end = stpcpy(end, "\\d+");
        } else {
            end = stpcpy(end, strchr(".^$*+?()[]{}|\\", *name) ? "\\" : "");
            *end++ = *name;
        }
    }
    *end = '$';
    return text;
}

name_list dense_modules(output *to, const char *scope) {
    name_list names = {0};
    for (size_t i = 0; i < to->tensors.count; i++) {
        const qc_stored_tensor *tensor = &to->tensors.items[i].info;
        bool is_plain = is_float_dtype(to->tensors.items[i].type->dtype);
        if (is_plain && tensor->rank >= 2 && has_prefix(tensor->name, scope) &&
            has_suffix(tensor->name, ".weight")) {
            size_t size = strlen(tensor->name) - strlen(".weight");
            LIST_ADD(&to->memory, names, pool_text(&to->memory, tensor->name, size));
        }
    }
    return names;
}

name_list dense_layers(output *to) {
    name_list names = {0};
    for (size_t i = 0; i < to->layers.count; i++) {
        if (is_dense(&to->layers.items[i])) {
            LIST_ADD(&to->memory, names, to->layers.items[i].name);
        }
    }
    sort_distinct(&names);
    return names;
}

name_list dense_layers_and_head(output *to) {
    name_list dense = dense_layers(to);
    bool has_head = false;
    for (size_t i = 0; i < to->layers.count; i++) {
        has_head |= strcmp(to->layers.items[i].name, HEAD_NAME) == 0;
    }
    if (!has_head) {
        LIST_ADD(&to->memory, dense, HEAD_NAME);
    }
    return dense;
}

static const char *reversed(pool *memory, const char *text, size_t size) {
    char *copy = pool_allocate(memory, size + 1, 1);
    for (size_t i = 0; copy && i < size; i++) {
        copy[i] = text[size - 1 - i];
    }
    return copy ? copy : "";
}

name_endings endings_of(pool *memory, name_list names) {
    name_endings endings = {0};
    for (size_t i = 0; i < names.count; i++) {
        LIST_ADD(memory, endings.reversed,
                 reversed(memory, names.items[i], strlen(names.items[i])));
    }
    sort_distinct(&endings.reversed);
    return endings;
}

static int compare_ending(const void *ending, const void *reversed_name) {
    const span *text = ending;
    const unsigned char *name = *(const unsigned char *const *)reversed_name;
    int order = 0;
    for (size_t i = 0; i < text->size && order == 0; i++) {
        order = (unsigned char)text->text[text->size - 1 - i] - name[i];
    }
    return order;
}

bool ends_any(const char *ending, name_endings names) {
    span key = {ending, strlen(ending)};
    name_list list = names.reversed;
    return list.count > 0 &&
           bsearch(&key, list.items, list.count, sizeof *list.items, compare_ending);
}

const char *own_ending(const char *layer, name_endings others) {
    const char *ending = name_in_block(layer);
    while (ending > layer && (is_number(ending) || ends_any(ending, others))) {
        ending = component_before(layer, ending - 1);
    }
    return ending;
}
