#include "timing/runner.h"

#include "base/clock.h"
#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "timing/separator.h"
#include "timing/slots.h"
#include "timing/weights.h"
#include "verify/unpacked.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <sys/random.h>

enum {
    MAX_BATCH_CALLS = 2048,
    /* Off the host each call of a batch has a slot, and all take at most this many caches. */
    SLOT_CACHES = 32,
    /* Beside a batch of so many times the usual length, what precedes it does not matter. */
    LONG_BATCH = 3,
    /* So many plantings nearly always expose a kernel that leaves out a twentieth of its work. */
    ENOUGH_PLANTINGS = 128
};

static const int64_t MOST_SLOT_BYTES = INT64_C(2) << 30;
/* Noise could otherwise leave a call that does almost nothing with a time of 0 or less. */
static const double LEAST_OWN_SHARE = 0.01;
static const double HOST_BATCH_SECONDS = 20e-3;
static const double DEVICE_BATCH_SECONDS = 2e-3;

struct runner {
    run_context where;
    const qc_kernel *kernel;
    workload work;
    qc_call *copies; /* the same call on different copies of the weights */
    size_t copy_count, prepared_count;
    size_t rotating_bytes; /* of one copy */
    staging memory;
    slots slots;
    /* As the kernel gets them: on the host one, which is used again; else one for each of a batch.
     */
    qc_call *calls;
    size_t most_calls, batch_calls;
    size_t next_call;    /* on the host, where a batch goes on from the last one's copy and slot */
    void *graph;         /* of one batch, if the device has graphs */
    double call_seconds; /* on the host, with the rewriting of its inputs */
    double separator_seconds; /* of the kernel before each call of a graph, or 0 */
    int64_t rounds;
};

uint64_t secret_seed(void) {
    uint64_t seed = 0;
    while (getrandom(&seed, sizeof seed, 0) < 0 && errno == EINTR) {
    }
    return seed;
}

qc_status run_context_open(run_context *where, qc_error *error) {
    const qc_device *device = where->device;
    return device->create_stream ? device->create_stream(device, &where->stream, error) : QC_OK;
}

void run_context_close(const run_context *where) {
    if (where->stream) {
        where->device->destroy_stream(where->device, where->stream);
    }
}

qc_status answers_allocate(const workload *w, answers *a, qc_error *error) {
    *a = (answers){.plantings = calloc((size_t)w->slicing.probe_slices, sizeof *a->plantings)};
    for (int i = 0; i < QC_MAX_OUTPUTS; i++) {
        if (tensor_present(&w->probe.outputs[i].tensor)) {
            a->outputs[i] = w->probe.outputs[i].tensor;
            TRY(qc_tensor_allocate(&a->outputs[i], error));
            memset(a->outputs[i].data, POISON_BYTE, qc_tensor_bytes(&a->outputs[i]));
        }
    }
    return a->plantings ? QC_OK : OUT_OF_MEMORY(error);
}

void answers_free(answers *a) {
    for (int i = 0; i < QC_MAX_OUTPUTS; i++) {
        qc_tensor_free(&a->outputs[i]);
    }
    free(a->plantings);
}

static bool is_on_host(const runner *r) {
    return r->where.device->is_host;
}

static bool inputs_change(const runner *r) {
    return r->work.slicing.call_slices > 0;
}

static double batch_seconds(const runner *r) {
    return is_on_host(r) ? HOST_BATCH_SECONDS : DEVICE_BATCH_SECONDS;
}

static void note_return(const runner *r) {
    if (r->where.returned) {
        r->where.returned();
    }
}

static void bind_call(const runner *r, size_t number, qc_call *call) {
    *call = r->copies[number % r->copy_count];
    slots_bind(&r->slots, number % r->slots.count, call);
}

/* The planted slices of a batch, in the order of their calls. */
typedef struct batch_plan {
    planting *plantings;
    int64_t first, count; /* of the probe's slices */
    answers *collected;
} batch_plan;

static int compare_calls(const void *a, const void *b) {
    int64_t first = ((const planting *)a)->call;
    int64_t second = ((const planting *)b)->call;
    return (first > second) - (first < second);
}

/* Divides the batch's slices into equal stretches, and plants at a random place in each. Every
 * slice is then as likely as any other, and every call has one if there are enough. */
