/* Folders in memory, and a folder as one fuzz input. */
#include "fuzz/files.h"

#include "base/file.h"
#include "base/sizes.h"

void file_set_put(file_set *files, const char *name, byte_string contents) {
    size_t at = 0;
    while (at < files->count && strcmp(files->names[at], name) != 0) {
        at++;
    }
    if (at == MAX_FILES) {
        free(contents.data);
        return;
    }
    snprintf(files->names[at], MAX_FILE_NAME, "%s", name);
    bytes_replace(&files->contents[at], contents);
    files->count += at == files->count;
}

void file_set_free(file_set *files) {
    for (size_t i = 0; i < files->count; i++) {
        free(files->contents[i].data);
    }
    *files = (file_set){0};
}

file_set file_set_read(const uint8_t *data, size_t size) {
    file_set files = {0};
    for (const uint8_t *end = NULL; size > 0 && (end = memchr(data, '\n', size));) {
        uint32_t length = 0;
        size_t used = (size_t)(end - data) + 1 + sizeof length;
        if (end == data || !data[0] || end - data >= MAX_FILE_NAME || used > size) {
            break;
        }
        char name[MAX_FILE_NAME] = "";
        memcpy(name, data, (size_t)(end - data));
        memcpy(&length, end + 1, sizeof length);
        length = (uint32_t)min_i64(length, (int64_t)(size - used));
        file_set_put(&files, name, bytes_copy(data + used, length));
        data += used + length;
        size -= used + length;
    }
    return files;
}

byte_string file_set_write(file_set *files) {
    byte_string whole = bytes_copy("", 0);
    for (size_t i = 0; i < files->count; i++) {
        uint32_t length = (uint32_t)files->contents[i].size;
        if (files->names[i][0]) {
            bytes_append(&whole, files->names[i], strlen(files->names[i]));
            bytes_append(&whole, "\n", 1);
            bytes_append(&whole, &length, sizeof length);
            bytes_append(&whole, files->contents[i].data, length);
        }
    }
    file_set_free(files);
    return whole;
}

void mutate_folder(mutator *self, byte_string *input) {
    static const char *const other_names[] = {"",
                                              "",
                                              "model.safetensors",
                                              "other.safetensors",
                                              "diffusion_pytorch_model.safetensors",
                                              "model.safetensors.index.json",
                                              "pytorch_model.bin",
                                              "config.json",
                                              "quantize_config.json",
                                              "quant_config.json",
                                              "quantization_config.json",
                                              "gptq_model-4bit-16g.safetensors",
                                              "other.safetensors.index.json"};
    file_set files = file_set_read(input->data, input->size);
    if (files.count == 0) {
        mutate_bytes(self, input);
        return;
    }
    size_t at = (size_t)rng_below(&self->random, (int64_t)files.count);
    int64_t choice = rng_below(&self->random, 16);
    const char *other = other_names[rng_below(&self->random, LENGTH(other_names))];
    if (choice == 0) {
        snprintf(files.names[at], MAX_FILE_NAME, "%s", other); /* an empty name removes it */
    } else if (choice == 1) {
        file_set_put(&files, other, bytes_copy(files.contents[at].data, files.contents[at].size));
    } else if (has_suffix(files.names[at], ".safetensors")) {
        mutate_safetensors(self, &files.contents[at]);
    } else {
        mutate_json(self, &files.contents[at]);
    }
    bytes_replace(input, file_set_write(&files));
}
