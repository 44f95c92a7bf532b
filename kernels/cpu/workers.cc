#include "workers.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <thread>

#include "xla/ffi/api/ffi.h"

namespace harness {
namespace {

constexpr int64_t kCyclesPerThread = 8000;  // Less work than this does not repay a hand-off.
constexpr int64_t kShortestRangeCycles = 2000;
constexpr int64_t kLongestRangeCycles = 500000;
constexpr int kSpinsBeforeYielding = 20000;

struct Loop {
  std::function<void(int64_t, int64_t)> body;
  int64_t count, threads, shortest, longest;
  std::atomic<int64_t> claimed{0}, finished{0};

  // Ranges start long, which suits the prefetcher, and shrink so that the threads end together.
  void Work() {
    int64_t begin = claimed.load(std::memory_order_relaxed), done = 0;
    while (begin < count) {
      const int64_t end = std::min(count, begin + std::clamp((count - begin) / (2 * threads), shortest, longest));
      if (!claimed.compare_exchange_weak(begin, end, std::memory_order_relaxed)) continue;
      body(begin, end);
      done += end - begin;
      begin = end;
    }
    if (done) finished.fetch_add(done, std::memory_order_release);
  }
};

}  // namespace

void Workers::Run(int64_t count, int64_t cycles, std::function<void(int64_t, int64_t)> body) const {
  const int64_t threads = std::min({pool_.num_threads(), count, count * cycles / kCyclesPerThread});
  if (threads <= 1) return body(0, count);

  // A pool thread may start after this call has returned. It then claims nothing, and touches only the counters.
  const auto loop = std::make_shared<Loop>();
  loop->body = std::move(body);
  loop->count = count;
  loop->threads = threads;
  loop->shortest = CeilDiv(kShortestRangeCycles, cycles);
  loop->longest = CeilDiv(kLongestRangeCycles, cycles);
  for (int64_t i = 1; i < threads; ++i) pool_.Schedule([loop] { loop->Work(); });
  loop->Work();

  // Only ranges that are already running are waited for, so a busy pool cannot deadlock this.
  for (int64_t spins = 0; loop->finished.load(std::memory_order_acquire) < count; ++spins) {
    if (spins > kSpinsBeforeYielding) std::this_thread::yield();
  }
}

}  // namespace harness
