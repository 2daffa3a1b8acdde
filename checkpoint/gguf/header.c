#include "checkpoint/gguf/header.h"

#include "base/sizes.h"
#include "base/status.h"

#include <inttypes.h>

enum {
    WINDOW_BYTES = 1 << 16,
    DEFAULT_ALIGNMENT = 32,
    MAX_KEYS = 100000,
    MAX_NAME_BYTES = 63,
    MAX_DIMENSIONS = 4,
    LEAST_KEY_BYTES = 14,  /* a name of one byte, a type and a value of one byte */
    LEAST_ENTRY_BYTES = 24 /* an empty name, a rank of 0, a type and an offset */
};

typedef enum value_type {
    VALUE_U8,
    VALUE_I8,
    VALUE_U16,
    VALUE_I16,
    VALUE_U32,
    VALUE_I32,
    VALUE_F32,
    VALUE_BOOL,
    VALUE_STRING,
    VALUE_ARRAY,
    VALUE_U64,
    VALUE_I64,
    VALUE_F64,
    VALUE_TYPE_COUNT
} value_type;

/* A string takes at least its length. */
static const struct {
    const char *name;
    int64_t bytes;
} value_types[VALUE_TYPE_COUNT] = {{"u8", 1},  {"i8", 1},  {"u16", 2},  {"i16", 2},    {"u32", 4},
                                   {"i32", 4}, {"f32", 4}, {"bool", 1}, {"string", 8}, {"array", 0},
                                   {"u64", 8}, {"i64", 8}, {"f64", 8}};

typedef union scalar {
    uint64_t u64; /* the narrower unsigned types too, since the machine is little-endian */
    int8_t i8;
    int16_t i16;
    int32_t i32;
    int64_t i64;
    float f32;
    double f64;
} scalar;

static const problem_kind old_gguf = {
    QC_PROBLEM_UNSUPPORTED, "gguf-version",
    "quantcheck reads little-endian GGUF of versions 2 and 3. Convert the model again."};
static const problem_kind not_gguf = {
    QC_PROBLEM_ERROR, "unknown-file",
    "Download the file again, or give it the suffix of its real format."};
static const problem_kind unknown_type = {
    QC_PROBLEM_ERROR, "unknown-dtype",
    "Use the version or fork of llama.cpp that wrote the file, or quantize the model again."};

typedef struct gguf_parser {
    problem_log *log;
    const source *file;
    gguf_header *header;
    const char *key, *tensor; /* the one being read, or "" */
    uint64_t alignment;
    int64_t at;
    int64_t window_begin, window_end; /* the bytes of the file that `window` holds */
    uint8_t window[WINDOW_BYTES];
} gguf_parser;

__attribute__((format(printf, 3, 4))) static bool
refuse(gguf_parser *self, const problem_kind *kind, const char *format, ...) {
    char cause[sizeof self->log->error.message / 2];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    return log_problem(self->log, kind, self->file->name, self->tensor, "%s%s%.200s", cause,
                       *self->key ? ", at the key " : "", self->key);
}

/* Whether the header has room for `count` more things of `bytes` each. `excess` says what it would
 * mean if it had not, or is NULL where only truncation can be the cause. */
static bool expect_room(gguf_parser *self, uint64_t count, int64_t bytes, const char *excess) {
    bool fits = count <= (uint64_t)(self->file->size - self->at) / (uint64_t)bytes;
    if (!fits && excess && count > (uint64_t)(MAX_HEADER_BYTES / bytes)) {
        return refuse(self, &bad_header, "%s (%" PRIu64 ")", excess, count);
    }
    if (!fits) {
        return refuse(self, &short_file, "truncated inside the header after %" PRId64 " bytes%s%s",
                      self->file->size, excess ? ", or " : "", excess ? excess : "");
    }
    return (int64_t)count * bytes <= MAX_HEADER_BYTES - self->at ||
           refuse(self, &past_limit, "the header passes the limit of %d bytes", MAX_HEADER_BYTES);
}

static bool take(gguf_parser *self, void *bytes, int64_t size) {
    if (!expect_room(self, (uint64_t)size, 1, NULL)) {
        return false;
    }
    int64_t at = self->at;
    self->at += size;
    problem_log *log = self->log;
    if (size > WINDOW_BYTES) {
        return log_status(log, source_read(self->file, at, bytes, size, &log->error));
    }
    if (self->at > self->window_end) {
        int64_t held = min_i64(self->file->size - at, WINDOW_BYTES);
        if (!log_status(log, source_read(self->file, at, self->window, held, &log->error))) {
            return false;
        }
        self->window_begin = at;
        self->window_end = at + held;
    }
    memcpy(bytes, self->window + (at - self->window_begin), size);
    return true;
}

