/* The one description of a format, from which the checker, the kernels, the fuzzers and the runtime
 * learn all that they know of it. The reference is written apart from it, and tests hold the two
 * together. */
#ifndef FORMATS_FORMAT_H
#define FORMATS_FORMAT_H

#include "formats/layout.h"

#include <quantcheck/ops.h>

QC_BEGIN_DECLS

enum {
    MAX_FORMAT_VARIANTS = 4,
    MAX_SCALE_RULES = 4,
    MAX_PRODUCTS = 2,
    MAX_PRODUCT_SWITCHES = 4,
    NO_TENSOR = -1
};

/* What a parameter of the format's operations stands for. */
typedef enum dimension {
    DIM_BITS,
    DIM_GROUP_SIZE,
    DIM_BLOCK_ROWS,
    DIM_N,
    DIM_K,
    DIM_COUNT, /* N * K */
    DIM_DTYPE,
    DIM_VARIANT,
    DIM_SYMMETRIC /* true if the layer has no zero points of its own */
} dimension;

typedef struct format_param {
    const char *name;
    dimension meaning;
} format_param;

typedef enum grouping {
    NO_GROUPS,
    WHOLE_GROUPS,       /* the group size divides K */
    FLAT_GROUPS,        /* it divides N * K, so a group may go on in the next row */
    RAGGED_GROUPS,      /* the last group of a row may be short */
    RAGGED_FLAT_GROUPS, /* a group may go on in the next row, and the layer's last may be short */
    BLOCKS              /* there are no groups, but a rotation in blocks */
} grouping;

/* Who chooses the type of the scales. */
typedef enum scale_dtype_rule {
    SCALES_AS_DECLARED,       /* the kernel's contract; by default the usual one, or else x's */
    SCALES_USUAL,             /* only a complete kernel gets any but the usual one */
    SCALES_FIXED_IN_PRODUCTS, /* not even a complete product does */
    SCALES_FIXED              /* the format stores no other */
} scale_dtype_rule;

/* Whether a layer has a certain tensor. */
typedef enum presence {
    NEVER_STORED,
    STORED_IF_NEEDED, /* only by an asymmetric layer, or only under act-order */
    USUALLY_STORED,   /* it may be left out where it is not needed, but few kernels allow that */
    ALWAYS_STORED
} presence;

/* One of the ways in which a format's files store the same numbers. */
typedef struct format_variant {
    const char *name;
    const char *format_name; /* NULL, or a name of the format that selects this variant */
} format_variant;

typedef enum bias_type {
    BIAS_LIKE_SCALES,
    BIAS_LIKE_X
} bias_type;

/* A parameter that steers a product without changing its answer. */
typedef struct product_switch {
    const char *name; /* in the names of cases */
    qc_param value;   /* of two switches that set one parameter, a case has at most one */
} product_switch;

/* An operation that multiplies x by the layer. */
typedef struct format_product {
    const char *op;
    uint32_t widths, dtypes; /* each 0 if the product takes all that the format has */
    bool has_bias;
    /* The format's own product has an f32 x and no bias. A kernel gets other types, or a bias, only
     * if its contract asks for them or is complete. */
    bool is_usually_f32;
    bool takes_batch_axes;
    int64_t group_multiple; /* if not 0, all groups have one size, which is a multiple of this */
    product_switch switches[MAX_PRODUCT_SWITCHES];
    /* NULL, or a function that declares the product's scratch inputs, with no data. */
    void (*declare_scratch)(const layer_dims *dims, int64_t m, qc_argument *scratch);
} format_product;

/* The unpacked codes `q` [N, K] and whole zero points `zeros` that `pack` takes and `unpack` gives.
 * Kernels with a packing of their own get them in the same form. */
typedef struct plain_form {
    /* Both are i8, and lie 2^(bits-1) below their unsigned values. Otherwise they are u8 and i32.
     */
    bool is_signed;
    bool zeros_by_output; /* they are [N, G], not [G, N] */
} plain_form;

