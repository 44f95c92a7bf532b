// A parallel loop on XLA's thread pool.
#pragma once

#include <cstdint>
#include <functional>

namespace xla::ffi {
class ThreadPool;
}

// The arithmetic is compiled once for each instruction set, in a namespace of its own.
#define HARNESS_FOR_EACH_BUILD(declaration) \
  namespace portable { declaration; }       \
  namespace neon { declaration; }           \
  namespace avx2 { declaration; }           \
  namespace avx512 { declaration; }

namespace harness {

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

class Workers {
 public:
  // While one exists, a thread that has joined a loop waits longer for the next.
  struct Hold {
    Hold();
    ~Hold();
  };

  explicit Workers(xla::ffi::ThreadPool& pool);

  int64_t threads() const { return threads_; }

  // The calling thread and no other, for loops inside the body of a loop.
  Workers Alone() const { return Workers(pool_, 1); }

  // Calls `body(begin, end)` on ranges that cover 0 ... count, and returns when all are done.
  // `cycles` is a rough cost of one item. The ranges vary from run to run, so no result may depend on them.
  template <typename Body>
  void ForRanges(int64_t count, int64_t cycles, const Body& body) const {
    ForRangesByWorker(count, cycles, [&](int64_t begin, int64_t end, int64_t) { body(begin, end); });
  }

  // The same, with a third argument below `threads()` that no two threads share.
  template <typename Body>
  void ForRangesByWorker(int64_t count, int64_t cycles, const Body& body) const {
    Run(count, cycles, std::cref(body));
  }

  using Task = std::function<void(int64_t, int64_t, int64_t)>;

 private:
  Workers(xla::ffi::ThreadPool& pool, int64_t threads) : pool_(pool), threads_(threads) {}

  void Run(int64_t count, int64_t cycles, Task body) const;
  void Share(int64_t count, int64_t cycles, int64_t threads, Task body) const noexcept;

  xla::ffi::ThreadPool& pool_;
  const int64_t threads_;
};

}  // namespace harness
