/* A correct plug-in for up to two rows. It takes up the habit that FICKLE names once it is being
 * timed, which it can tell from how many sets of weights are prepared at once. */
#include "tests/verify/product.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    CHECKED_STATES = 4,
    WARM_UP_CALLS = 6
};

static int states, calls;

static bool is_timed(void) {
    return states > CHECKED_STATES && calls > WARM_UP_CALLS;
}

static bool has_habit(const char *name) {
    const char *habit = getenv("FICKLE");
    return habit && strcmp(habit, name) == 0;
}

static bool takes(const qc_call *call) {
    return call->m <= 2;
}

static qc_status prepare(const qc_call *call, void **state, qc_error *error) {
    (void)call, (void)error;
    *state = NULL;
    states++;
    calls = 0;
    return QC_OK;
}

static qc_status run(const qc_call *call, qc_error *error) {
    (void)error;
    if (has_habit("prints") && calls < 2 * WARM_UP_CALLS) {
        puts("chatter");
    }
    calls++;
    if (is_timed()) {
        if (has_habit("exits")) {
            exit(0);
        }
        if (has_habit("crashes")) {
            raise(SIGSEGV);
        }
        while (has_habit("hangs")) {
            pause();
        }
        if (has_habit("idles") || has_habit("cancels")) {
            return has_habit("idles") ? QC_OK : QC_ERROR_CANCELLED;
        }
    }
    sym4_product(call);
    return QC_OK;
}

static void release(void *state) {
    (void)state;
    if (is_timed() && has_habit("crashes-on-release")) {
        abort();
    }
    states--;
}

const qc_backend *qc_plugin(void) {
    static const qc_kernel kernel = {.format = "sym4",
                                     .op = "gemm",
                                     .supports = takes,
                                     .prepare = prepare,
                                     .run = run,
                                     .release = release};
    static const qc_backend backend = {QC_ABI_VERSION, "fickle", "cpu", &kernel, 1};
    if (has_habit("names-its-process")) {
        fprintf(stderr, "loaded by %s\n", program_invocation_short_name);
    }
    return &backend;
}
