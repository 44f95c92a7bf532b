// Sixteen rows of one matrix, and what each kind of format does with them.
#pragma once

#include "panel.h"

namespace harness::HARNESS_ISA {

struct Tile {
  const Stack& stack;
  int64_t matrix, number;
  int64_t prefetch;  // How many bytes ahead.

  int64_t in_stack() const { return matrix * stack.tiles() + number; }
  const uint32_t* words() const { return stack.words + in_stack() * stack.tile_words() * kTile; }
};

struct TileKernels {
  // Fills the panel from its `first` column to its `last`.
  void (*unpack)(const Tile& tile, const Activations& x, Panel& panel);
  // Multiplies a single input row without a panel. May be null.
  void (*multiply_row)(const Tile& tile, const Activations& x, Totals& out);
  // Multiplies input rows `first` to `end` without a panel. May be null.
  void (*multiply_few)(const Tile& tile, const Activations& x, int64_t first, int64_t end, Totals* out) = nullptr;
  int64_t few_rows = 0;  // The most input rows for which `multiply_few` is quicker than a panel.
};

TileKernels GridKernels(int64_t bits, bool bytes);
TileKernels DotProductKernels(int64_t bits);  // For a grid, with Arm's dot-product extension.
TileKernels TrellisKernels(const Stack& stack);
TileKernels MappedKernels();  // For a table, 2:4 or both.

// The chunk that holds `column`. The one `prefetch` bytes further on is prefetched.
template <int kBits>
HARNESS_INLINE const uint32_t* Chunk(const uint32_t* words, uint64_t column, int64_t prefetch) {
  const uint32_t* chunk = words + column / kChunk * kBits * kTile;
  Unroll<kBits>([&](auto line) { SendFor(reinterpret_cast<const char*>(chunk + line * kTile) + prefetch); });
  return chunk;
}

}  // namespace harness::HARNESS_ISA
