#include "kernels/x86/repack.h"

#include "base/sizes.h"
#include "base/status.h"

enum {
    TILE_VECTORS = 8,     /* of columns; a 32-bit lane has a nibble for each */
    TERMS_PER_SEGMENT = 2 /* a scale and a zero point */
};

typedef struct repack_job {
    const qc_call *call;
    host_layer layer;
    input_groups runs; /* see common_runs */
    int64_t tile_columns;
    int64_t step_bytes; /* of a tile, for each k */
    int64_t segments;
    int32_t *order, *bounds, *group_of_segment;
    int64_t *group_ends;
    uint8_t *codes;
    float *terms;
} repack_job;

input_groups common_runs(const host_layer *layer) {
    input_groups runs = layer->groups;
    if (layer->packed.layout.groups_cross_rows) {
        runs.size = gcd_i64(runs.size, runs.k);
        runs.count = runs.k / runs.size;
    }
    return runs;
}

int64_t most_segments(const host_layer *layer) {
    input_groups runs = common_runs(layer);
    return min_i64(runs.count + runs.k / SLICE, runs.k);
}

static void cut_segments(repack_job *job) {
    int64_t start = 0;
    job->bounds[0] = 0;
    for (int64_t group = 0; group < job->runs.count; group++) {
        while (start < job->group_ends[group]) {
            start = min_i64(job->group_ends[group], round_up(start + 1, SLICE));
            job->group_of_segment[job->segments++] = (int32_t)group;
            job->bounds[job->segments] = (int32_t)start;
        }
    }
}

typedef struct tile_scratch {
    row_batch batch;
    uint8_t *planes; /* [step_bytes][plane_stride]: the tile, transposed */
    int64_t plane_stride;
    uint8_t *unsorted; /* the tile, in the order of the inputs */
} tile_scratch;

static tile_scratch lay_out_tile(const repack_job *job, host_arena *arena) {
    int64_t k = job->call->k;
    tile_scratch scratch = {.plane_stride = k + CACHE_LINE};
    scratch.batch = row_batch_take(&job->layer, arena);
    scratch.planes = host_take(arena, job->step_bytes * scratch.plane_stride, 1);
    scratch.unsorted = host_take(arena, job->layer.is_sequential ? 0 : job->step_bytes * k, 1);
    return scratch;
}

static void place_codes(const repack_job *job, const tile_scratch *scratch, int64_t column,
                        const uint8_t *codes) {
    bool wide = job->step_bytes == job->tile_columns;
    int64_t lanes = job->tile_columns / TILE_VECTORS;
    int64_t nibble = column % lanes * TILE_VECTORS + column / lanes;
    uint8_t *plane = scratch->planes + (wide ? column : nibble / 2) * scratch->plane_stride;
    uint8_t factor = wide || nibble % 2 == 0 ? 1 : NIBBLE_VALUES;
    int64_t k = job->call->k;
#pragma omp simd
    for (int64_t i = 0; i < k; i++) {
        plane[i] |= (uint8_t)(codes[i] * factor);
    }
}

static void place_terms(const repack_job *job, int64_t phase, const float *scales,
                        const float *zeros, float *column_terms) {
    for (int64_t segment = 0; segment < job->segments; segment++) {
        int64_t group = job->layer.packed.layout.groups_cross_rows
                            ? (phase + job->bounds[segment]) / job->layer.groups.size
                            : job->group_of_segment[segment];
        float *terms = column_terms + segment * TERMS_PER_SEGMENT * job->tile_columns;
        terms[0] = scales[group];
        terms[job->tile_columns] = zeros[group];
    }
}

/* Columns past the layer's last are left as zeros. */
static void read_tile(const repack_job *job, tile_scratch *scratch, int64_t tile) {
    const host_layer *layer = &job->layer;
    row_batch *batch = &scratch->batch;
    int64_t term_count = job->segments * TERMS_PER_SEGMENT * job->tile_columns;
    float *terms = memset(job->terms + tile * term_count, 0, (size_t)term_count * sizeof(float));
    memset(scratch->planes, 0, (size_t)(job->step_bytes * scratch->plane_stride));
    int64_t first = tile * job->tile_columns;
    int64_t columns = min_i64(job->call->n - first, job->tile_columns);
    for (int64_t done = 0; done < columns; done += BATCH_ROWS) {
        int64_t count = min_i64(columns - done, BATCH_ROWS);
        row_batch_read(layer, first + done, count, batch);
        for (int64_t i = 0; i < count; i++) {
            place_codes(job, scratch, done + i, batch->codes + i * job->call->k);
            place_terms(job, host_layer_phase(layer, first + done + i),
                        batch->values[ROLE_SCALE] + batch->first_group[i], batch->values[ROLE_ZERO] + batch->first_group[i],
                        terms + done + i);
        }
    }
}

