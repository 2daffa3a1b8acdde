/* Finding, checking and loading single tensors. */
#include "base/float_mode.h"
#include "base/status.h"
#include "base/tensor.h"
#include "checkpoint/checkpoint.h"

#include <inttypes.h>

/* Orders the start of `name` against the first `size` bytes of `stem`, perhaps a dot, and `suffix`,
 * without building that string. */
typedef struct name_key {
    const char *stem;
    size_t size;
    bool dotted;
    const char *suffix;
} name_key;

static int compare_start(const char *name, const name_key *key) {
    int order = strncmp(name, key->stem, key->size);
    if (order != 0) {
        return order;
    }
    const char *rest = name + key->size;
    if (key->dotted && *rest++ != '.') {
        return (unsigned char)rest[-1] - '.';
    }
    return strncmp(rest, key->suffix, strlen(key->suffix));
}

/* The first of the sorted items whose name, their first member, begins with the key. */
static const char *const *first_under(const void *items, size_t count, size_t size,
                                      const name_key *key) {
    const char *const *found = NULL;
    for (size_t low = 0, high = count; low < high;) {
        size_t middle = low + (high - low) / 2;
        const char *const *name = (const void *)((const char *)items + middle * size);
        int order = compare_start(*name, key);
        found = order == 0 ? name : found;
        if (order < 0) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return found;
}

static void *find_joined(const void *items, size_t count, size_t size, const char *name,
                         const char *suffix) {
    name_key key = {name, strlen(name), *suffix_separator(suffix), suffix};
    const char *const *found = first_under(items, count, size, &key);
    return found && !(*found)[key.size + key.dotted + strlen(suffix)] ? (void *)found : NULL;
}

stored_tensor *find_tensor(const qc_checkpoint *self, const char *name, const char *suffix) {
    const tensor_list *list = &self->header.tensors;
    return find_joined(list->items, list->count, sizeof *list->items, name, suffix);
}

const char *module_of(qc_checkpoint *self, const stored_tensor *tensor) {
    const char *name = tensor->info.name;
    return pool_text(&self->log.memory, name, (size_t)(strrchr(name, '.') - name));
}

void claim_tensors(qc_checkpoint *self, const char *name, const char *const *suffixes) {
    for (; *suffixes; suffixes++) {
        stored_tensor *tensor = find_tensor(self, name, *suffixes);
        if (tensor) {
            tensor->info.in_layer = true;
        }
    }
}

bool has_tensor_under(const qc_checkpoint *self, const char *name, size_t size,
                      const char *suffix) {
    const tensor_list *list = &self->header.tensors;
    name_key key = {name, size, false, suffix};
    return first_under(list->items, list->count, sizeof *list->items, &key) != NULL;
}

bool may_lie_elsewhere(const qc_checkpoint *self, const char *name, const char *suffix) {
    const shard_index *index = &self->index;
    return self->damaged || find_joined(index->entries.items, index->entries.count,
                                        sizeof *index->entries.items, name, suffix);
}

qc_tensor stored_view(const stored_tensor *tensor) {
    qc_tensor view = {.dtype = tensor->info.dtype};
    for (; view.rank < tensor->info.rank && view.rank < QC_MAX_RANK; view.rank++) {
        view.shape[view.rank] = tensor->info.shape[view.rank];
    }
    return view;
}

static qc_status load_as(const stored_tensor *from, qc_dtype dtype, qc_tensor *to,
                         qc_error *error) {
    if (dtype == QC_NONE || from->info.rank > QC_MAX_RANK) {
        return QC_FAIL(error, QC_ERROR_UNSUPPORTED,
                       "%.200s is %s with rank %d, which a qc_tensor cannot hold", from->info.name,
                       from->info.dtype_name, from->info.rank);
    }
    qc_tensor loaded = stored_view(from);
    loaded.dtype = dtype;
    TRY(qc_tensor_allocate(&loaded, error));
    qc_status status =
        source_read(from->source, (int64_t)from->begin, loaded.data, from->info.bytes, error);
    if (status != QC_OK) {
        qc_tensor_free(&loaded);
        return status;
    }
    *to = loaded;
    return QC_OK;
}

qc_status stored_load(const stored_tensor *from, qc_tensor *to, qc_error *error) {
    return load_as(from, from->info.dtype, to, error);
}

bool is_float8(const stored_tensor *tensor) {
    return strcmp(tensor->info.dtype_name, "F8_E5M2") == 0 ||
           strcmp(tensor->info.dtype_name, "F8_E4M3") == 0;
}

bool is_small_float(const stored_tensor *tensor) {
    return tensor->type->bits <= 8 && tensor->type->name[0] == 'F';
}

bool has_one_element(const stored_tensor *tensor) {
    return tensor->info.bytes * 8 == tensor->type->bits;
}

/* E4M3 has no infinity, and one NaN of each sign. Its bits are f16's with a bias that is 8 lower.
 */
static uint16_t e4m3_to_f16(uint8_t byte) {
    uint16_t moved = (uint16_t)((byte & 0x80) << 8 | (byte & 0x7f) << 7);
    return f32_to_f16((byte & 0x7f) == 0x7f ? NAN : f16_to_f32(moved) * 256.0F);
}

qc_status stored_load_floats(const stored_tensor *from, qc_tensor *to, qc_error *error) {
    if (!is_float8(from)) {
        return stored_load(from, to, error);
    }
    TRY(load_as(from, QC_F16, to, error));
    bool e5m2 = strcmp(from->info.dtype_name, "F8_E5M2") == 0;
    for (int64_t i = from->info.bytes - 1; i >= 0; i--) { /* backwards, to widen in place */
        uint8_t byte = ((const uint8_t *)to->data)[i];
        ((uint16_t *)to->data)[i] = e5m2 ? (uint16_t)(byte << 8) : e4m3_to_f16(byte);
    }
    return QC_OK;
}

bool expect_stored_dtype(qc_checkpoint *self, const stored_tensor *tensor, qc_dtype dtype) {
    const qc_stored_tensor *info = &tensor->info;
    bool takes_any_float = dtype == QC_NONE;
    if (takes_any_float ? is_float_dtype(info->dtype) : info->dtype == dtype) {
        return true;
    }
    return log_problem(&self->log, &bad_tensor, info->file, info->name,
                       "its dtype is %s, but must be %s", info->dtype_name,
                       takes_any_float ? "F16, BF16 or F32" : element_type_of(dtype)->name);
}

static bool expect_tensor(qc_checkpoint *self, const stored_tensor *tensor, qc_tensor wanted) {
    const qc_stored_tensor *info = &tensor->info;
    if (!expect_stored_dtype(self, tensor, wanted.dtype)) {
        return false;
    }
    qc_tensor actual = stored_view(tensor);
    bool usable = info->rank == wanted.rank && info->bytes > 0;
    for (int i = 0; i < wanted.rank; i++) {
        wanted.shape[i] = wanted.shape[i] == ANY ? actual.shape[i] : wanted.shape[i];
    }
    if (!usable) {
        return log_problem(&self->log, &bad_tensor, info->file, info->name,
                           "its shape is %s, but it must have rank %d and not be empty",
                           tensor_shape_text(&actual).text, wanted.rank);
    }
    return tensor_same_shape(&actual, &wanted) ||
           log_problem(&self->log, &bad_tensor, info->file, info->name,
                       "its shape is %s, but the rest of the layer calls for %s",
                       tensor_shape_text(&actual).text, tensor_shape_text(&wanted).text);
}

bool expect_vector(qc_checkpoint *self, const stored_tensor *tensor, qc_dtype dtype,
                   int64_t count) {
    return expect_tensor(self, tensor, vector_view(NULL, dtype, count));
}

bool expect_matrix(qc_checkpoint *self, const stored_tensor *tensor, qc_dtype dtype, int64_t rows,
                   int64_t columns) {
    return expect_tensor(self, tensor, matrix_view(NULL, dtype, rows, columns));
}

qc_status qc_checkpoint_load_tensor(const qc_checkpoint *checkpoint, const char *name,
                                    qc_tensor *tensor, qc_error *error) {
    USE_DEFAULT_FLOAT_MODE();
    const stored_tensor *found = LIST_FIND(checkpoint->header.tensors, name);
    return found ? stored_load(found, tensor, error)
                 : QC_FAIL(error, QC_ERROR_VALUE, "the checkpoint has no tensor %s", name);
}
