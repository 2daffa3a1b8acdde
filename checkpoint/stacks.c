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

static stored_tensor *keep(pool *memory, stored_tensor tensor) {
    stored_tensor *kept = pool_allocate(memory, 1, sizeof *kept);
    if (kept) {
        *kept = tensor;
    }
    return kept;
}

/* `earlier` is the previous expert's part, or NULL for the first expert. It is moved on, rather
 * than cut anew, because `describe` may have relabelled it. */
static stored_tensor *next_slice(pool *memory, stored_tensor *whole, stored_tensor *earlier,
                                 int64_t experts) {
    if (!whole || is_shared(whole, experts)) {
        return earlier ? earlier : whole;
    }
    stored_tensor slice = earlier ? *earlier : stored_slice(whole, 0);
    uint64_t step = earlier ? (uint64_t)(whole->info.bytes / experts) : 0;
    slice.begin += step;
    slice.end += step;
    whole->checked = true; /* its slices will be */
    return keep(memory, slice);
}

static bool take_slices(pool *memory, const layer_entry *whole, layer_entry *expert) {
    bool is_first = expert->info.expert == 0;
    int64_t experts = expert->info.experts;
    for (int i = 0; i < MAX_PARTS; i++) {
        stored_tensor *earlier = is_first ? NULL : expert->parts[i];
        expert->parts[i] = next_slice(memory, whole->parts[i], earlier, experts);
    }
    expert->bias = next_slice(memory, whole->bias, is_first ? NULL : expert->bias, experts);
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
