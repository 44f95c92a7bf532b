// Tiles of a trellis. trellis.py defines the values. Until they are transposed, a lane is a pair of columns.
//
// This file is compiled with -fwrapv. A byte sum's offset is taken off a run's total and not off each value, so the sums
// on the way may wrap round.
#include <algorithm>

#include "tile.h"

namespace harness::HARNESS_ISA {
namespace {

constexpr int64_t kSegmentTiles = 16;
constexpr int kFewInputs = 3;   // With more input rows, the sums take longer to store than a panel does to fill.
constexpr int kRowsAtOnce = 4;  // A value is a chain of multiplications, so several have to be under way.

using Rows = Shorts[kRowsAtOnce];

// Each kind of codebook turns windows into their values plus `Trellis::offset`.
class ByteSum {
 public:
  static constexpr int kWindowBits = 13;
  static constexpr bool kIgnoresHigherBits = false;

  explicit ByteSum(const Trellis& trellis)
      : multiplier_(Shorts{} + static_cast<uint16_t>(trellis.multiplier)),
        weights_(Shorts{} + static_cast<uint16_t>(trellis.byte_weights)) {}

  HARNESS_INLINE void Evaluate(Rows& rows) const {
    Unroll<kRowsAtOnce>([&](auto r) { rows[r] += WeighBytes(rows[r] * multiplier_, weights_); });
  }

 private:
  const Shorts multiplier_, weights_;
};

class Polynomial {
 public:
  static constexpr int kWindowBits = 12;
  static constexpr bool kIgnoresHigherBits = true;  // The multiplication pushes them out.

  explicit Polynomial(const Trellis& trellis)
      : multiplier_(Shorts{} + static_cast<uint16_t>(trellis.multiplier << (16 - kWindowBits))),
        slope_(Shorts{} + static_cast<uint16_t>(trellis.slope)) {}

  HARNESS_INLINE void Evaluate(Rows& rows) const {
    Rows power;
    Unroll<kRowsAtOnce>([&](auto r) { power[r] = rows[r] = rows[r] * multiplier_ | 8; });
    Unroll<3>([&](auto) { Unroll<kRowsAtOnce>([&](auto r) { power[r] = MultiplyFractions(power[r], power[r]); }); });
    Unroll<kRowsAtOnce>([&](auto r) { rows[r] = MultiplyFractions(rows[r], slope_ + (power[r] >> 7)); });
  }

 private:
  const Shorts multiplier_, slope_;
};

// A tile's strings of bits, in which two rows take `kPairBits`.
template <typename Codebook, int kPairBits>
class Strings {
 public:
  explicit Strings(const Tile& tile)
      : words_(tile.words()),
        following_(Following(tile).words()),
        prefetch_(tile.stack.tile_words() * kTile * sizeof(uint32_t) + tile.prefetch),
        codebook_(tile.stack.trellis) {}

  // Calls `use(row, values)` for each of the tile's rows, with the values of 2 * kLanes columns from `column` on.
  template <typename Use>
  HARNESS_INLINE void Decode(uint64_t column, Use use) const {
    Shorts halves[kWholeBits + 2];
    LoadHalves(column, halves);
    Unroll<kTile / kRowsAtOnce>([&](auto part) {
      constexpr int kFirst = decltype(part)::value * kRowsAtOnce;
      Rows rows;
      Unroll<kRowsAtOnce>([&](auto r) {
        constexpr int kRow = kFirst + decltype(r)::value, kShift = Start(kRow) - WordStart(kRow);
        rows[r] = Word<WordStart(kRow)>(halves) >> kShift;
        if constexpr (!Codebook::kIgnoresHigherBits && kShift < kSpare) rows[r] &= (1 << Codebook::kWindowBits) - 1;
      });
      codebook_.Evaluate(rows);
      Unroll<kRowsAtOnce>([&](auto r) { use(kFirst + r, Ints(rows[r])); });
    });
  }

 private:
  static constexpr int kWholeBits = kPairBits / 2;
  static constexpr int kSpare = 16 - Codebook::kWindowBits;

  static constexpr int Start(int row) { return row * kPairBits / 2; }

  // Where the 16 bits start that a row's window is taken from. Narrow codes share them, and stored ones are free.
  static constexpr int WordStart(int row) {
    const int start = Start(row);
    if (start % 16 <= kSpare) return start - start % 16;
    return start - WordStart(row - 1) <= kSpare ? WordStart(row - 1) : start;
  }

  template <int kStart>
  HARNESS_INLINE static Shorts Word(const Shorts* halves) {
    constexpr int kHalf = kStart / 16, kShift = kStart % 16;
    if constexpr (kShift == 0) {
      return halves[kHalf];
    } else {
      return halves[kHalf] >> kShift | halves[kHalf + 1] << (16 - kShift);
    }
  }

  static Tile Following(const Tile& tile) {
    const int64_t after = tile.number + 1;
    const bool wraps = after == tile.stack.tiles() || after % kSegmentTiles == 0;
    return {tile.stack, tile.matrix, wraps ? tile.number / kSegmentTiles * kSegmentTiles : after, tile.prefetch};
  }

