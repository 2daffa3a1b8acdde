#include "timing/slots.h"

#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"

#include <stdlib.h>

enum {
    MOST_SHARING = 32,
    PIECES_IN_A_SLICE = 4,
    LONGEST_PIECE_BYTES = 4096,
    UPLOAD_BYTES = 2 << 20
};

size_t padded_bytes(const qc_tensor *tensor) {
    return (size_t)round_up((int64_t)qc_tensor_bytes(tensor), TENSOR_ALIGNMENT);
}

static bool is_on_host(const slots *s) {
    return s->memory.device->is_host;
}

static qc_status copy(const slots *s, void *to, const void *from, size_t bytes, qc_error *error) {
    return s->memory.device->copy(s->memory.device, to, from, bytes, s->stream, error);
}

static bool is_sliced(const slots *s, int input) {
    return s->work->slicing.inputs[input].run_bytes > 0;
}

/* The largest sliced input: x, the weight or its codes. */
static int main_input(const slots *s) {
    const qc_argument *inputs = s->work->call.inputs;
    int main = 0;
    for (int i = 1; i < QC_MAX_INPUTS; i++) {
        if (is_sliced(s, i) && (!is_sliced(s, main) || qc_tensor_bytes(&inputs[i].tensor) >
                                                           qc_tensor_bytes(&inputs[main].tensor))) {
            main = i;
        }
    }
    return main;
}

/* In a model a product finds x in the cache. Nothing can be rewritten between the calls of a graph,
 * and an x of each call's own would be read from memory. So successive calls read the same memory
 * from different offsets, all less than a row, which makes every row different in each. Routed rows
 * are planted side by side, and would overwrite each other there. */
size_t slots_sharing(const slots *s) {
    if (is_on_host(s) || !is_product(&s->work->call) || s->work->call.experts) {
        return 1;
    }
    int64_t offsets = (int64_t)s->work->slicing.inputs[main_input(s)].run_bytes / TENSOR_ALIGNMENT;
    return (size_t)max_i64(min_i64(offsets, MOST_SHARING), 1);
}

static size_t input_sharing(const slots *s, int input) {
    return input == main_input(s) ? slots_sharing(s) : 1;
}

/* Of the memory that one group of slots shares. */
static size_t group_bytes(const slots *s, int input) {
    return padded_bytes(&s->work->call.inputs[input].tensor) +
           (input_sharing(s, input) - 1) * TENSOR_ALIGNMENT;
}

/* The offsets close in from both ends, so that after the first two a call reads only what the two
 * before it have read. */
static size_t input_offset(const slots *s, int input, size_t slot) {
    size_t sharing = input_sharing(s, input);
    size_t turn = slot % sharing;
    size_t shift = turn % 2 == 0 ? turn / 2 : sharing - 1 - turn / 2;
    return slot / sharing * group_bytes(s, input) + shift * TENSOR_ALIGNMENT;
}

static size_t input_span(const slots *s, int input, size_t count) {
    return (size_t)ceil_div((int64_t)count, (int64_t)input_sharing(s, input)) *
           group_bytes(s, input);
}

static char *output_at(const slots *s, int output, size_t slot) {
    size_t stride = s->own_outputs ? 0 : padded_bytes(&s->work->call.outputs[output].tensor);
    return s->outputs[output] + slot * stride;
}

static char *writable_input(const slots *s, int input, size_t slot) {
    return (is_on_host(s) ? s->inputs : s->pending)[input] + input_offset(s, input, slot);
}

size_t slot_bytes(const slots *s) {
    size_t bytes = 0;
    for (int i = 0; i < QC_MAX_INPUTS; i++) {
        bytes += is_sliced(s, i) ? 2 * group_bytes(s, i) / input_sharing(s, i) : 0;
    }
    for (int i = 0; i < QC_MAX_OUTPUTS; i++) {
        bytes += padded_bytes(&s->work->call.outputs[i].tensor);
    }
    return bytes;
}

static qc_status allocate(slots *s, size_t bytes, char **memory, qc_error *error) {
    void *block = NULL;
    TRY(staging_allocate(&s->memory, bytes, &block, error));
    *memory = block;
    return QC_OK;
}

qc_status slots_allocate(slots *s, size_t count, qc_error *error) {
    s->count = count;
    for (int i = 0; i < QC_MAX_INPUTS; i++) {
        if (is_sliced(s, i)) {
            TRY(allocate(s, input_span(s, i, count), &s->inputs[i], error));
            TRY(is_on_host(s) ? QC_OK
                              : allocate(s, input_span(s, i, count), &s->pending[i], error));
        }
    }
    for (int i = 0; i < QC_MAX_OUTPUTS; i++) {
        const qc_tensor *output = &s->work->call.outputs[i].tensor;
        if (tensor_present(output)) {
            TRY(allocate(s, padded_bytes(output) * (s->own_outputs ? 1 : count), &s->outputs[i],
                         error));
        }
    }
    return QC_OK;
}

void slots_release(slots *s) {
    staging_release(&s->memory);
}

void slots_bind(const slots *s, size_t slot, qc_call *call) {
    for (int i = 0; i < QC_MAX_INPUTS; i++) {
        if (s->inputs[i]) {
            call->inputs[i].tensor.data = s->inputs[i] + input_offset(s, i, slot);
        }
    }
    for (int i = 0; i < QC_MAX_OUTPUTS; i++) {
        if (s->outputs[i]) {
            call->outputs[i].tensor.data = s->own_outputs ? NULL : output_at(s, i, slot);
        }
    }
}

/* Filler is cut from the probe at multiples of this. Any element of the main input can stand in any
 * place. The others keep their places in a slice, since packed zero points may have to. */
