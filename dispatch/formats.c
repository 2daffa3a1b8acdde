/* The table of formats, and the reference backend that it defines. */
#include "dispatch/formats.h"

#include "base/text.h"
#include "reference/formats.h"

#include <assert.h>
#include <pthread.h>

typedef struct format_row {
    qc_format_info info;
    const operation *const *operations;
} format_row;

static const format_row formats[] = {
    {{"sym4", "sym4", NULL, SYM4_WIDTHS}, sym4_operations},
    {{"gptq", "gptq", "v1_wrap", GPTQ_WIDTHS}, gptq_operations},
    {{"gptq_v2", "gptq", "v2", GPTQ_WIDTHS}, gptq_operations},
    {{"dashq", "dashq", NULL, DASHQ_WIDTHS}, dashq_operations},
    {{"orbit", "orbit", NULL, ORBIT_WIDTHS}, orbit_operations},
    {{"dense", "dense", NULL, 0}, dense_operations},
};

static qc_status find_row(const char *name, const format_row **row, qc_error *error) {
    for (size_t i = 0; name && i < LENGTH(formats); i++) {
        if (strcmp(formats[i].info.name, name) == 0) {
            *row = &formats[i];
            return QC_OK;
        }
    }
    qc_describe(error, "unknown format '%s'; the formats are", escaped(name ? name : "").text);
    for (size_t i = 0; i < LENGTH(formats); i++) {
        error_append(error, "%s %s", i ? "," : "", formats[i].info.name);
    }
    return QC_ERROR_VALUE;
}

const qc_format_info *qc_format_at(size_t index) {
    return index < LENGTH(formats) ? &formats[index].info : NULL;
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
        for (int j = 0; j < QC_MAX_PARAMS && info->params[j].value.name; j++) {
            if ((!op || strcmp(op, info->name) == 0) &&
                strcmp(info->params[j].value.name, name) == 0) {
                return true;
            }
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

enum {
    MOST_OPERATIONS = 128
};

static qc_kernel reference_kernels[MOST_OPERATIONS];
static qc_backend reference = {QC_ABI_VERSION, "reference", "cpu", reference_kernels, 0};

static const char *scalar_path(const qc_call *call) {
    (void)call;
    return "scalar";
}

static void list_reference_kernels(void) {
    for (const format_row *row = formats; row < formats + LENGTH(formats); row++) {
        if (strcmp(row->info.name, row->info.family) != 0) {
            continue;
        }
        for (const operation *const *op = row->operations; *op; op++) {
            assert(reference.kernel_count < MOST_OPERATIONS);
            reference_kernels[reference.kernel_count++] = (qc_kernel){
                .format = row->info.name,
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
