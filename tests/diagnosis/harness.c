#include "tests/diagnosis/harness.h"

#include "kernels/blas/blas.h"
#include "verify/kernel_run.h"
#include "verify/plan/plan.h"

#include <stdlib.h>

void copy_outputs(const qc_call *done, const qc_call *given) {
    for (int i = 0; i < QC_MAX_OUTPUTS; i++) {
        const qc_tensor *output = &given->outputs[i].tensor;
        if (output->data) {
            memcpy(output->data, done->outputs[i].tensor.data, qc_tensor_bytes(output));
        }
    }
}

qc_status run_tampered(const qc_call *call, qc_error *error) {
    const tampering *how = call->context;
    const qc_backend *sound = NULL;
    TRY(blas_backend_open(&sound, error));
    qc_call copy = *call;
    qc_tensor inputs[QC_MAX_INPUTS] = {{0}};
    for (int i = 0; i < QC_MAX_INPUTS && call->inputs[i].name; i++) {
        const qc_tensor *input = &call->inputs[i].tensor;
        if (input->data) {
            ck_assert_int_eq(qc_tensor_convert(input, input->dtype, &inputs[i], error), QC_OK);
            copy.inputs[i].tensor = inputs[i];
        }
    }
    if (how->before) {
        how->before(&copy, call);
    }
    copy.threads = 1;
    qc_status status = qc_run(sound, &copy, NULL, error);
    if (status == QC_OK) {
        (how->after ? how->after : copy_outputs)(&copy, call);
        qc_free_outputs(&copy);
    }
    for (int i = 0; i < QC_MAX_INPUTS; i++) {
        qc_tensor_free(&inputs[i]);
    }
    return status;
}

bench *bench_open(qc_kernel kernel) {
    static bench only;
    bench *b = &only;
    qc_error error;
    subject *s = NULL;
    b->most_terms = 1 << 19;
    b->kernel = kernel;
    b->kernel.run = kernel.run ? kernel.run : run_tampered;
    b->backend = (qc_backend){QC_ABI_VERSION, "test", "cpu", &b->kernel, 1};
    b->options = (qc_verify_options){.backend = &b->backend, .seed = test_seed(), .quick = true};
    ASSERT_OK(subject_open(&b->options, &s, &error));
    ck_assert(target_for(s, 0, &b->options, &b->target));
    b->failure = (failure){.target = &b->target, .results = b->results, .budget_seconds = 600};
    return b;
}

verdict bench_run(bench *b) {
    qc_error error;
    case_list list = {0};
    failure *f = &b->failure;
    ASSERT_OK(plan_cases(&b->target, &list, &error));
    ck_assert_uint_le(list.count, LENGTH(b->results));
    for (size_t i = 0; i < list.count && !verdict_is_failure(f->verdict); i++) {
        const check_case *c = &list.cases[i];
        if (max_i64(c->m, 1) * max_i64(c->n, 1) * c->k > b->most_terms ||
            c->scenario == SCENARIO_SOAK || c->scenario >= SCENARIO_STREAM ||
            !case_is_taken(&b->target, c)) {
            continue;
        }
        attempt a;
        ASSERT_OK(attempt_run(&b->target, c, &a, &error));
        b->results[f->result_count++] = (case_result){*c, a.outcome.verdict};
        if (verdict_is_failure(a.outcome.verdict)) {
            f->c = *c;
            f->verdict = a.outcome.verdict;
        }
        attempt_free(&a);
    }
    case_list_free(&list);
    return f->verdict;
}

void bench_close(bench *b) {
    subject_close(b->target.subject);
}

diagnosis bench_diagnose(bench *b) {
    qc_error error;
    diagnosis d;
    ck_assert_msg(verdict_is_failure(bench_run(b)), "%s %s passed", b->kernel.format, b->kernel.op);
    ASSERT_OK(diagnose(&b->failure, &d, &error));
    bench_close(b);
    return d;
}

diagnosis diagnose_kernel(qc_kernel kernel) {
    return bench_diagnose(bench_open(kernel));
}

const char *text_of(const diagnosis *d) {
    static char text[4000];
    FILE *out = fmemopen(text, sizeof text, "w");
    ck_assert_ptr_nonnull(out);
    diagnosis_text(out, d, 0);
    fclose(out);
    return text;
}

const char *pattern_of(const diagnosis *d, const char *id) {
    for (int i = 0; i < d->pattern_count; i++) {
        if (strcmp(d->patterns[i].id, id) == 0) {
            return d->patterns[i].text;
        }
    }
    return "";
}
