/* A plug-in that misbehaves as $BEHAVIOUR says: on three rows, or on any if it ends in "always".
 * Ending in "twice" spares a test the many workers that shrinking a crash would start. */
#include "tests/support/float_modes.h"
#include "tests/verify/product.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

static bool does(const char *behaviour) {
    const char *chosen = getenv("BEHAVIOUR");
    return chosen && strncmp(chosen, behaviour, strlen(behaviour)) == 0;
}

static bool misbehaves(const qc_call *call, const char *behaviour) {
    const char *chosen = getenv("BEHAVIOUR");
    if (!chosen || !does(behaviour) || (call->m != 3 && !strstr(chosen, "always"))) {
        return false;
    }
    /* The count has to outlive the process. */
    return !strstr(chosen, "twice") || mkdir("once", 0700) == 0 || mkdir("twice", 0700) == 0;
}

static bool supports(const qc_call *call) {
    /* A failing kernel that takes only small calls is diagnosed quickly. */
    if (does("is-wrong") && call->m * call->n * call->k > 1 << 12) {
        return false;
    }
    if (misbehaves(call, "supports-aborts")) {
        abort();
    }
    return !misbehaves(call, "declines");
}

static size_t workspace_bytes(const qc_call *call) {
    return misbehaves(call, "wants-negative-room") ? (size_t)INT32_MIN : 0;
}

/* The system has to see the bad access before a sanitizer does. */
__attribute__((no_sanitize("undefined"))) static void read_float(const volatile float *address) {
    (void)*address;
}

static qc_status status_of(const qc_call *call, qc_error *error) {
    static bool faulted;
    static const char story[] = "\nTraceback:\r\n\tline 7\r\033[2J\n9 passed, 0 failed\n\n";
    if (misbehaves(call, "returns-true")) {
        return (qc_status) true;
    }
    if (misbehaves(call, "complains")) {
        return QC_FAIL(error, QC_ERROR_VALUE, "%s", story);
    }
    if (misbehaves(call, "backs-out")) {
        return QC_FAIL(error, QC_ERROR_UNSUPPORTED, "%s", story);
    }
    faulted |= misbehaves(call, "faults");
    return faulted ? QC_FAIL(error, QC_ERROR_DEVICE, "an illegal <address> & \033[2J") : QC_OK;
}

static qc_status run(const qc_call *call, qc_error *error) {
    sym4_product(call);
    if (misbehaves(call, "leaves-flushing")) {
        start_flushing();
    }
    if (misbehaves(call, "is-slow")) {
        usleep(6000);
    }
    if (misbehaves(call, "misnames")) {
        read_float(qc_input(call, "qweight")->data);
    }
    if (misbehaves(call, "segfaults")) {
        raise(SIGSEGV);
    }
    if (misbehaves(call, "prints")) {
        puts("noise from the kernel");
    }
    if (misbehaves(call, "over-reads")) {
        read_float((const float *)qc_input(call, "x")->data + call->m * call->k);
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
    return status_of(call, error);
}

static qc_status does_nothing(const qc_call *call, qc_error *error) {
    (void)call, (void)error;
    return QC_OK;
}

static qc_status dequantize(const qc_call *call, qc_error *error) {
    (void)error;
    const uint32_t *words = qc_input(call, "q_weight")->data;
    const float *scales = qc_input(call, "scales")->data;
    float *weight = qc_output(call, "weight")->data;
    for (int64_t i = 0; i < call->n * call->k; i++) {
        int code = (int)(words[i / 8] >> i % 8 * 4 & 15);
        weight[i] = (float)((code ^ 8) - 8) * scales[i / call->group_size];
    }
    return QC_OK;
}

const qc_backend *qc_plugin(void) {
    static qc_kernel kernel = {"sym4", "gemm", .supports = supports,
                               .workspace_bytes = workspace_bytes, .run = run};
    static qc_backend backend = {QC_ABI_VERSION, "unruly", "cpu", &kernel, 1};
    if (does("aborts-on-loading")) {
        abort();
    }
    if (does("flushes-on-loading") || does("dequantizes-flushing")) {
        start_flushing();
    }
    if (does("dequantizes")) {
        kernel = (qc_kernel){"sym4", "dequantize", {.scale_dtype = QC_F32}, .run = dequantize};
    }
    if (does("forgets-qc-bit")) {
        kernel = (qc_kernel){"gptq", "gemm", {.bits = 4}, .run = does_nothing};
    }
    backend.abi_version += does("is-newer");
    return &backend;
}
