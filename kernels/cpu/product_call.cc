// The product's entry point: it checks what XLA passes, so that the arithmetic need not.
#include "call.h"
#include "product.h"

namespace harness {
namespace {

bool IsPowerOfTwo(int64_t value) { return value > 0 && (value & (value - 1)) == 0; }

bool HasValidFormat(const Product& p) {
  const bool group_fits = p.group == p.padded() || (IsPowerOfTwo(p.group) && p.group < p.padded());
  const bool hadamard_fits = IsPowerOfTwo(p.hadamard) && p.padded() % p.hadamard == 0;
  return p.bits >= 2 && p.bits <= 8 && p.group >= kChunk && group_fits && hadamard_fits;
}

// A format without zeros or multipliers passes an empty array for them.
ffi::Error Matmul(ffi::ThreadPool pool, ffi::BufferR3<ffi::F32> x, ffi::BufferR1<ffi::S32> index,
                  ffi::BufferR4<ffi::U32> words, ffi::BufferR4<ffi::BF16> scales, ffi::Buffer<ffi::U8> zeros,
                  ffi::Buffer<ffi::BF16> multipliers, ffi::ResultBufferR3<ffi::F32> out, int64_t bits, int64_t group,
                  int64_t hadamard, bool wants_portable) {
  Product p;
  p.x = x.typed_data();
  p.index = index.typed_data();
  p.words = words.typed_data();
  p.scales = scales.typed_data();
  p.zeros = zeros.element_count() ? zeros.typed_data() : nullptr;
  p.multipliers = multipliers.element_count() ? multipliers.typed_data() : nullptr;
  p.out = out->typed_data();
  p.batch = x.dimensions()[0];
  p.m = x.dimensions()[1];
  p.columns = x.dimensions()[2];
  p.count = words.dimensions()[0];
  p.rows = out->dimensions()[2];
  p.bits = bits;
  p.group = group;
  p.hadamard = hadamard;

  if (!HasValidFormat(p)) return ffi::Error::InvalidArgument("matmul: bits, group or hadamard is out of range");
  const auto per_group = {p.count, p.tiles(), p.groups(), kTile};
  const bool fits = HasShape(index, {p.batch}) && HasShape(*out, {p.batch, p.m, p.rows}) &&
                    HasShape(words, {p.count, p.tiles(), p.padded() / kChunk * bits, kTile}) &&
                    HasShape(scales, per_group) && (!p.zeros || HasShape(zeros, per_group)) &&
                    (!p.multipliers || HasShape(multipliers, {p.count, p.padded()}));
  if (!fits) return ffi::Error::InvalidArgument("matmul: the shapes of the arrays do not fit the format");

  if (out->element_count()) HARNESS_CHOOSE(Multiply, wants_portable)(p, Workers(pool));
  return ffi::Error::Success();
}

}  // namespace

HARNESS_EXPORT(harness_matmul);
XLA_FFI_DEFINE_HANDLER_SYMBOL(harness_matmul, Matmul,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::BufferR3<ffi::F32>>()
                                  .Arg<ffi::BufferR1<ffi::S32>>()
                                  .Arg<ffi::BufferR4<ffi::U32>>()
                                  .Arg<ffi::BufferR4<ffi::BF16>>()
                                  .Arg<ffi::Buffer<ffi::U8>>()
                                  .Arg<ffi::Buffer<ffi::BF16>>()
                                  .Ret<ffi::BufferR3<ffi::F32>>()
                                  .Attr<int64_t>("bits")
                                  .Attr<int64_t>("group")
                                  .Attr<int64_t>("hadamard")
                                  .Attr<bool>("portable"));

}  // namespace harness
