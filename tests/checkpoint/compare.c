/* Sound copies of a small Llama that `compare` must pass, and faults that it must find and name. */
#include "base/file.h"
#include "base/random.h"
#include "base/tensor.h"
#include "tests/checkpoint/sample.h"

#include <math.h>
#include <sys/stat.h>

#define BLOCK "model.layers.0."
#define QUERY BLOCK "self_attn.q_proj"
#define KEY BLOCK "self_attn.k_proj"
#define VALUE BLOCK "self_attn.v_proj"
#define OUTPUT BLOCK "self_attn.o_proj"
#define GATE BLOCK "mlp.gate_proj"
#define UP BLOCK "mlp.up_proj"
#define DOWN BLOCK "mlp.down_proj"
#define ATTENTION_NORM BLOCK "input_layernorm"
#define FFN_NORM BLOCK "post_attention_layernorm"
#define EMBEDDING "model.embed_tokens"
#define LLAMA "{\"model_type\": \"llama\", \"num_attention_heads\": 4, \"num_key_value_heads\": 2}"

enum {
    WIDTH = 128,
    HEAD = 32,
    KEY_ROWS = 64,
    INNER = 256,
    VOCABULARY = 40,
    MOST_TENSORS = 64
};

typedef struct model {
    qc_argument tensors[MOST_TENSORS];
    size_t count;
    const char *config;
} model;

static pool memory;

static qc_tensor *add(model *self, const char *name, qc_tensor tensor) {
    tensor.data = pool_allocate(&memory, qc_tensor_bytes(&tensor), 1);
    self->tensors[self->count] = (qc_argument){pool_print(&memory, "%s", name), tensor};
    return &self->tensors[self->count++].tensor;
}

static qc_argument *entry(model *self, const char *layer, const char *suffix) {
    const char *name = pool_print(&memory, "%s.%s", layer, suffix);
    for (size_t i = 0; i < self->count; i++) {
        if (strcmp(self->tensors[i].name, name) == 0) {
            return &self->tensors[i];
        }
    }
    ck_abort_msg("there is no %s", name);
    return NULL;
}

static qc_tensor *weight(model *self, const char *layer) {
    return &entry(self, layer, "weight")->tensor;
}

static void drop(model *self, const char *layer, const char *suffix) {
    qc_argument *dropped = entry(self, layer, suffix);
    *dropped = self->tensors[--self->count];
}

static void save(const model *self, const char *path) {
    qc_error error;
    mkdir(path, 0777);
    ASSERT_OK(qc_safetensors_write(pool_print(&memory, "%s/" MODEL, path), self->tensors,
                                   self->count, NULL, 0, &error));
    if (self->config) {
        FILE *file = fopen(pool_print(&memory, "%s/config.json", path), "w");
        ck_assert_ptr_nonnull(file);
        fputs(self->config, file);
        fclose(file);
    }
}

static model load(const char *path) {
    qc_error error;
    qc_checkpoint *checkpoint = NULL;
    model loaded = {0};
    ASSERT_OK(qc_checkpoint_open(path, &checkpoint, &error));
    const qc_stored_tensor *stored = NULL;
    for (size_t i = 0; (stored = qc_checkpoint_tensor_at(checkpoint, i)); i++) {
        qc_tensor tensor;
        ASSERT_OK(qc_checkpoint_load_tensor(checkpoint, stored->name, &tensor, &error));
        memcpy(add(&loaded, stored->name, tensor)->data, tensor.data, qc_tensor_bytes(&tensor));
        qc_tensor_free(&tensor);
    }
    qc_checkpoint_close(checkpoint);
    return loaded;
}

