// The operators, which fold `INPUTS` values in input order, with the same bits as src/reduce gives
// on the host. An operator is a type with the `Stored` type that it reads and a function `fold`.
// The macros `ELEMENT` and `OPERATOR` choose one, by the names that `Kind` and `Reduce` have.
#pragma once
#include "numbers.cuh"

// One element of each of the first `height` inputs, and then zeros.
template <typename T>
struct Column {
    u32 height;
    T rows[INPUTS];

    T operator[](u32 row) const { return rows[row]; }

    template <typename Enter, typename Combine>
    auto fold(Enter enter, Combine combine) const {
        auto total = enter(rows[0]);
        for (u32 row = 1; row < INPUTS; row++)
            if (row < height)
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
        bool is_in_range = -N::largest() <= mean && mean <= N::largest();
        return is_in_range ? N::narrow(mean) : fold_scaled(column);
    }

    // This is rare, and would take most of the compiler's time if it were inlined.
    static __noinline__ Stored fold_scaled(Column<Stored> column) {
        u32 next_power_of_two = 1u << (32 - __clz(column.height - 1));
        Real mean = scaled_mean(column, 1 / Real(2 * next_power_of_two));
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
        for (u32 row = 0; row < INPUTS; row++) {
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

// Folds the elements in 16 bytes of each input, which is the most that one instruction loads.
uint4 fold_packs(const uint4 (&packs)[INPUTS]) {
    constexpr u32 LEN = sizeof(uint4) / sizeof(Stored);
    Stored rows[INPUTS][LEN], folded[LEN];
    memcpy(rows, packs, sizeof rows);
#pragma unroll(LEN *INPUTS <= 128 ? LEN : 1)
    for (u32 at = 0; at < LEN; at++) {
        Column<Stored> column = {INPUTS};
#pragma unroll
        for (u32 row = 0; row < INPUTS; row++)
            column.rows[row] = rows[row][at];
        folded[at] = Chosen::fold(column);
    }
    uint4 pack;
    memcpy(&pack, folded, sizeof pack);
    return pack;
}

// Folds the element at byte `at` of each of the first `count` inputs.
Stored fold_element(const u8 *const *inputs, u32 count, u64 at) {
    Column<Stored> column = {count};
    for (u32 row = 0; row < INPUTS; row++)
        if (row < count)
            column.rows[row] = *(const Stored *)(inputs[row] + at);
    return Chosen::fold(column);
}
