// What a layer does to single rows between its products.
#pragma once

#include <cmath>

#include "simd.h"

namespace harness::HARNESS_ISA {

inline float Dot(const float* a, const float* b, int64_t length) {
  WideSum sum;
  int64_t i = 0;
  for (; i + 16 <= length; i += 16) {
    Unroll<16 / kLanes>([&](auto v) {
      sum.parts[v] = Fma(LoadFloats(a + i + v * kLanes), LoadFloats(b + i + v * kLanes), sum.parts[v]);
    });
  }
  float total = sum.Total();
  for (; i < length; ++i) total += a[i] * b[i];
  return total;
}

inline void RmsNorm(const float* from, const float* weight, int64_t length, float epsilon, float* to) {
  const float gain = 1 / std::sqrt(Dot(from, from, length) / length + epsilon);
  for (int64_t i = 0; i < length; ++i) to[i] = from[i] * gain * weight[i];
}

// Pairs each channel with the one `half` away.
inline void Turn(float* __restrict first, float* __restrict second, const float* cos, const float* sin, int64_t half,
                 float scale) {
  for (int64_t i = 0; i < half; ++i) {
    const float a = first[i], b = second[i];
    first[i] = (a * cos[i] - b * sin[i]) * scale;
    second[i] = (b * cos[i] + a * sin[i]) * scale;
  }
}

inline void AddScaled(float* __restrict to, const float* __restrict from, float scale, int64_t length) {
  for (int64_t i = 0; i < length; ++i) to[i] += scale * from[i];
}

// gate = silu(gate) * up, for `length` values that are a multiple of the lanes.
inline void Activate(float* gate, const float* up, int64_t length) {
  for (int64_t i = 0; i < length; i += kLanes) {
    const Floats x = LoadFloats(gate + i), decay = Exp(Floats(Ints(x) | INT32_MIN));
    Store(gate + i, (x < 0 ? x * decay : x) / (1 + decay) * LoadFloats(up + i));
  }
}

}  // namespace harness::HARNESS_ISA
