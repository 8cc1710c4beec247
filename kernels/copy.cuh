// Copying bytes at any alignment, in packs of 16 where the addresses allow it.
#pragma once
#include "numbers.cuh"

constexpr u32 PACK = sizeof(uint4);

struct Range {
    u8 *at;
    u64 len;
};

// A block's work on a vector is to take a pack for each thread at `start`, and again every
// `stride`.
struct Share {
    u64 start, stride;

    static Share of_block() { return {0, blockDim.x * PACK}; }
    static Share of_grid() {
        return {blockIdx.x * blockDim.x * PACK, gridDim.x * blockDim.x * PACK};
    }
};

// Returns how many bytes were copied, which are the whole values of type T.
template <typename T>
u64 copy_as(u8 *into, const u8 *from, u64 len, Share share) {
    constexpr u32 BATCH = 4;
    u64 whole = len - len % sizeof(T), stride = share.stride / PACK * sizeof(T);
    u64 at = share.start / PACK * sizeof(T) + threadIdx.x * sizeof(T);
#pragma unroll 1
    for (; at < whole; at += BATCH * stride) {
        T values[BATCH];
#pragma unroll
        for (u32 it = 0; it < BATCH; it++)
            if (at + it * stride < whole)
                values[it] = *(const T *)(from + at + it * stride);
#pragma unroll
        for (u32 it = 0; it < BATCH; it++)
            if (at + it * stride < whole)
                *(T *)(into + at + it * stride) = values[it];
    }
    return whole;
}

__noinline__ void copy(u8 *into, const u8 *from, u64 len, Share share) {
    if (into == from)
        return;
    u64 addresses = u64(into) | u64(from);
    u64 done = addresses % PACK == 0 ? copy_as<uint4>(into, from, len, share)
               : addresses % 4 == 0  ? copy_as<u32>(into, from, len, share)
                                     : 0;
    copy_as<u8>(into + done, from + done, len - done, share);
}

// The pack at `at` in a block, with zeros for the bytes that lie beyond the block.
__noinline__ uint4 load_bytes(Range block, u64 at) {
    u32 words[4] = {};
#pragma unroll
    for (u32 byte = 0; byte < PACK; byte++)
        if (at + byte < block.len)
            words[byte / 4] |= u32(block.at[at + byte]) << byte % 4 * 8;
    return {words[0], words[1], words[2], words[3]};
}

__noinline__ void store_bytes(Range block, u64 at, uint4 pack) {
    u32 words[4] = {pack.x, pack.y, pack.z, pack.w};
#pragma unroll
    for (u32 byte = 0; byte < PACK; byte++)
        if (at + byte < block.len)
            block.at[at + byte] = words[byte / 4] >> byte % 4 * 8;
}

bool has_whole_pack(Range block, u64 at) {
    return u64(block.at) % PACK == 0 && at + PACK <= block.len;
}

uint4 load_pack(Range block, u64 at) {
    return has_whole_pack(block, at) ? *(const uint4 *)(block.at + at) : load_bytes(block, at);
}

void store_pack(Range block, u64 at, uint4 pack) {
    if (has_whole_pack(block, at))
        *(uint4 *)(block.at + at) = pack;
    else
        store_bytes(block, at, pack);
}
