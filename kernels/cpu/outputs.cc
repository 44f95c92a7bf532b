#include "outputs.h"

#include <algorithm>

#include "hadamard.h"

namespace harness::HARNESS_ISA {

Outputs::Outputs(const Product& product)
    : product_(product),
      width_(product.row_multipliers ? product.tiles() * kTile : product.rows),
      padded_(width_ > product.rows ? new float[product.batch * product.m * width_] : nullptr),
      values_(padded_ ? padded_.get() : product.out) {}

void Outputs::Write(const Totals* totals, int64_t row, int64_t rows, int64_t tile) const {
  const int64_t stride = width_, width = std::min(kTile, stride - tile * kTile);
  float* out = values_ + row * stride + tile * kTile;
  for (int64_t r = 0; r < rows; ++r, out += stride) {
    if (width == kTile) {
      for (int v = 0; v < kVectors; ++v) Store(out + v * kLanes, totals[r][v]);
    } else {
      std::memcpy(out, totals[r], width * sizeof(float));
    }
  }
}

void Outputs::Finish(const Workers& workers) const {
  bool finished = !product_.row_multipliers;
  for (int64_t b = 0; b < product_.batch; ++b) finished &= product_.Selects(b);
  if (finished) return;
  workers.ForRanges(product_.batch * product_.m, width_, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      float* out = product_.out + row * product_.rows;
      if (const int64_t b = row / product_.m; !product_.Selects(b)) {
        std::fill_n(out, product_.rows, 0.0f);
      } else if (product_.row_multipliers) {
        float* y = values_ + row * width_;
        const uint16_t* multipliers = product_.row_multipliers + product_.index[b] * width_;
        Hadamard(y, width_, product_.row_hadamard);
        for (int64_t i = 0; i < width_; i += kLanes) Store(y + i, LoadFloats(y + i) * LoadFloats(multipliers + i));
        if (padded_) std::copy_n(y, product_.rows, out);
      }
    }
  });
}

}  // namespace harness::HARNESS_ISA
