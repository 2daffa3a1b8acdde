/* What a call's tensors mean. A groupwise format's description says so. OrbitQuant and dense
 * weights have no layout, so their operands are known by name. */
#ifndef VERIFY_DIAGNOSIS_OPERANDS_H
#define VERIFY_DIAGNOSIS_OPERANDS_H

#include "verify/diagnosis/call_model.h"

/* Each leaves the view of a plain tensor as it is, and gives a packed one its matrix. */
void find_orbit_packing(const qc_call *call, const char *name, view *v);
/* Of the roles that share the tensor, it takes the first from `first` on. */
void find_groupwise_packing(const qc_call *call, const char *name, plane_role first, view *v);

/* Each sets the model's traits and its weights' tensors. A call that the model cannot express gets
 * no traits, so that no hypothesis about its arithmetic is tried. */
void read_groupwise_operands(const qc_call *call, call_model *s);
void read_orbit_operands(const qc_call *call, call_model *s);
void read_dense_operands(const qc_call *call, call_model *s);
void read_activation_operands(const qc_call *call, call_model *s);

#endif
