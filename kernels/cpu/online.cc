#include "online.h"

namespace harness::HARNESS_ISA {

void Sums::Clear(int64_t count) const {
  std::fill_n(data, count * stride, 0.0f);
  for (int64_t r = 0; r < count; ++r) Peak(r) = -INFINITY;
}

void Sums::Add(Sums other, int64_t count) const {
  for (int64_t r = 0; r < count; ++r) {
    if (other.Total(r) == 0) continue;
    const float peak = std::max(Peak(r), other.Peak(r));
    const Floats own = Exp(Splat(Peak(r) - peak)), its = Exp(Splat(other.Peak(r) - peak));
    for (int64_t d = 0; d < width(); d += kLanes) {
      Store((*this)[r] + d, LoadFloats((*this)[r] + d) * own + LoadFloats(other[r] + d) * its);
    }
    Total(r) = Total(r) * own[0] + other.Total(r) * its[0];
    Peak(r) = peak;
  }
}

void Sums::Finish(const Queries& queries, Range which) const {
  for (int64_t r = 0; r < which.size(); ++r) {
    const float* const sink = queries.Sink(which.begin + r);
    // If the sink's weight overflows, the output is zero, as it should be.
    const float norm = Total(r) == 0 ? 0 : 1 / (Total(r) + (sink ? std::exp(*sink - Peak(r)) : 0));
    float* out = queries.Out(which.begin + r);
    for (int64_t d = 0; d < queries.value_channels(); ++d) out[d] = (*this)[r][d] * norm;
  }
}

namespace {

// The matmuls read companded codes without their scales. So the keys' scales multiply the scores afterwards, and the
// values' scales the weights beforehand. Float32 tokens have none.
void ApplyScales(Tokens<float>, int, int64_t, Strided<float>, int64_t) {}

void ApplyScales(Tokens<int16_t> tokens, int side, int64_t length, Strided<float> scores, int64_t count) {
  for (int64_t i = 0; i < length; i += kLanes) {
    Floats scales;
    if (side == 0 || !tokens.values) {
      scales = Scales(Widen(tokens.At(0, i)), Widen(tokens.At(0, i) + kPage));
    } else {
      Ints pairs;  // The page is whole, even where `length` ends inside it.
      Unroll<kLanes>([&](auto lane) { pairs[int{lane}] = Load<int32_t>(tokens.At(1, i + lane)); });
      scales = Scales(pairs, pairs >> 16);
    }
    for (int64_t r = 0; r < count; ++r) Store(scores[r] + i, LoadFloats(scores[r] + i) * scales);
  }
}

// Whether queries make several passes over a span, so that it pays to turn its codes into floats once, beforehand.
template <typename T>
constexpr bool WidensFirst(int64_t queries) {
  return !std::is_same_v<T, float> && queries > 2 * kRegisterRows;
}

// `size` is a multiple of the lanes.
template <typename T>
const float* Widened(const T* codes, int64_t size) {
  thread_local Scratch<float> scratch;
  float* const floats = scratch.Room(size);
  for (int64_t i = 0; i < size; i += kLanes) Store(floats + i, LoadFloats(codes + i));
  return floats;
}

const float* Widened(const float* floats, int64_t) { return floats; }

// Transposes a span's keys into values: `length` positions of the first `channels`. The last channel is the padding.
Blocks<float> AsValues(const float* keys, int64_t dim, int64_t length, int64_t channels) {
  thread_local Scratch<float> scratch;
  float* const values = scratch.Room(Padded(channels) * kSpan);
  for (int64_t position = 0; position < length; position += kLanes) {
    const float* const from = keys + position / kPage * kPage * dim + position % kPage;
    for (int64_t channel = 0; channel < Padded(channels); channel += kLanes) {
      Ints rows[kLanes];
      if (channel + kLanes <= dim) {
        Unroll<kLanes>([&](auto i) { rows[i] = Load<Ints>(from + (channel + i) * kPage); });
      } else {
        for (int i = 0; i < kLanes; ++i) rows[i] = Load<Ints>(from + std::min(channel + i, dim - 1) * kPage);
      }
      float* const to = values + (channel / kPage * kSpan + position) * kPage + channel % kPage;
      Transpose(rows, [&](int i, Ints column) { Store(to + i * kPage, column); });
    }
  }
  return {{values, kPage}, kSpan * kPage};
}

}  // namespace

template <typename T>
void AddTokens(const Queries& queries, Range which, const Range* seen, Tokens<T> tokens, Sums sums) {
  const int64_t count = which.size(), dim = tokens.dim, channels = queries.value_channels(), end = seen[count - 1].end;
  if (seen->begin >= end) return;
  thread_local Scratch<float> scratch;
  const Strided<float> rows{scratch.Room(count * dim), dim};
  Softmax softmax[kQueries];
  for (int64_t r = 0; r < count; ++r) {
    std::copy_n(queries.In(which.begin + r), dim, rows[r]);
    softmax[r].peak = sums.Peak(r);
    softmax[r].total.parts[0][0] = sums.Total(r);
  }

  alignas(kCacheLine) float span[kQueries * kSpan];
  const Strided<float> scores{span, kSpan};
  // Spans lie at fixed positions, so that a result does not depend on which other queries share the block.
  for (int64_t at = seen->begin / kSpan * kSpan; at < end; at += kSpan) {
    const int64_t length = std::min(kSpan, end - at);
    const Tokens<T> own = tokens.From(at);
    // Codes that are multiplied as they lie are prefetched meanwhile, from the span before.
    if (own.values && (std::is_same_v<T, float> || WidensFirst<T>(count) || at <= seen->begin)) {
      for (int64_t i = 0; i < length * dim; i += kCacheLine / sizeof(T)) SendFor(own.values + i);
    }
    const auto score = [&](const auto* keys) {
      using Key = std::decay_t<decltype(*keys)>;
      Multiply<false, Key>(rows, {{keys, kPage}, kPage * dim}, CeilDiv(length, kPage), count, dim, scores);
    };
    const auto mix = [&](const auto* values) { AddProduct(scores, values, dim, count, length, channels, sums); };
    const float* const keys = WidensFirst<T>(count) || !own.values ? Widened(own.keys, Padded(length) * dim) : nullptr;
    keys ? score(keys) : score(own.keys);
    ApplyScales(own, 0, length, scores, count);
    for (int64_t r = 0; r < count; ++r) softmax[r].Weigh(seen[r].From(at), length, scores[r], sums[r], sums.width());
    ApplyScales(own, 1, length, scores, count);
    if (own.values) {
      WidensFirst<T>(count) ? mix(Widened(own.values, Padded(length) * dim)) : mix(own.values);
    } else {
      Multiply<true>(scores, AsValues(keys, dim, length, channels), CeilDiv(channels, kPage), count, length, sums);
    }
  }

  for (int64_t r = 0; r < count; ++r) {
    sums.Peak(r) = softmax[r].peak;
    sums.Total(r) = softmax[r].total.Total();
  }
}

template void AddTokens(const Queries&, Range, const Range*, Tokens<float>, Sums);
template void AddTokens(const Queries&, Range, const Range*, Tokens<int16_t>, Sums);

}  // namespace harness::HARNESS_ISA
