/* Handling the tensors of a layer in memory. */
#ifndef CHECKPOINT_LAYER_TENSORS_H
#define CHECKPOINT_LAYER_TENSORS_H

#include <quantcheck/checkpoint.h>

/* Allocates the transpose of a matrix of floats. Without data, it gives only the shape. */
qc_status tensor_transpose(const qc_tensor *from, qc_tensor *to, qc_error *error);

/* The index of the first NaN or infinity in a tensor of floats; -1 if it has none, or no data. */
int64_t first_not_finite(const qc_tensor *tensor);

static inline bool has_one_value(const qc_tensor *tensor) {
    return qc_tensor_count(tensor) == 1;
}

/* Gives a tensor to a layer, which will free it, in place of any of that name. */
void layer_adopt(qc_loaded_layer *layer, const char *name, qc_tensor tensor);
/* Gives it all outputs of a call. */
void layer_adopt_outputs(qc_loaded_layer *layer, const qc_call *call);
/* Hands one over to another layer, if it has it. */
void layer_move(qc_loaded_layer *from, qc_loaded_layer *to, const char *name);
/* Converts one of its tensors, if it has it. */
qc_status layer_convert(qc_loaded_layer *layer, const char *name, qc_dtype dtype, qc_error *error);

#endif
