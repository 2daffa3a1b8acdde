/* A target for each config that the samples have and inspection reads. Its input takes the place of
 * that file in a sample, so its corpus is ordinary files of that kind. */
#include "fuzz/files.h"

#include "base/file.h"

#include <ctype.h>
#include <limits.h>

typedef struct config_target {
    fuzz_target target;
    char name[MAX_FILE_NAME];
} config_target;

/* How often each byte occurs, white space aside, since mutation prints JSON without it. */
typedef struct byte_counts {
    int64_t of[UCHAR_MAX + 1];
} byte_counts;

static byte_counts count_bytes(const uint8_t *data, size_t size) {
    byte_counts counts = {{0}};
    for (size_t i = 0; i < size; i++) {
        counts.of[data[i]] += !isspace(data[i]);
    }
    return counts;
}

static int64_t distance(const byte_counts *a, const byte_counts *b) {
    int64_t sum = 0;
    for (size_t i = 0; i < LENGTH(a->of); i++) {
        sum += llabs(a->of[i] - b->of[i]);
    }
    return sum;
}

static bool is_seed_of(const fuzz_target *target, const sample_file *file) {
    return file->folder_is_sound && strcmp(file->name, target->file_name) == 0;
}

/* A config is read to its end only beside the weights that it describes, and trying every sample
 * would be slow. A mutant differs little from its seed, so the nearest seed's sample is taken. */
static bool run_config(const fuzz_target *self, const uint8_t *data, size_t size) {
    byte_counts counts = count_bytes(data, size);
    const file_set *nearest = NULL;
    int64_t least = INT64_MAX;
    const sample_file *file = NULL;
    for (size_t i = 0; (file = sample_file_at(i)); i++) {
        if (is_seed_of(self, file)) {
            byte_counts seed = count_bytes(file->contents.data, file->contents.size);
            int64_t gap = distance(&counts, &seed);
            if (gap < least) {
                nearest = file->folder;
                least = gap;
            }
        }
    }
    REQUIRE(nearest, "no sample has a %s", self->file_name);
    return is_sound(nearest, (qc_memory_file){self->file_name, data, size});
}

/* Each sample's file, and then the first as some editors save it. */
static void seed_config(const fuzz_target *self, bytes_list *seeds) {
    const sample_file *file = NULL;
    for (size_t i = 0; (file = sample_file_at(i)); i++) {
        if (is_seed_of(self, file)) {
            list_add(seeds, bytes_copy(file->contents.data, file->contents.size));
        }
    }
    static const char bom_and_crlf[] = "\xef\xbb\xbf\r\n";
    byte_string resaved = bytes_copy(bom_and_crlf, strlen(bom_and_crlf));
    bytes_append(&resaved, seeds->items[0].data, seeds->items[0].size);
    list_add(seeds, resaved);
}

/* Inspection reads the file if it refuses one that is not JSON. The suffixes leave out the files
 * that it only holds to a checksum. */
static bool is_config(const sample_file *file) {
    static const char malformed[] = "{";
    bool named_so = has_suffix(file->name, "config.json") ||
                    has_suffix(file->name, "manifest.json") ||
                    has_suffix(file->name, ".index.json");
    return named_so && file->folder_is_sound &&
           !is_sound(file->folder, (qc_memory_file){file->name, malformed, strlen(malformed)});
}

static void name_target(config_target *self, const char *file_name) {
    const char *name = file_name;
    if (strcmp(file_name, "config.json") == 0) {
        name = "model_config";
    } else if (strcmp(file_name, "model.safetensors.index.json") == 0) {
        name = "shard_index";
    }
    snprintf(self->name, sizeof self->name, "%.*s", (int)strcspn(name, "./"), name);
    self->target = (fuzz_target){.name = self->name,
                                 .run = run_config,
                                 .seeds = seed_config,
                                 .mutate = mutate_json,
                                 .file_name = file_name};
}

/* Returns how many there are. `targets` has room for one for each sample file. */
static size_t find_targets(config_target *targets) {
    size_t count = 0;
    const sample_file *file = NULL;
    for (size_t i = 0; (file = sample_file_at(i)); i++) {
        size_t at = 0;
        while (at < count && strcmp(targets[at].target.file_name, file->name) != 0) {
            at++;
        }
        if (at == count && is_config(file)) {
            name_target(&targets[count++], file->name);
        }
    }
    return count;
}

const fuzz_target *config_target_at(size_t index) {
    static config_target *targets;
    static size_t count;
    if (!targets) {
        targets = calloc(sample_file_count(), sizeof *targets);
        REQUIRE(targets, "out of memory");
        count = find_targets(targets);
    }
    return index < count ? &targets[index].target : NULL;
}
