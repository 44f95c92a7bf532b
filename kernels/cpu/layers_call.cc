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

// A packed cache has its words as `keys`, its exact tokens as `values`, and the rest at the end of `arrays`.
ffi::Error Run(ffi::ThreadPool pool, ffi::AnyBuffer old_keys, ffi::AnyBuffer old_values, ffi::BufferR3<ffi::F32> x,
               ffi::BufferR2<ffi::F32> cos, ffi::BufferR2<ffi::F32> sin, ffi::BufferR0<ffi::S32> start,
               ffi::BufferR0<ffi::S32> length, ffi::BufferR1<ffi::S32> windows, Vectors attention_norm,
               Vectors mlp_norm, Vectors q_norm, Vectors k_norm, Vectors router, ffi::RemainingArgs arrays,
               ffi::Result<ffi::AnyBuffer> keys, ffi::Result<ffi::AnyBuffer> values, ffi::ResultBufferR3<ffi::F32> out,
               Numbers counts, Numbers numbers, Numbers format, int32_t heads, int32_t kv_heads, int32_t inner,
               int32_t experts, int32_t active_experts, float epsilon, float attention_scale, float residual_scale,
               bool normalize_gates, int64_t lanes) {
  Layers l{};
  Attention& a = l.attention;
  a.batch = x.dimensions()[0];
  l.t = x.dimensions()[1];
  l.hidden = x.dimensions()[2];
  a.t = std::clamp<int64_t>(*length.typed_data(), 0, l.t);
  a.heads = heads;
  a.kv_heads = kv_heads;
  a.head_dim = 2 * cos.dimensions()[1];
  a.start = *start.typed_data();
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

  const bool fits = kv_heads > 0 && heads % kv_heads == 0 && l.layers > 0 && a.start >= 0 &&
                    HasShape(*out, {a.batch, l.t, l.hidden}) && HasShape(cos, {l.t, a.head_dim / 2}) &&
                    HasShape(sin, {l.t, a.head_dim / 2}) &&
                    Optional(attention_norm, {l.layers, l.hidden}, l.attention_norm) && l.attention_norm &&
                    Optional(mlp_norm, {l.layers, l.hidden}, l.mlp_norm) && l.mlp_norm &&
                    Optional(q_norm, {l.layers, a.head_dim}, l.q_norm) &&
                    Optional(k_norm, {l.layers, a.head_dim}, l.k_norm) &&
                    Optional(router, {l.layers, experts, l.hidden}, l.router) &&
                    (l.router ? active_experts > 0 && active_experts <= experts : experts == 1);
  if (!fits) return Invalid("the shapes of the arrays disagree, or the start is negative");
  if (const char* problem = ReadMatrices(arrays, counts, numbers, experts, WidestBuild(lanes), l)) {
    return Invalid(problem);
  }

  Scratch<float> scratch;
  PackedCache packed{};
  if (keys->element_type() == ffi::U32) {
    const char* problem = UsePackedCache(old_keys, old_values, *keys, *values, arrays, format, a, packed);
    if (!problem && packed.layers != l.layers) problem = "the cache has another number of layers";
    for (int64_t layer = 0; layer < l.layers && !problem; ++layer) problem = CheckFields(packed, a, layer);
    if (problem) return Invalid(problem);
    l.packed = &packed;
  } else if (!keys->element_count()) {
    UseScratchCache(scratch, a);
  } else if (const char* problem = UseCache(old_keys, old_values, *keys, *values, a)) {
    return Invalid(problem);
  } else if (keys->dimensions()[0] != l.layers) {
    return Invalid("the cache has another number of layers");
  } else {
    l.cache_stride = keys->size_bytes() / l.layers;
  }
  std::copy_n(x.typed_data(), x.element_count(), l.stream);
  if (a.batch * a.t > 0) HARNESS_CHOOSE(RunLayers, lanes)(l, Workers(pool));
  return ffi::Error::Success();
}

}  // namespace

HARNESS_EXPORT(harness_layers);
XLA_FFI_DEFINE_HANDLER_SYMBOL(harness_layers, Run,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::BufferR3<ffi::F32>>()
                                  .Arg<ffi::BufferR2<ffi::F32>>()
                                  .Arg<ffi::BufferR2<ffi::F32>>()
                                  .Arg<ffi::BufferR0<ffi::S32>>()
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
                                  .Attr<int64_t>("lanes"));

}  // namespace harness