#define TAKE(self, variable) take(self, &(variable), sizeof(variable))

static bool take_length(gguf_parser *self, uint64_t *length) {
    return TAKE(self, *length) && expect_room(self, *length, 1, "a string longer than the file");
}

/* A NUL becomes the two bytes C0 80, as in the names of safetensors. */
static const char *spell_out_nuls(pool *memory, const char *text, size_t length) {
    char *spelled = pool_allocate(memory, length + 1, 2);
    char *end = spelled;
    for (size_t i = 0; spelled && i < length; i++) {
        end = text[i] ? mempcpy(end, text + i, 1) : mempcpy(end, "\xc0\x80", 2);
    }
    return spelled ? spelled : "";
}

static bool take_text(gguf_parser *self, uint64_t length, const char **text) {
    char *bytes = pool_allocate(&self->log->memory, length + 1, 1);
    if (!bytes || !take(self, bytes, (int64_t)length)) {
        return false;
    }
    *text = strlen(bytes) == length ? bytes : spell_out_nuls(&self->log->memory, bytes, length);
    return true;
}

static bool take_value_type(gguf_parser *self, uint32_t *type) {
    return TAKE(self, *type) &&
           (*type < VALUE_TYPE_COUNT ||
            refuse(self, &bad_header, "unknown type of value %" PRIu32, *type));
}

static bool skip_array(gguf_parser *self) {
    uint32_t type = 0;
    uint64_t count = 0;
    if (!take_value_type(self, &type) || !TAKE(self, count)) {
        return false;
    }
    if (type == VALUE_ARRAY) {
        return refuse(self, &bad_header, "an array of arrays, which llama.cpp refuses");
    }
    if (!expect_room(self, count, value_types[type].bytes, "an array longer than the file")) {
        return false;
    }
    if (type != VALUE_STRING) {
        self->at += (int64_t)count * value_types[type].bytes;
        return true;
    }
    for (uint64_t i = 0; i < count; i++) {
        uint64_t length = 0;
        if (!take_length(self, &length)) {
            return false;
        }
        self->at += (int64_t)length;
    }
    return true;
}

static const char *scalar_text(pool *memory, value_type type, scalar value) {
    switch (type) {
    case VALUE_I8:
        return pool_print(memory, "%d", value.i8);
    case VALUE_I16:
        return pool_print(memory, "%d", value.i16);
    case VALUE_I32:
        return pool_print(memory, "%" PRId32, value.i32);
    case VALUE_I64:
        return pool_print(memory, "%" PRId64, value.i64);
    case VALUE_F32:
        return pool_print(memory, "%.9g", (double)value.f32);
    case VALUE_F64:
        return pool_print(memory, "%.17g", value.f64);
    case VALUE_BOOL:
        return value.u64 ? "true" : "false";
    default:
        return pool_print(memory, "%" PRIu64, value.u64);
    }
}

/* The keys that say where the tensors are. llama.cpp takes each in one type only. */
static bool note_layout_key(gguf_parser *self, value_type type, scalar value) {
    int64_t alignment = (int64_t)self->alignment;
    const struct {
        const char *name;
        value_type type;
        int64_t *value;
    } keys[] = {{"general.alignment", VALUE_U32, &alignment},
                {"split.no", VALUE_U16, &self->header->part},
                {"split.count", VALUE_U16, &self->header->part_count},
                {"split.tensors.count", VALUE_I32, &self->header->total_tensors}};
    for (size_t i = 0; i < LENGTH(keys); i++) {
        if (strcmp(keys[i].name, self->key) != 0) {
            continue;
        }
        if (type != keys[i].type) {
            return refuse(self, &bad_header, "the value's type is %s, but must be %s",
                          value_types[type].name, value_types[keys[i].type].name);
        }
        *keys[i].value = value.i64;
    }
    self->alignment = (uint64_t)alignment;
    return is_power_of_two(alignment) ||
           refuse(self, &bad_header, "the alignment is not a power of two (%" PRId64 ")",
                  alignment);
}

