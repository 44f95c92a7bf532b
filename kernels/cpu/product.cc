// Sums over a run are exact integers and runs are added in order, so a row's result does not depend on
// the threads, on the other rows, or on whether it goes through a panel.
#include "product.h"

#include <algorithm>

#include "outputs.h"
#include "tile.h"

namespace harness::HARNESS_ISA {
namespace {

constexpr int64_t kBlockRows = 32 * kRegisterRows;  // Rows that share one unpacking; their inputs stay in L2.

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

}  // namespace

void Multiply(const Product& product, const Workers& workers) {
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
      const int64_t row = b * product.m + offset, rows = std::min(block_rows, product.m - offset);
      if (product.Selects(b)) {
        MultiplyTile(kernels, {product, product.index[b], number}, x, row, rows, totals);
      } else {
        std::memset(totals, 0, rows * sizeof(Totals));
      }
      y.Write(totals, row, rows, number);
    }
  });
  y.Rotate(workers);
}

}  // namespace harness::HARNESS_ISA
