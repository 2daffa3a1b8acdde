/* Loading shared objects: our device modules, and other people's plug-ins. */
#include "dispatch/modules.h"

#include "base/file.h"
#include "base/float_mode.h"
#include "base/text.h"
#include "dispatch/formats.h"
#include "formats/format.h"
#include "reference/formats.h"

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

static qc_status validate_contract(const qc_contract *contract, const qc_format_info *format,
                                   qc_error *error) {
    if (contract->bits & ~format->bits) {
        return QC_FAIL(error, QC_ERROR_VALUE,
                       "contract.bits has a width that %s lacks; write QC_BIT(4) for 4 bits",
                       format->name);
    }
    if (contract->dtypes & ~FLOAT_TYPES) {
        return QC_FAIL(error, QC_ERROR_VALUE,
                       "contract.dtypes is not a set of f32, f16 and bf16; write QC_BIT(QC_F16)");
    }
    if ((contract->accumulate && !is_float_dtype(contract->accumulate)) ||
        (contract->scale_dtype && !is_float_dtype(contract->scale_dtype))) {
        return QC_FAIL(error, QC_ERROR_VALUE,
                       "contract.accumulate and scale_dtype must be QC_F32, QC_F16 or QC_BF16");
    }
    if (contract->alignment &&
        (!is_power_of_two(contract->alignment) || contract->alignment > 256)) {
        return QC_FAIL(error, QC_ERROR_VALUE,
                       "contract.alignment is %u; expected a power of two up to 256",
                       contract->alignment);
    }
    if (contract->batch_invariant && contract->nondeterministic) {
        return QC_FAIL(error, QC_ERROR_VALUE,
                       "a kernel that is not deterministic cannot be batch_invariant; declare only "
                       "one of them");
    }
    qc_call rules = {0};
    int index;
    qc_set_text(&rules, "zero_rule",
                contract->zero_rule ? contract->zero_rule : gptq_zero_rules[0]);
    qc_set_text(&rules, "scale_rule",
                contract->scale_rule ? contract->scale_rule : sym4_scale_rules[0]);
    TRY(param_choice(&rules, "zero_rule", gptq_zero_rules, &index, error));
    return param_choice(&rules, "scale_rule", sym4_scale_rules, &index, error);
}

/* Rows of one format may share a contract, so a fact need only apply to some operation of it. */
static qc_status refuse_idle_facts(const qc_contract *contract, const qc_format_info *format,
                                   qc_error *error) {
    const char *idle = NULL;
    if (contract->zero_rule && !format_has_parameter(format->name, NULL, "zero_rule")) {
        idle = "zero_rule";
    } else if (contract->scale_rule && !format_has_parameter(format->name, NULL, "scale_rule")) {
        idle = "scale_rule";
    } else if (contract->act_order == QC_ALWAYS &&
               format_find(format->name)->group_index == NEVER_STORED) {
        idle = "act_order";
    }
    return idle ? QC_FAIL(error, QC_ERROR_VALUE, "%s has no %s; leave it out of the contract",
                          format->name, idle)
                : QC_OK;
}

static qc_status validate_kernel(const qc_kernel *kernel, qc_error *error) {
    const qc_format_info *format = NULL;
    const qc_op_info *op = NULL;
    TRY(qc_format_find(kernel->format, &format, error));
    TRY(qc_op_find(kernel->format, kernel->op, &op, error));
    if (!kernel->run) {
        return QC_FAIL(error, QC_ERROR_VALUE, "run is NULL; point it at the kernel");
    }
    TRY(refuse_idle_facts(&kernel->contract, format, error));
    static const qc_kernel blank;
    if (memcmp(kernel->reserved, blank.reserved, sizeof blank.reserved) != 0 ||
        memcmp(kernel->contract.reserved, blank.contract.reserved,
               sizeof blank.contract.reserved) != 0) {
        return QC_FAIL(error, QC_ERROR_UNSUPPORTED,
                       "it sets a member that this quantcheck does not know; use the release that "
                       "it was built for, or zero the whole qc_kernel and rebuild it");
    }
    return validate_contract(&kernel->contract, format, error);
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
        qc_status status = validate_kernel(&backend->kernels[i], error);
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

static qc_status load_module(const char *path, const char *name, void **library, qc_error *error) {
    if (access(path, F_OK) != 0) {
        return QC_FAIL(
            error, QC_ERROR_UNAVAILABLE,
            "quantcheck was built without %s; build it again where its compiler is on the PATH",
            name);
    }
    *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    return *library ? QC_OK
                    : QC_FAIL(error, QC_ERROR_UNAVAILABLE, "cannot load the %s module: %s", name,
                              dlerror());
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
