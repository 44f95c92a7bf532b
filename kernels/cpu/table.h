// Looks up a vector of 16-bit codes.
#pragma once

#include "simd.h"

namespace harness::HARNESS_ISA {

template <int kSize>
class Table {
 public:
  explicit Table(const int16_t* levels) : levels_(levels) {}

  // Codes are below `kSize`.
  HARNESS_INLINE Shorts operator[](Shorts codes) const {
    Shorts found{};
#if defined(HARNESS_BUILDING_AVX512)
    constexpr __mmask32 kPresent = kSize < 32 ? (1u << kSize % 32) - 1 : ~0u;
    Unroll<(kSize + 31) / 32>([&](auto part) {  // A permutation covers 32 levels.
      const __m512i levels = _mm512_maskz_loadu_epi16(kPresent, levels_ + 32 * part);
      const Shorts permuted = Shorts(_mm512_permutexvar_epi16(__m512i(codes), levels));
      found = part == 0 ? permuted : codes >> 5 == uint16_t{part()} ? permuted : found;
    });
    return found;
#elif defined(HARNESS_BUILDING_AVX2)
    if constexpr (kSize <= 64) {  // A byte shuffle covers eight levels. With more than 64, single loads are faster.
      const Shorts bytes = (codes & 7) * 0x0202 + 0x0100;
      Unroll<(kSize + 7) / 8>([&](auto eight) {
        const __m128i levels = kSize < 8 ? _mm_loadu_si64(levels_) : Load<__m128i>(levels_ + 8 * eight);
        const Shorts shuffled = Shorts(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(levels), __m256i(bytes)));
        found = eight == 0 ? shuffled : codes >> 3 == uint16_t{eight()} ? shuffled : found;
      });
      return found;
    }
#elif defined(HARNESS_BUILDING_NEON)
    if constexpr (kSize <= 64) {  // A lookup covers up to four vectors, and gives zero beyond them.
      const uint8x16_t bytes = uint8x16_t(codes * 0x0202 + 0x0100);
      const uint8_t* const levels = reinterpret_cast<const uint8_t*>(levels_);
      if constexpr (kSize == 4) return Shorts(vqtbl1q_u8(vcombine_u8(vld1_u8(levels), vdup_n_u8(0)), bytes));
      if constexpr (kSize == 8) return Shorts(vqtbl1q_u8(vld1q_u8(levels), bytes));
      if constexpr (kSize == 16) return Shorts(vqtbl2q_u8(vld1q_u8_x2(levels), bytes));
      Unroll<kSize / 32>([&](auto part) {
        found |= Shorts(vqtbl4q_u8(vld1q_u8_x4(levels + 64 * part), bytes - uint8_t{64 * part()}));
      });
      return found;
    }
#endif
    for (int half = 0; half < 2 * kLanes; ++half) found[half] = levels_[codes[half]];
    return found;
  }

 private:
  const int16_t* levels_;
};

}  // namespace harness::HARNESS_ISA
