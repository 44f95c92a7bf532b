// The search of encode.cc in 16-bit fixed point: twice the lanes, and values that fit the L1 cache.
//
// Its arithmetic saturates, which can only understate a cost. So a path along which nothing saturated is the best, up
// to rounding. Of any other path the search says so, and the caller repeats it in floats.
// The portable build has no saturating instructions, and is quicker without this.
#pragma once

#include <algorithm>
#include <cmath>

#include "encode.h"
#include "saturating.h"

namespace harness::HARNESS_ISA::fixed {

constexpr int kMostPairBits = 8;  // Above 4 bits a weight, a typical squared error would be under 5 units.
constexpr int kWindows = 1 << WindowBits(kMostPairBits);
constexpr int kLineShorts = 32;
constexpr int kLargest = 32767;    // Of values, targets and their differences.
constexpr int kSaturated = 65535;  // Of costs.

// A target, as the nearest int16 and twice what is left over. With `miss = near - value`, its squared error is
// `miss * (miss + beyond)` plus a constant.
struct Target {
  explicit Target(float scaled) {
    const int whole = std::lrint(scaled);
    near = std::clamp(whole, -kLargest, kLargest);
    beyond = 2 * (whole - near);
  }

  static bool Fits(float scaled) { return std::abs(scaled) < kLargest + kLargest / 2; }

  int16_t near, beyond;
};

// One step, as in encode.cc. A vector holds windows that agree in their `kLowBits` low bits and are otherwise
// neighbours, so that it reads neighbouring costs. Only the results then need shuffling.
template <int kBits, int kChoiceBits>
class Step {
  static constexpr int kLowBits = std::max(kBits, kChoiceBits);

 public:
  static constexpr int kStates = kWindows >> kChoiceBits;

  // Where a window's value is kept. Both steps of a half-bit rate read one table, since two would not fit the cache.
  static constexpr int ValuePlace(int window) { return Rotate(window, kLowBits, kWindows); }

  // Where a state's cost is kept: before this step, and after it.
  static constexpr int Place(int state) { return Rotate(state, kLowBits - kChoiceBits, kStates); }
  static constexpr int NextPlace(int state) { return Rotate(state, kLowBits - kBits, kWindows >> kBits); }

  // Finds each state's cost to go from those of the next step, and fetches the lines of `upcoming` for the step before.
  template <bool kIsBeyond>
  __attribute__((flatten, noinline)) static void Relax(const int16_t* values, Target target, const uint16_t* next,
                                                       uint16_t* costs, const uint16_t* upcoming) {
    const Signed near = target.near - Signed{}, minus_beyond = Signed{} - target.beyond;
    for (size_t high = 0; high < (kStates >> kLowBits); high += kShorts) {
      for (int i = 0; i < kShorts << kLowBits; i += kLineShorts) SendFor(upcoming + (high << kLowBits) + i);
      Unroll<(1 << kLowBits) / kRows>([&](auto group) {
        constexpr int kFirst = decltype(group)::value % kRowStep + decltype(group)::value / kRowStep * kRows;
        const auto cost = [&](size_t choice, int row) {
          const int low = kFirst + row * kRowStep;
          const size_t upper = high + choice * (kStates >> kLowBits);
          const Signed miss = SaturatingSub(near, Load<Signed>(values + ValuePlace(low) + upper));
          const Signed factor = kIsBeyond ? SaturatingSub(miss, minus_beyond) : miss;
          const Shorts to_go = Load<Shorts>(next + NextPlace(low >> kBits) + upper);
          return SaturatingAdd(UnsignedProduct(miss, factor), to_go);
        };
        Shorts best[kRows];
        Unroll<kRows>([&](auto row) { best[row] = cost(0, row); });
#pragma GCC unroll 3
        for (size_t choice = 1; choice < kChoices; ++choice) {
          Unroll<kRows>([&](auto row) { best[row] = Cheaper(best[row], cost(choice, row)); });
        }
        Interleave<kRows>(best);
        Unroll<kRows * kShorts / kPartShorts>([&](auto i) {
          constexpr int kPart = decltype(i)::value / kRows, kRow = decltype(i)::value % kRows;
          constexpr int kLane = kPart * kPartShorts + kRow * kPartShorts / kRows;
          Store(costs + (high << kChoiceBits) + Place(kFirst + (kLane << kLowBits)), Part<kPart>(best[kRow]));
        });
      });
    }
  }

