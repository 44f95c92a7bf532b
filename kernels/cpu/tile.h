// Sixteen rows of one matrix, and what each kind of format does with them.
#pragma once

#include "panel.h"

namespace harness::HARNESS_ISA {

struct Tile {
  const Product& product;
  int64_t matrix, number;

  int64_t in_stack() const { return matrix * product.tiles() + number; }
  const uint32_t* words() const { return product.words + in_stack() * product.chunks() * product.bits * kTile; }
};

struct TileKernels {
  // Fills the panel from its `first` column to its `last`.
  void (*unpack)(const Tile& tile, const Activations& x, Panel& panel);
  // One input row without a panel. May be null.
  void (*multiply_row)(const Tile& tile, const Activations& x, int64_t row, Totals& out);
};

TileKernels GridKernels(int64_t bits);
TileKernels TrellisKernels(int64_t bits);
TileKernels MappedKernels();  // For a table, 2:4 or both.

// The chunk that holds `column`. Those a little further on are prefetched.
template <int kBits>
HARNESS_INLINE const uint32_t* Chunk(const uint32_t* words, uint64_t column) {
  constexpr int64_t kPrefetchWords = 512;
  const uint32_t* chunk = words + column / kChunk * kBits * kTile;
  for (int line = 0; line < kBits; ++line) __builtin_prefetch(chunk + kPrefetchWords + line * kTile);
  return chunk;
}

}  // namespace harness::HARNESS_ISA
