#include "kernels/host/codecs.h"

#include "base/status.h"
#include "kernels/host/groupwise.h"

/* A tuned codec is optional. A format without one quantizes and packs on the reference. */
extern const host_op sym4_host_ops[], gptq_host_ops[], gptq_layout_host_ops[], dashq_host_ops[],
    float_format_host_ops[], activation_host_ops[], nf4_host_ops[], orbit_host_ops[],
    orbit_layout_host_ops[], adaln_host_ops[];

static const host_op *const tuned_codecs[] = {
    sym4_host_ops,         gptq_host_ops,       gptq_layout_host_ops, dashq_host_ops,
    float_format_host_ops, activation_host_ops, nf4_host_ops,         orbit_host_ops,
    orbit_layout_host_ops, adaln_host_ops};

qc_status host_add_codecs(host_table *table, qc_error *error) {
    for (size_t i = 0; format_at(i); i++) {
        if (format_is_groupwise(format_at(i))) {
            TRY(host_table_add(table, host_dequantize_op(format_at(i)), error));
        }
    }
    for (size_t i = 0; i < LENGTH(tuned_codecs); i++) {
        TRY(host_table_add_list(table, tuned_codecs[i], error));
    }
    return QC_OK;
}
