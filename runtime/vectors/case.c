#include "runtime/vectors/case.h"

qc_status policy_integer(const cJSON *object, const char *name, int64_t most, int64_t *value,
                         qc_error *error) {
    const cJSON *member = json_member(object, name);
    if (member && !cJSON_IsNull(member) &&
        (!json_integer(member, value) || *value < 0 || *value > most)) {
        return MALFORMED(error, "\"%s\" must be a whole number from 0 to %lld", name,
                         (long long)most);
    }
    return QC_OK;
}

qc_status policy_flag(const cJSON *object, const char *name, bool *value, qc_error *error) {
    const cJSON *member = json_member(object, name);
    if (cJSON_IsBool(member)) {
        *value = cJSON_IsTrue(member);
    } else if (member && !cJSON_IsNull(member)) {
        return MALFORMED(error, "\"%s\" must be true or false", name);
    }
    return QC_OK;
}

qc_status policy_text(const cJSON *object, const char *name, const char **text, qc_error *error) {
    *text = json_text(object, name);
    return *text ? QC_OK : MALFORMED(error, "\"%s\" must be a string", name);
}

qc_status policy_list(const cJSON *object, const char *name, const cJSON **list, qc_error *error) {
    *list = json_member(object, name);
    return cJSON_IsArray(*list) ? QC_OK : MALFORMED(error, "\"%s\" must be a list", name);
}

cJSON *policy_append(cJSON *list) {
    cJSON *object = list ? cJSON_CreateObject() : NULL;
    cJSON_AddItemToArray(list, object);
    return object;
}

qc_rotation policy_rotation(policy_tables *tables, int64_t width, int64_t bits) {
    int64_t levels = (int64_t)1 << bits;
    for (int64_t i = 0; i < width; i++) {
        tables->perm[i] = (int32_t)(width - 1 - i);
        tables->signs[i] = i % 3 ? 1 : -1;
    }
    for (int64_t i = 0; i < levels; i++) {
        tables->centroids[i] = (float)(2 * i + 1 - levels) / (float)levels;
        tables->boundaries[i] = (float)(2 * i + 2 - levels) / (float)levels;
    }
    return (qc_rotation){.perm = vector_view(tables->perm, QC_I32, width),
                         .signs = vector_view(tables->signs, QC_I8, width),
                         .centroids = vector_view(tables->centroids, QC_F32, levels),
                         .boundaries = vector_view(tables->boundaries, QC_F32, levels - 1)};
}
