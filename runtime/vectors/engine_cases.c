/* Traces of the W4A4 engine's activation cache. */
#include "runtime/vectors/case.h"

enum {
    ROWS = 2,
    COLUMNS = 8,
    LETTERS = 26,
    ACTIVATION_BITS = 4,
    DEFAULT_CAPACITY = 4,
    MOST_CAPACITY = 1024
};

/* A letter names a tensor in storage of its own; the letter and a 2 name a view of it. */
typedef struct trace {
    qc_engine *engine;
    qc_array *tensors[LETTERS][2];
    float values[ROWS * COLUMNS];
    cJSON *gets;
} trace;

static qc_status find_tensor(trace *run, const cJSON *step, qc_array **tensor, qc_error *error) {
    const char *name = NULL;
    TRY(policy_text(step, "tensor", &name, error));
    if (name[0] < 'a' || name[0] > 'z' || (name[1] && strcmp(name + 1, "2") != 0)) {
        return MALFORMED(error, "a tensor's name is a small letter, which a 2 may follow");
    }
    qc_array **pair = run->tensors[name[0] - 'a'];
    qc_tensor like = matrix_view(run->values, QC_F32, ROWS, COLUMNS);
    if (!pair[0]) {
        TRY(qc_array_create(NULL, &like, &pair[0], error));
        TRY(qc_array_reshape(pair[0], like.rank, like.shape, &pair[1], error));
    }
    *tensor = pair[name[1] != '\0'];
    return QC_OK;
}

static qc_status get(trace *run, const cJSON *step, const qc_array *tensor, qc_error *error) {
    int64_t width = 0;
    policy_tables tables;
    TRY(policy_integer(step, "d", ROWS * COLUMNS, &width, error));
    qc_rotation rotation = policy_rotation(&tables, width, ACTIVATION_BITS);
    TRY(qc_engine_add_rotation(run->engine, &rotation, error));
    int64_t hits = qc_engine_count(run->engine).hits;
    TRY(qc_engine_quantize(run->engine, tensor, width, NULL, error));
    bool hit = qc_engine_count(run->engine).hits > hits;
    cJSON_AddItemToArray(run->gets, cJSON_CreateString(hit ? "hit" : "miss"));
    return QC_OK;
}

static qc_status take_step(trace *run, const cJSON *step, qc_error *error) {
    const char *action = NULL;
    qc_array *tensor = NULL;
    TRY(policy_text(step, "do", &action, error));
    if (strcmp(action, "clear") == 0) {
        qc_engine_clear(run->engine);
        return QC_OK;
    }
    TRY(find_tensor(run, step, &tensor, error));
    if (strcmp(action, "write") == 0) {
        run->values[0]++;
        return qc_array_write(tensor, run->values, error);
    }
    if (strcmp(action, "get") == 0) {
        return get(run, step, tensor, error);
    }
    return MALFORMED(error, "\"do\" must be get, write or clear");
}

qc_status policy_activation_cache(policy_case *test, qc_error *error) {
    int64_t capacity = DEFAULT_CAPACITY;
    const cJSON *steps = NULL;
    TRY(policy_integer(test->in, "capacity", MOST_CAPACITY, &capacity, error));
    TRY(policy_list(test->in, "steps", &steps, error));
    trace run = {.gets = cJSON_AddArrayToObject(test->observed, "gets")};
    qc_engine_options options = {.cache_capacity = capacity ? (int32_t)capacity : -1};
    TRY(run.gets ? qc_engine_create(test->model, &options, &run.engine, error)
                 : OUT_OF_MEMORY(error));
    qc_status status = QC_OK;
    for (const cJSON *step = steps->child; step && status == QC_OK; step = step->next) {
        status = take_step(&run, step, error);
    }
    qc_engine_counts counts = qc_engine_count(run.engine);
    cJSON *stats = cJSON_AddObjectToObject(test->observed, "stats");
    cJSON_AddNumberToObject(stats, "hits", (double)counts.hits);
    cJSON_AddNumberToObject(stats, "misses", (double)counts.misses);
    cJSON_AddNumberToObject(stats, "entries", (double)counts.entries);
    for (int i = 0; i < LETTERS; i++) {
        qc_array_free(run.tensors[i][0]);
        qc_array_free(run.tensors[i][1]);
    }
    return status;
}
