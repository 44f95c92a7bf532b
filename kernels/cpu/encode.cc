// Viterbi's algorithm, with the trellis's states in the vector lanes.
//
// It runs from the last target to its first. A step then takes window `w` from state `w >> bits` to
// state `w % states`, so neighbouring lanes read neighbouring values and share the cost so far. Costs are kept
// for every step, and the way back finds each choice again, which is cheaper than recording all of them.
// With AVX or NEON, and up to 4 bits a weight, the quicker search of encode_fixed.h has the first try.
#include "encode.h"

#include <algorithm>
#include <limits>
#include <vector>

#include "simd.h"

#if defined(HARNESS_BUILDING_AVX512) || defined(HARNESS_BUILDING_AVX2) || defined(HARNESS_BUILDING_NEON)
#define HARNESS_HAS_FIXED_POINT
#include "encode_fixed.h"
#endif

namespace harness::HARNESS_ISA {
namespace {

constexpr float kBarred = std::numeric_limits<float>::infinity();

// Either both costs are NaN or neither is.
HARNESS_INLINE Floats Cheaper(Floats a, Floats b) {
#if defined(HARNESS_BUILDING_NEON)
  return vminq_f32(a, b);
#else
  return a < b ? a : b;
#endif
}

HARNESS_INLINE Floats Cost(Floats targets, Floats values, Floats so_far) {
  const Floats miss = targets - values;
  return Fma(miss, miss, so_far);
}

// One step. Its window moves on by `kBits` to the next, and has `kChoiceBits` that the one before it lacks.
template <int kWindowBits, int kBits, int kChoiceBits>
class Step {
 public:
  static constexpr int kStates = 1 << (kWindowBits - kChoiceBits);

  // Finds each state's cost to go, from those of the next step. The costs of the step before lie `stride` lower.
  __attribute__((flatten)) static void Relax(const float* values, float target, const float* before, float* after,
                                             int stride) {
    const Floats targets = Splat(target);
    for (size_t state = 0; state < kStates; state += kVectors * kLanes) {
      // With this many states the costs outgrow the L2 cache, so the next step's lines are fetched early.
      if constexpr (kStates >= 512) {
        for (int i = 0; i < kVectors * kLanes; i += kLineFloats) __builtin_prefetch(after - stride + state + i, 1);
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

  // Returns the window that gave `state` its cost `least`, and moves `state` on. The arithmetic is that of `Relax`, so
  // only a NaN can fail to match.
  static int Follow(const float* values, float target, const float* before, float least, int& state) {
    int window = state;
    for (; window < (kChoices - 1) * kStates; window += kStates) {
      if (Cost(Splat(target), Splat(values[window]), Splat(before[window >> kBits]))[0] == least) break;
    }
    state = window >> kBits;
    return window;
  }

 private:
  static constexpr int kChoices = 1 << kChoiceBits;
  static constexpr int kVectors = std::min(kStates / kLanes, kBits <= 3 ? 2 : 8);

  // The costs so far for the vector of windows from `kWindow` on.
  template <int kWindow>
  static HARNESS_INLINE Floats SoFar(const float* before) {
    if constexpr (kBits == 1) return LookUp(LoadFloats(before + kWindow / 2), LaneNumbers() >> 1);
#if defined(HARNESS_BUILDING_AVX512) || defined(HARNESS_BUILDING_AVX2)
    if constexpr (1 << kBits < kLanes) {  // Vectors share one load of four costs.
      return Pick(before + (kWindow >> kBits & ~3), (LaneNumbers() + kWindow % (4 << kBits)) >> kBits);
    }
#endif
    return Splat(before[kWindow >> kBits]);
  }
};

// At a half-bit rate, even rows take a bit less than odd ones. Otherwise the two steps are the same.
template <int kPairBits>
class Search {
  static constexpr int kEvenBits = kPairBits / 2, kOddBits = kPairBits - kEvenBits;
  using Even = Step<WindowBits(kPairBits), kEvenBits, kOddBits>;
  using Odd = Step<WindowBits(kPairBits), kOddBits, kEvenBits>;

 public:
  static constexpr int kStride = Odd::kStates;

  // `costs` has room for `kStride` for every step and three more.
  Search(const float* values, float* costs) : values_(values), costs_(costs) {}

  void Run(const float* targets, int64_t length, int first, int last, int32_t* windows) {
    std::fill_n(ToGo(length), kStride, last < 0 ? 0 : kBarred);
    if (last >= 0) ToGo(length)[last] = 0;
    for (int64_t n = length - 1; n >= 0; --n) {
      (n % 2 ? Odd::Relax : Even::Relax)(values_, targets[n], ToGo(n + 1), ToGo(n), kStride);
    }
    int state = first < 0 ? std::min_element(ToGo(0), ToGo(0) + Even::kStates) - ToGo(0) : first;
    for (int64_t n = 0; n < length; ++n) {
      windows[n] = (n % 2 ? Odd::Follow : Even::Follow)(values_, targets[n], ToGo(n + 1), ToGo(n)[state], state);
    }
  }

 private:
  float* ToGo(int64_t step) { return costs_ + (step + 1) * kStride; }

  const float* values_;
  float* costs_;
};

}  // namespace

void Encode(const Encoding& e, const Workers& workers) {
  workers.ForRanges(e.batch, e.n << (WindowBits(e.pair_bits) - 3), [&](int64_t begin, int64_t end) {
    thread_local std::vector<Floats> costs;
    WithConstant<2, 16>(e.pair_bits, [&](auto pair_bits) {
      constexpr int kPairBits = decltype(pair_bits)::value;
      using AtRate = Search<kPairBits>;
      costs.resize(std::max<size_t>(costs.size(), (e.n + 3) * AtRate::kStride / kLanes));
      AtRate search(e.values, reinterpret_cast<float*>(costs.data()));
      for (int64_t b = begin; b < end; ++b) {
        const float* targets = e.targets + b * e.n;
        int32_t* windows = e.windows + b * e.n;
        bool is_found = false;
#ifdef HARNESS_HAS_FIXED_POINT
        if constexpr (kPairBits <= fixed::kMostPairBits) {
          fixed::Search<kPairBits> quick(e.values, reinterpret_cast<uint16_t*>(costs.data()));
          is_found = quick.Run(targets, e.lengths[b], e.first[b], e.last[b], windows);
        }
#endif
        if (!is_found) search.Run(targets, e.lengths[b], e.first[b], e.last[b], windows);
        std::fill(windows + e.lengths[b], windows + e.n, 0);
      }
    });
  });
}

}  // namespace harness::HARNESS_ISA
