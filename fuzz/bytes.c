#include "fuzz/fuzz.h"

#include "base/file.h"

byte_string bytes_copy(const void *data, size_t size) {
    byte_string copy = {0};
    bytes_append(&copy, data, size);
    return copy;
}

byte_string bytes_of_file(const char *path) {
    char *text = NULL;
    size_t size = 0;
    qc_error error;
    if (file_read(path, SIZE_MAX / 2, &text, &size, &error) != QC_OK) {
        fprintf(stderr, "%s\n", error.message);
        exit(2);
    }
    byte_string exact = bytes_copy(text, size);
    free(text);
    return exact;
}

void bytes_append(byte_string *self, const void *data, size_t size) {
    uint8_t *grown = realloc(self->data, self->size + size ? self->size + size : 1);
    REQUIRE(grown, "out of memory");
    if (size > 0) {
        memcpy(grown + self->size, data, size);
    }
    *self = (byte_string){grown, self->size + size};
}

void bytes_replace(byte_string *self, byte_string contents) {
    free(self->data);
    *self = contents;
}

byte_string bytes_of_json(cJSON *json) {
    char *text = cJSON_PrintUnformatted(json);
    REQUIRE(text, "out of memory");
    byte_string copy = bytes_copy(text, strlen(text));
    cJSON_free(text);
    cJSON_Delete(json);
    return copy;
}

cJSON *json_of_bytes(byte_string text) {
    return cJSON_ParseWithLength((const char *)text.data, text.size);
}

void list_add(bytes_list *list, byte_string item) {
    byte_string *grown = realloc(list->items, (list->count + 1) * sizeof item);
    REQUIRE(grown, "out of memory");
    list->items = grown;
    list->items[list->count++] = item;
}

void list_free(bytes_list *list) {
    for (size_t i = 0; i < list->count; i++) {
        free(list->items[i].data);
    }
    free(list->items);
    *list = (bytes_list){0};
}
