// Working memory.
#pragma once

#include <cstdint>
#include <memory>

#include "sanitizer.h"

namespace harness {

// It starts on a cache line, and only ever grows. That would hide overruns, so the sanitized build allocates each time.
template <typename T>
class Scratch {
 public:
  // What it held before may be lost. One more line can be read and written past the end.
  T* Room(int64_t count) {
    if (const int64_t lines = count * sizeof(T) / sizeof(Line) + 2; lines > capacity_ || kSanitized) {
      lines_.reset(new Line[lines]);
      capacity_ = lines;
      const char* const start = reinterpret_cast<const char*>(lines_.get());
      Forbid(start + count * sizeof(T) + sizeof(Line), start + lines * sizeof(Line));
    }
    return reinterpret_cast<T*>(lines_.get());
  }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };

  std::unique_ptr<Line[]> lines_;
  int64_t capacity_ = 0;
};

}  // namespace harness
