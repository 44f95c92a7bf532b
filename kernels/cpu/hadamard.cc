#include "hadamard.h"

#include <cmath>

#include "simd.h"

namespace harness::HARNESS_ISA {
namespace {

template <int kDistance>
HARNESS_INLINE Floats Butterfly(Floats value, int64_t block) {
  if (kDistance >= block) return value;
  const Floats signs = (LaneNumbers() & kDistance) == 0 ? Splat(1.0f) : Splat(-1.0f);
  return Fma(value, signs, Exchange<kDistance>(value));
}

// `kStages` rounds of butterflies from `distance` up, in one pass over memory.
template <int kStages>
void Pass(float* row, int64_t length, int64_t distance) {
  constexpr int kCount = 1 << kStages;
  for (float* first = row; first < row + length; first += kCount * distance) {
    for (float* at = first; at < first + distance; at += kLanes) {
      Floats values[kCount];
      Unroll<kCount>([&](auto i) { values[i] = LoadFloats(at + i * distance); });
      Unroll<kStages>([&](auto stage) {
        constexpr int kApart = 1 << decltype(stage)::value;
        Unroll<kCount>([&](auto i) {
          if constexpr (!(decltype(i)::value & kApart)) {
            const Floats a = values[i], b = values[i + kApart];
            values[i] = a + b;
            values[i + kApart] = a - b;
          }
        });
      });
      Unroll<kCount>([&](auto i) { Store(at + i * distance, values[i]); });
    }
  }
}

}  // namespace

void Hadamard(const float* from, int64_t length, int64_t block, float* to) {
  const float norm = 1 / std::sqrt(static_cast<float>(block));
  for (int64_t i = 0; i < length; i += kLanes) {
    Floats value = Butterfly<2>(Butterfly<1>(LoadFloats(from + i) * norm, block), block);
    if constexpr (kLanes >= 8) value = Butterfly<4>(value, block);
    if constexpr (kLanes >= 16) value = Butterfly<8>(value, block);
    Store(to + i, value);
  }
  for (int64_t distance = kLanes; distance < block; distance *= 8) {
    WithConstant<1, 3>(__builtin_ctzll(block / distance), [&](auto stages) { Pass<stages()>(to, length, distance); });
  }
}

}  // namespace harness::HARNESS_ISA
