// PTX for shared memory, asynchronous copies, barriers and clusters. Shared memory is named by its
// 32-bit address.
#ifndef KERNELS_CUDA_ASYNC_CUH
#define KERNELS_CUDA_ASYNC_CUH

#include "kernels/cuda/gpu.cuh"

__device__ inline uint32_t shared_address(const void *pointer) {
    return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

template <typename T> __device__ inline T *shared_pointer(uint32_t address) {
    return static_cast<T *>(__cvta_shared_to_generic(address));
}

// These three return their argument, but hide where it came from. The assembler would otherwise
// save a register by working it out again in every turn of a hot loop.
template <typename T> __device__ T kept(T value) {
    return __shfl_xor_sync(ALL_LANES, value, 0);
}

__device__ inline uint32_t kept(uint32_t value) {
    return __shfl_sync(ALL_LANES, value, threadIdx.x);
}

__device__ inline uint32_t kept_for_warp(uint32_t same_in_all_lanes) {
    return __shfl_sync(ALL_LANES, same_in_all_lanes, 0);
}

// Copies 16 bytes; those past `valid_bytes` are not read, and arrive as zeros.
__device__ inline void copy_async(uint32_t to, const void *from, int valid_bytes = 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(valid_bytes)
                 : "memory");
}

// The same for part of a long run, which L2 then fetches in larger pieces.
__device__ inline void copy_async_streaming(uint32_t to, const void *from) {
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;" ::"r"(to), "l"(from)
                 : "memory");
}

// The same through L1, for data that all blocks on a multiprocessor want.
__device__ inline void copy_async_cached(uint32_t to, const void *from, int valid_bytes) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(valid_bytes)
                 : "memory");
}

__device__ inline void commit_copies() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int PENDING> __device__ inline void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

__device__ inline void prefetch(const void *line) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
}

__device__ inline uint4 load_shared(uint32_t address) {
    uint4 value;
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
                 : "r"(address)
                 : "memory");
    return value;
}

// Four 8 x 16-byte matrices; lane i gives the address of row i % 8 of matrix i / 8.
__device__ inline void load_matrices(uint32_t (&to)[4], uint32_t address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address)
                 : "memory");
}

