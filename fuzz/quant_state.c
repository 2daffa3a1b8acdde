/* The target whose input is the JSON that bitsandbytes keeps in a tensor. Its sample has a plain
 * layer and a nested one, whose JSON is padded with spaces, so that an input can take its place. */
#include "fuzz/files.h"

#define STATE_START "{\"quant_type\""

enum {
    STATE_BYTES = 512,
    LAYERS = 2
};

typedef struct state_sample {
    byte_string config, weights;
    size_t offsets[LAYERS];
} state_sample;

static byte_string read_sample(const char *path) {
    glob_t found = find_in_source_tree(path);
    byte_string contents = bytes_of_file(found.gl_pathv[0]);
    globfree(&found);
    return contents;
}

static const state_sample *the_sample(void) {
    static state_sample sample;
    if (sample.weights.data) {
        return &sample;
    }
    sample.config = read_sample("tests/fuzz/samples/bitsandbytes/config.json");
    sample.weights = read_sample("tests/fuzz/samples/bitsandbytes/model.safetensors");
    const uint8_t *bytes = sample.weights.data;
    for (size_t i = 0, from = 0; i < LAYERS; i++) {
        const uint8_t *state =
            memmem(bytes + from, sample.weights.size - from, STATE_START, strlen(STATE_START));
        REQUIRE(state, "the sample has too few layers");
        sample.offsets[i] = (size_t)(state - bytes);
        from = sample.offsets[i] + STATE_BYTES;
    }
    return &sample;
}

static bool run_quant_state(const fuzz_target *self, const uint8_t *data, size_t size) {
    (void)self;
    const state_sample *sample = the_sample();
    bool suits_a_layer = false;
    for (size_t i = 0; i < LAYERS; i++) {
        byte_string weights = bytes_copy(sample->weights.data, sample->weights.size);
        for (size_t at = 0; at < STATE_BYTES; at++) {
            weights.data[sample->offsets[i] + at] = at < size ? data[at] : ' ';
        }
        qc_memory_file files[] = {{"config.json", sample->config.data, sample->config.size},
                                  {"model.safetensors", weights.data, weights.size}};
        suits_a_layer |= inspect_files(files, LENGTH(files)).errors == 0;
        free(weights.data);
    }
    return suits_a_layer;
}

static void seed_quant_state(const fuzz_target *self, bytes_list *seeds) {
    (void)self;
    const state_sample *sample = the_sample();
    for (size_t i = 0; i < LAYERS; i++) {
        const uint8_t *state = sample->weights.data + sample->offsets[i];
        const uint8_t *end = memchr(state, '}', STATE_BYTES);
        list_add(seeds, bytes_copy(state, (size_t)(end + 1 - state)));
    }
}

const fuzz_target quant_state_target = {.name = "quant_state",
                                        .run = run_quant_state,
                                        .seeds = seed_quant_state,
                                        .mutate = mutate_json};