static void draw_plantings(runner *r, batch_plan *plan) {
    rng *random = &r->slots.random;
    int64_t calls = (int64_t)r->batch_calls;
    int64_t sharing = (int64_t)slots_sharing(&r->slots);
    int64_t slices = r->work.slicing.call_slices;
    int64_t spacing = sharing > 1 && slices > 1 ? 2 : 1;
    int64_t phase = rng_below(random, spacing);
    int64_t rows = ceil_div(slices - phase, spacing);
    int64_t places = ceil_div(calls, sharing) * rows;
    plan->count = min_i64(plan->count, places);
    for (int64_t i = 0; i < plan->count; i++) {
        int64_t place =
            rng_between(random, i * places / plan->count, (i + 1) * places / plan->count - 1);
        int64_t first_call = place / rows * sharing;
        int64_t call = first_call + rng_below(random, min_i64(sharing, calls - first_call));
        plan->plantings[i] = (planting){r->rounds, call, place % rows * spacing + phase};
    }
    qsort(plan->plantings, (size_t)plan->count, sizeof *plan->plantings, compare_calls);
}

/* Each row keeps its place in the routing, and the calls take the rows in turn. */
static void draw_routed_plantings(runner *r, const batch_plan *plan) {
    int64_t calls = (int64_t)r->batch_calls;
    for (int64_t i = 0; i < plan->count; i++) {
        int64_t call = (i * calls + rng_below(&r->slots.random, calls)) / plan->count;
        plan->plantings[i] = (planting){r->rounds, call, plan->first + i};
    }
}

static qc_status store_own_outputs(runner *r, qc_call *call, qc_error *error) {
    for (int i = 0; i < QC_MAX_OUTPUTS; i++) {
        call->outputs[i].tensor.data = r->slots.outputs[i];
    }
    qc_status status = r->where.store_outputs(call, error);
    for (int i = 0; i < QC_MAX_OUTPUTS; i++) {
        call->outputs[i].tensor.data = NULL;
    }
    return status;
}

/* Collects the plantings from `begin` to `end`, which are all in that call and slot. */
static qc_status collect(runner *r, const batch_plan *plan, int64_t begin, int64_t end,
                         qc_call *call, size_t slot, qc_error *error) {
    if (begin < end && r->where.store_outputs) {
        TRY(store_own_outputs(r, call, error));
    }
    for (int64_t i = end - 1; i >= begin; i--) {
        TRY(slots_collect(&r->slots, slot, plan->plantings[i].slice, plan->collected->outputs,
                          plan->first + i, error));
    }
    return QC_OK;
}

static qc_status launch_host_call(void *argument, qc_error *error) {
    const runner *r = argument;
    return kernel_launch(r->kernel, r->calls, error);
}

/* The clock runs only during each call. Slices are planted at the last moment and collected at the
 * first, so a thread of the kernel's gains nothing by working before or after it. A slot gets its
 * filler as soon as it is free, so that one which rotates has left the cache by its next turn. */
static qc_status run_host_batch(runner *r, const batch_plan *plan, double *seconds,
                                qc_error *error) {
    const qc_device *device = r->where.device;
    double start = monotonic_seconds();
    *seconds = 0;
    for (int64_t call = 0, end = 0; call < (int64_t)r->batch_calls; call++) {
        size_t slot = r->next_call % r->slots.count;
        bind_call(r, r->next_call++, r->calls);
        int64_t begin = end;
        for (; end < plan->count && plan->plantings[end].call == call; end++) {
            TRY(slots_plant(&r->slots, slot, plan->plantings[end].slice, plan->first + end, error));
        }
        double one = 0;
        TRY(device->time(device, r->where.stream, launch_host_call, r, &one, error));
        *seconds += one;
        TRY(collect(r, plan, begin, end, r->calls, slot, error));
        if (inputs_change(r)) {
            TRY(slots_scramble(&r->slots, slot, 1, error));
            TRY(slots_poison(&r->slots, slot, 1, error));
        }
    }
    r->call_seconds = fmax(*seconds, monotonic_seconds() - start) / (double)r->batch_calls;
    return QC_OK;
}

static qc_status queue_calls(void *argument, qc_error *error) {
    const runner *r = argument;
    for (size_t i = 0; i < r->batch_calls; i++) {
        TRY(kernel_launch(r->kernel, &r->calls[i], error));
    }
    return QC_OK;
}

