// Runs under the emulator, and answers the requests on its standard input with the Arm library that it is given.
#include <dlfcn.h>

#include "request.h"

int main(int count, char** arguments) {
  void* const library = count == 2 ? dlopen(arguments[1], RTLD_NOW) : nullptr;
  if (!library) {
    std::fprintf(stderr, "%s\n", count == 2 ? dlerror() : "usage: server LIBRARY");
    return 2;
  }
  constexpr uint64_t kFlushToZero = 1 << 24;  // As XLA's threads do.
  asm volatile("msr fpcr, %0" : : "r"(kFlushToZero));
  relay::Pipe in(stdin, false), out(stdout, true);
  for (relay::Request request; in.Transfer(request);) {
    relay::Reply reply = relay::Run(library, request);
    if (!out.Transfer(reply)) return 1;
  }
}
