/* What a kernel's own quantizer makes of single values of x, where it has to round them. */
#include "base/status.h"
#include "verify/diagnosis/observed_run.h"
#include "verify/diagnosis/quantized_x.h"
#include "verify/diagnosis/readout.h"
#include "verify/diagnosis/steps.h"

enum {
    SEEDS = 2,
    MAX_EXAMPLES = 4
};

static bool reads_x_back(const diagnosis_run *run, const check_case *c) {
    return c->probe == probe_named(run, "rounding") || c->probe == probe_named(run, "clamp") ||
           c->probe == probe_named(run, "scale");
}

static bool takes_codes_rightly(diagnosis_run *run, check_case c) {
    static const char *const probes[] = {"sparse-w", "pins"};
    for (size_t i = 0; i < LENGTH(probes); i++) {
        c.probe = probe_named(run, probes[i]);
        if (case_is_taken(run->target, &c) &&
            diagnosis_run_ask_often(run, &c, SEEDS) != ANSWER_PASSES) {
            return false;
        }
    }
    return true;
}

/* False unless the output has a single weight. */
static bool add_example(const observed_run *e, const checked_element *at, message *text) {
    const call_model *s = &e->model;
    int64_t k = input_of_only_weight(s, at->column);
    if (k < 0) {
        return false;
    }
    x_parts x = x_parts_at(s, at->row, k);
    double step = x.scale * x.tensor_scale;
    double bias = epilogue_at(s, QC_F32, at->row, at->column).bias;
    double y = view_value(&e->outputs[0].actual, at->row, at->column);
    append_message(text, "%s%.6g becomes %.6g, not %.6g", *text->text ? "; " : "",
                   view_value(&s->x, at->row, k) / step,
                   (y - bias) / model_weight_row(s, at->column)[k] / step, x.level - x.zero);
    return true;
}

void find_read_back_pattern(diagnosis_run *run, const check_case *large) {
    if (!reads_x_back(run, large) || !takes_codes_rightly(run, *large)) {
        return;
    }
    observed_run *e = observed_run_make(run, large);
    message examples = {0};
    int count = 0;
    for (size_t i = 0; e && model_has(&e->model, QUANTIZES_X) && i < e->element_count &&
                       e->elements[i].wrong && count < MAX_EXAMPLES;
         i++) {
        count += add_example(e, &e->elements[i], &examples);
    }
    if (count > 0) {
        add_pattern(run, "x-misquantized",
                    "Values of x that are whole codes come through right, so the fault is in the "
                    "quantizer. In steps of the right scale, %s.",
                    examples.text);
    }
    observed_run_free(e);
}