/* What the checker needs to know of `quantize`, to aim at its ties and its limits. */
typedef struct quantizer_grid {
    double steps; /* from the lowest level that a group's range sets to the highest */
    bool symmetric;
    qc_dtype scale_dtype; /* the scale is rounded to it before the codes are found */
    bool fractional_zero; /* the zero point is rounded to that type too, not to a whole number */
    /* The largest magnitude in a group must be 0 or in this range. Far outside, it is refused. */
    float least, most;

    /* The rest lets diagnosis repeat the quantizer's arithmetic. Each number is 0 if unused. */
    float least_range, least_scale; /* a smaller one is raised to this */
    float empty_range;              /* a group of zeros gets this range, centred on 0 */
    float empty_scale;              /* replaces a scale of 0, once the zero point is found */
    bool range_may_omit_zero;       /* otherwise a group's range is widened to include 0 */
    bool keeps_low_end_at_zero;     /* in a symmetric group with no negative weight */
    bool rounds_each_step;          /* to `scale_dtype`, the weights included */
    bool clamps_zero;               /* to the range of the codes */
    bool adds_zero_first;           /* before the rounding to a whole code */
} quantizer_grid;

/* Each array ends at its first NULL name, or when it is full. */
typedef struct weight_format {
    const char *name;
    uint32_t widths;
    format_param params[QC_MAX_PARAMS];
    format_variant variants[MAX_FORMAT_VARIANTS]; /* the first is the default */
    const char *scale_rules[MAX_SCALE_RULES + 1]; /* of `quantize`; likewise */
    qc_dtype serving_dtype; /* the 16-bit type in which models of this format usually run */

    /* The rest describes a groupwise format, and is zero in any other. */

    /* The names of the layer's tensors, without the bias. A bit_run's `tensor` indexes them. */
    const char *tensors[MAX_LAYER_TENSORS];
    grouping grouping;
    bool spells_whole_rows; /* a group size of -1 stands for K */
    /* Unless they are 0, the group size is a power of two in this range. */
    int64_t least_group_size, greatest_group_size;
    int64_t usual_group_size; /* 0 stands for 128; see format_usual_group_size */
    presence zeros;
    /* The last of `tensors` is then i32 [K], and gives each input's group. */
    presence group_index;
    bool has_shards; /* with a group index, groups may be uneven, and more than K needs */
    /* That of the first role, of the scale and the super-scale, that is not an integer. */
    qc_dtype usual_scale_dtype;
    scale_dtype_rule scale_dtype_rule;
    bias_type bias;
    format_product products[MAX_PRODUCTS];
    plain_form plain;
    /* `dims->dtype` is the weight's type, and `has_zeros` is false if `sym` is true. NULL unless
     * the format has a quantizer with evenly spaced levels. */
    quantizer_grid (*grid)(const layer_dims *dims);

    /* Given a layout that has its dims and neutral constants, sets the fields that the format
     * stores, whatever else differs from the defaults, and each stored tensor's dtype and shape.
     * It is also called with sizes that do not fit, to learn the multiples. */
    void (*lay_out)(layer_layout *layout, qc_tensor *tensors);
    locate_function locate;
} weight_format;

/* Enumeration ends with NULL. */
const weight_format *format_at(size_t index);
/* By its own name or a variant's; NULL if there is no such format. */
const weight_format *format_find(const char *name);

static inline bool format_is_groupwise(const weight_format *format) {
    return format && format->lay_out;
}

static inline bool format_has_flat_groups(const weight_format *format) {
    return format->grouping == FLAT_GROUPS || format->grouping == RAGGED_FLAT_GROUPS;
}

static inline bool format_products_fix_scale_dtype(const weight_format *format) {
    return format->scale_dtype_rule >= SCALES_FIXED_IN_PRODUCTS;
}

