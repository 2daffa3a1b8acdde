/* Checkpoints in memory: safetensors files, and folders of files. */
#ifndef FUZZ_FILES_H
#define FUZZ_FILES_H

#include "fuzz/fuzz.h"

#include <quantcheck/checkpoint.h>

/* The bits of a safetensors dtype, which its name spells. */
int64_t element_bits(const char *dtype);

enum {
    MAX_FILES = 64,
    MAX_FILE_NAME = 64
};

typedef struct file_set {
    char names[MAX_FILES][MAX_FILE_NAME];
    byte_string contents[MAX_FILES];
    size_t count;
} file_set;

/* Adds or replaces a file, and takes its contents. */
void file_set_put(file_set *files, const char *name, byte_string contents);
void file_set_free(file_set *files);

/* A folder as one input: for each file its name, a line feed, its size as a little-endian u32, and
 * its bytes. Reading takes any input, and stops where it makes no sense. */
file_set file_set_read(const uint8_t *data, size_t size);
byte_string file_set_write(const file_set *files);

/* Inspects the files, and requires every property that holds of any checkpoint. */
qc_checkpoint_summary inspect_files(const qc_memory_file *files, size_t count);
/* The same, with `extra`, unless its name is NULL, in place of any file of that name. Returns
 * whether inspection found no error. */
bool is_sound(const file_set *files, qc_memory_file extra);

typedef struct sample_file {
    const file_set *folder; /* the sample that it belongs in */
    char name[MAX_FILE_NAME];
    byte_string contents;
    bool is_alternative; /* it is not among the folder's files, but can stand there */
    bool folder_is_sound;
} sample_file;

/* The files of every sample, a folder at a time, and then NULL. The samples are the folders of
 * safetensors files under tests/fuzz/samples and tests/checkpoint/data, and what `quantize` writes
 * in each groupwise format that it has. On disk, an alternative to the file NAME is called
 * NAME~ANYTHING. */
const sample_file *sample_file_at(size_t index);
size_t sample_file_count(void);

#endif
