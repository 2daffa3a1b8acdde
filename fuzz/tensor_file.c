/* Safetensors files in memory: building one, and changing one so that it still parses. */
#include "fuzz/files.h"

#include "base/half.h"
#include "base/sizes.h"

int64_t element_bits(const char *dtype) {
    const char *digits = dtype + strcspn(dtype, "123456789");
    return *digits ? min_i64(strtol(digits, NULL, 10), 64) : 8;
}

static void append_filler(byte_string *data, const char *dtype, int64_t size) {
    qc_dtype real = strcmp(dtype, "F32") == 0    ? QC_F32
                    : strcmp(dtype, "F16") == 0  ? QC_F16
                    : strcmp(dtype, "BF16") == 0 ? QC_BF16
                                                 : QC_NONE;
    size_t step = real == QC_NONE ? 1 : qc_dtype_bytes(real);
    rng random = rng_seeded(0, data->size);
    for (int64_t done = 0; done < size; done += (int64_t)step) {
        uint32_t noise = (uint32_t)rng_below(&random, 0x70);
        float wide = (float)(noise + 1) / 64;
        uint16_t half = real == QC_F16 ? f32_to_f16(wide) : f32_to_bf16(wide);
        bytes_append(data, step == 4 ? (void *)&wide : step == 2 ? (void *)&half : &noise, step);
    }
}

static void set_offsets(cJSON *entry, size_t begin, size_t end) {
    cJSON_DeleteItemFromObjectCaseSensitive(entry, "data_offsets");
    cJSON_AddItemToObject(entry, "data_offsets",
                          cJSON_CreateIntArray((int[]){(int)begin, (int)end}, 2));
}

void tensor_file_add(tensor_file *file, const char *description, const void *values) {
    char name[96];
    char dtype[16];
    int used = 0;
    REQUIRE(sscanf(description, "%95s %15s%n", name, dtype, &used) == 2, "%s", description);
    file->header = file->header ? file->header : cJSON_CreateObject();
    cJSON *entry = cJSON_AddObjectToObject(file->header, name);
    cJSON_AddStringToObject(entry, "dtype", dtype);
    cJSON *shape = cJSON_AddArrayToObject(entry, "shape");
    int64_t bits = element_bits(dtype);
    for (char *rest = (char *)description + used; *rest;) {
        long length = strtol(rest, &rest, 10);
        cJSON_AddItemToArray(shape, cJSON_CreateNumber((double)length));
        bits *= length;
    }
    size_t begin = file->data.size;
    if (values) {
        bytes_append(&file->data, values, (size_t)bits / 8);
    } else {
        append_filler(&file->data, dtype, bits / 8);
    }
    set_offsets(entry, begin, file->data.size);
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

byte_string tensor_file_finish(tensor_file *file) {
    byte_string whole = join_file(bytes_of_json(file->header), file->data);
    *file = (tensor_file){0};
    return whole;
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
    return bits / 8 < MAX_INPUT_BYTES / 2 ? bits / 8 : -1;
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
        append_filler(&mended, "U8", size - kept);
    }
    bytes_replace(header, bytes_of_json(root));
    bytes_replace(data, mended);
}

void mutate_safetensors(mutator *self, byte_string *input) {
    uint64_t length = UINT64_MAX;
    if (input->size >= sizeof length) {
        memcpy(&length, input->data, sizeof length);
    }
    int64_t choice = rng_below(&self->random, 8);
    if (choice == 0 || input->size < sizeof length || length > input->size - sizeof length) {
        mutate_bytes(self, input);
        return;
    }
    byte_string header = bytes_copy(input->data + sizeof length, length);
    byte_string data =
        bytes_copy(input->data + sizeof length + length, input->size - sizeof length - length);
    if (choice <= 2 && data.size >= 4) {
        /* The high bytes of NaNs and infinities, zeros, and all ones. */
        static const uint32_t edges[] = {0, 0xffffffff, 0x7f807f80, 0x7c007c00, 1, 0x80008000};
        int64_t at = rng_below(&self->random, (int64_t)data.size - 3);
        size_t pick = (size_t)rng_below(&self->random, LENGTH(edges));
        for (int64_t words = rng_bool(&self->random) ? 1 : 32;
             words-- && at + 4 <= (int64_t)data.size; at += 4) {
            memcpy(data.data + at, &edges[pick], 4);
        }
    } else {
        mutate_json(self, &header);
    }
    if (choice >= 5) {
        mend_offsets(&header, &data);
    }
    bytes_replace(input, join_file(header, data));
}
