/* What the layout targets share. An input's first bytes choose parameters and shapes, and the rest
 * fills the tensors, over and over if it is short; so almost every input reaches the kernels. */
#ifndef FUZZ_LAYOUT_INPUT_H
#define FUZZ_LAYOUT_INPUT_H

#include "base/sizes.h"
#include "base/tensor.h"
#include "fuzz/fuzz.h"

enum {
    CHOICE_BYTES = 20,
    MAX_FILLED_TENSORS = 24,
    MAX_X_ROWS = 2
};

typedef struct layout_input {
    const uint8_t *data;
    size_t size, choices, filled;
    int64_t until_damage; /* counts down to the one number, if any, that is made wrong */
    bool damaged;
    qc_tensor made[MAX_FILLED_TENSORS];
    int made_count;
} layout_input;

/* From 0 to count - 1. */
int64_t choose(layout_input *in, int64_t count);
qc_dtype choose_dtype(layout_input *in);

/* `value`, or one more or less if it is the number that this input makes wrong. */
int64_t maybe_damage(layout_input *in, int64_t value);

/* The tensors last as long as the input. fill and its variants may damage one length. */
qc_tensor allocate_zeros(layout_input *in, qc_tensor tensor);
qc_tensor fill(layout_input *in, qc_tensor tensor);
qc_tensor fill_matrix(layout_input *in, qc_dtype dtype, int64_t rows, int64_t columns);
qc_tensor fill_vector(layout_input *in, qc_dtype dtype, int64_t count);

/* A call with those parameters and tensors of `weights` that the operation takes. */
qc_call call_of(const qc_call *weights, const char *op);
/* Runs that call everywhere, and returns whether it was accepted. */
bool try_op(const qc_call *weights, const char *op);
/* If `weights` unpack, requires that packing the result gives the inputs of `expected`. */
void require_round_trip(const qc_call *weights, const qc_call *expected);

bool run_layout(bool (*layout)(layout_input *in), const uint8_t *data, size_t size);
void seed_layout(const fuzz_target *self, bytes_list *seeds);
void mutate_layout(mutator *self, byte_string *input);

/* `layout` runs one input, and returns whether its layer was valid. */
#define LAYOUT_TARGET(variable, target_name, layout)                                               \
    static bool run_##layout(const fuzz_target *self, const uint8_t *data, size_t size) {          \
        (void)self;                                                                                \
        return run_layout(layout, data, size);                                                     \
    }                                                                                              \
    const fuzz_target variable = {                                                                 \
        .name = (target_name), .run = run_##layout, .seeds = seed_layout, .mutate = mutate_layout}

#endif
