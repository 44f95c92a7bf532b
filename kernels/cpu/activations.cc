#include "activations.h"

#include <algorithm>
#include <cmath>

#include "hadamard.h"

namespace harness::HARNESS_ISA {
namespace {

constexpr float kLargestInt16 = 32767;
constexpr float kSmallestPeak = 1e-30f;  // Keeps the reciprocal of a scale finite.

void Transform(const Product& product, int64_t row, float* to) {
  const int64_t padded = product.padded();
  std::copy_n(product.x + row * product.columns, product.columns, to);
  std::fill(to + product.columns, to + padded, 0.0f);
  if (product.multipliers) {
    const uint16_t* multipliers = product.multipliers + product.index[row / product.m] * padded;
    for (int64_t i = 0; i < padded; i += kLanes) Store(to + i, LoadFloats(to + i) * LoadFloats(multipliers + i));
  }
  if (product.hadamard > 1) Hadamard(to, padded, product.hadamard);
}

Run RoundRun(const float* from, int64_t length, float unit, int16_t* to) {
  Ints magnitudes{};  // Compared as integers, NaN is the largest of all and so is not lost.
  for (int64_t i = 0; i < length; i += kLanes) magnitudes = Max(magnitudes, Load<Ints>(from + i) & INT32_MAX);
  float peak = BitCast<float>(LargestLane(magnitudes));
  if (!std::isfinite(peak)) {
    std::fill_n(to, length, 0);
    return {NAN, 0};
  }
  peak = std::max(peak, kSmallestPeak);
  const float gain = kLargestInt16 / peak;
  int32_t sum = 0;
  for (int64_t i = 0; i < length; ++i) {
    const int32_t rounded = BitCast<int32_t>(from[i] * gain + kRounder) - BitCast<int32_t>(kRounder);
    to[i] = static_cast<int16_t>(rounded);
    sum += rounded;
  }
  return {peak * (unit / kLargestInt16), sum};
}

}  // namespace

Activations::Activations(const Product& product, const Workers& workers)
    : padded(product.padded()),
      run_length(std::min(product.group, kLongestRun)),
      runs_per_row(CeilDiv(padded, run_length)),
      strip_((product.batch * product.m | 1) * kLongestRun),
      values_(new int16_t[CeilDiv(padded, kLongestRun) * strip_]),
      runs_(new Run[product.batch * product.m * runs_per_row]) {
  const float unit = 1.0f / (1 << product.zero_shift());
  workers.ForRanges(product.batch * product.m, 2 * padded, [&](int64_t begin, int64_t end) {
    const std::unique_ptr<Floats[]> aligned(new Floats[padded / kLanes]);
    float* const transformed = reinterpret_cast<float*>(aligned.get());
    for (int64_t row = begin; row < end; ++row) {
      if (!product.Selects(row / product.m)) continue;
      Transform(product, row, transformed);
      Run* run = &runs_[row * runs_per_row];
      for (int64_t at = 0; at < padded; at += run_length) {
        *run++ = RoundRun(&transformed[at], std::min(run_length, padded - at), unit, &values_[At(row, at)]);
      }
    }
  });
}

}  // namespace harness::HARNESS_ISA
