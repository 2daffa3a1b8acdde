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

static const char *const sum_types[] = {"f16", "bf16", "f32"};

static float norm_of(const candidate *tried, const float *row, int64_t k) {
    static const qc_dtype dtypes[] = {QC_F16, QC_BF16, QC_F32};
    int64_t count = makes(tried, NORM_LOSES_LAST)        ? k - 1
                    : makes(tried, NORM_LOSES_REMAINDER) ? k - k % tried->first
                    : makes(tried, NORM_STOPS)           ? min_i64(k, tried->first)
                                                         : k;
    double sum = 0;
    for (int64_t i = 0; i < count; i++) {
        double square = (double)row[i] * row[i];
        bool narrow = makes(tried, SUMS_NARROWLY);
        sum += narrow && tried->second ? round_double(dtypes[tried->first], square) : square;
        sum = narrow && tried->second < 2 ? round_double(dtypes[tried->first], sum) : sum;
    }
    if (makes(tried, LACKS_ROOT) || makes(tried, TAKES_RMS) || makes(tried, SUMS_NARROWLY) ||
        !isfinite(sum)) {
        return (float)(makes(tried, LACKS_ROOT)
                           ? sum
                           : sqrt(makes(tried, TAKES_RMS) ? sum / (double)k : sum));
    }
    float norm = orbit_norm(row, count);
    return makes(tried, NORM_DETOURS) ? (float)detoured(tried->first, norm) : norm;
}

static const char *const scalings[] = {"is not scaled", "is scaled by 1 / block",
                                       "is scaled by 1 / sqrt(K)",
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

static const char *const steps[] = {
    "The butterflies run from the widest down", "The scale comes before the butterflies",
    "The result is divided by sqrt(block), not multiplied by its reciprocal"};

static void hadamard(const call_model *s, const candidate *tried, float *v) {
    int64_t block = qc_parameter(s->call, "block")->integer;
    if (makes(tried, FIXES_BLOCK)) {
        block = tried->first ? min_i64(tried->first, s->k & -s->k) : s->k & -s->k;
    }
    const float scales[] = {1, 1 / (float)block, orbit_rotation_scale(s->k),
                            ldexpf(1, -ilogb((double)block) / 2)};
    float scale =
        makes(tried, SCALES_OTHERWISE) ? scales[tried->first] : orbit_rotation_scale(block);
    int step = makes(tried, REORDERS_STEPS) ? tried->first : -1;
    multiply(v, s->k, step == 1 ? scale : 1);
    for (int64_t distance = 1; distance < block; distance *= 2) {
        if (!makes(tried, SKIPS_STAGE) || distance != (tried->first ? tried->first : block / 2)) {
            butterflies(tried, v, s->k, step == 0 ? block / 2 / distance : distance);
        }
    }
    for (int64_t i = 0; i < s->k && step != 1; i++) {
        v[i] = step == 2 ? v[i] / sqrtf((float)block) : v[i] * scale;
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
        float sign = signless ? 1 : (float)signs[by_source ? outer : inner];
        s->row.values[inverse ? outer : inner] = s->row.scratch[inverse ? inner : outer] * sign;
    }
}

static void rotate_row(call_model *s, const candidate *tried, bool inverse) {
    inverse = inverse != makes(tried, SWAPS_DIRECTION);
    bool whole = makes(tried, LACKS_ROTATION) && tried->first == 0;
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

static const char *const omissions[] = {"Rows are not rotated",
                                        "The Hadamard transform is left out"};
static const char *const eps_uses[] = {
    "is not used", "is added where it should be a floor, or the reverse", "is taken to be 1e-10",
    "is added to the stored norm too", "is added under the root"};

static void divide_row(call_model *s, const candidate *tried, bool is_weight) {
    int use = makes(tried, MISUSES_EPS) ? tried->first : -1;
    float given = use == 2 ? 1e-10f : (float)qc_parameter(s->call, "eps")->real;
    float eps = use == 0 ? 0 : given;
    float norm = s->row.norm;
    float divisor = use == 4                  ? sqrtf(norm * norm + eps)
                    : is_weight != (use == 1) ? fmaxf(norm, eps)
                                              : norm + eps;
    s->row.norm = use == 3 ? divisor : norm;
    for (int64_t i = 0; i < s->k && !makes(tried, LACKS_DIVISION); i++) {
        float *value = &s->row.values[i];
        *value = makes(tried, MULTIPLIES) ? *value * (1 / divisor) : *value / divisor;
    }
}

static uint8_t code_of(const call_model *s, const candidate *tried, const float *boundaries,
                       float value) {
    int32_t code = 0;
    for (int32_t i = 0; i < s->top; i++) {
        bool midpoint = makes(tried, USES_MIDPOINTS) && !model_has(s, SUMS);
        float boundary =
            midpoint ? (float)((s->w_levels[i] + s->w_levels[i + 1]) / 2) : boundaries[i];
        code += boundary < value || (boundary == value && makes(tried, COUNTS_EQUAL));
    }
    code += makes(tried, MOVES_CODES_BY_ONE) ? 2 * tried->first - 1 : 0;
    int32_t low = makes(tried, CLAMPS_CODES) && !tried->first;
    int32_t high = s->top - (makes(tried, CLAMPS_CODES) && tried->first);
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
    bool decodes = !has_x && s->weights.codes.bits;
    if (memo->serial == tried->serial && memo->row == row) {
        return;
    }
    memo->serial = tried->serial;
    memo->row = row;
    for (int64_t k = 0; k < s->k; k++) {
        memo->values[k] =
            decodes ? (float)(model_scale(s, row, 0) * s->w_levels[model_code(s, row, k)])
                    : tensor_float(has_x ? &s->x.tensor : &s->weights.tensor, row * s->k + k);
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
        code_matrix layout = {NULL, s->m ? s->m : s->n, s->k, .packing = PACKED_FLAT};
        reorder_place(&layout, tried->second, tried->first, &row, &column);
        if (row < 0 || column < 0 || row >= layout.rows) {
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

static const char *const ends[] = {"lowest", "highest"};

static const hypothesis table[] = {
    {"signs-missing", "The rotation's signs are not applied.", ROTATES, .mistake = LACKS_SIGNS},
    {"signs-misplaced", "The signs are applied on the wrong side of the permutation.", ROTATES,
     .mistake = SIGNS_BY_SOURCE},
    {"permutation-missing", "The rotation's permutation is not applied.", ROTATES,
     .mistake = LACKS_PERMUTATION},
    {"permutation-missing", "Neither the rotation's permutation nor its signs are applied.",
     ROTATES, .mistake = LACKS_BOTH},
    {"permutation-inverted",
     "The permutation scatters where it should gather, or the reverse.",
     ROTATES,
     {EACH, 0, 1},
     .mistake = INVERTS_PERMUTATION},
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
     {EACH, 0, 2},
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
     NAMED(code_order_names),
     .mistake = REORDERS},
    {0},
};

const hypothesis_table rotation_hypotheses = {ROTATES | NORMALIZES, table, predict};
