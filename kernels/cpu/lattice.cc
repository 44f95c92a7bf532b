// A point's cost is a sum over its coordinates, each of which has one of a few levels. So the costs of half points are
// tabulated, and a point then takes one load and one minimum. Each lane searches for another target.
#include "lattice.h"

#include <algorithm>
#include <limits>
#include <vector>

#include "simd.h"

namespace harness::HARNESS_ISA {
namespace {

constexpr int kMostHalves = 81;
constexpr int32_t kHighest = std::numeric_limits<int32_t>::max();

template <typename Vector>
HARNESS_INLINE Vector Min(Vector a, Vector b) {
  return a < b ? a : b;
}

// What some coordinates cost with their targets' signs, and the least that is added by giving one the other sign.
struct Cost {
  Floats plain, flip;
};

HARNESS_INLINE Cost Join(Cost a, Cost b) { return {a.plain + b.plain, Min(a.flip, b.flip)}; }

// Puts a number in a cost's lowest bits. Costs are not negative, so they compare as integers do.
HARNESS_INLINE Ints Tag(Floats cost, int32_t number) { return (Ints(cost) & -kMostPoints) | number; }
HARNESS_INLINE Ints TagOf(Ints tagged) { return tagged & (kMostPoints - 1); }

// The costs of every combination of levels, for each pair of coordinates.
using PairCosts = Cost[kLatticeUnit / 2][MostLevels(4) * MostLevels(4)];

void TabulatePairs(const LatticeSearch& s, const Floats* targets, PairCosts& pairs) {
  Ints is_odd{};
  for (int j = 0; j < kLatticeUnit; ++j) is_odd ^= targets[j] < 0.0f;
  for (int pair = 0; pair < kLatticeUnit / 2; ++pair) {
    Cost single[2][MostLevels(4)];
    for (int i = 0; i < 2; ++i) {
      const Floats size = Floats(Ints(targets[2 * pair + i]) & kHighest);
      const float weight = s.weights[2 * pair + i];
      Floats least = Splat(std::numeric_limits<float>::infinity());
      for (int l = 0; l < s.level_count; ++l) {
        const Floats error = size - s.levels[l];
        single[i][l] = {error * error * weight, Floats(Ints(size * (4 * weight * s.levels[l])) & is_odd)};
        least = Min(least, single[i][l].plain);
      }
      // What every point pays for a far target would leave the other coordinates no bits.
      for (int l = 0; l < s.level_count; ++l) single[i][l].plain -= least;
    }
    for (int high = 0; high < s.level_count; ++high) {
      for (int low = 0; low < s.level_count; ++low) {
        pairs[pair][high * s.level_count + low] = Join(single[0][low], single[1][high]);
      }
    }
  }
}

// Two points of four coordinates. They are independent, but for which of them has the flipped sign.
template <bool kEvenSigns>
void SearchFours(const LatticeSearch& s, const PairCosts& pairs, Ints* chosen) {
  Ints plain[2], flipped[2];
  for (int side = 0; side < 2; ++side) {
    Ints best_plain = Splat(kHighest & -kMostPoints), best_flipped = best_plain;
    for (int p = 0; p < s.point_count; ++p) {
      const Cost cost = Join(pairs[2 * side][s.halves[2 * p]], pairs[2 * side + 1][s.halves[2 * p + 1]]);
      best_plain = Min(best_plain, Tag(cost.plain, p));
      if constexpr (kEvenSigns) best_flipped = Min(best_flipped, Tag(cost.plain + cost.flip, p));
    }
    plain[side] = best_plain;
    flipped[side] = kEvenSigns ? best_flipped : best_plain;
  }
  const Ints flips_first = Floats(flipped[0]) + Floats(plain[1]) < Floats(plain[0]) + Floats(flipped[1]);
  chosen[0] = TagOf(flips_first ? flipped[0] : plain[0]);
  chosen[1] = TagOf(flips_first ? plain[1] : flipped[1]);
}

// The points of eight coordinates, in runs that share their second half.
struct Runs {
  std::vector<int32_t> ends;
  std::vector<uint8_t> first_halves;

