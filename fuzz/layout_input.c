#include "fuzz/layout_input.h"

#include "runtime/layer.h"

enum {
    DAMAGE_CHOICES = 20, /* more than a layer has numbers, so that many inputs are whole */
    SEED_COUNT = 64,
    SEED_NOISE_BYTES = 128,
    WILD_SEED_PERIOD = 4 /* one seed in so many has floats of any size */
};

int64_t choose(layout_input *in, int64_t count) {
    size_t at = in->choices++;
    REQUIRE(at < CHOICE_BYTES, "a target makes more choices than an input has bytes for");
    return at < in->size ? in->data[at] % count : 0;
}

qc_dtype choose_dtype(layout_input *in) {
    static const qc_dtype floats[] = {QC_F32, QC_F16, QC_BF16};
    return floats[choose(in, LENGTH(floats))];
}

int64_t maybe_damage(layout_input *in, int64_t value) {
    if (in->until_damage-- != 0) {
        return value;
    }
    in->damaged = true;
    return in->size % 2 ? value + 1 : value - 1;
}

qc_tensor allocate_zeros(layout_input *in, qc_tensor tensor) {
    REQUIRE(in->made_count < MAX_FILLED_TENSORS && qc_tensor_allocate(&tensor, NULL) == QC_OK,
            "no room for a tensor");
    memset(tensor.data, 0, qc_tensor_bytes(&tensor));
    return in->made[in->made_count++] = tensor;
}

qc_tensor fill(layout_input *in, qc_tensor tensor) {
    int64_t *length = &tensor.shape[in->size / 2 % (size_t)tensor.rank];
    *length = max_i64(maybe_damage(in, *length), 0);
    tensor = allocate_zeros(in, tensor);
    size_t size = qc_tensor_bytes(&tensor);
    size_t supply = in->size > CHOICE_BYTES ? in->size - CHOICE_BYTES : 0;
    for (size_t done = 0; supply > 0 && done < size;) {
        size_t from = in->filled % supply;
        size_t run = (size_t)min_i64((int64_t)(supply - from), (int64_t)(size - done));
        memcpy((char *)tensor.data + done, in->data + CHOICE_BYTES + from, run);
        done += run;
        in->filled += run;
    }
    return tensor;
}

qc_tensor fill_matrix(layout_input *in, qc_dtype dtype, int64_t rows, int64_t columns) {
    return fill(in, matrix_view(NULL, dtype, rows, columns));
}

qc_tensor fill_vector(layout_input *in, qc_dtype dtype, int64_t count) {
    return fill(in, vector_view(NULL, dtype, count));
}

qc_call call_of(const qc_call *weights, const char *op) {
    return call_for(weights, weights->format, op);
}

bool try_op(const qc_call *weights, const char *op) {
    qc_call call = call_of(weights, op);
    bool ran = run_everywhere(&call);
    qc_free_outputs(&call);
    return ran;
}

void require_round_trip(const qc_call *weights, const qc_call *expected) {
    qc_call unpack = call_of(weights, "unpack");
    if (!run_everywhere(&unpack)) {
        return;
    }
    qc_call pack = call_of(weights, "pack");
    memcpy(pack.inputs, unpack.outputs, sizeof unpack.outputs);
    REQUIRE(run_everywhere(&pack), "%s cannot pack what it unpacked", weights->format);
    for (int i = 0; i < QC_MAX_OUTPUTS && pack.outputs[i].name; i++) {
        const qc_tensor *before = qc_input(expected, pack.outputs[i].name);
        const qc_tensor *after = &pack.outputs[i].tensor;
        bool same = before->dtype == after->dtype;
        if (same && tensor_present(after)) {
            same = tensor_same_shape(before, after) &&
                   memcmp(before->data, after->data, qc_tensor_bytes(before)) == 0;
        }
        REQUIRE(same, "%s: packing after unpacking changed %s", weights->format,
                pack.outputs[i].name);
    }
    qc_free_outputs(&pack);
    qc_free_outputs(&unpack);
}

bool run_layout(bool (*layout)(layout_input *in), const uint8_t *data, size_t size) {
    layout_input in = {.data = data, .size = size};
    in.until_damage = choose(&in, DAMAGE_CHOICES);
    bool valid = layout(&in);
    while (in.made_count > 0) {
        qc_tensor_free(&in.made[--in.made_count]);
    }
    return valid;
}

/* As the high byte of an f32, f16 or bf16, this gives a moderate size, and keeps the sign. */
static uint8_t moderate_high_byte(uint8_t noise) {
    const uint8_t sign_and_low_bits = 0x83;
    const uint8_t middle_exponent = 0x3c;
    return (noise & sign_and_low_bits) | middle_exponent;
}

void seed_layout(const fuzz_target *self, bytes_list *seeds) {
    (void)self;
    for (uint64_t number = 0; number < SEED_COUNT; number++) {
        rng random = rng_seeded(0, number);
        uint8_t seed[CHOICE_BYTES + SEED_NOISE_BYTES];
        for (size_t i = 0; i < sizeof seed; i++) {
            seed[i] = (uint8_t)rng_next(&random);
            if (i >= CHOICE_BYTES && i % 2 == 1 && number % WILD_SEED_PERIOD != 0) {
                seed[i] = moderate_high_byte(seed[i]);
            }
        }
        list_add(seeds, bytes_copy(seed, sizeof seed));
    }
}

/* Half of the changes go to the choices, which are few among the bytes. */
void mutate_layout(mutator *self, byte_string *input) {
    if (input->size >= CHOICE_BYTES && rng_bool(&self->random)) {
        input->data[rng_below(&self->random, CHOICE_BYTES)] = (uint8_t)rng_next(&self->random);
    } else {
        mutate_bytes(self, input);
    }
}
