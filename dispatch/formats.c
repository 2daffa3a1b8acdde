/* The table of formats, and the reference backend that it defines. */
#include "dispatch/formats.h"

#include "base/text.h"
#include "formats/call.h"
#include "formats/list.h"
#include "reference/activations.h"
#include "reference/experts.h"

#include <pthread.h>

#define DECLARE_OPERATIONS(name)                                                                   \
    extern const operation *const name##_operations[MAX_FORMAT_OPERATIONS];
#define LIST_OPERATIONS(name) name##_operations,

FOR_EACH_FORMAT(DECLARE_OPERATIONS)
/* In the order of format_at. */
static const operation *const *const own_operations[] = {FOR_EACH_FORMAT(LIST_OPERATIONS)};

/* Every groupwise format has these too. */
static const derived_operation *const derivations[] = {&gemm_quantized_operation,
                                                       &gemm_experts_operation};

enum {
    MAX_OPERATIONS = MAX_FORMAT_OPERATIONS + LENGTH(derivations)
};

/* A derived operation of one format. */
typedef struct derived_row {
    operation op; /* first, so that its address is the row's */
    const derived_operation *definition;
    const operation *gemm;
} derived_row;

static derived_row derived_rows[FORMAT_COUNT][LENGTH(derivations)];
/* A format's own operations and then the derived ones, up to a NULL. */
static const operation *operations_of[FORMAT_COUNT][MAX_OPERATIONS];

/* The call's names have been resolved, so its operation exists. */
static const derived_row *derived_row_of(const qc_call *call) {
    const operation *op = NULL;
    operation_find(call->format, call->op, &op, NULL);
    assert(op);
    return (const derived_row *)op;
}

static qc_status plan_derived(qc_call *call, qc_error *error) {
    const derived_row *row = derived_row_of(call);
    return row->definition->plan(row->gemm, call, error);
}

static qc_status check_derived_tables(const qc_call *call, qc_error *error) {
    const derived_row *row = derived_row_of(call);
    return row->definition->check_tables(row->gemm, call, error);
}

static qc_status run_derived(const qc_call *call, qc_error *error) {
    const derived_row *row = derived_row_of(call);
    return row->definition->run(row->gemm, call, error);
}

static void derive(const derived_operation *definition, const operation *gemm, derived_row *row) {
    *row = (derived_row){*gemm, definition, gemm};
    row->op.info.name = definition->name;
    definition->describe(&row->op.info);
    row->op.plan = plan_derived;
    row->op.check_tables = definition->check_tables ? check_derived_tables : gemm->check_tables;
    row->op.check_call_tables = definition->check_call_tables;
    row->op.run = run_derived;
}

static void list_operations(size_t index) {
    const format_product *fullest = format_fullest_product(format_at(index));
    const operation *gemm = NULL;
    const operation **next = operations_of[index];
    for (const operation *const *op = own_operations[index]; *op; op++) {
        *next++ = *op;
        if (fullest && strcmp((*op)->info.name, fullest->op) == 0) {
            gemm = *op;
        }
    }
    for (size_t i = 0; gemm && i < LENGTH(derivations); i++) {
        derive(derivations[i], gemm, &derived_rows[index][i]);
        *next++ = &derived_rows[index][i].op;
    }
}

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
        list_operations(i);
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
                                   .has_zero_points = format->zeros != NEVER_STORED,
                                   .usually_f32 = format->products[0].is_usually_f32};
            if (name) {
                rows[row_count++] = (format_row){info, operations_of[i]};
            }
        }
    }
}

static void list_rows_once(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, list_rows);
}

static const format_row *row_at(size_t index) {
    list_rows_once();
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

static const qc_argument_info *find_input(const qc_argument_info *list, size_t count,
                                          const char *name) {
    for (size_t i = 0; i < count && list[i].name; i++) {
        if (strcmp(list[i].name, name) == 0) {
            return &list[i];
        }
    }
    return NULL;
}

const qc_argument_info *input_info(const operation *op, const char *name) {
    static const qc_argument_info static_scales[] = {
        OPTIONAL_WEIGHT("x_scales"), OPTIONAL_WEIGHT("x_zeros"), OPTIONAL_WEIGHT("x_tensor_scale")};
    static const qc_argument_info unpacked[] = {OPTIONAL_WEIGHT("q"), OPTIONAL_WEIGHT("zeros"),
                                                OPTIONAL_WEIGHT("levels"),
                                                OPTIONAL_WEIGHT("scales"), OPTIONAL_WEIGHT("mins")};
    const qc_argument_info *info = find_input(op->info.inputs, QC_MAX_INPUTS, name);
    if (info || !op->is_product) {
        return info;
    }
    info = find_input(unpacked, LENGTH(unpacked), name);
    return info ? info : find_input(static_scales, LENGTH(static_scales), name);
}

static qc_kernel kernels[FORMAT_COUNT * MAX_OPERATIONS];
static qc_backend reference = {QC_ABI_VERSION, "reference", "cpu", kernels, 0};

static const char *scalar_path(const qc_call *call) {
    (void)call;
    return "scalar";
}

static void list_reference_kernels(void) {
    list_rows_once();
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
