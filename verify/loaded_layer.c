#include "verify/loaded_layer.h"

#include "base/status.h"
#include "base/tensor.h"

qc_status loaded_layer_lay_out(const qc_loaded_layer *loaded, packed_layer *layer,
                               qc_error *error) {
    if (!format_is_groupwise(format_find(loaded->info.format))) {
        return QC_FAIL(error, QC_ERROR_UNSUPPORTED, "the layer is not a groupwise one");
    }
    qc_call call;
    TRY(qc_loaded_layer_call(loaded, loaded->info.product, &call, error));
    qc_set_input(&call, "x", matrix_view(NULL, QC_F32, 1, loaded->info.in_features));
    TRY(qc_plan(&call, error));
    return packed_layer_of(&call, layer, error);
}
