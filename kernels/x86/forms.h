/* Choosing, from a layer's description, how the x86 kernels hold its codes and its terms. */
#ifndef KERNELS_X86_FORMS_H
#define KERNELS_X86_FORMS_H

#include "kernels/x86/level.h"

/* All but the bounds, the codes and the planes' data. */
repacked_weights choose_storage(const groupwise_kernels *kernels, const layer_layout *layout,
                                int64_t segments);

/* Where a column's code lies among a tile's codes for one value of k. */
bit_place place_in_tile(code_form form, int64_t tile_columns, int64_t column);

#endif
