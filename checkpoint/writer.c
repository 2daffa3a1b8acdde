#include "checkpoint/writer.h"

#include "base/descriptor.h"
#include "base/file.h"
#include "base/fork.h"
#include "base/status.h"
#include "base/tensor.h"
#include "base/text.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

#define STORED_NUL "\xc0\x80"

static qc_status cannot_write(const char *name, qc_error *error) {
    bool full = errno == ENOSPC || errno == EDQUOT || errno == EFBIG;
    return QC_FAIL(error, QC_ERROR_IO, "cannot write %s: %s%s", name, strerror(errno),
                   full ? ". Free some space, or write to another disk"
                        : ". Choose a folder that you can write to");
}

qc_status sink_create(sink *to, const char *path, const char *name, qc_error *error) {
    int descriptor = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    *to = (sink){above_standard_streams(descriptor), name};
    return to->descriptor < 0 ? cannot_write(name, error) : QC_OK;
}

qc_status sink_write(const sink *to, int64_t offset, const void *data, size_t bytes,
                     qc_error *error) {
    for (size_t done = 0; done < bytes;) {
        ssize_t put = TEMP_FAILURE_RETRY(pwrite(to->descriptor, (const char *)data + done,
                                                bytes - done, offset + (int64_t)done));
        if (put < 0) {
            return cannot_write(to->name, error);
        }
        done += (size_t)put;
    }
    return QC_OK;
}

qc_status sink_finish(sink *to, qc_status status, qc_error *error) {
    if (to->descriptor < 0) {
        return status;
    }
    if (status == QC_OK && fsync(to->descriptor) != 0) {
        status = cannot_write(to->name, error);
    }
    close(to->descriptor);
    to->descriptor = -1;
    return status;
}

qc_status text_begin(text_buffer *buffer, qc_error *error) {
    buffer->stream = open_memstream(&buffer->text, &buffer->size);
    return buffer->stream ? QC_OK : OUT_OF_MEMORY(error);
}

qc_status text_end(text_buffer *buffer, qc_error *error) {
    bool failed = ferror(buffer->stream);
    if (fclose(buffer->stream) != 0 || failed) {
        free(buffer->text);
        return OUT_OF_MEMORY(error);
    }
    return QC_OK;
}

void print_json_string(FILE *stream, const char *text) {
    fputc('"', stream);
    for (; *text; text++) {
        if (strncmp(text, STORED_NUL, 2) == 0) {
            fputs("\\u0000", stream);
            text++;
        } else if ((unsigned char)*text < 0x20) {
            fprintf(stream, "\\u%04x", *text);
        } else {
            fputs(*text == '"' || *text == '\\' ? "\\" : "", stream);
            fputc(*text, stream);
        }
    }
    fputc('"', stream);
}

void print_json_strings(FILE *stream, name_list texts, int indent) {
    fputc('[', stream);
    for (size_t i = 0; i < texts.count; i++) {
        fprintf(stream, "%s\n%*s  ", i ? "," : "", indent, "");
        print_json_string(stream, texts.items[i]);
    }
    if (texts.count > 0) {
        fprintf(stream, "\n%*s", indent, "");
    }
    fputc(']', stream);
}

static qc_status check_utf8(const char *text, qc_error *error) {
    uint32_t ignored = 0;
    for (const char *at = text; *at;) {
        size_t size = strncmp(at, STORED_NUL, 2) == 0 ? 2 : utf8_decode(at, 4, &ignored);
        if (size == 0) {
            return QC_FAIL(error, QC_ERROR_VALUE, "%s is not valid UTF-8", escaped(text).text);
        }
        at += size;
    }
    return QC_OK;
}

