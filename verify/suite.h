/* A suite checks one operation of one format family. A new operation adds a row. */
#ifndef VERIFY_SUITE_H
#define VERIFY_SUITE_H

#include "base/random.h"
#include "verify/answer_kinds.h"
#include "verify/subject.h"

#include <quantcheck/checkpoint.h>

/* One kernel under test. A copy with another `contract` asks what another declaration would do. */
typedef struct target {
    const check_suite *suite;
    subject *subject;
    size_t row;
    const qc_format_info *format; /* a variant, if the kernel or else the user named one */
    /* With its defaults filled in: `bits` (if the format has widths), `accumulate` and `alignment`
     * are never 0, nor is a `zero_rule`, `scale_rule` or `quant_type` that the format has, nor
     * `activations` in `gemm_quantized`. `dtypes` may be. A fact of another operation is 0. */
    qc_contract contract;
    const qc_verify_options *options; /* for `seed`, `shapes`, `thorough` and `try_strided` */
    const qc_loaded_layer *layer;     /* NULL, or the checkpoint layer in use */
    int32_t layer_number;             /* for check_case.layer */
    /* The kernel is the scalar reference, at some 4 ns a term: leave the large cases out. */
    bool slow;
    struct kernel_run *run; /* the runner's own, for case_scout; may be NULL */
} target;

/* The tensors of `problem.leeway`. The first ones are indexed by answer_kind, and are sums that
 * have not been rounded to the output's type. */
enum {
    /* An element is right between the roundings of any answer less this, and plus this. Where it is
     * infinite, anything is. */
    LEEWAY_SLACK = ANSWER_COUNT,
    /* In the accumulator probe: the binades between side-by-side terms; or minus the distance
     * between terms that lie apart; or 0. */
    LEEWAY_SUM_TEST,
    LEEWAY_COUNT
};

/* A case's data and its answer. It owns every tensor in it. */
typedef struct problem {
    qc_call call; /* planned; its outputs have no data */
    /* In the order of the call's outputs. With a bound, or with `by_value`, it may be f64 or f32
     * whatever the output's type. An optional output with none gets NULL data. A NaN matches any
     * NaN. */
    qc_tensor expected[QC_MAX_OUTPUTS];
    /* If present, f64 or f32: an element is right if |actual - expected| <= bound. */
    qc_tensor bound[QC_MAX_OUTPUTS];
    /* If present, f32, for the first output that has a bound. An element's excess is its error less
     * `rounding`, or else 0. The root mean square of excess / deviation is at most `rms_limit`. */
    qc_tensor deviation, rounding;
    double rms_limit;
    /* If present, f64 or f32: the unit of each element's error, u * |x o w|, for the accuracy. */
    qc_tensor unit;
    bool by_value;     /* -0 equals +0; otherwise, without a bound, bits are compared */
    qc_status refusal; /* if not QC_OK, the kernel must return an error or set `refused` */
    qc_tensor detail;  /* the suite's own, with the same number of elements for each n */
    /* Each that is present is f32, with an element for each of the first output's, which has no
     * bound. They give the other results that the contract allows beside `expected`. */
    qc_tensor leeway[LEEWAY_COUNT];
} problem;

/* What outputs show of the choices that a contract leaves to the kernel. 0 stands for nothing. */
typedef struct observation {
    uint32_t refuted_tie_rules; /* QC_BIT of each answer_kind that some tie did not follow */
    /* Of a 1 beside a term that is so many binades larger. */
    int32_t widest_kept_gap, least_lost_gap;
    /* Of a 1 that is so far along K from such a term. */
    int32_t nearest_kept, farthest_lost;
} observation;

/* Of an output that has a bound. */
typedef struct accuracy {
    int64_t count;         /* elements measured; 0 if there are no figures */
    double relative_rms;   /* |actual - expected| / |expected|, as 2-norms */
    double rms, max;       /* in the problem's units; 0 if it has none */
    double share_of_bound; /* the largest error / bound */
    double share_of_rms_limit;
} accuracy;

/* Of the first output that is wrong. */
typedef struct judgement {
    int64_t wrong, total; /* elements */
    int32_t output;       /* its index */
    int64_t first;        /* the first wrong element */
    uint8_t *mask;        /* for free(): 1 for each wrong element; NULL if none is */
    /* Over 1 if the rms is past its limit; that fails even with no wrong element. */
    double share_of_rms_limit;
    accuracy accuracy;
    observation seen;
} judgement;

