// Tiles of a dense integer grid.
#include <algorithm>

#include "planes.h"

namespace harness::HARNESS_ISA {
namespace {

constexpr int kChains = kLanes == 16 ? 4 : 1;  // VNNI adds inside the multiplication, so a sum waits for all of it.

// The codes go from memory straight into the multiplier.
template <int kBits>
__attribute__((flatten)) void MultiplyRow(const Tile& tile, const Activations& x, int64_t row, Totals& out) {
  const Groups groups(tile);
  const uint32_t* words = tile.words();
  const Run* run = x.runs(row);
  Totals totals = {};
  for (int64_t first = 0; first < x.padded; first += x.run_length, ++run) {
    const int64_t last = std::min(first + x.run_length, x.padded);
    groups.Prefetch(first);
    const int16_t* values = x.values(row, first);
    Ints sums[kVectors][kChains] = {};
    for (int64_t column = first; column < last; column += kChunk, values += kChunk) {
      const uint32_t* chunk = Chunk<kBits>(words, column);
      Unroll<kPairs>([&](auto pair) {
        const int16_t* inputs = values + 2 * pair;
        for (int v = 0; v < kVectors; ++v) {
          Ints& sum = sums[v][pair % kChains];
          sum = AddPairProducts(sum, Ints(Codes<kBits, decltype(pair)::value>(chunk + v * kLanes)), inputs);
        }
      });
    }
    for (int v = 0; v < kVectors; ++v) {
      Ints sum{};
      for (Ints part : sums[v]) sum += part;
      const Ints centred = (sum << groups.zero_shift) - groups.Zero(first, v) * run->sum;
      totals[v] = Fma(ToFloats(centred), groups.Scale(first, v) * run->scale, totals[v]);
    }
  }
  std::copy_n(totals, kVectors, out);
}

template <int kBits>
__attribute__((flatten)) void Unpack(const Tile& tile, const Activations& x, Panel& panel) {
  const Groups groups(tile);
  const uint32_t* words = tile.words();
  groups.UnpackScales(x.run_length, panel);
  const uint16_t step = 1 << groups.zero_shift;
  for (int64_t column = panel.first; column < panel.last; column += kChunk) {
    const uint32_t* chunk = Chunk<kBits>(words, column);
    auto* pairs = panel.pairs + (column - panel.first) / 2;
    for (int v = 0; v < kVectors; ++v) {
      const Shorts zeros = groups.Zeros(column, v);
      Unroll<kPairs>([&](auto pair) {
        pairs[pair][v] = Ints(Codes<kBits, decltype(pair)::value>(chunk + v * kLanes) * step - zeros);
      });
    }
  }
}

}  // namespace

TileKernels GridKernels(int64_t bits) {
  TileKernels kernels;
  WithConstant<2, 8>(bits, [&](auto width) { kernels = {Unpack<width()>, MultiplyRow<width()>}; });
  return kernels;
}

}  // namespace harness::HARNESS_ISA
