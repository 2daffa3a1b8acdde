/* The table of formats, and the reference backend that it defines. */
#include "dispatch/formats.h"

#include "base/text.h"
#include "formats/call.h"
#include "formats/list.h"

#include <pthread.h>

#define DECLARE_OPERATIONS(name)                                                                   \
    extern const operation *const name##_operations[MAX_FORMAT_OPERATIONS];
#define LIST_OPERATIONS(name) name##_operations,

FOR_EACH_FORMAT(DECLARE_OPERATIONS)
/* In the order of format_at. */
static const operation *const *const operations_of[] = {FOR_EACH_FORMAT(LIST_OPERATIONS)};

/* A format, or a variant that has a name of its own. */
typedef struct format_row {
    qc_format_info info;
    const operation *const *operations;
} format_row;

static format_row rows[FORMAT_COUNT * MAX_FORMAT_VARIANTS];
static size_t row_count;

static void list_rows(void) {
    for (size_t i = 0; format_at(i); i++) {
        const weight_format *format = format_at(i);
        for (int j = 0; j < MAX_FORMAT_VARIANTS; j++) {
            const char *name = j == 0 ? format->name : format->variants[j].format_name;
            const char *variant = format_param_name(format, DIM_VARIANT);
            bool has_zero_rules = variant && strcmp(variant, "zero_rule") == 0;
            bool fixes_scales = format->scale_dtype_rule != SCALES_AS_DECLARED;
            qc_format_info info = {.name = name,
                                   .family = format->name,
                                   .zero_rule = has_zero_rules ? format->variants[j].name : NULL,
                                   .bits = format->widths,
                                   .scale_dtype =
                                       fixes_scales ? format->usual_scale_dtype : QC_NONE,
                                   .groupwise = format_is_groupwise(format),
                                   .has_zero_points = format->zeros != NEVER_STORED};
            if (name) {
                rows[row_count++] = (format_row){info, operations_of[i]};
            }
        }
    }
}

static const format_row *row_at(size_t index) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, list_rows);
    return index < row_count ? &rows[index] : NULL;
}

static qc_status find_row(const char *name, const format_row **row, qc_error *error) {
    for (size_t i = 0; name && row_at(i); i++) {
        if (strcmp(rows[i].info.name, name) == 0) {
            *row = &rows[i];
            return QC_OK;
        }
    }
    qc_describe(error, "unknown format '%s'; the formats are", escaped(name ? name : "").text);
    for (size_t i = 0; row_at(i); i++) {
        error_append(error, "%s %s", i ? "," : "", rows[i].info.name);
    }
    return QC_ERROR_VALUE;
}

const qc_format_info *qc_format_at(size_t index) {
    return row_at(index) ? &rows[index].info : NULL;
}

qc_status qc_format_find(const char *name, const qc_format_info **format, qc_error *error) {
    const format_row *row = NULL;
    TRY(find_row(name, &row, error));
    *format = &row->info;
    return QC_OK;
}

const qc_op_info *qc_op_at(const char *format, size_t index) {
    const format_row *row = NULL;
    if (find_row(format, &row, NULL) != QC_OK) {
        return NULL;
    }
    for (size_t i = 0; row->operations[i]; i++) {
        if (i == index) {
            return &row->operations[i]->info;
        }
    }
    return NULL;
}

qc_status operation_find(const char *format, const char *name, const operation **op,
                         qc_error *error) {
    const format_row *row = NULL;
    TRY(find_row(format, &row, error));
    for (size_t i = 0; name && row->operations[i]; i++) {
        if (strcmp(row->operations[i]->info.name, name) == 0) {
            *op = row->operations[i];
            return QC_OK;
        }
    }
    qc_describe(error, "unknown operation '%s'; %s has", escaped(name ? name : "").text, format);
    for (size_t i = 0; row->operations[i]; i++) {
        error_append(error, "%s %s", i ? "," : "", row->operations[i]->info.name);
    }
    return QC_ERROR_VALUE;
}

qc_status qc_op_find(const char *format, const char *name, const qc_op_info **op, qc_error *error) {
    const operation *found = NULL;
    TRY(operation_find(format, name, &found, error));
    *op = &found->info;
    return QC_OK;
}

bool format_has_parameter(const char *format, const char *op, const char *name) {
    for (size_t i = 0; qc_op_at(format, i); i++) {
        const qc_op_info *info = qc_op_at(format, i);
        if ((!op || strcmp(op, info->name) == 0) && op_has_param(info, name)) {
            return true;
        }
    }
    return false;
}

const qc_argument_info *input_info(const operation *op, const char *name) {
    static const qc_argument_info unpacked[] = {OPTIONAL_WEIGHT("q"), OPTIONAL_WEIGHT("zeros")};
    for (int i = 0; i < QC_MAX_INPUTS && op->info.inputs[i].name; i++) {
        if (strcmp(op->info.inputs[i].name, name) == 0) {
            return &op->info.inputs[i];
        }
    }
    for (size_t i = 0; op->is_product && i < LENGTH(unpacked); i++) {
        if (strcmp(unpacked[i].name, name) == 0) {
            return &unpacked[i];
        }
    }
    return NULL;
}

static qc_kernel kernels[FORMAT_COUNT * MAX_FORMAT_OPERATIONS];
static qc_backend reference = {QC_ABI_VERSION, "reference", "cpu", kernels, 0};

static const char *scalar_path(const qc_call *call) {
    (void)call;
    return "scalar";
}

static void list_reference_kernels(void) {
    for (size_t i = 0; i < FORMAT_COUNT; i++) {
        for (const operation *const *op = operations_of[i]; *op; op++) {
            kernels[reference.kernel_count++] = (qc_kernel){
                .format = format_at(i)->name,
                .op = (*op)->info.name,
                .contract = {.alignment = 1, .strided = true, .complete = true},
                .run = (*op)->run,
                .path = scalar_path,
            };
        }
    }
}

const qc_backend *qc_reference(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, list_reference_kernels);
    return &reference;
}
