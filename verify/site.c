#include "verify/site.h"

#include "dispatch/formats.h"
#include "verify/experts/routing.h"
#include "verify/strides.h"
#include "verify/subject.h"

#include <stdlib.h>

static bool is_among(const site *s, int input, int which) {
    return s->inputs[input] && !(s->flags[input] & QC_ARG_SCRATCH) &&
           which & (s->flags[input] & QC_ARG_WEIGHT ? WEIGHTS : ACTIVATIONS);
}

static size_t alignment_of(const trial *t, const qc_tensor *tensor) {
    size_t element = qc_dtype_bytes(tensor->dtype);
    return t->alignment > element ? t->alignment : element;
}

static qc_status place_tensor(site *s, qc_argument *argument, const region **placed,
                              qc_error *error) {
    const trial *t = s->trial;
    qc_tensor *tensor = &argument->tensor;
    if (t->view != VIEW_NONE && (!*t->viewed || strcmp(t->viewed, argument->name) == 0)) {
        strides_make_view(tensor, t->view, alignment_of(t, tensor));
    }
    TRY(region_add(s->memory, argument->name, strides_span_bytes(tensor), alignment_of(t, tensor),
                   placed, error));
    tensor->data = (*placed)->data;
    return QC_OK;
}

static qc_status add_input(site *s, const operation *op, int i, const site *weights_from,
                           qc_error *error) {
    qc_argument *input = &s->call.inputs[i];
    const qc_argument_info *info = input_info(op, input->name);
    s->flags[i] = info->flags;
    if (weights_from && info->flags & QC_ARG_WEIGHT) {
        input->tensor = *qc_input(&weights_from->call, input->name);
        return QC_OK;
    }
    if (s->trial->strided && info == &op->info.inputs[0] && input->tensor.rank == 2) {
        strides_spread_rows(&input->tensor, alignment_of(s->trial, &input->tensor));
    }
    return place_tensor(s, input, &s->inputs[i], error);
}

qc_status site_create(site *s, region_set *memory, const trial *t, const qc_call *call,
                      const site *weights_from, qc_error *error) {
    *s = (site){.memory = memory, .trial = t, .call = *call};
    const operation *op = NULL;
    TRY(operation_find(call->format, call->op, &op, error));
    for (int i = 0; i < QC_MAX_INPUTS && call->inputs[i].name; i++) {
        if (tensor_present(&call->inputs[i].tensor)) {
            TRY(add_input(s, op, i, weights_from, error));
        }
    }
    for (int i = 0; i < QC_MAX_OUTPUTS; i++) {
        qc_tensor *output = &s->call.outputs[i].tensor;
        output->data = NULL;
        if (tensor_present(output) && !(t->omitted & QC_BIT(i))) {
            TRY(place_tensor(s, &s->call.outputs[i], &s->outputs[i], error));
        }
    }
    return QC_OK;
}

/* What a region should hold. `*owned` is for free(). NULL if memory ran out. */
static const void *image_of(const site *s, int input, const qc_call *source, void **owned) {
    const qc_tensor *placed = &s->call.inputs[input].tensor;
    const char *rows = qc_input(source, s->call.inputs[input].name)->data;
    *owned = NULL;
    if (!tensor_has_strides(placed)) {
        return rows ? rows : "";
    }
    char *image = malloc(s->inputs[input]->bytes);
    if (image) {
        memset(image, s->trial->margin_fill, s->inputs[input]->bytes);
        strides_scatter(placed, rows, image);
    }
    *owned = image;
    return image;
}

static qc_status copy(const site *s, void *to, const void *from, size_t bytes, qc_error *error) {
    return s->memory->device->copy(s->memory->device, to, from, bytes, s->memory->stream, error);
}

static qc_status fill(const site *s, const region *r, uint8_t value, qc_error *error) {
    return s->memory->device->fill(s->memory->device, r->data, value, r->bytes, s->memory->stream,
                                   error);
}

qc_status site_load(const site *s, const qc_call *source, int which, qc_error *error) {
    for (int i = 0; i < QC_MAX_INPUTS; i++) {
        if (is_among(s, i, which)) {
            void *owned = NULL;
            const void *image = image_of(s, i, source, &owned);
            qc_status status = image
                                   ? copy(s, s->inputs[i]->data, image, s->inputs[i]->bytes, error)
                                   : OUT_OF_MEMORY(error);
            free(owned);
            TRY(status);
        }
    }
    return QC_OK;
}

