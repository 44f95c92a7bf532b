// Vectors for the arithmetic, which is compiled for AVX-512 with VNNI, for AVX2 with FMA, for NEON and for any CPU.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "sanitizer.h"

#if defined(HARNESS_BUILDING_AVX512)
#include <immintrin.h>
#define HARNESS_ISA avx512
#elif defined(HARNESS_BUILDING_AVX2)
#include <immintrin.h>
#define HARNESS_ISA avx2
#elif defined(HARNESS_BUILDING_NEON)
#include <arm_neon.h>
#define HARNESS_ISA neon
#else
#define HARNESS_ISA portable
#endif

#define HARNESS_INLINE inline __attribute__((always_inline))

namespace harness::HARNESS_ISA {

#if defined(HARNESS_BUILDING_AVX512)
constexpr int kLanes = 16;
#elif defined(HARNESS_BUILDING_AVX2)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

#if defined(HARNESS_BUILDING_NEON)
constexpr bool kIsNeon = true;
#else
constexpr bool kIsNeon = false;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(4 * kLanes)));

template <typename T>
HARNESS_INLINE T Load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof(T));
  return value;
}

template <typename T>
HARNESS_INLINE void Store(void* to, T value) {
  std::memcpy(to, &value, sizeof(T));
}

constexpr int kLineFloats = 16;  // In a cache line.

// A prefetch. GCC takes a function or lambda that does nothing else for pure, and drops the call.
HARNESS_INLINE void SendFor(const void* line) {
  __builtin_prefetch(line);
  asm volatile("");
}

template <typename To, typename From>
HARNESS_INLINE To BitCast(From value) {
  static_assert(sizeof(To) == sizeof(From));
  return Load<To>(&value);
}

HARNESS_INLINE Floats Splat(float value) { return value - Floats{}; }
HARNESS_INLINE Ints Splat(int32_t value) { return value - Ints{}; }
HARNESS_INLINE Floats ToFloats(Ints value) { return __builtin_convertvector(value, Floats); }

#if defined(HARNESS_BUILDING_AVX512)

HARNESS_INLINE Floats Fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
HARNESS_INLINE Ints Widen(const uint8_t* from) { return Ints(_mm512_cvtepu8_epi32(Load<__m128i>(from))); }
HARNESS_INLINE Ints Widen(const uint16_t* from) { return Ints(_mm512_cvtepu16_epi32(Load<__m256i>(from))); }
HARNESS_INLINE Ints Widen(const int16_t* from) { return Ints(_mm512_cvtepi16_epi32(Load<__m256i>(from))); }
HARNESS_INLINE Floats Sqrt(Floats value) { return _mm512_sqrt_ps(value); }

HARNESS_INLINE Ints AddPairProducts(Ints sum, Ints a, Ints b) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));  // Given the intrinsic, GCC copies every sum in a loop.
  return sum;
}

HARNESS_INLINE Shorts MultiplyFractions(Shorts a, Shorts b) {
  return Shorts(_mm512_mulhrs_epi16(__m512i(a), __m512i(b)));
}

HARNESS_INLINE Floats Pick(const float* four, Ints which) {
  return _mm512_permutevar_ps(_mm512_broadcast_f32x4(Load<__m128>(four)), __m512i(which));
}

HARNESS_INLINE Floats LookUp(Floats table, Ints which) { return _mm512_permutexvar_ps(__m512i(which), table); }
HARNESS_INLINE Floats LookUpInFours(Floats table, Ints which) { return _mm512_permutevar_ps(table, __m512i(which)); }

// Interleaving the first half of the rows with the second, four times over, transposes them.
template <int kRounds = 4, typename Use>
HARNESS_INLINE void Transpose(const Ints* rows, Use use) {
  constexpr Ints kZip = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
  Ints zipped[kLanes];
  for (int i = 0; i < kLanes; ++i) {
    const __m512i upper = __m512i(rows[i / 2]), lower = __m512i(rows[i / 2 + 8]);
    zipped[i] = Ints(_mm512_permutex2var_epi32(upper, __m512i(kZip + i % 2 * 8), lower));
  }
  if constexpr (kRounds > 1) return Transpose<kRounds - 1>(zipped, use);
  for (int i = 0; i < kLanes; ++i) use(i, zipped[i]);
}

#elif defined(HARNESS_BUILDING_AVX2)

HARNESS_INLINE Floats Fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
HARNESS_INLINE Ints Widen(const uint8_t* from) { return Ints(_mm256_cvtepu8_epi32(_mm_loadu_si64(from))); }
HARNESS_INLINE Ints Widen(const uint16_t* from) { return Ints(_mm256_cvtepu16_epi32(Load<__m128i>(from))); }
HARNESS_INLINE Ints Widen(const int16_t* from) { return Ints(_mm256_cvtepi16_epi32(Load<__m128i>(from))); }
HARNESS_INLINE Floats Sqrt(Floats value) { return _mm256_sqrt_ps(value); }

