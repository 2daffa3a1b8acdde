/* The table of backends and devices. */
#include "base/float_mode.h"
#include "base/status.h"
#include "base/text.h"
#include "dispatch/modules.h"
#include "kernels/blas/blas.h"
#include "kernels/x86/x86.h"

static qc_status open_reference(const qc_backend **backend, qc_error *error) {
    (void)error;
    *backend = qc_reference();
    return QC_OK;
}

static qc_status open_x86(const qc_backend **backend, qc_error *error) {
#ifdef HAVE_X86
    return x86_backend_open(backend, error);
#else
    (void)backend;
    return QC_FAIL(error, QC_ERROR_UNAVAILABLE,
                   "x86 needs an x86-64 processor; the blas backend runs on any");
#endif
}

static qc_status open_cuda(const qc_backend **backend, qc_error *error) {
    const qc_device *device = NULL;
    return module_open("cuda", backend, &device, error);
}

static const struct {
    const char *name;
    qc_status (*open)(const qc_backend **backend, qc_error *error);
} backends[] = {
    {"reference", open_reference},
    {"blas", blas_backend_open},
    {"x86", open_x86},
    {"cuda", open_cuda},
};

const char *qc_backend_name_at(size_t index) {
    return index < LENGTH(backends) ? backends[index].name : NULL;
}

qc_status qc_backend_open(const char *name, const qc_backend **backend, qc_error *error) {
    USE_DEFAULT_FLOAT_MODE();
    for (size_t i = 0; i < LENGTH(backends); i++) {
        if (strcmp(backends[i].name, name) == 0) {
            return backends[i].open(backend, error);
        }
    }
    qc_describe(error, "unknown backend '%s'; the backends are", escaped(name).text);
    for (size_t i = 0; i < LENGTH(backends); i++) {
        error_append(error, "%s %s", i ? "," : "", backends[i].name);
    }
    return QC_ERROR_VALUE;
}

qc_status qc_device_open(const char *name, const qc_device **device, qc_error *error) {
    USE_DEFAULT_FLOAT_MODE();
    if (strcmp(name, "cpu") == 0) {
        *device = qc_host_device();
        return QC_OK;
    }
    if (strcmp(name, "cuda") == 0) {
        const qc_backend *backend = NULL;
        return module_open(name, &backend, device, error);
    }
    return QC_FAIL(error, QC_ERROR_VALUE, "unknown device '%s'; the devices are cpu, cuda",
                   escaped(name).text);
}
