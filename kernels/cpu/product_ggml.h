// The matmul with matrices in ggml's block types. ggml.py describes them.
#pragma once

#include <cstdint>

#include "workers.h"

namespace harness {

constexpr int kGgmlTile = 16;
constexpr int kLargestGgmlBlock = 256;

// The fields of a `BlockType`.
struct GgmlType {
  int64_t block, group, code_bits, multiple_bits, lowest_multiple, has_minimums;
  int64_t lowest;      // Without a table.
  int64_t point_bits;  // 0 without a lattice.
  int64_t point_size, even_signs;

  int64_t unit() const { return point_bits ? 8 : 1; }
  int64_t code_words() const { return CeilDiv(block / unit() * code_bits, 32); }
  int64_t multiple_words() const { return CeilDiv(block / group * multiple_bits, 32); }
  int64_t words() const { return code_words() + (1 + has_minimums) * multiple_words(); }
};

struct GgmlProduct {
  GgmlType type;
  float offset, step;
  const int8_t* table;     // The lattice's points, or each code's value. Null if the values are consecutive.
  const float* x;          // [batch, m, blocks * block]
  const int32_t* index;    // [batch]
  const uint32_t* words;   // [count, tiles, blocks * words, 16]
  const uint16_t* scales;  // float16 [count, tiles, blocks * (1 + has_minimums), 16]
  float* y;                // [batch, m, tiles * 16]
  int64_t batch, m, count, tiles, blocks;
};

HARNESS_FOR_EACH_BUILD(void MultiplyGgml(const GgmlProduct& product, const Workers& workers))

}  // namespace harness
