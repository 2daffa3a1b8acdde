#include "verify/diagnosis/stored_values.h"

#include "base/status.h"
#include "formats/packing.h"

enum {
    GROUP_ROLES = QC_BIT(ROLE_SCALE) | QC_BIT(ROLE_MIN),
    SUPER_ROLES = QC_BIT(ROLE_SUPER_SCALE) | QC_BIT(ROLE_SUPER_MIN),
    SCALE_ROLES = QC_BIT(ROLE_SCALE) | QC_BIT(ROLE_SUPER_SCALE)
};

static const struct {
    uint32_t roles;
    const char *name;
} role_sets[] = {
    {QC_BIT(ROLE_SCALE), "scale"},
    {QC_BIT(ROLE_MIN), "minimum"},
    {QC_BIT(ROLE_SUPER_SCALE), "super-block's scale"},
    {QC_BIT(ROLE_SUPER_MIN), "super-block's minimum"},
    {GROUP_ROLES, "scale and minimum"},
    {SUPER_ROLES, "super-block's scale and minimum"},
    {SCALE_ROLES, "scale, at both levels,"},
    {GROUP_ROLES | SUPER_ROLES, "scale and minimum, at both levels,"},
};

int32_t role_set_count(void) {
    return LENGTH(role_sets);
}

bool role_set_is_stored(const call_model *s, int32_t set) {
    for (plane_role role = ROLE_SCALE; role < ROLE_COUNT; role++) {
        if ((role_sets[set].roles & QC_BIT(role)) && !model_stores(s, role)) {
            return false;
        }
    }
    return true;
}

const char *role_set_name(const call_model *s, int32_t set) {
    bool is_tensor_scale = role_sets[set].roles == QC_BIT(ROLE_SUPER_SCALE) && s->has_tensor_scale;
    return is_tensor_scale ? "tensor scale" : role_sets[set].name;
}

const char *role_name(const call_model *s, plane_role role) {
    int32_t set = 0;
    while (role_sets[set].roles != QC_BIT(role)) {
        set++;
    }
    return role_set_name(s, set);
}

stored_value stored_value_at(const call_model *s, plane_role role, plane_position at) {
    const packed_layer *layer = &s->layer;
    stored_value v = {.role = role,
                      .field = &layer->layout.fields[role],
                      .at = at,
                      .place = layer->format->locate(&layer->layout.dims, role, at.row, at.column),
                      .value = read_plane_value(layer, role, at.row, at.column)};
    if (v.field->bits <= BYTE_BITS) {
        void *data[MAX_LAYER_TENSORS];
        for (int i = 0; i < MAX_LAYER_TENSORS; i++) {
            data[i] = layer->tensors[i].data;
        }
        v.bits = read_bit_run(data, v.place.low);
        v.bits |= v.place.high.width ? read_bit_run(data, v.place.high) << v.place.low.width : 0;
    }
    return v;
}

stored_value stored_value_of(const call_model *s, plane_role role, const term *t) {
    stored_value v = stored_value_at(s, role, model_position(s, role, t->n, t->group));
    v.n = t->n;
    v.k = t->k;
    return v;
}

void edit_stored_values(const call_model *s, const candidate *tried, term *t) {
    for (plane_role role = ROLE_SCALE; role < ROLE_COUNT; role++) {
        if (role_sets[tried->first].roles & QC_BIT(role)) {
            stored_value right = stored_value_of(s, role, t);
            *term_value(t, role) = tried->hypothesis->value(s, tried, &right);
        }
    }
}