static qc_status repack_tiles(const host_task *task) {
    const repack_job *job = task->job;
    tile_scratch scratch = lay_out_tile(job, &(host_arena){task->bytes, 0});
    int64_t k = task->call->k;
    int64_t step = job->step_bytes;
    for (int64_t tile = task->first; tile < task->first + task->count; tile++) {
        uint8_t *codes = job->codes + tile * k * step;
        read_tile(job, &scratch, tile);
        task->use->transpose_bytes(
            &(transposition){scratch.planes, job->layer.is_sequential ? codes : scratch.unsorted,
                             step, k, scratch.plane_stride, step});
        for (int64_t i = 0; !job->layer.is_sequential && i < k; i++) {
            memcpy(codes + i * step, scratch.unsorted + job->order[i] * step, (size_t)step);
        }
    }
    return QC_OK;
}

static host_loop tile_loop(const repack_job *job) {
    const qc_call *call = job->call;
    int64_t tiles = ceil_div(call->n, job->tile_columns);
    host_arena arena = {0};
    lay_out_tile(job, &arena);
    return (host_loop){repack_tiles, tiles, host_grain(tiles, job->tile_columns * call->k, 1),
                       .bytes = (int64_t)arena.used};
}

/* Returns the loop's scratch. */
static void *lay_out_job(repack_job *job, host_arena *arena) {
    const qc_call *call = job->call;
    job->order = host_take(arena, call->k, sizeof *job->order);
    job->group_ends = host_take(arena, job->runs.count, sizeof *job->group_ends);
    job->bounds = host_take(arena, most_segments(&job->layer) + 1, sizeof *job->bounds);
    job->group_of_segment =
        host_take(arena, most_segments(&job->layer), sizeof *job->group_of_segment);
    return host_take(arena, (int64_t)host_loop_bytes(tile_loop(job)), 1);
}

static int64_t term_count(const repack_job *job) {
    return round_up(job->call->n, job->tile_columns) * job->segments * TERMS_PER_SEGMENT;
}

/* If the arena has a base, this fills in all but the codes and the terms. */
static void lay_out_state(repack_job *job, host_arena *arena) {
    static const char *const small_weights[] = {"bias", NULL};
    const qc_call *call = job->call;
    repacked_layer *home = host_take(arena, 1, sizeof *home);
    repacked_layer state = {.step_dtype = job->layer.packed.layout.step_dtype,
                            .x_dtype = call->dtype};
    keep_inputs(call, small_weights, arena, &state.kept);
    state.order =
        job->layer.is_sequential ? NULL : host_copy(arena, job->order, call->k, sizeof(int32_t));
    int32_t *bounds = host_copy(arena, job->bounds, job->segments + 1, sizeof *bounds);
    job->terms = host_take(arena, term_count(job), sizeof *job->terms);
    int64_t tiles = ceil_div(call->n, job->tile_columns);
    job->codes = host_take(arena, tiles * call->k * job->step_bytes + PREFETCH_BYTES, 1);
    state.weights = (repacked_weights){call->k,    job->segments, bounds,
                                       job->codes, job->terms,    call->bits > NIBBLE_BITS};
    if (home) {
        *home = state;
    }
}

static qc_status build_state(repack_job *job, void *scratch, void **state, qc_error *error) {
    const qc_call *call = job->call;
    sort_inputs_by_group(&job->runs, job->order, job->group_ends);
    cut_segments(job);
    host_arena sizes = {0};
    lay_out_state(job, &sizes);
    TRY(host_state_allocate(call, sizes.used, state, error));
    lay_out_state(job, &(host_arena){*state, 0});
    qc_status status = host_loop_run(tile_loop(job), call, job, scratch, error);
    ((repacked_layer *)*state)->finite =
        host_primitives_of(call)->range(QC_F32, job->terms, term_count(job)).finite;
    return status;
}

qc_status repack_layer(const qc_call *call, void **state, qc_error *error) {
    repack_job job = {.call = call, .tile_columns = x86_level_of(call)->groupwise->tile_columns};
    job.step_bytes = call->bits > NIBBLE_BITS ? job.tile_columns : job.tile_columns / 2;
    TRY(host_layer_of(call, &job.layer, error));
    host_layer_open(&job.layer);
    job.runs = common_runs(&job.layer);
    host_arena sizes = {0};
    lay_out_job(&job, &sizes);
    void *temporary;
    TRY(host_state_allocate(call, sizes.used, &temporary, error));
    void *scratch = lay_out_job(&job, &(host_arena){temporary, 0});
    qc_status status = build_state(&job, scratch, state, error);
    host_state_release(temporary);
    return status;
}
