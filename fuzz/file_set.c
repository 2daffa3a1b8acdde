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

byte_string file_set_write(const file_set *files) {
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
    return whole;
}

/* The name of a file in some sample, or one that only the search for the weights knows. */
static const char *other_name(mutator *self) {
    static const char *const weights_names[] = {"model.safetensors",
                                                "other.safetensors",
                                                "pytorch_model.bin",
                                                "diffusion_pytorch_model.safetensors",
                                                "model.safetensors.index.json",
                                                "other.safetensors.index.json"};
    if (rng_bool(&self->random)) {
        return weights_names[rng_below(&self->random, LENGTH(weights_names))];
    }
    int64_t count = (int64_t)sample_file_count();
    return sample_file_at((size_t)rng_below(&self->random, count))->name;
}

void mutate_folder(mutator *self, byte_string *input) {
    enum {
        REMOVE,
        RENAME,
        COPY,
        CHOICES = 20 /* all the others change a file's contents */
    };
    file_set files = file_set_read(input->data, input->size);
    if (files.count == 0) {
        mutate_bytes(self, input);
        return;
    }
    size_t at = (size_t)rng_below(&self->random, (int64_t)files.count);
    byte_string *contents = &files.contents[at];
    int64_t choice = rng_below(&self->random, CHOICES);
    if (choice == REMOVE) {
        files.names[at][0] = '\0';
    } else if (choice == RENAME) {
        snprintf(files.names[at], MAX_FILE_NAME, "%s", other_name(self));
    } else if (choice == COPY) {
        file_set_put(&files, other_name(self), bytes_copy(contents->data, contents->size));
    } else if (has_suffix(files.names[at], ".safetensors")) {
        mutate_safetensors(self, contents);
    } else {
        mutate_json(self, contents);
    }
    bytes_replace(input, file_set_write(&files));
    file_set_free(&files);
}
