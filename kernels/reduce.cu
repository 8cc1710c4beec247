// An N-way fold of vectors, with one of the operators.
#include "operators.cuh"

struct Inputs {
    const u8 *rows[INPUTS];
};

// Folds vectors of `bytes` into `output`, which may be one of them. Each thread takes 16 bytes.
extern "C" __global__ void fold(u8 *output, u64 bytes, Inputs inputs) {
    u64 addresses = u64(output);
    for (u32 row = 0; row < INPUTS; row++)
        addresses |= u64(inputs.rows[row]);
    u64 share = blockDim.x * sizeof(uint4), start = blockIdx.x * share, end = start + share;
    // More packs than this would not fit in a thread's registers.
    if constexpr (INPUTS <= 16)
        if (addresses % sizeof(uint4) == 0 && end <= bytes) {
            // All loads are under way before the first is needed.
            u64 at = start + threadIdx.x * sizeof(uint4);
            uint4 packs[INPUTS];
#pragma unroll
            for (u32 row = 0; row < INPUTS; row++)
                packs[row] = *(const uint4 *)(inputs.rows[row] + at);
            *(uint4 *)(output + at) = fold_packs(packs);
            return;
        }
#pragma unroll 1
    for (u64 at = start + threadIdx.x * sizeof(Stored); at < end && at < bytes;
         at += blockDim.x * sizeof(Stored))
        *(Stored *)(output + at) = fold_element(inputs.rows, INPUTS, at);
}
