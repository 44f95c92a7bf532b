// The matmul's entry point.
#include <string>

#include "product.h"
#include "stack_call.h"

namespace harness {
namespace {

ffi::Error Matmul(ffi::ThreadPool pool, ffi::BufferR3<ffi::F32> x, ffi::BufferR1<ffi::S32> index,
                  ffi::RemainingArgs arrays, ffi::ResultBufferR3<ffi::F32> out, ffi::Span<const int64_t> numbers,
                  int64_t lanes) {
  Stack stack;
  StackReader reader(arrays, numbers, WidestBuild(lanes));
  if (!reader.Read(stack)) return ffi::Error::InvalidArgument(std::string("matmul: ") + reader.problem());
  const int64_t batch = x.dimensions()[0], m = x.dimensions()[1];
  if (!HasShape(x, {batch, m, stack.columns}) || !HasShape(index, {batch}) || !HasShape(*out, {batch, m, stack.rows})) {
    return ffi::Error::InvalidArgument("matmul: the shapes of the input and the result do not fit the matrix");
  }

  std::vector<Product> products;
  for (int64_t b = 0; b < batch; ++b) {
    float* const y = out->typed_data() + b * m * stack.rows;
    if (const int64_t matrix = index.typed_data()[b]; stack.Holds(matrix)) {
      products.push_back({&stack, matrix, m, x.typed_data() + b * m * stack.columns, y});
    } else {
      std::fill_n(y, m * stack.rows, 0.0f);
    }
  }
  HARNESS_CHOOSE(Multiply, lanes)(products, Workers(pool));
  return ffi::Error::Success();
}

}  // namespace

HARNESS_PUBLIC int64_t harness_lanes(int64_t most) { return WidestBuild(most); }

#ifdef HARNESS_HAS_DOT_PRODUCTS
HARNESS_PUBLIC int64_t harness_has_dot_products() { return HasDotProducts(); }
#endif

HARNESS_EXPORT(harness_matmul, Matmul,
               ffi::Ffi::Bind()
                   .Ctx<ffi::ThreadPool>()
                   .Arg<ffi::BufferR3<ffi::F32>>()
                   .Arg<ffi::BufferR1<ffi::S32>>()
                   .RemainingArgs()
                   .Ret<ffi::BufferR3<ffi::F32>>()
                   .Attr<ffi::Span<const int64_t>>("numbers")
                   .Attr<int64_t>("lanes"))

}  // namespace harness
