#include "kv_call.h"

namespace harness {
namespace {

constexpr size_t kNumbers = 8;

template <ffi::DataType kType, typename T>
bool Take(ffi::RemainingArgs arrays, size_t index, std::initializer_list<int64_t> shape, const T*& data) {
  const auto array = arrays.get<ffi::Buffer<kType>>(arrays.size() - kCodecArrays + index);
  if (!array.has_value() || !HasShape(*array, shape)) return false;
  data = array->element_count() ? array->typed_data() : nullptr;
  return true;
}

bool ReadFormat(ffi::Span<const int64_t> format, int64_t dim, PackedCache& c) {
  const auto is_small = [](int64_t number) { return number >= 0 && number <= INT32_MAX; };
  if (format.size() != kNumbers || !std::all_of(format.begin(), format.end(), is_small)) return false;
  c.group = format[2];
  c.page = format[3];
  c.sinks = format[4];
  c.recent = format[5];
  c.span = format[6];
  c.capacity = format[7];
  if (std::max(format[0], format[1]) > kByChannel || !c.group || !IsPowerOfTwo(c.page) || c.page < kPage ||
      c.page > kLargestPage || c.sinks > kPage || c.recent % kPage || (c.span > 1 && c.span % kLargestPage)) {
    return false;
  }
  c.pages = std::max<int64_t>((c.capacity - c.recent) / c.page, 1);
  for (int side = 0; side < 2; ++side) {
    const Scaling scaling = c.coders[side].scaling = static_cast<Scaling>(format[side]);
    c.coders[side].range_rows = scaling == kByNorm ? 0 : CeilDiv(dim, scaling == kByToken ? c.group : c.page);
  }
  return true;
}

bool ReadArrays(ffi::RemainingArgs arrays, int64_t heads, int64_t dim, PackedCache& c) {
  bool fits = arrays.size() >= kCodecArrays && Take<ffi::S32>(arrays, 0, {c.layers, 2}, c.rows) &&
              Take<ffi::F32>(arrays, 1, {c.strides() + (c.span == 1) * c.page, dim}, c.turns);
  for (int side = 0; side < 2 && fits; ++side) {
    Coder& coder = c.coders[side];
    fits = Take<ffi::U16>(arrays, 2 + 3 * side, {c.layers, heads, 5, dim}, coder.channels) &&
           Take<ffi::U8>(arrays, 3 + 3 * side, {c.layers, heads, 3, dim}, coder.fields) &&
           (Take<ffi::U16>(arrays, 4 + 3 * side, {c.layers, heads, 0, 0}, coder.basis) ||
            Take<ffi::U16>(arrays, 4 + 3 * side, {c.layers, heads, dim, dim}, coder.basis));
  }
  return fits;
}

}  // namespace

const char* UsePackedCache(ffi::AnyBuffer old_words, ffi::AnyBuffer old_exact, ffi::AnyBuffer words,
                           ffi::AnyBuffer exact, ffi::RemainingArgs arrays, ffi::Span<const int64_t> format,
                           const Attention& a, PackedCache& c) {
  if (a.head_dim < 2 || a.head_dim % 2 || !ReadFormat(format, a.head_dim, c)) return "the cache's format is invalid";
  if (words.element_type() != ffi::U32 || exact.element_type() != ffi::S16 || words.dimensions().size() != 4 ||
      exact.dimensions().size() != 6) {
    return "the cache has the wrong type or rank";
  }
  c.layers = exact.dimensions()[2];
  c.total_rows = words.dimensions()[2] / c.pages;
  if (!HasShape(words, {a.batch, a.kv_heads, c.total_rows * c.pages, c.page}) ||
      !HasShape(exact, {a.batch, a.kv_heads, c.layers, 2, c.sinks + c.ring(), a.head_dim})) {
    return "the shape of the cache does not fit k and v";
  }
  if (old_words.untyped_data() != words.untyped_data() || old_exact.untyped_data() != exact.untyped_data()) {
    return "the cache must be aliased to the result";
  }
  c.words = static_cast<uint32_t*>(words.untyped_data());
  c.exact = static_cast<int16_t*>(exact.untyped_data());
  if (!ReadArrays(arrays, a.kv_heads, a.head_dim, c)) return "the codec or the turns do not fit the cache";
  int64_t left = c.total_rows;
  for (int64_t i = 0; i < 2 * c.layers; ++i) {
    if (c.rows[i] <= c.coders[i % 2].range_rows || (left -= c.rows[i]) < 0) return "the rows do not fit the cache";
  }
  return a.start < 0 ? "the start is negative" : nullptr;
}

const char* CheckFields(const PackedCache& cache, const Attention& a, int64_t layer) {
  if (layer < 0 || layer >= cache.layers) return "the layer is outside the cache";
  const int64_t dim = a.head_dim;
  for (int side = 0; side < 2; ++side) {
    const Coder& coder = cache.coders[side];
    uint8_t last_row = 0, outside = 0;
    for (int64_t head = layer * a.kv_heads; head < (layer + 1) * a.kv_heads; ++head) {
      const uint8_t *row = coder.fields + head * 3 * dim, *shift = row + dim, *width = shift + dim;
      for (int64_t d = 0; d < dim; ++d) {
        last_row = std::max(last_row, row[d]);
        outside |= (width[d] > kWidestCode) | (shift[d] >= kWord) | (uint8_t(shift[d] + width[d]) > kWord);
      }
    }
    if (outside || last_row >= cache.rows[2 * layer + side] - coder.range_rows) return "a code lies outside its page";
  }
  return nullptr;
}

}  // namespace harness