  // Reads the columns' strings, and the first 16 bits of the following tile's, 16 bits to an element of `halves`.
  HARNESS_INLINE void LoadHalves(uint64_t column, Shorts* halves) const {
    const uint64_t chunk = column / kChunk, first = (chunk * kPairBits + 1) / 2 * kTile;
    const uint64_t lane = column % kChunk / 2;
    Unroll<(kPairBits + 1) / 2>([&](auto i) {
      SendFor(reinterpret_cast<const char*>(words_ + first + i * kTile) + prefetch_);
    });
    Unroll<kWholeBits>([&](auto i) { halves[i] = Load<Shorts>(words_ + first + i * kTile + lane); });
    const Shorts next = Load<Shorts>(following_ + first + lane);
    if constexpr (kPairBits % 2) {
      const Shorts shared = Load<Shorts>(words_ + (chunk / 2 * kPairBits + kWholeBits) * kTile + lane);
      halves[kWholeBits] = (chunk % 2 ? shared >> 8 : shared & 0xFF) | next << 8;
      halves[kWholeBits + 1] = next >> 8;
    } else {
      halves[kWholeBits] = next;
    }
  }

  const uint32_t *words_, *following_;
  const int64_t prefetch_;  // Counted from the following tile, since some of its lines are read with this one.
  const Codebook codebook_;
};

Floats Scale(const Tile& tile, int vector) {
  const Stack& stack = tile.stack;
  if (stack.tile_scales()) return Floats(Splat(int32_t{stack.scales[tile.in_stack()]}) << 16);
  return LoadFloats(stack.scales + tile.in_stack() * kTile + vector * kLanes);
}

// Multiplies `kInputs` input rows from `row` on by each value as it is decoded.
template <typename Decoder, int kInputs>
__attribute__((noinline, flatten)) void MultiplyRows(const Tile& tile, const Activations& x, int64_t row, Totals* out) {
  const Decoder strings(tile);
  const int32_t offset = tile.stack.trellis.offset();
  Totals scales, totals[kInputs] = {};
  for (int v = 0; v < kVectors; ++v) scales[v] = Scale(tile, v);
  for (int64_t first = 0, number = 0; first < x.padded; first += x.run_length, ++number) {
    const int64_t last = std::min(first + x.run_length, x.padded);
    const int16_t* values = x.values(row, first);
    Ints sums[kInputs][kTile];
    Unroll<kInputs>([&](auto i) { Unroll<kTile>([&](auto n) { sums[i][n] = Ints{}; }); });
    for (int64_t column = first; column < last; column += 2 * kLanes) {
      Ints inputs[kInputs];
      Unroll<kInputs>([&](auto i) { inputs[i] = Load<Ints>(values + i * kLongestRun + (column - first)); });
      strings.Decode(column, [&](int n, Ints weights) {
        Unroll<kInputs>([&](auto i) { sums[i][n] = AddPairProducts(sums[i][n], weights, inputs[i]); });
      });
    }
    Unroll<kInputs>([&](auto i) {
      const Run run = x.runs(row + i)[number];
      Unroll<kVectors>([&](auto v) {
        const Ints centred = SumsOfLanes(sums[i] + v * kLanes) - offset * run.sum;
        totals[i][v] = Fma(ToFloats(centred), scales[v] * run.scale, totals[i][v]);
      });
    });
  }
  std::memcpy(out, totals, sizeof(totals));
}

template <typename Decoder>
void MultiplyRow(const Tile& tile, const Activations& x, Totals& out) {
  MultiplyRows<Decoder, 1>(tile, x, 0, &out);
}

template <typename Decoder>
void MultiplyFew(const Tile& tile, const Activations& x, int64_t first, int64_t end, Totals* out) {
  WithConstant<2, kFewInputs>(end - first, [&](auto inputs) {
    MultiplyRows<Decoder, inputs()>(tile, x, first, out + first);
  });
}

template <typename Decoder>
__attribute__((flatten)) void Unpack(const Tile& tile, const Activations& x, Panel& panel) {
  const Decoder strings(tile);
  const uint16_t offset = tile.stack.trellis.offset();
  for (int64_t column = panel.first, run = 0; column < panel.last; column += x.run_length, ++run) {
    for (int v = 0; v < kVectors; ++v) panel.scales[run][v] = Scale(tile, v);
  }
  for (int64_t column = panel.first; column < panel.last; column += 2 * kLanes) {
    Ints rows[kTile];
    strings.Decode(column, [&](int n, Ints weights) { rows[n] = Ints(Shorts(weights) - offset); });
    auto* pairs = panel.pairs + (column - panel.first) / 2;
    Unroll<kVectors>([&](auto v) {
      Transpose(rows + v * kLanes, [&](int pair, Ints weights) { pairs[pair][v] = weights; });
    });
  }
}

template <typename Codebook, int kPairBits>
TileKernels Kernels() {
  using Decoder = Strings<Codebook, kPairBits>;
  TileKernels kernels = {Unpack<Decoder>, MultiplyRow<Decoder>};
  if constexpr (kLanes > 4 && std::is_same_v<Codebook, ByteSum> && kPairBits <= 9) {  // Each is slow to compile.
    kernels.multiply_few = MultiplyFew<Decoder>;
    kernels.few_rows = kFewInputs;
  }
  return kernels;
}

}  // namespace

TileKernels TrellisKernels(const Stack& stack) {
  TileKernels kernels;
  if (stack.trellis.is_byte_sum()) {
    WithConstant<2, 15>(2 * stack.bits + stack.half_bit, [&](auto pair_bits) {
      if constexpr (HasByteSum(pair_bits())) kernels = Kernels<ByteSum, pair_bits()>();
    });
  } else {
    WithConstant<2, 8>(stack.bits, [&](auto bits) { kernels = Kernels<Polynomial, 2 * bits()>(); });
  }
  return kernels;
}

}  // namespace harness::HARNESS_ISA
