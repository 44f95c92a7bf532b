// Weights unpacked to int16, whatever their format, and the product with them.
#pragma once

#include "activations.h"
#include "simd.h"

namespace harness::HARNESS_ISA {

constexpr int kVectors = kTile / kLanes;
constexpr int kPairs = kChunk / 2;
constexpr int kRegisterRows = kLanes == 16 ? 16 : 5;
constexpr int64_t kPanelColumns = 4 * kLongestRun;  // Unpacked, 16 KiB: half of L1.

using Totals = Floats[kVectors];

// Columns `first` to `last` of a tile, with the zeros taken off. A lane is a row, and holds two columns.
struct Panel {
  int64_t first, last;
  Ints pairs[kPanelColumns / 2][kVectors];
  Floats scales[kPanelColumns / kChunk][kVectors];  // One for each run.
};

// Adds the products of `rows` input rows, from `row` on, to their totals.
void MultiplyPanel(const Panel& panel, const Activations& x, int64_t row, int64_t rows, Totals* totals);

}  // namespace harness::HARNESS_ISA
