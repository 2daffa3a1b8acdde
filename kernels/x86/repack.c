#include "kernels/x86/repack.h"

#include "base/sizes.h"
#include "base/status.h"
#include "kernels/x86/forms.h"

#include <float.h>
#include <stdatomic.h>

/* No level is larger, and no code is further from a whole zero point. */
#define LARGEST_STEPS 512.0

/* Two terms above this, and the 2^-20 that undoes the scaling of a code, have a normal product. */
#define TINY_TERM 0x1p-50f

typedef struct repack_job {
    const qc_call *call;
    const groupwise_kernels *kernels;
    host_layer layer;
    input_groups runs; /* see common_runs */
    int64_t tile_columns;
    int64_t step_bytes; /* of a tile, for each k */
    int64_t segments;
    int32_t *order, *bounds, *group_of_segment;
    int64_t *group_ends;
    uint8_t *codes;
    repacked_weights weights;
    atomic_bool *finite, *has_tiny_terms;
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
    uint8_t *unsorted;        /* the tile, in the order of the inputs */
    float *terms[ROLE_COUNT]; /* the tile's part of each plane, not yet narrowed */
} tile_scratch;

static int64_t tile_terms(const repack_job *job, int role) {
    return job->weights.terms[role].count * job->tile_columns;
}

static tile_scratch lay_out_tile(const repack_job *job, host_arena *arena) {
    int64_t k = job->call->k;
    tile_scratch scratch = {.plane_stride = k + CACHE_LINE};
    scratch.batch = row_batch_take(&job->layer, arena);
    scratch.planes = host_take(arena, job->step_bytes * scratch.plane_stride, 1);
    scratch.unsorted = host_take(arena, job->layer.is_sequential ? 0 : job->step_bytes * k, 1);
    for (int role = ROLE_ZERO; role < ROLE_COUNT; role++) {
        scratch.terms[role] = host_take(arena, tile_terms(job, role), sizeof(float));
    }
    return scratch;
}

/* Sets a run of bits, for every k, to those of the codes from `first_bit` up. */
static void place_run(const tile_scratch *scratch, bit_run run, const uint8_t *codes, int first_bit,
                      int64_t k) {
    while (run.width) {
        int shift = (int)(run.bit % BYTE_BITS);
        int width = (int)min_i64(run.width, BYTE_BITS - shift);
        uint8_t *plane = scratch->planes + run.bit / BYTE_BITS * scratch->plane_stride;
        uint64_t mask = ((1u << width) - 1) * (UINT64_MAX / UINT8_MAX);
        /* Eight codes move at a time. Both arrays have room to the end of their last eight. */
#pragma omp simd
        for (int64_t i = 0; i < k; i += OCTET_CODES) {
            uint64_t octet, placed;
            memcpy(&octet, codes + i, sizeof octet);
            memcpy(&placed, plane + i, sizeof placed);
            placed |= (octet >> first_bit & mask) << shift;
            memcpy(plane + i, &placed, sizeof placed);
        }
        first_bit += width;
        run = (bit_run){0, run.width - width, run.bit + width};
    }
}

static void place_codes(const repack_job *job, const tile_scratch *scratch, int64_t column,
                        const uint8_t *codes) {
    bit_place place = place_in_tile(job->weights.form, job->tile_columns, column);
    place_run(scratch, place.low, codes, 0, job->call->k);
    place_run(scratch, place.high, codes, place.low.width, job->call->k);
}

/* `row` is one of the batch's, and `phase` is its host_layer_phase. */
static void place_terms(const repack_job *job, const row_batch *batch, plane_role role, int64_t row,
                        int64_t phase, float *terms) {
    const layer_layout *layout = &job->layer.packed.layout;
    const layout_field *field = &layout->fields[role];
    const term_plane *plane = &job->weights.terms[role];
    bool is_super = role == ROLE_SUPER_SCALE || role == ROLE_SUPER_MIN;
    bool is_by_input = is_super || layout->groups_cross_rows;
    const float *values =
        batch->values[role] + (is_super ? row * field->columns : batch->first_group[row]);
    for (int64_t i = 0; i < plane->count; i++) {
        int64_t segment = i << plane->segment_shift;
        terms[i * job->tile_columns] =
            values[is_by_input ? (phase + job->bounds[segment]) / field->block_columns
                               : job->group_of_segment[segment]];
    }
}