qc_status site_check(const site *s, const qc_call *source, int which, bool *changed,
                     qc_error *description, qc_error *error) {
    *changed = false;
    for (int i = 0; i < QC_MAX_INPUTS && !*changed; i++) {
        if (!is_among(s, i, which)) {
            continue;
        }
        void *owned = NULL;
        int64_t offset = -1;
        const void *image = image_of(s, i, source, &owned);
        qc_status status = image ? region_compare(s->memory, s->inputs[i], image, &offset, error)
                                 : OUT_OF_MEMORY(error);
        free(owned);
        TRY(status);
        if (offset >= 0) {
            const qc_argument *input = &s->call.inputs[i];
            *changed = true;
            qc_describe(description, "it changed its input %s, first at element %" PRId64,
                        input->name, offset / (int64_t)qc_dtype_bytes(input->tensor.dtype));
        }
    }
    return QC_OK;
}

qc_status site_copy(const site *to, const site *from, int which, qc_error *error) {
    for (int i = 0; i < QC_MAX_INPUTS; i++) {
        if (is_among(to, i, which)) {
            TRY(copy(to, to->inputs[i]->data, from->inputs[i]->data, to->inputs[i]->bytes, error));
        }
    }
    return QC_OK;
}

qc_status site_poison(const site *s, int which, qc_error *error) {
    for (int i = 0; i < QC_MAX_INPUTS; i++) {
        if (is_among(s, i, which)) {
            TRY(fill(s, s->inputs[i], POISON_BYTE, error));
        }
    }
    return QC_OK;
}

qc_status site_soil(const site *s, qc_error *error) {
    for (int i = 0; i < QC_MAX_INPUTS; i++) {
        if (s->inputs[i] && s->flags[i] & QC_ARG_SCRATCH) {
            TRY(fill(s, s->inputs[i], s->trial->workspace_fill, error));
        }
    }
    for (int i = 0; i < QC_MAX_OUTPUTS; i++) {
        if (s->outputs[i]) {
            TRY(fill(s, s->outputs[i], s->trial->output_fill, error));
        }
    }
    return QC_OK;
}

/* Fetches an output that is a view, and notes whether its gaps still hold what they were given. */
static qc_status fetch_view(site *s, int output, qc_tensor *fetched, qc_error *error) {
    const region *r = s->outputs[output];
    const qc_argument *placed = &s->call.outputs[output];
    uint8_t *span = malloc(2 * r->bytes + 1);
    qc_status status = span ? copy(s, span, r->data, r->bytes, error) : OUT_OF_MEMORY(error);
    if (status == QC_OK) {
        uint8_t *intact = span + r->bytes;
        strides_gather(&placed->tensor, span, fetched->data);
        memset(intact, s->trial->output_fill, r->bytes);
        strides_scatter(&placed->tensor, fetched->data, intact);
        s->gap_written = memcmp(span, intact, r->bytes) != 0 ? placed->name : s->gap_written;
    }
    free(span);
    return status;
}

/* Padding rows may hold anything, so no comparison may see them. Scenarios change the counts, and
 * only the site knows which it has now. */
static qc_status hide_padding(const site *s, const qc_tensor *y, qc_error *error) {
    const qc_tensor *placed = qc_input(&s->call, "expert_counts");
    if (!tensor_present(placed)) {
        return QC_OK;
    }
    size_t count = (size_t)placed->shape[0];
    size_t span_bytes = strides_span_bytes(placed);
    int32_t *counts = malloc(count * sizeof *counts + span_bytes);
    qc_status status =
        counts ? copy(s, counts + count, placed->data, span_bytes, error) : OUT_OF_MEMORY(error);
    if (status == QC_OK) {
        strides_gather(placed, counts + count, counts);
        blank_padding_rows(&s->call, counts, y);
    }
    free(counts);
    return status;
}

qc_status site_fetch(site *s, qc_tensor *outputs, qc_error *error) {
    for (int i = 0; i < QC_MAX_OUTPUTS; i++) {
        const qc_tensor *placed = &s->call.outputs[i].tensor;
        if (!s->outputs[i]) {
            continue;
        }
        if (!outputs[i].data) {
            outputs[i] = (qc_tensor){.dtype = placed->dtype, .rank = placed->rank};
            memcpy(outputs[i].shape, placed->shape, sizeof placed->shape);
            TRY(qc_tensor_allocate(&outputs[i], error));
        }
        TRY(tensor_has_strides(placed)
                ? fetch_view(s, i, &outputs[i], error)
                : copy(s, outputs[i].data, placed->data, qc_tensor_bytes(placed), error));
    }
    return hide_padding(s, &outputs[0], error);
}

qc_call site_weights_only(const site *s) {
    qc_call call = s->call;
    for (int i = 0; i < QC_MAX_INPUTS; i++) {
        if (!(s->flags[i] & QC_ARG_WEIGHT)) {
            call.inputs[i].tensor.data = NULL;
        }
    }
    for (int i = 0; i < QC_MAX_OUTPUTS; i++) {
        call.outputs[i].tensor.data = NULL;
    }
    return call;
}
