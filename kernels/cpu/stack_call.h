// Reads a stack from what XLA passes, and checks it, so that the arithmetic need not.
#pragma once

#include "call.h"
#include "stack.h"

namespace harness {

// Whether this is an Arm CPU with the dot-product extension, and the library has the kernels for it.
bool HasDotProducts();

// Takes arrays and numbers from the front, in the order in which product/cpu.py lists them.
class StackReader {
 public:
  StackReader(ffi::RemainingArgs arrays, ffi::Span<const int64_t> numbers, int64_t lanes, size_t first_array = 0)
      : arrays_(arrays), numbers_(numbers), lanes_(lanes), next_array_(first_array) {}

  // False if the next stack is invalid. `problem` then says how.
  bool Read(Stack& stack);
  const char* problem() const { return problem_; }

 private:
  int64_t Number();
  Variant ReadVariant();
  template <ffi::DataType kType, typename T>
  void Array(bool present, const T*& data, ffi::Span<const int64_t>& shape);

  const ffi::RemainingArgs arrays_;
  const ffi::Span<const int64_t> numbers_;
  const int64_t lanes_;
  size_t next_array_, next_number_ = 0;
  const char* problem_ = nullptr;
};

}  // namespace harness
