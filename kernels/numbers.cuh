// The element types. They are spelled out here, as NVRTC may be installed without any header.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using u128 = unsigned __int128;
using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using i128 = __int128;

// `Wrapping` is unsigned, and no narrower than `int`, to which C++ would promote it.
template <typename T, typename Wrapping>
struct Integer {
    using Stored = T;
    using Real = Wrapping;

    static Real widen(T value) { return value; }
    static T narrow(Real value) { return value; }
    static bool is_nan(T) { return false; }
    static T canonical(T value) { return value; }
    static bool is_less(T left, T right) { return left < right; }
};

// What all floats have in common. `GREATEST` is the last bit pattern before the NaNs.
template <typename Bits, Bits GREATEST, Bits QUIET_NAN>
struct Float {
    using Stored = Bits;
    static constexpr Bits SIGN = Bits(1) << (8 * sizeof(Bits) - 1);

    static Bits magnitude(Bits bits) { return bits & (SIGN - 1); }
    static bool is_nan(Bits bits) { return magnitude(bits) > GREATEST; }
    static Bits canonical(Bits bits) { return is_nan(bits) ? QUIET_NAN : bits; }
    // Ranks -0.0 below 0.0.
    static Bits key(Bits bits) { return bits & SIGN ? ~bits : bits | SIGN; }
    static bool is_less(Bits left, Bits right) { return key(left) < key(right); }
};

struct F32 : Float<u32, 0x7F800000, 0x7FC00000> {
    using Real = float;

    static float largest() { return widen(0x7F7FFFFF); }
    static float widen(u32 bits) { return __uint_as_float(bits); }
    static u32 narrow(float value) { return canonical(__float_as_uint(value)); }
};

struct F64 : Float<u64, 0x7FF0000000000000, 0x7FF8000000000000> {
    using Real = double;

    static double largest() { return widen(0x7FEFFFFFFFFFFFFF); }
    static double widen(u64 bits) { return __longlong_as_double(bits); }
    static u64 narrow(double value) { return canonical(__double_as_longlong(value)); }
};

// A format whose arithmetic is done in `float`. Results beyond `LARGEST` round up to `LIMIT`.
template <typename Bits, u32 FRACTION, Bits LARGEST, Bits LIMIT, Bits GREATEST, Bits QUIET_NAN>
struct Small : Float<Bits, GREATEST, QUIET_NAN> {
    using Real = float;
    static constexpr u32 WIDTH = 8 * sizeof(Bits);
    static constexpr u32 DROPPED = 23 - FRACTION;
    static constexpr u32 REBIAS = 127 - ((1 << (WIDTH - FRACTION - 2)) - 1);

    static float power_of_two(u32 biased) { return F32::widen(biased << 23); }
    static float largest() { return widen(LARGEST); }

    static float widen(Bits bits) {
        u32 magnitude = Small::magnitude(bits);
        float value = F32::widen(magnitude << DROPPED) * power_of_two(127 + REBIAS);
        if (magnitude > LARGEST)
            value = F32::widen(Small::is_nan(bits) ? 0x7FC00000 : 0x7F800000);
        return bits & Small::SIGN ? -value : value;
    }

    // Rounds to nearest even.
    static Bits narrow(float value) {
        u32 bits = __float_as_uint(value), magnitude = F32::magnitude(bits), rounded;
        if (F32::is_nan(bits))
            return QUIET_NAN;
        if (magnitude < (REBIAS + 1) << 23) {
            // The anchor's last place is worth the least subnormal, so the addition rounds.
            float anchor = power_of_two(REBIAS + 1 + DROPPED);
            rounded = __float_as_uint(F32::widen(magnitude) + anchor) - __float_as_uint(anchor);
        } else {
            u32 half = (1 << (DROPPED - 1)) - 1 + (magnitude >> DROPPED & 1);
            rounded = ((magnitude + half) >> DROPPED) - (REBIAS << FRACTION);
        }
        return bits >> 31 << (WIDTH - 1) | (rounded < LIMIT ? rounded : LIMIT);
    }
};

// The upper half of a `float`, which makes converting it quick.
struct Bf16 : Float<u16, 0x7F80, 0x7FC0> {
    using Real = float;

    static float largest() { return widen(0x7F7F); }
    static float widen(u16 bits) { return F32::widen(u32(bits) << 16); }

    // Rounds to nearest even.
    static u16 narrow(float value) {
        u32 bits = F32::narrow(value);
        return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    }
};

template <typename Part>
struct Complex {};

template <typename Value, typename Index>
struct Located {};

// By the names of `Kind` in src/element.rs.
using I8 = Integer<i8, u32>;
using I16 = Integer<i16, u32>;
using I32 = Integer<i32, u32>;
using I64 = Integer<i64, u64>;
using I128 = Integer<i128, u128>;
using Isize = I64;
using U8 = Integer<u8, u32>;
using U16 = Integer<u16, u32>;
using U32 = Integer<u32, u32>;
using U64 = Integer<u64, u64>;
using U128 = Integer<u128, u128>;
using Usize = U64;
using F8E4M3 = Small<u8, 3, 0x7E, 0x7E, 0x7E, 0x7F>;
using F8E5M2 = Small<u8, 2, 0x7B, 0x7B, 0x7C, 0x7E>;
using F16 = Small<u16, 10, 0x7BFF, 0x7C00, 0x7C00, 0x7E00>;
using ComplexF32 = Complex<F32>;
using ComplexF64 = Complex<F64>;
using LocatedI32 = Located<I32, u32>;
using LocatedI64 = Located<I64, u64>;
using LocatedU32 = Located<U32, u32>;
using LocatedU64 = Located<U64, u64>;
using LocatedF32 = Located<F32, u32>;
using LocatedF64 = Located<F64, u64>;
