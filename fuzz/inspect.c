/* Inspecting a checkpoint in memory, and the properties that must hold whatever it contains. */
#include "fuzz/files.h"

#include "base/tensor.h"

#include <ctype.h>
#include <limits.h>

static void check_tensor(const qc_checkpoint *checkpoint, const qc_stored_tensor *stored) {
    uint64_t bits = (uint64_t)element_bits(stored->dtype_name);
    for (int32_t axis = 0; axis < stored->rank; axis++) {
        REQUIRE(stored->shape[axis] >= 0, "%s has a negative length", stored->name);
        bits *= (uint64_t)stored->shape[axis];
    }
    /* GGUF spells its types in lower case, and the name of a block does not give its size. */
    REQUIRE(islower(stored->dtype_name[0]) || bits == CHAR_BIT * (uint64_t)stored->bytes,
            "%s has the wrong size", stored->name);
    qc_tensor tensor;
    if (qc_checkpoint_load_tensor(checkpoint, stored->name, &tensor, NULL) == QC_OK) {
        REQUIRE(qc_tensor_bytes(&tensor) == (size_t)stored->bytes, "%s loads short", stored->name);
        qc_tensor_free(&tensor);
    }
}

/* Whatever inspection passes must load and dequantize, to the shape that it reported. */
static void check_layer(const qc_checkpoint *checkpoint, size_t index, bool sound) {
    const qc_stored_layer *info = qc_checkpoint_layer_at(checkpoint, index);
    qc_error error;
    qc_loaded_layer layer;
    qc_tensor weight;
    qc_status status = qc_checkpoint_load_layer(checkpoint, index, &layer, &error);
    if (status == QC_OK) {
        status = qc_loaded_layer_weight(&layer, qc_reference(), &weight, &error);
        qc_loaded_layer_free(&layer);
    }
    REQUIRE(status == QC_OK || !sound, "%s passed inspection, but: %s", info->name, error.message);
    if (status == QC_OK) {
        qc_tensor reported = matrix_view(NULL, info->dtype, info->out_features, info->in_features);
        REQUIRE(tensor_same_shape(&weight, &reported), "%s has another shape", info->name);
        qc_tensor_free(&weight);
    }
}

qc_checkpoint_summary inspect_files(const qc_memory_file *files, size_t count) {
    qc_error error;
    qc_checkpoint *checkpoint = NULL;
    REQUIRE(qc_checkpoint_inspect_memory(files, count, &checkpoint, &error) == QC_OK,
            "inspection gave up: %s", error.message);
    qc_checkpoint_summary summary = qc_checkpoint_summarize(checkpoint);
    bool decodes = summary.errors == 0;
    const qc_problem *problem = NULL;
    for (size_t i = 0; (problem = qc_checkpoint_problem_at(checkpoint, i)); i++) {
        REQUIRE(problem->code[0] && problem->cause[0] && problem->remedy[0] && problem->file &&
                    problem->tensor,
                "a problem is not explained");
        decodes &= strcmp(problem->code, "unknown-convention") != 0;
    }
    for (size_t i = 0; i < summary.tensors; i++) {
        check_tensor(checkpoint, qc_checkpoint_tensor_at(checkpoint, i));
    }
    for (size_t i = 0; i < summary.layers; i++) {
        check_layer(checkpoint, i, decodes);
    }
    (void)qc_checkpoint_metadata(checkpoint, "format");
    qc_checkpoint_close(checkpoint);
    return summary;
}

bool is_sound(const file_set *files, qc_memory_file extra) {
    qc_memory_file views[MAX_FILES + 1] = {extra};
    size_t count = extra.name != NULL;
    for (size_t i = 0; i < files->count; i++) {
        if (!extra.name || strcmp(files->names[i], extra.name) != 0) {
            views[count++] =
                (qc_memory_file){files->names[i], files->contents[i].data, files->contents[i].size};
        }
    }
    return inspect_files(views, count).errors == 0;
}
