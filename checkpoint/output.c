#include "checkpoint/output.h"

#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "checkpoint/conv1d.h"
#include "checkpoint/roles.h"

#include <inttypes.h>
#include <stdlib.h>

#define DEFAULT_SHARD_BYTES INT64_C(5000000000)

enum {
    PIECE_BYTES = 8 << 20,
    SHARD_TENSORS = 200000, /* keeps a header well below its limit */
    PARALLEL_ELEMENTS = 1 << 16
};

/* transformers refuses a file that does not name its framework. */
static const qc_metadata framework = {"format", "pt"};

qc_status output_progress(output *to, const char *what, qc_error *error) {
    return progress_continues(&to->destination->progress, to->written_bytes,
                              max_i64(to->total_bytes, 1), what)
               ? QC_OK
               : QC_FAIL(error, QC_ERROR_CANCELLED, "cancelled; nothing was written");
}

/* A quantized checkpoint is for its format's loaders, which all take transformers' name. */
static const char *weights_base(const output *to) {
    bool for_diffusers = !to->format && to->source && is_diffusers_model(to->source);
    return for_diffusers ? DIFFUSERS_BASE : TRANSFORMERS_BASE;
}

static qc_status add_shard(output *to, size_t first, size_t end, qc_error *error) {
    shard_plan shard = {.end = end};
    stored_tensor *tensors = end ? to->tensors.items + first : NULL;
    qc_metadata metadata[] = {framework, {CONV1D_METADATA_KEY, ""}};
    if (first == 0 && to->format && to->source) {
        metadata[1].value =
            list_conv1d_layers(&to->memory, to->source, to->layers.items, to->layers.count);
    }
    TRY(writer_plan(&to->memory, tensors, end - first, metadata, *metadata[1].value ? 2 : 1,
                    &shard.header, error));
    LIST_ADD(&to->memory, to->shards, shard);
    return QC_OK;
}

static qc_status plan_shards(output *to, qc_error *error) {
    bool may_shard = !to->format || !to->format->single_file;
    int64_t limit = to->destination->shard_bytes;
    limit = limit > 0 ? limit : DEFAULT_SHARD_BYTES;
    size_t first = 0;
    int64_t bytes = 0;
    for (size_t i = 0; i < to->tensors.count; i++) {
        int64_t size = to->tensors.items[i].info.bytes;
        if (may_shard && i > first && (bytes + size > limit || i - first == SHARD_TENSORS)) {
            TRY(add_shard(to, first, i, error));
            first = i;
            bytes = 0;
        }
        bytes += size;
        to->total_bytes += size;
    }
    TRY(add_shard(to, first, to->tensors.count, error));
    if (to->tensors.count > MAX_TENSORS || to->shards.count > MAX_SHARDS) {
        return QC_FAIL(error, QC_ERROR_SHAPE,
                       "the output would have %zu tensors in %zu files, and could not be read "
                       "back: the limits are %d and %d",
                       to->tensors.count, to->shards.count, MAX_TENSORS, MAX_SHARDS);
    }
    const char *base = weights_base(to);
    size_t count = to->shards.count;
    for (size_t i = 0; i < count; i++) {
        to->shards.items[i].name =
            count == 1
                ? pool_print(&to->memory, "%s" WEIGHTS_SUFFIX, base)
                : pool_print(&to->memory, "%s-%05zu-of-%05zu" WEIGHTS_SUFFIX, base, i + 1, count);
    }
    return to->memory.exhausted ? OUT_OF_MEMORY(error) : QC_OK;
}

/* The header goes last, so that an unfinished file is not valid. */
static qc_status close_shard(output *to, qc_error *error) {
    span header = to->shards.items[to->next_shard - 1].header;
    return sink_finish(&to->file, sink_write(&to->file, 0, header.text, header.size, error), error);
}

static qc_status open_shard(output *to, qc_error *error) {
    return staging_dir_create(&to->staging, to->shards.items[to->next_shard++].name, &to->file,
                              error);
}

static qc_dtype written_dtype(const output *to, qc_dtype dtype) {
    return to->dtype != QC_NONE && is_float_dtype(dtype) ? to->dtype : dtype;
}