/* Like trained weights, these have rows of different sizes and a few outliers. */
static model llama(void) {
    static const struct {
        const char *name;
        int64_t rows, columns;
    } layers[] = {{QUERY, WIDTH, WIDTH},  {KEY, KEY_ROWS, WIDTH},         {VALUE, KEY_ROWS, WIDTH},
                  {OUTPUT, WIDTH, WIDTH}, {GATE, INNER, WIDTH},           {UP, INNER, WIDTH},
                  {DOWN, WIDTH, INNER},   {EMBEDDING, VOCABULARY, WIDTH}, {ATTENTION_NORM, WIDTH},
                  {FFN_NORM, WIDTH}};
    rng random = rng_seeded(test_seed(), 0);
    model made = {.config = LLAMA};
    for (size_t i = 0; i < LENGTH(layers); i++) {
        int64_t rows = layers[i].rows;
        int64_t columns = layers[i].columns;
        qc_tensor *tensor = add(&made, pool_print(&memory, "%s.weight", layers[i].name),
                                columns ? matrix_view(NULL, QC_BF16, rows, columns)
                                        : vector_view(NULL, QC_BF16, rows));
        for (int64_t at = 0; at < qc_tensor_count(tensor); at++) {
            double noise = rng_gaussian(&random) * (rng_below(&random, 500) == 0 ? 4 : 1);
            double value = columns ? 0.01 * noise * (double)(2 + at / columns % 3) : exp(noise / 8);
            tensor_set_float(tensor, at, (float)value);
        }
    }
    qc_tensor *bias = add(&made, VALUE ".bias", vector_view(NULL, QC_BF16, KEY_ROWS));
    for (int64_t at = 0; at < KEY_ROWS; at++) {
        tensor_set_float(bias, at, (float)rng_gaussian(&random));
    }
    return made;
}

static void begin_with_llama(void) {
    enter_scratch_folder();
    model original = llama();
    save(&original, "a");
}

static void quantize(const char *from, const char *to, qc_quantize_options options) {
    qc_error error;
    qc_conversion *report = NULL;
    ASSERT_OK(qc_checkpoint_quantize(from, &options, &(qc_destination){.path = to, .replace = true},
                                     &report, &error));
    qc_conversion_free(report);
}

static void dequantize(const char *from, const char *to) {
    qc_error error;
    qc_conversion *report = NULL;
    ASSERT_OK(qc_checkpoint_dequantize(from, &(qc_dequantize_options){0},
                                       &(qc_destination){.path = to, .replace = true}, &report,
                                       &error));
    qc_conversion_free(report);
}

static qc_comparison *compare(const char *a, const char *b) {
    qc_error error;
    qc_comparison *report = NULL;
    ASSERT_OK(qc_checkpoint_compare(a, b, NULL, &report, &error));
    return report;
}

static const qc_compared_layer *result_for(const qc_comparison *report, const char *name) {
    for (size_t i = 0; i < report->layer_count; i++) {
        if (strcmp(report->layers[i].name, name) == 0) {
            return &report->layers[i];
        }
    }
    ck_abort_msg("%s was not compared", name);
    return NULL;
}

/* Only `name` may be marked, and it must be, as `mistake` with `text` in its explanation. A NULL
 * name means a sound copy. */
static void expect_one_way(const char *a, const char *b, const char *name, const char *mistake,
                           const char *text) {
    qc_comparison *report = compare(a, b);
    ck_assert_int_gt(report->layer_count, 0);
    ck_assert_msg(report->unmatched_count == 0, "%s is unmatched", report->unmatched->name);
    for (size_t i = 0; i < report->layer_count; i++) {
        const qc_compared_layer *layer = &report->layers[i];
        ck_assert_msg(layer->is_marked == (name && strcmp(layer->name, name) == 0),
                      "%s (%s, %s) is %smarked at %g, where %g is expected", layer->name,
                      layer->formats[0], layer->formats[1], layer->is_marked ? "" : "not ",
                      layer->relative_error, layer->expected_error);
    }
    if (name) {
        const qc_compared_layer *layer = result_for(report, name);
        ck_assert_pstr_eq(layer->mistake, mistake);
        ASSERT_CONTAINS(layer->explanation ? layer->explanation : "", text);
    }
    qc_comparison_free(report);
}

static void expect_sound(const char *a, const char *b) {
    expect_one_way(a, b, NULL, NULL, NULL);
    expect_one_way(b, a, NULL, NULL, NULL);
}

