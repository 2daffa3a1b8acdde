/* The scales and minima of a layer, at either level, as a kernel finds them in memory. */
#ifndef VERIFY_DIAGNOSIS_STORED_VALUES_H
#define VERIFY_DIAGNOSIS_STORED_VALUES_H

#include "verify/diagnosis/product.h"

struct stored_value {
    plane_role role;
    const layout_field *field;
    int64_t n, k; /* a weight that it belongs to */
    plane_position at;
    bit_place place;
    uint32_t bits; /* of a field of up to 8 bits; otherwise 0 */
    double value;
};

stored_value stored_value_at(const call_model *s, plane_role role, plane_position at);
stored_value stored_value_of(const call_model *s, plane_role role, const term *t);

/* A hypothesis's `term`. It gives each role in the set of the first parameter the hypothesis's
 * `value`. */
void edit_stored_values(const call_model *s, const candidate *tried, term *t);
#define ROLES                                                                                      \
    { EACH_ROLE_SET }
#define IN_VALUES(edit) .term = edit_stored_values, .value = (edit)

/* The sets of roles that one mistake may affect are numbered from 0. */
int32_t role_set_count(void);
bool role_set_is_stored(const call_model *s, int32_t set);
const char *role_set_name(const call_model *s, int32_t set);
const char *role_name(const call_model *s, plane_role role);

#endif
