#include "checkpoint/safetensors.h"

#include <inttypes.h>

#include "checkpoint/scanner.h"

static const problem_kind unknown_dtype = {
    QC_PROBLEM_ERROR, "unknown-dtype",
    "Store the tensor in a type that safetensors 0.8 knows; packed codes go in U8 or I32."};

/* The safetensors package stores tensors in this order, which aligns each one. */
static const element_type element_types[] = {
    {"U64", 64, QC_NONE},        {"I64", 64, QC_I64},     {"F64", 64, QC_F64},
    {"C64", 64, QC_NONE},        {"F32", 32, QC_F32},     {"U32", 32, QC_NONE},
    {"I32", 32, QC_I32},         {"BF16", 16, QC_BF16},   {"F16", 16, QC_F16},
    {"U16", 16, QC_NONE},        {"I16", 16, QC_NONE},    {"F8_E5M2FNUZ", 8, QC_NONE},
    {"F8_E4M3FNUZ", 8, QC_NONE}, {"F8_E8M0", 8, QC_E8M0}, {"F8_E4M3", 8, QC_E4M3},
    {"F8_E5M2", 8, QC_NONE},     {"I8", 8, QC_I8},        {"U8", 8, QC_U8},
    {"F6_E3M2", 6, QC_NONE},     {"F6_E2M3", 6, QC_NONE}, {"F4", 4, QC_NONE},
    {"BOOL", 8, QC_NONE},        {NULL, 0, QC_NONE}};

const element_type *element_type_named(const char *name) {
    const element_type *type = element_types;
    while (type->name && strcmp(type->name, name) != 0) {
        type++;
    }
    return type->name ? type : NULL;
}

const element_type *element_type_of(qc_dtype dtype) {
    const element_type *type = element_types;
    while (type->name && type->dtype != dtype) {
        type++;
    }
    return type->dtype != QC_NONE ? type : NULL;
}

typedef struct parser {
    scanner json;
    problem_log *log;
    const char *file;
    const char *tensor;       /* the one being read */
    const problem_kind *kind; /* of the scanner's fault */
    safetensors_header *header;
} parser;

static bool refuse(parser *self, const problem_kind *kind, const char *fault) {
    if (!self->json.fault) {
        self->kind = kind;
    }
    return scan_fail(&self->json, fault);
}

static void parse_metadata(parser *self) {
    if (scan_peek(&self->json) == 'n') {
        scan_value(&self->json);
        return;
    }
    span key;
    span value;
    scan_open(&self->json, '{');
    while (scan_member(&self->json, &key)) {
        if (self->header->metadata.count == MAX_TENSORS) {
            refuse(self, &past_limit, "the metadata passes the limit of 1000000 entries");
        } else if (scan_peek(&self->json) != '"') {
            refuse(self, &bad_header, "a metadata value is not a string");
        } else if (scan_string(&self->json, &value)) {
            qc_metadata entry = {span_keep(key, &self->log->memory),
                                 span_keep(value, &self->log->memory)};
            LIST_ADD(&self->log->memory, self->header->metadata, entry);
        }
    }
}

static void parse_dtype(parser *self, stored_tensor *tensor) {
    span string;
    char name[80] = "(too long to show)";
    if (!scan_string(&self->json, &string)) {
        return;
    }
    if (string.size < sizeof name) {
        span_decode(string, name);
    }
    tensor->type = element_type_named(name);
    if (!tensor->type) {
        refuse(self, &unknown_dtype, pool_print(&self->log->memory, "unknown dtype %s", name));
    }
}

/* Returns how many it read, or `most` + 1 as soon as there are more. */
static int parse_numbers(parser *self, uint64_t *numbers, int most) {
    int count = 0;
    scan_open(&self->json, '[');
    while (scan_element(&self->json) && count++ < most) {
        scan_unsigned(&self->json, &numbers[count - 1]);
    }
    return count;
}

