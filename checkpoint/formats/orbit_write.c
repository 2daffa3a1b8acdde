/* Writes the rest of an OrbitQuant artifact: tables, config, manifest, and the files that its
 * validator demands. */
#include "checkpoint/formats/orbit.h"

#include "base/file.h"
#include "base/status.h"
#include "base/tensor.h"
#include "checkpoint/digest.h"
#include "checkpoint/output.h"

#include <limits.h>
#include <unistd.h>

#define README "README.md"
#define README_START "# OrbitQuant W"

enum {
    MAX_PLACEHOLDER_BYTES = 80
};

typedef LIST(qc_argument) table_list;

typedef struct file_digest {
    const char *name;
    digest sum;
} file_digest;

typedef struct orbit_notes {
    qc_stored_layer first; /* of the rotated layers; it sets the config */
    bool blocks_vary, blocks_chosen;
    int64_t adaln_group_size;
    table_list codebooks, rotations;
    LIST(file_digest) digests;
} orbit_notes;

/* Adds a copy of a table, unless it is there already. */
static qc_status add_table(output *to, table_list *tables, const char *stem, const char *field,
                           qc_tensor table, qc_error *error) {
    char name[160];
    snprintf(name, sizeof name, "%s.%s", stem, field);
    size_t bytes = qc_tensor_bytes(&table);
    if (!tensor_present(&table)) {
        return QC_FAIL(error, QC_ERROR_VALUE, "it lacks the table for %s", name);
    }
    for (size_t i = 0; i < tables->count; i++) {
        const qc_tensor *known = &tables->items[i].tensor;
        if (strcmp(tables->items[i].name, name) == 0) {
            return qc_tensor_bytes(known) == bytes && memcmp(known->data, table.data, bytes) == 0
                       ? QC_OK
                       : QC_FAIL(error, QC_ERROR_VALUE, "its %s differs from an earlier layer's",
                                 name);
        }
    }
    void *copy = pool_allocate(&to->memory, bytes, 1);
    if (!copy) {
        return OUT_OF_MEMORY(error);
    }
    table.data = memcpy(copy, table.data, bytes);
    LIST_ADD(&to->memory, *tables, ((qc_argument){pool_print(&to->memory, "%s", name), table}));
    return QC_OK;
}

static qc_status add_rotation(output *to, table_list *tables, const qc_loaded_layer *layer,
                              int64_t *wide, qc_error *error) {
    const qc_stored_layer *info = &layer->info;
    const int32_t *perm = qc_loaded_tensor(layer, "perm")->data;
    int64_t k = info->in_features;
    for (int64_t j = 0; j < k; j++) {
        wide[j] = perm[j];
        wide[k + perm[j]] = j;
    }
    float scale = (float)(1 / sqrt((double)info->block));
    char stem[96];
    snprintf(stem, sizeof stem, ROTATION_NAME, k, info->rotation_seed, info->block);
    TRY(add_table(to, tables, stem, "permutation", vector_view(wide, QC_I64, k), error));
    TRY(add_table(to, tables, stem, "inverse_permutation", vector_view(wide + k, QC_I64, k),
                  error));
    TRY(add_table(to, tables, stem, "signs", *qc_loaded_tensor(layer, "signs"), error));
    return add_table(to, tables, stem, "normalization", vector_view(&scale, QC_F32, 1), error);
}

static qc_status note_rotation(output *to, table_list *tables, const qc_loaded_layer *layer,
                               qc_error *error) {
    qc_call call;
    TRY(qc_loaded_layer_call(layer, "rotate", &call, error));
    qc_set_input(&call, "x", matrix_view(NULL, QC_F32, 0, layer->info.in_features));
    TRY(qc_plan(&call, error));
    TRY(qc_check_tables(&call, error));
    qc_tensor wide = matrix_view(NULL, QC_I64, 2, layer->info.in_features);
    TRY(qc_tensor_allocate(&wide, error));
    qc_status status = add_rotation(to, tables, layer, wide.data, error);
    qc_tensor_free(&wide);
    return status;
}

