// Reads the formats whose codes are bit planes: all but the trellis.
#pragma once

#include "tile.h"

namespace harness::HARNESS_ISA {

// Codes 2 * kPair and 2 * kPair + 1 of a chunk, as the halves of each lane.
template <int kBits, int kPair, int kWidth = 8, int kDone = 0>
HARNESS_INLINE Shorts Codes(const uint32_t* chunk) {
  if constexpr (kDone == kBits) {
    return Shorts{};
  } else if constexpr (!(kBits & kWidth)) {
    return Codes<kBits, kPair, kWidth / 2, kDone>(chunk);
  } else {
    constexpr int kShift = kPair * kWidth % 16;
    constexpr uint16_t kMask = ((1 << kWidth) - 1) << kDone;
    Shorts plane = Load<Shorts>(chunk + (kDone + kPair * kWidth / 16) * kTile);
    if constexpr (kShift >= kDone) {
      plane >>= kShift - kDone;
    } else {
      plane <<= kDone - kShift;
    }
    if constexpr (kDone > 0 || kShift + kWidth < 16) plane &= kMask;
    return plane | Codes<kBits, kPair, kWidth / 2, kDone + kWidth>(chunk);
  }
}

// A tile's scales and zeros.
class Groups {
 public:
  explicit Groups(const Tile& tile)
      : zero_shift(tile.stack.zero_shift()),
        shift_(64 - __builtin_clzll(tile.stack.group - 1)),
        middle_((1 << tile.stack.bits) - 1) {
    const Stack& stack = tile.stack;
    const int64_t offset = tile.in_stack() * (At(stack.padded() - 1, 0) + kTile);
    scales_ = stack.scales + offset;
    zeros_ = stack.zeros ? stack.zeros + offset : nullptr;
  }

  const int zero_shift;

  HARNESS_INLINE void Prefetch(int64_t column) const {
    SendFor(scales_ + At(column, 0) + kPrefetchGroups * kTile);
    if (zeros_) SendFor(zeros_ + At(column, 0) + kPrefetchGroups * kTile);
  }

  HARNESS_INLINE Floats Scale(int64_t column, int vector) const { return LoadFloats(scales_ + At(column, vector)); }

  HARNESS_INLINE Ints Zero(int64_t column, int vector) const {
    return zeros_ ? Widen(zeros_ + At(column, vector)) : Splat(middle_);
  }

  // The zero in both halves of each lane.
  HARNESS_INLINE Shorts Zeros(int64_t column, int vector) const {
    const Ints zero = Zero(column, vector);
    return Shorts(zero | zero << 16);
  }

  HARNESS_INLINE void UnpackScales(int64_t run_length, Panel& panel) const {
    for (int64_t column = panel.first, run = 0; column < panel.last; column += run_length, ++run) {
      Prefetch(column);
      for (int v = 0; v < kVectors; ++v) panel.scales[run][v] = Scale(column, v);
    }
  }

 private:
  static constexpr int64_t kPrefetchGroups = 32;

  int64_t At(int64_t column, int vector) const { return (column >> shift_) * kTile + vector * kLanes; }

  const int shift_;  // A group is a power of two or the whole row, so a shift divides by it.
  const int32_t middle_;
  const uint16_t* scales_;
  const uint8_t* zeros_;
};

}  // namespace harness::HARNESS_ISA
