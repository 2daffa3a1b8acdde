/* A call's tensors in guarded device memory. */
#ifndef VERIFY_SITE_H
#define VERIFY_SITE_H

#include "verify/region.h"

typedef struct site {
    region_set *memory;
    const trial *trial;
    qc_call call; /* pointing into the regions */
    const region *inputs[QC_MAX_INPUTS];
    const region *outputs[QC_MAX_OUTPUTS];
    uint32_t flags[QC_MAX_INPUTS]; /* QC_ARG_... */
    const char
        *gap_written; /* NULL, or an output that is a view and was written between elements */
} site;

/* Sets of inputs. Scratch belongs to neither. */
enum {
    WEIGHTS = 1,
    ACTIVATIONS = 2
};

/* Makes room for `call`. Its weights are those of `weights_from`, if that is not NULL. */
qc_status site_create(site *s, region_set *memory, const trial *t, const qc_call *call,
                      const site *weights_from, qc_error *error);

/* In these two, `source` has the inputs of the site's own call, in host memory. */
qc_status site_load(const site *s, const qc_call *source, int which, qc_error *error);
/* Describes the first input that no longer equals its source, if there is one. */
qc_status site_check(const site *s, const qc_call *source, int which, bool *changed,
                     qc_error *description, qc_error *error);

/* Queues copies from a site of the same shapes. */
qc_status site_copy(const site *to, const site *from, int which, qc_error *error);
qc_status site_poison(const site *s, int which, qc_error *error);
/* Gives the outputs and the scratch inputs what the trial says they hold before a call. */
qc_status site_soil(const site *s, qc_error *error);
/* Copies the outputs to host memory, which it allocates if `outputs` has none. */
qc_status site_fetch(site *s, qc_tensor *outputs, qc_error *error);

/* The call as `prepare` sees it: only the weights have data. */
qc_call site_weights_only(const site *s);

#endif