static void move_nan_codes_to_scales(const repack_job *job, const uint8_t *codes, float *scales) {
    size_t k = (size_t)job->call->k;
    /* One NaN anywhere in a column makes all of its outputs NaN. */
    if (memchr(codes, E4M3_NAN, k) || memchr(codes, E4M3_SIGN | E4M3_NAN, k)) {
        scales[0] = NAN;
    }
}

static void place_column(const repack_job *job, const tile_scratch *scratch, int64_t row,
                         int64_t phase, int64_t column) {
    const uint8_t *codes = scratch->batch.codes + row * job->call->k;
    place_codes(job, scratch, column, codes);
    for (int role = ROLE_ZERO; role < ROLE_COUNT; role++) {
        if (job->weights.terms[role].count) {
            place_terms(job, &scratch->batch, (plane_role)role, row, phase,
                        scratch->terms[role] + column);
        }
    }
    if (job->weights.form == FORM_E4M3) {
        move_nan_codes_to_scales(job, codes, scratch->terms[ROLE_SCALE] + column);
    }
}

/* Columns past the layer's last are left as zeros. */
static void read_tile(const repack_job *job, tile_scratch *scratch, int64_t tile) {
    for (int role = ROLE_ZERO; role < ROLE_COUNT; role++) {
        memset(scratch->terms[role], 0, (size_t)tile_terms(job, role) * sizeof(float));
    }
    memset(scratch->planes, 0, (size_t)(job->step_bytes * scratch->plane_stride));
    int64_t first = tile * job->tile_columns;
    int64_t columns = min_i64(job->call->n - first, job->tile_columns);
    for (int64_t done = 0; done < columns; done += BATCH_ROWS) {
        int64_t count = min_i64(columns - done, BATCH_ROWS);
        row_batch_read(&job->layer, first + done, count, &scratch->batch);
        for (int64_t i = 0; i < count; i++) {
            place_column(job, scratch, i, host_layer_phase(&job->layer, first + done + i),
                         done + i);
        }
    }
}

/* Returns the largest magnitude among the terms, or infinity if one is not finite. */
static double store_plane(const repack_job *job, int role, int64_t tile, const float *terms) {
    const term_plane *plane = &job->weights.terms[role];
    int64_t count = tile_terms(job, role);
    if (plane->dtype == QC_NONE) {
        return fabs((double)plane->constant);
    }
    void *to = plane->data + tile * count * term_bytes(plane->dtype);
    if (plane->dtype == QC_I8) {
#pragma omp simd
        for (int64_t i = 0; i < count; i++) {
            ((int8_t *)to)[i] = (int8_t)terms[i];
        }
    } else {
        job->layer.use->narrow(plane->dtype, terms, to, count);
    }
    value_range range = job->layer.use->range(QC_F32, terms, count);
    return range.finite ? (double)range_magnitude(range, 0) : (double)INFINITY;
}

static bool any_is_tiny(const float *terms, int64_t count) {
    int found = 0;
#pragma omp simd reduction(| : found)
    for (int64_t i = 0; i < count; i++) {
        found |= (terms[i] != 0) & (fabsf(terms[i]) < TINY_TERM);
    }
    return found;
}

