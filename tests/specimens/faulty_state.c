/* Products that depend on what came before, or change what they should not. */
#include "base/random.h"
#include "tests/specimens/product.h"

static float add_to_output(const column *c, int64_t m, float sum) {
    return tensor_float(qc_output(c->call, "y"), m * c->call->n + c->n) + sum + c->bias;
}

static size_t one_float_for_each_output(const qc_call *call) {
    return call->m * call->n * sizeof(float);
}

/* It leaves the workspace zeroed for the next call, but does not declare that it needs that. */
static float add_to_workspace(const column *c, int64_t m, float sum) {
    float *partial = (float *)c->call->workspace + m * c->call->n + c->n;
    float total = *partial + sum;
    *partial = 0;
    return total + c->bias;
}

/* Stands in for a race: one call in 30 loses a term in a column past 128. */
static void race_now_and_then(const qc_call *call) {
    static rng scheduler = {1};
    if (call->m >= 256 && call->n > 128 && rng_below(&scheduler, 30) == 0) {
        const qc_tensor *y = qc_output(call, "y");
        int64_t index =
            rng_below(&scheduler, call->m) * call->n + rng_between(&scheduler, 128, call->n - 1);
        tensor_set_float(y, index, tensor_float(y, index) / 2);
    }
}

/* Keeps a copy of the scales, and knows a layer by their address and size. */
static void cache_scales_by_address(qc_call *call) {
    static char copy[1 << 20];
    static qc_tensor known;
    for (int i = 0; i < QC_MAX_INPUTS && call->inputs[i].name; i++) {
        qc_tensor *scales = &call->inputs[i].tensor;
        if (strcmp(call->inputs[i].name, "scales") != 0) {
            continue;
        }
        size_t bytes = scales->shape[0] * scales->shape[1] * sizeof(float);
        if (bytes > sizeof copy) {
            return;
        }
        if (known.data != scales->data || known.shape[0] != scales->shape[0] ||
            known.shape[1] != scales->shape[1]) {
            known = *scales;
            memcpy(copy, scales->data, bytes);
        }
        scales->data = copy;
    }
}

static void use_x_as_scratch(const qc_call *call) {
    tensor_set_float(qc_input(call, "x"), call->k - 1, 0.3f);
}

const specimen faulty_state[] = {
    {"output-not-cleared", "output-accumulated", "reads-output",
     PRODUCT("gptq", "gemm", F16, .finish = add_to_output)},
    {"workspace-not-cleared",
     "workspace-not-cleared",
     "reads-workspace",
     {.format = "gptq_v2",
      .op = "gemm",
      .contract = {F16},
      .supports = takes_moderate_sizes,
      .workspace_bytes = one_float_for_each_output,
      STEPS(.finish = add_to_workspace)}},
    {"rare-race", "", "differs-between-calls did-not-recur m-above n-above",
     PRODUCT("gptq_v2", "gemm", F16, .afterwards = race_now_and_then)},
    {"stale-scales", "stale-weights", "only-after-other-weights",
     PRODUCT("sym4", "gemm", F32, .edit_call = cache_scales_by_address)},
    {"x-overwritten", "", "", PRODUCT("dashq", "gemm", F16, .afterwards = use_x_as_scratch)},
    {NULL}};
