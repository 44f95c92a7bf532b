// The block Hadamard transform.
#pragma once

#include "simd.h"

namespace harness::HARNESS_ISA {

// Rotates each `block` values in place. `length` is a multiple of the block and of the lanes.
void Hadamard(float* row, int64_t length, int64_t block);

}  // namespace harness::HARNESS_ISA
