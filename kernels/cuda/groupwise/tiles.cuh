// The packed layout that every fast kernel reads.
//
// A record holds a strip of 32 columns by a block of 128 positions along K: four quarters of
// codes, then 32 scales and 32 zeros for each segment. Four strips make a panel, and records lie
// as [panel][block][strip]. That is an affine layer's record; coding.cuh describes the others.
//
// In a quarter, lane 4g + t of a warp owns columns 4g .. 4g + 3 and 16 pairs of codes. Pair
// 8 * step + 4 * tile + r is register r of the A operand of an m16k16 matrix instruction. Weights
// take that wide side of the instruction and x the narrow one, so that few rows waste little. A
// lane's columns are neighbours, so it reads their scales and writes their outputs all at once.
#ifndef KERNELS_CUDA_GROUPWISE_TILES_CUH
#define KERNELS_CUDA_GROUPWISE_TILES_CUH

#include "kernels/cuda/dtype.cuh"
#include "kernels/cuda/gpu.cuh"
#include "kernels/cuda/groupwise/coding.cuh"

constexpr int STRIP = 32;
constexpr int STRIPS_PER_PANEL = 4;
constexpr int PANEL = STRIP * STRIPS_PER_PANEL;
constexpr int QUARTER = 32;
constexpr int HALF_QUARTER = QUARTER / 2;
constexpr int QUARTERS = 4;
constexpr int BLOCK = QUARTER * QUARTERS;
constexpr int LANE_COLUMNS = 4;
constexpr int OCTET = 8; // the rows of x on the narrow side of an instruction
constexpr int PAIRS = 16;
constexpr int NIBBLE = 4;
constexpr int TABLE_ENTRIES = 1 << NIBBLE;
constexpr int MOST_CODE_BITS = 8;
constexpr int HALF_WORD_BITS = 16;

// Which of a lane's columns a pair belongs to.
__host__ __device__ constexpr int pair_column(int pair) {
    return (pair >> 1 & 2) | (pair & 1);
}

// Where a pair's first code lies in the quarter, for lane 0. Lane 4g + t adds 2t.
__host__ __device__ constexpr int pair_position(int pair) {
    return (pair & 8) * 2 + (pair & 2) * 4;
}

// A lane's pairs fill `bits` words, first codes in the low halves and second codes in the high
// ones. Each half holds as many whole codes as fit; the other pairs share the bits left over.
struct Place {
    int word, bit;
};

__host__ __device__ constexpr int whole_pairs(int bits) {
    return HALF_WORD_BITS / bits * bits;
}

__host__ __device__ constexpr Place place_of(int bits, int pair, int bit) {
    const int per_word = HALF_WORD_BITS / bits, spare = HALF_WORD_BITS % bits;
    if (pair < whole_pairs(bits)) {
        return {pair / per_word, pair % per_word * bits + bit};
    }
    const int index = (pair - whole_pairs(bits)) * bits + bit;
    return {index / spare, per_word * bits + index % spare};
}

// A lane's words lie in runs that it can load at once, and the lanes' runs side by side.
__host__ __device__ constexpr int run_words(int bits) {
    if (bits % 4 == 0) {
        return 4;
    }
    return bits % 2 == 0 ? 2 : 1;
}

__host__ __device__ constexpr int word_offset(int bits, int quarter, int lane, int word) {
    const int run = run_words(bits);
    return 4 * ((quarter * bits + word / run * run) * WARP + lane * run + word % run);
}

__host__ __device__ constexpr int code_bytes(int bits) {
    return STRIP * BLOCK * bits / 8;
}

__host__ __device__ constexpr int super_bytes(const Coding &coding) {
    if (coding.scales == ScaleStorage::INTEGER) {
        return coding.planes() * STRIP * sizeof(f16);
    }
    return coding.scales == ScaleStorage::E5M3 ? sizeof(float) : 0;
}

// Each kernel costs build time, so only the widths that most models use get specialised ones.
__host__ __device__ constexpr bool is_common_width(int bits) {
    return bits == 2 || bits == 3 || bits == 4 || bits == 8;
}

struct Tiles {
    uint8_t *records;
    int64_t panels;
    int blocks, bits;
    int segment_shift; // a segment, which has one scale and zero, is 2^segment_shift quarters
    int scale_bytes;   // 2 if scales have x's 16-bit type, else 4 for f32
    // 0 if every zero point is `zero`; 4 if each is stored as its distance from `zero`; otherwise
    // the width of x's type, in which they are stored.
    int zero_bits;
    int segment_bytes, record_bytes;
    float zero;
    bool fractional; // zeros need not be whole

    bool coded; // the members below then stand in for those about scales and zeros, but for `zero`
    Coding coding;
    int super_offset;    // in a record
    float least_integer; // the scale or minimum that the byte 0 stands for
    // If it is not 0, the layer suits fp4.cuh, whose weights are that many times too large.
    float fp4_boost;
    float padding_scale; // where there is no weight; fp4.cuh needs one within the layer's range
    float table[TABLE_ENTRIES];
    // With 16-bit x, the table in that type: its entries' low bytes, and then their high ones.
    uint32_t table_bytes[2][TABLE_ENTRIES / 4];

    __host__ __device__ bool one_segment() const {
        return (1 << segment_shift) == QUARTERS;
    }

    __device__ bool starts_segment(int quarter) const {
        return quarter % (1 << segment_shift) == 0;
    }

    __device__ uint8_t *record(uint32_t strip, uint32_t block) const {
        const uint32_t in_panel = block * STRIPS_PER_PANEL + strip % STRIPS_PER_PANEL;
        const uint32_t before = strip / STRIPS_PER_PANEL * STRIPS_PER_PANEL * blocks;
        return records + uint64_t{before + in_panel} * static_cast<uint32_t>(record_bytes);
    }

    // From the first segment of a record to that of a quarter.
    __device__ int segment_offset(int quarter) const {
        return (quarter >> segment_shift) * segment_bytes;
    }
};

// Calls `body` with the width as a constant: with_bits(bits, [&](auto b) { f<b.value>(); })
template <int VALUE> struct Constant { static constexpr int value = VALUE; };

template <int BITS = 1, typename Body> auto with_bits(int bits, Body body) {
    if constexpr (BITS == MOST_CODE_BITS) {
        return body(Constant<BITS>{});
    } else {
        return bits == BITS ? body(Constant<BITS>{}) : with_bits<BITS + 1>(bits, body);
    }
}

#endif
