cmake_minimum_required(VERSION 3.18)

# Under pip, name the package to install before CMake fails at length. A compiler that is already chosen needs no check.
if(SKBUILD AND NOT CMAKE_CXX_COMPILER)
  execute_process(COMMAND ${Python_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/../../scripts/prerequisites.py
    RESULT_VARIABLE failed ERROR_VARIABLE problems)
  if(failed)
    string(REPLACE "\n" "\n " problems " ${problems}") # CMake does not wrap an indented line
    message(FATAL_ERROR "${problems}")
  endif()
endif()

project(quantmesh_native LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

nanobind_add_module(_native NOMINSIZE
  adapters.cpp attention.cpp batch.cpp bindings.cpp boundary.cpp collectives.cpp communicator.cpp dispatch.cpp
  entries.cpp grouped.cpp kv_cache.cpp ngrams.cpp ops.cpp pool.cpp program.cpp recurrent.cpp routing.cpp row_ops.cpp)
target_compile_options(_native PRIVATE -Wall -Wextra)
target_link_libraries(_native PRIVATE Threads::Threads)
if(TARGET nanobind-static) # as one file, it parses its headers once
  set_target_properties(nanobind-static PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
endif()

set(QUANTMESH_KERNEL_FLAGS "" CACHE STRING "Flags that come last for the kernels")
set(QUANTMESH_SETS ".*" CACHE STRING "A pattern of the instruction sets to build, or `best` for this processor's")

# Sets `result` to whether the processor that is building meets a condition.
function(processor_meets condition result)
  set(CMAKE_CXX_FLAGS "") # a sanitizer could keep the probe from starting
  set(probe ${CMAKE_CURRENT_BINARY_DIR}/probe)
  file(WRITE ${probe}.cpp "#include \"${CMAKE_CURRENT_SOURCE_DIR}/processor.h\"\nint main() { return !(${condition}); }\n")
  try_run(status compiled ${probe} ${probe}.cpp COMPILE_OUTPUT_VARIABLE output)
  if(NOT compiled OR NOT status MATCHES "^[01]$")
    message(FATAL_ERROR "Could not ask this processor whether ${condition}: ${status}\n${output}")
  endif()
  string(COMPARE EQUAL ${status} 0 meets)
  set(${result} ${meets} PARENT_SCOPE)
endfunction()

# Compiles math/ once more, over isa/HEADER, for processors that meet a condition of processor.h.
# Only these objects get instruction-set flags.
function(add_instruction_set name header condition)
  if(QUANTMESH_SETS STREQUAL "best")
    processor_meets("${condition}" meets)
    if(meets) # the sets come fastest first, so this is the one
      set(QUANTMESH_SETS ${name})
      set(QUANTMESH_SETS ${name} PARENT_SCOPE)
    endif()
  endif()
  string(REPLACE _ - shown ${name})
  if(NOT name MATCHES "^(${QUANTMESH_SETS})$")
    set(instruction_sets "${instruction_sets}QM_UNBUILT_SET(\"${shown}\", ${condition})\n" PARENT_SCOPE)
    return()
  endif()
  if(name IN_LIST emulated) # it cannot run here, and is only shown to compile
    set(hurry -O0 -DQM_UNROLL=)
  endif()
  add_library(${name} OBJECT math/table.cpp)
  target_include_directories(${name} PRIVATE .)
  target_compile_definitions(${name} PRIVATE QM_ISA=${name} QM_ISA_HEADER="isa/${header}")
  # A multiply and an add fuse only where the source says so: otherwise tile shapes could round differently.
  target_compile_options(${name} PRIVATE -O3 -ffp-contract=off -fno-math-errno -Wall -Wextra -Wno-psabi ${ARGN}
    ${hurry} ${QUANTMESH_KERNEL_FLAGS})
  target_sources(_native PRIVATE $<TARGET_OBJECTS:${name}>)
  set(instruction_sets "${instruction_sets}QM_SET(${name}, \"${shown}\", ${condition})\n" PARENT_SCOPE)
endfunction()

option(QUANTMESH_EMULATE_AVX512 "For tests: build the AVX-512 and AVX-VNNI sets that this processor lacks over SIMDe" OFF)
if(QUANTMESH_EMULATE_AVX512 AND CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(newer_sets avx512 avx512_bw avx_vnni)
  set(their_features avx512_vnni avx512bw avx_vnni)
  file(STRINGS /proc/cpuinfo features REGEX ^flags LIMIT_COUNT 1)
  foreach(name feature IN ZIP_LISTS newer_sets their_features)
    if(NOT features MATCHES ${feature})
      list(APPEND emulated ${name})
    endif()
  endforeach()
endif()

# The fastest first.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 "HAS(avx2) && HAS(fma)") # every processor with these also has F16C
  set(avx2_flags -mavx2 -mfma -mf16c)
  set(avx512 "${avx2} && HAS(avx512f) && HAS(avx512bw) && HAS(avx512dq) && HAS(avx512vl)")
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl
    -Wno-uninitialized $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>) # GCC 12 warns of its own headers
  add_instruction_set(avx512 avx512.h "${avx512} && HAS(avx512vnni)" ${avx512_flags} -mavx512vnni)
  if(TARGET avx512) # AMX differs in one function, so it lives in the same object
    target_compile_definitions(avx512 PRIVATE QM_AMX)
    string(PREPEND instruction_sets "QM_SET(amx, \"amx\", ${avx512} && HAS(avx512vnni) && may_use_amx())\n")
  endif()
  add_instruction_set(avx512_bw avx512_bw.h "${avx512}" ${avx512_flags})
  add_instruction_set(avx_vnni avx_vnni.h "${avx2} && has_newer(4)" ${avx2_flags} -mavxvnni)
  add_instruction_set(avx2 avx2.h "${avx2}" ${avx2_flags})
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64")
  add_instruction_set(neon neon.h "HAS(ASIMDDP)" -march=armv8.2-a+dotprod -flax-vector-conversions)
endif()
add_instruction_set(portable portable.h true -O2)
foreach(name IN LISTS emulated) # unrolled, emulated vectors would be slow to compile
  add_instruction_set(${name}_emulated ${name}.h "${avx2}" ${avx2_flags} -Og -DQM_EMULATED -DQM_UNROLL=)
endforeach()

file(CONFIGURE OUTPUT instruction_sets.inc CONTENT "${instruction_sets}")
target_include_directories(_native PRIVATE ${CMAKE_CURRENT_BINARY_DIR})

install(TARGETS _native LIBRARY DESTINATION quantmesh_kernels)
