// Viterbi's algorithm, with the trellis's states in the vector lanes.
//
// It runs from the last target to its first. A step then takes window `w` from state `w >> bits` to
// state `w % states`, so neighbouring lanes read neighbouring values and share the cost so far. Costs are kept
// for every step, and the way back finds each choice again, which is cheaper than recording all of them.
#include "encode.h"

#include <algorithm>
#include <vector>

#include "simd.h"

namespace harness::HARNESS_ISA {
namespace {

constexpr float kBarred = 1e30f;

template <int kBits>
class Search {
 public:
  // `costs` has room for the states of every step and one more.
  Search(const float* values, float* costs) : values_(values), costs_(costs) {}

  void Run(const float* targets, int64_t length, int first, int last, int32_t* windows) {
    std::fill_n(ToGo(length), kStates, last < 0 ? 0 : kBarred);
    if (last >= 0) ToGo(length)[last] = 0;
    for (int64_t n = length - 1; n >= 0; --n) Step(targets[n], ToGo(n + 1), ToGo(n));

    int state = first < 0 ? std::min_element(ToGo(0), ToGo(1)) - ToGo(0) : first;
    for (int64_t n = 0; n < length; ++n) {
      windows[n] = BestWindow(targets[n], ToGo(n + 1), state);
      state = windows[n] >> kBits;
    }
  }

 private:
  static constexpr int kChoices = 1 << kBits;
  static constexpr int kStates = 1 << (kWindowBits - kBits);
  static constexpr int kVectors = std::min(kStates / kLanes, 8);

  float* ToGo(int64_t step) { return costs_ + step * kStates; }

  // The costs so far for the windows from `window` on.
  static HARNESS_INLINE Floats SoFar(const float* before, int window) {
    const Floats first = Splat(before[window >> kBits]);
    if constexpr (kChoices >= kLanes) return first;
    return LaneNumbers() < kChoices ? first : Splat(before[(window >> kBits) + 1]);
  }

  __attribute__((flatten)) void Step(float target, const float* before, float* after) const {
    const Floats targets = Splat(target);
    for (int state = 0; state < kStates; state += kVectors * kLanes) {
      Floats best[kVectors];
      std::fill_n(best, kVectors, Splat(2 * kBarred));
      for (int window = state; window < kChoices * kStates; window += kStates) {
        const float *values = values_ + window, *costs = before + (window >> kBits);
        Unroll<kVectors>([&](auto v) {
          const Floats miss = targets - LoadFloats(values + v * kLanes);
          const Floats cost = Fma(miss, miss, SoFar(costs, v * kLanes));
          best[v] = best[v] < cost ? best[v] : cost;
        });
      }
      Unroll<kVectors>([&](auto v) { Store(after + state + v * kLanes, best[v]); });
    }
  }

  int BestWindow(float target, const float* before, int state) const {
    int best = state;
    float least = 2 * kBarred;
    for (int window = state; window < kChoices * kStates; window += kStates) {
      const float miss = target - values_[window], cost = miss * miss + before[window >> kBits];
      best = cost < least ? window : best;
      least = std::min(least, cost);
    }
    return best;
  }

  const float* values_;
  float* costs_;
};

}  // namespace

void Encode(const Encoding& e, const Workers& workers) {
  workers.ForRanges(e.batch, e.n << (kWindowBits - 3), [&](int64_t begin, int64_t end) {
    thread_local std::vector<Floats> costs;
    costs.resize(std::max<size_t>(costs.size(), ((e.n + 1) << (kWindowBits - e.bits)) / kLanes));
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
