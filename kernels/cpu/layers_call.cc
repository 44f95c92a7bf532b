// The entry point of the fused layers: it checks what XLA passes, so that the arithmetic need not.
#include <string>

#include "cache_call.h"
#include "kv_call.h"
#include "layers.h"
#include "stack_call.h"

namespace harness {
namespace {

using Vectors = ffi::Buffer<ffi::F32>;
using Numbers = ffi::Span<const int64_t>;

ffi::Error Invalid(const char* problem) { return ffi::Error::InvalidArgument(std::string("layers: ") + problem); }

// A vector that the model lacks is passed as an empty array.
bool Optional(Vectors array, std::initializer_list<int64_t> shape, const float*& data) {
  data = array.element_count() ? array.typed_data() : nullptr;
  return !data || HasShape(array, shape);
}

bool PointsInside(const Matrix& matrix, int64_t layers, bool may_be_pruned) {
  for (int64_t i = 0; i < layers * matrix.count; ++i) {
    const int64_t number = matrix.stack[i];
    if (number == -1 && may_be_pruned) continue;
    if (number < 0 || number >= static_cast<int64_t>(matrix.stacks.size())) return false;
    if (!matrix.stacks[number].Holds(matrix.place[i])) return false;
  }
  return true;
}

// `arrays` has each matrix's `stack`, `place` and bias, and then all the stacks. Returns what is wrong, or null.
const char* ReadMatrices(ffi::RemainingArgs arrays, Numbers counts, Numbers numbers, int64_t experts, int64_t lanes,
                         Layers& l) {
  const int64_t queries = l.attention.heads * l.attention.head_dim, keys = l.attention.kv_heads * l.attention.head_dim;
  const int64_t shapes[kMatrices][2] = {
      {queries, l.hidden}, {keys, l.hidden},    {keys, l.hidden},    {l.hidden, queries},
      {l.inner, l.hidden}, {l.inner, l.hidden}, {l.hidden, l.inner},
  };
  if (counts.size() != kMatrices || *std::min_element(counts.begin(), counts.end()) < 1) {
    return "each of a layer's seven matrices needs a stack";
  }
  StackReader reader(arrays, numbers, lanes, 3 * kMatrices);
  for (int name = 0; name < kMatrices; ++name) {
    Matrix& matrix = l.matrices[name];
    const auto [rows, columns] = shapes[name];
    matrix.count = name >= kGate ? experts : 1;
    const auto stack = arrays.get<ffi::Buffer<ffi::S32>>(3 * name);
    const auto place = arrays.get<ffi::Buffer<ffi::S32>>(3 * name + 1);
    const auto bias = arrays.get<Vectors>(3 * name + 2);
    if (!stack.has_value() || !place.has_value() || !bias.has_value() || !HasShape(*stack, {l.layers, matrix.count}) ||
        !HasShape(*place, {l.layers, matrix.count}) || !Optional(*bias, {l.layers, rows}, matrix.bias)) {
      return "a matrix's places or biases have the wrong shape";
    }
    matrix.stack = stack->typed_data();
    matrix.place = place->typed_data();
    for (int64_t i = 0; i < counts[name]; ++i) {
      Stack& one = matrix.stacks.emplace_back();
      if (!reader.Read(one)) return reader.problem();
      if (one.rows != rows || one.columns != columns) return "a matrix has the wrong shape";
    }
    if (!PointsInside(matrix, l.layers, name >= kGate && l.router)) return "a matrix lies outside its stack";
  }
  return nullptr;
}

// Returns what is wrong, or null.
const char* ReadCache(ffi::AnyBuffer old_keys, ffi::AnyBuffer old_values, ffi::AnyBuffer keys, ffi::AnyBuffer values,
                      ffi::RemainingArgs arrays, Numbers format, int64_t layers, Sequences& cache) {
  Attention& a = cache.attention;
  if (a.start < 0) return "the start is negative";
  const bool packed = keys.element_type() == ffi::U32;
  const char* problem =
      packed ? UsePackedCache(old_keys, old_values, keys, values, arrays, format, a, cache.packed.emplace())
             : UseCache(old_keys, old_values, keys, values, a);
  if (problem) return problem;
  if ((packed ? cache.packed->layers : keys.dimensions()[0]) != layers) return "the cache has another number of layers";
  cache.stride = packed ? 0 : keys.size_bytes() / layers;
  return nullptr;
}

// The caches of the tokens after the first, each as its two arrays. They come before a packed cache's codec.
const char* ReadFurtherCaches(ffi::RemainingArgs arrays, ffi::RemainingRets results, const int32_t* starts,
                              Numbers format, Layers& l) {
  const Sequences first = l.caches[0];
  const size_t behind = results.size() + (first.packed ? kCodecArrays : 0);
  if (arrays.size() < behind) return "a cache is missing";
  for (int64_t token = 1; token < l.attention.t; ++token) {
    const size_t result = 2 * (token - 1), array = arrays.size() - behind + result;
    const auto old_keys = arrays.get<ffi::AnyBuffer>(array), old_values = arrays.get<ffi::AnyBuffer>(array + 1);
    auto keys = results.get<ffi::AnyBuffer>(result), values = results.get<ffi::AnyBuffer>(result + 1);
    if (!old_keys.has_value() || !old_values.has_value() || !keys.has_value() || !values.has_value() ||
        ((*keys)->element_type() == ffi::U32) != first.packed.has_value()) {
      return "the caches are not of one kind";
    }
    Sequences& cache = l.caches.emplace_back(first);
    cache.attention.start = starts[token];
    const char* problem = ReadCache(*old_keys, *old_values, **keys, **values, arrays, format, l.layers, cache);
    if (problem) return problem;
  }
  return nullptr;
}

// A packed cache has its words as `keys`, its exact tokens as `values`, and the rest at the end of `arrays`.
// If `start` is a vector, each token has a cache of its own.
ffi::Error Run(ffi::ThreadPool pool, ffi::AnyBuffer old_keys, ffi::AnyBuffer old_values, ffi::BufferR3<ffi::F32> x,
               ffi::BufferR2<ffi::F32> cos, ffi::BufferR2<ffi::F32> sin, ffi::Buffer<ffi::S32> start,
               ffi::BufferR0<ffi::S32> length, ffi::BufferR1<ffi::S32> windows, Vectors attention_norm,
               Vectors mlp_norm, Vectors q_norm, Vectors k_norm, Vectors router, ffi::RemainingArgs arrays,
               ffi::Result<ffi::AnyBuffer> keys, ffi::Result<ffi::AnyBuffer> values, ffi::ResultBufferR3<ffi::F32> out,
               ffi::RemainingRets further, Numbers counts, Numbers numbers, Numbers format, int32_t heads,
               int32_t kv_heads, int32_t inner, int32_t experts, int32_t active_experts, float epsilon,
               float attention_scale, float residual_scale, bool normalize_gates, int64_t lanes) {
  Layers l{};
  Attention& a = l.attention;
  a.batch = x.dimensions()[0];
  l.t = x.dimensions()[1];
  l.hidden = x.dimensions()[2];
  a.t = std::clamp<int64_t>(*length.typed_data(), 0, l.t);
  a.heads = heads;
  a.kv_heads = kv_heads;
  a.head_dim = 2 * cos.dimensions()[1];
  l.layers = windows.dimensions()[0];
  l.inner = inner;
  l.active_experts = active_experts;
  l.epsilon = epsilon;
  l.attention_scale = attention_scale;
  l.residual_scale = residual_scale;
  l.normalize_gates = normalize_gates;
  l.cos = cos.typed_data();
  l.sin = sin.typed_data();
  l.windows = windows.typed_data();
  l.stream = out->typed_data();

  const bool apart = start.dimensions().size() > 0;
  const bool fits = kv_heads > 0 && heads % kv_heads == 0 && l.layers > 0 &&
                    static_cast<int64_t>(further.size()) == (apart ? 2 * (l.t - 1) : 0) &&
                    (!apart || (HasShape(start, {l.t}) && a.batch == 1 && keys->element_count())) &&
                    HasShape(*out, {a.batch, l.t, l.hidden}) && HasShape(cos, {l.t, a.head_dim / 2}) &&
                    HasShape(sin, {l.t, a.head_dim / 2}) &&
                    Optional(attention_norm, {l.layers, l.hidden}, l.attention_norm) && l.attention_norm &&
                    Optional(mlp_norm, {l.layers, l.hidden}, l.mlp_norm) && l.mlp_norm &&
                    Optional(q_norm, {l.layers, a.head_dim}, l.q_norm) &&
                    Optional(k_norm, {l.layers, a.head_dim}, l.k_norm) &&
                    Optional(router, {l.layers, experts, l.hidden}, l.router) &&
                    (l.router ? active_experts > 0 && active_experts <= experts : experts == 1);
  if (!fits) return Invalid("the shapes of the arrays disagree");
  if (const char* problem = ReadMatrices(arrays, counts, numbers, experts, WidestBuild(lanes), l)) {
    return Invalid(problem);
  }

  Scratch<float> scratch;
  Attention& first = l.caches.emplace_back(Sequences{a, 0, {}}).attention;
  first.start = *start.typed_data();
  first.t = apart ? 1 : a.t;
  if (keys->element_type() != ffi::U32 && !keys->element_count()) {
    UseScratchCache(scratch, first);
  } else {
    const char* problem = ReadCache(old_keys, old_values, *keys, *values, arrays, format, l.layers, l.caches[0]);
    for (int64_t layer = 0; l.caches[0].packed && layer < l.layers && !problem; ++layer) {
      problem = CheckFields(*l.caches[0].packed, a, layer);
    }
    if (!problem && apart) problem = ReadFurtherCaches(arrays, further, start.typed_data(), format, l);
    if (problem) return Invalid(problem);
  }
  std::copy_n(x.typed_data(), x.element_count(), l.stream);
  if (a.batch * a.t > 0) HARNESS_CHOOSE(RunLayers, lanes)(l, Workers(pool));
  return ffi::Error::Success();
}

}  // namespace

HARNESS_EXPORT(harness_layers, Run,
               ffi::Ffi::Bind()
                   .Ctx<ffi::ThreadPool>()
                   .Arg<ffi::AnyBuffer>()
                   .Arg<ffi::AnyBuffer>()
                   .Arg<ffi::BufferR3<ffi::F32>>()
                   .Arg<ffi::BufferR2<ffi::F32>>()
                   .Arg<ffi::BufferR2<ffi::F32>>()
                   .Arg<ffi::Buffer<ffi::S32>>()
                   .Arg<ffi::BufferR0<ffi::S32>>()
                   .Arg<ffi::BufferR1<ffi::S32>>()
                   .Arg<Vectors>()
                   .Arg<Vectors>()
                   .Arg<Vectors>()
                   .Arg<Vectors>()
                   .Arg<Vectors>()
                   .RemainingArgs()
                   .Ret<ffi::AnyBuffer>()
                   .Ret<ffi::AnyBuffer>()
                   .Ret<ffi::BufferR3<ffi::F32>>()
                   .RemainingRets()
                   .Attr<Numbers>("counts")
                   .Attr<Numbers>("numbers")
                   .Attr<Numbers>("format")
                   .Attr<int32_t>("heads")
                   .Attr<int32_t>("kv_heads")
                   .Attr<int32_t>("inner")
                   .Attr<int32_t>("experts")
                   .Attr<int32_t>("active_experts")
                   .Attr<float>("epsilon")
                   .Attr<float>("attention_scale")
                   .Attr<float>("residual_scale")
                   .Attr<bool>("normalize_gates")
                   .Attr<int64_t>("lanes"))

}  // namespace harness