static void expect_fault(const char *a, const char *b, const char *name, const char *mistake,
                         const char *text) {
    expect_one_way(a, b, name, mistake, text);
    expect_one_way(b, a, name, mistake, "");
}

static const qc_quantize_options formats[] = {{.format = "gptq", .bits = 2, .group_size = 32},
                                              {.format = "gptq_v2", .bits = 8, .asymmetric = true},
                                              {.format = "awq", .group_size = 64},
                                              {.format = "int", .group_size = -1},
                                              {.format = "dashq", .bits = 3},
                                              {.format = "sym4"},
                                              {.format = "fp8"},
                                              {.format = "mxfp4"},
                                              {.format = "nvfp4"},
                                              {.format = "nf4"},
                                              {.format = "orbit", .bits = 3}};

START_TEST(the_distance_is_that_of_the_dequantized_weights_and_about_the_expected_one) {
    begin_with_llama();
    for (size_t i = 0; i < LENGTH(formats); i++) {
        quantize("a", "b", formats[i]);
        dequantize("b", "back");
        qc_comparison *report = compare("a", "b");
        const qc_compared_layer *layer = result_for(report, DOWN);
        ck_assert_double_eq_tol(layer->relative_error,
                                relative_distance("a", "back", DOWN ".weight"), 1e-6);
        ck_assert_double_eq_tol(layer->relative_error / layer->expected_error, 1, 0.25);
        for (size_t j = 1; j < report->layer_count; j++) {
            ck_assert(report->layers[j - 1].relative_error >= report->layers[j].relative_error);
        }
        qc_comparison_free(report);
        expect_sound("a", "b");
        if (strcmp(formats[i].format, "orbit") != 0) {
            expect_sound("a", "back");
        }
        quantize("a", "other", formats[(i + 1) % LENGTH(formats)]);
        expect_sound("b", "other");
    }
}
END_TEST

/* A channel's factor, from 1/3 to 3. Queries' heads 2h and 2h + 1 share the channels of head h. */
static float factor_of(int64_t channel, bool is_shared) {
    int64_t own = is_shared ? channel / HEAD / 2 * HEAD + channel % HEAD : channel;
    return powf(3, sinf((float)own * 7));
}

static void scale(qc_tensor *tensor, bool rows, float power, bool is_shared) {
    int64_t columns = tensor->rank == 2 ? tensor->shape[1] : 1;
    for (int64_t at = 0; at < qc_tensor_count(tensor); at++) {
        float factor = powf(factor_of(rows ? at / columns : at % columns, is_shared), power);
        tensor_set_float(tensor, at, tensor_float(tensor, at) * factor);
    }
}

static model rescaled_llama(void) {
    static const char *const after_norms[] = {QUERY, KEY, VALUE, GATE, UP};
    model made = llama();
    scale(weight(&made, ATTENTION_NORM), true, -1, false);
    scale(weight(&made, FFN_NORM), true, -1, false);
    for (size_t i = 0; i < LENGTH(after_norms); i++) {
        scale(weight(&made, after_norms[i]), false, 1, false);
    }
    scale(weight(&made, UP), true, -1, false);
    scale(weight(&made, DOWN), false, 1, false);
    scale(weight(&made, VALUE), true, -1, false);
    scale(&entry(&made, VALUE, "bias")->tensor, true, -1, false);
    scale(weight(&made, OUTPUT), false, 1, true);
    scale(weight(&made, KEY), true, -1, false);
    scale(weight(&made, QUERY), true, 1, true);
    return made;
}

START_TEST(factors_that_a_neighbour_undoes_are_allowed) {
    begin_with_llama();
    model rescaled = rescaled_llama();
    save(&rescaled, "rescaled");
    expect_sound("a", "rescaled");
    qc_comparison *report = compare("a", "rescaled");
    ck_assert_double_lt(report->layers[0].relative_error, 0.005);
    ck_assert(result_for(report, UP)->is_rescaled && !result_for(report, EMBEDDING)->is_rescaled);
    qc_comparison_free(report);
    quantize("a", "plain", (qc_quantize_options){.format = "nf4"});
    for (size_t i = 0; i < LENGTH(formats); i++) {
        quantize("rescaled", "b", formats[i]);
        expect_sound("a", "b");
        expect_sound("plain", "b");
    }
}
END_TEST

