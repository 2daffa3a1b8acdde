#include "tests/support/tensors.h"

#include <stdlib.h>

typedef struct kept_block {
    void *data;
    struct kept_block *next;
} kept_block;

static kept_block *volatile kept;

static void keep(void *data) {
    kept_block *block = malloc(sizeof *block);
    ck_assert_ptr_nonnull(block);
    *block = (kept_block){data, kept};
    kept = block;
}

static qc_tensor zeroed(qc_tensor tensor) {
    qc_error error;
    ASSERT_OK(qc_tensor_allocate(&tensor, &error));
    memset(tensor.data, 0, qc_tensor_bytes(&tensor));
    keep(tensor.data);
    return tensor;
}

qc_tensor zero_vector(qc_dtype dtype, int64_t count) {
    return zeroed(vector_view(NULL, dtype, count));
}

qc_tensor zero_matrix(qc_dtype dtype, int64_t rows, int64_t columns) {
    return zeroed(matrix_view(NULL, dtype, rows, columns));
}

qc_tensor fill_gaussian(qc_tensor tensor, rng *generator) {
    for (int64_t i = 0; i < qc_tensor_count(&tensor); i++) {
        tensor_set_float(&tensor, i, rng_gaussian(generator));
    }
    return tensor;
}

qc_tensor fill_integers(qc_tensor tensor, rng *generator, int64_t low, int64_t high) {
    size_t bytes = qc_dtype_bytes(tensor.dtype);
    for (int64_t i = 0; i < qc_tensor_count(&tensor); i++) {
        int64_t value = rng_between(generator, low, high);
        if (is_float_dtype(tensor.dtype)) {
            tensor_set_float(&tensor, i, (float)value);
        } else {
            memcpy((char *)tensor.data + i * bytes, &value, bytes);
        }
    }
    return tensor;
}

void run_on_reference(qc_call *call) {
    qc_error error;
    ASSERT_OK(qc_run(qc_reference(), call, NULL, &error));
    for (int i = 0; i < QC_MAX_OUTPUTS; i++) {
        keep(call->outputs[i].tensor.data);
    }
}

void pass_on(const qc_call *from, qc_call *to, const char *const *names) {
    for (; *names; names++) {
        qc_set_input(to, *names, *qc_output(from, *names));
    }
}

bool tensors_identical(const qc_tensor *a, const qc_tensor *b) {
    return tensor_present(a) && a->dtype == b->dtype && tensor_same_shape(a, b) &&
           memcmp(a->data, b->data, qc_tensor_bytes(a)) == 0;
}
