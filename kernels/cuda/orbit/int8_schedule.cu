#include "kernels/cuda/orbit/int8_sm90.cuh"

#include <math.h>
#include <stdlib.h>

namespace {

struct Problem {
    int64_t m, n;
    int steps, multiprocessors;

    Int8Schedule streaming(int tokens) const {
        const unsigned output_tiles = ceil_div(n, TILE_OUTPUTS), sharers = output_tiles % 2 ? 1 : 2;
        Int8Schedule plan = {
            tokens, true, sharers, 1, unsigned(ceil_div(m, tokens)), output_tiles / sharers};
        const unsigned resident = multiprocessors / sharers;
        plan.blocks = (plan.tiles() < resident ? plan.tiles() : resident) * sharers;
        return plan;
    }

    Int8Schedule split(int tokens, unsigned splits) const {
        Int8Schedule plan = {tokens,
                             false,
                             1,
                             splits,
                             unsigned(ceil_div(m, tokens)),
                             unsigned(ceil_div(n, TILE_OUTPUTS))};
        plan.blocks = plan.tiles() * splits;
        return plan;
    }

    double cycles(const Int8Schedule &plan) const {
        const int usable = plan.splits > 2 ? multiprocessors * 10 / 11 : multiprocessors;
        const double waves = ceil_div(int64_t{plan.tiles()} * plan.cluster(), usable);
        const double step = fmax(4.0 * plan.tokens, 400);
        const double ending = plan.streams ? 8.0 * plan.tokens : 2000 + 30.0 * plan.tokens;
        return waves * (ceil_div(steps, plan.splits) * step + ending);
    }
};

} // namespace

Int8Schedule schedule_int8(int64_t m, int64_t n, int steps, bool storable, int multiprocessors) {
    const Problem problem = {m, n, steps, multiprocessors};
    Int8Schedule best = problem.split(FEWEST_TOKENS, 1);
    const auto consider = [&](const Int8Schedule &plan) {
        best = problem.cycles(plan) < problem.cycles(best) ? plan : best;
    };
    for (int tokens = FEWEST_TOKENS; tokens <= MOST_TOKENS; tokens *= 2) {
        if (storable && tokens >= FEWEST_STREAMING_TOKENS) {
            consider(problem.streaming(tokens));
        }
        for (int splits = 1; splits <= MOST_SPLITS && splits <= steps; splits++) {
            consider(problem.split(tokens, splits));
        }
    }
    if (const char *forced = getenv("TUNE_INT8")) { // TUNE
        int tokens, splits, tune;
        sscanf(forced, "%d %d %d", &tokens, &splits, &tune);
        if (tokens)
            best = splits > 0 ? problem.split(tokens, splits) : problem.streaming(tokens);
        if (tokens && splits < 0 && best.sharers == 2) {
            best.sharers = 1;
            best.output_tiles *= 2;
        }
        best.tune = tune;
    }
    return best;
}
