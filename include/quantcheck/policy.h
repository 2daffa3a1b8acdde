/* Each format's calls over a whole model, which choose its kernels and manage its caches and
 * buffers. runtime.h has the rules for refusals and threads. Every `count` may be NULL. */
#ifndef QUANTCHECK_POLICY_H
#define QUANTCHECK_POLICY_H

#include <quantcheck/runtime.h>

QC_BEGIN_DECLS

/* OrbitQuant. These calls pass over a layer that lacks a weight width or an activation width. */

enum {
    QC_RUNTIME_MODES = 6
};

/* The modes' names in alphabetical order, then NULL. */
QC_API const char *qc_runtime_mode_at(size_t index);
/* Sets the mode of every layer that has one. Caches stay as they are. */
QC_API qc_status qc_set_quantized_runtime_mode(qc_model *model, const char *mode, int64_t *count,
                                               qc_error *error);
/* The same for one layer, whatever its widths. QC_ERROR_STATE if it has no mode. */
QC_API qc_status qc_module_set_runtime_mode(qc_module *module, const char *mode, qc_error *error);

/* Expands the weights of every W4A4 layer with such a cache to INT8, N * K bytes on its device.
 * No bit of any result changes. An offloaded layer counts, but holds nothing. */
QC_API qc_status qc_enable_w4a4_int8_weight_cache(qc_model *model, int64_t *count, qc_error *error);
/* Frees those caches, and returns how many were enabled. */
QC_API int64_t qc_disable_w4a4_int8_weight_cache(qc_model *model);

typedef struct qc_compute_report {
    qc_dtype model_dtype;
    int64_t quantized_modules;                   /* with a mode */
    int64_t native_modules;                      /* whose mode is not "dequant_bf16" */
    const char *runtime_modes[QC_RUNTIME_MODES]; /* those in use, in alphabetical order */
    size_t runtime_mode_count;
} qc_compute_report;

/* QC_ERROR_DTYPE if there is a native module and the model's dtype is neither f16 nor bf16. */
QC_API qc_status qc_validate_native_w4_compute_dtype(const qc_model *model,
                                                     qc_compute_report *report, qc_error *error);

/* Offloads every layer that has a dequantized cache, and frees that. A layer with no hook gets a
 * hint naming the placement `execution_device`; an offloading hook is kept; any other is
 * QC_ERROR_STATE. */
QC_API qc_status qc_disable_dequantized_weight_cache(qc_model *model, const char *execution_device,
                                                     int64_t *count, qc_error *error);

/* GPTQ. */

typedef enum qc_split {
    QC_SPLIT_NONE = 0,
    QC_SPLIT_COLUMN, /* of N: the parts' outputs are concatenated */
    QC_SPLIT_ROW     /* of K and x: the parts' outputs are summed */
} qc_split;

/* Adds part `rank` of `parts` of a GPTQ layer, which may be another model's, as a layer of its own.
 * It uses exllama if `whole` does and the part can. `module` may be NULL. */
QC_API qc_status qc_model_add_shard(qc_model *model, const char *name, const qc_module *whole,
                                    qc_split split, int64_t parts, int64_t rank, qc_module **module,
                                    qc_error *error);

/* Turns exllama on for every GPTQ layer that can take it: 4 bits, f16 scales and even groups. They
 * then take only f16, and refuse to run before qc_quant_post_init. */
QC_API qc_status qc_use_exllama(qc_model *model, int64_t *count, qc_error *error);

typedef struct qc_exllama_tuning {
    int64_t matmul_recons_thd; /* from this many rows, dequantize into temp_dq; 0 means never */
    bool matmul_fused_remap;
    bool matmul_no_half2;
} qc_exllama_tuning;

/* All that planning needs of a 4-bit layer. The sizes are those before the split. */
typedef struct qc_gptq_shape {
    const char *name; /* for messages; may be NULL */
    const char *device;
    int64_t input_size, output_size;
    qc_split split;
    int64_t parts; /* read only if it is split */
    bool use_exllama, act_order;
} qc_gptq_shape;

typedef enum qc_init_action {
    QC_INIT_PREPARE_BUFFERS,
    QC_INIT_SET_TUNING,
    QC_INIT_LAYER
} qc_init_action;

typedef struct qc_init_step {
    qc_init_action action;
    const char *device;                /* PREPARE_BUFFERS: borrowed from a shape */
    int64_t temp_state[2], temp_dq[2]; /* PREPARE_BUFFERS: the shapes of two f16 matrices */
    qc_exllama_tuning tuning;          /* SET_TUNING */
    size_t layer;                      /* LAYER: an index into the shapes */
} qc_init_step;

/* Lists, for qc_free, the steps that qc_quant_post_init would take; there are none if no layer uses
 * exllama. `max_input_length` is the most rows of x, or 0 if unknown, which act-order refuses. */
QC_API qc_status qc_plan_post_init(const qc_gptq_shape *layers, size_t layer_count,
                                   int64_t max_input_length, qc_init_step **steps,
                                   size_t *step_count, qc_error *error);
/* Takes those steps: allocates each device's scratch in place of any earlier one, sets the tuning,
 * and brings every GPTQ layer that is not offloaded to its device. Call it again after adding or
 * moving an exllama layer. */
QC_API qc_status qc_quant_post_init(qc_model *model, int64_t max_input_length, qc_error *error);
/* Changes the tuning of this model's exllama layers, after qc_quant_post_init. */
QC_API qc_status qc_set_exllama_tuning(qc_model *model, const qc_exllama_tuning *tuning,
                                       qc_error *error);
/* A placement's scratch, "temp_dq" or "temp_state"; NULL if it has none. temp_dq has room for the
 * largest K * N of its exllama layers. temp_state has `max_input_length` rows of the largest K or N
 * of those that are act-order, and an x that does not fit there is refused. */
QC_API const qc_array *qc_exllama_buffer(const qc_model *model, const char *placement,
                                         const char *name);

/* sym4. */

/* Quantizes, in groups of 128, every dense layer whose whole dotted name is not in `skip`. */
QC_API qc_status qc_replace_linear_layers(qc_model *model, const char *const *skip,
                                          size_t skip_count, int64_t *count, qc_error *error);

/* DASH-Q. */

typedef struct qc_dashq_module {
    const char *name;
    int64_t in_features, out_features;
    int64_t quant_in_features; /* 0 means in_features */
    int64_t nbits, group_size;
    qc_dtype linear_dtype; /* QC_NONE means f16 */
} qc_dashq_module;

/* Makes each named module a packed layer of zeros, for qc_module_set_tensor to fill. A bias is
 * kept, in linear_dtype. It ignores unknown names, and layers that are DASH-Q already. */
QC_API qc_status qc_swap_dashq_modules(qc_model *model, const qc_dashq_module *modules,
                                       size_t module_count, int64_t *count, qc_error *error);

/* Repacks a layer for its backend's kernel and releases W_q_packed, scale and zero. It then
 * computes in its linear_dtype, and cannot be moved, offloaded or saved. `*built` is false, which
 * is no error, on the reference, with no kernel for the layer, if the group is odd or does not
 * divide K, and if the layer is offloaded. */
QC_API qc_status qc_build_dashq_kernel(qc_module *module, bool *built, qc_error *error);
/* The same for a model, counting the layers that are now built and all its DASH-Q layers. */
QC_API qc_status qc_build_dashq_kernels(qc_model *model, int64_t *built, int64_t *total,
                                        qc_error *error);

QC_END_DECLS
#endif
