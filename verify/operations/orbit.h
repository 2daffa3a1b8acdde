/* The tensors that OrbitQuant's operations share. */
#ifndef VERIFY_OPERATIONS_ORBIT_H
#define VERIFY_OPERATIONS_ORBIT_H

#include "verify/operations/orbit_packing.h"
#include "verify/operations/values.h"

enum {
    W4A4_BITS = 4,
    W4A4_LEVELS = 1 << W4A4_BITS
};

/* The input "packed". */
void declare_stream(qc_call *call, int64_t count, int32_t bits);
/* `bits`, packed, row_norms and centroids. */
void declare_packed_weight(const check_case *c, qc_call *call);
/* `block`, perm and signs. */
void declare_rotation(const check_case *c, qc_call *call);
/* w_native, row_scale, and bias if the case has one. */
void declare_native_weight(const check_case *c, qc_call *call);
/* Both tables and their scales, and w_int8 if the case has it. */
void declare_int8_tables(const check_case *c, qc_call *call);

void fill_rotation(rng *r, const qc_call *call);

/* Close to the Lloyd-Max codebook for rows of k, which takes seconds to compute. */
float model_centroid(int32_t code, int32_t bits, int64_t k);
/* Either tensor may be absent. */
void fill_codebook(int32_t bits, int64_t k, const qc_tensor *centroids,
                   const qc_tensor *boundaries);

/* Ascending integers from -limit to limit, with uneven gaps and no 0. `count` is even, and at most
 * twice the limit. */
void fill_spread_table(rng *r, int32_t limit, int32_t *values, int32_t count);
/* Writes an i8 table, or an f32 one in multiples of `unit`. */
void store_table(const int32_t *values, float unit, const qc_tensor *table);

/* The weight codes of a product's call, from w_native or packed. */
code_matrix weight_codes(const qc_call *call);
/* Unpacks them into [N, K] bytes. */
void read_weight_codes(const qc_call *call, uint8_t *codes);
/* Those of x, from a_packed. They have no data if x is dense. */
code_matrix activation_codes(const qc_call *call);

/* Whether a checkpoint's layer is rotated, with 4 bits on both sides. */
bool layer_is_w4a4(const qc_loaded_layer *layer);

/* Untidy codes, scales, tables and bias for a product's call: the target's layer's, if it has one.
 * It leaves w_int8 to fill_w_int8. */
qc_status fill_realistic_weight(const target *t, rng *r, const qc_call *call, qc_error *error);
/* If the call has that input, makes it from w_native and w_table. */
void fill_w_int8(const qc_call *call);

/* The 4-bit or wider code of a coordinate of a random unit vector. */
void fill_gaussian_codes(rng *r, const code_matrix *codes);

#endif
