// The codec of src/codec/fixed_rate.rs, for scalars of the type SCALAR. A warp takes a group of 32.
//
// A group's code is its largest magnitude, and then `bits` words. Word `b` has bit `b` of each
// scalar's number, which counts steps up from minus that magnitude.

using u32 = unsigned int;
using u64 = unsigned long long;

constexpr u32 WARP = 32, ALL = 0xffffffff, SCALE_WORDS = sizeof(SCALAR) / sizeof(u32);

// A scale lies at a multiple of four bytes only.
union Scale {
    SCALAR value;
    u32 words[SCALE_WORDS];
};

double steps(u32 bits) { return ALL >> (33 - bits); }

// Calls `visit` for each of this warp's groups, with the index of this thread's scalar.
template <class Visit>
void each_group(u64 count, u32 *code, u32 bits, Visit visit) {
    const u64 first = u64(blockIdx.x) * blockDim.x + threadIdx.x, all = u64(gridDim.x) * blockDim.x;
    for (u64 index = first; index / WARP * WARP < count; index += all)
        visit(index, code + index / WARP * (SCALE_WORDS + bits));
}

extern "C" __global__ void encode(const SCALAR *values, u32 *code, u64 count, u32 bits) {
    const u32 lane = threadIdx.x % WARP;
    each_group(count, code, bits, [&](u64 index, u32 *words) {
        const SCALAR value = index < count ? values[index] : 0;
        Scale scale = {fabs(value)};
        for (u32 distance = 1; distance < WARP; distance *= 2)
            scale.value = fmax(scale.value, __shfl_xor_sync(ALL, scale.value, distance));
        if (!__all_sync(ALL, isfinite(value)))
            scale.value = __longlong_as_double(0x7ff8000000000000);
        const double ratio = scale.value > 0 ? double(value) / scale.value : 0;
        const u32 number = index < count ? u32(rint(ratio * steps(bits)) + steps(bits)) : 0;
        u32 own = 0;
        for (u32 bit = 0; bit < bits; bit++) {
            const u32 word = __ballot_sync(ALL, number >> bit & 1);
            own = bit == lane ? word : own;
        }
        if (lane < SCALE_WORDS)
            words[lane] = lane == 0 ? scale.words[0] : scale.words[SCALE_WORDS - 1];
        if (lane < bits)
            words[SCALE_WORDS + lane] = own;
    });
}

extern "C" __global__ void decode(SCALAR *values, u32 *code, u64 count, u32 bits) {
    const u32 lane = threadIdx.x % WARP;
    each_group(count, code, bits, [&](u64 index, const u32 *words) {
        Scale scale;
        for (u32 word = 0; word < SCALE_WORDS; word++)
            scale.words[word] = words[word];
        u32 number = 0;
        for (u32 bit = 0; bit < bits; bit++)
            number |= (words[SCALE_WORDS + bit] >> lane & 1) << bit;
        if (index < count)
            values[index] = (number - steps(bits)) / steps(bits) * scale.value;
    });
}
