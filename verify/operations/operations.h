/* The suites of every operation but the grouped products. */
#ifndef VERIFY_OPERATIONS_OPERATIONS_H
#define VERIFY_OPERATIONS_OPERATIONS_H

#include "verify/suite.h"

/* Enumeration ends with NULL. */
const check_suite *operation_suite_at(size_t index);

#endif
