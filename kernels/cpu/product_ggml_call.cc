// The entry point of the matmul with ggml's block types: it checks what XLA passes, so that the arithmetic need not.
#include <cstring>

#include "call.h"
#include "product_ggml.h"

namespace harness {
namespace {

bool IsValid(const GgmlType& t, int64_t table_size) {
  const auto within = [](int64_t value, int64_t low, int64_t high) { return low <= value && value <= high; };
  const bool has_sizes = IsPowerOfTwo(t.block) && IsPowerOfTwo(t.group) && within(t.group, 8, t.block) &&
                         t.block <= kLargestGgmlBlock && within(t.code_bits, 1, 30) && within(t.multiple_bits, 0, 8) &&
                         within(t.has_minimums, 0, t.multiple_bits > 0) && within(t.point_bits, 0, 10);
  if (!has_sizes) return false;
  if (t.point_bits) return (t.point_size == 4 || t.point_size == 8) && table_size == t.point_size << t.point_bits;
  return table_size == 0 || table_size == int64_t{1} << t.code_bits;
}

ffi::Error Multiply(ffi::ThreadPool pool, ffi::BufferR3<ffi::F32> x, ffi::BufferR1<ffi::S32> index,
                    ffi::BufferR4<ffi::U32> words, ffi::BufferR4<ffi::F16> scales, ffi::BufferR1<ffi::S8> table,
                    ffi::ResultBufferR3<ffi::F32> y, ffi::Span<const int64_t> numbers, float offset, float step,
                    int64_t lanes) {
  const auto misfit = [] { return ffi::Error::InvalidArgument("matmul: the shapes do not fit the block type"); };
  GgmlProduct p;
  if (numbers.size() * sizeof(int64_t) != sizeof(GgmlType)) return misfit();
  std::memcpy(&p.type, numbers.begin(), sizeof(GgmlType));
  const GgmlType& t = p.type;
  if (!IsValid(t, table.element_count())) return misfit();
  p.batch = x.dimensions()[0];
  p.m = x.dimensions()[1];
  p.blocks = x.dimensions()[2] / t.block;
  p.count = words.dimensions()[0];
  p.tiles = words.dimensions()[1];
  const bool fits = HasShape(x, {p.batch, p.m, p.blocks * t.block}) && HasShape(index, {p.batch}) &&
                    HasShape(words, {p.count, p.tiles, p.blocks * t.words(), kGgmlTile}) &&
                    HasShape(scales, {p.count, p.tiles, p.blocks * (1 + t.has_minimums), kGgmlTile}) &&
                    HasShape(*y, {p.batch, p.m, p.tiles * kGgmlTile});
  if (!fits) return misfit();

  p.offset = offset;
  p.step = step;
  p.table = table.element_count() ? table.typed_data() : nullptr;
  p.x = x.typed_data();
  p.index = index.typed_data();
  p.words = words.typed_data();
  p.scales = scales.typed_data();
  p.y = y->typed_data();
  if (y->element_count()) HARNESS_CHOOSE(MultiplyGgml, lanes)(p, Workers(pool));
  return ffi::Error::Success();
}

}  // namespace

HARNESS_EXPORT(harness_ggml_matmul, Multiply,
               ffi::Ffi::Bind()
                   .Ctx<ffi::ThreadPool>()
                   .Arg<ffi::BufferR3<ffi::F32>>()
                   .Arg<ffi::BufferR1<ffi::S32>>()
                   .Arg<ffi::BufferR4<ffi::U32>>()
                   .Arg<ffi::BufferR4<ffi::F16>>()
                   .Arg<ffi::BufferR1<ffi::S8>>()
                   .Ret<ffi::BufferR3<ffi::F32>>()
                   .Attr<ffi::Span<const int64_t>>("numbers")
                   .Attr<float>("offset")
                   .Attr<float>("step")
                   .Attr<int64_t>("lanes"))

}  // namespace harness