static void store_terms(const repack_job *job, const tile_scratch *scratch, int64_t tile) {
    double largest[ROLE_COUNT];
    for (int role = ROLE_ZERO; role < ROLE_COUNT; role++) {
        largest[role] = store_plane(job, role, tile, scratch->terms[role]);
        if (any_is_tiny(scratch->terms[role], tile_terms(job, role))) {
            *job->has_tiny_terms = true;
        }
    }
    double scale = largest[ROLE_SCALE] * largest[ROLE_SUPER_SCALE];
    double least = largest[ROLE_MIN] * largest[ROLE_SUPER_MIN];
    if (!((LARGEST_STEPS + largest[ROLE_ZERO]) * scale + least <= (double)FLT_MAX)) {
        *job->finite = false;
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
        store_terms(job, &scratch, tile);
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

static void lay_out_segments(repack_job *job, host_arena *arena) {
    job->order = host_take(arena, job->call->k, sizeof *job->order);
    job->group_ends = host_take(arena, job->runs.count, sizeof *job->group_ends);
    job->bounds = host_take(arena, most_segments(&job->layer) + 1, sizeof *job->bounds);
    job->group_of_segment =
        host_take(arena, most_segments(&job->layer), sizeof *job->group_of_segment);
}

/* If the arena has a base, this fills in all but the codes and the terms. The codes come last, so
 * that their spare bytes serve the prefetching of the terms too. */
static void lay_out_state(repack_job *job, host_arena *arena) {
    static const char *const small_weights[] = {"bias", NULL};
    const qc_call *call = job->call;
    repacked_weights *weights = &job->weights;
    repacked_layer *home = host_take(arena, 1, sizeof *home);
    repacked_layer state = {.step_dtype = job->layer.packed.layout.step_dtype,
                            .x_dtype = call->dtype};
    keep_inputs(call, small_weights, arena, &state.kept);
    state.order =
        job->layer.is_sequential ? NULL : host_copy(arena, job->order, call->k, sizeof(int32_t));
    weights->bounds = host_copy(arena, job->bounds, job->segments + 1, sizeof *job->bounds);
    int64_t tiles = ceil_div(call->n, job->tile_columns);
    for (int role = ROLE_ZERO; role < ROLE_COUNT; role++) {
        term_plane *plane = &weights->terms[role];
        plane->data =
            host_take(arena, tiles * tile_terms(job, role), (size_t)term_bytes(plane->dtype));
    }
    job->codes = host_take(arena, tiles * call->k * job->step_bytes + SPARE_CODE_BYTES, 1);
    weights->codes = job->codes;
    state.weights = *weights;
    if (home) {
        *home = state;
    }
}

static qc_status build_state(repack_job *job, void **state, qc_error *error) {
    const qc_call *call = job->call;
    sort_inputs_by_group(&job->runs, job->order, job->group_ends);
    cut_segments(job);
    job->weights = choose_storage(job->kernels, &job->layer.packed.layout, job->segments);
    job->step_bytes = job->tile_columns * form_bits(job->weights.form) / BYTE_BITS;
    host_arena sizes = {0};
    lay_out_state(job, &sizes);
    void *scratch;
    TRY(host_state_allocate(call, host_loop_bytes(tile_loop(job)), &scratch, error));
    qc_status status = host_state_allocate(call, sizes.used, state, error);
    if (status == QC_OK) {
        lay_out_state(job, &(host_arena){*state, 0});
        status = host_loop_run(tile_loop(job), call, job, scratch, error);
        repacked_layer *layer = *state;
        layer->finite = *job->finite;
        layer->weights.folds_terms &= layer->finite && !*job->has_tiny_terms;
    }
    host_state_release(scratch);
    return status;
}

qc_status repack_layer(const qc_call *call, void **state, qc_error *error) {
    atomic_bool finite = true;
    atomic_bool has_tiny_terms = false;
    repack_job job = {.call = call,
                      .kernels = x86_level_of(call)->groupwise,
                      .finite = &finite,
                      .has_tiny_terms = &has_tiny_terms};
    job.tile_columns = job.kernels->tile_columns;
    TRY(host_layer_of(call, &job.layer, error));
    host_layer_open(&job.layer);
    job.runs = common_runs(&job.layer);
    host_arena sizes = {0};
    lay_out_segments(&job, &sizes);
    void *temporary;
    TRY(host_state_allocate(call, sizes.used, &temporary, error));
    lay_out_segments(&job, &(host_arena){temporary, 0});
    qc_status status = build_state(&job, state, error);
    host_state_release(temporary);
    return status;
}
