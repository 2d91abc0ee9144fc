# Included in llama.cpp's build, to shorten it. Its Python package forces a library on that it never loads.
set(LLAMA_BUILD_COMMON OFF)

# The arithmetic is all in ggml. The rest needs no optimizing, and its many models can share their headers' parsing.
function(hasten_llama)
  target_compile_options(llama PRIVATE -O0)
  set_target_properties(llama PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  file(GLOB models ${llama.cpp_SOURCE_DIR}/src/models/*.cpp)
  list(FILTER models EXCLUDE REGEX "glm5-next|modern-bert") # they define names that others do
  set_source_files_properties(${models} TARGET_DIRECTORY llama PROPERTIES UNITY_GROUP models)
endfunction()

if(PROJECT_NAME STREQUAL "llama.cpp")
  # It shapes AMX's tiles once for each thread, and crashes if torch has used them since.
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64")
    add_compile_options(-mno-amx-tile -mno-amx-int8 -mno-amx-bf16)
  endif()
  cmake_language(DEFER CALL hasten_llama)
endif()
