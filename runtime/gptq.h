#ifndef RUNTIME_GPTQ_H
#define RUNTIME_GPTQ_H

#include "runtime/model.h"

enum {
    EXLLAMA_BITS = 4,
    EXLLAMA_WORD_CODES = WORD_BITS / EXLLAMA_BITS
};

static inline bool module_is_gptq(const qc_module *module) {
    return module_is(module, &gptq_layer);
}

/* The layer says that it is act-order, or its g_idx is not sequential. */
bool gptq_is_act_order(const qc_call *description);

#endif
