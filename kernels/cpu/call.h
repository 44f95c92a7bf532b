// What the XLA entry points share.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>

#include "isolation.h"
#include "sanitizer.h"
#include "xla/ffi/api/ffi.h"

#define HARNESS_PUBLIC extern "C" __attribute__((visibility("default")))
#define HARNESS_EXPORT(name, function, ...)                                    \
  HARNESS_PUBLIC XLA_FFI_Error* name(XLA_FFI_CallFrame* frame) {               \
    static const ffi::Ffi* const handler = __VA_ARGS__.To(function).release(); \
    if constexpr (kSanitized) return CallIsolated(*handler, frame);            \
    return handler->Call(frame);                                               \
  }

// The fastest build of `function` that this CPU runs, among those whose vectors have at most `lanes` lanes.
#ifdef HARNESS_HAS_AVX
#define HARNESS_CHOOSE(function, lanes) \
  (WidestBuild(lanes) == 16 ? avx512::function : WidestBuild(lanes) == 8 ? avx2::function : portable::function)
#elif defined(HARNESS_BUILDING_NEON)
#define HARNESS_CHOOSE(function, lanes) (static_cast<void>(lanes), neon::function)
#else
#define HARNESS_CHOOSE(function, lanes) (static_cast<void>(lanes), portable::function)
#endif

namespace harness {

namespace ffi = xla::ffi;

// The lanes of that build.
inline int64_t WidestBuild([[maybe_unused]] int64_t lanes) {
#ifdef HARNESS_HAS_AVX
  if (lanes >= 8 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
                        __builtin_cpu_supports("avx512vnni");
    return lanes >= 16 && avx512 ? 16 : 8;
  }
#endif
  return 4;
}

inline bool IsPowerOfTwo(int64_t value) { return value > 0 && (value & (value - 1)) == 0; }

inline bool IsShape(ffi::Span<const int64_t> found, std::initializer_list<int64_t> shape) {
  return std::equal(found.begin(), found.end(), shape.begin(), shape.end());
}

template <typename Buffer>
bool HasShape(const Buffer& buffer, std::initializer_list<int64_t> shape) {
  return IsShape(buffer.dimensions(), shape);
}

}  // namespace harness
