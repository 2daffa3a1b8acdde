/* The operands of OrbitQuant's calls and of dense products, which are known by their names. */
#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "verify/diagnosis/operands.h"

/* The modulation layers store each code plus this. */
enum {
    ADALN_OFFSET = 8
};

/* Their scale is the largest magnitude, or 1e-12 if that is more, over 7. */
static const quantizer_grid adaln_grid = {
    .steps = 14, .symmetric = true, .scale_dtype = QC_F32, .least_range = 2e-12f};

static bit_place locate_in_stream(const layer_dims *dims, plane_role role, int64_t row,
                                  int64_t column) {
    (void)role;
    return place_of_element(0, row * dims->k + column, dims->bits);
}

/* Each row's bytes lie down one column. */
static bit_place locate_in_gemm_layout(const layer_dims *dims, plane_role role, int64_t row,
                                       int64_t column) {
    (void)role;
    int64_t bit = column * dims->bits;
    return place_at(0, (bit / BYTE_BITS * dims->n + row) * BYTE_BITS + bit % BYTE_BITS, dims->bits);
}

static bool has_input(const qc_call *call, const char *name) {
    return tensor_present(qc_input(call, name));
}

static bool has_output(const qc_call *call, const char *name) {
    return tensor_present(qc_output(call, name));
}

void find_orbit_packing(const qc_call *call, const char *name, view *v) {
    const qc_tensor *unpacked =
        has_input(call, "codes") ? qc_input(call, "codes") : qc_output(call, "codes");
    layer_dims dims = {.n = call->n, .k = call->k, .bits = call->bits};
    locate_function locate = locate_in_stream;
    if (strcmp(name, "native") == 0 || strcmp(name, "w_native") == 0) {
        locate = locate_in_gemm_layout;
    } else if (strcmp(name, "a_packed") == 0) {
        dims.n = call->m;
    } else if (strcmp(name, "packed") != 0) {
        return;
    } else if (unpacked->rank == 1) {
        dims.n = 1;
        dims.k = unpacked->shape[0];
    } else if (call->group_size) {
        dims.k = round_up(call->k, call->group_size);
    }
    v->packed = packed_matrix_of(name, &v->tensor, locate, &dims, ROLE_CODE);
}

static const struct {
    const char *input;
    uint32_t traits;
} traits_of_inputs[] = {
    {"packed", MOVES_CODES},
    {"w_native", MOVES_CODES},
    {"codes", MOVES_CODES | PACKS},
    {"scales", DECODES | HAS_GROUPS},
    {"row_norms", DECODES | HAS_TABLE},
    {"w_table", DECODES | HAS_TABLE},
    {"w_centroids", DECODES | HAS_TABLE | HAS_TWO_TABLES},
    {"a_table", HAS_TWO_TABLES | HAS_INTEGER_SUM},
    {"perm", ROTATES},
    {"boundaries", HAS_BOUNDARIES | NORMALIZES},
};

static uint32_t traits_of(const qc_call *call) {
    uint32_t traits = has_output(call, "norms") ? NORMALIZES : 0;
    for (size_t i = 0; i < LENGTH(traits_of_inputs); i++) {
        traits |= has_input(call, traits_of_inputs[i].input) ? traits_of_inputs[i].traits : 0;
    }
    if (has_output(call, "y") && call->n) {
        return traits | SUMS | DECODES | (traits & HAS_TWO_TABLES ? 0 : HAS_DENSE_X);
    }
    if (traits & DECODES) {
        /* A weight in the original basis is left to the model of rotations. */
        return traits & ROTATES ? ROTATES | HAS_TABLE : traits | OUTPUTS_WEIGHTS;
    }
    return has_input(call, "weight") && !(traits & ROTATES) ? traits | FITS_GROUPS : traits;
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

void read_orbit_operands(const qc_call *call, call_model *s) {
    s->traits = traits_of(call);
    s->x = FIRST_INPUT(call, "a_packed", "x");
    s->weights = FIRST_INPUT(call, "packed", "w_native", "codes", "weight");
    s->scales = FIRST_INPUT(call, "scales", "row_norms");
    s->row_scale = input_view(call, "row_scale");
    s->token_norms = input_view(call, "token_norms");
    if (!s->n && tensor_present(&s->weights.tensor)) {
        s->n = 1;
        s->k = s->weights.columns;
    }
    s->groups = ceil_div(s->k, s->group_size);
    s->weight_dtype = tensor_present(&s->scales.tensor) ? call->dtype : QC_F64;
    if (s->traits & (HAS_GROUPS | FITS_GROUPS)) {
        s->constant_zero = s->plain_offset = ADALN_OFFSET;
        s->grid = adaln_grid;
    }
    read_tables(call, s);
}

void read_dense_operands(const qc_call *call, call_model *s) {
    s->traits = SUMS | DECODES | HAS_DENSE_X;
    s->weights = input_view(call, "weight");
    s->groups = s->k;
}
