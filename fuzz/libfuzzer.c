/* Drives the target that the environment variable FUZZ_TARGET names, so that all share one build.
 */
#include "fuzz/fuzz.h"

#include "base/sizes.h"

int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t most, unsigned int seed);
size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t most);

static const fuzz_target *target;
static bytes_list words;

int LLVMFuzzerInitialize(int *argc, char ***argv) {
    (void)argc;
    (void)argv;
    const char *name = getenv("FUZZ_TARGET");
    target = fuzz_target_named(name ? name : "");
    bytes_list seeds = {0};
    fuzz_target_corpus(target, &seeds, &words);
    list_free(&seeds);
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    target->run(target, data, size);
    return 0;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t most, unsigned int seed) {
    mutator changes = {rng_seeded(seed, 0), &words, LLVMFuzzerMutate};
    byte_string input = bytes_copy(data, size);
    target->mutate(&changes, &input);
    size = (size_t)min_i64((int64_t)input.size, (int64_t)most);
    memcpy(data, input.data, size);
    free(input.data);
    return size;
}
