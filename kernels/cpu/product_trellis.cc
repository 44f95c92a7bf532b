// Tiles of a trellis. trellis.py defines the values. Until they are transposed, a lane is a pair of columns.
#include <algorithm>

#include "tile.h"

namespace harness::HARNESS_ISA {
namespace {

constexpr int kWindowBits = 12;
constexpr int64_t kSegmentTiles = 16;
constexpr int kRowsAtOnce = 4;  // A value is a chain of five multiplications, so several have to be under way.

template <int kBits>
class Strings {
 public:
  explicit Strings(const Tile& tile)
      : words_(tile.words()),
        following_(Following(tile).words()),
        prefetch_(tile.stack.chunks() * kBits * kTile * sizeof(uint32_t) + tile.prefetch),
        multiplier_(Shorts{} + static_cast<uint16_t>(tile.stack.trellis_multiplier << (16 - kWindowBits))),
        slope_(Shorts{} + static_cast<uint16_t>(tile.stack.trellis_slope)) {}

  // Calls `use(row, values)` for each of the tile's rows, with the values of 2 * kLanes columns from `column` on.
  template <typename Use>
  HARNESS_INLINE void Decode(uint64_t column, Use use) const {
    const int64_t lane = column % kChunk / 2;
    const uint32_t* own = Chunk<kBits>(words_, column, prefetch_) + lane;
    const uint32_t* next = following_ + column / kChunk * kBits * kTile + lane;
    Unroll<kTile / kRowsAtOnce>([&](auto part) {
      constexpr int kFirst = decltype(part)::value * kRowsAtOnce;
      Shorts u[kRowsAtOnce], power[kRowsAtOnce];
      Unroll<kRowsAtOnce>([&](auto r) {
        power[r] = u[r] = Window<(kFirst + decltype(r)::value) * kBits>(own, next) * multiplier_ | 8;
      });
      Unroll<3>([&](auto) { Unroll<kRowsAtOnce>([&](auto r) { power[r] = MultiplyFractions(power[r], power[r]); }); });
      Unroll<kRowsAtOnce>([&](auto r) { use(kFirst + r, Ints(MultiplyFractions(u[r], slope_ + (power[r] >> 7)))); });
    });
  }

 private:
  static Tile Following(const Tile& tile) {
    const int64_t after = tile.number + 1;
    const bool wraps = after == tile.stack.tiles() || after % kSegmentTiles == 0;
    return {tile.stack, tile.matrix, wraps ? tile.number / kSegmentTiles * kSegmentTiles : after, tile.prefetch};
  }

  // The window that starts at bit `kStart`, under other bits that the multiplication pushes out.
  template <int kStart>
  HARNESS_INLINE static Shorts Window(const uint32_t* own, const uint32_t* next) {
    constexpr int kHalf = kStart / 16, kShift = kStart % 16, kSpare = 16 - kWindowBits;
    if constexpr (kShift <= kSpare) {
      return Load<Shorts>(own + kHalf * kTile) >> kShift;
    } else if constexpr (kShift > 8 && kShift <= 8 + kSpare) {
      return Window<kHalf * 16 + 8>(own, next) >> (kShift - 8);  // Narrow codes share that one.
    } else {
      const uint32_t* high = kHalf + 1 < kBits ? own + (kHalf + 1) * kTile : next;
      return Load<Shorts>(own + kHalf * kTile) >> kShift | Load<Shorts>(high) << (16 - kShift);
    }
  }

  const uint32_t *words_, *following_;
  const int64_t prefetch_;  // Counted from the following tile, since some of its lines are read with this one.
  const Shorts multiplier_, slope_;
};

Floats Scale(const Tile& tile, int vector) {
  const Stack& stack = tile.stack;
  if (stack.tile_scales()) return Floats(Splat(int32_t{stack.scales[tile.in_stack()]}) << 16);
  return LoadFloats(stack.scales + tile.in_stack() * kTile + vector * kLanes);
}

template <int kBits>
__attribute__((flatten)) void MultiplyRow(const Tile& tile, const Activations& x, Totals& out) {
  const Strings<kBits> strings(tile);
  const Run* run = x.runs(0);
  Totals totals = {};
  for (int64_t first = 0; first < x.padded; first += x.run_length, ++run) {
    const int64_t last = std::min(first + x.run_length, x.padded);
    const int16_t* values = x.values(0, first);
    Ints sums[kTile];
    Unroll<kTile>([&](auto n) { sums[n] = Ints{}; });
    for (int64_t column = first; column < last; column += 2 * kLanes) {
      const Ints inputs = Load<Ints>(values + (column - first));
      strings.Decode(column, [&](int n, Ints weights) { sums[n] = AddPairProducts(sums[n], weights, inputs); });
    }
    Unroll<kVectors>([&](auto v) {
      totals[v] = Fma(ToFloats(SumsOfLanes(sums + v * kLanes)), Scale(tile, v) * run->scale, totals[v]);
    });
  }
  std::copy_n(totals, kVectors, out);
}

template <int kBits>
__attribute__((flatten)) void Unpack(const Tile& tile, const Activations& x, Panel& panel) {
  const Strings<kBits> strings(tile);
  for (int64_t column = panel.first, run = 0; column < panel.last; column += x.run_length, ++run) {
    for (int v = 0; v < kVectors; ++v) panel.scales[run][v] = Scale(tile, v);
  }
  for (int64_t column = panel.first; column < panel.last; column += 2 * kLanes) {
    Ints rows[kTile];
    strings.Decode(column, [&](int n, Ints weights) { rows[n] = weights; });
    auto* pairs = panel.pairs + (column - panel.first) / 2;
    Unroll<kVectors>([&](auto v) {
      Transpose(rows + v * kLanes, [&](int pair, Ints weights) { pairs[pair][v] = weights; });
    });
  }
}

}  // namespace

TileKernels TrellisKernels(int64_t bits) {
  TileKernels kernels;
  WithConstant<2, 8>(bits, [&](auto width) { kernels = {Unpack<width()>, MultiplyRow<width()>}; });
  return kernels;
}

}  // namespace harness::HARNESS_ISA