static bool is_separated(const runner *r) {
    const qc_device *device = r->where.device;
    return r->where.spacing == QC_APART && device->capture && device->delay;
}

static qc_status queue_separated_calls(void *argument, qc_error *error) {
    const runner *r = argument;
    for (size_t i = 0; i < r->batch_calls; i++) {
        TRY(separator_queue(r->where.device, r->where.stream, error));
        TRY(kernel_launch(r->kernel, &r->calls[i], error));
    }
    return QC_OK;
}

static qc_status queue_batch(void *argument, qc_error *error) {
    runner *r = argument;
    const qc_device *device = r->where.device;
    return r->graph ? device->replay(device, r->graph, r->where.stream, error)
                    : queue_calls(r, error);
}

/* The new inputs arrive after the lead-in, and the last call's outputs are collected first: work
 * that was left running on another stream is furthest behind there. */
static qc_status run_device_batch(runner *r, const batch_plan *plan, bool lead_in, double *seconds,
                                  qc_error *error) {
    const qc_device *device = r->where.device;
    const planting *plantings = plan->plantings;
    TRY(slots_scramble(&r->slots, 0, r->batch_calls, error));
    for (int64_t i = 0; i < plan->count; i++) {
        TRY(slots_plant(&r->slots, (size_t)plantings[i].call, plantings[i].slice, plan->first + i,
                        error));
    }
    TRY(lead_in ? queue_batch(r, error) : QC_OK);
    TRY(inputs_change(r) ? slots_poison(&r->slots, 0, r->batch_calls, error) : QC_OK);
    TRY(slots_publish(&r->slots, r->batch_calls, error));
    TRY(device->time(device, r->where.stream, queue_batch, r, seconds, error));
    for (int64_t end = plan->count, begin = end; end > 0; end = begin) {
        int64_t call = plantings[end - 1].call;
        while (begin > 0 && plantings[begin - 1].call == call) {
            begin--;
        }
        TRY(collect(r, plan, begin, end, &r->calls[call], (size_t)call, error));
    }
    r->call_seconds = *seconds / (double)r->batch_calls;
    return QC_OK;
}

static qc_status run_batch(runner *r, const batch_plan *plan, bool lead_in, double *seconds,
                           qc_error *error) {
    if (!is_on_host(r)) {
        return run_device_batch(r, plan, lead_in, seconds, error);
    }
    TRY(lead_in ? run_host_batch(r, &(batch_plan){0}, seconds, error) : QC_OK);
    return run_host_batch(r, plan, seconds, error);
}

static void drop_graph(runner *r) {
    if (r->graph) {
        r->where.device->destroy_graph(r->where.device, r->graph);
        r->graph = NULL;
    }
}

/* Lazy set-up and compilation happen in a first run of the batch, outside any graph. */
static qc_status set_device_batch(runner *r, size_t calls, qc_error *error) {
    const qc_device *device = r->where.device;
    r->batch_calls = calls;
    for (size_t i = 0; i < calls; i++) {
        bind_call(r, i, &r->calls[i]);
    }
    drop_graph(r);
    double seconds = 0;
    TRY(run_batch(r, &(batch_plan){0}, false, &seconds, error));
    note_return(r);
    if (!device->capture || r->where.spacing == QC_EAGER) {
        return QC_OK;
    }
    qc_status status =
        device->capture(device, r->where.stream,
                        is_separated(r) ? queue_separated_calls : queue_calls, r, &r->graph, error);
    return status == QC_ERROR_UNSUPPORTED ? QC_OK : status; /* then each call is launched */
}

/* A graph always starts at the same copy, so its batch is a whole number of rotations. */
static qc_status size_batch(runner *r, qc_error *error) {
    size_t unit = is_on_host(r) ? 1 : r->copy_count;
    double seconds = 0;
    r->batch_calls = unit;
    TRY(is_on_host(r) ? QC_OK : set_device_batch(r, unit, error));
    TRY(run_batch(r, &(batch_plan){0}, is_on_host(r), &seconds, error));
    note_return(r);
    double call_seconds = r->call_seconds;
    size_t most_units = r->most_calls / unit;
    double units = fmin(ceil(batch_seconds(r) / (call_seconds * (double)unit)), (double)most_units);
    r->batch_calls = unit * (size_t)fmax(units, 1);
    if (!is_on_host(r) && r->batch_calls > unit) {
        TRY(set_device_batch(r, r->batch_calls, error));
    }
    r->call_seconds = call_seconds;
    return QC_OK;
}

