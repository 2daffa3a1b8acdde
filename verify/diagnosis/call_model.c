#include "verify/diagnosis/call_model.h"

#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "reference/gptq.h"

#include <stdlib.h>

/* In the order of gptq_zero_rule. */
const char *const zero_rule_names[4] = {"v1_wrap", "v1_add", "v1_word", "v2"};

/* An input's name tells what the operation is made of. */
static const struct {
    const char *input;
    uint32_t traits;
} traits_of_inputs[] = {
    {"q_weight", MOVES_CODES | HAS_SIGNED_CODES},
    {"qweight", MOVES_CODES},
    {"W_q_packed", MOVES_CODES},
    {"packed", MOVES_CODES},
    {"w_native", MOVES_CODES},
    {"q", MOVES_CODES},
    {"codes", MOVES_CODES},
    {"qzeros", HAS_ZEROS | HAS_ZERO_FIELDS},
    {"zeros", HAS_ZEROS},
    {"scales", DECODES | HAS_GROUPS},
    {"zero", DECODES | HAS_GROUPS | HAS_ZEROS | HAS_FLAT_GROUPS},
    {"g_idx", HAS_G_IDX},
    {"row_norms", DECODES | HAS_TABLE},
    {"w_table", DECODES | HAS_TABLE},
    {"w_centroids", DECODES | HAS_TABLE | HAS_TWO_TABLES},
    {"a_table", HAS_TWO_TABLES | HAS_INTEGER_SUM},
    {"bias", HAS_BIAS},
    {"perm", ROTATES},
    {"boundaries", HAS_BOUNDARIES | NORMALIZES},
};

static bool has_input(const qc_call *call, const char *name) {
    return tensor_present(qc_input(call, name));
}

static bool has_output(const qc_call *call, const char *name) {
    return tensor_present(qc_output(call, name));
}

static uint32_t traits_of(const qc_call *call) {
    uint32_t traits = 0;
    for (size_t i = 0; i < LENGTH(traits_of_inputs); i++) {
        traits |= has_input(call, traits_of_inputs[i].input) ? traits_of_inputs[i].traits : 0;
    }
    if (has_output(call, "y") && call->n) {
        traits |= SUMS | DECODES | (traits & HAS_TWO_TABLES ? 0 : HAS_DENSE_X);
    } else if (traits & DECODES) {
        /* A weight in the original basis is left to the model of rotations. */
        traits = traits & ROTATES ? ROTATES | HAS_TABLE : traits | OUTPUTS_WEIGHTS;
    } else if (has_input(call, "weight") && !(traits & ROTATES)) {
        traits |= FITS_GROUPS;
    } else if (strcmp(call->op, "pack") == 0) {
        traits |= PACKS | (traits & HAS_ZEROS ? HAS_ZERO_FIELDS : 0);
    }
    return has_output(call, "x_map") ? SORTS | HAS_G_IDX
                                     : traits | (has_output(call, "norms") ? NORMALIZES : 0);
}

/* The first of the names, which end in NULL, that the call has as an input. */
static view first_input(const qc_call *call, const char *const *names) {
    while (names[1] && !has_input(call, names[0])) {
        names++;
    }
    return input_view(call, names[0]);
}

#define FIRST_INPUT(call, ...) first_input(call, (const char *const[]){__VA_ARGS__, NULL})

static void read_levels(const view *table, double *levels) {
    for (int64_t i = 0; i < table->rows * table->columns; i++) {
        levels[i] = tensor_value(&table->tensor, i);
    }
}

static void read_tables(const qc_call *call, call_model *s) {
    view a_table = FIRST_INPUT(call, "a_table", "a_centroids");
    view w_table = FIRST_INPUT(call, "w_table", "w_centroids", "centroids");
    read_levels(&a_table, s->a_levels);
    read_levels(&w_table, s->w_levels);
    s->a_scale = has_input(call, "a_scale") ? tensor_value(qc_input(call, "a_scale"), 0) : 1;
    s->w_scale = has_input(call, "w_scale") ? tensor_value(qc_input(call, "w_scale"), 0) : 1;
}

static void sort_by_group(call_model *s, int32_t *next) {
    for (int64_t k = 0; k < s->k; k++) {
        next[s->g_idx[k] + 1]++;
    }
    for (int64_t group = 0; group < s->groups; group++) {
        next[group + 1] += next[group];
    }
    for (int64_t k = 0; k < s->k; k++) {
        s->rank[k] = next[s->g_idx[k]]++;
        s->order[s->rank[k]] = (int32_t)k;
    }
}

