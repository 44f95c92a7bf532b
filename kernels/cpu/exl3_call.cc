// The EXL3 encoder's entry point: it checks what XLA passes, so that the arithmetic need not.
#include "call.h"
#include "exl3.h"

namespace harness {
namespace {

ffi::Error BestPath(ffi::ThreadPool pool, ffi::BufferR2<ffi::F32> targets, ffi::BufferR1<ffi::F32> values,
                    ffi::BufferR1<ffi::PRED> wanted, ffi::BufferR1<ffi::S32> seams,
                    ffi::ResultBufferR2<ffi::S32> windows, int64_t pair_bits, int64_t lanes) {
  Exl3Paths p;
  p.targets = targets.typed_data();
  p.values = values.typed_data();
  p.wanted = wanted.typed_data();
  p.seams = seams.typed_data();
  p.windows = windows->typed_data();
  p.batch = targets.dimensions()[0];
  p.n = targets.dimensions()[1];
  p.pair_bits = pair_bits;

  const bool fits = HasExl3Rate(pair_bits) && p.n % 2 == 0 && HasShape(values, {kExl3Windows}) &&
                    HasShape(wanted, {p.batch}) && HasShape(seams, {p.batch}) && HasShape(*windows, {p.batch, p.n});
  if (!fits) return ffi::Error::InvalidArgument("exl3: the bits or the shapes do not fit the trellis");
  if (std::any_of(p.seams, p.seams + p.batch, [&](int32_t seam) { return seam >= kExl3Windows >> pair_bits / 2; })) {
    return ffi::Error::InvalidArgument("exl3: a state is out of range");
  }
  HARNESS_CHOOSE(FindExl3Paths, lanes)(p, Workers(pool));
  return ffi::Error::Success();
}

}  // namespace

HARNESS_EXPORT(harness_exl3, BestPath,
               ffi::Ffi::Bind()
                   .Ctx<ffi::ThreadPool>()
                   .Arg<ffi::BufferR2<ffi::F32>>()
                   .Arg<ffi::BufferR1<ffi::F32>>()
                   .Arg<ffi::BufferR1<ffi::PRED>>()
                   .Arg<ffi::BufferR1<ffi::S32>>()
                   .Ret<ffi::BufferR2<ffi::S32>>()
                   .Attr<int64_t>("pair_bits")
                   .Attr<int64_t>("lanes"))

}  // namespace harness
