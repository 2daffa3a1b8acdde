/* A case as a safetensors file; docs/diagnosis.md describes it. */
#include "base/status.h"
#include "base/tensor.h"
#include "dispatch/facts.h"
#include "verify/diagnosis/diagnosis.h"
#include "verify/output_file.h"

#include <inttypes.h>
#include <stdlib.h>

#define SAVED_CASE_VERSION "1"

enum {
    MAX_TENSORS = QC_MAX_INPUTS + 3 * QC_MAX_OUTPUTS,
    MAX_METADATA = QC_MAX_PARAMS + CONTRACT_FACT_COUNT + 6,
    TEXT_SIZE = 48
};

typedef struct contents {
    qc_argument tensors[MAX_TENSORS];
    char names[MAX_TENSORS][TEXT_SIZE];
    size_t tensor_count;
    qc_metadata metadata[MAX_METADATA];
    char keys[QC_MAX_PARAMS][TEXT_SIZE], values[QC_MAX_PARAMS][TEXT_SIZE];
    char fact_keys[CONTRACT_FACT_COUNT][TEXT_SIZE];
    fact_text fact_values[CONTRACT_FACT_COUNT];
    size_t metadata_count;
} contents;

/* A slash, since readers take NAME.qweight for part of a layer. */
static void add_tensor(contents *file, const char *prefix, const char *name,
                       const qc_tensor *tensor) {
    if (tensor_present(tensor) && tensor->data) {
        char *full = file->names[file->tensor_count];
        snprintf(full, TEXT_SIZE, "%s/%s", prefix, name);
        file->tensors[file->tensor_count++] = (qc_argument){full, *tensor};
    }
}

static void add_text(contents *file, const char *key, const char *value) {
    file->metadata[file->metadata_count++] = (qc_metadata){key, value};
}

static void add_parameters(contents *file, const qc_call *call) {
    for (int i = 0; i < QC_MAX_PARAMS && call->params[i].name; i++) {
        const qc_param *param = &call->params[i];
        snprintf(file->keys[i], TEXT_SIZE, "param/%s", param->name);
        if (param->kind == QC_PARAM_BOOL) {
            snprintf(file->values[i], TEXT_SIZE, "%s", param->integer ? "true" : "false");
        } else if (param->kind == QC_PARAM_REAL) {
            snprintf(file->values[i], TEXT_SIZE, "%.17g", param->real);
        } else {
            snprintf(file->values[i], TEXT_SIZE, "%" PRId64, param->integer);
        }
        add_text(file, file->keys[i], param->kind == QC_PARAM_TEXT ? param->text : file->values[i]);
    }
}

/* The answer and its bound follow from these. */
static void add_facts(contents *file, const target *t) {
    FOR_EACH_FACT(fact) {
        if (fact_is_declared(fact, &t->contract) &&
            fact_applies(fact, t->format->name, t->suite->op)) {
            size_t i = (size_t)(fact - contract_facts);
            snprintf(file->fact_keys[i], TEXT_SIZE, "contract/%s", fact->name);
            file->fact_values[i] = fact_value_text(fact, &t->contract, SPELL_PLAIN);
            add_text(file, file->fact_keys[i], file->fact_values[i].text);
        }
    }
}

static qc_status write_attempt(const target *t, const attempt *a, const char *path,
                               qc_error *error) {
    const qc_call *call = &a->problem.call;
    contents file = {0};
    char name[CASE_NAME_SIZE];
    /* This comes first: by it, a later run knows a file for a case that it may replace. */
    add_text(&file, "quantcheck_case_version", SAVED_CASE_VERSION);
    add_text(&file, "case", case_name(t, &a->c, name));
    add_text(&file, "quant_format", t->format->name);
    add_text(&file, "op", t->suite->op);
    add_text(&file, "verdict", verdict_name(a->outcome.verdict));
    add_parameters(&file, call);
    add_facts(&file, t);
    for (int i = 0; i < QC_MAX_INPUTS && call->inputs[i].name; i++) {
        add_tensor(&file, "input", call->inputs[i].name, &call->inputs[i].tensor);
    }
    for (int i = 0; i < QC_MAX_OUTPUTS && call->outputs[i].name; i++) {
        add_tensor(&file, "expected", call->outputs[i].name, &a->problem.expected[i]);
        add_tensor(&file, "bound", call->outputs[i].name, &a->problem.bound[i]);
        add_tensor(&file, "actual", call->outputs[i].name, &a->outcome.outputs[i]);
    }
    /* The place was checked before the run, but a file may have appeared there since. */
    char *destination = NULL;
    TRY(saved_case_destination(t->options, path, &destination, error));
    qc_status status = qc_safetensors_write(destination, file.tensors, file.tensor_count,
                                            file.metadata, file.metadata_count, error);
    free(destination);
    return status;
}

qc_status diagnosis_save(const target *t, const check_case *c, verdict seen, const char *path,
                         qc_error *error) {
    attempt a = {.c = *c, .outcome.verdict = seen};
    /* A call that never returned has no output to save. */
    bool returns = seen < VERDICT_DEVICE_FAULT && subject_is_usable(t->subject);
    qc_status status =
        returns ? attempt_run(t, c, &a, error) : problem_build(t, c, &a.problem, error);
    status = status == QC_OK ? write_attempt(t, &a, path, error) : status;
    attempt_free(&a);
    return status;
}
