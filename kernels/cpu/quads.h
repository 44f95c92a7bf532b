// Multiplies a grid's codes as bytes, four columns to a lane. The inputs' low and high bytes each take a
// multiplication, so the sums are those of int16 inputs, for half the unpacking.
#pragma once

#include "activations.h"
#include "panel.h"

namespace harness::HARNESS_ISA {

// Bytes `kFirst` and `kSecond` of a plane, counting along its words' halves, as the bytes of each half.
template <int kFirst, int kSecond>
HARNESS_INLINE Shorts Join(const uint32_t* plane) {
  const Shorts first = Load<Shorts>(plane + kFirst / 2 * kTile), second = Load<Shorts>(plane + kSecond / 2 * kTile);
  if constexpr (kFirst / 2 == kSecond / 2) return first;
#if defined(HARNESS_BUILDING_NEON)
  const uint8x16_t a = uint8x16_t(first), b = uint8x16_t(second);
  return Shorts(kFirst % 2 ? vtrn2q_u8(a, b) : vtrn1q_u8(a, b));
#else
  return kFirst % 2 ? first >> 8 | (second & 0xFF00) : (first & 0xFF) | second << 8;
#endif
}

// The codes of pair `kPair` in the even bytes of each lane, and of the pair at `PairDistance` in the odd ones.
template <int kBits, int kPair, int kWidth = 8, int kDone = 0>
HARNESS_INLINE Shorts Quad(const uint32_t* chunk) {
  if constexpr (kDone == kBits) {
    return Shorts{};
  } else if constexpr (!(kBits & kWidth)) {
    return Quad<kBits, kPair, kWidth / 2, kDone>(chunk);
  } else {
    constexpr int kShift = kPair * kWidth % 8;
    constexpr uint16_t kMask = (((1 << kWidth) - 1) << kDone) * 0x0101;
    Shorts plane = Join<kPair * kWidth / 8, (kPair + PairDistance(kBits)) * kWidth / 8>(chunk + kDone * kTile);
    if constexpr (kShift >= kDone) {
      plane >>= kShift - kDone;
    } else {
      plane <<= kDone - kShift;
    }
    return (plane & kMask) | Quad<kBits, kPair, kWidth / 2, kDone + kWidth>(chunk);
  }
}

// The sums of a run, for one tile. The portable build has none, and NEON's are in product_dot.cc.
template <int kBits>
class QuadSums;

#if defined(HARNESS_BUILDING_AVX512) || defined(HARNESS_BUILDING_AVX2)
template <int kBits>
class QuadSums {
 public:
  HARNESS_INLINE void Add(const uint32_t* chunk, const int16_t* values) {
    constexpr int kDistance = PairDistance(kBits);
    Unroll<kPairs / 2>([&](auto step) {
      constexpr int kStep = decltype(step)::value, kPair = FirstPair(kDistance, kStep);
      Unroll<kVectors>([&](auto v) {
        const Shorts codes = Quad<kBits, kPair>(chunk + v * kLanes);
        AddStep<kStep>(v, codes, values + 2 * kPair, values + 2 * (kPair + kDistance));
      });
    });
  }

#if defined(HARNESS_BUILDING_AVX512)
  HARNESS_INLINE Ints Total(int) const { return low_[0] + low_[1] + ((high_[0] + high_[1]) << 8); }

 private:
  HARNESS_INLINE static Ints AddProducts(Ints sum, Shorts codes, const int16_t* four) {
    ShowLoad(four);
    asm("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(codes), "m"(*reinterpret_cast<const int16_t(*)[2]>(four)));
    return sum;
  }

  template <int kStep>
  HARNESS_INLINE void AddStep(int, Shorts codes, const int16_t* low, const int16_t* high) {
    low_[kStep % 2] = AddProducts(low_[kStep % 2], codes, low);
    high_[kStep % 2] = AddProducts(high_[kStep % 2], codes, high);
  }

  Ints low_[2] = {}, high_[2] = {};
#else
  HARNESS_INLINE Ints Total(int vector) const { return sums_[vector]; }

 private:
  static constexpr int kSteps = std::min(8, 128 >> kBits);  // That add up within 16 bits.

  HARNESS_INLINE static Shorts AddProducts(Shorts sum, Shorts codes, const int16_t* four) {
    sum += Shorts(_mm256_maddubs_epi16(__m256i(codes), __m256i(Splat(Load<int32_t>(four)))));
    asm("" : "+x"(sum));  // As in `AddPairProducts`.
    return sum;
  }

  template <int kStep>
  HARNESS_INLINE void AddStep(int v, Shorts codes, const int16_t* low, const int16_t* high) {
    low_[v] = AddProducts(kStep % kSteps ? low_[v] : Shorts{}, codes, low);
    high_[v] = AddProducts(kStep % kSteps ? high_[v] : Shorts{}, codes, high);
    if constexpr ((kStep + 1) % kSteps == 0) {
      sums_[v] = AddPairProducts(sums_[v], Ints(low_[v]), Ints(Shorts{} + 1));
      sums_[v] = AddPairProducts(sums_[v], Ints(high_[v]), Ints(Shorts{} + 256));
    }
  }

  Shorts low_[kVectors] = {}, high_[kVectors] = {};
  Ints sums_[kVectors] = {};
#endif
};
#endif

}  // namespace harness::HARNESS_ISA
