// The entry point that measures memory bandwidth.
#include <atomic>

#include "call.h"
#include "read.h"

namespace harness {
namespace {

ffi::Error Read(ffi::ThreadPool pool, ffi::BufferR1<ffi::U32> words, ffi::ResultBufferR0<ffi::U32> out,
                int64_t streams, int64_t prefetch) {
  if (words.element_count() % kReadUnit) return ffi::Error::InvalidArgument("read: 1024 must divide the length");
  std::atomic<uint32_t> sum{0};
  Workers(pool).ForRanges(words.element_count() / kReadUnit, kReadUnit / 8, [&](int64_t begin, int64_t end) {
    sum += HARNESS_CHOOSE(SumWords, 16)(words.typed_data() + begin * kReadUnit, end - begin, streams, prefetch);
  });
  *out->typed_data() = sum;
  return ffi::Error::Success();
}

}  // namespace

HARNESS_EXPORT(harness_read, Read,
               ffi::Ffi::Bind()
                   .Ctx<ffi::ThreadPool>()
                   .Arg<ffi::BufferR1<ffi::U32>>()
                   .Ret<ffi::BufferR0<ffi::U32>>()
                   .Attr<int64_t>("streams")
                   .Attr<int64_t>("prefetch"))

}  // namespace harness
