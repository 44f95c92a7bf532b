// All layers of a decoder in one call. layers.py describes the arguments.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "kv.h"
#include "stack.h"

namespace harness {

enum MatrixName { kQ, kK, kV, kO, kGate, kUp, kDown, kMatrices };

// One matrix of every layer. Expert `e` of layer `l` is at `place[l, e]` in `stacks[stack[l, e]]`; in -1 if pruned.
struct Matrix {
  std::vector<Stack> stacks;
  const int32_t *stack, *place;  // [layers, count]
  const float* bias;             // [layers, rows], or null
  int64_t count;
};

// Some tokens of a call, and the cache that they go to.
struct Sequences {
  Attention attention;                // Their shapes and start, and the first layer's keys and values.
  int64_t stride;                     // Bytes from one layer's keys or values to the next's.
  std::optional<PackedCache> packed;  // If there is one, it is the cache.
};

struct Layers {
  float* stream;           // [batch, t, hidden]. The first `length` positions of each sequence are updated.
  const float *cos, *sin;  // [t, head_dim / 2]
  std::array<Matrix, kMatrices> matrices;
  const float *attention_norm, *mlp_norm;  // [layers, hidden]
  const float *q_norm, *k_norm;            // [layers, head_dim], or null
  const float* router;                     // [layers, experts, hidden], or null
  const int32_t* windows;                  // [layers]
  Attention attention;                     // The shapes, with `t` as `length`.
  std::vector<Sequences> caches;           // One for all tokens, or one for each.
  int64_t layers, t, hidden, inner, active_experts;
  float epsilon, attention_scale, residual_scale;
  bool normalize_gates;
};

HARNESS_FOR_EACH_BUILD(void RunLayers(const Layers& layers, const Workers& workers))

}  // namespace harness
