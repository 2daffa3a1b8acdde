/* What GPTQ adds to a groupwise layer: the exllama product, and shards. */
#include "runtime/gptq.h"

#include "base/float_mode.h"
#include "base/fork.h"
#include "runtime/groupwise.h"

#include <stdlib.h>

static int64_t group_size_of(const qc_call *description) {
    int64_t group_size = qc_parameter(description, "group_size")->integer;
    return group_size < 0 || group_size > description->k ? description->k : group_size;
}

bool gptq_is_act_order(const qc_call *description) {
    const int32_t *g_idx = qc_input(description, "g_idx")->data;
    int64_t group_size = group_size_of(description);
    for (int64_t k = 0; g_idx && k < description->k; k++) {
        if (g_idx[k] != k / group_size) {
            return true;
        }
    }
    return qc_parameter(description, "desc_act")->integer;
}

/* Whether sorting the inputs by group makes the layer sequential. */
static qc_status check_even_groups(const qc_call *description, qc_error *error) {
    const int32_t *g_idx = qc_input(description, "g_idx")->data;
    int64_t groups = qc_input(description, "scales")->shape[0];
    int64_t group_size = group_size_of(description);
    bool even = groups * group_size == description->k && group_size % EXLLAMA_WORD_CODES == 0;
    if (even && g_idx) {
        int64_t *members = calloc((size_t)groups, sizeof *members);
        if (!members) {
            return OUT_OF_MEMORY(error);
        }
        for (int64_t k = 0; k < description->k; k++) {
            even &= ++members[g_idx[k]] <= group_size;
        }
        free(members);
    }
    if (!even) {
        return QC_FAIL(
            error, QC_ERROR_UNSUPPORTED,
            "exllama needs equal groups of a multiple of 8 inputs; turn use_exllama off");
    }
    return QC_OK;
}

/* QC_ERROR_UNSUPPORTED if the layer cannot take the exllama path. */
static qc_status check_exllama(const qc_call *description, qc_error *error) {
    if (qc_parameter(description, "bits")->integer != EXLLAMA_BITS ||
        qc_input(description, "scales")->dtype != QC_F16) {
        return QC_FAIL(error, QC_ERROR_UNSUPPORTED,
                       "exllama needs 4 bits and f16 scales; turn use_exllama off");
    }
    return check_even_groups(description, error);
}

static qc_status check(qc_call *description, qc_error *error) {
    TRY(groupwise_check(description, error));
    return qc_parameter(description, "use_exllama")->integer ? check_exllama(description, error)
                                                             : QC_OK;
}

static void set_scratch(qc_call *call, const exllama_scratch *scratch) {
    qc_set_input(call, "temp_dq", *qc_array_tensor(scratch->temp_dq));
    qc_set_input(call, "temp_state", *qc_array_tensor(scratch->temp_state));
}

static qc_status make_exllama(forward_context *context, device_cache *made, qc_error *error) {
    const qc_exllama_tuning *tuning = &context->model->tuning;
    qc_call call = call_for(&context->layer->description, "gptq", "exllama");
    qc_set_int(&call, "matmul_recons_thd", tuning->matmul_recons_thd);
    qc_set_bool(&call, "matmul_fused_remap", tuning->matmul_fused_remap);
    qc_set_bool(&call, "matmul_no_half2", tuning->matmul_no_half2);
    qc_set_input(&call, "x", context_sample(context, QC_F16));
    set_scratch(&call, &context->home.placement->scratch);
    return context_prepare(context, &call, made, error);
}

