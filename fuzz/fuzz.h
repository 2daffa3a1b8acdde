/* Fuzz targets. Each is plain C, which libfuzzer.c drives under clang and corpus.c under any
 * compiler. A target that finds a property broken prints it and aborts. */
#ifndef FUZZ_FUZZ_H
#define FUZZ_FUZZ_H

#include "base/json.h"
#include "base/random.h"
#include "base/status.h"

#include <quantcheck/ops.h>

#include <glob.h>
#include <stdlib.h>

enum {
    MAX_INPUT_BYTES = 1 << 17 /* fuzz/run gives libFuzzer the same limit */
};

#define REQUIRE(holds, ...) ((holds) ? (void)0 : broken(__FILE__, __LINE__, __VA_ARGS__))
__attribute__((noreturn, format(printf, 3, 4))) void broken(const char *file, int line,
                                                            const char *format, ...);

/* Owns exactly `size` bytes, so that the sanitizer sees a read past them. */
typedef struct byte_string {
    uint8_t *data;
    size_t size;
} byte_string;

byte_string bytes_copy(const void *data, size_t size);
/* Exits if the file cannot be read. */
byte_string bytes_of_file(const char *path);
void bytes_append(byte_string *self, const void *data, size_t size);
/* Frees the old contents, and takes the new. */
void bytes_replace(byte_string *self, byte_string contents);
/* Takes `json`. */
byte_string bytes_of_json(cJSON *json);
cJSON *json_of_bytes(byte_string text);

typedef struct bytes_list {
    byte_string *items;
    size_t count;
} bytes_list;

/* Takes `item`. */
void list_add(bytes_list *list, byte_string item);
void list_free(bytes_list *list);

typedef struct mutator {
    rng random;
    const bytes_list *words; /* the keys and strings of the seeds */
    /* Changes bytes without regard to structure, and returns the new size. */
    size_t (*scramble)(uint8_t *data, size_t size, size_t most);
} mutator;

/* Each leaves, more often than not, something that gets past the first checks of its reader. */
void mutate_bytes(mutator *self, byte_string *input);
void mutate_json(mutator *self, byte_string *input);
void mutate_safetensors(mutator *self, byte_string *input);
void mutate_folder(mutator *self, byte_string *input);

/* Adds the keys and strings in JSON text anywhere in the input. */
void collect_words(byte_string input, bytes_list *words);

typedef struct fuzz_target fuzz_target;
struct fuzz_target {
    const char *name;
    /* Returns whether the input was accepted as valid. */
    bool (*run)(const fuzz_target *self, const uint8_t *data, size_t size);
    void (*seeds)(const fuzz_target *self, bytes_list *seeds);
    void (*mutate)(mutator *self, byte_string *input);
    const char *file_name; /* of a config target: the file that its input stands for */
};

extern const fuzz_target safetensors_target, checkpoint_target, gguf_target,
    groupwise_layout_target, rotated_layout_target, adaln_layout_target, vector_file_target,
    quant_state_target;

/* Enumeration ends with NULL. There is a config target for each config that the samples have. */
const fuzz_target *config_target_at(size_t index);
const fuzz_target *fuzz_target_at(size_t index);
/* Exits with a list of the targets if there is none of that name. */
const fuzz_target *fuzz_target_named(const char *name);
/* Generates a target's seeds, and the words in them. */
void fuzz_target_corpus(const fuzz_target *target, bytes_list *seeds, bytes_list *words);

/* The paths that match a pattern under the source tree, for globfree. $srcdir names that tree, and
 * by default it is the one that was compiled. Exits if nothing matches. */
glob_t find_in_source_tree(const char *pattern);

/* Runs a call on the reference and on each fast host backend, which must refuse alike and agree on
 * every exact result. Returns whether it ran; the reference's outputs are then the call's. */
bool run_everywhere(qc_call *call);

#endif