// Adds to each lane of `sum` the dot product of the two int16 in that lane of `a` and of `b`.
HARNESS_INLINE Ints AddPairProducts(Ints sum, Ints a, Ints b) {
  sum += Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
  asm("" : "+x"(sum));  // Otherwise the compiler gathers the products first, and spills them.
  return sum;
}

// The rounded products of signed 16-bit fractions. Minus one squared is 0x8000, but 0x7FFF with NEON.
HARNESS_INLINE Shorts MultiplyFractions(Shorts a, Shorts b) {
  return Shorts(_mm256_mulhrs_epi16(__m256i(a), __m256i(b)));
}

// Each lane takes the one of `four` floats that it names.
HARNESS_INLINE Floats Pick(const float* four, Ints which) {
  return _mm256_permutevar_ps(_mm256_broadcast_ps(reinterpret_cast<const __m128*>(four)), __m256i(which));
}

// Each lane takes the lane of `table` that its low bits name: among all, or among the four that it belongs to.
HARNESS_INLINE Floats LookUp(Floats table, Ints which) { return _mm256_permutevar8x32_ps(table, __m256i(which)); }
HARNESS_INLINE Floats LookUpInFours(Floats table, Ints which) { return _mm256_permutevar_ps(table, __m256i(which)); }

// Calls `use(i, column)` with lane `i` of all kLanes `rows`, for each `i`.
template <typename Use>
HARNESS_INLINE void Transpose(const Ints* rows, Use use) {
  __m256i fours[2][4];
  for (int half = 0; half < 2; ++half, rows += 4) {
    const __m256i a = __m256i(rows[0]), b = __m256i(rows[1]), c = __m256i(rows[2]), d = __m256i(rows[3]);
    const __m256i low_ab = _mm256_unpacklo_epi32(a, b), high_ab = _mm256_unpackhi_epi32(a, b);
    const __m256i low_cd = _mm256_unpacklo_epi32(c, d), high_cd = _mm256_unpackhi_epi32(c, d);
    fours[half][0] = _mm256_unpacklo_epi64(low_ab, low_cd);
    fours[half][1] = _mm256_unpackhi_epi64(low_ab, low_cd);
    fours[half][2] = _mm256_unpacklo_epi64(high_ab, high_cd);
    fours[half][3] = _mm256_unpackhi_epi64(high_ab, high_cd);
  }
  for (int i = 0; i < 4; ++i) {
    use(i, Ints(_mm256_permute2x128_si256(fours[0][i], fours[1][i], 0x20)));
    use(i + 4, Ints(_mm256_permute2x128_si256(fours[0][i], fours[1][i], 0x31)));
  }
}

#elif defined(HARNESS_BUILDING_NEON)

HARNESS_INLINE Floats Fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
HARNESS_INLINE Ints Widen(const uint16_t* from) { return Ints(vmovl_u16(Load<uint16x4_t>(from))); }
HARNESS_INLINE Ints Widen(const int16_t* from) { return vmovl_s16(Load<int16x4_t>(from)); }
HARNESS_INLINE Floats Sqrt(Floats value) { return vsqrtq_f32(value); }

HARNESS_INLINE Ints Widen(const uint8_t* from) {
  return Ints(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(Load<uint32_t>(from))))));
}

// The first int16 of every lane, and then the second of every lane.
HARNESS_INLINE int16x8_t Unzip(Ints pairs) {
  return int16x8_t(vqtbl1q_u8(uint8x16_t(pairs), uint8x16_t{0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15}));
}

// NEON's widening multiplications take half a vector each. An operand that several calls share is unzipped once.
HARNESS_INLINE Ints AddPairProducts(Ints sum, Ints a, Ints b) {
  // Given the intrinsics, Clang moves each upper half to a register of its own.
  asm("smlal %0.4s, %1.4h, %2.4h\n\tsmlal2 %0.4s, %1.8h, %2.8h" : "+&w"(sum) : "w"(Unzip(a)), "w"(Unzip(b)));
  return sum;
}

HARNESS_INLINE Shorts MultiplyFractions(Shorts a, Shorts b) {
  return Shorts(vqrdmulhq_s16(int16x8_t(a), int16x8_t(b)));
}

HARNESS_INLINE Floats LookUp(Floats table, Ints which) {
  return Floats(vqtbl1q_u8(uint8x16_t(table), uint8x16_t((which & 3) * 0x04040404 + 0x03020100)));
}

HARNESS_INLINE Floats LookUpInFours(Floats table, Ints which) { return LookUp(table, which); }

