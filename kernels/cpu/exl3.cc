// Viterbi's algorithm over all 65,536 windows of EXL3's trellis, in 16-bit fixed point.
//
// A window is `choice | group | code`, from its top bit down. It leads from the state `choice | group` to the state
// `group | code`. Costs are kept for every step, and the way back finds each choice again. All builds give one path.
#include "exl3.h"

#include <algorithm>
#include <vector>

#include "saturating.h"
#include "scratch.h"

namespace harness::HARNESS_ISA {
namespace {

constexpr int kLargest = 32767;
constexpr uint16_t kBarred = 32767;  // Costs are capped at this, so that adding a squared error cannot overflow.
constexpr int kMostInterleavedBits = 4;  // With more, a group's codes fill whole vectors.

float Furthest(const float* values) {
  const auto [lowest, highest] = std::minmax_element(values, values + kExl3Windows);
  return std::max(-*lowest, *highest);
}

// One step. Its window has `kCodeBits` that the one before it lacks, and `kChoiceBits` that the next one lacks.
template <int kCodeBits, int kChoiceBits>
class Step {
 public:
  static constexpr int kStates = kExl3Windows >> kChoiceBits;  // After the step.

  // The tables are made once, and never freed.
  static const Step& Of(const float* values) {
    static const Step* const step = new Step(values);
    return *step;
  }

  // Finds the least cost of each state after the step, from those before it.
  __attribute__((flatten, noinline)) void Relax(float target, const uint16_t* before, uint16_t* after) const {
    const Signed aim = static_cast<int16_t>(std::lrint(target * gain_)) - Signed{};
    if constexpr (kInterleaves) {
      RelaxGroups(aim, before, after);
    } else {
      RelaxCodes(aim, before, after);
    }
  }

  // Returns the cheapest window that leads to `state`.
  int Follow(const float* values, float target, const uint16_t* before, int state) const {
    const float unit = gain_ * gain_ * (1 << 2 * kDoublings) / (1 << 15);
    int best = state;
    float least = INFINITY;
    for (int window = state; window < kExl3Windows; window += kStates) {
      const float miss = target - values[window], cost = miss * miss * unit + before[window >> kCodeBits];
      if (cost < least) least = cost, best = window;
    }
    return best;
  }

 private:
  static constexpr int kCodes = 1 << kCodeBits, kChoices = 1 << kChoiceBits, kGroups = kStates >> kCodeBits;
  static constexpr bool kInterleaves = kCodeBits <= kMostInterleavedBits;
  // The vectors that are worked on side by side.
  static constexpr int kRows = std::min(kInterleaves ? kCodes : kCodes / kShorts, kPartShorts);
  // Under 4 bits, values take half of the range, since differences that need not saturate are quicker.
  static constexpr bool kIsCoarse = kCodeBits + kChoiceBits < 8;
  // Each bit halves the usual error. Errors are doubled so often before they are squared, to keep them above rounding.
  static constexpr int kDoublings = std::clamp(kCodeBits - 4, 0, 3);

  // Stores the values in the order in which `Relax` reads them, since they outgrow the L1 cache.
  explicit Step(const float* values) : gain_((kLargest >> kIsCoarse) / Furthest(values)) {
    constexpr int kGroupsAtOnce = kInterleaves ? kShorts : 1, kCodesAtOnce = kRows * kShorts / kGroupsAtOnce;
    int16_t* next = values_;
    for (int group = 0; group < kGroups; group += kGroupsAtOnce) {
      for (int code = 0; code < kCodes; code += kCodesAtOnce) {
        for (int choice = 0; choice < kChoices; ++choice) {
          for (int i = 0; i < kRows * kShorts; ++i) {
            const int state = ((group + i % kGroupsAtOnce) << kCodeBits) + code + i / kGroupsAtOnce;
            *next++ = std::lrint(values[choice * kStates + state] * gain_);
          }
        }
      }
    }
  }

  // Takes the least cost over all choices for `kRows` vectors of states, and moves `values` on.
  template <typename SoFar>
  static HARNESS_INLINE void Choose(Signed aim, const int16_t*& values, SoFar so_far, Shorts* best) {
    const auto cost = [&](int choice, int row) {
      const Signed value = Load<Signed>(values + (choice * kRows + row) * kShorts);
      Signed miss = kIsCoarse ? aim - value : SaturatingSub(aim, value);
      Unroll<kDoublings>([&](auto) { miss = SaturatingAdd(miss, miss); });
      return MultiplyFractions(Shorts(miss), Shorts(miss)) + so_far(choice);
    };
    Unroll<kRows>([&](auto row) { best[row] = cost(0, row); });
#pragma GCC unroll 3
    for (int choice = 1; choice < kChoices; ++choice) {
      Unroll<kRows>([&](auto row) { best[row] = Cheaper(best[row], cost(choice, row)); });
    }
    Unroll<kRows>([&](auto row) { best[row] = Cheaper(best[row], kBarred - Shorts{}); });
    values += kChoices * kRows * kShorts;
  }

