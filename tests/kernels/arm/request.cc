// Plays XLA's part in a call: the frame, the errors and a pool of two threads.
#include "request.h"

#include <dlfcn.h>

#include <deque>
#include <thread>

namespace relay {
namespace {

XLA_FFI_Api MakeApi() {
  XLA_FFI_Api api{};
  api.XLA_FFI_Error_Create = [](XLA_FFI_Error_Create_Args* args) {
    return reinterpret_cast<XLA_FFI_Error*>(new std::string(args->message));
  };
  api.XLA_FFI_ThreadPool_NumThreads = [](XLA_FFI_ThreadPool_NumThreads_Args* args) -> XLA_FFI_Error* {
    *args->num_threads = 2;
    return nullptr;
  };
  api.XLA_FFI_ThreadPool_Schedule = [](XLA_FFI_ThreadPool_Schedule_Args* args) -> XLA_FFI_Error* {
    std::thread(args->task, args->data).detach();
    return nullptr;
  };
  return api;
}

}  // namespace

Reply Run(void* library, Request request) {
  Reply reply;
  void* const function = dlsym(library, request.function.c_str());
  if (!function) return {dlerror(), 0, {}};
  if (request.results.empty()) return {"", reinterpret_cast<int64_t (*)(int64_t)>(function)(request.integer), {}};

  std::deque<XLA_FFI_Buffer> buffers;
  const auto describe = [&](std::vector<Array>& arrays) {
    std::vector<void*> described;
    for (Array& array : arrays) {
      void* const data = request.memories[array.memory].data();
      const int64_t rank = array.shape.size();
      buffers.push_back({XLA_FFI_Buffer_STRUCT_SIZE, nullptr, array.dtype, data, rank, array.shape.data()});
      described.push_back(&buffers.back());
    }
    return described;
  };
  std::vector<void*> arguments = describe(request.arguments), results = describe(request.results);
  std::vector<XLA_FFI_ArgType> argument_types(arguments.size(), XLA_FFI_ArgType_BUFFER);
  std::vector<XLA_FFI_RetType> result_types(results.size(), XLA_FFI_RetType_BUFFER);

  struct Described {
    XLA_FFI_ByteSpan name;
    XLA_FFI_Scalar scalar;
    XLA_FFI_Array array;
  };
  std::deque<Described> attributes;
  std::vector<XLA_FFI_AttrType> types;
  std::vector<XLA_FFI_ByteSpan*> names;
  std::vector<void*> values;
  for (Attribute& a : request.attributes) {
    Described& described = attributes.emplace_back(
        Described{{a.name.data(), a.name.size()}, {a.dtype, a.bytes.data()}, {a.dtype, a.count, a.bytes.data()}});
    types.push_back(a.type);
    names.push_back(&described.name);
    values.push_back(a.type == XLA_FFI_AttrType_SCALAR ? static_cast<void*>(&described.scalar) : &described.array);
  }

  static const XLA_FFI_Api api = MakeApi();
  XLA_FFI_CallFrame frame{};
  frame.struct_size = XLA_FFI_CallFrame_STRUCT_SIZE;
  frame.api = &api;
  frame.stage = XLA_FFI_ExecutionStage_EXECUTE;
  frame.args = {XLA_FFI_Args_STRUCT_SIZE, nullptr, int64_t(arguments.size()), argument_types.data(), arguments.data()};
  frame.rets = {XLA_FFI_Rets_STRUCT_SIZE, nullptr, int64_t(results.size()), result_types.data(), results.data()};
  frame.attrs = {XLA_FFI_Attrs_STRUCT_SIZE, nullptr, int64_t(values.size()), types.data(), names.data(), values.data()};
  if (const auto* error = reinterpret_cast<std::string*>(reinterpret_cast<XLA_FFI_Handler*>(function)(&frame))) {
    reply.error = *error;
    delete error;
  }
  for (const Array& array : request.results) reply.results.push_back(request.memories[array.memory]);
  return reply;
}

}  // namespace relay
