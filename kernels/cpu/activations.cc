#include "activations.h"

#include <cmath>

#include "hadamard.h"
#include "scratch.h"

namespace harness::HARNESS_ISA {
namespace {

constexpr float kLargest = 127 * 256 + 127;  // The most that two signed bytes can hold.
constexpr float kSmallestPeak = 1e-30f;      // Keeps the reciprocal of a scale finite.

const float* Transform(const Product& product, int64_t row) {
  const Stack& stack = *product.stack;
  const int64_t padded = stack.padded();
  const float* from = product.input(row);
  if (padded == stack.columns && !stack.multipliers && stack.hadamard == 1) return from;

  thread_local Scratch<float> scratch;
  float* const to = scratch.Room(padded);
  if (padded > stack.columns) {
    std::fill(std::copy_n(from, stack.columns, to), to + padded, 0.0f);
    from = to;
  }
  if (stack.multipliers) {
    const uint16_t* multipliers = stack.multipliers + product.matrix * padded;
    for (int64_t i = 0; i < padded; i += kLanes) Store(to + i, LoadFloats(from + i) * LoadFloats(multipliers + i));
    from = to;
  }
  if (stack.hadamard > 1) Hadamard(from, padded, stack.hadamard, to);
  return to;
}

HARNESS_INLINE Ints Round(Floats values) { return Ints(values + kRounder) - BitCast<int32_t>(kRounder); }

// Returns the factor by which a run's integers must shrink, so that their dot product with any weights fits int32.
float Headroom(const float* from, int64_t length, float gain, int largest_weight) {
  Ints magnitudes{};
  for (int64_t i = 0; i < length; i += kLanes) {
    magnitudes += Round(Floats(Load<Ints>(from + i) & INT32_MAX) * gain);
  }
  const int32_t allowed = INT32_MAX / largest_weight - length;  // Rounding adds up to a half to each.
  return std::max(static_cast<float>(SumOfLanes(magnitudes) + length) / allowed, 1.0f);
}

Run RoundRun(const float* from, int64_t length, float unit, const Trellis& trellis, int16_t* to) {
  using Halves = int16_t __attribute__((vector_size(2 * kLanes)));
  Ints magnitudes{};  // Compared as integers, NaN is the largest of all and so is not lost.
  for (int64_t i = 0; i < length; i += kLanes) magnitudes = Max(magnitudes, Load<Ints>(from + i) & INT32_MAX);
  float peak = BitCast<float>(LargestLane(magnitudes));
  if (!std::isfinite(peak)) {
    std::fill_n(to, length, 0);
    return {NAN, 0};
  }
  peak = std::max(peak, kSmallestPeak);
  const float headroom = trellis.is_byte_sum() ? Headroom(from, length, kLargest / peak, trellis.largest()) : 1;
  const float gain = kLargest / peak / headroom;
  Ints sum{};
  for (int64_t i = 0; i < length; i += kLanes) {
    const Ints rounded = Round(LoadFloats(from + i) * gain);
    Store(to + i, __builtin_convertvector(rounded, Halves));
    sum += rounded;
  }
  return {peak * (unit / kLargest) * headroom, SumOfLanes(sum)};
}

HARNESS_INLINE Ints LowBytes(Ints first, Ints second) { return Ints((Shorts(first) & 0xFF) | Shorts(second) << 8); }

HARNESS_INLINE Ints HighBytes(Ints first, Ints second) {
  return Ints((Shorts(first) + 128) >> 8 | ((Shorts(second) + 128) & 0xFF00));
}

template <int kDistance>
void SplitIntoBytes(int16_t* values, int64_t length) {
  if constexpr (kIsNeon) {
    for (int16_t* at = values; at < values + length; at += kChunk) {
      Ints first[2] = {}, second[2] = {};
      Unroll<2 * kLanes>([&](auto step) {
        first[step / kLanes][step % kLanes] = Load<int32_t>(at + 2 * FirstPair(kDistance, step));
        second[step / kLanes][step % kLanes] = Load<int32_t>(at + 2 * (FirstPair(kDistance, step) + kDistance));
      });
      for (int i = 0; i < 2; ++i) {
        Store(at + 2 * kLanes * i, LowBytes(first[i], second[i]));
        Store(at + 2 * kLanes * i + kChunk / 2, HighBytes(first[i], second[i]));
      }
    }
  } else if constexpr (kDistance < kLanes) {
    for (int16_t* at = values; at < values + length; at += 2 * kLanes) {
      const Ints own = Load<Ints>(at), other = Exchange<kDistance>(own);
      Store(at, (LaneNumbers() & kDistance) == 0 ? LowBytes(own, other) : HighBytes(other, own));
    }
  } else if constexpr (kDistance == kLanes) {
    for (int16_t* at = values; at < values + length; at += 4 * kLanes) {
      const Ints first = Load<Ints>(at), second = Load<Ints>(at + 2 * kLanes);
      Store(at, LowBytes(first, second));
      Store(at + 2 * kLanes, HighBytes(first, second));
    }
  }
}

}  // namespace

void Activations::Fill(const Product& product, int64_t row, bool follows) const {
  const float* transformed = Transform(product, row);
  const float unit = 1.0f / (1 << product.stack->zero_shift());
  Run* run = &runs_[row * runs_per_row];
  for (int64_t at = 0; at < padded; at += run_length) {
    const int64_t length = std::min(run_length, padded - at);
    if (follows) {
      for (int64_t i = 0; i < length; i += kLineFloats) SendFor(product.input(row + 1) + at + i);
      for (int64_t i = 0; i < length; i += 2 * kLineFloats) SendFor(&values_[At(row + 1, at + i)]);
    }
    *run++ = RoundRun(&transformed[at], length, unit, product.stack->trellis, &values_[At(row, at)]);
  }
  if ((product.m == 1 || kIsNeon) && product.variant().bytes) {
    WithConstant<2, 8>(product.stack->bits, [&](auto bits) {
      for (int64_t at = 0; at < padded; at += kLongestRun) {
        SplitIntoBytes<PairDistance(bits())>(&values_[At(row, at)], std::min(kLongestRun, padded - at));
      }
    });
  }
}

}  // namespace harness::HARNESS_ISA
