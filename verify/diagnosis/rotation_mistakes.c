/* The model of OrbitQuant's norm, rotation and quantizers, and their mistakes. */
#include "base/sizes.h"
#include "base/tensor.h"
#include "reference/orbit.h"
#include "verify/diagnosis/product.h"

enum {
    LACKS_SIGNS = 1,
    SIGNS_BY_SOURCE,
    LACKS_PERMUTATION,
    INVERTS_PERMUTATION,
    LACKS_BOTH,
    LACKS_ROTATION,
    SWAPS_DIRECTION,
    SCALES_OTHERWISE,
    FIXES_BLOCK,
    SKIPS_STAGE,
    SWAPS_BUTTERFLY,
    REORDERS_STEPS,
    LACKS_ROOT,
    TAKES_RMS,
    NORM_LOSES_LAST,
    NORM_LOSES_REMAINDER,
    NORM_STOPS,
    SUMS_NARROWLY,
    NORM_DETOURS,
    INPUT_DETOURS,
    LACKS_DIVISION,
    MISUSES_EPS,
    MULTIPLIES,
    DIVIDES_OTHER_SIDE,
    COUNTS_EQUAL,
    MOVES_CODES_BY_ONE,
    CLAMPS_CODES,
    USES_MIDPOINTS,
    TRUNCATES_OUTPUT,
    LACKS_NORM,
    REORDERS
};

static bool makes(const candidate *tried, int mistake) {
    return tried->table == &rotation_hypotheses && tried->hypothesis->mistake == mistake;
}

/* The candidate's first parameter if it makes this mistake, and otherwise -1. */
static int32_t way_of(const candidate *tried, int mistake) {
    return makes(tried, mistake) ? tried->first : -1;
}

enum {
    SUMS_IN_F32 = NARROW_TYPE_COUNT
};

static const char *const sum_types[] = {
    [NARROW_F16] = "f16", [NARROW_BF16] = "bf16", [SUMS_IN_F32] = "f32"};

typedef enum rounded_in_norm {
    ROUNDS_SUM,
    ROUNDS_SUM_AND_SQUARES,
    ROUNDS_SQUARES
} rounded_in_norm;

static int64_t values_in_norm(const candidate *tried, int64_t k) {
    if (makes(tried, NORM_LOSES_REMAINDER)) {
        return k - k % tried->first;
    }
    if (makes(tried, NORM_STOPS)) {
        return min_i64(k, tried->first);
    }
    return makes(tried, NORM_LOSES_LAST) ? k - 1 : k;
}

static float norm_of(const candidate *tried, const float *row, int64_t k) {
    bool narrow = makes(tried, SUMS_NARROWLY);
    qc_dtype dtype = tried->first == SUMS_IN_F32 ? QC_F32 : narrow_dtype(tried->first);
    rounded_in_norm what = tried->second;
    int64_t count = values_in_norm(tried, k);
    double sum = 0;
    for (int64_t i = 0; i < count; i++) {
        double square = (double)row[i] * row[i];
        sum += narrow && what != ROUNDS_SUM ? round_double(dtype, square) : square;
        sum = narrow && what != ROUNDS_SQUARES ? round_double(dtype, sum) : sum;
    }
    if (makes(tried, LACKS_ROOT)) {
        return (float)sum;
    }
    if (makes(tried, TAKES_RMS)) {
        return (float)sqrt(sum / (double)k);
    }
    if (narrow || !isfinite(sum)) {
        return (float)sqrt(sum);
    }
    float norm = orbit_norm(row, count);
    return makes(tried, NORM_DETOURS) ? (float)detoured(tried->first, norm) : norm;
}

typedef enum hadamard_scale {
    UNSCALED,
    OVER_BLOCK,
    OVER_ROOT_OF_K,
    OVER_POWER_OF_TWO
} hadamard_scale;