enum {
    MAX_PROBES = 32,
    MAX_VARIANTS = 32
};

/* What the planner has to know of a suite's cases, under one contract. Probes and options stand in
 * sets as QC_BIT of their index. */
typedef struct case_space {
    bool has_m, has_n; /* with neither, k counts all the codes */
    bool has_groups;
    bool has_strided_x;
    int64_t tile_rows; /* if not 0, a tensor interleaves so many of N, which repeat only together */
    bool takes_any_scale_dtype;
    bool has_costly_values;  /* a large case repeats fewer rows and columns */
    uint32_t widths, dtypes; /* QC_BIT(0) in an operation that has none */

    uint32_t probes;           /* all those of valid data that suit the contract */
    uint32_t sized_probes;     /* those of them whose findings depend on the shape */
    uint32_t bounded_probes;   /* those that have a bound for each output */
    uint32_t read_back_probes; /* those that have several answers for each output */
    uint32_t refusal_probes;   /* of data that the format refuses */
    int32_t plain_probe;       /* shows most mistakes, and in the plainest way */
    int32_t every_term_probe;  /* shows any term that is lost or wrong */
    int32_t bias_probe;        /* the nearest to that one with room for a bias */
    int32_t precise_probe;     /* the nearest to it that also shows a loss of precision */
    int32_t wide_x_probe;      /* the nearest to it in which some of x has a full significand */
    /* Those that give a full significand to each factor that `wide_x_probe` does not. */
    uint32_t significand_probes;
    uint32_t enumerating_probes; /* those that need many rows to go through their values */
    int32_t largest_sum_probe;
    int32_t realistic_probe;

    uint32_t required_options;
    uint32_t bias_option, batched_option; /* each 0 if there is none */
    uint32_t tensor_options;              /* together they give a call the most tensors */
    uint32_t unusual_options;             /* few real calls have these */
    uint32_t routing_options;             /* these only share rows out among experts */
    uint32_t variants[MAX_VARIANTS];      /* sets of options that get cases of their own */
    int32_t variant_count;

    const char *notes[MAX_NOTES]; /* what the contract leaves out, and why; ends at a NULL */
} case_space;

struct check_suite {
    const char *format; /* the family */
    const char *op;
    /* Each ends in NULL, and `options` may be NULL. Case names use them, so they hold only
     * lower-case letters, digits, '-' and '_'. */
    const char *const *probes;
    const char *const *options;

    void (*describe_space)(const target *t, case_space *space);
    /* The options `given`, and others at random that the contract allows beside them. */
    uint32_t (*draw_options)(const target *t, uint32_t given, rng *random);
    /* Rounds n and k up until the format can hold them, and resolves a group size of -1. Adds the
     * options that the case's probe and options need, and a type of the scales if it has none. */
    void (*fit)(const target *t, check_case *c);
    /* Adds the cases on the target's `layer`; none, if the operation has nothing to do with it. */
    qc_status (*plan_layer)(const target *t, case_list *list, qc_error *error);
    /* Cheap. Sets the parameters, and the inputs' dtypes and shapes with NULL data; `format` and
     * `op` are set already. An error, here or from qc_plan, means that there is no such case. */
    qc_status (*describe)(const target *t, const check_case *c, qc_call *call, qc_error *error);
    /* Writes the inputs, which are planned, allocated and zeroed, and makes the answer.
     * QC_ERROR_UNSUPPORTED declines the case, when the contract excludes a real layer's data. */
    qc_status (*fill)(const target *t, const check_case *c, problem *p, qc_error *error);
    /* NULL for judge_outputs. */
    qc_status (*judge)(const problem *p, const qc_tensor *outputs, judgement *j, qc_error *error);
    const void *context;
};

/* NULL if the operation has no suite. */
const check_suite *check_suite_find(const char *family, const char *op);

/* Compares each output with `expected`, as `problem` says. */
qc_status judge_outputs(const problem *p, const qc_tensor *outputs, judgement *j, qc_error *error);

static inline bool judgement_failed(const judgement *j) {
    return j->wrong > 0 || j->share_of_rms_limit > 1;
}

#endif
