// The input of a product, transformed and rounded to int16.
#pragma once

#include <memory>

#include "product.h"
#include "simd.h"

namespace harness::HARNESS_ISA {

// A run is the columns that share a scale. 128 * 32767 * 510 is below 2^31, so sums over a run fit int32.
constexpr int64_t kLongestRun = 128;

struct Run {
  float scale;  // Undoes the rounding and `zero_shift`. NaN if any input was not finite.
  int32_t sum;
};

class Activations {
 public:
  Activations(const Product& product, const Workers& workers);

  const int64_t padded, run_length, runs_per_row;

  // Rows count through batch and m. Those of an index outside the stack are left unset.
  // The values from `column` to the end of its run. The next row's are always `kLongestRun` further on.
  const int16_t* values(int64_t row, int64_t column) const { return &values_[At(row, column)]; }
  const Run* runs(int64_t row) const { return &runs_[row * runs_per_row]; }

 private:
  int64_t At(int64_t row, uint64_t column) const {
    return column / kLongestRun * strip_ + row * kLongestRun + column % kLongestRun;
  }

  const int64_t strip_;  // `kLongestRun` columns of all rows, and a gap that keeps strips in different cache sets.
  std::unique_ptr<int16_t[]> values_;
  std::unique_ptr<Run[]> runs_;
};

}  // namespace harness::HARNESS_ISA
