/* A plug-in that misbehaves as $BEHAVIOUR says: on three rows, or on any if it ends in "always". */
#include "tests/verify/product.h"

#include <stdlib.h>
#include <unistd.h>

static bool does(const char *behaviour) {
    const char *chosen = getenv("BEHAVIOUR");
    return chosen && strncmp(chosen, behaviour, strlen(behaviour)) == 0;
}

static bool misbehaves(const qc_call *call, const char *behaviour) {
    const char *chosen = getenv("BEHAVIOUR");
    return chosen && does(behaviour) && (call->m == 3 || strstr(chosen, "always"));
}

static bool supports(const qc_call *call) {
    if (misbehaves(call, "supports-aborts")) {
        abort();
    }
    return !misbehaves(call, "declines");
}

static qc_status run(const qc_call *call, qc_error *error) {
    static bool faulted;
    sym4_product(call);
    if (misbehaves(call, "prints")) {
        puts("noise from the kernel");
    }
    if (misbehaves(call, "over-reads")) {
        (void)((const volatile float *)qc_input(call, "x")->data)[call->m * call->k];
    }
    if (misbehaves(call, "exits")) {
        _exit(0);
    }
    if (misbehaves(call, "hangs")) {
        fclose(fopen("hanging", "w"));
        pause();
    }
    if (misbehaves(call, "is-wrong")) {
        ((float *)qc_output(call, "y")->data)[call->m * call->n - 1] += 1;
    }
    faulted |= misbehaves(call, "faults");
    return faulted ? QC_FAIL(error, QC_ERROR_DEVICE, "an illegal <address> & \033[2J") : QC_OK;
}

const qc_backend *qc_plugin(void) {
    static const qc_kernel kernel = {"sym4", "gemm", .supports = supports, .run = run};
    static qc_backend backend = {QC_ABI_VERSION, "unruly", "cpu", &kernel, 1};
    if (does("aborts-on-loading")) {
        abort();
    }
    backend.abi_version += does("is-newer");
    return &backend;
}
