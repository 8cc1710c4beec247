// An N-way fold in input order, with the same bits as src/reduce gives on the host.
//
// It is compiled for a number of `INPUTS`, one `ELEMENT` and one `OPERATOR`, the last two named as
// `Kind` and `Reduce` name them. An operator is a type with the `Stored` type that it reads and a
// function `fold`.
#include "numbers.cuh"

// One element of each input.
template <typename T>
struct Column {
    static constexpr u32 height = INPUTS;
    T rows[INPUTS];

    T operator[](u32 row) const { return rows[row]; }

    template <typename Enter, typename Combine>
    auto fold(Enter enter, Combine combine) const {
        auto total = enter(rows[0]);
        for (u32 row = 1; row < height; row++)
            total = combine(total, enter(rows[row]));
        return total;
    }
};

#define LANE_OPERATOR(Name, enter, combine, leave)                                                 \
    template <typename N>                                                                          \
    struct Name {                                                                                  \
        using Stored = typename N::Stored;                                                         \
        static Stored fold(Column<Stored> column) {                                                \
            auto total = column.fold([](Stored value) { return enter; },                           \
                                     [](auto left, auto right) { return combine; });               \
            return leave;                                                                          \
        }                                                                                          \
    }

LANE_OPERATOR(Sum, N::widen(value), left + right, N::narrow(total));
LANE_OPERATOR(Prod, N::widen(value), (left * right), N::narrow(total));
LANE_OPERATOR(BitAnd, value, (left & right), total);
LANE_OPERATOR(BitOr, value, left | right, total);
LANE_OPERATOR(BitXor, value, left ^ right, total);
LANE_OPERATOR(And, value != 0, (left && right), total);
LANE_OPERATOR(Or, value != 0, left || right, total);
LANE_OPERATOR(Xor, value != 0, left != right, total);

// Whether `challenger` is strictly further towards the extreme. A NaN is furthest at both ends.
template <typename N, bool MAX>
bool beats(typename N::Stored challenger, typename N::Stored holder) {
    if (N::is_nan(challenger) || N::is_nan(holder))
        return !N::is_nan(holder);
    return MAX ? N::is_less(holder, challenger) : N::is_less(challenger, holder);
}

LANE_OPERATOR(Min, value, (beats<N, false>(right, left) ? right : left), N::canonical(total));
LANE_OPERATOR(Max, value, (beats<N, true>(right, left) ? right : left), N::canonical(total));

// The mean of floats. Where the sum leaves the range, it is done again at a smaller scale.
template <typename N>
struct Avg {
    using Stored = typename N::Stored;
    using Real = typename N::Real;

    static Real scaled_mean(Column<Stored> column, Real scale) {
        Real sum = column.fold([=](Stored value) { return N::widen(value) * scale; },
                               [](Real left, Real right) { return left + right; });
        return sum / Real(column.height) / scale;
    }

    static Stored fold(Column<Stored> column) {
        Real mean = scaled_mean(column, 1);
        if (-N::largest() <= mean && mean <= N::largest())
            return N::narrow(mean);
        u32 next_power_of_two = 1u << (32 - __clz(column.height - 1));
        mean = scaled_mean(column, 1 / Real(2 * next_power_of_two));
        // Rounding can carry the mean past all of its inputs.
        Real least = N::widen(Min<N>::fold(column)), greatest = N::widen(Max<N>::fold(column));
        return N::narrow(mean < least ? least : mean > greatest ? greatest : mean);
    }
};

// The mean of integers, rounded toward zero. Dividing first needs no wider type.
template <typename T, typename Wrapping>
struct Avg<Integer<T, Wrapping>> {
    using Stored = T;

    static T fold(Column<T> column) {
        i64 inputs = column.height, remainder = 0;
        T quotient = 0;
        for (u32 row = 0; row < column.height; row++) {
            quotient += column[row] / inputs;
            remainder += column[row] % inputs;
        }
        quotient += remainder / inputs;
        remainder %= inputs;
        if (remainder != 0 && quotient != 0 && (remainder > 0) != (quotient > 0))
            quotient += remainder > 0 ? 1 : -1;
        return quotient;
    }
};

