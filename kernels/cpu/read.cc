#include "read.h"

#include "simd.h"

namespace harness::HARNESS_ISA {

uint32_t SumWords(const uint32_t* words, int64_t units, int64_t streams, int64_t prefetch) {
  using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
  constexpr int kLine = 16;
  Words sum{};
  WithConstant<1, 2>(streams, [&](auto count) {
    const int64_t length = units * kReadUnit / count;
    for (const uint32_t* at = words; at < words + length; at += kLine) {
      Unroll<decltype(count)::value>([&](auto stream) {
        const uint32_t* line = at + stream * length;
        if (prefetch) SendFor(reinterpret_cast<const char*>(line) + prefetch);
        Unroll<kLine / kLanes>([&](auto v) { sum += Load<Words>(line + v * kLanes); });
      });
    }
  });
  return SumOfLanes(sum);
}

}  // namespace harness::HARNESS_ISA