template <typename Use>
HARNESS_INLINE void Transpose(const Ints* rows, Use use) {
  const int32x4x2_t even = vzipq_s32(rows[0], rows[2]), odd = vzipq_s32(rows[1], rows[3]);
  for (int half = 0; half < 2; ++half) {
    use(2 * half, Ints(vzip1q_s32(even.val[half], odd.val[half])));
    use(2 * half + 1, Ints(vzip2q_s32(even.val[half], odd.val[half])));
  }
}

#else

HARNESS_INLINE Floats Fma(Floats a, Floats b, Floats c) { return a * b + c; }

HARNESS_INLINE Floats Sqrt(Floats value) {
  return Floats{std::sqrt(value[0]), std::sqrt(value[1]), std::sqrt(value[2]), std::sqrt(value[3])};
}

template <typename T>
HARNESS_INLINE Ints Widen(const T* from) {
  return Ints{from[0], from[1], from[2], from[3]};
}

HARNESS_INLINE Ints AddPairProducts(Ints sum, Ints a, Ints b) {
  return sum + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
}

HARNESS_INLINE Shorts MultiplyFractions(Shorts a, Shorts b) {
  using Signed = int16_t __attribute__((vector_size(4 * kLanes)));
  using Wide = int32_t __attribute__((vector_size(8 * kLanes)));
  const Wide products = __builtin_convertvector(Signed(a), Wide) * __builtin_convertvector(Signed(b), Wide);
  return __builtin_convertvector((products + (1 << 14)) >> 15, Shorts);
}

HARNESS_INLINE Floats LookUp(Floats table, Ints which) {
  return Floats{table[which[0] & 3], table[which[1] & 3], table[which[2] & 3], table[which[3] & 3]};
}

HARNESS_INLINE Floats LookUpInFours(Floats table, Ints which) { return LookUp(table, which); }

template <typename Use>
HARNESS_INLINE void Transpose(const Ints* rows, Use use) {
  for (int i = 0; i < kLanes; ++i) use(i, Ints{rows[0][i], rows[1][i], rows[2][i], rows[3][i]});
}

#endif

// `AddPairProducts` with one `pair` for all lanes.
HARNESS_INLINE Ints AddPairProducts(Ints sum, Ints a, const int16_t* pair) {
#ifdef HARNESS_BUILDING_AVX512
  ShowLoad(pair);
  asm("vpdpwssd %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(a), "m"(*reinterpret_cast<const int16_t(*)[2]>(pair)));
  return sum;
#elif defined(HARNESS_BUILDING_NEON)
  // Either way the pair is loaded straight into a vector register. Clang takes no scalar for this operand.
#ifdef __clang__
  const Ints both = Splat(Load<int32_t>(pair));
#else
  const float both = Load<float>(pair);
#endif
  asm("smlal %0.4s, %1.4h, %2.h[0]\n\tsmlal2 %0.4s, %1.8h, %2.h[1]" : "+&w"(sum) : "w"(Unzip(a)), "x"(both));
  return sum;
#else
  return AddPairProducts(sum, a, Splat(Load<int32_t>(pair)));
#endif
}

// Multiplies each lane's unsigned bytes by the signed ones of `weights`, and adds the two. The sum must fit int16.
HARNESS_INLINE Shorts WeighBytes(Shorts bytes, Shorts weights) {
#if defined(HARNESS_BUILDING_AVX512)
  return Shorts(_mm512_maddubs_epi16(__m512i(bytes), __m512i(weights)));
#elif defined(HARNESS_BUILDING_AVX2)
  return Shorts(_mm256_maddubs_epi16(__m256i(bytes), __m256i(weights)));
#else
  // The low byte needs no mask, since the second term takes off what the high byte adds to the first. With weights
  // that are fixed in a loop, NEON takes a shift and two multiply-adds.
  const Shorts low = ((weights & 0xFF) ^ 0x80) - 0x80, high = ((weights >> 8) ^ 0x80) - 0x80;
  return bytes * low + (bytes >> 8) * (high - (low << 8));
#endif
}

HARNESS_INLINE Floats Abs(Floats value) {
#if defined(HARNESS_BUILDING_NEON)
  return vabsq_f32(value);  // A mask would overwrite its operand, which then has to be copied.
#else
  return Floats(Ints(value) & INT32_MAX);
#endif
}

// A uint16_t that stands for a float is a bfloat16.
HARNESS_INLINE Floats LoadFloats(const uint16_t* from) { return Floats(Widen(from) << 16); }
HARNESS_INLINE Floats LoadFloats(const float* from) { return Load<Floats>(from); }

template <typename Body, int... kIndex>
HARNESS_INLINE void UnrollOver(Body& body, std::integer_sequence<int, kIndex...>) {
  (body(std::integral_constant<int, kIndex>()), ...);
}

// Calls `body` with each of 0 ... kCount - 1 as a compile-time constant.
template <int kCount, typename Body>
HARNESS_INLINE void Unroll(Body body) {
  UnrollOver(body, std::make_integer_sequence<int, kCount>());
}

// Calls `body` with `value`, which lies in kLow ... kHigh, as a compile-time constant.
template <int kLow, int kHigh, typename Body>
HARNESS_INLINE void WithConstant(int64_t value, Body body) {
  if constexpr (kLow < kHigh) {
    if (value < kHigh) return WithConstant<kLow, kHigh - 1>(value, body);
  }
  body(std::integral_constant<int, kHigh>());
}

// Lane `i` is lane `Source::Of(i)` of `a` and `b` in a row. Given lane by lane, GCC does not always see the shuffle.
template <typename Source, typename Vector, int... kLane>
HARNESS_INLINE Vector Shuffle(Vector a, Vector b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Source::Of(kLane)...);
#else
  return __builtin_shuffle(a, b, Ints{Source::Of(kLane)...});
#endif
}

