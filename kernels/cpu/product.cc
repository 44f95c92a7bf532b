// Sums over a run are exact integers and runs are added in order, so a row's result does not depend on
// the threads, on the other rows, or on whether it goes through a panel.
#include "product.h"

#include <algorithm>

#include "outputs.h"
#include "tile.h"

namespace harness::HARNESS_ISA {
namespace {

constexpr int64_t kBlockRows = 160;  // Rows that share one unpacking; their inputs stay in L2.
static_assert(kBlockRows % kRegisterRows == 0);
constexpr int64_t kSliceInputs = 1 << 17;  // For each thread.

TileKernels ChooseKernels(const Product& product) {
  if (product.trellis()) return TrellisKernels(product.bits);
  return product.levels || product.positions ? MappedKernels() : GridKernels(product.bits);
}

void MultiplyTile(const TileKernels& kernels, const Tile& tile, const Activations& x, int64_t row, int64_t rows,
                  Totals* totals) {
  if (rows == 1 && kernels.multiply_row) return kernels.multiply_row(tile, x, row, totals[0]);
  std::memset(totals, 0, rows * sizeof(Totals));
  Panel panel;
  for (panel.first = 0; panel.first < x.padded; panel.first = panel.last) {
    panel.last = std::min(panel.first + kPanelColumns, x.padded);
    kernels.unpack(tile, x, panel);
    MultiplyPanel(panel, x, row, rows, totals);
  }
}

void MultiplySlice(const Product& product, const Workers& workers) {
  const Activations x(product, workers);
  const Outputs y(product);
  const TileKernels kernels = ChooseKernels(product);
  const int64_t tiles = product.tiles(), blocks = CeilDiv(product.m, kBlockRows);
  const int64_t block_rows = CeilDiv(CeilDiv(product.m, blocks), kRegisterRows) * kRegisterRows;
  const int64_t unpacking = product.trellis() || product.levels || product.positions ? 6 : 1;  // In input rows.
  const int64_t cycles = x.padded * (std::min(product.m, block_rows) + unpacking) / 2;
  workers.ForRanges(product.batch * blocks * tiles, cycles, [&](int64_t begin, int64_t end) {
    Totals totals[kBlockRows];
    for (int64_t item = begin; item < end; ++item) {
      const int64_t number = item % tiles, b = item / tiles / blocks, offset = item / tiles % blocks * block_rows;
      if (!product.Selects(b)) continue;
      const int64_t row = b * product.m + offset, rows = std::min(block_rows, product.m - offset);
      MultiplyTile(kernels, {product, product.index[b], number}, x, row, rows, totals);
      y.Write(totals, row, rows, number);
    }
  });
  y.Finish(workers);
}

}  // namespace

// A long batch goes in slices, so that the rounded inputs and the outputs to be rotated are still in the cache.
void Multiply(const Product& product, const Workers& workers) {
  const int64_t entries = CeilDiv(kSliceInputs * workers.threads(), product.m * product.padded());
  for (int64_t b = 0; b < product.batch; b += entries) {
    Product slice = product;
    slice.batch = std::min(entries, product.batch - b);
    slice.index += b;
    slice.x += b * product.m * product.columns;
    slice.out += b * product.m * product.rows;
    MultiplySlice(slice, workers);
  }
}

}  // namespace harness::HARNESS_ISA
