/* The templates, built for AVX-512. The order of the includes matters. */
#include "kernels/x86/avx512.h"

/* clang-format off */
#include "kernels/x86/int16_operands.h"
#include "kernels/x86/int8_template.h"
#include "kernels/x86/groupwise_template.h"
#include "kernels/x86/primitives_template.h"
/* clang-format on */

const host_primitives avx512_primitives = VECTOR_PRIMITIVES;
const groupwise_kernels avx512_groupwise = GROUPWISE_KERNELS;
const int8_kernels avx512_int8 = INT8_KERNELS;
