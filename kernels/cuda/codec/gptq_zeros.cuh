// GPTQ's four zero rules as one formula: z = (field(word + word_step) + field_step) & wrap.
#ifndef KERNELS_CUDA_CODEC_GPTQ_ZEROS_CUH
#define KERNELS_CUDA_CODEC_GPTQ_ZEROS_CUH

#include <quantcheck/kernel.h>

struct ZeroRule {
    int bits;
    uint32_t top, word_step = 0, field_step = 0, wrap = ~0u;

    explicit ZeroRule(const qc_call *call) : bits(call->bits), top((1u << bits) - 1) {
        const char *name = qc_parameter(call, "zero_rule")->text;
        if (strcmp(name, "v1_word") == 0 && bits != 3) {
            word_step = ~0u / top;
        } else if (strcmp(name, "v2") != 0) {
            field_step = 1;
            wrap = strcmp(name, "v1_add") == 0 ? ~0u : top;
        }
    }

    // `row` is a group's row of qzeros.
    __device__ int32_t read(const uint32_t *row, int64_t column) const {
        const uint32_t *word = row + (column * bits >> 5);
        const int offset = column * bits & 31;
        const uint32_t next = offset + bits > 32 ? word[1] : 0;
        return ((__funnelshift_r(word[0] + word_step, next, offset) & top) + field_step) & wrap;
    }

    // Zeros run from this to this plus `top`.
    __host__ __device__ uint32_t least() const {
        return wrap == top ? 0 : field_step;
    }

    __device__ bool can_write(int32_t zero) const {
        return static_cast<uint32_t>(zero) - least() <= top;
    }

    // Before word_step is taken from the word that holds it.
    __device__ uint32_t field_of(int32_t zero) const {
        return (zero - field_step) & top;
    }
};

#endif