static bool allocate(call_model *s) {
    size_t k = (size_t)s->k;
    if (s->traits & (ROTATES | NORMALIZES)) {
        s->row.values = calloc(k, 2 * sizeof(float) + 1);
        if (!s->row.values) {
            return false;
        }
        s->row.scratch = s->row.values + k;
        s->row.codes = (uint8_t *)(s->row.scratch + k);
    }
    if (s->g_idx) {
        s->order = calloc(2 * k + (size_t)s->groups + 1, sizeof *s->order);
        if (!s->order) {
            return false;
        }
        s->rank = s->order + k;
        sort_by_group(s, s->rank + k);
    }
    return true;
}

static qc_dtype weight_dtype_of(const call_model *s) {
    if (model_has(s, HAS_SIGNED_CODES)) {
        return QC_F32;
    }
    if (model_has(s, HAS_ZERO_FIELDS | DECODES)) {
        return s->scales.tensor.dtype;
    }
    return tensor_present(&s->scales.tensor) ? s->call->dtype : QC_F64;
}

bool model_open(const qc_call *call, call_model *s) {
    *s = (call_model){.call = call,
                      .traits = traits_of(call),
                      .m = call->m,
                      .n = call->n,
                      .k = call->k,
                      .bits = call->bits,
                      .top = (1 << call->bits) - 1,
                      .x = FIRST_INPUT(call, "a_packed", "x"),
                      .weights = FIRST_INPUT(call, "q_weight", "qweight", "W_q_packed", "packed",
                                             "w_native", "q", "codes", "weight"),
                      .scales = FIRST_INPUT(call, "scales", "scale", "row_norms"),
                      .zeros = FIRST_INPUT(call, "qzeros", "zero", "zeros"),
                      .row_scale = input_view(call, "row_scale"),
                      .token_norms = input_view(call, "token_norms"),
                      .bias = input_view(call, "bias"),
                      .group_size = max_i64(call->group_size, 1),
                      .g_idx = qc_input(call, "g_idx")->data,
                      .output_fill = POISON_BYTE,
                      .workspace_fill = POISON_BYTE,
                      .margin_fill = POISON_BYTE};
    const qc_argument *output = &call->outputs[0];
    s->layout = s->weights.codes.bits ? s->weights.codes
                                      : view_of(call, output->name, &output->tensor).codes;
    if (!s->n && tensor_present(&s->weights.tensor)) {
        s->n = 1;
        s->k = s->weights.columns;
    }
    s->groups = model_has(s, HAS_FLAT_GROUPS) || model_has(s, HAS_ZEROS)
                    ? s->zeros.tensor.shape[0]
                    : ceil_div(s->k, s->group_size);

    s->weight_dtype = weight_dtype_of(s);
    s->zero_rule = model_has(s, HAS_ZERO_FIELDS) ? (int)gptq_rule_of(call) : 0;
    read_tables(call, s);
    return allocate(s);
}

void model_free(call_model *s) {
    free(s->row.values);
    free(s->order);
}

static bool is_in_spare_bits(const call_model *s, int64_t n, int64_t k) {
    const code_matrix *codes = &s->weights.codes;
    return codes->bits && codes->packing != PACKED_TRANSPOSED &&
           code_bit(codes, n, k) + s->bits <= 8 * (int64_t)qc_tensor_bytes(&s->weights.tensor);
}

int32_t model_code(const call_model *s, int64_t n, int64_t k) {
    if (n < 0 || k < 0 ||
        ((n >= s->weights.rows || k >= s->weights.columns) && !is_in_spare_bits(s, n, k))) {
        return 0;
    }
    int32_t field = (int32_t)view_value(&s->weights, n, k);
    return model_has(s, HAS_SIGNED_CODES) ? (field ^ 8) - 8 : field;
}

int64_t model_group(const call_model *s, int64_t n, int64_t k) {
    if (!model_has(s, HAS_GROUPS)) {
        return 0;
    }
    return s->g_idx ? s->g_idx[k]
                    : ((model_has(s, HAS_FLAT_GROUPS) ? n * s->k : 0) + k) / s->group_size;
}