/* Where the slots allow fewer calls than there would be copies, the outputs of a batch are
 * themselves many times the cache, and drive the weights out of it. */
static void count_copies(runner *r) {
    const qc_device *device = r->where.device;
    int64_t most_calls = MAX_BATCH_CALLS;
    if (!is_on_host(r) && inputs_change(r)) {
        int64_t room = min_i64(SLOT_CACHES * (int64_t)device->cache_bytes, MOST_SLOT_BYTES);
        most_calls = min_i64(room / (int64_t)slot_bytes(&r->slots), most_calls);
    }
    r->rotating_bytes = rotating_bytes(&r->work.call);
    int64_t copies = min_i64((int64_t)copies_needed(device, r->rotating_bytes), most_calls);
    r->copy_count = (size_t)max_i64(copies, 1);
    r->most_calls = (size_t)max_i64(most_calls / max_i64(copies, 1), 1) * r->copy_count;
}

static size_t count_slots(const runner *r) {
    if (!is_on_host(r) && inputs_change(r)) {
        return r->most_calls;
    }
    return is_product(&r->work.call) ? 1 : r->copy_count;
}

static qc_status place_tensors(runner *r, qc_error *error) {
    count_copies(r);
    r->copies = calloc(r->copy_count, sizeof *r->copies);
    r->calls = calloc(is_on_host(r) ? 1 : r->most_calls, sizeof *r->calls);
    if (!r->copies || !r->calls) {
        return OUT_OF_MEMORY(error);
    }
    TRY(slots_allocate(&r->slots, count_slots(r), error));
    qc_call placed = r->work.call;
    placed.device = r->where.device;
    placed.stream = r->where.stream;
    placed.threads = r->where.threads;
    placed.context = r->kernel->context;
    slots_bind(&r->slots, 0, &placed);
    for (size_t i = 0; i < r->copy_count; i++) {
        r->copies[i] = placed;
    }
    /* The first touch of host memory is a page fault, which is not the kernel's cost. */
    size_t touched = is_on_host(r) ? r->slots.count : 1;
    TRY(slots_scramble(&r->slots, 0, touched, error));
    TRY(slots_publish(&r->slots, touched, error));
    TRY(slots_poison(&r->slots, 0, touched, error));
    return weights_place(&r->work, r->kernel->contract.owns_weights, r->copies, r->copy_count,
                         &r->memory, error);
}

/* The unpacked codes are further weights, at the end of the inputs. */
static qc_status place_with_unpacked_codes(runner *r, qc_error *error) {
    qc_call probe = r->work.probe;
    unpacked_call unpacked;
    qc_status status = unpacked_call_make(&probe, &unpacked, error);
    if (status == QC_OK) {
        r->work.probe = unpacked.call;
        for (int i = 0; i < QC_MAX_INPUTS; i++) {
            if (!probe.inputs[i].name) {
                r->work.call.inputs[i] = unpacked.call.inputs[i];
            }
        }
        status = place_tensors(r, error);
    }
    r->work.probe = probe;
    unpacked_call_free(&unpacked);
    return status;
}

static qc_status prepare_copies(runner *r, qc_error *error) {
    for (; r->kernel->prepare && r->prepared_count < r->copy_count; r->prepared_count++) {
        qc_call *call = &r->copies[r->prepared_count];
        TRY(r->kernel->prepare(call, &call->state, error));
        note_return(r);
    }
    void *workspace = NULL;
    TRY(staging_allocate(&r->memory, kernel_workspace_bytes(r->kernel, r->copies), &workspace,
                         error));
    for (size_t i = 0; i < r->copy_count; i++) {
        r->copies[i].workspace = workspace;
    }
    return QC_OK;
}

