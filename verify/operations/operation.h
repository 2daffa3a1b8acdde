/* What the suites in this folder share. */
#ifndef VERIFY_OPERATIONS_OPERATION_H
#define VERIFY_OPERATIONS_OPERATION_H

#include "base/random.h"
#include "formats/format.h"
#include "verify/suite.h"

/* The probes. */
typedef enum data_kind {
    DATA_CODES,     /* random bits, spare ones included, and scales with full significands */
    DATA_TIES,      /* values on a quantizer's levels, and halfway between them */
    DATA_NEAR_TIES, /* values so near to a tie that a reciprocal differs from a division */
    DATA_INTEGERS,  /* rows whose sum of squares is exact */
    DATA_EDGES,     /* zeros, subnormals, the formats' floors and the largest values they take */
    /* The products' probes have the same purposes as those of verify/probes/probes.h. */
    DATA_SPARSE_X,
    DATA_SPARSE_W,
    DATA_DENSE,
    DATA_DENSE_TOP,
    DATA_BITS_X,
    DATA_BITS_SCALE,
    DATA_BITS_TABLE,
    DATA_BITS_BIAS,
    DATA_LOW_X,
    DATA_LOW_SCALE,
    DATA_HIGH_X,
    DATA_HIGH_SCALE,
    DATA_ISOLATION,
    DATA_REALISTIC,
    /* Each has one value that the reference refuses. They are for complete kernels only. */
    DATA_BAD_NAN,
    DATA_BAD_INFINITY,
    DATA_BAD_LARGE,
    DATA_BAD_SMALL,
    DATA_BAD_CODE,
    DATA_BAD_ZERO,
    /* A case's data depends on its probe's number, so new probes come last. */
    DATA_OUTLIERS,
    DATA_GAUSSIAN_X,
    DATA_COUNT
} data_kind;

static inline bool probe_is_refusal(int32_t probe) {
    return probe >= DATA_BAD_NAN && probe <= DATA_BAD_ZERO;
}

enum {
    DECODER_PROBES = QC_BIT(DATA_CODES) | QC_BIT(DATA_EDGES),
    NON_FINITE_PROBES = QC_BIT(DATA_BAD_NAN) | QC_BIT(DATA_BAD_INFINITY),
    QUANTIZER_PROBES = QC_BIT(DATA_TIES) | QC_BIT(DATA_NEAR_TIES) | QC_BIT(DATA_EDGES) |
                       QC_BIT(DATA_REALISTIC) | NON_FINITE_PROBES
};

/* The options, as masks. With none on, a case is the plainest that the operation has. */
enum {
    WITH_BIAS = 1 << 0,
    WITH_ASYMMETRY = 1 << 1,
    WITH_ACT_ORDER = 1 << 2,
    WITH_SHARD = 1 << 3, /* with act-order: uneven groups */
    WITH_INVERSE = 1 << 4,
    WITH_ORIGINAL_BASIS = 1 << 5,
    WITH_W_INT8 = 1 << 6,
    WITH_ACC = 1 << 7,
    WITHOUT_CODES = 1 << 8,
    WITH_DEQUANTIZED = 1 << 9,
    WITHOUT_G_IDX = 1 << 10,
    WITH_OTHER_SCALE_RULE = 1 << 11,
    WITH_LARGE_EPS = 1 << 12,
    WITH_THIRD_SCALE_RULE = 1 << 13,
    WITH_GIVEN_SCALE = 1 << 14,
    WITH_E8M0 = 1 << 15,
    /* The options from here on each select one of the format's variants, other than its first. */
    FIRST_VARIANT_OPTION = 16,
    OPERATION_OPTION_COUNT = FIRST_VARIANT_OPTION + MAX_FORMAT_VARIANTS - 1,
    WITH_ANY_VARIANT = (1 << OPERATION_OPTION_COUNT) - (1 << FIRST_VARIANT_OPTION),
    FOR_COMPLETE_KERNELS = WITHOUT_G_IDX | WITH_OTHER_SCALE_RULE | WITH_THIRD_SCALE_RULE |
                           WITH_LARGE_EPS | WITH_ANY_VARIANT
};

