/* Device memory that is allocated piece by piece and released together. */
#ifndef DISPATCH_STAGING_H
#define DISPATCH_STAGING_H

#include <quantcheck/ops.h>

typedef struct staging {
    const qc_device *device;
    void *blocks[QC_MAX_INPUTS + QC_MAX_OUTPUTS + 2]; /* and a workspace, and a flag */
    int block_count;
} staging;

/* Starts on `device` or, if that is NULL, on the one that the backend names. */
qc_status staging_begin(staging *memory, const qc_backend *backend, const qc_device *device,
                        qc_error *error);
qc_status staging_allocate(staging *memory, size_t bytes, void **block, qc_error *error);
/* Points a host tensor at a contiguous copy of itself on the device. */
qc_status staging_upload(staging *memory, qc_tensor *tensor, qc_error *error);
/* The same, unless the kernel can read the tensor where it is. */
qc_status staging_present(staging *memory, const qc_kernel *kernel, qc_tensor *tensor,
                          qc_error *error);
void staging_release(staging *memory);

/* False if its contract restricts the zero points or act-order, or asks for unpacked codes. */
bool kernel_takes_any_data(const qc_kernel *kernel);
bool kernel_aligned(const qc_kernel *kernel, const qc_tensor *tensor);
qc_route kernel_route(const qc_backend *backend, const qc_kernel *kernel, const qc_call *call);
size_t kernel_workspace_bytes(const qc_kernel *kernel, const qc_call *call);
/* Runs a placed call, unless all of its outputs are empty. */
qc_status kernel_launch(const qc_kernel *kernel, const qc_call *call, qc_error *error);

/* Refuses a tensor that has elements and no data. */
qc_status require_data(const qc_argument *argument, qc_error *error);

#endif
