// The encoder of EXL3's trellis. exl3/code.py describes the code.
#pragma once

#include <cstdint>

#include "workers.h"

namespace harness {

constexpr int kExl3Windows = 1 << 16;

constexpr bool HasExl3Rate(int64_t pair_bits) {
  return pair_bits >= 2 && pair_bits <= 16 && (pair_bits < 8 || pair_bits % 2 == 0);
}

// exl3/encoder.py says what these mean. A negative state is any state.
struct Exl3Paths {
  const float* targets;  // [batch, n]; within the range of the values.
  const float* values;   // One for each window, and the same in every call.
  const bool* wanted;    // [batch]
  const int32_t* seams;  // [batch]
  int32_t* windows;      // [batch, n]
  int64_t batch, n;
  int64_t pair_bits;  // Twice the bits per weight.
};

HARNESS_FOR_EACH_BUILD(void FindExl3Paths(const Exl3Paths& paths, const Workers& workers))

}  // namespace harness
