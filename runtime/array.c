#include "runtime/array.h"

#include "runtime/tensors.h"

#include <stdlib.h>

identity *identity_retain(identity *self) {
    atomic_fetch_add(&self->references, 1);
    return self;
}

void identity_release(identity *self) {
    if (self && atomic_fetch_sub(&self->references, 1) == 1) {
        free(self);
    }
}

/* Over `shared`, or else over new storage that counts as borrowed. */
static qc_status new_array(const qc_device *device, const qc_tensor *tensor, storage *shared,
                           qc_array **array, qc_error *error) {
    qc_array *made = malloc(sizeof *made);
    identity *own = calloc(1, sizeof *own);
    storage *fresh = shared ? NULL : calloc(1, sizeof *fresh);
    if (!made || !own || (!shared && !fresh)) {
        free(made);
        free(own);
        free(fresh);
        return OUT_OF_MEMORY(error);
    }
    if (fresh) {
        fresh->borrowed = true;
    }
    const qc_device *home = device ? device : qc_host_device();
    *made = (qc_array){*tensor, home, shared ? shared : fresh, identity_retain(own)};
    atomic_fetch_add(&made->storage->references, 1);
    *array = made;
    return QC_OK;
}

qc_status qc_array_create(const qc_device *device, const qc_tensor *like, qc_array **array,
                          qc_error *error) {
    TRY(check_layout("the array", like, error));
    if (!is_contiguous(like)) {
        return QC_FAIL(error, QC_ERROR_SHAPE, "a new array has no row stride; use qc_array_wrap");
    }
    qc_array *made = NULL;
    TRY(new_array(device, like, NULL, &made, error));
    qc_status status =
        made->device->allocate(made->device, qc_tensor_bytes(like), &made->tensor.data, error);
    made->storage->borrowed = status != QC_OK;
    if (status == QC_OK && like->data) {
        status = qc_array_write(made, like->data, error);
    }
    if (status != QC_OK) {
        qc_array_free(made);
        return status;
    }
    *array = made;
    return QC_OK;
}

qc_status qc_array_wrap(const qc_device *device, const qc_tensor *tensor, qc_array **array,
                        qc_error *error) {
    TRY(check_values("the array", tensor, error));
    return new_array(device, tensor, NULL, array, error);
}

qc_status qc_array_reshape(qc_array *base, int32_t rank, const int64_t *shape, qc_array **array,
                           qc_error *error) {
    qc_tensor view = {.data = base->tensor.data, .dtype = base->tensor.dtype, .rank = rank};
    for (int32_t axis = 0; axis < rank && axis < QC_MAX_RANK; axis++) {
        view.shape[axis] = shape[axis];
    }
    TRY(check_layout("the new shape", &view, error));
    if (!is_contiguous(&base->tensor) || qc_tensor_count(&view) != qc_tensor_count(&base->tensor)) {
        return QC_FAIL(error, QC_ERROR_SHAPE,
                       "only a contiguous array can be reshaped, and to as many elements");
    }
    return new_array(base->device, &view, base->storage, array, error);
}

void qc_array_free(qc_array *array) {
    if (!array) {
        return;
    }
    if (atomic_fetch_sub(&array->storage->references, 1) == 1) {
        if (!array->storage->borrowed) {
            array->device->release(array->device, array->tensor.data);
        }
        free(array->storage);
    }
    identity_release(array->identity);
    free(array);
}

const qc_tensor *qc_array_tensor(const qc_array *array) {
    return &array->tensor;
}

void *qc_array_modify(qc_array *array) {
    array->storage->version++;
    return array->tensor.data;
}

qc_status qc_array_write(qc_array *array, const void *values, qc_error *error) {
    qc_array_modify(array);
    TRY(scatter_rows(array->device, NULL, &array->tensor, values, error));
    return array->device->synchronize(array->device, NULL, error);
}

qc_status qc_array_read(const qc_array *array, void *values, qc_error *error) {
    return gather_rows(array->device, NULL, values, &array->tensor, error);
}