  // Chooses the cheapest window from `state`, and moves `state` on. Returns whether its cost was free of saturation.
  static bool Follow(const int16_t* values, Target target, const uint16_t* next, int& state, int32_t& window) {
    values += ValuePlace(state);
    next += NextPlace(state >> kBits);
    int least = INT32_MAX;  // A cost, with its choice in the low bits.
#pragma GCC unroll 16
    for (int choice = 0; choice < kChoices; ++choice) {
      const int upper = choice * (kStates >> kLowBits), miss = target.near - values[upper];
      const int cost = ((int64_t{miss} * (miss + target.beyond) + (1 << 14)) >> 15) + next[upper];
      least = std::min(least, cost * kChoices + choice);
    }
    const int choice = least % kChoices, miss = target.near - values[choice * (kStates >> kLowBits)];
    window = choice * kStates + state;
    state = window >> kBits;
    return least / kChoices < kSaturated && std::abs(miss + target.beyond) <= kLargest;
  }

 private:
  static constexpr int kChoices = 1 << kChoiceBits;
  // The vectors that are interleaved: how many, and how far apart their low bits are.
  static constexpr int kRows = std::min(kChoices, kPartShorts), kRowStep = 1 << (kLowBits - kChoiceBits);

  // Moves the `bits` low bits of an index below `count` to its top.
  static constexpr int Rotate(int index, int bits, int count) {
    return (index & ((1 << bits) - 1)) * (count >> bits) + (index >> bits);
  }
};

template <int kPairBits>
class Search {
  static constexpr int kEvenBits = kPairBits / 2, kOddBits = kPairBits - kEvenBits;
  using Even = Step<kEvenBits, kOddBits>;
  using Odd = Step<kOddBits, kEvenBits>;

 public:
  static constexpr int kStride = Odd::kStates;

  // `costs` has room for `kStride` for every step and two more. A rate's `values` are the same in every call.
  Search(const float* values, uint16_t* costs) : table_(TableOf(values)), costs_(costs) {}

  // Returns whether `windows` is now the best path.
  bool Run(const float* targets, int64_t length, int first, int last, int32_t* windows) {
    if (!std::all_of(targets, targets + length, [&](float t) { return Target::Fits(t * table_.gain); })) return false;
    std::fill_n(ToGo(length), kStride, last < 0 ? 0 : kSaturated);
    if (last >= 0) ToGo(length)[Even::Place(last)] = 0;
    for (int64_t n = length - 1; n >= 0; --n) n % 2 ? Relax<Odd>(targets, n) : Relax<Even>(targets, n);
    int state = first < 0 ? CheapestStart() : first;
    for (int64_t n = 0; n < length; ++n) {
      const Target target(targets[n] * table_.gain);
      if (!(n % 2 ? Odd::Follow : Even::Follow)(table_.values, target, ToGo(n + 1), state, windows[n])) return false;
    }
    return true;
  }

 private:
  static constexpr int kRebaseSteps = 8;

  // The values, times the whole number that best fills int16.
  struct Table {
    explicit Table(const float* exact) {
      const auto [lowest, highest] = std::minmax_element(exact, exact + kWindows);
      gain = std::floor(kLargest / std::max(-*lowest, *highest));
      for (int window = 0; window < kWindows; ++window) values[Even::ValuePlace(window)] = exact[window] * gain;
    }

    alignas(64) int16_t values[kWindows];
    float gain;
  };

  static const Table& TableOf(const float* values) {
    static const Table table(values);
    return table;
  }

  template <typename AtRow>
  void Relax(const float* targets, int64_t n) {
    const Target target(targets[n] * table_.gain);
    const auto relax = target.beyond ? AtRow::template Relax<true> : AtRow::template Relax<false>;
    relax(table_.values, target, ToGo(n + 1), ToGo(n), ToGo(n - 1));
    if (n % kRebaseSteps == 0) Rebase(ToGo(n));
  }

  // Subtracts the least of an even row's costs from them all.
  static void Rebase(uint16_t* costs) {
    Shorts least = Load<Shorts>(costs);
    for (int i = kShorts; i < Even::kStates; i += kShorts) least = Cheaper(least, Load<Shorts>(costs + i));
    uint16_t base = least[0];
    for (int lane = 1; lane < kShorts; ++lane) base = std::min<uint16_t>(base, least[lane]);
    for (int i = 0; i < Even::kStates; i += kShorts) Store(costs + i, Load<Shorts>(costs + i) - base);
  }

  // Row 0 has been rebased, and its states are in their natural order.
  int CheapestStart() { return std::find(ToGo(0), ToGo(0) + Even::kStates, 0) - ToGo(0); }

  uint16_t* ToGo(int64_t step) { return costs_ + (step + 1) * kStride; }

  const Table& table_;
  uint16_t* costs_;
};

}  // namespace harness::HARNESS_ISA::fixed