START_TEST(factors_that_nothing_undoes_are_faults) {
    static const struct {
        const char *layer;
        bool rows, is_among_others;
        const char *mistake;
    } cases[] = {{UP, true, false, "row-factors"},      {DOWN, false, false, "column-factors"},
                 {KEY, false, false, "column-factors"}, {FFN_NORM, true, false, NULL},
                 {UP, true, true, "row-factors"},       {GATE, false, true, "column-factors"}};
    begin_with_llama();
    for (size_t i = 0; i < LENGTH(cases); i++) {
        model changed = cases[i].is_among_others ? rescaled_llama() : llama();
        scale(weight(&changed, cases[i].layer), cases[i].rows, -1, false);
        save(&changed, "changed");
        quantize("changed", "b", (qc_quantize_options){.format = "gptq", .group_size = 32});
        expect_fault("a", "b", cases[i].layer, cases[i].mistake, "");
    }
}
END_TEST

typedef void fault(qc_tensor *tensor);

static void change_words(qc_tensor *tensor, uint32_t addend, uint32_t flipped) {
    for (int64_t i = 0; i < qc_tensor_count(tensor); i++) {
        ((uint32_t *)tensor->data)[i] = (((uint32_t *)tensor->data)[i] + addend) ^ flipped;
    }
}

static void raise_nibbles(qc_tensor *tensor) {
    change_words(tensor, 0x11111111, 0);
}

static void lower_nibbles(qc_tensor *tensor) {
    change_words(tensor, -0x11111111U, 0);
}

static void flip_top_bits(qc_tensor *tensor) {
    change_words(tensor, 0, 0x88888888);
}

static void swap_nibbles(qc_tensor *tensor) {
    uint8_t *bytes = tensor->data;
    for (size_t i = 0; i < qc_tensor_bytes(tensor); i++) {
        bytes[i] = (uint8_t)(bytes[i] << 4 | bytes[i] >> 4);
    }
}

static void raise_codes(qc_tensor *tensor) {
    uint8_t *bytes = tensor->data;
    for (size_t i = 0; i < qc_tensor_bytes(tensor); i++) {
        bytes[i] = (uint8_t)(((bytes[i] + 0x10) & 0xf0) | ((bytes[i] + 1) & 0x0f));
    }
}

static void reverse_nibbles(qc_tensor *tensor) {
    swap_nibbles(tensor);
    for (int64_t i = 0; i < qc_tensor_count(tensor); i++) {
        ((uint32_t *)tensor->data)[i] = __builtin_bswap32(((uint32_t *)tensor->data)[i]);
    }
}

static void interleave_nibbles(qc_tensor *tensor) {
    for (uint32_t *word = tensor->data; word < (uint32_t *)tensor->data + qc_tensor_count(tensor);
         word++) {
        uint32_t moved = 0;
        for (int i = 0; i < 8; i++) {
            moved |= (*word >> 4 * i & 15) << 4 * (i / 2 + i % 2 * 4);
        }
        *word = moved;
    }
}

static void invert(qc_tensor *tensor) {
    for (int64_t i = 0; i < qc_tensor_count(tensor); i++) {
        tensor_set_float(tensor, i, 1 / tensor_float(tensor, i));
    }
}

static void halve(qc_tensor *tensor) {
    for (int64_t i = 0; i < qc_tensor_count(tensor); i++) {
        tensor_set_float(tensor, i, tensor_float(tensor, i) / 2);
    }
}

static void add_one(qc_tensor *tensor) {
    for (int64_t i = 0; i < qc_tensor_count(tensor); i++) {
        tensor_set_float(tensor, i, tensor_float(tensor, i) + 1);
    }
}

static void spoil_one(qc_tensor *tensor) {
    tensor_set_float(tensor, 3, NAN);
}

