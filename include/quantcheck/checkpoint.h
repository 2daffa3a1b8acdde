/* Reading, judging and writing checkpoints; see docs/checkpoints.md and docs/gguf.md.
 *
 *     qc_checkpoint_open("model", &checkpoint, &error);
 *     qc_checkpoint_load_layer(checkpoint, 0, &layer, &error);
 *     qc_loaded_layer_call(&layer, layer.info.product, &call, &error);
 *     qc_set_input(&call, "x", x);
 *     qc_run(qc_reference(), &call, NULL, &error);
 *
 * Names, problems and error messages hold text from the files: pass them through qc_escape before
 * showing them. A NUL in a name is the two bytes C0 80. Threads may share an open checkpoint.
 * Reading from a file that has changed since the checkpoint was opened is QC_ERROR_IO. A change is
 * told from the file's size, inode and times. So touch and chmod count as changes, and a write that
 * moves no time, as one through a memory map may, is missed. */
#ifndef QUANTCHECK_CHECKPOINT_H
#define QUANTCHECK_CHECKPOINT_H

#include <quantcheck/ops.h>

QC_BEGIN_DECLS

typedef struct qc_checkpoint qc_checkpoint;

/* A linear layer, y = x * W^T with W [out_features, in_features]. */
typedef struct qc_stored_layer {
    const char *name;
    const char *format;  /* a name from qc_format_at, "dense" included */
    const char *variant; /* "", nf4's "fp4", or orbit's "adaln" or "debug" (only rotated) */
    const char *product; /* the operation that multiplies by these tensors, or NULL */
    int32_t bits;        /* of a code, or of a dense element */
    int64_t in_features, out_features;
    int64_t group_size; /* never -1; 0 without groups */
    qc_dtype dtype;     /* of W, as its format defines it */
    bool has_bias;
    bool transposed; /* a dense weight stored as [K,N]; loading gives [N,K] */
    int64_t bytes;   /* in the files, without the bias */

    /* Rotated orbit layers only. */
    int32_t activation_bits;
    int32_t codebook_version;
    int64_t rotation_seed, block;
    double eps;
    const char *runtime_mode;

    int64_t block_rows; /* in fp8, the rows that share a scale; otherwise 0 */

    /* Each of the experts that a file stacks in one tensor is a layer, named STACK.EXPERT. They are
     * listed together and in order. Any other layer has NULL and zeros here. */
    const char *stack;
    int32_t expert, experts;

    qc_dtype dense_dtype; /* in nf4, the type to which bitsandbytes rounds W; or QC_NONE */

    uint64_t reserved[4]; /* zeros; later members will take their place */
} qc_stored_layer;

typedef struct qc_stored_tensor {
    const char *name;
    const char *file;       /* relative to the checkpoint's folder */
    const char *dtype_name; /* as in the file: "F16", "F8_E4M3"; in GGUF "f16", "q4_k" */
    qc_dtype dtype;         /* QC_NONE if the library has no such type */
    int32_t rank;
    const int64_t *shape;
    int64_t bytes;
    bool in_layer; /* false for embeddings, norms and the like */
} qc_stored_tensor;

typedef enum qc_severity {
    QC_PROBLEM_WARNING,
    QC_PROBLEM_ERROR,
    QC_PROBLEM_UNSUPPORTED /* the files may be sound, but their format is not one of ours */
} qc_severity;

typedef struct qc_problem {
    qc_severity severity;
    const char *code;   /* a stable name for this kind of problem: "missing-shard" */
    const char *file;   /* "" if it concerns no one file */
    const char *tensor; /* a tensor or layer, or "" */
    const char *cause;
    const char *remedy;
} qc_problem;

/* `path` is a folder, a safetensors or GGUF file, an index, or a model or snapshot in the Hub
 * cache. Reads headers and configs, and fails on the first problem that is not a warning, with
 * QC_ERROR_CORRUPT or QC_ERROR_UNSUPPORTED. A path that holds no checkpoint, or cannot be read, is
 * QC_ERROR_IO. */
QC_API qc_status qc_checkpoint_open(const char *path, qc_checkpoint **checkpoint, qc_error *error);
/* The same, with the caller's word on how GPTQ's zero points are stored: "gptq" or "gptq_v2", in
 * place of any label in the configs, or NULL. It is for files whose labels are absent or wrong.
 * Another word, or a checkpoint with no GPTQ layer, is QC_ERROR_VALUE. */
