/* The output of a product whose quantizer of x makes a mistake. A wrong scale is no power of two,
 * so the kernel's own roundings then show, and the prediction is a narrow range. */
#include "base/tensor.h"
#include "verify/diagnosis/product.h"
#include "verify/diagnosis/quantized_x.h"

/* What a kernel may do where the mistake leaves it a choice. */
typedef enum kernel_habit {
    AS_THE_MODEL,
    TIES_GO_INWARD,
    TIES_GO_OUTWARD,
    /* A block that seems all zeros gets a scale of 1, not of 0. */
    EMPTY_GETS_SCALE_1,
    HABIT_COUNT
} kernel_habit;

typedef struct quantized_value {
    double under[HABIT_COUNT];
    double slack; /* how far off it may be if the kernel mixes those habits */
    bool seems_empty;
} quantized_value;

/* Many kernels stop at -127. */
static bool is_optional_level(const block_recipe *recipe, float level) {
    return recipe->levels == LEVELS_WHOLE && recipe->lowest == INT8_MIN && level == INT8_MIN;
}

static quantized_value quantize_value(const call_model *s, const block_recipe *recipe,
                                      block_mistake mistake, int64_t m, int64_t k) {
    block_fit fit = fit_block(recipe, s->blocks, &mistake, block_index(recipe, m, k));
    if (mistake.wraps) {
        int64_t own = block_index(&s->recipe, m, k);
        mistake.wraps = fit.step != fit_block(&s->recipe, s->blocks, &no_block_mistake, own).step;
    }
    if (fit.is_empty && mistake.kind != BLOCK_MISHANDLES_ZEROS && model_x(s, m, k) != 0) {
        fit.step = 1;
        float level = block_level(recipe, &mistake, &fit, m, k);
        return (quantized_value){
            {[EMPTY_GETS_SCALE_1] = level}, is_optional_level(recipe, level) + LARGEST_FLOOR, true};
    }
    double unit = fit.scale * fit.tensor_scale;
    float level = block_level(recipe, &mistake, &fit, m, k);
    quantized_value x = {{level * unit, level * unit, level * unit, level * unit}};
    int exponent = 0;
    bool ties_are_open = s->x_facts.ties == TIES_EITHER && mistake.kind != BLOCK_ROUNDS_OTHERWISE;
    if (is_optional_level(recipe, level) && mistake.kind != BLOCK_LACKS_CLAMP) {
        x.slack = fabs(unit);
    } else if (ties_are_open || (s->x_facts.approximate && block_mistake_truncates(&mistake)) ||
               frexpf(fabsf(fit.step), &exponent) != 0.5f) {
        mistake.nudge = -1;
        x.under[TIES_GO_INWARD] = block_level(recipe, &mistake, &fit, m, k) * unit;
        mistake.nudge = 1;
        x.under[TIES_GO_OUTWARD] = block_level(recipe, &mistake, &fit, m, k) * unit;
        x.slack = fmax(fabs(x.under[TIES_GO_OUTWARD] - x.under[TIES_GO_INWARD]), 0);
    }
    return x;
}

typedef struct quantized_sum {
    double under[HABIT_COUNT];
    double slack;     /* as for a value */
    double roundings; /* how far f32 may move it; 0 if the mistake changes no term */
    bool has_empty_block;
} quantized_sum;

static quantized_sum sum_terms(const call_model *s, const block_mistake *mistake, int64_t m,
                               int64_t n, bool may_be_nan) {
    block_recipe recipe = s->recipe;
    if (mistake->kind == BLOCK_HAS_OTHER_LENGTH && mistake->first < recipe.block_columns) {
        recipe.block_columns = mistake->first;
    } else if (mistake->kind == BLOCK_IS_A_ROW) {
        recipe.block_rows = 1;
    }
    const float *weights = model_weight_row(s, n);
    quantized_sum sum = {0};
    double size = 0;
    bool differs = false;
    for (int64_t k = 0; k < s->k; k++) {
        if (weights[k] == 0 && !may_be_nan) {
            continue;
        }
        quantized_value x = quantize_value(s, &recipe, *mistake, m, k);
        for (kernel_habit habit = 0; habit < HABIT_COUNT; habit++) {
            sum.under[habit] += x.under[habit] * weights[k];
        }
        sum.slack += fabs(x.slack * weights[k]);
        sum.has_empty_block |= x.seems_empty;
        size += fabs(x.under[EMPTY_GETS_SCALE_1] * weights[k]);
        differs |= x.under[AS_THE_MODEL] != model_x(s, m, k) || x.slack > 0;
    }
    sum.roundings = differs ? size * F32_ROUNDINGS : 0;
    return sum;
}

static double finished(const call_model *s, const candidate *tried, epilogue e, double sum) {
    e.sum = sum;
    return finish_product(s, tried, &e);
}

double predict_with_quantizer(call_model *s, const candidate *tried, const block_mistake *mistake,
                              const comparison *output, int64_t m, int64_t n) {
    double actual = view_value(&output->actual, m, n);
    double right = view_value(&output->expected, m, n);
    quantized_sum sum = sum_terms(s, mistake, m, n, isnan(actual));
    epilogue e = epilogue_at(s, output->actual.tensor.dtype, m, n);
    if (sum.has_empty_block && isnan(actual)) {
        return actual;
    }
    /* Each habit alone gives a narrower range, and so better evidence, than their mixtures. */
    for (int mixes = false; mixes <= (sum.slack > 0); mixes++) {
        for (kernel_habit habit = 0; habit < HABIT_COUNT; habit++) {
            double reach = sum.roundings + (mixes ? sum.slack : 0);
            double low = finished(s, tried, e, sum.under[habit] - reach);
            double high = finished(s, tried, e, sum.under[habit] + reach);
            if (low <= actual && actual <= high) {
                s->is_vague = low <= right && right <= high;
                return actual;
            }
        }
    }
    return finished(s, tried, e, sum.under[AS_THE_MODEL]);
}
