// The lattice search's entry point: it checks what XLA passes, so that the arithmetic need not.
#include "call.h"
#include "lattice.h"

namespace harness {
namespace {

ffi::Error NearestPoints(ffi::ThreadPool pool, ffi::BufferR2<ffi::F32> targets, ffi::BufferR1<ffi::F32> weights,
                         ffi::BufferR1<ffi::F32> levels, ffi::BufferR2<ffi::S32> halves, ffi::BufferR2<ffi::F32> points,
                         ffi::ResultBufferR1<ffi::S32> codes, ffi::ResultBufferR2<ffi::F32> values, bool even_signs,
                         int64_t lanes) {
  const int64_t n = targets.dimensions()[1], level_count = levels.dimensions()[0];
  const int64_t count = points.dimensions()[0], size = points.dimensions()[1];
  const bool fits = (size == 4 || size == kLatticeUnit) && IsPowerOfTwo(count) && count <= kMostPoints &&
                    level_count <= MostLevels(size) && HasShape(targets, {kLatticeUnit, n}) &&
                    HasShape(weights, {kLatticeUnit}) && HasShape(halves, {count, 2}) && HasShape(*codes, {n}) &&
                    HasShape(*values, {kLatticeUnit, n});
  if (!fits) return ffi::Error::InvalidArgument("nearest_points: the shapes do not fit a lattice");
  const int64_t pair_count = level_count * level_count, half_count = size == 4 ? pair_count : pair_count * pair_count;
  const int32_t* numbers = halves.typed_data();
  if (std::any_of(numbers, numbers + 2 * count, [&](int32_t half) { return half < 0 || half >= half_count; })) {
    return ffi::Error::InvalidArgument("nearest_points: a point has a level that is not listed");
  }

  LatticeSearch s;
  s.targets = targets.typed_data();
  s.weights = weights.typed_data();
  s.levels = levels.typed_data();
  s.halves = numbers;
  s.points = points.typed_data();
  s.codes = codes->typed_data();
  s.values = values->typed_data();
  s.n = n;
  s.level_count = level_count;
  s.point_count = count;
  s.point_size = size;
  s.even_signs = even_signs;
  if (n) HARNESS_CHOOSE(SearchLattice, lanes)(s, Workers(pool));
  return ffi::Error::Success();
}

}  // namespace

HARNESS_EXPORT(harness_lattice, NearestPoints,
               ffi::Ffi::Bind()
                   .Ctx<ffi::ThreadPool>()
                   .Arg<ffi::BufferR2<ffi::F32>>()
                   .Arg<ffi::BufferR1<ffi::F32>>()
                   .Arg<ffi::BufferR1<ffi::F32>>()
                   .Arg<ffi::BufferR2<ffi::S32>>()
                   .Arg<ffi::BufferR2<ffi::F32>>()
                   .Ret<ffi::BufferR1<ffi::S32>>()
                   .Ret<ffi::BufferR2<ffi::F32>>()
                   .Attr<bool>("even_signs")
                   .Attr<int64_t>("lanes"))

}  // namespace harness