static const char *const scalings[] = {[UNSCALED] = "is not scaled",
                                       [OVER_BLOCK] = "is scaled by 1 / block",
                                       [OVER_ROOT_OF_K] = "is scaled by 1 / sqrt(K)",
                                       [OVER_POWER_OF_TWO] =
                                           "is scaled by a power of two near 1 / sqrt(block)"};

static void multiply(float *values, int64_t count, float factor) {
    for (int64_t i = 0; i < count; i++) {
        values[i] *= factor;
    }
}

static void butterflies(const candidate *tried, float *v, int64_t k, int64_t distance) {
    for (int64_t i = 0; i < k; i++) {
        if (!(i & distance)) {
            float difference =
                makes(tried, SWAPS_BUTTERFLY) ? v[i + distance] - v[i] : v[i] - v[i + distance];
            v[i] += v[i + distance];
            v[i + distance] = difference;
        }
    }
}

typedef enum step_order {
    WIDEST_FIRST,
    SCALE_FIRST,
    DIVIDES_BY_ROOT
} step_order;

static const char *const steps[] = {
    [WIDEST_FIRST] = "The butterflies run from the widest down",
    [SCALE_FIRST] = "The scale comes before the butterflies",
    [DIVIDES_BY_ROOT] = "The result is divided by sqrt(block), not multiplied by its reciprocal"};

static void hadamard(const call_model *s, const candidate *tried, float *v) {
    int64_t block = qc_parameter(s->call, "block")->integer;
    if (makes(tried, FIXES_BLOCK)) {
        block = tried->first ? min_i64(tried->first, s->k & -s->k) : s->k & -s->k;
    }
    const float scales[] = {[UNSCALED] = 1,
                            [OVER_BLOCK] = 1 / (float)block,
                            [OVER_ROOT_OF_K] = orbit_rotation_scale(s->k),
                            [OVER_POWER_OF_TWO] = ldexpf(1, -ilogb((double)block) / 2)};
    float scale =
        makes(tried, SCALES_OTHERWISE) ? scales[tried->first] : orbit_rotation_scale(block);
    int32_t step = way_of(tried, REORDERS_STEPS);
    multiply(v, s->k, step == SCALE_FIRST ? scale : 1);
    for (int64_t distance = 1; distance < block; distance *= 2) {
        if (!makes(tried, SKIPS_STAGE) || distance != (tried->first ? tried->first : block / 2)) {
            butterflies(tried, v, s->k, step == WIDEST_FIRST ? block / 2 / distance : distance);
        }
    }
    for (int64_t i = 0; i < s->k && step != SCALE_FIRST; i++) {
        v[i] = step == DIVIDES_BY_ROOT ? v[i] / sqrtf((float)block) : v[i] * scale;
    }
}

/* Moves s->row.values through the permutation and signs, one way or the other. */
static void shuffle_row(call_model *s, const candidate *tried, bool inverse) {
    const int32_t *perm = qc_input(s->call, "perm")->data;
    const int8_t *signs = qc_input(s->call, "signs")->data;
    bool still = makes(tried, LACKS_PERMUTATION) || makes(tried, LACKS_BOTH);
    bool signless = makes(tried, LACKS_SIGNS) || makes(tried, LACKS_BOTH);
    memcpy(s->row.scratch, s->row.values, (size_t)s->k * sizeof(float));
    for (int64_t j = 0; j < s->k; j++) {
        int64_t outer = still ? j : perm[j];
        int64_t inner = j;
        if (makes(tried, INVERTS_PERMUTATION)) {
            outer = j;
            inner = perm[j];
        }
        bool by_source =
            makes(tried, SIGNS_BY_SOURCE) || (makes(tried, INVERTS_PERMUTATION) && tried->first);
        int64_t sign_index = by_source ? outer : inner;
        float sign = signless ? 1 : (float)signs[sign_index];
        s->row.values[inverse ? outer : inner] = s->row.scratch[inverse ? inner : outer] * sign;
    }
}

typedef enum omission {
    OMITS_ROTATION,
    OMITS_HADAMARD
} omission;

