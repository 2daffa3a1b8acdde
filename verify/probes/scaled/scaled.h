/* The probes for operands of any description:
 *
 *     W[n, k] = (level[code] - zero) * scale * super_scale - min * super_min
 *     x[m, k] = level * scale * tensor_scale
 *
 * They have the names and the purposes of the plain probes. Those have budgets in closed form,
 * which tables, two levels of scales and a quantized x would multiply beyond reading. Here a probe
 * draws its richest values first, and steps down until audit.h finds the case exact. */
#ifndef VERIFY_PROBES_SCALED_SCALED_H
#define VERIFY_PROBES_SCALED_SCALED_H

#include "verify/merged_scales.h"
#include "verify/probes/probes.h"

enum {
    /* A kernel that quantizes x needs room in a row for two pins, and for values beside them. */
    LEAST_QUANTIZED_K = 4
};

weight_traits weight_traits_of(const layer_layout *layout);

/* `k` and `group_size` are 0 to ask whether the probe suits any shape. */
bool scaled_probe_applies(product_probe probe, const scaled_facts *facts,
                          const layer_layout *sample, qc_dtype dtype, qc_dtype accumulate,
                          int64_t k, int64_t group_size);

/* Adds what these probes need to operands that operands_create has made. */
qc_status scaled_operands_create(const scaled_facts *facts, probe_operands *o, qc_error *error);

/* Chooses the layer, the bias and x. QC_ERROR_SHAPE if no values of the probe's kind are exact
 * under the contract. */
qc_status scaled_operands_draw(probe_operands *o, product_probe probe, qc_error *error);
/* For a realistic probe: chooses x alone, to suit the layer as it stands. */
void scaled_operands_draw_x(probe_operands *o, product_probe probe);

static inline bool x_is_quantized(const scaled_facts *facts) {
    return facts->x_form != X_AS_FLOATS;
}

/* The kernel finds the scale of each block from the block's largest value. */
static inline bool x_is_pinned(const scaled_facts *facts) {
    return facts->x_form == X_QUANTIZED_INSIDE &&
           (!facts->x.is_static || facts->x.scheme.has_tensor_scale);
}

/* A divisor such as 127.5 is not the value of any code. */
static inline bool pin_is_code(const scaled_facts *facts) {
    return facts->x.scheme.divisor <= activation_largest_level(&facts->x.scheme);
}

/* The constant that a kernel may add to the codes, and carry through the sum of one group. */
float scaled_carried_constant(const probe_operands *o);

/* Row n of W. Unless `parts` is NULL, it gets the largest number that a kernel may sum in the place
 * of each weight. Returns the bits of all those numbers, or-ed together. */
uint32_t scaled_weight_row(const probe_operands *o, int64_t n, float *weights, float *parts);

/* Writes x [m, k] as a correct kernel of that kind has it, once it has quantized it. */
void write_read_back_x(const probe_operands *o, answer_kind kind, float *x);

/* How far `scale` lets a kernel's scale be from the exact one, as a share of it. */
float scale_margin(const probe_operands *o);

/* What one output of the accumulator probe shows. */
typedef struct accumulator_test {
    int32_t gap;      /* the binades between the large terms and the small one; 0 if it has none */
    int64_t distance; /* from the first large term to the small one; 0 if they lie side by side */
    bool may_be_lost; /* under the contract */
    bool is_widest;   /* no column has a larger gap */
} accumulator_test;

accumulator_test accumulator_test_at(const probe_operands *o, int64_t m, int64_t n);

#endif
