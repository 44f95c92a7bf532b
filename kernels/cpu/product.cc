// Sums over a run are exact integers and runs are added in order, so a row's result does not depend on
// the threads, on the other rows, or on which of the two kernels here computes it.
#include "product.h"

#include <algorithm>

#include "activations.h"
#include "simd.h"

namespace harness::HARNESS_ISA {
namespace {

constexpr int kVectors = kTile / kLanes;
constexpr int kPairs = kChunk / 2;
constexpr int kRegisterRows = 5;
constexpr int64_t kBlockRows = 32 * kRegisterRows;  // Rows that share one unpacking; their inputs stay in L2.
constexpr int64_t kPanelColumns = 4 * kLongestRun;  // Unpacked, 16 KiB: half of L1.
constexpr int64_t kPrefetchWords = 512;
constexpr int64_t kPrefetchGroups = 32;

// Codes 2 * kPair and 2 * kPair + 1 of a chunk, as the halves of each lane.
template <int kBits, int kPair, int kWidth = 8, int kDone = 0>
HARNESS_INLINE Shorts Codes(const uint32_t* chunk) {
  if constexpr (kDone == kBits) {
    return Shorts{};
  } else if constexpr (!(kBits & kWidth)) {
    return Codes<kBits, kPair, kWidth / 2, kDone>(chunk);
  } else {
    constexpr int kShift = kPair * kWidth % 16;
    constexpr uint16_t kMask = ((1 << kWidth) - 1) << kDone;
    Shorts plane = Load<Shorts>(chunk + (kDone + kPair * kWidth / 16) * kTile);
    if constexpr (kShift >= kDone) {
      plane >>= kShift - kDone;
    } else {
      plane <<= kDone - kShift;
    }
    if constexpr (kDone > 0 || kShift + kWidth < 16) plane &= kMask;
    return plane | Codes<kBits, kPair, kWidth / 2, kDone + kWidth>(chunk);
  }
}

// Sixteen rows of one matrix.
template <int kBits>
class Tile {
 public:
  // `number` counts through the whole stack.
  Tile(const Product& product, int64_t groups, int64_t number)
      : zero_shift(product.zero_shift()),
        group_shift_(64 - __builtin_clzll(product.group - 1)),
        words_(product.words + number * (product.padded() / kChunk * kBits * kTile)),
        scales_(product.scales + number * groups * kTile),
        zeros_(product.zeros ? product.zeros + number * groups * kTile : nullptr) {}

  const int zero_shift;

  HARNESS_INLINE const uint32_t* Chunk(uint64_t column) const {
    const uint32_t* chunk = words_ + column / kChunk * kBits * kTile;
    for (int line = 0; line < kBits; ++line) __builtin_prefetch(chunk + kPrefetchWords + line * kTile);
    return chunk;
  }

  HARNESS_INLINE void PrefetchGroups(int64_t column) const {
    __builtin_prefetch(scales_ + At(column, 0) + kPrefetchGroups * kTile);
    if (zeros_) __builtin_prefetch(zeros_ + At(column, 0) + kPrefetchGroups * kTile);
  }

  HARNESS_INLINE Floats Scale(int64_t column, int vector) const { return LoadFloats(scales_ + At(column, vector)); }

  HARNESS_INLINE Ints Zero(int64_t column, int vector) const {
    return zeros_ ? Widen(zeros_ + At(column, vector)) : Splat((1 << kBits) - 1);
  }

 private:
  int64_t At(int64_t column, int vector) const { return (column >> group_shift_) * kTile + vector * kLanes; }

