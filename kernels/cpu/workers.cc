#include "workers.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace harness {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int64_t kCyclesPerThread = 3000;  // Less work than this does not repay a hand-off.
constexpr int64_t kShortestRangeCycles = 1000;
constexpr int64_t kLongestRangeCycles = 500000;
constexpr int kSpinsBeforeYielding = 1000;

// Waking a pool thread takes longer than a whole matmul does in decoding, so one that has
// woken stays this long for the next loop.
constexpr std::chrono::microseconds kLinger(50), kLingerWhileHeld(1000);
// How long the maker of a loop spins for the others' last ranges. They take longer only if they have lost their core.
constexpr std::chrono::microseconds kPatience(250);

alignas(64) std::atomic<int64_t> holds{0};

void Pause() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ __volatile__("isb");  // On most cores `yield` takes no time at all.
#endif
}

template <typename Condition>
void SpinUntil(Condition condition) {
  for (int64_t spins = 0; !condition(); ++spins) {
    if (spins > kSpinsBeforeYielding) std::this_thread::yield();
    Pause();
  }
}

// A spin lock. Unlike std::mutex, it never puts a thread to sleep.
class SpinLock {
 public:
  void lock() {
    SpinUntil([&] { return !held_.load(std::memory_order_relaxed) && !held_.exchange(true); });
  }
  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> held_{false};
};

// Limits the threads of a loop while other processes want the same cores.
//
// A thread that loses its core within a range holds up the whole loop for a time slice, which is as long as hundreds of
// loops. Fewer threads that keep their cores are then quicker. No result depends on this, so races do no harm.
class Throttle {
 public:
  // Returns how many of the pool's threads a loop may have now.
  int64_t Allowed(int64_t threads, Clock::time_point now) {
    Clock::time_point began = period_began_.load(std::memory_order_relaxed);
    if (now - began > kPeriod && period_began_.compare_exchange_strong(began, now)) {
      const int64_t used = std::min(limit_.load(), threads);
      if (Clock::duration(stalled_.exchange(0)) * kTolerance > now - began) {
        limit_ = std::max<int64_t>(used * 2 / 3, 1);
        raise_after_ = now + kRespite;
      } else if (now > raise_after_.load()) {
        limit_ = now - began > kRespite ? INT64_MAX : used + CeilDiv(used, 4);
      }
    }
    return std::min(limit_.load(std::memory_order_relaxed), threads);
  }

  void NoteStall(Clock::duration time) { stalled_ += time.count(); }

 private:
  static constexpr std::chrono::milliseconds kPeriod{50}, kRespite{500};
  static constexpr int kTolerance = 6;  // Stalls may take one part in this of a period.

  std::atomic<Clock::time_point> period_began_{Clock::time_point()}, raise_after_{Clock::time_point()};
  std::atomic<Clock::rep> stalled_{0};
  std::atomic<int64_t> limit_{INT64_MAX};
};

Throttle throttle;

// Each thread works through a share of its own, so that what it prefetches is what it needs next, and then
// helps with the others. One that arrives after the end claims nothing, and touches only the counters.
class Loop {
 public:
  Loop(Workers::Task body, int64_t count, int64_t cycles, int64_t threads)
      : body_(std::move(body)),
        shortest_(CeilDiv(kShortestRangeCycles, cycles)),
        longest_(CeilDiv(kLongestRangeCycles, cycles)),
        shares_(threads),
        unfinished_(count) {
    for (int64_t i = 0; i < threads; ++i) {
      shares_[i].next.store(count * i / threads, std::memory_order_relaxed);
      shares_[i].end = count * (i + 1) / threads;
    }
  }

  int64_t threads() const { return shares_.size(); }
  bool finished() const { return unfinished_.load() == 0; }

  // The thread that made the loop is number 0.
  int64_t Arrive() { return arrivals_.fetch_add(1, std::memory_order_relaxed) + 1; }

  void Work(int64_t own) {
    int64_t done = 0;
    for (int64_t i = 0; i < threads(); ++i) done += Drain(shares_[(own + i) % threads()], own);
    if (done && unfinished_.fetch_sub(done) == done && has_sleeper_.load()) {
      const std::lock_guard guard(sleep_lock_);
      ended_.notify_one();
    }
  }

  // Waits for the ranges that others are running. Yielding would give the core away for a whole time slice, where a
  // sleeper is woken as soon as they end.
  void Await(Clock::time_point spin_until) {
    while (!finished() && Clock::now() < spin_until) Pause();
    if (finished()) return;
    std::unique_lock guard(sleep_lock_);
    has_sleeper_.store(true);
    ended_.wait(guard, [&] { return finished(); });
  }

