/* The operands of the quantizer of x, as an operation of its own. Its codes are compared as they
 * are stored, since that is how its answer gives their bounds. */
#include "verify/diagnosis/operands.h"
#include "verify/x_quantizer/x_quantizer.h"

void read_activation_operands(const qc_call *call, call_model *s) {
    s->traits = FITS_BLOCKS;
    s->x_facts = x_quantizer_facts(call);
    s->x_facts.ties = strcmp(qc_parameter(call, "ties")->text, "away") == 0 ? TIES_AWAY : TIES_EVEN;
    s->recipe = recipe_of_x(&s->x_facts, call);
}