qc_status describe_tensor(pool *memory, const char *name, const qc_tensor *tensor,
                          stored_tensor *described, qc_error *error) {
    TRY(tensor_check_size(tensor, error));
    if (tensor->row_stride != 0) {
        return QC_FAIL(error, QC_ERROR_SHAPE, "%s is strided; write a contiguous copy", name);
    }
    int64_t *shape = pool_allocate(memory, (size_t)tensor->rank, sizeof *shape);
    if (!shape) {
        return OUT_OF_MEMORY(error);
    }
    memcpy(shape, tensor->shape, (size_t)tensor->rank * sizeof *shape);
    *described = (stored_tensor){.info = {.name = name,
                                          .rank = tensor->rank,
                                          .shape = shape,
                                          .bytes = (int64_t)qc_tensor_bytes(tensor)},
                                 .type = element_type_of(tensor->dtype)};
    return QC_OK;
}

typedef struct placed {
    const char *name;
    stored_tensor *tensor;
} placed;

static int by_type_then_name(const void *left, const void *right) {
    const element_type *a = ((const placed *)left)->tensor->type;
    const element_type *b = ((const placed *)right)->tensor->type;
    return a != b ? (a > b) - (a < b) : compare_names(left, right);
}

static qc_status check_names(placed *order, size_t count, qc_error *error) {
    sort_items(order, count, sizeof *order, compare_names);
    for (size_t i = 0; i < count; i++) {
        TRY(check_utf8(order[i].name, error));
        if (strcmp(order[i].name, "__metadata__") == 0 ||
            (i > 0 && strcmp(order[i - 1].name, order[i].name) == 0)) {
            return QC_FAIL(error, QC_ERROR_VALUE, "the tensor name %s is already taken",
                           order[i].name);
        }
    }
    return QC_OK;
}

static void print_header(FILE *stream, const placed *order, size_t count,
                         const qc_metadata *metadata, size_t metadata_count) {
    fputs("LENGTH..{", stream);
    for (size_t i = 0; i < metadata_count; i++) {
        fputs(i ? "," : "\"__metadata__\":{", stream);
        print_json_string(stream, metadata[i].key);
        fputc(':', stream);
        print_json_string(stream, metadata[i].value);
        fputs(i + 1 == metadata_count ? "}" : "", stream);
    }
    for (size_t i = 0; i < count; i++) {
        const stored_tensor *tensor = order[i].tensor;
        fputs(i || metadata_count ? "," : "", stream);
        print_json_string(stream, tensor->info.name);
        fprintf(stream, ":{\"dtype\":\"%s\",\"shape\":[", tensor->type->name);
        for (int axis = 0; axis < tensor->info.rank; axis++) {
            fprintf(stream, "%s%" PRId64, axis ? "," : "", tensor->info.shape[axis]);
        }
        fprintf(stream, "],\"data_offsets\":[%" PRIu64 ",%" PRIu64 "]}", tensor->begin,
                tensor->end);
    }
    fputc('}', stream);
    fprintf(stream, "%*s", (int)(-ftell(stream) & 7), "");
}

static qc_status make_header(pool *memory, const placed *order, size_t count,
                             const qc_metadata *metadata, size_t metadata_count, span *header,
                             qc_error *error) {
    for (size_t i = 0; i < metadata_count; i++) {
        TRY(check_utf8(metadata[i].key, error));
        TRY(check_utf8(metadata[i].value, error));
    }
    text_buffer buffer;
    TRY(text_begin(&buffer, error));
    print_header(buffer.stream, order, count, metadata, metadata_count);
    TRY(text_end(&buffer, error));
    uint64_t length = buffer.size - 8;
    memcpy(buffer.text, &length, sizeof length);
    *header = (span){pool_text(memory, buffer.text, buffer.size), buffer.size};
    free(buffer.text);
    if (length > MAX_HEADER_BYTES || count > MAX_TENSORS) {
        return QC_FAIL(error, QC_ERROR_UNSUPPORTED,
                       "%zu tensors need a header of %" PRIu64 " bytes, more than one file holds",
                       count, length);
    }
    return memory->exhausted ? OUT_OF_MEMORY(error) : QC_OK;
}