static void plan_tensor(output *to, stored_tensor tensor) {
    const element_type *type = element_type_of(written_dtype(to, tensor.type->dtype));
    if (type && type != tensor.type) {
        tensor.info.bytes = tensor.info.bytes / (tensor.type->bits / 8) * (type->bits / 8);
        tensor.type = type;
    }
    LIST_ADD(&to->memory, to->tensors, tensor);
}

static qc_status begin_tensor(output *to, const stored_tensor **planned, qc_error *error) {
    if (to->next_tensor == to->shards.items[to->next_shard - 1].end) {
        TRY(close_shard(to, error));
        TRY(open_shard(to, error));
    }
    *planned = &to->tensors.items[to->next_tensor++];
    return QC_OK;
}

/* Returns whether a finite value became infinite. */
static bool convert_floats(const qc_tensor *from, const qc_tensor *to) {
    int overflowed = 0;
#pragma omp parallel for reduction(| : overflowed) if (from->shape[0] >= PARALLEL_ELEMENTS)
    for (int64_t i = 0; i < from->shape[0]; i++) {
        float value = tensor_float(from, i);
        tensor_set_float(to, i, value);
        overflowed |= isfinite(value) && !isfinite(tensor_float(to, i));
    }
    return overflowed;
}

static qc_status write_converted(output *to, const stored_tensor *planned, const qc_tensor *piece,
                                 int64_t first, qc_error *error) {
    qc_tensor converted = vector_view(NULL, planned->type->dtype, piece->shape[0]);
    TRY(qc_tensor_allocate(&converted, error));
    name_list *overflowed = &to->overflowed;
    bool overflows = convert_floats(piece, &converted);
    if (overflows && is_parameter(&planned->info)) {
        qc_tensor_free(&converted);
        return QC_FAIL(error, QC_ERROR_VALUE,
                       "%.300s has values too large for %s, so nothing was written; use f32",
                       planned->info.name, qc_dtype_name(planned->type->dtype));
    }
    if (overflows &&
        (!overflowed->count || overflowed->items[overflowed->count - 1] != planned->info.name)) {
        LIST_ADD(&to->memory, *overflowed, planned->info.name);
    }
    int64_t offset = (int64_t)planned->begin + first * (planned->type->bits / 8);
    qc_status status =
        sink_write(&to->file, offset, converted.data, qc_tensor_bytes(&converted), error);
    to->written_bytes += (int64_t)qc_tensor_bytes(&converted);
    qc_tensor_free(&converted);
    return status;
}

/* `data` is the bytes from `at` on of a tensor of `dtype`. */
static qc_status write_piece(output *to, const stored_tensor *planned, qc_dtype dtype, int64_t at,
                             void *data, int64_t bytes, qc_error *error) {
    TRY(output_progress(to, planned->info.name, error));
    if (dtype != planned->type->dtype) {
        int64_t width = (int64_t)qc_dtype_bytes(dtype);
        qc_tensor piece = vector_view(data, dtype, bytes / width);
        return write_converted(to, planned, &piece, at / width, error);
    }
    to->written_bytes += bytes;
    return sink_write(&to->file, (int64_t)planned->begin + at, data, bytes, error);
}

/* The tensor's bytes go to those from `start` on, as counted in its own dtype. */
static qc_status write_pieces(output *to, const stored_tensor *planned, const qc_tensor *tensor,
                              int64_t start, qc_error *error) {
    int64_t bytes = (int64_t)qc_tensor_bytes(tensor);
    for (int64_t at = 0; at < bytes; at += PIECE_BYTES) {
        TRY(write_piece(to, planned, tensor->dtype, start + at, (char *)tensor->data + at,
                        min_i64(bytes - at, PIECE_BYTES), error));
    }
    return QC_OK;
}

qc_status output_tensor(output *to, const char *name, const qc_tensor *tensor, qc_error *error) {
    if (!to->writing) {
        stored_tensor described;
        TRY(describe_tensor(&to->memory, name, tensor, &described, error));
        plan_tensor(to, described);
        return QC_OK;
    }
    const stored_tensor *planned = NULL;
    TRY(begin_tensor(to, &planned, error));
    return write_pieces(to, planned, tensor, 0, error);
}

