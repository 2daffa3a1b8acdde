/* The target whose input is a GGUF file. After PART_MARK, it goes on with a split file's second
 * part. */
#include "fuzz/files.h"

#include "base/sizes.h"

#define PART_MARK "\nNEXT PART\n"
#define FIRST_ENDING "00001-of-00002.gguf"

enum {
    MAX_SEED_BYTES = 1 << 15,
    HEADER_BYTES = 1 << 10 /* about what the seeds' headers take */
};

static bool run_gguf(const fuzz_target *self, const uint8_t *data, size_t size) {
    (void)self;
    const uint8_t *mark = size ? memmem(data, size, PART_MARK, strlen(PART_MARK)) : NULL;
    /* A copy, so that the sanitizer sees a read past the first part's end. */
    byte_string first = bytes_copy(data, mark ? (size_t)(mark - data) : size);
    qc_memory_file files[] = {{"m-" FIRST_ENDING, first.data, first.size},
                              {"m-00002-of-00002.gguf", NULL, 0}};
    if (mark) {
        files[1].bytes = mark + strlen(PART_MARK);
        files[1].size = size - first.size - strlen(PART_MARK);
    }
    qc_checkpoint_summary summary = inspect_files(files, mark ? 2 : 1);
    REQUIRE((size_t)summary.bytes <= size, "the tensors have more bytes than the files");
    free(first.data);
    return summary.errors == 0;
}

static void append_second_part(byte_string *seed, char *path) {
    char *ending = strstr(path, FIRST_ENDING);
    if (!ending) {
        return;
    }
    ending[strlen("0000")] = '2';
    glob_t found;
    if (glob(path, 0, NULL, &found) == 0) {
        byte_string part = bytes_of_file(path);
        bytes_append(seed, PART_MARK, strlen(PART_MARK));
        bytes_append(seed, part.data, part.size);
        free(part.data);
    }
    globfree(&found);
}

static void add_seeds(const char *pattern, bytes_list *seeds) {
    glob_t found = find_in_source_tree(pattern);
    for (size_t i = 0; i < found.gl_pathc; i++) {
        byte_string seed = bytes_of_file(found.gl_pathv[i]);
        append_second_part(&seed, found.gl_pathv[i]);
        if (seed.size <= MAX_SEED_BYTES) {
            list_add(seeds, seed);
        } else {
            free(seed.data);
        }
    }
    globfree(&found);
}

static void seed_gguf(const fuzz_target *self, bytes_list *seeds) {
    (void)self;
    add_seeds("tests/checkpoint/data/gguf/*.gguf", seeds);
    add_seeds("tests/checkpoint/data/gguf/files/*.gguf", seeds);
}

/* Lengths, counts, types and offsets are little-endian numbers at any place in the header. */
static void mutate_gguf(mutator *self, byte_string *input) {
    static const uint64_t edges[] = {
        0, 1, 2, 32, 64, 256, INT32_MAX, UINT32_MAX, 1ULL << 32, 1ULL << 62, INT64_MAX, UINT64_MAX};
    if (input->size < sizeof *edges || rng_below(&self->random, 2) == 0) {
        mutate_bytes(self, input);
        return;
    }
    int64_t last = min_i64((int64_t)(input->size - sizeof *edges), HEADER_BYTES);
    uint8_t *place = input->data + rng_between(&self->random, 0, last);
    if (rng_below(&self->random, 2) == 0) {
        *place += (uint8_t)rng_between(&self->random, -4, 4);
    } else {
        memcpy(place, &edges[rng_below(&self->random, LENGTH(edges))],
               (size_t)1 << rng_below(&self->random, 4));
    }
}

const fuzz_target gguf_target = {
    .name = "gguf", .run = run_gguf, .seeds = seed_gguf, .mutate = mutate_gguf};
