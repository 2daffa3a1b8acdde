/* Kernels written to measure the checker: each faulty one has exactly one fault, and each sound one
 * takes a liberty that the contract allows. The checker knows nothing of them. */
#ifndef TESTS_SPECIMENS_SPECIMEN_H
#define TESTS_SPECIMENS_SPECIMEN_H

#include <quantcheck/kernel.h>
#include <stdlib.h>

QC_BEGIN_DECLS

/* What the checker's authors knew of a specimen, which decides what its score proves. */
typedef enum specimen_origin {
    BUILT_WITH, /* written along with the checker */
    TUNED_TO,   /* written apart from the checker, which was then improved with it in view */
    UNSEEN,     /* written likewise, but kept out of view until the checker was done */
    ORIGIN_COUNT
} specimen_origin;

typedef struct specimen {
    const char *name;
    /* The ids of docs/diagnosis.md, between spaces, that are true of the fault. */
    const char *causes;
    const char *patterns;
    qc_kernel kernel;
    bool needs_thorough;
    specimen_origin origin;
    bool only_in_study; /* `make check` has time for another of its kind, and leaves it out */
} specimen;

/* A plug-in of specimens defines these. The arrays end with NULL, and each list with a NULL
 * name. */
QC_API extern const char specimen_device[];
QC_API extern const specimen *const faulty_specimens[];
QC_API extern const specimen *const sound_specimens[];

/* $QUANTCHECK_SPECIMEN_ACTIVATIONS is a word that the kernel declares without quantizing x, as
 * `may_skip` allows. Its fault must not hide behind that. */
static inline const qc_kernel *declared_kernel(const specimen *s) {
    static qc_kernel kernel;
    const char *word = getenv("QUANTCHECK_SPECIMEN_ACTIVATIONS");
    kernel = s->kernel;
    if (word) {
        kernel.contract.activations = word;
        kernel.contract.may_skip = true;
    }
    return &kernel;
}

/* Its table: the one specimen that $QUANTCHECK_SPECIMEN names, or NULL. */
static inline const qc_backend *chosen_specimen(void) {
    static qc_backend backend;
    const char *name = getenv("QUANTCHECK_SPECIMEN");
    for (int sound = 0; name && sound < 2; sound++) {
        for (const specimen *const *list = sound ? sound_specimens : faulty_specimens; *list;
             list++) {
            for (const specimen *s = *list; s->name; s++) {
                if (strcmp(s->name, name) == 0) {
                    const qc_backend table = {QC_ABI_VERSION, s->name, specimen_device,
                                              declared_kernel(s), 1};
                    backend = table;
                    return &backend;
                }
            }
        }
    }
    return NULL;
}

QC_END_DECLS
#endif
