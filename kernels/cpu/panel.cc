#include "panel.h"

#include <algorithm>

namespace harness::HARNESS_ISA {
namespace {

constexpr int kLineValues = 32;

template <int kTiles, int kRows>
__attribute__((noinline, flatten)) void MultiplyRows(const Panel* panels, const Activations& x, int64_t row,
                                                     int64_t first_run, Totals* totals) {
  constexpr int kWidth = kTiles * kVectors;
  const int64_t width = panels->last - panels->first;
  for (int64_t column = 0, run = 0; column < width; ++run) {
    const int64_t end = std::min(column + x.run_length, width);
    Ints sums[kRows][kWidth];
    Unroll<kRows>([&](auto r) { Unroll<kWidth>([&](auto v) { sums[r][v] = Ints{}; }); });
    const int16_t* values = x.values(row, panels->first + column);
    // Prefetches the next rows' values, a line at each step. They are too far apart for the CPU to foresee.
    const int16_t* ahead = x.values(row + kRows, panels->first + column / kLongestRun * kLongestRun) +
                           column % kLongestRun / 2 * kLineValues;
    int64_t pair = column / 2;
    do {
      Ints weights[kWidth];
      Unroll<kWidth>([&](auto v) { weights[v] = panels[v / kVectors].pairs[pair][v % kVectors]; });
      SendFor(ahead);
      Unroll<kRows>([&](auto r) {
        const int16_t* inputs = values + r * kLongestRun;
        if constexpr (kWidth == 1 || kIsNeon) {
          Unroll<kWidth>([&](auto v) { sums[r][v] = AddPairProducts(sums[r][v], weights[v], inputs); });
        } else {
          const Ints both = Splat(Load<int32_t>(inputs));
          Unroll<kWidth>([&](auto v) { sums[r][v] = AddPairProducts(sums[r][v], weights[v], both); });
        }
      });
      values += 2;
      ahead += kLineValues;
    } while (2 * ++pair < end);
    column = end;
    Unroll<kRows>([&](auto r) {
      const float scale = x.runs(row + r)[first_run + run].scale;
      Unroll<kWidth>([&](auto v) {
        Floats& total = totals[r * kTiles + v / kVectors][v % kVectors];
        Store(&total, Fma(ToFloats(sums[r][v]), panels[v / kVectors].scales[run][v % kVectors] * scale, total));
      });
    });
  }
}

}  // namespace

void MultiplyPanels(const Panel* panels, int64_t tiles, const Activations& x, int64_t rows, int64_t unroll,
                    Totals* totals) {
  const int64_t first_run = panels->first / x.run_length;
  WithConstant<1, kMostTiles>(tiles, [&](auto width) {
    constexpr int kTiles = decltype(width)::value;
    // Steps of nearly one height: a last one of a row or two would wait for its sums.
    const int64_t steps = CeilDiv(rows, unroll), least = rows / steps, taller = rows % steps;
    for (int64_t step = 0, r = 0; step < steps; r += least + (step++ < taller)) {
      WithConstant<1, RegisterRows(kLanes, kTiles)>(least + (step < taller), [&](auto height) {
        MultiplyRows<kTiles, decltype(height)::value>(panels, x, r, first_run, totals + r * kTiles);
      });
    }
  });
}

}  // namespace harness::HARNESS_ISA
