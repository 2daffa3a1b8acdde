/* The output of a product whose quantizer of x makes a mistake. A wrong scale is no power of two,
 * so the kernel's own roundings then show, and the prediction is a narrow range. */
#include "base/tensor.h"
#include "verify/diagnosis/product.h"
#include "verify/diagnosis/quantized_x.h"

typedef struct quantized_value {
    double value;
    double slack; /* how far off it may be, being next to a tie */
} quantized_value;

static quantized_value quantize_value(const call_model *s, const block_recipe *recipe,
                                      block_mistake mistake, int64_t m, int64_t k) {
    block_fit fit = fit_block(recipe, s->blocks, &mistake, block_index(recipe, m, k));
    if (mistake.wraps) {
        int64_t own = block_index(&s->recipe, m, k);
        mistake.wraps = fit.step != fit_block(&s->recipe, s->blocks, &no_block_mistake, own).step;
    }
    float unit = fit.scale * fit.tensor_scale;
    double value = (double)block_level(recipe, &mistake, &fit, m, k) * unit;
    int exponent = 0;
    bool ties_are_open = s->x_facts.ties == TIES_EITHER && mistake.kind != BLOCK_ROUNDS_OTHERWISE;
    if (!ties_are_open && frexpf(fabsf(fit.step), &exponent) == 0.5f) {
        return (quantized_value){value};
    }
    block_mistake lower = mistake;
    block_mistake upper = mistake;
    lower.nudge = -1;
    upper.nudge = 1;
    float spread = block_level(recipe, &upper, &fit, m, k) - block_level(recipe, &lower, &fit, m, k);
    return (quantized_value){value, isnan(spread) ? 0 : fabs((double)spread * unit)};
}

static double finished(const call_model *s, const candidate *tried, epilogue e, double sum) {
    e.sum = sum;
    return finish_product(s, tried, &e);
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
    bool differs = false;
    for (int64_t k = 0; k < s->k; k++) {
        double weight = weights[k];
        if (weight == 0 && !isnan(actual)) {
            continue;
        }
        quantized_value x = quantize_value(s, &recipe, *mistake, m, k);
        sum += x.value * weight;
        slack += fabs(x.slack * weight);
        size += fabs(x.value * weight);
        differs |= fabs(x.value - model_x(s, m, k)) > x.slack;
    }
    epilogue e = epilogue_at(s, output->actual.tensor.dtype, m, n);
    slack += differs || slack > 0 ? size * F32_ROUNDINGS : 0;
    bool is_within =
        finished(s, tried, e, sum - slack) <= actual && actual <= finished(s, tried, e, sum + slack);
    return is_within ? actual : finished(s, tried, e, sum);
}
