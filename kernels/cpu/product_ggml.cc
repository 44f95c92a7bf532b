// One block of a tile at a time is dequantized to floats, which every input row then multiplies. A lane is a row.
#include "product_ggml.h"

#include <algorithm>

#include "simd.h"

namespace harness::HARNESS_ISA {
namespace {

using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
constexpr int kInputsAtOnce = 8;

// Reads the fields of a string of bits, for some of a tile's rows.
struct Fields {
  const uint32_t* words;
  int64_t bits;

  HARNESS_INLINE Ints operator[](int64_t number) const {
    const int64_t word = number * bits >> 5, shift = number * bits & 31;
    Words field = Load<Words>(words + word * kGgmlTile) >> shift;
    if (shift + bits > 32) field |= Load<Words>(words + (word + 1) * kGgmlTile) << (32 - shift);
    return Ints(field) & ((1 << bits) - 1);
  }
};

HARNESS_INLINE Floats LoadHalves(const uint16_t* from) {
  const Ints bits = Widen(from), size = bits & 0x7FFF;
  const Floats value = size < 0x400 ? ToFloats(size) * 0x1p-24f : Floats((size << 13) + (112 << 23));
  return bits > 0x7FFF ? -value : value;
}

// Each lane takes the `T` at its offset into the table.
template <typename T>
HARNESS_INLINE Ints Gather(const int8_t* table, Ints offsets) {
  Ints values{};
  Unroll<kLanes>([&](auto lane) { values[int{lane}] = Load<T>(table + offsets[int{lane}]); });
  return values;
}

HARNESS_INLINE void DequantizePoint(const GgmlProduct& p, Ints code, Floats scale, Floats* weights) {
  const GgmlType& t = p.type;
  const int32_t bits = t.point_bits, mask = (1 << bits) - 1, size = t.point_size;
  const Ints first = (code & mask) * size, second = size == 4 ? (code >> bits & mask) * 4 : first + 4;
  const Ints fours[2] = {Gather<int32_t>(p.table, first), Gather<int32_t>(p.table, second)};
  Ints signs = code >> (size == 4 ? 2 * bits : bits);
  if (t.even_signs) {
    Ints parity = signs ^ signs >> 4;
    parity ^= parity >> 2;
    signs |= ((parity ^ parity >> 1) & 1) << 7;
  }
  Unroll<8>([&](auto j) {
    const Floats weight = ToFloats(fours[j / 4] >> (j % 4 * 8) & 0xFF) * scale;
    weights[j] = Floats(Words(weight) ^ Words(signs >> int{j}) << 31);
  });
}

void DequantizeBlock(const GgmlProduct& p, const uint32_t* words, const uint16_t* scales, Floats* weights) {
  const GgmlType t = p.type;
  const Fields codes{words, t.code_bits}, multiples{words + t.code_words() * kGgmlTile, t.multiple_bits};
  const Fields minimums{multiples.words + t.multiple_words() * kGgmlTile, t.multiple_bits};
  const Floats block_scale = LoadHalves(scales);
  const Floats minimum_scale = t.has_minimums ? LoadHalves(scales + kGgmlTile) : Floats{};
  for (int64_t first = 0, group = 0; first < t.block; first += t.group, ++group) {
    const Ints multiple = (t.multiple_bits ? multiples[group] : Ints{}) + static_cast<int32_t>(t.lowest_multiple);
    const Floats scale = block_scale * (ToFloats(multiple) + p.offset) * p.step;
    const Floats depth = t.has_minimums ? minimum_scale * ToFloats(minimums[group]) : Floats{};
    const int64_t end = first + t.group;
    if (t.point_bits) {
      for (int64_t k = first; k < end; k += 8) DequantizePoint(p, codes[k / 8], scale, weights + k);
    } else if (p.table) {
      for (int64_t k = first; k < end; ++k) weights[k] = ToFloats(Gather<int8_t>(p.table, codes[k])) * scale;
    } else {
      const int32_t lowest = t.lowest;
      for (int64_t k = first; k < end; ++k) weights[k] = ToFloats(codes[k] + lowest) * scale - depth;
    }
  }
}

// Adds a block's products with `kInputs` rows of `x`. With few rows, a sum is split, to keep several under way.
template <int kInputs>
void AddProducts(const Floats* weights, int64_t block, const float* x, int64_t columns, float* y, int64_t rows) {
  constexpr int kParts = kInputs == 1 ? 4 : 1;
  Floats sums[kInputs][kParts] = {};
  for (int64_t k = 0; k < block; k += kParts) {
    Unroll<kInputs * kParts>([&](auto n) {
      constexpr int i = n / kParts, part = n % kParts;
      sums[i][part] = Fma(weights[k + part], Splat(x[i * columns + k + part]), sums[i][part]);
    });
  }
  Unroll<kInputs>([&](auto i) {
    Floats total = LoadFloats(y + i * rows);
    Unroll<kParts>([&](auto part) { total += sums[i][part]; });
    Store(y + i * rows, total);
  });
}

void MultiplyTile(const GgmlProduct& p, int64_t entry, int64_t tile) {
  const GgmlType& t = p.type;
  const int64_t columns = p.blocks * t.block, rows = p.tiles * kGgmlTile, matrix = p.index[entry];
  float* const outputs = p.y + entry * p.m * rows + tile * kGgmlTile;
  for (int64_t i = 0; i < p.m; ++i) std::fill_n(outputs + i * rows, kGgmlTile, 0.0f);
  if (matrix < 0 || matrix >= p.count) return;
  const int64_t block_words = t.words() * kGgmlTile, block_scales = (1 + t.has_minimums) * kGgmlTile;
  Floats weights[kLargestGgmlBlock];
  for (int64_t block = 0, at = (matrix * p.tiles + tile) * p.blocks; block < p.blocks; ++block, ++at) {
    const float* x = p.x + entry * p.m * columns + block * t.block;
    for (int lane = 0; lane < kGgmlTile; lane += kLanes) {
      DequantizeBlock(p, p.words + at * block_words + lane, p.scales + at * block_scales + lane, weights);
      int64_t i = 0;
      for (; i + kInputsAtOnce <= p.m; i += kInputsAtOnce) {
        AddProducts<kInputsAtOnce>(weights, t.block, x + i * columns, columns, outputs + i * rows + lane, rows);
      }
      for (; i < p.m; ++i) AddProducts<1>(weights, t.block, x + i * columns, columns, outputs + i * rows + lane, rows);
    }
  }
}

}  // namespace

void MultiplyGgml(const GgmlProduct& p, const Workers& workers) {
  workers.ForRanges(p.batch * p.tiles, p.blocks * p.type.block * (8 + p.m), [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) MultiplyTile(p, item / p.tiles, item % p.tiles);
  });
}

}  // namespace harness::HARNESS_ISA