static qc_status note_codebook(output *to, table_list *tables, const qc_loaded_layer *layer,
                               int bits, const char *centroids, const char *boundaries,
                               qc_error *error) {
    char stem[96];
    snprintf(stem, sizeof stem, CODEBOOK_NAME, layer->info.in_features, bits);
    TRY(add_table(to, tables, stem, "centroids", *qc_loaded_tensor(layer, centroids), error));
    return add_table(to, tables, stem, "boundaries", *qc_loaded_tensor(layer, boundaries), error);
}

static bool shares_settings(orbit_notes *notes, const qc_stored_layer *info) {
    if (is_adaln(info)) {
        notes->adaln_group_size =
            notes->adaln_group_size ? notes->adaln_group_size : info->group_size;
        return notes->adaln_group_size == info->group_size;
    }
    notes->first = notes->first.name ? notes->first : *info;
    notes->blocks_vary |= info->block != notes->first.block;
    notes->blocks_chosen |= info->block != orbit_block(0, info->in_features);
    return !(notes->blocks_vary && notes->blocks_chosen) && info->block > 0 &&
           info->activation_bits == notes->first.activation_bits &&
           info->rotation_seed == notes->first.rotation_seed && info->eps == notes->first.eps;
}

qc_status orbit_note_layer(output *to, const qc_loaded_layer *layer, qc_error *error) {
    const qc_stored_layer *info = &layer->info;
    orbit_notes *notes = output_notes(to, sizeof *notes);
    if (!notes) {
        return OUT_OF_MEMORY(error);
    }
    if (!shares_settings(notes, info)) {
        return QC_FAIL(error, QC_ERROR_VALUE,
                       "an artifact has one activation width, seed, eps, rule for blocks and AdaLN "
                       "group size, but this layer's differ from an earlier one's");
    }
    if (is_adaln(info)) {
        return QC_OK;
    }
    TRY(note_rotation(to, &notes->rotations, layer, error));
    if (!tensor_present(qc_loaded_tensor(layer, "packed"))) {
        return QC_OK;
    }
    TRY(note_codebook(to, &notes->codebooks, layer, info->bits, "centroids", "boundaries", error));
    return note_codebook(to, &notes->codebooks, layer, info->activation_bits, "a_centroids",
                         "a_boundaries", error);
}

/* cJSON prints the shortest digits that read back, and with a point in any locale. */
static void print_real(FILE *stream, double value) {
    cJSON number = {.type = cJSON_Number};
    cJSON_SetNumberHelper(&number, value);
    fputs(config_value_text(&number).text, stream);
}

/* What the config, the manifest and the model index all repeat. */
static void print_shared(FILE *stream, const output *to) {
    const qc_stored_layer *first = &((const orbit_notes *)to->notes)->first;
    fprintf(stream,
            "{\n  \"quant_method\": \"orbitquant\",\n  \"weight_bits\": %d,\n"
            "  \"activation_bits\": %d,\n  \"codebook_version\": %d,\n"
            "  \"target_policy\": \"universal\",\n  \"activation_kernel_backend\": \"auto\",\n"
            "  \"runtime_mode\": ",
            first->bits, first->activation_bits, first->codebook_version);
    print_json_string(stream, first->runtime_mode);
    fputs(",\n  \"activation_eps\": ", stream);
    print_real(stream, first->eps);
}

static void print_scheme(FILE *stream, const orbit_notes *notes) {
    fprintf(stream,
            ",\n  \"rotation\": \"rpbh\",\n  \"rotation_seed\": %" PRId64
            ",\n  \"codebook\": \"lloyd_max\",\n  \"adaln_group_size\": %" PRId64
            ",\n  \"block_size\": ",
            notes->first.rotation_seed, notes->adaln_group_size);
    if (notes->blocks_chosen) {
        fprintf(stream, "%" PRId64, notes->first.block);
    } else {
        fputs("\"paper\"", stream);
    }
}

static void print_provenance(FILE *stream) {
    fputs(",\n  \"artifact_format\": \"orbitquant-v1\",\n  \"source_model_id\": \"unknown\",\n"
          "  \"source_revision\": \"unknown\",\n  \"source_license\": \"unknown\"",
          stream);
}

