#include "timing/separator.h"

#include "base/status.h"

#include <math.h>

enum {
    GRAPH_LENGTH = 512,
    REPLAYS = 5
};

typedef struct separator_graph {
    const qc_device *device;
    void *stream, *graph;
} separator_graph;

qc_status separator_queue(const qc_device *device, void *stream, qc_error *error) {
    return device->delay(device, stream, 0, error);
}

static qc_status queue_all(void *argument, qc_error *error) {
    const separator_graph *g = argument;
    for (int i = 0; i < GRAPH_LENGTH; i++) {
        TRY(separator_queue(g->device, g->stream, error));
    }
    return QC_OK;
}

static qc_status replay(void *argument, qc_error *error) {
    const separator_graph *g = argument;
    return g->device->replay(g->device, g->graph, g->stream, error);
}

/* The least time is taken, since too large a one would flatter the kernel. An untimed replay hides
 * the launch of each timed one. */
static qc_status time_fastest_replay(separator_graph *g, double *seconds, qc_error *error) {
    *seconds = INFINITY;
    for (int i = 0; i < REPLAYS; i++) {
        double one = 0;
        TRY(replay(g, error));
        TRY(g->device->time(g->device, g->stream, replay, g, &one, error));
        *seconds = fmin(*seconds, one / GRAPH_LENGTH);
    }
    return QC_OK;
}

qc_status separator_measure(const qc_device *device, void *stream, double *seconds,
                            qc_error *error) {
    separator_graph g = {device, stream, NULL};
    /* A first launch may load the kernel, which a capture does not allow. */
    TRY(separator_queue(device, stream, error));
    TRY(device->capture(device, stream, queue_all, &g, &g.graph, error));
    qc_status status = time_fastest_replay(&g, seconds, error);
    device->destroy_graph(device, g.graph);
    return status;
}
