// The output of a product: it gathers the tiles' totals, and rotates them if the format says so.
#pragma once

#include <memory>

#include "panel.h"

namespace harness::HARNESS_ISA {

class Outputs {
 public:
  explicit Outputs(const Product& product);

  // Rows count through batch and m.
  void Write(const Totals* totals, int64_t row, int64_t rows, int64_t tile) const;

  // Call it once every tile is written. Those of an index outside the stack need not be: their rows become zeros here.
  void Finish(const Workers& workers) const;

 private:
  const Product& product_;
  const int64_t width_;  // A rotation mixes the padding in, and the result has no room for that.
  const std::unique_ptr<float[]> padded_;
  float* const values_;
};

}  // namespace harness::HARNESS_ISA
