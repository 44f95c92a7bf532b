// The input of a matmul, transformed and rounded to int16.
#pragma once

#include <algorithm>

#include "product.h"
#include "simd.h"

namespace harness::HARNESS_ISA {

// A run is the columns that share a scale.
struct Run {
  float scale;  // Undoes the rounding and `zero_shift`. NaN if any input was not finite.
  int32_t sum;
};

// With the variant `bytes`, a word of codes holds two pairs of columns that are this many pairs apart.
constexpr int PairDistance(int bits) { return 8 / (bits & -bits); }

// The first of the two pairs in a chunk's word of codes number `step`.
constexpr int FirstPair(int distance, int step) { return step / distance * 2 * distance + step % distance; }

// A view of memory that the caller provides.
class Activations {
 public:
  explicit Activations(const Product& product)
      : padded(product.stack->padded()),
        run_length(std::min(product.stack->group, kLongestRun)),
        runs_per_row(run_length == kLongestRun ? CeilDiv(padded, kLongestRun) : CeilDiv(padded, run_length)),
        strip((product.m | 1) * kLongestRun),
        rows_(product.m) {}

  int64_t padded, run_length, runs_per_row;
  int64_t strip;  // `kLongestRun` columns of all rows, and a gap that keeps strips in different cache sets.

  // The size to provide, which is a multiple of a cache line.
  int64_t bytes() const { return value_bytes() + CeilDiv(rows_ * runs_per_row * sizeof(Run), 64) * 64; }

  void PlaceAt(char* memory) {
    values_ = reinterpret_cast<int16_t*>(memory);
    runs_ = reinterpret_cast<Run*>(memory + value_bytes());
  }

  // Rounds one input row. If the next one `follows`, that is prefetched meanwhile.
  void Fill(const Product& product, int64_t row, bool follows = false) const;

  // The values from `column` to the end of its run. The next row's are always `kLongestRun` further on.
  // With the variant `bytes`, a single row is stored otherwise. In place of a pair and the one at `PairDistance` lie
  // first the low bytes of all four values and then their high bytes, both signed, in the order of a word's codes.
  // With NEON every row is split so, and a chunk has the low bytes for all its words and then the high ones.
  const int16_t* values(int64_t row, int64_t column) const { return &values_[At(row, column)]; }
  const Run* runs(int64_t row) const { return &runs_[row * runs_per_row]; }

 private:
  int64_t value_bytes() const { return CeilDiv(padded, kLongestRun) * strip * sizeof(int16_t); }

  int64_t At(int64_t row, uint64_t column) const {
    return column / kLongestRun * strip + row * kLongestRun + column % kLongestRun;
  }

  int64_t rows_;
  int16_t* values_ = nullptr;
  Run* runs_ = nullptr;
};

}  // namespace harness::HARNESS_ISA
