cmake_minimum_required(VERSION 3.18)
project(quantmesh_native LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

nanobind_add_module(_native NOMINSIZE
  bindings.cpp boundary.cpp collectives.cpp dispatch.cpp experts.cpp link.cpp ops.cpp pool.cpp program.cpp)
target_compile_options(_native PRIVATE -Wall -Wextra)
target_link_libraries(_native PRIVATE Threads::Threads)

set(QUANTMESH_OPTIMIZE -O3 CACHE STRING "For the kernels; a sanitizer build is much quicker with less")

# Compiles math/ once more, over isa/HEADER. Only these objects get instruction-set flags.
function(add_instruction_set name header)
  add_library(${name} OBJECT math/table.cpp)
  target_include_directories(${name} PRIVATE .)
  target_compile_definitions(${name} PRIVATE QM_ISA=${name} QM_ISA_HEADER="isa/${header}")
  # A multiply and an add fuse only where the source says so: otherwise tile shapes could round differently.
  target_compile_options(${name} PRIVATE ${QUANTMESH_OPTIMIZE} -ffp-contract=off -fno-math-errno -Wall -Wextra -Wno-psabi ${ARGN})
  target_sources(_native PRIVATE $<TARGET_OBJECTS:${name}>)
  string(TOUPPER ${name} upper)
  target_compile_definitions(_native PRIVATE QM_HAS_${upper})
endfunction()

option(QUANTMESH_EMULATE_AVX512 "Also build the AVX-512 and AVX-VNNI kernels over SIMDe, to test them on an AVX2 machine" OFF)

add_instruction_set(portable portable.h -O2)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_flags -mavx2 -mfma -mf16c)
  add_instruction_set(avx2 avx2.h ${avx2_flags})
  add_instruction_set(avx_vnni avx_vnni.h ${avx2_flags} -mavxvnni)
  add_instruction_set(avx512 avx512.h ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni
    -Wno-uninitialized) # GCC 12 warns of its own headers
  target_compile_options(avx512 PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  if(QUANTMESH_EMULATE_AVX512)
    add_instruction_set(avx512_emulated avx512_emulated.h ${avx2_flags} -O1)
    add_instruction_set(avx_vnni_emulated avx_vnni.h ${avx2_flags} -O1 -DQM_EMULATED)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64")
  add_instruction_set(neon neon.h -march=armv8.2-a+dotprod -flax-vector-conversions)
endif()

install(TARGETS _native LIBRARY DESTINATION quantmesh_kernels)
