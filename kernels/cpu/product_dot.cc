// Tiles of a dense integer grid, with Arm's dot-product extension. Only this file is compiled for it.
//
// As in quads.h, a lane holds four codes of a row, which meet the inputs' low bytes and their high bytes. That takes
// half the multiplications of int16, so it serves any number of input rows.
#include <algorithm>

#include "planes.h"
#include "quads.h"

namespace harness::HARNESS_ISA {
namespace {

constexpr int kQuads = kChunk / 4;
constexpr int kMostRows = 5;  // A row's sums and inputs take 5 of the 32 registers.
constexpr int kLow = 0, kHigh = kChunk / 2;  // Where a chunk's low and high bytes start, among its values.

// `sdot` takes signed bytes, so codes of 8 bits are made smaller by this, and their zeros too.
constexpr int Bias(int bits) { return bits == 8 ? 128 : 0; }

template <int kBits, int kStep>
HARNESS_INLINE int8x16_t SignedQuad(const uint32_t* chunk) {
  return int8x16_t(Quad<kBits, FirstPair(PairDistance(kBits), kStep)>(chunk) ^ uint16_t{Bias(kBits) * 0x0101});
}

// Adds to each lane of `sum` the dot product of its four codes with the four `bytes` for quad `kStep`.
template <int kStep>
HARNESS_INLINE Ints AddQuadProducts(Ints sum, int8x16_t codes, const int16_t* bytes) {
  return vdotq_laneq_s32(sum, codes, Load<int8x16_t>(bytes + kStep / 4 * 8), kStep % 4);
}

// What turns a run's sums into its part of the result.
struct Scaling {
  HARNESS_INLINE Scaling(const Groups& groups, int64_t column, int bias) : shift(groups.zero_shift) {
    Unroll<kVectors>([&](auto v) {
      zeros[v] = groups.Zero(column, v) - (bias << shift);
      scales[v] = groups.Scale(column, v);
    });
  }

  HARNESS_INLINE void Add(Ints sum, Run run, int vector, Totals& totals) const {
    const Ints centred = (sum << shift) - zeros[vector] * run.sum;
    totals[vector] = Fma(ToFloats(centred), scales[vector] * run.scale, totals[vector]);
  }

  const int shift;
  Ints zeros[kVectors];
  Floats scales[kVectors];
};

// The codes go from memory straight into the multiplier.
template <int kBits>
__attribute__((flatten)) void MultiplyRow(const Tile& tile, const Activations& x, Totals& out) {
  const Groups groups(tile);
  const uint32_t* words = tile.words();
  const int16_t* values = x.values(0, 0);
  const Run* run = x.runs(0);
  Totals totals = {};
  for (int64_t first = 0; first < x.padded; first += x.run_length, ++run) {
    groups.Prefetch(first);
    Ints low[kVectors] = {}, high[kVectors] = {};
    for (int64_t column = first; column < std::min(first + x.run_length, x.padded); column += kChunk) {
      const uint32_t* chunk = Chunk<kBits>(words, column, tile.prefetch);
      Unroll<kQuads * kVectors>([&](auto i) {
        constexpr int kStep = decltype(i)::value / kVectors, v = decltype(i)::value % kVectors;
        const int8x16_t codes = SignedQuad<kBits, kStep>(chunk + v * kLanes);
        low[v] = AddQuadProducts<kStep>(low[v], codes, values + column + kLow);
        high[v] = AddQuadProducts<kStep>(high[v], codes, values + column + kHigh);
      });
    }
    const Scaling scaling(groups, first, Bias(kBits));
    Unroll<kVectors>([&](auto v) { scaling.Add(low[v] + (high[v] << 8), *run, v, totals); });
  }
  std::copy_n(totals, kVectors, out);
}

// A run of a tile, unpacked to bytes.
struct UnpackedRun {
  Scaling scaling;
  int64_t number, first, chunks;
  const int8x16_t (*quads)[kVectors];
};

// The high bytes go first, so that the low ones can continue their sums, and more rows fit the registers.
template <int kRows>
__attribute__((noinline, flatten)) void AddRun(const UnpackedRun& run, const Activations& x, int64_t row, Totals* out) {
  Ints sums[kRows][kVectors];
  Unroll<kRows>([&](auto r) { Unroll<kVectors>([&](auto v) { sums[r][v] = Ints{}; }); });
  const auto add = [&](const int16_t* values) {
    int64_t first = 0;
    do {
      const int16_t* bytes = values + first / kQuads * kChunk + first % kQuads * 2;
      Unroll<4 * kVectors>([&](auto i) {
        constexpr int kStep = decltype(i)::value / kVectors, v = decltype(i)::value % kVectors;
        const int8x16_t codes = run.quads[first + kStep][v];
        Unroll<kRows>([&](auto r) { sums[r][v] = AddQuadProducts<kStep>(sums[r][v], codes, bytes + r * kLongestRun); });
      });
    } while ((first += 4) < run.chunks * kQuads);
  };
  add(x.values(row, run.first) + kHigh);
  Unroll<kRows>([&](auto r) { Unroll<kVectors>([&](auto v) { sums[r][v] <<= 8; }); });
  add(x.values(row, run.first) + kLow);
  Unroll<kRows>([&](auto r) {
    const Run inputs = x.runs(row + r)[run.number];
    Unroll<kVectors>([&](auto v) { run.scaling.Add(sums[r][v], inputs, v, out[row + r]); });
  });
}

// Each run is unpacked once, and stays in the L1 cache while the input rows go past.
template <int kBits>
void MultiplyRows(const Tile& tile, const Activations& x, int64_t begin, int64_t end, Totals* out) {
  const Groups groups(tile);
  const uint32_t* words = tile.words();
  std::memset(out + begin, 0, (end - begin) * sizeof(Totals));
  int8x16_t quads[kLongestRun / 4][kVectors];
  for (int64_t first = 0, number = 0; first < x.padded; first += x.run_length, ++number) {
    groups.Prefetch(first);
    const int64_t chunks = std::min(x.run_length, x.padded - first) / kChunk;
    for (int64_t i = 0; i < chunks; ++i) {
      const uint32_t* chunk = Chunk<kBits>(words, first + i * kChunk, tile.prefetch);
      for (int v = 0; v < kVectors; ++v) {
        int8x16_t own[kQuads];  // All are read before any is stored, since a store of bytes might change the chunk.
        Unroll<kQuads>([&](auto step) { own[step] = SignedQuad<kBits, step()>(chunk + v * kLanes); });
        Unroll<kQuads>([&](auto step) { quads[i * kQuads + step][v] = own[step]; });
      }
    }
    const UnpackedRun run{Scaling(groups, first, Bias(kBits)), number, first, chunks, quads};
    for (int64_t row = begin; row < end; row += kMostRows) {
      WithConstant<1, kMostRows>(end - row, [&](auto rows) { AddRun<rows()>(run, x, row, out); });
    }
  }
}

}  // namespace

TileKernels DotProductKernels(int64_t bits) {
  TileKernels kernels;
  WithConstant<2, 8>(bits, [&](auto width) {
    kernels = {nullptr, MultiplyRow<width()>, MultiplyRows<width()>, kTallestBlock};
  });
  return kernels;
}

}  // namespace harness::HARNESS_ISA
