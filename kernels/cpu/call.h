// What the XLA entry points share.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>

#include "xla/ffi/api/ffi.h"

#define HARNESS_EXPORT(name) extern "C" __attribute__((visibility("default"))) XLA_FFI_Error* name(XLA_FFI_CallFrame*)

// The fastest build of `function` that this CPU runs, among those whose vectors have at most `lanes` lanes.
#ifdef HARNESS_HAS_AVX
#define HARNESS_CHOOSE_UP_TO_AVX2(function, lanes) ((lanes) >= 8 && RunsAvx2() ? avx2::function : portable::function)
#define HARNESS_CHOOSE(function, lanes) \
  ((lanes) >= 16 && RunsAvx512() ? avx512::function : HARNESS_CHOOSE_UP_TO_AVX2(function, lanes))
#else
#define HARNESS_CHOOSE_UP_TO_AVX2(function, lanes) (static_cast<void>(lanes), portable::function)
#define HARNESS_CHOOSE HARNESS_CHOOSE_UP_TO_AVX2
#endif

namespace harness {

namespace ffi = xla::ffi;

#ifdef HARNESS_HAS_AVX
inline bool RunsAvx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

inline bool RunsAvx512() {
  return RunsAvx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
         __builtin_cpu_supports("avx512vnni");
}
#endif

template <typename Buffer>
bool HasShape(const Buffer& buffer, std::initializer_list<int64_t> shape) {
  const auto found = buffer.dimensions();
  return std::equal(found.begin(), found.end(), shape.begin(), shape.end());
}

}  // namespace harness