static void parse_shape(parser *self, stored_tensor *tensor) {
    uint64_t numbers[MAX_STORED_RANK];
    int rank = parse_numbers(self, numbers, MAX_STORED_RANK);
    if (rank > MAX_STORED_RANK) {
        refuse(self, &past_limit, "the rank passes the limit of 64");
        return;
    }
    int64_t *shape = pool_allocate(&self->log->memory, (size_t)rank, sizeof *shape);
    if (shape) {
        tensor->info.shape = memcpy(shape, numbers, (size_t)rank * sizeof *shape);
        tensor->info.rank = rank;
    }
}

static void parse_offsets(parser *self, stored_tensor *tensor) {
    uint64_t offsets[2] = {0, 0};
    if (parse_numbers(self, offsets, 2) != 2) {
        refuse(self, &bad_header, "data_offsets must be two numbers");
    }
    tensor->begin = offsets[0];
    tensor->end = offsets[1];
}

static void parse_tensor(parser *self) {
    static const struct {
        const char *key;
        void (*parse)(parser *, stored_tensor *);
    } fields[] = {{"dtype", parse_dtype}, {"shape", parse_shape}, {"data_offsets", parse_offsets}};
    stored_tensor tensor = {.info = {.name = self->tensor, .file = self->file}};
    unsigned seen = 0;
    span key;
    scan_open(&self->json, '{');
    while (scan_member(&self->json, &key)) {
        unsigned field = 0;
        while (field < 3 && !span_is(key, fields[field].key)) {
            field++;
        }
        if (field == 3) {
            scan_value(&self->json);
        } else if (seen & QC_BIT(field)) {
            refuse(self, &bad_header, "dtype, shape or data_offsets is given twice");
        } else {
            seen |= QC_BIT(field);
            fields[field].parse(self, &tensor);
        }
    }
    if (seen != 7 || !tensor.type) {
        refuse(self, &bad_header, "a tensor needs dtype, shape and data_offsets");
        return;
    }
    tensor.info.dtype_name = tensor.type->name;
    tensor.info.dtype = tensor.type->dtype;
    /* Until the sizes are checked this holds the entry's place, to find the last of a name. */
    tensor.info.bytes = (int64_t)self->header->tensors.count;
    LIST_ADD(&self->log->memory, self->header->tensors, tensor);
}

static bool parse_entries(parser *self) {
    bool has_metadata = false;
    span key;
    scan_open(&self->json, '{');
    while (scan_member(&self->json, &key)) {
        if (span_is(key, "__metadata__")) {
            if (has_metadata) {
                refuse(self, &bad_header, "__metadata__ is given twice");
            }
            has_metadata = true;
            parse_metadata(self);
        } else if (self->header->tensors.count == MAX_TENSORS) {
            refuse(self, &past_limit, "the header passes the limit of 1000000 tensors");
        } else {
            self->tensor = span_keep(key, &self->log->memory);
            parse_tensor(self);
            self->tensor = self->json.fault ? self->tensor : "";
        }
    }
    if (scan_end(&self->json)) {
        return !log_stopped(self->log);
    }
    return log_problem(self->log, self->json.depth > MAX_NESTING ? &past_limit : self->kind,
                       self->file, self->tensor, "%s, at byte %td of the header", self->json.fault,
                       self->json.at - self->json.start);
}

static int compare_numbers(uint64_t left, uint64_t right) {
    return (left > right) - (left < right);
}

static int by_name_then_place(const void *left, const void *right) {
    const stored_tensor *a = left;
    const stored_tensor *b = right;
    int order = strcmp(a->info.name, b->info.name);
    return order ? order : compare_numbers((uint64_t)a->info.bytes, (uint64_t)b->info.bytes);
}

static void keep_last_of_each_name(parser *self) {
    tensor_list *list = &self->header->tensors;
    LIST_SORT(*list, by_name_then_place);
    size_t kept = 0;
    bool repeated = false;
    for (size_t i = 0; i < list->count; i++) {
        const char *name = list->items[i].info.name;
        if (i + 1 < list->count && strcmp(name, list->items[i + 1].info.name) == 0) {
            repeated = true;
            continue;
        }
        if (repeated) {
            log_problem(self->log, &duplicate_name, self->file, name,
                        "the header has this name more than once; the last entry is used");
        }
        repeated = false;
        list->items[kept++] = list->items[i];
    }
    list->count = kept;
}

