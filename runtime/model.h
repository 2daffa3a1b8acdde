/* The inside of a model: its tree of modules, and the placements where their layers run. */
#ifndef RUNTIME_MODEL_H
#define RUNTIME_MODEL_H

#include "runtime/layer.h"

#include <quantcheck/policy.h>

typedef struct exllama_scratch {
    qc_array *temp_dq, *temp_state;
} exllama_scratch;

struct model_placement {
    qc_placement settings; /* with every default filled in */
    exllama_scratch scratch;
    exllama_scratch displaced; /* the earlier scratch, until post_init has succeeded */
    pthread_mutex_t scratch_lock;
    model_placement *next;
    char name[];
};

struct qc_module {
    qc_model *model;
    qc_module *parent, *first_child, *last_child, *sibling;
    qc_module *next_in_bucket;
    layer *layer;
    layer *replacement; /* waits for model_commit_replacements */
    qc_tensor tensor;   /* a checkpoint's tensor of this name that belongs to no layer */
    model_placement *placement;
    qc_hook *hook;
    qc_hook *staged_hint;          /* waits for the other layers to accept theirs */
    const qc_stored_layer *stored; /* in the model's source, or NULL */
    char name[];
};

struct qc_model {
    qc_module *root;
    qc_module **buckets; /* by a hash of the dotted name */
    size_t bucket_count, module_count;
    model_placement *placements; /* the first is the default */
    qc_engine *engines;
    qc_checkpoint *source; /* NULL unless it was loaded */
    qc_dtype dtype;
    qc_exllama_tuning tuning;
    int64_t tuning_version;
};

/* Where a module runs, its own and its ancestors' hooks considered. */
typedef struct residence {
    model_placement *placement;
    bool offloaded;
} residence;

#define FOR_EACH_MODULE(module, top)                                                               \
    for (qc_module * (module) = (top); (module); (module) = qc_module_next(module, top))

/* Puts the module's name before the message of a failure, and returns `status`. */
static inline qc_status blame_name(const char *name, qc_status status, qc_error *error) {
    if (status != QC_OK) {
        error_prefix(error, "module \"%s\"", escaped(name).text);
    }
    return status;
}

#define BLAME(module, status, error) blame_name((module)->name, status, error)
#define REFUSE(module, error, status, ...) BLAME(module, QC_FAIL(error, status, __VA_ARGS__), error)

static inline bool module_is(const qc_module *module, const layer_kind *kind) {
    return module->layer && module->layer->kind == kind;
}

/* A NULL name is the default placement. */
qc_status model_find_placement(const qc_model *model, const char *name, model_placement **found,
                               qc_error *error);
/* Finds a module, or adds it and any containers above it. */
qc_status model_reach(qc_model *model, const char *name, qc_module **module, qc_error *error);
/* Adds `made` under a new name; if that fails, frees it. `module` may be NULL. */
qc_status model_attach(qc_model *model, const char *name, layer *made, qc_module **module,
                       qc_error *error);

/* Calls on a whole model first build all that they need beside the old state. These then put it in
 * place if `status` is QC_OK, or else free it, and return `status`. */
qc_status model_commit_replacements(qc_model *model, qc_status status, int64_t *count);
qc_status model_commit_staged(qc_model *model, qc_status status);

static inline void report_count(int64_t *count, int64_t value) {
    if (count) {
        *count = value;
    }
}

residence module_residence(const qc_module *module);
/* Refuses to displace a layer that has released its tensors. */
qc_status check_may_reside(const qc_module *module, residence home, qc_error *error);
/* Frees what the layers under `top` may no longer hold, now that their residence has changed. */
void module_settle(qc_module *top);

bool hook_offloads(const qc_hook *hook);
qc_status hook_copy(const qc_model *model, const qc_hook *hook, qc_hook **copy, qc_error *error);

void engines_free(qc_engine *first);

#endif