static qc_status forward_exllama(forward_context *context, qc_error *error) {
    model_placement *where = context->home.placement;
    if (context->dtype != QC_F16) {
        return QC_FAIL(error, QC_ERROR_DTYPE, "x is %s, but exllama takes only f16",
                       qc_dtype_name(context->dtype));
    }
    if (!where->scratch.temp_dq) {
        return QC_FAIL(error, QC_ERROR_STATE,
                       "exllama has no scratch on \"%s\"; call qc_quant_post_init first",
                       where->name);
    }
    /* Negative keys tell this product, and its tuning, from a plain one. */
    const device_cache *product = NULL;
    TRY(context_hold(context, SLOT_PRODUCT, -context->model->tuning_version, make_exllama, &product,
                     error));
    qc_call call = {.inputs = {{.name = "x"}}};
    TRY(context_input(context, QC_F16, &call.inputs[0].tensor, error));
    set_scratch(&call, &where->scratch);
    lock_acquire(&where->scratch_lock);
    qc_status status = context_finish(context, product, &call, error);
    lock_release(&where->scratch_lock);
    if (status == QC_ERROR_STATE) {
        error_append(error,
                     "; call qc_quant_post_init again, with a max_input_length of at least %lld",
                     (long long)context->m);
    }
    return status;
}

static qc_status forward(forward_context *context, qc_error *error) {
    if (layer_int(context->layer, "use_exllama")) {
        return forward_exllama(context, error);
    }
    return groupwise_forward(context, error);
}

const layer_kind gptq_layer = {
    .format = "gptq",
    .params = {BOOL_SETTING("desc_act", false), BOOL_SETTING("use_exllama", false)},
    .check = check,
    .forward = forward,
    .load = groupwise_load,
    .store = groupwise_store};

static qc_status stage_exllama(layer *self, qc_error *error) {
    qc_status status = check_exllama(&self->description, error);
    self->takes_exllama = status == QC_OK;
    return status == QC_ERROR_UNSUPPORTED ? QC_OK : status;
}

qc_status qc_use_exllama(qc_model *model, int64_t *count, qc_error *error) {
    FOR_EACH_MODULE(module, model->root) {
        if (module_is_gptq(module)) {
            TRY(BLAME(module, stage_exllama(module->layer, error), error));
        }
    }
    int64_t layers = 0;
    FOR_EACH_MODULE(module, model->root) {
        if (module_is_gptq(module) && module->layer->takes_exllama) {
            qc_set_bool(&module->layer->description, "use_exllama", true);
            layers++;
        }
    }
    report_count(count, layers);
    return QC_OK;
}

static qc_status cut_shard(const layer *whole, qc_split split, int64_t parts, int64_t rank,
                           layer **made, qc_error *error) {
    if (split != QC_SPLIT_COLUMN && split != QC_SPLIT_ROW) {
        return QC_FAIL(error, QC_ERROR_VALUE, "split is %d; use QC_SPLIT_COLUMN or QC_SPLIT_ROW",
                       (int)split);
    }
    qc_call call = call_for(&whole->description, "gptq", "shard");
    qc_set_text(&call, "axis", split == QC_SPLIT_ROW ? "row" : "column");
    qc_set_int(&call, "parts", parts);
    qc_set_int(&call, "rank", rank);
    call.threads = 1;
    TRY(qc_run(qc_reference(), &call, NULL, error));
    qc_call description = {.format = whole->description.format};
    memcpy(description.params, whole->description.params, sizeof description.params);
    memcpy(description.inputs, call.outputs, sizeof call.outputs);
    qc_status status = layer_create(whole->kind, &description, made, error);
    if (status == QC_ERROR_UNSUPPORTED) {
        /* A row shard of an act-order layer has uneven groups. */
        qc_set_bool(&description, "use_exllama", false);
        status = layer_create(whole->kind, &description, made, error);
    }
    qc_free_outputs(&call);
    return status;
}

qc_status qc_model_add_shard(qc_model *model, const char *name, const qc_module *whole,
                             qc_split split, int64_t parts, int64_t rank, qc_module **module,
                             qc_error *error) {
    USE_DEFAULT_FLOAT_MODE();
    if (!module_is_gptq(whole)) {
        return REFUSE(whole, error, QC_ERROR_STATE, "only a GPTQ layer can be sharded");
    }
    layer *made = NULL;
    TRY(BLAME(whole, cut_shard(whole->layer, split, parts, rank, &made, error), error));
    return blame_name(name, model_attach(model, name, made, module, error), error);
}