static bool check_size(parser *self, stored_tensor *tensor) {
    const char *name = tensor->info.name;
    uint64_t bits = 1;
    bool overflow = false;
    for (int i = 0; i < tensor->info.rank; i++) {
        overflow |= tensor->info.shape[i] < 0 ||
                    __builtin_mul_overflow(bits, (uint64_t)tensor->info.shape[i], &bits);
    }
    if (overflow || __builtin_mul_overflow(bits, (uint64_t)tensor->type->bits, &bits)) {
        return log_problem(self->log, &bad_header, self->file, name,
                           "the product of the shape overflows 64 bits");
    }
    if (bits % 8 != 0) {
        return log_problem(self->log, &bad_header, self->file, name,
                           "the shape gives a size of %" PRIu64 " bits, not whole bytes", bits);
    }
    if (tensor->end < tensor->begin || tensor->end - tensor->begin != bits / 8) {
        return log_problem(self->log, &bad_header, self->file, name,
                           "the shape disagrees with the byte size: it needs %" PRIu64
                           " bytes, and data_offsets is [%" PRIu64 ", %" PRIu64 "]",
                           bits / 8, tensor->begin, tensor->end);
    }
    tensor->info.bytes = (int64_t)(bits / 8);
    return true;
}

typedef struct extent {
    uint64_t begin, end;
    const char *name;
} extent;

static int by_offsets(const void *left, const void *right) {
    const extent *a = left;
    const extent *b = right;
    return a->begin != b->begin ? compare_numbers(a->begin, b->begin)
                                : compare_numbers(a->end, b->end);
}

static void check_coverage(parser *self, const extent *extents, size_t count, uint64_t data_size) {
    extent last = {0, 0, ""};
    const char *first_cut = NULL;
    for (const extent *next = extents; next < extents + count; next++) {
        if (next->begin < last.end) {
            log_problem(self->log, &bad_header, self->file, next->name,
                        "its data overlaps that of %.200s", last.name);
        } else if (next->begin > last.end) {
            log_problem(self->log, &bad_header, self->file, next->name,
                        "a gap of %" PRIu64 " bytes lies before its data", next->begin - last.end);
        }
        if (!first_cut && next->end > data_size) {
            first_cut = next->name;
        }
        last = next->end > last.end ? *next : last;
    }
    if (first_cut) {
        log_problem(self->log, &truncated_data, self->file, first_cut,
                    "truncated: %" PRIu64 " bytes of tensor data are missing, from this tensor on",
                    last.end - data_size);
    } else if (last.end < data_size) {
        log_problem(self->log, &bad_header, self->file, "",
                    "%" PRIu64 " extra bytes are trailing after the last tensor",
                    data_size - last.end);
    }
}

/* Each tensor's entry ends with a brace. */
static size_t most_tensors_in(const char *json, size_t size) {
    size_t count = 0;
    const char *end = json + size;
    for (const char *at = json; count < MAX_TENSORS && (at = memchr(at, '}', end - at)); at++) {
        count++;
    }
    return count;
}

bool safetensors_parse(problem_log *log, const char *file, const char *json, size_t size,
                       int64_t file_size, safetensors_header *header) {
    *header = (safetensors_header){0};
    parser self = {scan_strictly(json, size), log, file, "", &bad_header, header};
    size_t errors = log->errors;
    size_t room = most_tensors_in(json, size);
    LIST_RESERVE(&log->memory, header->tensors, room);
    if (!parse_entries(&self)) {
        return false;
    }
    keep_last_of_each_name(&self);
    size_t count = header->tensors.count;
    extent *extents = pool_allocate(&log->memory, count, sizeof *extents);
    if (!extents) {
        return false;
    }
    for (size_t i = 0; i < count; i++) {
        stored_tensor *tensor = &header->tensors.items[i];
        check_size(&self, tensor);
        extents[i] = (extent){tensor->begin, tensor->end, tensor->info.name};
        tensor->begin += 8 + size;
        tensor->end += 8 + size;
    }
    if (log->errors == errors) {
        sort_items(extents, count, sizeof *extents, by_offsets);
        check_coverage(&self, extents, count, (uint64_t)file_size - 8 - size);
    }
    return log->errors == errors;
}
