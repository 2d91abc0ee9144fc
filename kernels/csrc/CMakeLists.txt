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

set(QUANTMESH_KERNEL_FLAGS "" CACHE STRING "Flags that come last for the kernels")
set(QUANTMESH_SETS ".*" CACHE STRING "A pattern of the instruction sets to build")

# Compiles math/ once more, over isa/HEADER, for processors that meet a condition of dispatch.cpp.
# Only these objects get instruction-set flags.
function(add_instruction_set name header condition)
  if(NOT name MATCHES "^(${QUANTMESH_SETS})$")
    return()
  endif()
  add_library(${name} OBJECT math/table.cpp)
  target_include_directories(${name} PRIVATE .)
  target_compile_definitions(${name} PRIVATE QM_ISA=${name} QM_ISA_HEADER="isa/${header}")
  # A multiply and an add fuse only where the source says so: otherwise tile shapes could round differently.
  target_compile_options(${name} PRIVATE -O3 -ffp-contract=off -fno-math-errno -Wall -Wextra -Wno-psabi ${ARGN}
    ${QUANTMESH_KERNEL_FLAGS})
  target_sources(_native PRIVATE $<TARGET_OBJECTS:${name}>)
  string(REPLACE _ - shown ${name})
  set(instruction_sets "${instruction_sets}QM_SET(${name}, \"${shown}\", ${condition})\n" PARENT_SCOPE)
endfunction()

option(QUANTMESH_EMULATE_AVX512 "Also build the AVX-512 and AVX-VNNI kernels over SIMDe, to test them on AVX2" OFF)

# The fastest first.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 "HAS(avx2) && HAS(fma)") # every processor with these also has F16C
  set(avx2_flags -mavx2 -mfma -mf16c)
  add_instruction_set(avx512 avx512.h
    "${avx2} && HAS(avx512f) && HAS(avx512bw) && HAS(avx512dq) && HAS(avx512vl) && HAS(avx512vnni)"
    ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni
    -Wno-uninitialized $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>) # GCC 12 warns of its own headers
  add_instruction_set(avx_vnni avx_vnni.h "${avx2} && has_newer(4)" ${avx2_flags} -mavxvnni)
  add_instruction_set(avx2 avx2.h "${avx2}" ${avx2_flags})
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64")
  add_instruction_set(neon neon.h "HAS(ASIMDDP)" -march=armv8.2-a+dotprod -flax-vector-conversions)
endif()
add_instruction_set(portable portable.h true -O2)
if(QUANTMESH_EMULATE_AVX512 AND avx2)
  add_instruction_set(avx512_emulated avx512_emulated.h "${avx2}" ${avx2_flags} -O1)
  add_instruction_set(avx_vnni_emulated avx_vnni.h "${avx2}" ${avx2_flags} -O1 -DQM_EMULATED)
endif()

file(CONFIGURE OUTPUT instruction_sets.inc CONTENT "${instruction_sets}")
target_include_directories(_native PRIVATE ${CMAKE_CURRENT_BINARY_DIR})

install(TARGETS _native LIBRARY DESTINATION quantmesh_kernels)