static void clear(qc_tensor *tensor) {
    memset(tensor->data, 0, qc_tensor_bytes(tensor));
}

static void clear_last_row(qc_tensor *tensor) {
    size_t row_bytes = qc_tensor_bytes(tensor) / (size_t)tensor->shape[0];
    memset((char *)tensor->data + qc_tensor_bytes(tensor) - row_bytes, 0, row_bytes);
}

/* The shape stays as it is. */
static void transpose_data(qc_tensor *tensor) {
    qc_tensor old = *tensor;
    tensor->data = pool_allocate(&memory, qc_tensor_bytes(tensor), 1);
    for (int64_t at = 0; at < qc_tensor_count(tensor); at++) {
        tensor_set_float(tensor, at % old.shape[1] * old.shape[0] + at / old.shape[1],
                         tensor_float(&old, at));
    }
}

static void transpose(qc_tensor *tensor) {
    transpose_data(tensor);
    *tensor = matrix_view(tensor->data, tensor->dtype, tensor->shape[1], tensor->shape[0]);
}

static void shorten(qc_tensor *tensor) {
    tensor->shape[0]--;
}

static void mirror(qc_tensor *tensor) {
    int32_t *groups = tensor->data;
    for (int64_t k = 0; k < tensor->shape[0]; k++) {
        groups[k] = (int32_t)(tensor->shape[0] - 1 - k) / 32;
    }
}

/* As llama.cpp's converter does: rows j and j + size / 2 of each head become neighbours. */
static void move_halves(qc_tensor *tensor, int64_t head_size, bool together) {
    qc_tensor old = *tensor;
    int64_t columns = old.shape[1];
    tensor->data = pool_allocate(&memory, qc_tensor_bytes(tensor), 1);
    for (int64_t at = 0; at < qc_tensor_count(tensor); at++) {
        int64_t in_head = at / columns % head_size;
        int64_t apart = at + (in_head / 2 + in_head % 2 * head_size / 2 - in_head) * columns;
        tensor_set_float(tensor, together ? at : apart, tensor_float(&old, together ? apart : at));
    }
}

static void interleave_halves(qc_tensor *tensor) {
    move_halves(tensor, HEAD, true);
}

START_TEST(simple_mistakes_are_named) {
    static const struct {
        const char *format, *layer, *tensor;
        fault *plant;
        const char *mistake, *text;
    } cases[] = {
        {"gptq", VALUE, "qzeros", raise_nibbles, "zero-point", "B's zero points are off by one"},
        {"gptq_v2", DOWN, "qzeros", lower_nibbles, "zero-point", "too low"},
        {"gptq", UP, "scales", invert, "inverted-scale", "B's scales"},
        {"gptq", UP, "scales", transpose_data, "scale-order", ""},
        {"gptq", DOWN, "g_idx", mirror, "group-index", ""},
        {"gptq", DOWN, "scales", clear_last_row, "zero-scales", "some of B's"},
        {"gptq", KEY, "qweight", flip_top_bits, "signed-codes", ""},
        {"gptq", KEY, "qweight", reverse_nibbles, "nibble-order", "top nibble"},
        {"gptq", GATE, "qweight", interleave_nibbles, "nibble-order", "0 2 4 6"},
        {"gptq", VALUE, "scales", halve, "factor", "constant factor, 0."},
        {"gptq", QUERY, "scales", spoil_one, "not-finite", "32 of its weights, first in row 3"},
        {"sym4", GATE, "scales", transpose, NULL, NULL},
        {"sym4", KEY, "q_weight", raise_codes, "zero-point", "too low"},
        {"sym4", OUTPUT, "q_weight", swap_nibbles, "swapped-nibbles", ""},
        {"sym4", OUTPUT, "scales", clear_last_row, "rows", "row 127, are zero in B"},
        {"fp8", UP, "weight_scale", invert, "inverted-scale", ""},
        {"nvfp4", DOWN, "weight_global_scale", invert, "inverted-scale", "second-level"},
        {"nf4", KEY, "weight", swap_nibbles, "swapped-nibbles", ""},
        {"sym4", FFN_NORM, "weight", add_one, "offset", "plus a constant"},
        {NULL, OUTPUT, "weight", transpose, "transposed", "B is the transpose of A"},
        {NULL, UP, "weight", transpose, "transposed", ""},
        {NULL, UP, "weight", transpose_data, "transposed", "B is the transpose of A"},
        {NULL, KEY, "weight", interleave_halves, "row-order", ""},
        {NULL, GATE, "weight", clear, "zeros", "every weight of B"},
        {NULL, GATE, "weight", shorten, "shape", "[256, 128] in A, but [255, 128] in B"}};
    for (size_t i = 0; i < LENGTH(cases); i++) {
        begin_with_llama();
        model changed = llama();
        if (cases[i].format) {
            bool has_groups = strstr(cases[i].format, "gptq") || strstr(cases[i].format, "sym4");
            quantize("a", "b",
                     (qc_quantize_options){cases[i].format, .group_size = has_groups ? 32 : 0});
            changed = load("b");
        }
        cases[i].plant(&entry(&changed, cases[i].layer, cases[i].tensor)->tensor);
        save(&changed, "b");
        if (cases[i].mistake) {
            expect_fault("a", "b", cases[i].layer, cases[i].mistake, cases[i].text);
        } else {
            qc_comparison *report = compare("a", "b");
            ck_assert(report->errors == 1 && report->marked == 0);
            ASSERT_CONTAINS(report->notes[0], cases[i].layer);
            qc_comparison_free(report);
        }
    }
}
END_TEST

