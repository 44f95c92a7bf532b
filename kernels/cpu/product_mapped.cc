// Tiles whose codes are mapped: to values by a table, to columns by 2:4 positions, or both.
#include "planes.h"
#include "table.h"

namespace harness::HARNESS_ISA {
namespace {

using ChunkOfPairs = Ints[kPairs][kVectors];

template <int kBits>
__attribute__((noinline, flatten)) void ReadCodes(const uint32_t* chunk, Ints (*pairs)[kVectors]) {
  for (int v = 0; v < kVectors; ++v) {
    Unroll<kPairs>([&](auto pair) { pairs[pair][v] = Ints(Codes<kBits, decltype(pair)::value>(chunk + v * kLanes)); });
  }
}

// The values of the stored chunk that starts at `column`. Each of its codes spans `span` columns.
template <int kBits>
void ReadValues(const Tile& tile, const Groups& groups, int64_t column, int64_t span, Ints (*pairs)[kVectors]) {
  const Stack& stack = tile.stack;
  ReadCodes<kBits>(Chunk<kBits>(tile.words(), column / span, tile.prefetch), pairs);
  if (stack.levels) {
    const Table<1 << kBits> table(stack.levels + (tile.matrix << kBits));
    for (int pair = 0; pair < kPairs; ++pair) {
      for (Ints& codes : pairs[pair]) codes = Ints(table[Shorts(codes)]);
    }
    return;
  }
  const uint16_t step = 1 << groups.zero_shift;
  for (int pair = 0; pair < kPairs && column < stack.padded(); ++pair, column += 2 * span) {
    for (int v = 0; v < kVectors; ++v) pairs[pair][v] = Ints(Shorts(pairs[pair][v]) * step - groups.Zeros(column, v));
  }
}

HARNESS_INLINE Shorts LowHalves(Ints pairs) { return Shorts((pairs & 0xFFFF) | pairs << 16); }
HARNESS_INLINE Shorts HighHalves(Ints pairs) { return LowHalves(pairs >> 16); }

// Columns `first` and `first + 1` of the four among which two values are kept.
HARNESS_INLINE Ints Place(Ints kept, Ints positions, int first) {
  const Shorts columns = Shorts(Splat(first | (first + 1) << 16));
  const Shorts low = LowHalves(positions) == columns ? LowHalves(kept) : Shorts{};
  return Ints(HighHalves(positions) == columns ? HighHalves(kept) : low);
}

template <int kBits>
void UnpackDense(const Tile& tile, const Groups& groups, Panel& panel) {
  for (int64_t column = panel.first; column < panel.last; column += kChunk) {
    ReadValues<kBits>(tile, groups, column, 1, panel.pairs + (column - panel.first) / 2);
  }
}

template <int kBits>
void UnpackSparse(const Tile& tile, const Groups& groups, Panel& panel) {
  static_assert(kLongestRun % (2 * kChunk) == 0, "The padding of the last stored chunk has to fit the panel.");
  const uint32_t* words = tile.stack.positions + tile.in_stack() * tile.stack.chunks() * 2 * kTile;
  for (int64_t column = panel.first; column < panel.last; column += 2 * kChunk) {
    ChunkOfPairs kept, positions;
    ReadValues<kBits>(tile, groups, column, 2, kept);
    ReadCodes<2>(Chunk<2>(words, column / 2, tile.prefetch), positions);
    auto* pairs = panel.pairs + (column - panel.first) / 2;
    for (int four = 0; four < kPairs; ++four) {
      for (int v = 0; v < kVectors; ++v) {
        pairs[2 * four][v] = Place(kept[four][v], positions[four][v], 0);
        pairs[2 * four + 1][v] = Place(kept[four][v], positions[four][v], 2);
      }
    }
  }
}

void Unpack(const Tile& tile, const Activations& x, Panel& panel) {
  const Groups groups(tile);
  groups.UnpackScales(x.run_length, panel);
  WithConstant<2, 8>(tile.stack.bits, [&](auto bits) {
    tile.stack.positions ? UnpackSparse<bits()>(tile, groups, panel) : UnpackDense<bits()>(tile, groups, panel);
  });
}

}  // namespace

TileKernels MappedKernels() { return {Unpack, nullptr}; }

}  // namespace harness::HARNESS_ISA