QC_API qc_status qc_checkpoint_open_as(const char *path, const char *format,
                                       qc_checkpoint **checkpoint, qc_error *error);

typedef struct qc_inspect_options {
    bool thorough; /* also look for NaN and infinity in large dense tensors */
    qc_progress progress;
    const char *checkpoint_format; /* see qc_checkpoint_open_as */
} qc_inspect_options;

/* Like qc_checkpoint_open, but also checks values and checksums, and succeeds whatever it finds.
 * Layers whose shapes are at fault are not listed. `options` may be NULL.
 *
 * It reads all scales, zero points, biases and tables. It reads FP8 codes whole, since they can be
 * NaN, and OrbitQuant's files too, for their checksums. Of other codes it reads only enough to see
 * that they are not all zeros. */
QC_API qc_status qc_checkpoint_inspect(const char *path, const qc_inspect_options *options,
                                       qc_checkpoint **checkpoint, qc_error *error);

typedef struct qc_memory_file {
    const char *name; /* "config.json", "model.safetensors", "benchmark/summary.json" */
    const void *bytes;
    size_t size;
} qc_memory_file;

/* The same for a folder held in memory. The names and bytes must outlive the checkpoint. */
QC_API qc_status qc_checkpoint_inspect_memory(const qc_memory_file *files, size_t count,
                                              qc_checkpoint **checkpoint, qc_error *error);

/* QC_ERROR_IO unless every file that opening it read is still at its path, unchanged. After the
 * last load, this tells that what was loaded is what the path holds. */
QC_API qc_status qc_checkpoint_check_unchanged(const qc_checkpoint *checkpoint, qc_error *error);

/* `checkpoint` may be NULL. Every name and description from it becomes invalid. */
QC_API void qc_checkpoint_close(qc_checkpoint *checkpoint);

/* Enumeration ends with NULL. Layers, dense ones included, are sorted by name with numbers in
 * order; tensors by the bytes of their names. */
QC_API const qc_stored_layer *qc_checkpoint_layer_at(const qc_checkpoint *checkpoint, size_t index);
QC_API const qc_stored_tensor *qc_checkpoint_tensor_at(const qc_checkpoint *checkpoint,
                                                       size_t index);
QC_API const qc_problem *qc_checkpoint_problem_at(const qc_checkpoint *checkpoint, size_t index);

typedef struct qc_checkpoint_summary {
    size_t files, tensors, layers;
    size_t errors; /* unsupported formats included */
    size_t warnings;
    int64_t bytes; /* of all tensors */
} qc_checkpoint_summary;

QC_API qc_checkpoint_summary qc_checkpoint_summarize(const qc_checkpoint *checkpoint);

/* A value of `__metadata__` in the first weights file, or NULL. In GGUF, that of any key but an
 * array, with numbers in decimal. */
QC_API const char *qc_checkpoint_metadata(const qc_checkpoint *checkpoint, const char *key);

/* Reads one tensor as stored, into memory for qc_tensor_free. An unknown name is QC_ERROR_VALUE. */
QC_API qc_status qc_checkpoint_load_tensor(const qc_checkpoint *checkpoint, const char *name,
                                           qc_tensor *tensor, qc_error *error);

/* A layer in host memory, with the tensor names of docs/operations.md. Any may have `bias`.
 *
 *   groupwise    the tensors that the format's `dequantize` takes; 8-bit floats among the scales
 *                and zero points of dashq are widened to f16, and sym4's bias and fp8's E8M0 scales
 *                to f32. nvfp4's tensor_scale multiplies, and nf4's absmax is never nested
 *   gptq         likewise; g_idx is absent if the file has none or a placeholder, and
 *                qzeros follows the format's default zero rule, whichever the file follows
 *   orbit        packed, row_norms, perm, signs, centroids, boundaries, and the activations'
 *                a_centroids and a_boundaries
 *   orbit adaln  packed, scales
 *   orbit debug  weight, f32 [N,K] in the rotated basis, perm, signs
 *   dense        weight [N,K] */
typedef struct qc_loaded_layer {
    qc_stored_layer info;
    qc_argument tensors[QC_MAX_INPUTS];
} qc_loaded_layer;

/* Its g_idx, rotation and codebooks are validated, and GPTQ's zero points must be known to be of
 * its format: QC_ERROR_CORRUPT. On failure nothing is left to free. The tensors outlive the
 * checkpoint; `info.name` does not. */
