#include "checkpoint/stacks.h"

#include "base/tensor.h"

#include <inttypes.h>

stored_tensor stored_slice(const stored_tensor *whole, int64_t index) {
    stored_tensor slice = *whole;
    slice.info.bytes = whole->info.bytes / whole->info.shape[0];
    slice.info.rank--;
    slice.info.shape++;
    slice.begin += (uint64_t)(index * slice.info.bytes);
    slice.end = slice.begin + (uint64_t)slice.info.bytes;
    return slice;
}

static bool is_shared(const stored_tensor *tensor, int64_t experts) {
    return has_one_element(tensor) && (experts > 1 || tensor->info.rank == 0);
}

static bool expect_stacked(qc_checkpoint *self, const stored_tensor *tensor, int64_t experts) {
    if (!tensor || is_shared(tensor, experts) ||
        (tensor->info.rank > 0 && tensor->info.shape[0] == experts && tensor->info.bytes > 0)) {
        return true;
    }
    qc_tensor view = stored_view(tensor);
    return log_problem(&self->log, &bad_tensor, tensor->info.file, tensor->info.name,
                       "its shape is %s, but it must hold something for each of %" PRId64
                       " experts",
                       tensor_shape_text(&view).text, experts);
}

static bool expect_stack(qc_checkpoint *self, const layer_entry *whole, int64_t experts) {
    bool is_sound = expect_stacked(self, whole->bias, experts);
    for (int i = 0; is_sound && i < MAX_PARTS; i++) {
        is_sound = expect_stacked(self, whole->parts[i], experts);
    }
    return is_sound &&
           ((int64_t)self->layers.count + experts <= MAX_TENSORS ||
            log_problem(&self->log, &past_limit, whole->parts[0]->info.file, whole->info.name,
                        "its %" PRId64 " experts pass the limit of %d layers", experts,
                        MAX_TENSORS));
}

/* NULL for a part that is absent, and if memory ran out. */
static stored_tensor *part_of_expert(pool *memory, stored_tensor *tensor,
                                     const qc_stored_layer *expert) {
    if (!tensor || is_shared(tensor, expert->experts)) {
        return tensor;
    }
    tensor->checked = true; /* its slices will be */
    stored_tensor *slice = pool_allocate(memory, 1, sizeof *slice);
    if (slice) {
        *slice = stored_slice(tensor, expert->expert);
    }
    return slice;
}

static bool take_slices(pool *memory, const layer_entry *whole, layer_entry *expert) {
    for (int i = 0; i < MAX_PARTS; i++) {
        expert->parts[i] = part_of_expert(memory, whole->parts[i], &expert->info);
    }
    expert->bias = part_of_expert(memory, whole->bias, &expert->info);
    return !memory->exhausted;
}

void add_stacked_layers(qc_checkpoint *checkpoint, const layer_entry *whole,
                        const char *weight_name, void *config) {
    pool *memory = &checkpoint->log.memory;
    const qc_stored_tensor *codes = &whole->parts[0]->info;
    int64_t experts = codes->rank > 0 ? codes->shape[0] : 1;
    expert_stack *stack = pool_allocate(memory, 1, sizeof *stack);
    if (!stack || !expect_stack(checkpoint, whole, experts)) {
        return;
    }
    *stack = (expert_stack){weight_name, whole->layout->dense_is_transposed, whole->bias};
    layer_entry layer = *whole;
    layer.stack = stack;
    layer.info.stack = whole->info.name;
    layer.info.experts = (int32_t)experts;
    if (!take_slices(memory, whole, &layer) || !describe_layer(checkpoint, config, &layer)) {
        return;
    }
    layer.info.bytes /= experts;
    do {
        layer.info.name = pool_print(memory, "%s.%d", whole->info.name, layer.info.expert);
        LIST_ADD(memory, checkpoint->layers, layer);
    } while (++layer.info.expert < experts && take_slices(memory, whole, &layer));
}