static void rotate_row(call_model *s, const candidate *tried, bool inverse) {
    inverse = inverse != makes(tried, SWAPS_DIRECTION);
    bool whole = way_of(tried, LACKS_ROTATION) == OMITS_ROTATION;
    if (!inverse && !whole) {
        shuffle_row(s, tried, false);
    }
    if (!makes(tried, LACKS_ROTATION)) {
        hadamard(s, tried, s->row.values);
    }
    if (inverse && !whole) {
        shuffle_row(s, tried, true);
    }
}

static const char *const omissions[] = {[OMITS_ROTATION] = "Rows are not rotated",
                                        [OMITS_HADAMARD] = "The Hadamard transform is left out"};

typedef enum eps_use {
    EPS_UNUSED,
    EPS_IN_OTHER_ROLE,
    EPS_FIXED,
    EPS_STORED,
    EPS_UNDER_ROOT
} eps_use;

static const char *const eps_uses[] = {[EPS_UNUSED] = "is not used",
                                       [EPS_IN_OTHER_ROLE] =
                                           "is added where it should be a floor, or the reverse",
                                       [EPS_FIXED] = "is taken to be 1e-10",
                                       [EPS_STORED] = "is added to the stored norm too",
                                       [EPS_UNDER_ROOT] = "is added under the root"};

static void divide_row(call_model *s, const candidate *tried, bool is_weight) {
    int32_t use = way_of(tried, MISUSES_EPS);
    float given = use == EPS_FIXED ? 1e-10f : (float)qc_parameter(s->call, "eps")->real;
    float eps = use == EPS_UNUSED ? 0 : given;
    float norm = s->row.norm;
    float divisor = is_weight != (use == EPS_IN_OTHER_ROLE) ? fmaxf(norm, eps) : norm + eps;
    if (use == EPS_UNDER_ROOT) {
        divisor = sqrtf(norm * norm + eps);
    }
    s->row.norm = use == EPS_STORED ? divisor : norm;
    for (int64_t i = 0; i < s->k && !makes(tried, LACKS_DIVISION); i++) {
        float *value = &s->row.values[i];
        *value = makes(tried, MULTIPLIES) ? *value * (1 / divisor) : *value / divisor;
    }
}

enum {
    LOWEST_CODE,
    HIGHEST_CODE
};

static const char *const ends[] = {[LOWEST_CODE] = "lowest", [HIGHEST_CODE] = "highest"};

static uint8_t code_of(const call_model *s, const candidate *tried, const float *boundaries,
                       float value) {
    int32_t code = 0;
    for (int32_t i = 0; i < s->top; i++) {
        bool midpoint = makes(tried, USES_MIDPOINTS) && !model_has(s, SUMS);
        float boundary =
            midpoint ? (float)((s->w_levels[i] + s->w_levels[i + 1]) / 2) : boundaries[i];
        code += boundary < value || (boundary == value && makes(tried, COUNTS_EQUAL));
    }
    code += makes(tried, MOVES_CODES_BY_ONE) ? step_in(tried->first) : 0;
    int32_t low = way_of(tried, CLAMPS_CODES) == LOWEST_CODE;
    int32_t high = s->top - (way_of(tried, CLAMPS_CODES) == HIGHEST_CODE);
    return (uint8_t)max_i64(low, min_i64(code, high));
}

static void quantize_row(call_model *s, const candidate *tried, bool is_weight) {
    const float *boundaries = qc_input(s->call, "boundaries")->data;
    bool rotates_first = is_weight != makes(tried, DIVIDES_OTHER_SIDE);
    if (rotates_first) {
        rotate_row(s, tried, false);
    }
    divide_row(s, tried, is_weight);
    if (!rotates_first) {
        rotate_row(s, tried, false);
    }
    for (int64_t i = 0; i < s->k; i++) {
        s->row.codes[i] = code_of(s, tried, boundaries, s->row.values[i]);
    }
}

