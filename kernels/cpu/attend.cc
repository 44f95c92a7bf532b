// Attention with an online softmax (Milakov and Gimelshein, 2018). One thread computes all of a query's
// result, in an order that the shapes fix.
#include "attend.h"

#include <algorithm>
#include <cmath>

#include "scratch.h"
#include "simd.h"

namespace harness::HARNESS_ISA {
namespace {

constexpr int kVectors = kPage / kLanes;
constexpr int kRegisterRows = 6;
constexpr int64_t kQueries = 8 * kRegisterRows;  // Queries that share one pass over the cache.
constexpr int64_t kSpan = 4 * kPage;             // Positions between two updates of the softmax.
constexpr int64_t kCacheLine = 64;

void Assign(float& to, float value) { to = value; }

void Assign(uint16_t& to, float value) {
  const uint32_t bits = BitCast<uint32_t>(value);
  to = value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // To nearest, ties to even.
}

template <typename T>
struct Strided {
  T* data;
  int64_t stride;
  T* operator[](int64_t row) const { return data + row * stride; }
  Strided From(int64_t row) const { return {(*this)[row], stride}; }
};

// Blocks of 16 columns, `step` values apart.
template <typename T>
struct Blocks {
  Strided<const T> first;
  int64_t step;
};

template <int kRows, int kBlocks, bool kAccumulate, typename T>
__attribute__((noinline, flatten)) void MultiplyBlock(Strided<float> a, Blocks<T> b, int64_t depth, Strided<float> c) {
  constexpr int kWidth = kBlocks * kVectors;
  Floats sums[kRows][kWidth];
  Unroll<kRows>([&](auto r) {
    Unroll<kWidth>([&](auto v) { sums[r][v] = kAccumulate ? LoadFloats(c[r] + v * kLanes) : Floats{}; });
  });
  int64_t i = 0;
  do {
    Floats right[kWidth];
    Unroll<kWidth>([&](auto v) { right[v] = LoadFloats(b.first[i] + v / kVectors * b.step + v % kVectors * kLanes); });
    Unroll<kRows>([&](auto r) {
      const Floats left = Splat(a[r][i]);
      Unroll<kWidth>([&](auto v) { sums[r][v] = Fma(left, right[v], sums[r][v]); });
    });
  } while (++i < depth);
  Unroll<kRows>([&](auto r) { Unroll<kWidth>([&](auto v) { Store(c[r] + v * kLanes, sums[r][v]); }); });
}

// c[rows, 16 * blocks] is set to, or increased by, a[rows, depth] @ b[depth, 16 * blocks].
template <bool kAccumulate, typename T>
void Multiply(Strided<float> a, Blocks<T> b, int64_t blocks, int64_t rows, int64_t depth, Strided<float> c) {
  for (int64_t r = 0; r < rows; r += kRegisterRows) {
    WithConstant<1, kRegisterRows>(std::min<int64_t>(rows - r, kRegisterRows), [&](auto height) {
      constexpr int kRows = decltype(height)::value, kMost = kLanes == 16 ? 4 : kLanes == 8 && kRows <= 2 ? 2 : 1;
      for (int64_t i = 0; i < blocks; i += kMost) {
        const Blocks<T> own{{b.first.data + i * b.step, b.first.stride}, b.step};
        const Strided<float> out{c[r] + i * kPage, c.stride};
        WithConstant<1, kMost>(blocks - i, [&](auto width) {
          MultiplyBlock<kRows, decltype(width)::value, kAccumulate>(a.From(r), own, depth, out);
        });
      }
    });
  }
}

// The cache of one key-value head of one sequence, and the queries that read it. These are numbered
// by position, and then by head.
template <typename T>
class Head {
 public:
  Head(const Attention& attention, int64_t number)
      : a_(attention),
        dim_(a_.head_dim),
        padded_(CeilDiv(dim_, kPage) * kPage),
        group_(a_.heads / a_.kv_heads),
        first_row_(number / a_.kv_heads * a_.t * a_.kv_heads + number % a_.kv_heads),
        keys_(static_cast<T*>(a_.keys) + number * a_.capacity * dim_),
        values_(static_cast<T*>(a_.values) + number * a_.capacity * dim_) {}

  void Write() const {
    for (int64_t i = 0; i < std::min(a_.t, a_.capacity - a_.start); ++i) {
      const int64_t position = a_.start + i, from = (first_row_ + i * a_.kv_heads) * dim_;
      T* key = keys_ + position / kPage * kPage * dim_ + position % kPage;
      for (int64_t d = 0; d < dim_; ++d) Assign(key[d * kPage], a_.k[from + d]);
      for (int64_t d = 0; d < dim_; ++d) Assign(values_[position * dim_ + d], a_.v[from + d]);
    }
  }

