#include "stack_call.h"

#if defined(HARNESS_HAS_DOT_PRODUCTS) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(HARNESS_HAS_DOT_PRODUCTS) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace harness {
namespace {

constexpr int64_t kLargestNumber = INT32_MAX;
constexpr const char* kMisfit = "the shapes of the arrays do not fit the format";

bool HasValidFormat(const Stack& s) {
  const bool group_fits = s.group == s.padded() || (IsPowerOfTwo(s.group) && s.group < s.padded());
  const bool hadamard_fits = IsPowerOfTwo(s.hadamard) && s.padded() % s.hadamard == 0;
  const bool row_hadamard_fits = IsPowerOfTwo(s.row_hadamard) && s.tiles() * kTile % s.row_hadamard == 0 &&
                                 (s.row_hadamard > 1) == (s.row_multipliers != nullptr);
  const bool code_fits = s.is_trellis()
                             ? s.group == s.padded() && !s.zeros && !s.levels && !s.positions && s.trellis.fits()
                             : !(s.levels && s.zeros) && !s.trellis.is_byte_sum();
  const bool bits_fit = s.trellis.is_byte_sum()
                            ? s.bits >= 1 && s.bits < 8 && s.half_bit <= 1 && HasByteSum(2 * s.bits + s.half_bit)
                            : s.bits >= 2 && s.bits <= 8 && !s.half_bit;
  return bits_fit && s.group >= kChunk && group_fits && hadamard_fits && row_hadamard_fits && code_fits;
}

bool Runs(const Variant& v, const Stack& stack, int64_t lanes) {
  const bool has_bytes = stack.dense_grid() && (MultipliesBytes(lanes, stack.bits) || HasDotProducts());
  return (!v.bytes || has_bytes) && v.unroll >= 1 && v.unroll <= RegisterRows(lanes, v.tiles) && v.panel > 0 &&
         v.panel <= kLongestPanel && v.panel % kLongestRun == 0 && v.block_m >= 2 && v.block_m <= kTallestBlock;
}

}  // namespace

bool HasDotProducts() {
#if defined(HARNESS_HAS_DOT_PRODUCTS) && defined(__APPLE__)
  static const bool has = [] {
    int value = 0;
    size_t size = sizeof(value);
    // macOS 11 lacks the name, and every Mac that runs it has the extension.
    return sysctlbyname("hw.optional.arm.FEAT_DotProd", &value, &size, nullptr, 0) != 0 || value;
  }();
  return has;
#elif defined(HARNESS_HAS_DOT_PRODUCTS) && defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
  return false;
#endif
}

int64_t StackReader::Number() {
  if (next_number_ < numbers_.size()) {
    if (const int64_t number = numbers_[next_number_++]; number >= 0 && number <= kLargestNumber) return number;
  }
  problem_ = "the description of a stack is not valid";
  return 0;
}

Variant StackReader::ReadVariant() { return {Number(), Number(), Number(), Number(), Number(), Number()}; }

template <ffi::DataType kType, typename T>
void StackReader::Array(bool present, const T*& data, ffi::Span<const int64_t>& shape) {
  data = nullptr;
  if (!present) return;
  const auto array = arrays_.get<ffi::AnyBuffer>(next_array_++);
  if (!array.has_value() || array->element_type() != kType || !array->element_count()) return void(problem_ = kMisfit);
  data = static_cast<const T*>(array->untyped_data());
  shape = array->dimensions();
}

bool StackReader::Read(Stack& s) {
  ffi::Span<const int64_t> words, scales, zeros, multipliers, levels, positions, row_multipliers;
  Array<ffi::U32>(true, s.words, words);
  Array<ffi::BF16>(true, s.scales, scales);
  Array<ffi::U8>(Number(), s.zeros, zeros);
  Array<ffi::BF16>(Number(), s.multipliers, multipliers);
  Array<ffi::S16>(Number(), s.levels, levels);
  Array<ffi::U32>(Number(), s.positions, positions);
  Array<ffi::BF16>(Number(), s.row_multipliers, row_multipliers);
  for (int64_t* field : {&s.count, &s.rows, &s.columns, &s.bits, &s.group, &s.hadamard, &s.row_hadamard, &s.half_bit,
                         &s.trellis.multiplier, &s.trellis.slope, &s.trellis.byte_weights}) {
    *field = Number();
  }
  s.one_row = ReadVariant();
  s.many_rows = ReadVariant();
  if (problem_) return false;

  if (!HasValidFormat(s)) {
    problem_ = "the format is not valid for this shape";
    return false;
  }
  const auto per_group = {s.count, s.tiles(), s.groups(), s.tile_scales() ? 1 : kTile};
  const bool fits = IsShape(words, {s.count, s.tiles(), s.tile_words(), kTile}) && IsShape(scales, per_group) &&
                    (!s.zeros || IsShape(zeros, per_group)) &&
                    (!s.multipliers || IsShape(multipliers, {s.count, s.padded()})) &&
                    (!s.levels || IsShape(levels, {s.count, int64_t{1} << s.bits})) &&
                    (!s.positions || IsShape(positions, {s.count, s.tiles(), s.chunks() * 2, kTile})) &&
                    (!s.row_multipliers || IsShape(row_multipliers, {s.count, s.tiles() * kTile}));
  if (!fits) {
    problem_ = kMisfit;
  } else if (!Runs(s.one_row, s, lanes_) || !Runs(s.many_rows, s, lanes_)) {
    problem_ = "this CPU has no such variant for the format";
  }
  return !problem_;
}

}  // namespace harness
