#include "kernels/x86/repack.h"

#include "base/sizes.h"
#include "base/status.h"
#include "kernels/host/grouped.h"

typedef struct repack_job {
    grouped_layer layer;
    grouped_layer runs; /* the same, with groups cut so that they are alike in every row */
    int64_t tile_columns;
    int64_t step_bytes; /* of a tile, for each k */
    bool sequential;
    int64_t segments;
    int32_t *order, *bounds, *group_of_segment;
    int64_t *group_ends;
    uint8_t *codes;
    float *terms;
} repack_job;

static grouped_layer runs_of(grouped_layer layer) {
    if (layer.crosses_rows) {
        layer.group_size = grouped_common_run(&layer);
        layer.groups = layer.call->k / layer.group_size;
    }
    return layer;
}

int64_t most_segments(const qc_call *call) {
    return min_i64(runs_of(grouped_layer_of(call)).groups + call->k / SLICE, call->k);
}

static void cut_segments(repack_job *job) {
    int64_t start = 0;
    job->bounds[0] = 0;
    for (int64_t group = 0; group < job->runs.groups; group++) {
        while (start < job->group_ends[group]) {
            start = min_i64(job->group_ends[group], round_up(start + 1, SLICE));
            job->group_of_segment[job->segments++] = (int32_t)group;
            job->bounds[job->segments] = (int32_t)start;
        }
    }
}

typedef struct tile_scratch {
    uint8_t *codes, *words; /* for the adapter */
    float *scales, *zeros;
    uint8_t *planes; /* [step_bytes][plane_stride]: the tile, transposed */
    int64_t plane_stride;
    uint8_t *unsorted; /* the tile, in the order of the inputs */
} tile_scratch;

static tile_scratch lay_out_tile(const repack_job *job, host_arena *arena) {
    int64_t k = job->layer.call->k;
    tile_scratch scratch = {.plane_stride = k + CACHE_LINE};
    scratch.codes = host_take(arena, GROUPED_ROWS * k, 1);
    scratch.words = host_take(arena, GROUPED_ROWS * k, 1);
    scratch.scales = host_take(arena, GROUPED_ROWS * job->layer.groups, sizeof(float));
    scratch.zeros = host_take(arena, GROUPED_ROWS * job->layer.groups, sizeof(float));
    scratch.planes = host_take(arena, job->step_bytes * scratch.plane_stride, 1);
    scratch.unsorted = host_take(arena, job->sequential ? 0 : job->step_bytes * k, 1);
    return scratch;
}

static void place_codes(const repack_job *job, const tile_scratch *scratch, int64_t column,
                        const uint8_t *codes) {
    bool wide = job->step_bytes == job->tile_columns;
    int64_t lanes = job->tile_columns / 8;
    int64_t nibble = column % lanes * 8 + column / lanes;
    uint8_t *plane = scratch->planes + (wide ? column : nibble / 2) * scratch->plane_stride;
    uint8_t factor = wide || nibble % 2 == 0 ? 1 : 16;
    int64_t k = job->layer.call->k;
#pragma omp simd
    for (int64_t i = 0; i < k; i++) {
        plane[i] |= (uint8_t)(codes[i] * factor);
    }
}

static void place_terms(const repack_job *job, int64_t phase, const float *scales,
                        const float *zeros, float *column_terms) {
    for (int64_t segment = 0; segment < job->segments; segment++) {
        int64_t group = job->layer.crosses_rows
                            ? (phase + job->bounds[segment]) / job->layer.group_size
                            : job->group_of_segment[segment];
        float *terms = column_terms + segment * 2 * job->tile_columns;
        terms[0] = scales[group];
        terms[job->tile_columns] = zeros[group];
    }
}

