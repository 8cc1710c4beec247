// Copies a box of up to three axes between two strided arrays, a tile for each block.
//
// A block reads its tile in the source's order and writes it in the target's, with shared memory in
// between, so both sides are coalesced. Axis 0 is the target's fastest. The compiler is told:
//
//   WIDTH, ALIGNMENT          of an element, in bytes
//   THREADS                   in a block
//   TILE_0, TILE_1, TILE_2    the tile's elements along each axis
//   SOURCE_0, ...             the axes in the source's order
//   PADDING                   the elements after each row in shared memory
//   LOADED, STORED            how many neighbours a thread reads, and writes, in one access

using u32 = unsigned int;
using u64 = unsigned long long;

template <int BYTES>
struct Word;
template <>
struct Word<1> {
    using Type = unsigned char;
};
template <>
struct Word<2> {
    using Type = unsigned short;
};
template <>
struct Word<4> {
    using Type = u32;
};
template <>
struct Word<8> {
    using Type = u64;
};
template <>
struct Word<16> {
    using Type = uint4;
};

template <int BYTES>
struct Words {
    typename Word<BYTES>::Type words[WIDTH / ALIGNMENT];
};

using Element = Words<ALIGNMENT>;

// Neighbours that make one access. There are several only where an element is a single word.
template <int COUNT>
union Pack {
    Words<COUNT * ALIGNMENT> whole;
    Element elements[COUNT];
};

struct Box {
    u64 from[3], into[3]; // Strides, in bytes.
    u32 len[3];
    // Blocks go through `band` tiles along axis 0, then through all `across` tiles along the
    // source's fastest other axis, and then to the next of `bands`. So tiles that share a cache
    // line or a page of memory, on either side, run at about the same time.
    u32 band, across, bands;
};

constexpr u32 tile(int axis) { return axis == 0 ? TILE_0 : axis == 1 ? TILE_1 : TILE_2; }
constexpr u32 least(u32 left, u32 right) { return left < right ? left : right; }
constexpr u32 parts(u32 whole, u32 part) { return (whole + part - 1) / part; }

constexpr int ACROSS = SOURCE_0 != 0 ? SOURCE_0 : SOURCE_1;
constexpr u32 PITCH = tile(SOURCE_0) + PADDING;

constexpr u32 place(const u32 (&at)[3]) {
    return at[SOURCE_0] + PITCH * (at[SOURCE_1] + tile(SOURCE_1) * at[SOURCE_2]);
}

u64 offset(const u32 (&at)[3], const u64 (&strides)[3]) {
    return at[0] * strides[0] + at[1] * strides[1] + at[2] * strides[2];
}

// A thread's share of a tile, when neighbouring threads go along the axis A, then B, then C. The
// threads make a box, which steps through the tile. So a step adds constants to each address.
template <int A, int B, int C, int COUNT>
struct Walk {
    static constexpr u32 LANES = least(tile(A) / COUNT, THREADS);
    static constexpr u32 ROWS = least(tile(B), THREADS / LANES);
    static constexpr u32 LAYERS = least(tile(C), THREADS / LANES / ROWS);

    static constexpr u32 side(int axis) {
        return axis == A ? LANES * COUNT : axis == B ? ROWS : LAYERS;
    }
    static constexpr u32 steps(int axis) { return parts(tile(axis), side(axis)); }

    static constexpr u32 STEPS =
        parts(tile(A), LANES *COUNT) * parts(tile(B), ROWS) * parts(tile(C), LAYERS);

    // Calls `visit` for each step that lies within the tile, with its number, whether it lies
    // within `len` too, its address in the array at `base`, and its place in `staged`.
    template <class Visit>
    static void each(const u32 (&len)[3], char *base, const u64 (&strides)[3], Element *staged,
                     Visit visit) {
        u32 first[3];
        first[A] = threadIdx.x % LANES * COUNT;
        first[B] = threadIdx.x / LANES % ROWS;
        first[C] = threadIdx.x / LANES / ROWS;
        if (first[C] >= LAYERS)
            return;
        const bool has_any = first[0] < len[0] & first[1] < len[1] & first[2] < len[2];
        int left[3];
#pragma unroll
        for (int axis = 0; axis < 3; axis++)
            left[axis] = has_any ? len[axis] - first[axis] : 0;
        char *layer = base + offset(first, strides), *row = layer, *address = layer;
        staged += place(first);
#pragma unroll
        for (u32 step = 0; step < STEPS; step++) {
            u32 at[3];
            at[A] = step % steps(A) * side(A);
            at[B] = step / steps(A) % steps(B) * side(B);
            at[C] = step / steps(A) / steps(B) * side(C);
            if (at[A] > 0)
                address += side(A) * strides[A];
            else if (at[B] > 0)
                address = row += side(B) * strides[B];
            else if (at[C] > 0)
                address = row = layer += side(C) * strides[C];
            bool is_in_tile = true, is_in_box = step > 0 || has_any;
#pragma unroll
            for (int axis = 0; axis < 3; axis++) {
                is_in_tile &=
                    at[axis] + side(axis) <= tile(axis) || first[axis] + at[axis] < tile(axis);
                is_in_box &= at[axis] == 0 || int(at[axis]) < left[axis];
            }
            if (is_in_tile)
                visit(step, is_in_box, address, staged + place(at));
        }
    }
};

extern "C" __global__ void __launch_bounds__(THREADS)
    permute(char *from, char *into, const Box box) {
    using Reading = Walk<SOURCE_0, SOURCE_1, SOURCE_2, LOADED>;
    using Writing = Walk<0, 1, 2, STORED>;
    __shared__ Element staged[PITCH * tile(SOURCE_1) * tile(SOURCE_2)];
    __builtin_assume(threadIdx.x < THREADS);

    const u32 row = blockIdx.x / box.band, band = row / box.across, layer = band / box.bands;
    u32 corner[3], len[3];
    corner[0] = (band - layer * box.bands) * box.band + blockIdx.x - row * box.band;
    corner[ACROSS] = row - band * box.across;
    corner[3 - ACROSS] = layer;
#pragma unroll
    for (int axis = 0; axis < 3; axis++) {
        corner[axis] *= tile(axis);
        len[axis] = min(tile(axis), box.len[axis] - corner[axis]);
    }
    if (corner[0] >= box.len[0])
        return;
    from += offset(corner, box.from);
    into += offset(corner, box.into);

    // All loads are under way before the first is waited for. Only accesses to the arrays depend on
    // the box, which keeps branches out of the rest.
    Pack<LOADED> held[Reading::STEPS] = {};
    Reading::each(len, from, box.from, staged,
                  [&](u32 step, bool is_in_box, char *address, Element *) {
                      if (is_in_box)
                          held[step].whole = *(Words<LOADED * ALIGNMENT> *)address;
                  });
    __syncwarp();
    Reading::each(len, from, box.from, staged, [&](u32 step, bool, char *, Element *cell) {
#pragma unroll
        for (u32 index = 0; index < LOADED; index++)
            cell[index] = held[step].elements[index];
    });
    __syncthreads();
    Pack<STORED> turned[Writing::STEPS];
    Writing::each(len, into, box.into, staged, [&](u32 step, bool, char *, Element *cell) {
#pragma unroll
        for (u32 index = 0; index < STORED; index++)
            turned[step].elements[index] = cell[place({index, 0, 0})];
    });
    __syncwarp();
    Writing::each(len, into, box.into, staged,
                  [&](u32 step, bool is_in_box, char *address, Element *) {
                      if (is_in_box)
                          *(Words<STORED * ALIGNMENT> *)address = turned[step].whole;
                  });
}
