/* `pack`, for the formats that pack one flat run of codes. */
#include "verify/operations/values.h"

static void describe_pack(const target *t, const check_case *c, qc_call *call) {
    qc_set_int(call, strcmp(t->suite->format, "dashq") == 0 ? "nbits" : "bits", c->bits);
    declare_vector(call, "codes", QC_U8, c->k);
}

static qc_status fill_pack(const target *t, const check_case *c, problem *p, qc_error *error) {
    (void)t;
    rng r = case_rng(c);
    fill_codes(&r, c->probe, c->bits, qc_input(&p->call, "codes"));
    return answer_from_reference(c, p, error);
}

static const checked_op pack = {
    .uses = USES_BITS,
    .probes = QC_BIT(DATA_CODES) | QC_BIT(DATA_BAD_CODE),
    .describe = describe_pack,
    .fill = fill_pack,
};

const check_suite pack_suites[] = {
    {OPERATION_SUITE("dashq", pack)},
    {OPERATION_SUITE("orbit", pack)},
    {0},
};