START_TEST(faults_show_through_factors_and_through_a_coarser_other_side) {
    static const struct {
        const char *layer, *tensor;
        fault *plant;
        const char *mistake;
    } cases[] = {{UP, "scales", invert, "inverted-scale"},
                 {DOWN, "scales", invert, "inverted-scale"},
                 {VALUE, "qzeros", raise_nibbles, "zero-point"},
                 {OUTPUT, "qweight", swap_nibbles, "swapped-nibbles"}};
    for (size_t i = 0; i < LENGTH(cases); i++) {
        begin_with_llama();
        model rescaled = rescaled_llama();
        save(&rescaled, "rescaled");
        quantize("rescaled", "b", (qc_quantize_options){.format = "gptq", .group_size = 32});
        model changed = load("b");
        cases[i].plant(&entry(&changed, cases[i].layer, cases[i].tensor)->tensor);
        save(&changed, "b");
        expect_one_way("a", "b", cases[i].layer, cases[i].mistake, "");
        quantize("rescaled", "coarse", (qc_quantize_options){"gptq", .bits = 3, .group_size = 32});
        expect_one_way("coarse", "b", cases[i].layer, cases[i].mistake, "");
    }
}
END_TEST

START_TEST(swapped_layers_name_each_other) {
    begin_with_llama();
    model changed = llama();
    qc_tensor gate = *weight(&changed, GATE);
    *weight(&changed, GATE) = *weight(&changed, UP);
    *weight(&changed, UP) = gate;
    save(&changed, "changed");
    quantize("changed", "b", (qc_quantize_options){.format = "awq"});
    qc_comparison *report = compare("a", "b");
    ck_assert_int_eq(report->marked, 2);
    ck_assert_pstr_eq(result_for(report, UP)->mistake, "misplaced");
    ASSERT_CONTAINS(result_for(report, UP)->explanation, GATE);
    qc_comparison_free(report);
}
END_TEST

static void rename_all(model *self, const char *old, const char *with) {
    for (qc_argument *each = self->tensors; each < self->tensors + self->count; each++) {
        const char *found = strstr(each->name, old);
        if (found) {
            each->name = pool_print(&memory, "%.*s%s%s", (int)(found - each->name), each->name,
                                    with, found + strlen(old));
        }
    }
}

