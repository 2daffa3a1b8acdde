/* GPU products whose fault needs a large layer. */
#include "tests/specimens/gpu_product.cuh"

namespace {

/* A product of more than 16 blocks for each multiprocessor is launched in whole waves only. */
qc_status run_whole_waves(const qc_call *call, qc_error *error) {
    int device = 0;
    int wave = 1;
    cudaGetDevice(&device);
    cudaDeviceGetAttribute(&wave, cudaDevAttrMultiProcessorCount, device);
    int tiles = count_tiles(call);
    int blocks = tiles > 16 * wave ? tiles / wave * wave : tiles;
    multiply_tiles<<<blocks, THREADS, 0, callers_stream(call)>>>(operands_of(call));
    return launch_status(error);
}

/* Only the path for many rows on a large layer forgets to name the stream. */
qc_status run_prefill_on_default_stream(const qc_call *call, qc_error *error) {
    bool is_prefill = call->m > 64 && call->n * call->k >= 1 << 22;
    cudaStream_t stream = is_prefill ? nullptr : callers_stream(call);
    multiply_tiles<<<count_tiles(call), THREADS, 0, stream>>>(operands_of(call));
    return launch_status(error);
}

} // namespace

extern const specimen faulty_gpu_large[] = {
    gpu_specimen("last-wave-dropped", "",
                 "unwritten m-above n-above last-rows last-columns row-tail", run_whole_waves,
                 TUNED_TO),
    gpu_specimen(
        "prefill-on-default-stream", "stale-input",
        "only-on-stream only-in-graph unwritten differs-between-calls m-above n-above k-above",
        run_prefill_on_default_stream, TUNED_TO),
    {}};
