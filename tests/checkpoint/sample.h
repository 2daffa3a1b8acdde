/* Checkpoints for tests: a folder in memory, made from a fixture and a list of edits. */
#ifndef TESTS_CHECKPOINT_SAMPLE_H
#define TESTS_CHECKPOINT_SAMPLE_H

#include "base/status.h"
#include "checkpoint/pool.h"
#include "tests/support/suite.h"

#include <quantcheck/checkpoint.h>

#define MODEL "model.safetensors"

typedef struct sample {
    pool memory;
    qc_memory_file files[32];
    size_t count;
} sample;

typedef struct edit {
    void (*apply)(sample *self, const char *file, const char *a, const char *b);
    const char *file, *a, *b;
} edit;

/* In JSON that a test gives, ' stands for ". */
void edit_write(sample *self, const char *file, const char *text, const char *unused);
void edit_remove(sample *self, const char *file, const char *unused, const char *unused_too);
/* The first occurrence, which must exist. A header's length is kept right. */
void edit_replace(sample *self, const char *file, const char *old, const char *with);
/* A safetensors file of this header, and these bytes of data in hex. */
void edit_header(sample *self, const char *file, const char *json, const char *hex);
/* "NAME DTYPE SHAPE FILL; ...", as in "a.scales F16 [2,8] 003c". FILL is hex bytes that repeat,
 * or ~ for small random floats. */
void edit_tensors(sample *self, const char *file, const char *list, const char *unused);
/* Overwrites the start of a tensor with hex bytes. With a final *, they repeat to its end. */
void edit_poke(sample *self, const char *file, const char *tensor, const char *hex);
/* Adds a BOM and CRLF line ends. */
void edit_resave(sample *self, const char *file, const char *unused, const char *unused_too);

/* clang-format off */
#define WRITE(file, text) {edit_write, file, text, NULL}
#define REMOVE(file) {edit_remove, file, NULL, NULL}
#define REPLACE(file, old, with) {edit_replace, file, old, with}
#define HEADER(json, hex) {edit_header, MODEL, json, hex}
#define TENSORS(file, list) {edit_tensors, file, list, NULL}
#define POKE(file, tensor, hex) {edit_poke, file, tensor, hex}
#define RESAVE(file) {edit_resave, file, NULL, NULL}
/* clang-format on */

enum {
    MAX_EDITS = 5
};

/* `fixture` is a folder in data/, or NULL for an empty one. */
sample sample_make(const char *fixture, const edit edits[MAX_EDITS]);
void sample_set(sample *self, const char *file, const void *bytes, size_t size);
const qc_memory_file *sample_file(const sample *self, const char *file);
qc_checkpoint *sample_inspect(const sample *self);
void sample_save(const sample *self, const char *path);

typedef struct verdict {
    const char *fixture;
    edit edits[MAX_EDITS];
    const char *codes; /* the distinct codes of all problems in order, with spaces; "" for none */
    const char *text;  /* part of one problem's "FILE: TENSOR: CAUSE", or NULL */
} verdict;

void expect_verdicts(const verdict *cases, size_t count);
#define EXPECT_VERDICTS(cases) expect_verdicts(cases, LENGTH(cases))
void expect_problems(const qc_checkpoint *checkpoint, const char *codes, const char *text,
                     size_t case_number);

/* The quantized checkpoints in data/ that have no stacked experts. */
extern const char *const fixtures[26];
/* Valid until the next call. */
const char *fixture_path(const char *name);
/* Makes a new, empty folder the current one, until the next call or the process's end. */
void enter_scratch_folder(void);
/* Enters one, and saves a sample in it as "in". */
void write_input(const char *fixture, const edit edits[MAX_EDITS]);
/* Asserts that inspecting it finds no problem. */
qc_checkpoint *open_sound(const char *path);
/* From "in" to "out", which must then be sound. */
qc_conversion *quantize_input(qc_quantize_options options);
/* From "out" to "back", with no warning or with one that has this text. */
void dequantize_to_back(qc_dequantize_options options, const char *warning);
qc_tensor tensor_in(const char *path, const char *name);
/* Of a tensor that has one shape in two checkpoints, in the Frobenius norm. */
double relative_distance(const char *from, const char *to, const char *name);
const qc_converted_layer *reported(const qc_conversion *report, const char *name);
/* A file's text, in `memory`. */
const char *text_of(pool *memory, const char *path);

/* The text of a published model's config, or NULL if those are not beside the source tree. */
const char *real_config(pool *memory, const char *model, const char *file);

/* Its index; it must exist. */
size_t layer_named(const qc_checkpoint *checkpoint, const char *name);
/* Asserts that the layers, as f32, have the hashes in FIXTURE.expected.json. */
void expect_fixture_weights(const qc_checkpoint *checkpoint, const char *fixture);
/* The same for one layer, or for all if `name` is NULL. */
void expect_fixture_layer(const qc_checkpoint *checkpoint, const char *fixture, const char *name);
/* Asserts that the first layer of the checkpoint that the edits make has these weights. */
void expect_first_weight(const edit edits[MAX_EDITS], const float *expected, int64_t count);
/* Asserts that the file holds this JSON value. */
void expect_config(const char *path, const char *json);

#endif
