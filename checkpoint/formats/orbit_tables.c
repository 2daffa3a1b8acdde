/* The rotations and codebooks that layers share. They are used as stored, never recomputed. */
#include "checkpoint/formats/orbit.h"

#include "base/status.h"
#include "base/tensor.h"

#include <stdlib.h>

static const problem_kind bad_rotation = {
    QC_PROBLEM_ERROR, "bad-rotation",
    "Download the file again. If it is the same, quantize the model again."};
static const problem_kind bad_codebook = {
    QC_PROBLEM_ERROR, "bad-codebook",
    "Download the file again. If it is the same, quantize the model again."};
static const problem_kind unseeded_rotation = {
    QC_PROBLEM_WARNING, "unseeded-rotation",
    "quantcheck uses the stored one, but OrbitQuant regenerates it; quantize again to use that."};

enum {
    TABLE_NAME_SIZE = 128
};

static void name_rotation(const orbit_config *config, int64_t k, const char *field, char *name) {
    snprintf(name, TABLE_NAME_SIZE, ROTATION_NAME ".%s", k, config->settings.seed,
             orbit_block(config->settings.block, k), field);
}

stored_tensor *orbit_find_rotation(const orbit_config *config, int64_t k) {
    char name[TABLE_NAME_SIZE];
    name_rotation(config, k, "permutation", name);
    return LIST_FIND(config->rotations.tensors, name);
}

typedef struct table_search {
    qc_checkpoint *checkpoint;
    const orbit_config *config;
    const qc_stored_layer *layer;
    bool sound;
} table_search;

static stored_tensor *find_table(table_search *search, const safetensors_header *file,
                                 const char *name, qc_dtype dtype, int64_t count) {
    stored_tensor *table = LIST_FIND(file->tensors, name);
    if (search->sound && !table) {
        search->sound =
            log_problem(&search->checkpoint->log, &missing_layer,
                        file == &search->config->rotations ? ORBIT_ROTATIONS : ORBIT_CODEBOOKS,
                        search->layer->name, "its table %s is missing", name);
    }
    search->sound = search->sound && expect_vector(search->checkpoint, table, dtype, count);
    return table;
}

static stored_tensor *find_rotation_table(table_search *search, const char *field, qc_dtype dtype,
                                          int64_t count) {
    char name[TABLE_NAME_SIZE];
    name_rotation(search->config, search->layer->in_features, field, name);
    return find_table(search, &search->config->rotations, name, dtype, count);
}

static orbit_codebook find_codebook(table_search *search, int bits) {
    const safetensors_header *file = &search->config->codebooks;
    char name[TABLE_NAME_SIZE];
    orbit_codebook found;
    snprintf(name, sizeof name, CODEBOOK_NAME ".centroids", search->layer->in_features, bits);
    found.centroids = find_table(search, file, name, QC_F32, 1 << bits);
    snprintf(name, sizeof name, CODEBOOK_NAME ".boundaries", search->layer->in_features, bits);
    found.boundaries = find_table(search, file, name, QC_F32, (1 << bits) - 1);
    return found;
}

bool orbit_find_tables(qc_checkpoint *checkpoint, const orbit_config *config, layer_entry *layer,
                       bool with_codebooks) {
    const qc_stored_layer *info = &layer->info;
    int64_t k = info->in_features;
    if (k % info->block != 0) {
        return log_problem(&checkpoint->log, &config_mismatch, ORBIT_CONFIG, info->name,
                           "block_size %" PRId64 " does not divide K = %" PRId64, info->block, k);
    }
    orbit_tables *tables = pool_allocate(&checkpoint->log.memory, 1, sizeof *tables);
    if (!tables) {
        return false;
    }
    table_search search = {checkpoint, config, info, true};
    tables->permutation = find_rotation_table(&search, "permutation", QC_I64, k);
    tables->inverse = find_rotation_table(&search, "inverse_permutation", QC_I64, k);
    tables->signs = find_rotation_table(&search, "signs", QC_I8, k);
    tables->normalization = find_rotation_table(&search, "normalization", QC_F32, 1);
    if (with_codebooks) {
        tables->weights = find_codebook(&search, info->bits);
        tables->activations = find_codebook(&search, info->activation_bits);
    }
    layer->details = tables;
    return search.sound;
}

static qc_status load_into(qc_loaded_layer *layer, const char *name, const stored_tensor *table,
                           qc_error *error) {
    qc_tensor tensor;
    TRY(stored_load(table, &tensor, error));
    layer_adopt(layer, name, tensor);
    return QC_OK;
}

/* An inverse that undoes every entry also proves that no entry repeats. */
static qc_status validate_rotation(const qc_loaded_layer *loaded, qc_error *error) {
    const int64_t *forward = qc_loaded_tensor(loaded, "perm")->data;
    const int64_t *inverse = qc_loaded_tensor(loaded, "inverse")->data;
    const int8_t *signs = qc_loaded_tensor(loaded, "signs")->data;
    int64_t k = loaded->info.in_features;
    for (int64_t j = 0; j < k; j++) {
        if (forward[j] < 0 || forward[j] >= k || inverse[forward[j]] != j) {
            return QC_FAIL(error, QC_ERROR_CORRUPT,
                           "the rotation is not a permutation with its inverse: entry %" PRId64
                           " is %" PRId64 ", which is out of range, repeated, or not undone",
                           j, forward[j]);
        }
        if (signs[j] != 1 && signs[j] != -1) {
            return QC_FAIL(error, QC_ERROR_CORRUPT,
                           "the rotation's signs[%" PRId64 "] is %d, not 1 or -1", j, signs[j]);
        }
    }
    double scale = tensor_float(qc_loaded_tensor(loaded, "normalization"), 0);
    if (!(fabs(scale * sqrt((double)loaded->info.block) - 1) < 1e-5)) {
        return QC_FAIL(error, QC_ERROR_CORRUPT,
                       "the rotation's normalization is %g, not 1/sqrt(%" PRId64 ")", scale,
                       loaded->info.block);
    }
    return QC_OK;
}

