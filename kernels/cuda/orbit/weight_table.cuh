// From the stored codes of the int8 product to its weights.
//
// A selector of prmt with its top bit set gives the sign of its byte, 0x00 or 0xff. So the two
// halves of a table, asked with opposite top bits, give an entry and a sign, whose XOR needs no
// choice between halves. That works if entries i and i + 8 have one sign, which renumbering the
// codes brings about whenever the negative entries are even in number, as in any symmetric table.
#ifndef KERNELS_CUDA_ORBIT_WEIGHT_TABLE_CUH
#define KERNELS_CUDA_ORBIT_WEIGHT_TABLE_CUH

#include "kernels/cuda/orbit/layout.cuh"

constexpr int LEVELS = 16;

struct WeightTable {
    uint4 entries;
    bool paired;

    // Nibble c of `*renumbering` is the code to store in place of c.
    static WeightTable of(const int8_t (&levels)[LEVELS], uint64_t *renumbering) {
        constexpr int half = LEVELS / 2;
        int negatives = 0;
        for (int8_t level : levels) {
            negatives += level < 0;
        }
        WeightTable table = {{}, negatives % 2 == 0};
        int8_t *bytes = reinterpret_cast<int8_t *>(&table.entries);
        int next_negative = 0, next_other = negatives;
        *renumbering = 0;
        for (int code = 0; code < LEVELS; code++) {
            const int8_t level = levels[code];
            const int rank = level < 0 ? next_negative++ : next_other++;
            const int stored = rank / 2 + rank % 2 * half;
            bytes[stored] = table.paired && stored >= half && level < 0 ? ~level : level;
            *renumbering |= static_cast<uint64_t>(stored) << 4 * code;
        }
        return table;
    }

    // Each of a lane's pieces of codes gives the register operands of two instructions.
    template <int PIECES>
    __device__ void decode(const uint4 (&codes)[PIECES], uint32_t (&fragments)[8 * PIECES]) const {
        const auto decode_with = [&](auto eight_of) {
#pragma unroll
            for (int word = 0; word < 4 * PIECES; word++) {
                const uint2 weights = eight_of((&codes[word / 4].x)[word % 4]);
                fragments[2 * word] = weights.x;
                fragments[2 * word + 1] = weights.y;
            }
        };
        if (paired) {
            decode_with([&](uint32_t word) { return look_up_paired(word); });
        } else {
            decode_with([&](uint32_t word) { return look_up(entries, word); });
        }
    }

  private:
    __device__ uint2 look_up_paired(uint32_t codes) const {
        const auto four = [&](uint32_t low, uint32_t high) {
            return pick_bytes(entries.x, entries.y, low) ^ pick_bytes(entries.z, entries.w, high);
        };
        const uint32_t flipped = codes ^ 0x88888888;
        return {four(codes, flipped), four(upper_half(codes), upper_half(flipped))};
    }
};

#endif