qc_status output_elements(output *to, const qc_tensor *run, int64_t first, qc_error *error) {
    const stored_tensor *planned = NULL;
    if (first == 0) {
        TRY(begin_tensor(to, &planned, error));
    }
    planned = &to->tensors.items[to->next_tensor - 1];
    return write_pieces(to, planned, run, first * (int64_t)qc_dtype_bytes(run->dtype), error);
}

qc_status output_slice(output *to, const char *name, const qc_tensor *slice, int64_t index,
                       int64_t count, qc_error *error) {
    if (!to->writing) {
        qc_tensor whole = {.dtype = slice->dtype, .rank = slice->rank + 1, .shape = {count}};
        memcpy(whole.shape + 1, slice->shape, (QC_MAX_RANK - 1) * sizeof *whole.shape);
        whole.row_stride = slice->row_stride;
        return index == 0 ? output_tensor(to, name, &whole, error) : QC_OK;
    }
    return output_elements(to, slice, index * qc_tensor_count(slice), error);
}

qc_status output_copy(output *to, const stored_tensor *tensor, qc_error *error) {
    if (!to->writing) {
        plan_tensor(to, *tensor);
        return QC_OK;
    }
    const stored_tensor *planned = NULL;
    TRY(begin_tensor(to, &planned, error));
    int64_t bytes = tensor->info.bytes;
    void *piece = malloc(min_i64(bytes + 1, PIECE_BYTES));
    qc_status status = piece ? QC_OK : OUT_OF_MEMORY(error);
    for (int64_t at = 0; status == QC_OK && at < bytes; at += PIECE_BYTES) {
        int64_t size = min_i64(bytes - at, PIECE_BYTES);
        status = source_read(tensor->source, (int64_t)tensor->begin + at, piece, size, error);
        if (status == QC_OK) {
            status = write_piece(to, planned, tensor->info.dtype, at, piece, size, error);
        }
    }
    free(piece);
    return status;
}

void *output_notes(output *to, size_t size) {
    to->notes = to->notes ? to->notes : pool_allocate(&to->memory, 1, size);
    return to->notes;
}

qc_status output_text(output *to, const char *name, printer *print, qc_error *error) {
    text_buffer buffer;
    TRY(text_begin(&buffer, error));
    print(buffer.stream, to);
    TRY(text_end(&buffer, error));
    if (buffer.size > MAX_HEADER_BYTES) {
        free(buffer.text);
        return QC_FAIL(error, QC_ERROR_SHAPE, "%s would pass the limit of %d bytes", name,
                       MAX_HEADER_BYTES);
    }
    sink file;
    qc_status status = staging_dir_create(&to->staging, name, &file, error);
    if (status == QC_OK) {
        status = sink_write(&file, 0, buffer.text, buffer.size, error);
    }
    free(buffer.text);
    return sink_finish(&file, status, error);
}

static void print_index(FILE *stream, output *to) {
    fprintf(stream, "{\n  \"metadata\": {\"total_size\": %" PRId64 "},\n  \"weight_map\": {",
            to->total_bytes);
    const shard_plan *shard = to->shards.items;
    for (size_t i = 0; i < to->tensors.count; i++) {
        shard += i == shard->end;
        fputs(i ? ",\n    " : "\n    ", stream);
        print_json_string(stream, to->tensors.items[i].info.name);
        fprintf(stream, ": \"%s\"", shard->name);
    }
    fputs("\n  }\n}\n", stream);
}

qc_status output_begin_weights(output *to, qc_error *error) {
    TRY(plan_shards(to, error));
    to->rows_are_groups = true;
    for (size_t i = 0; i < to->layers.count; i++) {
        const qc_stored_layer *layer = &to->layers.items[i];
        to->rows_are_groups &= is_dense(layer) || layer->group_size == layer->in_features;
    }
    to->writing = true;
    return open_shard(to, error);
}

qc_status output_finish_weights(output *to, qc_error *error) {
    TRY(close_shard(to, error));
    if (to->shards.count == 1) {
        return QC_OK;
    }
    const char *index = pool_print(&to->memory, "%s" INDEX_SUFFIX, weights_base(to));
    return output_text(to, index, print_index, error);
}
