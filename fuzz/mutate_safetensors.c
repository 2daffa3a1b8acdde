/* Changing a safetensors file so that it still parses. */
#include "fuzz/files.h"

#include "base/sizes.h"

#include <limits.h>

enum {
    WIDEST_ELEMENT_BITS = 64,
    MAX_TENSOR_BYTES = MAX_INPUT_BYTES / 4,
    FILLER_LIMIT = 0x70, /* bytes below it make no NaN and no infinity in any type of float */
    LONG_RUN_WORDS = 32
};

int64_t element_bits(const char *dtype) {
    const char *digits = dtype + strcspn(dtype, "123456789");
    return *digits ? min_i64(strtol(digits, NULL, 10), WIDEST_ELEMENT_BITS) : CHAR_BIT;
}

static void append_filler(byte_string *data, int64_t size) {
    rng random = rng_seeded(0, data->size);
    uint8_t filler[MAX_TENSOR_BYTES];
    for (int64_t i = 0; i < size; i++) {
        filler[i] = (uint8_t)rng_below(&random, FILLER_LIMIT);
    }
    bytes_append(data, filler, (size_t)size);
}

static void set_offsets(cJSON *entry, size_t begin, size_t end) {
    cJSON_DeleteItemFromObjectCaseSensitive(entry, "data_offsets");
    cJSON_AddItemToObject(entry, "data_offsets",
                          cJSON_CreateIntArray((int[]){(int)begin, (int)end}, 2));
}

/* Takes both parts. */
static byte_string join_file(byte_string header, byte_string data) {
    uint64_t length = header.size;
    byte_string file = bytes_copy(&length, sizeof length);
    bytes_append(&file, header.data, header.size);
    bytes_append(&file, data.data, data.size);
    free(header.data);
    free(data.data);
    return file;
}

/* The bytes that a header's entry asks for, or -1 if that is unclear or too many. */
static int64_t entry_bytes(const cJSON *entry) {
    const cJSON *shape = json_member(entry, "shape");
    if (!json_text(entry, "dtype") || !cJSON_IsArray(shape)) {
        return -1;
    }
    int64_t bits = element_bits(json_text(entry, "dtype"));
    for (const cJSON *axis = shape->child; axis; axis = axis->next) {
        int64_t length = 0;
        if (!json_integer(axis, &length) || length < 0 || !size_multiply(bits, length, &bits)) {
            return -1;
        }
    }
    return bits / CHAR_BIT <= MAX_TENSOR_BYTES ? bits / CHAR_BIT : -1;
}

/* Lays the tensors out afresh for their shapes, each beginning with the bytes that it had. */
static void mend_offsets(byte_string *header, byte_string *data) {
    cJSON *root = json_of_bytes(*header);
    if (!root) {
        return;
    }
    byte_string mended = bytes_copy("", 0);
    for (cJSON *entry = root->child; entry && mended.size < MAX_INPUT_BYTES; entry = entry->next) {
        int64_t size = entry_bytes(entry);
        if (size < 0) {
            continue;
        }
        int64_t begin = 0;
        json_integer(cJSON_GetArrayItem(json_member(entry, "data_offsets"), 0), &begin);
        begin = min_i64(max_i64(begin, 0), (int64_t)data->size);
        int64_t kept = min_i64(size, (int64_t)data->size - begin);
        set_offsets(entry, mended.size, mended.size + (size_t)size);
        bytes_append(&mended, data->data + begin, (size_t)kept);
        append_filler(&mended, size - kept);
    }
    bytes_replace(header, bytes_of_json(root));
    bytes_replace(data, mended);
}

/* Writes one word, or a run of them, with the high bytes of NaNs and infinities, or zeros. */
static void plant_edge_values(mutator *self, byte_string *data) {
    static const uint32_t edges[] = {0, 0xffffffff, 0x7f807f80, 0x7c007c00, 1, 0x80008000};
    uint32_t edge = edges[rng_below(&self->random, LENGTH(edges))];
    size_t at = (size_t)rng_below(&self->random, (int64_t)(data->size - sizeof edge + 1));
    int words = rng_bool(&self->random) ? 1 : LONG_RUN_WORDS;
    for (; words > 0 && at + sizeof edge <= data->size; words--, at += sizeof edge) {
        memcpy(data->data + at, &edge, sizeof edge);
    }
}

void mutate_safetensors(mutator *self, byte_string *input) {
    typedef enum change {
        ANY_BYTE,
        VALUES,
        HEADER,
        HEADER_AND_OFFSETS
    } change;
    static const change changes[] = {
        ANY_BYTE,          VALUES, VALUES, HEADER, HEADER, HEADER_AND_OFFSETS, HEADER_AND_OFFSETS,
        HEADER_AND_OFFSETS};
    uint64_t length = UINT64_MAX;
    if (input->size >= sizeof length) {
        memcpy(&length, input->data, sizeof length);
    }
    change choice = changes[rng_below(&self->random, LENGTH(changes))];
    if (choice == ANY_BYTE || input->size < sizeof length || length > input->size - sizeof length) {
        mutate_bytes(self, input);
        return;
    }
    byte_string header = bytes_copy(input->data + sizeof length, length);
    byte_string data =
        bytes_copy(input->data + sizeof length + length, input->size - sizeof length - length);
    if (choice == VALUES && data.size >= sizeof(uint32_t)) {
        plant_edge_values(self, &data);
    } else {
        mutate_json(self, &header);
    }
    if (choice == HEADER_AND_OFFSETS) {
        mend_offsets(&header, &data);
    }
    bytes_replace(input, join_file(header, data));
}
