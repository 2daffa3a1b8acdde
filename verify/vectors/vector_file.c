#include "verify/vectors/vector_file.h"

#include "base/text.h"
#include "dispatch/formats.h"

#define SCHEMA "quantcheck-vectors/1"
#define MALFORMED(error, ...) QC_FAIL(error, QC_ERROR_CORRUPT, __VA_ARGS__)

static qc_status read_header(vector_file *file, qc_error *error) {
    const char *schema = json_text(file->root, "schema");
    if (!schema || strcmp(schema, SCHEMA) != 0) {
        return MALFORMED(error, "its schema is '%s'; expected '" SCHEMA "'",
                         escaped(schema ? schema : "").text);
    }
    file->format = json_text(file->root, "format");
    file->op = json_text(file->root, "op");
    file->cases = json_member(file->root, "cases");
    if (!file->format || !file->op) {
        return MALFORMED(error, "it needs a \"format\" and an \"op\"");
    }
    if (!cJSON_IsArray(file->cases) || !file->cases->child) {
        return MALFORMED(error, "it needs \"cases\", a list of at least one case");
    }
    size_t number = 1;
    for (const cJSON *item = file->cases->child; item; item = item->next, number++) {
        if (!json_text(item, "id")) {
            return MALFORMED(error, "case number %zu has no \"id\"", number);
        }
    }
    const qc_op_info *op = NULL;
    return vector_file_is_policy(file) ? QC_OK : qc_op_find(file->format, file->op, &op, error);
}

qc_status vector_file_parse(const char *text, size_t size, vector_file *file, qc_error *error) {
    TRY(json_parse(text, size, &file->root, error));
    qc_status status = read_header(file, error);
    if (status != QC_OK) {
        vector_file_free(file);
    }
    return status;
}

void vector_file_free(vector_file *file) {
    cJSON_Delete(file->root);
    *file = (vector_file){0};
}

static int hex_digit(char digit) {
    const char *digits = "0123456789abcdef0123456789ABCDEF";
    const char *found = strchr(digits, digit);
    return found ? (int)(found - digits) % 16 : -1;
}

static qc_status read_shape(const cJSON *shape, qc_tensor *tensor, qc_error *error) {
    if (!cJSON_IsArray(shape)) {
        return MALFORMED(error, "it has no \"shape\" list");
    }
    for (const cJSON *length = shape->child; length; length = length->next) {
        if (tensor->rank == QC_MAX_RANK || !json_integer(length, &tensor->shape[tensor->rank++])) {
            return MALFORMED(error, "its shape is not a list of at most %d whole numbers",
                             QC_MAX_RANK);
        }
    }
    return tensor_check_size(tensor, error);
}

static qc_status read_tensor(const cJSON *item, qc_tensor *tensor, qc_error *error) {
    const char *dtype = json_text(item, "dtype");
    const char *hex = json_text(item, "hex");
    if (!dtype || !hex) {
        return MALFORMED(error, "it needs a \"dtype\" and a \"hex\"");
    }
    tensor->dtype = qc_dtype_from_name(dtype);
    if (tensor->dtype == QC_NONE) {
        return MALFORMED(error, "unknown dtype '%s'", escaped(dtype).text);
    }
    TRY(read_shape(json_member(item, "shape"), tensor, error));
    size_t bytes = qc_tensor_bytes(tensor);
    if (strlen(hex) != 2 * bytes) {
        return MALFORMED(error, "its hex has %zu digits, and its shape needs %zu", strlen(hex),
                         2 * bytes);
    }
    TRY(qc_tensor_allocate(tensor, error));
    for (size_t i = 0; i < bytes; i++) {
        int high = hex_digit(hex[2 * i]);
        int low = hex_digit(hex[2 * i + 1]);
        if (high < 0 || low < 0) {
            return MALFORMED(error, "byte %zu of its hex is not two hex digits", i);
        }
        ((uint8_t *)tensor->data)[i] = (uint8_t)(high << 4 | low);
    }
    return QC_OK;
}

/* `object` may be absent. */
static qc_status check_members(const cJSON *object, int most, qc_error *error) {
    if (object && (!cJSON_IsObject(object) || cJSON_GetArraySize(object) > most)) {
        return MALFORMED(error, "\"%s\" is not an object of at most %d members", object->string,
                         most);
    }
    const cJSON *member = NULL;
    cJSON_ArrayForEach(member, object) {
        if (json_member(object, member->string) != member) {
            return MALFORMED(error, "\"%s\" has %s twice", object->string,
                             escaped(member->string).text);
        }
    }
    return QC_OK;
}

static qc_status read_tensors(const cJSON *object, qc_argument *list, int most, qc_error *error) {
    TRY(check_members(object, most, error));
    const cJSON *member = NULL;
    cJSON_ArrayForEach(member, object) {
        list->name = member->string;
        qc_status status = read_tensor(member, &list->tensor, error);
        if (status != QC_OK) {
            error_prefix(error, "%s.%s", object->string, escaped(member->string).text);
            return status;
        }
        list++;
    }
    return QC_OK;
}

static qc_status read_params(const cJSON *object, qc_call *call, qc_error *error) {
    TRY(check_members(object, QC_MAX_PARAMS, error));
    const cJSON *member = NULL;
    cJSON_ArrayForEach(member, object) {
        int64_t whole = 0;
        if (json_integer(member, &whole)) {
            qc_set_int(call, member->string, whole);
        } else if (cJSON_IsNumber(member)) {
            qc_set_real(call, member->string, member->valuedouble);
        } else if (cJSON_IsBool(member)) {
            qc_set_bool(call, member->string, cJSON_IsTrue(member));
        } else if (cJSON_IsString(member)) {
            qc_set_text(call, member->string, member->valuestring);
        } else {
            return MALFORMED(error, "the parameter %s is not a number, a bool or text",
                             escaped(member->string).text);
        }
    }
    return QC_OK;
}

static qc_status read_refusal(const cJSON *item, qc_status *refusal, qc_error *error) {
    for (qc_status status = QC_ERROR_SHAPE; status <= QC_ERROR_STATE; status++) {
        if (cJSON_IsString(item) && strcmp(item->valuestring, qc_status_name(status)) == 0) {
            *refusal = status;
            return QC_OK;
        }
    }
    return MALFORMED(error, "\"error\" is not shape, dtype, value or state");
}

qc_status vector_case_read(const vector_file *file, const cJSON *item, vector_case *test,
                           qc_error *error) {
    *test = (vector_case){.call = {.format = file->format, .op = file->op}};
    const cJSON *outputs = json_member(item, "out");
    const cJSON *refusal = json_member(item, "error");
    if (!outputs == !refusal) {
        return MALFORMED(error, "a case needs either \"out\" or \"error\"");
    }
    TRY(read_params(json_member(item, "params"), &test->call, error));
    TRY(read_tensors(json_member(item, "in"), test->call.inputs, QC_MAX_INPUTS, error));
    /* A misspelt name must not pass for the refusal that the case expects. */
    TRY(check_call_names(&test->call, error));
    return refusal ? read_refusal(refusal, &test->refusal, error)
                   : read_tensors(outputs, test->expected, QC_MAX_OUTPUTS, error);
}

void vector_case_free(vector_case *test) {
    for (int i = 0; i < QC_MAX_INPUTS; i++) {
        qc_tensor_free(&test->call.inputs[i].tensor);
    }
    for (int i = 0; i < QC_MAX_OUTPUTS; i++) {
        qc_tensor_free(&test->expected[i].tensor);
    }
}
