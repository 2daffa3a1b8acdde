#include "fuzz/fuzz.h"

#include "base/file.h"
#include "base/tensor.h"

#ifndef SOURCE_TREE
#define SOURCE_TREE "."
#endif

const fuzz_target *fuzz_target_at(size_t index) {
    static const fuzz_target *const fixed[] = {
        &safetensors_target,    &checkpoint_target,   &gguf_target,        &groupwise_layout_target,
        &rotated_layout_target, &adaln_layout_target, &vector_file_target, &quant_state_target};
    return index < LENGTH(fixed) ? fixed[index] : config_target_at(index - LENGTH(fixed));
}

const fuzz_target *fuzz_target_named(const char *name) {
    for (size_t i = 0; fuzz_target_at(i); i++) {
        if (strcmp(fuzz_target_at(i)->name, name) == 0) {
            return fuzz_target_at(i);
        }
    }
    fprintf(stderr, "no fuzz target is named \"%s\"; the targets are:\n", name);
    for (size_t i = 0; fuzz_target_at(i); i++) {
        fprintf(stderr, "  %s\n", fuzz_target_at(i)->name);
    }
    exit(2);
}

glob_t find_in_source_tree(const char *pattern) {
    const char *tree = getenv("srcdir");
    char *whole = path_join(tree ? tree : SOURCE_TREE, pattern);
    glob_t found;
    REQUIRE(whole, "out of memory");
    if (glob(whole, GLOB_MARK, NULL, &found) != 0) {
        fprintf(stderr, "nothing matches %s; set srcdir to the source tree\n", whole);
        exit(2);
    }
    free(whole);
    return found;
}

void fuzz_target_corpus(const fuzz_target *target, bytes_list *seeds, bytes_list *words) {
    target->seeds(target, seeds);
    for (size_t i = 0; i < seeds->count; i++) {
        collect_words(seeds->items[i], words);
    }
}

void broken(const char *file, int line, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fprintf(stderr, "%s:%d: broken property: ", file, line);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    abort();
}

static void require_same_outputs(const qc_call *expected, const qc_call *actual, const char *who) {
    for (int i = 0; i < QC_MAX_OUTPUTS && expected->outputs[i].name; i++) {
        const qc_tensor *a = &expected->outputs[i].tensor;
        const qc_tensor *b = &actual->outputs[i].tensor;
        if (!tensor_present(a) || memcmp(a->data, b->data, qc_tensor_bytes(a)) == 0) {
            continue;
        }
        for (int64_t at = 0; at < qc_tensor_count(a); at++) {
            REQUIRE(tensor_elements_match(a, b, at), "%s %s on %s: %s[%lld] is %a, not %a",
                    expected->format, expected->op, who, expected->outputs[i].name, (long long)at,
                    tensor_value(b, at), tensor_value(a, at));
        }
    }
}

bool run_everywhere(qc_call *call) {
    static const char *const fast[] = {"blas", "x86"};
    qc_error error = {""};
    call->threads = 1;
    const qc_call unplanned = *call;
    qc_status expected = qc_run(qc_reference(), call, NULL, &error);
    REQUIRE(expected == QC_OK || error.message[0], "%s was refused without a message", call->op);
    const qc_op_info *op = NULL;
    bool exact = qc_op_find(call->format, call->op, &op, NULL) == QC_OK && op->kind == QC_OP_EXACT;
    for (size_t i = 0; i < LENGTH(fast); i++) {
        const qc_backend *backend = NULL;
        if (!op || op->kind == QC_OP_SETUP || qc_backend_open(fast[i], &backend, NULL) != QC_OK) {
            continue;
        }
        qc_call again = unplanned;
        qc_status status = qc_run(backend, &again, NULL, &error);
        REQUIRE(status == expected, "%s %s gives %s on %s, but %s on the reference: %s",
                call->format, call->op, qc_status_name(status), fast[i], qc_status_name(expected),
                error.message);
        if (status == QC_OK && exact) {
            require_same_outputs(call, &again, fast[i]);
        }
        qc_free_outputs(&again);
    }
    return expected == QC_OK;
}