// A barrier among some of the block's threads. __syncthreads is number 0.
__device__ inline void sync_threads(int number, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

// The same for warps that reach the barrier in different branches, which bar.sync does not allow.
__device__ inline void sync_branches(int number, int threads) {
    asm volatile("barrier.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

// Counts towards such a barrier without waiting for it.
__device__ inline void release_threads(int number, int threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

// The two halves of Launch::overlap. Before Hopper, kernels do not overlap and these do nothing.
__device__ inline void wait_for_previous_kernel() {
#if HOPPER_CODE
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline void let_next_kernel_start() {
#if HOPPER_CODE
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// For a kernel that has nothing to do before the one ahead of it ends. Only its launch overlaps.
__device__ inline void follow_previous_kernel() {
    let_next_kernel_start();
    wait_for_previous_kernel();
}

#if HOPPER_CODE

// True in one lane of a whole warp. Unlike a test of the lane's number, it shows the assembler that
// one thread runs what follows, which spares each TMA copy a loop over the lanes.
__device__ inline bool elect_one() {
    uint32_t elected;
    asm volatile("{\n"
                 ".reg .pred one;\n"
                 "elect.sync _|one, 0xffffffff;\n"
                 "selp.u32 %0, 1, 0, one;\n"
                 "}"
                 : "=r"(elected));
    return elected;
}

__device__ inline void barrier_init(uint32_t barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals)
                 : "memory");
}

// Orders this thread's writes to shared memory before reads by TMA or wgmma.
__device__ inline void fence_async_proxy() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Follows the last barrier_init, ahead of the block's or the cluster's synchronization.
__device__ inline void publish_barriers() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    fence_async_proxy();
}

__device__ inline void barrier_arrive(uint32_t barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives, and makes the phase wait for that many more bytes of bulk copies.
__device__ inline void barrier_expect(uint32_t barrier, uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
                 : "memory");
}

// Waits for the end of the phase with that parity. On a new barrier, parity 1 returns at once.
__device__ inline void barrier_wait(uint32_t barrier, uint32_t parity) {
    asm volatile("{\n"
                 ".reg .pred done;\n"
                 "again:\n"
                 "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
                 "@!done bra again;\n"
                 "}" ::"r"(barrier),
                 "r"(parity)
                 : "memory");
}

__device__ inline int cluster_index() {
    int index;
    asm("mov.u32 %0, %%clusterid.x;" : "=r"(index));
    return index;
}

__device__ inline uint32_t cluster_rank() {
    uint32_t rank;
    asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
    return rank;
}

__device__ inline void sync_cluster() {
    asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

// Like sync_cluster, for threads that only have to know that the others are done reading. It orders
// no memory, which saves the fence.
__device__ inline void meet_cluster() {
    asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
}

// The same place in the shared memory of another block of the cluster.
__device__ inline uint32_t address_in_block(uint32_t address, uint32_t rank) {
    uint32_t mapped;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
    return mapped;
}

__device__ inline uint4 load_from_block(uint32_t address, uint32_t rank) {
    uint4 value;
    asm volatile("ld.shared::cluster.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
                 : "r"(address_in_block(address, rank))
                 : "memory");
    return value;
}

// Writes to a block of the cluster. Unless that is this one, its barrier counts the bytes as it
// does those of a bulk copy.
__device__ inline void send_to_block(uint32_t address, float4 values, uint32_t barrier,
                                     uint32_t rank, bool is_own) {
    asm volatile("{\n"
                 ".reg .pred own;\n"
                 "setp.ne.b32 own, %7, 0;\n"
                 "@own st.shared.v4.f32 [%6], {%1, %2, %3, %4};\n"
                 "@!own st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
                 " [%0], {%1, %2, %3, %4}, [%5];\n"
                 "}" ::"r"(address_in_block(address, rank)),
                 "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w),
                 "r"(address_in_block(barrier, rank)), "r"(address), "r"(int{is_own})
                 : "memory");
}

// TMA copies of contiguous bytes. Both addresses and the size are multiples of 16.
__device__ inline void bulk_load(uint32_t to, const void *from, uint32_t bytes, uint32_t barrier) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
            "r"(to),
        "l"(from), "r"(bytes), "r"(barrier)
        : "memory");
}

// Tells L2 whether data will be wanted again. What is read once then displaces nothing else.
__device__ inline uint64_t cache_policy(bool read_once) {
    uint64_t once, usual;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(once));
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(usual));
    return read_once ? once : usual;
}

__device__ inline void bulk_load(uint32_t to, const void *from, uint32_t bytes, uint32_t barrier,
                                 uint64_t policy) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1], %2, [%3], %4;" ::"r"(to),
                 "l"(from), "r"(bytes), "r"(barrier), "l"(policy)
                 : "memory");
}

// TMA copies of one box of a matrix; see tensor_map.cuh. `map` is a __grid_constant__ parameter.
__device__ inline void tile_load(uint32_t to, const void *map, int column, int row,
                                 uint32_t barrier) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3}], [%4];" ::"r"(to),
                 "l"(map), "r"(column), "r"(row), "r"(barrier)
                 : "memory");
}

__device__ inline void tile_load_5d(uint32_t to, const void *map, const int (&at)[5],
                                    uint32_t barrier, uint64_t policy) {
    asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".L2::cache_hint [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(to),
                 "l"(map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "r"(barrier),
                 "l"(policy)
                 : "memory");
}

__device__ inline void prefetch_tensor_map(const void *map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

__device__ inline void tile_store(const void *map, int column, int row, uint32_t from) {
    asm volatile(
        "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(map),
        "r"(column), "r"(row), "r"(from)
        : "memory");
}

__device__ inline void commit_stores() {
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Returns when all but the newest PENDING groups of stores have read their shared memory.
template <int PENDING> __device__ inline void wait_for_store_reads() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// Stores the transposes of four 8 x 8 matrices of 16-bit values, addressed as in load_matrices.
__device__ inline void store_matrices_transposed(uint32_t address, const uint32_t (&from)[4]) {
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
        "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
        : "memory");
}

#endif
#endif