  void Attend(int64_t first, int64_t count) const {
    thread_local Scratch<float> scratch;
    const Strided<float> queries{scratch.Room(2 * count * padded_), padded_}, sums = queries.From(count);
    std::fill_n(sums.data, count * padded_, 0.0f);
    Softmax softmax[kQueries];
    for (int64_t r = 0; r < count; ++r) {
      std::copy_n(a_.q + Offset(first + r), dim_, queries[r]);
      softmax[r] = Start(first + r);
    }

    alignas(kCacheLine) float span[kQueries * kSpan];
    const Strided<float> scores{span, kSpan};
    // Spans lie at fixed positions, so that a result does not depend on which other queries share the block.
    const int64_t end = Start(first + count - 1).end;
    for (int64_t at = Start(first).begin / kSpan * kSpan; at < end; at += kSpan) {
      const int64_t length = std::min(kSpan, end - at);
      for (int64_t i = 0; i < length; i += kPage) Prefetch(values_ + (at + i) * dim_);
      const Blocks<T> pages{{keys_ + at * dim_, kPage}, kPage * dim_};
      Multiply<false>(queries, pages, CeilDiv(length, kPage), count, dim_, scores);
      for (int64_t r = 0; r < count; ++r) Weigh(softmax[r], at, length, scores[r], sums[r]);
      AddValues(scores, count, at, length, sums);
    }

    for (int64_t r = 0; r < count; ++r) {
      const float norm = softmax[r].begin < softmax[r].end ? 1 / softmax[r].total.Total() : 0;
      float* out = a_.out + Offset(first + r);
      for (int64_t d = 0; d < dim_; ++d) out[d] = sums[r][d] * norm;
    }
  }

 private:
  struct Softmax {
    WideSum total;  // Of the weights so far, relative to `peak`.
    float peak;
    int64_t begin, end;  // The positions that the query sees.
  };

  Softmax Start(int64_t query) const {
    const int64_t end = a_.start + query / group_ + 1;
    return {{}, -INFINITY, std::max<int64_t>(end - a_.window, 0), std::min(end, a_.capacity)};
  }

  int64_t Offset(int64_t query) const {
    return ((first_row_ + query / group_ * a_.kv_heads) * group_ + query % group_) * dim_;
  }

  void Prefetch(const T* page) const {
    for (int64_t i = 0; i < kPage * dim_; i += kCacheLine / sizeof(T)) SendFor(page + i);
  }

  // Turns one query's scores into weights, and rescales what it has summed if the peak has risen.
  HARNESS_INLINE void Weigh(Softmax& softmax, int64_t at, int64_t length, float* scores, float* sums) const {
    const int64_t begin = std::clamp<int64_t>(softmax.begin - at, 0, length);
    const int64_t end = std::clamp<int64_t>(softmax.end - at, begin, length);
    if (begin == end) return void(std::fill_n(scores, length, 0.0f));
    std::fill(scores, scores + begin, -INFINITY);
    std::fill(scores + end, scores + CeilDiv(length, kPage) * kPage, -INFINITY);

    Floats peaks = Splat(softmax.peak);
    for (int64_t i = 0; i < length; i += kLanes) peaks = Max(peaks, LoadFloats(scores + i));
    const float peak = LargestLane(peaks);
    WideSum total = softmax.total;
    if (peak != softmax.peak) {
      const Floats decay = Exp(Splat(softmax.peak - peak));
      for (int64_t d = 0; d < padded_; d += kLanes) Store(sums + d, LoadFloats(sums + d) * decay);
      for (Floats& part : total.parts) part *= decay;
    }
    for (float* page = scores; page < scores + length; page += kPage) {
      Unroll<kVectors>([&](auto v) {
        const Floats weights = Exp(LoadFloats(page + v * kLanes) - peak);
        Store(page + v * kLanes, weights);
        total.parts[v] += weights;
      });
    }
    softmax.total = total;
    softmax.peak = peak;
  }

  void AddValues(Strided<float> weights, int64_t count, int64_t at, int64_t length, Strided<float> sums) const {
    const Strided<const T> values{values_ + at * dim_, dim_};
    Multiply<true, T>(weights, {values, kPage}, dim_ / kPage, count, length, sums);
    const int64_t d = dim_ / kPage * kPage;
    if (d == dim_) return;
    T rest[kSpan * kPage] = {};  // Whole vectors of the last columns would reach past the end of the cache.
    for (int64_t i = 0; i < length; ++i) std::copy(values[i] + d, values[i] + dim_, rest + i * kPage);
    Multiply<true, T>(weights, {{rest, kPage}, 0}, 1, count, length, {sums.data + d, padded_});
  }

  const Attention& a_;
  const int64_t dim_, padded_, group_, first_row_;
  T* const keys_;
  T* const values_;
};

template <typename T>
void AttendAll(const Attention& a, const Workers& workers) {
  const int64_t heads = a.batch * a.kv_heads, queries = a.t * (a.heads / a.kv_heads);
  workers.ForRanges(heads, 4 * a.t * a.head_dim, [&](int64_t begin, int64_t end) {
    for (int64_t number = begin; number < end; ++number) Head<T>(a, number).Write();
  });

  // Smaller blocks read the cache more often, which pays only if threads would otherwise have nothing to do.
  const int64_t size = std::min(kQueries, CeilDiv(queries, std::max<int64_t>(workers.threads() / heads, 1)));
  const int64_t blocks = CeilDiv(queries, size), seen = std::min({a.start + a.t, a.window, a.capacity});
  const int64_t cycles = CeilDiv((seen + kPage) * a.head_dim * (size + 2), 8);
  workers.ForRanges(heads * blocks, cycles, [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) {
      const int64_t first = (blocks - 1 - item % blocks) * size;  // The longest first, to end on short ones.
      Head<T>(a, item / blocks).Attend(first, std::min(size, queries - first));
    }
  });
}

}  // namespace

void Attend(const Attention& attention, const Workers& workers) {
  attention.bfloat16 ? AttendAll<uint16_t>(attention, workers) : AttendAll<float>(attention, workers);
}

}  // namespace harness::HARNESS_ISA