qc_status writer_plan(pool *memory, stored_tensor *tensors, size_t count,
                      const qc_metadata *metadata, size_t metadata_count, span *header,
                      qc_error *error) {
    placed *order = pool_allocate(memory, count, sizeof *order);
    if (!order) {
        return OUT_OF_MEMORY(error);
    }
    for (size_t i = 0; i < count; i++) {
        order[i] = (placed){tensors[i].info.name, &tensors[i]};
    }
    TRY(check_names(order, count, error));
    sort_items(order, count, sizeof *order, by_type_then_name);
    uint64_t offset = 0;
    for (size_t i = 0; i < count; i++) {
        order[i].tensor->begin = offset;
        order[i].tensor->end = offset += (uint64_t)order[i].tensor->info.bytes;
    }
    TRY(make_header(memory, order, count, metadata, metadata_count, header, error));
    for (size_t i = 0; i < count; i++) {
        tensors[i].begin += header->size;
        tensors[i].end += header->size;
    }
    return QC_OK;
}

static qc_status plan_and_write(pool *memory, const sink *to, const qc_argument *tensors,
                                size_t count, const qc_metadata *metadata, size_t metadata_count,
                                qc_error *error) {
    stored_tensor *plan = pool_allocate(memory, count, sizeof *plan);
    if (!plan) {
        return OUT_OF_MEMORY(error);
    }
    for (size_t i = 0; i < count; i++) {
        TRY(describe_tensor(memory, tensors[i].name, &tensors[i].tensor, &plan[i], error));
    }
    span header;
    TRY(writer_plan(memory, plan, count, metadata, metadata_count, &header, error));
    for (size_t i = 0; i < count; i++) {
        TRY(sink_write(to, (int64_t)plan[i].begin, tensors[i].tensor.data, plan[i].info.bytes,
                       error));
    }
    return sink_write(to, 0, header.text, header.size, error);
}

qc_status write_tensors(const sink *to, const qc_argument *tensors, size_t count,
                        const qc_metadata *metadata, size_t metadata_count, qc_error *error) {
    pool memory = {0};
    qc_status status = plan_and_write(&memory, to, tensors, count, metadata, metadata_count, error);
    pool_free(&memory);
    return status;
}

static bool is_empty_or_safetensors(const char *path) {
    int descriptor = -1;
    int64_t size = 0;
    if (file_open(path, &descriptor, &size, NULL) != QC_OK) {
        return false;
    }
    char start[sizeof(uint64_t) + 1] = {0};
    file_read_at(descriptor, path, 0, start, sizeof start, NULL); /* a short file has no brace */
    close(descriptor);
    uint64_t length = 0;
    memcpy(&length, start, sizeof length);
    return size == 0 || (length <= MAX_HEADER_BYTES && start[sizeof length] == '{');
}

/* A file that is there already is not ours, even if it has the name that we would choose. */
static qc_status create_beside(const char *path, char partial[PATH_MAX], sink *file,
                               qc_error *error) {
    struct stat facts;
    int attempt = 0;
    do {
        if (snprintf(partial, PATH_MAX, "%s.%d.partial", path, thread_id() + attempt++) >=
            PATH_MAX) {
            errno = ENAMETOOLONG;
            return cannot_write(path, error);
        }
    } while (lstat(partial, &facts) == 0);
    return sink_create(file, partial, path, error);
}

qc_status qc_safetensors_write(const char *path, const qc_argument *tensors, size_t tensor_count,
                               const qc_metadata *metadata, size_t metadata_count,
                               qc_error *error) {
    struct stat old;
    bool replaces = stat(path, &old) == 0;
    if (replaces && !is_empty_or_safetensors(path)) {
        return QC_FAIL(error, QC_ERROR_STATE,
                       "%s already exists, and is not a safetensors file; choose another name",
                       path);
    }
    char partial[PATH_MAX];
    sink file;
    TRY(create_beside(path, partial, &file, error));
    if (replaces) {
        fchmod(file.descriptor, old.st_mode & ACCESSPERMS); /* a private file stays private */
    }
    qc_status status = write_tensors(&file, tensors, tensor_count, metadata, metadata_count, error);
    status = sink_finish(&file, status, error);
    if (status == QC_OK && rename(partial, path) != 0) {
        status = cannot_write(path, error);
    }
    if (status != QC_OK) {
        unlink(partial);
    }
    return status;
}