double model_scale(const call_model *s, int64_t n, int64_t group) {
    if (!tensor_present(&s->scales.tensor)) {
        return 1;
    }
    int64_t index = n;
    if (model_has(s, HAS_FLAT_GROUPS)) {
        index = group;
    } else if (model_has(s, HAS_ZERO_FIELDS)) {
        index = group * s->n + n;
    } else if (model_has(s, HAS_GROUPS)) {
        index = n * s->groups + group;
    }
    return tensor_float(&s->scales.tensor, index);
}

/* v1_word subtracts from whole words, so a 0 borrows from the fields after it. */
static int32_t field_of_zero(const call_model *s, gptq_zero_rule rule, int64_t n, int64_t group) {
    int32_t borrow = 0;
    for (int64_t i = n - n % (32 / s->bits); i < n && rule == GPTQ_V1_WORD; i++) {
        borrow = view_value(&s->zeros, group, i) - 1 - borrow < 0;
    }
    return ((int32_t)view_value(&s->zeros, group, n) - (rule != GPTQ_V2) - borrow) & s->top;
}

double model_zero_by_rule(const call_model *s, int rule, int64_t n, int64_t group) {
    gptq_zero_rule used =
        rule == GPTQ_V1_WORD && s->bits == 3 ? GPTQ_V1_WRAP : (gptq_zero_rule)rule;
    if (model_has(s, PACKS)) {
        return field_of_zero(s, used, n, group);
    }
    const uint32_t *words = s->zeros.tensor.data;
    return gptq_read_zero(words + group * s->zeros.tensor.shape[1], s->bits, used, n);
}

double model_zero(const call_model *s, int64_t n, int64_t group) {
    if (model_has(s, HAS_ZERO_FIELDS)) {
        return model_zero_by_rule(s, s->zero_rule, n, group);
    }
    if (model_has(s, HAS_FLAT_GROUPS)) {
        return tensor_float(&s->zeros.tensor, group);
    }
    /* AdaLN's codes are moved up by 8. */
    return model_has(s, HAS_GROUPS) && !model_has(s, HAS_SIGNED_CODES) ? 8 : 0;
}

double filled_value(qc_dtype dtype, uint8_t fill) {
    uint64_t bytes = 0x0101010101010101u * fill;
    qc_tensor one = vector_view(&bytes, dtype, 1);
    return tensor_value(&one, 0);
}

double truncate_to(qc_dtype dtype, double value) {
    if (!isfinite(value) || value == 0) {
        return value;
    }
    int step = (int)max_i64(ilogb(value), min_exponent(dtype)) + 1 - significand_bits(dtype);
    double cut = ldexp(trunc(ldexp(value, -step)), step);
    return copysign(fmin(fabs(cut), largest_float(dtype)), value);
}

const char *const code_order_names[ORDER_COUNT] = {
    [ORDER_REVERSED] = "in reverse order",
    [ORDER_PAIRS_REVERSED] = "with their pairs in reverse order",
    [ORDER_HALVES_SWAPPED] = "with their two halves swapped",
    [ORDER_EVEN_FIRST] = "even ones first (0, 2, 4, ..., 1, 3, 5, ...)",
    [ORDER_INTERLEAVED] = "with their two halves interleaved",
    [ORDER_ROTATED] = "moved round by one place",
};

int64_t reordered(int order, int64_t run, int64_t index) {
    int64_t lane = index % run;
    int64_t half = run / 2;
    const int64_t lanes[ORDER_COUNT] = {
        [ORDER_REVERSED] = run - 1 - lane,
        [ORDER_PAIRS_REVERSED] = (run - 1 - lane) ^ 1,
        [ORDER_HALVES_SWAPPED] = (lane + half) % run,
        [ORDER_EVEN_FIRST] = lane < half ? 2 * lane : 2 * (lane - half) + 1,
        [ORDER_INTERLEAVED] = lane / 2 + lane % 2 * half,
        [ORDER_ROTATED] = (lane + 1) % run,
    };
    return index - lane + lanes[order];
}

void reorder_place(const code_matrix *layout, int order, int64_t run, int64_t *row,
                   int64_t *column) {
    int64_t index = reordered(order, run, code_index(layout, *row, *column));
    bool flat = layout->packing != PACKED_TRANSPOSED;
    *row = flat ? index / layout->columns : *row;
    *column = flat ? index % layout->columns : index;
}
