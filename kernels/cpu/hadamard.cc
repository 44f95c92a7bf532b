#include "hadamard.h"

#include <cmath>

namespace harness::HARNESS_ISA {
namespace {

template <int kDistance>
HARNESS_INLINE Floats Butterfly(Floats value, int64_t block) {
  if (kDistance >= block) return value;
  const Floats signs = (LaneNumbers() & kDistance) == 0 ? Splat(1.0f) : Splat(-1.0f);
  return Fma(value, signs, Exchange<kDistance>(value));
}

}  // namespace

void Hadamard(float* row, int64_t length, int64_t block) {
  const float norm = 1 / std::sqrt(static_cast<float>(block));
  for (int64_t i = 0; i < length; i += kLanes) {
    Floats value = Butterfly<2>(Butterfly<1>(LoadFloats(row + i) * norm, block), block);
    if constexpr (kLanes >= 8) value = Butterfly<4>(value, block);
    if constexpr (kLanes >= 16) value = Butterfly<8>(value, block);
    Store(row + i, value);
  }
  for (int64_t distance = kLanes; distance < block; distance *= 2) {
    for (int64_t first = 0; first < length; first += 2 * distance) {
      for (int64_t i = first; i < first + distance; i += kLanes) {
        const Floats a = LoadFloats(row + i), b = LoadFloats(row + i + distance);
        Store(row + i, a + b);
        Store(row + i + distance, a - b);
      }
    }
  }
}

}  // namespace harness::HARNESS_ISA
