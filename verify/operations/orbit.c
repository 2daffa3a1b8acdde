#include "verify/operations/orbit.h"

#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"

/* Quantiles of the logistic distribution with this scale lie near a Gaussian's Lloyd-Max levels. */
static const double LOGISTIC_SCALE = 0.8;
static const double WEIGHT_DEVIATION = 0.02;

void declare_stream(qc_call *call, int64_t count, int32_t bits) {
    declare_vector(call, "packed", QC_U8, ceil_div(count * bits, BYTE_BITS));
}

void declare_packed_weight(const check_case *c, qc_call *call) {
    qc_set_int(call, "bits", c->bits);
    declare_stream(call, c->n * c->k, c->bits);
    declare_vector(call, "row_norms", QC_BF16, c->n);
    declare_vector(call, "centroids", QC_F32, 1 << c->bits);
}

void declare_rotation(const check_case *c, qc_call *call) {
    qc_set_int(call, "block", c->group_size);
    declare_vector(call, "perm", QC_I32, c->k);
    declare_vector(call, "signs", QC_I8, c->k);
}

void declare_native_weight(const check_case *c, qc_call *call) {
    declare_matrix(call, "w_native", QC_U8, c->k / 2, c->n);
    declare_vector(call, "row_scale", QC_F32, c->n);
    declare_bias(c, call);
}

void declare_int8_tables(const check_case *c, qc_call *call) {
    declare_vector(call, "a_table", QC_I8, W4A4_LEVELS);
    declare_vector(call, "w_table", QC_I8, W4A4_LEVELS);
    declare_vector(call, "a_scale", QC_F64, 1);
    declare_vector(call, "w_scale", QC_F64, 1);
    if (case_has(c, WITH_W_INT8)) {
        declare_matrix(call, "w_int8", QC_I8, c->n, c->k);
    }
}

void fill_rotation(rng *r, const qc_call *call) {
    int32_t *perm = qc_input(call, "perm")->data;
    int8_t *signs = qc_input(call, "signs")->data;
    for (int64_t i = 0; i < call->k; i++) {
        perm[i] = (int32_t)i;
        signs[i] = (int8_t)random_sign(r);
    }
    shuffle(r, perm, call->k);
}

float model_centroid(int32_t code, int32_t bits, int64_t k) {
    double above = code + 0.5;
    double below = (1 << bits) - above;
    return (float)(LOGISTIC_SCALE * (log(above) - log(below)) / sqrt((double)k));
}

void fill_codebook(int32_t bits, int64_t k, const qc_tensor *centroids,
                   const qc_tensor *boundaries) {
    for (int32_t code = 0; code < 1 << bits; code++) {
        float centroid = model_centroid(code, bits, k);
        if (tensor_present(centroids)) {
            tensor_set_float(centroids, code, centroid);
        }
        if (tensor_present(boundaries) && code > 0) {
            tensor_set_float(boundaries, code - 1,
                             (model_centroid(code - 1, bits, k) + centroid) / 2);
        }
    }
}

/* `count` distinct values from 1 to `limit`, the last among them, from the smallest up. */
static void pick_magnitudes(rng *r, int32_t limit, int32_t count, int32_t *first, int32_t step) {
    int32_t missing = count - 1;
    for (int32_t value = 1; value <= limit; value++) {
        if (value == limit || rng_below(r, limit - value) < missing) {
            *first = step * value;
            first += value < limit ? step : 0;
            missing--;
        }
    }
}

void fill_spread_table(rng *r, int32_t limit, int32_t *values, int32_t count) {
    pick_magnitudes(r, limit, count / 2, values + count / 2, 1);
    pick_magnitudes(r, limit, count / 2, values + count / 2 - 1, -1);
}

void store_table(const int32_t *values, float unit, const qc_tensor *table) {
    for (int64_t i = 0; i < table->shape[0]; i++) {
        if (table->dtype == QC_I8) {
            ((int8_t *)table->data)[i] = (int8_t)values[i];
        } else {
            tensor_set_float(table, i, (float)values[i] * unit);
        }
    }
}

code_matrix weight_codes(const qc_call *call) {
    const qc_tensor *native = qc_input(call, "w_native");
    if (tensor_present(native)) {
        return (code_matrix){native->data, call->n, call->k, W4A4_BITS, PACKED_TRANSPOSED};
    }
    return (code_matrix){qc_input(call, "packed")->data, call->n, call->k, call->bits, PACKED_FLAT};
}

code_matrix activation_codes(const qc_call *call) {
    return (code_matrix){qc_input(call, "a_packed")->data, call->m, call->k, W4A4_BITS,
                         PACKED_FLAT};
}

bool layer_is_w4a4(const qc_loaded_layer *layer) {
    return layer_is_plain(layer) && layer->info.bits == W4A4_BITS &&
           layer->info.activation_bits == W4A4_BITS;
}

/* The lesser of two even draws is most often small. That is the code's distance from the middle,
 * and inverting its bits puts it on the other side. */
static uint32_t draw_gaussian_code(rng *r, uint32_t half) {
    uint32_t draws = (uint32_t)rng_next(r);
    uint32_t distance = (uint32_t)min_i64(draws & (half - 1), draws >> BYTE_BITS & (half - 1));
    uint32_t is_negative = draws >> 2 * BYTE_BITS & 1;
    return (half + distance) ^ is_negative * (2 * half - 1);
}

