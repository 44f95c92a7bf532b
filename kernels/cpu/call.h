// What the XLA entry points share.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>

#include "xla/ffi/api/ffi.h"

#define HARNESS_EXPORT(name) extern "C" __attribute__((visibility("default"))) XLA_FFI_Error* name(XLA_FFI_CallFrame*)

// The fastest build of `function` that this CPU runs, or the portable one on request.
#ifdef HARNESS_HAS_AVX2
#define HARNESS_CHOOSE(function, wants_portable)                                                         \
  (!(wants_portable) && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") ? avx2::function \
                                                                                        : portable::function)
#else
#define HARNESS_CHOOSE(function, wants_portable) (static_cast<void>(wants_portable), portable::function)
#endif

namespace harness {

namespace ffi = xla::ffi;

template <typename Buffer>
bool HasShape(const Buffer& buffer, std::initializer_list<int64_t> shape) {
  const auto found = buffer.dimensions();
  return std::equal(found.begin(), found.end(), shape.begin(), shape.end());
}

}  // namespace harness