/* Left on, the protections would make OrbitQuant expect wider codes in some layers. */
static void print_config(FILE *stream, output *to) {
    print_shared(stream, to);
    print_scheme(stream, to->notes);
    fputs(",\n  \"adaln_policy\": \"int4_rtn\",\n  \"artifact_format_version\": 1,\n"
          "  \"lowbit_boundary_protection\": 0,\n  \"lowbit_interior_protection\": false\n}\n",
          stream);
}

static void print_model_index(FILE *stream, output *to) {
    print_shared(stream, to);
    print_provenance(stream);
    fputs(",\n  \"_class_name\": \"OrbitQuantComponentArtifact\",\n"
          "  \"component\": \"transformer\",\n  \"weight_name\": \"model.safetensors\",\n"
          "  \"quantization_config\": \"" ORBIT_CONFIG "\",\n  \"manifest\": \"" ORBIT_MANIFEST
          "\",\n  \"codebooks\": \"" ORBIT_CODEBOOKS "\",\n  \"rotations\": \"" ORBIT_ROTATIONS
          "\"\n}\n",
          stream);
}

static void print_key(FILE *stream, size_t place, const char *name) {
    fputs(place ? ",\n    " : "\n    ", stream);
    print_json_string(stream, name);
}

static bool is_rotated(const qc_stored_layer *layer) {
    return !is_dense(layer) && !is_adaln(layer);
}

static void print_modules(FILE *stream, const output *to, const char *key,
                          bool (*wanted)(const qc_stored_layer *)) {
    fprintf(stream, ",\n  \"%s\": [", key);
    for (size_t i = 0, place = 0; i < to->layers.count; i++) {
        if (wanted(&to->layers.items[i])) {
            print_key(stream, place++, to->layers.items[i].name);
        }
    }
    fputs("\n  ]", stream);
}

static void print_manifest(FILE *stream, output *to) {
    const orbit_notes *notes = to->notes;
    print_shared(stream, to);
    print_scheme(stream, notes);
    print_provenance(stream);
    print_modules(stream, to, "quantized_modules", is_rotated);
    print_modules(stream, to, "adaln_modules", is_adaln);
    print_modules(stream, to, "skipped_modules", is_dense);
    fputs(",\n  \"module_bits\": {", stream);
    for (size_t i = 0, place = 0; i < to->layers.count; i++) {
        const qc_stored_layer *layer = &to->layers.items[i];
        if (is_rotated(layer) && layer->bits != notes->first.bits) {
            print_key(stream, place++, layer->name);
            fprintf(stream, ": %d", layer->bits);
        }
    }
    fputs("\n  },\n  \"module_shapes\": {", stream);
    for (size_t i = 0; i < to->tensors.count; i++) {
        const qc_stored_tensor *tensor = &to->tensors.items[i].info;
        print_key(stream, i, tensor->name);
        fputs(": [", stream);
        for (int axis = 0; axis < tensor->rank; axis++) {
            fprintf(stream, "%s%" PRId64, axis ? ", " : "", tensor->shape[axis]);
        }
        fputc(']', stream);
    }
    fputs("\n  },\n  \"checksums\": {", stream);
    for (size_t i = 0, place = 0; i < notes->digests.count; i++) {
        if (strcmp(notes->digests.items[i].name, README) != 0) {
            print_key(stream, place++, notes->digests.items[i].name);
            fprintf(stream, ": \"%s\"", notes->digests.items[i].sum.hex);
        }
    }
    fputs("\n  }\n}\n", stream);
}

static void print_prompts(FILE *stream, output *to) {
    (void)to;
    fputs("{\"prompts\": []}\n", stream);
}

static void print_benchmark(FILE *stream, output *to) {
    (void)to;
    fputs("{\"status\": \"not_run\"}\n", stream);
}

static void print_readme(FILE *stream, output *to) {
    const qc_stored_layer *first = &((const orbit_notes *)to->notes)->first;
    fprintf(stream, README_START "%dA%d artifact\n\nWritten by quantcheck %s.\n", first->bits,
            first->activation_bits, qc_version());
}

