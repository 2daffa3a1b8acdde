/* Checkpoints in memory: safetensors files, and folders of files. */
#ifndef FUZZ_FILES_H
#define FUZZ_FILES_H

#include "fuzz/fuzz.h"

/* The bits of a safetensors dtype, which its name spells. */
int64_t element_bits(const char *dtype);

typedef struct tensor_file {
    cJSON *header;
    byte_string data;
} tensor_file;

/* Adds a tensor described as "NAME DTYPE LENGTH...". Without `values` floats are small and
 * positive, and the rest is noise. */
void tensor_file_add(tensor_file *file, const char *description, const void *values);
/* Empties `file`. */
byte_string tensor_file_finish(tensor_file *file);

enum {
    MAX_FILES = 16,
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
 * its bytes. Reading takes any input, and stops where it makes no sense. Writing frees `files`. */
file_set file_set_read(const uint8_t *data, size_t size);
byte_string file_set_write(file_set *files);

typedef enum sample {
    SAMPLE_DENSE,
    SAMPLE_SYM4,
    SAMPLE_GPTQ,
    SAMPLE_GPTQ_BARE, /* with no config */
    SAMPLE_SHARDED,
    SAMPLE_DASHQ,
    SAMPLE_ORBIT,
    SAMPLE_COUNT
} sample;

/* Small valid checkpoints, written without the library's writer. */
file_set sample_checkpoint(sample which);

#endif
