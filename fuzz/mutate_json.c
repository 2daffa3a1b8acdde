/* Changing one value of a JSON text, so that the rest still parses. */
#include "fuzz/fuzz.h"

#include <ctype.h>

enum {
    MAX_NODES = 2048,
    MAX_WORD_BYTES = 64,
    GROWTH_BYTES = 64
};

/* Raw text, since cJSON could not hold or print many of these. */
static const char *const edge_values[] = {"0",
                                          "1",
                                          "-1",
                                          "2",
                                          "3",
                                          "4",
                                          "8",
                                          "9",
                                          "32",
                                          "128",
                                          "0.5",
                                          "1e999",
                                          "-0",
                                          "2147483648",
                                          "4294967296",
                                          "9007199254740991",
                                          "9223372036854775807",
                                          "18446744073709551615",
                                          "18446744073709551616",
                                          "NaN",
                                          "-Infinity",
                                          "null",
                                          "true",
                                          "false",
                                          "\"\"",
                                          "\"\\u0000\"",
                                          "\"\\ud800\"",
                                          "\"\\ud83d\\ude00\"",
                                          "\"../x\"",
                                          "[]",
                                          "{}",
                                          "[0]",
                                          "[[]]"};

static bool one_in(mutator *self, int64_t chances) {
    return rng_below(&self->random, chances) == 0;
}

static bool is_word_byte(uint8_t byte) {
    return isgraph(byte) && byte != '"' && byte != '\\';
}

static void add_word(bytes_list *words, const uint8_t *text, size_t size) {
    for (size_t i = 0; i < words->count; i++) {
        if (words->items[i].size == size && memcmp(words->items[i].data, text, size) == 0) {
            return;
        }
    }
    list_add(words, bytes_copy(text, size));
}

void collect_words(byte_string input, bytes_list *words) {
    for (size_t start = 1; start < input.size; start++) {
        size_t end = start;
        while (input.data[start - 1] == '"' && end < input.size && is_word_byte(input.data[end])) {
            end++;
        }
        if (end > start && end < input.size && input.data[end] == '"' &&
            end - start < MAX_WORD_BYTES && !strchr(":,]}", input.data[start]) &&
            !isdigit(input.data[start])) {
            add_word(words, input.data + start, end - start);
        }
    }
}

void mutate_bytes(mutator *self, byte_string *input) {
    size_t size = input->size;
    bytes_append(input, (uint8_t[GROWTH_BYTES]){0}, GROWTH_BYTES);
    if (self->scramble) {
        input->size = self->scramble(input->data, size, input->size);
        return;
    }
    input->data[rng_below(&self->random, (int64_t)size + 1)] = (uint8_t)rng_next(&self->random);
    input->size = one_in(self, 8) ? (size_t)rng_below(&self->random, (int64_t)size + 2) : size;
}

/* A word, `text` with its end changed to a word's, or `text` scrambled; for free(). */
static char *other_text(mutator *self, const char *text) {
    byte_string result = bytes_copy(text, strlen(text));
    int64_t choice = self->words->count ? rng_below(&self->random, 4) : 0;
    if (choice == 0) {
        mutate_bytes(self, &result);
    } else {
        byte_string word =
            self->words->items[rng_below(&self->random, (int64_t)self->words->count)];
        const char *dot = choice == 1 ? strrchr(text, '.') : NULL;
        const uint8_t *word_dot = dot ? memrchr(word.data, '.', word.size) : NULL;
        size_t skipped = word_dot ? (size_t)(word_dot + 1 - word.data) : 0;
        result.size = dot ? (size_t)(dot + 1 - text) : 0;
        bytes_append(&result, word.data + skipped, word.size - skipped);
    }
    bytes_append(&result, "", 1);
    return (char *)result.data;
}

typedef struct node_list {
    struct {
        cJSON *node, *parent;
    } entries[MAX_NODES];
    int64_t count;
} node_list;

static void list_nodes(cJSON *root, node_list *list) {
    list->count = 0;
    for (int64_t next = -1; next < list->count; next++) {
        cJSON *parent = next < 0 ? root : list->entries[next].node;
        for (cJSON *child = parent->child; child && list->count < MAX_NODES; child = child->next) {
            list->entries[list->count].node = child;
            list->entries[list->count++].parent = parent;
        }
    }
}

static cJSON *other_value(mutator *self, const cJSON *node, const node_list *list) {
    int64_t choice = rng_below(&self->random, 4);
    if (choice == 0) {
        return cJSON_CreateRaw(edge_values[rng_below(&self->random, LENGTH(edge_values))]);
    }
    if (choice == 1) {
        return cJSON_Duplicate(list->entries[rng_below(&self->random, list->count)].node, true);
    }
    if (cJSON_IsNumber(node)) {
        double value = node->valuedouble;
        double near[] = {value + 1, value - 1, value * 2, floor(value / 2)};
        return cJSON_CreateNumber(near[rng_below(&self->random, LENGTH(near))]);
    }
    if (cJSON_IsBool(node)) {
        return cJSON_CreateBool(cJSON_IsFalse(node));
    }
    char *text = other_text(self, cJSON_IsString(node) ? node->valuestring : "");
    cJSON *string = cJSON_CreateString(text);
    free(text);
    return string;
}

/* The key for the node's copy, for free(); NULL in an array. */
static char *key_for(mutator *self, const cJSON *node, bool must_change) {
    if (!node->string) {
        return NULL;
    }
    return must_change || one_in(self, 4) ? other_text(self, node->string) : strdup(node->string);
}

static void change_node(mutator *self, const node_list *list) {
    int64_t at = rng_below(&self->random, list->count);
    cJSON *node = list->entries[at].node;
    cJSON *parent = list->entries[at].parent;
    if (one_in(self, 8)) {
        cJSON_Delete(cJSON_DetachItemViaPointer(parent, node));
        return;
    }
    bool keeps_value = one_in(self, 3);
    cJSON *made = keeps_value ? cJSON_Duplicate(node, true) : other_value(self, node, list);
    REQUIRE(made, "out of memory");
    cJSON_free(made->string);
    made->string = key_for(self, node, keeps_value);
    if (one_in(self, 4)) {
        cJSON_AddItemToArray(parent, made);
    } else {
        cJSON_ReplaceItemViaPointer(parent, node, made);
    }
}

void mutate_json(mutator *self, byte_string *input) {
    cJSON *root = one_in(self, 4) ? NULL : json_of_bytes(*input);
    if (!root || !root->child) {
        cJSON_Delete(root);
        mutate_bytes(self, input);
        return;
    }
    node_list list;
    list_nodes(root, &list);
    change_node(self, &list);
    bytes_replace(input, bytes_of_json(root));
}
