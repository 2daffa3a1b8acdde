/* The scales and minima of a layer that is to be decoded, whose tensors hold random bytes. */
#ifndef VERIFY_OPERATIONS_STORED_SCALES_H
#define VERIFY_OPERATIONS_STORED_SCALES_H

#include "verify/operations/operation.h"

/* Integers keep their random bits. A scale of one byte takes each value in turn that the contract
 * allows. Tensors with no data are left out. */
void fill_stored_scales(rng *r, data_kind kind, const qc_contract *contract,
                        const packed_layer *layer);

/* The formats' own implementations disagree on what these decode to. */
void replace_nan_codes(const packed_layer *layer);

#endif