static void print_sums(FILE *stream, output *to) {
    orbit_notes *notes = to->notes;
    LIST_SORT(notes->digests, compare_names);
    for (size_t i = 0; i < notes->digests.count; i++) {
        fprintf(stream, "%s  %s\n", notes->digests.items[i].sum.hex, notes->digests.items[i].name);
    }
}

static qc_status write_tables(output *to, const char *name, table_list tables, qc_error *error) {
    sink file;
    TRY(staging_dir_create(&to->staging, name, &file, error));
    return sink_finish(&file, write_tensors(&file, tables.items, tables.count, NULL, 0, error),
                       error);
}

static qc_status digest_new_files(output *to, qc_error *error) {
    orbit_notes *notes = to->notes;
    for (size_t i = notes->digests.count; i < to->staging.files.count; i++) {
        file_digest entry = {.name = to->staging.files.items[i]};
        source file;
        TRY(source_open(&file, staging_dir_path(&to->staging, entry.name), error));
        qc_status status =
            source_digest(&file, false, &to->destination->progress, &entry.sum, error);
        close(file.descriptor);
        TRY(status);
        LIST_ADD(&to->memory, notes->digests, entry);
    }
    return QC_OK;
}

static void fill_in_defaults(orbit_notes *notes) {
    qc_stored_layer *first = &notes->first;
    if (!first->name) {
        *first = (qc_stored_layer){.bits = 4, .activation_bits = 4, .eps = ORBIT_DEFAULT_EPS};
    }
    first->codebook_version = first->codebook_version ? first->codebook_version : 2;
    if (!first->runtime_mode || !*first->runtime_mode) {
        first->runtime_mode = ORBIT_DEFAULT_MODE;
    }
    if (!notes->adaln_group_size) {
        notes->adaln_group_size = ORBIT_DEFAULT_ADALN_GROUP;
    }
}

/* A model card travels with the model, but the README that stands in for one is about one artifact.
 */
static bool has_placeholder_readme(const folder *files) {
    char path[PATH_MAX];
    source readme;
    snprintf(path, sizeof path, "%s/" README, files->path);
    if (source_open(&readme, path, NULL) != QC_OK) {
        return false;
    }
    char text[MAX_PLACEHOLDER_BYTES + 1] = "";
    bool is_short = readme.size <= MAX_PLACEHOLDER_BYTES &&
                    source_read(&readme, 0, text, (size_t)readme.size, NULL) == QC_OK;
    close(readme.descriptor);
    return is_short && strncmp(text, README_START, strlen(README_START)) == 0;
}

bool orbit_owns_file(const output *to, const char *name) {
    static const char *const names[] = {
        ORBIT_MANIFEST, ORBIT_CODEBOOKS,          ORBIT_ROTATIONS, "model_index.json",
        "prompts.json", "benchmark/summary.json", "benchmark"};
    const folder *files = &to->source->files;
    if (to->format != &orbit_checkpoint && !folder_has(files, ORBIT_MANIFEST)) {
        return false;
    }
    bool owned = strcmp(name, README) == 0 && has_placeholder_readme(files);
    for (size_t i = 0; i < LENGTH(names); i++) {
        owned |= strcmp(name, names[i]) == 0;
    }
    return owned;
}

/* The manifest has the checksums of all that precedes it except the README, and SHA256SUMS those of
 * everything. */
qc_status orbit_write_config(output *to, qc_error *error) {
    orbit_notes *notes = to->notes;
    fill_in_defaults(notes);
    TRY(write_tables(to, ORBIT_CODEBOOKS, notes->codebooks, error));
    TRY(write_tables(to, ORBIT_ROTATIONS, notes->rotations, error));
    TRY(output_text(to, ORBIT_CONFIG, print_config, error));
    TRY(output_text(to, "model_index.json", print_model_index, error));
    TRY(output_text(to, "prompts.json", print_prompts, error));
    TRY(output_text(to, "benchmark/summary.json", print_benchmark, error));
    TRY(digest_new_files(to, error));
    TRY(output_text(to, ORBIT_MANIFEST, print_manifest, error));
    if (!LIST_FIND(to->sidecars.copied, README)) {
        TRY(output_text(to, README, print_readme, error));
    }
    TRY(digest_new_files(to, error));
    return output_text(to, ORBIT_SUMS, print_sums, error);
}