QC_API qc_status qc_checkpoint_load_layer(const qc_checkpoint *checkpoint, size_t index,
                                          qc_loaded_layer *layer, qc_error *error);
QC_API void qc_loaded_layer_free(qc_loaded_layer *layer);

/* Never NULL: an absent tensor has dtype QC_NONE. */
static inline const qc_tensor *qc_loaded_tensor(const qc_loaded_layer *layer, const char *name) {
    return qc_find_tensor(layer->tensors, QC_MAX_INPUTS, name);
}

/* Starts a call of `op` with every parameter and input of it that the layer knows; a product then
 * lacks only x. `bits` and the codebook are the weights', and `basis` is "original". A product
 * that could not add the layer's bias is QC_ERROR_VALUE. */
QC_API qc_status qc_loaded_layer_call(const qc_loaded_layer *layer, const char *op, qc_call *call,
                                      qc_error *error);
/* Allocates W, [N,K] of `info.dtype` in the original basis, for a layer of any format. */
QC_API qc_status qc_loaded_layer_weight(const qc_loaded_layer *layer, const qc_backend *backend,
                                        qc_tensor *weight, qc_error *error);

typedef struct qc_metadata {
    const char *key, *value;
} qc_metadata;

/* Writes one safetensors file of contiguous host tensors, whole or not at all. It replaces a
 * safetensors file or an empty one; anything else at `path` is QC_ERROR_STATE. An array may be NULL
 * if its count is 0. */
QC_API qc_status qc_safetensors_write(const char *path, const qc_argument *tensors,
                                      size_t tensor_count, const qc_metadata *metadata,
                                      size_t metadata_count, qc_error *error);

/* Where a checkpoint is written. It appears whole or not at all, and a hidden file in it records
 * what was written. */
typedef struct qc_destination {
    const char *path;    /* a folder; unless it is absent or empty, QC_ERROR_STATE */
    bool replace;        /* also take a folder whose files all match its record, and are no input */
    int64_t shard_bytes; /* the most in one weights file; 0 means 5 GB */
    qc_progress progress;
} qc_destination;

typedef struct qc_save_contents {
    /* Dense layers, and those of one other format with its config; int, fp8, mxfp4, mxfp8 and nvfp4
     * may be mixed. A stack's experts must all be there, together and in order. Of `info` it does
     * not read product, has_bias and bytes. */
    const qc_loaded_layer *layers;
    size_t layer_count;
    const qc_argument *tensors; /* written as they are, under these names */
    size_t tensor_count;
    /* NULL, or a checkpoint whose other files are copied as a conversion copies them, and so are
     * its tensors that belong to no layer and are not in `tensors`. The files that opening it read
     * must still be in place, unchanged: QC_ERROR_IO. */
    const qc_checkpoint *source;
} qc_save_contents;

/* FP8, MX and NVFP4 layers are written for compressed-tensors if that holds them exactly. Another
 * quant_method is used for experts that are stacked under a bare name, and for an nvfp4
 * tensor_scale that is the reciprocal of no f32. */
QC_API qc_status qc_checkpoint_save(const qc_save_contents *contents,
                                    const qc_destination *destination, qc_error *error);

typedef struct qc_converted_layer {
    qc_stored_layer info; /* its quantized form, or its dense one if it was kept */
    const char *kept;     /* NULL, or why it stayed dense and what would fit */
    bool does_not_fit;    /* it was kept because the format cannot hold it */
    /* Of quantizing: |W' - W| / |W| in the Frobenius norm, and the largest |W' - W|. */
    double relative_error, max_error;
} qc_converted_layer;

/* A file or folder beside the input's weights that was not copied. */
typedef struct qc_left_file {
    const char *name; /* relative to the input's folder; a folder's ends in a slash */
    const char *reason;
} qc_left_file;

typedef struct qc_conversion {
    const char *backend;
    const qc_converted_layer *layers;
    size_t layer_count;
    const char *const *warnings;
    size_t warning_count;
    int64_t input_bytes, output_bytes; /* of all tensors */
    /* The input's files other than its weights and config.json. */
    const char *const *copied;
    size_t copied_count;
    const qc_left_file *left; /* sorted by reason */
    size_t left_count;
} qc_conversion;

