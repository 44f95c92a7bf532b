// The 16-bit number format of cached keys and values, which attend/companding.py describes.
#pragma once

#include <algorithm>
#include <cmath>

#include "simd.h"

namespace harness::HARNESS_ISA {

constexpr int32_t kNotFinite = 255;  // As a float32 exponent.

// An int16_t that stands for a float is a companded code. This gives its value over its vector's scale.
HARNESS_INLINE Floats LoadFloats(const int16_t* codes) {
  const Floats roots = ToFloats(Widen(codes));
  return roots * Abs(roots);
}

// The scales of some vectors, from the first and the second code of each.
HARNESS_INLINE Floats Scales(Ints first, Ints second) {
  const Ints exponents = (first & 15) | (second & 15) << 4;
  return exponents == kNotFinite ? Splat(NAN) : Floats(exponents << 23);
}

// Writes a vector of `dim` floats, at least two, as codes that lie `step` apart.
inline void StoreVector(const float* vector, int64_t dim, int16_t* codes, int64_t step) {
  constexpr int32_t kHeadroom = 29, kLargestCode = 32767;
  int32_t peak = 0;  // Compared as integers, NaN is the largest of all and so is not lost.
  for (int64_t d = 0; d < dim; ++d) peak = std::max(peak, BitCast<int32_t>(vector[d]) & INT32_MAX);
  const bool finite = peak >> 23 != kNotFinite;
  const int32_t exponent = finite ? std::max((peak >> 23) - kHeadroom, 1) : kNotFinite;

  for (int64_t first = 0; first < dim; first += kLanes) {
    const int64_t count = std::min<int64_t>(dim - first, kLanes);
    Floats scaled{};
    if (finite) {
      count == kLanes ? void(scaled = LoadFloats(vector + first)) : void(std::memcpy(&scaled, vector + first, 4 * count));
      scaled *= BitCast<float>((254 - exponent) << 23);
    }
    const Floats roots = Floats(Ints(Sqrt(Floats(Ints(scaled) & INT32_MAX))) | (Ints(scaled) & INT32_MIN));
    // The first two codes move in steps of 16, and keep the exponent below that.
    const Ints channel = LaneNumbers() + int32_t(first), shift = (channel < 2) & 4;
    const Ints low_bits = ((channel == 0) & (exponent & 15)) | ((channel == 1) & (exponent >> 4));
    const Floats unrounded = (roots - ToFloats(low_bits)) * Floats((127 - shift) << 23);
    const Ints steps = Ints(unrounded + kRounder) - BitCast<int32_t>(kRounder), most = Splat(kLargestCode) >> shift;
    const Ints found = -Max(-Max(steps, -most), -most) * (Splat(1) << shift) + low_bits;
    for (int64_t i = 0; i < count; ++i) codes[(first + i) * step] = found[i];
  }
}

inline void StoreVector(const float* vector, int64_t dim, float* to, int64_t step) {
  for (int64_t d = 0; d < dim; ++d) to[d * step] = vector[d];
}

// Decodes such a vector, to floats that lie `to_step` apart.
inline void LoadVector(const int16_t* codes, int64_t step, int64_t dim, float* to, int64_t to_step) {
  const float scale = Scales(Splat(int32_t{codes[0]}), Splat(int32_t{codes[step]}))[0];
  for (int64_t d = 0; d < dim; ++d) to[d * to_step] = float(codes[d * step]) * std::abs(float(codes[d * step])) * scale;
}

}  // namespace harness::HARNESS_ISA