/* The fields of a case that an operation uses, besides k. */
enum {
    USES_M = 1 << 0,
    USES_N = 1 << 1,
    USES_BITS = 1 << 2,
    USES_DTYPE = 1 << 3,
    USES_SCALE_DTYPE = 1 << 4,
    USES_STRIDE = 1 << 5
};

/* A suite's `context`: the cases that an operation has. Without m or n, k counts all its codes. */
typedef struct checked_op {
    uint32_t uses;
    grouping grouping;
    int64_t k_multiple;
    int64_t tile_rows;           /* as in case_space */
    const weight_format *format; /* NULL unless the suite is made from a description */
    bool is_packed;              /* N and K must suit that format's packed tensors */
    uint32_t probes;             /* QC_BIT of each data_kind */
    /* The sets of options to try besides the empty one. It ends at a 0. */
    uint32_t variants[MAX_VARIANTS - 1];
    /* NULL, or whether a checkpoint's layer has a use for the operation. */
    bool (*serves)(const qc_loaded_layer *layer);
    uint32_t layer_options; /* tried on such a layer too */
    /* NULL, or whether the case's probe is sound for the target. */
    bool (*has_case)(const target *t, const check_case *c);
    /* NULL, or says why the format has no layer of the case's sizes. */
    qc_status (*check_sizes)(const target *t, const check_case *c, qc_error *error);
    /* As in check_suite, for a case whose fields are all in range. */
    void (*describe)(const target *t, const check_case *c, qc_call *call);
    qc_status (*fill)(const target *t, const check_case *c, problem *p, qc_error *error);
    /* NULL unless a kernel that is not complete has an allowance: the part of `fill` that makes the
     * answer from the inputs. */
    qc_status (*answer)(const target *t, const check_case *c, problem *p, qc_error *error);
} checked_op;

extern const char *const operation_probes[];
extern const char *const operation_options[];

void operation_describe_space(const target *t, case_space *space);
uint32_t operation_draw_options(const target *t, uint32_t given, rng *random);
void operation_fit(const target *t, check_case *c);
qc_status operation_plan_layer(const target *t, case_list *list, qc_error *error);
qc_status operation_describe(const target *t, const check_case *c, qc_call *call, qc_error *error);
qc_status operation_fill(const target *t, const check_case *c, problem *p, qc_error *error);

/* The members that every check_suite of a checked_op has. */
#define OPERATION_FUNCTIONS                                                                        \
    .probes = operation_probes, .describe_space = operation_describe_space,                        \
    .draw_options = operation_draw_options, .fit = operation_fit,                                  \
    .plan_layer = operation_plan_layer, .describe = operation_describe, .fill = operation_fill

/* The members of the check_suite for the checked_op called `name`. */
#define OPERATION_SUITE(family, name)                                                              \
    OPERATION_FUNCTIONS, .format = (family), .op = #name, .options = operation_options,            \
                         .context = &(name)

/* Every option that the operation's variants have. */
uint32_t offered_options(const checked_op *op);
/* The options, with those that the contract requires and without those that it bars. */
uint32_t options_within_contract(const target *t, uint32_t options);

/* Each ends at a NULL format. */
extern const check_suite orbit_code_suites[], orbit_row_suites[], table_product_suites[];

static inline bool case_has(const check_case *c, uint32_t option) {
    return c->options & option;
}

static inline rng case_rng(const target *t, const check_case *c) {
    return rng_seeded(case_seed(t->suite, c, 0), 0);
}

/* For `describe`: an input with no data yet. */
void declare_vector(qc_call *call, const char *name, qc_dtype dtype, int64_t count);
void declare_matrix(qc_call *call, const char *name, qc_dtype dtype, int64_t rows, int64_t columns);
/* If the case has one. */
void declare_bias(const check_case *c, qc_call *call);

/* Frees an expected output, so that the kernel is not asked for it. */
void omit_output(problem *p, int output);

/* Takes the answer, or on a probe of bad data the refusal, from the reference. */
qc_status answer_from_reference(const check_case *c, problem *p, qc_error *error);

#endif