/* Zero is the default in every field but `format`. */
typedef struct qc_quantize_options {
    const char *format;
    int32_t bits;            /* 4, or the format's only width */
    int64_t group_size;      /* usually 128; -1 means a whole row */
    bool asymmetric;         /* where the format leaves the choice */
    const char *scale_rule;  /* sym4, mxfp4, mxfp8 */
    int32_t activation_bits; /* orbit; 4 */
    const char *const *skip; /* whole layer names, or patterns with * and ? */
    size_t skip_count;
    /* The same, for layers to convert though the format's usual loader wants them dense. */
    const char *const *include;
    size_t include_count;
    /* fp8: the rows that share a scale, 1 by default and -1 for all. The default `group_size` is
     * the same number if that is above 1, and otherwise a whole row. */
    int64_t block_rows;
    const char *quant_type; /* nf4: "nf4" or "fp4" */
} qc_quantize_options;

/* Both work a layer at a time on the fastest host backend. A fault of the input's is
 * QC_ERROR_CORRUPT or QC_ERROR_UNSUPPORTED. `*report` is for qc_conversion_free. */
QC_API qc_status qc_checkpoint_quantize(const char *input, const qc_quantize_options *options,
                                        const qc_destination *destination, qc_conversion **report,
                                        qc_error *error);

typedef struct qc_dequantize_options {
    qc_dtype dtype; /* of every f32, f16 and bf16 tensor; by default f32 */
    bool conv1d;    /* take GPT-2's layer names for Conv1D, [K,N], though no config says so */
    const char *checkpoint_format; /* see qc_checkpoint_open_as */
} qc_dequantize_options;

QC_API qc_status qc_checkpoint_dequantize(const char *input, const qc_dequantize_options *options,
                                          const qc_destination *destination, qc_conversion **report,
                                          qc_error *error);
/* `report` may be NULL. */
QC_API void qc_conversion_free(qc_conversion *report);

/* A linear layer, an embedding, a norm or a bias that two checkpoints both have. The arrays hold
 * A's entry and then B's. */
typedef struct qc_compared_layer {
    const char *name; /* A's, without ".weight"; but a head's, if the other is a tied embedding */
    const char *names[2];
    const char *formats[2]; /* for a dense one, its dtype */
    bool is_vector;         /* a norm or a bias */
    bool is_rescaled;       /* factors that its neighbours undo were first taken out */
    bool is_reordered;      /* rows were first taken out of llama.cpp's order */
    bool is_marked;         /* rounding does not explain the distance */
    /* |B - A| / |A| in the Frobenius norm; NaN if a weight is not finite or the shapes differ. */
    double relative_error;
    double expected_error; /* of rounding to both formats */
    /* NULL unless one simple mistake accounts for the mark. docs/compare.md lists the codes. */
    const char *mistake, *explanation;
    double error_without_mistake; /* NaN if it cannot be undone */
} qc_compared_layer;

typedef struct qc_unmatched_layer {
    const char *name;
    int32_t side;    /* the one that has it: 0 for A, 1 for B */
    bool is_missing; /* false if the other may have it under a name that is not known */
} qc_unmatched_layer;

typedef struct qc_uncompared_layer {
    const char *name, *reason;
} qc_uncompared_layer;

typedef struct qc_comparison {
    const qc_compared_layer *layers; /* by relative_error, NaN first and then the greatest */
    size_t layer_count, marked;
    const qc_unmatched_layer *unmatched;
    size_t unmatched_count;
    const qc_uncompared_layer *uncompared; /* both have it, but one in a type that is not decoded */
    size_t uncompared_count;
    const char *const *notes;
    size_t note_count;
    size_t errors; /* in the headers and configs; the first few are among the notes */
} qc_comparison;

typedef struct qc_compare_options {
    const char *checkpoint_format; /* see qc_checkpoint_open_as; for whichever has GPTQ layers */
    qc_progress progress;
} qc_compare_options;

/* Measures two checkpoints of one model against each other, a layer at a time; see docs/compare.md.
 * It succeeds whatever the distances. A checkpoint or layer that cannot be read is QC_ERROR_CORRUPT
 * or QC_ERROR_UNSUPPORTED. `options` may be NULL, and `*report` is for qc_comparison_free.
 *
 * Dense and GGUF layers are read a million weights at a time. Any other layer is held whole, at
 * about two bytes for each weight. */
QC_API qc_status qc_checkpoint_compare(const char *a, const char *b,
                                       const qc_compare_options *options, qc_comparison **report,
                                       qc_error *error);
/* `report` may be NULL. */
QC_API void qc_comparison_free(qc_comparison *report);

QC_END_DECLS
#endif