/* The separator is timed before the kernel first runs, which so cannot make it seem slower. */
static qc_status set_up(runner *r, qc_error *error) {
    if (is_separated(r)) {
        TRY(separator_measure(r->where.device, r->where.stream, &r->separator_seconds, error));
    }
    TRY(r->kernel->contract.unpacked_codes ? place_with_unpacked_codes(r, error)
                                           : place_tensors(r, error));
    TRY(prepare_copies(r, error));
    return size_batch(r, error);
}

qc_status runner_open(const run_context *where, const qc_kernel *kernel, const workload *w,
                      runner **opened, qc_error *error) {
    runner *r = calloc(1, sizeof *r);
    if (!r) {
        return OUT_OF_MEMORY(error);
    }
    r->where = *where;
    r->kernel = kernel;
    r->work = *w;
    r->memory.device = where->device;
    r->slots = (slots){.work = &r->work,
                       .stream = where->stream,
                       .memory.device = where->device,
                       .random = {secret_seed()},
                       .own_outputs = where->store_outputs != NULL};
    qc_status status = set_up(r, error);
    if (status == QC_ERROR_MEMORY) {
        error_append(error, "; bench keeps several copies of the data, to get past the cache. Free "
                            "some memory, or choose a smaller shape");
    }
    if (status != QC_OK) {
        runner_close(r);
        return status;
    }
    *opened = r;
    return QC_OK;
}

void runner_close(runner *r) {
    if (!r) {
        return;
    }
    const qc_device *device = r->where.device;
    (void)device->synchronize(device, r->where.stream, NULL);
    drop_graph(r);
    for (size_t i = 0; r->kernel->release && i < r->prepared_count; i++) {
        r->kernel->release(r->copies[i].state);
    }
    staging_release(&r->memory);
    slots_release(&r->slots);
    free(r->calls);
    free(r->copies);
    free(r);
}

/* An untimed batch hides a graph's launch, and lets the other kernel's threads stop spinning. */
static bool needs_lead_in(const runner *r) {
    return r->call_seconds * (double)r->batch_calls < LONG_BATCH * batch_seconds(r);
}

static double round_seconds(const runner *r, bool lead_in) {
    return r->call_seconds * (double)r->batch_calls * (lead_in ? 2 : 1);
}

runner_facts runner_describe(const runner *r) {
    size_t copy_bytes = r->rotating_bytes - (size_t)unread_bytes(&r->work);
    if (!is_on_host(r) && is_product(&r->work.call)) {
        copy_bytes += slot_bytes(&r->slots);
    }
    runner_facts facts = {.graph = r->graph != NULL,
                          .cached = copy_bytes * r->copy_count <= r->where.device->cache_bytes,
                          .round_seconds = round_seconds(r, needs_lead_in(r))};
    int64_t sharing = (int64_t)slots_sharing(&r->slots);
    if (sharing > 1) {
        int64_t places = ceil_div((int64_t)r->batch_calls, sharing) *
                         max_i64(r->work.slicing.call_slices / 2, 1);
        facts.least_rounds = (int32_t)ceil_div(ENOUGH_PLANTINGS, places);
    }
    const char *path = r->kernel->path ? r->kernel->path(r->copies) : NULL;
    snprintf(facts.path, sizeof facts.path, "%s", path ? path : "");
    return facts;
}

qc_status runner_round(runner *r, round_request request, answers *collected, round_result *result,
                       qc_error *error) {
    batch_plan plan = {.first = request.first, .count = request.count, .collected = collected};
    r->rounds++;
    if (request.count > 0) {
        plan.plantings = collected->plantings + request.first;
        if (r->work.call.experts) {
            draw_routed_plantings(r, &plan);
        } else {
            draw_plantings(r, &plan);
        }
    }
    bool lead_in = needs_lead_in(r);
    double seconds = 0;
    TRY(run_batch(r, &plan, lead_in, &seconds, error));
    double call_seconds = seconds / (double)r->batch_calls;
    if (r->graph) {
        call_seconds = fmax(call_seconds - r->separator_seconds, call_seconds * LEAST_OWN_SHARE);
    }
    *result = (round_result){.call_seconds = call_seconds,
                             .round_seconds = round_seconds(r, lead_in),
                             .calls = (int64_t)r->batch_calls,
                             .planted = plan.count};
    for (int64_t i = 0; i < plan.count; i++) {
        result->planted_calls += i == 0 || plan.plantings[i].call != plan.plantings[i - 1].call;
    }
    return QC_OK;
}
