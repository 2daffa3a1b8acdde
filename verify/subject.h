/* The code under test, in this process or in a worker, and running one call on it. */
#ifndef VERIFY_SUBJECT_H
#define VERIFY_SUBJECT_H

#include "verify/case.h"

#include <quantcheck/verify.h>

/* Fills outputs, margins and workspaces. It is a NaN in every floating-point type. */
enum {
    POISON_BYTE = 0xff
};

/* One call, with its surroundings. */
typedef struct trial {
    /* Planned, with contiguous inputs in host memory. Its outputs' data is ignored. */
    const qc_call *call;
    /* What runs first in the scenarios from SCENARIO_NEW_WEIGHTS on; else NULL. */
    const qc_call *earlier;
    scenario scenario;
    int32_t calls; /* if not 0, SCENARIO_REPEAT makes this many */
    bool strided;
    view_kind view; /* these two as in check_case */
    char viewed[TENSOR_NAME_SIZE];
    uint64_t seed;          /* for the scenario's own choices */
    uint32_t omitted;       /* QC_BIT(i) gives optional output i NULL data */
    uint8_t output_fill;    /* what the outputs hold beforehand: usually POISON_BYTE */
    uint8_t margin_fill;    /* and the memory around each tensor, and between strided rows */
    uint8_t workspace_fill; /* and the workspace, and scratch inputs */
    uint32_t alignment;
    placement placement;
} trial;

typedef enum verdict {
    VERDICT_PASSED,    /* of a trial: it ran and did no harm. Its outputs are still to be judged */
    VERDICT_DECLINED,  /* by the contract, `supports` or QC_ERROR_UNSUPPORTED */
    VERDICT_NOT_TRIED, /* the checker lacks the memory, or the device the feature */
    /* The rest are failures. */
    VERDICT_WRONG,
    VERDICT_UNREPEATABLE,
    VERDICT_INPUT_CHANGED,
    VERDICT_MARGIN_WRITTEN,
    VERDICT_FLOAT_MODE_CHANGED,
    VERDICT_ERROR, /* the kernel returned one, or set `refused`, which counts as QC_ERROR_VALUE */
    VERDICT_NOT_REFUSED,   /* it accepted data that the format refuses */
    VERDICT_STALE,         /* it gave an earlier call's answer */
    VERDICT_BATCH_VARIANT, /* a row's bits depend on the batch, though it declares otherwise */
    VERDICT_DECLINED_DATA, /* it declined a call like one that it took, but for the data */
    VERDICT_UNTESTED,      /* it declined every case, or a shape that the caller named */
    VERDICT_UNMET,         /* it does not meet one of the caller's requirements */
    VERDICT_DEVICE_FAULT,
    VERDICT_CRASH,
    VERDICT_HANG,
    VERDICT_COUNT
} verdict;

typedef struct outcome {
    verdict verdict;
    qc_status status; /* with VERDICT_ERROR */
    qc_error message; /* unless it passed. Not escaped */
    char path[64];    /* the kernel's name for the code that ran */
    double seconds;
    /* After SCENARIO_BATCH: how many smaller batches ran, and the first M at which a row had other
     * bits, or else 0. */
    int32_t batches;
    int64_t differing_batch;
    /* In host memory, in the order of the call's. Data is NULL unless the call completed. After
     * VERDICT_UNREPEATABLE these are from the first call that differed, and `first_outputs` from
     * the first call of all. */
    qc_tensor outputs[QC_MAX_OUTPUTS];
    qc_tensor first_outputs[QC_MAX_OUTPUTS];
} outcome;

typedef struct subject subject;

/* Reads `backend`, `plugin`, `backend_name`, `device`, `worker_command`, `timeout_seconds`,
 * `threads` and `progress`. */
qc_status subject_open(const qc_verify_options *options, subject **opened, qc_error *error);
/* `s` may be NULL. */
void subject_close(subject *s);

/* Names and contracts. Never call its functions: those of a worker's kernels are NULL. */
const qc_backend *subject_backend(const subject *s);
const char *subject_device_model(const subject *s);
bool subject_has_streams(const subject *s);
bool subject_is_isolated(const subject *s);
/* NULL unless it is isolated. */
struct worker *subject_worker(subject *s);
/* False after a device fault in this process: nothing more may run. */
bool subject_is_usable(const subject *s);

/* Sets the progress that each call, and each wait for a worker, reports. `what` is copied. */
void subject_set_progress(subject *s, int64_t done, int64_t total, const char *what);
/* Reports it now. False if the run is cancelled. */
bool subject_continues(const subject *s);

/* qc_kernel_takes for kernel `row`. A `supports` that crashes takes the call, so that running it
 * finds the crash. */
bool subject_takes(subject *s, size_t row, const qc_call *call);

/* The trial that a contract calls for: plain, poisoned, and least aligned. */
trial trial_for(const qc_call *call, const qc_contract *contract);

/* Prepares, runs and releases kernel `row` in guarded memory. What the kernel does wrong is in
 * `result`; a status other than QC_OK is the checker's own trouble, or a cancellation. `result` is
 * fit for outcome_free either way. */
qc_status subject_run(subject *s, size_t row, const trial *t, outcome *result, qc_error *error);
void outcome_free(outcome *result);

static inline bool verdict_is_failure(verdict value) {
    return value >= VERDICT_WRONG;
}

const char *verdict_name(verdict value);

#endif
