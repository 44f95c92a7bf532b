// A parallel loop on XLA's thread pool.
#pragma once

#include <cstdint>
#include <functional>

namespace xla::ffi {
class ThreadPool;
}

namespace harness {

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

class Workers {
 public:
  explicit Workers(xla::ffi::ThreadPool& pool) : pool_(pool) {}

  int64_t threads() const;

  // Calls `body(begin, end)` on ranges that cover 0 ... count, and returns when all are done.
  // `cycles` is a rough cost of one item. The ranges vary from run to run, so no result may depend on them.
  template <typename Body>
  void ForRanges(int64_t count, int64_t cycles, const Body& body) const {
    Run(count, cycles, std::cref(body));
  }

 private:
  void Run(int64_t count, int64_t cycles, std::function<void(int64_t, int64_t)> body) const;

  xla::ffi::ThreadPool& pool_;
};

}  // namespace harness
