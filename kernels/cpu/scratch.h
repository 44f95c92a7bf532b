// Working memory.
#pragma once

#include <cstdint>
#include <memory>

namespace harness {

// It starts on a cache line, and only ever grows.
template <typename T>
class Scratch {
 public:
  // What it held before may be lost. One more line can be read and written past the end.
  T* Room(int64_t count) {
    if (const int64_t lines = count * sizeof(T) / sizeof(Line) + 2; lines > capacity_) {
      lines_.reset(new Line[lines]);
      capacity_ = lines;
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
