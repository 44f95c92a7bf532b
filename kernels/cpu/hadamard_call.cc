// The Hadamard transform's entry point.
#include "call.h"
#include "hadamard.h"

namespace harness {
namespace {

constexpr int64_t kWidestVector = 16;

ffi::Error Rotate(ffi::ThreadPool pool, ffi::BufferR1<ffi::F32> x, ffi::ResultBufferR1<ffi::F32> out, int64_t block,
                  int64_t lanes) {
  const int64_t length = x.dimensions()[0], unit = std::max(block, kWidestVector);
  if (!IsPowerOfTwo(block) || length % unit || !HasShape(*out, {length})) {
    return ffi::Error::InvalidArgument("hadamard: 16 and the block, a power of two, must divide the length");
  }
  const auto rotate = HARNESS_CHOOSE(Hadamard, lanes);
  Workers(pool).ForRanges(length / unit, unit, [&](int64_t begin, int64_t end) {
    for (int64_t at = begin * unit; at < end * unit; at += unit) {
      rotate(x.typed_data() + at, unit, block, out->typed_data() + at);
    }
  });
  return ffi::Error::Success();
}

}  // namespace

HARNESS_EXPORT(harness_hadamard, Rotate,
               ffi::Ffi::Bind()
                   .Ctx<ffi::ThreadPool>()
                   .Arg<ffi::BufferR1<ffi::F32>>()
                   .Ret<ffi::BufferR1<ffi::F32>>()
                   .Attr<int64_t>("block")
                   .Attr<int64_t>("lanes"))

}  // namespace harness
