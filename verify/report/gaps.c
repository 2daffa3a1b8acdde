/* The report's last lines: in plain words, what the run did not cover. */
#include "base/status.h"
#include "verify/plan/plan.h"
#include "verify/report/report.h"

#include <inttypes.h>

__attribute__((format(printf, 2, 3))) static void add_gap(cJSON *gaps, const char *format, ...) {
    qc_error text;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text.message, sizeof text.message, format, arguments);
    va_end(arguments);
    json_append_once(gaps, text.message);
}

static void add_built_in_gaps(cJSON *gaps, const qc_verify_options *options) {
    switch (plan_depth_of(options)) {
    case DEPTH_SELF_TEST:
        add_gap(gaps,
                "Most large shapes: this was the short self-test%s. Name an operation with --op "
                "for its full run.",
                options->quick ? ", and a quick one" : "");
        break;
    case DEPTH_QUICK:
        add_gap(gaps, "Most pairs of sizes, real models' layers, and state or races on large "
                      "layers: this was a quick run, on a dozen layers.");
        break;
    case DEPTH_DEFAULT:
        add_gap(gaps, "Tensors of more than 2^26 elements: a thorough run goes past 2^31.");
        /* fall through */
    case DEPTH_THOROUGH:
        add_gap(gaps,
                "Faults that need three conditions at once, or one particular size. The sizes "
                "come from seed %" PRIu64 "; another seed, or a random one, draws others.",
                options->seed);
    }
}

void gaps_add_run(cJSON *gaps, const qc_verify_options *options) {
    if (options->only_case) {
        add_gap(gaps, "Anything but this one case.");
    } else if (options->checkpoint) {
        add_gap(gaps, "Other shapes than the checkpoint's, the exact probes, and the checks of "
                      "state: a run without a checkpoint has those.");
    } else if (options->shape_count > 0) {
        add_gap(gaps, "Any shape but those that were named.");
    } else {
        add_built_in_gaps(gaps, options);
    }
    if (options->part_count > 0) {
        add_gap(gaps, "The layers of the other parts: this was part %u of %u.", options->part,
                options->part_count);
    }
    if (options->activations) {
        add_gap(gaps, "Other activations than %s.", options->activations);
    }
    if (options->bits || options->dtype || options->group_size || options->act_order) {
        add_gap(gaps, "The widths, types and group sizes that the options left out.");
    }
    if (options->expert_count || options->top_k) {
        add_gap(gaps, "Other numbers of experts, or of slots, than those that were named.");
    }
}

static void append_item(qc_error *list, bool present, const char *item) {
    if (present) {
        error_append(list, "%s%s", *list->message ? ", " : "", item);
    }
}

static void add_contract_gaps(cJSON *gaps, const char *name, const target *t) {
    const qc_contract *contract = target_own_contract(t);
    case_space whole = target_whole_space(t);
    case_space own;
    t->suite->describe_space(t, &own);
    qc_error list = {""};
    append_item(&list, contract->bits && whole.widths & ~contract->bits & ~QC_BIT(0),
                "other widths");
    append_item(&list, contract->dtypes && whole.dtypes & ~contract->dtypes & ~QC_BIT(QC_NONE),
                "other types");
    append_item(&list, contract->group_sizes[0] && whole.has_groups, "other group sizes");
    append_item(&list, t->contract.block_n[0], "other heights of blocks");
    append_item(&list, t->contract.scale_range[0] < t->contract.scale_range[1],
                "scales outside its scale_range");
    append_item(&list, t->contract.scale_spread, "scales farther apart than its scale_spread");
    append_item(&list, t->contract.may_skip, "that x is always quantized");
    append_item(&list, t->contract.approximate, "a correctly rounded division");
    for (int option = 0; t->suite->options && t->suite->options[option]; option++) {
        append_item(&list, whole.tensor_options & ~own.tensor_options & QC_BIT(option),
                    t->suite->options[option]);
    }
    append_item(&list, whole.has_strided_x && !contract->strided, "a strided x");
    append_item(&list, !contract->views, "views");
    append_item(&list, whole.has_m && !contract->batch_invariant, "batch invariance");
    append_item(&list, contract->nondeterministic, "equal bits from equal calls");
    if (*list.message) {
        add_gap(gaps, "What %s does not promise: %s.", name, list.message);
    }
    if (t->contract.accumulate != QC_F32) {
        add_gap(gaps, "Errors in %s that are no larger than those of its declared %s sums.", name,
                qc_dtype_name(t->contract.accumulate));
    }
}

/* A read outside a tensor may leave the result right. Only a guard page shows it then. */
static void add_unguarded_reads(cJSON *gaps, const target *t) {
    const char *remedy = NULL;
    if (strcmp(subject_backend(t->subject)->device, "cpu") != 0) {
        remedy = "compute-sanitizer";
    } else if (!subject_is_isolated(t->subject)) {
        remedy = t->options->python_keywords ? "isolate=True" : "a run as a plug-in";
    }
    if (remedy) {
        add_gap(gaps, "Reads outside a tensor that leave the result right: %s finds those.",
                remedy);
    }
}

void gaps_add_kernel(cJSON *gaps, const kernel_run *run) {
    const target *t = &run->target;
    const qc_verify_options *options = t->options;
    if (t->contract.activations && !options->activations && !options->only_case &&
        !target_own_contract(t)->activations) {
        add_gap(gaps, "Products with other activations than are usual for their format: "
                      "--activations chooses others.");
    }
    if (checks_our_own(options) || options->only_case) {
        return;
    }
    qc_error name;
    qc_describe(&name, "%s.%s", t->format->name, t->suite->op);
    int64_t declined = 0;
    for (size_t i = 0; i < run->result_count; i++) {
        declined += run->results[i].verdict == VERDICT_DECLINED;
    }
    if (declined > 0) {
        add_gap(gaps, "The %" PRId64 " of %zu cases that %s declined.", declined, run->result_count,
                name.message);
    }
    add_contract_gaps(gaps, name.message, t);
    add_unguarded_reads(gaps, t);
    bool has_full_plan = plan_depth_of(options) >= DEPTH_DEFAULT && !options->checkpoint;
    if (has_full_plan && !subject_has_streams(t->subject)) {
        add_gap(gaps,
                "Rare races on large layers: only on a GPU are those called hundreds of times.");
    }
}

void gaps_add_skips(cJSON *gaps, const qc_report *report) {
    if (report->not_tried > 0) {
        add_gap(gaps, "%" PRId64 " case%s, operation%s or backend%s that could not be tried.",
                report->not_tried, report->not_tried == 1 ? "" : "s",
                report->not_tried == 1 ? "" : "s", report->not_tried == 1 ? "" : "s");
    }
}