  const int group_shift_;  // A group is a power of two or the whole row, so a shift divides by it.
  const uint32_t* words_;
  const uint16_t* scales_;
  const uint8_t* zeros_;
};

using Totals = Floats[kVectors];

// One input row: the codes go from memory straight into the multiplier.
template <int kBits>
__attribute__((flatten)) void MultiplyRow(const Tile<kBits>& tile, const Activations& x, int64_t row, Totals& out) {
  const int16_t* values = x.values(row);
  const Run* run = x.runs(row);
  Totals totals = {};
  for (int64_t first = 0; first < x.padded; first += x.run_length, ++run) {
    const int64_t last = std::min(first + x.run_length, x.padded);
    tile.PrefetchGroups(first);
    Ints sums[kVectors] = {};
    for (int64_t column = first; column < last; column += kChunk) {
      const uint32_t* chunk = tile.Chunk(column);
      Unroll<kPairs>([&](auto pair) {
        const Ints inputs = Splat(Load<int32_t>(values + column + 2 * pair));
        for (int v = 0; v < kVectors; ++v) {
          sums[v] = AddPairProducts(sums[v], Ints(Codes<kBits, decltype(pair)::value>(chunk + v * kLanes)), inputs);
        }
      });
    }
    for (int v = 0; v < kVectors; ++v) {
      const Ints centred = (sums[v] << tile.zero_shift) - tile.Zero(first, v) * run->sum;
      totals[v] = Fma(ToFloats(centred), tile.Scale(first, v) * run->scale, totals[v]);
    }
  }
  std::copy_n(totals, kVectors, out);
}

// Columns `first` to `last` of a tile as int16, with the zeros taken off.
struct Panel {
  int64_t first, last, first_run;
  Ints pairs[kPanelColumns / 2][kVectors];
  Floats scales[kPanelColumns / kChunk][kVectors];  // One for each run.
};

template <int kBits>
__attribute__((flatten)) void Unpack(const Tile<kBits>& tile, const Activations& x, int64_t first, Panel& panel) {
  panel.first = first;
  panel.last = std::min(first + kPanelColumns, x.padded);
  panel.first_run = first / x.run_length;
  for (int64_t column = first, run = 0; column < panel.last; column += x.run_length, ++run) {
    tile.PrefetchGroups(column);
    for (int v = 0; v < kVectors; ++v) panel.scales[run][v] = tile.Scale(column, v);
  }
  const uint16_t step = 1 << tile.zero_shift;
  for (int64_t column = first; column < panel.last; column += kChunk) {
    const uint32_t* chunk = tile.Chunk(column);
    auto* pairs = panel.pairs + (column - first) / 2;
    for (int v = 0; v < kVectors; ++v) {
      const Ints zero = tile.Zero(column, v);
      const Shorts zeros = Shorts(zero | zero << 16);
      Unroll<kPairs>([&](auto pair) {
        pairs[pair][v] = Ints(Codes<kBits, decltype(pair)::value>(chunk + v * kLanes) * step - zeros);
      });
    }
  }
}

template <int kRows>
__attribute__((noinline, flatten)) void MultiplyPanel(const Panel& panel, const Activations& x, int64_t row,
                                                      Totals* totals) {
  const int64_t stride = x.padded;
  const int16_t* values = x.values(row) + panel.first;
  const int64_t width = panel.last - panel.first;
  for (int64_t column = 0, run = 0; column < width; ++run) {
    const int64_t end = std::min(column + x.run_length, width);
    Ints sums[kRows][kVectors] = {};
    const auto* pairs = panel.pairs + column / 2;
    do {
      Unroll<kRows>([&](auto r) {
        const Ints inputs = Splat(Load<int32_t>(values + r * stride + column));
        Unroll<kVectors>([&](auto v) { sums[r][v] = AddPairProducts(sums[r][v], (*pairs)[v], inputs); });
      });
      ++pairs;
    } while ((column += 2) < end);
    Unroll<kRows>([&](auto r) {
      const float scale = x.runs(row + r)[panel.first_run + run].scale;
      Unroll<kVectors>([&](auto v) {
        Store(&totals[r][v], Fma(ToFloats(sums[r][v]), panel.scales[run][v] * scale, totals[r][v]));
      });
    });
  }
}

// Several input rows: each panel is unpacked once for all of them.
template <int kBits>
void MultiplyRows(const Tile<kBits>& tile, const Activations& x, int64_t row, int64_t rows, Totals* totals) {
  std::memset(totals, 0, rows * sizeof(Totals));
  Panel panel;
  for (int64_t first = 0; first < x.padded; first += kPanelColumns) {
    Unpack(tile, x, first, panel);
    for (int64_t r = 0; r < rows; r += kRegisterRows) {
      WithConstant<1, kRegisterRows>(std::min<int64_t>(rows - r, kRegisterRows), [&](auto height) {
        MultiplyPanel<decltype(height)::value>(panel, x, row + r, totals + r);
      });
    }
  }
}

void WriteTotals(const Product& product, const Totals* totals, int64_t row, int64_t rows, int64_t tile) {
  const int64_t width = std::min(kTile, product.rows - tile * kTile);
  float* out = product.out + row * product.rows + tile * kTile;
  for (int64_t r = 0; r < rows; ++r, out += product.rows) {
    if (width == kTile) {
      for (int v = 0; v < kVectors; ++v) Store(out + v * kLanes, totals[r][v]);
    } else {
      std::memcpy(out, totals[r], width * sizeof(float));
    }
  }
}

template <int kBits>
void MultiplyAll(const Product& product, const Activations& x, const Workers& workers) {
  const int64_t tiles = product.tiles(), groups = product.groups(), blocks = CeilDiv(product.m, kBlockRows);
  const int64_t block_rows = CeilDiv(CeilDiv(product.m, blocks), kRegisterRows) * kRegisterRows;
  const int64_t cycles = x.padded * (std::min(product.m, block_rows) + 1) / 2;
  workers.ForRanges(product.batch * blocks * tiles, cycles, [&](int64_t begin, int64_t end) {
    Totals totals[kBlockRows];
    for (int64_t item = begin; item < end; ++item) {
      const int64_t number = item % tiles, b = item / tiles / blocks, offset = item / tiles % blocks * block_rows;
      const int64_t row = b * product.m + offset, rows = std::min(block_rows, product.m - offset);
      if (product.Selects(b)) {
        const Tile<kBits> tile(product, groups, product.index[b] * tiles + number);
        rows == 1 ? MultiplyRow(tile, x, row, totals[0]) : MultiplyRows(tile, x, row, rows, totals);
      } else {
        std::memset(totals, 0, rows * sizeof(Totals));
      }
      WriteTotals(product, totals, row, rows, number);
    }
  });
}

}  // namespace

void Multiply(const Product& product, const Workers& workers) {
  const Activations x(product, workers);
  WithConstant<2, 8>(product.bits, [&](auto bits) { MultiplyAll<decltype(bits)::value>(product, x, workers); });
}

}  // namespace harness::HARNESS_ISA
