#include "panel.h"

#include <algorithm>

namespace harness::HARNESS_ISA {
namespace {

template <int kRows>
__attribute__((noinline, flatten)) void MultiplyRows(const Panel& panel, const Activations& x, int64_t row,
                                                     int64_t first_run, Totals* totals) {
  const int64_t width = panel.last - panel.first;
  for (int64_t column = 0, run = 0; column < width; ++run) {
    const int64_t end = std::min(column + x.run_length, width);
    Ints sums[kRows][kVectors] = {};
    const int16_t* values = x.values(row, panel.first + column);
    const auto* pairs = panel.pairs + column / 2;
    do {
      Unroll<kRows>([&](auto r) {
        const int16_t* inputs = values + r * kLongestRun;
        Unroll<kVectors>([&](auto v) { sums[r][v] = AddPairProducts(sums[r][v], (*pairs)[v], inputs); });
      });
      ++pairs;
      values += 2;
    } while ((column += 2) < end);
    Unroll<kRows>([&](auto r) {
      const float scale = x.runs(row + r)[first_run + run].scale;
      Unroll<kVectors>([&](auto v) {
        Store(&totals[r][v], Fma(ToFloats(sums[r][v]), panel.scales[run][v] * scale, totals[r][v]));
      });
    });
  }
}

}  // namespace

void MultiplyPanel(const Panel& panel, const Activations& x, int64_t row, int64_t rows, Totals* totals) {
  const int64_t first_run = panel.first / x.run_length;
  for (int64_t r = 0; r < rows; r += kRegisterRows) {
    WithConstant<1, kRegisterRows>(std::min<int64_t>(rows - r, kRegisterRows), [&](auto height) {
      MultiplyRows<decltype(height)::value>(panel, x, row + r, first_run, totals + r);
    });
  }
}

}  // namespace harness::HARNESS_ISA
