/* The W4A4 engine: layers that share a bank of rotations, and a cache of packed inputs so that Q, K
 * and V quantize theirs once. runtime.h has the rules for refusals and threads. */
#ifndef QUANTCHECK_ENGINE_H
#define QUANTCHECK_ENGINE_H

#include <quantcheck/runtime.h>

QC_BEGIN_DECLS

typedef struct qc_engine qc_engine;

/* Zero is the default in every field. */
typedef struct qc_engine_options {
    int32_t cache_capacity; /* packed inputs kept; by default 4, and none if negative */
    bool int8;              /* multiply with gemm_int8, not gemm_lut */
} qc_engine_options;

/* The engine belongs to the model, and is freed with it. `options` may be NULL. */
QC_API qc_status qc_engine_create(qc_model *model, const qc_engine_options *options,
                                  qc_engine **engine, qc_error *error);

/* The tables for one width K, in host memory. One codebook serves weights and activations. */
typedef struct qc_rotation {
    qc_tensor perm;       /* i32 [K] */
    qc_tensor signs;      /* i8 [K] */
    qc_tensor centroids;  /* f32 [16] */
    qc_tensor boundaries; /* f32 [15]; if absent, the midpoints of the centroids */
    int64_t block;        /* 0 means the largest power of two that divides K */
    double eps;           /* 0 means 1e-10 */
} qc_rotation;

/* Copies a rotation into the bank; a different one for the same width is refused. It goes to a
 * device once, when a layer there first needs it. */
QC_API qc_status qc_engine_add_rotation(qc_engine *engine, const qc_rotation *rotation,
                                        qc_error *error);

/* Adds a layer of the format "w4a4" to the engine's model. It refuses to run before
 * qc_module_set_packed, or while the bank lacks its width. Its result has x's dtype if that is f16
 * or bf16, else bf16. `bias` and `module` may be NULL. */
QC_API qc_status qc_engine_add_layer(qc_engine *engine, const char *name, int64_t in_features,
                                     int64_t out_features, const qc_tensor *bias,
                                     qc_module **module, qc_error *error);
/* Copies u8 [K/2, N] codes, and N scales of any floating type, from host memory. */
QC_API qc_status qc_module_set_packed(qc_module *module, const qc_tensor *packed,
                                      const qc_tensor *scales, qc_error *error);

/* Makes an engine layer of every W4A4 OrbitQuant layer of the model, and banks their rotations.
 * Layers of one width must agree on theirs. `count` may be NULL. */
QC_API qc_status qc_engine_adopt_layers(qc_engine *engine, int64_t *count, qc_error *error);

/* Packs `x`, as rows of `width`, into the cache ahead of the layers that will need it, as their
 * qc_forward would. `placement` may be NULL for the model's default.
 *
 * The cache drops what was least recently used. A hit needs the same placement and width, and the
 * very same qc_array, unchanged since: not a view of it, nor a new one at its address. Writing
 * to any view of it is a change, and so is being the `y` of a call. */
QC_API qc_status qc_engine_quantize(qc_engine *engine, const qc_array *x, int64_t width,
                                    const char *placement, qc_error *error);
/* Frees the cached inputs, and keeps the counts. */
QC_API void qc_engine_clear(qc_engine *engine);

typedef struct qc_engine_counts {
    int64_t linear_calls;
    int64_t hits, misses, entries; /* of the cache */
} qc_engine_counts;

QC_API qc_engine_counts qc_engine_count(const qc_engine *engine);

QC_END_DECLS
#endif
