// The search for the nearest point of one of ggml's lattices. lattice/api.py says what the arrays mean.
#pragma once

#include <cstdint>

#include "workers.h"

namespace harness {

constexpr int kLatticeUnit = 8;  // The weights that share a code.
constexpr int kMostPoints = 1024;

// The most levels that a coordinate of a point may have, by the point's size.
constexpr int MostLevels(int point_size) { return point_size == kLatticeUnit ? 3 : 8; }

struct LatticeSearch {
  const float* targets;  // [8, n]
  const float* weights;  // [8]
  const float* levels;   // [level_count]
  // [point_count, 2]: each half of a point as a number, whose digits are its coordinates' levels, the first lowest.
  const int32_t* halves;
  const float* points;  // [point_count, point_size]
  int32_t* codes;       // [n]
  float* values;        // [8, n]
  int64_t n;
  int level_count, point_count, point_size;
  bool even_signs;
};

HARNESS_FOR_EACH_BUILD(void SearchLattice(const LatticeSearch& search, const Workers& workers))

}  // namespace harness
