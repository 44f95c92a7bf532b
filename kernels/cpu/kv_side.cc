#include "kv_side.h"

#include <numeric>

namespace harness::HARNESS_ISA {
namespace {

constexpr bool kHasTables = kLanes > 4 || kIsNeon;

Kind KindOf(int width, uint16_t cubic) {
  if (!width) return kEmpty;
  const bool is_curved = cubic & 0x7fff;
  // NEON looks up bytes, which takes longer than converting an even code.
  if (kHasTables && 1 << width <= kLanes && (is_curved || !kIsNeon)) return width <= 2 ? kOfFour : kOfTable;
  return is_curved ? kCurved : kEven;
}

}  // namespace

void Side::Prepare(const Attention& a, const PackedCache& packed, int64_t layer, int64_t head, int side,
                   bool with_matrix) {
  const Coder& coder = packed.coders[side];
  const int64_t place = 2 * layer + side, number = layer * a.kv_heads + head % a.kv_heads;
  cache = &packed;
  scaling = coder.scaling;
  dim = a.head_dim;
  page = packed.page;
  rows = packed.rows[place];
  span = side ? 0 : packed.span;
  ranges = (rows - coder.range_rows) * page;
  const int64_t first_row = std::accumulate(packed.rows, packed.rows + place, head * packed.total_rows);
  words = packed.words + first_row * packed.pages * page;
  basis = coder.basis ? coder.basis + number * dim * dim : nullptr;
  const uint16_t* channels = coder.channels + number * 5 * dim;
  weights = channels + 4 * dim;
  ReadFields(channels, coder.fields + number * 3 * dim);

  const int64_t padded = Padded(dim), matrix_size = with_matrix ? padded * padded : 0;
  mean = room_.Room(padded + matrix_size + (span == 1) * dim * page);
  for (int64_t d = 0; d < dim; ++d) Assign(mean[d], channels[d]);
  matrix = {mean + padded, padded};
  if (with_matrix) FillMatrix();
  within = {matrix.data + matrix_size, page};
  if (span != 1) return;
  const float* turns = packed.turns + packed.strides() * dim;
  for (int64_t i = 0; i < page; ++i) {
    for (int64_t d = 0; d < dim; ++d) within[d][i] = turns[i * dim + d];
  }
}

void Side::ReadFields(const uint16_t* channels, const uint8_t* places) {
  const uint8_t *shifts = places + dim, *widths = shifts + dim;
  const auto kind = [&](int64_t d) { return scaling == kByNorm ? KindOf(widths[d], channels[3 * dim + d]) : kCurved; };
  int64_t next[kKinds + 1] = {};
  for (int64_t d = 0; d < dim; ++d) ++next[kind(d) + 1];
  std::partial_sum(next, next + kKinds + 1, next);
  std::copy_n(next, kKinds + 1, firsts);
  used = firsts[kEmpty];
  fields = field_room_.Room(dim);
  for (int64_t d = 0; d < dim; ++d) {
    Field& field = fields[next[kind(d)]++];
    field.channel = d;
    field.offset = places[d] * page;
    field.width = widths[d];
    field.shift = Splat(int32_t{shifts[d]});
    field.mask = Splat((1 << field.width) - 1);
    field.middle = field.mask[0] / 2.0f;
    Assign(field.spread, channels[dim + d]);
    Assign(field.linear, channels[2 * dim + d]);
    Assign(field.cubic, channels[3 * dim + d]);
    field.table = field.Level(LaneNumbers() & field.mask);
  }
}

void Side::FillMatrix() {
  const int64_t whole = basis ? dim / kLanes * kLanes : 0;
  for (int64_t first = 0; first < Padded(used); first += kLanes) {
    const uint16_t* from[kLanes];
    Floats spreads;
    Ints channels;
    for (int i = 0; i < kLanes; ++i) {
      const Field& field = fields[std::min(first + i, used - 1)];
      from[i] = basis ? basis + field.channel * dim : nullptr;
      spreads[i] = first + i < used ? field.spread : 0;
      channels[i] = field.channel;
    }
    for (int64_t d = 0; d < whole; d += kLanes) {
      Ints block[kLanes];
      Unroll<kLanes>([&](auto i) { block[i] = Ints(LoadFloats(from[i] + d)); });
      Transpose(block, [&](int i, Ints column) { Store(matrix[d + i] + first, Floats(column) * spreads); });
    }
    for (int32_t d = whole; d < dim; ++d) {
      Floats column = channels == d ? Splat(1.0f) : Floats{};
      for (int i = 0; i < kLanes && basis; ++i) column[i] = Floats(Splat(int32_t{from[i][d]}) << 16)[0];
      Store(matrix[d] + first, column * spreads);
    }
  }
}

void Side::Unpack(int64_t position, float* y) const {
  const uint32_t* const own = Words(position);
  const auto run = [&](int64_t begin, int64_t end, auto scale, auto zero) {
    for (int64_t i = begin; i < end; ++i) {
      const Field field = fields[i];
      const auto write = [&](auto kind) {
        Unroll<kVectors>([&](auto v) {
          Store(y + i * kPage + v * kLanes, Fma(field.Read<kind>(own + v * kLanes), scale(i, v), zero(i, v)));
        });
      };
      const bool fits_table = kHasTables && 1 << field.width <= kLanes;
      fits_table ? write(std::integral_constant<int, kOfTable>()) : write(std::integral_constant<int, kCurved>());
    }
  };
  const auto with_pairs = [&](int64_t begin, int64_t end, auto pair) {
    run(begin, end, [&](int64_t i, int v) { return Floats(pair(i, v) >> 16 << 16); },
        [&](int64_t i, int v) { return Floats(pair(i, v) << 16); });
  };
  Ints shared[kVectors];
  if (scaling == kByNorm) {
    Unroll<kVectors>([&](auto v) { shared[v] = Ints(NormScaleAt(own + v * kLanes)); });
    with_pairs(0, used, [&](int64_t, int v) { return shared[v]; });
  } else if (scaling == kByChannel) {
    const uint32_t* pairs = Words(position & -page) + ranges;
    with_pairs(0, used, [&](int64_t i, int) { return Splat(Load<int32_t>(pairs + i)); });
  } else {
    for (int64_t first = 0, offset = ranges; first < used; first += cache->group, offset += page) {
      Unroll<kVectors>([&](auto v) { shared[v] = Load<Ints>(own + offset + v * kLanes); });
      with_pairs(first, std::min(first + cache->group, used), [&](int64_t, int v) { return shared[v]; });
    }
  }
}

void Side::Restore(int64_t position, float* x) const {
  thread_local Scratch<float> scratch;
  float* const y = scratch.Room(dim * kPage);
  Unpack(position, y);
  for (int64_t d = 0; d < dim; ++d) Unroll<kVectors>([&](auto v) { Store(x + d * kPage + v * kLanes, Splat(mean[d])); });
  if (basis && used) Multiply<true, float>(matrix, {{y, kPage}, 0}, 1, dim, used, {x, kPage});
  for (int64_t i = 0; i < used && !basis; ++i) {
    float* const to = x + fields[i].channel * kPage;
    const Floats spread = Splat(fields[i].spread);
    for (int j = 0; j < kPage; j += kLanes) Store(to + j, Fma(LoadFloats(y + i * kPage + j), spread, LoadFloats(to + j)));
  }
  Turn(position, {x, kPage}, false);
}

void Side::Turn(int64_t position, Strided<float> x, bool back) const {
  if (!span) return;
  const int64_t half = dim / 2;
  const float* const start = cache->turns + position / cache->stride() * dim;
  const Strided<float> first = x.From(back ? half : 0), second = x.From(back ? 0 : half);
  const Strided<float> own{within.data + (position & (page - 1)), page};
  for (int64_t d = 0; d < half; ++d) {
    for (int i = 0; i < kPage; i += kLanes) {
      Floats cos = Splat(start[d]), sin = Splat(start[half + d]);
      if (span == 1) {
        const Floats c = LoadFloats(own[d] + i), s = LoadFloats(own[half + d] + i), sum = Fma(cos, c, -sin * s);
        sin = Fma(sin, c, cos * s);
        cos = sum;
      }
      const Floats a = LoadFloats(first[d] + i), b = LoadFloats(second[d] + i);
      Store(first[d] + i, Fma(a, cos, -b * sin));
      Store(second[d] + i, Fma(b, cos, a * sin));
    }
  }
}

}  // namespace harness::HARNESS_ISA
