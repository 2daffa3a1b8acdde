/* The templates, built for AVX2. The order of the includes matters. */
#include "kernels/x86/avx2.h"

/* clang-format off */
#include "kernels/x86/int16_operands.h"
#include "kernels/x86/int8_template.h"
#include "kernels/x86/groupwise_template.h"
#include "kernels/x86/primitives_template.h"
/* clang-format on */

const host_primitives avx2_primitives = VECTOR_PRIMITIVES;
const groupwise_kernels avx2_groupwise = GROUPWISE_KERNELS;
const int8_kernels avx2_int8 = INT8_KERNELS;