constexpr std::make_integer_sequence<int, kLanes> kEachLane;

template <int kDistance>
struct Opposite {
  static constexpr int Of(int lane) { return (lane ^ kDistance) % kLanes; }
};

// Of each two lanes that are `kDistance` apart, the lower gets one of them from `a`, and the upper that one from `b`.
template <int kDistance, bool kUpper>
struct Gathered {
  static constexpr int Of(int lane) {
    return (lane & kDistance ? kLanes : 0) + (lane & ~kDistance) + kUpper * kDistance;
  }
};

// Each lane trades places with the one `kDistance` away.
template <int kDistance, typename Vector>
HARNESS_INLINE Vector Exchange(Vector value) {
  return Shuffle<Opposite<kDistance>>(value, value, kEachLane);
}

template <typename Vector>
HARNESS_INLINE Vector Max(Vector a, Vector b) {
  return a > b ? a : b;
}

template <typename Vector>
HARNESS_INLINE auto LargestLane(Vector value) {
  if constexpr (kLanes >= 16) value = Max(value, Exchange<8>(value));
  if constexpr (kLanes >= 8) value = Max(value, Exchange<4>(value));
  value = Max(value, Exchange<2>(value));
  return Max(value, Exchange<1>(value))[0];
}

template <typename Vector>
HARNESS_INLINE auto SumOfLanes(Vector value) {
  if constexpr (kLanes >= 16) value += Exchange<8>(value);
  if constexpr (kLanes >= 8) value += Exchange<4>(value);
  value += Exchange<2>(value);
  return (value + Exchange<1>(value))[0];
}

HARNESS_INLINE Ints LaneNumbers() {
  Ints numbers{};
  Unroll<kLanes>([&](auto lane) { numbers[int{lane}] = lane; });
  return numbers;
}

// Lane `i` is the sum of the lanes of `rows[i]`.
template <int kCount = kLanes>
HARNESS_INLINE Ints SumsOfLanes(const Ints* rows) {
  if constexpr (kCount == 1) {
    return *rows;
  } else {
    constexpr int kHalf = kCount / 2;
    const Ints a = SumsOfLanes<kHalf>(rows), b = SumsOfLanes<kHalf>(rows + kHalf);
    return Shuffle<Gathered<kHalf, false>>(a, b, kEachLane) + Shuffle<Gathered<kHalf, true>>(a, b, kEachLane);
  }
}

// Sixteen running sums, however many lanes there are, so that every build adds in the same order.
struct WideSum {
  Floats parts[16 / kLanes] = {};

  HARNESS_INLINE float Total() const {
    if constexpr (kLanes == 16) return SumOfLanes(parts[0]);
    if constexpr (kLanes == 8) return SumOfLanes(parts[0] + parts[1]);
    if constexpr (kLanes == 4) return SumOfLanes((parts[0] + parts[2]) + (parts[1] + parts[3]));
  }
};

// Adding this to a small float rounds it to an integer, and leaves that integer in the low bits.
constexpr float kRounder = 3 << 22;

// e^x for x <= 0, to about two units in the last place. NaN stays NaN.
HARNESS_INLINE Floats Exp(Floats x) {
  constexpr float kLog2E = 1.44269504f, kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  const Floats shifted = Fma(x, Splat(kLog2E), Splat(kRounder)), power = shifted - kRounder;
  const Floats rest = Fma(power, Splat(-kLn2Low), Fma(power, Splat(-kLn2High), x));
  Floats series = Splat(1.0f / 720);
  for (float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) series = Fma(series, rest, Splat(term));
  const Floats result = series * Floats(((Ints(shifted) & 0xffff) + 127) << 23);
  return x < -80.0f ? Floats{} : result;
}

}  // namespace harness::HARNESS_ISA
