// Matmuls of small dense matrices, summed in an order that the shapes fix.
#pragma once

#include <algorithm>

#include "attend.h"
#include "companding.h"
#include "simd.h"

namespace harness::HARNESS_ISA {

constexpr int kVectors = kPage / kLanes;
constexpr int kRegisterRows = 6;
constexpr int64_t kCacheLine = 64;
constexpr int64_t kCodesAhead = 4096;  // How far a cache is prefetched.

constexpr int64_t Padded(int64_t columns) { return CeilDiv(columns, kPage) * kPage; }

HARNESS_INLINE void Assign(float& to, float value) { to = value; }
HARNESS_INLINE void Assign(float& to, uint16_t value) { to = BitCast<float>(uint32_t{value} << 16); }

HARNESS_INLINE void Assign(uint16_t& to, float value) {
  const uint32_t bits = BitCast<uint32_t>(value);
  to = value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // To nearest, ties to even.
}

template <typename T>
struct Strided {
  T* data;
  int64_t stride;
  T* operator[](int64_t row) const { return data + row * stride; }
  Strided From(int64_t row) const { return {(*this)[row], stride}; }
};

// Blocks of 16 columns, `step` values apart.
template <typename T>
struct Blocks {
  Strided<const T> first;
  int64_t step;
};

template <int kRows, int kBlocks, bool kAccumulate, typename T>
__attribute__((noinline, flatten)) void MultiplyBlock(Strided<float> a, Blocks<T> b, int64_t depth, Strided<float> c) {
  constexpr int kWidth = kBlocks * kVectors;
  Floats sums[kRows][kWidth];
  Unroll<kRows>([&](auto r) {
    Unroll<kWidth>([&](auto v) { sums[r][v] = kAccumulate ? LoadFloats(c[r] + v * kLanes) : Floats{}; });
  });
  int64_t i = 0;
  do {
    Floats right[kWidth];
    if constexpr (std::is_same_v<T, int16_t>) {  // A 16-bit cache, which few queries read straight from memory.
      Unroll<kBlocks>([&](auto block) { SendFor(b.first[i] + block * b.step + kCodesAhead); });
    }
    Unroll<kWidth>([&](auto v) { right[v] = LoadFloats(b.first[i] + v / kVectors * b.step + v % kVectors * kLanes); });
    Unroll<kRows>([&](auto r) {
      const Floats left = Splat(a[r][i]);
      Unroll<kWidth>([&](auto v) { sums[r][v] = Fma(left, right[v], sums[r][v]); });
    });
  } while (++i < depth);
  Unroll<kRows>([&](auto r) { Unroll<kWidth>([&](auto v) { Store(c[r] + v * kLanes, sums[r][v]); }); });
}

// c[rows, 16 * blocks] is set to, or increased by, a[rows, depth] @ b[depth, 16 * blocks].
template <bool kAccumulate, typename T>
void Multiply(Strided<float> a, Blocks<T> b, int64_t blocks, int64_t rows, int64_t depth, Strided<float> c) {
  for (int64_t r = 0; r < rows; r += kRegisterRows) {
    WithConstant<1, kRegisterRows>(std::min<int64_t>(rows - r, kRegisterRows), [&](auto height) {
      constexpr int kRows = decltype(height)::value;
      constexpr int kMost = kLanes == 16 ? 4 : (kLanes == 8 || kIsNeon) && kRows <= 2 ? 2 : 1;
      for (int64_t i = 0; i < blocks; i += kMost) {
        const Blocks<T> own{{b.first.data + i * b.step, b.first.stride}, b.step};
        const Strided<float> out{c[r] + i * kPage, c.stride};
        WithConstant<1, kMost>(blocks - i, [&](auto width) {
          MultiplyBlock<kRows, decltype(width)::value, kAccumulate>(a.From(r), own, depth, out);
        });
      }
    });
  }
}

// c[rows, Padded(columns)] is increased by a[rows, depth] @ b[depth, columns], whose rows lie `stride` apart.
template <typename T>
void AddProduct(Strided<float> a, const T* b, int64_t stride, int64_t rows, int64_t depth, int64_t columns,
                Strided<float> c) {
  Multiply<true, T>(a, {{b, stride}, kPage}, columns / kPage, rows, depth, c);
  constexpr int64_t kDepth = 64;
  const int64_t whole = columns / kPage * kPage;
  for (int64_t at = 0; at < depth && whole < columns; at += kDepth) {
    T rest[kDepth * kPage] = {};  // Whole vectors of the last columns would reach past the end of `b`.
    const int64_t length = std::min(kDepth, depth - at);
    for (int64_t i = 0; i < length; ++i) std::copy_n(b + (at + i) * stride + whole, columns - whole, rest + i * kPage);
    Multiply<true, T>({a.data + at, a.stride}, {{rest, kPage}, 0}, 1, rows, length, {c.data + whole, c.stride});
  }
}

}  // namespace harness::HARNESS_ISA