/* All codes are drawn alike, so they can be written in the order in which they are stored. */
void fill_gaussian_codes(rng *r, const code_matrix *codes) {
    rng random = {rng_next(r)};
    int32_t bits = codes->bits;
    uint8_t *next = codes->data;
    uint32_t pending = 0;
    int32_t held = 0;
    for (int64_t left = codes->rows * codes->columns; left > 0; left--) {
        pending |= draw_gaussian_code(&random, 1u << (bits - 1)) << held;
        held += bits;
        if (held >= BYTE_BITS) {
            *next++ = (uint8_t)pending;
            pending >>= BYTE_BITS;
            held -= BYTE_BITS;
        }
    }
    if (held > 0) {
        *next = (uint8_t)pending;
    }
}

/* Much quicker than the search for the best scale. */
static void fill_plain_surrogate(const float *centroids, const qc_tensor *table,
                                 const qc_tensor *scale) {
    double step = centroids[W4A4_LEVELS - 1] / (double)INT8_MAX;
    for (int code = 0; code < W4A4_LEVELS; code++) {
        ((int8_t *)table->data)[code] = (int8_t)rint(centroids[code] / step);
    }
    *(double *)scale->data = step;
}

static qc_status fill_surrogate(const qc_tensor *centroids, const qc_tensor *table,
                                const qc_tensor *scale, qc_error *error) {
    qc_call call = {.format = "orbit", .op = "int8_surrogate"};
    qc_set_input(&call, "centroids", *centroids);
    TRY(qc_run(qc_reference(), &call, NULL, error));
    memcpy(table->data, qc_output(&call, "codes")->data, qc_tensor_bytes(table));
    memcpy(scale->data, qc_output(&call, "scale")->data, sizeof(double));
    qc_free_outputs(&call);
    return QC_OK;
}

static qc_status fill_tables(const target *t, const qc_call *call, qc_error *error) {
    static const struct {
        const char *stored, *centroids, *table, *scale;
        float stretch; /* tells the two sides apart */
    } sides[] = {{"a_centroids", "a_centroids", "a_table", "a_scale", 1},
                 {"centroids", "w_centroids", "w_table", "w_scale", 0.9f}};
    for (size_t i = 0; i < LENGTH(sides); i++) {
        float values[W4A4_LEVELS];
        qc_tensor centroids = vector_view(values, QC_F32, W4A4_LEVELS);
        for (int32_t code = 0; code < W4A4_LEVELS; code++) {
            bool is_outermost = code == 0 || code == W4A4_LEVELS - 1;
            values[code] =
                model_centroid(code, W4A4_BITS, call->k) * (is_outermost ? sides[i].stretch : 1);
        }
        adopt_tensor(t, sides[i].stored, &centroids);
        const qc_tensor *table = qc_input(call, sides[i].table);
        if (tensor_present(table) && !t->layer) {
            fill_plain_surrogate(values, table, qc_input(call, sides[i].scale));
        } else if (tensor_present(table)) {
            TRY(fill_surrogate(&centroids, table, qc_input(call, sides[i].scale), error));
        } else {
            memcpy(qc_input(call, sides[i].centroids)->data, values, sizeof values);
        }
    }
    return QC_OK;
}

static void adopt_codes(const qc_loaded_layer *layer, const code_matrix *codes) {
    code_matrix stored = *codes;
    stored.data = qc_loaded_tensor(layer, "packed")->data;
    stored.packing = PACKED_FLAT;
    for (int64_t n = 0; n < codes->rows; n++) {
        for (int64_t k = 0; k < codes->columns; k++) {
            code_set(codes, n, k, code_get(&stored, n, k));
        }
    }
}

qc_status fill_realistic_weight(const target *t, rng *r, const qc_call *call, qc_error *error) {
    code_matrix codes = weight_codes(call);
    bool native = codes.packing == PACKED_TRANSPOSED;
    const qc_tensor *norms = qc_input(call, native ? "row_scale" : "row_norms");
    for (int64_t n = 0; n < call->n; n++) {
        tensor_set_float(norms, n,
                         (float)((1 + rng_uniform(r)) * WEIGHT_DEVIATION * sqrt((double)call->k)));
    }
    adopt_tensor(t, "row_norms", norms);
    fill_realistic_bias(t, r, call);
    if (t->layer) {
        adopt_codes(t->layer, &codes);
    } else {
        fill_gaussian_codes(r, &codes);
    }
    if (native) {
        return fill_tables(t, call, error);
    }
    fill_codebook(call->bits, call->k, qc_input(call, "centroids"), qc_input(call, "boundaries"));
    adopt_tensor(t, "centroids", qc_input(call, "centroids"));
    return QC_OK;
}

void fill_w_int8(const qc_call *call) {
    uint8_t *cache = qc_input(call, "w_int8")->data;
    const uint8_t *table = qc_input(call, "w_table")->data;
    if (cache) {
        read_weight_codes(call, cache);
        for (int64_t i = 0, count = call->n * call->k; i < count; i++) {
            cache[i] = table[cache[i]];
        }
    }
}
