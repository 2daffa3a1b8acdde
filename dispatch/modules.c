/* Loading shared objects: our device modules, and other people's plug-ins. */
#include "dispatch/modules.h"

#include "base/file.h"
#include "base/float_mode.h"
#include "base/status.h"
#include "base/text.h"
#include "dispatch/contract.h"

#include <dlfcn.h>
#include <libgen.h>
#include <limits.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

static char module_folder[PATH_MAX];

static void locate_modules(void) {
    Dl_info library;
    char path[PATH_MAX];
    if (dladdr(module_folder, &library) && realpath(library.dli_fname, path)) {
        snprintf(module_folder, sizeof module_folder, "%s/quantcheck", dirname(path));
    }
}

char *installed_path(const char *name) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, locate_modules);
    const char *chosen = secure_getenv("QUANTCHECK_MODULE_DIR");
    return path_join(chosen && *chosen ? chosen : module_folder, name);
}

qc_status backend_validate(const qc_backend *backend, qc_error *error) {
    if (!backend) {
        return QC_FAIL(error, QC_ERROR_VALUE,
                       "qc_plugin returned NULL; return a static qc_backend");
    }
    if (backend->abi_version != QC_ABI_VERSION) {
        return QC_FAIL(error, QC_ERROR_UNSUPPORTED,
                       "its interface version is %u, and this quantcheck reads version %d; set "
                       "abi_version to QC_ABI_VERSION and rebuild it against the installed "
                       "<quantcheck/kernel.h>",
                       backend->abi_version, QC_ABI_VERSION);
    }
    if (!backend->name || !backend->device || !backend->kernels || backend->kernel_count == 0) {
        return QC_FAIL(error, QC_ERROR_VALUE,
                       "its qc_backend needs a name, a device (\"cpu\" or \"cuda\"), kernels and a "
                       "kernel_count");
    }
    for (size_t i = 0; i < backend->kernel_count; i++) {
        qc_status status = kernel_validate(&backend->kernels[i], error);
        if (status != QC_OK) {
            error_prefix(error, "kernels[%zu]", i);
            return status;
        }
    }
    return QC_OK;
}

static qc_status read_table(void *library, const qc_backend **backend, qc_error *error) {
    const qc_backend *(*entry)(void) = (const qc_backend *(*)(void))dlsym(library, "qc_plugin");
    if (!entry) {
        return QC_FAIL(error, QC_ERROR_VALUE,
                       "it has no symbol qc_plugin; include <quantcheck/kernel.h> and define "
                       "'const qc_backend *qc_plugin(void)'");
    }
    const qc_backend *table = entry();
    TRY(backend_validate(table, error));
    *backend = table;
    return QC_OK;
}

qc_status plugin_load(const char *path, const qc_backend **backend, bool *links_openmp,
                      qc_error *error) {
    /* Given a bare name, dlopen would search the system's folders. */
    char *file = strchr(path, '/') ? strdup(path) : path_join(".", path);
    if (!file) {
        return OUT_OF_MEMORY(error);
    }
    void *library = dlopen(file, RTLD_NOW | RTLD_LOCAL);
    free(file);
    if (!library) {
        return QC_FAIL(error, QC_ERROR_IO,
                       "cannot load the plug-in: %s; it must be a shared object (cc -shared -fPIC) "
                       "linked with the libraries that it uses",
                       dlerror());
    }
    *links_openmp = dlsym(library, "omp_get_max_threads") != NULL;
    qc_status status = read_table(library, backend, error);
    if (status != QC_OK) {
        error_prefix(error, "cannot use the plug-in %s", escaped(path).text);
    }
    return status;
}

qc_status qc_plugin_open(const char *path, const qc_backend **backend, qc_error *error) {
    USE_DEFAULT_FLOAT_MODE();
    bool links_openmp = false;
    return plugin_load(path, backend, &links_openmp, error);
}

/* The loader then takes these for the module's dependencies of the same names. If one that is
 * needed fails here, the module's own failure says so. */
static void load_chosen_cublas(void) {
    const char *chosen = secure_getenv("QUANTCHECK_CUBLAS");
    char *files = chosen ? strdup(chosen) : NULL;
    for (char *rest = files; rest;) {
        dlopen(strsep(&rest, ":"), RTLD_LAZY | RTLD_LOCAL);
    }
    free(files);
}

static qc_status load_module(const char *path, const char *name, void **library, qc_error *error) {
    if (access(path, F_OK) != 0) {
        return QC_FAIL(
            error, QC_ERROR_UNAVAILABLE,
            "quantcheck was built without %s; build it again where its compiler is on the PATH",
            name);
    }
    load_chosen_cublas();
    *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (*library) {
        return QC_OK;
    }
    const char *reason = dlerror();
    qc_describe(error, "cannot load the %s module: %s", name, reason);
    if (strstr(reason, "libcublasLt")) {
        error_append(error, "; install a PyTorch or a CUDA toolkit of that CUDA version, or set "
                            "QUANTCHECK_CUBLAS to the file's path");
    }
    return QC_ERROR_UNAVAILABLE;
}

qc_status module_open(const char *name, const qc_backend **backend, const qc_device **device,
                      qc_error *error) {
    char file[64];
    snprintf(file, sizeof file, "%s.so", name);
    char *path = installed_path(file);
    void *library = NULL;
    qc_status status = path ? load_module(path, name, &library, error) : OUT_OF_MEMORY(error);
    free(path);
    TRY(status);
    qc_status (*open_device)(const qc_device **, qc_error *) =
        (qc_status(*)(const qc_device **, qc_error *))dlsym(library, "qc_module_device");
    if (!open_device) {
        return QC_FAIL(error, QC_ERROR_UNAVAILABLE,
                       "%s is not one of our modules; reinstall quantcheck", file);
    }
    TRY(open_device(device, error));
    return read_table(library, backend, error);
}
