/* The requirements on quantized activations, scales and experts, which the contract alone settles.
 */
#ifndef VERIFY_DECLARED_FACTS_H
#define VERIFY_DECLARED_FACTS_H

#include "verify/requirements.h"
#include "verify/suite.h"

/* For a fact from FACT_ZERO_RULE on. `declared` is the kernel's own contract. */
bool declared_fact_meets(const target *t, const qc_contract *declared, const requirement *r);

#endif