static bool parse_value(gguf_parser *self) {
    uint32_t type = 0;
    scalar value = {0};
    if (!take_value_type(self, &type)) {
        return false;
    }
    if (type == VALUE_ARRAY) {
        return note_layout_key(self, type, value) && skip_array(self);
    }
    qc_metadata entry = {self->key, ""};
    if (type == VALUE_STRING) {
        if (!take_length(self, &value.u64) || !take_text(self, value.u64, &entry.value)) {
            return false;
        }
    } else if (take(self, &value, value_types[type].bytes)) {
        entry.value = scalar_text(&self->log->memory, type, value);
    } else {
        return false;
    }
    LIST_ADD(&self->log->memory, self->header->contents.metadata, entry);
    return note_layout_key(self, type, value);
}

static bool parse_keys(gguf_parser *self, uint64_t count) {
    name_list keys = {0};
    for (uint64_t i = 0; i < count; i++) {
        uint64_t length = 0;
        if (!take_length(self, &length) || !take_text(self, length, &self->key)) {
            return false;
        }
        if (length == 0) {
            return refuse(self, &bad_header, "key %" PRIu64 " has an empty name", i);
        }
        if (!parse_value(self)) {
            return false;
        }
        LIST_ADD(&self->log->memory, keys, self->key);
        self->key = "";
    }
    LIST_SORT(keys, compare_names);
    for (size_t i = 1; i < keys.count; i++) {
        if (strcmp(keys.items[i - 1], keys.items[i]) == 0) {
            return refuse(self, &bad_header, "duplicate key %.200s", keys.items[i]);
        }
    }
    return true;
}

/* The file has the innermost dimension first, and the tensor gets it last. */
static bool parse_shape(gguf_parser *self, qc_stored_tensor *info, int64_t *count) {
    uint32_t rank = 0;
    if (!TAKE(self, rank)) {
        return false;
    }
    if (rank > MAX_DIMENSIONS) {
        return refuse(self, &bad_header, "it has more than %d dimensions (%" PRIu32 ")",
                      MAX_DIMENSIONS, rank);
    }
    int64_t *shape = pool_allocate(&self->log->memory, rank, sizeof *shape);
    info->shape = shape;
    info->rank = (int32_t)rank;
    *count = 1;
    for (int32_t axis = info->rank - 1; axis >= 0; axis--) {
        if (!shape || !TAKE(self, shape[axis])) {
            return false;
        }
        if (shape[axis] < 0 || !size_multiply(*count, shape[axis], count)) {
            return refuse(self, &bad_header, "the shape product overflows 63 bits");
        }
    }
    return true;
}

static bool parse_type(gguf_parser *self, stored_tensor *tensor, int64_t count) {
    uint32_t id = 0;
    if (!TAKE(self, id)) {
        return false;
    }
    const gguf_type *type = tensor->gguf = gguf_type_at(id);
    if (gguf_retired_type(id)) {
        return refuse(self, &unknown_type, "it has the retired type %" PRIu32 " (%s)", id,
                      gguf_retired_type(id));
    }
    if (!type) {
        return refuse(self, &unknown_type, "it has the unknown type %" PRIu32, id);
    }
    qc_stored_tensor *info = &tensor->info;
    int64_t row = info->rank > 0 ? info->shape[info->rank - 1] : 1;
    if (row % type->weights != 0) {
        return refuse(self, &bad_header,
                      "a row is not a whole number of blocks: it has %" PRId64
                      " weights, and a block of %s has %" PRId32,
                      row, type->name, type->weights);
    }
    tensor->type = element_type_named(type->element ? type->element : "U8");
    info->dtype = type->element ? tensor->type->dtype : QC_NONE;
    info->dtype_name = type->name;
    return size_multiply(count / type->weights, type->bytes, &info->bytes) ||
           refuse(self, &bad_header, "the shape product overflows 63 bits, counted in bytes");
}

static bool parse_entry(gguf_parser *self) {
    stored_tensor tensor = {.info.file = self->file->name, .source = self->file};
    uint64_t length = 0;
    int64_t count = 0;
    if (!take_length(self, &length) || !take_text(self, length, &self->tensor)) {
        return false;
    }
    if (length > MAX_NAME_BYTES) {
        return refuse(self, &bad_header,
                      "tensor name too long: it has %" PRIu64 " bytes, and llama.cpp takes %d",
                      length, MAX_NAME_BYTES);
    }
    tensor.info.name = self->tensor;
    if (!parse_shape(self, &tensor.info, &count) || !parse_type(self, &tensor, count) ||
        !TAKE(self, tensor.begin)) {
        return false;
    }
    LIST_ADD(&self->log->memory, self->header->contents.tensors, tensor);
    self->tensor = "";
    return true;
}

static uint64_t aligned(const gguf_parser *self, uint64_t offset) {
    return (offset + self->alignment - 1) & ~(self->alignment - 1);
}