static size_t grain_bytes(const slots *s, int input) {
    return input == main_input(s) ? qc_dtype_bytes(s->work->call.inputs[input].tensor.dtype)
                                  : s->work->slicing.inputs[input].run_bytes;
}

static size_t random_offset(slots *s, size_t most, size_t grain) {
    return (size_t)rng_between(&s->random, 0, (int64_t)(most / grain)) * grain;
}

/* Each slice is made of several pieces from random places in the probe. It looks like the probe's,
 * and no kernel has seen it before. */
static void scramble_host(slots *s, int input, char *to, size_t bytes) {
    const qc_tensor *source = &s->work->probe.inputs[input].tensor;
    const tensor_slicing *layout = &s->work->slicing.inputs[input];
    size_t grain = grain_bytes(s, input);
    int64_t wanted = min_i64((int64_t)(layout->runs * layout->run_bytes) / PIECES_IN_A_SLICE,
                             LONGEST_PIECE_BYTES);
    size_t piece = (size_t)max_i64(wanted / (int64_t)grain, 1) * grain;
    size_t last_start = qc_tensor_bytes(source) - piece;
    for (size_t done = 0; done < bytes; done += piece) {
        const char *from = (const char *)source->data + random_offset(s, last_start, grain);
        memcpy(to + done, from, piece < bytes - done ? piece : bytes - done);
    }
}

/* A long upload would leave the device idle, and so cooler and faster than it is in use. The start
 * is uploaded, and the rest copied from random offsets in it, so that its slices differ too. */
static qc_status scramble_device(slots *s, int input, char *to, size_t bytes, qc_error *error) {
    size_t grain = grain_bytes(s, input);
    size_t head = (size_t)min_i64((int64_t)bytes, round_up(UPLOAD_BYTES, (int64_t)grain));
    char *filler = malloc(head);
    if (!filler) {
        return OUT_OF_MEMORY(error);
    }
    scramble_host(s, input, filler, head);
    qc_status status = copy(s, to, filler, head, error);
    free(filler);
    for (size_t done = head; status == QC_OK && done < bytes;) {
        size_t offset = random_offset(s, head / 2, grain);
        size_t length = (size_t)min_i64((int64_t)(head - offset), (int64_t)(bytes - done));
        status = copy(s, to + done, to + offset, length, error);
        done += length;
    }
    return status;
}

qc_status slots_scramble(slots *s, size_t first, size_t count, qc_error *error) {
    for (int i = 0; i < QC_MAX_INPUTS; i++) {
        if (s->inputs[i] && !is_on_host(s)) {
            TRY(scramble_device(s, i, s->pending[i], input_span(s, i, count), error));
        }
        for (size_t slot = first; s->inputs[i] && is_on_host(s) && slot < first + count; slot++) {
            scramble_host(s, i, writable_input(s, i, slot), group_bytes(s, i));
        }
    }
    return QC_OK;
}

qc_status slots_poison(const slots *s, size_t first, size_t count, qc_error *error) {
    const qc_device *device = s->memory.device;
    for (int i = 0; i < QC_MAX_OUTPUTS && !s->own_outputs; i++) {
        if (s->outputs[i]) {
            size_t bytes = count * padded_bytes(&s->work->call.outputs[i].tensor);
            TRY(device->fill(device, output_at(s, i, first), POISON_BYTE, bytes, s->stream, error));
        }
    }
    return QC_OK;
}

qc_status slots_publish(const slots *s, size_t count, qc_error *error) {
    for (int i = 0; i < QC_MAX_INPUTS; i++) {
        if (s->pending[i]) {
            TRY(copy(s, s->inputs[i], s->pending[i], input_span(s, i, count), error));
        }
    }
    return QC_OK;
}

/* One slice of a tensor that starts at `data`. */
typedef struct slice_address {
    char *data;
    const qc_tensor *tensor;
    int64_t index;
} slice_address;

static char *run_of(slice_address slice, const tensor_slicing *layout, size_t run) {
    return slice.data + run * (qc_tensor_bytes(slice.tensor) / layout->runs) +
           (size_t)slice.index * layout->run_bytes;
}

static qc_status copy_slice(const slots *s, const tensor_slicing *layout, slice_address to,
                            slice_address from, qc_error *error) {
    if (layout->run_bytes == 0) {
        return copy(s, to.data, from.data, qc_tensor_bytes(to.tensor), error);
    }
    for (size_t run = 0; run < layout->runs; run++) {
        TRY(copy(s, run_of(to, layout, run), run_of(from, layout, run), layout->run_bytes, error));
    }
    return QC_OK;
}

qc_status slots_plant(const slots *s, size_t slot, int64_t to, int64_t from, qc_error *error) {
    const workload *w = s->work;
    for (int i = 0; i < QC_MAX_INPUTS; i++) {
        if (s->inputs[i]) {
            const qc_tensor *source = &w->probe.inputs[i].tensor;
            slice_address place = {writable_input(s, i, slot), &w->call.inputs[i].tensor, to};
            TRY(copy_slice(s, &w->slicing.inputs[i], place,
                           (slice_address){source->data, source, from}, error));
        }
    }
    return QC_OK;
}

qc_status slots_collect(const slots *s, size_t slot, int64_t from, const qc_tensor *answers,
                        int64_t to, qc_error *error) {
    const workload *w = s->work;
    for (int i = 0; i < QC_MAX_OUTPUTS; i++) {
        if (s->outputs[i]) {
            slice_address place = {output_at(s, i, slot), &w->call.outputs[i].tensor, from};
            TRY(copy_slice(s, &w->slicing.outputs[i],
                           (slice_address){answers[i].data, &answers[i], to}, place, error));
        }
    }
    return QC_OK;
}