template <typename Part>
struct Sum<Complex<Part>> : Sum<Part> {};

template <typename Part>
struct Avg<Complex<Part>> : Avg<Part> {};

template <typename Part>
struct Prod<Complex<Part>> {
    template <typename T>
    struct Pair {
        T re, im;
    };
    using Stored = Pair<typename Part::Stored>;
    using Real = Pair<typename Part::Real>;

    static Real widen(Stored z) { return {Part::widen(z.re), Part::widen(z.im)}; }

    static Real times(Real a, Real b) {
        return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
    }

    static Stored fold(Column<Stored> column) {
        Real product = column.fold(widen, times);
        return {Part::narrow(product.re), Part::narrow(product.im)};
    }
};

template <typename N, bool MAX>
struct LocatedExtreme;

template <typename Value, typename Index, bool MAX>
struct LocatedExtreme<Located<Value, Index>, MAX> {
    struct Stored {
        typename Value::Stored value;
        Index index;
    };

    static Stored canonical(Stored it) { return {Value::canonical(it.value), it.index}; }

    static Stored better(Stored left, Stored right) {
        bool is_earlier = right.value == left.value && right.index < left.index;
        return is_earlier || beats<Value, MAX>(right.value, left.value) ? right : left;
    }

    static Stored fold(Column<Stored> column) { return column.fold(canonical, better); }
};

template <typename N>
using MinLoc = LocatedExtreme<N, false>;

template <typename N>
using MaxLoc = LocatedExtreme<N, true>;

using Chosen = OPERATOR<ELEMENT>;
using Stored = Chosen::Stored;

// The most that a thread loads in one instruction.
struct alignas(16) Pack {
    static constexpr u32 LEN = 16 / sizeof(Stored);
    Stored lanes[LEN];
};

struct Inputs {
    const Stored *rows[INPUTS];
};

Pack load(const Stored *from) {
    uint4 bits = *(const uint4 *)from;
    Pack pack;
    memcpy(&pack, &bits, sizeof pack);
    return pack;
}

void store(Pack pack, Stored *into) {
    uint4 bits;
    memcpy(&bits, &pack, sizeof pack);
    *(uint4 *)into = bits;
}

// All loads are under way before the first is needed.
void fold_pack(Stored *output, const Inputs &inputs, u64 at) {
    Pack packs[INPUTS], result;
#pragma unroll
    for (u32 row = 0; row < INPUTS; row++)
        packs[row] = load(inputs.rows[row] + at);
#pragma unroll
    for (u32 lane = 0; lane < Pack::LEN; lane++) {
        Column<Stored> column;
#pragma unroll
        for (u32 row = 0; row < INPUTS; row++)
            column.rows[row] = packs[row].lanes[lane];
        result.lanes[lane] = Chosen::fold(column);
    }
    store(result, output + at);
}

void fold_element(Stored *output, const Inputs &inputs, u64 at) {
    Column<Stored> column;
    for (u32 row = 0; row < INPUTS; row++)
        column.rows[row] = inputs.rows[row][at];
    output[at] = Chosen::fold(column);
}

// Folds vectors of `bytes` into `output`, which may be one of them. Each thread takes 16 bytes.
extern "C" __global__ void fold(Stored *output, u64 bytes, Inputs inputs) {
    u64 addresses = u64(output), count = bytes / sizeof(Stored);
    for (u32 row = 0; row < INPUTS; row++)
        addresses |= u64(inputs.rows[row]);
    u64 share = u64(blockDim.x) * Pack::LEN, start = blockIdx.x * share, end = start + share;
    // More packs than this would not fit in a thread's registers.
    if constexpr (INPUTS <= 16)
        if (addresses % sizeof(Pack) == 0 && end <= count)
            return fold_pack(output, inputs, start + threadIdx.x * Pack::LEN);
#pragma unroll 1
    for (u64 at = start + threadIdx.x; at < end && at < count; at += blockDim.x)
        fold_element(output, inputs, at);
}
