/* Writes and replays the fuzz targets' inputs, without libFuzzer or clang. */
#include "fuzz/files.h"

#include <errno.h>
#include <sys/stat.h>

static const char usage[] =
    "usage: corpus list\n"
    "       corpus write TARGET FOLDER [MUTANTS]   the seeds, mutants of them, and FOLDER.dict\n"
    "       corpus replay TARGET FILE...           runs each, and counts the valid ones\n"
    "       corpus unpack FILE FOLDER              an input of the target checkpoint, as files\n";

static void check_io(bool succeeded, const char *path) {
    if (!succeeded) {
        perror(path);
        exit(2);
    }
}

static void write_file(const char *folder, const char *separator, const char *name,
                       byte_string contents) {
    char *path = NULL;
    check_io(asprintf(&path, "%s%s%s", folder, separator, name) >= 0, folder);
    FILE *file = fopen(path, "wb");
    check_io(file && fwrite(contents.data, 1, contents.size, file) == contents.size &&
                 fclose(file) == 0,
             path);
    free(path);
}

static void write_dictionary(const char *folder, const bytes_list *words) {
    byte_string text = bytes_copy("", 0);
    for (size_t i = 0; i < words->count; i++) {
        bytes_append(&text, "\"", 1);
        bytes_append(&text, words->items[i].data, words->items[i].size);
        bytes_append(&text, "\"\n", 2);
    }
    /* The spellings of NaN and infinity, in configs and in f16 and bf16, and a BOM. */
    static const char specials[] = "\"NaN\"\n\"Infinity\"\n\"\\\\u0000\"\n\"\\x00\\x7c\"\n"
                                   "\"\\x80\\x7f\"\n\"\\xff\\xff\"\n\"\\xef\\xbb\\xbf\"\n";
    bytes_append(&text, specials, strlen(specials));
    write_file(folder, ".", "dict", text);
    free(text.data);
}

static void write_corpus(const fuzz_target *target, char *folder, long mutants) {
    for (size_t end = strlen(folder); end > 1 && folder[end - 1] == '/';) {
        folder[--end] = '\0';
    }
    bytes_list seeds = {0};
    bytes_list words = {0};
    fuzz_target_corpus(target, &seeds, &words);
    check_io(mkdir(folder, 0777) == 0 || errno == EEXIST, folder);
    write_dictionary(folder, &words);
    char name[32];
    for (size_t i = 0; i < seeds.count; i++) {
        snprintf(name, sizeof name, "seed-%zu", i);
        write_file(folder, "/", name, seeds.items[i]);
    }
    for (long i = 0; i < mutants && seeds.count > 0; i++) {
        mutator changes = {rng_seeded(1, (uint64_t)i), &words, NULL};
        byte_string seed = seeds.items[(size_t)i % seeds.count];
        byte_string mutant = bytes_copy(seed.data, seed.size);
        for (int64_t steps = rng_between(&changes.random, 1, 3); steps > 0; steps--) {
            target->mutate(&changes, &mutant);
        }
        snprintf(name, sizeof name, "mutant-%ld", i);
        write_file(folder, "/", name, mutant);
        free(mutant.data);
    }
    list_free(&seeds);
    list_free(&words);
}

static void replay(const fuzz_target *target, char **paths, int count) {
    int valid = 0;
    for (int i = 0; i < count; i++) {
        byte_string input = bytes_of_file(paths[i]);
        fprintf(stderr, "%s\n", paths[i]); /* the last one shown is the one that crashed */
        valid += target->run(target, input.data, input.size);
        free(input.data);
    }
    printf("%d valid, %d refused\n", valid, count - valid);
}

static void unpack(const char *path, const char *folder) {
    byte_string input = bytes_of_file(path);
    file_set files = file_set_read(input.data, input.size);
    check_io(mkdir(folder, 0777) == 0, folder);
    for (size_t i = 0; i < files.count; i++) {
        if (strchr(files.names[i], '/') || files.names[i][0] == '.') {
            fprintf(stderr, "file %zu is left out: its name is not a plain one\n", i + 1);
        } else {
            write_file(folder, "/", files.names[i], files.contents[i]);
        }
    }
    file_set_free(&files);
    free(input.data);
}

int main(int argc, char **argv) {
    const char *command = argc > 1 ? argv[1] : "";
    char *end = "";
    long mutants = argc == 5 && strcmp(command, "write") == 0 ? strtol(argv[4], &end, 10) : 0;
    if (argc == 2 && strcmp(command, "list") == 0) {
        for (size_t i = 0; fuzz_target_at(i); i++) {
            puts(fuzz_target_at(i)->name);
        }
    } else if ((argc == 4 || argc == 5) && strcmp(command, "write") == 0 && !*end) {
        write_corpus(fuzz_target_named(argv[2]), argv[3], mutants);
    } else if (argc >= 4 && strcmp(command, "replay") == 0) {
        replay(fuzz_target_named(argv[2]), argv + 3, argc - 3);
    } else if (argc == 4 && strcmp(command, "unpack") == 0) {
        unpack(argv[2], argv[3]);
    } else {
        fputs(usage, stderr);
        return 2;
    }
    return 0;
}
