#include "verify/experts/experts.h"
#include "verify/groupwise/groupwise.h"
#include "verify/operations/operations.h"
#include "verify/x_quantizer/x_quantizer.h"

const check_suite *check_suite_find(const char *family, const char *op) {
    const check_suite *(*const tables[])(size_t) = {groupwise_suite_at, experts_suite_at,
                                                    operation_suite_at, x_quantizer_suite_at};
    for (size_t table = 0; table < sizeof tables / sizeof *tables; table++) {
        for (size_t i = 0; tables[table](i); i++) {
            const check_suite *suite = tables[table](i);
            if (strcmp(suite->format, family) == 0 && strcmp(suite->op, op) == 0) {
                return suite;
            }
        }
    }
    return NULL;
}