/* Columns past the layer's last are left as zeros. */
static void read_tile(const repack_job *job, const tile_scratch *scratch, int64_t tile) {
    const grouped_layer *layer = &job->layer;
    int64_t term_count = job->segments * 2 * job->tile_columns;
    float *terms = memset(job->terms + tile * term_count, 0, (size_t)term_count * sizeof(float));
    memset(scratch->planes, 0, (size_t)(job->step_bytes * scratch->plane_stride));
    int64_t first = tile * job->tile_columns;
    int64_t columns = min_i64(layer->call->n - first, job->tile_columns);
    for (int64_t done = 0; done < columns; done += GROUPED_ROWS) {
        int64_t count = min_i64(columns - done, GROUPED_ROWS);
        layer->read_codes(layer, first + done, count, scratch->codes, scratch->words);
        layer->read_groups(layer, first + done, count, scratch->scales, scratch->zeros);
        for (int64_t i = 0; i < count; i++) {
            place_codes(job, scratch, done + i, scratch->codes + i * layer->call->k);
            place_terms(job, row_phase(layer, first + done + i),
                        scratch->scales + i * layer->groups, scratch->zeros + i * layer->groups,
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
        task->use->transpose_bytes(&(transposition){scratch.planes,
                                                    job->sequential ? codes : scratch.unsorted,
                                                    step, k, scratch.plane_stride, step});
        for (int64_t i = 0; !job->sequential && i < k; i++) {
            memcpy(codes + i * step, scratch.unsorted + job->order[i] * step, (size_t)step);
        }
    }
    return QC_OK;
}

static host_loop tile_loop(const repack_job *job) {
    const qc_call *call = job->layer.call;
    int64_t tiles = ceil_div(call->n, job->tile_columns);
    host_arena arena = {0};
    lay_out_tile(job, &arena);
    return (host_loop){repack_tiles, tiles, host_grain(tiles, job->tile_columns * call->k, 1),
                       .bytes = (int64_t)arena.used};
}

/* Returns the loop's scratch. */
static void *lay_out_job(repack_job *job, host_arena *arena) {
    const qc_call *call = job->layer.call;
    job->order = host_take(arena, call->k, sizeof *job->order);
    job->group_ends = host_take(arena, job->runs.groups, sizeof *job->group_ends);
    job->bounds = host_take(arena, most_segments(call) + 1, sizeof *job->bounds);
    job->group_of_segment = host_take(arena, most_segments(call), sizeof *job->group_of_segment);
    return host_take(arena, (int64_t)host_loop_bytes(tile_loop(job)), 1);
}

static int64_t term_count(const repack_job *job) {
    return round_up(job->layer.call->n, job->tile_columns) * job->segments * 2;
}

/* If the arena has a base, this fills in all but the codes and the terms. */
static void lay_out_state(repack_job *job, host_arena *arena) {
    static const char *const small_weights[] = {"bias", NULL};
    const qc_call *call = job->layer.call;
    grouped_state *home = host_take(arena, 1, sizeof *home);
    grouped_state state = {.weight_dtype = job->layer.weight_dtype};
    keep_inputs(call, small_weights, arena, &state.kept);
    state.order = job->sequential ? NULL : host_copy(arena, job->order, call->k, sizeof(int32_t));
    int32_t *bounds = host_copy(arena, job->bounds, job->segments + 1, sizeof *bounds);
    job->terms = host_take(arena, term_count(job), sizeof *job->terms);
    int64_t tiles = ceil_div(call->n, job->tile_columns);
    job->codes = host_take(arena, tiles * call->k * job->step_bytes + PREFETCH_BYTES, 1);
    state.weights =
        (grouped_weights){call->k, job->segments, bounds, job->codes, job->terms, call->bits > 4};
    if (home) {
        *home = state;
    }
}

static qc_status build_state(repack_job *job, void *scratch, void **state, qc_error *error) {
    const qc_call *call = job->layer.call;
    grouped_sort(&job->runs, job->order, job->group_ends);
    cut_segments(job);
    host_arena sizes = {0};
    lay_out_state(job, &sizes);
    TRY(host_state_allocate(call, sizes.used, state, error));
    lay_out_state(job, &(host_arena){*state, 0});
    qc_status status = host_loop_run(tile_loop(job), call, job, scratch, error);
    ((grouped_state *)*state)->finite =
        host_primitives_of(call)->range(QC_F32, job->terms, term_count(job)).finite;
    return status;
}

qc_status grouped_repack(const qc_call *call, void **state, qc_error *error) {
    repack_job job = {.layer = grouped_layer_of(call),
                      .tile_columns = x86_level_of(call)->grouped->tile_columns};
    job.step_bytes = call->bits > 4 ? job.tile_columns : job.tile_columns / 2;
    job.runs = runs_of(job.layer);
    job.sequential = grouped_is_sequential(&job.layer);
    host_arena sizes = {0};
    lay_out_job(&job, &sizes);
    void *temporary;
    TRY(host_state_allocate(call, sizes.used, &temporary, error));
    void *scratch = lay_out_job(&job, &(host_arena){temporary, 0});
    qc_status status = build_state(&job, scratch, state, error);
    host_state_release(temporary);
    return status;
}
