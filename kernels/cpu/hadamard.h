// The block Hadamard transform.
#pragma once

#include <cstdint>

#include "workers.h"

namespace harness {

// Rotates each `block` values. `length` is a multiple of the block and of 16. `to` may be `from`.
HARNESS_FOR_EACH_BUILD(void Hadamard(const float* from, int64_t length, int64_t block, float* to))

}  // namespace harness
