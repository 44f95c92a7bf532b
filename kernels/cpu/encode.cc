// Viterbi's algorithm, with the trellis's states in the vector lanes.
//
// It runs from the last target to its first. A step then takes window `w` from state `w >> bits` to
// state `w % states`, so neighbouring lanes read neighbouring values and share the cost so far. Costs are kept
// for every step, and the way back finds each choice again, which is cheaper than recording all of them.
#include "encode.h"

#include <algorithm>
#include <limits>
#include <vector>

#include "simd.h"

namespace harness::HARNESS_ISA {
namespace {

constexpr float kBarred = std::numeric_limits<float>::infinity();
constexpr int kLineFloats = 16;

HARNESS_INLINE Floats Cheaper(Floats a, Floats b) { return a < b ? a : b; }

HARNESS_INLINE Floats Cost(Floats targets, Floats values, Floats so_far) {
  const Floats miss = targets - values;
  return Fma(miss, miss, so_far);
}

template <int kBits>
class Search {
 public:
  // `costs` has room for the states of every step and two more.
  Search(const float* values, float* costs) : values_(values), costs_(costs) {}

  void Run(const float* targets, int64_t length, int first, int last, int32_t* windows) {
    std::fill_n(ToGo(length), kStates, last < 0 ? 0 : kBarred);
    if (last >= 0) ToGo(length)[last] = 0;
    for (int64_t n = length - 1; n >= 0; --n) Step(targets[n], ToGo(n + 1), ToGo(n));

    int state = first < 0 ? std::min_element(ToGo(0), ToGo(1)) - ToGo(0) : first;
    for (int64_t n = 0; n < length; ++n) {
      windows[n] = BestWindow(targets[n], ToGo(n + 1), state, ToGo(n)[state]);
      state = windows[n] >> kBits;
    }
  }

 private:
  static constexpr int kChoices = 1 << kBits;
  static constexpr int kStates = 1 << (kWindowBits - kBits);
  static constexpr int kVectors = std::min(kStates / kLanes, kBits <= 3 ? 2 : 8);

  float* ToGo(int64_t step) { return costs_ + (step + 1) * kStates; }

  // The costs so far for the vector of windows from `kWindow` on.
  template <int kWindow>
  static HARNESS_INLINE Floats SoFar(const float* before) {
#if defined(HARNESS_BUILDING_AVX512) || defined(HARNESS_BUILDING_AVX2)
    if constexpr (kChoices < kLanes) {  // Vectors share one load of four costs.
      return Pick(before + (kWindow >> kBits & ~3), (LaneNumbers() + kWindow % (4 * kChoices)) >> kBits);
    }
#endif
    return Splat(before[kWindow >> kBits]);
  }

  __attribute__((flatten)) void Step(float target, const float* before, float* after) const {
    const Floats targets = Splat(target);
    const float* const values = values_;
    for (size_t state = 0; state < kStates; state += kVectors * kLanes) {
      // With this many states the costs outgrow the L2 cache, so the next step's lines are fetched early.
      if constexpr (kBits <= 3) {
        for (int i = 0; i < kVectors * kLanes; i += kLineFloats) __builtin_prefetch(after - kStates + state + i, 1);
      }
      const float* const costs = before + (state >> kBits);
      const auto cost = [&](size_t choice, auto v) {
        constexpr int kOffset = decltype(v)::value * kLanes;
        const Floats so_far = SoFar<kOffset>(costs + (choice * kStates >> kBits));
        return Cost(targets, LoadFloats(values + state + choice * kStates + kOffset), so_far);
      };
      Floats best[kVectors];
      Unroll<kVectors>([&](auto v) { best[v] = cost(0, v); });
#pragma GCC unroll 7
      for (size_t choice = 1; choice < kChoices; ++choice) {
        Unroll<kVectors>([&](auto v) { best[v] = Cheaper(best[v], cost(choice, v)); });
      }
      Unroll<kVectors>([&](auto v) { Store(after + state + v * kLanes, best[v]); });
    }
  }

  // The window that gave `state` its cost `least`. The arithmetic is `Step`'s, so only a NaN can fail to match.
  int BestWindow(float target, const float* before, int state, float least) const {
    int window = state;
    for (; window < (kChoices - 1) * kStates; window += kStates) {
      if (Cost(Splat(target), Splat(values_[window]), Splat(before[window >> kBits]))[0] == least) break;
    }
    return window;
  }

  const float* values_;
  float* costs_;
};

}  // namespace

void Encode(const Encoding& e, const Workers& workers) {
  workers.ForRanges(e.batch, e.n << (kWindowBits - 3), [&](int64_t begin, int64_t end) {
    thread_local std::vector<Floats> costs;
    costs.resize(std::max<size_t>(costs.size(), ((e.n + 2) << (kWindowBits - e.bits)) / kLanes));
    WithConstant<2, 8>(e.bits, [&](auto bits) {
      Search<decltype(bits)::value> search(e.values, reinterpret_cast<float*>(costs.data()));
      for (int64_t b = begin; b < end; ++b) {
        int32_t* windows = e.windows + b * e.n;
        search.Run(e.targets + b * e.n, e.lengths[b], e.first[b], e.last[b], windows);
        std::fill(windows + e.lengths[b], windows + e.n, 0);
      }
    });
  });
}

}  // namespace harness::HARNESS_ISA