void transform_row(call_model *s, const candidate *tried, int64_t row) {
    row_memo *memo = &s->row;
    bool has_x = tensor_present(&s->x.tensor);
    const qc_tensor *rows = has_x ? &s->x.tensor : &s->weights.tensor;
    bool decodes = !has_x && s->weights.packed.bits;
    if (memo->serial == tried->serial && memo->row == row) {
        return;
    }
    memo->serial = tried->serial;
    memo->row = row;
    for (int64_t k = 0; k < s->k; k++) {
        memo->values[k] = decodes
                              ? (float)(model_scale(s, row, 0) * s->w_levels[model_code(s, row, k)])
                              : tensor_float(rows, row * s->k + k);
        memo->values[k] = makes(tried, INPUT_DETOURS)
                              ? (float)detoured(tried->first, memo->values[k])
                              : memo->values[k];
    }
    memo->norm = model_has(s, NORMALIZES) ? norm_of(tried, memo->values, s->k) : 1;
    if (model_has(s, HAS_BOUNDARIES)) {
        quantize_row(s, tried, !has_x);
    } else if (model_has(s, ROTATES)) {
        rotate_row(s, tried, decodes || qc_parameter(s->call, "inverse")->integer);
    }
}

static double predict(call_model *s, const candidate *tried, const comparison *output, int64_t row,
                      int64_t column) {
    const view *v = &output->actual;
    bool is_norm = strstr(output->name, "norms") != NULL;
    if (makes(tried, REORDERS) && !is_norm && !model_has(s, SUMS)) {
        int64_t run = tried->first;
        field_order order = tried->second;
        int64_t index = reordered(order, run, row * s->k + column);
        row = index / s->k;
        column = index % s->k;
        if (row >= (s->m ? s->m : s->n)) {
            return 0;
        }
    }
    transform_row(s, tried, row);
    if (model_has(s, SUMS)) {
        return predict_product(s, tried, output, row, column);
    }
    if (!is_float_dtype(v->tensor.dtype)) {
        return s->row.codes[column];
    }
    float value = is_norm ? s->row.norm : s->row.values[column];
    if (!is_norm && model_has(s, HAS_BOUNDARIES)) {
        value =
            (float)s->w_levels[s->row.codes[column]] * (makes(tried, LACKS_NORM) ? 1 : s->row.norm);
    }
    return makes(tried, TRUNCATES_OUTPUT) ? truncate_to(v->tensor.dtype, value)
                                          : round_float(v->tensor.dtype, value);
}

