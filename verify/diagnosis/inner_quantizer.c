/* The output of a product whose quantizer of x makes a mistake. A wrong scale is no power of two,
 * so the kernel's own roundings then show, and the prediction is a narrow range. */
#include "base/tensor.h"
#include "verify/diagnosis/product.h"
#include "verify/diagnosis/quantized_x.h"

typedef struct quantized_value {
    double value;
    double slack; /* how far off it may be, being next to a tie */
    /* If the mistake makes its block seem all zeros, a kernel may divide by 0 or by 1 there. */
    bool seems_empty;
    double with_scale_of_1;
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
        return (quantized_value){0, is_optional_level(recipe, level), true, level};
    }
    float unit = fit.scale * fit.tensor_scale;
    float level = block_level(recipe, &mistake, &fit, m, k);
    double value = (double)level * unit;
    if (is_optional_level(recipe, level) && mistake.kind != BLOCK_LACKS_CLAMP) {
        return (quantized_value){value, fabsf(unit)};
    }
    int exponent = 0;
    bool ties_are_open = s->x_facts.ties == TIES_EITHER && mistake.kind != BLOCK_ROUNDS_OTHERWISE;
    if (!ties_are_open && frexpf(fabsf(fit.step), &exponent) == 0.5f) {
        return (quantized_value){value};
    }
    block_mistake lower = mistake;
    block_mistake upper = mistake;
    lower.nudge = -1;
    upper.nudge = 1;
    float spread =
        block_level(recipe, &upper, &fit, m, k) - block_level(recipe, &lower, &fit, m, k);
    return (quantized_value){value, isnan(spread) ? 0 : fabs((double)spread * unit)};
}

static double finished(const call_model *s, const candidate *tried, epilogue e, double sum) {
    e.sum = sum;
    return finish_product(s, tried, &e);
}

static bool may_give(const call_model *s, const candidate *tried, const epilogue *e, double sum,
                     double slack, double actual) {
    return finished(s, tried, *e, sum - slack) <= actual &&
           actual <= finished(s, tried, *e, sum + slack);
}

double predict_with_quantizer(call_model *s, const candidate *tried, const block_mistake *mistake,
                              const comparison *output, int64_t m, int64_t n) {
    block_recipe recipe = s->recipe;
    if (mistake->kind == BLOCK_HAS_OTHER_LENGTH && mistake->first < recipe.block_columns) {
        recipe.block_columns = mistake->first;
    } else if (mistake->kind == BLOCK_IS_A_ROW) {
        recipe.block_rows = 1;
    }
    double actual = view_value(&output->actual, m, n);
    const float *weights = model_weight_row(s, n);
    double sum = 0;
    double slack = 0;
    double size = 0;
    double of_empty_blocks = 0;
    bool has_empty_block = false;
    bool differs = false;
    for (int64_t k = 0; k < s->k; k++) {
        double weight = weights[k];
        if (weight == 0 && !isnan(actual)) {
            continue;
        }
        quantized_value x = quantize_value(s, &recipe, *mistake, m, k);
        sum += x.value * weight;
        slack += fabs(x.slack * weight);
        of_empty_blocks += x.with_scale_of_1 * weight;
        has_empty_block |= x.seems_empty;
        size += fabs((x.value + x.with_scale_of_1) * weight);
        /* A range around a value that has hardly moved would fit any error of one step. */
        differs |= fabs(x.value - model_x(s, m, k)) > x.slack + 4 * F32_ROUNDINGS * fabs(x.value);
    }
    epilogue e = epilogue_at(s, output->actual.tensor.dtype, m, n);
    slack += differs || slack > 0 ? size * F32_ROUNDINGS : 0;
    bool is_within =
        may_give(s, tried, &e, sum, slack, actual) ||
        (has_empty_block &&
         (isnan(actual) || may_give(s, tried, &e, sum + of_empty_blocks, slack, actual)));
    s->is_vague =
        slack > 0 && may_give(s, tried, &e, sum, slack, view_value(&output->expected, m, n));
    return is_within ? actual : finished(s, tried, e, sum);
}
