// The product's entry point: it checks what XLA passes, so that the arithmetic need not.
#include "call.h"
#include "product.h"

namespace harness {
namespace {

bool IsPowerOfTwo(int64_t value) { return value > 0 && (value & (value - 1)) == 0; }

bool HasValidFormat(const Product& p) {
  const bool group_fits = p.group == p.padded() || (IsPowerOfTwo(p.group) && p.group < p.padded());
  const bool hadamard_fits = IsPowerOfTwo(p.hadamard) && p.padded() % p.hadamard == 0;
  const bool row_hadamard_fits = IsPowerOfTwo(p.row_hadamard) && p.tiles() * kTile % p.row_hadamard == 0 &&
                                 (p.row_hadamard > 1) == (p.row_multipliers != nullptr);
  const bool code_fits = p.trellis() ? p.group == p.padded() && !p.zeros && !p.levels && !p.positions &&
                                           p.trellis_multiplier > 0 && p.trellis_multiplier < 4096 &&
                                           p.trellis_slope >= 0 && p.trellis_slope <= 255
                                     : !(p.levels && p.zeros);
  return p.bits >= 2 && p.bits <= 8 && p.group >= kChunk && group_fits && hadamard_fits && row_hadamard_fits &&
         code_fits;
}

// An array that the format lacks is passed as an empty one.
template <typename Buffer>
auto* DataOrNull(const Buffer& buffer) {
  return buffer.element_count() ? buffer.typed_data() : nullptr;
}

ffi::Error Matmul(ffi::ThreadPool pool, ffi::BufferR3<ffi::F32> x, ffi::BufferR1<ffi::S32> index,
                  ffi::BufferR4<ffi::U32> words, ffi::BufferR4<ffi::BF16> scales, ffi::Buffer<ffi::U8> zeros,
                  ffi::Buffer<ffi::BF16> multipliers, ffi::Buffer<ffi::S16> levels, ffi::Buffer<ffi::U32> positions,
                  ffi::Buffer<ffi::BF16> row_multipliers, ffi::ResultBufferR3<ffi::F32> out, int64_t bits,
                  int64_t group, int64_t hadamard, int64_t row_hadamard, int64_t trellis_multiplier,
                  int64_t trellis_slope, int64_t lanes) {
  Product p;
  p.x = x.typed_data();
  p.index = index.typed_data();
  p.words = words.typed_data();
  p.scales = scales.typed_data();
  p.zeros = DataOrNull(zeros);
  p.multipliers = DataOrNull(multipliers);
  p.levels = DataOrNull(levels);
  p.positions = DataOrNull(positions);
  p.row_multipliers = DataOrNull(row_multipliers);
  p.out = out->typed_data();
  p.batch = x.dimensions()[0];
  p.m = x.dimensions()[1];
  p.columns = x.dimensions()[2];
  p.count = words.dimensions()[0];
  p.rows = out->dimensions()[2];
  p.bits = bits;
  p.group = group;
  p.hadamard = hadamard;
  p.row_hadamard = row_hadamard;
  p.trellis_multiplier = trellis_multiplier;
  p.trellis_slope = trellis_slope;

  if (!HasValidFormat(p)) return ffi::Error::InvalidArgument("matmul: the format is not valid for this shape");
  const auto per_group = {p.count, p.tiles(), p.groups(), p.tile_scales() ? 1 : kTile};
  const bool fits = HasShape(index, {p.batch}) && HasShape(*out, {p.batch, p.m, p.rows}) &&
                    HasShape(words, {p.count, p.tiles(), p.chunks() * bits, kTile}) && HasShape(scales, per_group) &&
                    (!p.zeros || HasShape(zeros, per_group)) &&
                    (!p.multipliers || HasShape(multipliers, {p.count, p.padded()})) &&
                    (!p.levels || HasShape(levels, {p.count, int64_t{1} << bits})) &&
                    (!p.positions || HasShape(positions, {p.count, p.tiles(), p.chunks() * 2, kTile})) &&
                    (!p.row_multipliers || HasShape(row_multipliers, {p.count, p.tiles() * kTile}));
  if (!fits) return ffi::Error::InvalidArgument("matmul: the shapes of the arrays do not fit the format");

  if (out->element_count()) HARNESS_CHOOSE(Multiply, lanes)(p, Workers(pool));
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
                                  .Arg<ffi::Buffer<ffi::S16>>()
                                  .Arg<ffi::Buffer<ffi::U32>>()
                                  .Arg<ffi::Buffer<ffi::BF16>>()
                                  .Ret<ffi::BufferR3<ffi::F32>>()
                                  .Attr<int64_t>("bits")
                                  .Attr<int64_t>("group")
                                  .Attr<int64_t>("hadamard")
                                  .Attr<int64_t>("row_hadamard")
                                  .Attr<int64_t>("trellis_multiplier")
                                  .Attr<int64_t>("trellis_slope")
                                  .Attr<int64_t>("lanes"));

}  // namespace harness