/* Each tensor must begin where the last one's padding ends. The first that leaves the file ends the
 * search, so no sum here can overflow. */
static bool place_tensors(gguf_parser *self) {
    tensor_list *tensors = &self->header->contents.tensors;
    uint64_t data = aligned(self, (uint64_t)self->at);
    uint64_t expected = 0;
    for (stored_tensor *tensor = tensors->items; tensor != LIST_END(*tensors); tensor++) {
        self->tensor = tensor->info.name;
        if (tensor->begin != expected) {
            return refuse(self, &bad_header, "%s: its offset is %" PRIu64 ", but must be %" PRIu64,
                          tensor->begin < expected ? "tensors overlap" : "a gap between tensors",
                          tensor->begin, expected);
        }
        tensor->begin += data;
        tensor->end = tensor->begin + (uint64_t)tensor->info.bytes;
        if (tensor->end > (uint64_t)self->file->size) {
            return refuse(self, &truncated_data,
                          "truncated: tensor data missing from here on; this tensor ends at byte "
                          "%" PRIu64 ", and the file has %" PRId64,
                          tensor->end, self->file->size);
        }
        expected = aligned(self, expected + (uint64_t)tensor->info.bytes);
    }
    return true;
}

static const char *older_format(const char magic[GGUF_MAGIC_BYTES]) {
    static const char *const formats[][2] = {{"lmgg", "GGML"}, {"fmgg", "GGMF"}, {"tjgg", "GGJT"}};
    for (size_t i = 0; i < LENGTH(formats); i++) {
        if (memcmp(magic, formats[i][0], GGUF_MAGIC_BYTES) == 0) {
            return formats[i][1];
        }
    }
    return NULL;
}

bool is_ggml_magic(const char magic[GGUF_MAGIC_BYTES]) {
    return memcmp(magic, "GGUF", GGUF_MAGIC_BYTES) == 0 || older_format(magic);
}

static bool parse_signature(gguf_parser *self) {
    char magic[GGUF_MAGIC_BYTES];
    uint32_t version = 0;
    if (!TAKE(self, magic)) {
        return false;
    }
    if (!is_ggml_magic(magic)) {
        size_t size = (size_t)min_i64(self->file->size, PREFIX_BYTES);
        return !log_failed_download(self->log, self->file->name, self->window, size) &&
               refuse(self, &not_gguf, "this is not GGUF: it begins with %02x %02x %02x %02x",
                      self->window[0], self->window[1], self->window[2], self->window[3]);
    }
    if (older_format(magic)) {
        return refuse(self, &old_gguf, "this is %s, the format before GGUF", older_format(magic));
    }
    if (!TAKE(self, version)) {
        return false;
    }
    if (version > 0 && (version & UINT16_MAX) == 0) {
        return refuse(self, &old_gguf, "this file is big-endian");
    }
    return version == 2 || version == 3 ||
           refuse(self, &old_gguf, "this is GGUF version %" PRIu32, version);
}

static bool parse_counts(gguf_parser *self, uint64_t *tensors, uint64_t *keys) {
    if (!TAKE(self, *tensors) || !TAKE(self, *keys) ||
        !expect_room(self, *tensors, LEAST_ENTRY_BYTES, "more tensors than the file can hold") ||
        !expect_room(self, *keys, LEAST_KEY_BYTES, "more keys than the file can hold")) {
        return false;
    }
    return (*tensors <= MAX_TENSORS && *keys <= MAX_KEYS) ||
           refuse(self, &past_limit,
                  "it has %" PRIu64 " tensors and %" PRIu64 " keys; the limits are %d and %d",
                  *tensors, *keys, MAX_TENSORS, MAX_KEYS);
}

bool gguf_read_header(problem_log *log, const source *file, gguf_header *header) {
    *header = (gguf_header){
        .part = NO_SPLIT_KEY, .part_count = NO_SPLIT_KEY, .total_tensors = NO_SPLIT_KEY};
    gguf_parser self = {log, file, header, .key = "", .tensor = "", .alignment = DEFAULT_ALIGNMENT};
    uint64_t tensors = 0;
    uint64_t keys = 0;
    if (!parse_signature(&self) || !parse_counts(&self, &tensors, &keys) ||
        !parse_keys(&self, keys)) {
        return false;
    }
    LIST_RESERVE(&log->memory, header->contents.tensors, tensors);
    for (uint64_t i = 0; i < tensors; i++) {
        if (!parse_entry(&self)) {
            return false;
        }
    }
    return !log_stopped(log) && place_tensors(&self);
}