  explicit Runs(const LatticeSearch& s) : first_halves(s.point_count) {
    for (int p = 0; p < s.point_count; ++p) {
      first_halves[p] = s.halves[2 * p];
      if (p + 1 == s.point_count || s.halves[2 * p + 1] != s.halves[2 * p + 3]) ends.push_back(p + 1);
    }
  }
};

template <bool kEvenSigns>
void SearchEights(const LatticeSearch& s, const Runs& runs, const PairCosts& pairs, Ints* chosen) {
  const int pair_count = s.level_count * s.level_count;
  Ints plain[kMostHalves], flipped[kMostHalves];
  Cost second[kMostHalves];
  for (int high = 0, half = 0; high < pair_count; ++high) {
    for (int low = 0; low < pair_count; ++low, ++half) {
      const Cost first = Join(pairs[0][low], pairs[1][high]);
      plain[half] = Tag(first.plain, half);
      if constexpr (kEvenSigns) flipped[half] = Tag(first.plain + first.flip, half);
      second[half] = Join(pairs[2][low], pairs[3][high]);
    }
  }
  Floats best = Splat(std::numeric_limits<float>::infinity());
  Ints best_first = Splat(s.halves[0]), best_start{};
  const auto offer = [&](Ints first, Floats rest, int32_t start) {
    const Floats total = Floats(first) + rest;
    const Ints is_better = total < best;
    best = Min(total, best);
    best_first = is_better ? first : best_first;
    best_start = is_better ? Splat(start) : best_start;
  };
  int32_t start = 0;
  for (const int32_t end : runs.ends) {
    Ints least_plain = Splat(kHighest), least_flipped = least_plain;
    for (int p = start; p < end; ++p) {
      least_plain = Min(least_plain, plain[runs.first_halves[p]]);
      if constexpr (kEvenSigns) least_flipped = Min(least_flipped, flipped[runs.first_halves[p]]);
    }
    const Cost rest = second[s.halves[2 * start + 1]];
    if constexpr (kEvenSigns) offer(least_flipped, rest.plain, start);
    offer(least_plain, kEvenSigns ? rest.plain + rest.flip : rest.plain, start);
    start = end;
  }
  best_first = TagOf(best_first);
  for (int lane = 0; lane < kLanes; ++lane) {
    const uint8_t* halves = runs.first_halves.data();
    chosen[0][lane] = std::find(halves + best_start[lane], halves + s.point_count - 1, best_first[lane]) - halves;
  }
}

// Gives the chosen points their signs, and stores the codes and values of `count` targets from `at`.
void Finish(const LatticeSearch& s, const Floats* targets, const Ints* chosen, int64_t at, int64_t count) {
  const int point_bits = __builtin_ctz(s.point_count), parts = kLatticeUnit / s.point_size;
  float sizes[kLatticeUnit][kLanes];
  for (int part = 0; part < parts; ++part) {
    for (int lane = 0; lane < kLanes; ++lane) {
      const float* point = s.points + chosen[part][lane] * s.point_size;
      for (int j = 0; j < s.point_size; ++j) sizes[part * s.point_size + j][lane] = point[j];
    }
  }
  Ints signs{}, is_odd{}, cheapest = Splat(1);
  Floats least = Splat(std::numeric_limits<float>::infinity());
  for (int j = 0; j < kLatticeUnit; ++j) {
    const Ints is_negative = targets[j] < 0.0f;
    signs |= is_negative & (1 << j);
    is_odd ^= is_negative;
    const Floats flip = Floats(Ints(targets[j]) & kHighest) * LoadFloats(sizes[j]) * s.weights[j];
    cheapest = flip < least ? Splat(1 << j) : cheapest;
    least = Min(flip, least);
  }
  if (s.even_signs) signs ^= cheapest & is_odd;
  for (int j = 0; j < kLatticeUnit; ++j) {
    const Floats size = LoadFloats(sizes[j]), value = (signs & (1 << j)) != 0 ? -size : size;
    std::memcpy(s.values + j * s.n + at, &value, count * sizeof(float));
  }
  Ints code = (signs & (s.even_signs ? 0x7F : 0xFF)) << (parts * point_bits);
  for (int part = 0; part < parts; ++part) code |= chosen[part] << (part * point_bits);
  std::memcpy(s.codes + at, &code, count * sizeof(int32_t));
}

}  // namespace

void SearchLattice(const LatticeSearch& s, const Workers& workers) {
  const Runs runs(s);
  workers.ForRanges(CeilDiv(s.n, kLanes), 3 * s.point_count, [&](int64_t begin, int64_t end) {
    for (int64_t at = begin * kLanes; at < end * kLanes; at += kLanes) {
      const int64_t count = std::min<int64_t>(kLanes, s.n - at);
      Floats targets[kLatticeUnit] = {};
      for (int j = 0; j < kLatticeUnit; ++j) std::memcpy(targets + j, s.targets + j * s.n + at, count * sizeof(float));
      PairCosts pairs;
      TabulatePairs(s, targets, pairs);
      Ints chosen[2] = {};
      if (s.point_size == kLatticeUnit) {
        (s.even_signs ? SearchEights<true> : SearchEights<false>)(s, runs, pairs, chosen);
      } else {
        (s.even_signs ? SearchFours<true> : SearchFours<false>)(s, pairs, chosen);
      }
      Finish(s, targets, chosen, at, count);
    }
  });
}

}  // namespace harness::HARNESS_ISA
