// The product with a stack of packed matrices. formats.py describes their layout.
#pragma once

#include <cstdint>

#include "workers.h"

namespace harness {

constexpr int64_t kTile = 16;
constexpr int64_t kChunk = 32;

struct Product {
  const float* x;               // [batch, m, columns]
  const int32_t* index;         // [batch]
  const uint32_t* words;        // [count, tiles, chunks * bits, 16]
  const uint16_t* scales;       // [count, tiles, groups, 16]
  const uint8_t* zeros;         // like `scales`; null if symmetric
  const uint16_t* multipliers;  // [count, padded]; may be null
  float* out;                   // [batch, m, rows]
  int64_t batch, m, count, rows, columns;
  int64_t bits, group, hadamard;

  int64_t tiles() const { return CeilDiv(rows, kTile); }
  int64_t padded() const { return CeilDiv(columns, kChunk) * kChunk; }
  int64_t groups() const { return CeilDiv(padded(), group); }
  bool Selects(int64_t b) const { return index[b] >= 0 && index[b] < count; }

  // `(code << zero_shift()) - zero` is an integer, for a stored zero and for the middle of the codes alike.
  int zero_shift() const { return zeros ? 8 - bits : 1; }
};

namespace portable {
void Multiply(const Product& product, const Workers& workers);
}
namespace avx2 {
void Multiply(const Product& product, const Workers& workers);
}

}  // namespace harness