  // A vector holds neighbouring groups, so that it reads neighbouring costs. Only the results then need shuffling.
  void RelaxGroups(Signed aim, const uint16_t* before, uint16_t* after) const {
    const int16_t* values = values_;
    for (int group = 0; group < kGroups; group += kShorts) {
      for (int code = 0; code < kCodes; code += kRows) {
        Shorts best[kRows];
        Choose(aim, values, [&](int choice) { return Load<Shorts>(before + choice * kGroups + group); }, best);
        Interleave<kRows>(best);
        Unroll<kRows * kShorts / kPartShorts>([&](auto i) {
          constexpr int kPart = decltype(i)::value / kRows, kRow = decltype(i)::value % kRows;
          constexpr int kLane = kPart * kPartShorts + kRow * kPartShorts / kRows;
          Store(after + ((group + kLane) << kCodeBits) + code, Part<kPart>(best[kRow]));
        });
      }
    }
  }

  // A vector holds codes of one group, which share their cost so far.
  void RelaxCodes(Signed aim, const uint16_t* before, uint16_t* after) const {
    const int16_t* values = values_;
    for (int state = 0; state < kStates; state += kRows * kShorts) {
      const uint16_t* const costs = before + (state >> kCodeBits);
      Shorts best[kRows];
      Choose(aim, values, [&](int choice) { return costs[choice * kGroups] - Shorts{}; }, best);
      Unroll<kRows>([&](auto row) { Store(after + state + row * kShorts, best[row]); });
    }
  }

  alignas(64) int16_t values_[kExl3Windows];
  const float gain_;
};

// At a half-bit rate, even places take a bit less than odd ones. Otherwise the two steps are the same.
template <int kPairBits>
class Search {
  static constexpr int kEvenBits = kPairBits / 2, kOddBits = kPairBits - kEvenBits;
  using Even = Step<kEvenBits, kOddBits>;
  using Odd = Step<kOddBits, kEvenBits>;

 public:
  static constexpr int kStride = Odd::kStates;

  // `costs` has room for `kStride` for every step and one more.
  Search(const float* values, uint16_t* costs)
      : values_(values), even_(Even::Of(values)), odd_(Odd::Of(values)), costs_(costs) {}

  // `length` is even.
  void Run(const float* targets, int64_t length, int seam, int32_t* windows) {
    std::fill_n(Before(0), kStride, seam < 0 ? 0 : kBarred);
    if (seam >= 0) Before(0)[seam] = 0;
    for (int64_t n = 0; n < length; n += 2) {
      even_.Relax(targets[n], Before(n), Before(n + 1));
      odd_.Relax(targets[n + 1], Before(n + 1), Before(n + 2));
      if ((n + 2) % kRebaseSteps == 0) Rebase(Before(n + 2));
    }
    int state = seam < 0 ? std::min_element(Before(length), Before(length) + kStride) - Before(length) : seam;
    for (int64_t n = length - 2; n >= 0; n -= 2) {
      windows[n + 1] = odd_.Follow(values_, targets[n + 1], Before(n + 1), state);
      windows[n] = even_.Follow(values_, targets[n], Before(n), windows[n + 1] >> kOddBits);
      state = windows[n] >> kEvenBits;
    }
  }

 private:
  static constexpr int kRebaseSteps = kEvenBits > kMostInterleavedBits ? 2 : 8;

  // Subtracts the least of the costs from them all.
  static void Rebase(uint16_t* costs) {
    Shorts least = Load<Shorts>(costs);
    for (int i = kShorts; i < kStride; i += kShorts) least = Cheaper(least, Load<Shorts>(costs + i));
    uint16_t base = least[0];
    for (int lane = 1; lane < kShorts; ++lane) base = std::min<uint16_t>(base, least[lane]);
    for (int i = 0; i < kStride; i += kShorts) Store(costs + i, Load<Shorts>(costs + i) - base);
  }

  uint16_t* Before(int64_t step) { return costs_ + step * kStride; }

  const float* values_;
  const Even& even_;
  const Odd& odd_;
  uint16_t* costs_;
};

}  // namespace

void FindExl3Paths(const Exl3Paths& p, const Workers& workers) {
  std::fill_n(p.windows, p.batch * p.n, 0);
  std::vector<int64_t> wanted;
  for (int64_t b = 0; b < p.batch; ++b) {
    if (p.wanted[b]) wanted.push_back(b);
  }
  if (wanted.empty()) return;
  workers.ForRanges(wanted.size(), p.n * kExl3Windows / kShorts, [&](int64_t begin, int64_t end) {
    thread_local Scratch<uint16_t> costs;
    WithConstant<2, 16>(p.pair_bits, [&](auto pair_bits) {
      constexpr int kPairBits = decltype(pair_bits)::value;
      if constexpr (HasExl3Rate(kPairBits)) {
        Search<kPairBits> search(p.values, costs.Room((p.n + 1) * Search<kPairBits>::kStride));
        for (int64_t i = begin; i < end; ++i) {
          const int64_t b = wanted[i];
          search.Run(p.targets + b * p.n, p.n, p.seams[b], p.windows + b * p.n);
        }
      }
    });
  });
}

}  // namespace harness::HARNESS_ISA
