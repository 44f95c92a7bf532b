// Tiles of a dense integer grid.
#include <algorithm>

#include "planes.h"
#include "quads.h"

namespace harness::HARNESS_ISA {
namespace {

// The sums of a run, for one tile, with the codes as int16.
template <int kBits>
class PairSums {
 public:
  HARNESS_INLINE void Add(const uint32_t* chunk, const int16_t* values) {
    Unroll<kPairs>([&](auto pair) {
      for (int v = 0; v < kVectors; ++v) {
        Ints& sum = sums_[v][pair % kChains];
        sum = AddPairProducts(sum, Ints(Codes<kBits, decltype(pair)::value>(chunk + v * kLanes)), values + 2 * pair);
      }
    });
  }

  HARNESS_INLINE Ints Total(int vector) const {
    Ints sum{};
    for (Ints part : sums_[vector]) sum += part;
    return sum;
  }

 private:
  static constexpr int kChains = kLanes == 16 ? 4 : 1;  // VNNI adds inside the multiplication, so a sum waits for it.

  Ints sums_[kVectors][kChains] = {};
};

// The codes go from memory straight into the multiplier.
template <int kBits, typename Sums>
__attribute__((flatten)) void MultiplyRow(const Tile& tile, const Activations& x, Totals& out) {
  const Groups groups(tile);
  const uint32_t* words = tile.words();
  const int16_t* values = x.values(0, 0);
  const Run* run = x.runs(0);
  const int64_t padded = x.padded, run_length = x.run_length, prefetch = tile.prefetch;
  Totals totals = {};
  for (int64_t first = 0; first < padded; first += run_length, ++run) {
    const int64_t last = std::min(first + run_length, padded);
    groups.Prefetch(first);
    Sums sums;
    for (int64_t column = first; column < last; column += kChunk) {
      sums.Add(Chunk<kBits>(words, column, prefetch), values + column);
    }
    Unroll<kVectors>([&](auto v) {
      const Ints centred = (sums.Total(v) << groups.zero_shift) - groups.Zero(first, v) * run->sum;
      totals[v] = Fma(ToFloats(centred), groups.Scale(first, v) * run->scale, totals[v]);
    });
  }
  std::copy_n(totals, kVectors, out);
}

// The same for `kRows` input rows from `row` on, which share the unpacking.
template <int kBits, int kRows>
__attribute__((noinline, flatten)) void MultiplyRows(const Tile& tile, const Activations& x, int64_t row, Totals* out) {
  constexpr int kChains = kLanes == 16 ? std::min(8 / kRows, 4) : 1;  // As in `PairSums`.
  const Groups groups(tile);
  const uint32_t* words = tile.words();
  const int64_t padded = x.padded, run_length = x.run_length, prefetch = tile.prefetch;
  Totals totals[kRows] = {};
  for (int64_t first = 0, number = 0; first < padded; first += run_length, ++number) {
    const int64_t last = std::min(first + run_length, padded);
    const int16_t* values = x.values(row, first);
    groups.Prefetch(first);
    Ints sums[kRows][kVectors][kChains] = {};
    for (int64_t column = first; column < last; column += kChunk, values += kChunk) {
      const uint32_t* chunk = Chunk<kBits>(words, column, prefetch);
      Unroll<kPairs>([&](auto pair) {
        Ints codes[kVectors];
        Unroll<kVectors>([&](auto v) { codes[v] = Ints(Codes<kBits, decltype(pair)::value>(chunk + v * kLanes)); });
#pragma GCC unroll 8
        for (int r = 0; r < kRows; ++r) {
          for (int v = 0; v < kVectors; ++v) {
            Ints& sum = sums[r][v][pair % kChains];
            sum = AddPairProducts(sum, codes[v], values + r * kLongestRun + 2 * pair);
          }
        }
      });
    }
    Unroll<kRows>([&](auto r) {
      const Run run = x.runs(row + r)[number];
      Unroll<kVectors>([&](auto v) {
        Ints sum{};
        Unroll<kChains>([&](auto chain) { sum += sums[r][v][chain]; });
        const Ints centred = (sum << groups.zero_shift) - groups.Zero(first, v) * run.sum;
        totals[r][v] = Fma(ToFloats(centred), groups.Scale(first, v) * run.scale, totals[r][v]);
      });
    });
  }
  std::memcpy(out, totals, sizeof(totals));
}

// In passes of a power of two of rows. Those after the first find the tile in the cache.
template <int kBits, int kRows = kLanes / 2>
void MultiplyFew(const Tile& tile, const Activations& x, int64_t row, int64_t end, Totals* out) {
  for (; row + kRows <= end; row += kRows) MultiplyRows<kBits, kRows>(tile, x, row, out + row);
  if constexpr (kRows > 1) MultiplyFew<kBits, kRows / 2>(tile, x, row, end, out);
}

template <int kBits>
__attribute__((flatten)) void Unpack(const Tile& tile, const Activations& x, Panel& panel) {
  const Groups groups(tile);
  const uint32_t* words = tile.words();
  groups.UnpackScales(x.run_length, panel);
  const uint16_t step = 1 << groups.zero_shift;
  for (int64_t column = panel.first; column < panel.last; column += kChunk) {
    const uint32_t* chunk = Chunk<kBits>(words, column, tile.prefetch);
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

TileKernels GridKernels(int64_t bits, bool bytes) {
#ifdef HARNESS_HAS_DOT_PRODUCTS
  if (bytes) return DotProductKernels(bits);
#endif
  TileKernels kernels;
  WithConstant<2, 8>(bits, [&](auto width) {
    constexpr int kBits = decltype(width)::value;
    kernels = {Unpack<kBits>, MultiplyRow<kBits, PairSums<kBits>>};
    if constexpr (kLanes > 4) {  // Four lanes never wait for memory.
      kernels.multiply_few = MultiplyFew<kBits>;
      kernels.few_rows = kLanes;  // Up to here a panel costs more than it saves, and leaves the memory idle.
    }
    if constexpr (MultipliesBytes(kLanes, kBits)) {
      if (bytes) kernels.multiply_row = MultiplyRow<kBits, QuadSums<kBits>>;
    }
  });
  return kernels;
}

}  // namespace harness::HARNESS_ISA
