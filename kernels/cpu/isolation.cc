#include "isolation.h"

#include <algorithm>
#include <deque>
#include <map>
#include <new>
#include <vector>

namespace harness {
namespace {

constexpr std::align_val_t kAlignment{64};

class Copies {
 public:
  ~Copies() {
    for (const auto& [original, copy] : copies_) operator delete(copy, kAlignment);
  }

  // A result that is aliased to an argument shares its copy.
  std::vector<void*> Of(void** buffers, int64_t count) {
    std::vector<void*> isolated;
    for (int64_t i = 0; i < count; ++i) {
      const Memory original = MemoryOf(buffers[i]);
      char*& copy = copies_[original];
      if (!copy) {
        copy = static_cast<char*>(operator new(original.second, kAlignment));
        std::copy_n(original.first, original.second, copy);
      }
      XLA_FFI_Buffer& buffer = buffers_.emplace_back(*static_cast<XLA_FFI_Buffer*>(buffers[i]));
      buffer.data = copy;
      isolated.push_back(&buffer);
    }
    return isolated;
  }

  void WriteBack(void** buffers, int64_t count) const {
    for (int64_t i = 0; i < count; ++i) {
      const Memory original = MemoryOf(buffers[i]);
      std::copy_n(copies_.at(original), original.second, original.first);
    }
  }

 private:
  using Memory = std::pair<char*, size_t>;

  static Memory MemoryOf(void* buffer) {
    const xla::ffi::AnyBuffer array(static_cast<XLA_FFI_Buffer*>(buffer));
    return {static_cast<char*>(array.untyped_data()), array.size_bytes()};
  }

  std::map<Memory, char*> copies_;
  std::deque<XLA_FFI_Buffer> buffers_;
};

}  // namespace

XLA_FFI_Error* CallIsolated(const xla::ffi::Ffi& handler, XLA_FFI_CallFrame* frame) {
  if (frame->extension_start) return handler.Call(frame);  // XLA asks about the handler, and passes no arrays.
  Copies copies;
  std::vector<void*> arguments = copies.Of(frame->args.args, frame->args.size);
  std::vector<void*> results = copies.Of(frame->rets.rets, frame->rets.size);
  XLA_FFI_CallFrame isolated = *frame;
  isolated.args.args = arguments.data();
  isolated.rets.rets = results.data();
  XLA_FFI_Error* const error = handler.Call(&isolated);
  copies.WriteBack(frame->rets.rets, frame->rets.size);
  return error;
}

}  // namespace harness
