/* The targets whose input is a safetensors file, and a whole folder. */
#include "fuzz/files.h"

#include "base/file.h"

enum {
    /* A larger file has only more of the same tensors, and would slow the search. */
    MAX_SAFETENSORS_SEED_BYTES = 1 << 14
};

static bool run_safetensors(const fuzz_target *self, const uint8_t *data, size_t size) {
    (void)self;
    qc_checkpoint_summary summary =
        inspect_files(&(qc_memory_file){"model.safetensors", data, size}, 1);
    if (summary.errors == 0) {
        uint64_t length = 0;
        REQUIRE(size >= sizeof length, "a file with no header passed");
        memcpy(&length, data, sizeof length);
        REQUIRE(sizeof length + length + (uint64_t)summary.bytes == size,
                "the tensors do not cover the file exactly");
    }
    return summary.errors == 0;
}

static void seed_safetensors(const fuzz_target *self, bytes_list *seeds) {
    (void)self;
    const sample_file *file = NULL;
    for (size_t i = 0; (file = sample_file_at(i)); i++) {
        if (has_suffix(file->name, ".safetensors") &&
            file->contents.size <= MAX_SAFETENSORS_SEED_BYTES) {
            list_add(seeds, bytes_copy(file->contents.data, file->contents.size));
        }
    }
}

static bool run_checkpoint(const fuzz_target *self, const uint8_t *data, size_t size) {
    (void)self;
    file_set files = file_set_read(data, size);
    bool sound = is_sound(&files, (qc_memory_file){0});
    file_set_free(&files);
    return sound;
}

/* `alternative` may be NULL. */
static void add_folder_seed(const file_set *folder, const sample_file *alternative,
                            bytes_list *seeds) {
    byte_string seed = file_set_write(folder);
    if (alternative) {
        file_set files = file_set_read(seed.data, seed.size);
        file_set_put(&files, alternative->name,
                     bytes_copy(alternative->contents.data, alternative->contents.size));
        bytes_replace(&seed, file_set_write(&files));
        file_set_free(&files);
    }
    if (seed.size <= MAX_INPUT_BYTES) {
        list_add(seeds, seed);
    } else {
        free(seed.data);
    }
}

static void seed_checkpoint(const fuzz_target *self, bytes_list *seeds) {
    (void)self;
    const file_set *last = NULL;
    const sample_file *file = NULL;
    for (size_t i = 0; (file = sample_file_at(i)); i++) {
        if (file->folder_is_sound && file->folder != last) {
            add_folder_seed(file->folder, NULL, seeds);
            last = file->folder;
        }
        if (file->folder_is_sound && file->is_alternative) {
            add_folder_seed(file->folder, file, seeds);
        }
    }
}

const fuzz_target safetensors_target = {.name = "safetensors",
                                        .run = run_safetensors,
                                        .seeds = seed_safetensors,
                                        .mutate = mutate_safetensors};
const fuzz_target checkpoint_target = {
    .name = "checkpoint", .run = run_checkpoint, .seeds = seed_checkpoint, .mutate = mutate_folder};