static const hypothesis table[] = {
    {"signs-missing", "The rotation's signs are not applied.", ROTATES, .mistake = LACKS_SIGNS},
    {"signs-misplaced", "The signs are applied on the wrong side of the permutation.", ROTATES,
     .mistake = SIGNS_BY_SOURCE},
    {"permutation-missing", "The rotation's permutation is not applied.", ROTATES,
     .mistake = LACKS_PERMUTATION},
    {"permutation-missing", "Neither the rotation's permutation nor its signs are applied.",
     ROTATES, .mistake = LACKS_BOTH},
    {"permutation-inverted", "The permutation scatters where it should gather, or the reverse.",
     ROTATES, EITHER, .mistake = INVERTS_PERMUTATION},
    {"rotation-missing", "$1.", ROTATES, NAMED(omissions), .general = true,
     .mistake = LACKS_ROTATION},
    {"rotation-direction", "Rows are rotated the other way.", ROTATES, .general = true,
     .mistake = SWAPS_DIRECTION},
    {"rotation-scale", "The Hadamard transform $1.", ROTATES, NAMED(scalings),
     .mistake = SCALES_OTHERWISE},
    {"rotation-block",
     "The parameter block is ignored for the largest power of two that divides K.", ROTATES,
     .mistake = FIXES_BLOCK},
    {"rotation-block",
     "The block is taken to be $1, or less if K requires.",
     ROTATES,
     {DOUBLING, 2, 4096},
     .mistake = FIXES_BLOCK},
    {"butterflies", "The last stage of butterflies is left out.", ROTATES, .mistake = SKIPS_STAGE},
    {"butterflies",
     "The butterflies at distance $1 are left out.",
     ROTATES,
     {DOUBLING, 1, 4096},
     .mistake = SKIPS_STAGE},
    {"butterflies", "Each butterfly subtracts the wrong way round.", ROTATES,
     .mistake = SWAPS_BUTTERFLY},
    {"rounding-steps", "$1, which rounds differently.", ROTATES, NAMED(steps),
     .mistake = REORDERS_STEPS},
    {"norm-formula", "The norm's square root is not taken.", NORMALIZES, .mistake = LACKS_ROOT},
    {"norm-formula", "The norm is the root of the mean square, not of the sum.", NORMALIZES,
     .mistake = TAKES_RMS},
    {"term-lost", "The norm leaves out the last value.", NORMALIZES, .mistake = NORM_LOSES_LAST},
    {"k-tail-lost",
     "The norm leaves out the last K mod $1 values.",
     NORMALIZES,
     {DOUBLING, 2, 1024},
     .mistake = NORM_LOSES_REMAINDER},
    {"k-tail-lost",
     "The norm leaves out the values from k = $1 on.",
     NORMALIZES,
     {DOUBLING, 32, 8192},
     .general = true,
     .mistake = NORM_STOPS},
    {"narrow-accumulator",
     "The norm's squares, or their sum, are held in $1.",
     NORMALIZES,
     NAMED(sum_types),
     {EACH, ROUNDS_SUM, ROUNDS_SQUARES},
     .mistake = SUMS_NARROWLY},
    {"detour", "The norm is $1 on the way.", NORMALIZES, NAMED(detours), .general = true,
     .mistake = NORM_DETOURS},
    {"detour", "Each value is $1 on the way.", 0, NAMED(detours), .general = true,
     .mistake = INPUT_DETOURS},
    {"not-normalized", "Rows are not divided by their norms.", HAS_BOUNDARIES,
     .mistake = LACKS_DIVISION},
    {"eps", "eps $1.", HAS_BOUNDARIES, NAMED(eps_uses), .mistake = MISUSES_EPS},
    {"reciprocal", "Rows are multiplied by the norm's reciprocal, not divided by the norm.",
     HAS_BOUNDARIES, .mistake = MULTIPLIES},
    {"rounding-steps",
     "Rows are divided by their norms on the other side of the rotation, which rounds differently.",
     HAS_BOUNDARIES, .mistake = DIVIDES_OTHER_SIDE},
    {"boundary-side", "A value on a boundary gets the higher code, not the lower.", HAS_BOUNDARIES,
     .mistake = COUNTS_EQUAL},
    {"boundaries-ignored", "The midpoints of the centroids are used instead of the boundaries.",
     HAS_BOUNDARIES, .mistake = USES_MIDPOINTS},
    {"code-offset", "Every code is one $1.", HAS_BOUNDARIES, NAMED(directions),
     .mistake = MOVES_CODES_BY_ONE},
    {"clamp-range", "The $1 code is never given.", HAS_BOUNDARIES, NAMED(ends), .general = true,
     .mistake = CLAMPS_CODES},
    {"output-truncated", "The result is truncated to the output's type, not rounded to nearest.",
     .mistake = TRUNCATES_OUTPUT},
    {"scale-misapplied", "The dequantized values are not multiplied by the norm.", HAS_BOUNDARIES,
     .mistake = LACKS_NORM},
    {"code-order",
     "Codes are written $1 at a time $2.",
     HAS_BOUNDARIES,
     {DOUBLING, 2, 32},
     NAMED(field_order_names),
     .mistake = REORDERS},
    {0},
};

const hypothesis_table rotation_hypotheses = {ROTATES | NORMALIZES, table, predict};