 private:
  struct alignas(64) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };

  // Ranges shrink towards the end of a share, so that the threads finish together.
  int64_t Drain(Share& share, int64_t worker) {
    int64_t begin = share.next.load(std::memory_order_relaxed), done = 0;
    while (begin < share.end) {
      const int64_t end = std::min(share.end, begin + std::clamp((share.end - begin) / 4, shortest_, longest_));
      if (!share.next.compare_exchange_weak(begin, end, std::memory_order_relaxed)) continue;
      body_(begin, end, worker);
      done += end - begin;
      begin = end;
    }
    return done;
  }

  const Workers::Task body_;
  const int64_t shortest_, longest_;
  std::vector<Share> shares_;
  std::atomic<int64_t> arrivals_{0}, unfinished_;
  std::atomic<bool> has_sleeper_{false};
  std::mutex sleep_lock_;
  std::condition_variable ended_;
};

// The pool threads that are on loan to these kernels, and the places open to them in running loops.
class Crew {
 public:
  // Opens places in `loop`, and returns how many more threads have to be sent to `Serve`.
  int64_t Open(const std::shared_ptr<Loop>& loop, int64_t largest_crew) {
    const std::lock_guard guard(lock_);
    places_.insert(places_.end(), loop->threads() - 1, loop);
    any_place_.store(true, std::memory_order_relaxed);
    const int64_t wanted = std::min(busy_.load() + static_cast<int64_t>(places_.size()), largest_crew);
    const int64_t missing = std::max<int64_t>(wanted - size_, 0);
    size_ += missing;
    return missing;
  }

  void Close(const std::shared_ptr<Loop>& loop) {
    if (!any_place_.load(std::memory_order_relaxed)) return;
    const std::lock_guard guard(lock_);
    places_.erase(std::remove(places_.begin(), places_.end(), loop), places_.end());
    any_place_.store(!places_.empty(), std::memory_order_relaxed);
  }

  void Serve() {
    while (const std::shared_ptr<Loop> loop = TakePlace()) {
      loop->Work(loop->Arrive());
      --busy_;
    }
  }

 private:
  // Returns null if no loop came while the thread waited. It has then left the crew.
  std::shared_ptr<Loop> TakePlace() {
    const Clock::time_point began = Clock::now();
    const auto late = [&] {
      return Clock::now() - began > (holds.load(std::memory_order_relaxed) ? kLingerWhileHeld : kLinger);
    };
    while (true) {
      SpinUntil([&] { return any_place_.load(std::memory_order_relaxed) || late(); });
      const std::lock_guard guard(lock_);
      if (!places_.empty()) {
        std::shared_ptr<Loop> loop = std::move(places_.back());
        places_.pop_back();
        any_place_.store(!places_.empty(), std::memory_order_relaxed);
        ++busy_;
        return loop;
      }
      if (late()) {
        --size_;
        return nullptr;
      }
    }
  }

  SpinLock lock_;
  std::vector<std::shared_ptr<Loop>> places_;
  std::atomic<bool> any_place_{false};
  int64_t size_ = 0;  // Counts the threads that are on their way, too.
  std::atomic<int64_t> busy_{0};
};

Crew& crew = *new Crew;  // Never destroyed, since a thread may still linger as the process exits.

}  // namespace

Workers::Hold::Hold() { ++holds; }
Workers::Hold::~Hold() { --holds; }

Workers::Workers(xla::ffi::ThreadPool& pool) : pool_(pool), threads_(std::max<int64_t>(pool.num_threads(), 1)) {}

void Workers::Run(int64_t count, int64_t cycles, Task body) const {
  int64_t threads = std::min({threads_, count, count * cycles / kCyclesPerThread});
  if (threads > 1) threads = std::min(threads, throttle.Allowed(threads_, Clock::now()));
  if (threads <= 1) return body(0, count, 0);
  Share(count, cycles, threads, std::move(body));
}

// An exception would leave the other threads in a body whose memory is gone.
void Workers::Share(int64_t count, int64_t cycles, int64_t threads, Task body) const noexcept {
  const auto loop = std::make_shared<Loop>(std::move(body), count, cycles, threads);
  for (int64_t missing = crew.Open(loop, threads_ - 1); missing > 0; --missing) pool_.Schedule([] { crew.Serve(); });
  const Clock::time_point began = Clock::now();
  loop->Work(0);
  crew.Close(loop);

  if (loop->finished()) return;

  // Only ranges that are already running are waited for, so a busy pool cannot deadlock this.
  const Clock::time_point waiting_since = Clock::now();
  loop->Await(waiting_since + kPatience);
  // With few and long items, the last one may well take as long as this thread's own did.
  const Clock::duration stall = Clock::now() - waiting_since - (waiting_since - began);
  if (stall > kPatience) throttle.NoteStall(stall);
}

}  // namespace harness