START_TEST(prefixes_tied_heads_and_padding_match_and_the_rest_is_listed) {
    begin_with_llama();
    model changed = llama();
    qc_tensor embedding = *weight(&changed, EMBEDDING);
    *add(&changed, "lm_head.weight", embedding) = embedding;
    add(&changed, GATE ".bias", vector_view(NULL, QC_F16, INNER));
    shorten(weight(&changed, EMBEDDING));
    rename_all(&changed, "model.", "base.language_model.");
    save(&changed, "b");
    expect_sound("a", "b");

    model untied = llama();
    untied.config = "{\"tie_word_embeddings\": false}";
    drop(&untied, KEY, "weight");
    save(&untied, "a");
    qc_comparison *report = compare("a", "b");
    ck_assert_int_eq(report->unmatched_count, 2);
    ck_assert_str_eq(report->unmatched[0].name, "base.language_model.layers.0.self_attn.k_proj");
    ck_assert_str_eq(report->unmatched[1].name, "lm_head");
    ck_assert(report->unmatched[1].side == 1 && report->unmatched[1].is_missing);
    qc_comparison_free(report);
}
END_TEST

START_TEST(conv1d_is_compared_as_its_loader_takes_it) {
    write_input(NULL, (edit[MAX_EDITS]){WRITE("config.json", "{'model_type':'gpt2'}"),
                                        TENSORS(MODEL, "h.0.attn.c_attn.weight F32 [64,192] ~;"
                                                       "h.0.attn.c_proj.weight F32 [64,64] ~")});
    quantize("in", "b", (qc_quantize_options){.format = "sym4", .group_size = 32});
    expect_sound("in", "b");
}
END_TEST

/* The model that llama.cpp would convert to this file, which has 8 heads. */
static model before_conversion(const char *path) {
    static const char *const names[][2] = {{"blk.0.", BLOCK},
                                           {"token_embd", EMBEDDING},
                                           {"attn_q", "self_attn.q_proj"},
                                           {"attn_k", "self_attn.k_proj"},
                                           {"attn_v", "self_attn.v_proj"},
                                           {"attn_output", "self_attn.o_proj"},
                                           {"output_norm", "model.norm"},
                                           {"output.", "lm_head."},
                                           {"attn_norm", "input_layernorm"},
                                           {"ffn_norm", "post_attention_layernorm"},
                                           {"ffn_gate_inp", "mlp.gate"},
                                           {"ffn_down_exps.weight", "mlp.experts.down_proj"},
                                           {"ffn_gate.", "mlp.gate_proj."},
                                           {"ffn_up.", "mlp.up_proj."},
                                           {"ffn_down.", "mlp.down_proj."}};
    dequantize(path, "renamed");
    model made = load("renamed");
    for (size_t i = 0; i < LENGTH(names); i++) {
        rename_all(&made, names[i][0], names[i][1]);
    }
    int64_t head_size = weight(&made, QUERY)->shape[0] / 8;
    move_halves(weight(&made, QUERY), head_size, false);
    move_halves(weight(&made, KEY), head_size, false);
    made.config = "{\"num_attention_heads\": 8, \"num_key_value_heads\": 1}";
    return made;
}

static const char *gguf_path(const char *name) {
    return pool_print(&memory, "%s", fixture_path(pool_print(&memory, "gguf/%s", name)));
}

START_TEST(the_names_and_row_order_of_llama_cpp_are_followed) {
    const char *quantized = gguf_path("pure-q4_0.gguf");
    const char *dense = gguf_path("dense-bf16.gguf");
    enter_scratch_folder();
    model original = before_conversion(dense);
    save(&original, "a");
    expect_sound("a", quantized);
    expect_sound("a", "renamed");
    move_halves(weight(&original, KEY), 8, true);
    save(&original, "a");
    expect_one_way("a", quantized, KEY, "row-order", "are not interleaved");
}
END_TEST

