// The product with a stack of packed matrices. formats.py describes their layout.
#pragma once

#include <cstdint>

#include "workers.h"

namespace harness {

constexpr int64_t kTile = 16;
constexpr int64_t kChunk = 32;

// The arrays that a format lacks are null.
struct Product {
  const float* x;                   // [batch, m, columns]
  const int32_t* index;             // [batch]
  const uint32_t* words;            // [count, tiles, chunks * bits, 16]
  const uint16_t* scales;           // [count, tiles, groups, 16], or [count, tiles, 1, 1] with tile scales
  const uint8_t* zeros;             // like `scales`
  const uint16_t* multipliers;      // [count, padded]
  const int16_t* levels;            // [count, 2 ** bits]
  const uint32_t* positions;        // [count, tiles, chunks * 2, 16]
  const uint16_t* row_multipliers;  // [count, tiles * 16]
  float* out;                       // [batch, m, rows]
  int64_t batch, m, count, rows, columns;
  int64_t bits, group, hadamard, row_hadamard;
  int64_t trellis_multiplier, trellis_slope;  // Zero for other codes.

  bool trellis() const { return trellis_multiplier != 0; }
  bool tile_scales() const { return trellis() && row_multipliers; }
  int64_t tiles() const { return CeilDiv(rows, kTile); }
  int64_t padded() const { return CeilDiv(columns, kChunk) * kChunk; }
  int64_t chunks() const { return CeilDiv(positions ? padded() / 2 : padded(), kChunk); }
  int64_t groups() const { return CeilDiv(padded(), group); }
  bool Selects(int64_t b) const { return index[b] >= 0 && index[b] < count; }

  // `(code << zero_shift()) - zero` is an integer, for a stored zero and for the middle of the codes alike.
  // The values of a table or a trellis are integers as they are.
  int zero_shift() const { return levels || trellis() ? 0 : zeros ? 8 - bits : 1; }
};

namespace portable {
void Multiply(const Product& product, const Workers& workers);
}
namespace avx2 {
void Multiply(const Product& product, const Workers& workers);
}
namespace avx512 {
void Multiply(const Product& product, const Workers& workers);
}

}  // namespace harness
