#ifndef CHECKPOINT_LOAD_H
#define CHECKPOINT_LOAD_H

#include <quantcheck/checkpoint.h>

/* Allocates the transpose of a matrix of floats. Without data, it gives only the shape. */
qc_status tensor_transpose(const qc_tensor *from, qc_tensor *to, qc_error *error);

#endif