START_TEST(gemma_adds_one_to_its_norms_and_llama_cpp_stores_the_sum) {
    static const char *const norms[] = {ATTENTION_NORM, FFN_NORM, "model.norm"};
    const char *dense = gguf_path("dense-bf16.gguf");
    enter_scratch_folder();
    model original = before_conversion(dense);
    original.config = "{\"model_type\": \"gemma\"}";
    for (size_t i = 0; i < LENGTH(norms); i++) {
        qc_tensor *norm = weight(&original, norms[i]);
        for (int64_t at = 0; at < norm->shape[0]; at++) {
            tensor_set_float(norm, at, tensor_float(norm, at) - 1);
        }
    }
    save(&original, "a");
    expect_sound("a", dense);
}
END_TEST

START_TEST(experts_match_whether_stacked_fused_or_apart) {
    const char *path = gguf_path("experts.gguf");
    const char *gpt_oss = pool_print(&memory, "%s", fixture_path("mxfp4-gpt-oss"));
    enter_scratch_folder();
    dequantize(gpt_oss, "b");
    expect_sound(gpt_oss, "b");

    model fused = before_conversion(path);
    const qc_tensor halves[] = {*weight(&fused, BLOCK "ffn_gate_exps"),
                                *weight(&fused, BLOCK "ffn_up_exps")};
    drop(&fused, BLOCK "ffn_gate_exps", "weight");
    drop(&fused, BLOCK "ffn_up_exps", "weight");
    model apart = fused;
    qc_tensor both = halves[0];
    both.shape[1] *= 2;
    char *stack = add(&fused, BLOCK "mlp.experts.gate_up_proj", both)->data;
    for (int i = 0; i < 2 * both.shape[0]; i++) {
        const char *name = pool_print(&memory, BLOCK "block_sparse_moe.experts.%d.w%d.weight",
                                      i / 2, i % 2 ? 3 : 1);
        qc_tensor *one =
            add(&apart, name, matrix_view(NULL, QC_F32, halves->shape[1], both.shape[2]));
        size_t bytes = qc_tensor_bytes(one);
        memcpy(one->data, (char *)halves[i % 2].data + i / 2 * bytes, bytes);
        memcpy(stack + i * bytes, one->data, bytes);
    }
    save(&fused, "fused");
    save(&apart, "apart");
    expect_sound("fused", path);
    expect_sound("apart", path);
    expect_sound("fused", "apart");
}
END_TEST

START_TEST(experts_that_were_quantized_as_they_lie_are_no_transposes) {
    write_input(NULL, (edit[MAX_EDITS]){
                          TENSORS(MODEL, "l.0.experts.down_proj F8_E4M3 [2,3,4] 3840b8c430;"
                                         "l.0.experts.down_proj_weight_scale F16 [] 0040"),
                          WRITE("config.json", "{'model_type':'llama4','quantization_config':{"
                                               "'quant_method':'modelopt','quant_algo':'FP8'}}")});
    dequantize("in", "dense");
    expect_sound("in", "dense");
}
END_TEST

static bool refuse_progress(void *context, int64_t done, int64_t total, const char *what) {
    (void)context, (void)what;
    return 2 * done < total;
}

START_TEST(it_can_be_cancelled) {
    qc_error error;
    qc_comparison *report = NULL;
    begin_with_llama();
    qc_compare_options options = {.progress.report = refuse_progress};
    ASSERT_STATUS(qc_checkpoint_compare("a", "a", &options, &report, &error), QC_ERROR_CANCELLED);
    ck_assert_ptr_null(report);
}
END_TEST

int main(void) {
    return RUN_TESTS(
        the_distance_is_that_of_the_dequantized_weights_and_about_the_expected_one,
        factors_that_a_neighbour_undoes_are_allowed, factors_that_nothing_undoes_are_faults,
        simple_mistakes_are_named, faults_show_through_factors_and_through_a_coarser_other_side,
        swapped_layers_name_each_other,
        prefixes_tied_heads_and_padding_match_and_the_rest_is_listed,
        conv1d_is_compared_as_its_loader_takes_it,
        the_names_and_row_order_of_llama_cpp_are_followed,
        gemma_adds_one_to_its_norms_and_llama_cpp_stores_the_sum,
        experts_match_whether_stacked_fused_or_apart,
        experts_that_were_quantized_as_they_lie_are_no_transposes, it_can_be_cancelled);
}
