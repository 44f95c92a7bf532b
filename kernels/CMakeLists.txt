cmake_minimum_required(VERSION 3.19)
project(harness_kernels LANGUAGES NONE)

# The package runs without the library, so a missing compiler must not fail the install.
include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
endif()
if(WIN32 OR NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(WARNING "Found neither GCC nor Clang on Linux or macOS: installing without the compiled CPU kernels.")
  return()
endif()

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0])"
  OUTPUT_VARIABLE jaxlib OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include_directories(SYSTEM "${jaxlib}/include")
# Fusing only where the source says so keeps the one-row and many-row products bit-identical.
add_compile_options(-Wall -Wextra -ffp-contract=off)

option(HARNESS_SANITIZE "Build with AddressSanitizer, for scripts/sanitize" OFF)
if(HARNESS_SANITIZE)
  # Checks that are calls, and none of a variable's scope, keep the unrolled loops quick to compile.
  add_compile_options(-O1 -g1 -fsanitize=address -fno-sanitize-address-use-after-scope
                      --param=asan-instrumentation-with-call-threshold=0)
  add_compile_definitions(HARNESS_SANITIZE _GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=address)
endif()

set(arithmetic cpu/activations.cc cpu/attend.cc cpu/encode.cc cpu/exl3.cc cpu/hadamard.cc cpu/kv.cc cpu/kv_coded.cc
               cpu/kv_pack.cc cpu/kv_side.cc cpu/lattice.cc cpu/layers.cc cpu/online.cc cpu/panel.cc cpu/product.cc
               cpu/product_ggml.cc cpu/product_grid.cc cpu/product_mapped.cc cpu/product_trellis.cc cpu/read.cc)
set_source_files_properties(cpu/product_trellis.cc PROPERTIES COMPILE_OPTIONS -fwrapv SKIP_PRECOMPILE_HEADERS ON)
add_library(cpu_kernels MODULE cpu/attend_call.cc cpu/encode_call.cc cpu/hadamard_call.cc cpu/kv_call.cc
            cpu/lattice_call.cc cpu/layers_call.cc cpu/product_call.cc cpu/product_ggml_call.cc cpu/program_call.cc
            cpu/exl3_call.cc cpu/read_call.cc cpu/stack_call.cc cpu/workers.cc ${arithmetic})
set_target_properties(cpu_kernels PROPERTIES SUFFIX ".so")
# Each build parses these once, and not once for each file.
set(standard_headers <algorithm> <cmath> <functional> <memory> <string> <vector>)
target_precompile_headers(cpu_kernels PRIVATE ${standard_headers})
if(HARNESS_SANITIZE)
  target_sources(cpu_kernels PRIVATE cpu/isolation.cc)
endif()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  add_library(avx2 STATIC ${arithmetic})
  target_compile_options(avx2 PRIVATE -mavx2 -mfma)
  target_compile_definitions(avx2 PRIVATE HARNESS_BUILDING_AVX2)
  add_library(avx512 STATIC ${arithmetic})
  target_compile_options(avx512 PRIVATE -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
  # GCC 12 warns of the undefined vectors in its own AVX-512 header.
  target_compile_options(avx512 PRIVATE "$<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized;-Wno-uninitialized>")
  target_compile_definitions(avx512 PRIVATE HARNESS_BUILDING_AVX512)
  target_compile_definitions(cpu_kernels PRIVATE HARNESS_HAS_AVX)
  target_precompile_headers(avx2 PRIVATE <immintrin.h> ${standard_headers})
  target_precompile_headers(avx512 PRIVATE <immintrin.h> ${standard_headers})
  # Linked in this order, so an inline function that several builds emit is taken from the one that most CPUs run.
  target_link_libraries(cpu_kernels PRIVATE avx2 avx512)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64|ARM64")
  # Every such CPU has NEON, so it takes the place of the portable build.
  set(targets cpu_kernels)
  include(CheckCXXCompilerFlag)
  check_cxx_compiler_flag(-march=armv8.2-a+dotprod has_dot_products)
  if(has_dot_products)
    # A library of its own is linked last, so Armv8.0 never gets its copy of an inline function.
    add_library(dot_products STATIC cpu/product_dot.cc)
    target_compile_options(dot_products PRIVATE -march=armv8.2-a+dotprod)
    target_compile_definitions(cpu_kernels PRIVATE HARNESS_HAS_DOT_PRODUCTS)
    target_link_libraries(cpu_kernels PRIVATE dot_products)
    list(APPEND targets dot_products)
  endif()
  foreach(target ${targets})
    target_compile_definitions(${target} PRIVATE HARNESS_BUILDING_NEON)
    # GCC's scheduling before register allocation moves every load to the top of a loop, and then spills the sums.
    target_compile_options(${target} PRIVATE "$<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>")
  endforeach()
  target_precompile_headers(cpu_kernels PRIVATE <arm_neon.h>)
endif()

install(TARGETS cpu_kernels LIBRARY DESTINATION harness_kernels)
