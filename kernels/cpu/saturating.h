// Vectors of saturating 16-bit integers, for the trellis encoders.
#pragma once

#include "simd.h"

namespace harness::HARNESS_ISA {

constexpr int kShorts = 2 * kLanes;
constexpr int kPartShorts = 8;  // A vector is made of 128-bit parts, and shuffles within them are the cheap ones.

using Signed = int16_t __attribute__((vector_size(4 * kLanes)));

#if defined(HARNESS_BUILDING_AVX512)

HARNESS_INLINE Signed SaturatingSub(Signed a, Signed b) { return Signed(_mm512_subs_epi16(__m512i(a), __m512i(b))); }
HARNESS_INLINE Signed SaturatingAdd(Signed a, Signed b) { return Signed(_mm512_adds_epi16(__m512i(a), __m512i(b))); }
HARNESS_INLINE Shorts SaturatingAdd(Shorts a, Shorts b) { return Shorts(_mm512_adds_epu16(__m512i(a), __m512i(b))); }
HARNESS_INLINE Shorts ZipLow(Shorts a, Shorts b) { return Shorts(_mm512_unpacklo_epi16(__m512i(a), __m512i(b))); }
HARNESS_INLINE Shorts ZipHigh(Shorts a, Shorts b) { return Shorts(_mm512_unpackhi_epi16(__m512i(a), __m512i(b))); }

template <int kPart>
HARNESS_INLINE __m128i Part(Shorts value) {
  return _mm512_extracti32x4_epi32(__m512i(value), kPart);
}

#elif defined(HARNESS_BUILDING_AVX2)

HARNESS_INLINE Signed SaturatingSub(Signed a, Signed b) { return Signed(_mm256_subs_epi16(__m256i(a), __m256i(b))); }
HARNESS_INLINE Signed SaturatingAdd(Signed a, Signed b) { return Signed(_mm256_adds_epi16(__m256i(a), __m256i(b))); }
HARNESS_INLINE Shorts SaturatingAdd(Shorts a, Shorts b) { return Shorts(_mm256_adds_epu16(__m256i(a), __m256i(b))); }

// These interleave the low halves, or the high halves, of each part of `a` and of `b`.
HARNESS_INLINE Shorts ZipLow(Shorts a, Shorts b) { return Shorts(_mm256_unpacklo_epi16(__m256i(a), __m256i(b))); }
HARNESS_INLINE Shorts ZipHigh(Shorts a, Shorts b) { return Shorts(_mm256_unpackhi_epi16(__m256i(a), __m256i(b))); }

template <int kPart>
HARNESS_INLINE __m128i Part(Shorts value) {
  return kPart ? _mm256_extracti128_si256(__m256i(value), 1) : _mm256_castsi256_si128(__m256i(value));
}

#elif defined(HARNESS_BUILDING_NEON)

HARNESS_INLINE Signed SaturatingSub(Signed a, Signed b) { return vqsubq_s16(a, b); }
HARNESS_INLINE Signed SaturatingAdd(Signed a, Signed b) { return vqaddq_s16(a, b); }
HARNESS_INLINE Shorts SaturatingAdd(Shorts a, Shorts b) { return vqaddq_u16(a, b); }
HARNESS_INLINE Shorts ZipLow(Shorts a, Shorts b) { return vzip1q_u16(a, b); }
HARNESS_INLINE Shorts ZipHigh(Shorts a, Shorts b) { return vzip2q_u16(a, b); }

template <int kPart>
HARNESS_INLINE Shorts Part(Shorts value) {
  return value;
}

#else

// Replaces the lanes of a sum or a difference that `overflows`, with the limit on the side of its first term `a`.
HARNESS_INLINE Signed Saturated(Signed result, Signed overflows, Signed a) {
  return overflows < 0 ? (a >> 15) ^ 0x7FFF : result;
}

HARNESS_INLINE Signed SaturatingSub(Signed a, Signed b) {
  const Signed difference = Signed(Shorts(a) - Shorts(b));
  return Saturated(difference, (a ^ b) & (a ^ difference), a);
}

HARNESS_INLINE Signed SaturatingAdd(Signed a, Signed b) {
  const Signed sum = Signed(Shorts(a) + Shorts(b));
  return Saturated(sum, (a ^ sum) & (b ^ sum), a);
}

HARNESS_INLINE Shorts ZipLow(Shorts a, Shorts b) { return Shorts{a[0], b[0], a[1], b[1], a[2], b[2], a[3], b[3]}; }
HARNESS_INLINE Shorts ZipHigh(Shorts a, Shorts b) { return Shorts{a[4], b[4], a[5], b[5], a[6], b[6], a[7], b[7]}; }

template <int kPart>
HARNESS_INLINE Shorts Part(Shorts value) {
  return value;
}

#endif

// `MultiplyFractions` for factors of one sign. Minus one squared is 0x8000 in every build.
HARNESS_INLINE Shorts UnsignedProduct(Signed a, Signed b) {
  const Shorts product = MultiplyFractions(Shorts(a), Shorts(b));
  if constexpr (kIsNeon) return product - Shorts(Max(a, b) == INT16_MIN);
  return product;
}

HARNESS_INLINE Shorts Cheaper(Shorts a, Shorts b) { return a < b ? a : b; }

// Transposes each part of `kRows` vectors: lane 0 of all rows comes first, then lane 1, and so on.
template <int kRows, int kRounds = kRows>
HARNESS_INLINE void Interleave(Shorts* rows) {
  if constexpr (kRounds > 1) {
    Shorts zipped[kRows];
    Unroll<kRows>([&](auto i) { zipped[i] = (i % 2 ? ZipHigh : ZipLow)(rows[i / 2], rows[(i + kRows) / 2]); });
    Unroll<kRows>([&](auto i) { rows[i] = zipped[i]; });
    Interleave<kRows, kRounds / 2>(rows);
  }
}

}  // namespace harness::HARNESS_ISA
