/* Inputs for the operations that are compared with the reference. */
#ifndef VERIFY_OPERATIONS_VALUES_H
#define VERIFY_OPERATIONS_VALUES_H

#include "verify/operations/layer.h"
#include "verify/random_values.h"

/* Every bit is random, spare ones included. */
void fill_bytes(rng *r, const qc_tensor *tensor);
/* u8 codes of that width. DATA_BAD_CODE makes one too large. */
void fill_codes(rng *r, data_kind kind, int32_t bits, const qc_tensor *codes);
/* Of either sign if `is_signed`. DATA_EDGES adds zeros, subnormals and the largest values. */
float draw_scale(rng *r, data_kind kind, bool is_signed, qc_dtype dtype);
void fill_scales(rng *r, data_kind kind, bool is_signed, const qc_tensor *scales);

/* Fills rows of `row_length`, each cut into groups. */
void fill_groups(rng *r, data_kind kind, const quantizer_grid *grid, int64_t row_length,
                 int64_t group_size, const qc_tensor *weight);

/* The same for one group, without the value that a probe of bad data needs. */
void fill_one_group(rng *r, data_kind kind, const quantizer_grid *grid, const qc_tensor *group);
/* If the kind asks for it: one value that the formats refuse, or a whole `run` of them. */
void add_refused_value(rng *r, data_kind kind, int64_t run, const qc_tensor *tensor);

/* Rows to be normalized. Only if `extreme` may their squares leave f32's range. */
void fill_rows(rng *r, data_kind kind, bool extreme, const qc_tensor *rows);

/* If the call has one: Gaussian, or the target's layer's. */
void fill_realistic_bias(const target *t, rng *r, const qc_call *call);

/* The whole `fill` of an operation that unpacks its input. */
qc_status fill_packed_input(const target *t, const check_case *c, problem *p, qc_error *error);

/* A first, last or random place: where a kernel is likeliest to miss one value. */
int64_t telling_index(rng *r, int64_t count);

#endif
