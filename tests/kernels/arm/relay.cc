// Takes the place of the kernels' library on x86, and sends every call to the Arm library under an emulator. So the
// kernels' tests hold that library to their oracles, while Python and XLA run at full speed. scripts/test-arm uses it.
//
// The x86 library runs each call too, and the call fails if any bit differs where all vector builds promise the same.
//
// RELAY_SERVER is the command that starts server.cc, and RELAY_HOST the x86 library. RELAY_LOG gets a line a call.
#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <map>
#include <mutex>

#include "request.h"
#include "xla/ffi/api/ffi.h"

namespace relay {
namespace {

const char* Setting(const char* name) {
  if (const char* value = std::getenv(name)) return value;
  std::fprintf(stderr, "%s is not set: use scripts/test-arm\n", name);
  std::abort();
}

void Log(const std::string& function, const std::string& outcome) {
  std::ofstream(Setting("RELAY_LOG"), std::ios::app) << function + " " + outcome + "\n";
}

void* HostLibrary() {
  static void* const library = dlopen(Setting("RELAY_HOST"), RTLD_NOW);
  return library;
}

// The server's input and output. It ends when this process does, since its input then closes.
std::pair<Pipe, Pipe> StartServer() {
  int requests[2], replies[2];
  if (pipe2(requests, O_CLOEXEC) || pipe2(replies, O_CLOEXEC)) std::abort();
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, requests[0], STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, replies[1], STDOUT_FILENO);
  const char* const command[] = {"sh", "-c", Setting("RELAY_SERVER"), nullptr};
  if (posix_spawnp(nullptr, "sh", &actions, nullptr, const_cast<char**>(command), environ)) std::abort();
  posix_spawn_file_actions_destroy(&actions);
  close(requests[0]);
  close(replies[1]);
  return {{fdopen(requests[1], "w"), true}, {fdopen(replies[0], "r"), false}};
}

Reply RunOnArm(Request& request) {
  static std::mutex lock;
  static std::pair<Pipe, Pipe> server = StartServer();
  const std::lock_guard guard(lock);
  Reply reply;
  if (!server.first.Transfer(request) || !server.second.Transfer(reply)) reply.error = "the emulator has stopped";
  return reply;
}

int64_t Ask(const char* function, int64_t integer) {
  Request request{function, integer, {}, {}, {}, {}};
  const Reply reply = RunOnArm(request);
  if (reply.error.empty()) {
    Log(function, "is " + std::to_string(reply.integer));
    return reply.integer;
  }
  std::fprintf(stderr, "%s: %s\n", function, reply.error.c_str());
  std::abort();
}

Request Record(const char* function, const XLA_FFI_CallFrame& frame) {
  Request request{function, 0, {}, {}, {}, {}};
  std::map<std::pair<void*, size_t>, size_t> numbers;
  const auto record = [&](void* buffer) {
    const auto* raw = static_cast<XLA_FFI_Buffer*>(buffer);
    const size_t size = xla::ffi::AnyBuffer(raw).size_bytes();
    const auto [place, is_new] = numbers.try_emplace({raw->data, size}, request.memories.size());
    if (is_new) request.memories.emplace_back(size ? static_cast<char*>(raw->data) : "", size);
    return Array{raw->dtype, {raw->dims, raw->dims + raw->rank}, place->second};
  };
  for (int64_t i = 0; i < frame.args.size; ++i) request.arguments.push_back(record(frame.args.args[i]));
  for (int64_t i = 0; i < frame.rets.size; ++i) request.results.push_back(record(frame.rets.rets[i]));
  for (int64_t i = 0; i < frame.attrs.size; ++i) {
    const auto* scalar = static_cast<XLA_FFI_Scalar*>(frame.attrs.attrs[i]);
    const XLA_FFI_Array array = frame.attrs.types[i] == XLA_FFI_AttrType_SCALAR
                                    ? XLA_FFI_Array{scalar->dtype, 1, scalar->value}
                                    : *static_cast<XLA_FFI_Array*>(frame.attrs.attrs[i]);
    const size_t size = array.size * xla::ffi::ByteWidth(static_cast<xla::ffi::DataType>(array.dtype));
    request.attributes.push_back({{frame.attrs.names[i]->ptr, frame.attrs.names[i]->len}, frame.attrs.types[i],
                                  array.dtype, array.size, {size ? static_cast<char*>(array.data) : "", size}});
  }
  return request;
}

// A NaN's sign and payload depend on the CPU.
bool AreSame(const std::string& a, const std::string& b, XLA_FFI_DataType dtype) {
  if (dtype != XLA_FFI_DataType_F32) return a == b;
  const auto *x = reinterpret_cast<const float*>(a.data()), *y = reinterpret_cast<const float*>(b.data());
  return std::equal(x, x + a.size() / sizeof(float), y, [](float first, float second) {
    return std::isnan(first) ? std::isnan(second) : first == second && std::signbit(first) == std::signbit(second);
  });
}

constexpr const char* kDiffers = "differs from x86";

// Runs the call in the widest x86 build, and says how the results compare.
const char* Compare(Request request, const Reply& arm) {
  if (!arm.error.empty()) return "refused";
  constexpr int64_t kWidest = 16;
  if (Run(HostLibrary(), {"harness_lanes", kWidest, {}, {}, {}, {}}).integer < 8) return "not compared: no AVX2";
  bool has_packed_cache = false;
  for (Attribute& attribute : request.attributes) {
    if (attribute.name == "lanes") attribute.bytes.assign(reinterpret_cast<const char*>(&kWidest), sizeof(kWidest));
    has_packed_cache |= attribute.name == "format" && attribute.count;
  }
  const Reply host = Run(HostLibrary(), request);
  if (!host.error.empty()) return "not compared: x86 has no such variant";
  for (size_t i = 0; i < arm.results.size(); ++i) {
    if (AreSame(arm.results[i], host.results[i], request.results[i].dtype)) continue;
    // Attention to packed codes sums across the lanes. Only fused layers go on to cache what depends on that.
    const bool may_differ = request.results[i].dtype == XLA_FFI_DataType_F32 || request.function == "harness_layers";
    if (!has_packed_cache || !may_differ) return kDiffers;
  }
  return has_packed_cache ? "has a packed cache, whose sums depend on the lanes" : "has the bits of x86";
}

XLA_FFI_Error* Call(const char* function, XLA_FFI_CallFrame* frame) {
  // XLA asks about the handler, and passes no arrays.
  if (frame->extension_start) return reinterpret_cast<XLA_FFI_Handler*>(dlsym(HostLibrary(), function))(frame);
  Request request = Record(function, *frame);
  Reply reply = RunOnArm(request);
  const std::string verdict = Compare(std::move(request), reply);
  Log(function, verdict);
  if (verdict == kDiffers) reply.error = function + (" " + verdict);
  if (!reply.error.empty()) {
    XLA_FFI_Error_Create_Args error{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, reply.error.c_str(),
                                    XLA_FFI_Error_Code_INVALID_ARGUMENT};
    return frame->api->XLA_FFI_Error_Create(&error);
  }
  for (size_t i = 0; i < reply.results.size(); ++i) {
    void* const data = static_cast<XLA_FFI_Buffer*>(frame->rets.rets[i])->data;
    std::copy(reply.results[i].begin(), reply.results[i].end(), static_cast<char*>(data));
  }
  return nullptr;
}

}  // namespace
}  // namespace relay

extern "C" int64_t harness_lanes(int64_t most) { return relay::Ask("harness_lanes", most); }
extern "C" int64_t harness_has_dot_products() { return relay::Ask("harness_has_dot_products", 0); }

// CMakeLists.txt lists one of these for each entry point.
#define RELAY(name) \
  extern "C" XLA_FFI_Error* name(XLA_FFI_CallFrame* frame) { return relay::Call(#name, frame); }
#include "entry_points.inc"