static qc_status narrow_permutation(qc_loaded_layer *loaded, qc_error *error) {
    const int64_t *wide = qc_loaded_tensor(loaded, "perm")->data;
    qc_tensor perm = vector_view(NULL, QC_I32, loaded->info.in_features);
    TRY(qc_tensor_allocate(&perm, error));
    for (int64_t j = 0; j < perm.shape[0]; j++) {
        ((int32_t *)perm.data)[j] = (int32_t)wide[j];
    }
    layer_adopt(loaded, "perm", perm);
    return QC_OK;
}

static qc_status load_rotation(const orbit_tables *tables, qc_loaded_layer *loaded,
                               qc_error *error) {
    qc_loaded_layer stored = {.info = loaded->info};
    const struct {
        const char *name;
        const stored_tensor *table;
    } parts[] = {{"perm", tables->permutation},
                 {"inverse", tables->inverse},
                 {"signs", tables->signs},
                 {"normalization", tables->normalization}};
    qc_status status = QC_OK;
    for (size_t i = 0; status == QC_OK && i < LENGTH(parts); i++) {
        status = load_into(&stored, parts[i].name, parts[i].table, error);
    }
    status = status == QC_OK ? validate_rotation(&stored, error) : status;
    layer_move(&stored, loaded, "perm");
    layer_move(&stored, loaded, "signs");
    qc_loaded_layer_free(&stored);
    return status == QC_OK ? narrow_permutation(loaded, error) : status;
}

static qc_status load_codebook(orbit_codebook stored, qc_loaded_layer *loaded,
                               const char *centroids_name, const char *boundaries_name,
                               qc_error *error) {
    TRY(load_into(loaded, centroids_name, stored.centroids, error));
    TRY(load_into(loaded, boundaries_name, stored.boundaries, error));
    const float *centroids = qc_loaded_tensor(loaded, centroids_name)->data;
    const float *boundaries = qc_loaded_tensor(loaded, boundaries_name)->data;
    for (int64_t i = 0; i < stored.boundaries->info.shape[0]; i++) {
        if (!(isfinite(centroids[i]) && centroids[i] < boundaries[i] &&
              boundaries[i] < centroids[i + 1] && isfinite(centroids[i + 1]))) {
            return QC_FAIL(error, QC_ERROR_CORRUPT,
                           "the codebook is not finite and ascending: boundaries[%" PRId64
                           "] is %g, between the centroids %g and %g",
                           i, boundaries[i], centroids[i], centroids[i + 1]);
        }
    }
    return QC_OK;
}

qc_status orbit_load_tables(const layer_entry *layer, qc_loaded_layer *loaded, qc_error *error) {
    const orbit_tables *tables = layer->details;
    TRY(load_rotation(tables, loaded, error));
    if (!tables->weights.centroids) {
        return QC_OK;
    }
    TRY(load_codebook(tables->weights, loaded, "centroids", "boundaries", error));
    return load_codebook(tables->activations, loaded, "a_centroids", "a_boundaries", error);
}

/* Sorts a failure into the file's fault and ours. True if there was none. */
static bool log_load(problem_log *log, qc_status status, const problem_kind *kind,
                     const stored_tensor *table) {
    return status == QC_ERROR_CORRUPT ? log_problem(log, kind, table->info.file, table->info.name,
                                                    "%s", log->error.message)
                                      : log_status(log, status);
}

static bool same_data(const qc_tensor *a, const qc_tensor *b) {
    return memcmp(a->data, b->data, qc_tensor_bytes(a)) == 0;
}

static void compare_with_seed(problem_log *log, const qc_loaded_layer *loaded,
                              const stored_tensor *table) {
    qc_call call;
    if (!log_status(log, qc_loaded_layer_call(loaded, "rotation_from_seed", &call, &log->error)) ||
        !log_status(log, qc_run(qc_reference(), &call, NULL, &log->error))) {
        return;
    }
    if (!same_data(qc_output(&call, "perm"), qc_loaded_tensor(loaded, "perm")) ||
        !same_data(qc_output(&call, "signs"), qc_loaded_tensor(loaded, "signs"))) {
        log_problem(log, &unseeded_rotation, table->info.file, table->info.name,
                    "this rotation is not the one that rotation_seed %" PRId64 " gives",
                    loaded->info.rotation_seed);
    }
    qc_free_outputs(&call);
}

void orbit_check_tables(qc_checkpoint *checkpoint, const layer_entry *layer) {
    problem_log *log = &checkpoint->log;
    const orbit_tables *tables = layer->details;
    qc_loaded_layer loaded = {.info = layer->info};
    if (!tables->permutation->checked && log_load(log, load_rotation(tables, &loaded, &log->error),
                                                  &bad_rotation, tables->permutation)) {
        compare_with_seed(log, &loaded, tables->permutation);
    }
    tables->permutation->checked = true;
    for (int i = 0; i < 2 && !log_stopped(log); i++) {
        orbit_codebook codebook = i ? tables->activations : tables->weights;
        if (codebook.centroids && !codebook.centroids->checked) {
            codebook.centroids->checked = true;
            log_load(log, load_codebook(codebook, &loaded, "centroids", "boundaries", &log->error),
                     &bad_codebook, codebook.centroids);
        }
    }
    qc_loaded_layer_free(&loaded);
}