/* The type of the scales that a kernel gets with x of `dtype`. `declared` may be QC_NONE. */
qc_dtype format_scale_dtype(const weight_format *format, qc_dtype declared, qc_dtype dtype);
/* The least group size that the format has at or above `wanted`, or else its greatest. */
int64_t format_fit_group_size(const weight_format *format, int64_t wanted);
/* The group size with which its models usually ship. */
int64_t format_usual_group_size(const weight_format *format);
/* The word with which a contract chooses among the format's variants, or NULL if it has none. */
const char *format_declared_variant(const weight_format *format, const qc_contract *contract);

/* NULL if the operation is not one of the format's groupwise products. */
const format_product *format_find_product(const weight_format *format, const char *op);
/* The first product with a bias. `gemm_quantized` and `gemm_experts` are derived from it. NULL
 * unless the format is groupwise. */
const format_product *format_fullest_product(const weight_format *format);
/* As format_find_product, but for a derived operation it gives the fullest product. */
const format_product *format_underlying_product(const weight_format *format, const char *op);
/* The name of the parameter, or NULL if the format has none with that meaning. */
const char *format_param_name(const weight_format *format, dimension meaning);
/* The index of the variant, or -1. */
int32_t format_find_variant(const weight_format *format, const char *name);
int32_t format_tensor_count(const weight_format *format);

/* One layer of a groupwise format. It does not own the data of its tensors. */
typedef struct packed_layer {
    const weight_format *format;
    layer_layout layout;
    qc_tensor tensors[MAX_LAYER_TENSORS]; /* one that is not stored has the dtype QC_NONE */
} packed_layer;

/* A small layer with every optional tensor and no data, which shows how each role is stored. */
packed_layer format_sample_layer(const weight_format *format);
/* Changes the group size to one that the format has, and rounds n and k up until they fit. */
void format_fit(const weight_format *format, layer_dims *dims);
/* Gives the tensors no data. QC_ERROR_SHAPE or QC_ERROR_VALUE if there is no such layer. */
qc_status format_lay_out(const weight_format *format, const layer_dims *dims, packed_layer *layer,
                         qc_error *error);
/* The layer among the inputs of a planned product or `dequantize`. It reads no data.
 * QC_ERROR_UNSUPPORTED if the call's format is not groupwise. */
qc_status packed_layer_of(const qc_call *call, packed_layer *layer, qc_error *error);

/* The index of the tensor that holds the role, or its lowest bits; NO_TENSOR for a constant. */
int32_t packed_layer_tensor_of(const packed_layer *layer, plane_role role);
/* The layer's group index, which has the dtype QC_NONE if the layer has none. */
const qc_tensor *packed_layer_group_index(const packed_layer *layer);

/* For descriptions. */

/* Two values of this size, even if rounded up to bf16, are a finite distance apart in f16. */
#define HALF_RANGE_OF_F16 32000.0f

static inline layout_field integer_field(int32_t bits, int64_t block_columns) {
    layout_field field = {FIELD_INTEGER};
    field.bits = bits;
    field.block_rows = 1;
    field.block_columns = block_columns;
    return field;
}

static inline layout_field float_field(qc_dtype dtype, int64_t block_columns) {
    layout_field field = integer_field(float_bits(dtype), block_columns);
    field.kind = FIELD_FLOAT;
    field.dtype = dtype;
    return field;
}

static inline layout_field e8m0_field(int64_t block_columns) {
    layout_field field = float_field(QC_E8M0, block_columns);
    field.kind = FIELD_POWER_OF_TWO;
    field.addend = -E8M0_BIAS;
    return field;
}

/* Both leave the layout without a zero point. */
void set_level_table(layer_layout *layout, const float table[TABLE_LEVELS]);
void set_e4m3_levels(layer_layout *layout);

extern const float E2M1_LEVELS[TABLE_LEVELS];

/* The least number of codes that fill whole words. */
int64_t codes_in_whole_words(int32_t bits);

QC_END_DECLS
#endif
